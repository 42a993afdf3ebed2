"""The sampled pass's two sweeps over a row. They leave out the old draws and an integer label.

A short row is read once and stays in registers. A long row is read twice, the second time from its
end, which is the part most likely to be in the cache. Every sum is kept for each lane, so threads
exchange nothing until a sweep has ended.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .batch import NO_ROW, Inputs, KernelBatch, Rows, row_offset
from .floats import exp_of, store_float, to_float32
from .lane_sums import (
    RowSums,
    empty_lane_sums,
    label_without_one_hot,
    lane_sums_of,
    merge_lane_sums,
    total_lane_sums,
)
from .outputs import KernelOutputs
from .per_row import exact_row_sum, largest_of_rows, row_max, row_sum
from .rule import KernelRule, RowResult, Visit, average_at, gradient_at, make_chunk
from .windows import Window, load_vectors, shift_of, store_vectors, window_at


class Written(NamedTuple):
    """What the second sweep finds, for each lane or for the whole row."""

    dot: tl.tensor  # sum(w t (logit - the row's largest logit))
    largest_average: tl.tensor  # for probability targets only


@triton.jit
def load_short_row(batch: KernelBatch, rule: KernelRule, rows: Rows, TILE: tl.constexpr) -> Inputs:
    logits = batch.logits + row_offset(rows.row, TILE.stride)
    window = window_at(tl.cast(0, tl.int32), shift_of(logits, TILE), TILE)
    vectors = to_float32(load_vectors(logits, window, rows.is_counted, TILE))
    return _read_window(batch, rule, rows, window, vectors, float("-inf"), TILE)


@triton.jit
def sum_short_row(
    batch: KernelBatch, rule: KernelRule, rows: Rows, inputs: Inputs, TILE: tl.constexpr
) -> RowSums:
    lanes = lane_sums_of(batch, rule, inputs, TILE.classes)
    return total_lane_sums(batch, rule, rows, lanes, None, 0, TILE)


@triton.jit
def sum_long_row(
    batch: KernelBatch, rule: KernelRule, rows: Rows, edges: Inputs, TILE: tl.constexpr
) -> RowSums:
    logits = batch.logits + row_offset(rows.row, TILE.stride)
    shift = shift_of(logits, TILE)
    lanes = empty_lane_sums(TILE.rows, TILE.block)
    start = 0
    end = largest_of_rows(shift) + (TILE.classes - TILE.edge)
    vectors = to_float32(load_vectors(logits, window_at(start, shift, TILE), rows.is_counted, TILE))
    while start < end:
        # Each window is loaded a step early and converted last, to hide the latency.
        following = window_at(start + TILE.block, shift, TILE)
        ahead = load_vectors(logits, following, rows.is_counted, TILE)
        window = window_at(start, shift, TILE)
        inputs = _read_window(batch, rule, rows, window, vectors, float("-inf"), TILE)
        lanes = merge_lane_sums(lanes, lane_sums_of(batch, rule, inputs, TILE.classes))
        vectors = to_float32(ahead)
        start += TILE.block
    at_edges = lane_sums_of(batch, rule, edges, TILE.classes)
    return total_lane_sums(batch, rule, rows, lanes, at_edges, shift, TILE)


@triton.jit
def write_short_row(
    batch: KernelBatch,
    rule: KernelRule,
    outputs: KernelOutputs,
    rows: Rows,
    visit: Visit,
    result: RowResult,
    inputs: Inputs,
    TILE: tl.constexpr,
) -> Written:
    gradient = outputs.gradient + row_offset(rows.row, TILE.stride)
    window = window_at(tl.cast(0, tl.int32), shift_of(gradient, TILE), TILE)
    values, lanes = _differentiate(
        batch, rule, outputs, rows, visit, result, inputs, _nothing_written(inputs.logits), TILE
    )
    store_vectors(gradient, window, rows.row != NO_ROW, values, TILE)
    return Written(
        dot=exact_row_sum(tl.where(inputs.is_class, lanes.dot, 0.0)),
        largest_average=row_max(lanes.largest_average),
    )


@triton.jit
def write_long_row(
    batch: KernelBatch,
    rule: KernelRule,
    outputs: KernelOutputs,
    rows: Rows,
    visit: Visit,
    result: RowResult,
    edges: Inputs,
    TILE: tl.constexpr,
) -> Written:
    logits = batch.logits + row_offset(rows.row, TILE.stride)
    gradient = outputs.gradient + row_offset(rows.row, TILE.stride)
    is_row = rows.row != NO_ROW
    shift = shift_of(logits, TILE)
    lanes = _nothing_written(tl.full((TILE.rows, TILE.block), 0, tl.float32))
    start = (largest_of_rows(shift) + (TILE.classes - TILE.edge - 1)) // TILE.block * TILE.block
    vectors = to_float32(load_vectors(logits, window_at(start, shift, TILE), rows.is_counted, TILE))
    while start >= 0:
        following = window_at(start - TILE.block, shift, TILE)
        ahead = load_vectors(logits, following, rows.is_counted, TILE)
        window = window_at(start, shift, TILE)
        # Lanes outside the body take the largest logit, so they add 0 to the dot with no mask.
        inputs = _read_window(batch, rule, rows, window, vectors, result.largest, TILE)
        values, lanes = _differentiate(
            batch, rule, outputs, rows, visit, result, inputs, lanes, TILE
        )
        store_vectors(gradient, window, is_row, values, TILE)
        vectors = to_float32(ahead)
        start -= TILE.block

    values, at_edges = _differentiate(
        batch, rule, outputs, rows, visit, result, edges, _nothing_written(edges.logits), TILE
    )
    tl.debug_barrier()  # the edges' values must replace any that the vectors put there
    store_float(gradient + edges.column, values, is_row)
    return Written(
        dot=exact_row_sum(lanes.dot) + row_sum(at_edges.dot),
        largest_average=tl.maximum(
            row_max(lanes.largest_average), row_max(at_edges.largest_average)
        ),
    )


@triton.jit
def _read_window(
    batch: KernelBatch,
    rule: KernelRule,
    rows: Rows,
    window: Window,
    logits: tl.tensor,  # already loaded
    padding: tl.tensor,  # the logit of lanes outside the body
    TILE: tl.constexpr,
) -> Inputs:
    lane = tl.arange(0, TILE.block)[None, :]
    probabilities = 0.0
    if batch.probabilities is not None:
        row_start = batch.probabilities + row_offset(rows.row, TILE.classes)
        probabilities = load_vectors(row_start, window, rows.is_counted, TILE)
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
def _nothing_written(like: tl.tensor) -> Written:
    zero = tl.full(like.shape, 0, tl.float32)
    return Written(dot=zero, largest_average=zero)


@triton.jit
def _differentiate(
    batch: KernelBatch,
    rule: KernelRule,
    outputs: KernelOutputs,
    rows: Rows,
    visit: Visit,
    result: RowResult,
    inputs: Inputs,
    lanes: Written,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, Written]:
    """The gradient at ``inputs``, and ``lanes`` with those classes added."""
    label = label_without_one_hot(batch, rule, inputs, TILE.classes)
    chunk = make_chunk(visit, inputs.column, inputs.logits, 0.0, label, inputs.weight)
    shifted = inputs.logits - result.largest
    exp = exp_of(shifted)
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
    return gradient, Written(dot=dot, largest_average=largest_average)
