"""The loaders that :meth:`SoftTargetLoss.track` returns."""

import numbers
import weakref
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DataLoader

from .. import _compat
from .collation import ROWS_CHANGED
from .copies import LoaderCopy, copy_as, original_class
from .loader_checks import MAY_BE_SHARD, check_trackable, may_read_a_shard
from .numbered import NumberedBatches, NumberedIterator
from .prefetching import SourceLoader, prefetched_batches, source_attribute
from .tracker import Tracker, TrackingCriterion
from .window import USE_INDEX, Window

# Pickles refer to TrackedLoader and Tracker by this module's name.
__all__ = ["Loader", "TrackedLoader", "Tracker", "track", "tracked_batches"]

Loader = TypeVar("Loader", bound=Iterable[Any])


def track(loader: Loader, criterion: TrackingCriterion, lookahead: int) -> Loader:
    if isinstance(lookahead, bool) or not isinstance(lookahead, numbers.Integral):
        raise TypeError(f"lookahead must be a number of batches, got {lookahead!r}")
    if lookahead < 0:
        raise ValueError(f"lookahead must be at least 0, got {lookahead}")
    previous: Any = loader
    if isinstance(previous, _Tracked):
        lookahead = lookahead or previous._lookahead
    if _compat.iterates_as_data_loader(original_class(loader)):
        tracked = copy_as(TrackedLoader, loader)
    elif lookahead and (name := source_attribute(loader)):
        tracked = copy_as(TrackedPrefetcher, loader)
        vars(tracked).update({name: copy_as(SourceLoader, vars(loader)[name])}, _source_name=name)
        previous = loader if isinstance(loader, _Tracked) else vars(loader)[name]
    else:
        raise TypeError(
            f"track() takes a plain DataLoader, got {type(loader).__name__}, which may read ahead "
            "or reorder samples. For a prefetcher that holds one DataLoader as an attribute, pass "
            "lookahead; for another, build it on track(loader, lookahead=...). "
            f"Otherwise {USE_INDEX}"
        )
    earlier = previous._criteria() if isinstance(previous, _Tracked) else []
    others = [weakref.ref(other) for other in earlier if other._tracker is not criterion._tracker]
    vars(tracked).update(_criterion=criterion, _other_criteria=others, _lookahead=int(lookahead))
    check_trackable(tracked._data_loader(), criterion)
    return cast(Loader, tracked)


def tracked_batches(loader: Any) -> Iterator[tuple[Any, Any]] | None:
    """``(batch, numbers)`` pairs that leave a running loop alone; None if it is not tracked."""
    if isinstance(loader, _Tracked):
        return loader._batches_to_observe()
    source = vars(loader)[name] if (name := source_attribute(loader)) else None
    if isinstance(source, TrackedLoader) and source._lookahead:
        return tracked_batches(track(loader, source._criterion, source._lookahead))
    return None


class _Tracked(LoaderCopy):
    _criterion: TrackingCriterion
    # Weak, so that a loader tracked again for each run does not keep the earlier runs' tables.
    _other_criteria: Iterable["weakref.ref[TrackingCriterion]"] = ()
    _lookahead = 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_other_criteria": self._criteria()[1:]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        others = [weakref.ref(other) for other in state.get("_other_criteria", ())]
        super().__setstate__(state | {"_other_criteria": others})

    @abstractmethod
    def _data_loader(self) -> DataLoader[Any]: ...

    @abstractmethod
    def _numbered_batches(self) -> NumberedBatches: ...

    def _criteria(self) -> list[TrackingCriterion]:
        others = (reference() for reference in self._other_criteria)
        return [self._criterion, *(other for other in others if other is not None)]

    def _start_epoch(self, lookahead: int) -> "_Epoch":
        # Options can be assigned, and a process group started, after track().
        loader = self._data_loader()
        check_trackable(loader, self._criterion)
        window = Window(loader.dataset, lookahead, may_read_a_shard(loader, self._criterion))
        return _Epoch(self, window)

    def _batches_to_observe(self) -> Iterator[tuple[Any, Any]]:
        loader, tracker = self._data_loader(), self._criterion._tracker
        check_trackable(loader, self._criterion)
        tracker.check_same_samples(loader.dataset, self._criterion)
        if may_read_a_shard(loader, self._criterion):
            tracker.warn_once(MAY_BE_SHARD)
        for batch, samples in self._numbered_batches():
            if samples.are_rows_changed:
                tracker.warn_once(ROWS_CHANGED)
            yield batch, samples.numbers


class TrackedLoader(_Tracked, DataLoader[Any]):
    """A ``DataLoader`` with the same options and the same batches."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "a loader from criterion.track() cannot be rebuilt, as frameworks do to change its "
            f"sampler: track the rebuilt loader, or {USE_INDEX}"
        )

    def __iter__(self) -> "_Epoch":  # type: ignore[override]
        return self._start_epoch(self._lookahead)

    def _data_loader(self) -> DataLoader[Any]:
        return self

    def _numbered_batches(self) -> NumberedBatches:
        return NumberedIterator(self)


class TrackedPrefetcher(_Tracked):
    """A prefetcher with the same attributes and the same batches."""

    _source_name: str

    def __iter__(self) -> "_Epoch":
        return self._start_epoch(0)  # the loop draws each batch as it needs it

    def _data_loader(self) -> SourceLoader:
        source = vars(self)[self._source_name]
        if not isinstance(source, SourceLoader):
            raise TypeError(
                f"the tracked prefetcher's {self._source_name!r} has been replaced: "
                "pass the prefetcher to criterion.track() again"
            )
        return source

    def _numbered_batches(self) -> NumberedBatches:
        prefetcher: Any = super()
        return prefetched_batches(prefetcher.__iter__, self._data_loader(), self._lookahead)


class _Epoch:
    """One iteration over a tracked loader, which reports each draw to the loader's criteria."""

    def __init__(self, loader: _Tracked, window: Window) -> None:
        self._loader = loader
        self._window = window
        self._batches = loader._numbered_batches()

    def __iter__(self) -> "_Epoch":
        return self

    def __len__(self) -> int:
        return len(cast(Any, self._loader))

    def __next__(self) -> Any:
        window, criteria = self._window, self._loader._criteria()
        drawn = None if window.is_exhausted else next(self._batches, None)
        if drawn is not None or self._must_have_used_its_batch():
            is_training = torch.is_grad_enabled() and all(c.training for c in criteria)
            for criterion in criteria:
                criterion._tracker.check_draw(window, is_training)
        if drawn is None:
            window.push_end()
        else:
            window.push(drawn[1])
        if not window.is_over:
            for criterion in criteria:
                criterion._tracker.follow(window, criterion)
        if drawn is None:
            raise StopIteration
        return drawn[0]

    def _must_have_used_its_batch(self) -> bool:
        """A loop that has trained may skip its short last batch.

        One that has not could be a prefetcher that reads from a single batch into the next epoch.
        """
        window = self._window
        if window.lookahead:
            return not window.is_exhausted  # the loop is not at the last batch yet
        return not window.claimed_by and self._loader._criterion._tracker.window is window
