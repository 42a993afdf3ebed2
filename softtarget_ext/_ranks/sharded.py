"""A sharded table: each rank fetches its rows from their owners, and sends their updates back.

Every step is an all-to-all, so a rank's traffic follows its own batch and not the number of ranks.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._checks import check_in_memory
from .._operands import NO_LABEL, Rule, SampledTensors
from .._tables import ShardedTable
from .call import Call, Header
from .checksum import checksum
from .gathered import Compute, GatheredRows, commit, pack, unpack
from .ranges import Lookup, Ranges, Rows

REINDEX_CHUNK_ROWS = 2**16
_ROWS = Header._fields.index("rows")


class ShardedCall(Call):
    """Each rank gets a header of its own, with the number of rows that it is asked for."""

    table: ShardedTable
    _counts: Tensor | None = None  # of this rank's rows for each owner, on the device
    _outgoing: list[int]  # the same on the host
    _incoming: list[int]  # how many rows each rank asks this one for
    _order: Tensor  # the batch's rows that are sent, grouped by owner
    _asked: Tensor  # the rows of this rank's block that were asked for, in rank order

    def prepare_table(self) -> None:
        self.table.place((self.collectives.rank, self.collectives.size))
        super().prepare_table()

    def fetch(self, batch: Rows, ranges: Ranges, has_batch: bool = True) -> Tensor:
        """The packed row of each of the batch's samples, and zeros for an ignored row."""
        table, collectives = self.table, self.collectives
        with self.raising_together():
            check_in_memory(*table.tensors)
            block_size = table.block_size(table.num_samples)
            # Unused rows sort last. The sort is stable, so that a sample's first row stays first.
            owners = (batch.samples // block_size).where(ranges.is_used, collectives.size)
            owners, order = owners.sort(stable=True)
            ranks = torch.arange(collectives.size + 1, device=owners.device)
            self._counts = torch.searchsorted(owners, ranks).diff()
        self._incoming = [each.rows for each in self.agree(Header(has_batch=has_batch), ranges)]
        self._order = order[: sum(self._outgoing)]
        wanted = batch.samples[self._order] % block_size
        self._asked = collectives.all_to_all(wanted, self._outgoing, self._incoming)
        rows = pack(*(tensor[self._asked] for tensor in table.tensors[:3] if tensor is not None))
        replies = collectives.all_to_all(rows, self._incoming, self._outgoing)
        return rows.new_zeros(len(order), rows.shape[1]).index_copy_(0, self._order, replies)

    def store(self, updates: Tensor, tensors: SampledTensors, rule: Rule) -> None:
        """Send the fetched rows' packed updates to their owners, and commit those that arrive."""
        arrived = self.collectives.all_to_all(updates[self._order], self._outgoing, self._incoming)
        self.collectives.finish()
        self.table.last_change = "visited"
        with _naming_samples(tensors.label_changes, self.table.first_sample):
            commit(self._asked, arrived, tensors, rule)
        self.note_finished()

    def end_reading(self) -> None:
        self.collectives.finish()
        self.note_finished()

    def _send_header(self, words: Tensor) -> list[list[int]]:
        ones = [1] * self.collectives.size
        sent = words.repeat(len(ones), 1)
        if self._counts is not None:
            sent[:, _ROWS] = self._counts
        received = self.collectives.all_to_all(sent, ones, ones)
        headers, own = self.collectives.to_list(torch.stack([received, sent]))
        self._outgoing = [each[_ROWS] for each in own]
        return list(headers)

    def _describe_table(self, last_call: int) -> dict[str, Any]:
        return {"shards": (bool(last_call), self.table.last_change)}


def record(
    call: ShardedCall, batch: Rows | None, tensors: SampledTensors, rule: Rule, compute: Compute
) -> Any:
    with call.raising_together():
        rows = batch or Lookup(None, tensors.visits.new_empty(0, dtype=torch.int64))
        ranges = Ranges(rows, call.table, rule.options.ignore_index)
    fetched = call.fetch(rows, ranges, has_batch=batch is not None)
    updates = torch.zeros_like(fetched)
    try:
        if batch is None:
            return None
        gathered = GatheredRows(batch, ranges, *unpack(fetched)[:2])
        result = gathered.run(compute, rule)
        updates = gathered.updates()
        return result
    finally:  # the other ranks' rows are recorded even if this rank's fail
        call.store(updates, tensors, rule)


def read(call: ShardedCall, batch: Rows, _: SampledTensors, rule: Rule, compute: Compute) -> Any:
    with call.raising_together():
        ranges = Ranges(batch, call.table, rule.options.ignore_index)
    fetched = call.fetch(batch, ranges)
    call.end_reading()
    return GatheredRows(batch, ranges, *unpack(fetched)[:2]).run(compute, rule)


def reindex(
    new_call: Callable[[], ShardedCall], checked_rows: Callable[[torch.device], Tensor]
) -> None:
    """Fetch this rank's new block a chunk at a time, and replace the old one at the end."""
    with new_call() as call, call.raising_together():
        call.prepare_table()
        table, rows = call.table, checked_rows(torch.device("cpu"))  # as long as the whole table
        settings = {"call": "reindex", "the rows to reindex by": f"checksum {checksum(rows)}"}
        block, new = table.block(len(rows)), table.allocate_block(len(rows))
    for start in range(0, table.block_size(len(rows)), REINDEX_CHUNK_ROWS):
        chunk = slice(start, start + REINDEX_CHUNK_ROWS)
        with new_call() as call:
            with call.raising_together():
                call.settings = settings | {"num_samples": table.num_samples}
                old = rows[block.start : block.stop][chunk].to(table.device)
                lookup = Lookup(old.clamp(max=0), old)  # a new sample is an ignored row
                ranges = Ranges(lookup, table, ignore_index=-1)
            drawn, visits, labels = unpack(call.fetch(lookup, ranges))
            call.end_reading()
        assert new.labels is not None
        new[0][chunk], new.visits[chunk] = drawn, visits
        new.labels[chunk] = labels.where(old >= 0, NO_LABEL)
    table.replace_block(new, len(rows))


@contextlib.contextmanager
def _naming_samples(label_changes: Tensor | None, first_sample: int) -> Iterator[None]:
    """A commit notes the first changed label under its row in the block, and not its sample."""
    had_none = True if label_changes is None else label_changes[0] == 0
    yield
    if label_changes is not None:
        label_changes[1] += first_sample * ((label_changes[0] > 0) & had_none)
