"""The label check, in the terms of ``csrc/label_check.h``."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import _operands
from ..._options import INT32_MAX

NO_LABEL = tl.constexpr(_operands.NO_LABEL)
_NO_COLUMN = tl.constexpr(INT32_MAX)
# The entries of a table's label_changes.
_COUNT, _SAMPLE, _BEFORE, _AFTER = map(tl.constexpr, range(4))


class LabelCheck(NamedTuple):
    """A run-time flag turns it off, so a pass computes the same bits with and without it."""

    is_on: tl.tensor
    labels: tl.tensor  # [samples]
    changes: tl.tensor  # [4]


class Argmax(NamedTuple):
    """The first largest class of a probability target, which counts as its label."""

    value: tl.tensor
    column: tl.tensor


@triton.jit
def empty_argmax(ROWS: tl.constexpr, LANES: tl.constexpr) -> Argmax:
    return Argmax(
        value=tl.full((ROWS, LANES), float("-inf"), tl.float32),
        column=tl.full((ROWS, LANES), NO_LABEL, tl.int32),
    )


@triton.jit
def merge_argmax(earlier: Argmax, later: Argmax) -> Argmax:
    is_larger = later.value > earlier.value
    return Argmax(
        value=tl.where(is_larger, later.value, earlier.value),
        column=tl.where(is_larger, later.column, earlier.column),
    )


@triton.jit
def reduce_argmax(lanes: Argmax) -> Argmax:
    value = tl.max(lanes.value, 1, keep_dims=True)
    columns = tl.where(lanes.value == value, lanes.column, _NO_COLUMN)
    return Argmax(value=value, column=tl.min(columns, 1, keep_dims=True))


@triton.jit
def report_changes(
    check: LabelCheck, sample: tl.tensor, before: tl.tensor, after: tl.tensor, mask: tl.tensor
) -> None:
    """Count the labels that differ from those before them. The first to be counted is described."""
    is_changed = mask & (before != after) & (before != NO_LABEL) & (after != NO_LABEL)
    if tl.max(is_changed.to(tl.int32)) != 0:  # sharing an atomic's result costs a barrier
        changes = tl.broadcast_to(check.changes, is_changed.shape)
        count = tl.atomic_add(changes + _COUNT, 1, is_changed, sem="relaxed")
        is_first = is_changed & (count == 0)
        tl.store(changes + _SAMPLE, sample, is_first)
        tl.store(changes + _BEFORE, before, is_first)
        tl.store(changes + _AFTER, after, is_first)
