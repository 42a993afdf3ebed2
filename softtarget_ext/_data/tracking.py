"""Tells a criterion the sample numbers of the batch that its loop is at.

The numbers pass through the loader's workers with each batch. A call is taken to be about the
batch drawn last. That holds only while the loop uses the batches in order, so other use is refused.
"""

import functools
import json
import operator
import os
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    default_collate,
    default_convert,
    get_worker_info,
)

from .. import _compat
from .._checks import refuse_recomputation
from .._ranks.exchange import count_calls
from .collation import (
    ROWS_CHANGED,
    Collate,
    changes_rows,
    collate_copies,
    inspect_dataset,
    integer_columns,
    integer_vectors,
    kept_positions,
)
from .dataset import fetch_items, is_map_style, is_placeholder, sample_numbers, whole_dataset

Loader = TypeVar("Loader", bound=Iterable[Any])

_USE_INDEX = "wrap the data set in IndexedDataset and call criterion(input, target, index)"
_TRACK_PREFETCHER = "write criterion.track(Prefetcher(loader), lookahead=n)"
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
  - If a prefetcher reads the loader, {_TRACK_PREFETCHER}.
  - For other prefetchers and frameworks, and to skip batches or zip loaders, {_USE_INDEX}.
  - For mixup or CutMix, call criterion.targets(y) at every step, burn-in included.
  - To evaluate, put the whole loop under torch.no_grad(), or call criterion.eval() first.
  - To peek, use next(iter(loader)), which keeps no iterator alive."""
_COMPARED_ITEMS = 16  # whose labels ranks compare
_TELLING_ROWS = 16  # with fewer, edited labels could be another batch's by chance
_END = object()  # a batch may be None


class Criterion(Protocol):
    """The public part of ``SoftTargetLoss`` that tracking uses."""

    training: bool

    @property
    def num_samples(self) -> int: ...
    @property
    def visits(self) -> Tensor: ...
    @property
    def sync(self) -> bool: ...
    @property
    def process_group(self) -> "dist.ProcessGroup | None": ...
    def track(self, loader: Loader) -> Loader: ...


class _Samples(NamedTuple):
    """What is known about the rows of a batch."""

    numbers: NDArray[np.int64]  # a tensor would cost a block of shared memory, and be pinned
    are_rows_changed: bool  # the collate_fn has reordered or mixed them
    labels: list[Tensor]  # any field that may hold them, if a prefetcher has the batch


def track(loader: Loader, criterion: Criterion, tracker: "Tracker", lookahead: int) -> Loader:
    """A copy of ``loader`` that reports each batch to ``tracker``, which is the criterion's."""
    if isinstance(lookahead, bool) or not isinstance(lookahead, Integral):
        raise TypeError(f"lookahead must be a number of batches, got {lookahead!r}")
    if lookahead < 0:
        raise ValueError(f"lookahead must be at least 0, got {lookahead}")
    earlier: Any = loader
    if isinstance(earlier, Tracked):
        lookahead = lookahead or earlier._lookahead
    if _is_data_loader(loader):
        if lookahead:
            raise ValueError(
                f"track() was given a DataLoader and lookahead={lookahead}, but it must see each "
                "batch reach the loop. In place of Prefetcher(criterion.track(loader, lookahead=n))"
                f", {_TRACK_PREFETCHER}. If the prefetcher does not hold the loader as an "
                f"attribute, {_USE_INDEX}"
            )
        tracked, name = _copy_as(Tracked, loader), None
    elif lookahead and (name := _find_source_name(loader)):
        tracked, source = _copy_as(Tracked, loader), vars(loader)[name]
        vars(tracked)[name] = _copy_as(_PrefetchedLoader, source)
        earlier = loader if isinstance(loader, Tracked) else source
    else:
        raise TypeError(
            f"track() takes a plain DataLoader, got {type(loader).__name__}, which may read ahead "
            "or reorder samples. For a prefetcher that holds one DataLoader as an attribute, pass "
            f"lookahead. Otherwise {_USE_INDEX}"
        )
    # Weak, so that a loader tracked again for each run does not keep the earlier runs' tables.
    trackers = weakref.WeakKeyDictionary(_trackers_of(earlier))
    trackers[criterion] = tracker
    vars(tracked).update(
        _criterion=criterion, _trackers=trackers, _lookahead=int(lookahead), _source_name=name
    )
    _check_trackable(_data_loader_of(tracked), criterion)
    return cast(Loader, tracked)


