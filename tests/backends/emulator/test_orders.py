"""A race shows as a result that depends on the order in which threads and blocks run."""

import pytest
import torch

from softtarget_ext import SoftTargetLoss, _backends
from softtarget_ext._operands import Batch, Outputs, TableRows, Updates
from tests.backends.emulator import ORDERS, emulated_backend
from tests.backends.emulator.boundaries import class_boundaries, constant, sampled_boundaries
from tests.support.backends import CPU, BackendUnderTest
from tests.support.batches import random_rows
from tests.support.comparison import Comparison
from tests.support.operators import rule_of
from tests.support.tables import assert_identical, each_table, fill_table


@pytest.fixture(autouse=True)
def forget_the_choice_of_backend():
    yield
    _backends.resolve_on_device.cache_clear()


# Many rows need several blocks to link or commit them. The rest are each tiling's shortest rows.
@each_table
@pytest.mark.parametrize(
    ("rows", "classes"), [(1100, 10), *((6, largest + 1) for largest in class_boundaries())]
)
def test_every_order_gives_the_same_bits(monkeypatch, rows, classes, draws):
    logits, labels, index = random_rows(torch.randint(rows // 3, (rows,)), classes)
    results = []
    for order in ORDERS:
        monkeypatch.setitem(_backends.BACKENDS, "cuda", emulated_backend(order))
        # This variant makes the most reductions, and each must wait for the one before it.
        criterion = SoftTargetLoss.self_adaptive(
            rows // 3, classes, burn_in=0, beta=0.5, draws=draws, backend="cuda"
        )
        criterion(logits.flip(0), labels, index)
        loss = criterion(logits.requires_grad_(), labels, index)
        table = criterion.state_dict().values()
        results.append((loss, *torch.autograd.grad(loss, logits), *table))
    for result in results[1:]:
        assert_identical(result, results[0])


@pytest.mark.parametrize("order", ORDERS)
def test_chains_are_joined_across_spans_in_any_order(monkeypatch, order):
    monkeypatch.setitem(_backends.BACKENDS, "cuda", emulated_backend(order))
    count, samples = 2 * constant("kSpanRows") + 300, 100_000
    # Among padding: enough samples to collide in the hash table, each in one to three spans.
    rows = random_rows(torch.randperm(samples)[:400][torch.randint(400, (count,))], 3)
    rows.target[:-300][torch.rand(count - 300) > 0.07] = -100
    options = {"update_every": 1, "weighs_by_confidence": True}
    Comparison(BackendUnderTest("cuda", CPU), samples, 3, **options).filled().step(rows)


@pytest.mark.parametrize("probabilities", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("draws", [3, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_written_over_the_logits_changes_no_bit(dtype, draws, probabilities):
    # Most of each row is not in shared memory when its draws are made.
    classes = 3 * sampled_boundaries(dtype.itemsize)[-1] + 1
    options = {"burn_in": 0, "update_every": 1, "reduction": "none"}
    criterion = fill_table(SoftTargetLoss(3, classes, draws=draws, **options))
    rows = random_rows([2, 0, 1], classes, dtype=dtype, probabilities=probabilities)
    table_rows = TableRows(criterion.drawn, criterion.visits, None, rows.index)

    def run_pass(order, in_place):
        batch = Batch(rows.logits.clone(), rows.target, rows.index)
        gradient = batch.logits if in_place else torch.empty_like(batch.logits)
        outputs = Outputs(torch.empty(3), gradient, torch.empty(2, 3))
        updates = Updates(*(criterion.drawn.new_empty(shape) for shape in ([3, draws], [3], [3])))
        kernels = emulated_backend(order)
        kernels.sampled_pass(batch, table_rows, rule_of(criterion), updates, outputs)
        return *outputs, *updates

    expected = run_pass(ORDERS[0], in_place=False)
    for order in ORDERS:
        assert_identical(run_pass(order, in_place=True), expected)
