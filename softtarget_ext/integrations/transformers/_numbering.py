"""Gives each label of a training set a row of the table: by position, by "index", or by token."""

import contextlib
import copy
import random
import sys
import zlib
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import Trainer

from ..._data.dataset import IndexedDataset, fetch_separate_items, is_map_style, sample_numbers
from ._tasks import IGNORED, Task

ROWS = "softtarget_rows"  # a batch's rows, shaped as its labels
PROBABILITIES = "softtarget_probabilities"  # a batch's labels, if they came as probabilities
NO_ROW = -1

_ITEMS_PER_FETCH = 64
_CHECKED_BATCHES = 8
_ITEMS_IN_FINGERPRINT = 256
_CPU = torch.device("cpu")

Collator = Callable[[list[Any]], Any]
# Facts about the samples, by name. Two training sets are compared on those that both have.
Fingerprint = dict[str, str]


class Numbering:
    """The collator of the training loader. It calls the user's, and adds ``ROWS`` to the batch."""

    num_rows = 0  # the least that the table needs

    def __init__(self, collator: Collator) -> None:
        self._collator = collator

    def __call__(self, items: list[Any]) -> dict[str, Any]:
        raise NotImplementedError

    def loader_dataset(self, dataset: Any) -> Any:
        """``dataset`` with the items that this collator takes."""
        return _NumberedDataset(dataset)

    def has_rows_of(self, old: "Numbering", is_same_dataset: bool) -> bool:
        """Whether a table that was filled under ``old`` is still right."""
        return is_same_dataset

    def fingerprint(self, dataset: Any) -> Fingerprint:
        """Of evenly spaced items, since reading them all may take as long as an epoch."""
        if not is_map_style(dataset):
            return {}
        # A data set that computes its inputs may augment them at random.
        is_stored = isinstance(dataset, list | tuple) or (
            _is_arrow(dataset) and dataset.format["type"] != "custom"
        )
        facts = {"number of items": str(self.num_rows)} if self.num_rows else {}
        positions = np.linspace(0, len(dataset) - 1, _ITEMS_IN_FINGERPRINT).round().astype(int)
        with keeping_random_state(_CPU):
            for position in np.unique(positions).tolist():
                item = dataset[position]
                if (batch := collate_alone(self._collator, item)) is None:
                    continue
                sample = self._sample_of(batch, position)
                labels = with_class_numbers(batch)["labels"]
                facts[f"label of sample {sample}"] = f"{_checksum(labels):08x}"
                if is_stored and isinstance(item, Mapping) and "input_ids" in item:
                    tokens = repr(as_python(item["input_ids"])).encode()
                    facts[f"tokens of sample {sample}"] = f"{zlib.crc32(tokens):08x}"
        return facts

    def _sample_of(self, batch: Mapping[str, Any], position: int) -> int:
        return position


class IndexNumbering(Numbering):
    """An item's row is its own ``"index"``, which the user's collator carries into the batch."""

    def __call__(self, items: list[Any]) -> dict[str, Any]:
        batch = with_class_numbers(collate(self._collator, items))
        if "index" not in batch:
            raise ValueError(
                f"the batch has no 'index', only {sorted(batch)}: the training set's items must "
                "have it, and the data collator must keep it. A stream must yield its own sample "
                "numbers"
            )
        index, labels = torch.as_tensor(batch.pop("index")), batch["labels"]
        if index.numel() != labels.numel():
            raise _not_single_label(labels)
        rows = index.reshape(labels.shape)
        if rows.is_floating_point() or (rows[labels != IGNORED] < 0).any():
            raise ValueError(f"each 'index' must be an integer from 0 up, got {index.tolist()}")
        return batch | {ROWS: rows.long()}

    def loader_dataset(self, dataset: Any) -> Any:
        return dataset

    def has_rows_of(self, old: Numbering, is_same_dataset: bool) -> bool:
        return isinstance(old, IndexNumbering)

    def _sample_of(self, batch: Mapping[str, Any], position: int) -> int:
        return int(torch.as_tensor(batch.get("index", position)).flatten()[0])


