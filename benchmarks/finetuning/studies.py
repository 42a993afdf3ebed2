"""The comparisons, and which runs each needs, given those that are saved.

Only validation losses decide.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ..results import Result

DEFAULT_FOLDER = Path("out/finetuning")
SEEDS = range(3)
_MOST_RATES = 6


@dataclass(frozen=True)
class Setting:
    """A data set, a loss and a learning rate."""

    dataset: Literal["banking77"]
    samples: int  # questions to train on
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int = 0
    flipped: float = 0.0  # the share of labels that is replaced by another class
    dropout: float = 0.1  # as the model was pretrained
    label_smoothing: float = 0.0
    gamma: float = 0.0  # 0 is torch's cross-entropy, and the fields below are then unused
    draws: int | None = None
    burn_in: int = 0
    update_every: int = 1


Saved = Mapping[Setting, Result]


@dataclass(frozen=True)
class Study:
    """Settings to compare, by name."""

    methods: dict[str, Setting]  # each has a search of its own, which starts at its learning rate
    variants: dict[str, Setting]  # these take the learning rate that is chosen for ``varied``
    varied: str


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


def _classifier(flipped: float) -> Study:
    plain = Setting("banking77", 2048, epochs=8, batch_size=32, learning_rate=1e-3, flipped=flipped)
    soft = replace(plain, gamma=0.5)
    methods = {
        "Cross-entropy": plain,
        "Label smoothing 0.1": replace(plain, label_smoothing=0.1),
        "SoftTarget": soft,
        "SoftTarget, burn-in 1 (default)": replace(soft, burn_in=1),
    }
    if flipped:
        methods["SoftTarget, burn-in 2, γ 0.9"] = replace(soft, burn_in=2, gamma=0.9)
    variants = {f"SoftTarget, {draws} draws": replace(soft, draws=draws) for draws in (64, 16, 4)}
    variants["SoftTarget, burn-in 2"] = replace(soft, burn_in=2)
    return Study(methods, variants, "SoftTarget")


STUDIES = {
    "banking77": _classifier(flipped=0.0),
    "banking77-noisy": _classifier(flipped=0.2),
}
