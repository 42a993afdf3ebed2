"""Finds out what a ``collate_fn`` did with a batch's items: which it dropped, moved or mixed.

The labels before and after it raise a suspicion at little cost. That is then settled by collating
an item with no other beside it, so a function that only edits each row is never refused.
"""

import contextlib
import copy
import functools
import random
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from .dataset import is_placeholder

Collate = Callable[[Any], Any]
_Result = TypeVar("_Result")

ROWS_CHANGED = """\
the loader's collate_fn reorders or mixes rows, so they would be matched with the wrong samples.
  - To reorder rows, wrap the data set in IndexedDataset and reorder the index with them.
  - For mixup or CutMix, collate without mixing, mix criterion.targets(y) in the loop, and fill \
the table with refresh() from unmixed images."""

_MAX_FIELDS = 16  # a longer list is data, such as token ids
_TRIES = 8  # to see whether a collate_fn draws random numbers for a field


def collate_copies(collate_fn: Collate, items: list[Any]) -> Any:
    """The batch of ``items``, which stay as they are even if ``collate_fn`` sorts or pops."""
    return collate_fn([copy.copy(i) if isinstance(i, dict | UserDict | list) else i for i in items])


def kept_positions(collate_fn: Collate, items: list[Any], batch: Any) -> list[int]:
    """The items that have a row in ``batch``; all of them, unless that can be told."""
    everything, counts = list(range(len(items))), row_counts(batch)
    readable = [at for at, item in enumerate(items) if not is_placeholder(item)]
    if not counts or len(readable) in counts:
        return readable
    if len(items) in counts:
        return everything
    kept = [at for at in everything if row_counts(_collate_alone(collate_fn, items[at])) != {0}]
    return kept if len(kept) in counts else everything


def changes_rows(collate_fn: Collate, items: list[Any], batch: Any) -> bool:
    """Whether a row of ``batch`` holds something of another item than the one at its position."""
    rows = [at for at, item in enumerate(items) if not is_placeholder(item)]
    is_refilled = len(rows) < len(items)  # something has taken the placeholders' rows
    columns = integer_columns([items[row] for row in rows])
    fields = {
        at: field
        for at, field in enumerate(_fields(batch))
        # Reading a tensor on a GPU would synchronise.
        if isinstance(field, Tensor) and field.is_cpu and field.shape[:1] == (len(items),)
    }
    vectors = {at: f[rows].tolist() for at, f in fields.items() if _is_integer_vector(f)}
    inputs = [at for at, field in fields.items() if field.dim() > 1]

    def is_own(row: int, at: int) -> bool | None:
        """Whether the row is what its item gives alone. None if that cannot be told."""
        own = _row_alone(collate_fn, items[row], at, fields[at].shape[1:])
        return None if own is None else _is_close(own, fields[at][row])

    def moves_labels(labels: list[int], at: int) -> bool:
        found = vectors[at]
        if found in columns or not (is_refilled or sorted(found) == sorted(labels)):
            return False
        moved = [(row, y) for row, y, other in zip(rows, labels, found, strict=True) if y != other]
        if not all(_row_alone(collate_fn, items[row], at, ()) == y for row, y in moved):
            return False  # the field is not the item's label
        row = moved[0][0]
        if labels in vectors.values():  # mixup's second labels, or only those of negatives
            return bool(inputs) and is_own(row, inputs[0]) is False
        return not (inputs and all(is_own(row, field) for field in inputs))  # or only label noise

    def mixes_labels(labels: list[int], at: int) -> bool:
        if labels in vectors.values() or fields[at].dim() != 2:
            return False
        mixed = _mixed_rows(fields[at][rows] if is_refilled else fields[at], labels)
        return bool(mixed) and is_own(rows[mixed[0]], at) is False

    return any(
        moves_labels(labels, at) if at in vectors else mixes_labels(labels, at)
        for labels in columns
        for at in fields
    )


def integer_columns(items: Any) -> list[list[int]]:
    """The values of each field that is one integer in every item. The labels are among them."""
    if not isinstance(items, list):  # a batch that the data set has collated
        return []
    columns = zip(*map(_fields, items), strict=False)
    return [list(map(int, column)) for column in columns if all(map(_is_integer, column))]


