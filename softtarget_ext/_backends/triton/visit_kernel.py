"""The fused pass: update, blend, loss and gradient, for a tile of rows and their chains.

A row of one chunk is read from memory once and stays in registers. A longer row is read twice, the
second time from its end, where the cache still has it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .flags import is_set
from .floats import store_float, to_float32
from .link_kernel import NO_ROW
from .rule import (
    FLOAT32_MAX,
    Chunk,
    KernelRule,
    RowResult,
    Sums,
    Visit,
    finish_row,
    merge_sums,
    plan_visit,
    sum_chunk,
)


class Source(NamedTuple):
    """The batch. With neither labels nor probabilities, the pass observes."""

    logits: tl.tensor  # [rows, classes]
    labels: tl.tensor  # [rows], or None
    probabilities: tl.tensor  # [rows, classes], or None
    samples: tl.tensor  # [rows]
    links: tl.tensor  # [2, rows]: previous, next. Read only if the pass records
    rows: tl.tensor
    num_samples: tl.tensor
    records: tl.tensor


class Table(NamedTuple):
    ema: tl.tensor  # [samples, classes]
    visits: tl.tensor  # [samples]


class Report(NamedTuple):
    """The outputs. A run-time flag turns them off, so an update runs the loss's very code."""

    is_wanted: tl.tensor
    gradient: tl.tensor  # [rows, classes]
    factors: tl.tensor  # [2, rows]: scale, mass
    tallies: tl.tensor  # [2, rows]: loss, share of the mean's divisor
    provisional_scale: tl.tensor  # of the gradient: a guess at 1 / the mean's divisor


class Step(NamedTuple):
    """The row that each chain of the tile has reached."""

    row: tl.tensor  # NO_ROW once the chain has ended
    sample: tl.tensor
    label: tl.tensor
    is_counted: tl.tensor  # not ignored, and of a sample in the table


class Loaded(NamedTuple):
    """A chunk as memory has it."""

    column: tl.tensor
    logits: tl.tensor
    stored: tl.tensor
    probabilities: tl.tensor


