"""What follows the fused pass: the sum over rows, and backward's multiplication."""

import triton
import triton.language as tl

from .flags import is_set
from .floats import store_float, to_float32, weighted


@triton.jit
def reduce_rows(
    tallies: tl.tensor,  # [2, rows]: loss, share of the mean's divisor
    loss: tl.tensor,
    scales: tl.tensor,  # [rows]
    rows: tl.tensor,
    is_mean: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """One program adds the rows up in a fixed order, which atomics would not have."""
    losses = tl.full((ROWS,), 0, tl.float64)
    shares = tl.full((ROWS,), 0, tl.float64)
    start = 0
    while start < rows:
        row = start + tl.arange(0, ROWS)
        losses += tl.load(tallies + row, row < rows, other=0.0).to(tl.float64)
        shares += tl.load(tallies + rows + row, row < rows, other=0.0).to(tl.float64)
        start += ROWS
    divisor = tl.where(is_mean != 0, tl.sum(shares), 1.0)
    store_float(loss, (tl.sum(losses) / divisor).to(tl.float32), None)

    # The fused pass has divided the gradient by the row count, which is usually the divisor.
    if (is_mean != 0) & (divisor != rows):
        correction = (rows.to(tl.float64) / divisor).to(tl.float32)
        start = 0
        while start < rows:
            row = start + tl.arange(0, ROWS)
            scale = tl.load(scales + row, row < rows)
            tl.store(scales + row, weighted(scale, correction), row < rows)
            start += ROWS


@triton.jit
def scale_rows(
    gradient: tl.tensor,  # [rows, CLASSES]
    scales: tl.tensor,  # [rows]
    upstream: tl.tensor,
    result: tl.tensor,  # [rows, CLASSES]
    rows: tl.tensor,
    upstream_stride: tl.tensor,
    is_in_place: tl.tensor,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    scale = tl.load(scales + row, row < rows)
    factor = weighted(scale, to_float32(tl.load(upstream + row * upstream_stride, row < rows)))
    changes = (row < rows) & ((factor != 1) | ~is_set(is_in_place))
    if tl.max(changes.to(tl.int32)) != 0:
        for start in range(0, CLASSES, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            at = row.to(tl.int64) * CLASSES + column
            mask = changes & (column < CLASSES)
            store_float(result + at, factor * to_float32(tl.load(gradient + at, mask)), mask)
