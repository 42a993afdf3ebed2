"""The ranks that share a table: which calls are collectives, and the two that take several."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _compat
from .._checks import check_old_rows, is_capturing
from .._operands import NO_LABEL, Rule, SampledTensors, TableRows
from .._ops.inputs import Index, to_int64
from .._ops.loss import LocalTable
from .._options import Options
from .._tables.tables import ALONE, ShardedTable, Table
from .exchange import OBSERVE, REINDEX, History, checksum
from .rows import DenseExchange, ReplicatedExchange, ShardedExchange

SHARD_NEEDS_SYNC = "shard=True spreads one table over the ranks, so it needs sync=True"
REINDEX_CHUNK_ROWS = 2**16
_HAS_DISTRIBUTED = dist.is_available()
_NOT_ONE_GRAPH = (
    "SoftTargetLoss exchanges batches of any size between ranks, which no graph can hold: "
    "call it outside a CUDA graph, and outside the region compiled with fullgraph=True."
)


class Peers:
    writers = 1  # how many ranks' batches the last recording call wrote to this rank's tensors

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
        self._group, self._lost_group, self.writers = group, False, 1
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

    def is_collective(self, table: Table, options: Options, records: bool) -> bool:
        """Whether a call that uses the table involves other ranks.

        If so, a compiled graph breaks here. If not, a sharded table is placed whole on this rank.
        """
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

    def exchange(self, table: Table, device: torch.device) -> Any:
        """The ``Exchange`` of one collective call."""
        if is_capturing(device):
            raise RuntimeError(_NOT_ONE_GRAPH)
        if device.type == "cpu" and "cpu" not in dist.get_backend_config(self._group):
            raise RuntimeError(
                "this call would send CPU tensors to the other ranks, which the process group "
                "cannot do: give the criterion a device, and pass it logits on that device"
            )
        if _compat.may_ranks_leave_early():
            raise RuntimeError(
                "ranks that share a SoftTarget table must all make every call, but under "
                "DDP.join() one that runs out of batches stops. Give every rank the same number "
                "of batches and leave join() out, use join(throw_on_early_termination=True), or "
                "pass sync=False for a table on each rank"
            )
        self.writers = 1 if table.is_sharded else dist.get_world_size(self._group)
        kind = DenseExchange if table.draws is None else ReplicatedExchange
        return (ShardedExchange if table.is_sharded else kind)(
            self._group, device, table, self._history
        )

    def refresh(
        self,
        table: Table,
        observe_all: Callable[[], None],
        local: Callable[[], tuple[LocalTable, Rule]],
        rates: dict[str, float],
    ) -> None:
        """Run ``observe_all``, then join the other ranks' calls until they have finished too."""
        with self.exchange(table, table.device) as exchange:  # so that its errors reach them
            exchange.prepare_table()
            observe_all()
            tensors, rule = local()
        while True:
            with self.exchange(table, table.device) as exchange:
                exchange.start(tensors, rule, rates, OBSERVE)
                exchange.join_without_rows(rule)
            if not exchange.is_anyone_busy:
                return

    def reindex(self, table: ShardedTable, rows: Index) -> None:
        """Fetch this rank's new block a chunk at a time, and replace the old one at the end."""

        def fetch(exchange: ShardedExchange, old: Tensor) -> TableRows:
            exchange.local, exchange.settings = LocalTable(table.tensors), settings
            # A new sample is an ignored row.
            return exchange.gather(old, old.clamp(max=0), Options(ignore_index=-1))[0]

        with self.exchange(table, table.device) as exchange:
            exchange.prepare_table()
            table.check_undamaged()
            old_rows = to_int64("rows", rows, torch.device("cpu"))  # as long as the whole table
            check_old_rows(old_rows, table.num_samples)
            settings = {
                "call": REINDEX,
                "the rows to reindex by": f"checksum {checksum(old_rows)}",
                "num_samples": table.num_samples,
            }
            block, new = table.block(len(old_rows)), table.allocate(len(old_rows), table.device)
            fetch(exchange, old_rows[:0].to(table.device))  # raises unless all ranks agree
        table.damage = "reindex() did not finish"  # while other ranks may finish theirs
        for start in range(0, table.block_size(len(old_rows)), REINDEX_CHUNK_ROWS):
            chunk = slice(start, start + REINDEX_CHUNK_ROWS)
            with self.exchange(table, table.device) as exchange:
                old = old_rows[block.start : block.stop][chunk].to(table.device)
                fetched = fetch(exchange, old)
            assert isinstance(new, SampledTensors)
            assert new.labels is not None
            assert fetched.labels is not None
            new[0][chunk], new.visits[chunk] = fetched.drawn, fetched.visits
            new.labels[chunk] = fetched.labels.where(old >= 0, NO_LABEL)
        table.replace_block(new, len(old_rows))

    def for_saving(self, tensor: Tensor) -> Tensor:
        """One of the table's tensors, as ``state_dict`` holds it."""
        # A DTensor is new already. Any operator may give it a cached mesh of the same ranks, but
        # of another process group.
        tensor = tensor if hasattr(tensor, "placements") else tensor.detach()
        if not (_HAS_DISTRIBUTED and dist.is_initialized() and dist.get_world_size() > 1):
            return tensor
        from .checkpoint import compared_when_saved  # slow to import

        return compared_when_saved(tensor)

    def _current_group(self) -> "dist.ProcessGroup | None":
        """The group itself, even of one rank; None outside a distributed job."""
        self.exist()  # raises if the group is lost
        return (self._group or dist.group.WORLD) if dist.is_available() else None
