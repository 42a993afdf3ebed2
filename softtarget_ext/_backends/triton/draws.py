"""Systematic sampling from a sample's new average, in the terms of ``csrc/draws.h``.

The average is laid out on a line in two segments: the old draws in class order, and then the dense
part, a mix of the prediction and the label. The draws are the classes under evenly spaced points.

The dense segment is ordered by group. Group ``g`` has the ``g``-th run of ``group_width`` classes
of every chunk, so its mass follows from the first sweep's sums for each lane. A point finds its
group from those masses, and then its class by reading that one group's logits again.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .batch import KernelBatch, Rows, gather_inputs, is_below, smoothed_label
from .floats import exp_of, weighted
from .lane_sums import Masses, RowSums
from .old_draws import OldDraws, sorted_draw
from .per_row import exact_row_sum, in_3d, in_any_row, row_sum
from .rule import KernelRule, Mix, RowResult, Visit
from .windows import edge_columns

# The dense segment is measured in integers, whose sums are exact in any order. This is a mass of 1.
_UNITS = tl.constexpr(2**30)


class DrawPlan(NamedTuple):
    offset: tl.tensor  # of the first point, in units of the points' spacing
    boundary: tl.tensor  # between the segments, in the same units
    kept: tl.tensor  # how many points fall among the old draws
    # The coefficients of the dense segment, scaled to a total mass of 1.
    of_exp: tl.tensor
    of_label: tl.tensor


class Groups(NamedTuple):
    """The dense segment, in integer units."""

    start: tl.tensor  # [rows, groups]
    length: tl.tensor  # of the whole segment


@triton.jit
def write_new_draws(
    batch: KernelBatch,
    rule: KernelRule,
    rows: Rows,
    visit: Visit,
    result: RowResult,
    old: OldDraws,
    sums: RowSums,
    seed: tl.tensor,
    destination: tl.tensor,  # points at each row's new draws
    mask: tl.tensor,  # the rows that draw
    TILE: tl.constexpr,
) -> None:
    label_mass = 1.0
    if batch.probabilities is not None:  # they need not sum to 1
        label_mass = exact_row_sum(sums.body.label)
        if TILE.edge > 0:
            label_mass += exact_row_sum(sums.edges.label)
    plan = _plan(visit.average, result, label_mass, _offset(seed, visit.visits_after), TILE.draws)
    groups = _measure_groups(plan, sums, TILE)

    for first in range(0, TILE.draws, TILE.draws_per_step):
        draw = first + tl.arange(0, TILE.draws_per_step)[None, :]
        is_wanted = mask & (draw < TILE.draws)
        position = (draw.to(tl.float32) + plan.offset) * (TILE.draws / plan.boundary)
        column = sorted_draw(old, tl.minimum(position, TILE.draws - 1).to(tl.int32))
        if in_any_row(mask & (plan.kept < tl.minimum(first + TILE.draws_per_step, TILE.draws))):
            is_dense = is_wanted & (draw >= plan.kept)
            found = _draw_dense(batch, rule, rows, result, plan, groups, draw, is_dense, TILE)
            column = tl.where(is_dense, found, column)
        tl.store(destination + draw, column, is_wanted)


@triton.jit
def _plan(
    average: Mix, result: RowResult, label_mass: tl.tensor, offset: tl.tensor, DRAWS: tl.constexpr
) -> DrawPlan:
    dense_mass = average.prediction + weighted(average.label, label_mass)
    has_mass = average.stored + dense_mass > 0  # if not, the target is zeros: take the prediction
    prediction = tl.where(has_mass, average.prediction, 1.0)
    dense_mass = tl.where(has_mass, dense_mass, 1.0)
    boundary = tl.div_rn(average.stored, average.stored + dense_mass) * DRAWS
    return DrawPlan(
        offset=offset,
        boundary=boundary,
        # With no dense mass, rounding must not leave a point beyond the boundary.
        kept=tl.where(dense_mass > 0, tl.ceil(boundary - offset).to(tl.int32), DRAWS),
        of_exp=prediction / dense_mass * result.inverse_sum,
        of_label=average.label / dense_mass,
    )


@triton.jit
def _measure_groups(plan: DrawPlan, sums: RowSums, TILE: tl.constexpr) -> Groups:
    units = tl.reshape(_to_units(plan, sums.body), (TILE.rows, TILE.groups, TILE.group_width))
    runs = tl.sum(units, 2)
    start = tl.cumsum(runs, 1) - runs
    length = row_sum(runs)
    if TILE.edge > 0:
        group = tl.arange(0, TILE.groups)[None, :]
        # The first `shift` lanes of each run belong to the group before, and wrap round at run 0.
        is_early = tl.arange(0, TILE.group_width)[None, None, :] < in_3d(sums.shift)
        early = tl.sum(tl.where(is_early, units, 0), 2)
        start += early - row_sum(tl.where(group == 0, early, 0))

        edge_units = _to_units(plan, sums.edges)
        edge_group = edge_columns(TILE) % TILE.block // TILE.group_width
        is_before = edge_group[:, :, None] < group[:, None, :]
        start += tl.sum(tl.where(is_before, edge_units[:, :, None], 0), 1)
        length += row_sum(edge_units)
    return Groups(start=start, length=length)


@triton.jit
def _to_units(plan: DrawPlan, masses: Masses) -> tl.tensor:
    of_label = plan.of_label * _UNITS * masses.label + 0.5
    return tl.fma(plan.of_exp * _UNITS, masses.exp, of_label).to(tl.int32)


@triton.jit
def _draw_dense(
    batch: KernelBatch,
    rule: KernelRule,
    rows: Rows,
    result: RowResult,
    plan: DrawPlan,
    groups: Groups,
    draw: tl.tensor,  # [1, n]: which points
    mask: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The class under each point."""
    fraction = (draw.to(tl.float32) - plan.boundary + plan.offset) / (TILE.draws - plan.boundary)
    point = (tl.maximum(fraction, 0.0) * groups.length.to(tl.float32)).to(tl.int32)
    point = tl.minimum(point, groups.length - 1)

    # The group ends after the point, so it has mass.
    starts = groups.start[:, None, :]
    is_passed = starts <= point[:, :, None]
    group = tl.sum(is_passed.to(tl.int32), 2) - 1
    start = tl.max(tl.where(is_passed, starts, 0), 2)
    end = tl.min(tl.where(is_passed, in_3d(groups.length), starts), 2)

    # Finer units within the group, with room for the rounding of each of its lanes.
    zoom = 1 / (end - start + (TILE.group_width + TILE.edge)).to(tl.float32) * _UNITS
    remaining = ((point - start).to(tl.float32) * zoom).to(tl.int32)
    found = tl.full(point.shape, 0, tl.int32)
    for first in range(0, TILE.group_size, TILE.members_per_step):
        member = first + tl.arange(0, TILE.members_per_step)[None, None, :]
        column = member // TILE.group_width * TILE.block + member % TILE.group_width
        column += group[:, :, None] * TILE.group_width
        is_class = mask[:, :, None] & is_below(column, TILE.classes)
        mass = _dense_mass(batch, rule, rows, result, plan, column, is_class, TILE)
        units = (mass * (zoom * _UNITS)[:, :, None]).to(tl.int32)
        # Rounding can put the point past the group's end, where there may be no mass. So take the
        # last class that has mass and starts at or before the point.
        is_candidate = (units > 0) & (tl.cumsum(units, 2) - units <= remaining[:, :, None])
        found = tl.maximum(found, tl.max(tl.where(is_candidate, column, 0), 2))
        remaining -= tl.sum(units, 2)
    return found


