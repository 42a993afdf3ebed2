"""What both passes share: their operands, the rule for a tile of rows, the label check and metrics.

As in ``csrc/rule.h``, the new average and the target are both linear in the stored average, the
prediction and the label. So the schedule reduces to six coefficients, one sweep over a row gathers
the sums that the gradient needs, and a second writes the row out.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import _operands
from ..._operands import Batch, Rule
from ..._options import INT32_MAX
from .variant import (
    IS_INTERPRETED,
    Float32,
    Float32s,
    Int32,
    Int32s,
    Int64,
    Int64s,
)

NO_ROW = tl.constexpr(-1)
NO_LABEL = tl.constexpr(_operands.NO_LABEL)
NO_CLASS = tl.constexpr(INT32_MAX)  # larger than any class
FLOAT32_MAX = tl.constexpr(torch.finfo(torch.float32).max)
METRICS_STEP = tl.constexpr(1024)  # the most classes that the metrics' loops take at a time

_MASK_GAP = tl.constexpr(1000.0)
_MAX_VISITS = tl.constexpr(INT32_MAX)
_IS_INTERPRETED = tl.constexpr(IS_INTERPRETED)
# The entries of a table's label_changes.
_COUNT, _SAMPLE, _BEFORE, _AFTER = map(tl.constexpr, range(4))


class KernelBatch(NamedTuple):
    """With neither labels nor probabilities, the pass observes."""

    logits: tl.tensor  # [rows, classes], in the sampled pass with a row stride
    labels: tl.tensor  # [rows], or None
    probabilities: tl.tensor  # [rows, classes], or None
    samples: Int64s  # [rows]
    num_rows: Int32
    num_samples: Int64


class KernelRule(NamedTuple):
    rates: Float32s  # [2]: beta, gamma
    weight: tl.tensor  # [classes], or None
    burn_in: Int32
    update_every: Int32
    ignore_index: Int64
    label_smoothing: Float32
    starts_at_label: Int32
    lagged: Int32
    weighs_by_confidence: Int32


class LabelCheck(NamedTuple):
    """A run-time flag turns it off, so a pass computes the same bits with and without it."""

    is_on: Int32
    records: Int32  # whether it also writes the labels, and counts their changes
    labels: Int32s  # [samples] of a sampled table; a dense one has them beside its visits
    changes: Int64s  # [4]


class TileRows(NamedTuple):
    """The rows that a program is working on. Each field has one value for each row."""

    row: tl.tensor  # NO_ROW where the tile has no row
    sample: tl.tensor
    label: tl.tensor  # NO_LABEL if the batch has no integer labels
    is_counted: tl.tensor  # not ignored, and of a sample in the table


class Mix(NamedTuple):
    """The coefficients of the stored average, of softmax(logits) and of the smoothed label."""

    stored: tl.tensor
    prediction: tl.tensor
    label: tl.tensor


class Visit(NamedTuple):
    average: Mix  # the sample's average after this visit
    target: Mix
    masked_label: tl.tensor  # the label's coefficient at a masked class, which has no other
    had_average: tl.tensor
    has_average: tl.tensor  # after this visit
    updates_average: tl.tensor
    writes_table: tl.tensor  # also to clear an average that is forgotten
    visits_after: tl.tensor


class Chunk(NamedTuple):
    """Some classes of each row.

    The average and the target each have a fixed part, which does not depend on the logits, and a
    live part, which is a multiple of the prediction.
    """

    column: tl.tensor
    logits: tl.tensor
    label: tl.tensor  # smoothed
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


class Argmax(NamedTuple):
    """The first largest class of a probability target, which counts as its label."""

    value: tl.tensor
    column: tl.tensor


@triton.jit
def read_rows(
    batch: KernelBatch, rule: KernelRule, row: tl.tensor, CLASSES: tl.constexpr
) -> TileRows:
    """Asserts that the rows' samples and labels are in range."""
    is_row = row < batch.num_rows
    sample = tl.load(batch.samples + row, is_row, other=0)
    label = tl.full(row.shape, NO_LABEL, tl.int64)
    is_counted = is_row
    if batch.labels is not None:
        label = tl.load(batch.labels + row, is_row, other=0)
        is_counted &= label != rule.ignore_index
        tl.device_assert(
            ~is_counted | is_below(label, CLASSES),
            "SoftTarget: target must be in [0, num_classes) or ignore_index",
        )
    is_in_table = is_below(sample, batch.num_samples)
    tl.device_assert(~is_counted | is_in_table, "SoftTarget: index must be in [0, num_samples)")
    return TileRows(
        row=tl.where(is_row, row, NO_ROW),
        sample=sample,
        label=label.to(tl.int32),
        is_counted=is_counted & is_in_table,
    )


