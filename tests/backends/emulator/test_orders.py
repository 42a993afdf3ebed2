"""A race shows as a result that depends on the order in which threads and blocks run."""

import pytest
import torch

from softtarget_ext import SoftTargetLoss, _backends
from tests.backends.emulator import ORDERS, emulated_backend
from tests.support.batches import random_rows


@pytest.fixture(autouse=True)
def forget_the_choice_of_backend():
    yield
    _backends._resolve.cache_clear()


# Part of a warp, with several link tiles; a warp; a block; a block taking its row in chunks.
@pytest.mark.parametrize(("rows", "classes"), [(1100, 10), (12, 1000), (6, 5000), (6, 20000)])
def test_every_order_gives_the_same_bits(monkeypatch, rows, classes):
    logits, labels, index = random_rows(torch.randint(rows // 3, (rows,)), classes)
    results = []
    for order in ORDERS:
        monkeypatch.setitem(_backends.BACKENDS, "cuda", emulated_backend(order))
        # Only here does one row end with the very reduction that its sample's next row starts with.
        criterion = SoftTargetLoss.self_adaptive(rows // 3, classes, burn_in=0, backend="cuda")
        loss = criterion(logits.requires_grad_(), labels, index)
        results.append((loss, *torch.autograd.grad(loss, logits), criterion.ema, criterion.visits))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
