"""The kernels that each operation launches, and their arguments."""

import math

import torch
import triton
from torch import Tensor

from ..._checks import check_draws, check_ranges, counted_rows
from ..._operands import Batch, DenseTensors, Outputs, Rule, SampledTensors, TableTensors, Updates
from ..alignment import pack_width
from .batch import KernelBatch
from .dense_kernel import KernelDenseTable
from .label_check import LabelCheck
from .outputs import KernelOutputs
from .rule import KernelRule
from .sampled_kernel import KernelSampledTable, KernelUpdates
from .signatures import (
    claim_variant,
    dense_variant,
    link_variant,
    reduce_variant,
    sampled_variant,
    scale_variant,
    write_variant,
)
from .tiles import is_plain_call, vector_width
from .variant import IS_INTERPRETED

_NO_OUTPUTS = KernelOutputs(
    is_wanted=False, gradient=None, factors=None, loss_terms=None, gradient_scale=1.0
)
_NO_UPDATES = KernelUpdates(is_wanted=False, has_labels=False, drawn=None, visits=None, labels=None)


def probe(device: torch.device) -> None:
    """Raise whatever keeps Triton from compiling and launching on ``device``."""
    if not IS_INTERPRETED:
        with torch.cuda.device(device):
            target = triton.runtime.driver.active.get_current_target()
            link_variant(has_labels=True).compile(target)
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
    logits, ignore_index = batch.logits, rule.options.ignore_index
    rows, classes = logits.shape
    if IS_INTERPRETED:  # which ignores device assertions
        check_ranges(batch, len(table.visits), ignore_index)
    kernel_batch = _kernel_batch(batch, table.visits)
    loss_terms = workspace[2:].view(torch.float32)
    if record and not is_linked:
        link_variant(kernel_batch.labels is not None).launch(
            logits.device,
            rows,
            samples=batch.samples,
            labels=kernel_batch.labels,
            links=workspace,
            num_rows=rows,
            ignore_index=ignore_index,
        )
    dense_variant(classes, logits.dtype, _target_dtype(batch), rule.weight is not None).launch(
        logits.device,
        rows,
        batch=kernel_batch,
        table=KernelDenseTable(ema=table.ema, visits=table.visits),
        check=_label_check(table, record and batch.target is not None),
        rule=_kernel_rule(rule),
        outputs=_kernel_outputs(outputs, loss_terms, rule),
        links=workspace,
        records=record,
    )
    if outputs is not None:
        _reduce(loss_terms, outputs, rule)


def sampled_pass(
    batch: Batch,
    table: SampledTensors,
    rule: Rule,
    seeds: Tensor,
    updates: Updates | None,
    outputs: Outputs | None,
) -> None:
    logits, options = batch.logits, rule.options
    rows, classes = logits.shape
    if IS_INTERPRETED:  # which ignores device assertions
        check_ranges(batch, len(table.visits), options.ignore_index)
        samples = batch.samples[counted_rows(batch, options.ignore_index)]
        check_draws(table, samples, classes, options.burn_in)
    loss_terms = rule.rates.new_empty(2, rows)
    kernel_batch = _kernel_batch(batch, table.visits)
    kernel_outputs = _kernel_outputs(outputs, loss_terms, rule)
    target_dtype, has_weight = _target_dtype(batch), rule.weight is not None
    is_plain = is_plain_call(target_dtype, has_weight)
    variant = sampled_variant(
        classes,
        draws=table.drawn.shape[1],
        vector=vector_width(
            logits, kernel_batch.probabilities, kernel_outputs.gradient, is_plain=is_plain
        ),
        dtype=logits.dtype,
        target_dtype=target_dtype,
        has_weight=has_weight,
    )
    variant.launch(
        logits.device,
        rows,
        batch=kernel_batch,
        table=KernelSampledTable(drawn=table.drawn, visits=table.visits),
        rule=_kernel_rule(rule),
        seeds=seeds,
        updates=_kernel_updates(updates),
        outputs=kernel_outputs,
    )
    if outputs is not None:
        _reduce(loss_terms, outputs, rule)


def commit(samples: Tensor, updates: Updates, table: SampledTensors) -> None:
    device, rows = samples.device, samples.shape[0]
    arguments = {
        "samples": samples,
        "updates": _kernel_updates(updates),
        "table": KernelSampledTable(drawn=table.drawn, visits=table.visits),
        "check": _label_check(table, updates.labels is not None),
        "num_rows": rows,
    }
    write = write_variant(table.drawn.shape[1])
    write.prepare(device)  # compiling can fail, so it must not happen while there are claims
    try:
        claim_variant().launch(device, rows, **arguments)
        write.launch(device, rows, **arguments)
    except BaseException:  # such as KeyboardInterrupt, which must not leave claims in the table
        write.launch(device, rows, **arguments)
        raise


def backward(gradient: Tensor, factors: Tensor, upstream: Tensor, result: Tensor) -> None:
    rows, classes = gradient.shape
    source, destination = gradient.data_ptr(), result.data_ptr()
    width = math.gcd(
        pack_width(classes), source // gradient.itemsize, destination // result.itemsize
    )
    scale_variant(classes, width, gradient.dtype, upstream.dtype, result.dtype).launch(
        gradient.device,
        rows,
        gradient=gradient,
        scales=factors,
        upstream=upstream,
        result=result,
        num_rows=rows,
        upstream_stride=upstream.dim(),
        is_in_place=source == destination,
    )


def _reduce(loss_terms: Tensor, outputs: Outputs, rule: Rule) -> None:
    reduction, rows = rule.options.reduction, loss_terms.shape[1]
    if reduction == "none":
        outputs.loss.copy_(loss_terms[0])
        return
    reduce_variant(outputs.loss.dtype).launch(
        loss_terms.device,
        rows,
        loss_terms=loss_terms,
        loss=outputs.loss,
        scales=outputs.factors,
        num_rows=rows,
        is_mean=reduction == "mean",
    )


def _target_dtype(batch: Batch) -> torch.dtype | None:
    return None if batch.target is None else batch.target.dtype


def _kernel_batch(batch: Batch, visits: Tensor) -> KernelBatch:
    has_labels = _target_dtype(batch) is torch.int64
    return KernelBatch(
        logits=batch.logits,
        labels=batch.target if has_labels else None,
        probabilities=None if has_labels else batch.target,
        samples=batch.samples,
        num_rows=batch.samples.shape[0],
        num_samples=visits.shape[0],
    )


def _label_check(table: TableTensors, has_labels: bool) -> LabelCheck:
    is_on = has_labels and table.labels is not None
    return LabelCheck(is_on=is_on, labels=table.labels, changes=table.label_changes)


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


def _kernel_updates(updates: Updates | None) -> KernelUpdates:
    if updates is None:
        return _NO_UPDATES
    return KernelUpdates(
        is_wanted=True,
        has_labels=updates.labels is not None,
        drawn=updates.drawn,
        visits=updates.visits,
        labels=updates.labels,
    )


def _kernel_outputs(outputs: Outputs | None, loss_terms: Tensor, rule: Rule) -> KernelOutputs:
    if outputs is None:
        return _NO_OUTPUTS
    rows = loss_terms.shape[1]
    return KernelOutputs(
        is_wanted=True,
        gradient=outputs.gradient,
        factors=outputs.factors,
        loss_terms=loss_terms,
        gradient_scale=1 / rows if rows and rule.options.reduction == "mean" else 1.0,
    )