def observed_batches(loader: "Tracked") -> Iterator[tuple[Any, NDArray[np.int64]]]:
    """``(batch, numbers)`` for ``refresh``. It leaves a running loop over the loader alone."""
    epoch, criterion = _Epoch(loader), loader._criterion
    tracker = _trackers_of(loader)[criterion]
    tracker.check_same_samples(epoch.data_loader.dataset, criterion)
    tracker.check_same_on_all_ranks(epoch.data_loader, criterion)
    while (drawn := epoch.draw()) is not None:
        batch, samples = drawn
        if samples.are_rows_changed:
            raise ValueError(ROWS_CHANGED)
        if samples.numbers.size:
            yield batch, samples.numbers
            tracker.end_comparison()


class Tracker:
    """Knows which batch, if any, the next call of one criterion is about.

    Criteria that were pickled in format 1 name this class, and build it with no arguments.
    """

    has_followed = False  # any loop, ever

    def __init__(self) -> None:
        # The loop that drew last. Weak, so that a break or an exception ends it.
        self._epoch: Callable[[], _Epoch | None] = lambda: None
        self._is_recorded = False
        self._positions: NDArray[np.int64] | None = None
        self._comparison: tuple[Any, str] | None = None  # its store and key, until the write
        self._agrees_with_ranks = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, ()  # a copy of the criterion is not in the original's loop

    def note_call(self) -> object | None:
        """A call that needs no tracked index, such as an evaluation, still lets its loop go on.

        Returns an object that stands for the tracked batch, if there is one.
        """
        if _compat.is_dynamo_compiling() or (epoch := self._epoch()) is None:
            return None
        epoch.is_batch_seen = True
        return epoch.samples

    def index_for(self, shape: tuple[int, ...], record: bool) -> Tensor:
        """The sample numbers for a training call that came without them."""
        if _compat.is_plain_eager():
            return self._use_batch(shape, record)
        if torch.compiler.is_compiling():
            _compat.graph_break(f"To compile SoftTargetLoss whole, {_USE_INDEX}.")
        if _compat.is_traced_without_guards():
            raise RuntimeError(
                f"a traced graph would record every batch under this batch's samples: {_USE_INDEX}"
            )
        return self._use_batch_outside_graphs(shape, record)

    def note_recorded(self) -> None:
        """The tracked batch is in the table. Until then, a call that failed may be tried again."""
        self._is_recorded = True
        if self._comparison is not None:
            self.end_comparison()

    def forget_samples(self) -> None:
        """The table has been renumbered, so the next data set need not be the last one."""
        self._positions = None

    def follow(self, epoch: "_Epoch") -> None:
        """The next calls are about the batch that ``epoch`` has just drawn."""
        self._epoch, self._is_recorded, self.has_followed = weakref.ref(epoch), False, True

    def check_draw(self, drawing: "_Epoch", is_training: bool) -> None:
        """Refuse to pass over an unused batch; in evaluation, refuse only a later training call."""
        last = self._epoch()
        if last is None or last.samples is None or last.is_batch_used:
            return
        last.is_in_step = drawing.is_in_step = False
        if is_training and not last.is_batch_seen:
            last.samples = None  # a traceback may keep that loop's iterator alive
            raise RuntimeError(_UNUSED_BATCH)

    def is_following(self, epoch: "_Epoch") -> bool:
        return self._epoch() is epoch

    def check_same_samples(self, dataset: Any, criterion: Criterion) -> None:
        """Two splits both count from zero, so they must not share a table."""
        known, positions = self._positions, whole_dataset(dataset)[1]
        if known is not None and np.array_equal(known, positions):
            return
        if known is not None and criterion.visits.any():
            raise ValueError(
                f"this tracked loader's {len(positions)} samples are not the {len(known)} that the "
                "table holds, and would be recorded under their numbers. Call criterion.reset() to "
                "start again, or criterion.reindex() if the data set has changed. To train on "
                f"parts of one data set, {_USE_INDEX}"
            )
        self._positions, self._agrees_with_ranks = positions, False

    def check_same_on_all_ranks(self, loader: DataLoader[Any], criterion: Criterion) -> None:
        """Before a first write to a shared table, compare the data set with the first rank's here.

        They meet in the group's store, where no rank waits, since some may not track at all. The
        write is a collective, so an error on a later rank still stops it on all of them.
        """
        if self._agrees_with_ranks or not _shares_table(criterion):
            return
        group: Any = criterion.process_group or dist.group.WORLD
        # Ranks agree on the number of the coming call, whichever criteria each has tracked.
        # The store may outlive a job that torchrun restarts.
        call = count_calls(group)
        key = f"softtarget/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{call}"
        store, ours = group.get_group_store(), _describe_data(loader) | {"rank": dist.get_rank()}
        first = json.loads(store.compare_set(key, "", json.dumps(ours)))
        if not _is_same_data(ours, first):
            raise ValueError(
                f"ranks {first['rank']} and {ours['rank']} track different data sets. Each numbers "
                "its own from zero, so they would overwrite each other's averages. Give every rank "
                "the same data set, split with the same seed, and a sampler that divides it or, "
                f"before sharding, {_USE_INDEX}"
            )
        self._comparison = store, key

    @_compat.never_compiled
    def end_comparison(self) -> None:
        """The write is done, so no rank has objected. A later group may get the same store."""
        if self._comparison is not None:
            store, key = self._comparison
            store.set(key, "")
            self._comparison, self._agrees_with_ranks = None, True

    def _use_batch(self, shape: tuple[int, ...], record: bool) -> Tensor:
        epoch = self._epoch()
        if epoch is None or epoch.samples is None:
            raise ValueError(_NO_INDEX)
        (numbers, are_rows_changed, _), criterion = epoch.samples, epoch.criteria[self]
        if not epoch.is_in_step or epoch.thread != threading.get_ident():
            epoch.samples = None
            raise RuntimeError(
                "the tracked loader ran ahead of the loss (a batch went by with no training call, "
                f"or another thread drew it), so this call's samples are unknown: {_USE_INDEX} "
                f"or, for a prefetcher, {_TRACK_PREFETCHER}"
            )
        if record and self._is_recorded:
            raise RuntimeError(
                "this tracked batch is already recorded. For another pass over it, use "
                "record=False; for mixup or CutMix, mix criterion.targets(y) and fill the table "
                f"with refresh(); for other samples, {_USE_INDEX}"
            )
        epoch.is_batch_used = True
        if self not in epoch.used_by:
            self.check_same_samples(epoch.data_loader.dataset, criterion)
            epoch.used_by.add(self)
        if shape != numbers.shape:
            raise ValueError(
                f"the tracked batch has samples of shape {list(numbers.shape)} and this call has "
                f"rows of shape {list(shape)}. A collate_fn must keep one row for each item "
                "that it does not filter out. To drop, repeat, split, join or reshape rows, "
                f"{_USE_INDEX}"
            )
        if are_rows_changed:
            raise ValueError(ROWS_CHANGED)
        if record and epoch.is_distributed and not self._agrees_with_ranks:
            self.check_same_on_all_ranks(epoch.data_loader, criterion)
        return torch.from_numpy(numbers)

    @_compat.never_compiled
    def _use_batch_outside_graphs(self, shape: tuple[int, ...], record: bool) -> Tensor:
        refuse_recomputation()
        return self._use_batch(shape, record)


