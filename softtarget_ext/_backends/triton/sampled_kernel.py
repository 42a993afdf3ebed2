"""The pass for a sampled table: blend, loss, gradient and new draws. It only reads the table.

The stored average is 0 except at the old draws, and an integer label is flat except at one class.
So the sweeps leave those sparse classes out of the target, and their gradient is then replaced.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .batch import NO_ROW, KernelBatch, Rows, gather_inputs, read_rows, row_offset, smoothed_label
from .draws import write_new_draws
from .flags import is_set
from .floats import exp_of, store_float, weighted
from .lane_sums import RowSums
from .old_draws import OldDraws, read_old_draws
from .outputs import KernelOutputs, load_gradient_scale, write_row_outputs
from .per_row import in_any_row, row_max, row_numbers, row_sum
from .rule import (
    Chunk,
    KernelRule,
    RowResult,
    Sums,
    Visit,
    average_at,
    finish_row,
    gradient_at,
    make_chunk,
    plan_visit,
)
from .sweeps import (
    Written,
    load_short_row,
    sum_long_row,
    sum_short_row,
    write_long_row,
    write_short_row,
)
from .windows import edge_columns


class KernelSampledTable(NamedTuple):
    drawn: tl.tensor  # [samples, draws]
    visits: tl.tensor  # [samples]


class KernelUpdates(NamedTuple):
    """A run-time flag turns them off. The pass records if they are wanted."""

    is_wanted: tl.tensor
    has_labels: tl.tensor
    drawn: tl.tensor  # [rows, draws]
    visits: tl.tensor  # [rows]
    labels: tl.tensor  # [rows]


@triton.jit
def sampled_rows(
    batch: KernelBatch,
    table: KernelSampledTable,
    rule: KernelRule,
    seeds: tl.tensor,  # [rows]
    updates: KernelUpdates,
    outputs: KernelOutputs,  # the gradient may be the logits' own memory
    TILE: tl.constexpr,
) -> None:
    OBSERVES: tl.constexpr = batch.labels is None and batch.probabilities is None
    outputs = load_gradient_scale(outputs, batch.num_rows)
    rows = read_rows(batch, rule, row_numbers(TILE.rows), TILE.classes)
    if TILE.classes <= TILE.block:
        inputs = load_short_row(batch, rule, rows, TILE)
    else:
        column = edge_columns(TILE) + tl.full(rows.row.shape, 0, tl.int32)
        is_class = rows.is_counted & (column < TILE.classes)
        edges = gather_inputs(batch, rule, rows.row, column, is_class, TILE)
    visits = tl.load(table.visits + rows.sample, rows.is_counted, other=0)
    seed = tl.load(seeds + rows.row, rows.is_counted, other=0)
    tl.device_assert(visits >= 0, "SoftTarget: the table is damaged: visits must not be negative")
    visit = plan_visit(rule, visits, is_set(updates.is_wanted), OBSERVES)
    drawn = table.drawn + rows.sample * TILE.draws
    old = read_old_draws(batch, rows, drawn, visit.had_average, TILE)
    sparse = _load_sparse_classes(batch, rule, rows, visit, old, TILE)

    if TILE.classes <= TILE.block:
        sums = sum_short_row(batch, rule, rows, inputs, TILE)
    else:
        sums = sum_long_row(batch, rule, rows, edges, TILE)
    result = _finish_row(rule, visit, old, sparse, sums, TILE)

    if updates.is_wanted != 0:
        is_recorded = rows.is_counted & result.is_finite
        is_row = rows.row != NO_ROW
        tl.store(updates.visits + rows.row, tl.where(is_recorded, visit.visits_after, 0), is_row)
        if updates.has_labels != 0:
            tl.store(updates.labels + rows.row, sums.label, is_row)
        new_draws = updates.drawn + rows.row.to(tl.int64) * TILE.draws
        slot = tl.arange(0, TILE.slots)[None, :]
        keeps_draws = is_recorded & ~visit.writes_table
        tl.store(new_draws + slot, old.column, keeps_draws & (slot < TILE.draws))
        is_drawing = is_recorded & visit.writes_table
        if in_any_row(is_drawing):
            write_new_draws(
                batch, rule, rows, visit, result, old, sums, seed, new_draws, is_drawing, TILE
            )

    if not OBSERVES and outputs.is_wanted != 0:
        tl.debug_barrier()  # every thread has read the logits that the gradient may overwrite
        if TILE.classes <= TILE.block:
            written = write_short_row(batch, rule, outputs, rows, visit, result, inputs, TILE)
        else:
            written = write_long_row(batch, rule, outputs, rows, visit, result, edges, TILE)
        tl.debug_barrier()  # the sparse classes' values must replace the sweep's
        _finish_outputs(batch, rule, outputs, rows, visit, result, old, sparse, written, TILE)


@triton.jit
def _load_sparse_classes(
    batch: KernelBatch,
    rule: KernelRule,
    rows: Rows,
    visit: Visit,
    old: OldDraws,
    TILE: tl.constexpr,
) -> Chunk:
    """The classes of the old draws and the label, each with its whole average and target."""
    CLASSES: tl.constexpr = TILE.classes
    is_sparse = old.is_draw | old.is_label
    inputs = gather_inputs(batch, rule, rows.row, old.column, is_sparse, TILE)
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
    TILE: tl.constexpr,
) -> RowResult:
    """The loss lacks the second sweep's dot product."""
    # Each slot adds its own share of the target, so a class that fills several adds up correctly.
    share = tl.where(old.is_draw, visit.target.stored / TILE.draws, 0.0)
    share = tl.where(old.is_label, visit.target.label * (1 - rule.label_smoothing), share)
    share *= sparse.weight
    row_sums = Sums(
        largest=sums.largest,
        exp=sums.exp,
        fixed_mass=row_sum(share) + visit.target.label * sums.weighted_label,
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
    rows: Rows,
    visit: Visit,
    result: RowResult,
    old: OldDraws,
    sparse: Chunk,
    written: Written,
    TILE: tl.constexpr,
) -> None:
    """Replace the gradient of the sparse classes, and write each row's loss."""
    is_sparse = old.is_draw | old.is_label
    exp = exp_of(sparse.logits - result.largest)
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
