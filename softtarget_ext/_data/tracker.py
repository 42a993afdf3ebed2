"""Gives a criterion's calls the sample numbers of the batch that the loop is at.

That is right only while the loop uses the batches in order, so any other use is refused.
"""

import threading
import weakref
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _compat
from .._ops.visits import refuse_recomputation
from .._warnings import warn
from .collation import ROWS_CHANGED
from .dataset import whole_dataset
from .loader_checks import MAY_BE_SHARD, Criterion
from .window import TRACK_PREFETCHER, USE_INDEX, Window

_NO_INDEX = f"""\
SoftTargetLoss needs each row's sample number, and this training call has no index and no \
tracked batch. Either
  - {USE_INDEX}, or
  - train inside the loop `for x, y in criterion.track(loader):`; a batch is tracked only until \
its loop ends or another starts, and not through a framework that rebuilds the loader.
To evaluate, call criterion.eval() or use torch.no_grad()."""
_UNUSED_BATCH = f"""\
a batch was drawn from a tracked loader while the last one was unused, so the loss could not tell \
which of them it gets next.
  - If the loader is read a fixed number of batches ahead, pass that to track() as lookahead.
  - For other prefetchers and frameworks, and to skip batches or zip loaders, {USE_INDEX}.
  - For mixup or CutMix, call criterion.targets(y) at every step, burn-in included.
  - To evaluate, put the whole loop under torch.no_grad(), or call criterion.eval() first.
  - To peek, use next(iter(loader)), which keeps no iterator alive."""

_LEFT_OVER = f"""\
the last epoch's final batch was drawn and never used. Unless the loop left it on purpose, \
lookahead is too large and a skipped batch hid that, so every call got an earlier batch's samples: \
lower it, or {TRACK_PREFETCHER}."""


class TrackingCriterion(Criterion, Protocol):
    _tracker: "Tracker"


class Tracker:
    """Knows which batch, if any, the next call of one criterion is about."""

    def __init__(self) -> None:
        self.has_followed = False  # any loop, ever
        # Weak, so that a loop left by break or by an exception no longer has a batch.
        self._window: weakref.ref[Window] | None = None
        # A prefetcher drops its iterator before it yields the last batches.
        self._kept_window: Window | None = None
        self._criterion: weakref.ref[Criterion] | None = None
        self._positions: NDArray[np.int64] | None = None
        self._warnings_given: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, ()  # a copy of the criterion is not in the original's loop

    @property
    def window(self) -> Window | None:
        """That of the loop that drew last, while it runs."""
        window = None if self._window is None else self._window()
        return None if window is None or window.is_over else window

    def note_call(self) -> None:
        """A call that needs no tracked index, such as an evaluation, still lets its loop go on."""
        if not torch.compiler.is_compiling() and (window := self.window) and window.current:
            window.current.is_seen = True

    def claim(self, shape: tuple[int, ...], record: bool) -> Tensor:
        """The sample numbers for a training call that came without them."""
        if torch.compiler.is_compiling():
            _compat.graph_break(f"To compile SoftTargetLoss whole, {USE_INDEX}.")
        if _compat.is_traced_without_guards():
            raise RuntimeError(
                f"a traced graph would record every batch under this batch's samples: {USE_INDEX}"
            )
        return _claim_outside_graphs(self, shape, record)

    def note_recorded(self) -> None:
        """The claimed batch is in the table. Until then, a call that failed may be tried again."""
        if (window := self.window) and window.current:
            window.current.recorded_by.add(id(self))

    def forget_samples(self) -> None:
        """The table has been renumbered, so the next data set need not be the last one."""
        self._positions = None

    def check_draw(self, drawing: Window, is_training: bool) -> None:
        """Refuse to pass over an unused batch; in evaluation, refuse only a later training call."""
        last = self.window
        if last is None or last.current is None or last.current.claims:
            return
        if last.is_exhausted and (is_training or not last.claimed_by):
            # A prefetcher's loop has ended, with no draw to show it.
            if last.has_unused_full_batch:
                self.warn_once(_LEFT_OVER)
            return
        last.is_in_step = drawing.is_in_step = False
        if is_training and not last.current.is_seen:
            last.batches.clear()  # a traceback may keep that loop's iterator alive
            raise RuntimeError(_UNUSED_BATCH)

    def follow(self, window: Window, criterion: Criterion) -> None:
        """Take the next calls' batches from ``window``."""
        self.has_followed = True
        self._window, self._criterion = weakref.ref(window), weakref.ref(criterion)
        self._kept_window = window if window.is_exhausted else None

    def check_same_samples(self, dataset: Any, criterion: Criterion) -> None:
        """Two splits both count from zero, so they must not share a table."""
        known, positions = self._positions, whole_dataset(dataset)[1]
        if known is not None and not np.array_equal(known, positions) and criterion.visits.any():
            raise ValueError(
                f"this tracked loader's {len(positions)} samples are not the {len(known)} that the "
                "table holds, and would be recorded under their numbers. Call criterion.reset() to "
                "start again, or criterion.reindex() if the data set has changed. To train on "
                f"parts of one data set, {USE_INDEX}"
            )
        self._positions = positions

    def warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            warn(message)

    def claim_eagerly(self, shape: tuple[int, ...], record: bool) -> Tensor:
        """``claim``, where it is known that nothing traces and no backward pass runs."""
        window, criterion = self.window, None if self._criterion is None else self._criterion()
        if window is None or not window.batches or criterion is None:
            raise ValueError(_NO_INDEX)
        if not window.is_in_step or window.batches[-1].thread != threading.get_ident():
            self._window = self._kept_window = None
            raise RuntimeError(
                "the tracked loader ran ahead of the loss (a batch went by with no training call, "
                f"or another thread drew it), so this call's samples are unknown: {USE_INDEX} "
                f"or, for a prefetcher with a thread, {TRACK_PREFETCHER}"
            )
        batch = window.batch_for_call(id(self), record)
        if record and id(self) in batch.recorded_by:
            raise RuntimeError(
                "this tracked batch is already recorded. For another pass over it, use "
                "record=False; for mixup or CutMix, mix criterion.targets(y) and fill the table "
                f"with refresh(); for other samples, {USE_INDEX}"
            )
        batch.claims += 1
        if id(self) not in window.claimed_by:
            self.check_same_samples(window.dataset, criterion)
            window.claimed_by.add(id(self))
        numbers = batch.samples.numbers
        if shape != numbers.shape:
            raise ValueError(
                f"the tracked batch has samples of shape {list(numbers.shape)} and this call has "
                f"rows of shape {list(shape)}. A collate_fn must keep one row for each item. To "
                f"drop, repeat, split, join or reshape rows, {USE_INDEX}"
            )
        if batch.samples.are_rows_changed:
            self.warn_once(ROWS_CHANGED)
        if window.may_be_shard and not (criterion.check_labels and (record or batch.recorded_by)):
            self.warn_once(MAY_BE_SHARD)
        return torch.from_numpy(numbers)


@_compat.never_compiled
def _claim_outside_graphs(tracker: Tracker, shape: tuple[int, ...], record: bool) -> Tensor:
    refuse_recomputation()
    return tracker.claim_eagerly(shape, record)


note_recorded_outside_graphs = _compat.never_compiled(Tracker.note_recorded)
