"""Write the tables and plots of every experiment that has saved runs."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from . import plots, results
from .experiments import EXPERIMENTS
from .results import Result
from .setting import Setting
from .tables import Runs, tables


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper.report", description=__doc__)
    add = parser.add_argument
    add("--results", type=Path, default=results.DEFAULT_FOLDER, help="default: %(default)s")
    add("--out", type=Path, default=results.DEFAULT_FOLDER, help="default: %(default)s")
    add("--algorithm-1", action="store_true", help="report the runs made with this option")
    options = parser.parse_args(arguments)
    experiments = runs_by_experiment(results.read(options.results, Setting), options.algorithm_1)
    if not experiments:
        parser.error(f"{options.results} holds no runs: train some with python -m benchmarks.paper")
    options.out.mkdir(parents=True, exist_ok=True)
    sections = []
    for name, runs in experiments.items():
        sections += [f"## {name}", *tables(name, runs)]
        plots.curves(runs).savefig(options.out / f"{name}.png", dpi=90)
    if "colabels" in experiments:
        plots.colabel_panels(experiments["colabels"]).savefig(options.out / "figure4.png", dpi=80)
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
