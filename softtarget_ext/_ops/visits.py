"""One call on a back end, for either kind of table, with nothing recorded for autograd."""

import threading

import torch
from torch import Tensor

from .. import _compat
from .._backends import select_backend
from .._checks import check_in_memory, check_operands
from .._operands import (
    Batch,
    DenseTensors,
    GatheredTensors,
    Outputs,
    Rule,
    SampledTensors,
    TableTensors,
    Updates,
    arithmetic_dtype,
    gradient_dtype,
)

# Kernels release the GIL, so two threads on one table would lose visits. Locks go by address,
# because the functional form and compiled graphs have no criterion that could hold one.
_LOCKS = [threading.Lock() for _ in range(61)]


def lock_of(table: TableTensors) -> threading.Lock:
    return _LOCKS[table.visits.data_ptr() % len(_LOCKS)]


def run_loss(
    batch: Batch, table: TableTensors, rule: Rule, record: bool, loss_dtype: torch.dtype
) -> Outputs:
    check_operands(batch, table, rule)
    outputs = allocate_outputs(batch, rule, loss_dtype)
    check_in_memory(*batch, *table, rule.rates, rule.weight)
    visit_checked(batch, table, rule, record, outputs)
    return outputs


def run_update(batch: Batch, table: TableTensors, rule: Rule) -> None:
    """Leave in the table what a recording loss would. With no target, observe."""
    check_operands(batch, table, rule)
    check_in_memory(*batch, *table, rule.rates, rule.weight)
    visit_checked(batch, table, rule, True, None)


def visit_checked(
    batch: Batch, table: TableTensors, rule: Rule, record: bool, outputs: Outputs | None
) -> None:
    refuse_recomputation()
    if record and _compat.is_inferring_pipeline_shapes():  # the logits are made up
        if outputs is None:
            return
        record = False
    backend = select_backend(rule.options.backend, batch.logits)
    with lock_of(table):
        if isinstance(table, DenseTensors):
            backend.dense_pass(batch, table, rule, record, outputs)
        else:
            seeds, table = seeds_of(table, batch.samples), without_seeds(table)
            updates = allocate_updates(table, batch.samples.shape[0]) if record else None
            backend.sampled_pass(batch, table, rule, seeds, updates, outputs)
            if updates is not None:
                backend.commit(batch.samples, updates, table)
    if record:
        mark_written(table)


def seeds_of(table: SampledTensors | GatheredTensors, samples: Tensor) -> Tensor:
    """The sample numbers that the draws of these rows of ``table`` are hashed from."""
    if isinstance(table, GatheredTensors):  # an ignored row's index may be anything
        return table.seeds[samples.clamp(0, len(table.seeds) - 1)]
    return samples


def without_seeds(table: SampledTensors | GatheredTensors) -> SampledTensors:
    if isinstance(table, GatheredTensors):
        return SampledTensors(table.drawn, table.visits, table.labels, table.label_changes)
    return table


def mark_written(table: TableTensors) -> None:
    """Kernels write through raw pointers, which autograd's version counters do not see."""
    _compat.increment_version((table[0], table.visits))


def allocate_outputs(batch: Batch, rule: Rule, loss_dtype: torch.dtype) -> Outputs:
    logits = batch.logits
    rows = logits.shape[0]
    dtype = arithmetic_dtype(logits)
    if batch.target is None:
        raise TypeError("target must be a tensor, got None")
    if loss_dtype is not dtype and loss_dtype is not logits.dtype:
        raise TypeError(f"loss_dtype must be {dtype} or {logits.dtype}, got {loss_dtype}")
    loss_shape = (rows,) if rule.options.reduction == "none" else ()
    # An explicit dtype doubles the time of an allocation, so each type is borrowed from a tensor.
    wide: Tensor = rule.rates if dtype is torch.float32 else logits
    return Outputs(
        (wide if loss_dtype is dtype else logits).new_empty(loss_shape),
        torch.empty_like(logits)
        if gradient_dtype(logits) is logits.dtype
        else wide.new_empty(logits.shape),
        wide.new_empty(2, rows),
    )


def allocate_updates(table: SampledTensors, rows: int) -> Updates:
    drawn = table.drawn
    labels = None if table.labels is None else drawn.new_empty(rows)
    return Updates(drawn.new_empty(rows, drawn.shape[1]), drawn.new_empty(rows), labels)


def refuse_recomputation() -> None:
    # This test must stay inside the operator: in traced Python it would break the graph.
    if _compat.is_in_backward():
        raise RuntimeError(
            "the SoftTarget loss was run again during backward, when its table has moved on. "
            "Keep the loss outside activation checkpointing, and outside a region compiled with "
            "an activation_memory_budget below 1."
        )
