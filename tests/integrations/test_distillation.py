"""The trainers on data with a teacher's draws, from the capture to the weights."""

import functools

import pytest
import torch
import torch.nn.functional as F

from softtarget_ext import DistillationLoss, SoftTargetLoss
from tests.support.libraries import needs
from tests.support.world import on_every_rank

from .tiny import (
    SoftTargetMixin,
    SoftTargetTrainer,
    draw_tokens,
    hf,
    launched,
    new_arguments,
    new_data,
    new_model,
    new_tokenizer,
    sweeps,
    trained,
    training_loss,
)

needs("trl")

from datasets import Dataset  # noqa: E402
from peft import LoraConfig  # noqa: E402
from trl import SFTConfig, SFTTrainer  # noqa: E402

from softtarget_ext.integrations.transformers import add_teacher_draws  # noqa: E402
from softtarget_ext.integrations.trl import SoftTargetSFTTrainer  # noqa: E402

GAMMA, TEMPERATURE, RATE = 0.75, 2.0, 0.05
COLUMNS = ["teacher_draws", "teacher_info"]
ONE_STEP = {"max_steps": 1, "per_device_train_batch_size": 16, "learning_rate": RATE}
ONE_STEP |= {"logging_steps": 1}  # which averages the loss over the ranks
LAYOUTS = {
    "padded": {"pad_to_multiple_of": 4},
    "keep_start": {"max_length": 5},
    "keep_end": {"max_length": 5, "truncation_mode": "keep_end"},
    "padding-free": {"padding_free": True, "max_length": None},
    "bfd": {"packing": True, "max_length": 8},
    "bfd_split": {"packing": True, "packing_strategy": "bfd_split", "max_length": 6},
    "wrapped": {"packing": True, "packing_strategy": "wrapped", "max_length": 12},
}

pytestmark = pytest.mark.filterwarnings("ignore:The `'keep_end'` truncation mode is deprecated")


class SoftTargetSeq2SeqTrainer(SoftTargetMixin, hf.Seq2SeqTrainer):
    pass


def captured(items, name="llama"):
    teacher = new_model(name, seed=1)
    return add_teacher_draws(Dataset.from_list(items), teacher, draws=8, temperature=TEMPERATURE)


@functools.cache
def stored(name):
    return captured(new_data(name)["train_dataset"], name)


@functools.cache
def conversations():
    """Tokenised as TRL does it, with a mask for the assistant's turns."""
    return captured(
        [
            {"input_ids": ids, "assistant_masks": [int(at % 4 > 0) for at in range(len(ids))]}
            for ids in draw_tokens()
        ]
    )


def new_trainer(folder, name, dataset, side="right", gamma=GAMMA, is_stock=False, **options):
    kinds = hf.Trainer, SoftTargetTrainer, hf.TrainingArguments
    if name in ("t5", "bart"):
        kinds = hf.Seq2SeqTrainer, SoftTargetSeq2SeqTrainer, hf.Seq2SeqTrainingArguments
    arguments = new_arguments(folder, kinds[2], **options)
    data = {"train_dataset": dataset, "data_collator": new_data(name, side)["data_collator"]}
    if is_stock:
        return kinds[0](new_model(name), arguments, **data)
    return kinds[1](new_model(name), arguments, **data, softtarget={"gamma": gamma})


def new_sft(folder, dataset, gamma=GAMMA, is_stock=False, more=None, **options):
    config = new_arguments(folder, SFTConfig, bf16=False, **options)
    data = {"train_dataset": dataset, "processing_class": new_tokenizer(), **(more or {})}
    if is_stock:
        return SFTTrainer(new_model(), config, **data)
    return SoftTargetSFTTrainer(new_model(), config, **data, softtarget={"gamma": gamma})


def documents(dataset):
    """The sequences that attention keeps apart."""
    for item in dataset:
        if "seq_lengths" not in item:
            yield item
        start = 0
        for length in item.get("seq_lengths", []):
            names = "input_ids", "labels", "teacher_draws"
            yield {name: item[name][start : start + length] for name in names}
            start += length


def loss_by_hand(model, items):
    """Each item alone and unpadded, one labelled token after another."""
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    losses = []
    for item in items:
        ids, labels = (
            torch.tensor([item.get(k, item["input_ids"])]) for k in ("input_ids", "labels")
        )
        logits = model(input_ids=ids, labels=labels).logits.flatten(0, -2)
        rows = list(zip(labels.flatten(), item["teacher_draws"], strict=True))
        for row, (label, draws) in zip(logits, rows[is_causal:], strict=False):
            if label == -100:
                continue
            loss = F.cross_entropy(row, label)
            if draws[0] != -1:
                soft = -(row / TEMPERATURE).log_softmax(0)[draws].mean()
                loss = (1 - GAMMA) * loss + GAMMA * TEMPERATURE**2 * soft
            losses.append(loss)
    return torch.stack(losses).mean()