class _Epoch:
    """One loop over a tracked loader, and the batch that it is at. Its criteria all share it."""

    def __init__(self, loader: "Tracked") -> None:
        source = _data_loader_of(loader)
        # Options can be assigned, and a process group started, after track().
        _check_trackable(source, loader._criterion)
        self.data_loader = source
        self.is_distributed = dist.is_available() and dist.is_initialized()
        self.criteria = {tracker: criterion for criterion, tracker in _trackers_of(loader).items()}
        self.used_by: set[Tracker] = set()
        self.is_in_step = True  # no batch has been passed over unused
        # The current batch, and the thread that drew it.
        self.samples: _Samples | None = None
        self.thread = 0
        self.is_batch_seen = False  # by a call of any kind, such as an evaluation
        self.is_batch_used = False  # by a call that took its sample numbers
        self._loader = loader
        self._queue: deque[_Samples] = deque()  # of batches that have not reached the loop yet
        self._longest_queue = 0
        start = _NumberedIterator if source is loader else _prefetched_batches
        self._batches = start(loader, self._queue)

    def __iter__(self) -> "_Epoch":
        return self

    def __len__(self) -> int:
        return len(cast(Any, self._loader))

    def __next__(self) -> Any:
        drawn = self.draw()
        is_training = torch.is_grad_enabled() and all(c.training for c in self.criteria.values())
        for tracker in self.criteria:
            # A loop that has trained may skip its short last batch. One that has not could be a
            # prefetcher that reads from a single batch into the next epoch.
            if drawn is not None or (not self.used_by and tracker.is_following(self)):
                tracker.check_draw(self, is_training)
        if drawn is None:
            self.samples = None
            raise StopIteration
        batch, self.samples = drawn
        self.thread, self.is_batch_seen = threading.get_ident(), False
        self.is_batch_used = not self.samples.numbers.size  # a loop may skip a batch of nothing
        for tracker in self.criteria:
            tracker.follow(self)
        return batch

    def draw(self) -> tuple[Any, _Samples] | None:
        """The next batch, or None at the end. The nth that a prefetcher yields is its nth draw."""
        batch, queue, lookahead = next(self._batches, _END), self._queue, self._loader._lookahead
        if batch is _END:
            if queue:
                raise _out_of_step(f"drew {len(queue)} batch(es) that it never yielded")
            return None
        if not queue:
            raise _out_of_step("yielded a batch that it did not draw in this loop")
        samples = queue.popleft()
        if len(queue) > lookahead:
            raise RuntimeError(
                f"track() was given lookahead={lookahead}, but the prefetcher is {len(queue)} "
                f"batches ahead. Raise lookahead or, if it drops or joins batches, {_USE_INDEX}"
            )
        if queue:
            self._check_order(batch, samples)
        return batch, samples

    def _check_order(self, batch: Any, samples: _Samples) -> None:
        """A lookahead with room to spare would hide a batch that the prefetcher left behind."""
        # Such a batch lengthens the queue, and only then is it worth waiting for a GPU.
        waits = len(self._queue) > self._longest_queue
        self._longest_queue = max(self._longest_queue, len(self._queue))
        fields = [f for f in integer_vectors(batch) if f.is_cpu or (waits and not f.is_meta)]

        def is_from(drawn: _Samples) -> bool:
            return any(_are_same_labels(f, labels) for f in fields for labels in drawn.labels)

        later = self._queue.copy()  # the prefetcher's thread may be adding to it
        if not is_from(samples) and any(map(is_from, later)):
            raise _out_of_step("yielded a batch before one that it drew earlier")


