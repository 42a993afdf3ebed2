"""Copies a loader into a subclass of its own class, so that it keeps its attributes and methods."""

import functools
from typing import Any

from torch.utils.data import DataLoader

from .. import _compat


class LoaderCopy:
    """The base of the classes that :func:`copy_as` puts in front of a loader's class."""

    _bases: tuple[type, type] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(_without_workers(_bare_copy(self, type(self)))))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __reduce__(self) -> tuple[Any, ...]:
        # A combined class cannot be imported by name.
        return _new, self._bases or (type(self), DataLoader), self.__getstate__()


def copy_as(front: type, loader: Any) -> Any:
    """A shallow copy of ``loader`` in which the methods of ``front`` come first."""
    return _without_workers(_bare_copy(loader, _combined(front, original_class(loader))))


def original_class(loader: Any) -> type:
    if isinstance(loader, LoaderCopy):
        return loader._bases[1] if loader._bases else DataLoader
    return type(loader)


@functools.cache
def _combined(front: type, original: type) -> type:
    if issubclass(front, original):
        return front
    return type(f"Tracked{original.__name__}", (front, original), {"_bases": (front, original)})


def _new(front: type, original: type) -> Any:
    return object.__new__(_combined(front, original))


def _bare_copy(loader: Any, cls: type) -> Any:
    twin: Any = object.__new__(cls)
    vars(twin).update(vars(loader))
    return twin


def _without_workers(twin: Any) -> Any:
    """Persistent workers belong to one loader, and cannot be pickled."""
    if issubclass(type(twin), DataLoader):
        _compat.set_persistent_iterator(twin, None)
    return twin