@triton.jit
def smoothed_label(
    batch: KernelBatch,
    rule: KernelRule,
    label: tl.tensor,
    column: tl.tensor,
    probabilities: tl.tensor,
    CLASSES: tl.constexpr,
) -> tl.tensor:
    """The smoothed label at ``column``, from ``label`` or ``probabilities`` as the batch has it."""
    floor = rule.label_smoothing / CLASSES
    if batch.labels is not None:
        smoothed = tl.where(column == label, floor + (1 - rule.label_smoothing), floor)
    else:
        smoothed = floor + (1 - rule.label_smoothing) * probabilities
    return smoothed


@triton.jit
def plan_visit(
    rule: KernelRule,
    visits: tl.tensor,
    forgets: tl.tensor,  # the label has changed, so the sample starts anew
    records: tl.tensor,
    OBSERVES: tl.constexpr,
) -> Visit:
    visits = tl.where(forgets, 0, visits)
    had_average = visits > rule.burn_in
    if OBSERVES:
        visits = tl.maximum(visits, rule.burn_in)
        is_due = True
        starts_at_label = False
    else:
        is_due = (visits - rule.burn_in) % rule.update_every == 0
        starts_at_label = is_set(rule.starts_at_label)
    has_average = had_average | (records & (visits == rule.burn_in))
    updates_average = records & has_average & is_due

    stored = had_average.to(tl.float32)
    fresh = has_average.to(tl.float32) - stored  # so in burn-in the average is zeros
    label = tl.where(starts_at_label, fresh, 0.0)
    old = Mix(stored=stored, prediction=fresh - label, label=label)
    beta = tl.where(updates_average, tl.load(rule.rates), 1.0)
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
        masked_label=1 - gamma,
        had_average=had_average,
        has_average=has_average,
        updates_average=updates_average,
        writes_table=updates_average | (records & forgets),
        visits_after=tl.minimum(visits, _MAX_VISITS - 1) + 1,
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
        label=label,
        fixed_average=tl.fma(visit.average.stored, stored, visit.average.label * label),
        fixed_target=tl.fma(visit.target.stored, stored, visit.target.label * label) * weight,
        weight=weight,
    )


