"""A resumed run repeats the whole one bit for bit, on one rank and on two."""

from functools import partial

import pytest
import torch

from tests.support.world import on_every_rank

from .tiny import (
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


def assert_resumes(arguments, name, options, step, make_model=None):
    def run(checkpoint=None):
        model = make_model() if make_model else new_model(name)
        return trained(new_trainer(arguments, name, model=model, softtarget=options), checkpoint)

    uninterrupted = run()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # until rank 0 has written the checkpoint
    assert_same_run(run(f"{arguments.output_dir}/checkpoint-{step}"), uninterrupted)


@pytest.mark.parametrize("draws", [None, 8])
@pytest.mark.parametrize("step", [3, 4], ids=["between-epochs", "within-an-epoch"])
def test_resume_with_dropout(tmp_path, step, draws):
    arguments = new_arguments(tmp_path, num_train_epochs=3, save_strategy="steps", save_steps=step)
    make = partial(new_model, "gpt2", resid_pdrop=0.2)
    assert_resumes(arguments, "gpt2", {"draws": draws}, step, make)


def test_resume_on_reordered_data_is_refused(tmp_path):
    arguments = new_arguments(tmp_path, save_strategy="steps", save_steps=4)
    trained(new_trainer(arguments))
    trainer = new_trainer(arguments, train_dataset=new_data()["train_dataset"][::-1])
    with pytest.raises(ValueError, match="made for other tokens, or for these in another order"):
        trained(trainer, str(tmp_path / "checkpoint-4"))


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
            assert (whole(trainer.criterion.state_dict())["visits"] == 1).all()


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
