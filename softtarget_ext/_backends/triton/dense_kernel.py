"""The pass for a dense table: update, blend, loss and gradient.

A program takes the first rows of a few samples, then follows the links to their later rows. A row
of one chunk is read once and stays in registers. A longer row is read twice, the second time from
its end, which is the part most likely to be in the cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .batch import NO_ROW, KernelBatch, Rows, read_rows, row_offset, smoothed_label
from .flags import is_set
from .floats import FLOAT32_MAX, store_float, to_float32
from .label_check import (
    NO_LABEL,
    Argmax,
    LabelCheck,
    empty_argmax,
    merge_argmax,
    reduce_argmax,
    report_changes,
)
from .outputs import KernelOutputs, load_gradient_scale, write_row_outputs
from .rule import (
    Chunk,
    KernelRule,
    RowResult,
    Visit,
    average_at,
    empty_sums,
    finish_row,
    gradient_at,
    make_chunk,
    merge_sums,
    plan_visit,
    sum_chunk,
    total_sums,
)

# A long row's sums are kept for each lane, so threads exchange nothing until the sweep has ended.
# A lane takes this many classes of each chunk, all of which one thread holds.
_FOLDS = tl.constexpr(4)


class KernelDenseTable(NamedTuple):
    ema: tl.tensor  # [samples, classes]
    visits: tl.tensor  # [samples]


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
    check: LabelCheck,  # off unless the pass records and has a target
    rule: KernelRule,
    outputs: KernelOutputs,
    links: tl.tensor,  # [2, rows]: an earlier row, the next row. Read only if the pass records
    records: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    outputs = load_gradient_scale(outputs, batch.num_rows)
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
        rows = Rows(row=row, sample=first.sample, label=label, is_counted=is_row & first.is_counted)
        _visit(batch, table, check, rule, outputs, rows, is_set(records), TILE)
        row = following


@triton.jit
def _visit(
    batch: KernelBatch,
    table: KernelDenseTable,
    check: LabelCheck,
    rule: KernelRule,
    outputs: KernelOutputs,
    rows: Rows,
    records: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Visit one row of each of the program's samples."""
    CLASSES: tl.constexpr = TILE.classes
    BLOCK: tl.constexpr = TILE.block
    columns = tl.arange(0, BLOCK)[None, :]
    if CLASSES <= BLOCK:
        raw = _load(batch, table, rows, columns, CLASSES)
    # Makes the previous visit's count and label visible to every thread, and keeps the compiler
    # from moving the loads above down to their uses.
    tl.debug_barrier()
    visits = tl.load(table.visits + rows.sample, rows.is_counted, other=0)
    label_before = tl.full((TILE.rows, 1), NO_LABEL, tl.int32)
    if check.is_on != 0:
        label_before = tl.load(check.labels + rows.sample, rows.is_counted, other=NO_LABEL)
    visit = plan_visit(rule, visits, records, batch.labels is None and batch.probabilities is None)

    largest_average = tl.full((TILE.rows, 1), 0, tl.float32)
    argmax = empty_argmax(TILE.rows, 1)
    if CLASSES <= BLOCK:
        if batch.probabilities is not None and check.is_on != 0:
            argmax = merge_argmax(argmax, reduce_argmax(_candidates(raw, CLASSES)))
        chunk = _to_chunk(batch, rule, rows, visit, raw, CLASSES)
        result = finish_row(sum_chunk(chunk, -FLOAT32_MAX), visit.target)
        largest_average = _write(
            table, rule, outputs, rows, visit, result, chunk, largest_average, CLASSES
        )
    else:
        if batch.probabilities is not None and check.is_on != 0:
            # A sweep of its own, since the two below have no registers to spare.
            lanes = empty_argmax(TILE.rows, BLOCK)
            for start in range(0, CLASSES, BLOCK):
                raw = _load(batch, table, rows, start + columns, CLASSES)
                lanes = merge_argmax(lanes, _candidates(raw, CLASSES))
            argmax = merge_argmax(argmax, reduce_argmax(lanes))
        sums = empty_sums(TILE.rows, BLOCK // _FOLDS)
        for start in range(0, CLASSES, BLOCK):
            raw = _load(batch, table, rows, start + columns, CLASSES)
            chunk = _to_chunk(batch, rule, rows, visit, raw, CLASSES)
            sums = merge_sums(sums, sum_chunk(_folded(chunk), sums.largest))
        result = finish_row(total_sums(sums), visit.target)
        for done in range(0, CLASSES, BLOCK):
            start = (CLASSES - 1) // BLOCK * BLOCK - done
            raw = _load(batch, table, rows, start + columns, CLASSES)
            chunk = _to_chunk(batch, rule, rows, visit, raw, CLASSES)
            largest_average = _write(
                table, rule, outputs, rows, visit, result, chunk, largest_average, CLASSES
            )
    if outputs.is_wanted != 0:
        write_row_outputs(
            batch, rule, outputs, rows, visit, result, result.loss, largest_average, CLASSES
        )
    tl.debug_barrier()  # every thread has read the count and label, and written its averages
    is_recorded = records & rows.is_counted & result.is_finite
    tl.store(table.visits + rows.sample, visit.visits_after, is_recorded)
    if check.is_on != 0:
        label = rows.label if batch.labels is not None else argmax.column
        tl.store(check.labels + rows.sample, label, is_recorded)
        report_changes(check, rows.sample, label_before, label, is_recorded)


@triton.jit
def _load(
    batch: KernelBatch,
    table: KernelDenseTable,
    rows: Rows,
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
    rows: Rows,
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
def _folded(chunk: Chunk) -> Chunk:
    """What the sums need of a chunk, as [rows, folds, lanes]."""
    SHAPE: tl.constexpr = (chunk.logits.shape[0], _FOLDS, chunk.logits.shape[1] // _FOLDS)
    weight = chunk.weight
    if len(weight.shape) != 0:
        weight = tl.reshape(weight, SHAPE)
    return Chunk(
        column=chunk.column,
        logits=tl.reshape(chunk.logits, SHAPE),
        fixed_average=chunk.fixed_average,
        fixed_target=tl.reshape(chunk.fixed_target, SHAPE),
        weight=weight,
    )


@triton.jit
def _write(
    table: KernelDenseTable,
    rule: KernelRule,
    outputs: KernelOutputs,
    rows: Rows,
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
