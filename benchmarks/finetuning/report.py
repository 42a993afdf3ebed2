"""Print the tables of every study that has saved runs."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .. import results
from ..results import Result
from .studies import (
    DEFAULT_FOLDER,
    SEEDS,
    STUDIES,
    Saved,
    Setting,
    Study,
    chosen_settings,
    losses_by_rate,
)

_CAPTIONS = {
    "best": "At the epoch with the least validation loss",
    "last": "At the last epoch",
    "search": "The least validation loss at each learning rate",
}


class Column(NamedTuple):
    figure: Callable[[Result], float | str]
    style: str = ""


def tables(study: Study, saved: Saved) -> dict[str, str]:
    """The held-out figures at the ``best`` and the ``last`` epoch, and the ``search``."""
    groups = {}
    for name, setting in chosen_settings(study, saved).items():
        seeds = (replace(setting, seed=seed) for seed in SEEDS)
        if group := [saved[seed] for seed in seeds if seed in saved]:
            groups[name] = group
    if not groups:
        return {}
    choice = {
        "Validation loss": Column(lambda run: min(run["validation_loss"]), ".3f"),
        "Epoch": Column(_best_epoch),
    }
    return {
        "best": _table(groups, {**_columns("best"), **choice}),
        "last": _table(groups, {**_columns("last"), "Table": Column(_table_size)}),
        "search": _search_table(study, saved),
    }


def _table(groups: dict[str, list[Result]], columns: dict[str, Column]) -> str:
    rows = {
        name: [
            *(results.cell([*map(figure, group)], style) for figure, style in columns.values()),
            str(len(group)),
        ]
        for name, group in groups.items()
    }
    return results.table([*columns, "Seeds"], rows)


def _search_table(study: Study, saved: Saved) -> str:
    searches = {name: losses_by_rate(start, saved) for name, start in study.methods.items()}
    rates = sorted({rate for losses in searches.values() for rate in losses})
    rows = {
        name: [f"{losses[rate]:.3f}" if rate in losses else "" for rate in rates]
        for name, losses in searches.items()
    }
    return results.table((f"{rate:g}" for rate in rates), rows)


def _columns(epoch: str) -> dict[str, Column]:
    def on_test(metric: str, style: str) -> Column:
        return Column(lambda run: run[epoch]["test"][metric], style)

    return {
        "Accuracy": on_test("accuracy", ".1%"),
        "Loss": on_test("loss", ".3f"),
        "Scaled": on_test("scaled_loss", ".3f"),
        "ECE": on_test("calibration_error", ".3f"),
    }


def _best_epoch(run: Result) -> str:
    losses = run["validation_loss"]
    return str(losses.index(min(losses)) + 1)


def _table_size(run: Result) -> str:
    size = run.get("table_bytes")
    return f"{size / 1000:,.0f} kB" if size else ""


def main(arguments: Sequence[str] | None = None) -> None:
    prog = "python -m benchmarks.finetuning.report"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("--results", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    folder = parser.parse_args(arguments).results
    if not (saved := results.read(folder, Setting)):
        parser.error(f"{folder} holds no runs: train some with python -m benchmarks.finetuning")
    for name, study in STUDIES.items():
        for kind, table in tables(study, saved).items():
            print(f"## {name}: {_CAPTIONS[kind]}\n\n{table}\n")


if __name__ == "__main__":
    main()
