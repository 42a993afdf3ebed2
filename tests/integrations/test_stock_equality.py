"""With ``gamma=0`` the weights are the stock trainer's, whatever a model does to its loss."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.libraries import needs

from .tiny import (
    TAGS,
    SoftTargetMixin,
    SoftTargetTrainer,
    assert_holds,
    assert_trains_as_stock,
    counting_fused_calls,
    hf,
    new_arguments,
    new_data,
    new_model,
    new_tokenizer,
    new_trainer,
    predictions,
    sweeps,
    trained,
    training_loss,
)

COMMONEST = ["llama", "phi", "gemma2", "granite", "mixtral", "bart", "bert-tags", "bert-choices"]
OTHERS = ["gpt2", "cohere", "bart-decoder", "t5", "llama-tags", "bert-classes", "llama-classes"]
SAMPLED = {"draws": 8}


@pytest.fixture
def arguments(tmp_path):
    return new_arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2)


@pytest.mark.parametrize("name", [*COMMONEST, *sweeps(*OTHERS)])
@pytest.mark.parametrize("draws", [None, 8])
def test_each_architecture(arguments, name, draws):
    is_fused = bool(draws) and not name.endswith(("tags", "classes", "choices"))
    make = partial(new_model, name)
    assert_trains_as_stock(arguments, make, new_data(name), {"draws": draws}, is_fused=is_fused)


@pytest.mark.parametrize("name", ["gemma2", *sweeps("llama", "bart-decoder")])
@pytest.mark.parametrize("draws", [None, 8])
def test_left_padding_trains_on_first_tokens_too(arguments, name, draws):
    data, make = new_data(name, "left"), partial(new_model, name)
    assert_trains_as_stock(arguments, make, data, {"draws": draws}, is_fused=bool(draws))


def test_flattening(arguments):
    data = new_data() | {"data_collator": hf.DataCollatorWithFlattening()}
    assert_trains_as_stock(arguments, new_model, data, SAMPLED, is_fused=True)


def test_a_micro_batch_with_nothing_to_predict(tmp_path):
    data = new_data() | {"data_collator": hf.DataCollatorForSeq2Seq(new_tokenizer())}
    for n, item in enumerate(data["train_dataset"]):
        item["labels"] = [-100] * len(item["input_ids"]) if n == 3 else item["input_ids"]
    arguments = new_arguments(
        tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4
    )
    assert_trains_as_stock(arguments, new_model, data, SAMPLED, is_fused=True)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_gradient_checkpointing_makes_no_second_visit(tmp_path, name, use_reentrant):
    arguments = new_arguments(
        tmp_path,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": use_reentrant},
    )
    make = partial(new_model, name)
    _, ours = assert_trains_as_stock(arguments, make, new_data(name), SAMPLED, is_fused=True)
    assert (ours.criterion.visits == 2).all()


def test_dropout_draws_the_same_masks(arguments):
    make = partial(new_model, "gpt2", resid_pdrop=0.3)
    assert_trains_as_stock(arguments, make, new_data(), SAMPLED, is_fused=True)


@pytest.mark.parametrize(
    ("config", "options", "is_fused"),
    [
        ("LoraConfig", {"target_modules": ["q_proj"]}, True),
        ("LoraConfig", {"target_modules": ["q_proj", "lm_head"]}, False),
        ("LoraConfig", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, True),
        ("PromptTuningConfig", {"num_virtual_tokens": 2}, True),
    ],
    ids=["lora", "lora-on-the-head", "saved-head", "prompt-tuning"],
)
def test_adapters(arguments, config, options, is_fused):
    needs("peft")
    import peft

    def make():
        settings = getattr(peft, config)(task_type="CAUSAL_LM", **options)
        return peft.get_peft_model(new_model(), settings)

    assert_trains_as_stock(arguments, make, new_data(), SAMPLED, is_fused=is_fused)


def with_logits_changed(change):
    class Changed(hf.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.scale = torch.nn.Parameter(torch.ones(()))

        def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
            hidden = self.model(input_ids, attention_mask).last_hidden_state
            logits, penalty = change(self, self.lm_head(hidden))
            loss = self.loss_function(logits, labels, self.vocab_size, **kwargs)
            return {"loss": loss + penalty, "logits": logits}

    return partial(new_model, model_type=Changed)


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda model, z: (z, 0), True),
        (lambda model, z: (z * 0.7, 0), False),
        (lambda model, z: (500 * (z / 500).tanh(), 0), False),
        (lambda model, z: (z * model.scale, 0), False),
        (lambda model, z: (z, 0.1 * z.logsumexp(-1).square().mean() * model.training), False),
        (lambda model, z: (z + 0.1 * z[:, 1:2], 0), False),
        (lambda model, z: (z.roll(1, 1), 0), False),
        (lambda model, z: (z.flip(0), 0), False),
        (lambda model, z: (z if z.shape[:2] != (2, 2) else {}["too few positions"], 0), False),
        (lambda model, z: (setattr(model, "last", z.detach()) or z, 0), False),
        (lambda model, z: (z, 0.1 * z.argmax(-1).float().mean()), False),
    ],
    ids=[
        "none",
        "scale",
        "slight-cap",
        "learned-scale",
        "z-loss",
        "other-position",
        "rolled",
        "flipped",
        "checks-the-shape",
        "kept",
        "metric",
    ],
)
def test_an_unknown_use_of_the_logits_keeps_them(arguments, change, is_fused):
    make = with_logits_changed(change)
    assert_trains_as_stock(arguments, make, new_data(), SAMPLED, is_fused=is_fused)


def test_a_later_change_to_the_logits_is_refused_before_its_step(arguments):
    class Annealing(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.temperature = 2.0

    model = with_logits_changed(lambda model, z: (z / getattr(model, "temperature", 1.0), 0))()
    trainer = new_trainer(arguments, model=model, softtarget=SAMPLED, callbacks=[Annealing])
    with pytest.raises(RuntimeError, match="now does something else to its logits"):
        trainer.train()
    assert trainer.state.global_step == 1


def test_the_trial_leaves_no_trace_in_a_model_that_edits_and_counts(arguments):
    class Editing(hf.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("counts", torch.zeros(config.vocab_size, dtype=torch.int64))

        def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
            input_ids //= 2
            self.counts += torch.bincount(labels[labels >= 0], minlength=len(self.counts))
            return super().forward(input_ids, attention_mask, labels=labels, **kwargs)

    make = partial(new_model, model_type=Editing)
    _, ours = assert_trains_as_stock(arguments, make, new_data(), SAMPLED, is_fused=True)
    assert type(ours.model.counts) is torch.Tensor


def test_a_subclass_that_trains_without_dropout_still_has_its_table(arguments):
    class Still(SoftTargetTrainer):
        def compute_loss(self, model, *args, **kwargs):
            return super().compute_loss(model.eval(), *args, **kwargs)

    assert (trained(new_trainer(arguments, kind=Still)).criterion.visits == 2).all()


def test_a_subclass_that_cuts_only_the_labels_is_refused(arguments):
    class Cutting(SoftTargetTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            cut = {key: inputs[key][:, :2] for key in ("input_ids", "attention_mask", "labels")}
            return super().compute_loss(model, inputs | cut, **kwargs)

    with pytest.raises(ValueError, match=r"cut or joined.*'softtarget_rows'"):
        new_trainer(arguments, kind=Cutting).train()


def test_a_frozen_teachers_loss_is_not_taken_for_the_students(tmp_path):
    teacher = new_model(seed=1).requires_grad_(False)

    class Taught(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return teacher(**inputs).loss + model(**inputs).loss

    class Soft(SoftTargetMixin, Taught):
        pass

    still = trained(new_trainer(new_arguments(tmp_path, learning_rate=0), kind=Soft))
    assert_holds(still.criterion, predictions(still.model, still.train_dataset))


@pytest.mark.parametrize("draws", [None, 8])
@pytest.mark.parametrize("is_autocast", [True, False], ids=["autocast", "pure"])
def test_bfloat16(tmp_path, is_autocast, draws):
    arguments = new_arguments(tmp_path, bf16=is_autocast, max_steps=1, learning_rate=1.0)
    dtype = torch.float32 if is_autocast else torch.bfloat16
    stock = trained(new_trainer(arguments, kind=hf.Trainer, model=new_model().to(dtype)))
    options = {"gamma": 0, "draws": draws}
    with counting_fused_calls() as linear:
        ours = trained(new_trainer(arguments, model=new_model().to(dtype), softtarget=options))
    assert linear.called == bool(draws)
    # A loss that is rounded to bfloat16 is out by up to 4e-3.
    assert training_loss(ours) == pytest.approx(training_loss(stock), rel=1e-5)
    start, expected, actual = (
        torch.nn.utils.parameters_to_vector(model.parameters()).float()
        for model in (new_model().to(dtype), stock.model, ours.model)
    )
    assert (actual - expected).norm() < 0.02 * (expected - start).norm()


def test_seq2seq_trainer_generates_as_before(tmp_path):
    class Soft(SoftTargetMixin, hf.Seq2SeqTrainer):
        pass

    arguments = new_arguments(tmp_path, hf.Seq2SeqTrainingArguments, predict_with_generate=True)
    data, make, kinds = new_data("t5"), partial(new_model, "t5"), (hf.Seq2SeqTrainer, Soft)
    trainers = assert_trains_as_stock(arguments, make, data, SAMPLED, kinds, is_fused=True)
    expected, actual = (t.predict(data["train_dataset"], max_length=5) for t in trainers)
    assert (actual.predictions == expected.predictions).all()
    assert actual.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", ["llama", "bert-tags", "bert-classes"])
def test_a_subclass_keeps_its_own_loss(arguments, name, reduction):
    class Weighted(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            logits = model(**inputs).logits
            if name == "llama":
                logits, labels = logits[:, :-1], labels[:, 1:]
            weight = torch.linspace(1, 2, logits.shape[-1])
            return (
                F.cross_entropy(
                    logits.movedim(-1, 1), labels, weight, reduction=reduction, label_smoothing=0.1
                )
                .square()
                .mean()
            )

    class Soft(SoftTargetMixin, Weighted):
        pass

    arguments.learning_rate = 0.005
    make, data = partial(new_model, name), new_data(name, "left")
    _, ours = assert_trains_as_stock(arguments, make, data, SAMPLED, (Weighted, Soft))
    assert (ours.criterion.weight, ours.criterion.reduction) == (None, "mean")


def halves(logits, labels):
    parts = zip(logits.chunk(2, 1), labels.chunk(2, 1), strict=True)
    return sum(F.cross_entropy(z.mT, y, reduction="sum") for z, y in parts)


def one_by_one(logits, labels):
    return sum(map(partial(F.cross_entropy, reduction="sum"), logits, labels))


def labelled_only(logits, labels):
    return F.cross_entropy(logits[labels != -100], labels[labels != -100], reduction="sum")


def time_first(logits, labels):
    return F.cross_entropy(logits.permute(1, 2, 0).flip(0), labels.T.flip(0), reduction="sum")


def doubled(logits, labels):
    return F.cross_entropy(logits.repeat(2, 1, 1).mT, torch.cat([labels, labels]), reduction="sum")


def overlapping(logits, labels):
    first = F.cross_entropy(logits[:, :2].mT, labels[:, :2], reduction="sum")
    return first + F.cross_entropy(logits.mT, labels, reduction="sum")


def masked_afterwards(logits, labels):
    return (F.cross_entropy(logits.mT, labels.clamp(min=0), reduction="none") * (labels >= 0)).sum()


def another_ignore_index(logits, labels):
    copied = labels.new_zeros(len(labels), labels.shape[1] + 1)
    copied[:, 1:] = torch.where(labels == -100, 0, labels)
    return F.cross_entropy(logits.mT, copied[:, 1:], ignore_index=0, reduction="sum")


def measured_first(logits, labels):
    with torch.no_grad():
        F.cross_entropy(logits.mT, labels)
    return F.cross_entropy(logits.mT, labels, reduction="sum")


@pytest.mark.parametrize(
    "loss",
    [
        *(halves, one_by_one, labelled_only, time_first, doubled, overlapping),
        *(masked_afterwards, another_ignore_index, measured_first),
    ],
)
def test_reworked_labels_keep_their_rows_and_are_visited_once(tmp_path, loss):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return loss(model(**inputs).logits[:, :-1], labels[:, 1:]) / 20

    class Soft(SoftTargetMixin, Own):
        pass

    arguments, data = new_arguments(tmp_path), new_data()
    _, ours = assert_trains_as_stock(arguments, new_model, data, None, (Own, Soft))
    assert (ours.criterion.visits == 2).all()
    arguments.learning_rate = 0
    still = trained(Soft(new_model(), arguments, **data))
    assert_holds(still.criterion, predictions(still.model, data["train_dataset"]))


def test_two_passes_over_a_batch_are_one_visit(arguments):
    class Twice(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss + model(**inputs).loss

    class Soft(SoftTargetMixin, Twice):
        pass

    _, ours = assert_trains_as_stock(arguments, new_model, new_data(), None, (Twice, Soft))
    assert (ours.criterion.visits == 2).all()


def test_a_subclass_that_asks_for_the_outputs_gets_real_logits(arguments):
    def penalised(base):
        class Penalised(base):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
                return loss + 0.1 * outputs.logits.square().mean()

        return Penalised

    kinds = penalised(hf.Trainer), penalised(SoftTargetTrainer)
    assert_trains_as_stock(arguments, new_model, new_data(), SAMPLED, kinds)


def test_a_tagger_of_the_users_own(arguments):
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table = torch.nn.Embedding(100, TAGS)

        def forward(self, input_ids, attention_mask, labels):
            return {"loss": F.cross_entropy(self.table(input_ids).transpose(1, 2), labels)}

    assert_trains_as_stock(arguments, Tagger, new_data("bert-tags"), {"num_classes": TAGS})
    with pytest.raises(ValueError, match=r"how many classes a Tagger.*'num_classes'"):
        new_trainer(arguments, "bert-tags", model=Tagger())


@pytest.mark.parametrize("name", ["llama", "t5", "bert-tags"])
def test_evaluation_is_the_stock_trainers(tmp_path, name):
    items, arguments = (
        new_data(name)["train_dataset"],
        new_arguments(tmp_path, eval_strategy="epoch", num_train_epochs=3),
    )
    ours = trained(new_trainer(arguments, name, eval_dataset=items, softtarget=SAMPLED))
    stock = new_trainer(arguments, name, hf.Trainer, model=ours.model, eval_dataset=items)
    assert ours.evaluate()["eval_loss"] == stock.evaluate()["eval_loss"]
    assert (ours.criterion.visits == 3).all()
