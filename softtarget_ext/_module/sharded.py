"""``averages`` and ``targets`` of a sharded table, computed from the rows that each asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._operands import GatheredTensors, Rule, TableTensors
from .._ops.inputs import Index, to_samples
from .._ops.targets import blended_targets, samples_for
from .._ranks.ranges import Lookup
from .._tables import Table, make_table
from .table_module import TableModule


def averages(module: TableModule, index: Index) -> Tensor:
    device, shape = _device_for(module._table, index), torch.Size()

    def look_up() -> Lookup:
        nonlocal shape
        samples = to_samples(index, device)
        shape = samples.shape
        return Lookup(None, samples.flatten().contiguous())

    def compute(lookup: Lookup, rows: Table, _: Rule) -> Tensor:
        return rows.averages(lookup.samples).view(*shape, rows.num_classes)

    return _read(module, device, look_up, compute)


def targets(
    module: TableModule,
    target: Tensor,
    prepare: Callable[[], tuple[Tensor, tuple[int, ...], Index]],
) -> Tensor:
    """``prepare`` gives the rows of ``target``, their shape and their index."""
    device = _device_for(module._table, target)
    shape: tuple[int, ...] = ()

    def look_up() -> Lookup:
        nonlocal shape
        rows, shape, index = prepare()
        return Lookup(rows.to(device), samples_for(index, shape, device).contiguous())

    def compute(lookup: Lookup, rows: Table, rule: Rule) -> Tensor:
        assert lookup.target is not None
        positions = lookup.samples.view(shape)
        return blended_targets(lookup.target, shape, positions, rows, rule.rates[1], rule.options)

    return _read(module, device, look_up, compute).to(target.device)


def _read(
    module: TableModule,
    device: torch.device,
    look_up: Callable[[], Lookup],
    compute: Callable[[Lookup, Table, Rule], Tensor],
) -> Tensor:
    table = module._table

    def prepare() -> tuple[Lookup, TableTensors, Rule]:
        like = torch.empty(0, dtype=torch.float32, device=device)
        return look_up(), *module._operands_for(like, table.num_classes, record=False)

    def on_rows(lookup: Lookup, gathered: GatheredTensors, rule: Rule) -> Tensor:
        rows = make_table(1, table.num_classes, table.burn_in, table.draws, device)
        rows.restore({"drawn": gathered.drawn, "visits": gathered.visits})
        return compute(lookup, rows, rule)

    return module._peers.run(table, module._rates.values, device, prepare, on_rows, records=False)


def _device_for(table: Table, argument: Any) -> torch.device:
    """NCCL cannot send from the CPU, so a table that is still there follows the argument."""
    if table.device.type not in ("cpu", "meta"):
        return table.device
    return argument.device if isinstance(argument, Tensor) else torch.device("cpu")
