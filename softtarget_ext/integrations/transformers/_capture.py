"""Runs a teacher over a data set once, and stores draws from its predictions beside the labels.

Models differ in what they make of left padding and of packed rows. So each item is cut into its
documents, without padding, and those are padded on the right, whatever the data collator does.
"""

import hashlib
import inspect
import itertools
import multiprocessing.util
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import torch
from datasets.arrow_writer import ArrowWriter
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..._data.refresh import in_evaluation_mode
from ..._operands import MAX_DRAWS
from ..._ops.distillation import NO_TEACHER, draw_with_seeds
from ..._ops.linear import CPU_CHUNK_ROWS, GPU_CHUNK_ROWS
from ..._options import checked_count, checked_temperature
from ._column import (
    COLUMNS,
    DRAWS_COLUMN,
    DRAWS_TYPE,
    INFO_COLUMN,
    INFO_TYPE,
    with_draws,
)
from ._numbering import NO_ROW, ROWS, Collator, keeping_random_state, without
from ._predictions import Predictor
from ._tasks import IGNORED, Task, base_model, class_count, task_of

# For pyarrow. A dictionary's packed indices would hide the repeats of sorted draws from zstd.
PARQUET_OPTIONS = {"compression": "zstd", "compression_level": 9, "use_dictionary": False}

_SORTED_BATCHES = 8  # so many batches' items are sorted by length, to save padding
_WRITTEN_BYTES = 2**23  # at once, since each part of a mapped file takes some memory
_LABEL_NAMES = ("labels", "label", "label_ids")
_MASK_NAMES = ("attention_mask", "completion_mask", "assistant_masks", "seq_lengths")
# A collator derives these from the layout of its own batch.
_LAYOUT_NAMES = ("position_ids", "seq_idx")

Item = Mapping[str, Any]


def add_teacher_draws(
    dataset: datasets.Dataset,
    teacher: nn.Module,
    *,
    draws: int = 64,
    temperature: float = 1.0,
    num_classes: int | None = None,
    data_collator: Collator | None = None,
    batch_size: int = 8,
) -> datasets.Dataset:
    """``dataset`` with draws from ``teacher``'s prediction of each label, for distillation.

    The columns ``teacher_draws`` and ``teacher_info`` are added, or replaced. The result is
    mapped from a file in the cache folder of ``datasets``, which is deleted when Python exits:
    keep it with ``save_to_disk`` or ``to_parquet``.

    Args:
        dataset: Items as ``Trainer`` takes them. For a causal teacher, ``input_ids`` are enough.
        teacher: A causal or sequence-to-sequence model, or a classifier of tokens, sequences or
            images. It runs in evaluation mode, on its own device.
        draws: How many classes are drawn for each label, from 1 to 256.
        temperature: Divides the teacher's logits. It is stored with the data.
        num_classes: Draws from the first so many classes, for a teacher whose vocabulary is
            padded wider than the student's.
        data_collator: Needed only if it makes inputs or labels that the items lack.
        batch_size: How many items the teacher runs on at once.
    """
    if not isinstance(dataset, datasets.Dataset):
        raise TypeError(
            f"dataset must be a datasets.Dataset, got a {type(dataset).__name__}. Of a "
            "DatasetDict, pass the training split. Make one of a list with Dataset.from_list, "
            "and of a stream with Dataset.from_generator"
        )
    capture = Capture(
        teacher,
        draws=draws,
        temperature=temperature,
        num_classes=num_classes,
        data_collator=data_collator,
        batch_size=batch_size,
    )
    form = dataset.format
    if form["type"] == "custom":
        readable = dataset
    else:  # a collator may count on tensors, and an unused image should not be decoded
        kind = form["type"] if form["type"] in ("torch", "numpy") else None
        visible = dataset.column_names if form["output_all_columns"] else form["columns"]
        readable = dataset.with_format(kind, capture.columns_read(visible))

    info = dataset.info.copy()
    added = pa.schema({DRAWS_COLUMN: DRAWS_TYPE, INFO_COLUMN: INFO_TYPE})
    kept = without(dataset.features, *COLUMNS)
    info.features = datasets.Features(kept | datasets.Features.from_arrow_schema(added))
    # Not by map(), whose cache would be keyed by a pickle of the teacher.
    path = str(_folder_until_exit(datasets.config.HF_DATASETS_CACHE) / "draws.arrow")
    progress = datasets.utils.tqdm(desc="Drawing from the teacher", total=len(dataset), unit="item")
    with progress, ArrowWriter(features=info.features, path=path) as writer:
        stored, step = dataset.with_format("arrow"), _SORTED_BATCHES * batch_size
        waiting, size = [], 0
        for first in range(0, len(dataset), step):
            numbers = range(len(dataset))[first : first + step]
            waiting.append(capture.add(stored[numbers], readable.__getitems__(numbers), first))
            progress.update(len(numbers))
            size += waiting[-1].nbytes
            if size > _WRITTEN_BYTES or numbers.stop == len(dataset):
                writer.write_table(pa.concat_tables(waiting))
                waiting, size = [], 0
        writer.finalize()
    result = datasets.Dataset.from_file(path, info, dataset.split)
    is_whole = set(form["columns"]) == set(dataset.column_names)
    columns = None if is_whole else list(dict.fromkeys([*form["columns"], *COLUMNS]))
    result.set_format(**form | {"columns": columns})
    return result


