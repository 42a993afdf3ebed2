"""``add_teacher_draws``: each entry is the teacher's prediction of its token in the item alone."""

import multiprocessing
import random
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.libraries import needs

from .tiny import (
    LENGTHS,
    PAD,
    TAGS,
    VOCABULARY,
    draw_tokens,
    hf,
    new_arguments,
    new_data,
    new_model,
    new_tokenizer,
    sweeps,
)

needs("datasets")

import datasets  # noqa: E402
from datasets import Dataset  # noqa: E402

from softtarget_ext.integrations.transformers import _capture, add_teacher_draws  # noqa: E402

DRAWS = 256
NO_TEACHER = [-1] * DRAWS
TOKENS = draw_tokens()
TEXTS = Dataset.from_dict({"input_ids": TOKENS})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def gpt2():
    """Its positions are absolute, so left padding would show. In float64, so that rounding,
    which depends on the batch, moves no draw.
    """
    return new_model("gpt2").double()


def entries(items, teacher, **options):
    dataset = items if isinstance(items, Dataset) else Dataset.from_list(items)
    result = add_teacher_draws(dataset, teacher, **{"draws": DRAWS} | options)
    return result.with_format(None)["teacher_draws"][:]


def assert_drawn_from(rows, logits):
    counts = torch.stack([torch.tensor(row).bincount(minlength=logits.shape[1]) for row in rows])
    torch.testing.assert_close(counts.float(), DRAWS * logits.float().softmax(1), rtol=0, atol=2)


@torch.no_grad()
def assert_predicts(found, teacher, items, change=lambda logits: logits):
    """Against the teacher's logits for each item alone."""
    is_seq2seq = teacher.config.is_encoder_decoder
    for rows, item in zip(found, items, strict=True):
        labels = torch.tensor(item.get("labels", item["input_ids"])).flatten()
        inputs = {"input_ids": torch.tensor([item["input_ids"]])}
        logits = teacher.eval()(**inputs, **{"labels": labels[None]} if is_seq2seq else {}).logits
        logits = change(logits.flatten(0, -2))
        if teacher.can_generate() and not is_seq2seq:
            assert rows[0] == ([] if labels[0] == -100 else NO_TEACHER)
            rows, labels, logits = rows[1:], labels[1:], logits[:-1]
        assert [len(row) for row in rows] == (DRAWS * (labels != -100)).tolist()
        if any(rows):
            assert_drawn_from([row for row in rows if row], logits[labels != -100])


def padded(values, side, filler, length=12):
    padding = [filler] * (length - len(values))
    return padding + values if side == "left" else values + padding


# ---- Teachers ------------------------------------------------------------------------------------


@pytest.mark.parametrize("side", [None, "left", *sweeps("right")])
@pytest.mark.parametrize(
    "name",
    [
        *("gpt2", "gemma2", "t5", "bart", "bert-tags", "bert-classes", "llama-classes"),
        *sweeps("bart-decoder", "llama", "phi", "cohere", "granite", "mixtral", "llama-tags"),
    ],
)
def test_each_kind_of_teacher(name, side):
    teacher, data = new_model(name), new_data(name, side or "right")
    collator = data["data_collator"] if side else None
    if side:
        collator.pad_to_multiple_of = 8  # so that it pads an item that is alone
        collator.model = teacher  # from which a Seq2Seq collator makes the decoder's input
    items = data["train_dataset"]
    assert_predicts(entries(items, teacher, data_collator=collator, batch_size=3), teacher, items)


def test_a_classifier_with_no_padding_token():
    teacher = new_model("llama-classes", pad_token_id=None)
    items = new_data("llama-classes")["train_dataset"]
    assert_predicts(entries(items, teacher), teacher, items)


def test_a_teacher_with_no_attention_mask_sees_no_padding():
    class Teacher(nn.Embedding):
        config = hf.BertConfig(pad_token_id=PAD)

        def forward(self, input_ids):
            return super().forward(input_ids).mean(1)

    torch.manual_seed(0)
    teacher = Teacher(VOCABULARY, TAGS)
    found = entries(TEXTS.add_column("label", [0] * len(TEXTS)), teacher)
    logits = torch.cat([teacher(torch.tensor([ids])).detach() for ids in TOKENS])
    assert_drawn_from([row for (row,) in found], logits)


