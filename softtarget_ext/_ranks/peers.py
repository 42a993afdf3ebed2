"""The ranks that share a table, and the calls that they make together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import _compat
from .._backends import resolve_backend
from .._operands import Batch, Rule, TableTensors
from .._ops.visits import refuse_recomputation
from .._options import SHARED_OPTIONS, Options
from .._tables import Table, shared_memory
from . import dense, sampled
from .call import Call
from .collectives import Collectives
from .history import History

_Result = TypeVar("_Result")
_NOT_ONE_GRAPH = (
    "SoftTargetLoss exchanges batches of any size between ranks, which no graph can hold: "
    "call it outside the region compiled with fullgraph=True."
)


class Peers:
    def __init__(self, table: Table, lost_group: bool = False) -> None:
        self._group: dist.ProcessGroup | None = None
        self._lost_group = lost_group
        self._history = History(table)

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
        if not dist.is_available() or dist.group.WORLD is None or not dist.is_initialized():
            return False
        if self._lost_group:
            raise RuntimeError(
                "this criterion was pickled with a process_group, which a pickle cannot hold: "
                "assign criterion.process_group again"
            )
        return dist.get_world_size(self._group) > 1

    def share(self, options: Options) -> bool:
        """Whether a call that records is a collective. If so, a compiled graph breaks here."""
        if not (options.sync and self.exist()):
            return False
        if torch.compiler.is_compiling():
            _compat.graph_break(_NOT_ONE_GRAPH)
        return True

    def count(self, options: Options) -> int:
        """How many ranks share the table."""
        is_shared = options.sync and not self._lost_group and self.exist()
        return dist.get_world_size(self._group) if is_shared else 1

    @_compat.never_compiled
    def record(
        self,
        table: Table,
        rates: dict[str, float],
        device: torch.device,
        prepare: Callable[[], tuple[Any, TableTensors, Rule]],
        compute: Callable[[Any, Any, Rule], _Result],
    ) -> _Result:
        """``compute(*prepare())``, as one process would run it on all ranks' rows in rank order."""
        with self._call(table, device) as call:
            with call.raising_together():
                refuse_recomputation()
                shared_memory.make_private(table)
                batch, tensors, rule = prepare()
                if isinstance(batch, Batch):  # refuse before any row is written
                    resolve_backend(rule.options.backend, batch.logits)
                call.settings = _settings(table, rates, rule, observes=batch.target is None)
            result: _Result = _exchange_for(table)(call, batch, tensors, rule, compute)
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
            shared_memory.make_private(table)
            observe_all()
            tensors, rule = operands()
            settings = _settings(table, rates, rule, observes=True)
        while True:
            with self._call(table, table.device) as call:
                call.settings = settings
                _exchange_for(table)(call, None, tensors, rule, None)
            if not call.is_anyone_busy:
                return

    def _call(self, table: Table, device: torch.device) -> Call:
        return Call(Collectives(self._group, device), table, self._history)


def _exchange_for(table: Table) -> Callable[..., Any]:
    return dense.record if table.draws is None else sampled.record


def _settings(table: Table, rates: dict[str, float], rule: Rule, observes: bool) -> dict[str, Any]:
    return {
        "call": "observe or refresh" if observes else "loss",
        "num_samples": table.num_samples,
        "num_classes": table.num_classes,
        "draws": table.draws,
        **rates,
        **{name: getattr(rule.options, name) for name in SHARED_OPTIONS},
        # Back ends round differently, and "auto" may not mean the same one on every machine.
        "backend": resolve_backend(rule.options.backend, rule.rates),
    }