def _are_same_labels(yielded: Tensor, drawn: Tensor) -> bool:
    if yielded is drawn or len(yielded) < _TELLING_ROWS or not drawn.is_cpu:
        return yielded is drawn
    values = drawn.tolist()
    return len(set(values)) > 1 and yielded.tolist() == values


def _out_of_step(what: str) -> RuntimeError:
    return RuntimeError(
        f"the tracked prefetcher {what}. It must start its DataLoader in __iter__ and yield each "
        f"batch once, in order; otherwise {_USE_INDEX}"
    )


# The loaders. Each is a copy of the user's in a subclass of its class, which keeps its methods.


class _LoaderCopy:
    _bases: tuple[type, type]  # our class, and the user's

    def __reduce__(self) -> tuple[Any, ...]:
        # The subclass cannot be imported by name, and workers cannot be pickled.
        return _new_copy, self._bases, self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(_copy_as(self._bases[0], self)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Tracked(_LoaderCopy):
    """What :func:`track` returns."""

    _criterion: Criterion  # the last one to track it
    _trackers: Mapping[Criterion, Tracker | None]
    _lookahead: int
    _source_name: str | None  # the attribute in which a prefetcher holds its DataLoader

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "a loader from criterion.track() cannot be rebuilt, as frameworks do to change its "
            f"sampler: track the rebuilt loader, or {_USE_INDEX}"
        )

    def __iter__(self) -> Any:
        return _Epoch(self)

    def __getstate__(self) -> dict[str, Any]:
        # A copied criterion makes itself a new tracker.
        return super().__getstate__() | {"_trackers": dict.fromkeys(self._trackers)}


class _PrefetchedLoader(_LoaderCopy):
    """Takes the place of the DataLoader in a tracked prefetcher."""

    _samples_queue: deque[_Samples]  # that of the epoch that started last

    def __iter__(self) -> Any:
        return _NumberedIterator(self, getattr(self, "_samples_queue", deque(maxlen=0)))


