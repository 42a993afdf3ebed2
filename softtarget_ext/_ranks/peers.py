"""The ranks that share a table, and the calls that they make together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _compat
from .._backends import resolve_backend
from .._operands import Batch, Rule, TableTensors
from .._ops.visits import refuse_recomputation
from .._options import SHARED_OPTIONS, Options
from .._tables import ShardedTable, Table
from .._tables.sharded import ALONE
from . import dense, sampled, sharded
from .call import Call
from .collectives import Collectives
from .history import History

_Result = TypeVar("_Result")
SHARD_NEEDS_SYNC = "shard=True spreads one table over the ranks, so it needs sync=True"
_HAS_DISTRIBUTED = dist.is_available()
_OBSERVE = "observe or refresh"
_NOT_ONE_GRAPH = (
    "SoftTargetLoss exchanges batches of any size between ranks, which no graph can hold: "
    "call it outside the region compiled with fullgraph=True."
)


class Peers:
    def __init__(self, table: Table, lost_group: bool = False) -> None:
        self._group: dist.ProcessGroup | None = None
        self._lost_group = lost_group
        self._history = History(table)
        if isinstance(table, ShardedTable):
            table.find_group = self._current_group

    @property
    def group(self) -> "dist.ProcessGroup | None":
        return self._group

    @group.setter
    def group(self, group: "dist.ProcessGroup | None") -> None:
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"process_group must be None or a ProcessGroup that holds this rank, such as "
                f"mesh.get_group(name), got {group!r}"
            )
        self._group, self._lost_group = group, False
        self._history.forget()

    def take_group_of(self, other: "Peers") -> None:
        self._group, self._lost_group = other._group, other._lost_group

    @property
    def is_subgroup(self) -> bool:
        """A pickle cannot hold a group, and must not then fall back to the whole world."""
        return self._lost_group or self._group not in (None, dist.group.WORLD)

    def exist(self) -> bool:
        """Whether there is another rank in the group."""
        # The compiler would keep a stale answer of is_initialized(), unless it also reads WORLD.
        if not _HAS_DISTRIBUTED or dist.group.WORLD is None or not dist.is_initialized():
            return False
        if self._lost_group:
            raise RuntimeError(
                "this criterion was pickled with a process_group, which a pickle cannot hold: "
                "assign criterion.process_group again"
            )
        return dist.get_world_size(self._group) > 1

    def share(self, table: Table, options: Options, records: bool) -> bool:
        """Whether a call that uses the table is a collective. If so, a compiled graph breaks."""
        if type(table) is ShardedTable:  # isinstance is slow for an abstract class's subclass
            if not options.sync:
                raise ValueError(SHARD_NEEDS_SYNC)
            if not self.exist():
                table.place(ALONE)
                return False
        elif not (records and options.sync and self.exist()):
            return False
        if torch.compiler.is_compiling():
            _compat.graph_break(_NOT_ONE_GRAPH)
        return True

    def count(self, options: Options) -> int:
        """How many ranks share the table."""
        is_shared = options.sync and not self._lost_group and self.exist()
        return dist.get_world_size(self._group) if is_shared else 1

    @_compat.never_compiled
    def run(
        self,
        table: Table,
        rates: dict[str, float],
        device: torch.device,
        prepare: Callable[[], tuple[Any, TableTensors, Rule]],
        compute: Callable[[Any, Any, Rule], _Result],
        records: bool,
    ) -> _Result:
        """``compute(*prepare())``, as one process would run it on all ranks' rows in rank order."""
        with self._call(table, device) as call:
            with call.raising_together():
                refuse_recomputation()
                call.prepare_table()
                batch, tensors, rule = prepare()
                if isinstance(batch, Batch):  # refuse before any row is written
                    resolve_backend(rule.options.backend, batch.logits)
                name = "read" if not records else _OBSERVE if batch.target is None else "loss"
                call.settings = _settings(name, table, rates, rule)
            exchange = _exchange_for(table, records)
            result: _Result = exchange(call, batch, tensors, rule, compute)
            return result

    def refresh(
        self,
        table: Table,
        rates: dict[str, float],
        observe_all: Callable[[], None],
        operands: Callable[[], tuple[TableTensors, Rule]],
    ) -> None:
        """Run ``observe_all``, then join the other ranks' calls until they have finished too."""
        with self._call(table, table.device) as call, call.raising_together():
            call.prepare_table()
            observe_all()
            tensors, rule = operands()
            settings = _settings(_OBSERVE, table, rates, rule)
        while True:
            with self._call(table, table.device) as call:
                call.settings = settings
                _exchange_for(table, records=True)(call, None, tensors, rule, None)
            if not call.is_anyone_busy:
                return

    def reindex(self, table: Table, checked_rows: Callable[[torch.device], Tensor]) -> None:
        """Move the samples of a sharded table to their new owners."""

        def new_call() -> sharded.ShardedCall:
            return sharded.ShardedCall(Collectives(self._group, table.device), table, self._history)

        sharded.reindex(new_call, checked_rows)

    def _call(self, table: Table, device: torch.device) -> Call:
        kind = sharded.ShardedCall if isinstance(table, ShardedTable) else Call
        return kind(Collectives(self._group, device), table, self._history)

    def _current_group(self) -> "dist.ProcessGroup | None":
        """The group itself, even of one rank; None outside a distributed job."""
        self.exist()  # raises if the group is lost
        return (self._group or dist.group.WORLD) if dist.is_available() else None


def _exchange_for(table: Table, records: bool) -> Callable[..., Any]:
    if isinstance(table, ShardedTable):
        return sharded.record if records else sharded.read
    return dense.record if table.draws is None else sampled.record


def _settings(call: str, table: Table, rates: dict[str, float], rule: Rule) -> dict[str, Any]:
    return {
        "call": call,
        "num_samples": table.num_samples,
        "num_classes": table.num_classes,
        "draws": table.draws,
        **rates,
        **{name: getattr(rule.options, name) for name in SHARED_OPTIONS},
        # Back ends round differently, and "auto" may not mean the same one on every machine.
        "backend": resolve_backend(rule.options.backend, rule.rates),
    }
