"""The mixin on TRL's ``SFTTrainer``."""

from functools import partial

import pytest
import torch

from tests.support.libraries import needs
from tests.support.world import on_every_rank

from .tiny import (
    assert_holds,
    assert_same_run,
    assert_trains_as_stock,
    draw_tokens,
    launched,
    new_arguments,
    new_model,
    new_tokenizer,
    predictions,
    sweeps,
    trained,
)

needs("trl")

from datasets import Dataset  # noqa: E402
from peft import LoraConfig  # noqa: E402
from trl import SFTConfig, SFTTrainer  # noqa: E402

from softtarget_ext.integrations.transformers import SoftTargetMixin  # noqa: E402


class SoftTargetSFTTrainer(SoftTargetMixin, SFTTrainer):
    pass


KINDS = SFTTrainer, SoftTargetSFTTrainer
LAYOUTS = {
    "padded": {},
    "truncated": {"max_length": 5},
    "padding-free": {"padding_free": True, "max_length": None},
    "packed": {"packing": True, "max_length": 12},
    "wrapped": {"packing": True, "packing_strategy": "wrapped", "max_length": 12},
}


def new_config(folder, **options):
    defaults = {"bf16": False, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    return new_arguments(folder, SFTConfig, **defaults | options)


def new_texts(has_prompts=True):
    tokenizer = new_tokenizer()
    rows = [
        {"prompt": tokenizer.decode(ids[:2]), "completion": " " + tokenizer.decode(ids[2:])}
        if has_prompts
        else {"text": tokenizer.decode(ids)}
        for ids in draw_tokens()
    ]
    return {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}


def documents(dataset):
    """The sequences that attention keeps apart."""
    for item in dataset:
        start = 0
        for length in item.get("seq_lengths", [len(item["input_ids"])]):
            yield {key: item[key][start : start + length] for key in ("input_ids", "labels")}
            start += length


@pytest.mark.parametrize(
    "layout", ["padded", "packed", *sweeps("truncated", "padding-free", "wrapped")]
)
def test_each_layout_trains_as_stock_and_keeps_its_rows(tmp_path, layout):
    config, data = new_config(tmp_path, **LAYOUTS[layout]), new_texts(layout != "wrapped")
    stock, ours = assert_trains_as_stock(config, new_model, data, {"draws": 8}, KINDS, True)
    assert ours.state.log_history[-1]["num_tokens"] == stock.state.log_history[-1]["num_tokens"]

    config.learning_rate = 0
    still = trained(SoftTargetSFTTrainer(new_model(), config, **data, softtarget={}))
    assert_holds(still.criterion, predictions(still.model, documents(still.train_dataset)))


@pytest.mark.parametrize("draws", [None, 8])
@pytest.mark.parametrize("name", ["mixtral", *sweeps("gemma2")])
def test_a_cap_and_a_routers_loss(tmp_path, name, draws):
    make = partial(new_model, name)
    config, options = new_config(tmp_path), {"draws": draws}
    assert_trains_as_stock(config, make, new_texts(), options, KINDS, is_fused=True)


def test_lora_and_evaluation(tmp_path):
    data = new_texts() | {"peft_config": LoraConfig(target_modules=["q_proj"])}
    data["eval_dataset"] = data["train_dataset"]
    trainers = assert_trains_as_stock(
        new_config(tmp_path), new_model, data, {"draws": 8}, KINDS, True
    )
    expected, actual = (trainer.evaluate() for trainer in trainers)
    for key in ("eval_loss", "eval_mean_token_accuracy", "eval_entropy"):
        assert actual[key] == pytest.approx(expected[key])


def test_refresh_and_resume_with_packing_and_trls_defaults(tmp_path):
    config = new_config(
        tmp_path, bf16=True, save_strategy="steps", save_steps=3, **LAYOUTS["packed"]
    )

    def new_trainer():
        return SoftTargetSFTTrainer(new_model(), config, **new_texts(), softtarget={"draws": 8})

    whole = new_trainer()
    whole.refresh()
    assert (trained(whole).criterion.visits == 3).all()
    assert_same_run(trained(new_trainer(), str(tmp_path / "checkpoint-3")), whole)


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_two_ranks_scale_the_loss_as_trl_does(rank, size, tmp_path):
    with launched(rank, size):
        config, make = new_config(tmp_path, ddp_backend="gloo"), partial(new_model, "mixtral")
        assert_trains_as_stock(config, make, new_texts(), kinds=KINDS, is_fused=True)


@pytest.mark.parametrize("draws", [None, 8])
def test_a_decoder_that_does_not_shift_its_labels(tmp_path, draws):
    config, make = new_config(tmp_path), partial(new_model, "bart-decoder")
    assert_trains_as_stock(config, make, new_texts(), {"draws": draws}, KINDS, True)

    config.learning_rate = 0
    trainers = [SoftTargetSFTTrainer(make(), config, **new_texts()) for _ in range(2)]
    trainers[0].refresh()
    for trainer in (trainers[0], trained(trainers[1])):
        assert_holds(trainer.criterion, predictions(trainer.model, trainer.train_dataset))


@pytest.mark.parametrize(
    ("model", "config"),
    [
        ({"output_router_logits": False}, {}),
        ({}, {"router_aux_loss_coef": 0.0}),
        ({"router_aux_loss_coef": 0.0}, {"router_aux_loss_coef": 0.3}),
    ],
)
def test_the_routers_loss_is_trls(tmp_path, model, config):
    make, config = partial(new_model, "mixtral", **model), new_config(tmp_path, **config)
    assert_trains_as_stock(config, make, new_texts(), {"draws": 8}, KINDS, True)


def test_a_subclass_that_reads_trls_outputs_gets_each_tokens_own(tmp_path):
    class Weighted(SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs, fused_lm_head=True)
            return (outputs.log_probs.square() - outputs.entropy).mean()

    class Soft(SoftTargetMixin, Weighted):
        pass

    config, kinds = new_config(tmp_path), (Weighted, Soft)
    assert_trains_as_stock(config, new_model, new_texts(), {"draws": 8}, kinds, True)


def test_a_hook_on_the_model_sees_each_tokens_own_loss(tmp_path):
    seen = []

    def make():
        model, own = new_model(), []
        model.register_forward_hook(lambda _, __, outputs: own.append(outputs.log_probs.detach()))
        seen.append(own)
        return model

    assert_trains_as_stock(new_config(tmp_path), make, new_texts(), {"draws": 8}, KINDS, True)
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("masks", [True, False], ids=["masks-more", "unmasks"])
def test_a_subclass_that_edits_the_labels_and_prepares_by_keyword(tmp_path, masks):
    class Editing(SFTTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if masks:
                inputs["labels"][:, 2] = -100
            else:
                is_real = inputs["attention_mask"] == 1
                inputs["labels"] = torch.where(is_real, inputs["input_ids"], inputs["labels"])
            return super().compute_loss(model, inputs, *args, **kwargs)

    class Soft(SoftTargetMixin, Editing):
        pass

    class ByKeyword(Soft):
        def _prepare_dataset(self, *args):
            return super()._prepare_dataset(*args[:-1], dataset_name=args[-1])

    config, kinds = new_config(tmp_path), (Editing, ByKeyword)
    assert_trains_as_stock(config, new_model, new_texts(), {"draws": 8}, kinds, True, not masks)


def test_other_losses_are_refused(tmp_path):
    with pytest.raises(ValueError, match="loss_type='dft'"):
        SoftTargetSFTTrainer(new_model(), new_config(tmp_path, loss_type="dft"), **new_texts())


def test_an_older_trl_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("trl.__version__", "1.14.2")
    with pytest.raises(ImportError, match=r"needs TRL 1\.17\.1 or newer, but 1\.14\.2"):
        SoftTargetSFTTrainer(new_model(), new_config(tmp_path), **new_texts())
