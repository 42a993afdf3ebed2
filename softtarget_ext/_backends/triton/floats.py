"""Float32 arithmetic on memory of any float type."""

import math

import triton
import triton.language as tl

from .variant import IS_INTERPRETED

FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)
FLOAT32_MIN = tl.constexpr(2.0**-126)  # the least normal number
LOG2_E = tl.constexpr(math.log2(math.e))
# The interpreter's own casts to and from bfloat16 truncate, and get subnormal numbers wrong.
EMULATES_CASTS = tl.constexpr(IS_INTERPRETED)


@triton.jit
def to_float32(values: tl.tensor) -> tl.tensor:
    if EMULATES_CASTS and values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def round_to(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 values to the nearest of ``DTYPE``, ties to even."""
    if EMULATES_CASTS and DTYPE.is_bf16():
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        values = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def store_float(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, round_to(values, pointers.dtype.element_ty), mask)


@triton.jit
def exp_of(values: tl.tensor) -> tl.tensor:
    """Two instructions. ``tl.exp`` takes three more, to keep subnormal results."""
    return tl.exp2(values * LOG2_E)


@triton.jit
def weighted(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """A term of weight 0 is 0, even where the value is infinite."""
    return tl.where(weight != 0, weight * value, 0.0)
