"""The rule for a tile of rows, in the terms of ``csrc/rule.h``.

The new average and the target are both linear in the stored average, the prediction and the label.
So the schedule reduces to six coefficients, one sweep over a row gathers the sums that the gradient
needs, and a second writes the row out.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._options import INT32_MAX
from .flags import is_set
from .floats import FLOAT32_MAX, weighted

MAX_VISITS = tl.constexpr(INT32_MAX)


class KernelRule(NamedTuple):
    rates: tl.tensor  # [2]: beta, gamma
    weight: tl.tensor  # [classes], or None
    burn_in: tl.tensor
    update_every: tl.tensor
    ignore_index: tl.tensor
    label_smoothing: tl.tensor
    starts_at_label: tl.tensor
    lagged: tl.tensor
    weighs_by_confidence: tl.tensor


class Mix(NamedTuple):
    """The coefficients of the stored average, of softmax(logits) and of the smoothed label."""

    stored: tl.tensor
    prediction: tl.tensor
    label: tl.tensor


class Visit(NamedTuple):
    average: Mix  # the sample's average after this visit
    target: Mix
    had_average: tl.tensor
    has_average: tl.tensor  # after this visit
    writes_table: tl.tensor
    visits_after: tl.tensor


class Chunk(NamedTuple):
    """Some classes of each row.

    The average and the target each have a fixed part, which does not depend on the logits, and a
    live part, which is a multiple of the prediction.
    """

    column: tl.tensor
    logits: tl.tensor
    fixed_average: tl.tensor
    fixed_target: tl.tensor  # times the weight
    weight: tl.tensor


class Sums(NamedTuple):
    """Sums over the classes so far, with the logits shifted by the ``largest`` of them.

    Each part of the target has a mass, sum(w t), and a dot product with the shifted logits.
    """

    largest: tl.tensor
    exp: tl.tensor
    fixed_mass: tl.tensor
    fixed_dot: tl.tensor
    live_mass: tl.tensor
    live_dot: tl.tensor


class RowResult(NamedTuple):
    largest: tl.tensor
    inverse_sum: tl.tensor  # turns exp(logit - largest) into a probability
    mass: tl.tensor
    loss: tl.tensor
    is_finite: tl.tensor


@triton.jit
def plan_visit(
    rule: KernelRule, visits: tl.tensor, records: tl.tensor, OBSERVES: tl.constexpr
) -> Visit:
    had_average = visits > rule.burn_in
    if OBSERVES:
        visits = tl.maximum(visits, rule.burn_in)
        is_due = True
        starts_at_label = False
    else:
        is_due = (visits - rule.burn_in) % rule.update_every == 0
        starts_at_label = is_set(rule.starts_at_label)
    has_average = had_average | (records & (visits == rule.burn_in))
    writes_table = records & has_average & is_due

    stored = had_average.to(tl.float32)
    label = tl.where(starts_at_label, 1 - stored, 0.0)
    old = Mix(stored=stored, prediction=1 - stored - label, label=label)
    beta = tl.where(writes_table, tl.load(rule.rates), 1.0)
    average = Mix(
        stored=beta * old.stored,
        prediction=beta * old.prediction + (1 - beta),
        label=beta * old.label,
    )

    gamma = tl.where(has_average, tl.load(rule.rates + 1), 0.0)
    lagged = is_set(rule.lagged)
    target = Mix(
        stored=gamma * tl.where(lagged, old.stored, average.stored),
        prediction=gamma * tl.where(lagged, old.prediction, average.prediction),
        label=gamma * tl.where(lagged, old.label, average.label) + (1 - gamma),
    )
    return Visit(
        average=average,
        target=target,
        had_average=had_average,
        has_average=has_average,
        writes_table=writes_table,
        visits_after=tl.minimum(visits, MAX_VISITS - 1) + 1,
    )


@triton.jit
def make_chunk(
    visit: Visit,
    column: tl.tensor,
    logits: tl.tensor,
    stored: tl.tensor,
    label: tl.tensor,
    weight: tl.tensor,
) -> Chunk:
    return Chunk(
        column=column,
        logits=logits,
        fixed_average=tl.fma(visit.average.stored, stored, visit.average.label * label),
        fixed_target=tl.fma(visit.target.stored, stored, visit.target.label * label) * weight,
        weight=weight,
    )


@triton.jit
def empty_sums(ROWS: tl.constexpr, LANES: tl.constexpr) -> Sums:
    zero = tl.full((ROWS, 1, LANES), 0, tl.float32)
    # Not -inf, or a chunk of masked classes would be shifted to -inf - -inf, which is NaN.
    lowest = zero - FLOAT32_MAX
    return Sums(
        largest=lowest, exp=zero, fixed_mass=zero, fixed_dot=zero, live_mass=zero, live_dot=zero
    )


@triton.jit
def sum_chunk(chunk: Chunk, least_shift: tl.tensor) -> Sums:
    """The sums along axis 1, shifted by the largest logit or by ``least_shift`` if that is more."""
    largest = tl.maximum(tl.max(chunk.logits, 1, keep_dims=True), least_shift)
    shifted = chunk.logits - largest
    # The dot products go first, to free the registers of the shifted logits.
    fixed_dot = tl.sum(weighted(chunk.fixed_target, shifted), 1, keep_dims=True)
    exp = tl.exp(shifted)
    live = chunk.weight * exp
    return Sums(
        largest=largest,
        fixed_dot=fixed_dot,
        live_dot=tl.sum(weighted(live, shifted), 1, keep_dims=True),
        fixed_mass=tl.sum(chunk.fixed_target, 1, keep_dims=True),
        live_mass=tl.sum(live, 1, keep_dims=True),
        exp=tl.sum(exp, 1, keep_dims=True),
    )


@triton.jit
def merge_sums(earlier: Sums, later: Sums) -> Sums:
    """Rescale the earlier sums to the later shift, which is no smaller, and add."""
    earlier = _shifted_to(earlier, later.largest)
    return Sums(
        largest=later.largest,
        exp=later.exp + earlier.exp,
        fixed_mass=later.fixed_mass + earlier.fixed_mass,
        fixed_dot=later.fixed_dot + earlier.fixed_dot,
        live_mass=later.live_mass + earlier.live_mass,
        live_dot=later.live_dot + earlier.live_dot,
    )


@triton.jit
def total_sums(lanes: Sums) -> Sums:
    """The sums of whole rows, from those of their lanes, which are [rows, 1, lanes]."""
    # In two dimensions the totals get the layout of the chunks that they are used with.
    SHAPE: tl.constexpr = (lanes.exp.shape[0], lanes.exp.shape[2])
    lanes = Sums(
        largest=tl.reshape(lanes.largest, SHAPE),
        exp=tl.reshape(lanes.exp, SHAPE),
        fixed_mass=tl.reshape(lanes.fixed_mass, SHAPE),
        fixed_dot=tl.reshape(lanes.fixed_dot, SHAPE),
        live_mass=tl.reshape(lanes.live_mass, SHAPE),
        live_dot=tl.reshape(lanes.live_dot, SHAPE),
    )
    lanes = _shifted_to(lanes, tl.max(lanes.largest, 1, keep_dims=True))
    return Sums(
        largest=lanes.largest,
        exp=tl.sum(lanes.exp, 1, keep_dims=True),
        fixed_mass=tl.sum(lanes.fixed_mass, 1, keep_dims=True),
        fixed_dot=tl.sum(lanes.fixed_dot, 1, keep_dims=True),
        live_mass=tl.sum(lanes.live_mass, 1, keep_dims=True),
        live_dot=tl.sum(lanes.live_dot, 1, keep_dims=True),
    )


@triton.jit
def _shifted_to(sums: Sums, largest: tl.tensor) -> Sums:
    change = sums.largest - largest
    decay = tl.exp(change)
    live_mass = decay * sums.live_mass
    return Sums(
        largest=largest,
        exp=decay * sums.exp,
        fixed_mass=sums.fixed_mass,
        fixed_dot=sums.fixed_dot + weighted(sums.fixed_mass, change),
        live_mass=live_mass,
        live_dot=weighted(decay, sums.live_dot) + weighted(live_mass, change),
    )


@triton.jit
def finish_row(sums: Sums, target: Mix) -> RowResult:
    inverse_sum = 1 / sums.exp
    live = target.prediction * inverse_sum
    mass = sums.fixed_mass + live * sums.live_mass
    # No term is negative, so nothing cancels.
    loss = mass * tl.log(sums.exp) - sums.fixed_dot - live * sums.live_dot
    # A maximum drops NaN, so test the mass. A NaN or +inf logit, a row of -inf and a NaN target
    # all make it NaN.
    is_finite = tl.abs(mass) <= FLOAT32_MAX
    return RowResult(
        largest=sums.largest,
        inverse_sum=inverse_sum,
        mass=mass,
        loss=tl.where(is_finite, loss, float("nan")),
        is_finite=is_finite,
    )


@triton.jit
def average_at(visit: Visit, result: RowResult, chunk: Chunk, exp: tl.tensor) -> tl.tensor:
    """The new average. ``exp`` is ``exp(chunk.logits - result.largest)``."""
    return tl.fma(visit.average.prediction * result.inverse_sum, exp, chunk.fixed_average)


@triton.jit
def gradient_at(
    visit: Visit, result: RowResult, chunk: Chunk, exp: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """``scale * (mass * p - w t)``, or NaN in a row that is not finite."""
    slope = (result.mass - chunk.weight * visit.target.prediction) * result.inverse_sum
    return tl.where(result.is_finite, scale, float("nan")) * (slope * exp - chunk.fixed_target)
