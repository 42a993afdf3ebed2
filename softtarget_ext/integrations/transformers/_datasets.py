"""Reads each kind of data set with the teacher's columns set apart from the others.

Those columns stay in Arrow wherever the data set has them there: Python lists of draws are slow.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import datasets
import pyarrow as pa
import torch
from datasets.formatting import get_formatter
from torch.utils.data import Dataset, IterableDataset

from ..._data.dataset import fetch_separate_items, is_map_style
from ._column import COLUMNS, DRAWS_COLUMN, INFO_COLUMN, to_table
from ._numbering import keeping_random_state

Columns = Collection[str] | None  # those to keep, or None for all


class Item(NamedTuple):
    inputs: Any  # what the user's collator sees
    teacher: Any  # has the teacher's columns: a table of one row, or the item as it came
    number: int | None  # None in a stream


class Items(Dataset[Item]):
    """A map-style training set as the loader reads it. The user's is under ``dataset``."""

    def __init__(self, dataset: Any, keep: Columns) -> None:
        self.dataset, self._keep = dataset, keep
        if isinstance(dataset, datasets.Dataset):
            self._inputs = dataset.select_columns(_kept(dataset.column_names, keep))
            self._tables = dataset.select_columns(_teachers(dataset.column_names))
            self._tables.set_format("arrow")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, number: int) -> Item:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Item]:
        if not isinstance(self.dataset, datasets.Dataset):
            reason = "draws cannot be matched to a batch that is already collated or filtered"
            teachers = fetch_separate_items(self.dataset, numbers, reason)
            inputs = [_inputs(item, self._keep) for item in teachers]
        else:
            table = self._tables[numbers]
            teachers = [table.slice(at, 1) for at in range(len(numbers))]
            has_inputs = self._inputs.column_names
            inputs = self._inputs.__getitems__(numbers) if has_inputs else [{} for _ in numbers]
        return list(map(Item, inputs, teachers, numbers))

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


class Reader:
    """Turns what the loader reads from ``loader_dataset`` into ``Item``."""

    def __init__(self, dataset: Any, keep: Columns) -> None:
        self._keep = keep
        # A stream is not wrapped, or Accelerate could not divide its files between the ranks.
        self.loader_dataset = Items(dataset, keep) if is_map_style(dataset) else dataset
        if is_arrow_stream(dataset):
            self._formatter = get_formatter(format_type(dataset), features=dataset.features)
            self.loader_dataset = dataset.with_format("arrow")

    def __call__(self, loaded: Any) -> Item:
        if isinstance(loaded, Item):
            return loaded
        if not isinstance(loaded, pa.Table):
            return Item(_inputs(loaded, self._keep), loaded, None)
        names = loaded.column_names
        inputs = self._formatter.format_row(loaded.select(_kept(names, self._keep)))
        return Item(inputs, loaded.select(_teachers(names)), None)

    def first(self, count: int) -> list[Item]:
        return list(map(self, itertools.islice(_each(self.loader_dataset), count)))


def has_draws(dataset: Any) -> bool:
    """Whether it has either of the teacher's columns. A stream of unknown columns is opened."""
    return dataset is not None and bool(_teachers(column_names(dataset)))


def without_draws(dataset: Any) -> Any:
    """``dataset``, or each of a dict of them, without the teacher's columns."""
    if isinstance(dataset, dict):
        return type(dataset)({name: without_draws(each) for name, each in dataset.items()})
    is_datasets = isinstance(dataset, datasets.Dataset | datasets.IterableDataset)
    if isinstance(dataset, IterableDataset) and not is_datasets:
        return _StreamWithoutDraws(dataset)  # opening it to look could use it up
    if not has_draws(dataset):
        return dataset
    if is_datasets:
        return dataset.select_columns(_kept(column_names(dataset), None))
    return _ItemsWithoutDraws(dataset)


def column_names(dataset: Any) -> list[str]:
    if isinstance(dataset, list | tuple):
        return list({name: 0 for item in dataset if isinstance(item, Mapping) for name in item})
    if isinstance(dataset, datasets.Dataset | datasets.IterableDataset) and dataset.column_names:
        return list(dataset.column_names)
    with keeping_random_state(torch.device("cpu")):
        first = next((item for item in _each(dataset) if not is_empty(item)), None)
    if isinstance(first, pa.Table):
        return list(first.column_names)
    return list(first) if isinstance(first, Mapping) else []


def check_columns(names: Collection[str]) -> None:
    if DRAWS_COLUMN not in names:
        found = f"{INFO_COLUMN!r} but " if INFO_COLUMN in names else ""
        raise ValueError(
            f"the training set has {found}no {DRAWS_COLUMN!r}, so there is nothing to distil "
            "from: keep both of the columns that add_teacher_draws adds"
        )


def teacher_table(items: Sequence[Item]) -> pa.Table:
    teachers = [item.teacher for item in items]
    if isinstance(teachers[0], pa.Table):
        return pa.concat_tables(teachers, promote_options="permissive")
    return to_table([each if isinstance(each, Mapping) else {} for each in teachers])


def is_empty(item: Any) -> bool:
    """As a placeholder for what could not be read is."""
    return all(each is None for each in (item.values() if isinstance(item, Mapping) else [item]))


def is_arrow_stream(dataset: Any) -> bool:
    """Whether it can yield tables without making Python objects first."""
    return isinstance(dataset, datasets.IterableDataset) and bool(dataset._ex_iterable.iter_arrow)


def format_type(dataset: Any) -> Any:
    if isinstance(dataset, datasets.Dataset):
        return dataset.format["type"]
    return dataset._formatting and dataset._formatting.format_type


class _ItemsWithoutDraws(Dataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, number: int) -> Any:
        return _inputs(self.dataset[number], None)


class _StreamWithoutDraws(IterableDataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return (_inputs(item, None) for item in self.dataset)


def _each(dataset: Any) -> Iterator[Any]:
    return (dataset[n] for n in range(len(dataset))) if is_map_style(dataset) else iter(dataset)


def _inputs(item: Any, keep: Columns) -> Any:
    return {name: item[name] for name in _kept(item, keep)} if isinstance(item, Mapping) else item


def _kept(names: Collection[str], keep: Columns) -> list[str]:
    return [name for name in names if name not in COLUMNS and (keep is None or name in keep)]


def _teachers(names: Collection[str]) -> list[str]:
    return [name for name in COLUMNS if name in names]
