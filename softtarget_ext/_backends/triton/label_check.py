"""The label check, in the terms of ``csrc/label_check.h``."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import _operands
from ..._options import INT32_MAX
from .per_row import in_any_row, row_max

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
    is_first = (later.value == earlier.value) & (later.column < earlier.column)
    is_larger = (later.value > earlier.value) | is_first
    return Argmax(
        value=tl.where(is_larger, later.value, earlier.value),
        column=tl.where(is_larger, later.column, earlier.column),
    )


@triton.jit
def reduce_argmax(lanes: Argmax) -> Argmax:
    value = row_max(lanes.value)
    columns = tl.where(lanes.value == value, lanes.column, _NO_COLUMN)
    return Argmax(value=value, column=-row_max(-columns))


@triton.jit
def report_changes(
    check: LabelCheck, sample: tl.tensor, before: tl.tensor, after: tl.tensor, mask: tl.tensor
) -> None:
    """Count the labels that differ from those before them. The first to be counted is described."""
    is_changed = mask & (before != after) & (before != NO_LABEL) & (after != NO_LABEL)
    if in_any_row(is_changed):  # sharing an atomic's result costs a barrier
        changes = tl.broadcast_to(check.changes, is_changed.shape)
        count = tl.atomic_add(changes + _COUNT, 1, is_changed, sem="relaxed")
        is_first = is_changed & (count == 0)
        tl.store(changes + _SAMPLE, sample, is_first)
        tl.store(changes + _BEFORE, before, is_first)
        tl.store(changes + _AFTER, after, is_first)
