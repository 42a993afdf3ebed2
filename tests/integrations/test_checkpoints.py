"""A resumed run repeats the whole one bit for bit, on one rank and on two, or is refused."""

import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import Subset

from softtarget_ext import IndexedDataset, SoftTargetLoss
from tests.support.world import on_every_rank

from .tiny import (
    LENGTHS,
    TAGS,
    VOCABULARY,
    assert_holds,
    assert_same_run,
    assert_trains_as_stock,
    hf,
    launched,
    new_arguments,
    new_data,
    new_model,
    new_trainer,
    predictions,
    trained,
    whole,
)

two_ranks = pytest.mark.parametrize("world", [2], indirect=True)


def saving(folder, **options):
    return new_arguments(folder, **{"save_strategy": "steps", "save_steps": 4} | options)


def resumed(trainer, step=4):
    return trained(trainer, f"{trainer.args.output_dir}/checkpoint-{step}")


def assert_resumes(arguments, name, options, step, make_model=None, repeated=None):
    """The second run is given only the ``repeated`` options."""

    def new(softtarget):
        model = make_model() if make_model else new_model(name)
        return new_trainer(arguments, name, model=model, softtarget=softtarget)

    uninterrupted = trained(new(options))
    if dist.is_initialized():
        dist.barrier()  # until rank 0 has written the checkpoint
    assert_same_run(resumed(new(repeated), step), uninterrupted)
    return uninterrupted


@pytest.mark.parametrize("draws", [None, 8])
@pytest.mark.parametrize("step", [3, 4], ids=["between-epochs", "within-an-epoch"])
def test_resume_with_dropout(tmp_path, step, draws):
    arguments = new_arguments(tmp_path, num_train_epochs=3, save_strategy="steps", save_steps=step)
    make = partial(new_model, "gpt2", resid_pdrop=0.2)
    assert_resumes(arguments, "gpt2", {"draws": draws}, step, make)


@pytest.mark.parametrize(
    "options",
    [
        {"gamma": 0.3, "beta": 0.2, "init": "label", "lagged": True, "label_smoothing": 0.1},
        {"burn_in": 1, "update_every": 2, "draws": 4, "weight": torch.linspace(1, 2, VOCABULARY)},
        {"shard": True},
    ],
    ids=["rule", "table", "shard"],
)
def test_a_resume_keeps_the_saved_options(tmp_path, options):
    assert_resumes(saving(tmp_path, num_train_epochs=3), "llama", options, 4)


def test_options_that_are_given_or_assigned_come_first(tmp_path):
    arguments, weight = saving(tmp_path), torch.linspace(1, 2, VOCABULARY)
    options = {"gamma": 0.3, "beta": 0.25, "online": False, "weight": weight, "draws": 4}
    first = new_trainer(arguments, softtarget=options)
    first.refresh()
    first.train()
    trainer = new_trainer(arguments, softtarget={"gamma": 0.5, "weight": 2 * weight})
    trainer.criterion.beta = 0.75
    criterion = resumed(trainer).criterion
    assert (criterion.gamma, criterion.beta, criterion.online) == (0.5, 0.75, False)
    assert criterion.weight.equal(2 * weight)
    assert criterion.drawn.equal(first.criterion.drawn)


def test_a_criterion_of_the_users_own_must_be_passed_again(tmp_path):
    arguments, make = saving(tmp_path), partial(SoftTargetLoss.self_adaptive, 11, TAGS, burn_in=0)
    first = trained(new_trainer(arguments, "bert-classes", criterion=make()))
    with pytest.raises(ValueError, match="was given criterion="):
        resumed(new_trainer(arguments, "bert-classes"))
    assert_same_run(resumed(new_trainer(arguments, "bert-classes", criterion=make())), first)


def swap_inputs(items):
    """Two items with the same label."""
    return [items[TAGS], *items[1:TAGS], items[0], *items[TAGS + 1 :]]


@pytest.mark.parametrize(
    ("name", "options", "change"),
    [
        ("llama", {}, reversed),
        ("llama", {"shard": True}, reversed),
        ("bert-classes", {}, swap_inputs),
        ("bert-classes", {"shard": True}, lambda items: Subset(items, range(len(items))[::-1])),
    ],
    ids=["tokens", "sharded-tokens", "same-labels", "computed-items"],
)
def test_resume_on_other_data_is_refused(tmp_path, name, options, change):
    arguments, items = saving(tmp_path), new_data(name)["train_dataset"]
    trained(new_trainer(arguments, name, softtarget={"burn_in": 0} | options))
    other = items[::-1] if change is reversed else change(items)
    trainer = new_trainer(arguments, name, train_dataset=other)
    with pytest.raises(
        ValueError, match="made for other tokens or labels, or for these in another"
    ):
        resumed(trainer)
    assert not trainer.criterion.visits.any()


def test_items_with_an_index_resume_in_any_order_but_not_under_other_numbers(tmp_path):
    def new(dataset):
        criterion = SoftTargetLoss(len(LENGTHS), TAGS, burn_in=0)
        return new_trainer(
            saving(tmp_path), "bert-classes", train_dataset=dataset, criterion=criterion
        )

    items = new_data("bert-classes")["train_dataset"]
    trained(new(list(IndexedDataset(items))))
    assert resumed(new(list(IndexedDataset(items))[::-1])).state.global_step == 6
    with pytest.raises(ValueError, match="differ in the tokens of sample 0"):
        resumed(new(list(IndexedDataset(swap_inputs(items)))))


