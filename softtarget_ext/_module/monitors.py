"""Watches for training that runs, but is probably not what was meant."""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._checks import is_capturing
from .._tables.tables import Table
from .._warnings import warn

# One pass is allowed, for adversarial examples or saliency maps.
EPOCHS_IN_EVALUATION_MODE = 2
# On a GPU the count is copied to the host once in this many calls, and read when it has arrived.
CALLS_BETWEEN_COPIES = 16


class LabelMonitor:
    """Turns the label changes that kernels count on the device into one warning."""

    def __init__(self) -> None:
        self.has_warned = False
        self._calls_until_copy = 0
        self._copy: tuple[Tensor, torch.cuda.Event] | None = None

    def poll(self, changes: Tensor | None) -> None:
        """Call it after each eager call that nothing intercepts. It never waits for a GPU."""
        if changes is None or not self._can_read(changes):
            return
        if not changes.is_cuda:
            self._report(changes)
        elif self._copy is not None:
            on_host, arrival = self._copy
            if arrival.query():
                self._copy, self._calls_until_copy = None, CALLS_BETWEEN_COPIES
                self._report(on_host)
        elif self._calls_until_copy > 0:
            self._calls_until_copy -= 1
        else:
            on_host = changes.to("cpu", non_blocking=True)  # into pinned memory
            self._copy = on_host, torch.cuda.current_stream(changes.device).record_event()

    def read(self, changes: Tensor | None) -> None:
        """Wait for the device, and warn of any change so far."""
        if changes is not None and not _compat.is_intercepted() and self._can_read(changes):
            self._report(changes)

    def _can_read(self, changes: Tensor) -> bool:
        if self.has_warned or type(changes) is not Tensor:
            return False
        return changes.is_cpu or not (changes.is_meta or is_capturing(changes.device))

    def _report(self, changes: Tensor) -> None:
        count, sample, before, after = changes.tolist()
        if not count:
            return
        self.has_warned = True
        warn(
            f"sample {sample} had label {before} and now has label {after}, so rows are probably "
            "recorded under the wrong sample. Likely causes:\n"
            "  - data sets joined after each was wrapped in IndexedDataset, or validation batches "
            "passed with an index in training mode;\n"
            "  - an index that is not a sample number, such as a pandas column, an image's index "
            "repeated for each pixel, or a token's padded position;\n"
            "  - mixup or CutMix: mix criterion.targets(...) and fill the table with refresh();\n"
            "  - a prefetcher or collate_fn that reorders a tracked loader's batches or rows;\n"
            "  - data that changed since the table was saved: see criterion.reindex().\n"
            "If labels change on purpose, as pseudo-labels do, pass check_labels=False."
        )


class IdleMonitor:
    """Warns when training goes on for epochs while the loss is only plain cross-entropy.

    It counts rows, and takes ``num_samples`` of them over all ranks for an epoch.
    """

    def __init__(self) -> None:
        self._evaluated_rows = self._offline_rows = 0
        self._watches_evaluation = self._watches_offline = True

    def note_evaluation(self, loss: Tensor, rows: int, table: Table) -> None:
        """Count the rows of a call in evaluation mode, if it is ever back-propagated."""
        if _compat.is_intercepted() or not self._watches_evaluation or loss.grad_fn is None:
            return

        def count(_: Any) -> None:
            self._evaluated_rows += rows
            is_long = self._evaluated_rows >= EPOCHS_IN_EVALUATION_MODE * table.num_samples
            if is_long and self._watches_evaluation:
                self._watches_evaluation = False
                warn(
                    f"the loss has been back-propagated for {self._evaluated_rows} rows in "
                    "evaluation mode, where it is plain cross-entropy and records nothing. To "
                    "train with SoftTarget, call criterion.train()"
                )

        loss.grad_fn.register_prehook(count)

    def note_training(self) -> None:
        self._evaluated_rows = 0

    def note_offline(self, rows: int, table: Table) -> None:
        """Count the rows of a call that could only use what ``observe`` has written."""
        if not self._watches_offline:
            return
        self._offline_rows += rows
        if self._offline_rows >= (table.burn_in + 1) * table.num_samples:
            self._watches_offline = False
            if not table.may_have_averages():
                warn(
                    f"the criterion has trained for {table.burn_in + 1} epoch(s) and no sample has "
                    "an average, so it is plain cross-entropy. With online=False, and for "
                    "targets(), fill the table with criterion.refresh() or criterion.observe()"
                )
