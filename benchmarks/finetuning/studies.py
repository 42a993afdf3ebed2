"""The comparisons, and the model that each data set fine-tunes."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from .banking77 import Banking77
from .search import Study
from .setting import Setting
from .task import Task
from .wikitext import WikiText

DEFAULT_FOLDER = Path("out/finetuning")

TASKS: dict[str, tuple[Callable[[Path, str], Task], str]] = {
    "wikitext": (WikiText, "distilbert/distilgpt2"),
    "banking77": (Banking77, "sentence-transformers/all-MiniLM-L6-v2"),
}


def _language_model() -> Study:
    plain = Setting("wikitext", samples=32, epochs=4, batch_size=4, learning_rate=1e-3)
    soft = replace(plain, gamma=0.5, draws=16)
    refreshed = replace(soft, refresh=True)
    methods = {
        "Cross-entropy": plain,
        "Label smoothing 0.05": replace(plain, label_smoothing=0.05),
        "Dropout 0.3": replace(plain, dropout=0.3),
        "SoftTarget, 16 draws": soft,
        "SoftTarget, 16 draws, refresh": refreshed,
    }
    variants = {"SoftTarget, dense, refresh": replace(refreshed, draws=None)}
    return Study(methods, variants, "SoftTarget, 16 draws, refresh", replace(plain, epochs=0))


def _classifier(flipped: float) -> Study:
    plain = Setting(
        "banking77", 1024, epochs=12, batch_size=32, learning_rate=1e-3, flipped=flipped
    )
    soft = replace(plain, gamma=0.5)
    methods = {
        "Cross-entropy": plain,
        "Label smoothing 0.1": replace(plain, label_smoothing=0.1),
        "SoftTarget, dense": soft,
    }
    variants = {f"SoftTarget, {draws} draws": replace(soft, draws=draws) for draws in (64, 16, 4)}
    variants["SoftTarget, dense, burn-in 2"] = replace(soft, burn_in=2)
    if flipped:
        variants["SoftTarget, dense, burn-in 2, γ 0.9"] = replace(soft, burn_in=2, gamma=0.9)
    return Study(methods, variants, "SoftTarget, dense")


STUDIES = {
    "wikitext": _language_model(),
    "banking77": _classifier(flipped=0.0),
    "banking77-noisy": _classifier(flipped=0.2),
}
