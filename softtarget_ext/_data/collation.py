"""Detects a ``collate_fn`` that reorders or mixes rows, by comparing labels before and after it.

The label check misses these in ``targets``, ``refresh`` and calls that do not record.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

ROWS_CHANGED = """\
the loader's collate_fn seems to reorder or mix rows: a batch's labels are not those of its items, \
in order. Rows would be matched with the wrong samples.
  - To reorder rows, wrap the data set in IndexedDataset and reorder the index with them.
  - For mixup or CutMix, collate without mixing, mix criterion.targets(y) in the loop, and fill \
the table with refresh() from unmixed images."""

_MAX_FIELDS = 16  # a longer list is data, such as token ids


def integer_columns(items: Any) -> list[list[int]]:
    """The values of each field that is one integer in every item. The labels are among them."""
    if not isinstance(items, list):
        return []
    columns = zip(*map(_fields, items), strict=False)
    return [list(map(int, column)) for column in columns if all(map(_is_integer, column))]


def reorders_labels(columns: list[list[int]], batch: Any) -> bool:
    """Whether the batch holds one of ``columns`` in another order."""
    for column in columns:
        vectors = _integer_vectors(batch, len(column))
        # Beside intact binary labels, an unrelated flag is often a permutation of them by chance.
        if column in vectors and len(set(column)) <= 2:
            continue
        if any(found not in columns and sorted(found) == sorted(column) for found in vectors):
            return True
    return False


def mixes_labels(columns: list[list[int]], batch: Any) -> bool:
    """Whether one of ``columns`` has become probabilities that hold other rows' labels."""
    return any(
        _is_mixture(field, torch.tensor(column))
        for column in columns
        if column not in _integer_vectors(batch, len(column))
        for field in _tensors(batch)
        if field.is_floating_point() and field.dim() == 2 and len(field) == len(column)
    )


def _is_mixture(target: Tensor, labels: Tensor) -> bool:
    if labels.min() < 0 or labels.max() >= target.shape[1]:
        return False
    if target.min() < 0 or (target.sum(1) - 1).abs().max() > 1e-2:
        return False
    has_mass = target > target.min() + 1e-6  # above the level of label smoothing
    is_own = labels[:, None] == torch.arange(target.shape[1])
    return bool((has_mass & ~is_own).any() and not (has_mass & ~is_own.any(0)).any())


def _integer_vectors(batch: Any, rows: int) -> list[list[int]]:
    return [t.tolist() for t in _tensors(batch) if t.shape == (rows,) and not t.is_floating_point()]


def _tensors(batch: Any) -> list[Tensor]:
    # Reading a tensor on a GPU would synchronise.
    return [field for field in _fields(batch) if isinstance(field, Tensor) and field.is_cpu]


def _fields(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value) if len(value) <= _MAX_FIELDS else []
    return list((value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values())


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_inexact = value.is_floating_point() or value.is_complex()
        return value.dim() == 0 and value.is_cpu and not is_inexact
    return isinstance(value, int | np.integer) and abs(int(value)) < 2**63
