"""Markdown tables from saved runs."""

from collections.abc import Callable, Iterator
from statistics import mean

import torch
from torch import Tensor

from . import markdown
from .data import CIFAR10_CLASSES
from .experiments import EXPERIMENTS
from .published import PUBLISHED
from .results import Result

Runs = dict[str, Result]
Columns = dict[str, Callable[[Result], float | str]]

_FINAL_EPOCHS = 10  # one epoch's accuracy is too noisy to choose by


def tables(experiment: str, runs: Runs) -> list[str]:
    """The tables of one experiment, with a row for each of its runs that was saved."""
    if experiment == "validated":
        return [_table(runs, _FINAL), _table(runs, _EARLY_STOPPING)]
    special = {"noise": _NOISE, "colabels": _COLABELS}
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
    return markdown.table(columns, rows)


def _cells(group: list[Result], columns: Columns) -> Iterator[str]:
    for title, column in columns.items():
        style = ".2%" if "accuracy" in title.lower() else ".3f"
        yield markdown.cell([column(run) for run in group], style)


def _last(metric: str, split: str = "test", epochs: int = 1) -> Callable[[Result], float]:
    return lambda run: mean(run[split][metric][-epochs:])


def _stopping_epoch(run: Result) -> int:
    losses = run["validation"]["loss"]
    return losses.index(min(losses))


def _when_stopped(metric: str) -> Callable[[Result], float]:
    return lambda run: run["test"][metric][_stopping_epoch(run)]


def _pair_ranked(rank: int) -> Callable[[Result], str]:
    def describe(run: Result) -> str:
        covariance: Tensor = torch.tensor(run["colabels"]).triu()
        values, positions = covariance.flatten().sort(descending=True, stable=True)
        first, second = divmod(int(positions[rank]), len(covariance))
        return f"{CIFAR10_CLASSES[first]}–{CIFAR10_CLASSES[second]} {values[rank]:.2f}"

    return describe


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
    "Highest pair": _pair_ranked(0),
    "Second": _pair_ranked(1),
}
