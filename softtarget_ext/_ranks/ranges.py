"""The range check of labels and sample numbers, left on the device for a header to carry.

A GPU kernel would stop its own process with an assertion, and leave the other ranks waiting.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import check_labels, check_samples
from .._operands import Batch
from .._ops.linear.inputs import HeadBatch
from .._tables import Table


class Lookup(NamedTuple):
    """The rows of a call that has no logits."""

    target: Tensor | None
    samples: Tensor


Rows = Batch | HeadBatch | Lookup


class Ranges:
    def __init__(self, batch: Rows, table: Table, ignore_index: int) -> None:
        target, samples = batch.target, batch.samples
        self._labels = None if target is None or target.is_floating_point() else target
        self._samples, self._table, self._ignore_index = samples, table, ignore_index
        self.is_outside = (samples < 0) | (samples >= table.num_samples)
        if self._labels is None:
            self.is_used = ~self.is_outside  # in range, and not ignored
            return
        counted = self._labels != ignore_index
        self.is_outside |= (self._labels < 0) | (self._labels >= table.num_classes)
        self.is_outside &= counted
        self.is_used = counted ^ self.is_outside

    def ignoring_outside(self, batch: Rows) -> Rows:
        """``batch``, in which a label is ignored if it or its sample is out of range."""
        if self._labels is None:
            return batch
        return batch._replace(target=torch.where(self.is_used, self._labels, self._ignore_index))

    def error(self) -> IndexError | None:
        """What one process would raise. Waits for the device."""
        try:
            if self._labels is not None:
                labels = self._labels[self.is_outside]
                check_labels(labels, self._table.num_classes, self._ignore_index)
            check_samples(self._samples[self.is_outside], self._table.num_samples)
        except IndexError as error:
            return error
        return None
