"""One evaluation-mode pass of a model over a loader that knows its sample numbers."""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate, default_convert

from .. import _compat
from .._ops.inputs import Index
from .collation import (
    ROWS_CHANGED,
    Collate,
    changes_rows,
    collate_copies,
    inspect_dataset,
    kept_positions,
    row_counts,
)
from .dataset import IndexedDataset, fetch_items, is_map_style, is_placeholder, whole_dataset
from .tracking import Tracked, observed_batches

_TRIAL_BATCHES = 8  # a mixer may leave some batches as they are

_Result = TypeVar("_Result")


def observe_loader(
    observe: Callable[[Tensor, Index], None],
    model: nn.Module,
    loader: Iterable[Any],
    forward: Callable[[Any, Any], Tensor] | None,
) -> None:
    """Call ``observe(logits, index)`` for each batch, which goes to the model's device first."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    first_weight = next(itertools.chain(model.parameters(), model.buffers()), None)

    def observe_all() -> None:
        for batch, index in _with_indices(loader):
            if first_weight is not None:
                batch = batch_to_device(batch, first_weight.device)
            logits = model(_first_item(batch)) if forward is None else forward(model, batch)
            if not isinstance(logits, Tensor):
                raise TypeError(
                    f"refresh() needs a tensor of logits, got {type(logits).__name__}: "
                    "pass forward=lambda model, batch: ... that returns them"
                )
            observe(logits, index)

    in_evaluation_mode(model, observe_all)


def in_evaluation_mode(model: nn.Module, run: Callable[[], _Result]) -> _Result:
    """``run()``, with ``model`` in evaluation mode and gradients off."""
    modes = [(module, module.training) for module in model.modules()]
    is_grad_enabled = torch.is_grad_enabled()

    def restore() -> None:
        torch.set_grad_enabled(is_grad_enabled)
        for module, mode in modes:  # through train(), where adapters undo what eval() merged
            if module.training != mode:
                module.train(mode)
        for module, mode in modes:  # a second parent may have changed a shared child again
            module.training = mode

    # An interrupt can land in the clean-up too, which `finally` or `with` would leave half done.
    try:
        model.eval()
        torch.set_grad_enabled(False)
        result = run()
        restore()
    except BaseException:
        restore()
        raise
    return result


def batch_to_device(batch: Any, device: torch.device) -> Any:
    def can_move(part: Any) -> bool:  # tensors, packed sequences, a tokeniser's output
        return hasattr(part, "to")

    return _compat.tree_map(
        lambda part: part.to(device) if can_move(part) else part, batch, is_leaf=can_move
    )


def _with_indices(loader: Iterable[Any]) -> Iterator[tuple[Any, Index]]:
    if isinstance(loader, Tracked):
        yield from observed_batches(loader)
        return
    is_first = True
    for batch in _with_own_workers(loader):
        if row_counts(batch) == {0}:  # every item was filtered out
            continue
        if isinstance(batch, Mapping) and "index" in batch:
            if is_first and isinstance(_whole_dataset_of(loader), IndexedDataset):
                _keeps_numbers(loader)  # for its refusal of mixed rows
            yield batch, batch["index"]
        elif isinstance(batch, tuple | list) and (not is_first or _keeps_numbers(loader)):
            yield batch, batch[-1]
        else:
            raise ValueError(
                f"refresh() cannot find sample numbers in the batches of this "
                f"{type(loader).__name__}. Pass criterion.track(loader), or a DataLoader over an "
                "IndexedDataset whose collate_fn keeps the index last or under 'index'. "
                "In a loop of your own, call criterion.observe(logits, index)"
            )
        is_first = False


def _with_own_workers(loader: Any) -> Any:
    """Persistent workers serve one loop at a time: restarting them would end the caller's epoch."""
    is_plain = _compat.iterates_as_data_loader(type(loader))
    running = _compat.persistent_iterator(loader) if is_plain else None
    if running is None or _compat.batches_yielded(running) == operator.length_hint(loader):
        return loader
    copied = copy.copy(loader)
    vars(copied)["persistent_workers"] = False
    return copied


def _whole_dataset_of(loader: Any) -> Any:
    """None unless ``loader`` collates the items of a map-style data set."""
    if not (is_map_style(getattr(loader, "dataset", None)) and hasattr(loader, "collate_fn")):
        return None
    return whole_dataset(loader.dataset)[0]


def _keeps_numbers(loader: Any) -> bool:
    """Whether a batch of known items has their numbers, which labels look just like.

    Raises if the ``collate_fn`` mixes rows.
    """
    if (dataset := _whole_dataset_of(loader)) is None:
        return False
    is_plain = loader.collate_fn in (default_collate, default_convert)
    if is_plain and isinstance(dataset, IndexedDataset):
        return True
    collate_fn = default_collate if is_plain else loader.collate_fn
    return inspect_dataset(loader, functools.partial(_collates_numbers, collate_fn))


def _collates_numbers(collate_fn: Collate, dataset: Any) -> bool:
    known = _items_at_both_ends(whole_dataset(dataset)[0])
    items = list(known.values())
    for _ in range(_TRIAL_BATCHES):
        batch = collate_copies(collate_fn, items)
        if row_counts(batch) == {0}:
            return False
        index = batch["index"] if isinstance(batch, Mapping) else batch[-1]
        # NumPy cannot read a tensor that is on a GPU, or in bfloat16.
        found = np.asarray(index.tolist() if isinstance(index, Tensor) else index)
        kept = [list(known)[at] for at in kept_positions(collate_fn, items, batch)]
        if found.ndim != 1 or sorted(found.tolist()) != sorted(kept):
            return False
        if changes_rows(collate_fn, [known[number] for number in found.tolist()], batch):
            raise ValueError(ROWS_CHANGED)
    return True


def _items_at_both_ends(dataset: Any) -> dict[int, Any]:
    """Two readable ones from each, by number. Data that is sorted by class has two labels there."""
    known: dict[int, Any] = {}
    for numbers in (range(len(dataset)), reversed(range(len(dataset)))):
        items = ((number, fetch_items(dataset, [number])[0]) for number in numbers)
        known.update(itertools.islice((pair for pair in items if not is_placeholder(pair[1])), 2))
    return known


def _first_item(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return next(value for key, value in batch.items() if key != "index")
    return batch[0] if isinstance(batch, tuple | list) else batch