class PositionNumbering(Numbering):
    """An item's row is its position in the training set."""

    def __init__(self, dataset: Any, collator: Collator) -> None:
        super().__init__(collator)
        self.num_rows, self._checked_batches = len(dataset), 0

    def __call__(self, numbered: list["_NumberedItem"]) -> dict[str, Any]:
        collated = collate(self._collator, [item for item, _ in numbered])
        batch = with_class_numbers(collated)
        labels = batch["labels"]
        if labels.numel() != len(labels):
            raise _not_single_label(labels)
        numbers = self._numbers_of_rows(numbered, collated["labels"])
        return batch | {ROWS: torch.tensor(numbers).view(labels.shape)}

    def _numbers_of_rows(self, numbered: list["_NumberedItem"], labels: Tensor) -> list[int]:
        """The labels show which items the collator has kept, and that it has kept their order."""
        numbers = [number for _, number in numbered]
        if [_stored_label(item) for item, _ in numbered] == labels.tolist():
            return numbers
        # Only the collator knows these items' labels, and asking it doubles its work.
        is_whole = len(labels) == len(numbers)
        if is_whole and self._checked_batches >= _CHECKED_BATCHES:
            return numbers
        with keeping_random_state(_CPU):
            alone = [(collate_alone(self._collator, item), number) for item, number in numbered]
        kept = [(batch["labels"].flatten(), number) for batch, number in alone if batch]
        # A collator that keeps every item of a batch may still be unable to take one alone.
        if not is_whole or len(kept) == len(numbers):
            own = torch.cat([labels.new_zeros(0), *(each for each, _ in kept)])
            is_same_size = len(kept) == len(labels) and len(own) == labels.numel()
            if not (
                is_same_size and torch.allclose(own.float(), labels.flatten().float(), 0, 1e-3)
            ):
                raise ValueError(
                    f"the data collator made {len(labels)} rows of {len(numbers)} items, whose "
                    "labels are not those of the items, in order. It may drop placeholders, but "
                    "must not mix rows. To reorder them, pass criterion=, wrap the data set in "
                    "IndexedDataset, and let the collator keep each item's 'index' with its row"
                )
            numbers = [number for _, number in kept]
        self._checked_batches += is_whole
        return numbers


class TokenNumbering(Numbering):
    """A token's row is its item's offset plus its ordinal among that item's labelled tokens.

    So it does not depend on padding or on the rest of the batch. Only the collator knows the
    labels for sure, so each item is collated once, alone, to count them.
    """

    def __init__(self, dataset: Any, collator: Collator, task: Task, show_progress: bool) -> None:
        super().__init__(collator)
        self._task = task
        counts = np.zeros(len(dataset) + 1, np.int64)
        self._checksums = np.zeros(len(dataset), np.uint32)
        loader = DataLoader(_NumberedDataset(dataset), _ITEMS_PER_FETCH, collate_fn=list)
        for items in tqdm(loader, "Numbering tokens", delay=2, disable=not show_progress):
            for item, number in items:
                labels = self._labels_of(item)
                counts[number + 1], self._checksums[number] = len(labels), _checksum(labels)
        self._offsets = counts.cumsum()
        self.num_rows = int(self._offsets[-1])
        if not self.num_rows:
            collate(collator, [dataset[0]])  # the cause may be that it fails on every item
            raise ValueError(f"the training set has no token to predict: all labels are {IGNORED}")

    def __call__(self, numbered: list["_NumberedItem"]) -> dict[str, Any]:
        batch = collate(self._collator, [item for item, _ in numbered])
        numbers = [number for _, number in numbered]
        labels, has_row = batch[label_key(batch)], is_predicted(batch, self._task)
        found = labels[has_row]
        counts = [int(self._offsets[number + 1] - self._offsets[number]) for number in numbers]
        parts: Sequence[Tensor] = found.split(counts) if sum(counts) == len(found) else ()
        if [_checksum(part) for part in parts] != self._checksums[numbers].tolist():
            parts = self._labels_despite_placeholders(numbered, counts, found)
        rows = torch.full_like(labels, NO_ROW, dtype=torch.int64)
        rows[has_row] = torch.cat(
            [
                torch.arange(len(part)) + start if count else torch.full((len(part),), NO_ROW)
                for part, start, count in zip(parts, self._offsets[numbers], counts, strict=True)
            ]
        ).to(rows.device)
        return batch | {ROWS: rows}

    def has_rows_of(self, old: Numbering, is_same_dataset: bool) -> bool:
        return isinstance(old, TokenNumbering) and np.array_equal(self._checksums, old._checksums)

    def fingerprint(self, dataset: Any) -> Fingerprint:
        return {"tokens": f"{zlib.crc32(self._checksums.tobytes()):08x}"}

    def _labels_despite_placeholders(
        self, numbered: list["_NumberedItem"], counts: list[int], found: Tensor
    ) -> list[Tensor]:
        """An item may be unreadable now and not when it was counted, or the other way round."""
        with keeping_random_state(_CPU):
            parts = [self._labels_of(item) for item, _ in numbered]
        at = 0
        for (_, number), count, part in zip(numbered, counts, parts, strict=True):
            is_changed = count and len(part) and _checksum(part) != self._checksums[number]
            if is_changed or _checksum(part) != _checksum(found[at : at + len(part)]):
                raise _changed(number)
            at += len(part)
        if at != len(found):
            raise _changed(numbered[-1].number)
        return parts

    def _labels_of(self, item: Any) -> Tensor:
        if (batch := collate_alone(self._collator, item)) is None:
            return torch.zeros(0, dtype=torch.int64)
        labels: Tensor = batch[label_key(batch)]
        return labels[is_predicted(batch, self._task)]


