"""The rule for a tile of rows, in the terms of ``csrc/rule.h``.

The new average and the target are both linear in the stored average, the prediction and the label.
So the schedule comes down to six coefficients, one sweep over a row gathers every sum that the loss
needs, and a second writes the row out. What belongs to a whole row has shape [rows, 1].
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._options import INT32_MAX
from .flags import is_set
from .floats import weighted

MOST_VISITS = tl.constexpr(INT32_MAX)
FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)


class KernelRule(NamedTuple):
    """``Rule`` as kernels take it. Each scalar's default is its type in a kernel's signature."""

    rates: tl.tensor
    weight: tl.tensor
    burn_in: tl.tensor = "i32"
    update_every: tl.tensor = "i32"
    ignore_index: tl.tensor = "i64"
    label_smoothing: tl.tensor = "fp32"
    starts_at_label: tl.tensor = "i32"
    lagged: tl.tensor = "i32"
    weighs_by_confidence: tl.tensor = "i32"


class Mix(NamedTuple):
    """The coefficients of the table's row, of softmax(logits) and of the smoothed label."""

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
    """Neighbouring classes of each row. Past the row's end, logits are -inf and the rest 0.

    The average and the target each have a fixed part, known before the softmax's divisor is, and
    a live part that is a multiple of the prediction.
    """

    column: tl.tensor
    logits: tl.tensor
    fixed_average: tl.tensor
    fixed_target: tl.tensor  # times the weight
    weight: tl.tensor


class Sums(NamedTuple):
    """Sums over the classes so far, of logits less the ``largest``.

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
    old = Mix(stored, 1 - stored - label, label)
    kept = tl.where(writes_table, tl.load(rule.rates), 1.0)
    average = Mix(kept * old.stored, kept * old.prediction + (1 - kept), kept * old.label)

    gamma = tl.where(has_average, tl.load(rule.rates + 1), 0.0)
    lagged = is_set(rule.lagged)
    target = Mix(
        gamma * tl.where(lagged, old.stored, average.stored),
        gamma * tl.where(lagged, old.prediction, average.prediction),
        gamma * tl.where(lagged, old.label, average.label) + (1 - gamma),
    )
    visits_after = tl.minimum(visits, MOST_VISITS - 1) + 1
    return Visit(average, target, had_average, has_average, writes_table, visits_after)


@triton.jit
def sum_chunk(chunk: Chunk, floor: tl.tensor) -> Sums:
    """The sums of one chunk, shifted by its largest logit or by ``floor`` if that is larger."""
    largest = tl.maximum(tl.max(chunk.logits, 1, keep_dims=True), floor)
    shifted = chunk.logits - largest
    # The dot products go first, to free the registers of the shifted logits.
    fixed_dot = tl.sum(weighted(chunk.fixed_target, shifted), 1, keep_dims=True)
    exp = tl.exp(shifted)
    live = chunk.weight * exp
    live_dot = tl.sum(weighted(live, shifted), 1, keep_dims=True)
    fixed_mass = tl.sum(chunk.fixed_target, 1, keep_dims=True)
    live_mass = tl.sum(live, 1, keep_dims=True)
    return Sums(largest, tl.sum(exp, 1, keep_dims=True), fixed_mass, fixed_dot, live_mass, live_dot)


@triton.jit
def merge_sums(earlier: Sums, later: Sums) -> Sums:
    """Restate the earlier sums for the later shift, which is no smaller, and add."""
    change = earlier.largest - later.largest
    decay = tl.exp(change)
    live_mass = decay * earlier.live_mass
    return Sums(
        later.largest,
        later.exp + decay * earlier.exp,
        later.fixed_mass + earlier.fixed_mass,
        later.fixed_dot + earlier.fixed_dot + weighted(earlier.fixed_mass, change),
        later.live_mass + live_mass,
        later.live_dot + weighted(decay, earlier.live_dot) + weighted(live_mass, change),
    )


@triton.jit
def finish_row(sums: Sums, target: Mix) -> RowResult:
    inverse_sum = 1 / sums.exp
    live = target.prediction * inverse_sum
    mass = sums.fixed_mass + live * sums.live_mass
    # No term is negative, so nothing cancels.
    loss = mass * tl.log(sums.exp) - sums.fixed_dot - live * sums.live_dot
    # A maximum drops NaN. The mass does not: NaN, +inf, a row of -inf and a NaN target spoil it.
    is_finite = tl.abs(mass) <= FLOAT32_MAX
    loss = tl.where(is_finite, loss, float("nan"))
    return RowResult(sums.largest, inverse_sum, mass, loss, is_finite)