def test_a_checkpoint_holds_no_table_of_an_earlier_run(tmp_path):
    def tables():
        return sorted(path.name for path in (tmp_path / "checkpoint-4").glob("softtarget*"))

    other = new_data()["train_dataset"][::-1]
    trained(new_trainer(saving(tmp_path), train_dataset=other, softtarget={"shard": True}))
    (tmp_path / "checkpoint-4/softtarget-notes.txt").touch()
    assert_resumes(saving(tmp_path), "llama", {"draws": 16}, 4)
    assert tables() == ["softtarget-notes.txt", "softtarget.json", "softtarget.safetensors"]
    trained(new_trainer(saving(tmp_path, save_only_model=True)))
    assert tables() == ["softtarget-notes.txt"]


def test_a_list_of_tables_that_cannot_be_read_is_named(tmp_path):
    trained(new_trainer(saving(tmp_path)))
    file = tmp_path / "checkpoint-4/softtarget.json"
    for text, error, message in [
        (file.read_text()[:50], ValueError, r"softtarget\.json is damaged"),
        ('{"format": 2}', RuntimeError, "newer softtarget_ext"),
    ]:
        file.write_text(text)
        with pytest.raises(error, match=message):
            resumed(new_trainer(saving(tmp_path)))


def test_the_saved_model_is_plain(tmp_path):
    trainer = trained(new_trainer(new_arguments(tmp_path), softtarget={"draws": 8}))
    trainer.save_model()
    loaded, ids = hf.AutoModelForCausalLM.from_pretrained(tmp_path), torch.tensor([[3, 4, 5]])
    assert torch.equal(loaded(ids).logits, trainer.model(ids).logits)


@two_ranks
@on_every_rank
def test_two_ranks_train_as_stock(rank, size, tmp_path):
    with launched(rank, size):
        arguments = new_arguments(
            tmp_path,
            ddp_backend="gloo",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
        )
        for name, draws in [("llama", None), ("llama", 8), ("gpt2", 8)]:
            make, data = partial(new_model, name), new_data(name, "left")
            assert_trains_as_stock(arguments, make, data, {"draws": draws}, is_fused=bool(draws))


@two_ranks
@on_every_rank
def test_two_ranks_refresh_each_row_once(rank, size, tmp_path):
    with launched(rank, size):
        arguments = new_arguments(tmp_path, ddp_backend="gloo")  # three batches for two ranks
        for options in ({}, {"draws": 256}, {"sync": False}, {"draws": 256, "shard": True}):
            trainer = new_trainer(arguments, softtarget=options)
            trainer.refresh()
            assert_holds(trainer.criterion, predictions(trainer.model, trainer.train_dataset))
            assert (whole(trainer.criterion.state_dict())["visits"].int() == 1).all()


@two_ranks
@on_every_rank
def test_two_ranks_resume(rank, size, tmp_path):
    with launched(rank, size):
        for run, options in enumerate([{}, {"draws": 8}, {"draws": 8, "shard": True}]):
            arguments = new_arguments(
                tmp_path / str(run),
                ddp_backend="gloo",
                per_device_train_batch_size=2,
                save_strategy="steps",
                save_steps=4,
            )
            assert_resumes(arguments, "llama", options, 4)


@two_ranks
@on_every_rank
def test_each_rank_resumes_with_a_table_of_its_own(rank, size, tmp_path):
    group = [dist.new_group([each]) for each in range(size)][rank]
    runs = [
        ({"sync": False}, None),
        ({"process_group": group, "shard": True}, {"process_group": group}),
    ]
    with launched(rank, size):
        for run, (options, repeated) in enumerate(runs):
            folder = tmp_path / str(run)
            arguments = saving(folder, ddp_backend="gloo", per_device_train_batch_size=2)
            criterion = assert_resumes(arguments, "llama", options, 4, repeated=repeated).criterion
            visits = [None] * size
            dist.all_gather_object(visits, whole(criterion.state_dict())["visits"].tolist())
            assert visits[0] != visits[1]
        with pytest.raises(ValueError, match=rf"belongs to ranks \[{rank}\].*process_group as"):
            resumed(new_trainer(arguments))


@two_ranks
@on_every_rank
def test_ranks_with_different_data_are_refused(rank, size, tmp_path):
    with launched(rank, size):
        arguments = new_arguments(tmp_path, ddp_backend="gloo", num_train_epochs=3)
        for name in ("llama", "bert-classes"):
            items = new_data(name)["train_dataset"][:: -1 if rank else 1]
            trainer = new_trainer(arguments, name, train_dataset=items)
            for method in (trainer.refresh, trainer.train):
                with pytest.raises(ValueError, match=r"ranks 0 and 1 .* training sets differ"):
                    method()
            assert not trainer.criterion.visits.any()


def test_tables_of_several_ranks_need_those_ranks(tmp_path):
    trained(new_trainer(saving(tmp_path)))
    file = tmp_path / "checkpoint-4/softtarget.json"
    listed = json.loads(file.read_text())
    listed["tables"] = [listed["tables"][0] | {"ranks": [rank]} for rank in range(2)]
    file.write_text(json.dumps(listed))
    with pytest.raises(ValueError, match="resume on 2 ranks"):
        resumed(new_trainer(saving(tmp_path)))
