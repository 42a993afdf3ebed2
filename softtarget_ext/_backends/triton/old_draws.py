"""A sample's old draws and its label: the sparse classes, which the sweeps leave out."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._options import INT32_MAX
from .batch import KernelBatch, Rows, is_below

_NO_CLASS = tl.constexpr(INT32_MAX)


class OldDraws(NamedTuple):
    """Each field is [rows, slots]. The draws come first, as stored, and then the integer label."""

    column: tl.tensor
    is_draw: tl.tensor  # of a sample that has an average
    is_label: tl.tensor
    count: tl.tensor  # how many draws are of this class
    rank: tl.tensor  # how many are of a smaller class


@triton.jit
def read_old_draws(
    batch: KernelBatch, rows: Rows, drawn: tl.tensor, had_average: tl.tensor, TILE: tl.constexpr
) -> OldDraws:
    """``drawn`` points at each sample's draws. Asserts that they are in range."""
    slot = tl.arange(0, TILE.slots)[None, :]
    has_draws = rows.is_counted & had_average
    column = tl.load(drawn + slot, rows.is_counted & (slot < TILE.draws), other=0)
    is_draw = has_draws & (slot < TILE.draws)
    tl.device_assert(
        ~is_draw | is_below(column, TILE.classes),
        "SoftTarget: the table is damaged: a draw must be in [0, num_classes)",
    )
    is_label = tl.full(column.shape, 0, tl.int1)
    if batch.labels is not None:
        is_label = rows.is_counted & (slot == TILE.draws)
        column = tl.where(is_label, rows.label, column)
    is_class = is_below(column, TILE.classes)

    count = tl.full(column.shape, 0, tl.int32)
    rank = tl.full(column.shape, 0, tl.int32)
    for first in range(0, TILE.draws, TILE.draws_per_step):
        draw = first + tl.arange(0, TILE.draws_per_step)[None, :]
        others = tl.load(drawn + draw, has_draws & (draw < TILE.draws), other=_NO_CLASS)
        count += tl.sum((others[:, :, None] == column[:, None, :]).to(tl.int32), 1)
        rank += tl.sum((others[:, :, None] < column[:, None, :]).to(tl.int32), 1)
    return OldDraws(
        column=column,
        is_draw=is_draw & is_class,
        is_label=is_label & is_class,
        count=count,
        rank=rank,
    )


@triton.jit
def sorted_draw(old: OldDraws, position: tl.tensor) -> tl.tensor:
    """The draws that would be at ``position``, [rows, n], if each row's draws were sorted."""
    is_at_or_before = old.is_draw[:, None, :] & (old.rank[:, None, :] <= position[:, :, None])
    return tl.max(tl.where(is_at_or_before, old.column[:, None, :], 0), 2)
