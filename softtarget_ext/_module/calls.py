"""The calls that visit samples, alone or with the other ranks, and what they tell the monitors."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import _compat
from .._checks import check_class_count, check_is_tensor
from .._data.refresh import observe_loader
from .._operands import Batch, Rule, TableTensors
from .._ops.cross_entropy import (
    fused_loss,
    only_for_evaluation,
    plain_cross_entropy,
    result_dtype,
    shaped_as_rows,
    update_table,
)
from .._ops.inputs import Index, row_shape, to_batch
from .._ops.linear import fused_linear_loss, plain_linear_loss
from .._ops.linear.inputs import Head, HeadBatch, to_labels, to_row_samples, whole_logits
from .table_module import TableModule

_Result = TypeVar("_Result")
_Operands = tuple[Any, TableTensors, Rule]  # the first is a Batch or a HeadBatch


def logits_loss(
    module: TableModule, input: Tensor, target: Tensor, index: Index | None, record: bool
) -> Tensor:
    check_is_tensor("input", input)
    module._tracker.note_call()
    rows = input.numel() // module.num_classes
    if _is_evaluation(module, input):
        loss = plain_cross_entropy(input, target, module.weight, module._options)
        return _after_evaluation(module, loss, rows, index)
    records = record and module._options.online

    def prepare() -> _Operands:
        check_is_tensor("target", target)
        samples = module._tracker.index_for(row_shape(input), records) if index is None else index
        return _operands(module, input, target, samples, records)

    def compute(batch: Batch, table: TableTensors, rule: Rule) -> Tensor:
        return fused_loss(batch, table, rule, records, result_dtype(input, target))

    loss = _run(module, input, records, prepare, compute)
    _after_training(module, rows, records and index is None)
    return shaped_as_rows(loss, input)


def head_loss(
    module: TableModule,
    input: Tensor,
    make_head: Callable[[], Head],
    target: Tensor,
    index: Index | None,
    record: bool,
) -> Tensor:
    """``make_head`` checks its operands, so it is called where its errors reach every rank."""
    check_is_tensor("input", input)
    module._tracker.note_call()
    shape, options, classes = tuple(input.shape[:-1]), module._options, module.num_classes
    records = record and options.online

    def head_and_labels() -> tuple[Head, Tensor]:
        head = make_head()
        check_class_count(head.weight.shape[0], classes)
        return head, to_labels(target, input)

    def prepare() -> _Operands:
        head, labels = head_and_labels()
        given = module._tracker.index_for(shape, records) if index is None else index
        samples = to_row_samples(given, input)
        if module.draws is None:
            logits = whole_logits(head, labels, options.ignore_index)
            return _operands(module, logits, labels, samples, records)
        return HeadBatch(head, labels, samples), *module._operands_for(input, classes, records)

    def compute(batch: Any, table: Any, rule: Rule) -> Tensor:
        if module.draws is None:
            return fused_loss(batch, table, rule, records, result_dtype(batch.logits, target))
        return fused_linear_loss(batch, table, rule, records)

    if _is_evaluation(module, input):
        loss = plain_linear_loss(*head_and_labels(), module.weight, options)
        loss = _after_evaluation(module, loss, math.prod(shape), index)
    else:
        loss = _run(module, input, records, prepare, compute)
        _after_training(module, math.prod(shape), records and index is None)
    return loss.view(shape) if options.reduction == "none" else loss


def observe(module: TableModule, input: Tensor, index: Index) -> None:
    check_is_tensor("input", input)
    if input.is_meta:
        to_batch(input, None, index)
    else:
        _run(module, input, True, lambda: _operands(module, input, None, index, True), update_table)


def refresh(
    module: TableModule,
    observe_batch: Callable[[Tensor, Index], None],
    model: nn.Module,
    loader: Iterable[Any],
    forward: Callable[[Any, Any], Tensor] | None,
) -> None:
    def observe_all() -> None:
        observe_loader(observe_batch, model, loader, forward)

    if not module._peers.share(module._table, module._options, records=True):
        observe_all()
        return
    # A rank with no batch has no logits for its table to follow.
    if module._table.device.type == "cpu" and isinstance(model, nn.Module):
        module._move_to(next(model.parameters(), module._rates.tensor).device)
    module._peers.refresh(
        module._table,
        module._rates.values,
        observe_all,
        lambda: module._operands_for(module._rates.tensor, module.num_classes, record=True),
    )


def _is_evaluation(module: TableModule, input: Tensor) -> bool:
    return not (module.training and torch.is_grad_enabled()) or input.is_meta


def _operands(
    module: TableModule, input: Tensor, target: Tensor | None, index: Index, record: bool
) -> _Operands:
    batch = to_batch(input, target, index)
    return batch, *module._operands_for(input, batch.logits.shape[1], record)


def _run(
    module: TableModule,
    input: Tensor,
    records: bool,
    prepare: Callable[[], _Operands],
    compute: Callable[[Any, Any, Rule], _Result],
) -> _Result:
    """``compute(*prepare())``, together with the other ranks if they share the table."""
    peers, table = module._peers, module._table
    if peers.share(table, module._options, records):
        return peers.run(table, module._rates.values, input.device, prepare, compute, records)
    return compute(*prepare())


def _after_training(module: TableModule, rows: int, recorded_tracked_batch: bool) -> None:
    if recorded_tracked_batch:
        module._tracker.note_recorded()
    if _compat.is_intercepted():
        return
    module._idle.note_training()
    if not module._options.online:
        module._idle.note_offline(rows * module._peers.count(module._options), module._table)
    module._label_monitor.poll(module._table.tensors.label_changes)


def _after_evaluation(module: TableModule, loss: Tensor, rows: int, index: Index | None) -> Tensor:
    if module.training:
        return loss if index is None else only_for_evaluation(loss)
    if not torch.compiler.is_compiling():
        rows *= module._peers.count(module._options)
        module._idle.note_evaluation(loss, rows, module._table)
    return loss
