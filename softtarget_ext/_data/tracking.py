"""Lets the loss take its sample numbers from the loader that it watches.

A call is matched to the batch drawn last. That is right only while the loop uses each batch before
it draws the next, so every sign of anything else is refused.
"""

import threading
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, default_collate, default_convert

from .. import _compat
from .._ops.visits import refuse_recomputation
from .dataset import is_map_style, whole_dataset
from .numbered import numbered_copy

_USE_INDEX = "wrap the data set in IndexedDataset and call criterion(input, target, index)"
_NO_INDEX = f"""\
SoftTargetLoss needs each row's sample number, and this training call has no index and no \
tracked batch. Either
  - {_USE_INDEX}, or
  - train inside the loop `for x, y in criterion.track(loader):`; a batch is tracked only until \
its loop ends or another starts, and not through a framework that rebuilds the loader.
To evaluate, call criterion.eval() or use torch.no_grad()."""
_UNUSED_BATCH = f"""\
a batch was drawn from a tracked loader while the last one was unused, so the loss could not tell \
which of them it gets next.
  - To read ahead (prefetchers, frameworks), skip batches or zip loaders, {_USE_INDEX}.
  - To evaluate, put the whole loop under torch.no_grad(), or call criterion.eval() first.
  - To peek, use next(iter(loader)), which keeps no iterator alive."""


class _Criterion(Protocol):
    training: bool
    sync: bool
    visits: Tensor

    @property
    def process_group(self) -> "dist.ProcessGroup | None": ...


class Tracker:
    """Knows which batch, if any, the next call of one criterion is about."""

    def __init__(self) -> None:
        # Weak, so that leaving a loop by break or by an exception gives its batch up.
        self._latest: weakref.ref[_Pass] | None = None
        self._samples: NDArray[np.int64] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, ()  # a copy of the criterion is not in the original's loop

    def note_call(self) -> None:
        """A call that needs no tracked index, such as an evaluation, still lets its loop go on."""
        if not torch.compiler.is_compiling() and (current := self._current()) is not None:
            current.is_noted = True

    def claim(self, shape: tuple[int, ...], record: bool) -> Tensor:
        """The sample numbers for a training call that came without them."""
        if torch.compiler.is_compiling():
            _compat.graph_break(f"To compile SoftTargetLoss whole, {_USE_INDEX}.")
        if _compat.is_traced_without_guards():
            raise RuntimeError(
                f"a traced graph would record every batch under this batch's samples: {_USE_INDEX}"
            )
        return self._claim(shape, record)

    @_compat.never_compiled
    def note_recorded(self) -> None:
        """The claimed batch is in the table. Until then, a call that failed may be tried again."""
        if (current := self._current()) is not None:
            current.is_recorded = True

    def forget_samples(self) -> None:
        """The table has been renumbered, so the next data set need not be the last one."""
        self._samples = None

    def before_draw(self, drawing: "_Pass", is_training: bool) -> None:
        """Refuse to replace an unused batch; in evaluation, refuse only a later training call."""
        last = self._current()
        if last is not None and not last.is_claimed:
            last.is_in_step = drawing.is_in_step = False
            if is_training and not last.is_noted:
                self._latest = None  # a traceback may keep that pass alive
                raise RuntimeError(_UNUSED_BATCH)
        self._latest = weakref.ref(drawing)

    def check_same_samples(self, loader: "TrackedLoader") -> None:
        """Two splits both count from zero, so they must not share a table."""
        _, samples = whole_dataset(loader.dataset)
        known, visits = self._samples, loader._criterion.visits
        if known is not None and not np.array_equal(known, samples) and visits.any():
            raise ValueError(
                f"this tracked loader's {len(samples)} samples are not the {len(known)} that the "
                "table holds, and would be filed under their numbers. Call criterion.reset() to "
                f"start again or, to train on parts of one data set, {_USE_INDEX}"
            )
        self._samples = samples

    @_compat.never_compiled
    def _claim(self, shape: tuple[int, ...], record: bool) -> Tensor:
        refuse_recomputation()
        current = self._current()
        if current is None:
            raise ValueError(_NO_INDEX)
        if not current.is_in_step or current.thread != threading.get_ident():
            self._latest = None
            raise RuntimeError(
                "the tracked loader ran ahead of the loss (a batch went by with no training call, "
                f"or another thread drew it), so this call's samples are unknown: {_USE_INDEX}"
            )
        if record and current.is_recorded:
            raise RuntimeError(
                "this tracked batch is already recorded. For another pass over it, use "
                f"record=False; for other samples, {_USE_INDEX}"
            )
        current.is_claimed = True
        if not current.has_trained:
            self.check_same_samples(current.loader)
            current.has_trained = True
        if shape != current.numbers.shape:
            raise ValueError(
                f"the tracked batch has samples of shape {list(current.numbers.shape)} and input "
                f"has rows of shape {list(shape)}. To split, join or reshape batches, {_USE_INDEX}"
            )
        return torch.from_numpy(current.numbers)

    def _current(self) -> "_Pass | None":
        return _under_way(self._latest)


