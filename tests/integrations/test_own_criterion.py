"""``SoftTargetTrainer(criterion=...)``, and a model that owns a criterion, on a tiny BERT."""

import pytest
import torch
from torch.utils.data import IterableDataset, Subset

from softtarget_ext import IndexedDataset, SoftTargetLoss
from tests.support.libraries import needs
from tests.support.problem import (
    CLASSES,
    SAMPLES,
    assert_close_tables,
    assert_same_bits,
    draw,
    new_criterion,
)
from tests.support.world import assert_same_on_all_ranks, on_every_rank

needs("transformers")

from transformers import (  # noqa: E402
    AutoModelForSequenceClassification,
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from softtarget_ext.integrations.transformers import SoftTargetMixin, SoftTargetTrainer  # noqa: E402

from .tiny import assert_same_run, launched  # noqa: E402


def new_bert(model_type=BertForSequenceClassification, **options):
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=SAMPLES + 1,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_labels=CLASSES,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.5,
        **options,
    )
    return model_type(config)


def new_items(count=SAMPLES):
    """With a column that the model does not take and that no collator could stack."""
    return [
        {"input_ids": [n + 1, 1], "label": n % CLASSES, "spans": [[0], [1, 2]]}
        for n in range(count)
    ]


def new_arguments(folder, **options):
    defaults = {
        "num_train_epochs": 4,
        "per_device_train_batch_size": 4,
        "optim": "sgd",  # whose step, unlike Adam's, shows the scale of the loss
        "learning_rate": 0.05,
        "max_grad_norm": 0,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return TrainingArguments(folder, **defaults | options)


def new_trainer(arguments, **options):
    defaults = {"model": new_bert(), "train_dataset": new_items(), "criterion": new_criterion()}
    return SoftTargetTrainer(args=arguments, **defaults | options)


def trained(arguments, checkpoint=None, **options):
    trainer = new_trainer(arguments, **options)
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer


def assert_close_models(trainer, expected):
    torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict())
    assert not torch.equal(trainer.model.classifier.weight, new_bert().classifier.weight)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return (self.items[n] for n in range(SAMPLES))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda items: items,
        IndexedDataset,
        lambda items: Subset(IndexedDataset(items), range(SAMPLES)[::-1]),
        lambda items: Stream(IndexedDataset(items)),
    ],
    ids=["plain", "indexed", "subset", "stream"],
)
@pytest.mark.filterwarnings("ignore:SoftTarget cannot take effect")
def test_each_prediction_is_filed_under_its_own_sample(tmp_path, wrap):
    arguments = new_arguments(tmp_path, learning_rate=0, max_steps=12)
    trainer = trained(arguments, train_dataset=wrap(new_items()))
    logits = trainer.model(torch.tensor([item["input_ids"] for item in new_items()])).logits
    torch.testing.assert_close(trainer.criterion.ema, logits.softmax(1))
    assert (trainer.criterion.visits == 2).all()


def test_criterion_only_says_which_loss(tmp_path):
    arguments = new_arguments(tmp_path, gradient_accumulation_steps=2)
    options = {"burn_in": 1, "update_every": 1, "gamma": 0.3}
    items = new_items()
    own = trained(
        arguments, train_dataset=items, criterion=SoftTargetLoss(SAMPLES, CLASSES, **options)
    )
    built = trained(arguments, criterion=None, softtarget=options)
    assert_same_run(own, built)
    assert own.train_dataset is items


@pytest.mark.parametrize("wrap", [list, IndexedDataset], ids=["positions", "index"])
def test_without_averages_it_trains_as_trainer_does(tmp_path, wrap):
    arguments = new_arguments(tmp_path, gradient_accumulation_steps=2)
    plain = Trainer(new_bert(), arguments, train_dataset=new_items())
    plain.train()
    ours = trained(arguments, train_dataset=wrap(new_items()), criterion=new_criterion(gamma=0))
    assert_close_models(ours, plain)


