"""Gives each label of a training set a row of the table.

A token's row is its item's offset plus its ordinal among that item's labelled tokens, so it does
not depend on padding or on the rest of the batch. Only the collator knows the labels for sure, so
each item is collated once, alone, to count them.
"""

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..._data.dataset import IndexedDataset, fetch_separate_items, sample_numbers
from ._tasks import IGNORED, Task

ROWS = "softtarget_rows"  # a batch's rows, shaped as its labels
NO_ROW = -1
_ITEMS_PER_FETCH = 64
_CHECKED_ITEMS = 8

Collator = Callable[[list[Any]], Any]


class _NumberedItem(NamedTuple):
    """Not a dict, so Trainer's removal of unused columns passes it by."""

    item: Any
    number: int


class NumberedDataset(IndexedDataset):
    """The training set as the trainer's loader reads it. The user's is under ``dataset``."""

    def __getitem__(self, key: Any) -> Any:
        return _NumberedItem(self.dataset[key], int(sample_numbers(key, len(self))))

    def __getitems__(self, keys: Sequence[Any]) -> list[Any]:
        numbers = sample_numbers(keys, len(self)).tolist()
        return list(map(_NumberedItem, _fetch(self.dataset, keys), numbers))


class ItemNumbering:
    """One row for each item. It is also the collator of a :class:`NumberedDataset`."""

    fingerprint: str | None = None  # equal for two numberings that give rows the same labels

    def __init__(self, dataset: Any, collator: Collator) -> None:
        self.collator = collator
        self.num_rows = len(dataset)

    def __call__(self, numbered: list[_NumberedItem]) -> dict[str, Any]:
        batch = self._collate([item for item, _ in numbered])
        return {**batch, ROWS: self._rows(batch, [number for _, number in numbered])}

    def _collate(self, items: list[Any]) -> Mapping[str, Any]:
        batch = self.collator(items)
        if not isinstance(batch, Mapping) or batch.get(label_key(batch)) is None:
            found = sorted(batch) if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
            raise ValueError(
                f"the batch has no 'labels', only {found}: the training set's items must have "
                "them, or the data collator must make them"
            )
        if not isinstance(labels := batch[label_key(batch)], Tensor):
            raise TypeError(f"a batch's labels must be one tensor, got a {type(labels).__name__}")
        return batch

    def _rows(self, batch: Mapping[str, Any], numbers: list[int]) -> Tensor:
        labels = batch["labels"]
        if labels.is_floating_point() or labels.numel() != len(labels):
            raise ValueError(
                "SoftTarget does not support multi-label classification or regression: it needs "
                f"one integer label for each item, got {labels.dtype} {list(labels.shape)}. For "
                "class probabilities, pass criterion= in place of softtarget="
            )
        if len(labels) != len(numbers):
            raise ValueError(
                f"the data collator made {len(labels)} rows of {len(numbers)} items, so the "
                "trainer cannot number them: it must keep one row for each item, in order"
            )
        return torch.tensor(numbers).view(labels.shape)


class TokenNumbering(ItemNumbering):
    """One row for each labelled token."""

    def __init__(self, dataset: Any, collator: Collator, task: Task, show_progress: bool) -> None:
        self.collator, self._task = collator, task
        self._refuse_random_labels(dataset)
        counts = np.zeros(len(dataset) + 1, np.int64)
        self._checksums = np.zeros(len(dataset), np.uint32)
        with tqdm(
            total=len(dataset), desc="Numbering tokens", delay=2, disable=not show_progress
        ) as progress:
            for start in range(0, len(dataset), _ITEMS_PER_FETCH):
                numbers = list(range(start, min(start + _ITEMS_PER_FETCH, len(dataset))))
                for number, item in zip(numbers, _fetch(dataset, numbers), strict=True):
                    labels = self._labels_of(item)
                    counts[number + 1], self._checksums[number] = len(labels), _checksum(labels)
                progress.update(len(numbers))
        self._offsets = counts.cumsum()
        self.num_rows = int(self._offsets[-1])
        self.fingerprint = f"{zlib.crc32(self._checksums.tobytes()):08x}"
        if not self.num_rows:
            raise ValueError(f"the training set has no token to predict: all labels are {IGNORED}")

    def _rows(self, batch: Mapping[str, Any], numbers: list[int]) -> Tensor:
        labels, has_row = batch[label_key(batch)], self._has_row(batch)
        spans = [self._offsets[number : number + 2].tolist() for number in numbers]
        found, at = labels[has_row], 0
        for number, (start, end) in zip(numbers, spans, strict=True):
            if _checksum(found[at : at + end - start]) != self._checksums[number]:
                raise _changed(number)
            at += end - start
        if at != len(found):
            raise _changed(numbers[-1])
        rows = torch.full_like(labels, NO_ROW, dtype=torch.int64)
        rows[has_row] = torch.cat([torch.arange(*span, device=rows.device) for span in spans])
        return rows

    def _has_row(self, batch: Mapping[str, Any]) -> Tensor:
        """The labelled tokens, less those that only some paddings would have the model predict."""
        labels: Tensor = batch[label_key(batch)]
        if labels.dim() != 2 or labels.is_floating_point():
            raise ValueError(
                "labels must be integers of shape [batch, tokens], "
                f"got {labels.dtype} {list(labels.shape)}"
            )
        has_row = labels != IGNORED
        if self._task is Task.SEQ2SEQ:  # its masks and positions are the encoder's
            return has_row
        mask, positions = (batch.get(key) for key in ("attention_mask", "position_ids"))
        is_real = mask != 0 if _is_like(mask, labels) else torch.ones_like(has_row)
        has_row &= is_real
        if self._task is Task.CAUSAL and label_key(batch) == "labels":
            has_row &= is_real.cumsum(1) > 1
            if _is_like(positions, labels):
                has_row &= positions != 0
        return has_row

    def _labels_of(self, item: Any) -> Tensor:
        tokens = item.get("input_ids") if isinstance(item, Mapping) else None
        if self._task is not Task.SEQ2SEQ and tokens is not None and len(tokens) == 0:
            return torch.zeros(0, dtype=torch.int64)  # collators cannot make a batch of nothing
        batch = self._collate([copy.copy(item)])  # some collators edit their items
        labels: Tensor = batch[label_key(batch)]
        return labels[self._has_row(batch)] if labels.numel() else labels.flatten()

    def _refuse_random_labels(self, dataset: Any) -> None:
        for number in range(min(len(dataset), _CHECKED_ITEMS)):
            if not torch.equal(*(self._labels_of(dataset[number]) for _ in range(2))):
                raise _changed(number)


def label_key(batch: Mapping[str, Any]) -> str:
    """A causal model's loss reads labels that the collator has shifted, if there are any."""
    return "labels" if batch.get("shift_labels") is None else "shift_labels"


def _fetch(dataset: Any, keys: Sequence[Any]) -> Any:
    reason = "the SoftTarget trainer cannot number a batch that is already collated or filtered"
    return fetch_separate_items(dataset, keys, reason)


def _is_like(value: Any, labels: Tensor) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.shape == labels.shape


def _checksum(labels: Tensor) -> int:
    return zlib.crc32(labels.to("cpu", torch.int64).numpy().tobytes())


def _changed(number: int) -> ValueError:
    return ValueError(
        f"item {number} of the training set does not have the labelled tokens that the trainer "
        "numbered. SoftTarget does not support labels that are chosen anew each time, as in "
        "masked language modelling or random cropping. The data collator must also keep the "
        f"items in order, and pad labels with {IGNORED}"
    )
