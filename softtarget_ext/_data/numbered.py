"""Runs a ``DataLoader`` so that each batch arrives with its sample numbers.

The numbers pass through the workers with the batch, so the order of arrival does not matter.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, default_collate, default_convert, get_worker_info

from .. import _compat
from .collation import integer_columns, mixes_labels, reorders_labels
from .dataset import fetch_items, sample_numbers


class Samples(NamedTuple):
    """What is known about the rows of a batch."""

    numbers: NDArray[np.int64]  # a tensor would cost a block of shared memory, and be pinned
    are_rows_changed: bool  # the collate_fn seems to have reordered or mixed them


NumberedBatches = Iterator[tuple[Any, Samples]]

# For each loader, the iterator that last used its persistent workers.
_worker_users: "weakref.WeakKeyDictionary[Any, weakref.ref[NumberedIterator]]" = (
    weakref.WeakKeyDictionary()
)


class NumberedIterator:
    """One epoch of ``loader``, as ``(batch, samples)``."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._is_exhausted = False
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

    def __iter__(self) -> "NumberedIterator":
        return self

    def __next__(self) -> tuple[Any, Samples]:
        drawn = None if self._is_exhausted else next(self._batches, None)
        if drawn is None:
            self._is_exhausted = True
            raise StopIteration
        batch, numbers, are_rows_changed = drawn
        return batch, Samples(numbers, are_rows_changed)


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


def _collate(collate_fn: Callable[[Any], Any], fetched: tuple[Any, Any]) -> tuple[Any, Any, bool]:
    items, numbers = fetched
    if collate_fn in (default_collate, default_convert) or numbers.ndim == 0:
        return collate_fn(items), numbers, False
    columns = integer_columns(items)  # first, since collate_fn may sort the list in place
    batch = collate_fn(items)
    return batch, numbers, reorders_labels(columns, batch) or mixes_labels(columns, batch)
