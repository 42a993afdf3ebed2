"""A linear head and the loss in one call, so that the logits never exist whole."""

import torch
from torch import Tensor

from ... import _compat
from ..._operands import Rule, SampledTensors
from ..._options import Options
from ..cross_entropy import refuse_function_transforms
from ..inputs import to_weight
from ..library import by_name, refuse_jit_trace
from ..visits import lock_of, seeds_of
from .chunks import HeadOutputs
from .inputs import Head, HeadBatch
from .operator import linear_pass
from .table_rows import commit_rows, gather_rows


def fused_linear_loss(batch: HeadBatch, table: SampledTensors, rule: Rule, record: bool) -> Tensor:
    """Every chunk reads the table as it was before the call, and one commit follows them all."""
    if _compat.is_intercepted():
        refuse_jit_trace("linear()")
        return _visit(batch, table, rule, record)
    with lock_of(table):
        return _visit(batch, table, rule, record)


def plain_linear_loss(
    head: Head, labels: Tensor, weight: Tensor | None, options: Options
) -> Tensor:
    """Plain cross-entropy, as the loss of samples that have never been visited."""
    visits = torch.zeros_like(labels, dtype=torch.int32)
    rates = visits.new_zeros(2, dtype=torch.float32)
    rule = Rule(rates, to_weight(weight, head.input), options._replace(backend="auto"))
    rows = SampledTensors(visits[:, None], visits)
    return _pass(head, labels, labels, rows, rule, record=False).loss


def _visit(batch: HeadBatch, table: SampledTensors, rule: Rule, record: bool) -> Tensor:
    head, labels, samples = batch
    options = rule.options
    counted = labels != options.ignore_index
    drawn, visits = gather_rows(
        table.drawn, table.visits, samples, counted, head.weight.shape[0], options.burn_in
    )
    # Backward may compute the chunks again, by when beta or gamma may have been assigned.
    rule = rule._replace(rates=rule.rates.clone())
    outputs = _pass(
        head, labels, seeds_of(table, samples), SampledTensors(drawn, visits), rule, record
    )
    if record:
        updates = (outputs.drawn, outputs.visits, labels.int())
        tensors = (table.drawn, table.visits, table.labels, table.label_changes)
        commit_rows(samples, *updates, *tensors, backend=options.backend)
    return outputs.loss


def _pass(
    head: Head, labels: Tensor, seeds: Tensor, rows: SampledTensors, rule: Rule, record: bool
) -> HeadOutputs:
    refuse_function_transforms()
    outputs = HeadOutputs(
        *linear_pass(
            *(head.input, head.weight, head.bias, labels, seeds, rows.drawn, rows.visits),
            *(rule.rates, rule.weight, None),
            logit_scale=head.logit_scale,
            softcap=head.softcap,
            dtype=head.dtype,
            record=record,
            needs=[False, False, False],  # autograd asks for what it needs
            **by_name(rule.options),
        )
    )
    # As F.cross_entropy, which autocast runs in float32.
    is_autocast = not labels.is_meta and torch.is_autocast_enabled(labels.device.type)
    return outputs if is_autocast else outputs._replace(loss=outputs.loss.to(head.dtype))
