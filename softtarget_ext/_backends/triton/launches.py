"""The kernels that each operation launches, and their arguments."""

import math

import torch
import triton
from torch import Tensor

from ..._checks import check_ranges
from ..._operands import Batch, DenseTensors, Outputs, Rule, TableTensors
from ..alignment import pack_width
from .batch import KernelBatch
from .dense_kernel import KernelDenseTable
from .label_check import LabelCheck
from .outputs import KernelOutputs
from .rule import KernelRule
from .signatures import dense_variant, link_variant, reduce_variant, scale_variant
from .variant import IS_INTERPRETED

_NO_OUTPUTS = KernelOutputs(
    is_wanted=False, gradient=None, factors=None, loss_terms=None, gradient_scale=1.0
)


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
