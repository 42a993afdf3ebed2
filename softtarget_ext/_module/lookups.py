"""The calls that read or renumber the table with no visit. A sharded table's are collectives."""

import torch
from torch import Tensor

from .. import _compat
from .._checks import check_old_rows, check_samples
from .._ops.inputs import Index, to_samples
from .._ops.targets import blended_targets, target_rows
from . import sharded
from .table_module import TableModule


def averages(module: TableModule, index: Index) -> Tensor:
    table = module._table
    if _is_collective(module):
        return sharded.averages(module, index)
    samples = to_samples(index, table.device)
    if samples.is_cpu and not torch.compiler.is_compiling():
        check_samples(samples, table.num_samples)
    return table.averages(samples.reshape(-1)).view(*samples.shape, table.num_classes)


def targets(module: TableModule, target: Tensor, index: Index | None) -> Tensor:
    table, options = module._table, module._options

    def prepare() -> tuple[Tensor, tuple[int, ...], Index]:
        rows, shape = target_rows(target, table.num_classes)
        module._tracker.note_call()
        return (
            rows,
            shape,
            module._tracker.index_for(shape, record=False) if index is None else index,
        )

    if _is_collective(module):
        blended = sharded.targets(module, target, prepare)
    else:
        operands = prepare()
        if table.device.type == "meta":
            module._move_to(target.device)
        blended = blended_targets(*operands, table, module._rates.tensor[1], options)
    if not _compat.is_intercepted():
        rows = blended.numel() // table.num_classes
        module._idle.note_offline(rows * module._peers.count(options), table)
    return blended


def reindex(module: TableModule, rows: Index) -> None:
    table = module._table

    def checked_rows(device: torch.device) -> Tensor:
        old = to_samples(rows, device, "rows")
        check_old_rows(old, table.num_samples)
        module._report_label_changes()
        return old

    if _is_collective(module):
        module._peers.reindex(table, checked_rows)
    else:
        table.reindex(checked_rows(table.device))
    module._tracker.forget_samples()


def _is_collective(module: TableModule) -> bool:
    return module._peers.share(module._table, module._options, records=False)
