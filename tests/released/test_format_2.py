"""A sampled table saved in format 2 must open, whole, in every later version."""

from pathlib import Path

import pytest
import torch

from softtarget_ext import SoftTargetLoss, SoftTargetWarning

FIXTURES = Path(__file__).parent


def test_a_state_dict():
    state = torch.load(FIXTURES / "format_2.pt", weights_only=True)
    criterion = SoftTargetLoss(3, 2, draws=4, burn_in=1, update_every=1)
    criterion.load_state_dict(state)
    assert list(criterion.state_dict()) == list(state)
    assert_training_goes_on(criterion)


def test_a_pickled_criterion():
    criterion = torch.load(FIXTURES / "format_2_criterion.pt", weights_only=False)
    assert (criterion.draws, criterion.reduction) == (4, "sum")
    assert_training_goes_on(criterion)


def assert_training_goes_on(criterion):
    assert criterion.averages(range(3)).tolist() == [[1, 0], [0, 0], [0.5, 0.5]]
    assert criterion.visits.tolist() == [2, 1, 3]

    logits = torch.tensor([1.0, 3.0]).log()
    assert criterion(logits, torch.tensor(0), 0).item() == pytest.approx(1.26270, abs=1e-5)
    with pytest.warns(SoftTargetWarning, match="sample 1 had label 1"):
        criterion(logits, torch.tensor(0), 1)