def test_a_model_that_trl_has_patched(tmp_path):
    needs("trl")
    from trl import SFTConfig, SFTTrainer

    config = new_arguments(tmp_path, SFTConfig, bf16=False)
    trainer = SFTTrainer(new_model(), config, train_dataset=TEXTS, processing_class=new_tokenizer())
    assert_predicts(entries(TEXTS, trainer.model), new_model(), TEXTS)


def test_multiple_choice():
    teacher, data = new_model("bert-choices").eval(), new_data("bert-choices")
    items, collator = data["train_dataset"], data["data_collator"]
    found = entries(items, teacher, data_collator=collator)
    logits = teacher(**collator([dict(item) for item in items])).logits.detach()
    assert_drawn_from([row for (row,) in found], logits)


@pytest.mark.parametrize(
    ("name", "task", "layer"),
    [
        ("llama", "CAUSAL_LM", "v_proj"),
        ("llama", "CAUSAL_LM", "lm_head"),
        ("t5", "SEQ_2_SEQ_LM", "v"),
        ("bert-classes", "SEQ_CLS", "value"),
        ("bert-tags", "TOKEN_CLS", "value"),
    ],
)
def test_an_adapter(name, task, layer):
    needs("peft")
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type=task, target_modules=[layer], init_lora_weights=False)
    teacher, items = get_peft_model(new_model(name), config), new_data(name)["train_dataset"]
    assert_predicts(entries(items, teacher), teacher, items)


def test_a_learned_prompt():
    needs("peft")
    from peft import PromptTuningConfig, get_peft_model

    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    teacher = get_peft_model(new_model(), config)
    assert_predicts(entries(TEXTS, teacher), teacher, TEXTS, lambda logits: logits[3:])


@pytest.mark.parametrize("way", ["stored", "transform", "collator"])
def test_images(way):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 4, "patch_size": 2}
    config = hf.ViTConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=1, num_labels=TAGS, initializer_range=1.0
    )
    torch.manual_seed(0)
    teacher, pixels = hf.ViTForImageClassification(config).eval(), torch.randn(7, 3, 4, 4)
    dataset = Dataset.from_dict({"file": range(7), "label": [n % TAGS for n in range(7)]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=list("abcde")))

    def load(batch):
        return {"pixel_values": pixels[batch["file"]], "label": batch["label"]}

    def collate(items):
        files, labels = (torch.tensor([item[key] for item in items]) for key in ("file", "label"))
        return {"pixel_values": pixels[files], "labels": labels}

    if way == "stored":
        dataset = dataset.map(load, batched=True)
    elif way == "transform":
        dataset = dataset.with_transform(load)
    collator = collate if way == "collator" else None
    result = add_teacher_draws(dataset, teacher, draws=DRAWS, data_collator=collator)
    assert result.format["type"] == dataset.format["type"]
    assert result.features["label"] == dataset.features["label"]
    found = result.with_format(None)["teacher_draws"]
    assert_drawn_from([row for (row,) in found], teacher(pixels).logits.detach())


def test_a_plain_module_and_class_probabilities():
    class Teacher(nn.Linear):
        def forward(self, features):
            return super().forward(features)

    torch.manual_seed(0)
    teacher, features = Teacher(4, 3), 3 * torch.randn(5, 4)
    dataset = Dataset.from_dict({"features": features.tolist(), "label": [[0.2, 0.7, 0.1]] * 5})
    result = add_teacher_draws(dataset, teacher, draws=DRAWS)
    assert_drawn_from([row for (row,) in result["teacher_draws"]], teacher(features).detach())
    info = {"label": 1, "check_bit": mock.ANY, "temperature": 1.0, "num_classes": 3}
    assert result[0]["teacher_info"] == [info]


def test_temperature_and_fewer_classes(gpt2):
    items = [{"input_ids": ids} for ids in draw_tokens(high=10)]
    options = {"temperature": 2.5, "num_classes": 10}
    result = add_teacher_draws(Dataset.from_list(items), gpt2, draws=DRAWS, **options)
    assert_predicts(result["teacher_draws"], gpt2, items, lambda logits: logits[:, :10] / 2.5)
    options |= {"check_bit": mock.ANY}
    assert result[0]["teacher_info"] == [{"label": n, **options} for n in items[0]["input_ids"]]


