"""Stored draws reach a batch beside their own tokens, from any data set and any collator."""

import pickle
from functools import partial
from unittest import mock

import pytest
import torch

from tests.support.libraries import needs

from .named_draws import (
    CLASSES,
    DRAWS,
    TOKENS,
    DrawsCollator,
    Task,
    assert_named,
    edited,
    load,
    masking_prompts,
    named,
    new_items,
    predicted,
)
from .tiny import PAD, hf, new_tokenizer

needs("trl")

import datasets  # noqa: E402
from trl import pack_dataset  # noqa: E402
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as TrlCollator  # noqa: E402

from softtarget_ext.integrations.transformers import _datasets  # noqa: E402
from softtarget_ext.integrations.transformers._draws import has_draws, without_draws  # noqa: E402

PADDED = TrlCollator(PAD)
UNLABELLED = [{"input_ids": ids} for ids in TOKENS]
COLUMNS = ["teacher_draws", "teacher_info"]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def reloaded(dataset, folder):
    dataset.save_to_disk(folder / "arrow")
    return datasets.load_from_disk(folder / "arrow")


def through_parquet(dataset, folder, kind=datasets.Dataset):
    dataset.to_parquet(path := str(folder / "items.parquet"), batch_size=3)
    return kind.from_parquet(path, **{"cache_dir": folder} if kind is datasets.Dataset else {})


def through_json(dataset, folder):
    """Which widens every type."""
    dataset.to_json(path := str(folder / "items.jsonl"))
    return datasets.Dataset.from_json(path, cache_dir=folder)


def only_tokens(batch):
    return {name: batch[name] for name in ("input_ids", "labels")}


ARROW_FORMS = {
    "in memory": lambda data, _: data,
    "arrow files": reloaded,
    "parquet": through_parquet,
    "json": through_json,
    "shuffled": lambda data, _: data.shuffle(0),
    "concatenated": lambda data, _: datasets.concatenate_datasets(
        [data.select([9, 1, 3]), data.shuffle(0).filter(lambda x: x["input_ids"] != TOKENS[2])]
    ),
    "torch": lambda data, _: data.with_format("torch"),
    "numpy": lambda data, _: data.with_format("numpy"),
    "hidden columns": lambda data, _: data.with_format("torch", ["input_ids", "labels"]),
    "transformed": lambda data, _: data.with_transform(only_tokens),
    "no companion": lambda data, _: data.remove_columns("teacher_info"),
    "stream": lambda data, _: data.to_iterable_dataset(3).shuffle(0, buffer_size=4),
    "torch stream": lambda data, _: data.to_iterable_dataset().with_format("torch"),
    "parquet stream": partial(through_parquet, kind=datasets.IterableDataset),
}
PYTHON_FORMS = {
    "list": lambda data, _: data.to_list(),
    "list of tensors": lambda data, _: list(data.with_format("torch")),
    "list of arrays": lambda data, _: list(data.with_format("numpy")),
    "subset": lambda data, _: torch.utils.data.Subset(data, [4, 0, 7, 8, 2]),
    "mapped stream": lambda data, _: data.to_iterable_dataset().map(lambda item: item),
    "own stream": lambda data, _: Stream(data.to_list()),
}


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")  # TRL's collator
@pytest.mark.parametrize("form", ARROW_FORMS | PYTHON_FORMS)
def test_each_form_of_data_set(tmp_path, form):
    dataset = (ARROW_FORMS | PYTHON_FORMS)[form](named(new_items(), temperature=0.7), tmp_path)
    plain = list(without_draws(dataset))
    assert has_draws(dataset)
    assert not has_draws(plain)
    with mock.patch.object(_datasets, "to_table", wraps=_datasets.to_table) as from_python:
        assert_named(load(dataset, PADDED), predicted(plain))
    assert from_python.called == (form in PYTHON_FORMS)
    temperature = DrawsCollator(dataset, PADDED, Task.CAUSAL, CLASSES, None).temperature
    assert temperature == (None if form == "no companion" else pytest.approx(0.7))


def padding(kind, side, **options):
    return kind(new_tokenizer(side), **options)


