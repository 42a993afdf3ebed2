"""Links each row to the previous and next row of its sample, by comparing all pairs.

A dense pass must act as if it took the rows in order. The program that has a sample's first row
follows these links through its other rows, so no two programs touch one row of the table.
"""

import triton
import triton.language as tl

from .batch import NO_ROW


@triton.jit
def link_rows(
    samples: tl.tensor,  # [rows]
    labels: tl.tensor,  # [rows], or None
    links: tl.tensor,  # [2, rows]: previous, next
    num_rows: tl.tensor,
    ignore_index: tl.tensor,
    ROWS: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    key = _load_keys(samples, labels, row, num_rows, ignore_index)
    earlier = tl.full((ROWS, OTHERS), NO_ROW, tl.int32)
    later = tl.full((ROWS, OTHERS), num_rows, tl.int32)
    start = 0
    while start < num_rows:  # the interpreter has no `range` with a run-time bound
        other = start + tl.arange(0, OTHERS)[None, :]
        is_same = key[:, None] == _load_keys(samples, labels, other, num_rows, ignore_index)
        earlier = tl.where(is_same & (other < row[:, None]), other, earlier)
        later = tl.where(is_same & (other > row[:, None]), tl.minimum(other, later), later)
        start += OTHERS
    following = tl.min(later, 1)
    tl.store(links + row, tl.where(key >= 0, tl.max(earlier, 1), NO_ROW), row < num_rows)
    has_next = (key >= 0) & (following < num_rows)
    tl.store(links + num_rows + row, tl.where(has_next, following, NO_ROW), row < num_rows)


@triton.jit
def _load_keys(
    samples: tl.tensor,
    labels: tl.tensor,
    row: tl.tensor,
    num_rows: tl.tensor,
    ignore_index: tl.tensor,
) -> tl.tensor:
    """Ignored rows get -1 and are not linked, or one program would take all the padding."""
    key = tl.load(samples + row, row < num_rows, other=-1)
    if labels is not None:
        key = tl.where(tl.load(labels + row, row < num_rows, other=0) == ignore_index, -1, key)
    return key
