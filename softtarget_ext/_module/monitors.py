"""Stops training in which the method cannot be acting, and warns of a label that has changed."""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._checks import is_capturing
from .._operands import TableTensors
from .._options import Options
from .._tables.tables import Table
from .._warnings import warn

# On a GPU the count is copied to the host once in this many calls, and read when it has arrived.
CALLS_BETWEEN_COPIES = 16

_CAUSES = """\
Likely causes:
  - data sets joined after each was wrapped in IndexedDataset, or validation batches passed with \
an index in training mode;
  - an index that is not a sample number, such as a pandas column, an image's index repeated for \
each pixel, or a token's padded position;
  - mixup or CutMix: mix criterion.targets(...) and fill the table with refresh();
  - a prefetcher or collate_fn that reorders a tracked loader's batches or rows;
  - data that changed since the table was saved: see criterion.reindex().
If labels change on purpose, as pseudo-labels do, pass check_labels=False."""


class LabelMonitor:
    """Takes the label changes that kernels count on the device, and sets that count back to zero.

    The first change gives a warning. Changes that go on, epoch after epoch, give an error.
    """

    def __init__(self) -> None:
        self._has_warned = False
        self._example = ""
        self._rows = self._changes = 0  # in this epoch
        self._changes_by_epoch: list[int] = []  # the latest epochs with many
        self._calls_until_copy = self._unread_rows = 0
        self._copy: tuple[Tensor, torch.cuda.Event, int] | None = None

    def poll(self, table: TableTensors, rows: int, online: bool) -> None:
        """Call it after each eager call that nothing intercepts. It never waits for a GPU.

        ``rows`` have just been recorded in ``table``, which may be one rank's block.
        """
        changes, samples = table.label_changes, table.visits.numel()
        assert changes is not None
        if changes.is_cpu and type(changes) is Tensor:
            if changes.tolist()[0]:
                self._take(changes, online)
            self._rows += rows
            if self._rows >= samples:
                self._count_epochs(0, samples)
            return
        if not _can_read(changes):
            return
        self._unread_rows += rows
        if self._copy is not None:
            on_host, arrival, rows = self._copy
            if arrival.query():
                self._copy, self._calls_until_copy = None, CALLS_BETWEEN_COPIES
                self._take(on_host, online)
                self._count_epochs(rows, samples)
        elif self._calls_until_copy > 0:
            self._calls_until_copy -= 1
        elif changes.is_cuda:
            on_host = changes.to("cpu", non_blocking=True)  # into pinned memory
            changes.zero_()
            arrival = torch.cuda.current_stream(changes.device).record_event()
            self._copy, self._unread_rows = (on_host, arrival, self._unread_rows), 0
        else:
            rows, self._unread_rows = self._unread_rows, 0
            self._calls_until_copy = CALLS_BETWEEN_COPIES
            self._take(changes, online)
            self._count_epochs(rows, samples)

    def read(self, changes: Tensor, online: bool = True) -> None:
        """Wait for the device, and report any change so far."""
        if _compat.is_intercepted() or not _can_read(changes):
            return
        if self._copy is not None:
            (on_host, arrival, rows), self._copy = self._copy, None
            self._unread_rows += rows
            arrival.synchronize()
            self._take(on_host, online)
        self._take(changes, online)

    def _take(self, changes: Tensor, online: bool) -> None:
        count, sample, before, after = changes.tolist()
        if not count:
            return
        changes.zero_()
        self._example = f"sample {sample} had label {before} and now has label {after}"
        if not online:
            raise RuntimeError(
                f"{self._example}, so the table belongs to other data, or to another order of it. "
                f"With online=False nothing would repair it: fill it again. {_CAUSES}"
            )
        self._changes += count
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{self._example}, so rows are probably recorded under the wrong sample. Such a "
                f"sample forgets its average and starts anew. {_CAUSES}"
            )

    def _count_epochs(self, rows: int, samples: int) -> None:
        self._rows += rows
        if self._rows < samples or not samples:
            return
        share = self._changes / self._rows
        epochs = [*self._changes_by_epoch, self._changes] if share > 1 / 4 else []
        self._rows, self._changes, self._changes_by_epoch = 0, 0, epochs
        # One relabelling or reordering changes each sample once, however it is spread over epochs.
        if len(epochs) > 1 and sum(epochs) > samples:
            raise RuntimeError(
                f"labels have kept changing for {len(epochs)} epochs, lately in {share:.0%} of "
                f"the rows: {self._example}. So the sample numbers are wrong, and no sample keeps "
                f"an average. {_CAUSES}"
            )


