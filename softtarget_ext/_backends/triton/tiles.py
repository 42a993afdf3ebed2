"""How rows are divided among programs and threads. This module imports without Triton.

A row's results must not depend on the batch size or on its address. So a tile depends on neither,
except for the width of the sampled pass's accesses, whose sums are exact in any order.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._operands import gradient_dtype
from ..alignment import pack_width

# The longest rows that stay in registers.
MAX_DENSE_CLASSES_IN_REGISTERS = 4096  # twice as many spill
MAX_SAMPLED_CLASSES_IN_REGISTERS = {True: 8192, False: 4096}  # by reads_only_logits
# Up to here, one launch finds repeated samples by comparing all pairs of rows.
MAX_ROWS_COMPARED = 4096
RUN_REACH = 64  # in a longer batch, a row is compared with this many on each side
ACCESS_BYTES = 16  # the widest load or store

_MAX_VECTOR = ACCESS_BYTES // 2
_MIN_BLOCK = 16
_SCALE_TILE_SIZE = 4096
_SCALE_PROGRAMS = 1024  # about as many as a large GPU runs at once


@dataclass(frozen=True)
class Tile:
    """What one program holds at a time. Kernels take it as one compile-time constant."""

    classes: int
    rows: int
    block: int  # classes in a chunk. A row of one chunk stays in registers
    warps: int


@dataclass(frozen=True)
class SampledTile(Tile):
    """``sampled.py`` explains vectors, edges and groups."""

    stride: int  # between the rows of the logits, and of the gradient
    vector: int  # classes in one access
    edge: int  # classes peeled off each end of a long row; 0 for a short one
    lane_capacity: int  # a power of 2 that is at least the number of classes in a lane
    draws: int
    slots: int  # room for the old draws and the label
    groups: int
    group_width: int  # a group's classes in each chunk
    group_size: int  # its classes in all chunks, counting any past the row's end
    members_per_step: int  # the classes of a group that are searched at once
    draws_per_step: int


@dataclass(frozen=True)
class ScaleTile(Tile):
    """Backward's tile. A program takes several of them in turn."""

    stride: int  # between the rows of the gradient, and of the result
    vector: int  # classes in one access
    max_rows: int  # of a program

    def rows_per_program(self, rows: int) -> int:
        return min(divide_up(rows, _SCALE_PROGRAMS * self.rows) * self.rows, self.max_rows)


def dense_tile(classes: int, is_interpreted: bool = False) -> Tile:
    block = max(_MIN_BLOCK, next_power_of_2(classes))
    warps = max(1, block // 512)
    if block > MAX_DENSE_CLASSES_IN_REGISTERS:
        # In an odd row each class is an access of its own, and sixteen of them a thread spill.
        block, warps = 2048, 8 if classes % 2 else 4
    # The interpreter's time grows with the number of programs, and hardly with their size.
    rows = 16 if is_interpreted else max(1, 32 * pack_width(classes) // block)
    return Tile(classes=classes, rows=rows, block=block, warps=warps)


def scale_tile(classes: int, stride: int, vector: int) -> ScaleTile:
    block = min(max(_MIN_BLOCK, next_power_of_2(classes)), _SCALE_TILE_SIZE)
    # With more rows, their factors would pass through shared memory.
    rows = min(_SCALE_TILE_SIZE // block, 64)
    return ScaleTile(
        classes=classes, rows=rows, block=block, warps=8, stride=stride, vector=vector, max_rows=128
    )


def reads_only_logits(target_dtype: torch.dtype | None, has_weight: bool) -> bool:
    """Whether the logits are all that the sampled pass reads of each class."""
    return not has_weight and target_dtype is not torch.float32


def sampled_tile(
    classes: int,
    stride: int,
    draws: int,
    vector: int,
    only_logits: bool,
    is_interpreted: bool = False,
) -> SampledTile:
    slots = next_power_of_2(draws + 1)
    if classes <= MAX_SAMPLED_CLASSES_IN_REGISTERS[only_logits]:
        block = max(_MIN_BLOCK, next_power_of_2(classes))
        warps = max(1, block // 512, slots // 64)
    else:
        block = 4096 if only_logits else 2048  # the others keep more sums for each lane
        warps = 8
    # A draw searches the groups and then one group, which is least work if both are sqrt(classes).
    groups = min(next_power_of_2(math.isqrt(classes)), block // _MAX_VECTOR)
    group_size = divide_up(classes, block) * (block // groups)
    step_size = 4 * 32 * warps  # four values a thread
    members = min(next_power_of_2(group_size), step_size)
    rows, draws_per_step = 1, max(1, step_size // max(groups, members, slots))
    if is_interpreted:  # its time grows with the number of steps too
        rows, draws_per_step = min(max(4, 2**15 // block), 2**11 // slots), max(draws_per_step, 32)
    return SampledTile(
        classes=classes,
        rows=rows,
        block=block,
        warps=warps,
        stride=stride,
        vector=vector,
        edge=_MAX_VECTOR if classes > block else 0,
        lane_capacity=next_power_of_2(divide_up(classes, block)),
        draws=draws,
        slots=slots,
        groups=groups,
        group_width=block // groups,
        group_size=group_size,
        members_per_step=members,
        draws_per_step=min(draws_per_step, next_power_of_2(draws)),
    )


def row_stride(matrix: Tensor) -> int:
    """With fewer than two rows, torch may give a contiguous matrix any stride."""
    rows, classes = matrix.shape
    return matrix.stride(0) if rows > 1 else classes


def vector_width(logits: Tensor, *others: Tensor | None, only_logits: bool) -> int:
    """How many classes the sampled pass can access at once in these [rows, classes] tensors.

    It is 1 unless their rows all start equally far past a vector boundary, as whole tensors' do.
    """
    classes, stride = logits.shape[1], row_stride(logits)
    # A thread must hold the same classes of logits and gradient, or every chunk would pass
    # through shared memory. So float16, whose gradient is float32, is read 8 bytes at a time.
    vector = ACCESS_BYTES // gradient_dtype(logits).itemsize
    shift = logits.data_ptr() // logits.itemsize
    if classes <= MAX_SAMPLED_CLASSES_IN_REGISTERS[only_logits]:
        # The block has no room to shift a short row, so every row must start on a boundary.
        vector, shift = math.gcd(vector, classes, stride), 0
    for tensor in (logits, *others):
        if tensor is not None:
            width = min(vector, ACCESS_BYTES // tensor.itemsize)
            start = tensor.data_ptr() // tensor.itemsize
            if (start - shift) % width or (row_stride(tensor) - stride) % width:
                return 1
    return vector


def class_boundaries() -> list[int]:
    """The largest class count of each code path on a GPU, in rising order.

    The paths are several rows in a dense program (with an odd class count, with an even one, and
    with a multiple of 4), a dense row in registers, and a sampled row in registers (plain or
    not). Longer rows are swept in chunks.
    """
    counts = range(1, MAX_DENSE_CLASSES_IN_REGISTERS)
    several_rows = {pack_width(count): count for count in counts if dense_tile(count).rows > 1}
    in_registers = {MAX_DENSE_CLASSES_IN_REGISTERS, *MAX_SAMPLED_CLASSES_IN_REGISTERS.values()}
    return sorted({*several_rows.values(), *in_registers})


def divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
