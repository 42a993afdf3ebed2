"""Run-time flags, which kernels take as integers."""

import triton
import triton.language as tl

from .variant import IS_INTERPRETED

_IS_INTERPRETED = tl.constexpr(IS_INTERPRETED)


@triton.jit
def is_set(flag: tl.tensor) -> tl.tensor:
    """The flag as a mask.

    When the interpreter broadcasts the result of a scalar comparison, it gives it the operands'
    type, which loads and stores refuse as a mask. So there the flag is broadcast first.
    """
    if _IS_INTERPRETED:
        flag = tl.full((1, 1), flag, tl.int32)
    return flag != 0
