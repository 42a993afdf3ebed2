"""The criterion that the trainer builds, the check of its schedule, and what it refuses."""

import random
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from softtarget_ext import SoftTargetLoss, SoftTargetWarning
from tests.support.libraries import needs
from tests.support.world import on_every_rank

from .tiny import (
    LENGTHS,
    TAGS,
    VOCABULARY,
    SoftTargetMixin,
    SoftTargetTrainer,
    assert_same_run,
    assert_trains_as_stock,
    draw_tokens,
    hf,
    new_arguments,
    new_data,
    new_model,
    new_tokenizer,
    new_trainer,
    trained,
)


@pytest.fixture
def arguments(tmp_path):
    return new_arguments(tmp_path)


def test_the_defaults(arguments):
    criterion = new_trainer(arguments).criterion
    assert (criterion.num_samples, criterion.num_classes) == (sum(LENGTHS) - 11, VOCABULARY)
    assert (criterion.burn_in, criterion.update_every, criterion.draws) == (0, 1, None)
    criterion = new_trainer(arguments, softtarget={"burn_in": 3, "draws": 4}).criterion
    assert (criterion.burn_in, criterion.draws) == (3, 4)


@pytest.mark.parametrize(
    ("name", "gamma", "burn_in"),
    [("llama", 0.7, 0), ("t5", 0.7, 0), ("bert-classes", 0.5, 1), ("bert-tags", 0.5, 1)],
)
def test_the_defaults_follow_the_task(arguments, name, gamma, burn_in):
    criterion = new_trainer(arguments, name).criterion
    assert (criterion.gamma, criterion.burn_in) == (pytest.approx(gamma), burn_in)


def test_a_tied_head_that_peft_has_rebuilt(arguments):
    needs("peft")
    import peft

    def make():
        saved = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
        settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], **saved)
        return peft.get_peft_model(new_model(tie_word_embeddings=True), settings)

    assert new_trainer(arguments, model=make()).criterion.num_classes == VOCABULARY
    assert_trains_as_stock(arguments, make, new_data(), {"draws": 8}, is_fused=True)


class WithFewerClasses(hf.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        return {"loss": self.loss_function(self.lm_head(hidden)[..., :-3], labels, VOCABULARY)}


@pytest.mark.parametrize("refreshes", [False, True])
@pytest.mark.parametrize("draws", [None, 8])
@pytest.mark.parametrize("is_resized", [True, False], ids=["resized-later", "sliced-logits"])
def test_the_table_has_as_many_classes_as_the_logits(tmp_path, is_resized, draws, refreshes):
    arguments = new_arguments(tmp_path, save_strategy="steps", save_steps=2)

    def build():
        size = VOCABULARY + 3
        model = new_model() if is_resized else new_model("llama", WithFewerClasses, vocab_size=size)
        trainer = new_trainer(arguments, model=model, softtarget={"draws": draws, "beta": 0.4})
        trainer.criterion.gamma = 0.25
        if is_resized:
            model.resize_token_embeddings(size, mean_resizing=False)
        return trainer

    whole = build()
    criterion = whole.criterion  # as a callback would hold it
    if refreshes:
        whole.refresh()
    trained(whole)
    assert criterion.num_classes == VOCABULARY + 3 * is_resized
    assert (criterion.draws, criterion.beta, criterion.gamma) == (draws, 0.4, 0.25)
    assert (criterion.visits == 2 + refreshes).all()
    assert_same_run(trained(build(), str(tmp_path / "checkpoint-2")), whole)
    if is_resized:
        whole.model.resize_token_embeddings(VOCABULARY + 5, mean_resizing=False)
        with pytest.raises(ValueError, match=r"now has 29 classes.*reset"):
            whole.train()


@pytest.mark.parametrize("refreshes", [False, True])
def test_a_restart_for_want_of_memory_forgets_the_failed_attempt(tmp_path, refreshes):
    class OutOfMemory(hf.TrainerCallback):
        has_failed = False

        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 3 and not self.has_failed:
                self.has_failed = True
                raise RuntimeError("CUDA out of memory.")

    failure, arguments = OutOfMemory(), new_arguments(tmp_path, auto_find_batch_size=True)
    trainer = new_trainer(arguments, callbacks=[failure])
    if refreshes:
        trainer.refresh()
    assert (trained(trainer).criterion.visits == 2 + refreshes).all()
    assert failure.has_failed
    assert (trained(trainer).criterion.visits == 4 + refreshes).all()  # a second run is no restart


def test_a_large_table_is_sampled(arguments):
    items = [{"input_ids": ids} for ids in draw_tokens(lengths=[1000, 1000])]
    trainer = new_trainer(arguments, model=new_model(vocab_size=50_000), train_dataset=items)
    assert trainer.criterion.draws == 16


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        ({"num_train_epochs": 1}, {}, r"in 1 epoch.*for 2 epochs or more, call trainer\.refresh"),
        ({"num_train_epochs": 3}, {"burn_in": 2}, "for 4 epochs or more, lower burn_in"),
        ({"num_train_epochs": 4}, {"online": False}, r"online=False.*trainer\.refresh"),
        ({"max_steps": 1}, {"online": False}, r"online=False.*trainer\.refresh"),
    ],
)
def test_a_table_that_cannot_act_is_refused_until_it_is_filled(tmp_path, length, options, message):
    trainer = new_trainer(new_arguments(tmp_path, **length), softtarget=options)
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert not trainer.criterion.visits.any()
    torch.testing.assert_close(trainer.model.state_dict(), new_model().state_dict(), rtol=0, atol=0)
    trainer.refresh()
    assert trained(trainer).state.global_step > 0


