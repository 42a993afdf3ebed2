"""Keeps one table on all ranks, by replaying every rank's rows on each of them in rank order.

A call is two all-gathers: a header, then the rows. Ranks exchange Python objects only when a header
shows that one has failed or that their tables may differ. All ranks read the same headers, so all
take the same path.
"""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _compat
from .._backends import resolve_backend
from .._checks import check_operands, check_ranges
from .._operands import Batch, Rule, TableTensors
from .._ops.cross_entropy import update_table
from .._ops.inputs import to_weight
from .._options import SHARED_OPTIONS, Options
from .._tables import Table
from .wire import BatchFormat, all_gather, exchange_rows, format_of

_Result = TypeVar("_Result")
_NOT_ONE_GRAPH = (
    "SoftTargetLoss exchanges batches of any size between ranks, which no graph can hold: "
    "call it outside the region compiled with fullgraph=True."
)
_READY, _CHANGED, _FAILED = range(3)
_ERROR_TYPES = (IndexError, TypeError, ValueError)


class Replica(NamedTuple):
    """One rank's copy of the table, and how it is updated."""

    table: TableTensors
    rule: Rule
    settings: dict[str, Any]  # what all ranks must agree on, under the names that the user knows


class _Header(NamedTuple):
    status: int
    settings_hash: int = 0
    has_batch: int = False
    batch_format: BatchFormat = BatchFormat()


class Peers:
    """The ranks that share a table."""

    def __init__(self, lost_group: bool = False) -> None:
        self._group: dist.ProcessGroup | None = None
        self._lost_group = lost_group
        self._agreed_state: list[tuple[int, int]] | None = None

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
        self._group, self._lost_group, self._agreed_state = group, False, None

    @property
    def is_subgroup(self) -> bool:
        """A pickle cannot hold a group, and must not then fall back to the whole world."""
        return self._lost_group or self._group not in (None, dist.group.WORLD)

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
        prepare: Callable[[], tuple[Batch, TableTensors, Rule]],
        compute: Callable[[Batch, TableTensors, Rule], _Result],
    ) -> _Result:
        """``compute(*prepare())`` for this rank's rows, in rank order with the other ranks'."""
        with self.raising_together(device):
            batch, tensors, rule = prepare()
            resolve_backend(rule.options.backend, batch.logits)  # refuse before any row is written
            replica = _replica(table, rates, tensors, rule)
        with self.turn(batch, replica):
            return compute(batch, tensors, rule)

    def refresh(
        self,
        table: Table,
        rates: dict[str, float],
        observe_all: Callable[[], None],
        operands: Callable[[], tuple[TableTensors, Rule]],
    ) -> None:
        """Run ``observe_all``, then apply the other ranks' rows until they have finished too."""
        with self.raising_together(table.device):
            observe_all()
            replica = _replica(table, rates, *operands())
        is_anyone_busy = True
        while is_anyone_busy:
            with self.turn(None, replica) as is_anyone_busy:
                pass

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

    @contextlib.contextmanager
    def raising_together(self, device: torch.device) -> Iterator[None]:
        """An error in this block is raised on the other ranks too, by their next :meth:`turn`."""
        try:
            yield
        except Exception as error:
            if not hasattr(error, "_is_on_all_ranks"):
                self._gather_headers(_Header(_FAILED), device)
                self._gather_objects(_describe(error), device)
                _mark_as_shared(error)
            raise

    @contextlib.contextmanager
    def turn(self, batch: Batch | None, replica: Replica) -> Iterator[bool]:
        """Apply the earlier ranks' rows, let the block apply ``batch``, then apply the rest.

        Yields whether any rank has a batch.
        """
        table = replica.table
        if batch is not None:
            with self.raising_together(table.visits.device):
                check_operands(batch, table, replica.rule)
                check_ranges(batch, len(table.visits), replica.rule.options.ignore_index)
        headers = self._agree(batch, replica)
        formats = [header.batch_format for header in headers]
        earlier, later = exchange_rows(batch, formats, table[0], self._group)
        _replay(earlier, replica)
        yield any(header.has_batch for header in headers)
        _replay(later, replica)
        self._agreed_state = _state_of(table)

    def _agree(self, batch: Batch | None, replica: Replica) -> list[_Header]:
        """Every rank's header, once it is known that all ranks can go ahead."""
        table, device = replica.table, replica.table.visits.device
        observes = batch is None or batch.target is None
        facts = {"call": "observe or refresh" if observes else "loss", **replica.settings}
        own = _Header(
            _READY if _state_of(table) == self._agreed_state else _CHANGED,
            zlib.crc32(repr(facts).encode()),
            batch is not None,
            BatchFormat() if batch is None else format_of(batch),
        )
        headers = self._gather_headers(own, device)
        statuses = {header.status for header in headers}
        if _FAILED in statuses:
            raise _mark_as_shared(_first_failure(self._gather_objects(None, device)))
        if _CHANGED in statuses or any(h.settings_hash != own.settings_hash for h in headers):
            facts["table"] = [_checksum(tensor) for tensor in table[:2]]
            if difference := _first_difference(self._gather_objects(facts, device)):
                raise _mark_as_shared(RuntimeError(difference))
        return headers

    def _gather_headers(self, header: _Header, device: torch.device) -> list[_Header]:
        words = torch.tensor([*header[:3], *header.batch_format], device=device)
        return [
            _Header(status, settings_hash, has_batch, BatchFormat(*batch_format))
            for status, settings_hash, has_batch, *batch_format in all_gather(
                words, self._group
            ).tolist()
        ]

    def _gather_objects(self, own: Any, device: torch.device) -> dict[int, Any]:
        """Each rank's object, under its number in the whole job."""
        objects = [None] * dist.get_world_size(self._group)
        with torch.cuda.device(device if device.type == "cuda" else -1):  # where NCCL stages them
            dist.all_gather_object(objects, own, self._group)
        return dict(zip(dist.get_process_group_ranks(self._group), objects, strict=True))


