"""The pass for a sampled table: blend, loss, gradient and new draws. It only reads the table.

The stored average is 0 except at the old draws, and an integer label is flat except at one class.
So the two sweeps leave those sparse classes out of the target, and their gradient is then replaced.

A short row is read once and stays in registers. A long row is read twice, the second time from its
end, which is the part most likely to be in the cache. Every sum is kept for each lane, so threads
exchange nothing until a sweep has ended.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._checks import check_table_rows
from ..._operands import Batch, Outputs, Rule, TableRows, Updates
from . import tiles
from .reduction import (
    KernelOutputs,
    kernel_outputs,
    launch_count,
    operand_types,
    reduce_loss,
    with_gradient_scale,
    write_row_outputs,
)
from .rule import (
    FLOAT32_MAX,
    NO_CLASS,
    NO_LABEL,
    NO_ROW,
    Argmax,
    Chunk,
    KernelBatch,
    KernelRule,
    LabelCheck,
    Mix,
    RowResult,
    Sums,
    TileRows,
    Visit,
    apply_mask,
    average_at,
    empty_argmax,
    entropy_of,
    finish_row,
    gradient_at,
    has_changed,
    in_any_row,
    is_below,
    is_masked,
    is_set,
    kernel_batch,
    kernel_rule,
    label_check,
    largest_of_rows,
    make_chunk,
    merge_argmax,
    plan_visit,
    read_label,
    read_rows,
    reduce_argmax,
    round_to,
    row_max,
    row_offset,
    row_sum,
    score_target,
    smoothed_label,
    store_float,
    store_metrics,
    to_float32,
    weighted,
)
from .variant import IS_INTERPRETED, Float32s, Int32, Int32s, Int64s, Variant

_ACCESS_BYTES = tl.constexpr(tiles.ACCESS_BYTES)
_LOG2_E = tl.constexpr(math.log2(math.e))
_EXPONENT_BITS = tl.constexpr(0x7F800000)
# Draws are placed by masses in integers, whose sums are exact in any order. This is a mass of 1.
_UNITS = tl.constexpr(2**30)


class KernelSampledTable(NamedTuple):
    drawn: Int32s  # [samples, draws]
    visits: Int32s  # [samples]


class KernelUpdates(NamedTuple):
    """A run-time flag turns them off. The pass records if they are wanted."""

    is_wanted: Int32
    has_labels: Int32
    drawn: Int32s  # [rows, draws]
    visits: Int32s  # [rows]
    labels: Int32s  # [rows]


class Inputs(NamedTuple):
    """Some classes of each row, in float32. What the call does not have is a scalar."""

    column: tl.tensor
    is_class: tl.tensor  # where it is not, the weight is 0
    logits: tl.tensor
    probabilities: tl.tensor
    weight: tl.tensor


class OldDraws(NamedTuple):
    """Each field is [rows, slots]. The draws come first, as stored, and then the integer label."""

    column: tl.tensor
    is_draw: tl.tensor  # of a sample that has an average
    is_label: tl.tensor
    count: tl.tensor  # how many draws are of this class
    rank: tl.tensor  # how many are of a smaller class


class Masses(NamedTuple):
    """What the draws are made from, for each lane."""

    exp: tl.tensor  # the sum of exp(logit - the row's largest logit)
    label: tl.tensor  # the sum of the smoothed label, where that is positive


class RowSums(NamedTuple):
    largest: tl.tensor
    exp: tl.tensor
    weighted_exp: tl.tensor
    weighted_label: tl.tensor  # of an integer label, only the part that smoothing spreads
    label: tl.tensor  # for the label check
    shift: tl.tensor
    body: Masses
    edges: Masses  # 0 for a short row


class GradientSums(NamedTuple):
    """What the second sweep finds, for each lane or for the whole row."""

    dot: tl.tensor  # sum(w t (logit - the row's largest logit))
    largest_average: tl.tensor  # for probability targets only
    # sum(exp(logit - largest) (logit - largest)), for the metrics. A vector's lanes share one.
    exp_dot: tl.tensor


@triton.jit
def sampled_rows(
    batch: KernelBatch,
    table: KernelSampledTable,
    check: LabelCheck,  # only read
    rule: KernelRule,
    seeds: tl.tensor,  # [rows]
    updates: KernelUpdates,
    outputs: KernelOutputs,  # the gradient may be the logits' own memory
    metrics: tl.tensor,  # [4, rows], or None, which lets the compiler drop their sum
    TILE: tl.constexpr,
) -> None:
    OBSERVES: tl.constexpr = batch.labels is None and batch.probabilities is None
    outputs = with_gradient_scale(outputs, batch.num_rows)
    row = tl.program_id(0) * TILE.rows
    if TILE.rows > 1:
        row += tl.arange(0, TILE.rows)[:, None]
    rows = read_rows(batch, rule, row, TILE.classes)
    held = _load_held_classes(batch, rule, rows, TILE)
    visits = tl.load(table.visits + rows.sample, rows.is_counted, other=0)
    label_before = read_label(check, rows)
    seed = tl.load(seeds + rows.row, rows.is_counted, other=0)
    tl.device_assert(visits >= 0, "SoftTarget: the table is damaged: visits must not be negative")

    # The plan needs the label, which a probability target gives only after the first sweep. In
    # other calls that sweep comes last, and hides the latency of the sparse classes' loads.
    label = rows.label
    if batch.probabilities is not None:
        sums = _sum_row(batch, rule, rows, held, TILE)
        label = sums.label
    forgets = has_changed(label_before, label)
    visit = plan_visit(rule, visits, forgets, is_set(updates.is_wanted), OBSERVES)
    drawn = table.drawn + rows.sample * TILE.draws
    old = _read_old_draws(batch, rows, drawn, visit.had_average, TILE)
    sparse = _load_sparse_classes(batch, rule, rows, visit, old, TILE)
    if batch.probabilities is None:
        sums = _sum_row(batch, rule, rows, held, TILE)
    sparse = apply_mask(visit, sparse, sums.largest)
    # The sweeps' part of the target comes from the average only when that starts at the label.
    masks_sweep = rows.is_counted & (visit.target.label != visit.masked_label)
    if batch.probabilities is None:
        masks_sweep &= tl.full(rows.row.shape, rule.label_smoothing, tl.float32) != 0
    swept_mass = visit.target.label * sums.weighted_label
    if not OBSERVES and in_any_row(masks_sweep):
        kept, masked = _split_label(batch, rule, rows, masks_sweep, sums.largest, TILE)
        mass = visit.target.label * kept + visit.masked_label * masked
        swept_mass = tl.where(masked != 0, mass, swept_mass)
    result = _finish_row(rule, visit, old, sparse, sums, swept_mass, TILE)

    if updates.is_wanted != 0:
        is_recorded = rows.is_counted & result.is_finite
        is_row = rows.row != NO_ROW
        tl.store(updates.visits + rows.row, tl.where(is_recorded, visit.visits_after, 0), is_row)
        if updates.has_labels != 0:
            tl.store(updates.labels + rows.row, sums.label, is_row)
        new_draws = updates.drawn + row_offset(rows.row, TILE.draws)
        slot = tl.arange(0, TILE.slots)[None, :]
        keeps_draws = is_recorded & ~visit.updates_average & (slot < TILE.draws)
        tl.store(new_draws + slot, tl.where(visit.had_average, old.column, 0), keeps_draws)
        is_drawing = is_recorded & visit.updates_average
        if in_any_row(is_drawing):
            _write_new_draws(
                batch, rule, rows, visit, result, old, sums, seed, new_draws, is_drawing, TILE
            )

    if not OBSERVES and outputs.is_wanted != 0:
        if metrics is not None:
            cross_entropy, is_correct = score_target(
                batch, rows, result.largest, result.inverse_sum, TILE.stride, TILE
            )
        tl.debug_barrier()  # every thread has read the logits that the gradient may overwrite
        if in_any_row(masks_sweep):  # a copy of the loop, so that other rows do not pay for it
            written = _write_row(batch, rule, outputs, rows, visit, result, held, True, TILE)
        else:
            written = _write_row(batch, rule, outputs, rows, visit, result, held, False, TILE)
        tl.debug_barrier()  # the sparse classes' values must replace the sweep's
        _finish_outputs(batch, rule, outputs, rows, visit, result, old, sparse, written, TILE)
        if metrics is not None:
            entropy = entropy_of(result.inverse_sum, written.exp_dot)
            had_average = visit.had_average & result.is_finite
            store_metrics(batch, metrics, rows, cross_entropy, is_correct, entropy, had_average)


@triton.jit
def _read_old_draws(
    batch: KernelBatch, rows: TileRows, drawn: tl.tensor, had_average: tl.tensor, TILE: tl.constexpr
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
        others = tl.load(drawn + draw, has_draws & (draw < TILE.draws), other=NO_CLASS)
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
def _load_sparse_classes(
    batch: KernelBatch,
    rule: KernelRule,
    rows: TileRows,
    visit: Visit,
    old: OldDraws,
    TILE: tl.constexpr,
) -> Chunk:
    """The classes of the old draws and the label, each with its whole average and target."""
    CLASSES: tl.constexpr = TILE.classes
    is_sparse = old.is_draw | old.is_label
    inputs = _gather_inputs(batch, rule, rows.row, old.column, is_sparse, TILE)
    return make_chunk(
        visit,
        column=old.column,
        logits=inputs.logits,
        stored=old.count.to(tl.float32) / TILE.draws,
        label=smoothed_label(batch, rule, rows.label, old.column, inputs.probabilities, CLASSES),
        weight=inputs.weight,
    )


@triton.jit
def _finish_row(
    rule: KernelRule,
    visit: Visit,
    old: OldDraws,
    sparse: Chunk,
    sums: RowSums,
    swept_mass: tl.tensor,  # of the target's fixed part, but for the sparse classes' shares
    TILE: tl.constexpr,
) -> RowResult:
    """The loss lacks the second sweep's dot product."""
    # Each slot adds its own share of the target, so a class that fills several adds up correctly.
    is_out = is_masked(sparse.logits, sums.largest)
    share = tl.where(old.is_draw & ~is_out, visit.target.stored / TILE.draws, 0.0)
    of_label = tl.where(is_out, visit.masked_label, visit.target.label)
    share = tl.where(old.is_label, of_label * (1 - rule.label_smoothing), share)
    share *= sparse.weight
    row_sums = Sums(
        largest=sums.largest,
        exp=sums.exp,
        fixed_mass=row_sum(share) + swept_mass,
        fixed_dot=row_sum(weighted(share, sparse.logits - sums.largest)),
        live_mass=sums.weighted_exp,
        live_dot=0.0,
    )
    return finish_row(row_sums, visit.target)


