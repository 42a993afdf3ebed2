"""What a step asks of the GPU: its launches, their stream, and what is left for backward."""

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from softtarget_ext._backends import BACKENDS
from softtarget_ext._operands import Batch, gradient_dtype
from softtarget_ext._ops.loss import LocalTable
from tests.backends.emulator import EmulatedBackend, take_launches
from tests.backends.emulator.boundaries import constant
from tests.support.backends import backend_parameters
from tests.support.batches import CLASSES, FLOAT_TYPES, class_weights, offset_copy, random_rows
from tests.support.comparison import Comparison
from tests.support.operators import rule_of
from tests.support.tables import assert_identical, each_table

pytestmark = pytest.mark.parametrize(
    "backend",
    [parameter for parameter in backend_parameters() if parameter.id == "emulated-shuffled"],
    indirect=True,
)

FEW_ROWS = constant("kFewRows")
SPAN_ROWS = constant("kSpanRows")


def padded_rows(count):
    """At most 40 rows are not ignored, the last among them."""
    rows = random_rows(torch.randint(6, (count,)))
    rows.target[torch.randperm(count - 1)[: max(count - 40, 1)]] = -100
    return rows


@pytest.mark.parametrize(
    ("count", "draws", "launches"),
    [
        (FEW_ROWS, None, 3),  # the pass, the reduction and backward
        (FEW_ROWS + 1, None, 4),  # and one to link and count
        (SPAN_ROWS + 1, None, 5),  # and one to join the spans
        (FEW_ROWS, 2, 4),  # the pass, the reduction, commit and backward
        (FEW_ROWS + 1, 2, 6),  # and one to count, and a second to commit
        (SPAN_ROWS + 1, 2, 7),  # and one to join the spans
    ],
)
def test_launches_of_a_step(backend, count, draws, launches):
    comparison = Comparison(backend, draws=draws, weight=class_weights()).filled()
    take_launches()
    comparison.step(padded_rows(count))
    assert len(take_launches()) == launches


@each_table
@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32], ids=["int64", "converted"])
def test_each_launch_is_on_the_stream_that_is_current_then(
    backend, monkeypatch, draws, index_dtype
):
    current = {}
    monkeypatch.setitem(BACKENDS, backend.name, EmulatedBackend(lambda _: current["stream"]))
    criterion = SoftTargetLoss(6, CLASSES, draws=draws, backend=backend.name)
    logits, target, index = padded_rows(FEW_ROWS + 1)
    take_launches()
    for forward_stream, backward_stream in [(1, 2), (2, 1)]:
        current["stream"] = forward_stream
        loss = criterion(logits.requires_grad_(), target, index.to(index_dtype))
        assert {launch.stream for launch in take_launches()} == {forward_stream}
        current["stream"] = backward_stream
        loss.backward()
        assert [launch.stream for launch in take_launches()] == [backward_stream]


@pytest.mark.parametrize("weight", [None, class_weights()], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("count", "draws"),
    [(7, None), (7, 2), (FEW_ROWS + 1, None), (FEW_ROWS + 1, 2), (SPAN_ROWS + 1, None)],
)
def test_the_mean_leaves_every_counted_row_a_scale_of_one(backend, count, draws, weight):
    criterion = SoftTargetLoss(6, CLASSES, draws=draws, weight=weight, backend=backend.name)
    rows = padded_rows(count)
    table, rule = criterion._table.tensors, rule_of(criterion)
    _, _, factors = LocalTable(table).visit(Batch(*rows), rule, False, torch.float32)
    assert_identical(factors[0], (rows.target != -100).float())


@each_table
@pytest.mark.parametrize("size", [2.0**-50, 2.0**50])
def test_a_divisor_too_far_from_one_is_left_to_backward(backend, draws, size):
    weight = torch.full((CLASSES,), size)
    Comparison(backend, draws=draws, weight=weight).filled().step(padded_rows(7))


@pytest.mark.parametrize("classes", [8, 1000])
def test_backward_writes_only_the_rows_that_change(backend, classes):
    # Unchanged, ignored, of confidence 0, and scaled. Any multiplication would flush a subnormal.
    factors = torch.tensor([[1.0, 0, 0, 2], [1, 0, 1, 1]])
    gradient = torch.tensor([1e-40, 1, 1, 1])[:, None].repeat(1, classes)
    expected = gradient * torch.tensor([1, 1, 0, 2])[:, None]
    BACKENDS[backend.name].backward(gradient, factors, torch.tensor(1.0), gradient)
    assert_identical(gradient, expected)


@pytest.mark.parametrize("place", [torch.clone, offset_copy])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("count", "classes"), [(4099, 1), (1501, 3), (9, 1001), (2, 9001)])
def test_backward_scales_packs_that_cross_rows(backend, count, classes, dtype, place):
    result = place(torch.randn(count, classes).to(dtype))
    gradient = result.to(gradient_dtype(result))
    upstream = torch.randint(1, 4, (count,)).float()
    expected = (gradient * upstream[:, None]).to(dtype)
    BACKENDS[backend.name].backward(gradient, torch.ones(2, count), upstream, result)
    assert_identical(result, expected)


def test_backward_has_a_bounded_grid(backend):
    limit = constant("kMaxBackwardBlocks")
    gradient = torch.ones(limit + 1, constant("kBackwardTile"))
    upstream = torch.ones(len(gradient))
    upstream[[0, 501, -1]] = 2
    take_launches()
    BACKENDS[backend.name].backward(gradient, torch.ones(2, len(gradient)), upstream, gradient)
    (launch,) = take_launches()
    assert launch.blocks <= limit
    assert_identical(gradient.aminmax(dim=1), (upstream, upstream))
