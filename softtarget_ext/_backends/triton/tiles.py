"""How rows are divided among programs and threads. This module imports without Triton.

A tile never depends on the batch size or on an address, so neither does the order of a row's sums.
"""

from dataclasses import dataclass

from ..alignment import pack_width

MAX_DENSE_CLASSES_IN_REGISTERS = 4096  # twice as many spill


@dataclass(frozen=True)
class Tile:
    """What one program holds at a time. Kernels take it as one compile-time constant."""

    classes: int
    rows: int
    block: int  # classes in a chunk. A row of one chunk stays in registers
    warps: int


def dense_tile(classes: int, is_interpreted: bool = False) -> Tile:
    block = max(16, _next_power_of_2(classes))
    if block > MAX_DENSE_CLASSES_IN_REGISTERS:
        block = 2048
    # The interpreter's time grows with the number of programs, and hardly with their size.
    rows = 16 if is_interpreted else max(1, 32 * pack_width(classes) // block)
    return Tile(classes=classes, rows=rows, block=block, warps=max(1, block // 512))


def divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def _next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
