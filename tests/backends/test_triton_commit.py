"""Triton's commit is two launches from Python, and an interrupt may come between them."""

import copy

import pytest

from tests.support.backends import backend_parameters
from tests.support.batches import random_rows
from tests.support.tables import DRAWS, assert_same_table, filled_criterion


@pytest.mark.parametrize(
    "backend", [each for each in backend_parameters() if "triton" in each.id], indirect=True
)
def test_an_interrupted_commit_leaves_no_claim_in_the_table(backend, monkeypatch):
    from softtarget_ext._backends.triton.signatures import claim_variant

    def interrupted(*arguments, **keywords):
        launch(*arguments, **keywords)
        raise KeyboardInterrupt

    criterion = filled_criterion(draws=DRAWS, backend="triton", device=backend.device)
    finished, rows = copy.deepcopy(criterion), random_rows([4, 2, 4]).to(backend.device)
    finished(*rows)
    launch = claim_variant().launch
    monkeypatch.setattr(claim_variant(), "launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        criterion(*rows)
    assert_same_table(criterion, finished)
