"""Reads each kind of data set with the teacher's columns set apart from the others.

Those columns stay in Arrow wherever the data set has them there: Python lists of draws are slow.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import torch
from datasets.formatting import format_table, get_formatter
from torch.utils.data import Dataset, IterableDataset

from ..._data.dataset import fetch_separate_items, is_map_style
from ._column import COLUMNS, DRAWS_COLUMN, INFO_COLUMN, Integers, lengths_of, offsets_of, to_table
from ._numbering import keeping_random_state

Columns = Collection[str] | None  # those to keep, or None for all


_TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask")


class Items(NamedTuple):
    inputs: list[Any]  # what the user's collator sees
    teacher: pa.Table  # has the teacher's columns
    numbers: Sequence[int | None]  # None in a stream

    def one(self, at: int) -> "Items":
        return Items([self.inputs[at]], self.teacher.slice(at, 1), [self.numbers[at]])


class Reader:
    """Turns what a loader takes from ``loader_dataset`` into ``Items``.

    With ``as_arrays``, tokens that are stored in Arrow come as NumPy arrays in place of lists.
    """

    def __init__(self, dataset: Any, keep: Columns, as_arrays: bool) -> None:
        self._keep, self._format = keep, format_of(dataset)
        self._as_arrays = as_arrays and self._format["type"] is None
        if isinstance(dataset, datasets.Dataset) or is_arrow_stream(dataset):
            options = self._format["format_kwargs"] | {"features": dataset.features}
            self._formatter = get_formatter(self._format["type"], **options)
            dataset = dataset.with_format("arrow")
        # A stream is not wrapped, or Accelerate could not divide its files between the ranks.
        self.loader_dataset = _NumberedDataset(dataset) if is_map_style(dataset) else dataset

    def __call__(self, loaded: Sequence[Any]) -> Items:
        numbers: Sequence[int | None] = [None] * len(loaded)
        if isinstance(loaded[0], _Numbered):
            loaded, numbers = zip(*loaded, strict=True)
        if not isinstance(loaded[0], pa.Table):
            table = to_table([item if isinstance(item, Mapping) else {} for item in loaded])
            return Items([_inputs(item, self._keep) for item in loaded], table, numbers)
        table = pa.concat_tables(loaded, promote_options="permissive")
        check_columns(table.column_names)  # a stream's files may differ
        return Items(self._formatted(table), table, numbers)

    def at(self, numbers: Sequence[int]) -> Items:
        return self(self.loader_dataset.__getitems__(numbers))

    def first(self, count: int) -> Iterator[Items]:
        return (self([item]) for item in itertools.islice(_each(self.loader_dataset), count))

    def _formatted(self, table: pa.Table) -> list[dict[str, Any]]:
        """The inputs, as the data set would give them."""
        names, columns = _kept(table.column_names, self._keep), {}
        if self._as_arrays:
            columns = {
                name: _arrays(table[name].combine_chunks())
                for name in names
                if name in _TOKEN_COLUMNS and _is_tokens(table[name])
            }
        if others := [name for name in names if name not in columns]:
            shown = self._format["columns"] and [n for n in others if n in self._format["columns"]]
            options = self._formatter, shown, self._format["output_all_columns"]
            columns |= format_table(table.select(others), slice(None), *options)
        return [{name: each[at] for name, each in columns.items()} for at in range(len(table))]


def has_draws(dataset: Any) -> bool:
    """Whether it has either of the teacher's columns. A stream of unknown columns is opened."""
    return dataset is not None and bool(_teachers(column_names(dataset)))


def without_draws(dataset: Any) -> Any:
    """``dataset``, or each of a dict of them, without the teacher's columns."""
    if isinstance(dataset, dict):
        return type(dataset)({name: without_draws(each) for name, each in dataset.items()})
    is_datasets = isinstance(dataset, datasets.Dataset | datasets.IterableDataset)
    if isinstance(dataset, IterableDataset) and not is_datasets:
        kind = _SizedStreamWithoutDraws if isinstance(dataset, Sized) else _StreamWithoutDraws
        return kind(dataset)  # opening it to look could use it up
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


def is_empty(item: Any) -> bool:
    """As a placeholder for what could not be read is."""
    return item is None or (isinstance(item, Mapping) and all(v is None for v in item.values()))


def is_arrow_stream(dataset: Any) -> bool:
    """Whether it can yield tables without making Python objects first."""
    return isinstance(dataset, datasets.IterableDataset) and bool(dataset._ex_iterable.iter_arrow)


def format_of(dataset: Any) -> dict[str, Any]:
    """As ``Dataset.format``, for any data set."""
    if isinstance(dataset, datasets.Dataset):
        return dict(dataset.format)
    is_formatted = isinstance(dataset, datasets.IterableDataset) and dataset._formatting
    kind = dataset._formatting.format_type if is_formatted else None
    return {"type": kind, "format_kwargs": {}, "columns": None, "output_all_columns": False}


class _Numbered(NamedTuple):
    item: Any  # a table of one row, if the data set is Arrow
    number: int


class _NumberedDataset(Dataset[_Numbered]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, number: int) -> _Numbered:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[_Numbered]:
        if isinstance(self.dataset, datasets.Dataset):
            table = self.dataset[numbers]
            items = [table.slice(at, 1) for at in range(len(table))]
        else:
            reason = "draws cannot be matched to a batch that is already collated or filtered"
            items = fetch_separate_items(self.dataset, numbers, reason)
        return list(map(_Numbered, items, numbers))

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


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


class _SizedStreamWithoutDraws(_StreamWithoutDraws):
    def __len__(self) -> int:
        return len(self.dataset)


def _is_tokens(column: pa.ChunkedArray) -> bool:
    is_list = isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and pa.types.is_integer(column.type.value_type) and not column.null_count


def _arrays(lists: pa.Array) -> list[Integers]:
    values = lists.flatten().to_numpy().astype(np.int64)  # as torch.tensor would make of a list
    return [values[a:b] for a, b in itertools.pairwise(offsets_of(lengths_of(lists)).tolist())]


def _each(dataset: Any) -> Iterator[Any]:
    return (dataset[n] for n in range(len(dataset))) if is_map_style(dataset) else iter(dataset)


def _inputs(item: Any, keep: Columns) -> Any:
    return {name: item[name] for name in _kept(item, keep)} if isinstance(item, Mapping) else item


def _kept(names: Collection[str], keep: Columns) -> list[str]:
    return [name for name in names if name not in COLUMNS and (keep is None or name in keep)]


def _teachers(names: Collection[str]) -> list[str]:
    return [name for name in COLUMNS if name in names]