def test_the_teacher_and_the_random_state_are_left_as_they_were():
    teacher = new_model("gpt2", resid_pdrop=0.5).train()
    teacher.transformer.drop.eval()
    modes = [module.training for module in teacher.modules()]
    collator = new_data()["data_collator"]

    def random_collator(items):
        random.random(), np.random.rand(), torch.rand(())
        return collator(items)

    def states():
        return random.getstate(), np.random.get_state()[1:3][1], torch.get_rng_state().tolist()

    before = states()
    found = entries(TEXTS, teacher, data_collator=random_collator)
    assert states() == before
    assert [module.training for module in teacher.modules()] == modes
    assert_predicts(found, teacher, TEXTS)


def test_a_16_bit_teacher_keeps_its_type():
    teacher = new_model().bfloat16()
    found = entries(TEXTS, teacher, batch_size=1)
    assert teacher.dtype is torch.bfloat16
    assert_predicts(found, teacher, TEXTS)


def test_logits_are_made_a_chunk_at_a_time(gpt2, monkeypatch):
    expected = entries(TEXTS, gpt2)
    monkeypatch.setattr(_capture, "CPU_CHUNK_ROWS", 4)
    with mock.patch("torch.nn.functional.linear", wraps=nn.functional.linear) as linear:
        assert entries(TEXTS, gpt2) == expected
    inputs = [call.args[0] for call in linear.mock_calls if len(call.args[1]) == VOCABULARY]
    rows = [input[..., 0].numel() for input in inputs]
    assert max(rows) == 4
    assert sum(rows) == sum(LENGTHS) - len(LENGTHS)


# ---- Items ---------------------------------------------------------------------------------------


def test_masked_labels(gpt2):
    labels = [[n if n % 3 else -100 for n in ids] for ids in TOKENS]
    items = [{"input_ids": ids, "labels": y} for ids, y in zip(TOKENS, labels, strict=True)]
    found = entries(items, gpt2)
    assert_predicts(found, gpt2, items)
    masks = [[int(n != -100) for n in each] for each in labels]
    assert entries(TEXTS.add_column("assistant_masks", masks), gpt2) == found
    # TRL trains on the prompt too, unless it is told not to.
    assert entries(TEXTS.add_column("completion_mask", masks), gpt2) == entries(TEXTS, gpt2)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("has_collator", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "t5", *sweeps("bert-tags", "bert-classes")])
def test_padded_items_get_the_same_draws(name, side, has_collator):
    teacher, items = new_model(name).double(), new_data(name)["train_dataset"]
    has_one_label = name.endswith("classes")
    expected = entries(items, teacher)
    items = [
        {
            "input_ids": padded(item["input_ids"], side, PAD),
            "attention_mask": padded([1] * len(item["input_ids"]), side, 0),
            "labels": item["labels"]
            if has_one_label
            else padded(item.get("labels", item["input_ids"]), side, -100),
        }
        for item in items
    ]
    found = entries(
        items, teacher, data_collator=hf.DefaultDataCollator() if has_collator else None
    )
    assert found == (expected if has_one_label else [padded(e, side, []) for e in expected])


def test_labelled_padding_has_no_teacher(gpt2):
    ids, mask = padded(TOKENS[0], "left", PAD), padded([1] * LENGTHS[0], "left", 0)
    (clean,) = entries(TEXTS.take(1), gpt2)
    item = {"input_ids": ids, "attention_mask": mask}
    assert entries([item], gpt2) == [padded(clean, "left", [])]
    assert entries([item | {"labels": ids}], gpt2) == [padded(clean, "left", NO_TEACHER)]


def trl_collator(**options):
    needs("trl")
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    return DataCollatorForLanguageModeling(PAD, pad_to_multiple_of=8, **options)


@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_a_padding_free_collator(gpt2, library):
    collator = trl_collator(padding_free=True) if library == "trl" else None
    collator = collator or hf.DataCollatorWithFlattening()
    assert entries(TEXTS, gpt2, data_collator=collator) == entries(TEXTS, gpt2)


@pytest.mark.parametrize("way", ["seq_lengths", "position_ids", "collator"])
def test_packed_documents_do_not_see_each_other(gpt2, way):
    alone, groups = entries(TEXTS, gpt2), [range(4), range(4, 5), range(5, 11)]
    items = [{"input_ids": [token for n in group for token in TOKENS[n]]} for group in groups]
    for item, group in zip(items, groups, strict=True):
        if way == "position_ids":
            item[way] = [at for n in group for at in range(LENGTHS[n])]
        else:
            item["seq_lengths"] = [LENGTHS[n] for n in group]
    found = entries(items, gpt2, data_collator=trl_collator() if way == "collator" else None)
    assert found == [[row for n in group for row in alone[n]] for group in groups]


