"""A batch's own copy of its rows of a sampled table.

The ordinary single-process call runs on the copy. What it writes there is then sent, as packed rows
of int32 ``[draws + 2]``: the draws, the visits and the label.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends import select_backend
from .._checks import check_in_memory, check_updates
from .._operands import NO_LABEL, GatheredTensors, Rule, SampledTensors, Updates
from .._ops.visits import lock_of, mark_written
from .._options import INT32_MAX
from .ranges import Ranges, Rows

Compute = Callable[[Any, Any, Rule], Any]


class GatheredRows:
    def __init__(self, batch: Rows, ranges: Ranges, drawn: Tensor, visits: Tensor) -> None:
        """``drawn`` and ``visits`` have a row for each of the batch's, and are written to."""
        self._rows = len(visits)
        self._old_visits = visits.where(ranges.is_used, 0)
        positions = torch.arange(self._rows, device=visits.device)
        self._batch = ranges.ignoring_outside(batch)._replace(samples=positions)
        tensors = drawn, self._old_visits.clone(), batch.samples
        if not self._rows:  # a table must have a row
            tensors = F.pad(drawn, (0, 0, 0, 1)), F.pad(visits, (0, 1)), F.pad(tensors[2], (0, 1))
        labels = torch.full_like(tensors[1], NO_LABEL)
        self._tensors = GatheredTensors(*tensors, labels, batch.samples.new_zeros(4))

    def run(self, compute: Compute, rule: Rule) -> Any:
        return compute(self._batch, self._tensors, rule)

    def updates(self) -> Tensor:
        """The packed rows, with visits of 0 where nothing was recorded."""
        drawn, visits, _, labels, _ = self._tensors
        assert labels is not None
        drawn, visits, labels = drawn[: self._rows], visits[: self._rows], labels[: self._rows]
        # The count stops at its maximum, where a visit would not show.
        is_recorded = (visits != self._old_visits) | (visits == INT32_MAX)
        return pack(drawn, visits.where(is_recorded, 0), labels)


def pack(drawn: Tensor, visits: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([drawn, visits[:, None], labels[:, None]], 1)


def unpack(packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    drawn, visits, labels = (
        packed[:, columns].clone(memory_format=torch.contiguous_format)
        for columns in (slice(-2), -2, -1)
    )
    return drawn, visits, labels


def commit(samples: Tensor, packed: Tensor, table: SampledTensors, rule: Rule) -> None:
    """Write packed updates, of which the first for each sample counts."""
    if not len(samples):
        return
    drawn, visits, labels = unpack(packed)
    updates = Updates(drawn, visits, None if table.labels is None else labels)
    check_updates(samples, updates, table)
    check_in_memory(*table)
    with lock_of(table):
        select_backend(rule.options.backend, drawn).commit(samples, updates, table)
    mark_written(table)
