"""Write the tables and plots of every experiment that has saved runs."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from string import digits

import torch
from matplotlib.figure import Figure
from torch import Tensor

from softtarget_ext.diagnostics import plot_colabel_covariance

from .. import results
from ..results import Result
from .experiments import DEFAULT_FOLDER, EXPERIMENTS, PAST_PLATEAU, PUBLISHED, Setting
from .training import CIFAR10_CLASSES

Runs = dict[str, Result]
Columns = dict[str, Callable[[Result], float | str]]

_FINAL_EPOCHS = 10  # one epoch's accuracy is too noisy to choose by


def tables(experiment: str, runs: Runs) -> list[str]:
    """The tables of one experiment, with a row for each of its runs that was saved."""
    if experiment == "validated":
        return [_table(runs, _FINAL), _table(runs, _EARLY_STOPPING)]
    special = {"noise": _NOISE, "colabels": _COLABELS, "plateau": _PLATEAU}
    columns = special.get(experiment, _STANDARD)
    if experiment in PUBLISHED:
        published = dict(zip(EXPERIMENTS[experiment], PUBLISHED[experiment], strict=True))
        runs = {name: {**run, "paper": published[name]} for name, run in runs.items()}
        columns = {**columns, "Paper": lambda run: " / ".join(f"{x:.3f}" for x in run["paper"])}
    return [_table(runs, columns)]


def _table(runs: Runs, columns: Columns) -> str:
    """Runs that differ only in their seed share a row."""
    groups: dict[str, list[Result]] = {}
    for name, run in runs.items():
        groups.setdefault(name.partition(", seed")[0], []).append(run)
    columns = {**columns, **_PROVENANCE}
    rows = {name: _cells(group, columns) for name, group in groups.items()}
    return results.table(columns, rows)


def _cells(group: list[Result], columns: Columns) -> Iterator[str]:
    for title, column in columns.items():
        style = ".2%" if "accuracy" in title.lower() else ".3f"
        yield results.cell([column(run) for run in group], style)


def _last(metric: str, split: str = "test", epochs: int = 1) -> Callable[[Result], float]:
    return lambda run: mean(run[split][metric][-epochs:])


def _stopping_epoch(run: Result) -> int:
    losses = run["validation"]["loss"]
    return losses.index(min(losses))


def _when_stopped(metric: str) -> Callable[[Result], float]:
    return lambda run: run["test"][metric][_stopping_epoch(run)]


def _pair_ranked(
    matrix: str, rank: int = 0, classes: Sequence[str] = digits
) -> Callable[[Result], str]:
    """The two classes that come at ``rank`` in a run's ``matrix``, by the mean of both orders."""

    def describe(run: Result) -> str:
        entries: Tensor = torch.tensor(run.get(matrix, []))
        if not entries.any():  # cross-entropy has no averages, nor has a run that ends in burn-in
            return ""
        pairs = ((entries + entries.T) / 2).triu(1)
        values, positions = pairs.flatten().sort(descending=True, stable=True)
        first, second = divmod(int(positions[rank]), len(pairs))
        return f"{classes[first]}–{classes[second]} {values[rank]:.2f}"

    return describe


def _past_plateau(run: Result) -> str:
    epochs = enumerate(run["test"]["accuracy"], 1)
    return next((str(epoch) for epoch, accuracy in epochs if accuracy >= PAST_PLATEAU), "No")


def _cat_and_dog(run: Result) -> str:
    return f"{run['colabels'][CIFAR10_CLASSES.index('cat')][CIFAR10_CLASSES.index('dog')]:.2f}"


