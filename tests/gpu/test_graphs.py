"""A captured step, replayed, gives the bits of an eager one."""

import pytest
import torch

from tests.gpu.steps import (
    CLASSES,
    ROWS,
    SAMPLES,
    SPANNING_ROWS,
    CapturedStep,
    assert_same_bits,
    fitted,
    make_batches,
    make_criterion,
    rehearsed,
    take_step,
)

pytestmark = rehearsed


@pytest.mark.parametrize(
    ("rows", "samples", "classes", "dtype"),
    [
        (ROWS, SAMPLES, CLASSES, torch.float32),
        (ROWS, SAMPLES, CLASSES, torch.float16),  # backward allocates its result
        (SPANNING_ROWS, SPANNING_ROWS, 10, torch.float32),
        (ROWS, SAMPLES, 50_257, torch.bfloat16),  # the launch opts in to more shared memory
    ],
)
def test_each_replay_is_one_visit_and_capture_is_none(
    backend, draws, rows, samples, classes, dtype
):
    rows, classes = fitted(rows, classes)
    criterion, other = (
        make_criterion(backend.name, samples, classes, draws=draws) for _ in range(2)
    )
    batches = make_batches(4, rows, samples, classes, dtype)
    replay = CapturedStep(criterion, batches[0])
    assert not criterion.visits.any()
    for batch in batches:
        assert_same_bits(replay(*batch), take_step(other, *batch))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda criterion, _: setattr(criterion, "gamma", 0.9), id="gamma"),
        pytest.param(lambda criterion, _: setattr(criterion, "beta", 0.1), id="beta"),
        pytest.param(lambda criterion, _: criterion.reset(), id="reset"),
        pytest.param(lambda criterion, saved: criterion.load_state_dict(saved), id="load"),
    ],
)
def test_a_replay_sees_changes_made_since_capture(backend, draws, change):
    criterion, other = (make_criterion(backend.name, draws=draws) for _ in range(2))
    first, *batches = make_batches(4)
    replay = CapturedStep(criterion, first)
    assert_same_bits(replay(*first), take_step(other, *first))
    saved = {key: value.to("cpu", copy=True) for key, value in other.state_dict().items()}
    for batch in batches:
        assert_same_bits(replay(*batch), take_step(other, *batch))
        change(criterion, saved)
        change(other, saved)


@pytest.mark.gpu
def test_the_table_refuses_to_move_during_capture(draws):
    criterion = make_criterion("auto", draws=draws, device="cpu")
    ((logits, labels, index),) = make_batches(1)
    with (
        pytest.raises(RuntimeError, match="cannot move during CUDA graph capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        criterion(2 * logits, labels, index)
    assert criterion.visits.is_cpu


@pytest.mark.gpu
@pytest.mark.parametrize(
    "on_host",
    [torch.Tensor.cpu, lambda index: index.cpu().pin_memory(), torch.Tensor.tolist],
    ids=["cpu", "pinned", "list"],
)
def test_an_index_on_the_host_is_refused_during_capture(draws, on_host):
    criterion = make_criterion("auto", draws=draws)
    ((logits, labels, index),) = make_batches(1)
    index = on_host(index)
    with (
        pytest.raises(RuntimeError, match="index is on the CPU during CUDA graph capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        criterion(2 * logits, labels, index)
    assert not criterion.visits.any()
