"""Which runs a study needs, given those that are saved. Only validation losses decide."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from ..paper.results import Result
from .setting import Setting

Saved = Mapping[Setting, Result]

SEEDS = range(3)
_MOST_RATES = 6


@dataclass(frozen=True)
class Study:
    """Settings to compare, by name."""

    methods: dict[str, Setting]  # each has a search of its own, which starts at its learning rate
    variants: dict[str, Setting]  # these take the learning rate that is chosen for ``varied``
    varied: str
    untuned: Setting | None = None


def next_run(studies: Collection[Study], saved: Saved) -> Setting | None:
    """The searches come first, then a seed at a time, so an early stop leaves whole tables."""
    return next((setting for setting in _wanted(studies, saved) if setting not in saved), None)


def chosen_settings(study: Study, saved: Saved) -> dict[str, Setting]:
    """Each method that has been tried, at its best learning rate, and then the variants."""
    chosen = {
        name: replace(start, learning_rate=rate)
        for name, start in study.methods.items()
        if (rate := _best_rate(start, saved))
    }
    if study.varied in chosen:
        rate = chosen[study.varied].learning_rate
        chosen |= {name: replace(s, learning_rate=rate) for name, s in study.variants.items()}
    return chosen


def losses_by_rate(start: Setting, saved: Saved) -> dict[float, float]:
    """The least validation loss at each learning rate that was tried."""
    return {
        setting.learning_rate: min(result["validation_loss"])
        for setting, result in saved.items()
        if replace(setting, learning_rate=start.learning_rate) == start
    }


def _best_rate(start: Setting, saved: Saved) -> float | None:
    losses = losses_by_rate(start, saved)
    return min(losses, key=losses.__getitem__, default=None)


def _wanted(studies: Collection[Study], saved: Saved) -> Iterator[Setting]:
    for study in studies:
        if study.untuned:
            yield study.untuned
        for start in study.methods.values():
            yield start
            # Double or halve the best rate until both its neighbours are worse.
            if (best := _best_rate(start, saved)) and len(
                losses_by_rate(start, saved)
            ) < _MOST_RATES:
                yield from (replace(start, learning_rate=rate) for rate in (best * 2, best / 2))
    for seed in SEEDS:
        for study in studies:
            yield from (replace(s, seed=seed) for s in chosen_settings(study, saved).values())
