"""The pass for a dense table: update, blend, loss and gradient.

A program takes the first rows of a few samples, then follows the links to their later rows. A row
of one chunk is read once and stays in registers. A longer row is read twice, the second time from
its end, which is the part most likely to be in the cache. If a masked class has a share of its
target, it is read once more in between.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._checks import check_ranges
from ..._operands import Batch, DenseTensors, Outputs, Rule, visit_counts
from ..alignment import aligned, pack_width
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
from .repeats import Keys, link
from .rule import (
    FLOAT32_MAX,
    METRICS_STEP,
    NO_LABEL,
    NO_ROW,
    Argmax,
    Chunk,
    KernelBatch,
    KernelRule,
    LabelCheck,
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
    is_masked,
    is_set,
    kernel_batch,
    kernel_rule,
    logit_at,
    make_chunk,
    merge_argmax,
    plan_visit,
    read_rows,
    reduce_argmax,
    report_changes,
    row_offset,
    row_sum,
    score_target,
    smoothed_label,
    store_float,
    store_metrics,
    to_float32,
    weighted,
)
from .variant import IS_INTERPRETED, Float32s, Int32, Int32s, Pointer, Variant, type_of

# A long row's sums are kept for each lane, so threads exchange nothing until the sweep has ended.
# A lane takes this many classes of each chunk, all of which one thread holds.
_FOLDS = tl.constexpr(4)


class KernelDenseTable(NamedTuple):
    ema: tl.tensor  # [samples, classes]
    visits: Int32s  # [samples]. With the label check, each is followed by its label + 1.
    stride: Int32  # of the visits


class Summaries(NamedTuple):
    """Where the pass leaves four values of each row, which ``finish_metrics`` replaces.

    A run-time flag turns them off, so a pass records the same bits with and without them.
    """

    is_wanted: Int32
    metrics: Float32s  # [4, rows]


class RawChunk(NamedTuple):
    """A chunk as it was loaded. It is undefined past the row's end."""

    column: tl.tensor
    logits: tl.tensor
    stored: tl.tensor
    probabilities: tl.tensor