def test_a_collator_that_tokenises(gpt2):
    tokenizer = new_tokenizer("left")
    items = [{"text": " ".join(f"w{n}" for n in ids)} for ids in TOKENS]

    def collate(items):
        texts = [item["text"] for item in items]
        return tokenizer(texts, padding="max_length", max_length=12, return_tensors="pt")

    assert entries(items, gpt2, data_collator=collate) == entries(TEXTS, gpt2)


@pytest.mark.parametrize("collator", [None, new_data()["data_collator"]], ids=["own", "collator"])
def test_empty_items(gpt2, collator):
    items = [{"input_ids": ids} for ids in ([], [5], TOKENS[0], [])]
    (whole,) = entries(TEXTS.take(1), gpt2)
    assert entries(items, gpt2, data_collator=collator) == [[], [NO_TEACHER], whole, []]


def test_an_empty_data_set(gpt2):
    result = add_teacher_draws(TEXTS.filter(lambda _: False), gpt2)
    assert len(result) == 0
    assert result.features == add_teacher_draws(TEXTS, gpt2).features


@pytest.mark.parametrize("kind", [None, "torch", "numpy", "pandas", "arrow"])
def test_other_columns_and_the_format_are_kept(gpt2, kind):
    messages = [[{"role": "user", "content": str(n)}] for n in LENGTHS]
    dataset = TEXTS.add_column("text", list(map(str, LENGTHS))).add_column("messages", messages)
    dataset = dataset.with_format(kind)
    result = add_teacher_draws(
        dataset, gpt2, draws=DRAWS, data_collator=new_data()["data_collator"]
    )
    assert result.format["type"] == kind
    assert result.select_columns(dataset.column_names).to_list() == dataset.to_list()
    assert result.with_format(None)["teacher_draws"][:] == entries(TEXTS, gpt2)
    assert "teacher_draws" not in dataset.column_names


def test_a_format_with_chosen_columns_shows_the_draws(gpt2):
    dataset = TEXTS.add_column("text", ["a"] * len(TEXTS)).with_format("torch", ["input_ids"])
    assert set(add_teacher_draws(dataset, gpt2)[0]) == {
        "input_ids",
        "teacher_draws",
        "teacher_info",
    }


# ---- Randomness ----------------------------------------------------------------------------------


def test_draws_depend_on_neither_batch_nor_place(gpt2):
    expected = entries(TEXTS, gpt2)
    dataset = TEXTS.add_column("number", range(len(TEXTS))).shuffle(seed=0)
    dataset = dataset.filter(lambda item: item["number"] != 3)
    assert entries(dataset, gpt2, batch_size=1) == [expected[n] for n in dataset["number"]]
    table = _capture.Capture(gpt2, draws=DRAWS, batch_size=1)(TEXTS.data.table)
    assert table["teacher_draws"].to_pylist() == expected


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_tokens_are_drawn_independently(name):
    teacher = new_model(name)
    nn.init.zeros_(teacher.get_output_embeddings().weight)  # every prediction is uniform
    labels = draw_tokens(lengths=[61] * 60)
    items = [{"input_ids": [2] if name == "t5" else y, "labels": y} for y in labels]
    drawn = np.array(entries(items, teacher, draws=1))[:, 1:, 0]
    # Five standard deviations, of about 3,600 pairs that each agree with probability 1 / 24.
    for one, other in ((drawn[1:], drawn[:-1]), (drawn[:, 1:], drawn[:, :-1]), (drawn, 7)):
        assert (one == other).mean() == pytest.approx(1 / VOCABULARY, abs=0.017)


# ---- Files ---------------------------------------------------------------------------------------


def test_new_weights_give_new_draws_and_are_never_pickled(tmp_path):
    TEXTS.save_to_disk(tmp_path / "texts")
    dataset, teacher = datasets.load_from_disk(tmp_path / "texts"), new_model()
    files = sorted((tmp_path / "texts").iterdir())
    with mock.patch.object(type(teacher), "__reduce_ex__") as pickled:
        first = add_teacher_draws(dataset, teacher, draws=4)
        teacher.load_state_dict(new_model(seed=1).state_dict())
        second, again = (add_teacher_draws(each, teacher, draws=DRAWS) for each in (dataset, first))
    assert not pickled.called
    assert_predicts(second["teacher_draws"], teacher, TEXTS)
    assert again.to_list() == second.to_list()
    assert first._fingerprint != second._fingerprint  # which names the caches of later steps
    assert sorted((tmp_path / "texts").iterdir()) == files