_PROVENANCE: Columns = {
    "Epochs": lambda run: str(len(run["test"]["loss"])),
    "On": lambda run: "CPU" if run["device"] == "CPU" else "GPU",
}
_STANDARD: Columns = {
    "Min. loss": lambda run: min(run["test"]["loss"]),
    "Last loss": _last("loss"),
    "Best accuracy": lambda run: max(run["test"]["accuracy"]),
    "Last accuracy": _last("accuracy"),
    "Last ECE": _last("calibration_error"),
}
_NOISE: Columns = {
    **_STANDARD,
    "AUROC": lambda run: run.get("auroc", ""),
}
_FINAL: Columns = {
    f"{split.capitalize()} {metric}": _last(metric, split, _FINAL_EPOCHS)
    for split in ("validation", "test")
    for metric in ("loss", "accuracy")
}
_EARLY_STOPPING: Columns = {
    "Stopped after": lambda run: str(_stopping_epoch(run) + 1),
    "Loss": _when_stopped("loss"),
    "Accuracy": _when_stopped("accuracy"),
    "ECE": _when_stopped("calibration_error"),
}
_COLABELS: Columns = {
    **_STANDARD,
    "Cat–dog": _cat_and_dog,
    "Highest pair": _pair_ranked("colabels", 0, CIFAR10_CLASSES),
    "Second": _pair_ranked("colabels", 1, CIFAR10_CLASSES),
}
_PLATEAU: Columns = {
    f"Reaches {PAST_PLATEAU:.0%} in epoch": _past_plateau,
    "Last accuracy": _last("accuracy"),
    "Most confused": _pair_ranked("confusion"),
    "Most mixed in the averages": _pair_ranked("averages"),
}


def curves(runs: Runs) -> Figure:
    """Test loss and accuracy by epoch."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, metric in zip(panels, ("loss", "accuracy"), strict=True):
        for name, run in runs.items():
            curve = run["test"][metric]
            axes.plot(range(1, len(curve) + 1), curve, label=name, linewidth=1.2)
        axes.set(xlabel="epoch", ylabel=f"test {metric}")
        axes.grid(alpha=0.3)
        # The first epochs would flatten the rest.
        settled = [value for run in runs.values() for value in run["test"][metric][2:]]
        if settled and (margin := 0.05 * (max(settled) - min(settled))):
            axes.set_ylim(min(settled) - margin, max(settled) + margin)
    figure.legend(handles=panels[0].lines, loc="outside right upper", frameon=False)
    return figure


def colabel_panels(runs: Runs) -> Figure:
    """The paper's Figure 4."""
    figure = Figure(figsize=(2.8 * len(runs) + 1.2, 3.6), layout="constrained")
    (panels,) = figure.subplots(1, len(runs), sharey=True, squeeze=False)
    for axes, (name, run) in zip(panels, runs.items(), strict=True):
        plot_colabel_covariance(torch.tensor(run["colabels"]), CIFAR10_CLASSES, ax=axes)
        axes.set_title(name)
    figure.colorbar(panels[0].images[0], ax=panels, shrink=0.8)
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper.report", description=__doc__)
    add = parser.add_argument
    add("--results", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    add("--out", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    add("--algorithm-1", action="store_true", help="report the runs made with this option")
    options = parser.parse_args(arguments)
    experiments = runs_by_experiment(results.read(options.results, Setting), options.algorithm_1)
    if not experiments:
        parser.error(f"{options.results} holds no runs: train some with python -m benchmarks.paper")
    options.out.mkdir(parents=True, exist_ok=True)
    sections = []
    for name, runs in experiments.items():
        sections += [f"## {name}", *tables(name, runs)]
        curves(runs).savefig(options.out / f"{name}.png", dpi=90)
    if "colabels" in experiments:
        colabel_panels(experiments["colabels"]).savefig(options.out / "figure4.png", dpi=80)
    (options.out / "tables.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(f"Wrote tables.md and the plots to {options.out}")


def runs_by_experiment(saved: dict[Setting, Result], algorithm_1: bool = False) -> dict[str, Runs]:
    """The saved runs of each experiment that has any, by the names of their settings."""
    experiments: dict[str, Runs] = {}
    for experiment, settings in EXPERIMENTS.items():
        names: dict[Setting, str] = {}
        for name, setting in settings.items():
            if run := _longest_run(setting.as_algorithm_1() if algorithm_1 else setting, saved):
                names.setdefault(run, name)  # the early stop must not pass as over-fitted too
        if names:
            experiments[experiment] = {name: saved[run] for run, name in names.items()}
    return experiments


def _longest_run(wanted: Setting, saved: dict[Setting, Result]) -> Setting | None:
    """``--max-epochs`` and ``--batch-size`` may have changed the setting that was asked for."""
    matches = [
        run
        for run in saved
        if run == replace(wanted, epochs=min(wanted.epochs, run.epochs), batch_size=run.batch_size)
    ]
    return max(matches, key=lambda run: run.epochs, default=None)


if __name__ == "__main__":
    main()
