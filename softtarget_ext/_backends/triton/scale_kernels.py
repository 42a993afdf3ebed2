"""The kernels that follow a pass: the sum over rows, and the multiplication in backward."""

import triton
import triton.language as tl

from .flags import is_set
from .floats import store_float, to_float32, weighted


@triton.jit
def reduce_rows(
    loss_terms: tl.tensor,  # [2, rows]: loss, share of the mean's divisor
    loss: tl.tensor,
    scales: tl.tensor,  # [rows]
    num_rows: tl.tensor,
    is_mean: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """One program adds the rows up in a fixed order, which atomics would not have."""
    losses = tl.full((ROWS,), 0, tl.float64)
    shares = tl.full((ROWS,), 0, tl.float64)
    start = 0
    while start < num_rows:
        row = start + tl.arange(0, ROWS)
        losses += tl.load(loss_terms + row, row < num_rows, other=0.0).to(tl.float64)
        shares += tl.load(loss_terms + num_rows + row, row < num_rows, other=0.0).to(tl.float64)
        start += ROWS
    divisor = tl.where(is_mean != 0, tl.sum(shares), 1.0)
    store_float(loss, (tl.sum(losses) / divisor).to(tl.float32), None)

    # The pass has divided the gradient by the row count, which is usually the divisor.
    if (is_mean != 0) & (divisor != num_rows):
        correction = (num_rows.to(tl.float64) / divisor).to(tl.float32)
        start = 0
        while start < num_rows:
            row = start + tl.arange(0, ROWS)
            scale = tl.load(scales + row, row < num_rows)
            tl.store(scales + row, weighted(scale, correction), row < num_rows)
            start += ROWS


@triton.jit
def scale_rows(
    gradient: tl.tensor,  # [rows, classes]
    scales: tl.tensor,  # [rows]
    upstream: tl.tensor,
    result: tl.tensor,  # [rows, classes]
    num_rows: tl.tensor,
    upstream_stride: tl.tensor,
    is_in_place: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    is_row = row < num_rows
    scale = tl.load(scales + row, is_row)
    factor = weighted(scale, to_float32(tl.load(upstream + row * upstream_stride, is_row)))
    changes = is_row & ((factor != 1) | ~is_set(is_in_place))
    if tl.max(changes.to(tl.int32)) != 0:
        for start in range(0, TILE.classes, TILE.block):
            column = start + tl.arange(0, TILE.block)[None, :]
            offset = row.to(tl.int64) * TILE.classes + column
            mask = changes & (column < TILE.classes)
            values = to_float32(tl.load(gradient + offset, mask))
            store_float(result + offset, factor * values, mask)