@triton.jit
def is_masked(logits: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Whether a class is so far below the row's largest logit that it counts as masked out."""
    return logits - largest < -_MASK_GAP


@triton.jit
def apply_mask(visit: Visit, chunk: Chunk, largest: tl.tensor) -> Chunk:
    """Take the average's part out of the target of masked classes. Their live part is 0 already."""
    label_part = visit.masked_label * chunk.label * chunk.weight
    return Chunk(
        column=chunk.column,
        logits=chunk.logits,
        label=chunk.label,
        fixed_average=chunk.fixed_average,
        fixed_target=tl.where(is_masked(chunk.logits, largest), label_part, chunk.fixed_target),
        weight=chunk.weight,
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


# The label check.


@triton.jit
def empty_argmax(ROWS: tl.constexpr, LANES: tl.constexpr) -> Argmax:
    return Argmax(
        value=tl.full((ROWS, LANES), float("-inf"), tl.float32),
        column=tl.full((ROWS, LANES), NO_LABEL, tl.int32),
    )


@triton.jit
def merge_argmax(earlier: Argmax, later: Argmax) -> Argmax:
    is_first = (later.value == earlier.value) & (later.column < earlier.column)
    is_larger = (later.value > earlier.value) | is_first
    return Argmax(
        value=tl.where(is_larger, later.value, earlier.value),
        column=tl.where(is_larger, later.column, earlier.column),
    )


@triton.jit
def reduce_argmax(lanes: Argmax) -> Argmax:
    value = row_max(lanes.value)
    columns = tl.where(lanes.value == value, lanes.column, NO_CLASS)
    return Argmax(value=value, column=-row_max(-columns))


@triton.jit
def read_label(check: LabelCheck, rows: TileRows) -> tl.tensor:
    """Each sample's last label, or NO_LABEL."""
    label = tl.full(rows.sample.shape, NO_LABEL, tl.int32)
    if check.is_on != 0:
        label = tl.load(check.labels + rows.sample, rows.is_counted, other=NO_LABEL)
    return label


@triton.jit
def has_changed(before: tl.tensor, after: tl.tensor) -> tl.tensor:
    return (before != after) & (before != NO_LABEL) & (after != NO_LABEL)


@triton.jit
def report_changes(
    check: LabelCheck, sample: tl.tensor, before: tl.tensor, after: tl.tensor, mask: tl.tensor
) -> None:
    """Count the labels that differ from those before them. The first to be counted is described."""
    is_changed = mask & has_changed(before, after)
    if in_any_row(is_changed):  # sharing an atomic's result costs a barrier
        changes = tl.broadcast_to(check.changes, is_changed.shape)
        count = tl.atomic_add(changes + _COUNT, 1, is_changed, sem="relaxed")
        is_first = is_changed & (count == 0)
        tl.store(changes + _SAMPLE, sample, is_first)
        tl.store(changes + _BEFORE, before, is_first)
        tl.store(changes + _AFTER, after, is_first)


# The metrics, as in csrc/rule.h.


@triton.jit
def score_target(
    batch: KernelBatch,
    rows: TileRows,
    largest: tl.tensor,
    inverse_sum: tl.tensor,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The cross-entropy against the plain target, and whether the logits' argmax is its label.

    It reads the logits, so it must come before a gradient is written over them.
    """
    logits = batch.logits + row_offset(rows.row, STRIDE)
    log_of_sum = -tl.log(inverse_sum)
    if batch.probabilities is not None:
        label, mass, dot = _sum_probabilities(batch, rows, logits, largest, TILE)
        label_logit = logit_at(logits, label, rows.is_counted, TILE.classes)
        cross_entropy = weighted(mass, log_of_sum) - dot
        is_candidate = rows.is_counted & (mass == mass)  # NaN is no label
    else:
        label = rows.label
        label_logit = logit_at(logits, label, rows.is_counted, TILE.classes)
        cross_entropy = log_of_sum - (label_logit - largest)
        is_candidate = rows.is_counted

    # Only an earlier class can take a tie, unless the maximum has dropped a NaN.
    is_finite = inverse_sum <= FLOAT32_MAX
    is_candidate &= ~is_finite | (label_logit == largest)
    rivals = tl.where(is_candidate, tl.where(is_finite, label, TILE.classes), 0)
    return cross_entropy, is_candidate & ~_is_outranked(logits, label, label_logit, rivals, TILE)


@triton.jit
def entropy_of(inverse_sum: tl.tensor, exp_dot: tl.tensor) -> tl.tensor:
    """``exp_dot`` is the dot product of the shifted logits and their exponentials."""
    return -tl.log(inverse_sum) - exp_dot * inverse_sum


@triton.jit
def store_metrics(
    batch: KernelBatch,
    metrics: tl.tensor,
    rows: TileRows,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    fourth: tl.tensor,
) -> None:
    at, step, is_row = metrics + rows.row, tl.cast(batch.num_rows, tl.int64), rows.row != NO_ROW
    tl.store(at, tl.where(rows.is_counted, first.to(tl.float32), 0.0), is_row)
    tl.store(at + step, tl.where(rows.is_counted, second.to(tl.float32), 0.0), is_row)
    tl.store(at + 2 * step, tl.where(rows.is_counted, third.to(tl.float32), 0.0), is_row)
    tl.store(at + 3 * step, tl.where(rows.is_counted, fourth.to(tl.float32), 0.0), is_row)


@triton.jit
def logit_at(
    logits: tl.tensor, column: tl.tensor, mask: tl.tensor, CLASSES: tl.constexpr
) -> tl.tensor:
    """-inf outside the mask, or the row."""
    is_class = mask & is_below(column, CLASSES)
    values = to_float32(tl.load(logits + column, is_class, other=0.0))
    return tl.where(is_class, values, float("-inf"))


@triton.jit
def _is_outranked(
    logits: tl.tensor,
    label: tl.tensor,
    label_logit: tl.tensor,
    rivals: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Whether argmax takes one of the first ``rivals`` classes. As in torch, NaN is the largest."""
    STEP: tl.constexpr = min(TILE.block, METRICS_STEP)
    found = tl.full((TILE.rows, STEP), 0, tl.int32)
    start = 0
    end = largest_of_rows(rivals)
    while start < end:
        column = start + tl.arange(0, STEP)[None, :]
        logit = logit_at(logits, column, column < rivals, TILE.classes)
        is_nan, is_earlier = logit != logit, column < label
        is_ahead = is_nan | (logit > label_logit) | ((logit == label_logit) & is_earlier)
        found |= tl.where(label_logit != label_logit, is_nan & is_earlier, is_ahead).to(tl.int32)
        start += STEP
    return row_max(found) != 0


@triton.jit
def _sum_probabilities(
    batch: KernelBatch, rows: TileRows, logits: tl.tensor, largest: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Their first largest class, their mass, and their dot product with the shifted logits."""
    STEP: tl.constexpr = min(TILE.block, METRICS_STEP)
    probabilities = batch.probabilities + row_offset(rows.row, TILE.classes)
    mass = tl.full((TILE.rows, STEP), 0, tl.float32)
    dot = mass
    argmax = empty_argmax(TILE.rows, STEP)
    for start in range(0, TILE.classes, STEP):
        column = start + tl.arange(0, STEP)[None, :]
        is_class = rows.is_counted & (column < TILE.classes)
        given = tl.load(probabilities + column, is_class, other=0.0)
        mass += given
        dot += weighted(given, logit_at(logits, column, is_class, TILE.classes) - largest)
        candidates = Argmax(value=tl.where(is_class, given, float("-inf")), column=column)
        argmax = merge_argmax(argmax, candidates)
    return reduce_argmax(argmax).column, row_sum(mass), row_sum(dot)


# Values that belong to a whole row are scalars, or [rows, 1] in a tile of several rows. The
# compiler gives every tensor a layout, even one of shape [1, 1], and moves it between layouts
# through shared memory, with barriers. A scalar has no layout.


@triton.jit
def row_sum(values: tl.tensor) -> tl.tensor:
    sums = tl.sum(values, 1)
    return tl.sum(sums, 0) if values.shape[0] == 1 else sums[:, None]


@triton.jit
def row_max(values: tl.tensor) -> tl.tensor:
    maxima = tl.max(values, 1)
    return tl.max(maxima, 0) if values.shape[0] == 1 else maxima[:, None]


@triton.jit
def largest_of_rows(value: tl.tensor) -> tl.tensor:
    """A scalar, for loops and branches, which all rows of a tile take together."""
    return value if len(value.shape) == 0 else tl.max(value)


@triton.jit
def in_any_row(condition: tl.tensor) -> tl.tensor:
    return largest_of_rows(condition.to(tl.int32)) != 0


@triton.jit
def is_set(flag: tl.tensor) -> tl.tensor:
    """The flag as a mask.

    When the interpreter broadcasts the result of a scalar comparison, it gives it the operands'
    type, which loads and stores refuse as a mask. So there the flag is broadcast first.
    """
    if _IS_INTERPRETED:
        flag = tl.full((1, 1), flag, tl.int32)
    return flag != 0


@triton.jit
def is_below(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Whether ``index`` is in [0, size)."""
    return (index >= 0) & (index < size)


@triton.jit
def row_offset(row: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Where each row starts in a tensor that may have over 2**31 elements."""
    return row.to(tl.int64) * STRIDE


# Float32 arithmetic on memory of any float type. The interpreter's own casts to and from bfloat16
# truncate, and get subnormal numbers wrong.


@triton.jit
def to_float32(values: tl.tensor) -> tl.tensor:
    if _IS_INTERPRETED and values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def round_to(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 values to the nearest of ``DTYPE``, ties to even."""
    if _IS_INTERPRETED and DTYPE.is_bf16():
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        values = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def store_float(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, round_to(values, pointers.dtype.element_ty), mask)


@triton.jit
def weighted(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """A term of weight 0 is 0, even where the value is infinite."""
    return tl.where(weight != 0, weight * value, 0.0)


def kernel_batch(batch: Batch, visits: Tensor) -> KernelBatch:
    logits, target, samples = batch
    has_labels = target is not None and target.dtype is torch.int64
    labels, probabilities = (target, None) if has_labels else (None, target)
    return KernelBatch(logits, labels, probabilities, samples, samples.numel(), visits.numel())


def kernel_rule(rule: Rule) -> KernelRule:
    options = rule.options
    return KernelRule(
        rule.rates,
        rule.weight,
        options.burn_in,
        options.update_every,
        options.ignore_index,
        options.label_smoothing,
        options.init == "label",
        options.lagged,
        options.weighs_by_confidence,
    )


def label_check(labels: Tensor | None, changes: Tensor | None, has_labels: bool) -> LabelCheck:
    """Without ``changes``, the table's labels are only read."""
    is_on = has_labels and labels is not None
    return LabelCheck(is_on, is_on and changes is not None, labels, changes)