@triton.jit
def _finish_outputs(
    batch: KernelBatch,
    rule: KernelRule,
    outputs: KernelOutputs,
    rows: TileRows,
    visit: Visit,
    result: RowResult,
    old: OldDraws,
    sparse: Chunk,
    written: GradientSums,
    TILE: tl.constexpr,
) -> None:
    """Replace the gradient of the sparse classes, and write each row's loss."""
    is_sparse = old.is_draw | old.is_label
    exp = _exp_of(sparse.logits - result.largest)
    # Slots of one class store the same bits. Adding to the sweep's value would round twice.
    store_float(
        outputs.gradient + row_offset(rows.row, TILE.stride) + sparse.column,
        gradient_at(visit, result, sparse, exp, outputs.terms.gradient_scale),
        is_sparse,
    )
    at_sparse = tl.where(is_sparse, average_at(visit, result, sparse, exp), 0.0)
    elsewhere = written.largest_average
    if batch.labels is not None:
        floor = visit.average.label * (rule.label_smoothing / TILE.classes)
        elsewhere = visit.average.prediction * result.inverse_sum + floor
    largest_average = tl.maximum(row_max(at_sparse), elsewhere)
    loss = result.loss - written.dot
    write_row_outputs(
        batch, rule, outputs, rows, visit, result, loss, largest_average, TILE.classes
    )


