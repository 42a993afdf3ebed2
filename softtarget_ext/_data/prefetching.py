"""Numbers a prefetcher's batches: the nth that it yields is the nth that it drew."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from .. import _compat
from .copies import LoaderCopy, original_class
from .numbered import NumberedBatches, NumberedIterator, Samples
from .window import USE_INDEX


class SourceLoader(LoaderCopy, DataLoader[Any]):
    """Takes the place of the loader in a prefetcher, and queues the samples of each batch."""

    _queue: deque[Samples] | None = None

    def __iter__(self) -> "_SourceIterator":  # type: ignore[override]
        return _SourceIterator(self)


class _SourceIterator:
    def __init__(self, loader: SourceLoader) -> None:
        self._loader = loader
        self._queue = loader._queue
        self._batches = NumberedIterator(loader)

    def __iter__(self) -> "_SourceIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        batch, samples = next(self._batches)
        if self._queue is not None:
            self._queue.append(samples)
        return batch


def source_attribute(prefetcher: Any) -> str | None:
    """The name under which ``prefetcher`` holds its one ``DataLoader``, if it does."""
    names = [
        name
        for name, value in getattr(prefetcher, "__dict__", {}).items()
        if _compat.iterates_as_data_loader(original_class(value))
    ]
    return names[0] if len(names) == 1 and hasattr(prefetcher, "__iter__") else None


def prefetched_batches(
    start: Callable[[], Iterator[Any]], source: SourceLoader, lookahead: int
) -> NumberedBatches:
    """The batches of ``start()``, an epoch of the prefetcher that reads ``source``."""
    queue: deque[Samples] = deque()
    source._queue = queue  # one for each epoch, since loops may be nested
    batches, end = start(), object()
    # Not a for loop, which would call iter() again on a prefetcher that is its own iterator.
    while (batch := next(batches, end)) is not end:
        if not queue:
            raise _out_of_step("yielded a batch that it did not draw in this loop")
        samples = queue.popleft()
        if len(queue) > lookahead:
            raise RuntimeError(
                f"track() was given lookahead={lookahead}, but the prefetcher is {len(queue)} "
                f"batches ahead. Raise lookahead or, if it drops or joins batches, {USE_INDEX}"
            )
        yield batch, samples
    if queue:
        raise _out_of_step(f"drew {len(queue)} batch(es) that it never yielded")


def _out_of_step(what: str) -> RuntimeError:
    return RuntimeError(
        f"the tracked prefetcher {what}. It must start its DataLoader in __iter__ and yield each "
        f"batch once, in order; otherwise {USE_INDEX}"
    )
