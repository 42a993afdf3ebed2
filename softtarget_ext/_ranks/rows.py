"""How ranks exchange rows, for each kind of table. Each exchange is a ``TableAccess``.

After any of them, the table is what one process would have made of all ranks' rows in rank order.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import resolve_backend
from .._checks import check_operands
from .._operands import NO_LABEL, Batch, Outputs, Rule, TableRows, Updates
from .._ops.inputs import to_weight
from .._ops.labels import is_relabelled, labels_of
from .._ops.loss import copy_rows, sampled_pass
from .._options import Options
from .._tables.tables import ShardedTable
from .exchange import OBSERVE, READ, REINDEX, Exchange, Header

_DTYPES = (None, torch.int64, torch.float64, torch.float32, torch.bfloat16, torch.float16)
_ROWS = Header._fields.index("rows")


class DenseExchange(Exchange):
    """A dense table on every rank: each rank receives the others' logits and replays their rows."""

    def visit(
        self,
        batch: Batch,
        rule: Rule,
        record: bool,
        loss_dtype: torch.dtype | None,
        with_metrics: bool = False,
    ) -> tuple[Any, ...] | None:
        earlier, later = self._exchange(batch, rule)
        self._replay(earlier, rule)
        outputs = self.local.visit(batch, rule, record, loss_dtype, with_metrics)
        self._replay(later, rule)
        self.note_finished()
        return outputs

    def observe(self, batch: Batch, rule: Rule) -> None:
        earlier, later = self._exchange(batch, rule)
        self._replay([*earlier, batch, *later], rule)
        self.note_finished()

    def join_without_rows(self, rule: Rule) -> None:
        earlier, later = self._exchange(None, rule)
        self._replay(earlier + later, rule)
        self.note_finished()

    def _replay(self, batches: list[Batch], rule: Rule) -> None:
        for batch in batches:
            # Another rank's logits may be float64.
            typed_rule = rule._replace(weight=to_weight(rule.weight, batch.logits))
            if self.settings["call"] == OBSERVE:
                self.local.observe(batch, typed_rule)
            else:
                self.local.visit(batch, typed_rule, True, None)

    def _exchange(self, batch: Batch | None, rule: Rule) -> tuple[list[Batch], list[Batch]]:
        """The batches of the ranks before this one and after it, from one all-gather of bytes."""
        own, rank, classes = Header(), self.collectives.rank, self.table.num_classes
        if batch is not None:
            # What the pass would refuse must be known before any rank writes a row.
            check_operands(batch, self.local.tensors, rule)
            resolve_backend(rule.options.backend, batch.logits)
            self.check_ranges(batch.samples, batch.target, rule.options)
            own = Header(
                has_batch=True,
                rows=len(batch.samples),
                target_dtype=_DTYPES.index(None if batch.target is None else batch.target.dtype),
                logit_dtype=_DTYPES.index(batch.logits.dtype),
            )
        layouts = [_layout(header, classes) for header in self.agree(own)]
        # Whole 8-byte words, so that every rank's part is aligned.
        size = 8 * math.ceil(max(layout[-1].stop if layout else 0 for layout in layouts) / 8)
        sent = self.local.tensors.visits.new_empty(size, dtype=torch.uint8)
        for name, dtype, shape, start, stop in layouts[rank]:
            sent[start:stop].view(dtype).view(shape).copy_(getattr(batch, name).detach())
        gathered = self.collectives.all_gather(sent) if size else sent.view(len(layouts), 0)
        self.collectives.finish()
        return (
            _to_batches(gathered[:rank], layouts[:rank]),
            _to_batches(gathered[rank + 1 :], layouts[rank + 1 :]),
        )


