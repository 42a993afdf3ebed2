"""Run-time flags, which kernels take as integers."""

import triton
import triton.language as tl


@triton.jit
def is_set(flag: tl.tensor) -> tl.tensor:
    """The flag as a [1, 1] mask.

    When the interpreter broadcasts the result of a scalar comparison, it gives it the operands'
    type, and loads and stores refuse that as a mask. So a scalar is broadcast, then compared.
    """
    return tl.full((1, 1), flag, tl.int32) != 0
