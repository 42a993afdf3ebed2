"""What the trainer adds to its logs."""

import logging
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer
from transformers.utils import logging as transformers_logging

from ..._data.dataset import is_map_style
from ..._module.distillation import DistillationLoss
from ._loss import Criterion

# In the order of the criterion's totals, after the count of rows.
METRICS = ("cross_entropy", "mean_token_accuracy", "entropy", "soft_share")

# It takes Transformers' handler, but not its level, which hides information by default.
_LOGGER = logging.getLogger("transformers.softtarget")
_LOGGER.setLevel(logging.INFO)
_TABLE_OPTIONS = ("gamma", "beta", "burn_in", "update_every", "label_smoothing", "online")


class Totals:
    """Sums over the labelled rows since the last log. They stay on the device until then."""

    def __init__(self, device: torch.device) -> None:
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self._sums = torch.zeros(1 + len(METRICS), dtype=dtype, device=device)

    def add(self, totals: Tensor) -> None:
        # As the trainer's own loss leaves out a step that overflowed.
        self._sums += totals.where(totals.isfinite().all(), 0).to(self._sums.device)

    def take_means(self, trainer: Trainer) -> dict[str, float]:
        """Over all ranks, each of which must call it."""
        rows, *sums = trainer.accelerator.gather(self._sums[None]).sum(0).tolist()
        self._sums.zero_()
        return {name: total / rows for name, total in zip(METRICS, sums, strict=True) if rows}


def announce(trainer: Trainer, line: str) -> None:
    if trainer.is_world_process_zero() and transformers_logging.get_verbosity() <= logging.WARNING:
        _LOGGER.info("SoftTarget: %s", line)


def describe(criterion: Criterion, collator: Any, dataset: Any, unit: str) -> str:
    """``unit`` is what a row of the table belongs to."""
    items = f"{len(dataset):,} items" if is_map_style(dataset) else "a stream"
    if isinstance(criterion, DistillationLoss):
        options = _options(criterion, "gamma", "temperature", "label_smoothing")
        return f"distilling from {items} with a teacher's draws; {options}; no table"
    counted = f"{collator.num_rows:,} {unit}" if collator.num_rows else f"{items} with an index"
    state = criterion.state_dict()
    size = sum(tensor.numel() * tensor.itemsize for tensor in state.values())
    kind = "dense table" if criterion.draws is None else f"table of {criterion.draws} draws"
    return (
        f"{counted} and {criterion.num_classes:,} classes; {_options(criterion, *_TABLE_OPTIONS)}; "
        f"a {'sharded ' * criterion.shard}{kind}, {size / 1e6:,.2f} MB"
    )


def _options(criterion: Any, *names: str) -> str:
    return ", ".join(f"{name}={getattr(criterion, name)}" for name in names)
