"""From each row's loss to the batch's, and from the saved gradient to the true one.

A mean's divisor is counted before the pass, which can then write the finished gradient. That leaves
each row's scale at exactly 1, and backward with nothing to do. The count only saves work:
``reduce_rows`` finds the divisor again from the rows' shares, and corrects any difference.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._operands import Outputs, Rule, gradient_dtype
from . import tiles
from .rule import (
    FLOAT32_MAX,
    NO_ROW,
    KernelBatch,
    KernelRule,
    RowResult,
    TileRows,
    Visit,
    is_below,
    is_set,
    row_offset,
    store_float,
    to_float32,
    weighted,
)
from .variant import Float32, Float32s, Int32, Int64, Int64s, Pointer, Variant, type_of

_ROWS_PER_STEP = tl.constexpr(2048)  # of the kernels that are one program
_FLOAT32_MIN = tl.constexpr(torch.finfo(torch.float32).smallest_normal)


class LossTerms(NamedTuple):
    """What a pass leaves for ``reduce_rows``, and the factor that it puts into the gradient."""

    # [2 * rows + 1]: the losses; for a mean, their shares of the divisor; then the counted scale.
    buffer: Float32s
    is_mean: Int32
    is_counted: Int32
    gradient_scale: Float32  # unless it is counted


class KernelOutputs(NamedTuple):
    """A run-time flag turns them off, so a pass records the same bits with and without them."""

    is_wanted: Int32
    gradient: tl.tensor  # [rows, classes], with the logits' row stride
    factors: Float32s  # [2, rows]: scale, mass
    terms: LossTerms


class Count(NamedTuple):
    """The operands of ``count_divisor``. With no rows, no count is wanted."""

    labels: Int64s  # [rows]
    weight: Float32s  # [classes]. Read only if there are weights
    terms: Float32s  # LossTerms.buffer
    num_rows: Int32
    num_weights: Int32  # the class count, or 0
    ignore_index: Int64


class Scaling(NamedTuple):
    """What backward multiplies each row by."""

    factors: Float32s  # [2, rows]: scale, mass
    upstream: tl.tensor
    upstream_stride: Int32
    num_rows: Int32
    is_in_place: Int32


@triton.jit
def count_divisor(count: Count) -> None:
    """One program adds up the weights of the labels, in a fixed order."""
    shares = tl.full((_ROWS_PER_STEP,), 0, tl.float64)
    start = 0
    while start < count.num_rows:
        row = start + tl.arange(0, _ROWS_PER_STEP)
        label = tl.load(count.labels + row, row < count.num_rows, other=0)
        is_counted = (row < count.num_rows) & (label != count.ignore_index)
        share = is_counted.to(tl.float32)
        if count.num_weights != 0:  # the pass reports a label that is out of range
            is_class = is_counted & is_below(label, count.num_weights)
            share = tl.load(count.weight + label, is_class, other=0.0)
        shares += share.to(tl.float64)
        start += _ROWS_PER_STEP
    scale = (1 / tl.sum(shares)).to(tl.float32)
    # Any other scale would destroy the gradient, or the zeros of the ignored rows.
    is_normal = (tl.abs(scale) >= _FLOAT32_MIN) & (tl.abs(scale) <= FLOAT32_MAX)
    tl.store(_counted_scale(count.terms, count.num_rows), tl.where(is_normal, scale, 1.0))


@triton.jit
def count_in_first_program(count: Count) -> None:
    """For a kernel that comes before the pass anyway, to save a launch."""
    if (tl.program_id(0) == 0) & (count.num_rows != 0):
        count_divisor(count)


@triton.jit
def load_gradient_scale(terms: LossTerms, num_rows: tl.tensor) -> tl.tensor:
    """The factor that the pass puts into the gradient."""
    scale = tl.cast(terms.gradient_scale, tl.float32)
    if terms.is_counted != 0:
        scale = tl.load(_counted_scale(terms.buffer, num_rows))
    return scale


@triton.jit
def with_gradient_scale(outputs: KernelOutputs, num_rows: tl.tensor) -> KernelOutputs:
    terms = outputs.terms
    scale = load_gradient_scale(terms, num_rows)
    terms = LossTerms(terms.buffer, terms.is_mean, terms.is_counted, scale)
    return KernelOutputs(outputs.is_wanted, outputs.gradient, outputs.factors, terms)


@triton.jit
def _counted_scale(buffer: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    return buffer + num_rows + num_rows  # twice the rows may overflow 32 bits


@triton.jit
def write_row_outputs(
    batch: KernelBatch,
    rule: KernelRule,
    outputs: KernelOutputs,
    rows: TileRows,
    visit: Visit,
    result: RowResult,
    loss: tl.tensor,
    largest_average: tl.tensor,
    CLASSES: tl.constexpr,
) -> None:
    is_weighted = is_set(rule.weighs_by_confidence) & visit.has_average & result.is_finite
    scale = tl.where(rows.is_counted, tl.where(is_weighted, largest_average, 1.0), 0.0)
    share = scale
    if batch.labels is not None and rule.weight is not None:
        is_class = rows.is_counted & is_below(rows.label, CLASSES)
        share *= tl.load(rule.weight + rows.label, is_class, other=0.0)
    loss = tl.where(rows.is_counted, scale * loss, 0.0)
    mass = tl.where(rows.is_counted, outputs.terms.gradient_scale * result.mass, 0.0)

    is_row = rows.row != NO_ROW
    tl.store(outputs.terms.buffer + rows.row, loss, is_row)
    if outputs.terms.is_mean != 0:
        tl.store(outputs.terms.buffer + batch.num_rows + rows.row, share, is_row)
    tl.store(outputs.factors + rows.row, scale, is_row)
    tl.store(outputs.factors + batch.num_rows + rows.row, mass, is_row)


@triton.jit
def reduce_rows(
    terms: LossTerms,
    loss: tl.tensor,
    scales: tl.tensor,  # [rows]
    num_rows: tl.tensor,
) -> None:
    """One program adds the rows up in a fixed order, which atomics would not have."""
    applied = load_gradient_scale(terms, num_rows)
    num_shares = tl.where(terms.is_mean != 0, num_rows, 0)
    losses = tl.full((_ROWS_PER_STEP,), 0, tl.float64)
    shares = tl.full((_ROWS_PER_STEP,), 0, tl.float64)
    start = 0
    while start < num_rows:
        row = start + tl.arange(0, _ROWS_PER_STEP)
        losses += tl.load(terms.buffer + row, row < num_rows, other=0.0).to(tl.float64)
        shares += tl.load(terms.buffer + num_rows + row, row < num_shares, other=0.0).to(tl.float64)
        start += _ROWS_PER_STEP
    divisor = tl.where(terms.is_mean != 0, tl.sum(shares), 1.0)
    store_float(loss, (tl.sum(losses) / divisor).to(tl.float32), None)

    # Confidences are part of the divisor, and are not known before the pass.
    if (1 / divisor).to(tl.float32) != applied:
        correction = (1 / (divisor * applied.to(tl.float64))).to(tl.float32)
        start = 0
        while start < num_rows:
            row = start + tl.arange(0, _ROWS_PER_STEP)
            scale = tl.load(scales + row, row < num_rows)
            tl.store(scales + row, weighted(scale, correction), row < num_rows)
            start += _ROWS_PER_STEP


@triton.jit
def scale_rows(
    gradient: tl.tensor,  # [rows, classes]
    result: tl.tensor,  # [rows, classes]
    scaling: Scaling,
    rows_per_program: tl.tensor,  # a multiple of the tile's rows
    TILE: tl.constexpr,
) -> None:
    """In most calls no row changes, so a program first looks at all of its rows at once."""
    start = tl.program_id(0) * rows_per_program
    end = tl.minimum(start + rows_per_program, scaling.num_rows)
    _, changes = _read_factors(scaling, start + tl.arange(0, TILE.max_rows)[:, None], end)
    if tl.max(changes.to(tl.int32)) != 0:
        while start < end:
            row = start + tl.arange(0, TILE.rows)[:, None]
            factor, is_changed = _read_factors(scaling, row, end)
            _scale_tile(gradient, result, row, factor, is_changed, TILE)
            start += TILE.rows


@triton.jit
def _read_factors(scaling: Scaling, row: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's factor, and whether the row has to be written."""
    is_row = row < end
    scale = tl.load(scaling.factors + row, is_row)
    mass = tl.load(scaling.factors + scaling.num_rows + row, is_row)
    upstream = tl.load(scaling.upstream + row * scaling.upstream_stride, is_row)
    factor = weighted(scale, to_float32(upstream))
    # The pass has zeroed the ignored rows. A row of confidence 0 has a mass, and a gradient.
    is_finished = (factor == 1) | ((scale == 0) & (mass == 0))
    return factor, is_row & ~(is_finished & is_set(scaling.is_in_place))


