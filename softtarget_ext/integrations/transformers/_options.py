"""The criterion that ``softtarget={...}`` stands for, and whether a run is long enough for it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._module.loss import SoftTargetLoss
from ..._warnings import warn
from ._tasks import Task

# A fine-tune is short. A language model's first predictions are already worth keeping, but a
# classifier's new head predicts noise. docs/results.md has the measurements.
_LANGUAGE_MODEL = {"gamma": 0.7, "burn_in": 0, "update_every": 1}
_CLASSIFIER = {"burn_in": 1, "update_every": 1}
_DRAWS = 16
_LARGEST_DENSE_BYTES = 2**28


def check_arguments(criterion: Any, softtarget: Any) -> None:
    if criterion is not None and softtarget is not None:
        raise ValueError("pass criterion or softtarget, not both: softtarget builds a criterion")
    if not isinstance(criterion, SoftTargetLoss | None):
        raise TypeError(f"criterion must be a SoftTargetLoss, got {type(criterion).__name__}")
    if not isinstance(softtarget, Mapping | None):
        raise TypeError(
            "softtarget must be a dict of SoftTargetLoss's options, "
            f"got {type(softtarget).__name__}"
        )
    if "num_samples" in (softtarget or {}):
        raise ValueError(
            "softtarget cannot set num_samples, which the trainer counts: to size the table "
            "yourself, pass criterion=SoftTargetLoss(num_samples, num_classes) instead"
        )


def build_criterion(
    num_samples: int, task: Task, options: Mapping[str, Any], device: torch.device
) -> SoftTargetLoss:
    """``options`` are the constructor's, with ``num_classes``."""
    classes = options["num_classes"]
    is_large = classes > _DRAWS and 4 * num_samples * classes > _LARGEST_DENSE_BYTES
    draws = _DRAWS if is_large or options.get("shard") else None
    defaults = _LANGUAGE_MODEL if task.generates else _CLASSIFIER
    settings: dict[str, Any] = {**defaults, "draws": draws, "device": device, **options}
    return SoftTargetLoss(num_samples, **settings)


def warn_if_too_short(criterion: SoftTargetLoss, epochs: int) -> bool:
    """Warn if no sample will meet an average from an earlier visit. Returns whether it did."""
    burn_in = criterion.burn_in
    if criterion.gamma == 0 or not criterion.online:
        return False
    # A table may come filled, by refresh() or an earlier run.
    if epochs > burn_in + 1 or (local_visits(criterion) > burn_in + 1 - epochs).any():
        return False
    warn(
        f"SoftTarget cannot take effect in {epochs} epoch(s) with burn_in={burn_in}: averages "
        f"start in epoch {burn_in + 1}, where they only scale cross-entropy's gradient. Call "
        f"trainer.refresh() before train(), train for {burn_in + 2} epochs or more"
        + (", or lower burn_in" if burn_in else "")
    )
    return True


def local_visits(criterion: SoftTargetLoss) -> Tensor:
    """The visits of the samples that this rank holds."""
    visits = criterion.visits
    return visits.to_local() if isinstance(visits, DTensor) else visits