def number_samples(trainer: Trainer, dataset: Any, task: Task, reads_index: bool) -> Numbering:
    """With ``reads_index``, the items' own ``"index"`` is used if they have one."""
    kept, collator = without_unused_columns(trainer, dataset)
    if reads_index and not is_map_style(dataset):
        return IndexNumbering(collator)
    if not is_map_style(dataset):
        raise TypeError(
            f"SoftTarget does not support a stream with no sample numbers, and cannot number this "
            f"{type(dataset).__name__}: use a map-style data set. For sequence classification, a "
            "stream may give each item an 'index', with criterion= in place of softtarget="
        )
    if getattr(trainer.data_collator, "mlm", False):
        raise ValueError(
            "SoftTarget does not support masked language modelling, whose labelled tokens change "
            "at each epoch: for a causal model, pass mlm=False to the data collator"
        )
    item = first_item(trainer, dataset)
    if reads_index and isinstance(item, Mapping) and "index" in item:
        _check_distinct(dataset)
        return IndexNumbering(collator)
    if not task.labels_tokens:
        return PositionNumbering(kept, collator)
    show_progress = not trainer.args.disable_tqdm and trainer.is_world_process_zero()
    with keeping_random_state(trainer.args.device):
        return TokenNumbering(kept, collator, task, show_progress)


def first_difference(one: Fingerprint, other: Fingerprint) -> str | None:
    return next((name for name, fact in one.items() if other.get(name, fact) != fact), None)


def without_unused_columns(trainer: Trainer, dataset: Any) -> tuple[Any, Collator]:
    """The data set and collator that ``Trainer`` gives its loader."""
    if _is_arrow(dataset):
        return trainer._remove_unused_columns(dataset, "Training"), trainer.data_collator
    return dataset, trainer._get_collator_with_removed_columns(trainer.data_collator, "Training")


def first_item(trainer: Trainer, dataset: Any) -> Any:
    """The first that is no empty placeholder. None for a stream, which reading could use up."""
    if not is_map_style(dataset):
        return None
    if len(dataset) == 0:
        raise ValueError("train_dataset is empty")
    with keeping_random_state(trainer.args.device):
        for position in range(len(dataset)):
            item = dataset[position]
            values = item.values() if isinstance(item, Mapping) else [item]
            if any(value is not None for value in values):
                return item
    raise ValueError("train_dataset has only empty items")


def for_sampler(dataset: Any) -> Any:
    """``Trainer`` reads a column of lengths only from a ``datasets.Dataset``.

    The wrapper of one that has a transform does not pass for one.
    """
    is_wrapper = type(dataset) is IndexedDataset and _is_arrow(dataset.dataset)
    return dataset.dataset if is_wrapper else dataset


def collate(collator: Collator, items: list[Any]) -> dict[str, Any]:
    # Copies, since some collators edit their items, which may be collated again.
    return _with_labels(collator([_editable(item) for item in items]))


def collate_alone(collator: Collator, item: Any) -> dict[str, Any] | None:
    """None for a placeholder: the collator drops it, and cannot make a batch of nothing.

    An item that fails for another reason fails again in its batch.
    """
    try:
        batch = collator([_editable(item)])
    except Exception:
        return None
    if batch is None or (isinstance(batch, Mapping) and not batch):
        return None
    batch = _with_labels(batch)
    return batch if batch[label_key(batch)].numel() else None