def _data_loader_of(loader: Tracked) -> Any:
    if loader._source_name is None:
        return loader
    source = vars(loader)[loader._source_name]
    if not isinstance(source, _PrefetchedLoader):
        raise TypeError(
            f"the tracked prefetcher's {loader._source_name!r} has been replaced: "
            "pass the prefetcher to criterion.track() again"
        )
    return source


def _prefetched_batches(prefetcher: Any, queue: deque[_Samples]) -> Iterator[Any]:
    _data_loader_of(prefetcher)._samples_queue = queue
    batches = prefetcher._bases[1].__iter__(prefetcher)
    # Not a for loop, which would call iter() again on a prefetcher that is its own iterator.
    while (batch := next(batches, _END)) is not _END:
        yield batch


def _trackers_of(loader: Any) -> dict[Criterion, Tracker]:
    if not isinstance(loader, Tracked):
        return {}
    if None in loader._trackers.values():  # a copy, whose criteria hand over their new trackers
        criteria, loader._trackers = list(loader._trackers), {}
        for criterion in criteria:
            loader._trackers = criterion.track(loader)._trackers
    return cast(dict[Criterion, Tracker], dict(loader._trackers))


def _copy_as(front: type, loader: Any) -> Any:
    """A shallow copy of ``loader`` with no workers, in which ``front``'s methods come first."""
    copied = _new_copy(front, _original_class(loader))
    vars(copied).update(vars(loader))
    if issubclass(type(copied), DataLoader):
        _compat.set_persistent_iterator(copied, None)
    return copied


def _new_copy(front: type, original: type) -> Any:
    return object.__new__(_subclass(front, original))


@functools.cache
def _subclass(front: type, original: type) -> type:
    return type(f"Tracked{original.__name__}", (front, original), {"_bases": (front, original)})


def _original_class(loader: Any) -> type:
    return loader._bases[1] if isinstance(loader, _LoaderCopy) else type(loader)


def _is_data_loader(loader: Any) -> bool:
    return _compat.iterates_as_data_loader(_original_class(loader))


def _find_source_name(prefetcher: Any) -> str | None:
    """The name under which ``prefetcher`` holds its one ``DataLoader``, if it does."""
    attributes = getattr(prefetcher, "__dict__", {})
    names = [name for name, value in attributes.items() if _is_data_loader(value)]
    return names[0] if len(names) == 1 and hasattr(prefetcher, "__iter__") else None


# Whether a position in the loader's data set can serve as a row of the table.


def _check_trackable(loader: DataLoader[Any], criterion: Criterion) -> None:
    dataset: Any = loader.dataset
    if not is_map_style(dataset):
        raise TypeError(
            f"track() takes a map-style data set with a length, got {type(dataset).__name__}. "
            "Have it yield its own sample numbers, as IndexedDataset does, and call "
            "criterion(input, target, index)"
        )
    num_samples = criterion.num_samples
    if len(dataset) > num_samples:
        raise ValueError(
            f"the loader's data set has {len(dataset)} samples, but num_samples={num_samples}: "
            f"build the criterion with num_samples={len(dataset)}, or call criterion.reindex() if "
            f"the data set has grown. To number the samples of a smaller data set, {_USE_INDEX}"
        )
    sampler = _sampler_of(loader)
    may_be_shard = len(dataset) < num_samples and not isinstance(sampler, DistributedSampler)
    if may_be_shard and _shares_table(criterion):
        raise ValueError(
            f"this rank's data set has {len(dataset)} of num_samples={num_samples} samples, so it "
            "may be a shard, and every rank would number its shard from zero. Give each rank the "
            f"whole data set and a sampler or, before sharding, {_USE_INDEX}"
        )


def _describe_data(loader: DataLoader[Any]) -> dict[str, Any]:
    """What tells two ranks' data sets apart. Items are read only if the sampler reads them all."""
    positions, sampler = whole_dataset(loader.dataset)[1], _sampler_of(loader)
    is_divided = isinstance(sampler, DistributedSampler)
    reads_all = not is_divided and 0 < operator.length_hint(sampler) == len(positions)
    takes_single_keys = loader.batch_sampler is not None
    labels = inspect_dataset(loader, _some_labels) if reads_all and takes_single_keys else []
    return {"positions": zlib.crc32(positions.tobytes()), "labels": labels}


