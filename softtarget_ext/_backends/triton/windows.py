"""16-byte accesses to rows that start at any address.

A long row is swept in windows that start ``shift`` classes early, at the vector boundary before the
row, so lane ``j`` holds the classes ``c`` with ``(c + shift) % block == j``. The first and last
``edge`` classes are peeled off, as their vectors may reach outside the row. The rest is the body.

Whatever the shift, the same classes meet in one lane, in the same order. So sums that are kept for
each lane are only rotated by the shift, and their exact total has the same bits at any address.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .floats import round_to
from .tiles import ACCESS_BYTES

_ACCESS_BYTES = tl.constexpr(ACCESS_BYTES)


class Window(NamedTuple):
    first: tl.tensor  # the class in each row's lane 0, which may be negative
    is_whole: tl.tensor  # [rows, block]: the lane's vector lies wholly inside the row
    is_body: tl.tensor
    is_at_edge: tl.tensor  # a scalar: some lane may be outside the body


@triton.jit
def shift_of(row_start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """How many classes past a vector boundary each row starts. A short row starts on one."""
    SIZE: tl.constexpr = row_start.dtype.element_ty.primitive_bitwidth // 8
    MASK: tl.constexpr = TILE.vector - 1 if TILE.edge > 0 else 0
    return (row_start.to(tl.int64).to(tl.uint32) // SIZE).to(tl.int32) & MASK


@triton.jit
def window_at(start: tl.tensor, shift: tl.tensor, TILE: tl.constexpr) -> Window:
    """``start`` is a multiple of the block."""
    BODY_END: tl.constexpr = TILE.classes - TILE.edge
    first = -shift + start
    lane = tl.arange(0, TILE.block)[None, :]
    # A thread knows its places in a vector at compile time, so it needs no register for each lane.
    place = lane % TILE.vector
    vector_start = first + lane // TILE.vector * TILE.vector
    return Window(
        first=first,
        is_whole=(vector_start >= 0) & (vector_start <= TILE.classes - TILE.vector),
        is_body=(place >= TILE.edge - vector_start) & (place < BODY_END - vector_start),
        is_at_edge=(start == 0) | (start + TILE.block > BODY_END),
    )


@triton.jit
def edge_columns(TILE: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, 2 * TILE.edge)[None, :]
    return tl.where(lane < TILE.edge, lane, lane + (TILE.classes - 2 * TILE.edge))


@triton.jit
def load_vectors(
    row_start: tl.tensor, window: Window, mask: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The body of the rows in ``mask``, and perhaps some of their edges. The rest is 0."""
    return tl.load(_pointers(row_start, window, TILE), mask & window.is_whole, other=0.0)


@triton.jit
def store_vectors(
    row_start: tl.tensor, window: Window, mask: tl.tensor, values: tl.tensor, TILE: tl.constexpr
) -> None:
    """Round and store the body, and perhaps some of the edges.

    The stores are streaming, so that they do not evict logits that are still to be read again.
    """
    values = round_to(values, row_start.dtype.element_ty)
    pointers = _pointers(row_start, window, TILE)
    tl.store(pointers, values, mask & window.is_whole, cache_modifier=".cs")


@triton.jit
def _pointers(row_start: tl.tensor, window: Window, TILE: tl.constexpr) -> tl.tensor:
    """``vector_width`` has chosen a vector for which the logits' shift aligns every tensor."""
    SIZE: tl.constexpr = row_start.dtype.element_ty.primitive_bitwidth // 8
    ALIGNMENT: tl.constexpr = min(TILE.vector * SIZE, _ACCESS_BYTES)
    # The lane is added last, so that a thread's accesses share one address register.
    pointers = row_start + window.first + tl.arange(0, TILE.block)[None, :]
    return tl.multiple_of(pointers, [SIZE, ALIGNMENT])