@triton.jit
def visit_rows(
    source: Source,
    table: Table,
    rule: KernelRule,
    report: Report,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    records = is_set(source.records)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = row < source.rows
    sample = tl.load(source.samples + row, is_row, other=0)
    is_first = is_row & (tl.load(source.links + row, is_row & records, other=NO_ROW) == NO_ROW)
    is_counted = is_row
    if source.labels is not None:
        own_label = tl.load(source.labels + row, is_row, other=0)
        is_counted &= own_label != rule.ignore_index
        tl.device_assert(
            ~is_counted | ((own_label >= 0) & (own_label < CLASSES)),
            "SoftTarget: target must be in [0, num_classes) or ignore_index",
        )
    is_in_table = (sample >= 0) & (sample < source.num_samples)
    tl.device_assert(~is_counted | is_in_table, "SoftTarget: index must be in [0, num_samples)")
    owns_sample = is_first & is_counted & is_in_table

    row = tl.where(is_first, row, NO_ROW)
    while tl.max(row) != NO_ROW:
        is_row = row != NO_ROW
        following = tl.load(source.links + source.rows + row, is_row & records, other=NO_ROW)
        label = 0
        if source.labels is not None:
            label = tl.load(source.labels + row, is_row, other=0).to(tl.int32)
        step = Step(row, sample, label, is_row & owns_sample)
        _take_step(source, table, rule, report, step, CLASSES, ROWS, BLOCK)
        row = following


@triton.jit
def _take_step(
    source: Source,
    table: Table,
    rule: KernelRule,
    report: Report,
    step: Step,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Visit one row of each chain."""
    columns = tl.arange(0, BLOCK)[None, :]
    if CLASSES <= BLOCK:
        loaded = _load(source, table, step, columns, CLASSES)
    # Shows every thread the last step's count, and keeps the row's loads ahead of their uses.
    tl.debug_barrier()
    visits = tl.load(table.visits + step.sample, step.is_counted, other=0)
    records = is_set(source.records)
    OBSERVES: tl.constexpr = source.labels is None and source.probabilities is None
    visit = plan_visit(rule, visits, records, OBSERVES)

    zero = tl.full((ROWS, 1), 0, tl.float32)
    lowest = zero - FLOAT32_MAX  # not -inf, or a chunk of masked classes would give -inf - -inf
    if CLASSES <= BLOCK:
        chunk = _to_chunk(source, rule, step, visit, loaded, CLASSES)
        result = finish_row(sum_chunk(chunk, lowest), visit.target)
        largest_average = _write(table, rule, report, step, visit, result, chunk, zero, CLASSES)
    else:
        sums = Sums(lowest, zero, zero, zero, zero, zero)
        for start in range(0, CLASSES, BLOCK):
            loaded = _load(source, table, step, start + columns, CLASSES)
            chunk = _to_chunk(source, rule, step, visit, loaded, CLASSES)
            sums = merge_sums(sums, sum_chunk(chunk, sums.largest))
        result = finish_row(sums, visit.target)
        largest_average = zero
        for done in range(0, CLASSES, BLOCK):
            start = (CLASSES - 1) // BLOCK * BLOCK - done
            loaded = _load(source, table, step, start + columns, CLASSES)
            chunk = _to_chunk(source, rule, step, visit, loaded, CLASSES)
            largest_average = _write(
                table, rule, report, step, visit, result, chunk, largest_average, CLASSES
            )
    if report.is_wanted != 0:
        _report_row(source, rule, report, step, visit, result, largest_average, CLASSES)
    tl.debug_barrier()  # every thread has read the count, and written its part of the average
    is_visited = records & step.is_counted & result.is_finite
    tl.store(table.visits + step.sample, visit.visits_after, is_visited)


@triton.jit
def _load(
    source: Source, table: Table, step: Step, column: tl.tensor, CLASSES: tl.constexpr
) -> Loaded:
    mask = step.is_counted & (column < CLASSES)
    at = step.row.to(tl.int64) * CLASSES + column
    logits = tl.load(source.logits + at, mask)
    # Read in burn-in too: asking the visit count first would add a trip to memory to every row.
    stored = tl.load(table.ema + step.sample * CLASSES + column, mask)
    probabilities = 0.0
    if source.probabilities is not None:
        probabilities = tl.load(source.probabilities + at, mask)
    return Loaded(column, logits, stored, probabilities)


@triton.jit
def _to_chunk(
    source: Source,
    rule: KernelRule,
    step: Step,
    visit: Visit,
    loaded: Loaded,
    CLASSES: tl.constexpr,
) -> Chunk:
    is_class = loaded.column < CLASSES
    floor = rule.label_smoothing / CLASSES
    if source.labels is not None:
        label = tl.where(loaded.column == step.label, floor + (1 - rule.label_smoothing), floor)
    else:
        label = floor + (1 - rule.label_smoothing) * loaded.probabilities
    label = tl.where(is_class, label, 0.0)
    stored = tl.where(is_class & visit.had_average, loaded.stored, 0.0)
    weight = 1.0
    if rule.weight is not None:
        weight = tl.load(rule.weight + loaded.column, step.is_counted & is_class, other=0.0)
    return Chunk(
        loaded.column,
        tl.where(is_class, to_float32(loaded.logits), float("-inf")),
        tl.fma(visit.average.stored, stored, visit.average.label * label),
        tl.fma(visit.target.stored, stored, visit.target.label * label) * weight,
        weight,
    )


@triton.jit
def _write(
    table: Table,
    rule: KernelRule,
    report: Report,
    step: Step,
    visit: Visit,
    result: RowResult,
    chunk: Chunk,
    largest_average: tl.tensor,
    CLASSES: tl.constexpr,
) -> tl.tensor:
    """Write the average and the gradient. Returns the largest average so far, if that is needed."""
    is_class = chunk.column < CLASSES
    exp = tl.exp(chunk.logits - result.largest)
    average = tl.fma(visit.average.prediction * result.inverse_sum, exp, chunk.fixed_average)
    writes_table = step.is_counted & visit.writes_table & result.is_finite
    tl.store(table.ema + step.sample * CLASSES + chunk.column, average, writes_table & is_class)
    if rule.weighs_by_confidence != 0:
        largest_average = tl.maximum(largest_average, tl.max(average, 1, keep_dims=True))
    if report.is_wanted != 0:
        scale = tl.where(result.is_finite, report.provisional_scale, float("nan"))
        slope = (result.mass - chunk.weight * visit.target.prediction) * result.inverse_sum
        gradient = scale * (slope * exp - chunk.fixed_target)
        store_float(
            report.gradient + step.row.to(tl.int64) * CLASSES + chunk.column,
            tl.where(step.is_counted, gradient, 0.0),
            (step.row != NO_ROW) & is_class,
        )
    return largest_average


@triton.jit
def _report_row(
    source: Source,
    rule: KernelRule,
    report: Report,
    step: Step,
    visit: Visit,
    result: RowResult,
    largest_average: tl.tensor,
    CLASSES: tl.constexpr,
) -> None:
    is_weighted = is_set(rule.weighs_by_confidence) & visit.has_average & result.is_finite
    scale = tl.where(step.is_counted, tl.where(is_weighted, largest_average, 1.0), 0.0)
    share = scale
    if source.labels is not None and rule.weight is not None:
        is_class = step.is_counted & (step.label >= 0) & (step.label < CLASSES)
        share *= tl.load(rule.weight + step.label, is_class, other=0.0)
    loss = tl.where(step.is_counted, scale * result.loss, 0.0)
    mass = tl.where(step.is_counted, report.provisional_scale * result.mass, 0.0)

    is_row = step.row != NO_ROW
    tl.store(report.tallies + step.row, loss, is_row)
    tl.store(report.tallies + source.rows + step.row, share, is_row)
    tl.store(report.factors + step.row, scale, is_row)
    tl.store(report.factors + source.rows + step.row, mass, is_row)
