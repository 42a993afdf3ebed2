"""One collective call. It starts with an exchange of headers, from which all ranks decide alike.

Ranks exchange Python objects only when a header shows that one has failed, or that their settings
or tables may differ. ``rows.py`` adds what each kind of table sends after that.
"""

import dataclasses
import itertools
import weakref
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _compat
from .._backends import resolve_backend
from .._checks import check_labels, check_not_freed, check_samples, refuse_recomputation
from .._operands import Rule
from .._ops.inputs import to_int64
from .._ops.loss import LocalTable
from .._options import SHARED_OPTIONS, Options
from .._tables.tables import Table

_Result = TypeVar("_Result")
_Exchange = TypeVar("_Exchange", bound="Exchange")

# The kinds of call, by the names that an error gives them.
LOSS, OBSERVE, READ, REINDEX = "loss", "observe or refresh", "read", "reindex"
_KEPT_ERROR_TYPES = (IndexError, TypeError, ValueError)
_IS_ON_ALL_RANKS = "_is_on_all_ranks"
_ALL_OR_NONE = (
    "load a checkpoint, call reset() and edit the table on every rank or on none. A call that an "
    "error cut short on one rank has the same effect, and needs a checkpoint loaded on every rank"
)
_OTHER_CRITERIA = (
    "ranks {first} and {other} called different SoftTarget criteria. Every rank must build its "
    "criteria in the same order and call them in the same order, with zero rows where it has none "
    "for one. For a table on each rank, pass sync=False"
)
_DIFFERENCES = {
    "criterion": _OTHER_CRITERIA,
    "table": "ranks {first} and {other} hold different SoftTarget tables: " + _ALL_OR_NONE,
    "shards": "ranks {first} and {other} hold parts of two SoftTarget tables: " + _ALL_OR_NONE,
}
_OTHER_SETTING = (
    "ranks that share a SoftTarget table must agree on {name}, but rank {first} has {ours!r} and "
    "rank {other} has {theirs!r}: run the same code on every rank, or pass sync=False for a table "
    "on each"
)


class Header(NamedTuple):
    """Fixed in size, so that ranks can read each other's whatever they disagree on."""

    has_failed: int = False
    rows: int = 0  # in the sender's batch; of a sharded table, those that it asks this rank for
    settings_hash: int = 0
    last_call: int = 0  # tells criteria of one shape apart; 0 if the table has changed since
    has_batch: int = False
    target_dtype: int = 0  # these two describe the logits that a dense table sends
    logit_dtype: int = 0


