"""Adds a sample number to an item of any form, without changing the stored item."""

import copy
import dataclasses
import functools
from collections import UserDict, namedtuple
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

# A DataLoader looks for these, and would then treat the pair as the item and lose the number.
_NOT_FORWARDED = ("_fields", "pin_memory")


def with_index(item: Any, index: int | Tensor) -> Any:
    fields = getattr(item, "_fields", ()) if isinstance(item, tuple) else ()
    if "index" in (item if isinstance(item, Mapping) else fields):
        raise ValueError(
            "the data set's items already have an 'index', which IndexedDataset would overwrite: "
            "rename it or, if it is the sample number, use the data set unwrapped"
        )
    if isinstance(item, Mapping):
        # A copy, since data sets return the dicts that they store.
        indexed = copy.copy(item) if isinstance(item, dict | UserDict) else dict(item)
        indexed["index"] = index
        return indexed
    if isinstance(item, list):
        return [*item, index]
    if isinstance(item, tuple):
        return _named_with_index(fields, (*item, index)) if fields else (*item, index)
    return _ObjectWithIndex((item, index)) if _has_attributes(item) else (item, index)


def _has_attributes(item: Any) -> bool:
    if isinstance(item, Tensor | np.ndarray):
        return False
    return hasattr(item, "__dict__") or hasattr(item, "__slots__") or dataclasses.is_dataclass(item)


class _ObjectWithIndex(tuple[Any, Any]):
    """``(item, index)`` with the item's attributes, for a ``collate_fn`` written for the item."""

    __slots__ = ()

    @property
    def index(self) -> Any:
        return getattr(self[0], "index", self[1])

    @property
    def count(self) -> Any:  # the tuple's method would hide a field of this name
        return self[0].count

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in _NOT_FORWARDED or not hasattr(self[0], name):
            raise AttributeError(
                f"IndexedDataset's pair of a {type(self[0]).__name__} and its sample number has "
                f"no attribute {name!r}"
            )
        return getattr(self[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self[0], name, value)


def _named_with_index(fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _named_type(fields)(*values)


@functools.cache
def _named_type(fields: tuple[str, ...]) -> Any:
    def reduce(item: tuple[Any, ...]) -> tuple[Any, ...]:
        return _named_with_index, (fields, tuple(item))

    def missing(item: tuple[Any, ...], name: str) -> Any:
        raise AttributeError(
            f"IndexedDataset keeps only the fields of a named tuple, {fields}, and {name!r} is not "
            "one of them; criterion.track() leaves items unchanged"
        )

    make_type: Any = namedtuple  # type checkers follow only literal field names
    named = make_type("IndexedItem", (*fields, "index"), rename=True)
    named.__reduce__ = reduce  # workers pickle their batches, and this type cannot be imported
    named.__getattr__ = missing
    return named
