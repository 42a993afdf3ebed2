"""The kernels that each operation launches, and their arguments.

At ordinary batch sizes the GPU waits for the host. So the usual call slices and views no tensor,
and builds its named tuples by position, which is quicker.
"""

import math

import torch
import triton
from torch import Tensor

from ..._checks import check_draws, check_ranges, counted_rows
from ..._operands import Batch, DenseTensors, Outputs, Rule, SampledTensors, TableTensors, Updates
from . import signatures, tiles
from .batch import NO_ROW, KernelBatch
from .dense_kernel import KernelDenseTable
from .divisor import Count, LossTerms
from .label_check import LabelCheck
from .link_kernel import Keys
from .outputs import KernelOutputs
from .rule import KernelRule
from .run_kernels import Runs
from .sampled_kernel import KernelSampledTable, KernelUpdates
from .scale_kernels import Scaling
from .variant import IS_INTERPRETED

_NO_TERMS = LossTerms(buffer=None, is_mean=False, is_counted=False, gradient_scale=1.0)
_NO_OUTPUTS = KernelOutputs(is_wanted=False, gradient=None, factors=None, terms=_NO_TERMS)
_NO_UPDATES = KernelUpdates(is_wanted=False, has_labels=False, drawn=None, visits=None, labels=None)
_NO_COUNT = Count(labels=None, weight=None, terms=None, num_rows=0, num_weights=0, ignore_index=0)


def probe(device: torch.device) -> None:
    """Raise whatever keeps Triton from compiling and launching on ``device``."""
    if not IS_INTERPRETED:
        with torch.cuda.device(device):
            target = triton.runtime.driver.active.get_current_target()
            signatures.link_variant(True).compile(target)
    elif device.type == "cuda":
        raise RuntimeError("TRITON_INTERPRET is set, so its kernels would run on the CPU")


def dense_pass(
    batch: Batch, table: DenseTensors, rule: Rule, record: bool, outputs: Outputs | None
) -> None:
    logits, target, samples = batch
    device, (rows, classes) = logits.get_device(), logits.shape
    if IS_INTERPRETED:  # which ignores device assertions
        check_ranges(batch, len(table.visits), rule.options.ignore_index)
    target_dtype = None if target is None else target.dtype
    kernel_batch = _kernel_batch(batch, target_dtype, rows, table.visits)
    kernel_outputs = _kernel_outputs(outputs, kernel_batch, rule)
    count = _count(kernel_batch, rule, kernel_outputs.terms, classes)
    if record:
        links = table.visits.new_empty(2, rows)
        keys = Keys(samples, kernel_batch.labels, rule.options.ignore_index, rows)
        _link(device, keys, links, count)
    else:
        links = table.visits  # any int32 tensor, since no link is read
        if count is not _NO_COUNT:
            signatures.count_variant().launch(device, 1, count)
    signatures.dense_variant(classes, logits.dtype, target_dtype, rule.weight is not None).launch(
        device,
        rows,
        kernel_batch,
        KernelDenseTable(table.ema, table.visits),
        _label_check(table, record and target is not None),
        _kernel_rule(rule),
        kernel_outputs,
        links,
        record,
    )
    if outputs is not None:
        _reduce(device, rows, kernel_outputs.terms, outputs, rule)


def sampled_pass(
    batch: Batch,
    table: SampledTensors,
    rule: Rule,
    seeds: Tensor,
    updates: Updates | None,
    outputs: Outputs | None,
) -> None:
    logits, target, samples = batch
    device, (rows, classes) = logits.get_device(), logits.shape
    if IS_INTERPRETED:  # which ignores device assertions
        check_ranges(batch, len(table.visits), rule.options.ignore_index)
        counted = samples[counted_rows(batch, rule.options.ignore_index)]
        check_draws(table, counted, classes, rule.options.burn_in)
    target_dtype, has_weight = None if target is None else target.dtype, rule.weight is not None
    kernel_batch = _kernel_batch(batch, target_dtype, rows, table.visits)
    kernel_outputs = _kernel_outputs(outputs, kernel_batch, rule)
    count = _count(kernel_batch, rule, kernel_outputs.terms, classes)
    if count is not _NO_COUNT:
        signatures.count_variant().launch(device, 1, count)
    is_plain = tiles.is_plain_call(target_dtype, has_weight)
    vector = tiles.vector_width(
        logits, kernel_batch.probabilities, kernel_outputs.gradient, is_plain=is_plain
    )
    stride, draws = tiles.row_stride(logits), table.drawn.shape[1]
    signatures.sampled_variant(
        classes, stride, draws, vector, logits.dtype, target_dtype, has_weight
    ).launch(
        device,
        rows,
        kernel_batch,
        KernelSampledTable(table.drawn, table.visits),
        _kernel_rule(rule),
        seeds,
        _kernel_updates(updates),
        kernel_outputs,
    )
    if outputs is not None:
        _reduce(device, rows, kernel_outputs.terms, outputs, rule)