def _replica(table: Table, rates: dict[str, float], tensors: TableTensors, rule: Rule) -> Replica:
    settings: dict[str, Any] = {"num_samples": table.num_samples, "num_classes": table.num_classes}
    settings |= rates | {name: getattr(rule.options, name) for name in SHARED_OPTIONS}
    # Back ends round differently, and "auto" may not mean the same one on every machine.
    settings["backend"] = resolve_backend(rule.options.backend, rule.rates)
    return Replica(tensors, rule, settings)


def _replay(batches: list[Batch], replica: Replica) -> None:
    table, rule, _ = replica
    for batch in batches:
        weight = to_weight(rule.weight, batch.logits)  # another rank's logits may be float64
        update_table(batch, table, rule._replace(weight=weight))


def _state_of(table: TableTensors) -> list[tuple[int, int]]:
    """Changes whenever the table is written, loaded, moved or replaced."""
    return [(tensor.data_ptr(), _compat.version_of(tensor)) for tensor in table[:2]]


def _checksum(tensor: Tensor) -> int:
    """A hash of the bits, taken where they lie and a few megabytes at a time."""
    chunks = tensor.view(-1).view(torch.int32).split(2**20)
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(2**62, chunks[0].shape, generator=generator, device="cpu")
    factors = (2 * factors + 1).to(tensor.device)  # odd, so that no bit is multiplied away
    sums = torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in chunks])
    return zlib.crc32(repr(sums.tolist()).encode())


def _describe(error: Exception) -> tuple[type[Exception], str]:
    """What other ranks raise in place of ``error``, which itself may not pickle."""
    if type(error) in _ERROR_TYPES:
        return type(error), str(error)
    return RuntimeError, f"{type(error).__name__}: {error}"


def _mark_as_shared(error: Exception) -> Exception:
    vars(error)["_is_on_all_ranks"] = True
    return error


def _first_failure(failures: dict[int, tuple[type[Exception], str] | None]) -> Exception:
    rank, (error_type, message) = next((r, failure) for r, failure in failures.items() if failure)
    return error_type(f"on rank {rank}: {message}")


def _first_difference(facts: dict[int, dict[str, Any]]) -> str | None:
    (first, ours), *others = facts.items()
    for name, (rank, theirs) in itertools.product(ours, others):
        if ours[name] == theirs[name]:
            continue
        if name == "table":
            return (
                f"ranks {first} and {rank} hold different SoftTarget tables: load a checkpoint, "
                "call reset() and edit the table on every rank or on none"
            )
        return (
            f"ranks that share a SoftTarget table must agree on {name}, but rank {first} has "
            f"{ours[name]!r} and rank {rank} has {theirs[name]!r}: run the same code on every "
            "rank, or pass sync=False for a table on each"
        )
    return None
