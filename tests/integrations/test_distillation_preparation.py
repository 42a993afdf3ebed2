"""Data with draws is prepared for ``SFTTrainer`` as TRL prepares it, with the draws in line."""

from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.libraries import needs

from .named_draws import TOKENS, assert_named, edited, load, named, new_items
from .tiny import PAD, new_arguments, new_tokenizer, sweeps

needs("trl")

from trl import SFTConfig, SFTTrainer, pack_dataset  # noqa: E402
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as TrlCollator  # noqa: E402

from softtarget_ext.integrations.transformers import _datasets  # noqa: E402
from softtarget_ext.integrations.transformers._draws import (  # noqa: E402
    prepare_for_sft,
    without_draws,
)

FIRST_TOKENS = {ids[0] for ids in TOKENS}
LAYOUTS = {
    "whole": {"max_length": None},
    "keep_start": {"max_length": 3},  # which leaves some items without a label
    "keep_end": {"max_length": 3, "truncation_mode": "keep_end"},
    "bfd": {"packing": True, "max_length": 7},
    "bfd_split": {"packing": True, "packing_strategy": "bfd_split", "max_length": 4},
    "wrapped": {"packing": True, "packing_strategy": "wrapped", "max_length": 7},
    "shuffled": {"packing": True, "max_length": 12, "shuffle_dataset": True},
}
FORMS = {
    "stored": lambda data: data.shuffle(0),
    "stream": lambda data: data.to_iterable_dataset(2),
    "mapped stream": lambda data: data.to_iterable_dataset().map(lambda item: item),
}
MASKED = [
    {
        "input_ids": ids,
        "completion_mask": [int(at >= 2) for at in range(len(ids))],
        "assistant_masks": [int(token % 4 > 0) for token in ids],
    }
    for ids in TOKENS
]


pytestmark = pytest.mark.filterwarnings("ignore:The `'keep_end'` truncation mode is deprecated")


def preparation(folder, is_completion_only=False, **options):
    """TRL's own, with its arguments. Tokenised data needs no more of a trainer than this."""
    args = new_arguments(folder, SFTConfig, bf16=False, **options)
    trainer = SimpleNamespace(completion_only_loss=is_completion_only)

    def prepare(dataset):
        arguments = new_tokenizer(), args, args.packing, None, "train"
        return SFTTrainer._prepare_dataset(trainer, dataset, *arguments)

    return prepare, args


def assert_prepared_as_by_trl(dataset, prepare, args):
    prepared, expected = prepare_for_sft(prepare, dataset, args), prepare(without_draws(dataset))
    assert list(without_draws(prepared)) == list(expected)
    collator = TrlCollator(PAD, pad_to_multiple_of=4)
    labels = [y for item in expected for y in collator([item])["labels"][0, 1:].tolist()]
    with mock.patch.object(_datasets, "to_table", side_effect=AssertionError("left Arrow")):
        assert_named(
            load(prepared, collator), [y for y in labels if y not in {-100, *FIRST_TOKENS}]
        )


@pytest.mark.parametrize("form", ["stored", "stream", *sweeps("mapped stream")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(tmp_path, layout, form):
    dataset = named(new_items()).add_column("source", [str(ids) for ids in TOKENS])
    assert_prepared_as_by_trl(FORMS[form](dataset), *preparation(tmp_path, **LAYOUTS[layout]))


@pytest.mark.parametrize("layout", ["keep_end", "wrapped"])
@pytest.mark.parametrize(
    ("columns", "option", "is_completion_only"),
    [([], None, False), ([], True, True), (["prompt", "completion"], None, True)],
)
def test_labels_are_made_of_masks(tmp_path, layout, columns, option, is_completion_only):
    dataset = named([item | dict.fromkeys(columns, "text") for item in MASKED])
    options = LAYOUTS[layout] | {"completion_only_loss": option}
    assert_prepared_as_by_trl(dataset, *preparation(tmp_path, is_completion_only, **options))


@pytest.mark.sweep
def test_more_items_than_one_step_of_packing_takes(tmp_path):
    dataset = named(new_items() * 100)
    assert_prepared_as_by_trl(dataset, *preparation(tmp_path, **LAYOUTS["bfd_split"]))


def test_truncation_may_drop_every_item_of_a_step(tmp_path):
    dataset = named(new_items()[1:2] * 70 + new_items())
    assert_prepared_as_by_trl(dataset, *preparation(tmp_path, **LAYOUTS["keep_start"]))


def test_data_that_the_user_has_packed(tmp_path):
    dataset = pack_dataset(named([{"input_ids": ids} for ids in TOKENS]), 12)
    assert_prepared_as_by_trl(dataset, *preparation(tmp_path))


@pytest.mark.parametrize("form", ["stored", "stream"])
def test_truncation_does_not_hide_a_wrong_length(tmp_path, form):
    shorter = dict.fromkeys(["input_ids", "labels"], lambda tokens: tokens[1:])
    prepare, args = preparation(tmp_path, **LAYOUTS["keep_start"])
    with pytest.raises(ValueError, match="8 positions, but draws for 9"):
        list(prepare_for_sft(prepare, FORMS[form](edited(named(new_items()), 8, **shorter)), args))


def test_text_that_would_be_tokenised_anew_is_refused(tmp_path):
    dataset = named(new_items()).select_columns(["teacher_draws", "teacher_info"])
    prepare, args = preparation(tmp_path)
    with pytest.raises(ValueError, match="tokenise its text anew"):
        prepare_for_sft(prepare, dataset.add_column("text", ["w2 w3"] * len(TOKENS)), args)


def test_a_preparation_with_steps_of_its_own_is_refused(tmp_path):
    prepare, args = preparation(tmp_path)

    def labelling_everything(dataset):
        return prepare(dataset).map(lambda item: {"labels": item["input_ids"]})

    with pytest.raises(ValueError, match=r"prepares \['labels'\] in a way"):
        prepare_for_sft(labelling_everything, named(new_items()), args)
