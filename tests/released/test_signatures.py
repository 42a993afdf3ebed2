"""Every call that a released signature took must still bind, and mean the same."""

import inspect
import pkgutil

import pytest

from tests.support.libraries import needs

# Each function stands for a released signature, and is never edited.
RELEASED = {
    "SoftTargetLoss": lambda num_samples, num_classes, *, beta=0.7, gamma=0.5, burn_in=2, update_every=2, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0, init="prediction", lagged=False, online=True, backend="auto", device=None, sync=True, process_group=None: None,  # noqa: E501
    "SoftTargetLoss.forward": lambda self, input, target, index=None, *, record=True: None,
    "SoftTargetLoss.track": lambda self, loader: None,
    "SoftTargetLoss.observe": lambda self, input, index: None,
    "SoftTargetLoss.refresh": lambda self, model, loader, *, forward=None: None,
    "SoftTargetLoss.reset": lambda self: None,
    "SoftTargetLoss.selc": lambda num_samples, num_classes, *, burn_in, **options: None,
    "SoftTargetLoss.self_adaptive": lambda num_samples, num_classes, *, burn_in, **options: None,
    "SoftTargetLoss.ps_kd": lambda num_samples, num_classes, **options: None,
    "IndexedDataset": lambda dataset: None,
    "available_backends": lambda device: None,
    "functional.soft_target_cross_entropy": lambda input, target, index, ema, visits, *, beta=0.7, gamma=0.5, burn_in=2, update_every=2, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0, init="prediction", lagged=False, record=True, backend="auto": None,  # noqa: E501
    "diagnostics.find_label_issues": lambda criterion, labels: None,
    "diagnostics.colabel_covariance": lambda probabilities: None,
    "diagnostics.plot_colabel_covariance": lambda covariance, class_names=None, *, ax=None: None,
    "diagnostics.LabelIssues": lambda index, label, suggested, score: None,
    "integrations.transformers.SoftTargetTrainer": lambda *args, criterion, **kwargs: None,
}  # fmt: skip


def broken_parameters(released, current):
    """The names that a caller of ``released`` would trip over in ``current``."""
    old, new = (inspect.signature(function).parameters for function in (released, current))

    def is_kept(position, was):
        now = new.get(was.name)
        return (
            now is not None
            and now.kind == was.kind
            and (was.kind >= was.KEYWORD_ONLY or list(new)[position] == was.name)
            and was.default in (was.empty, now.default)
        )

    changed = [was.name for at, was in enumerate(old.values()) if not is_kept(at, was)]
    required = [
        now.name
        for now in new.values()
        if now.default is now.empty and now.kind not in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
    ]
    return changed + [name for name in required if name not in old]


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_signature_still_holds(name):
    if "transformers" in name:
        needs("transformers")
    assert broken_parameters(RELEASED[name], pkgutil.resolve_name(f"softtarget_ext.{name}")) == []


@pytest.mark.parametrize(
    ("current", "broken"),
    [
        (lambda a, b=1, *, c=2, d=3: None, []),
        (lambda a, b=2, *, c=2: None, ["b"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda a, d=3, b=1, *, c=2: None, ["b"]),
        (lambda a, b=1: None, ["c"]),
        (lambda a, b=1, *, c=2, d: None, ["d"]),
    ],
)
def test_the_comparison_finds_each_kind_of_break(current, broken):
    assert broken_parameters(lambda a, b=1, *, c=2: None, current) == broken
