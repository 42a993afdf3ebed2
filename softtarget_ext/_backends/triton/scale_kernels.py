"""The kernels that follow a pass: the sum over rows, and the multiplication in backward."""

from typing import NamedTuple

import triton
import triton.language as tl

from .divisor import LossTerms, with_counted_scale
from .flags import is_set
from .floats import store_float, to_float32, weighted


class Scaling(NamedTuple):
    """What backward multiplies each row by."""

    factors: tl.tensor  # [2, rows]: scale, mass
    upstream: tl.tensor
    upstream_stride: tl.tensor
    num_rows: tl.tensor
    is_in_place: tl.tensor


@triton.jit
def reduce_rows(
    terms: LossTerms,
    loss: tl.tensor,
    scales: tl.tensor,  # [rows]
    num_rows: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """One program adds the rows up in a fixed order, which atomics would not have."""
    applied = with_counted_scale(terms, num_rows).gradient_scale
    num_shares = tl.where(terms.is_mean != 0, num_rows, 0)
    losses = tl.full((ROWS,), 0, tl.float64)
    shares = tl.full((ROWS,), 0, tl.float64)
    start = 0
    while start < num_rows:
        row = start + tl.arange(0, ROWS)
        losses += tl.load(terms.buffer + row, row < num_rows, other=0.0).to(tl.float64)
        shares += tl.load(terms.buffer + num_rows + row, row < num_shares, other=0.0).to(tl.float64)
        start += ROWS
    divisor = tl.where(terms.is_mean != 0, tl.sum(shares), 1.0)
    store_float(loss, (tl.sum(losses) / divisor).to(tl.float32), None)

    # Confidences are part of the divisor, and are not known before the pass.
    if (1 / divisor).to(tl.float32) != applied:
        correction = (1 / (divisor * applied.to(tl.float64))).to(tl.float32)
        start = 0
        while start < num_rows:
            row = start + tl.arange(0, ROWS)
            scale = tl.load(scales + row, row < num_rows)
            tl.store(scales + row, weighted(scale, correction), row < num_rows)
            start += ROWS


@triton.jit
def scale_rows(
    gradient: tl.tensor,  # [rows, classes]
    result: tl.tensor,  # [rows, classes]
    scaling: Scaling,
    rows_per_program: tl.tensor,  # a multiple of the tile's rows
    TILE: tl.constexpr,
) -> None:
    """Usually no row changes, so a program first looks at all of its rows at once."""
    start = tl.program_id(0) * rows_per_program
    end = tl.minimum(start + rows_per_program, scaling.num_rows)
    _, changes = _read_factors(scaling, start + tl.arange(0, TILE.max_rows)[:, None], end)
    if tl.max(changes.to(tl.int32)) != 0:
        while start < end:
            row = start + tl.arange(0, TILE.rows)[:, None]
            factor, is_changed = _read_factors(scaling, row, end)
            _scale_tile(gradient, result, row, factor, is_changed, TILE)
            start += TILE.rows


@triton.jit
def _read_factors(scaling: Scaling, row: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's factor, and whether the row has to be written."""
    is_row = row < end
    scale = tl.load(scaling.factors + row, is_row)
    mass = tl.load(scaling.factors + scaling.num_rows + row, is_row)
    upstream = tl.load(scaling.upstream + row * scaling.upstream_stride, is_row)
    factor = weighted(scale, to_float32(upstream))
    # The pass has zeroed the ignored rows. A row of confidence 0 has a mass, and a gradient.
    is_finished = (factor == 1) | ((scale == 0) & (mass == 0))
    return factor, is_row & ~(is_finished & is_set(scaling.is_in_place))


@triton.jit
def _scale_tile(
    gradient: tl.tensor,
    result: tl.tensor,
    row: tl.tensor,
    factor: tl.tensor,
    mask: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A row's body is its whole vectors. The classes before and after it are taken one by one."""
    VECTOR: tl.constexpr = TILE.vector
    HAS_EDGES: tl.constexpr = TILE.classes % VECTOR != 0 or TILE.stride % VECTOR != 0
    row_start = row.to(tl.int64) * TILE.stride
    body_start = row_start
    body_size = TILE.classes
    if HAS_EDGES:
        body_start = (row_start + (VECTOR - 1)) // VECTOR * VECTOR
        head_size = (body_start - row_start).to(tl.int32)
        body_size = tl.maximum(TILE.classes - head_size, 0) // VECTOR * VECTOR
        lane = tl.arange(0, 2 * VECTOR)[None, :]
        edge = tl.where(lane < head_size, lane, lane + body_size)
        is_edge = mask & (edge < TILE.classes)
        at_edges = to_float32(tl.load(gradient + row_start + edge, is_edge))
    for start in range(0, TILE.classes, TILE.block):
        column = start + tl.arange(0, TILE.block)[None, :]
        is_body = mask & (column < body_size)
        values = to_float32(tl.load(gradient + body_start + column, is_body))
        store_float(result + body_start + column, factor * values, is_body)
    if HAS_EDGES:
        tl.debug_barrier()  # several threads may hold one class, and all have read it
        store_float(result + row_start + edge, factor * at_edges, is_edge)
