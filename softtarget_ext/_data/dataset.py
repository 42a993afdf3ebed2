"""Gives the items of a data set their sample numbers."""

import copy
import dataclasses
import functools
import multiprocessing.context
import multiprocessing.util
import sys
from collections import ChainMap, UserDict, namedtuple
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, MapDataPipe, Subset, get_worker_info

_NEEDS_SEPARATE_ITEMS = (
    "IndexedDataset cannot number a filtered batch, and a collated one needs criterion.track()"
)


class IndexedDataset(Dataset[Any]):
    """A map-style data set whose items also carry their sample number::

        for x, y, index in DataLoader(IndexedDataset(train_set), batch_size=64, shuffle=True):
            criterion(model(x), y, index).backward()

    Tuples and lists gain the number last, named tuples as a last field ``index``, and dicts under
    the key ``"index"``. Any other item becomes ``(item, index)``. A placeholder for an
    unreadable item, such as ``None``, stays as it is, for the ``collate_fn`` to filter out.

    Attributes are read, assigned and deleted on the wrapped data set, so ``wrapped.transform = t``
    and ``wrapped.set_epoch(e)`` take effect. A subclass keeps as its own those that its
    constructor sets, or that the data set lacks. The wrapper of an ``ImageFolder`` is an instance
    of ``ImageFolder`` too, but inherits no behaviour. There are exceptions:

    - A ``Subset``, a data pipe, or an object that is no torch ``Dataset`` shows through only in a
      loader's worker or a spawned process. Other code would take it apart and lose the numbers.
    - A ``datasets.Dataset`` with a transform shows through only in a worker, so that ``Trainer``
      keeps the columns that the transform reads. Set the transform before wrapping, or on the
      wrapper.
    - A class with ``__slots__`` or a built-in base never does. Test ``wrapped.dataset``.

    ``wrapped[name]`` gives a stored column in ``column_names``, and ``remove_columns`` returns a
    wrapped set. A data set's ``__getitems__`` is used, and must return one item for each key.

    A sample's number is its position in ``dataset``, so wrap after splitting and concatenating.
    A ``Subset`` taken afterwards keeps the numbers of the whole set, and two wrapped sets both
    count from zero.

    Attributes:
        dataset: The wrapped data set.
    """

    def __new__(cls, dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        return _new(getattr(cls, "_derived_from", cls))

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
        if isinstance(key, str) and key in getattr(self.dataset, "column_names", ()):
            return self.dataset[key]
        numbers = sample_numbers(key, len(self))
        index = torch.from_numpy(numbers) if numbers.ndim else int(numbers)
        return _with_index(self.dataset[key], index)

    def __getitems__(self, keys: Sequence[Any]) -> list[Any]:
        if _overrides_only_getitem(_own_class(self)):
            return [self[key] for key in keys]
        numbers = sample_numbers(keys, len(self)).tolist()
        items = fetch_separate_items(self.dataset, keys, _NEEDS_SEPARATE_ITEMS)
        return [_with_index(item, index) for item, index in zip(items, numbers, strict=True)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dataset!r:.200})"

    def __getattr__(self, name: str) -> Any:
        # Special names such as __deepcopy__ and __array__ would bypass the wrapper.
        if name.startswith("__") or "dataset" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._on_dataset("read", getattr, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._owns(name):
            object.__setattr__(self, name, value)
            if name == "dataset":
                _choose_class(self)
        else:
            self._on_dataset("set", setattr, name, value)

    def __delattr__(self, name: str) -> None:
        if self._owns(name):
            object.__delattr__(self, name)
        else:
            self._on_dataset("delete", delattr, name)

    def __dir__(self) -> list[str]:
        forwarded = (name for name in dir(self.dataset) if not name.startswith("__"))
        return sorted({*dir(_own_class(self)), *vars(self), *forwarded})

    def __copy__(self) -> "IndexedDataset":
        """As with a copy of the data set, assigning to its attributes leaves the original alone."""
        copied: IndexedDataset = _new(_own_class(self))
        vars(copied).update(vars(self))
        has_attributes = hasattr(self.dataset, "__dict__")
        copied.dataset = copy.copy(self.dataset) if has_attributes else self.dataset
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        # The class that derives from the data set's cannot be imported, so it is made anew.
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        is_for_worker = multiprocessing.context.get_spawning_popen() is not None
        is_derived = is_for_worker or type(self) is not _own_class(self)
        return _new, (_own_class(self), type(_innermost(self)) if is_derived else None), state

    def __init_subclass__(cls, **options: Any) -> None:
        # A subclass may set a `transform` of its own, which must not replace the data set's.
        super().__init_subclass__(**options)
        constructor = cls.__init__

        @functools.wraps(constructor)
        def construct(self: IndexedDataset, *args: Any, **kwargs: Any) -> None:
            is_outermost = "_is_in_constructor" not in vars(self)
            vars(self)["_is_in_constructor"] = True
            constructor(self, *args, **kwargs)
            if is_outermost:
                del self._is_in_constructor

        if "__init__" in vars(cls):
            cls.__init__ = construct  # type: ignore[method-assign]

    def _owns(self, name: str) -> bool:
        own = vars(self)
        if "dataset" not in own or "_is_in_constructor" in own or name in own:
            return True
        cls = _own_class(self)
        return hasattr(cls, name) or (cls is not IndexedDataset and not hasattr(self.dataset, name))

    def _on_dataset(self, verb: str, action: Any, name: str, *value: Any) -> Any:
        try:
            return action(self.dataset, name, *value)
        except AttributeError as error:
            raise AttributeError(
                f"{type(self).__name__} cannot {verb} {name!r} on the "
                f"{type(self.dataset).__name__} that it wraps: {error}"
            ) from error


# For isinstance, a wrapper's class also derives from its data set's, and inherits nothing from it.


def _choose_class(wrapper: IndexedDataset, is_in_worker: bool = False) -> None:
    cls, dataset = _own_class(wrapper), _innermost(wrapper)
    if is_in_worker or get_worker_info() or not _would_be_taken_apart(cls, dataset):
        base: type = type(dataset)
        cls = _derived_class(cls, base)
    object.__setattr__(wrapper, "__class__", cls)


def _choose_class_after_fork(wrapper: IndexedDataset) -> None:
    if multiprocessing.current_process().daemon:  # as a loader's workers are, and ranks are not
        _choose_class(wrapper, is_in_worker=True)


def _would_be_taken_apart(cls: type, dataset: Any) -> bool:
    """Whether code that knows the data set's class would read around the wrapper.

    A worker's set-up only configures the data set, so there it does no harm.
    """
    if _is_arrow_class(type(dataset)):
        # Trainer reads a stored column of lengths only from a datasets.Dataset. It also removes
        # the unused columns of one, and those may be what a transform reads.
        return cls is not IndexedDataset or dataset.format["type"] == "custom"
    return not isinstance(dataset, Dataset) or isinstance(dataset, Subset | MapDataPipe)


@functools.cache
def _derived_class(cls: type, base: type) -> type:
    """A subclass of both that behaves as ``cls``. The base's methods must run on the data set."""
    names = {name for c in base.__mro__ if c not in cls.__mro__ for name in vars(c)}
    own = ChainMap(*(dict(vars(c)) for c in cls.__mro__), _FALLBACKS)
    names.discard("__slotnames__")  # which copy and pickle leave on a class, and never inherit
    members = {name: own.get(name, _Hidden()) for name in names - _NOT_HIDDEN}
    if cls is IndexedDataset and _is_arrow_class(base):
        members |= {"remove_columns": _remove_columns, "set_transform": _set_transform}
    derived = type(cls.__name__, (cls,), members | {"_derived_from": cls})
    try:
        # Added afterwards, so that no metaclass or __init_subclass__ registers it as a data set.
        derived.__bases__ = (cls, base)
    except TypeError:  # its instances have a layout of their own, as with list or __slots__
        return cls
    return derived


class _Hidden:
    """Hides an inherited attribute, so that reading it reaches ``__getattr__``."""

    def __get__(self, wrapper: Any, owner: type) -> Any:
        raise AttributeError(f"{owner.__name__} does not inherit this from its data set's class")


# What Python does for a sequence that lacks these methods.
_FALLBACKS: dict[str, Any] = {
    "__iter__": lambda self: map(self.__getitem__, range(len(self))),
    "__reversed__": Sequence.__reversed__,
    "__contains__": Sequence.__contains__,
    "__bool__": lambda self: len(self) > 0,
    "__del__": lambda self: None,
}
# Python reads these to build a class.
_NOT_HIDDEN = {"__dict__", "__weakref__", "__slots__", "__init__", "__abstractmethods__"}


def _is_arrow_class(cls: type) -> bool:
    module = sys.modules.get("datasets.arrow_dataset")  # it is optional
    return module is not None and issubclass(cls, module.Dataset)


def _remove_columns(self: IndexedDataset, *args: Any, **kwargs: Any) -> IndexedDataset:
    """The rows stay the same, so the result is wrapped too, as ``Trainer`` needs."""
    return IndexedDataset(self.dataset.remove_columns(*args, **kwargs))


def _set_transform(self: IndexedDataset, *args: Any, **kwargs: Any) -> None:
    self.dataset.set_transform(*args, **kwargs)
    _choose_class(self)


def _own_class(wrapper: IndexedDataset) -> type:
    """``IndexedDataset``, or the user's subclass of it."""
    cls: type = getattr(type(wrapper), "_derived_from", type(wrapper))
    return cls


def _innermost(dataset: Any) -> Any:
    while isinstance(dataset, IndexedDataset):
        dataset = dataset.dataset
    return dataset


def _new(cls: type, base: type | None = None) -> Any:
    wrapper: Any = object.__new__(cls if base is None else _derived_class(cls, base))
    multiprocessing.util.register_after_fork(wrapper, _choose_class_after_fork)
    return wrapper


def is_map_style(dataset: Any) -> bool:
    has_methods = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return has_methods and not isinstance(dataset, IterableDataset)


def is_placeholder(item: Any) -> bool:
    """Whether an item holds no data, and so stands for one that could not be read."""
    if isinstance(item, tuple | list | Mapping):
        return not item
    return item is None or item is False or type(item) is object or isinstance(item, Exception)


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
    if not isinstance(dataset, Subset) or isinstance(dataset, IndexedDataset):
        return dataset, np.arange(len(dataset))
    whole, positions = whole_dataset(dataset.dataset)
    return whole, positions[sample_numbers(dataset.indices, len(positions))]


def _overrides_only_getitem(cls: type) -> bool:
    """A ``DataLoader`` prefers the inherited ``__getitems__``, which would skip the override."""
    nearest = next(c for c in cls.__mro__ if {"__getitem__", "__getitems__"} & vars(c).keys())
    return "__getitems__" not in vars(nearest)


def _with_index(item: Any, index: int | Tensor) -> Any:
    if is_placeholder(item):  # as the collate_fn that filters it out knows it
        return item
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
        # A DataLoader looks for these, and would take the pair for the item and lose the number.
        is_reserved = name in ("_fields", "pin_memory")
        if name.startswith("__") or is_reserved or not hasattr(self[0], name):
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