def _can_read(changes: Tensor) -> bool:
    return type(changes) is Tensor and not (changes.is_meta or is_capturing(changes.device))


class IdleMonitor:
    """Raises when training goes on for an epoch while the loss is only plain cross-entropy.

    ``batch`` is whatever stands for a call's samples, such as its index.
    """

    def __init__(self) -> None:
        self._evaluated, self._offline = _RowCount(), _RowCount()
        self._has_seen_averages = self.has_counted = False

    def note_evaluation(
        self, loss: Tensor, target: Tensor, batch: Any, table: Table, options: Options, ranks: int
    ) -> None:
        """Count the rows of a call in evaluation mode, if it is ever back-propagated."""

        def count(_: Any) -> None:
            if is_capturing(target.device):
                return
            # One whole pass is allowed, for saliency maps or adversarial examples.
            if self._evaluated.reaches(table.num_samples):
                raise RuntimeError(
                    "the loss has been back-propagated for a whole epoch in evaluation mode, where "
                    "it is plain cross-entropy and records nothing. To train with SoftTarget, call "
                    "criterion.train(). For attacks or saliency maps, leave out the sample numbers"
                )
            self.has_counted = True
            self._evaluated.add(target, batch, table, options, ranks)

        if loss.grad_fn is not None:
            loss.grad_fn.register_prehook(count)

    def note_training(self, records: bool) -> None:
        self._evaluated = _RowCount()
        if records:
            self._offline, self.has_counted = _RowCount(), False

    def note_offline(
        self, target: Tensor, batch: Any, table: Table, options: Options, ranks: int
    ) -> None:
        """Count the rows of a call that could only use what ``observe`` has written."""
        if self._has_seen_averages or is_capturing(target.device):
            return
        self.has_counted = True
        self._offline.add(target, batch, table, options, ranks)
        if self._offline.reaches((table.burn_in + 1) * table.num_samples):
            self._has_seen_averages = table.may_have_averages()
            if not self._has_seen_averages:
                raise RuntimeError(
                    "the criterion has trained for a whole epoch after burn-in and no sample has "
                    "an average, so it is plain cross-entropy. With online=False, and for "
                    "targets(), fill the table with criterion.refresh() or criterion.observe(). "
                    "To fill it later, raise burn_in, or keep gamma at 0 until then"
                )


class _RowCount:
    """Counts rows that are not ignored, over all ranks, and seldom waits for the device."""

    def __init__(self) -> None:
        self.most = 0  # with the ignored ones
        self._ignored: Any = 0
        self._last_batch: Any = None

    def add(self, target: Tensor, batch: Any, table: Table, options: Options, ranks: int) -> None:
        has_labels = not target.is_floating_point()
        rows = ranks * target.numel() // (1 if has_labels else table.num_classes)
        # Several passes over one batch, as an attack makes, are one step of an epoch.
        if batch is self._last_batch and rows < table.num_samples:
            return
        self._last_batch = batch
        self.most += rows
        if has_labels:
            self._ignored = self._ignored + ranks * (target.long() == options.ignore_index).sum()

    def reaches(self, rows: int) -> bool:
        if self.most >= rows:
            self.most, self._ignored = self.most - int(self._ignored), 0
        return self.most >= rows