@pytest.mark.parametrize(
    ("length", "options"),
    [
        ({"num_train_epochs": 1.5}, {}),
        ({"num_train_epochs": 4}, {"burn_in": 2, "update_every": 2}),
        ({"max_steps": 4}, {}),
        ({"num_train_epochs": 1}, {"gamma": 0}),
    ],
)
@pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")
def test_a_run_that_is_just_long_enough(tmp_path, length, options):
    trainer = trained(new_trainer(new_arguments(tmp_path, **length), softtarget=options))
    assert trainer.state.global_step == trainer.state.max_steps


def test_a_run_that_max_steps_cuts_short_only_warns(tmp_path):
    with pytest.warns(SoftTargetWarning, match="cannot take effect in 1 epoch"):
        assert trained(new_trainer(new_arguments(tmp_path, max_steps=3))).state.global_step == 3


def test_a_resumed_run_that_is_too_short_only_warns(tmp_path):
    arguments = new_arguments(tmp_path, num_train_epochs=1, save_strategy="steps", save_steps=2)
    trained(new_trainer(arguments, "bert-classes", softtarget={"gamma": 0}))
    trainer = new_trainer(arguments, "bert-classes", softtarget={"gamma": 0.5})
    with pytest.warns(SoftTargetWarning, match="cannot take effect in 1 epoch"):
        assert trained(trainer, str(tmp_path / "checkpoint-2")).state.global_step == 3


def test_a_criterion_in_evaluation_mode_still_trains(arguments):
    trainer = new_trainer(arguments)
    trainer.criterion.eval()
    assert (trained(trainer).criterion.visits == 2).all()


def test_the_data_set_and_collator_stay_the_users_own(tmp_path):
    class Items(torch.utils.data.Dataset):
        def __init__(self):
            self.items, self.epochs = new_data()["train_dataset"], []

        def __len__(self):
            return len(self.items)

        def __getitem__(self, number):
            return self.items[number]

        def set_epoch(self, epoch):
            self.epochs.append(epoch)

    def run(kind):
        data = new_data() | {"train_dataset": Items()}
        arguments = new_arguments(tmp_path, train_sampling_strategy="group_by_length")
        trainer = trained(new_trainer(arguments, kind=kind, **data))
        assert all(getattr(trainer, name) is value for name, value in data.items())
        return trainer.get_train_dataloader().dataset.epochs

    assert run(SoftTargetTrainer) == run(hf.Trainer) != []


def test_it_evaluates_with_no_training_set_and_takes_one_later(arguments):
    trainer, items = new_trainer(arguments, train_dataset=None), new_data()["train_dataset"]
    stock = new_trainer(arguments, kind=hf.Trainer)
    assert trainer.evaluate(items)["eval_loss"] == stock.evaluate(items)["eval_loss"]
    trainer.train_dataset = items
    assert (trained(trainer).criterion.visits == 2).all()


def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match="not both"):
        new_trainer(arguments, criterion=SoftTargetLoss(100, VOCABULARY), softtarget={})
    with pytest.raises(TypeError, match=r"softtarget must be a dict.*got bool"):
        new_trainer(arguments, softtarget=True)
    with pytest.raises(TypeError, match="gama"):
        new_trainer(arguments, softtarget={"gama": 0.1})
    for name, value in [("num_samples", 5), ("ignore_index", 0), ("reduction", "sum")]:
        with pytest.raises(ValueError, match=name):
            new_trainer(arguments, softtarget={name: value})
    with pytest.raises(ValueError, match="train_dataset is empty"):
        new_trainer(arguments, train_dataset=[])
    with pytest.raises(ValueError, match="no token to predict"):
        new_trainer(arguments, train_dataset=[{"input_ids": [3]}])
    with pytest.raises(ValueError, match=r"no 'labels', only \['input_ids'\]"):
        new_trainer(arguments, data_collator=None)


def test_other_tasks_are_refused_by_name(arguments):
    with pytest.raises(ValueError, match="question answering"):
        new_trainer(arguments, "bert-spans")
    with pytest.raises(ValueError, match="masked language modelling"):
        new_trainer(arguments, "bert-masks")
    tokenizer = new_tokenizer()
    tokenizer.mask_token = "w2"
    with pytest.raises(ValueError, match=r"masked language modelling.*mlm=False"):
        new_trainer(arguments, data_collator=hf.DataCollatorForLanguageModeling(tokenizer))