def test_the_result_is_on_disk_until_its_process_ends(gpt2, cache):
    (file,) = add_teacher_draws(TEXTS, gpt2).cache_files
    worker = multiprocessing.get_context("fork").Process(
        target=_capture._folder_until_exit, args=(cache,)
    )
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert list(cache.iterdir()) == [Path(file["filename"]).parent]


def test_the_result_is_written_in_parts(gpt2, monkeypatch):
    dataset = datasets.concatenate_datasets([TEXTS] * 3)
    whole = add_teacher_draws(dataset, gpt2, batch_size=1)
    monkeypatch.setattr(_capture, "_WRITTEN_BYTES", whole.data.nbytes // 3)
    parts = add_teacher_draws(dataset, gpt2, batch_size=1)
    assert [len(each.data.to_batches()) for each in (whole, parts)] == [1, 3]
    assert parts.to_list() == whole.to_list()


def test_progress_is_shown(gpt2, capsys, monkeypatch):
    bars = sys.modules["datasets.utils.tqdm"]
    monkeypatch.setattr(bars, "are_progress_bars_disabled", lambda: False)
    add_teacher_draws(TEXTS, gpt2)
    assert "Drawing from the teacher: 100%" in capsys.readouterr().err


# ---- Refusals ------------------------------------------------------------------------------------


def test_logits_that_are_not_finite_name_the_item():
    teacher = new_model()
    teacher.get_input_embeddings().weight.data[23] = torch.nan
    items = [{"input_ids": [2, 3, 4, 5]}] * 40
    items[37] = {"input_ids": [2, 23, 4]}
    with pytest.raises(ValueError, match="logits for item 37 are not finite"):
        entries(items, teacher, batch_size=2)


def truncating(items):
    return {"input_ids": torch.tensor([item["input_ids"][:2] for item in items])}


@pytest.mark.parametrize(
    ("name", "item", "options", "message"),
    [
        ("gpt2", {"text": "w2"}, {}, r"item 0 has no input of a GPT2LMHeadModel, only \['text'\]"),
        ("gpt2", {"input_ids": [2, 30]}, {}, "label 30, which is not among the teacher's 24"),
        ("gpt2", {"input_ids": [2, 12]}, {"num_classes": 12}, "label 12, .* the first 12"),
        ("gpt2", {"input_ids": [2, 3]}, {"num_classes": 25}, "is 25, but the teacher has 24"),
        ("gpt2", {"input_ids": [30, 2], "labels": [-100, 2]}, {}, "token that the teacher lacks"),
        ("gpt2", {"input_ids": [2] * 1025}, {}, r"too many \(1025"),
        ("gpt2", {"input_ids": [2, 3], "labels": [2]}, {}, "as many labels"),
        ("gpt2", {"input_ids": [2, 3], "seq_lengths": [3]}, {}, "seq_lengths sum to 3"),
        ("gpt2", {"input_ids": [2, 3, 4]}, {"data_collator": truncating}, "changes the tokens"),
        ("gpt2", {"input_ids": [2, 3]}, {"draws": 257}, "draws"),
        ("gpt2", {"input_ids": [2, 3]}, {"temperature": 0}, "temperature"),
        ("gpt2", {"input_ids": [2, 3]}, {"batch_size": 0}, "batch_size"),
        ("t5", {"input_ids": [2, 3]}, {}, "item 0 has no 'labels'"),
        ("bert-classes", {"input_ids": [2], "label": TAGS}, {}, "label 5, which is not among"),
        ("bert-classes", {"input_ids": [2], "label": "good"}, {}, "'label' of item 0 is not"),
        ("bert-classes", {"input_ids": [2], "label": 0.5}, {}, "must have one class number"),
        ("bert-masks", {"input_ids": [2], "labels": [2]}, {}, "masked language modelling"),
    ],
)
def test_bad_input_is_refused(name, item, options, message):
    with pytest.raises(ValueError, match=message):
        entries([item], new_model(name), **options)


def test_other_kinds_of_data_set_are_refused(gpt2):
    for other in (datasets.DatasetDict(train=TEXTS), TEXTS.to_iterable_dataset(), TEXTS.to_list()):
        with pytest.raises(TypeError, match=f"datasets.Dataset, got a {type(other).__name__}"):
            add_teacher_draws(other, gpt2)
    with pytest.raises(TypeError, match="teacher must be a loaded model, got a str"):
        add_teacher_draws(TEXTS, "gpt2")
