"""Triton commits a long batch by claims, in two launches from Python."""

import copy

import pytest
import torch

from softtarget_ext._backends import BACKENDS
from softtarget_ext._backends.triton import tiles
from softtarget_ext._operands import NO_LABEL, SampledTensors, Updates
from tests.support.backends import backend_parameters
from tests.support.batches import random_rows
from tests.support.tables import DRAWS, assert_identical, assert_same_table, filled_criterion

pytestmark = pytest.mark.parametrize(
    "backend", [each for each in backend_parameters() if "triton" in each.id], indirect=True
)


@pytest.mark.parametrize("changes", [False, True], ids=["same-labels", "a-changed-label"])
@pytest.mark.parametrize("max_rows_compared", [0, 300], ids=["claims", "pairs"])
def test_either_way_writes_what_the_torch_backend_does(
    backend, monkeypatch, max_rows_compared, changes
):
    monkeypatch.setattr(tiles, "MAX_ROWS_COMPARED", max_rows_compared)
    rows, count = 300, 100
    samples, visits = torch.randint(count, (rows,)), torch.randint(3, (rows,)).int()
    samples[[3, 290]], visits[[3, 290]] = count, 1  # a sample that no other row has
    labels = samples.int().where(torch.rand(rows) < 0.8, NO_LABEL)
    labels[3], labels[290] = count, count + changes
    updates = Updates(torch.randint(10, (rows, DRAWS)).int(), visits, labels)
    start = SampledTensors(
        drawn=torch.zeros(count + 1, DRAWS).int(),
        visits=torch.full([count + 1], 7).int(),
        labels=torch.full([count + 1], NO_LABEL).int(),
        label_changes=torch.zeros(4).long(),
    )

    def committed(name, device):
        table = SampledTensors(*(tensor.to(device, copy=True) for tensor in start))
        on_device = Updates(*(tensor.to(device) for tensor in updates))
        BACKENDS[name].commit(samples.to(device), on_device, table)
        *tensors, report = (tensor.cpu() for tensor in table)
        return *tensors, report[:2], report[2:].sort().values  # either row may report the other

    assert_identical(committed("triton", backend.device), committed("torch", "cpu"))


def test_an_interrupted_commit_leaves_no_claim_in_the_table(backend, monkeypatch):
    from softtarget_ext._backends.triton.signatures import claim_variant

    def interrupted(*arguments):
        launch(*arguments)
        raise KeyboardInterrupt

    criterion = filled_criterion(draws=DRAWS, backend="triton", device=backend.device)
    finished, rows = copy.deepcopy(criterion), random_rows([4, 2, 4]).to(backend.device)
    finished(*rows)
    launch = claim_variant().launch
    monkeypatch.setattr(claim_variant(), "launch", interrupted)
    monkeypatch.setattr(tiles, "MAX_ROWS_COMPARED", 0)
    with pytest.raises(KeyboardInterrupt):
        criterion(*rows)
    assert_same_table(criterion, finished)
