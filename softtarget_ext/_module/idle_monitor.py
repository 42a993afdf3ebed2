"""Warns when training goes on for epochs while the loss is only plain cross-entropy."""

from typing import Any

from torch import Tensor

from .. import _compat
from .._tables import Table
from .._warnings import warn

# One pass is allowed, for adversarial examples or saliency maps.
EPOCHS_IN_EVALUATION_MODE = 2


class IdleMonitor:
    """It counts rows, and takes ``num_samples`` of them over all ranks for an epoch."""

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
