"""What only the ``cpu`` back end does: tiles of short rows, runs of samples, and transposition."""

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from softtarget_ext._backends import BACKENDS, native
from softtarget_ext._ops import inputs
from tests.support.backends import backend_parameters
from tests.support.batches import FLOAT_TYPES, class_weights, loss_and_gradient, random_rows
from tests.support.comparison import Comparison
from tests.support.requirements import require
from tests.support.tables import assert_identical, each_table

each_instruction_set = pytest.mark.parametrize("backend", backend_parameters("cpu"), indirect=True)


@pytest.fixture(autouse=True)
def _needs_the_native_module():
    require(not native.unavailable, "the native module is not built")


@each_instruction_set
@pytest.mark.parametrize("classes", [2, 21, 32, 33])
@pytest.mark.parametrize("probabilities", [False, True])
def test_lanes_at_every_stage_of_the_schedule(backend, classes, probabilities):
    options = {"weight": class_weights(classes), "weighs_by_confidence": True}
    comparison = Comparison(backend, num_samples=40, num_classes=classes, **options).filled()
    for _ in range(3):
        rows = random_rows(torch.randint(40, (70,)), classes, probabilities=probabilities)
        comparison.step(rows)


@each_instruction_set
def test_a_row_that_is_not_finite_spoils_no_other_lane(backend):
    rows = random_rows(torch.randperm(40))
    rows.logits[[3, 20], 0] = torch.tensor([torch.nan, torch.inf])
    Comparison(backend, num_samples=40, reduction="none").filled().step(rows)


@each_instruction_set
@pytest.mark.parametrize(
    "starts", [(5000, 0, 2500), (0, 1499, 3000), (2500, 0, 2500)], ids=["apart", "touch", "twice"]
)
def test_images_whose_pixels_are_runs_of_samples(backend, starts):
    # Where two images touch, the rows of their shared sample would fall in one tile if unlinked.
    index = torch.cat([torch.arange(start, start + 1500) for start in starts])
    comparison = Comparison(backend, num_samples=6500, num_classes=2, update_every=1).filled()
    rows = random_rows(index, 2)
    rows.target[100:200] = -100
    comparison.step(rows)


@pytest.mark.parametrize("second_start", [8191, 8192])
def test_runs_that_meet_where_two_blocks_of_rows_do(second_start):
    index = torch.cat([torch.arange(8192), torch.arange(second_start, second_start + 9000)])
    criterion = SoftTargetLoss(18_000, 2)
    criterion(*random_rows(index, 2))
    assert torch.equal(criterion.visits, index.bincount(minlength=18_000).int())


@each_table
def test_many_blocks_of_rows_give_the_same_bits_on_any_number_of_threads(draws):
    rows, weight = random_rows(torch.arange(30_000), 3), class_weights(3) / 3
    rows.target[::7] = -100
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            criterion = SoftTargetLoss(30_000, 3, draws=draws, weight=weight)
            results.append(loss_and_gradient(criterion, *rows))
    finally:
        torch.set_num_threads(before)
    assert_identical(*results)
    plain = loss_and_gradient(torch.nn.CrossEntropyLoss(weight), rows.logits, rows.target)
    torch.testing.assert_close(results[0], plain, rtol=1e-5, atol=1e-10)


def test_the_first_bad_row_of_many_blocks_is_named_and_nothing_is_written():
    rows, criterion = random_rows(torch.arange(30_000), 2), SoftTargetLoss(30_000, 2)
    rows.index[9000], rows.target[29_000] = -5, 2
    with pytest.raises(IndexError, match="index -5 is out of range"):
        criterion(*rows)
    assert not criterion.visits.any()


@each_instruction_set
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 67), (2, 131, 21), (2, 16, 16), (3, 70, 9001)])
def test_transposition(backend, dtype, shape):
    source = torch.randn(shape).to(dtype)
    result = source.new_empty(source.mT.shape)
    assert BACKENDS["cpu"].transpose(source, result)
    assert_identical(result, source.mT)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_images_give_the_same_bits_and_derivatives_through_the_kernel(monkeypatch, dtype):
    scores = torch.randn(2, 3, 5, 7).to(dtype).requires_grad_()
    target, index = torch.randint(3, (2, 5, 7)), torch.arange(70).view(2, 5, 7)

    def run(min_elements):
        monkeypatch.setattr(inputs, "MIN_TRANSPOSED_ELEMENTS", min_elements)
        criterion = SoftTargetLoss(70, 3, burn_in=0)
        loss = criterion(scores, target, index)
        (plain,) = torch.autograd.grad(loss, scores, retain_graph=True)
        (first,) = torch.autograd.grad(loss, scores, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), scores)
        return loss.detach(), plain, first.detach(), second, criterion.ema

    by_kernel, by_torch = run(0), run(2**30)
    assert_identical(by_kernel, by_torch)
    assert by_kernel[1].is_contiguous()
