"""Counts a mean's divisor before the pass, which can then write the finished gradient.

That leaves each row's scale at exactly 1, and backward with nothing to do. The count only saves
work: ``reduce_rows`` finds the divisor again from the rows' shares, and corrects any difference.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .batch import is_below
from .floats import FLOAT32_MAX, FLOAT32_MIN

_ROWS_PER_STEP = tl.constexpr(2048)


class LossTerms(NamedTuple):
    """What a pass leaves for ``reduce_rows``, and the factor that it puts into the gradient."""

    # [2 * rows + 1]: the losses; for a mean, their shares of the divisor; then the counted scale.
    buffer: tl.tensor
    is_mean: tl.tensor
    is_counted: tl.tensor
    gradient_scale: tl.tensor  # unless it is counted


class Count(NamedTuple):
    """The operands of ``count_divisor``. With no rows, no count is wanted."""

    labels: tl.tensor  # [rows]
    weight: tl.tensor  # [classes]. Read only if there are weights
    terms: tl.tensor  # LossTerms.buffer
    num_rows: tl.tensor
    num_weights: tl.tensor  # the class count, or 0
    ignore_index: tl.tensor


@triton.jit
def count_divisor(count: Count) -> None:
    """One program adds up the weights of the labels, in a fixed order."""
    shares = tl.full((_ROWS_PER_STEP,), 0, tl.float64)
    start = 0
    while start < count.num_rows:
        row = start + tl.arange(0, _ROWS_PER_STEP)
        label = tl.load(count.labels + row, row < count.num_rows, other=0)
        is_counted = (row < count.num_rows) & (label != count.ignore_index)
        share = is_counted.to(tl.float32)
        if count.num_weights != 0:  # the pass reports a label that is out of range
            is_class = is_counted & is_below(label, count.num_weights)
            share = tl.load(count.weight + label, is_class, other=0.0)
        shares += share.to(tl.float64)
        start += _ROWS_PER_STEP
    scale = (1 / tl.sum(shares)).to(tl.float32)
    # Any other scale would destroy the gradient, or the zeros of the ignored rows.
    is_normal = (tl.abs(scale) >= FLOAT32_MIN) & (tl.abs(scale) <= FLOAT32_MAX)
    tl.store(_counted_scale(count.terms, count.num_rows), tl.where(is_normal, scale, 1.0))


@triton.jit
def count_in_first_program(count: Count) -> None:
    """For a kernel that comes before the pass anyway, to save a launch."""
    if (tl.program_id(0) == 0) & (count.num_rows != 0):
        count_divisor(count)


@triton.jit
def with_counted_scale(terms: LossTerms, num_rows: tl.tensor) -> LossTerms:
    scale = tl.cast(terms.gradient_scale, tl.float32)
    if terms.is_counted != 0:
        scale = tl.load(_counted_scale(terms.buffer, num_rows))
    return LossTerms(terms.buffer, terms.is_mean, terms.is_counted, scale)


@triton.jit
def _counted_scale(buffer: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    return buffer + num_rows + num_rows  # twice the rows may overflow 32 bits
