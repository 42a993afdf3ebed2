"""Which kernels run, and in what shape."""

import functools
import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..._checks import check_ranges
from ..._operands import Batch, DenseTensors, Outputs, Rule, gradient_dtype
from ..alignment import pack_width
from .link_kernel import link_rows
from .rule import KernelRule
from .scale_kernels import reduce_rows, scale_rows
from .variant import IS_INTERPRETED, Pointer, Variant
from .visit_kernel import Report, Source, Table, visit_rows

MAX_CLASSES_IN_REGISTERS = 4096  # twice as many spill

_LINKED_PER_PROGRAM = 16
_FLOATS, _INT32S, _INT64S = Pointer(torch.float32), Pointer(torch.int32), Pointer(torch.int64)
_NO_REPORT = Report(False, None, None, None, 1.0)


class Tile(NamedTuple):
    """What one program holds at a time."""

    rows: int
    block: int  # classes
    warps: int


@functools.cache
def tile_for(classes: int) -> Tile:
    """It depends on the class count alone, so a row's sums have the same bits in any batch."""
    block = max(16, triton.next_power_of_2(classes))
    if block > MAX_CLASSES_IN_REGISTERS:
        block = 2048
    # The interpreter's time goes by programs, almost whatever their size.
    rows = 16 if IS_INTERPRETED else max(1, 32 * pack_width(classes) // block)
    return Tile(rows, block, warps=max(1, block // 512))


def probe(device: torch.device) -> None:
    """Raise whatever keeps Triton from compiling and launching on ``device``."""
    if not IS_INTERPRETED:
        with torch.cuda.device(device):
            target = triton.runtime.driver.active.get_current_target()
            _link_variant(has_labels=True).compile(target)
    elif device.type == "cuda":
        raise RuntimeError("TRITON_INTERPRET is set, so its kernels would run on the CPU")


def dense_pass(
    batch: Batch,
    table: DenseTensors,
    rule: Rule,
    record: bool,
    outputs: Outputs | None,
    workspace: Tensor,
    is_linked: bool,
) -> None:
    rows, reduction = batch.logits.shape[0], rule.options.reduction
    is_mean = reduction == "mean"
    tallies = workspace[2:].view(torch.float32)
    if rows:
        report = _NO_REPORT
        if outputs is not None:
            scale = 1 / rows if is_mean else 1.0
            report = Report(True, outputs.gradient, outputs.factors, tallies, scale)
        _visit(batch, table, rule, record, report, workspace, is_linked)
    if outputs is not None and reduction == "none":
        outputs.loss.copy_(tallies[0])
    elif outputs is not None:
        _reduce_variant(outputs.loss.dtype).launch(
            tallies.device, 1, tallies, outputs.loss, outputs.factors, rows, is_mean
        )


def backward(gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> None:
    rows, classes = gradient.shape
    if not rows:
        return
    source, destination = gradient.data_ptr(), result.data_ptr()
    width = math.gcd(
        pack_width(classes), source // gradient.itemsize, destination // result.itemsize
    )
    _scale_variant(classes, width, gradient.dtype, upstream.dtype, result.dtype).launch(
        gradient.device,
        _divide_up(rows, tile_for(classes).rows),
        *(gradient, factors, upstream, result, rows, upstream.dim(), source == destination),
    )


def _visit(
    batch: Batch,
    table: DenseTensors,
    rule: Rule,
    records: bool,
    report: Report,
    links: Tensor,
    is_linked: bool,
) -> None:
    if IS_INTERPRETED:  # which ignores device assertions
        check_ranges(batch, len(table.visits), rule.options.ignore_index)
    logits, target, samples = batch
    rows, classes = logits.shape
    device = logits.device
    labels = probabilities = None
    if target is not None and target.dtype is torch.int64:
        labels = target
    else:
        probabilities = target

    if records and not is_linked:
        programs = _divide_up(rows, _LINKED_PER_PROGRAM)
        _link_variant(labels is not None).launch(
            device, programs, samples, labels, links, rows, rule.options.ignore_index
        )

    source = Source(logits, labels, probabilities, samples, links, rows, len(table.ema), records)
    target_dtype = None if target is None else target.dtype
    _visit_variant(classes, logits.dtype, target_dtype, rule.weight is not None).launch(
        device,
        _divide_up(rows, tile_for(classes).rows),
        *(source, Table(table.ema, table.visits), _kernel_rule(rule), report),
    )


def _kernel_rule(rule: Rule) -> KernelRule:
    options = rule.options
    return KernelRule(
        rates=rule.rates,
        weight=rule.weight,
        burn_in=options.burn_in,
        update_every=options.update_every,
        ignore_index=options.ignore_index,
        label_smoothing=options.label_smoothing,
        starts_at_label=options.init == "label",
        lagged=options.lagged,
        weighs_by_confidence=options.weighs_by_confidence,
    )


def _divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


@functools.cache
def _link_variant(has_labels: bool) -> Variant:
    types = (_INT64S, _INT64S if has_labels else None, _INT32S, "i32", "i64")
    return Variant(link_rows, types, (_LINKED_PER_PROGRAM, 512), warps=8)


@functools.cache
def _visit_variant(
    classes: int, dtype: torch.dtype, target_dtype: torch.dtype | None, has_weight: bool
) -> Variant:
    width = pack_width(classes)
    floats = Pointer(torch.float32, width)
    labels = _INT64S if target_dtype is torch.int64 else None
    probabilities = floats if target_dtype is torch.float32 else None
    gradient = Pointer(gradient_dtype(torch.empty(0, dtype=dtype)), width)
    weight = floats if has_weight else None
    types = (
        Source(Pointer(dtype, width), labels, probabilities, _INT64S, _INT32S, "i32", "i64", "i32"),
        Table(floats, _INT32S),
        KernelRule(_FLOATS, weight),
        Report("i32", gradient, _FLOATS, _FLOATS, "fp32"),
    )
    rows, block, warps = tile_for(classes)
    return Variant(visit_rows, types, (classes, rows, block), warps)


@functools.cache
def _reduce_variant(loss_dtype: torch.dtype) -> Variant:
    types = (_FLOATS, Pointer(loss_dtype), _FLOATS, "i32", "i32")
    return Variant(reduce_rows, types, (2048,), warps=8)


@functools.cache
def _scale_variant(
    classes: int, width: int, kept: torch.dtype, upstream: torch.dtype, result: torch.dtype
) -> Variant:
    pointers = (Pointer(kept, width), _FLOATS, Pointer(upstream), Pointer(result, width))
    rows, block, warps = tile_for(classes)
    return Variant(scale_rows, (*pointers, "i32", "i32", "i32"), (classes, rows, block), warps)
