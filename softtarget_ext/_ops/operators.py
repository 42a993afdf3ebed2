"""The calls of ``visits.py`` as operators, for compilers, tracers and tensor subclasses.

Each kind of table has three. ``loss`` records a visit and returns ``Outputs``. ``read`` returns
them and leaves the table unchanged. ``update`` only records; without a target, it observes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import check_operands
from .._operands import (
    Batch,
    DenseTensors,
    GatheredTensors,
    Outputs,
    Rule,
    SampledTensors,
    TableTensors,
)
from .._options import Options
from .library import (
    OPTIONS_SCHEMA,
    by_name,
    checked_options,
    define,
    refuse_jit_trace,
    table_schema,
)
from .visits import allocate_outputs, run_loss, run_update


def dispatch_loss(
    batch: Batch, table: TableTensors, rule: Rule, record: bool, loss_dtype: torch.dtype
) -> Outputs:
    operators = _operators_for(table)
    operator = operators.loss if record else operators.read
    tensors = (*batch, rule.rates, rule.weight, *table)
    return Outputs(*operator(*tensors, loss_dtype=loss_dtype, **by_name(rule.options)))


def dispatch_update(batch: Batch, table: TableTensors, rule: Rule) -> None:
    refuse_jit_trace("observe()")
    _operators_for(table).update(*batch, rule.rates, rule.weight, *table, **by_name(rule.options))


class _Operators(NamedTuple):
    loss: Callable[..., tuple[Tensor, ...]]
    read: Callable[..., tuple[Tensor, ...]]
    update: Callable[..., None]


def _operators_for(table: TableTensors) -> _Operators:
    if isinstance(table, GatheredTensors):
        return _GATHERED
    return _DENSE if isinstance(table, DenseTensors) else _SAMPLED


def _fake_loss(
    batch: Batch, table: TableTensors, rule: Rule, record: bool, loss_dtype: torch.dtype
) -> Outputs:
    check_operands(batch, table, rule)
    return allocate_outputs(batch, rule, loss_dtype)


def _define_operators(prefix: str, kind: type[TableTensors]) -> _Operators:
    def flat(function: Callable[..., Any], make: Callable[..., Options], **fixed: bool) -> Any:
        """``function``, taking an operator's arguments."""

        def kernel(
            logits: Tensor,
            target: Tensor | None,
            index: Tensor,
            rates: Tensor,
            weight: Tensor | None,
            *table: Tensor,
            **keywords: Any,
        ) -> tuple[Tensor, ...] | None:
            rule = Rule(
                rates, weight, make(**{name: keywords.pop(name) for name in Options._fields})
            )
            outputs = function(
                Batch(logits, target, index), kind(*table), rule, **fixed, **keywords
            )
            return None if outputs is None else tuple(outputs)

        return kernel

    def arguments(is_written: bool) -> str:
        tensors = "Tensor logits, Tensor? target, Tensor index, Tensor rates, Tensor? weight"
        return f"{tensors}, {table_schema(kind, is_written)}, *, {OPTIONS_SCHEMA}"

    def define_loss(name: str, record: bool) -> Any:
        signature = f"({arguments(record)}, ScalarType loss_dtype) -> (Tensor, Tensor, Tensor)"
        kernel = flat(run_loss, checked_options, record=record)
        # A compiler may have made the options symbolic, so the fake kernel cannot check them.
        return define(
            f"{prefix}_{name}", signature, kernel, flat(_fake_loss, Options, record=record)
        )

    kernel, fake = flat(run_update, checked_options), flat(check_operands, Options)
    update = define(f"{prefix}_update", f"({arguments(True)}) -> ()", kernel, fake)
    return _Operators(define_loss("loss", True), define_loss("read", False), update)


_DENSE = _define_operators("dense", DenseTensors)
_SAMPLED = _define_operators("sampled", SampledTensors)
_GATHERED = _define_operators("gathered", GatheredTensors)