@triton.jit
def _scale_tile(
    gradient: tl.tensor,
    result: tl.tensor,
    row: tl.tensor,
    factor: tl.tensor,
    mask: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A row's body is its whole vectors. The classes before and after it are taken one by one."""
    VECTOR: tl.constexpr = TILE.vector
    HAS_EDGES: tl.constexpr = TILE.classes % VECTOR != 0 or TILE.stride % VECTOR != 0
    row_start = row_offset(row, TILE.stride)
    body_start = row_start
    body_size = TILE.classes
    if HAS_EDGES:
        body_start = (row_start + (VECTOR - 1)) // VECTOR * VECTOR
        prefix = (body_start - row_start).to(tl.int32)
        body_size = tl.maximum(TILE.classes - prefix, 0) // VECTOR * VECTOR
        lane = tl.arange(0, 2 * VECTOR)[None, :]
        edge = tl.where(lane < prefix, lane, lane + body_size)
        is_edge = mask & (edge < TILE.classes)
        at_edges = to_float32(tl.load(gradient + row_start + edge, is_edge))
    for start in range(0, TILE.classes, TILE.block):
        column = start + tl.arange(0, TILE.block)[None, :]
        is_body = mask & (column < body_size)
        values = to_float32(tl.load(gradient + body_start + column, is_body))
        store_float(result + body_start + column, factor * values, is_body)
    if HAS_EDGES:
        tl.debug_barrier()  # several threads may hold one class, and all have read it
        store_float(result + row_start + edge, factor * at_edges, is_edge)


_NO_COUNT = Count(labels=None, weight=None, terms=None, num_rows=0, num_weights=0, ignore_index=0)
_NO_TERMS = LossTerms(buffer=None, is_mean=False, is_counted=False, gradient_scale=1.0)
_NO_OUTPUTS = KernelOutputs(is_wanted=False, gradient=None, factors=None, terms=_NO_TERMS)
_COUNT_VARIANT = Variant(count_divisor, {"count": Count}, {}, warps=8)


def kernel_outputs(
    outputs: Outputs | None, batch: KernelBatch, rule: Rule
) -> tuple[KernelOutputs, Count]:
    """What the pass writes, and the count that must be launched before it."""
    if outputs is None:
        return _NO_OUTPUTS, _NO_COUNT
    options, rows, buffer = rule.options, batch.num_rows, outputs.loss
    # Unreduced float32 losses go straight to where they are wanted.
    if options.reduction != "none" or buffer.dtype is not torch.float32:
        buffer = rule.rates.new_empty(2 * rows + 1)
    is_mean = options.reduction == "mean"
    divides = is_mean and rows > 0
    count = _NO_COUNT
    # With probabilities the divisor is the row count, and confidences come from the pass itself.
    if divides and batch.labels is not None and not options.weighs_by_confidence:
        num_weights = 0 if rule.weight is None else rule.weight.numel()
        count = Count(batch.labels, rule.weight, buffer, rows, num_weights, options.ignore_index)
    terms = LossTerms(buffer, is_mean, count is not _NO_COUNT, 1 / rows if divides else 1.0)
    return KernelOutputs(True, outputs.gradient, outputs.factors, terms), count


def launch_count(device: int, count: Count) -> None:
    if count.num_rows:
        _COUNT_VARIANT.launch(device, 1, count)


def reduce_loss(device: int, rows: int, terms: LossTerms, outputs: Outputs, rule: Rule) -> None:
    loss = outputs.loss
    if rule.options.reduction != "none":
        _reduce_variant(loss.dtype).launch(device, 1, terms, loss, outputs.factors, rows)
    elif terms.buffer is not loss:
        loss.copy_(terms.buffer[:rows])


def backward(gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> None:
    rows, classes = gradient.shape
    if not rows:
        return
    source, destination, size = gradient.data_ptr(), result.data_ptr(), gradient.itemsize
    vector = math.gcd(tiles.ACCESS_BYTES // size, source // size, destination // result.itemsize)
    variant = _scale_variant(
        classes, tiles.row_stride(gradient), vector, gradient.dtype, upstream.dtype, result.dtype
    )
    rows_per_program = variant.constants["TILE"].rows_per_program(rows)
    scaling = Scaling(factors, upstream, upstream.dim(), rows, source == destination)
    programs = tiles.divide_up(rows, rows_per_program)
    variant.launch(gradient.get_device(), programs, gradient, result, scaling, rows_per_program)


def operand_types(
    dtype: torch.dtype, target_dtype: torch.dtype | None, has_weight: bool, width: int
) -> dict[str, Any]:
    """The types of the arguments that both passes have. Rows start on ``width`` classes."""
    floats = Pointer(torch.float32, width)
    gradient = Pointer(gradient_dtype(torch.empty(0, dtype=dtype)), width)
    return {
        "batch": type_of(
            KernelBatch,
            logits=Pointer(dtype, width),
            labels=Int64s if target_dtype is torch.int64 else None,
            probabilities=floats if target_dtype is torch.float32 else None,
        ),
        "rule": type_of(KernelRule, weight=floats if has_weight else None),
        "outputs": type_of(KernelOutputs, gradient=gradient),
    }


@functools.cache
def _reduce_variant(loss_dtype: torch.dtype) -> Variant:
    types = {"terms": LossTerms, "loss": Pointer(loss_dtype), "scales": Float32s, "num_rows": Int32}
    return Variant(reduce_rows, types, {}, warps=8)


@functools.cache
def _scale_variant(
    classes: int,
    stride: int,
    vector: int,
    gradient: torch.dtype,
    upstream: torch.dtype,
    result: torch.dtype,
) -> Variant:
    tile = tiles.scale_tile(classes, stride, vector)
    types = {
        "gradient": Pointer(gradient, vector),
        "result": Pointer(result, vector),
        "scaling": type_of(Scaling, upstream=Pointer(upstream)),
        "rows_per_program": Int32,
    }
    return Variant(scale_rows, types, {"TILE": tile}, warps=tile.warps)