# Reading a row.
#
# For 16-byte accesses at any address, a long row is swept in windows that start `shift` classes
# early, at the vector boundary before the row. So lane j holds the classes c with
# (c + shift) % block == j. The first and last `edge` classes are peeled off, as their vectors may
# reach outside the row. The rest is the body.
#
# Whatever the shift, the same classes meet in one lane, in the same order. So sums that are kept
# for each lane are only rotated by the shift, and their exact total has the same bits.


class Window(NamedTuple):
    first: tl.tensor  # the class in each row's lane 0, which may be negative
    is_whole: tl.tensor  # [rows, block]: the lane's vector lies wholly inside the row
    is_body: tl.tensor
    is_at_edge: tl.tensor  # a scalar: some lane may be outside the body


@triton.jit
def _shift_of(row_start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """How many classes past a vector boundary each row starts. A short row starts on one."""
    SIZE: tl.constexpr = row_start.dtype.element_ty.primitive_bitwidth // 8
    MASK: tl.constexpr = TILE.vector - 1 if TILE.edge > 0 else 0
    return (row_start.to(tl.int64).to(tl.uint32) // SIZE).to(tl.int32) & MASK


@triton.jit
def _window_at(start: tl.tensor, shift: tl.tensor, TILE: tl.constexpr) -> Window:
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
def _edge_columns(TILE: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, 2 * TILE.edge)[None, :]
    return tl.where(lane < TILE.edge, lane, lane + (TILE.classes - 2 * TILE.edge))


@triton.jit
def _load_vectors(
    row_start: tl.tensor, window: Window, mask: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The body of the rows in ``mask``, and perhaps some of their edges. The rest is 0."""
    return tl.load(_pointers(row_start, window, TILE), mask & window.is_whole, other=0.0)


@triton.jit
def _store_vectors(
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


@triton.jit
def _read_window(
    batch: KernelBatch,
    rule: KernelRule,
    rows: TileRows,
    window: Window,
    logits: tl.tensor,  # already loaded
    padding: tl.tensor,  # the logit of lanes outside the body
    TILE: tl.constexpr,
) -> Inputs:
    lane = tl.arange(0, TILE.block)[None, :]
    probabilities = 0.0
    if batch.probabilities is not None:
        row_start = batch.probabilities + row_offset(rows.row, TILE.classes)
        probabilities = _load_vectors(row_start, window, rows.is_counted, TILE)
    weight = 1.0
    if rule.weight is not None:  # one class at a time, since no shift suits every row
        weight = tl.load(rule.weight + window.first + lane, window.is_body, other=0.0)
    if window.is_at_edge:
        logits = tl.where(window.is_body, logits, padding)
    return Inputs(
        column=window.first + lane,
        is_class=window.is_body,
        logits=logits,
        probabilities=probabilities,
        weight=weight,
    )


@triton.jit
def _load_held_classes(
    batch: KernelBatch, rule: KernelRule, rows: TileRows, TILE: tl.constexpr
) -> Inputs:
    """What stays in registers through both sweeps: a short row, or a long row's edges."""
    if TILE.classes <= TILE.block:
        logits = batch.logits + row_offset(rows.row, TILE.stride)
        window = _window_at(tl.cast(0, tl.int32), _shift_of(logits, TILE), TILE)
        vectors = to_float32(_load_vectors(logits, window, rows.is_counted, TILE))
        held = _read_window(batch, rule, rows, window, vectors, float("-inf"), TILE)
    else:
        column = _edge_columns(TILE) + tl.full(rows.row.shape, 0, tl.int32)
        is_class = rows.is_counted & (column < TILE.classes)
        held = _gather_inputs(batch, rule, rows.row, column, is_class, TILE)
    return held


@triton.jit
def _gather_inputs(
    batch: KernelBatch,
    rule: KernelRule,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    TILE: tl.constexpr,
) -> Inputs:
    """Any classes of the rows, one at a time."""
    offset = row_offset(row, TILE.stride)
    probabilities = 0.0
    if batch.probabilities is not None:
        row_start = batch.probabilities + row_offset(row, TILE.classes)
        probabilities = tl.load(row_start + column, mask, other=0.0)
    weight = 1.0
    if rule.weight is not None:
        weight = tl.load(rule.weight + column, mask, other=0.0)
    logits = to_float32(tl.load(batch.logits + offset + column, mask, other=0.0))
    return Inputs(
        column=column, is_class=mask, logits=logits, probabilities=probabilities, weight=weight
    )


# The first sweep: sums for each lane, and then for the whole row.


class LaneSums(NamedTuple):
    """Each lane's online softmax and its other sums. The compiler drops those that go unused."""

    largest: tl.tensor
    exp: tl.tensor  # of exp(logit - largest)
    weighted_exp: tl.tensor
    weighted_label: tl.tensor
    positive_label: tl.tensor
    argmax: Argmax


@triton.jit
def _sum_row(
    batch: KernelBatch, rule: KernelRule, rows: TileRows, held: Inputs, TILE: tl.constexpr
) -> RowSums:
    if TILE.classes <= TILE.block:
        lanes = _lane_sums_of(batch, rule, held, TILE.classes)
        sums = _total_lane_sums(batch, rule, rows, lanes, None, 0, TILE)
    else:
        sums = _sum_long_row(batch, rule, rows, held, TILE)
    return sums


@triton.jit
def _sum_long_row(
    batch: KernelBatch, rule: KernelRule, rows: TileRows, edges: Inputs, TILE: tl.constexpr
) -> RowSums:
    logits = batch.logits + row_offset(rows.row, TILE.stride)
    shift = _shift_of(logits, TILE)
    lanes = _empty_lane_sums(TILE.rows, TILE.block)
    start = 0
    end = largest_of_rows(shift) + (TILE.classes - TILE.edge)
    vectors = to_float32(
        _load_vectors(logits, _window_at(start, shift, TILE), rows.is_counted, TILE)
    )
    while start < end:
        # Each window is loaded a step early and converted last, to hide the latency.
        following = _window_at(start + TILE.block, shift, TILE)
        ahead = _load_vectors(logits, following, rows.is_counted, TILE)
        window = _window_at(start, shift, TILE)
        inputs = _read_window(batch, rule, rows, window, vectors, float("-inf"), TILE)
        lanes = _merge_lane_sums(lanes, _lane_sums_of(batch, rule, inputs, TILE.classes))
        vectors = to_float32(ahead)
        start += TILE.block
    at_edges = _lane_sums_of(batch, rule, edges, TILE.classes)
    return _total_lane_sums(batch, rule, rows, lanes, at_edges, shift, TILE)


@triton.jit
def _label_without_one_hot(
    batch: KernelBatch, rule: KernelRule, inputs: Inputs, CLASSES: tl.constexpr
) -> tl.tensor:
    """The smoothed label, leaving out the 1 of an integer label."""
    label = rule.label_smoothing / CLASSES
    if batch.probabilities is not None:
        label = smoothed_label(batch, rule, 0, inputs.column, inputs.probabilities, CLASSES)
        label = tl.where(inputs.is_class, label, 0.0)
    return label


@triton.jit
def _empty_lane_sums(ROWS: tl.constexpr, LANES: tl.constexpr) -> LaneSums:
    zero = tl.full((ROWS, LANES), 0, tl.float32)
    return LaneSums(
        largest=zero - FLOAT32_MAX,  # not -inf, or a masked class would give -inf - -inf
        exp=zero,
        weighted_exp=zero,
        weighted_label=zero,
        positive_label=zero,
        argmax=empty_argmax(ROWS, LANES),
    )


@triton.jit
def _lane_sums_of(
    batch: KernelBatch, rule: KernelRule, inputs: Inputs, CLASSES: tl.constexpr
) -> LaneSums:
    """The sums of one class in each lane."""
    one = tl.full(inputs.logits.shape, 1, tl.float32)
    label = _label_without_one_hot(batch, rule, inputs, CLASSES) * one
    probabilities = tl.where(inputs.is_class, inputs.probabilities, float("-inf"))
    return LaneSums(
        largest=inputs.logits,
        exp=one,
        weighted_exp=inputs.weight * one,
        weighted_label=inputs.weight * label,
        positive_label=tl.maximum(label, 0.0),
        argmax=Argmax(value=probabilities, column=inputs.column),
    )


@triton.jit
def _merge_lane_sums(earlier: LaneSums, later: LaneSums) -> LaneSums:
    """One exponential is enough, since only the sum with the smaller maximum is rescaled."""
    rise = later.largest - earlier.largest
    decay = _exp_of(-tl.abs(rise))
    of_earlier = tl.where(rise > 0, decay, 1.0)
    of_later = tl.where(rise > 0, 1.0, decay)
    return LaneSums(
        largest=tl.maximum(earlier.largest, later.largest),
        exp=tl.fma(of_earlier, earlier.exp, of_later * later.exp),
        weighted_exp=tl.fma(of_earlier, earlier.weighted_exp, of_later * later.weighted_exp),
        weighted_label=earlier.weighted_label + later.weighted_label,
        positive_label=earlier.positive_label + later.positive_label,
        argmax=merge_argmax(earlier.argmax, later.argmax),
    )


@triton.jit
def _total_lane_sums(
    batch: KernelBatch,
    rule: KernelRule,
    rows: TileRows,
    body: LaneSums,
    edges: LaneSums,  # None for a short row
    shift: tl.tensor,
    TILE: tl.constexpr,
) -> RowSums:
    largest = tl.maximum(row_max(body.largest), -FLOAT32_MAX)
    if edges is not None:
        largest = tl.maximum(largest, row_max(edges.largest))
    body = _rescaled(body, largest)
    exp = _exact_row_sum(body.exp, BOUND=TILE.lane_capacity)
    at_edges = Masses(exp=0.0, label=0.0)
    if edges is not None:
        edges = _rescaled(edges, largest)
        exp += _exact_row_sum(edges.exp, BOUND=1)
        at_edges = Masses(
            exp=edges.exp, label=edges.positive_label if batch.probabilities is not None else 0.0
        )

    weighted_exp = exp
    if rule.weight is not None:
        weighted_exp = _exact_row_sum(body.weighted_exp)
        if edges is not None:
            weighted_exp += row_sum(edges.weighted_exp)
    weighted_label = rule.label_smoothing
    if rule.weight is not None or batch.probabilities is not None:
        weighted_label = _exact_row_sum(body.weighted_label)
        if edges is not None:
            weighted_label += row_sum(edges.weighted_label)

    if batch.labels is not None:
        label = rows.label
        label_masses = _label_in_lanes(rule, rows.label, shift, TILE)
    elif batch.probabilities is not None:
        argmax = reduce_argmax(body.argmax)
        if edges is not None:
            argmax = merge_argmax(argmax, reduce_argmax(edges.argmax))
        label = argmax.column
        label_masses = body.positive_label
    else:
        label = NO_LABEL
        label_masses = 0.0
    return RowSums(
        largest=largest,
        exp=exp,
        weighted_exp=weighted_exp,
        weighted_label=weighted_label,
        label=label,
        shift=shift,
        body=Masses(exp=body.exp, label=label_masses),
        edges=at_edges,
    )


@triton.jit
def _rescaled(lanes: LaneSums, largest: tl.tensor) -> LaneSums:
    decay = _exp_of(lanes.largest - largest)
    return LaneSums(
        largest=largest,
        exp=decay * lanes.exp,
        weighted_exp=decay * lanes.weighted_exp,
        weighted_label=lanes.weighted_label,
        positive_label=lanes.positive_label,
        argmax=lanes.argmax,
    )


@triton.jit
def _label_in_lanes(
    rule: KernelRule, label: tl.tensor, shift: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The mass of a smoothed integer label in each lane, with the edges counted in."""
    first_class = (tl.arange(0, TILE.block)[None, :] - shift) & (TILE.block - 1)
    floor = rule.label_smoothing / TILE.classes
    CHUNKS: tl.constexpr = TILE.classes // TILE.block
    mass = tl.where(first_class < TILE.classes % TILE.block, floor * (CHUNKS + 1), floor * CHUNKS)
    return mass + tl.where(first_class == label % TILE.block, 1 - rule.label_smoothing, 0.0)


@triton.jit
def _split_label(
    batch: KernelBatch,
    rule: KernelRule,
    rows: TileRows,
    mask: tl.tensor,
    largest: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """``RowSums.weighted_label`` over the classes that are not masked, and over those that are."""
    STEP: tl.constexpr = min(TILE.block, 1024)
    kept = tl.full((TILE.rows, STEP), 0, tl.float32)
    masked = kept
    for start in range(0, TILE.classes, STEP):
        column = start + tl.arange(0, STEP)[None, :]
        is_class = mask & (column < TILE.classes)
        inputs = _gather_inputs(batch, rule, rows.row, column, is_class, TILE)
        label = inputs.weight * _label_without_one_hot(batch, rule, inputs, TILE.classes)
        is_out = is_masked(inputs.logits, largest)
        kept += tl.where(is_class & ~is_out, label, 0.0)
        masked += tl.where(is_class & is_out, label, 0.0)
    return _exact_row_sum(kept), _exact_row_sum(masked)


@triton.jit
def _exact_row_sum(values: tl.tensor, BOUND: tl.constexpr = None) -> tl.tensor:
    """A fixed-point sum of at most 2**14 values a row, which has the same bits in any order.

    ``BOUND``, a power of 2 that limits their magnitude, saves finding the largest.
    """
    if BOUND is None:
        largest = tl.maximum(row_max(tl.abs(values)), 2.0**-79)  # the unit stays normal
        bound = (largest.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    else:
        bound = BOUND
    unit = bound * 2.0**-47  # a power of 2, so scaling by it is exact
    exact = row_sum((values * (1 / unit)).to(tl.int64)).to(tl.float32) * unit
    rounded = row_sum(values)  # integers lose NaN and infinity
    return tl.where(tl.abs(rounded) <= FLOAT32_MAX, exact, rounded)


@triton.jit
def _exp_of(values: tl.tensor) -> tl.tensor:
    """Two instructions. ``tl.exp`` takes three more, to keep subnormal results."""
    return tl.exp2(values * _LOG2_E)


# The second sweep: the gradient, and the loss's dot product.


@triton.jit
def _write_row(
    batch: KernelBatch,
    rule: KernelRule,
    outputs: KernelOutputs,
    rows: TileRows,
    visit: Visit,
    result: RowResult,
    held: Inputs,
    MASKS: tl.constexpr,
    TILE: tl.constexpr,
) -> GradientSums:
    logits = batch.logits + row_offset(rows.row, TILE.stride)
    gradient = outputs.gradient + row_offset(rows.row, TILE.stride)
    is_row = rows.row != NO_ROW
    shift = _shift_of(logits, TILE)
    if TILE.classes > TILE.block:
        lanes = _empty_gradient_sums(tl.full((TILE.rows, TILE.block), 0, tl.float32), TILE)
        last = largest_of_rows(shift) + (TILE.classes - TILE.edge - 1)
        start = last // TILE.block * TILE.block
        window = _window_at(start, shift, TILE)
        vectors = to_float32(_load_vectors(logits, window, rows.is_counted, TILE))
        while start >= 0:
            following = _window_at(start - TILE.block, shift, TILE)
            ahead = _load_vectors(logits, following, rows.is_counted, TILE)
            current = _window_at(start, shift, TILE)
            # Lanes outside the body take the largest logit, so they add 0 to the dot with no mask.
            inputs = _read_window(batch, rule, rows, current, vectors, result.largest, TILE)
            body, lanes = _differentiate(
                batch, rule, outputs, rows, visit, result, inputs, lanes, MASKS, TILE
            )
            _store_vectors(gradient, current, is_row, body, TILE)
            vectors = to_float32(ahead)
            start -= TILE.block

    empty = _empty_gradient_sums(held.logits, TILE)
    values, of_held = _differentiate(
        batch, rule, outputs, rows, visit, result, held, empty, MASKS, TILE
    )
    if TILE.classes > TILE.block:
        tl.debug_barrier()  # the edges' values must replace any that the vectors put there
        store_float(gradient + held.column, values, is_row)
        dot = _exact_row_sum(lanes.dot) + row_sum(of_held.dot)
        largest = tl.maximum(row_max(lanes.largest_average), row_max(of_held.largest_average))
        exp_dot = row_sum(lanes.exp_dot) + row_sum(of_held.exp_dot)
    else:
        window = _window_at(tl.cast(0, tl.int32), shift, TILE)
        _store_vectors(gradient, window, is_row, values, TILE)
        dot = _exact_row_sum(tl.where(held.is_class, of_held.dot, 0.0))
        largest = row_max(of_held.largest_average)
        exp_dot = row_sum(of_held.exp_dot)
    return GradientSums(dot=dot, largest_average=largest, exp_dot=exp_dot)


@triton.jit
def _empty_gradient_sums(like: tl.tensor, TILE: tl.constexpr) -> GradientSums:
    zero = tl.full(like.shape, 0, tl.float32)
    return GradientSums(dot=zero, largest_average=zero, exp_dot=_sum_vectors(zero, TILE))


@triton.jit
def _sum_vectors(values: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """A thread holds whole vectors, so this saves it registers and needs no exchange."""
    SHAPE: tl.constexpr = (values.shape[0], values.shape[1] // TILE.vector, TILE.vector)
    return tl.sum(tl.reshape(values, SHAPE), 2)


@triton.jit
def _differentiate(
    batch: KernelBatch,
    rule: KernelRule,
    outputs: KernelOutputs,
    rows: TileRows,
    visit: Visit,
    result: RowResult,
    inputs: Inputs,
    lanes: GradientSums,
    MASKS: tl.constexpr,  # whether masked classes may have a share of the average
    TILE: tl.constexpr,
) -> tuple[tl.tensor, GradientSums]:
    """The gradient at ``inputs``, and ``lanes`` with those classes added."""
    label = _label_without_one_hot(batch, rule, inputs, TILE.classes)
    chunk = make_chunk(visit, inputs.column, inputs.logits, 0.0, label, inputs.weight)
    if MASKS:
        chunk = apply_mask(visit, chunk, result.largest)
    shifted = inputs.logits - result.largest
    exp = _exp_of(shifted)
    live = visit.target.prediction * result.inverse_sum * chunk.weight
    target = tl.fma(live, exp, chunk.fixed_target)
    # A term with no target is 0, even where the logit is -inf.
    dot = tl.where(target != 0, tl.fma(target, shifted, lanes.dot), lanes.dot)
    largest_average = lanes.largest_average
    if batch.probabilities is not None:
        average = tl.where(inputs.is_class, average_at(visit, result, chunk, exp), 0.0)
        largest_average = tl.maximum(largest_average, average)
    # An ignored row was read as zeros, so it is finite, and a scale of 0 clears it.
    scale = tl.where(rows.is_counted, outputs.terms.gradient_scale, 0.0)
    gradient = gradient_at(visit, result, chunk, exp, scale)
    exp_dot = lanes.exp_dot + _sum_vectors(weighted(exp, shifted), TILE)
    return gradient, GradientSums(dot=dot, largest_average=largest_average, exp_dot=exp_dot)


# New draws, by systematic sampling as in csrc/draws.h.
#
# The new average is laid out on a line in two segments: the old draws in class order, and then the
# dense part, a mix of the prediction and the label. The draws are the classes under evenly spaced
# points.
#
# The dense segment is ordered by group. Group g has the g-th run of `group_width` classes of every
# chunk, so its mass follows from the first sweep's sums for each lane. A point finds its group from
# those masses, and then its class by reading that one group's logits again.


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
def _write_new_draws(
    batch: KernelBatch,
    rule: KernelRule,
    rows: TileRows,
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
        label_mass = _exact_row_sum(sums.body.label)
        if TILE.edge > 0:
            label_mass += _exact_row_sum(sums.edges.label)
    plan = _plan(visit.average, result, label_mass, _offset(seed, visit.visits_after), TILE.draws)
    groups = _measure_groups(plan, sums, TILE)

    for first in range(0, TILE.draws, TILE.draws_per_step):
        draw = first + tl.arange(0, TILE.draws_per_step)[None, :]
        is_wanted = mask & (draw < TILE.draws)
        position = (draw.to(tl.float32) + plan.offset) * (TILE.draws / plan.boundary)
        column = _sorted_draw(old, tl.minimum(position, TILE.draws - 1).to(tl.int32))
        if in_any_row(mask & (plan.kept < tl.minimum(first + TILE.draws_per_step, TILE.draws))):
            is_dense = is_wanted & (draw >= plan.kept)
            found = _draw_dense(batch, rule, rows, result, plan, groups, draw, is_dense, TILE)
            column = tl.where(is_dense, found, column)
        tl.store(destination + draw, column, is_wanted)


@triton.jit
def _sorted_draw(old: OldDraws, position: tl.tensor) -> tl.tensor:
    """The draws that would be at ``position``, [rows, n], if each row's draws were sorted."""
    is_at_or_before = old.is_draw[:, None, :] & (old.rank[:, None, :] <= position[:, :, None])
    return tl.max(tl.where(is_at_or_before, old.column[:, None, :], 0), 2)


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
        is_early = tl.arange(0, TILE.group_width)[None, None, :] < _in_3d(sums.shift)
        early = tl.sum(tl.where(is_early, units, 0), 2)
        start += early - row_sum(tl.where(group == 0, early, 0))

        edge_units = _to_units(plan, sums.edges)
        edge_group = _edge_columns(TILE) % TILE.block // TILE.group_width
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
    rows: TileRows,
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
    end = tl.min(tl.where(is_passed, _in_3d(groups.length), starts), 2)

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
    rows: TileRows,
    result: RowResult,
    plan: DrawPlan,
    column: tl.tensor,  # [rows, m, n]
    mask: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    inputs = _gather_inputs(batch, rule, _in_3d(rows.row), column, mask, TILE)
    mass = _in_3d(plan.of_exp) * _exp_of(inputs.logits - _in_3d(result.largest))
    if batch.labels is not None or batch.probabilities is not None:
        label = smoothed_label(
            batch, rule, _in_3d(rows.label), column, inputs.probabilities, TILE.classes
        )
        mass += _in_3d(plan.of_label) * tl.maximum(label, 0.0)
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


@triton.jit
def _in_3d(value: tl.tensor) -> tl.tensor:
    """For broadcasting against [rows, m, n]."""
    return value if len(value.shape) == 0 else value[:, :, None]


def sampled_pass(
    batch: Batch,
    table_rows: TableRows,
    rule: Rule,
    updates: Updates | None,
    outputs: Outputs | None,
) -> None:
    logits, target, samples = batch
    device, (rows, classes) = logits.get_device(), logits.shape
    if IS_INTERPRETED:  # which ignores device assertions
        check_table_rows(batch, table_rows, rule.options)
    inputs = kernel_batch(Batch(logits, target, table_rows.positions), table_rows.visits)
    results, count = kernel_outputs(outputs, inputs, rule)
    launch_count(device, count)
    target_dtype, has_weight = None if target is None else target.dtype, rule.weight is not None
    only_logits = tiles.reads_only_logits(target_dtype, has_weight)
    vector = tiles.vector_width(
        logits, inputs.probabilities, results.gradient, only_logits=only_logits
    )
    stride, draws = tiles.row_stride(logits), table_rows.drawn.shape[1]
    metrics = None if outputs is None else outputs.metrics
    kinds = logits.dtype, target_dtype, has_weight, metrics is not None
    _variant(classes, stride, draws, vector, *kinds).launch(
        device,
        rows,
        inputs,
        KernelSampledTable(table_rows.drawn, table_rows.visits),
        label_check(table_rows.labels, None, target is not None),
        kernel_rule(rule),
        samples,
        kernel_updates(updates),
        results,
        metrics,
    )
    if outputs is not None:
        reduce_loss(device, rows, results.terms, outputs, rule)


_NO_UPDATES = KernelUpdates(is_wanted=False, has_labels=False, drawn=None, visits=None, labels=None)


def kernel_updates(updates: Updates | None) -> KernelUpdates:
    if updates is None:
        return _NO_UPDATES
    return KernelUpdates(True, updates.labels is not None, *updates)


@functools.cache
def _variant(
    classes: int,
    stride: int,
    draws: int,
    vector: int,
    dtype: torch.dtype,
    target_dtype: torch.dtype | None,
    has_weight: bool,
    with_metrics: bool,
) -> Variant:
    # The kernel states the alignment of each access itself.
    types = operand_types(dtype, target_dtype, has_weight, width=1)
    types |= {
        "table": KernelSampledTable,
        "check": LabelCheck,
        "seeds": Int64s,
        "updates": KernelUpdates,
        "metrics": Float32s if with_metrics else None,
    }
    only_logits = tiles.reads_only_logits(target_dtype, has_weight)
    tile = tiles.sampled_tile(classes, stride, draws, vector, only_logits, IS_INTERPRETED)
    # With more, one long row would fill a multiprocessor, which then idles at every barrier.
    registers = 128 if only_logits else None
    return Variant(
        sampled_rows, types, {"TILE": tile}, warps=tile.warps, rows=tile.rows, registers=registers
    )