def test_accumulation_can_equal_one_large_batch(tmp_path):
    def run(parts):
        options = {"per_device_train_batch_size": 8 // parts, "gradient_accumulation_steps": parts}
        # The last step of an epoch is half as large.
        trainer = new_trainer(new_arguments(tmp_path, **options), train_dataset=new_items(20))
        trainer.model_accepts_loss_kwargs = False
        trainer.train()
        return trainer

    whole, split = run(1), run(4)
    assert_close_models(split, whole)
    assert_close_tables(split.criterion, whole.criterion)


def test_a_model_with_no_loss_needs_a_compute_loss(tmp_path):
    class Bare(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = new_bert()

        def forward(self, input_ids):
            return self.bert(input_ids).logits

    class WithLoss(Trainer):
        def compute_loss(self, model, inputs, **_):
            labels = inputs.pop("labels")
            return torch.nn.functional.cross_entropy(model(**inputs), labels)

    class Soft(SoftTargetMixin, WithLoss):
        pass

    arguments, items = new_arguments(tmp_path), Subset(IndexedDataset(new_items()), range(3, 19))
    trainer = Soft(Bare(), arguments, train_dataset=items, criterion=new_criterion())
    trainer.train()
    assert_same_bits(trainer.criterion, trained(arguments, train_dataset=items).criterion)

    soft_labels = [{"input_ids": [1], "label": [1 / CLASSES] * CLASSES}]
    with pytest.raises(ValueError, match="labels must be class numbers"):
        Soft(Bare(), arguments, train_dataset=soft_labels, criterion=new_criterion()).train()


def test_resume_in_the_middle_of_an_epoch(tmp_path):
    arguments = new_arguments(tmp_path, save_strategy="steps", save_steps=15)
    uninterrupted = trained(arguments)
    resumed = trained(arguments, checkpoint=True)
    assert_same_bits(resumed.criterion, uninterrupted.criterion)


def test_resume_without_a_table_is_refused(tmp_path):
    arguments = new_arguments(tmp_path, max_steps=1, save_strategy="steps", save_only_model=True)
    trained(arguments)
    with pytest.raises(FileNotFoundError, match=r"softtarget\.safetensors; save_only_model"):
        trained(arguments, checkpoint=True)


def test_saved_models_load_with_plain_from_pretrained(tmp_path):
    trainer = trained(new_arguments(tmp_path, max_steps=2, save_strategy="steps"))
    trainer.save_model(tmp_path / "final")
    for name in ("final", "checkpoint-2"):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            tmp_path / name, output_loading_info=True
        )
        assert not any(report.values())
        torch.testing.assert_close(model.state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize("return_dict", [True, False])
def test_evaluation_is_plain_and_leaves_the_table(tmp_path, return_dict):
    arguments = new_arguments(tmp_path, eval_strategy="epoch")
    model = new_bert(return_dict=return_dict)
    model.register_forward_pre_hook(refuse_index, with_kwargs=True)
    trainer = trained(arguments, model=model, eval_dataset=new_items())
    expected = Trainer(model, arguments, eval_dataset=new_items()).predict(new_items())
    actual = trainer.predict(IndexedDataset(new_items()))
    assert actual.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"])
    assert (actual.predictions == expected.predictions).all()
    unlabelled = IndexedDataset([{"input_ids": item["input_ids"]} for item in new_items()])
    assert (trainer.predict(unlabelled).predictions == expected.predictions).all()
    assert (trainer.criterion.visits == 4).all()


def refuse_index(module, args, kwargs):
    assert "index" not in kwargs


def test_each_new_model_starts_a_new_table(tmp_path):
    trainer = trained(new_arguments(tmp_path), model=None, model_init=lambda: new_bert())
    trainer.train()
    assert (trainer.criterion.visits == 4).all()


def test_model_init_does_not_empty_a_table_that_came_filled(tmp_path):
    arguments = new_arguments(tmp_path)
    criterion = trained(arguments).criterion
    with pytest.raises(RuntimeError, match="would empty the table that you have filled"):
        trained(arguments, model=None, model_init=lambda: new_bert(), criterion=criterion)
    assert (criterion.visits == 4).all()


def test_a_collator_that_drops_the_index_is_named(tmp_path):
    def collate(items):
        return {key: value for key, value in default_data_collator(items).items() if key != "index"}

    with pytest.raises(ValueError, match=r"no 'index'.* the data collator must keep it"):
        trained(
            new_arguments(tmp_path),
            train_dataset=IndexedDataset(new_items()),
            data_collator=collate,
        )


@pytest.mark.parametrize("index", [-1, 0.5])
def test_an_index_that_is_no_row_is_refused(tmp_path, index):
    with pytest.raises(ValueError, match="must be an integer from 0 up"):
        trained(new_arguments(tmp_path), train_dataset=[new_items()[0] | {"index": index}])


def as_arrow(items):
    needs("datasets")
    from datasets import Dataset

    return Dataset.from_list(items)


@pytest.mark.parametrize("convert", [list, as_arrow])
def test_only_copies_of_an_item_may_share_an_index(tmp_path, convert):
    arguments = new_arguments(tmp_path)
    for period in (7, CLASSES):  # with other labels, and with the same
        items = [item | {"index": n % period} for n, item in enumerate(new_items())]
        with pytest.raises(ValueError, match=f"items 0 and {period} differ, but both have the"):
            new_trainer(arguments, train_dataset=convert(items))

    copies = [{"input_ids": torch.tensor([n + 1, 1]), "label": n, "index": n} for n in (0, 1, 2, 0)]
    trainer = trained(arguments, train_dataset=convert(copies))
    assert trainer.criterion.visits[:3].tolist() == [8, 4, 4]


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["plain", "indexed"])
def test_a_column_of_lengths_spares_reading_the_items(tmp_path, is_wrapped):
    read = []
    dataset = as_arrow([item | {"length": 100 - n} for n, item in enumerate(new_items())])
    dataset.set_transform(lambda rows: read.extend(rows.get("input_ids", [])) or rows)
    arguments = new_arguments(
        tmp_path, train_sampling_strategy="group_by_length", remove_unused_columns=False
    )
    dataset = IndexedDataset(dataset) if is_wrapped else dataset
    new_trainer(arguments, train_dataset=dataset).get_train_dataloader()
    assert 0 < len(read) <= 2  # the first item tells the task


@pytest.mark.parametrize("is_transformed", [False, True])
def test_an_arrow_data_set_is_numbered_by_position(tmp_path, is_transformed):
    dataset = as_arrow(new_items()).shuffle(seed=0)
    if is_transformed:
        dataset = dataset.with_transform(lambda rows: {k: rows[k] for k in ("input_ids", "label")})
    trainer = trained(new_arguments(tmp_path, learning_rate=0), train_dataset=dataset)
    logits = trainer.model(torch.tensor([item["input_ids"] for item in dataset])).logits
    torch.testing.assert_close(trainer.criterion.ema, logits.softmax(1))
    assert trainer.train_dataset.num_rows == SAMPLES


def test_class_probabilities_are_the_target_in_training_and_evaluation(tmp_path):
    arguments, items = new_arguments(tmp_path, per_device_eval_batch_size=SAMPLES), new_items()
    smooth = 0.8 * torch.eye(CLASSES) + 0.2 / CLASSES
    soft_items = [{"input_ids": i["input_ids"], "labels": smooth[i["label"]]} for i in items]
    trainer = trained(arguments, train_dataset=soft_items)
    assert_close_models(trainer, trained(arguments, criterion=new_criterion(label_smoothing=0.2)))

    result = trainer.predict(soft_items)
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(result.predictions), torch.tensor(result.label_ids)
    )
    assert result.label_ids.shape == (SAMPLES, CLASSES)
    assert result.metrics["test_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_criterion_in_evaluation_mode_still_trains(tmp_path):
    trainer = trained(new_arguments(tmp_path), criterion=new_criterion().eval())
    assert (trainer.criterion.visits == 4).all()


def test_settings_that_mean_another_loss_are_refused(tmp_path):
    arguments = new_arguments(tmp_path)
    with pytest.raises(TypeError, match="or a DistillationLoss, got CrossEntropyLoss"):
        new_trainer(arguments, criterion=torch.nn.CrossEntropyLoss())
    with pytest.raises(ValueError, match="reduction='mean', got 'sum'"):
        new_trainer(arguments, criterion=new_criterion(reduction="sum"))
    with pytest.raises(ValueError, match="compute_loss_func"):
        new_trainer(arguments, compute_loss_func=print)
    with pytest.raises(ValueError, match=r"pass label_smoothing=0\.1 to SoftTargetLoss"):
        new_trainer(new_arguments(tmp_path, label_smoothing_factor=0.1))
    with pytest.raises(ValueError, match="got 'multi_label_classification'"):
        new_trainer(arguments, model=new_bert(problem_type="multi_label_classification"))


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_ddp_and_its_resume(rank, size, tmp_path):
    with launched(rank, size):
        arguments = new_arguments(tmp_path, ddp_backend="gloo", save_strategy="steps", save_steps=7)
        uninterrupted = trained(arguments)
        resumed = trained(arguments, checkpoint=str(tmp_path / "checkpoint-7"))
    assert uninterrupted.criterion.visits.sum() == 4 * (SAMPLES + 1)  # the loader pads one
    assert_same_on_all_ranks(uninterrupted.criterion)
    assert_same_bits(resumed.criterion, uninterrupted.criterion)


class BertWithCriterion(BertForSequenceClassification):
    def __init__(self, config, burn_in=1):
        super().__init__(config)
        self.criterion = new_criterion(burn_in=burn_in, weight=torch.linspace(1, 2, CLASSES))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_from_pretrained_restores_a_criterion_inside_the_model(tmp_path, dtype):
    saved = new_bert(BertWithCriterion)
    saved.criterion(*draw(64, 0))
    saved.save_pretrained(tmp_path)

    loaded = BertWithCriterion.from_pretrained(tmp_path, dtype=dtype).train()
    assert not list(loaded.criterion.parameters())
    assert loaded.criterion(*draw(64, 1)) == saved.criterion(*draw(64, 1))
    assert_same_bits(loaded.criterion, saved.criterion)

    with pytest.raises(RuntimeError, match="saved with burn_in=1"):
        BertWithCriterion.from_pretrained(tmp_path, burn_in=2)


def test_from_pretrained_does_not_make_up_a_missing_table(tmp_path):
    new_bert().save_pretrained(tmp_path)
    with pytest.raises(AttributeError, match=r"criterion\."):
        BertWithCriterion.from_pretrained(tmp_path)