@pytest.mark.parametrize("is_own", [False, True], ids=["softtarget", "criterion"])
@pytest.mark.parametrize(
    ("classes", "label"),
    [(1, 0.5), (2, [0.3, 4.0]), (3, [1.0, 0.0, 1.0]), (3, [1, 0, 1])],
    ids=["regression", "two-regressions", "multi-label", "integer-multi-label"],
)
def test_labels_that_imply_another_problem_are_refused(arguments, classes, label, is_own):
    items = [{"input_ids": [3, 4], "labels": label}] * 4
    options = {"criterion": SoftTargetLoss(4, classes)} if is_own else {}
    model = new_model("bert-classes", num_labels=classes)
    with pytest.raises(ValueError, match=r"does not support .*regression"):
        SoftTargetTrainer(model, arguments, train_dataset=items, **options).train()


@pytest.mark.parametrize("name", ["llama", "bert-classes"])
def test_a_stream_with_no_numbers_is_refused(tmp_path, name):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(new_data(name)["train_dataset"])

    arguments = new_arguments(tmp_path, max_steps=2)
    with pytest.raises(TypeError, match="a stream with no sample numbers"):
        new_trainer(arguments, name, train_dataset=Stream())
    if name == "bert-classes":
        criterion = SoftTargetLoss(len(LENGTHS), TAGS)
        with pytest.raises(ValueError, match="A stream must yield its own sample numbers"):
            new_trainer(arguments, name, train_dataset=Stream(), criterion=criterion).train()


def mask_at_random(batch):
    return {
        **batch,
        "labels": batch["labels"].masked_fill(torch.rand(batch["labels"].shape) < 0.5, -100),
    }


@pytest.mark.parametrize(
    "change",
    [
        mask_at_random,
        lambda batch: {key: value.flip(0) for key, value in batch.items()},
        lambda batch: {**batch, "labels": batch["labels"].clamp(min=0)},
    ],
    ids=["random-masks", "reordered", "padding-is-labelled"],
)
def test_a_collator_that_moves_the_labels_is_refused(arguments, change):
    def collate(items):
        return change(new_data("t5")["data_collator"](items))

    with pytest.raises(ValueError, match=r"does not have the labelled tokens.*masked language"):
        new_trainer(arguments, "t5", data_collator=collate).train()


def test_labels_that_change_later_are_refused(arguments):
    trainer = new_trainer(arguments)
    random.Random(0).shuffle(trainer.train_dataset)
    with pytest.raises(ValueError, match="does not have the labelled tokens"):
        trainer.train()
    assert not trainer.criterion.visits.any()


@pytest.mark.parametrize("name", ["llama", "bert-classes"])
def test_a_data_set_that_filters_its_batches_is_refused(arguments, name):
    class Filtering(list):
        def __getitems__(self, keys):
            return [self[key] for key in keys[1:]]

    dataset = Filtering(new_data(name)["train_dataset"])
    with pytest.raises(TypeError, match="the SoftTarget trainer cannot number a batch"):
        new_trainer(arguments, name, train_dataset=dataset).train()


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda logits, labels: logits.mean(), RuntimeError, "neither the model nor compute_loss"),
        (
            lambda z, y: torch.nn.functional.cross_entropy(z.mT, y.clamp(max=3)),
            ValueError,
            "not the batch's.*not change their values",
        ),
        (
            lambda z, y: torch.nn.functional.cross_entropy(z.mT, torch.tensor(y.tolist())),
            RuntimeError,
            "copied through a list",
        ),
    ],
)
def test_a_model_with_another_loss_is_refused(arguments, loss, error, message):
    model = new_model()
    model.loss_function = lambda logits, labels, **_: loss(logits, labels)
    with pytest.raises(error, match=message):
        new_trainer(arguments, model=model, softtarget={"draws": 4}).train()


def test_subclasses_that_would_bypass_it_are_refused(arguments):
    class OwnLoss(SoftTargetTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    class OwnLoader(SoftTargetTrainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, 4, collate_fn=self.data_collator)

    with pytest.raises(RuntimeError, match=r"OwnLoss\.compute_loss never reached SoftTarget"):
        new_trainer(arguments, kind=OwnLoss).train()
    with pytest.raises(ValueError, match="override _get_train_sampler"):
        new_trainer(arguments, kind=OwnLoader).train()
    with pytest.raises(TypeError, match="must come before the trainer"):
        type("Backwards", (hf.Seq2SeqTrainer, SoftTargetMixin), {})


def test_data_parallel_is_refused(arguments):
    with (
        mock.patch.object(type(arguments), "n_gpu", 2),
        pytest.raises(ValueError, match="torchrun"),
    ):
        new_trainer(arguments)


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_a_vocabulary_parallel_head_is_refused(rank, size, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model = new_model()
    parallelize_module(model.lm_head, init_device_mesh("cpu", (size,)), ColwiseParallel())
    with pytest.raises(ValueError, match="vocabulary-parallel head"):
        new_trainer(new_arguments(tmp_path), model=model)
