"""What the operators hand to a back end. ``csrc/operands.h`` mirrors these for the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._options import Options

MAX_DRAWS = 256
NO_LABEL = -1


class Batch(NamedTuple):
    """Contiguous rows, on the table's device."""

    logits: Tensor  # [rows, classes]. A sampled pass also takes rows with padding between them.
    target: Tensor | None  # int64 [rows], or probabilities [rows, classes]; None to observe
    samples: Tensor  # int64 [rows]: each row's sample number


class Rule(NamedTuple):
    """The hyper-parameters."""

    # float32 [beta, gamma]. Python floats would recompile at each new value and freeze in a graph.
    rates: Tensor
    weight: Tensor | None  # [classes]
    options: Options


class DenseTensors(NamedTuple):
    """A dense table. With no ``label_changes``, its labels are only read."""

    ema: Tensor  # float32 [samples, classes]
    # [samples]: int64 words with the labels, as :func:`to_words` makes them. Or int32 counts alone,
    # which are contiguous, or a view from :func:`visit_counts`.
    visits: Tensor
    label_changes: Tensor | None = None  # int64 [4]: a count, then the first's sample and labels

    def checks_labels(self, options: Options) -> bool:
        return options.check_labels and self.visits.dtype is torch.int64


class SampledTensors(NamedTuple):
    """A sampled table. With no ``labels`` none are checked."""

    drawn: Tensor  # int32 [samples, draws]: classes, in any order
    visits: Tensor  # int32 [samples]
    labels: Tensor | None = None  # int32 [samples]: each sample's last label, or NO_LABEL
    label_changes: Tensor | None = None  # as a dense table's


TableTensors = DenseTensors | SampledTensors


class TableRows(NamedTuple):
    """A batch's rows of a sampled table: row ``r`` has row ``positions[r]`` of the other fields.

    Those are the table's own tensors, to be read in place, or copies of the batch's rows.
    """

    drawn: Tensor
    visits: Tensor
    labels: Tensor | None
    positions: Tensor  # int64 [rows]


class Updates(NamedTuple):
    """What each row would write to a sampled table."""

    # int32 [rows, draws]. The old draws at a visit that does not draw; undefined where visits is 0.
    drawn: Tensor
    visits: Tensor  # int32 [rows]; 0 for a row that is ignored or not finite
    labels: Tensor | None  # int32 [rows], or None where labels are not checked


class Outputs(NamedTuple):
    """What the forward pass saves, since the table may have changed by the time of backward.

    The true gradient of a row is ``upstream * scale * gradient``. Under ``mean`` the kernels
    divide ``gradient`` by the divisor as they write it, so that ``scale`` is usually exactly 1
    and backward has nothing left to do. Ignored rows have scale 0.
    """

    loss: Tensor  # [rows] or a scalar
    gradient: Tensor  # [rows, classes]: mass * softmax(logits) - a constant
    factors: Tensor  # [2, rows]: scale, and mass. An ignored row has neither.
    # [4, rows], if they are wanted: the cross-entropy against the target alone, with no weight or
    # smoothing; whether the first largest logit is the label; the entropy of the prediction; and
    # whether the row is finite and had an average from an earlier visit. 0 for an ignored row.
    metrics: Tensor | None = None


def to_words(visits: Tensor, labels: Tensor) -> Tensor:
    """int64: the count in the low half and label + 1 in the high, so a bare count has no label."""
    return (labels.long() + 1) << 32 | visits.long() & (2**32 - 1)


def halves_of(words: Tensor) -> Tensor:
    """An int32 view, ``[samples, 2]``. The low half comes first on every supported machine."""
    return words[:, None].view(torch.int32)


def visit_counts(visits: Tensor) -> Tensor:
    """An int32 view of the counts in either kind of ``visits``."""
    return halves_of(visits)[:, 0] if visits.dtype is torch.int64 else visits


def labels_in(words: Tensor) -> Tensor:
    return (words >> 32).int() - 1


def arithmetic_dtype(logits: Tensor) -> torch.dtype:
    """The type of all arithmetic, and of probability targets, weights and factors."""
    return torch.float64 if logits.dtype is torch.float64 else torch.float32


def gradient_dtype(logits: Tensor) -> torch.dtype:
    """The type the gradient is kept in: float16 would underflow before loss scaling reached it."""
    return torch.float32 if logits.dtype is torch.float16 else logits.dtype