def is_predicted(batch: Mapping[str, Any], task: Task) -> Tensor:
    """The labelled tokens, less those that only some paddings would have the model predict."""
    labels: Tensor = batch[label_key(batch)]
    if labels.dim() != 2 or labels.is_floating_point():
        raise ValueError(
            "labels must be integers of shape [batch, tokens], "
            f"got {labels.dtype} {list(labels.shape)}"
        )
    is_labelled = labels != IGNORED
    if task is Task.SEQ2SEQ:  # its masks and positions are the encoder's
        return is_labelled
    mask, positions = (batch.get(key) for key in ("attention_mask", "position_ids"))
    is_real = mask != 0 if _is_like(mask, labels) else torch.ones_like(is_labelled)
    is_labelled &= is_real
    if task is Task.CAUSAL and label_key(batch) == "labels":
        is_labelled &= is_real.cumsum(1) > 1
        if _is_like(positions, labels):
            is_labelled &= positions != 0
    return is_labelled


def label_key(batch: Mapping[str, Any]) -> str:
    """A causal model's loss reads labels that the collator has shifted, if there are any."""
    return "labels" if batch.get("shift_labels") is None else "shift_labels"


def with_class_numbers(batch: dict[str, Any]) -> dict[str, Any]:
    """Sets class probabilities aside, since a model would take them for several labels."""
    labels = batch["labels"]
    if not labels.is_floating_point():
        return batch
    if labels.dim() < 2 or (labels < 0).any() or ((labels.float().sum(1) - 1).abs() > 0.02).any():
        raise _not_single_label(labels)
    return batch | {"labels": labels.argmax(1), PROBABILITIES: labels}


def without(batch: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in keys}


@contextlib.contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """For a pass of the trainer's own, which must not change the run that follows."""
    python, numpy = random.getstate(), np.random.get_state()
    is_cuda = device.type == "cuda"
    try:
        with torch.random.fork_rng([device] if is_cuda else [], device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _NumberedItem(NamedTuple):
    """Not a dict, so Trainer's removal of unused columns passes it by."""

    item: Any
    number: int


class _NumberedDataset(IndexedDataset):
    """The training set as the trainer's loader reads it. The user's is under ``dataset``."""

    def __getitem__(self, key: Any) -> Any:
        return _NumberedItem(self.dataset[key], int(sample_numbers(key, len(self))))

    def __getitems__(self, keys: Sequence[Any]) -> list[Any]:
        numbers = sample_numbers(keys, len(self)).tolist()
        reason = "the SoftTarget trainer cannot number a batch that is already collated or filtered"
        return list(map(_NumberedItem, fetch_separate_items(self.dataset, keys, reason), numbers))


def _check_distinct(dataset: Any) -> None:
    """An "index" may repeat only with its whole item, as when a rare class is oversampled.

    A data set that computes its items may be slow or random, and is left to the label check.
    """
    if _is_arrow(dataset) and "index" in dataset.column_names:
        dataset = dataset.with_format(None)
        indices = dataset["index"][:]
    elif isinstance(dataset, list | tuple):
        indices = [item.get("index") if isinstance(item, Mapping) else None for item in dataset]
    else:
        return
    first: dict[int, int] = {}
    for position, index in enumerate(indices):
        if index is None or np.ndim(index):
            continue
        earlier = first.setdefault(int(index), position)
        if earlier != position and as_python(dataset[earlier]) != as_python(dataset[position]):
            raise ValueError(
                f"items {earlier} and {position} differ, but both have the 'index' {int(index)}, "
                "so they would share one average. If that column is not the sample number, "
                "rename it, and the trainer numbers items by position"
            )


def _with_labels(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping) or batch.get(label_key(batch)) is None:
        found = sorted(batch) if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise ValueError(
            f"the batch has no 'labels', only {found}: the training set's items must have "
            "them, or the data collator must make them"
        )
    if not isinstance(labels := batch[label_key(batch)], Tensor):
        raise TypeError(f"a batch's labels must be one tensor, got a {type(labels).__name__}")
    return dict(batch)


def _editable(item: Any) -> Any:
    return copy.copy(item) if isinstance(item, dict | UserDict | list) else item


def _stored_label(item: Any) -> Any:
    return as_python(item.get("label", item.get("labels")) if isinstance(item, Mapping) else None)


def as_python(value: Any) -> Any:
    """With lists in place of arrays, so that ``==`` gives one answer."""
    if isinstance(value, Mapping):
        return {key: as_python(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_python(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _is_arrow(dataset: Any) -> bool:
    datasets = sys.modules.get("datasets")  # it is optional
    return datasets is not None and isinstance(dataset, datasets.Dataset)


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


def _not_single_label(labels: Tensor) -> ValueError:
    return ValueError(
        "SoftTarget does not support multi-label classification or regression: each sample needs "
        f"one class number, or probabilities that sum to 1, got {labels.dtype} {list(labels.shape)}"
    )