def shifting(items):
    batch = PADDED(items)
    return {"input_ids": batch["input_ids"][:, :-1], "shift_labels": batch["labels"][:, 1:]}


def two_in_a_row(items):
    pairs = [items[at : at + 2] for at in range(0, len(items), 2)]
    return PADDED(
        [
            {name: [t for item in pair for t in item[name]] for name in ("input_ids", "labels")}
            | {"seq_lengths": [len(item["input_ids"]) for item in pair]}
            for pair in pairs
        ]
    )


def editing_its_items(items):
    for item in items:
        item["input_ids"] = [1, *item["input_ids"]]
        item["labels"] = [-100, *item.pop("labels")]
    return PADDED(items)


COLLATORS = {
    "trl": PADDED,
    "trl, multiple": TrlCollator(PAD, pad_to_multiple_of=8),
    "padding-free": TrlCollator(PAD, padding_free=True),
    "padding-free, multiple": TrlCollator(PAD, padding_free=True, pad_to_multiple_of=8),
    "flattening": hf.DataCollatorWithFlattening(),
    "right": padding(hf.DataCollatorForSeq2Seq, "right", pad_to_multiple_of=4),
    "left": padding(hf.DataCollatorForSeq2Seq, "left", pad_to_multiple_of=4),
    "left, no mask": lambda items: only_tokens(padding(hf.DataCollatorForSeq2Seq, "left")(items)),
    "shift_labels": shifting,
    "two in a row": two_in_a_row,
    "adding a token": editing_its_items,
}


@pytest.mark.parametrize("name", COLLATORS)
def test_each_layout_of_a_causal_batch(name):
    items = new_items()
    assert_named(load(named(items), COLLATORS[name]), predicted(items))


@pytest.mark.parametrize("side", ["left", "right"])
def test_items_without_labels(side):
    collator = padding(hf.DataCollatorForLanguageModeling, side, mlm=False, pad_to_multiple_of=4)
    assert_named(load(named(UNLABELLED), collator), predicted(UNLABELLED))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("task", "kind"),
    [
        (Task.SEQ2SEQ, hf.DataCollatorForSeq2Seq),
        (Task.TOKEN_CLASSIFICATION, hf.DataCollatorForTokenClassification),
        (Task.SEQUENCE_CLASSIFICATION, hf.DataCollatorWithPadding),
    ],
)
def test_the_other_tasks(task, kind, side):
    items = new_items(task)
    dataset = named(items, task)
    for form in (dataset, dataset.to_iterable_dataset(), dataset.remove_columns("teacher_info")):
        assert_named(load(form, padding(kind, side), task), predicted(items, task))


@pytest.mark.parametrize("side", ["left", "right"])
def test_items_that_are_already_padded(side):
    batch = padding(hf.DataCollatorForSeq2Seq, side)(new_items())
    items = [{name: rows[at].tolist() for name, rows in batch.items()} for at in range(len(TOKENS))]
    for collator in (hf.default_data_collator, COLLATORS["left"], COLLATORS["right"]):
        assert_named(load(named(items), collator), predicted(items))


def test_a_collator_that_tokenises():
    def collator(items):
        return PADDED([{"input_ids": list(map(int, item["text"].split()))} for item in items])

    texts = [" ".join(map(str, ids)) for ids in TOKENS]
    dataset = named(UNLABELLED).add_column("text", texts).remove_columns("input_ids")
    assert_named(load(dataset, collator), predicted(UNLABELLED))


@pytest.mark.parametrize("cut", [slice(5), slice(-5, None)])
def test_a_collator_that_truncates_and_masks_repeated_labels(cut):
    """The labels alone would fit at either end."""

    def collator(items):
        tokens = [item["input_ids"][cut] for item in items]
        labels = [[3 if token % 3 else -100 for token in ids] for ids in tokens]
        cut_items = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
        return COLLATORS["left"](cut_items)

    task = Task.TOKEN_CLASSIFICATION
    dataset = named([item | {"labels": item["input_ids"]} for item in UNLABELLED], task).map(
        lambda item: {
            "labels": [3] * len(item["labels"]),
            "teacher_info": [entry | {"label": 3} for entry in item["teacher_info"]],
        }
    )
    for batch in load(dataset, collator, task):
        assert torch.equal(batch[DRAWS][..., 0], batch["input_ids"].where(batch["labels"] == 3, -1))


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_data_that_the_user_has_packed(strategy, is_stream):
    dataset = named(new_items())
    packed = pack_dataset(dataset.to_iterable_dataset() if is_stream else dataset, 7, strategy)
    batches = load(packed, TrlCollator(PAD, padding_free=strategy != "wrapped"))
    assert_named(batches, [y for batch in batches for y in predicted(_rows(batch))])