def assert_steps_as_by_hand(trainer, items):
    """The trainer's one step, over all of ``items``, has their loss and their gradient."""
    loss = loss_by_hand(trainer.model, items)
    weights = {name: w for name, w in trainer.model.named_parameters() if w.requires_grad}
    gradients = torch.autograd.grad(loss, list(weights.values()))
    expected = {name: weights[name] - RATE * g for name, g in zip(weights, gradients, strict=True)}
    torch.testing.assert_close(torch.tensor(training_loss(trained(trainer))), loss.detach())
    torch.testing.assert_close(weights, expected)


def assert_same_weights(one, other, **tolerances):
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), **tolerances)


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("llama", "right"),
        ("t5", "right"),
        ("bert-tags", "right"),
        ("bert-classes", "right"),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [("gemma2", "right"), ("bart", "right"), ("llama-tags", "left")]
        ),
    ],
)
def test_a_step_is_the_one_computed_by_hand(tmp_path, name, side):
    trainer = new_trainer(tmp_path, name, stored(name), side, **ONE_STEP)
    assert_steps_as_by_hand(trainer, stored(name))


def test_masked_prompts_padded_on_the_left(tmp_path):
    items = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in draw_tokens()]
    trainer = new_trainer(tmp_path, "llama", dataset := captured(items), **ONE_STEP)
    trainer.data_collator = hf.DataCollatorForSeq2Seq(new_tokenizer("left"))
    assert_steps_as_by_hand(trainer, dataset)


@pytest.mark.parametrize("form", ["list", "stream", *sweeps("mapped stream", "all columns")])
def test_accumulated_batches_of_any_data_set_make_the_same_step(tmp_path, form):
    dataset = stored("llama")
    forms = {
        "list": dataset.to_list(),
        "stream": dataset.to_iterable_dataset(),
        "mapped stream": dataset.to_iterable_dataset().map(lambda item: item | {"source": "web"}),
        "all columns": dataset,
    }
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    options |= {"remove_unused_columns": form != "all columns"}
    trainer = new_trainer(tmp_path, "llama", forms[form], **ONE_STEP | options)
    assert_steps_as_by_hand(trainer, dataset)


@pytest.mark.parametrize("layout", ["bfd", *sweeps(*(name for name in LAYOUTS if name != "bfd"))])
@pytest.mark.parametrize("is_stream", [False, *sweeps(True)])
def test_a_step_of_each_of_trls_layouts(tmp_path, layout, is_stream):
    dataset = conversations().to_iterable_dataset() if is_stream else conversations()
    trainer = new_sft(tmp_path, dataset, **ONE_STEP | LAYOUTS[layout])
    assert_steps_as_by_hand(trainer, documents(trainer.train_dataset))


def test_lora_with_accumulation(tmp_path):
    lora = {"peft_config": LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)}
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    trainer = new_sft(tmp_path, conversations(), more=lora, **ONE_STEP | options)
    assert_steps_as_by_hand(trainer, trainer.train_dataset)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("llama", "group_by_length"),
        *(
            pytest.param(name, "random", marks=pytest.mark.sweep)
            for name in ("t5", "bert-tags", "bert-classes")
        ),
    ],
)
def test_gamma_zero_trains_as_stock(tmp_path, name, strategy):
    options = {"train_sampling_strategy": strategy, "gradient_accumulation_steps": 2, "gamma": 0}
    ours, stock = (
        trained(new_trainer(tmp_path, name, stored(name), is_stock=is_stock, **options))
        for is_stock in (False, True)
    )
    assert_same_weights(ours, stock)
    assert training_loss(ours) == pytest.approx(training_loss(stock))


@pytest.mark.parametrize("is_stream", [False, *sweeps(True)])
def test_gamma_zero_trains_as_stock_sft(tmp_path, is_stream):
    dataset = conversations().to_iterable_dataset(3) if is_stream else conversations()
    options = LAYOUTS["bfd"] | {"max_steps": 5, "shuffle_dataset": True, "gamma": 0}
    ours, stock = (
        trained(new_sft(tmp_path, dataset, is_stock=is_stock, **options))
        for is_stock in (False, True)
    )
    assert_same_weights(ours, stock)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_loader_workers(tmp_path):
    options = {"dataloader_num_workers": 2, "dataloader_multiprocessing_context": "fork"}
    trainer = new_trainer(tmp_path, "llama", stored("llama"), **ONE_STEP | options)
    assert_steps_as_by_hand(trainer, stored("llama"))


@pytest.mark.parametrize("form", ["stored", "stream", *sweeps("packed", "packed stream")])
def test_resuming_gives_the_same_bits(tmp_path, form):
    dataset = conversations() if "packed" in form else stored("llama")
    if "stream" in form:
        dataset = dataset.to_iterable_dataset(3).shuffle(0, buffer_size=4)
    # Trainer itself loses its place in a stream that has started again before the checkpoint.
    step = 1 if "stream" in form else 4
    options = {"max_steps": 6, "save_strategy": "steps", "save_steps": step, "optim": "adamw_torch"}

    def new():
        if "packed" in form:
            return new_sft(tmp_path, dataset, **options | LAYOUTS["bfd"])
        return new_trainer(tmp_path, "llama", dataset, **options)

    whole = trained(new())
    assert_same_weights(trained(new(), str(tmp_path / f"checkpoint-{step}")), whole, rtol=0, atol=0)