@triton.jit
def _dense_mass(
    batch: KernelBatch,
    rule: KernelRule,
    rows: Rows,
    result: RowResult,
    plan: DrawPlan,
    column: tl.tensor,  # [rows, m, n]
    mask: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    inputs = gather_inputs(batch, rule, in_3d(rows.row), column, mask, TILE)
    mass = in_3d(plan.of_exp) * exp_of(inputs.logits - in_3d(result.largest))
    if batch.labels is not None or batch.probabilities is not None:
        label = smoothed_label(
            batch, rule, in_3d(rows.label), column, inputs.probabilities, TILE.classes
        )
        mass += in_3d(plan.of_label) * tl.maximum(label, 0.0)
    return tl.where(mask, mass, 0.0)


@triton.jit
def _offset(seed: tl.tensor, visits: tl.tensor) -> tl.tensor:
    """Uniform in (0, 1). ``visits`` is the sample's count after the visit that draws."""
    bits = _mix_bits(seed.to(tl.uint32) + 0x9E3779B9)
    bits = _mix_bits(bits ^ (seed >> 32).to(tl.uint32))
    bits = _mix_bits(bits + visits.to(tl.uint32))
    return ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23


@triton.jit
def _mix_bits(bits: tl.tensor) -> tl.tensor:
    """The finaliser of MurmurHash3 (Austin Appleby, public domain)."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16
