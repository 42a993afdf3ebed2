"""The one search that every method gets. It sees validation losses alone."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import results
from ..results import Result

BUDGET = 8  # settings that a method may try
SEEDS = range(3)

Setting = Any  # a frozen dataclass with the fields ``seed`` and ``tested``
Grids = Mapping[str, Sequence[float]]  # the values, in order, of each field that is searched


class Runs:
    """The result of any setting. One that is not in the folder is run, and saved."""

    def __init__(self, folder: Path, kind: type, run: Callable[[Setting], Result]) -> None:
        self._folder, self._kind, self._run = folder, kind, run
        self._saved = results.read(folder, kind)

    def __getitem__(self, setting: Setting) -> Result:
        if setting not in self._saved:
            start = time.process_time()
            result = self._run(setting)
            cost = {"torch": torch.__version__, "cpu_seconds": round(time.process_time() - start)}
            results.append(self._folder, setting, result | cost)
            # Saving rounds the figures, and a resumed search must choose as this one does.
            self._saved = results.read(self._folder, self._kind)
            print(results.changes(setting), self._saved[setting]["validation_loss"], flush=True)
        return self._saved[setting]

    def loss(self, setting: Setting) -> float:
        return min(self[setting]["validation_loss"])

    def tested(self, setting: Setting) -> list[Result]:
        """Each seed's run, with figures on the test split."""
        return [self[replace(setting, seed=seed, tested=True)] for seed in SEEDS]


class Choice(NamedTuple):
    setting: Setting
    grids: Grids
    losses: dict[Setting, float]  # of all that was tried

    def describe(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in results.changes(self.setting).items())

    def open_sides(self) -> str:
        """The fields in which the choice does not have a worse setting on both sides."""

        def worse_neighbours(name: str) -> int:
            return sum(s in self.losses for s in neighbours(self.setting, {name: self.grids[name]}))

        return ", ".join(name for name in self.grids if worse_neighbours(name) < 2)


def neighbours(setting: Setting, grids: Grids) -> Iterator[Setting]:
    for name, grid in grids.items():
        place = grid.index(getattr(setting, name))
        for neighbour in (place + 1, place - 1):
            if 0 <= neighbour < len(grid):
                yield replace(setting, **{name: grid[neighbour]})


def search(
    runs: Runs, start: Setting, grids: Grids, first: Iterable[Mapping[str, float]] = ()
) -> Choice:
    """Step to a better neighbour until there is none, or the budget is spent.

    Each change in ``first`` is tried on the best setting so far, before any neighbour.
    """
    losses, changes = {start: runs.loss(start)}, iter(first)
    while len(losses) < BUDGET:
        best = min(losses, key=losses.__getitem__)
        candidates = chain((replace(best, **change) for change in changes), neighbours(best, grids))
        if (setting := next((s for s in candidates if s not in losses), None)) is None:
            break
        losses[setting] = runs.loss(setting)
    return Choice(min(losses, key=losses.__getitem__), grids, losses)


def search_table(choices: Mapping[str, Choice]) -> str:
    rows = {
        name: [
            choice.describe(),
            f"{choice.losses[choice.setting]:.3f}",
            str(len(choice.losses)),
            choice.open_sides(),
        ]
        for name, choice in choices.items()
    }
    return results.table(["Chosen", "Validation loss", "Settings tried", "Not bracketed"], rows)