class TrackedLoader(DataLoader[Any]):
    """What :meth:`SoftTargetLoss.track` returns: the same options, and the same batches."""

    def __init__(self, loader: DataLoader[Any], criterion: _Criterion, tracker: Tracker) -> None:
        if type(loader) not in (DataLoader, TrackedLoader):
            raise TypeError(
                f"track() takes a plain DataLoader, got {type(loader).__name__}, which may read "
                f"ahead or reorder samples: {_USE_INDEX}"
            )
        vars(self).update(vars(loader))
        _compat.set_persistent_iterator(self, None)
        self._criterion = criterion
        self._tracker = tracker
        self._pass_with_workers: weakref.ref[_Pass] | None = None
        self._check_trackable()

    def __iter__(self) -> "_Pass":  # type: ignore[override]
        # Options can be assigned, and a process group started, after track().
        self._check_trackable()
        batches = self._start()
        started = _Pass(self, batches)
        if batches is _compat.persistent_iterator(self):
            self._pass_with_workers = weakref.ref(started)
        return started

    def _batches_to_observe(self) -> Iterator[Any]:
        """``(batch, numbers)`` pairs, drawn without disturbing a loop that is under way."""
        self._check_trackable()
        self._tracker.check_same_samples(self)
        return self._start()

    def _start(self) -> Iterator[Any]:
        if _under_way(self._pass_with_workers) is not None:
            # Restarting its persistent workers would cut the outer loop short.
            return iter(numbered_copy(self, persistent_workers=False))
        numbered = numbered_copy(self)
        batches = iter(numbered)
        _compat.set_persistent_iterator(self, _compat.persistent_iterator(numbered))
        return batches

    def _check_trackable(self) -> None:
        dataset: Any = self.dataset
        if not is_map_style(dataset):
            raise TypeError(
                f"track() takes a map-style data set with a length, got {type(dataset).__name__}. "
                "Have it yield its own sample numbers, as IndexedDataset does, and call "
                "criterion(input, target, index)"
            )
        if self.collate_fn not in (default_collate, default_convert):
            raise ValueError(
                f"track() takes default collation, got collate_fn={self.collate_fn!r}, which may "
                f"reorder, mix or drop samples: {_USE_INDEX}"
            )
        num_samples = len(self._criterion.visits)
        if len(dataset) > num_samples:
            raise ValueError(
                f"the loader's data set has {len(dataset)} samples, but num_samples={num_samples}: "
                f"build the criterion with num_samples={len(dataset)} or, to number the samples "
                f"of a smaller data set, {_USE_INDEX}"
            )
        outermost = self.sampler if self.batch_sampler is None else self.batch_sampler
        sampler = getattr(outermost, "sampler", outermost)
        if _shares_table(self._criterion) and not isinstance(sampler, DistributedSampler):
            raise ValueError(
                "in a distributed job track() needs a DistributedSampler, which shows that all "
                f"ranks number one data set, got {type(sampler).__name__}. Use one or, before "
                f"sharding, {_USE_INDEX}"
            )


class _Pass:
    """One iteration over a tracked loader, and what has become of its latest batch."""

    numbers: NDArray[np.int64]
    thread: int

    def __init__(self, loader: TrackedLoader, batches: Iterator[Any]) -> None:
        self.loader = loader
        self._batches = batches
        self.is_in_step = True  # no batch has gone by unclaimed
        self.has_trained = self.is_over = False
        # Of the latest batch: there was a call of any kind, one took its numbers, one recorded it.
        self.is_noted = self.is_claimed = self.is_recorded = False

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        tracker = self.loader._tracker
        is_training = self.loader._criterion.training and torch.is_grad_enabled()
        drawn = None if self.is_over else next(self._batches, None)
        if drawn is None:
            # A loop that has kept step may skip its short last batch. Otherwise this could be a
            # prefetcher that reads from a single batch on into the next epoch.
            if tracker._current() is self and not self.has_trained:
                tracker.before_draw(self, is_training)
            self.is_over = True
            raise StopIteration
        tracker.before_draw(self, is_training)
        batch, self.numbers = drawn
        self.thread = threading.get_ident()
        self.is_noted = self.is_claimed = self.is_recorded = False
        return batch


def _under_way(reference: "weakref.ref[_Pass] | None") -> _Pass | None:
    started = None if reference is None else reference()
    return None if started is None or started.is_over else started


def _shares_table(criterion: _Criterion) -> bool:
    if not (criterion.sync and dist.is_available() and dist.is_initialized()):
        return False
    return dist.get_world_size(criterion.process_group) > 1
