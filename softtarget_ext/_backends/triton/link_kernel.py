"""Links the rows of each sample in a short batch, by comparing all pairs.

A dense pass must act as if it took the rows in order. The program that has a sample's first row
follows these links through its other rows, so no two programs touch one row of the table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .batch import NO_ROW, is_below
from .divisor import Count, count_in_first_program


class Keys(NamedTuple):
    """Rows whose mark is ``left_out`` belong to no sample."""

    samples: tl.tensor  # [rows]
    marks: tl.tensor  # [rows], or None
    left_out: tl.tensor
    num_rows: tl.tensor


class Relatives(NamedTuple):
    """Other rows of each row's sample, or NO_ROW."""

    first: tl.tensor
    following: tl.tensor


@triton.jit
def link_rows(
    keys: Keys,  # ignored rows are left out, or one program would take all the padding
    links: tl.tensor,  # [2, rows]: an earlier row, the next row
    count: Count,
    ROWS: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    relatives = find_relatives(keys, row, load_keys(keys, row), OTHERS)
    tl.store(links + row, relatives.first, row < keys.num_rows)
    tl.store(links + keys.num_rows + row, relatives.following, row < keys.num_rows)
    count_in_first_program(count)


@triton.jit
def find_relatives(keys: Keys, row: tl.tensor, key: tl.tensor, OTHERS: tl.constexpr) -> Relatives:
    same = tl.full((row.shape[0], OTHERS), keys.num_rows, tl.int32)
    later = same
    start = 0
    while start < keys.num_rows:  # the interpreter has no `range` with a run-time bound
        other = start + tl.arange(0, OTHERS)[None, :]
        is_same = key[:, None] == load_keys(keys, other)
        same = tl.where(is_same, tl.minimum(other, same), same)
        later = tl.where(is_same & (other > row[:, None]), tl.minimum(other, later), later)
        start += OTHERS
    first, following = tl.min(same, 1), tl.min(later, 1)
    return Relatives(
        first=tl.where((key >= 0) & (first < row), first, NO_ROW),
        following=tl.where((key >= 0) & (following < keys.num_rows), following, NO_ROW),
    )


@triton.jit
def load_keys(keys: Keys, row: tl.tensor) -> tl.tensor:
    """Each row's sample, or -1."""
    is_row = is_below(row, keys.num_rows)
    key = tl.load(keys.samples + row, is_row, other=-1)
    if keys.marks is not None:
        key = tl.where(tl.load(keys.marks + row, is_row, other=0) == keys.left_out, -1, key)
    return key
