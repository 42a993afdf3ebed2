"""The base class that lets a data set's wrapper be used in place of the data set."""

import copy
import functools
from typing import Any

from torch.utils.data import Dataset, MapDataPipe, Subset, get_worker_info

_IN_CONSTRUCTOR = "_is_in_constructor"


class DatasetWrapper(Dataset[Any]):
    """Attributes and ``isinstance`` reach ``dataset``. A subclass keeps those that it defines."""

    dataset: Any

    def __init_subclass__(cls, **options: Any) -> None:
        # A subclass may set a `transform` of its own, which must not replace the data set's.
        super().__init_subclass__(**options)
        constructor = cls.__init__

        @functools.wraps(constructor)
        def construct(self: DatasetWrapper, *args: Any, **kwargs: Any) -> None:
            is_outermost = _IN_CONSTRUCTOR not in vars(self)
            vars(self)[_IN_CONSTRUCTOR] = True
            constructor(self, *args, **kwargs)
            if is_outermost:
                del vars(self)[_IN_CONSTRUCTOR]

        if "__init__" in vars(cls):
            cls.__init__ = construct  # type: ignore[method-assign, assignment]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if "dataset" not in vars(self):
            return type(self)
        # Code that recognises a list, a Subset, a data pipe or an Arrow table takes it apart or
        # rebuilds it, and would lose the wrapper. A worker's set-up only configures it.
        is_opaque = isinstance(self.dataset, Dataset) and not isinstance(
            self.dataset, Subset | MapDataPipe
        )
        reported: type = self.dataset.__class__ if is_opaque or get_worker_info() else type(self)
        return reported

    def __getattr__(self, name: str) -> Any:
        # Special names such as __deepcopy__ and __array__ would bypass the wrapper.
        if name.startswith("__") or "dataset" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        try:
            return getattr(self.dataset, name)
        except AttributeError as error:
            raise self._error("read", name, error) from error

    def __setattr__(self, name: str, value: Any) -> None:
        if self._owns(name):
            object.__setattr__(self, name, value)
            return
        try:
            setattr(self.dataset, name, value)
        except AttributeError as error:
            raise self._error("set", name, error) from error

    def __delattr__(self, name: str) -> None:
        if self._owns(name):
            object.__delattr__(self, name)
            return
        try:
            delattr(self.dataset, name)
        except AttributeError as error:
            raise self._error("delete", name, error) from error

    def __dir__(self) -> list[str]:
        forwarded = (name for name in dir(self.dataset) if not name.startswith("__"))
        return sorted({*dir(type(self)), *vars(self), *forwarded})

    def __copy__(self) -> "DatasetWrapper":
        """As with a copy of the data set, assigning to its attributes leaves the original alone."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        if hasattr(self.dataset, "__dict__"):
            twin.dataset = copy.copy(self.dataset)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would name __class__, which may be the data set's.
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _new, (type(self),), state

    def _owns(self, name: str) -> bool:
        own = vars(self)
        if "dataset" not in own or _IN_CONSTRUCTOR in own or name in own:
            return True
        is_users_subclass = DatasetWrapper not in type(self).__bases__
        return hasattr(type(self), name) or (is_users_subclass and not hasattr(self.dataset, name))

    def _error(self, action: str, name: str, cause: AttributeError) -> AttributeError:
        return AttributeError(
            f"{type(self).__name__} cannot {action} {name!r} on the "
            f"{type(self.dataset).__name__} that it wraps: {cause}"
        )


def _new(cls: type) -> Any:
    return object.__new__(cls)