def _rows(batch):
    return [{"labels": row} for row in batch["labels"].tolist()]


def test_masking_more_is_fine():
    dataset = named(UNLABELLED).map(lambda item: {"labels": masking_prompts(item["input_ids"])})
    assert_named(load(dataset, PADDED), predicted(new_items()))


def test_the_collator_may_mask_what_has_no_draws():
    def collator(items):
        return PADDED([item | {"labels": masking_prompts(item["input_ids"])} for item in items])

    dataset = named(new_items()).remove_columns("labels")
    assert_named(load(dataset, collator), predicted(new_items()))


def test_a_first_entry_may_be_empty():
    dataset = named(UNLABELLED).remove_columns("teacher_info")
    dataset = dataset.map(lambda item: {"teacher_draws": [[], *item["teacher_draws"][1:]]})
    for collator in (PADDED, editing_with_labels):
        assert_named(load(dataset, collator), predicted(UNLABELLED))


def editing_with_labels(items):
    return editing_its_items([item | {"labels": item["input_ids"]} for item in items])


@pytest.mark.parametrize("placeholder", [None, dict.fromkeys(["input_ids", "labels", *COLUMNS])])
def test_placeholders_are_dropped(placeholder):
    def collator(items):
        return PADDED([item for item in items if item and item["input_ids"]])

    items = named(new_items()).to_list()
    items = [placeholder, *items[:5], placeholder, *items[5:]]
    dataset = datasets.Dataset.from_list(items) if placeholder else items
    assert_named(load(dataset, collator), predicted(new_items()))


def test_a_dropped_item_does_not_lend_its_draws_to_one_with_its_label():
    def collator(items):
        return hf.default_data_collator([item for item in items if item["pixels"]])

    items = [
        {"pixels": pixels, "label": 1, "teacher_draws": [[number]]}
        for number, pixels in enumerate([None, [0.5]])
    ]
    (batch,) = load(items, collator, Task.SEQUENCE_CLASSIFICATION)
    assert batch[DRAWS].tolist() == [[1]]


def test_the_scan_runs_no_transform_but_finds_a_part_without_draws():
    transform = mock.Mock(wraps=only_tokens)
    whole = named(new_items())
    DrawsCollator(whole.with_transform(lambda x: transform(x)), PADDED, Task.CAUSAL, CLASSES, None)
    assert [len(call.args[0]["labels"]) for call in transform.call_args_list] == [1]
    joined = datasets.concatenate_datasets([whole, whole.remove_columns(COLUMNS)])
    with pytest.raises(ValueError, match="item 11 of the training set has no 'teacher_draws'"):
        DrawsCollator(joined.with_transform(only_tokens), PADDED, Task.CAUSAL, CLASSES, None)


def test_class_probabilities():
    task = Task.SEQUENCE_CLASSIFICATION
    dataset = named(new_items(task), task).map(
        lambda item: {"labels": [float(n == item["label"]) for n in range(CLASSES)]},
        remove_columns="label",
    )
    batches = load(dataset, padding(hf.DataCollatorWithPadding, "right"), task)
    assert_named(batches, predicted(new_items(task), task))


def test_fewer_draws_are_repeated_to_a_common_number():
    items = new_items()
    dataset = datasets.concatenate_datasets([named(items[:5], width=2), named(items[5:], width=3)])
    batches = load(dataset, PADDED)
    assert_named(batches, predicted(items))
    assert {batch[DRAWS].shape[-1] for batch in batches} == {6}
    assert_named(load(dataset.to_iterable_dataset(), PADDED), predicted(items))