@triton.jit
def dense_rows(
    batch: KernelBatch,
    table: KernelDenseTable,
    check: LabelCheck,
    rule: KernelRule,
    outputs: KernelOutputs,
    summaries: Summaries,
    links: tl.tensor,  # [2, rows]: an earlier row, the next row. Read only if the pass records
    records: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    outputs = with_gradient_scale(outputs, batch.num_rows)
    row = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    earlier = tl.load(links + row, (row < batch.num_rows) & is_set(records), other=NO_ROW)
    first = read_rows(batch, rule, row, TILE.classes)
    row = tl.where(earlier == NO_ROW, first.row, NO_ROW)
    while tl.max(row) != NO_ROW:
        is_row = row != NO_ROW
        following = tl.load(links + batch.num_rows + row, is_row & is_set(records), other=NO_ROW)
        label = first.label
        if batch.labels is not None:
            label = tl.load(batch.labels + row, is_row, other=0).to(tl.int32)
        rows = TileRows(
            row=row, sample=first.sample, label=label, is_counted=is_row & first.is_counted
        )
        _visit(batch, table, check, rule, outputs, summaries, rows, is_set(records), TILE)
        row = following


@triton.jit
def _visit(
    batch: KernelBatch,
    table: KernelDenseTable,
    check: LabelCheck,
    rule: KernelRule,
    outputs: KernelOutputs,
    summaries: Summaries,
    rows: TileRows,
    records: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Visit one row of each of the program's samples."""
    CLASSES: tl.constexpr = TILE.classes
    BLOCK: tl.constexpr = TILE.block
    OBSERVES: tl.constexpr = batch.labels is None and batch.probabilities is None
    columns = tl.arange(0, BLOCK)[None, :]
    if CLASSES <= BLOCK:
        raw = _load(batch, table, rows, columns, CLASSES)
    # Makes the previous visit's count and label visible to every thread, and keeps the compiler
    # from moving the loads above down to their uses.
    tl.debug_barrier()
    visits = tl.load(table.visits + rows.sample * table.stride, rows.is_counted, other=0)
    label_before = tl.full(rows.sample.shape, NO_LABEL, tl.int32)
    if check.is_on != 0:
        label_before = tl.load(table.visits + 2 * rows.sample + 1, rows.is_counted, other=0) - 1
    label = rows.label
    if batch.probabilities is not None and check.is_on != 0:
        if CLASSES <= BLOCK:
            lanes = _candidates(raw, CLASSES)
        else:
            # A sweep of its own over the target, since the sums depend on whether it has changed.
            lanes = empty_argmax(TILE.rows, BLOCK)
            for first in range(0, CLASSES, BLOCK):
                raw = _load(batch, table, rows, first + columns, CLASSES)
                lanes = merge_argmax(lanes, _candidates(raw, CLASSES))
        label = tl.broadcast_to(reduce_argmax(lanes).column, label.shape)
    visit = plan_visit(rule, visits, has_changed(label_before, label), records, OBSERVES)

    largest_average = tl.full((TILE.rows, 1), 0, tl.float32)
    if CLASSES <= BLOCK:
        chunk = _to_chunk(batch, rule, rows, visit, raw, CLASSES)
        largest = tl.maximum(tl.max(chunk.logits, 1, keep_dims=True), -FLOAT32_MAX)
        if not OBSERVES:  # in registers, this is as cheap as finding out whether it is needed
            chunk = apply_mask(visit, chunk, largest)
        sums = _sum_chunk(chunk, largest)
        result = finish_row(sums, visit.target)
        largest_average = _write(
            table, rule, outputs, rows, visit, result, chunk, largest_average, CLASSES
        )
    else:
        sums, lowest = _sum_long_row(batch, table, rule, rows, visit, TILE)
        has_masked = rows.is_counted & is_masked(lowest, sums.largest)
        masks = False if OBSERVES else in_any_row(has_masked)
        if masks:
            sums = _sum_with_mask(batch, table, rule, rows, visit, sums, has_masked, TILE)
        result = finish_row(sums, visit.target)
        start = (_hidden_zero(rows) + (CLASSES - 1) // BLOCK + 1) * BLOCK
        while start > 0:
            start -= BLOCK
            raw = _load(batch, table, rows, start + columns, CLASSES)
            chunk = _to_chunk(batch, rule, rows, visit, raw, CLASSES)
            if masks:
                chunk = apply_mask(visit, chunk, result.largest)
            largest_average = _write(
                table, rule, outputs, rows, visit, result, chunk, largest_average, CLASSES
            )
    if outputs.is_wanted != 0:
        write_row_outputs(
            batch, rule, outputs, rows, visit, result, result.loss, largest_average, CLASSES
        )
    if summaries.is_wanted != 0:
        had_average = visit.had_average & result.is_finite
        store_metrics(
            batch,
            summaries.metrics,
            rows,
            result.largest,
            result.inverse_sum,
            sums.live_dot,
            had_average,
        )
    tl.debug_barrier()  # every thread has read the count and label, and written its averages
    is_recorded = records & rows.is_counted & result.is_finite
    tl.store(table.visits + rows.sample * table.stride, visit.visits_after, is_recorded)
    if check.records != 0:
        tl.store(table.visits + 2 * rows.sample + 1, label + 1, is_recorded)
        report_changes(check, rows.sample, label_before, label, is_recorded)


@triton.jit
def _load(
    batch: KernelBatch,
    table: KernelDenseTable,
    rows: TileRows,
    column: tl.tensor,
    CLASSES: tl.constexpr,
) -> RawChunk:
    mask = rows.is_counted & (column < CLASSES)
    offset = row_offset(rows.row, CLASSES) + column
    logits = tl.load(batch.logits + offset, mask)
    # Read in burn-in too: waiting for the visit count would add a memory latency to every row.
    stored = tl.load(table.ema + rows.sample * CLASSES + column, mask)
    probabilities = 0.0
    if batch.probabilities is not None:
        probabilities = tl.load(batch.probabilities + offset, mask)
    return RawChunk(column=column, logits=logits, stored=stored, probabilities=probabilities)


@triton.jit
def _candidates(raw: RawChunk, CLASSES: tl.constexpr) -> Argmax:
    value = tl.where(raw.column < CLASSES, raw.probabilities, float("-inf"))
    return Argmax(value=value, column=raw.column)


@triton.jit
def _to_chunk(
    batch: KernelBatch,
    rule: KernelRule,
    rows: TileRows,
    visit: Visit,
    raw: RawChunk,
    CLASSES: tl.constexpr,
) -> Chunk:
    is_class = raw.column < CLASSES
    label = smoothed_label(batch, rule, rows.label, raw.column, raw.probabilities, CLASSES)
    weight = 1.0
    if rule.weight is not None:
        weight = tl.load(rule.weight + raw.column, rows.is_counted & is_class, other=0.0)
    return make_chunk(
        visit,
        column=raw.column,
        logits=tl.where(is_class, to_float32(raw.logits), float("-inf")),
        stored=tl.where(is_class & visit.had_average, raw.stored, 0.0),
        label=tl.where(is_class, label, 0.0),
        weight=weight,
    )


@triton.jit
def _sum_long_row(
    batch: KernelBatch,
    table: KernelDenseTable,
    rule: KernelRule,
    rows: TileRows,
    visit: Visit,
    TILE: tl.constexpr,
) -> tuple[Sums, tl.tensor]:
    """The sums, and the lowest logit of a class that has a fixed part in the target."""
    lanes = _empty_sums(TILE.rows, TILE.block // _FOLDS)
    lowest = tl.full(lanes.exp.shape, FLOAT32_MAX, tl.float32)
    start = (_hidden_zero(rows) - 1) * TILE.block
    while start < TILE.classes - TILE.block:
        start += TILE.block
        raw = _load(batch, table, rows, start + tl.arange(0, TILE.block)[None, :], TILE.classes)
        folded = _folded(_to_chunk(batch, rule, rows, visit, raw, TILE.classes))
        with_mass = tl.where(folded.fixed_target != 0, folded.logits, FLOAT32_MAX)
        lowest = tl.minimum(lowest, tl.min(with_mass, 1, keep_dims=True))
        shift = tl.maximum(tl.max(folded.logits, 1, keep_dims=True), lanes.largest)
        lanes = _merge_sums(lanes, _sum_chunk(folded, shift))
    lowest = tl.reshape(lowest, (TILE.rows, TILE.block // _FOLDS))
    return _total_sums(lanes), tl.min(lowest, 1, keep_dims=True)


@triton.jit
def _sum_with_mask(
    batch: KernelBatch,
    table: KernelDenseTable,
    rule: KernelRule,
    rows: TileRows,
    visit: Visit,
    sums: Sums,
    has_masked: tl.tensor,
    TILE: tl.constexpr,
) -> Sums:
    """Sum the fixed part again. The first sweep could not mask, not knowing the largest logit."""
    mass = tl.full((TILE.rows, TILE.block), 0, tl.float32)
    dot = mass
    start = (_hidden_zero(rows) - 1) * TILE.block
    while start < TILE.classes - TILE.block:
        start += TILE.block
        raw = _load(batch, table, rows, start + tl.arange(0, TILE.block)[None, :], TILE.classes)
        chunk = _to_chunk(batch, rule, rows, visit, raw, TILE.classes)
        target = apply_mask(visit, chunk, sums.largest).fixed_target
        mass += target
        dot += weighted(target, chunk.logits - sums.largest)
    return Sums(
        largest=sums.largest,
        exp=sums.exp,
        fixed_mass=tl.where(has_masked, tl.sum(mass, 1, keep_dims=True), sums.fixed_mass),
        fixed_dot=tl.where(has_masked, tl.sum(dot, 1, keep_dims=True), sums.fixed_dot),
        live_mass=sums.live_mass,
        live_dot=sums.live_dot,
    )


@triton.jit
def _hidden_zero(rows: TileRows) -> tl.tensor:
    """0, since the tile has a row, for a sweep's bound that the compiler must not know.

    It would hoist the addresses of every sweep out of the loop over a sample's rows, and keep them
    all in registers: up to twice as many on NVIDIA GPUs, and spills on AMD's.
    """
    return tl.minimum(tl.max(rows.row), 0)


@triton.jit
def _folded(chunk: Chunk) -> Chunk:
    """What the sums need of a chunk, as [rows, folds, lanes]."""
    SHAPE: tl.constexpr = (chunk.logits.shape[0], _FOLDS, chunk.logits.shape[1] // _FOLDS)
    weight = chunk.weight
    if len(weight.shape) != 0:
        weight = tl.reshape(weight, SHAPE)
    return Chunk(
        column=chunk.column,
        logits=tl.reshape(chunk.logits, SHAPE),
        label=chunk.label,
        fixed_average=chunk.fixed_average,
        fixed_target=tl.reshape(chunk.fixed_target, SHAPE),
        weight=weight,
    )


@triton.jit
def _empty_sums(ROWS: tl.constexpr, LANES: tl.constexpr) -> Sums:
    zero = tl.full((ROWS, 1, LANES), 0, tl.float32)
    # Not -inf, or a chunk of masked classes would be shifted to -inf - -inf, which is NaN.
    lowest = zero - FLOAT32_MAX
    return Sums(
        largest=lowest, exp=zero, fixed_mass=zero, fixed_dot=zero, live_mass=zero, live_dot=zero
    )


@triton.jit
def _sum_chunk(chunk: Chunk, largest: tl.tensor) -> Sums:
    """The sums along axis 1. ``largest`` is at least each logit that is summed, and not -inf."""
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
def _merge_sums(earlier: Sums, later: Sums) -> Sums:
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
def _total_sums(lanes: Sums) -> Sums:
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
def _write(
    table: KernelDenseTable,
    rule: KernelRule,
    outputs: KernelOutputs,
    rows: TileRows,
    visit: Visit,
    result: RowResult,
    chunk: Chunk,
    largest_average: tl.tensor,
    CLASSES: tl.constexpr,
) -> tl.tensor:
    """Write the average and the gradient. Returns the largest average so far, if that is needed."""
    is_class = chunk.column < CLASSES
    exp = tl.exp(chunk.logits - result.largest)
    average = average_at(visit, result, chunk, exp)
    writes_table = rows.is_counted & visit.writes_table & result.is_finite
    tl.store(table.ema + rows.sample * CLASSES + chunk.column, average, writes_table & is_class)
    if rule.weighs_by_confidence != 0:
        largest_average = tl.maximum(largest_average, tl.max(average, 1, keep_dims=True))
    if outputs.is_wanted != 0:
        gradient = gradient_at(visit, result, chunk, exp, outputs.terms.gradient_scale)
        store_float(
            outputs.gradient + row_offset(rows.row, CLASSES) + chunk.column,
            tl.where(rows.is_counted, gradient, 0.0),
            (rows.row != NO_ROW) & is_class,
        )
    return largest_average


@triton.jit
def finish_metrics(
    batch: KernelBatch, rule: KernelRule, metrics: tl.tensor, TILE: tl.constexpr
) -> None:
    """A kernel of its own, since the pass has no registers to spare and keeps the logits."""
    row = tl.program_id(0) * TILE.rows
    if TILE.rows > 1:
        row += tl.arange(0, TILE.rows)[:, None]
    rows = read_rows(batch, rule, row, TILE.classes)
    at, step = metrics + rows.row, tl.cast(batch.num_rows, tl.int64)
    largest = tl.load(at, rows.is_counted, other=0.0)
    inverse_sum = tl.load(at + step, rows.is_counted, other=0.0)
    exp_dot = tl.load(at + 2 * step, rows.is_counted, other=0.0)
    had_average = tl.load(at + 3 * step, rows.is_counted, other=0.0)
    if rule.weight is not None:  # the pass's live_dot has the weights in it
        exp_dot = _sum_exp_dot(batch, rows, largest, TILE)
    cross_entropy, is_correct = score_target(batch, rows, largest, inverse_sum, TILE.classes, TILE)
    entropy = entropy_of(inverse_sum, exp_dot)
    tl.debug_barrier()  # every thread has read what the metrics replace
    store_metrics(batch, metrics, rows, cross_entropy, is_correct, entropy, had_average)


@triton.jit
def _sum_exp_dot(
    batch: KernelBatch, rows: TileRows, largest: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    STEP: tl.constexpr = min(TILE.block, METRICS_STEP)
    logits = batch.logits + row_offset(rows.row, TILE.classes)
    lanes = tl.full((TILE.rows, STEP), 0, tl.float32)
    for start in range(0, TILE.classes, STEP):
        column = start + tl.arange(0, STEP)[None, :]
        shifted = logit_at(logits, column, rows.is_counted, TILE.classes) - largest
        lanes += weighted(tl.exp(shifted), shifted)
    return row_sum(lanes)


_NO_SUMMARIES = Summaries(is_wanted=False, metrics=None)


def dense_pass(
    batch: Batch, table: DenseTensors, rule: Rule, record: bool, outputs: Outputs | None
) -> None:
    if IS_INTERPRETED:  # which ignores device assertions
        check_ranges(batch, len(table.visits), rule.options.ignore_index)
    batch, aligned_table, rule = aligned(batch, table, rule)
    logits, target, samples = batch
    device, (rows, classes) = logits.get_device(), logits.shape
    inputs = kernel_batch(batch, table.visits)
    results, count = kernel_outputs(outputs, inputs, rule)
    visits, changes = visit_counts(table.visits), table.label_changes
    is_on = target is not None and table.checks_labels(rule.options)
    if record:
        links = visits.new_empty(2, rows)
        link(device, Keys(samples, inputs.labels, rule.options.ignore_index, rows), links, count)
    else:
        links = visits  # any int32 tensor, since no link is read
        launch_count(device, count)
    target_dtype = None if target is None else target.dtype
    kind = classes, logits.dtype, target_dtype, rule.weight is not None
    metrics = None if outputs is None else outputs.metrics
    _variant(*kind).launch(
        device,
        rows,
        inputs,
        KernelDenseTable(aligned_table.ema, visits, visits.stride(0) if len(visits) > 1 else 1),
        LabelCheck(is_on, is_on and record and changes is not None, None, changes),
        kernel_rule(rule),
        results,
        _NO_SUMMARIES if metrics is None else Summaries(True, metrics),
        links,
        record,
    )
    if metrics is not None:
        _metrics_variant(*kind).launch(device, rows, inputs, kernel_rule(rule), metrics)
    if record and aligned_table.ema is not table.ema:
        table.ema.copy_(aligned_table.ema)
    if outputs is not None:
        reduce_loss(device, rows, results.terms, outputs, rule)


@functools.cache
def _variant(
    classes: int, dtype: torch.dtype, target_dtype: torch.dtype | None, has_weight: bool
) -> Variant:
    width = pack_width(classes)
    types = {
        **operand_types(dtype, target_dtype, has_weight, width),
        "table": type_of(KernelDenseTable, ema=Pointer(torch.float32, width)),
        "check": LabelCheck,
        "summaries": Summaries,
        "links": Int32s,
        "records": Int32,
    }
    tile = tiles.dense_tile(classes, IS_INTERPRETED)
    # Left alone, ptxas may take so many registers that a multiprocessor holds half as many rows.
    is_limited = classes > tile.block and tiles.reads_only_logits(target_dtype, has_weight)
    return Variant(
        dense_rows,
        types,
        {"TILE": tile},
        warps=tile.warps,
        rows=tile.rows,
        registers=128 if is_limited else None,
    )


@functools.cache
def _metrics_variant(
    classes: int, dtype: torch.dtype, target_dtype: torch.dtype | None, has_weight: bool
) -> Variant:
    operands = operand_types(dtype, target_dtype, has_weight, pack_width(classes))
    types = {"batch": operands["batch"], "rule": operands["rule"], "metrics": Float32s}
    tile = tiles.dense_tile(classes, IS_INTERPRETED)
    return Variant(finish_metrics, types, {"TILE": tile}, warps=tile.warps, rows=tile.rows)