class _Document(NamedTuple):
    """One row of the teacher's batch: an item, or one of those packed in it, without padding."""

    item: int  # for errors
    padded: dict[str, Tensor]  # inputs with an entry for each token
    joined: dict[str, Tensor]  # other inputs, with a batch dimension
    labels: Tensor  # those that the teacher predicts
    rows: Tensor  # for each of them, its row among the draws
    copies: int  # how many of its length fit in its item

    @property
    def length(self) -> int:
        return len(self.padded.get("input_ids", self.labels))

    def seeds(self) -> Tensor:
        """One for each label, from the content alone."""
        digest = hashlib.blake2b(digest_size=7)  # which leaves room to add a position
        inputs = without(self.padded | self.joined, "attention_mask", "position_ids")
        for _, tensor in sorted(inputs.items()):
            digest.update(np.ascontiguousarray(tensor.numpy()).data)
        return int.from_bytes(digest.digest(), "little") + torch.arange(len(self.labels))


class Capture:
    """Adds a teacher's draws to tables of items. The arguments are ``add_teacher_draws``'s."""

    def __init__(
        self,
        teacher: nn.Module,
        *,
        draws: int = 64,
        temperature: float = 1.0,
        num_classes: int | None = None,
        data_collator: Collator | None = None,
        batch_size: int = 8,
    ) -> None:
        if not isinstance(teacher, nn.Module):
            raise TypeError(f"teacher must be a loaded model, got a {type(teacher).__name__}")
        self._teacher, self._collator = teacher, data_collator
        self._draws = checked_count("draws", draws, 1, MAX_DRAWS)
        self._temperature = checked_temperature(temperature)
        self._batch_size = checked_count("batch_size", batch_size, 1)
        if num_classes is not None:
            num_classes = checked_count("num_classes", num_classes, 2)
        self._kept_classes = num_classes
        self._base = base_model(teacher)
        self._config: Any = getattr(self._base, "config", None)
        self._parameters = set(inspect.signature(self._base.forward).parameters)
        weights = itertools.chain(teacher.parameters(), teacher.buffers())
        weight = next((each for each in weights if each.is_floating_point()), torch.empty(0))
        # Accelerate's hooks move the inputs of a model whose weights are offloaded.
        self._device = torch.device("cpu") if weight.is_meta else weight.device
        self._dtype = weight.dtype
        self._predictor: Predictor | None = None
        self._classes = num_classes or 0  # until the teacher's own count is known

    def __call__(self, items: pa.Table, first_item: int = 0) -> pa.Table:
        """``items`` with the teacher's columns. Errors number the items from ``first_item``."""
        step, read = _SORTED_BATCHES * self._batch_size, self.columns_read(items.column_names)
        parts = ((items.slice(at, step), first_item + at) for at in range(0, len(items) or 1, step))
        return pa.concat_tables(
            self.add(part, part.select(read).to_pylist(), first) for part, first in parts
        )

    def columns_read(self, names: Sequence[str]) -> list[str]:
        """Those that a trainer would keep, or all if the inputs are still to be made."""
        if not self._parameters.intersection(names).difference(_LABEL_NAMES):
            return [name for name in names if name not in COLUMNS]
        return [name for name in names if name in {*self._parameters, *_LABEL_NAMES, *_MASK_NAMES}]

    def add(self, table: pa.Table, items: Sequence[Item], first_item: int) -> pa.Table:
        """``table`` with the draws for ``items``, which are its rows as a data loader gets them."""
        labels: list[Tensor] = []
        documents: list[_Document] = []
        count = 0
        with keeping_random_state(self._device):
            for number, item in enumerate(items, first_item):
                own, found = self._read(item, number, count)
                labels.append(own)
                documents += found
                count += int((own != IGNORED).sum())
            drawn = torch.full((count, self._draws), NO_TEACHER, dtype=torch.int32)
            in_evaluation_mode(self._teacher, lambda: self._draw(documents, drawn))
        for number, own in enumerate(labels, first_item):
            self._check_labels(own, number)
        return with_draws(
            table,
            np.array([len(own) for own in labels], np.int64),
            torch.cat([torch.zeros(0, dtype=torch.int64), *labels]).numpy(),
            drawn.numpy(),
            temperature=self._temperature,
            num_classes=self._classes,
        )

    # ---- From an item to its documents -----------------------------------------------------------

    def _read(self, item: Item, number: int, first_row: int) -> tuple[Tensor, list[_Document]]:
        """The label at each of the item's positions, and what the teacher must run on."""
        item = {name: item[name] for name in self.columns_read(list(item))}
        item = {name: value for name, value in item.items() if value is not None}
        is_empty = "input_ids" in item and not len(item["input_ids"])
        if self._collator is None or is_empty:
            names = self._parameters.union(_LABEL_NAMES, _MASK_NAMES).intersection(item)
            batch = {name: _to_tensor(item[name], name, number)[None] for name in names}
        else:
            batch = self._collated(item, number)
        for name in _LABEL_NAMES[1:]:
            if name in batch:
                batch.setdefault("labels", batch.pop(name))
        if not self._parameters.intersection(batch).difference(_LABEL_NAMES, _MASK_NAMES):
            raise ValueError(
                f"item {number} has no input of a {type(self._base).__name__}, only "
                f"{sorted(item)}: tokenise the data set, or pass a data_collator that does"
            )
        if self._predictor is None:
            self._start({name: value[0] for name, value in batch.items() if len(value)})

        if self._task is Task.SEQUENCE_CLASSIFICATION:
            labels = _class_label(batch, number)
        elif self._task is Task.SEQ2SEQ or "input_ids" not in batch:
            labels, batch = self._target_labels(item, batch, number)
        else:
            labels, batch = self._token_labels(item, batch, number)
        self._check_labels(labels, number)
        is_labelled = labels != IGNORED
        rows = (is_labelled.cumsum(0) + (first_row - 1)).where(is_labelled, NO_ROW)
        documents = self._documents(item, batch, labels, rows, number)
        return labels, [each for each in documents if (each.labels != IGNORED).any()]

    def _start(self, item: Item) -> None:
        self._task = task_of(self._teacher, item)
        problem = getattr(self._config, "problem_type", None)
        if not self._task.labels_tokens and problem not in (None, "single_label_classification"):
            raise ValueError(f"the teacher must predict one class, but is made for {problem}")
        if self._task.generates:  # a label that is too large would fail in the embedding
            self._count_classes(class_count(self._teacher, self._task, item))
        self._predictor = Predictor(self._teacher, self._task)

    def _collated(self, item: Item, number: int) -> dict[str, Tensor]:
        assert self._collator is not None
        batch = self._collator([dict(item)])
        if not isinstance(batch, Mapping):
            raise TypeError(f"data_collator must return a dict, got a {type(batch).__name__}")
        return {
            name: _to_tensor(value, name, number)
            for name, value in batch.items()
            if isinstance(value, Tensor | np.ndarray) and value.ndim
        }

    def _token_labels(
        self, item: Item, batch: dict[str, Tensor], number: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """For labels that line up with ``input_ids``. Both results have the item's positions."""
        tokens = batch["input_ids"]
        if "labels" not in batch and self._task is not Task.CAUSAL:
            raise _no_labels(number)
        for name in ("labels", "attention_mask", "assistant_masks"):
            if batch.get(name, tokens).shape != tokens.shape or tokens.dim() != 2:
                raise ValueError(
                    f"item {number} must have a list of input_ids and as many {name}, got shapes "
                    f"{list(tokens.shape[1:])} and {list(batch.get(name, tokens).shape[1:])}"
                )
        if self._collator is not None and "input_ids" in item:
            own = _to_tensor(item["input_ids"], "input_ids", number)
            is_used = (batch.get("labels", tokens) != IGNORED) & _is_real(batch)
            span = _find(own, tokens[0], is_used[0] & ("labels" in batch), number)
            batch = {name: _cut(value, tokens, span) for name, value in batch.items()}
            if "attention_mask" in item:  # some collators take an item's own padding for tokens
                mask = _to_tensor(item["attention_mask"], "attention_mask", number)
                batch["attention_mask"] = mask[None]
        elif self._collator is not None:  # it has made the tokens, so the padding is its own
            real = _is_real(batch)[0]
            batch = {name: _cut(value, tokens, real) for name, value in batch.items()}
        return self._labels_in(batch, item, number), batch

    def _labels_in(self, batch: dict[str, Tensor], item: Item, number: int) -> Tensor:
        # Not completion_mask, which a trainer may ignore. It can mask more, but not label more.
        is_kept = _is_real(batch) & (batch.get("assistant_masks", torch.ones(())) != 0)
        labels = batch.get("labels", batch["input_ids"].where(is_kept, IGNORED))[0].clone()
        if self._collator is not None and self._task is Task.CAUSAL and "input_ids" in item:
            # Some collators mask a document's first token, which packing may put in mid-row.
            own = _to_tensor(item.get("labels", item["input_ids"]), "labels", number)
            for positions in _split(item, batch, number):
                labels[positions[:1]] = own[positions[:1]]
        return labels

    def _target_labels(
        self, item: Item, batch: dict[str, Tensor], number: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """For a decoder's labels. They, and its inputs, get the item's positions."""
        if "labels" not in batch:
            raise _no_labels(number)
        labels = batch["labels"]
        shift = getattr(self._base, "prepare_decoder_input_ids_from_labels", None)
        given = batch.get("decoder_input_ids")
        if shift and given is not None and labels.numel() and torch.equal(given, shift(labels)):
            batch = without(batch, "decoder_input_ids")  # the model shifts the unpadded labels
        if self._collator is not None and "labels" in item:
            own = _to_tensor(item["labels"], "labels", number)
            span = _find(own, labels[0], labels[0] != IGNORED, number)
            decoder = {name: value for name, value in batch.items() if _is_decoders(name)}
            batch = batch | {name: _cut(value, labels, span) for name, value in decoder.items()}
        return batch["labels"][0], batch

    def _documents(
        self, item: Item, batch: dict[str, Tensor], labels: Tensor, rows: Tensor, number: int
    ) -> Iterator[_Document]:
        made = (name for name in _LAYOUT_NAMES if name not in item)
        inputs = without(batch, *made, *_LABEL_NAMES)
        inputs = {name: value for name, value in inputs.items() if name in self._parameters}
        tokens, target = batch.get("input_ids"), {}
        if self._task is Task.SEQ2SEQ and len(labelled := (labels != IGNORED).nonzero()):
            # Masked labels at the start are padding, unless the decoder has inputs of its own.
            start = 0 if "decoder_input_ids" in inputs else int(labelled[0])
            kept = torch.arange(start, int(labelled[-1]) + 1)
            if "decoder_attention_mask" in inputs:
                kept = kept[inputs["decoder_attention_mask"][0, kept] != 0]
            target = {name: value[0, kept] for name, value in inputs.items() if _is_decoders(name)}
            inputs, labels, rows = without(inputs, *target), labels[kept], rows[kept]
            target["labels"] = labels  # they are the decoder's input
        if tokens is None or tokens.dim() != 2:
            yield _Document(number, target, inputs, labels, rows, 1)
            return

        by_token = {name: v[0] for name, v in inputs.items() if v.shape[:2] == tokens.shape}
        joined = without(inputs, *by_token)
        if "attention_mask" in self._parameters:
            by_token["attention_mask"] = torch.ones_like(tokens[0])
        is_aligned = self._task in (Task.CAUSAL, Task.TOKEN_CLASSIFICATION)
        parts = _split(item, batch, number) if is_aligned else [_is_real(batch)[0].nonzero()[:, 0]]
        length = sum(map(len, parts))
        for positions in filter(len, parts):
            padded = {name: value[positions] for name, value in by_token.items()} | target
            own, own_rows = (labels[positions], rows[positions]) if is_aligned else (labels, rows)
            if self._task is Task.CAUSAL:
                own[0] = IGNORED
            yield _Document(number, padded, joined, own, own_rows, length // len(positions))

    # ---- From documents to draws -----------------------------------------------------------------

    def _draw(self, documents: list[_Document], drawn: Tensor) -> None:
        for group in self._batches(documents):
            self._draw_batch(group, drawn)

    def _batches(self, documents: list[_Document]) -> Iterator[list[_Document]]:
        """Longest first, so that each fits in the memory that the first one freed."""
        alike = defaultdict(list)
        for document in sorted(documents, key=lambda each: -each.length):
            shapes = sorted((name, value.shape) for name, value in document.joined.items())
            alike[(*sorted(document.padded), *shapes)].append(document)
        for group in alike.values():
            is_alone = "input_ids" in group[0].padded and self._pad_token() is None
            at = 0
            while at < len(group):
                size = 1 if is_alone else self._batch_size * group[at].copies
                yield group[at : at + size]
                at += size

    def _pad_token(self) -> int | None:
        """None if the teacher could not tell padding from tokens."""
        if self._task is not Task.CAUSAL and "attention_mask" not in self._parameters:
            return None
        if self._task.labels_tokens:
            return 0
        config = self._config  # a classifier may find an item's last token by the padding
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        return getattr(config, "pad_token_id", None)

    def _collate(self, group: list[_Document]) -> dict[str, Any]:
        def pad(tensors: Iterator[Tensor], value: int) -> Tensor:
            return pad_sequence(list(tensors), batch_first=True, padding_value=value)

        batch = {name: torch.cat([each.joined[name] for each in group]) for name in group[0].joined}
        for name in group[0].padded:
            value = self._pad_token() if name == "input_ids" else 0
            batch[name] = pad((each.padded[name] for each in group), value or 0)
        batch["labels"] = labels = pad((each.labels for each in group), IGNORED)
        batch[ROWS] = torch.arange(labels.numel()).view_as(labels).where(labels != IGNORED, NO_ROW)
        moved = {
            name: value.to(self._device, self._dtype if value.is_floating_point() else None)
            for name, value in batch.items()
        }
        return moved | ({"use_cache": False} if "use_cache" in self._parameters else {})

    def _draw_batch(self, group: list[_Document], drawn: Tensor) -> None:
        assert self._predictor is not None
        batch = self._collate(group)
        try:
            states, _, entries, to_logits = self._predictor(batch)
        except IndexError as error:
            raise ValueError(
                f"the teacher cannot read one of the items {sorted({each.item for each in group})}"
                f": it has a token that the teacher lacks, or too many ({group[0].length} at most)"
            ) from error
        predicted = (entries != NO_ROW).nonzero()[:, 0]
        entries = entries[predicted].cpu()
        if len(entries) != (wanted := int((batch["labels"] != IGNORED).sum())):
            raise ValueError(f"the teacher made {len(entries)} predictions for {wanted} labels")
        rows, seeds = (
            pad_sequence(tensors, batch_first=True).flatten()[entries]
            for tensors in ([each.rows for each in group], [each.seeds() for each in group])
        )
        chunks = -(-len(rows) // (CPU_CHUNK_ROWS if states.is_cpu else GPU_CHUNK_ROWS))
        parts = []
        for at, own_seeds in zip(
            predicted.to(states.device).tensor_split(chunks),
            seeds.to(states.device).tensor_split(chunks),
            strict=True,
        ):
            logits = to_logits(states[at])
            self._count_classes(logits.shape[1])
            kept = logits[:, : self._classes]
            parts.append(draw_with_seeds(kept, own_seeds, self._draws, self._temperature))
            del logits, kept  # before the next chunk's are made
        drawn[rows] = found = torch.cat(parts).cpu()
        if len(failed := entries[found[:, 0] < 0]):
            item = min(group[int(at)].item for at in failed // batch["labels"].shape[1])
            raise ValueError(
                f"the teacher's logits for item {item} are not finite. If it overflows in "
                "float16, load it in bfloat16 or float32"
            )

    def _count_classes(self, count: int) -> None:
        if count < 2:
            raise ValueError("the teacher must predict one class of several, but has one output")
        if self._kept_classes is not None and self._kept_classes > count:
            raise ValueError(f"num_classes is {self._kept_classes}, but the teacher has {count}")
        self._classes = self._kept_classes or count

    def _check_labels(self, labels: Tensor, number: int) -> None:
        if labels.is_floating_point() or labels.dim() != 1:
            raise ValueError(
                f"the labels of item {number} must be a list of integers, "
                f"got {labels.dtype} {list(labels.shape)}"
            )
        is_outside = (labels != IGNORED) & ((labels < 0) | (labels >= self._classes))
        if self._classes and is_outside.any():
            whose = "the teacher's" if self._kept_classes is None else "the first"
            raise ValueError(
                f"item {number} has the label {int(labels[is_outside][0])}, "
                f"which is not among {whose} {self._classes} classes"
            )


def _to_tensor(value: Any, name: str, number: int) -> Tensor:
    """As int64 or float32, so that a seed does not depend on how its item was stored."""
    try:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"the {name!r} of item {number} is not an array of numbers: convert it, or pass a "
            "data_collator that does"
        ) from error
    if tensor.is_floating_point() and tensor.numel():
        return tensor.detach().to("cpu", torch.float32)
    return tensor.to("cpu", torch.bool if tensor.dtype is torch.bool else torch.int64)


def _class_label(batch: Mapping[str, Tensor], number: int) -> Tensor:
    if "labels" not in batch:
        raise _no_labels(number)
    label = batch["labels"].flatten()
    if not label.is_floating_point() and len(label) == 1:
        return label.long()
    if len(label) < 2 or (label < 0).any() or abs(float(label.sum()) - 1) > 0.02:
        raise ValueError(
            f"item {number} must have one class number, or probabilities that sum to 1, "
            f"got {label.tolist()}"
        )
    return label.float().argmax()[None]


def _find(own: Tensor, collated: Tensor, is_used: Tensor, number: int) -> slice:
    """Where the collator has put an item's tokens, between its padding."""
    spare = len(collated) - len(own)
    spans = [slice(start, start + len(own)) for start in (0, spare) if spare >= 0]
    for span in sorted(spans, key=lambda span: -int(is_used[span].sum())):
        if ((collated[span] == own) | (collated[span] == IGNORED)).all():
            return span
    raise ValueError(
        f"data_collator changes the tokens of item {number}, so its draws would not line up. It "
        "may pad them and mask labels: truncate or edit them in the data set"
    )


def _cut(value: Tensor, like: Tensor, span: slice | Tensor) -> Tensor:
    return value[:, span] if value.shape[:2] == like.shape else value


def _split(item: Item, batch: Mapping[str, Tensor], number: int) -> Sequence[Tensor]:
    """The positions of each document's tokens."""
    is_real = _is_real(batch)
    real = is_real[0].nonzero()[:, 0]
    if "seq_lengths" in item:
        ends = _to_tensor(item["seq_lengths"], "seq_lengths", number).cumsum(0)
        if (total := int(ends[-1]) if len(ends) else 0) != len(real):
            raise ValueError(
                f"item {number} has {len(real)} tokens, but its seq_lengths sum to {total}"
            )
        return real.tensor_split(ends[:-1])
    positions = batch.get("position_ids")
    if positions is None or positions.shape != is_real.shape:
        return [real]
    return real.tensor_split((positions[0, real].diff() <= 0).nonzero()[:, 0] + 1)


def _is_real(batch: Mapping[str, Tensor]) -> Tensor:
    """Which of ``input_ids`` are not padding."""
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"])) != 0


def _is_decoders(name: str) -> bool:
    return name == "labels" or name.startswith("decoder_")


def _no_labels(number: int) -> ValueError:
    return ValueError(
        f"item {number} has no 'labels' or 'label': add them, or pass a data_collator that does"
    )


def _folder_until_exit(parent: Path) -> Path:
    """Not the system's temporary folder, which is often in memory."""
    Path(parent).mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="teacher-draws-", dir=parent)
    # Unlike atexit, this runs when a forked worker ends, and only in the process that asks for it.
    options = {"ignore_errors": True}
    multiprocessing.util.Finalize(None, shutil.rmtree, (folder,), options, exitpriority=0)
    return Path(folder)