def test_evaluation_is_the_models_own_loss(tmp_path):
    dataset = stored("llama")
    plain = dataset.remove_columns(COLUMNS)
    expected = new_trainer(tmp_path, "llama", plain, is_stock=True).evaluate(plain)["eval_loss"]
    trainer = new_trainer(tmp_path, "llama", dataset, remove_unused_columns=False)
    for each in (plain, dataset, dataset.to_list(), dataset.to_iterable_dataset()):
        assert trainer.evaluate(each)["eval_loss"] == pytest.approx(expected)


def test_evaluation_under_trl_is_the_models_own_loss(tmp_path):
    dataset = conversations()
    more = {"eval_dataset": {"with": dataset, "without": dataset.remove_columns(COLUMNS)}}
    ours, stock = (
        new_sft(tmp_path, dataset, is_stock=is_stock, more=more, **LAYOUTS["bfd"]).evaluate()
        for is_stock in (False, True)
    )
    for key in ("eval_with_loss", "eval_without_loss"):
        assert ours[key] == pytest.approx(stock["eval_without_loss"])


@pytest.mark.parametrize(
    ("column", "message"),
    [("teacher_draws", "no 'teacher_draws'"), ("teacher_info", "temperature")],
)
def test_a_dropped_column_is_refused(tmp_path, column, message):
    with pytest.raises(ValueError, match=message):
        new_trainer(tmp_path, "llama", stored("llama").remove_columns(column))
    with pytest.raises(ValueError, match=message):
        new_sft(tmp_path, conversations().remove_columns(column), **LAYOUTS["bfd"])


def test_a_criterion_that_does_not_fit_the_data_is_refused(tmp_path):
    data, arguments = new_data(), new_arguments(tmp_path)
    plain, with_draws = data.pop("train_dataset"), stored("llama")

    def build(dataset, **options):
        return SoftTargetTrainer(new_model(), arguments, train_dataset=dataset, **data, **options)

    for options in ({"criterion": DistillationLoss()}, {"softtarget": {"temperature": 1}}):
        with pytest.raises(ValueError, match=f"made at temperature {TEMPERATURE:g}, but .* has 1"):
            build(with_draws, **options)
    with pytest.raises(ValueError, match="has no 'teacher_draws', but the criterion is a Distil"):
        build(plain, criterion=DistillationLoss())
    with pytest.raises(ValueError, match="has 'teacher_draws', but the criterion is a SoftTarget"):
        build(with_draws, criterion=SoftTargetLoss(100, 24))
    with pytest.raises(ValueError, match="a temperature is for distillation"):
        build(plain, softtarget={"temperature": 2})
    with pytest.raises(TypeError, match=r"refresh\(\) fills a table"):
        build(with_draws).refresh()

    own = trained(
        build(with_draws, criterion=DistillationLoss(gamma=0.75, temperature=TEMPERATURE))
    )
    torch.testing.assert_close(
        own.model.state_dict(), trained(build(with_draws)).model.state_dict()
    )
    own.train_dataset = plain
    with pytest.raises(ValueError, match="has no 'teacher_draws'"):
        own.train()


@pytest.mark.parametrize("distils", [True, False])
def test_a_resume_cannot_gain_or_lose_the_teacher(tmp_path, distils):
    first, second = (stored("llama"), new_data()["train_dataset"])[:: 1 if distils else -1]
    trained(new_trainer(tmp_path, "llama", first, save_strategy="steps", save_steps=2))
    with pytest.raises(
        ValueError, match="distilled, but" if distils else "kept a SoftTarget table"
    ):
        trained(new_trainer(tmp_path, "llama", second), str(tmp_path / "checkpoint-2"))


@pytest.mark.sweep
@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.parametrize("form", ["stored", "dispatched stream", "trl", "trl stream"])
@on_every_rank
def test_two_ranks_make_the_step_of_one(rank, size, tmp_path, form):
    options = ONE_STEP | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"ddp_backend": "gloo"}
    with launched(rank, size):
        items = (conversations() if "trl" in form else stored("llama")).take(8)
        dataset = items.to_iterable_dataset(2) if "stream" in form else items
        if "trl" in form:
            trainer = new_sft(tmp_path, dataset, **options | LAYOUTS["padding-free"])
            items = trainer.train_dataset
        else:
            trainer = new_trainer(tmp_path, "llama", dataset, **options)
            trainer.data_collator.pad_to_multiple_of = 16  # Accelerate joins the ranks' batches
        assert_steps_as_by_hand(trainer, items)