class Exchange:
    """A context manager around a whole call, whose errors before the header reach every rank."""

    local: LocalTable  # this rank's tensors, from :meth:`start`

    def __init__(
        self,
        group: "dist.ProcessGroup | None",
        device: torch.device,
        table: Table,
        history: "History",
    ) -> None:
        self.collectives = Collectives(group, device)
        self.table = table
        self.settings: dict[str, Any] = {}  # what ranks must agree on, by the user's names
        self.is_anyone_busy = False
        self._history = history
        self._number = 0  # among the group's calls, once the header is sent
        self._range_check: RangeCheck | None = None

    def __enter__(self: _Exchange) -> _Exchange:
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        is_news = isinstance(error, Exception) and not hasattr(error, _IS_ON_ALL_RANKS)
        if is_news and not (self._number or self.collectives.is_unfinished):
            self._exchange_headers(Header(has_failed=True))
            self._share_failure(error)
        if self.collectives.interrupt is not None:
            raise self.collectives.interrupt

    def prepare_table(self) -> None:
        """Every rank writes its own table, so it must not share that memory with another."""
        refuse_recomputation()
        self.table.leave_shared_memory()

    def start(self, local: LocalTable, rule: Rule, rates: dict[str, float], call: str) -> None:
        table, self.local = self.table, local
        self.settings = {
            "call": call,
            "num_samples": table.num_samples,
            "num_classes": table.num_classes,
            "draws": table.draws,
            **rates,
            **{name: getattr(rule.options, name) for name in SHARED_OPTIONS},
            # Back ends round differently, and "auto" may not mean the same one on every machine.
            "backend": resolve_backend(rule.options.backend, rule.rates),
        }

    def join_without_rows(self, rule: Rule) -> None:
        """Take part in the other ranks' recording call."""
        raise NotImplementedError

    def check_ranges(
        self, samples: Tensor, target: Tensor | None, options: Options
    ) -> "RangeCheck":
        """A row that is out of range makes :meth:`agree` raise on every rank."""
        self._range_check = RangeCheck(samples, target, self.table, options.ignore_index)
        return self._range_check

    def agree(self, own: Header) -> list[Header]:
        """Every rank's header, once it is known that all ranks can go ahead.

        This is the exchange's one wait for the device. The table then counts as changed until
        :meth:`note_finished`, so that the next call finds a write that was cut short.
        """
        own = own._replace(
            settings_hash=zlib.crc32(repr(self.settings).encode()),
            last_call=self._history.last_call(self.table),
        )
        headers = self._exchange_headers(own)
        if any(header.has_failed for header in headers):
            check = self._range_check if headers[self.collectives.rank].has_failed else None
            raise self._share_failure(None if check is None else check.error())
        identities = {(header.settings_hash, header.last_call) for header in headers}
        if len(identities) > 1 or not own.last_call:
            self._compare(own.last_call)
        self.is_anyone_busy = any(header.has_batch for header in headers)
        self._history.forget()
        return headers

    def note_finished(self) -> None:
        """The table holds all that this call had to write."""
        self._history.note_finished(self.table, self._number)

    def _exchange_headers(self, own: Header) -> list[Header]:
        words = to_int64("header", torch.tensor(own, device="cpu"), self.collectives.device)
        if self._range_check is not None and not own.has_failed:
            words[0] = self._range_check.is_outside.any()
        self._number = self.collectives.begin()
        return [Header(*each) for each in self._send_header(words)]

    def _send_header(self, words: Tensor) -> list[list[int]]:
        headers: list[list[int]] = self.collectives.to_list(self.collectives.all_gather(words))
        return headers

    def _share_failure(self, error: BaseException | None) -> BaseException:
        """``error``, or else the first of the other ranks' errors, which may not pickle whole."""
        own: tuple[type, str] | None = None
        if type(error) in _KEPT_ERROR_TYPES:
            own = type(error), str(error)
        elif error is not None:
            own = RuntimeError, f"{type(error).__name__}: {error}"
        failures = self.collectives.all_gather_objects(own)
        if error is None:
            rank, (error_type, message) = next(each for each in failures.items() if each[1])
            error = error_type(f"on rank {rank}: {message}")
        return self._on_all_ranks(error)

    def _compare(self, last_call: int) -> None:
        identity = {"criterion": last_call} if last_call else {}
        facts = self.settings | identity | self._describe_table(last_call)
        gathered = self.collectives.all_gather_objects((facts, self._history.build_order()))
        message = _first_difference({rank: each[0] for rank, each in gathered.items()})
        # New tables are all alike, so only the order in which they were built tells them apart.
        (first, (_, ours)), *others = gathered.items()
        for other, (_, theirs) in others:
            if ours and theirs and ours.serial != theirs.serial and ours.older != theirs.older:
                message = message or _OTHER_CRITERIA.format(first=first, other=other)
        if message:
            raise self._on_all_ranks(RuntimeError(message))

    def _describe_table(self, last_call: int) -> dict[str, Any]:
        return {"table": [checksum(tensor) for tensor in self.table.tensors[:2]]}

    def _on_all_ranks(self, error: BaseException) -> BaseException:
        self.collectives.finish()
        vars(error)[_IS_ON_ALL_RANKS] = True
        return error


def _first_difference(facts: dict[int, dict[str, Any]]) -> str | None:
    """A message for the first fact on which two ranks differ. A rank may leave a fact out."""
    for name in dict.fromkeys(itertools.chain(*facts.values())):
        (first, ours), *others = [(rank, own[name]) for rank, own in facts.items() if name in own]
        for other, theirs in others:
            if ours != theirs:
                message = _DIFFERENCES.get(name, _OTHER_SETTING)
                return message.format(name=name, first=first, other=other, ours=ours, theirs=theirs)
    return None


def checksum(tensor: Tensor) -> int:
    """A hash of the bits, computed on the tensor's device and a few megabytes at a time."""
    chunks = tensor.contiguous().view(-1).view(torch.int32).split(2**20)
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(2**62, chunks[0].shape, generator=generator, device="cpu")
    factors = (2 * factors + 1).to(tensor.device)  # odd, so that no bit is multiplied away
    sums = torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in chunks])
    return zlib.crc32(repr(sums.tolist()).encode())


class RangeCheck:
    """The range check of labels and sample numbers, left on the device for a header to carry.

    A GPU kernel would stop its own process with an assertion, and leave the other ranks waiting.
    """

    def __init__(
        self, samples: Tensor, target: Tensor | None, table: Table, ignore_index: int
    ) -> None:
        check_not_freed("index", samples)
        if target is not None:
            check_not_freed("target", target)
        self._labels = None if target is None or target.is_floating_point() else target
        self._samples, self._table, self._ignore_index = samples, table, ignore_index
        self.is_outside = (samples < 0) | (samples >= table.num_samples)
        self.is_used = ~self.is_outside  # in range, and not ignored
        self.safe_target = target  # ignores the rows that are out of range
        if (labels := self._labels) is not None:
            counted = labels != ignore_index
            self.is_outside |= (labels < 0) | (labels >= table.num_classes)
            self.is_outside &= counted
            self.is_used = counted ^ self.is_outside
            self.safe_target = labels.where(self.is_used, ignore_index)

    def error(self) -> IndexError | None:
        """What one process would raise. Waits for the device."""
        try:
            if self._labels is not None:
                labels = self._labels[self.is_outside]
                check_labels(labels, self._table.num_classes, self._ignore_index)
            check_samples(self._samples[self.is_outside], self._table.num_samples)
        except IndexError as error:
            return error
        return None


