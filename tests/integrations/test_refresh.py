"""``trainer.refresh`` fills the table from the model, or from a teacher."""

from unittest import mock

import pytest
import torch

from softtarget_ext import SoftTargetLoss, SoftTargetWarning

from .tiny import (
    LENGTHS,
    TAGS,
    VOCABULARY,
    assert_holds,
    assert_same_run,
    hf,
    new_arguments,
    new_model,
    new_trainer,
    predictions,
    sweeps,
    trained,
)

pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")


@pytest.mark.parametrize("draws", [None, 256])
@pytest.mark.parametrize("name", ["gemma2", "bert-classes", *sweeps("bart", "bert-tags")])
@pytest.mark.parametrize("has_teacher", [False, True])
def test_each_row_gets_its_prediction(tmp_path, name, draws, has_teacher):
    trainer = new_trainer(new_arguments(tmp_path), name, softtarget={"draws": draws})
    teacher = new_model(name, seed=1) if has_teacher else None
    trainer.refresh(teacher)
    assert_holds(trainer.criterion, predictions(teacher or trainer.model, trainer.train_dataset))
    assert (trainer.criterion.visits == trainer.criterion.burn_in + 1).all()


def test_with_a_criterion_of_the_users_own(tmp_path):
    criterion = SoftTargetLoss(len(LENGTHS), TAGS)
    trainer = new_trainer(new_arguments(tmp_path), "bert-classes", criterion=criterion)
    trainer.refresh()
    assert_holds(criterion, predictions(trainer.model, trainer.train_dataset))


def test_the_logits_are_made_in_chunks(tmp_path):
    trainer = new_trainer(new_arguments(tmp_path), softtarget={"draws": 256})
    with (
        mock.patch(
            "softtarget_ext.integrations.transformers._table._LOGITS_PER_CHUNK", 5 * VOCABULARY
        ),
        mock.patch("torch.nn.functional.linear", side_effect=torch.nn.functional.linear) as linear,
    ):
        trainer.refresh()
    head = trainer.model.lm_head.weight.data_ptr()
    inputs = [call.args[0] for call in linear.mock_calls if call.args[1].data_ptr() == head]
    assert max(input.shape[:-1].numel() for input in inputs) == 5
    assert_holds(trainer.criterion, predictions(trainer.model, trainer.train_dataset))


def test_it_has_no_dropout_and_leaves_modes_and_generators(tmp_path):
    arguments = new_arguments(tmp_path, num_train_epochs=1)

    def run(refreshes):
        model = new_model("gpt2", resid_pdrop=0.3)
        trainer = new_trainer(arguments, model=model, softtarget={"gamma": 0, "draws": 256})
        if refreshes:
            trainer.refresh()
            assert all(module.training for module in model.modules())
            assert_holds(trainer.criterion, predictions(model, trainer.train_dataset))
            trainer.criterion.reset()
        return trained(trainer)

    assert_same_run(run(True), run(False))


def test_offline_training_keeps_the_teachers_predictions(tmp_path):
    trainer = new_trainer(new_arguments(tmp_path), softtarget={"online": False})
    teacher = new_model("gpt2")
    trainer.refresh(teacher)
    assert_holds(trained(trainer).criterion, predictions(teacher, trainer.train_dataset))


@pytest.mark.parametrize(("name", "draws"), [("llama", 16), ("bert-classes", None)])
def test_a_teachers_table_is_not_trained_on_under_other_labels(tmp_path, name, draws):
    arguments = new_arguments(tmp_path, learning_rate=0)
    options = {"draws": draws, "burn_in": 0, "beta": 1}
    taught = new_trainer(arguments, name, softtarget=options)
    taught.refresh(new_model(name, seed=1))

    def on_other_order(**changes):
        items = taught.train_dataset[::-1]
        trainer = new_trainer(arguments, name, train_dataset=items, softtarget=options | changes)
        trainer.criterion.load_state_dict(taught.criterion.state_dict())
        return trainer

    offline = on_other_order(online=False)
    with pytest.raises((ValueError, RuntimeError), match="had label"):
        offline.train()
    assert offline.state.global_step == 0

    with pytest.warns(SoftTargetWarning, match="had label"):
        online = trained(on_other_order())
    # Most rows have lost the teacher's visit, and only those whose label is the same keep it.
    assert online.criterion.visits.mode().values == 2
    assert online.criterion.visits.max() == 3


def test_class_probabilities(tmp_path):
    items = [{"input_ids": [3 + n], "labels": [1 / TAGS] * TAGS} for n in range(5)]
    trainer = new_trainer(new_arguments(tmp_path), "bert-classes", train_dataset=items)
    trainer.refresh()
    labelled = [item | {"labels": 0} for item in items]
    assert_holds(trainer.criterion, predictions(trainer.model, labelled))


@pytest.mark.parametrize("disable_tqdm", [False, True])
def test_the_progress_bar(tmp_path, capsys, disable_tqdm):
    new_trainer(new_arguments(tmp_path, disable_tqdm=disable_tqdm)).refresh()
    assert ("Filling the table" in capsys.readouterr().err) != disable_tqdm


def test_with_model_init_it_belongs_in_a_callback(tmp_path):
    class Refresh(hf.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            trainer.refresh()

    arguments = new_arguments(tmp_path, num_train_epochs=1)
    trainer = new_trainer(arguments, model=None, model_init=lambda: new_model())
    with pytest.raises(RuntimeError, match=r"model_init.*on_train_begin"):
        trainer.refresh()
    trainer.add_callback(Refresh)
    assert (trained(trained(trainer)).criterion.visits == 2).all()


def test_a_bad_teacher_is_refused(tmp_path):
    trainer = new_trainer(new_arguments(tmp_path))
    with pytest.raises(TypeError, match=r"teacher must be an nn\.Module, got str"):
        trainer.refresh("gpt2")
    with pytest.raises(ValueError, match=f"{VOCABULARY + 1}"):
        trainer.refresh(new_model(vocab_size=VOCABULARY + 1))
    assert not trainer.criterion.visits.any()
