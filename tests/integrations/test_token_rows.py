"""Each row of the table holds its own token's prediction, and the loss trains on it."""

import pickle

import pytest
import torch
import torch.nn.functional as F

from softtarget_ext import SoftTargetLoss
from tests.support.libraries import needs

from .tiny import (
    LENGTHS,
    VOCABULARY,
    assert_holds,
    assert_same_run,
    draw_tokens,
    hf,
    new_arguments,
    new_data,
    new_model,
    new_tokenizer,
    new_trainer,
    predictions,
    trained,
)

# The label check is part of each test here.
pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")
TOKENS = sum(LENGTHS) - len(LENGTHS)


def assert_own_predictions(folder, name="llama", draws=None, items=None, **data):
    """Over two epochs in which the model stands still, and the batches differ."""
    options = {"beta": 0, "burn_in": 0, "draws": draws}
    trainer = new_trainer(new_arguments(folder, learning_rate=0), name, softtarget=options, **data)
    trained(trainer)
    assert_holds(trainer.criterion, predictions(trainer.model, items or trainer.train_dataset))
    assert (trainer.criterion.visits == 2).all()


def masked_prompts():
    return [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in draw_tokens()]


@pytest.mark.parametrize("draws", [None, 256])
@pytest.mark.parametrize(
    ("name", "side"),
    [
        *[(name, side) for name in ("llama", "llama-tags") for side in ("left", "right")],
        *[(name, "right") for name in ("gemma2", "t5", "bart", "bert-tags", "bert-classes")],
    ],
)
def test_each_task_and_padding_side(tmp_path, name, side, draws):
    assert_own_predictions(tmp_path, name, draws, **new_data(name, side))


@pytest.mark.parametrize("side", ["left", "right"])
def test_masked_prompts_and_padding_to_a_multiple(tmp_path, side):
    collator = hf.DataCollatorForSeq2Seq(new_tokenizer(side), pad_to_multiple_of=4)
    assert_own_predictions(tmp_path, train_dataset=masked_prompts(), data_collator=collator)


def test_flattening_with_an_empty_item(tmp_path):
    items = masked_prompts()
    dataset = [*items[:4], {"input_ids": [], "labels": []}, *items[4:]]

    def collate(items):  # older Transformers would give the empty one a label
        return hf.DataCollatorWithFlattening()([item for item in items if item["input_ids"]])

    assert_own_predictions(tmp_path, items=items, train_dataset=dataset, data_collator=collate)


def test_labels_that_the_collator_has_shifted(tmp_path):
    def collate(items):
        batch = new_data()["data_collator"](items)
        return {**batch, "shift_labels": F.pad(batch["labels"][:, 1:], (0, 1), value=-100)}

    assert_own_predictions(tmp_path, data_collator=collate)


def test_a_collator_that_tokenises_sees_only_the_users_items(tmp_path):
    items, tokenizer = new_data()["train_dataset"], new_tokenizer()

    def collate(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].where(batch["attention_mask"] == 1, -100)}

    texts = [tokenizer.decode(item["input_ids"]) for item in items]
    assert_own_predictions(tmp_path, items=items, train_dataset=texts, data_collator=collate)


@pytest.mark.parametrize("form", ["plain", "shuffled", "transformed"])
def test_an_arrow_data_set_with_an_index_column_of_another_meaning(tmp_path, form):
    needs("datasets")
    from datasets import Dataset

    dataset = Dataset.from_list([item | {"index": 0} for item in new_data()["train_dataset"]])
    if form == "shuffled":
        dataset = dataset.shuffle(seed=0)
    if form == "transformed":
        dataset = dataset.with_transform(lambda rows: {"input_ids": rows["input_ids"]})
    assert_own_predictions(tmp_path, train_dataset=dataset)


def test_workers_load_the_same_rows(tmp_path):
    alone, with_workers = (
        trained(new_trainer(new_arguments(tmp_path, dataloader_num_workers=n))) for n in (0, 1)
    )
    assert_same_run(with_workers, alone)
    loader = with_workers.get_train_dataloader()
    dataset, collate = pickle.loads(pickle.dumps((loader.dataset, loader.collate_fn)))  # for spawn
    assert collate([dataset[1]])["softtarget_rows"].tolist() == [[-1, *range(4, 12)]]


@pytest.mark.parametrize("draws", [None, 8])
def test_a_step_trains_on_the_blend_of_label_and_average(tmp_path, draws):
    arguments = new_arguments(tmp_path, max_steps=1, per_device_train_batch_size=len(LENGTHS))
    trainer = new_trainer(arguments, softtarget={"gamma": 0.4, "beta": 1, "draws": draws})
    trainer.refresh(new_model(seed=1))
    averages = trainer.criterion.averages(range(TOKENS))
    trained(trainer)

    model, tokens = new_model(), [torch.tensor(ids) for ids in draw_tokens()]
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in tokens])
    labels = F.one_hot(torch.cat([ids[1:] for ids in tokens]), VOCABULARY)
    F.cross_entropy(logits, 0.4 * averages + 0.6 * labels).backward()
    torch.optim.SGD(model.parameters(), arguments.learning_rate).step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


def test_a_criterion_of_the_users_own_needs_a_row_for_each_token(tmp_path):
    arguments = new_arguments(tmp_path, learning_rate=0)
    criterion = SoftTargetLoss(TOKENS, VOCABULARY, burn_in=0)
    trainer = trained(new_trainer(arguments, criterion=criterion))
    assert_holds(criterion, predictions(trainer.model, trainer.train_dataset))
    with pytest.raises(ValueError, match=f"has {TOKENS} labels.*num_samples=11"):
        new_trainer(arguments, criterion=SoftTargetLoss(len(LENGTHS), VOCABULARY))


def test_data_that_is_replaced_before_training_is_numbered_again(tmp_path):
    trainer = new_trainer(new_arguments(tmp_path, learning_rate=0))
    criterion, first = trainer.criterion, trainer.train_dataset
    trainer.train_dataset = masked_prompts()
    trainer.data_collator = hf.DataCollatorForSeq2Seq(new_tokenizer())
    trained(trainer)
    assert_holds(criterion, predictions(trainer.model, masked_prompts()))

    trainer.train_dataset = masked_prompts()  # the same labels, so the table stays
    assert (trained(trainer).criterion.visits == 4).all()
    trainer.train_dataset, trainer.data_collator = first, new_data()["data_collator"]
    with pytest.raises(ValueError, match=r"have changed.*criterion\.reset\(\)"):
        trainer.train()
    criterion.reset()
    assert_holds(trained(trainer).criterion, predictions(trainer.model, first))