@pytest.mark.parametrize("form", ["in memory", "stream", "list", "mapped stream"])
@pytest.mark.parametrize("keep", [None, {"input_ids", "labels", "teacher_draws"}])
def test_the_collator_sees_only_its_columns(form, keep):
    dataset = named(new_items()).add_column("source", ["web"] * len(TOKENS))
    collator = mock.Mock(wraps=PADDED)
    load((ARROW_FORMS | PYTHON_FORMS)[form](dataset, None), collator, keep=keep)
    seen = {name for call in collator.call_args_list for item in call.args[0] for name in item}
    assert seen == {"input_ids", "labels"} | ({"source"} if keep is None else set())


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.parametrize("form", ["arrow files", "stream"])
def test_loader_workers(tmp_path, form):
    dataset = ARROW_FORMS[form](named(new_items()), tmp_path)
    dataset = dataset if form != "stream" else named(new_items()).to_iterable_dataset(2)
    collator = DrawsCollator(dataset, PADDED, Task.CAUSAL, CLASSES, None)
    collator = pickle.loads(pickle.dumps(collator))  # as for workers that are spawned
    options = {"num_workers": 2, "multiprocessing_context": "fork", "collate_fn": collator}
    loader = torch.utils.data.DataLoader(collator.loader_dataset(), 4, **options)
    assert_named(loader, predicted(new_items()))


@pytest.mark.parametrize("collator", [PADDED, hf.default_data_collator])
def test_collators_that_are_given_arrays_make_the_same_batch(collator):
    items = [{"input_ids": ids[:2], "labels": ids[:2], "attention_mask": [1, 1]} for ids in TOKENS]
    dataset = named(items).cast_column("input_ids", datasets.List(datasets.Value("int32")))
    (batch,) = load(dataset, collator, batch_size=len(items))
    del batch[DRAWS]
    torch.testing.assert_close(batch, collator(items))


def test_a_stream_without_its_draws_keeps_its_length():
    class Sized(Stream):
        def __len__(self):
            return len(self.items)

    assert len(without_draws(Sized(TOKENS))) == len(TOKENS)
    assert not hasattr(without_draws(Stream(TOKENS)), "__len__")


def test_a_students_vocabulary_may_be_padded_wider():
    assert_named(load(named(new_items(), num_classes=70), PADDED), predicted(new_items()))
    with pytest.raises(ValueError, match="had 80 classes, but the student has 128256"):
        DrawsCollator(named(new_items()), PADDED, Task.CAUSAL, 128256, None)


def then(other):
    return lambda data: datasets.concatenate_datasets([data, other()])


def last(**changes):
    return partial(edited, number=10, **changes)


def _cut(value):
    return value[:4]


def _rolled(value):
    return value[1:] + value[:1]


def _last_entry(entry):
    return last(teacher_draws=lambda entries: [*entries[:-1], entry])