def integer_vectors(batch: Any) -> list[Tensor]:
    """The fields of a batch that have one integer for each row. The labels are among them."""
    return [f for f in _fields(batch) if isinstance(f, Tensor) and _is_integer_vector(f)]


def row_counts(batch: Any) -> set[int]:
    """The lengths of a batch's fields, among which is its number of rows."""
    if is_placeholder(batch):
        return {0}
    if isinstance(batch, Tensor | np.ndarray):
        return set(batch.shape[:1])
    fields, counts, may_be_empty = _fields(batch), set[int](), True
    if isinstance(batch, list) and not any(isinstance(f, Tensor | np.ndarray) for f in fields):
        counts.add(len(batch))  # the items themselves
    for field in fields:
        if isinstance(field, tuple | list):
            counts.add(len(field))
        elif field is None or isinstance(field, Tensor | np.ndarray | Mapping):
            counts |= row_counts(field)
        else:
            may_be_empty = False  # an object of unknown length
    return counts if may_be_empty and counts == {0} else counts - {0}


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """For a look at the data, which must not change the augmentation of the batches to come."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def inspect_dataset(loader: Any, function: Callable[[Any], _Result]) -> _Result:
    """``function(dataset)``, in a worker if the loader has any, since files may open there."""
    with keeping_random_state():
        if not getattr(loader, "num_workers", 0):
            return function(loader.dataset)
        (result,) = DataLoader(
            loader.dataset,
            batch_sampler=[[0]],
            collate_fn=functools.partial(_on_workers_dataset, function),
            num_workers=1,
            worker_init_fn=getattr(loader, "worker_init_fn", None),
            multiprocessing_context=getattr(loader, "multiprocessing_context", None),
        )
    return cast(_Result, result)


def _on_workers_dataset(function: Callable[[Any], _Result], items: Any) -> _Result:
    return function(cast(Any, get_worker_info()).dataset)


def _collate_alone(collate_fn: Collate, item: Any) -> Any:
    """A batch of the item twice, since some mixers need an even count. None if it fails."""
    # A function that has filtered out every item often fails on the empty list.
    with keeping_random_state(), contextlib.suppress(Exception):
        return collate_copies(collate_fn, [item, item])
    return None


def _row_alone(collate_fn: Collate, item: Any, at: int, shape: Sequence[int]) -> Tensor | None:
    """The item's row in field ``at``, if it has that shape, and chance has no part in it."""
    rows: list[Tensor] = []
    with keeping_random_state(), contextlib.suppress(Exception):
        for _ in range(_TRIES):
            field = _fields(collate_copies(collate_fn, [item, item]))[at]
            rows += [row for row in field if row.shape == shape]
            if not all(_is_close(rows[0], row) for row in rows[-2:]):
                return None
    return rows[0] if rows else None


def _mixed_rows(field: Tensor, labels: list[int]) -> list[int]:
    """If ``field`` holds probabilities of the batch's labels, the rows with another row's."""
    if not field.is_floating_point() or min(labels) < 0 or max(labels) >= field.shape[1]:
        return []
    if field.min() < 0 or (field.sum(1) - 1).abs().max() > 1e-2:
        return []
    has_mass = field > field.min() + 1e-6  # above the level of label smoothing
    is_own = torch.tensor(labels)[:, None] == torch.arange(field.shape[1])
    if (has_mass & ~is_own.any(0)).any():
        return []
    return (has_mass & ~is_own).any(1).nonzero()[:, 0].tolist()


def _fields(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value) if len(value) <= _MAX_FIELDS else []
    return list((value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values())


def _is_close(first: Tensor, second: Tensor) -> bool:
    # Mixing a row with itself may round it, and an 8-bit image by a whole step.
    error = 1 if first.dtype is torch.uint8 and first.dim() else 1e-5
    return torch.allclose(first.double(), second.double(), atol=error)


def _is_integer_vector(field: Tensor) -> bool:
    return field.dim() == 1 and not (field.is_floating_point() or field.is_complex())


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_inexact = value.is_floating_point() or value.is_complex()
        return value.dim() == 0 and value.is_cpu and not is_inexact
    return isinstance(value, int | np.integer) and abs(int(value)) < 2**63
