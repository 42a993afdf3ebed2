"""Each kind of checkpoint that a released trainer wrote must resume, with its whole table."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support.libraries import needs
from tests.support.world import on_every_rank

needs("transformers")

from transformers import TrainerCallback  # noqa: E402

from softtarget_ext.integrations.transformers import SoftTargetTrainer  # noqa: E402
from tests.integrations.tiny import launched, whole  # noqa: E402

from .trainer_runs import INDEXED, RUNS, TEXTS, new_trainer  # noqa: E402

FIXTURES = Path(__file__).parent / "trainer_checkpoints"

# A trainer that numbered the samples otherwise would meet other labels.
pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")


def resume(trainer, name, folder):
    checkpoint = shutil.copytree(FIXTURES / name, folder / "checkpoint-2", dirs_exist_ok=True)
    torch.save(trainer.model.state_dict(), checkpoint / "pytorch_model.bin")
    trainer.train(str(checkpoint))


def assert_resumes(trainer, name, folder):
    expected, loaded = json.loads((FIXTURES / name / "expected.json").read_text()), {}

    class Look(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            criterion = trainer.criterion
            tensors = {key: getattr(criterion, key) for key in expected if key != "_labels"}
            if "_labels" in expected:
                tensors["_labels"] = criterion.state_dict()["_labels"]
            loaded.update({key: tensor.tolist() for key, tensor in whole(tensors).items()})

    trainer.add_callback(Look)
    resume(trainer, name, folder)
    assert loaded == expected
    visits = whole({"visits": trainer.criterion.visits})["visits"]
    assert visits.tolist() == [2 * count for count in expected["visits"]]


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_it_resumes(tmp_path, name):
    assert_resumes(new_trainer(SoftTargetTrainer, name, tmp_path), name, tmp_path)


def test_the_fingerprint_of_the_tokens_still_holds(tmp_path):
    name = "36056dc_tokens_dense"
    trainer = new_trainer(SoftTargetTrainer, name, tmp_path, train_dataset=TEXTS[::-1])
    with pytest.raises(ValueError, match="in another order"):
        resume(trainer, name, tmp_path)


def test_format_1_of_the_list_gives_its_options_and_its_fingerprint(tmp_path):
    """The run of ``36056dc_classifier``, with the options below and a ``softtarget.json``."""
    new = partial(new_trainer, SoftTargetTrainer, "36056dc_classifier", tmp_path)
    trainer = new()
    assert_resumes(trainer, "listed_1", tmp_path / "same")
    criterion = trainer.criterion
    assert (criterion.draws, criterion.gamma, criterion.burn_in) == (4, 0.25, 0)
    for key, value in [("label", 4), ("input_ids", [1, 1, 1])]:
        other = [*INDEXED[:3], INDEXED[3] | {key: value}]
        with pytest.raises(ValueError, match="of sample 3"):
            resume(new(train_dataset=other), "listed_1", tmp_path / key)


def test_an_earlier_runs_shards_do_not_hide_the_file(tmp_path):
    name = "36056dc_tokens_dense"
    stale = FIXTURES / "36056dc_tokens_sharded/softtarget"
    shutil.copytree(stale, tmp_path / "checkpoint-2/softtarget")
    assert_resumes(new_trainer(SoftTargetTrainer, name, tmp_path), name, tmp_path)


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_it_resumes_on_two_ranks(rank, size, tmp_path):
    with launched(rank, size):
        for name in ("c974a85_index", "36056dc_tokens_sampled", "36056dc_tokens_sharded"):
            folder = tmp_path / name / str(rank)
            assert_resumes(new_trainer(SoftTargetTrainer, name, folder, size), name, folder)
        # With sync=False only rank 0's table was saved, and every rank resumed with it.
        name, folder = "36056dc_tokens_dense", tmp_path / "apart" / str(rank)
        trainer = new_trainer(SoftTargetTrainer, name, folder, size, softtarget={"sync": False})
        resume(trainer, name, folder)
        assert trainer.criterion.visits.min() >= 2
        assert trainer.criterion.visits.sum() == 8 * 2 + 4 * 2
