"""Whatever was saved in format 1 must open, whole, in every later version."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from softtarget_ext import SoftTargetLoss
from tests.support.libraries import needs
from tests.support.problem import FEATURES, Classifier, assert_same_bits, draw

FIXTURES = Path(__file__).parent


def assert_training_goes_on(criterion):
    assert criterion.ema.tolist() == [[1, 0], [0, 0], [0.5, 0.5]]
    assert criterion.visits.tolist() == [2, 1, 3]
    loss = criterion(torch.tensor([1.0, 3.0]).log(), torch.tensor(0), 0)
    assert loss.item() == pytest.approx(1.26270, abs=1e-5)
    assert criterion.ema[0].tolist() == pytest.approx([0.775, 0.225])


def test_a_state_dict():
    criterion = SoftTargetLoss(3, 2, burn_in=1, update_every=1)
    criterion.load_state_dict(torch.load(FIXTURES / "format_1.pt", weights_only=True))
    assert_training_goes_on(criterion)


@pytest.mark.parametrize("route", ["module", "get_model_state_dict"])
def test_a_distributed_checkpoint(route):
    model = nn.ModuleDict({"criterion": SoftTargetLoss(3, 2, burn_in=1, update_every=1)})
    state = model if route == "module" else get_model_state_dict(model)
    dcp.load({"model": state}, checkpoint_id=FIXTURES / "format_1_distributed", no_dist=True)
    if route != "module":
        set_model_state_dict(model, state)
    assert_training_goes_on(model.criterion)


def test_a_pickled_criterion():
    criterion = torch.load(FIXTURES / "format_1_criterion.pt", weights_only=False)
    saved = {
        "num_samples": 3,
        "num_classes": 2,
        "beta": 0.6,
        "gamma": 0.25,
        "burn_in": 1,
        "update_every": 3,
        "ignore_index": -1,
        "reduction": "sum",
        "label_smoothing": 0.125,
        "init": "label",
        "lagged": True,
        "online": True,
        "backend": "torch",
        "sync": False,
        "process_group": None,
        "note": "kept",  # a user's own attribute
    }
    assert {name: getattr(criterion, name) for name in saved} == saved
    assert criterion.weight.tolist() == [1, 2]
    assert criterion.ema.tolist() == [[1, 0], [0, 0], [0.5, 0.5]]

    # The value that the release gave. It came from self_adaptive, so rows have confidence weights.
    loss = criterion(torch.tensor([[1.0, 3.0], [2.0, 1.0]]).log(), torch.tensor([0, 1]), [0, 1])
    assert loss.item() == pytest.approx(2.394777)
    assert criterion.visits.tolist() == [5, 2, 3]
    criterion.gamma, criterion.reduction = 0, "none"
    criterion.load_state_dict(criterion.state_dict())


def test_safetensors_saves_and_loads_a_model_that_owns_the_criterion(tmp_path):
    needs("safetensors")
    from safetensors.torch import load_model, save_model

    trained, loaded = Classifier(), Classifier()
    trained(*draw(64, 0, FEATURES))
    save_model(trained, tmp_path / "model.safetensors")
    load_model(loaded, tmp_path / "model.safetensors")
    assert_same_bits(loaded.criterion, trained.criterion)
