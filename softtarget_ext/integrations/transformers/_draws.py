"""Brings a teacher's stored draws into the trainer's batches, and refuses those that do not fit."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import default_data_collator

from ..._operands import MAX_DRAWS
from ..._ops.distillation import NO_TEACHER
from . import _alignment, _datasets
from ._alignment import Misfit, Stored, joined, length_of, token_key
from ._column import (
    DRAWS_COLUMN,
    Entries,
    Integers,
    is_displaced,
    offsets_of,
    read_entries,
)
from ._datasets import Columns, Items, Reader, has_draws, without_draws
from ._numbering import (
    Collator,
    collate,
    collate_alone,
    is_predicted,
    keeping_random_state,
    label_key,
    with_class_numbers,
)
from ._sft import prepare_for_sft
from ._tasks import IGNORED, Task

__all__ = ["DRAWS", "DrawsCollator", "has_draws", "prepare_for_sft", "without_draws"]

DRAWS = "softtarget_draws"  # a batch's draws: its labels' shape, and then the draws of each

_ITEMS_PER_SCAN = 64
_FIRST_ITEMS = 8  # checked early, of a data set that is streamed or computed
_MOST_PADDING = 8192  # by which a student's vocabulary may be wider than its teacher's
_CPU = torch.device("cpu")


class DrawsCollator:
    """The collator of the training loader. It calls the user's, and adds ``DRAWS`` to the batch.

    Building it reads a stored data set once, or the start of another, to refuse wrong data early.

    Args:
        dataset: The training set, with the teacher's columns.
        collator: The user's.
        task: The student's.
        num_classes: The student's.
        keep: The columns that ``collator`` should see, or None for all.

    Attributes:
        temperature: That of the draws, or None if the data no longer says.
    """

    def __init__(
        self, dataset: Any, collator: Collator, task: Task, num_classes: int, keep: Columns
    ) -> None:
        _datasets.check_columns(_datasets.column_names(dataset))
        self.temperature: float | None = None
        self._collator, self._task, self._num_classes = collator, task, num_classes
        self._reader = Reader(dataset, keep, as_arrays=_takes_arrays(collator))
        self._width = 1  # a common multiple of the numbers of draws so far
        self._are_draws_checked = False
        with keeping_random_state(_CPU):
            if isinstance(dataset, datasets.Dataset | list | tuple):
                self._scan(dataset)
            else:
                for item in self._reader.first(_FIRST_ITEMS):
                    self._collate_alone(item)
        self._are_draws_checked = isinstance(dataset, datasets.Dataset)  # which cannot change

    def loader_dataset(self) -> Any:
        """The training set, with the items that this collator takes."""
        return self._reader.loader_dataset

    def __call__(self, loaded: list[Any]) -> dict[str, Any]:
        items = self._reader(loaded)
        stored = self._read(items)  # first, since a collator may edit its items' lists
        batch, predicted = self._labelled(collate(self._collator, items.inputs))
        positions = _alignment.find_positions(batch, predicted, stored, self._task)
        if isinstance(positions, Misfit):
            labels = batch[label_key(batch)][predicted]
            positions = self._positions_one_by_one(items, labels, stored.entries)
        draws = _gather(stored.entries, positions, predicted.numpy(force=True), self._width)
        return batch | {DRAWS: torch.from_numpy(draws)}

    def _read(self, items: Items) -> Stored:
        entries = read_entries(items.teacher)
        lengths = [
            (0 if is_null else None) if _datasets.is_empty(item) else self._length(item)
            for item, is_null in zip(items.inputs, entries.is_null.tolist(), strict=True)
        ]
        _alignment.check_lengths(entries, lengths, items.numbers)
        if not self._are_draws_checked:
            self._check_teacher(entries)
            self._check_draws(entries)
            if (displaced := is_displaced(entries)).any():
                cause = "its draws have been moved or edited since they were captured"
                raise _alignment.out_of_line(items.numbers[_first_item(entries, displaced)], cause)
        if not self._task.labels_tokens:
            return Stored(entries, None)
        tokens = [_get(item, token_key(self._task)) for item in items.inputs]
        return Stored(entries, joined(tokens, entries.lengths))

    def _length(self, item: Any) -> int | None:
        return length_of(self._own_labels(item)) if self._task.labels_tokens else 1

    def _own_labels(self, item: Any) -> Any:
        """What a collator is likely to make the item's labels of, with one for each position."""
        if self._task.labels_tokens:
            return _get(item, "labels", token_key(self._task))
        label = _get(item, "label", "labels")
        return [label] if isinstance(label, int) else None

    def _labelled(self, batch: dict[str, Any]) -> tuple[dict[str, Any], Tensor]:
        """The batch as the loss takes it, and which of its labels are predicted."""
        if self._task.labels_tokens:
            return batch, is_predicted(batch, self._task)
        batch = with_class_numbers(batch)
        return batch, batch["labels"] != IGNORED

    def _collate_alone(self, item: Items) -> tuple[list[int], Integers]:
        """The labels that are predicted, and their positions. Refuses an item that is wrong."""
        stored = self._read(item)
        if (batch := collate_alone(self._collator, item.inputs[0])) is None:
            return [], np.zeros(0, np.int64)
        batch, predicted = self._labelled(batch)
        positions = _alignment.find_positions(batch, predicted, stored, self._task)
        if isinstance(positions, Misfit):
            raise _alignment.out_of_line(item.numbers[0], positions.cause)
        return batch[label_key(batch)][predicted].tolist(), positions

    def _positions_one_by_one(self, items: Items, labels: Tensor, entries: Entries) -> Integers:
        """For a collator that drops placeholders, or has a layout of its own."""
        with keeping_random_state(_CPU):
            alone = [self._collate_alone(items.one(at)) for at in range(len(items.inputs))]
        own, positions = zip(*alone, strict=True)
        if [label for each in own for label in each] != labels.tolist():
            raise ValueError(
                f"{DRAWS_COLUMN!r} does not line up with the batch, whose labels are not those of "
                "its items in order. The data collator may pad, join, truncate and mask items, "
                "and drop placeholders, but must not reorder or mix them"
            )
        starts = offsets_of(entries.lengths)[:-1]
        return np.concatenate([each + start for each, start in zip(positions, starts, strict=True)])

    def _scan(self, dataset: Any) -> None:
        """Reads no inputs but tokens, so that no image is decoded and no transform is run."""
        names = {"labels", "label", "input_ids"}
        if isinstance(dataset, datasets.Dataset):
            names = set() if dataset.format["type"] == "custom" else names
            dataset = dataset.with_format(None)
        scanned, has_teacher = Reader(dataset, names, as_arrays=True), False
        starts = range(0, len(dataset), _ITEMS_PER_SCAN)
        for start in datasets.utils.tqdm(starts, desc="Checking the draws", delay=2):
            items = scanned.at(range(len(dataset))[start : start + _ITEMS_PER_SCAN])
            entries = self._read(items).entries
            has_teacher = has_teacher or bool((entries.draws != NO_TEACHER).any())
            suspects = _suspects(entries, [self._own_labels(item) for item in items.inputs])
            for at in sorted(suspects | ({0} if start == 0 else set())):
                self._collate_alone(self._reader.at([start + at]))
        if not has_teacher:
            raise ValueError(f"no label of the training set has any draws in {DRAWS_COLUMN!r}")

    def _check_teacher(self, entries: Entries) -> None:
        for count in entries.class_counts:
            padding = self._num_classes - count
            if not 0 <= padding <= (_MOST_PADDING if self._task.generates else 0):
                hint = f". If it is only padded wider, capture with num_classes={self._num_classes}"
                raise ValueError(
                    f"the teacher of {DRAWS_COLUMN!r} had {count} classes, but the student has "
                    f"{self._num_classes}{hint if self._task.generates and padding < 0 else ''}"
                )
        for temperature in sorted(entries.temperatures):
            if self.temperature is None:
                self.temperature = temperature
            # The torch and NumPy formats round it to float32.
            if not math.isclose(temperature, self.temperature, rel_tol=1e-6):
                raise ValueError(
                    f"{DRAWS_COLUMN!r} mixes the temperatures {self.temperature:g} and "
                    f"{temperature:g}: capture every part of the data with the same one"
                )

    def _check_draws(self, entries: Entries) -> None:
        if not len(draws := entries.draws):
            return
        counts = entries.counts[entries.counts > 0]
        widths = {self._width, *np.flatnonzero(np.bincount(counts)).tolist()}
        if math.lcm(*widths) > MAX_DRAWS:
            raise ValueError(
                f"{DRAWS_COLUMN!r} has {sorted(widths - {1})} draws for a label, which have no "
                f"common multiple of at most {MAX_DRAWS}: capture every part with the same number"
            )
        self._width = math.lcm(*widths)
        greatest, negative = draws.max(), np.flatnonzero(draws < 0)
        untaught = counts[draws[offsets_of(counts)[:-1]] == NO_TEACHER].sum()
        is_whole = len(negative) == untaught and (draws[negative] == NO_TEACHER).all()
        if greatest >= self._num_classes or not is_whole:  # NO_TEACHER must fill its entry
            raise ValueError(
                f"{DRAWS_COLUMN!r} has the class {greatest if is_whole else draws.min()}, "
                f"which is outside the student's {self._num_classes} classes"
            )