class BuildOrder(NamedTuple):
    """Where a criterion stands among those of its process.

    Either number alone may differ between ranks that hold the same criterion: one rank may have
    built and dropped another, or not yet have freed one that all have dropped.
    """

    serial: int  # among all that were built
    older: int  # how many of its shape were built before it, still exist and have had no call


class History:
    """What a rank remembers of a table between calls, to tell whether it matches the others'."""

    _serials = itertools.count()
    _without_call: ClassVar["weakref.WeakSet[History]"] = weakref.WeakSet()

    def __init__(self, table: Table) -> None:
        self._shape = table.num_samples, table.num_classes, table.draws
        self._serial = next(History._serials)
        self._last_call = 0
        self._versions: list[tuple[int, int]] | None = None
        History._without_call.add(self)

    def last_call(self, table: Table) -> int:
        """The number of the table's last finished call, or 0 if the table has changed since."""
        return self._last_call if _versions_of(table) == self._versions else 0

    def note_finished(self, table: Table, call: int) -> None:
        self._last_call, self._versions = call, _versions_of(table)
        History._without_call.discard(self)

    def forget(self) -> None:
        self._versions = None

    def build_order(self) -> BuildOrder | None:
        """None after the first call, whose number tells criteria apart from then on."""
        if self._last_call:
            return None
        alike = [other for other in list(History._without_call) if other._shape == self._shape]
        return BuildOrder(self._serial, sum(other._serial < self._serial for other in alike))


def _versions_of(table: Table) -> list[tuple[int, int]]:
    """Changes whenever the table is written, loaded, moved or replaced."""
    return [(tensor.data_ptr(), _compat.version_of(tensor)) for tensor in table.tensors[:2]]


@dataclasses.dataclass
class _Progress:
    calls: int = 0
    is_unfinished: bool = False


# By group and not by criterion, since collectives are matched by their order in the group.
_PROGRESS: "weakref.WeakKeyDictionary[Any, _Progress]" = weakref.WeakKeyDictionary()


def count_calls(group: "dist.ProcessGroup") -> int:
    """How many collective calls the group has begun. Between calls, ranks agree on it."""
    return _PROGRESS.get(group, _Progress()).calls


class Collectives:
    """The collectives of one call. Call :meth:`finish` after the last that other ranks expect."""

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        self.device = device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.interrupt: BaseException | None = None  # to be raised when the call is over
        self._group = group
        self._progress = _PROGRESS.setdefault(group or dist.group.WORLD, _Progress())

    @property
    def is_unfinished(self) -> bool:
        """Whether other ranks may be waiting in a collective that this one has not reached."""
        return self._progress.is_unfinished

    def begin(self) -> int:
        """The number of this call among the group's, from 1. It is the same on every rank."""
        if self._progress.is_unfinished:
            raise RuntimeError(
                "an earlier SoftTarget call stopped in the middle of its exchange with the other "
                "ranks, so this rank's collectives no longer match theirs. Restart the job from "
                "a checkpoint"
            )
        self._progress.is_unfinished = True
        self._progress.calls += 1
        return self._progress.calls

    def finish(self) -> None:
        self._progress.is_unfinished = False

    def all_gather(self, own: Tensor) -> Tensor:
        """Every rank's vector, one to a row."""
        gathered = own.new_empty(self.size * len(own))
        # torch 2.11 has only the second name, which later versions deprecate and may remove.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        self._wait(gather(gathered, own, self._group, async_op=True))
        return gathered.view(self.size, -1)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send so many rows to each rank, and return those that arrive, in rank order."""
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        self._wait(dist.all_to_all_single(arrived, rows, received, sent, self._group, True))
        return arrived

    def all_gather_objects(self, own: Any) -> dict[int, Any]:
        """Each rank's object, under its number in the whole job."""
        objects = [None] * self.size
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):  # for NCCL
            dist.all_gather_object(objects, own, self._group)
        return dict(zip(dist.get_process_group_ranks(self._group), objects, strict=True))

    def to_list(self, tensor: Tensor) -> Any:
        """Waits for the device, which under NCCL is where the host waits for the other ranks."""
        return self._despite_interrupt(tensor.tolist)

    def _wait(self, work: Any) -> None:
        self._despite_interrupt(work.wait)

    def _despite_interrupt(self, wait: Callable[[], _Result]) -> _Result:
        # A signal's handler raises as soon as a wait returns, while the other ranks go on to the
        # next collective. If the collective itself failed, the second wait raises too.
        try:
            return wait()
        except BaseException as error:
            result = wait()
            self.interrupt = error
            return result