def commit(samples: Tensor, updates: Updates, table: SampledTensors) -> None:
    device, (rows, draws) = samples.get_device(), updates.drawn.shape
    arguments = (
        samples,
        _kernel_updates(updates),
        KernelSampledTable(table.drawn, table.visits),
        _label_check(table, updates.labels is not None),
        rows,
    )
    if rows <= tiles.MAX_ROWS_COMPARED:
        signatures.commit_variant(draws).launch(device, rows, *arguments)
        return
    write = signatures.write_variant(draws)
    write.prepare(device)  # compiling or loading can fail, which must not leave claims
    try:
        signatures.claim_variant().launch(device, rows, *arguments)
        write.launch(device, rows, *arguments)
    except BaseException:  # such as KeyboardInterrupt, which must not leave claims in the table
        write.launch(device, rows, *arguments)
        raise


def backward(gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> None:
    rows, classes = gradient.shape
    if not rows:
        return
    source, destination, size = gradient.data_ptr(), result.data_ptr(), gradient.itemsize
    vector = math.gcd(tiles.ACCESS_BYTES // size, source // size, destination // result.itemsize)
    variant = signatures.scale_variant(
        classes, tiles.row_stride(gradient), vector, gradient.dtype, upstream.dtype, result.dtype
    )
    rows_per_program = variant.constants["TILE"].rows_per_program(rows)
    scaling = Scaling(factors, upstream, upstream.dim(), rows, source == destination)
    programs = tiles.divide_up(rows, rows_per_program)
    variant.launch(gradient.get_device(), programs, gradient, result, scaling, rows_per_program)


def _link(device: int, keys: Keys, links: Tensor, count: Count) -> None:
    rows, has_labels = keys.num_rows, keys.marks is not None
    if rows <= tiles.MAX_ROWS_COMPARED:
        signatures.link_variant(has_labels).launch(device, rows, keys, links, count)
        return
    bits = (2 * rows - 1).bit_length()  # two to four buckets a row
    runs = Runs(bits, links.new_full((2**bits + rows,), NO_ROW.value))
    signatures.run_variant(has_labels).launch(device, rows, keys, links, runs)
    signatures.join_variant(has_labels).launch(device, rows, keys, links, runs, count)


def _reduce(device: int, rows: int, terms: LossTerms, outputs: Outputs, rule: Rule) -> None:
    loss = outputs.loss
    if rule.options.reduction != "none":
        signatures.reduce_variant(loss.dtype).launch(device, 1, terms, loss, outputs.factors, rows)
    elif terms.buffer is not loss:
        loss.copy_(terms.buffer[:rows])


def _kernel_batch(
    batch: Batch, target_dtype: torch.dtype | None, rows: int, visits: Tensor
) -> KernelBatch:
    logits, target, samples = batch
    labels, probabilities = (target, None) if target_dtype is torch.int64 else (None, target)
    return KernelBatch(logits, labels, probabilities, samples, rows, visits.numel())


def _label_check(table: TableTensors, has_labels: bool) -> LabelCheck:
    return LabelCheck(has_labels and table.labels is not None, table.labels, table.label_changes)


def _kernel_rule(rule: Rule) -> KernelRule:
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


def _kernel_updates(updates: Updates | None) -> KernelUpdates:
    if updates is None:
        return _NO_UPDATES
    return KernelUpdates(True, updates.labels is not None, *updates)


def _kernel_outputs(outputs: Outputs | None, batch: KernelBatch, rule: Rule) -> KernelOutputs:
    if outputs is None:
        return _NO_OUTPUTS
    options, rows, buffer = rule.options, batch.num_rows, outputs.loss
    # Unreduced float32 losses go straight to where they are wanted.
    if options.reduction != "none" or buffer.dtype is not torch.float32:
        buffer = rule.rates.new_empty(2 * rows + 1)
    is_mean = options.reduction == "mean"
    divides = is_mean and rows > 0
    # With probabilities the divisor is the row count, and confidences come from the pass itself.
    is_counted = divides and batch.labels is not None and not options.weighs_by_confidence
    terms = LossTerms(buffer, is_mean, is_counted, 1 / rows if divides else 1.0)
    return KernelOutputs(True, outputs.gradient, outputs.factors, terms)


def _count(batch: KernelBatch, rule: Rule, terms: LossTerms, classes: int) -> Count:
    if not terms.is_counted:
        return _NO_COUNT
    num_weights = 0 if rule.weight is None else classes
    ignore_index = rule.options.ignore_index
    return Count(batch.labels, rule.weight, terms.buffer, batch.num_rows, num_weights, ignore_index)
