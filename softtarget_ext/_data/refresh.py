"""One evaluation-mode pass of a model over a loader that knows its sample numbers."""

import copy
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
from .._warnings import warn
from .dataset import IndexedDataset, fetch_items, is_map_style, whole_dataset
from .tracking import ROWS_CHANGED, Tracked, integer_columns, mixes_labels, observed_batches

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
    is_index_last = False
    for batch in _with_own_workers(loader):
        if isinstance(batch, Mapping) and "index" in batch:
            yield batch, batch["index"]
        elif isinstance(batch, tuple | list) and (is_index_last or _puts_index_last(loader)):
            is_index_last = True
            yield batch, batch[-1]
        else:
            raise ValueError(
                f"refresh() cannot find sample numbers in the batches of this "
                f"{type(loader).__name__}. Pass criterion.track(loader), or a DataLoader over an "
                "IndexedDataset whose collate_fn keeps the index last or under 'index'. "
                "In a loop of your own, call criterion.observe(logits, index)"
            )


def _with_own_workers(loader: Any) -> Any:
    """Persistent workers serve one loop at a time: restarting them would end the caller's epoch."""
    is_plain = _compat.iterates_as_data_loader(type(loader))
    running = _compat.persistent_iterator(loader) if is_plain else None
    if running is None or _compat.batches_yielded(running) == operator.length_hint(loader):
        return loader
    copied = copy.copy(loader)
    vars(copied)["persistent_workers"] = False
    return copied


def _puts_index_last(loader: Any) -> bool:
    """Labels look just like sample numbers, so check what a batch's last item is."""
    if not (is_map_style(getattr(loader, "dataset", None)) and hasattr(loader, "collate_fn")):
        return False
    dataset, _ = whole_dataset(loader.dataset)
    is_plain = loader.collate_fn in (default_collate, default_convert)
    if is_plain and isinstance(dataset, IndexedDataset):
        return True
    # From both ends, where a data set sorted by class has different labels.
    numbers = sorted({*range(len(dataset))[:2], *range(len(dataset))[-2:]})
    items = fetch_items(dataset, numbers)
    labels = [column for column in integer_columns(items) if column != numbers]
    batch = (default_collate if is_plain else loader.collate_fn)(items)
    if mixes_labels(labels, batch):
        warn(ROWS_CHANGED)
    # NumPy cannot read a tensor that is on a GPU, or in bfloat16.
    last = np.asarray(batch[-1].tolist() if isinstance(batch[-1], Tensor) else batch[-1])
    return last.ndim == 1 and sorted(last.tolist()) == numbers


def _first_item(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return next(value for key, value in batch.items() if key != "index")
    return batch[0] if isinstance(batch, tuple | list) else batch