class _Field(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int  # in bytes
    stop: int


def _layout(header: Header, classes: int) -> list[_Field]:
    """The bytes of each tensor of a batch. Wider types come first, which keeps each one aligned."""
    fields, start = [], 0
    for name, dtype in (
        ("samples", torch.int64),
        ("target", _DTYPES[header.target_dtype]),
        ("logits", _DTYPES[header.logit_dtype]),
    ):
        if dtype is not None and header.rows:
            shape = (header.rows, classes) if dtype.is_floating_point else (header.rows,)
            stop = start + math.prod(shape) * dtype.itemsize
            fields.append(_Field(name, dtype, shape, start, stop))
            start = stop
    return fields


def _to_batches(gathered: Tensor, layouts: list[list[_Field]]) -> list[Batch]:
    """Neighbours of one layout make one batch, so that the launches do not grow with the ranks."""
    runs = [(layout, len(list(run))) for layout, run in itertools.groupby(layouts)]
    batches = []
    for (layout, _), block in zip(runs, gathered.split([n for _, n in runs]), strict=True):
        if layout:
            parts = {
                name: block[:, start:stop].view(dtype).contiguous().view(-1, *shape[1:])
                for name, dtype, shape, start, stop in layout
            }
            batches.append(Batch(parts["logits"], parts.get("target"), parts["samples"]))
    return batches


class _SampledExchange(Exchange):
    """Each rank runs the pass on its own rows alone. Subclasses differ in gather and commit."""

    _has_batch = True

    def gather(
        self, samples: Tensor, target: Tensor | None, options: Options
    ) -> tuple[TableRows, Tensor | None]:
        raise NotImplementedError

    def commit(self, samples: Tensor, updates: Updates, options: Options) -> None:
        raise NotImplementedError

    def visit(
        self,
        batch: Batch,
        rule: Rule,
        record: bool,
        loss_dtype: torch.dtype | None,
        with_metrics: bool = False,
    ) -> Outputs | None:
        resolve_backend(rule.options.backend, batch.logits)  # raises before any rank has sent a row
        rows, target = self.gather(batch.samples, batch.target, rule.options)
        outputs, updates = sampled_pass(
            batch._replace(target=target), rows, rule, record, loss_dtype, with_metrics
        )
        if updates is not None:
            self.commit(batch.samples, updates, rule.options)
        return outputs

    def observe(self, batch: Batch, rule: Rule) -> None:
        resolve_backend(rule.options.backend, batch.logits)
        rows, target = self.gather(batch.samples, batch.target, rule.options)
        labels = None if target is None else labels_of(target, rule.options)
        if labels is not None and rows.labels is not None:
            rows.visits.masked_fill_(is_relabelled(rows.labels, labels), 0)
        _, updates = sampled_pass(batch._replace(target=None), rows, rule, True, None)
        assert updates is not None
        if labels is not None:
            updates = Updates(updates.drawn, updates.visits * (labels != NO_LABEL), labels)
        self.commit(batch.samples, updates, rule.options)

    def join_without_rows(self, rule: Rule) -> None:
        self._has_batch = False
        samples = self.local.tensors.visits.new_empty(0, dtype=torch.int64)
        rows, _ = self.gather(samples, None, rule.options)
        self.commit(samples, Updates(*rows[:3]), rule.options)

    def _commit_packed(self, samples: Tensor, packed: Tensor, options: Options) -> None:
        """Of the updates for one sample, the first counts."""
        self.collectives.finish()
        if len(samples):
            drawn, visits, labels = _unpack(packed)
            self.local.commit(
                samples, Updates(drawn, visits, labels if options.check_labels else None), options
            )
        self.note_finished()


class ReplicatedExchange(_SampledExchange):
    """A sampled table on every rank: each rank reads its own copy, and all commit all the updates.

    The headers come after the pass, so that they can report any error that it raises.
    """

    def gather(
        self, samples: Tensor, target: Tensor | None, options: Options
    ) -> tuple[TableRows, Tensor | None]:
        check = self.check_ranges(samples, target, options)
        return copy_rows(self.local.tensors, samples.where(check.is_used, 0)), check.safe_target

    def commit(self, samples: Tensor, updates: Updates, options: Options) -> None:
        # One number or none counts as contiguous whatever its stride, and then has no such view.
        halves = samples.clone(memory_format=torch.contiguous_format).view(torch.int32)
        own = torch.cat([halves.view(-1, 2), _pack(*updates)], 1)
        headers = self.agree(Header(rows=len(own), has_batch=self._has_batch))
        most, width = max(header.rows for header in headers), own.shape[1]
        if len(own) < most:  # padding has visits of 0, which a commit skips
            own = torch.cat([own, own.new_zeros(most - len(own), width)])
        joined = self.collectives.all_gather(own.view(-1)).view(-1, width) if most else own
        self._commit_packed(joined[:, :2].reshape(-1).view(torch.int64), joined[:, 2:], options)


class ShardedExchange(_SampledExchange):
    """A sharded table: each rank fetches its rows from their owners, and sends their updates back.

    Every step is an all-to-all, so a rank's traffic follows its own batch and not the number of
    ranks. Each rank gets a header of its own, with the number of rows that it is asked for.
    """

    table: ShardedTable
    _counts: Tensor | None = None  # of this rank's rows for each owner, on the device
    _outgoing: list[int]  # the same on the host
    _incoming: list[int]  # how many rows each rank asks this one for
    _order: Tensor  # the batch's rows that are sent, grouped by owner
    _asked: Tensor  # the rows of this rank's block that were asked for, in rank order
    _labels: Tensor  # of the batch's samples
    _options: Options
    _owes_updates = False  # the owners wait for this rank's

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        if self._owes_updates:  # the pass has failed here, but the other ranks' rows count
            nothing = self.local.tensors.visits.new_zeros(len(self._order), self.table.width + 2)
            self._send_updates(nothing, self._options)
        super().__exit__(error_type, error, traceback)

    def prepare_table(self) -> None:
        self.table.place((self.collectives.rank, self.collectives.size))
        super().prepare_table()

    def gather(
        self, samples: Tensor, target: Tensor | None, options: Options
    ) -> tuple[TableRows, Tensor | None]:
        """An ignored row gets zeros."""
        table, collectives = self.table, self.collectives
        check, block_size = (
            self.check_ranges(samples, target, options),
            table.block_size(table.num_samples),
        )
        # Unused rows sort last. The sort is stable, so that a sample's first row stays first.
        owners = (samples // block_size).where(check.is_used, collectives.size)
        owners, order = owners.sort(stable=True)
        ranks = torch.arange(collectives.size + 1, device=owners.device)
        self._counts = torch.searchsorted(owners, ranks).diff()
        # The headers carry the counts, and so bring both `_incoming` and `_outgoing` to the host.
        self._incoming = [header.rows for header in self.agree(Header(has_batch=self._has_batch))]

        self._order = order[: sum(self._outgoing)]
        wanted = samples[self._order] % block_size
        self._asked = collectives.all_to_all(wanted, self._outgoing, self._incoming)
        owned = copy_rows(table.tensors, self._asked)
        replies = collectives.all_to_all(_pack(*owned[:3]), self._incoming, self._outgoing)
        packed = replies.new_zeros(len(order), replies.shape[1])
        drawn, visits, self._labels = _unpack(packed.index_copy_(0, self._order, replies))
        if self.settings["call"] in (READ, REINDEX):
            collectives.finish()
            self.note_finished()
        else:
            self._options, self._owes_updates = options, True
        positions = torch.arange(len(order), device=order.device)
        labels = self._labels if options.check_labels else None
        return TableRows(drawn, visits, labels, positions), target

    def commit(self, samples: Tensor, updates: Updates, options: Options) -> None:
        self._send_updates(_pack(*updates)[self._order], options)

    def read(
        self, samples: Tensor, target: Tensor | None, options: Options
    ) -> tuple[Tensor, Tensor]:
        rows, _ = self.gather(samples, target, options)
        return rows.drawn, rows.visits

    def last_labels(self, samples: Tensor, target: Tensor, options: Options) -> Tensor:
        return self._labels

    def _send_updates(self, packed: Tensor, options: Options) -> None:
        self._owes_updates = False
        arrived = self.collectives.all_to_all(packed, self._outgoing, self._incoming)
        self.table.last_change = "visited"
        changes = self.local.tensors.label_changes
        had_none = True if changes is None else changes[0] == 0
        self._commit_packed(self._asked, arrived, options)
        if changes is not None:  # the commit has noted a row of the block, and not its sample
            changes[1] += self.table.first_sample * ((changes[0] > 0) & had_none)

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


def _pack(drawn: Tensor, visits: Tensor, labels: Tensor | None) -> Tensor:
    """int32 ``[rows, draws + 2]``."""
    labels = torch.full_like(visits, NO_LABEL) if labels is None else labels
    return torch.cat([drawn, visits[:, None], labels[:, None]], 1)


def _unpack(packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    drawn, visits, labels = (
        packed[:, columns].clone(memory_format=torch.contiguous_format)
        for columns in (slice(-2), -2, -1)
    )
    return drawn, visits, labels
