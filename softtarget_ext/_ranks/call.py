"""One collective call. It starts with an exchange of headers, from which all ranks decide alike.

Ranks exchange Python objects only when a header shows that one has failed, or that their settings
or tables may differ.
"""

import contextlib
import gc
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._ops.inputs import to_int64
from .._tables import Table, shared_memory
from .._warnings import warn
from . import errors
from .checksum import checksum
from .collectives import Collectives
from .history import History
from .ranges import Ranges

_Call = TypeVar("_Call", bound="Call")


class Header(NamedTuple):
    """Fixed in size, so that ranks can read each other's whatever they disagree on."""

    has_failed: int = False
    rows: int = 0
    settings_hash: int = 0
    last_call: int = 0  # tells criteria of one shape apart; 0 if the table has changed since
    has_batch: int = False
    target_dtype: int = 0  # these two describe the logits that a dense table sends
    logit_dtype: int = 0


class Call:
    """A context manager, which holds back interrupts and warnings until the call is over."""

    def __init__(self, collectives: Collectives, table: Table, history: History) -> None:
        self.collectives = collectives
        self.table = table
        self.settings: dict[str, Any] = {}  # what ranks must agree on, by the user's names
        self.is_anyone_busy = False
        self._history = history
        self._number = 0
        self._warning: str | None = None

    def __enter__(self: _Call) -> _Call:
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if self.collectives.interrupt is not None:
            raise self.collectives.interrupt
        if self._warning and error_type is None:  # this late, since a filter may make it an error
            warn(self._warning)

    @contextlib.contextmanager
    def raising_together(self) -> Iterator[None]:
        """An error in this block is raised on the other ranks too, by their next :meth:`agree`."""
        try:
            yield
        except Exception as error:
            if not (errors.is_shared(error) or self.collectives.is_midway):
                self._exchange_headers(Header(has_failed=True), None)
                self._share_failure(error)
            raise

    def prepare_table(self) -> None:
        """Every rank writes its own table, so it must not share that memory with another."""
        shared_memory.make_private(self.table)

    def agree(self, own: Header, ranges: Ranges | None) -> list[Header]:
        """Every rank's header, once it is known that all ranks can go ahead.

        This is the call's one wait for the device. The table then counts as changed until
        :meth:`note_finished`, so that the next call finds a write that was cut short.
        """
        own = own._replace(
            settings_hash=zlib.crc32(repr(self.settings).encode()),
            last_call=self._history.last_call(self.table),
        )
        headers = self._exchange_headers(own, ranges)
        if any(header.has_failed for header in headers):
            has_failed = headers[self.collectives.rank].has_failed
            raise self._share_failure(ranges.error() if ranges and has_failed else None)
        identities = {(header.settings_hash, header.last_call) for header in headers}
        if len(identities) > 1 or not own.last_call:
            self._compare(own.last_call)
        self.is_anyone_busy = any(header.has_batch for header in headers)
        self._history.forget()
        return headers

    def note_finished(self) -> None:
        """The table holds all that this call had to write."""
        self._history.note_finished(self.table, self._number)

    def _exchange_headers(self, own: Header, ranges: Ranges | None) -> list[Header]:
        words = to_int64("header", torch.tensor(own, device="cpu"), self.collectives.device)
        if ranges is not None:
            words[0] = ranges.is_outside.any()
        self._number = self.collectives.begin()
        return [Header(*each) for each in self._send_header(words)]

    def _send_header(self, words: Tensor) -> list[list[int]]:
        headers: list[list[int]] = self.collectives.to_list(self.collectives.all_gather(words))
        return headers

    def _share_failure(self, error: Exception | None) -> Exception:
        own = None if error is None else errors.describe(error)
        failures = self.collectives.all_gather_objects(own)
        self.collectives.finish()
        return errors.mark_as_shared(error or errors.first_failure(failures))

    def _compare(self, last_call: int) -> None:
        identity = {"last call": last_call} if last_call else {}
        own = self.settings | identity | self._describe_table(last_call)
        gathered = self.collectives.all_gather_objects((own, self._history.is_new))
        if error := errors.first_difference({rank: each[0] for rank, each in gathered.items()}):
            self.collectives.finish()
            raise errors.mark_as_shared(error)
        if all(is_new for _, is_new in gathered.values()) and self._describe_twins():
            gc.collect()  # one rank may not have freed a discarded criterion yet
            self._warning = self._describe_twins()

    def _describe_table(self, last_call: int) -> dict[str, Any]:
        return {"table": [checksum(tensor) for tensor in self.table.tensors[:2]]}

    def _describe_twins(self) -> str | None:
        # New tables are all alike, so only the order in which they were built tells them apart.
        counts = self.collectives.all_gather_objects(self._history.count_older_twins())
        return errors.describe_twins(counts)