FAULTS = {
    "wider teacher": (
        then(lambda: named(new_items(), num_classes=96)),
        "had 96 classes, but the student has 80.*num_classes=80",
    ),
    "draw too large": (_last_entry([1, 2, 3, 80]), "class 80, which is outside"),
    "negative draw": (_last_entry([-2] * 4), "class -2, which is outside"),
    "partly no teacher": (_last_entry([1, -1, 2, 3]), "class -1, which is outside"),
    "null draw": (_last_entry([1, None, 2, 3]), "null inside"),
    "null entry": (_last_entry(None), "null inside"),
    "truncated tokens": (last(input_ids=_cut, labels=_cut), "4 positions, but draws for 6"),
    "truncated draws": (
        last(teacher_draws=_cut, teacher_info=_cut),
        "6 positions, but draws for 4",
    ),
    "companion not cut": (
        last(input_ids=_cut, labels=_cut, teacher_draws=_cut),
        "does not line up with 'teacher_info'",
    ),
    "other tokens": (
        last(labels=lambda labels: [*labels[:-1], 7]),
        "position 5 is 7, but the draws there were made for the label 63",
    ),
    "shifted tokens": (last(input_ids=_rolled, labels=_rolled), "does not line up"),
    "shifted draws": (last(teacher_draws=_rolled), "does not line up"),
    "emptied entry": (_last_entry([]), "position 5 has a label but no draws"),
    "labelled now": (last(labels=lambda _: TOKENS[10]), "position 1 has a label but no draws"),
    "temperatures": (
        then(lambda: named(new_items(), temperature=2)),
        "mixes the temperatures 1 and 2",
    ),
    "numbers of draws": (then(lambda: named(new_items(), width=65)), r"\[4, 65\] draws"),
    "a part without draws": (
        then(lambda: named(new_items()).remove_columns(COLUMNS)),
        "has no 'teacher_draws', as after concatenating",
    ),
    "only the companion": (
        lambda data: data.remove_columns("teacher_draws"),
        "has 'teacher_info' but no 'teacher_draws'",
    ),
    "neither column": (lambda data: data.remove_columns(COLUMNS), "has no 'teacher_draws'"),
    "flat draws": (
        lambda data: data.remove_columns(COLUMNS).add_column("teacher_draws", TOKENS),
        "'teacher_draws' must be a list",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_data_is_refused_at_once_or_in_its_batch(fault):
    spoil, message = FAULTS[fault]
    dataset = spoil(named(new_items()))
    for stored in (dataset, dataset.to_list()):
        with pytest.raises(ValueError, match=message):
            DrawsCollator(stored, PADDED, Task.CAUSAL, CLASSES, None)
    with pytest.raises(ValueError, match=message):
        load(dataset.to_iterable_dataset(), PADDED)


@pytest.mark.parametrize(
    "change",
    [_rolled, lambda entries: [[], *entries[:-1]], lambda _: named(UNLABELLED)[1]["teacher_draws"]],
)
def test_draws_that_have_moved_are_refused_where_no_mask_shows_it(change):
    dataset = edited(named(UNLABELLED), 8, teacher_draws=change)
    with pytest.raises(ValueError, match=r"item 8 of the training set: its draws have been moved"):
        DrawsCollator(dataset, PADDED, Task.CAUSAL, CLASSES, None)


def test_the_stored_format_stays_as_it_is():
    item = named([{"input_ids": [5, 6, 7, 8, 9], "labels": [5, -100, 7, 8, 9]}], width=2)[0]
    assert item["teacher_draws"] == [[-1, -1], [], [7, 7], [8, 8], [9, 9]]
    assert item["teacher_info"] == [
        {"label": label, "check_bit": bit, "temperature": 1.0, "num_classes": CLASSES}
        for label, bit in [(5, True), (-100, False), (7, True), (8, True), (9, False)]
    ]


def test_a_fault_is_found_far_into_the_data_and_named():
    dataset = edited(named(new_items() * 20), 205, labels=lambda _: TOKENS[205 % 11])
    with pytest.raises(ValueError, match="item 205 of the training set"):
        DrawsCollator(dataset, PADDED, Task.CAUSAL, CLASSES, None)


def test_data_in_which_no_label_has_a_teacher_is_refused():
    dataset = named([{"input_ids": ids[:1]} for ids in TOKENS])
    with pytest.raises(ValueError, match="no label of the training set has any draws"):
        DrawsCollator(dataset, PADDED, Task.CAUSAL, CLASSES, None)


def test_a_classifiers_classes_and_labels_must_be_the_teachers():
    task, collator = Task.SEQUENCE_CLASSIFICATION, padding(hf.DataCollatorWithPadding, "right")
    dataset = named(new_items(task), task)
    with pytest.raises(ValueError, match=r"had 80 classes, but the student has 81$"):
        DrawsCollator(dataset, collator, task, CLASSES + 1, None)
    with pytest.raises(ValueError, match=r"item 6 .* is 0, but the draws there were made for"):
        DrawsCollator(edited(dataset, 6, label=lambda _: 0), collator, task, CLASSES, None)


@pytest.mark.parametrize("task", Task)
def test_a_collator_that_reorders_is_refused(task):
    kind = hf.DataCollatorForSeq2Seq if task.labels_tokens else hf.DataCollatorWithPadding
    collator = padding(kind, "right")
    with pytest.raises(ValueError, match="must not reorder"):
        load(named(new_items(task), task), lambda items: collator(items[::-1]), task)
