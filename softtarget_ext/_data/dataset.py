"""Gives the items of a data set their sample numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, Subset

from .forwarding import DatasetWrapper
from .items import with_index

_NEEDS_SEPARATE_ITEMS = (
    "IndexedDataset cannot number a filtered batch, and a collated one needs criterion.track()"
)


class IndexedDataset(DatasetWrapper):
    """A map-style data set whose items also carry their sample number::

        for x, y, index in DataLoader(IndexedDataset(train_set), batch_size=64, shuffle=True):
            criterion(model(x), y, index).backward()

    Tuples and lists gain the number last, named tuples as a last field ``index``, and dicts under
    the key ``"index"``. Any other item becomes ``(item, index)``.

    Attributes are read, assigned and deleted on the wrapped data set, so ``wrapped.transform = t``
    and ``wrapped.set_epoch(e)`` take effect.

    A sample's number is its position in ``dataset``, so wrap after splitting and concatenating.
    A ``Subset`` taken afterwards keeps the numbers of the whole set, and two wrapped sets both
    count from zero.

    Attributes:
        dataset: The wrapped data set.
    """

    def __init__(self, dataset: Any) -> None:
        if not is_map_style(dataset):
            raise TypeError(
                "dataset must be map-style, with __getitem__ and __len__, got "
                f"{type(dataset).__name__}; a stream must yield its own sample numbers, "
                "for criterion(input, target, index)"
            )
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: Any) -> Any:
        numbers = sample_numbers(key, len(self))
        index = torch.from_numpy(numbers) if numbers.ndim else int(numbers)
        return with_index(self.dataset[key], index)

    def __getitems__(self, keys: Sequence[Any]) -> list[Any]:
        if _overrides_only_getitem(type(self)):
            return [self[key] for key in keys]
        numbers = sample_numbers(keys, len(self)).tolist()
        items = fetch_separate_items(self.dataset, keys, _NEEDS_SEPARATE_ITEMS)
        return [with_index(item, index) for item, index in zip(items, numbers, strict=True)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dataset!r:.200})"


def _overrides_only_getitem(cls: type) -> bool:
    """A ``DataLoader`` prefers the inherited ``__getitems__``, which would skip the override."""
    nearest = next(c for c in cls.__mro__ if {"__getitem__", "__getitems__"} & vars(c).keys())
    return "__getitems__" not in vars(nearest)


def is_map_style(dataset: Any) -> bool:
    has_methods = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return has_methods and not isinstance(dataset, IterableDataset)


def sample_numbers(keys: Any, length: int) -> NDArray[np.int64]:
    """The positions that one key, or a batch of keys, selects."""
    numbers = np.asarray(range(length)[keys] if isinstance(keys, slice) else keys)
    if numbers.size and numbers.dtype.kind not in "iu":
        raise TypeError(
            f"samples are numbered by position, so keys must be integers, got {keys!r:.80}; "
            "give IndexedDataset or track() a data set and a sampler that count from zero"
        )
    numbers = numbers.astype(np.int64)
    return np.where(numbers < 0, numbers + length, numbers)


def fetch_items(dataset: Any, keys: Sequence[Any]) -> Any:
    """The items of one batch, fetched as a ``DataLoader`` fetches them."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(keys)
    return [dataset[key] for key in keys]


def fetch_separate_items(dataset: Any, keys: Sequence[Any], reason: str) -> Any:
    """The same, for a caller that needs one item for each key. An error gives its ``reason``."""
    items = fetch_items(dataset, keys)
    if isinstance(items, Mapping) or len(items) != len(keys):
        raise TypeError(
            f"{type(dataset).__name__}.__getitems__ must return one item for each of its "
            f"{len(keys)} keys, got a {type(items).__name__} of {len(items)}: {reason}"
        )
    return items


def whole_dataset(dataset: Any) -> tuple[Any, NDArray[np.int64]]:
    """The data set under any ``Subset``, and the positions there of the samples of ``dataset``."""
    if not isinstance(dataset, Subset):
        return dataset, np.arange(len(dataset))
    whole, positions = whole_dataset(dataset.dataset)
    return whole, positions[sample_numbers(dataset.indices, len(positions))]
