"""Values that belong to a whole row: scalars, or [rows, 1] in a tile of several rows.

The compiler gives every tensor a layout, even one of shape [1, 1], and moves it between layouts
through shared memory, with barriers. A scalar has no layout.
"""

import triton
import triton.language as tl

from .floats import FLOAT32_MAX

_EXPONENT_BITS = tl.constexpr(0x7F800000)


@triton.jit
def row_numbers(ROWS: tl.constexpr) -> tl.tensor:
    """The rows of this program."""
    row = tl.program_id(0) * ROWS
    if ROWS > 1:
        row += tl.arange(0, ROWS)[:, None]
    return row


@triton.jit
def row_sum(values: tl.tensor) -> tl.tensor:
    sums = tl.sum(values, 1)
    return tl.sum(sums, 0) if values.shape[0] == 1 else sums[:, None]


@triton.jit
def exact_row_sum(values: tl.tensor, BOUND: tl.constexpr = None) -> tl.tensor:
    """A fixed-point sum of at most 2**14 values a row, which has the same bits in any order.

    ``BOUND``, a power of 2 that limits their magnitude, saves finding the largest.
    """
    if BOUND is None:
        largest = tl.maximum(row_max(tl.abs(values)), 2.0**-79)  # the unit stays normal
        bound = (largest.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    else:
        bound = BOUND
    unit = bound * 2.0**-47  # a power of 2, so scaling by it is exact
    exact = row_sum((values * (1 / unit)).to(tl.int64)).to(tl.float32) * unit
    rounded = row_sum(values)  # integers lose NaN and infinity
    return tl.where(tl.abs(rounded) <= FLOAT32_MAX, exact, rounded)


@triton.jit
def row_max(values: tl.tensor) -> tl.tensor:
    maxima = tl.max(values, 1)
    return tl.max(maxima, 0) if values.shape[0] == 1 else maxima[:, None]


@triton.jit
def largest_of_rows(value: tl.tensor) -> tl.tensor:
    """A scalar, for loops and branches, which all rows of a tile take together."""
    return value if len(value.shape) == 0 else tl.max(value)


@triton.jit
def in_any_row(condition: tl.tensor) -> tl.tensor:
    return largest_of_rows(condition.to(tl.int32)) != 0


@triton.jit
def in_3d(value: tl.tensor) -> tl.tensor:
    """For broadcasting against [rows, m, n]."""
    return value if len(value.shape) == 0 else value[:, :, None]
