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
    plain = Setting("wikitext", samples=128, epochs=4, batch_size=4, learning_rate=5e-4)
    soft = replace(plain, gamma=0.5, draws=16)
    methods = {
        "Cross-entropy": plain,
        # A run that is stopped early never reaches its schedule's low rates. These do.
        "Cross-entropy, 1 epoch": replace(plain, epochs=1),
        "Cross-entropy, 2 epochs": replace(plain, epochs=2),
        "Label smoothing 0.05": replace(plain, label_smoothing=0.05),
        "Dropout 0.2": replace(plain, dropout=0.2),
        "SoftTarget": soft,
        "SoftTarget, refresh": replace(soft, refresh=True),
    }
    variants = {
        "SoftTarget, γ 0.7 (default)": replace(soft, gamma=0.7),
        "SoftTarget, 4 draws": replace(soft, draws=4),
        "SoftTarget, dense": replace(soft, draws=None),
    }
    return Study(methods, variants, "SoftTarget", replace(plain, epochs=0))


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
    "wikitext": _language_model(),
    "banking77": _classifier(flipped=0.0),
    "banking77-noisy": _classifier(flipped=0.2),
}