def _some_labels(dataset: Any) -> list[list[int] | None]:
    """The integer fields of a few items. None for their positions, and for any drawn at random."""
    keys = np.unique(np.linspace(0, len(dataset) - 1, _COMPARED_ITEMS).astype(int)).tolist()
    first, second = (integer_columns(fetch_items(dataset, keys)) for _ in range(2))
    return [column if column in second and column != keys else None for column in first]


def _is_same_data(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    if ours["positions"] != theirs["positions"]:
        return False
    if len(ours["labels"]) != len(theirs["labels"]):  # a rank read no items, or not all
        return True
    pairs = [pair for pair in zip(ours["labels"], theirs["labels"], strict=True) if all(pair)]
    same = [one for one, other in pairs if one == other]
    # The labels are one of the fields. Another may rightly differ, such as a rank's own seed.
    return len(same) == len(pairs) or any(len(set(column)) > 1 for column in same)


def _sampler_of(loader: DataLoader[Any]) -> Any:
    outermost = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(outermost, "sampler", outermost)


def _shares_table(criterion: Criterion) -> bool:
    if not (criterion.sync and dist.is_available() and dist.is_initialized()):
        return False
    return dist.get_world_size(criterion.process_group) > 1


# Running a DataLoader so that each batch arrives with its samples, in any order of arrival.

# For each loader, the iterator that last used its persistent workers.
_worker_users: "weakref.WeakKeyDictionary[Any, weakref.ref[_NumberedIterator]]" = (
    weakref.WeakKeyDictionary()
)


class _NumberedIterator:
    """One epoch of a DataLoader, which adds the samples of each batch to ``queue``."""

    def __init__(self, loader: Any, queue: deque[_Samples]) -> None:
        self._loader, self._queue, self._is_exhausted = loader, queue, False
        self._is_prefetched = isinstance(loader, _PrefetchedLoader)
        user = _worker_users[loader]() if loader in _worker_users else None
        if user is not None and not user._is_exhausted:
            # Restarting the persistent workers would end the outer loop's epoch.
            self._batches = iter(_numbered_copy(loader, persistent_workers=False))
            return
        numbered = _numbered_copy(loader)
        self._batches = iter(numbered)
        if self._batches is _compat.persistent_iterator(numbered):
            _compat.set_persistent_iterator(loader, self._batches)
            _worker_users[loader] = weakref.ref(self)

    def __iter__(self) -> "_NumberedIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        drawn = None if self._is_exhausted else next(self._batches, None)
        if drawn is None:
            self._is_exhausted = True
            raise StopIteration
        batch, numbers, are_rows_changed = drawn
        labels = integer_vectors(batch) if self._is_prefetched else []
        self._queue.append(_Samples(numbers, are_rows_changed, labels))
        return batch


def _numbered_copy(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    # The constructor rejects the options that it derived itself, such as both samplers.
    numbered = DataLoader.__new__(DataLoader)
    vars(numbered).update(
        vars(loader),
        dataset=_NumberedDataset(loader.dataset),
        collate_fn=functools.partial(_collate, loader.collate_fn),
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
        **changes,
    )
    return numbered


class _NumberedDataset:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, key: Any) -> tuple[Any, Any]:
        return self.dataset[key], sample_numbers(key, len(self))

    def __getitems__(self, keys: Sequence[Any]) -> tuple[Any, Any]:
        return fetch_items(self.dataset, keys), sample_numbers(keys, len(self))

    def __len__(self) -> int:
        return len(self.dataset)


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """The user's code in a worker sees the user's data set, with no wrapper."""
    info: Any = get_worker_info()
    _compat.set_worker_dataset(info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker)


def _collate(collate_fn: Collate, fetched: tuple[Any, Any]) -> tuple[Any, Any, bool]:
    """The batch, the sample numbers of its rows, and whether those are reordered or mixed."""
    items, numbers = fetched
    has_separate_items = isinstance(items, list) and numbers.shape == (len(items),)
    if collate_fn in (default_collate, default_convert) or not has_separate_items:
        batch = collate_fn(items)
        return batch, numbers.reshape(-1)[:0] if is_placeholder(batch) else numbers, False
    batch = collate_copies(collate_fn, items)
    kept = kept_positions(collate_fn, items, batch)
    return batch, numbers[kept], changes_rows(collate_fn, [items[at] for at in kept], batch)