def _suspects(entries: Entries, own_labels: Sequence[Any]) -> set[int]:
    """The first item with no entries, with a label that has no draws, and with another label.

    Each is harmless if the collator drops or masks it, which only running the collator can tell.
    """
    null = set(np.flatnonzero(entries.is_null)[:1].tolist())
    if (labels := joined(own_labels, entries.lengths)) is None:
        return null
    is_empty = entries.counts == 0
    signs = [is_empty]
    if entries.labels is not None:
        signs.append(~is_empty & (labels != entries.labels))
    signs = [sign & (labels != IGNORED) for sign in signs]
    return null | {_first_item(entries, sign) for sign in signs if sign.any()}


def _first_item(entries: Entries, is_marked: NDArray[np.bool_]) -> int:
    """The item that has the first of these positions."""
    return int(entries.lengths.cumsum().searchsorted(is_marked.argmax(), "right"))


def _gather(
    entries: Entries, positions: Integers, predicted: NDArray[np.bool_], width: int
) -> NDArray[np.int32]:
    """``width`` draws for each place. Fewer are repeated, which keeps each class's share."""
    if not len(draws := entries.draws):
        return np.full((*predicted.shape, width), NO_TEACHER, np.int32)
    is_drawn = entries.counts > 0
    if len(draws) != is_drawn.sum() * width:
        counts = entries.counts[is_drawn]
        draws = draws.repeat((width // counts).repeat(counts))
    rows = np.full(predicted.shape, -1)
    rows[predicted] = (is_drawn.cumsum() * is_drawn - 1)[positions]
    gathered: NDArray[Any] = draws.reshape(-1, width).take(rows, 0)
    gathered[rows < 0] = NO_TEACHER
    return gathered


def _get(item: Any, *names: str) -> Any:
    """The first of these inputs that the item has."""
    for name in names if hasattr(item, "get") else ():
        if (value := item.get(name)) is not None:
            return value
    return None


def _takes_arrays(collator: Collator) -> bool:
    """These two make the same batch of arrays as of lists, in a fraction of the time."""
    trl = sys.modules.get("trl.trainer.sft_trainer")  # it is optional, and slow to import
    is_trls = trl is not None and type(collator) is trl.DataCollatorForLanguageModeling
    return is_trls or collator is default_data_collator
