"""Sizes at which blocks really run side by side, and offsets pass 32 bits."""

import math

import pytest
import torch

from tests.gpu.steps import (
    DEVICE,
    IS_REHEARSAL,
    SPAN_ROWS,
    SPANNING_ROWS,
    Step,
    assert_same_bits,
    assert_steps_agree,
    fitted,
    labels_of,
    make_batches,
    make_criterion,
    rehearsed,
    share_draws,
    take_step,
)

pytestmark = pytest.mark.gpu

# With 1024 classes, the last 64 of this many rows lie past element 2**31.
MANY = 2**21 + 64


@pytest.fixture
def room_for_ten_gigabytes():
    if torch.cuda.mem_get_info()[0] < 10e9:
        pytest.skip("needs 10 GB of free GPU memory")
    yield
    torch.cuda.empty_cache()


@rehearsed
@pytest.mark.parametrize(
    ("rows", "classes", "dtype"),
    [
        (4096, 1000, torch.bfloat16),
        (4096, 1001, torch.float32),  # rows that no wide access fits
        (4096, 1001, torch.bfloat16),
        (1024, 8192, torch.float32),
        (512, 21841, torch.float16),
        (512, 50257, torch.bfloat16),
        (64, 131072, torch.bfloat16),
        (64, 262144, torch.float32),
        (SPAN_ROWS, 10, torch.float32),  # the most that one launch links
        (SPANNING_ROWS, 100, torch.float32),
        (2**20, 10, torch.float32),
    ],
)
def test_large_batches_match_the_torch_backend(backend, draws, rows, classes, dtype):
    rows, classes = fitted(rows, classes)
    criterion, reference = (
        make_criterion(name, rows, classes, draws=draws) for name in (backend.name, "torch")
    )
    for batch in make_batches(4, rows, rows, classes, dtype):
        share_draws(criterion, reference)
        actual = take_step(criterion, *batch)
        # Over so many classes, the torch back end's own float32 sums would use up the tolerance.
        exact = take_step(reference, batch[0].double(), *batch[1:])
        rounded = {name: getattr(exact, name).to(dtype) for name in ("loss", "gradient")}
        assert_steps_agree(actual, exact._replace(**rounded))


# compute-sanitizer sees races in shared memory only. One in the table shows here.
@rehearsed
@pytest.mark.parametrize(
    ("rows", "classes", "dtype"),
    [
        (256, 10, torch.float32),
        (256, 4096, torch.float32),
        (8192, 10, torch.float32),
        (4096, 1000, torch.float32),
        (4096, 1001, torch.bfloat16),  # a warp reuses its shared memory at another alignment
        (1024, 8192, torch.float32),
        (512, 21841, torch.float32),
        (SPANNING_ROWS, 10, torch.float32),
    ],
)
def test_batches_full_of_repeated_samples_always_give_the_same_bits(
    backend, draws, rows, classes, dtype
):
    rows, classes = fitted(rows, classes)
    samples = max(rows // 32, 1)
    (batch,) = make_batches(1, rows, samples, classes, dtype)
    # A sampled table counts one visit in a call, and that visit must draw.
    options = {"draws": draws, "burn_in": 1 if draws is None else 0}
    criterion = make_criterion(backend.name, samples, classes, **options)
    first = take_step(criterion, *batch)
    reference = make_criterion("torch", samples, classes, **options)
    assert_steps_agree(first, take_step(reference, *batch))
    for _ in range(1 if IS_REHEARSAL else 20):
        criterion.reset()
        assert all(map(torch.equal, take_step(criterion, *batch), first))


@rehearsed
@pytest.mark.parametrize(
    ("classes", "dtype"),
    [
        (1001, torch.float16),
        (21841, torch.float32),
        (50257, torch.bfloat16),
        (128257, torch.bfloat16),
    ],
)
def test_a_full_gpu_draws_what_small_batches_do(backend, classes, dtype):
    rows, classes = fitted(1024, classes)
    piece = min(37, rows - 1)  # odd, so that rows change their alignment
    options = {"draws": 16, "burn_in": 0, "update_every": 1}
    whole, cut = (make_criterion(backend.name, rows, classes, **options) for _ in range(2))
    index = torch.randperm(rows, device=DEVICE)
    labels = labels_of(index, classes)
    for logits, _, _ in make_batches(2, rows, rows, classes, dtype):
        take_step(whole, logits, labels, index)
        for part in zip(logits.split(piece), labels.split(piece), index.split(piece), strict=True):
            take_step(cut, *(tensor.clone() for tensor in part))
        assert_same_bits((cut.drawn, cut.visits), (whole.drawn, whole.visits))


@pytest.mark.usefixtures("room_for_ten_gigabytes")
def test_a_row_of_the_most_classes(backend):
    classes = 2**30
    chosen = [0, 12_345, 2**29 + 1, classes - 1]
    criterion = make_criterion(backend.name, 1, classes, draws=4, burn_in=0, gamma=0.5)
    logits = torch.full((1, classes), -math.inf, dtype=torch.bfloat16, device=DEVICE)
    logits[0, chosen] = 0
    loss = criterion(logits.requires_grad_(), torch.tensor(chosen[-1:], device=DEVICE), [0])
    (gradient,) = torch.autograd.grad(loss, logits)

    assert loss.item() == pytest.approx(math.log(4), rel=2**-8)
    assert sorted(criterion.drawn[0].tolist()) == chosen
    assert gradient[0, chosen].tolist() == [0.125, 0.125, 0.125, -0.375]
    gradient[0, chosen] = 0
    assert gradient.amin() == gradient.amax() == 0


@pytest.mark.usefixtures("room_for_ten_gigabytes")
def test_a_sampled_table_past_two_to_the_31_elements(backend):
    samples, options = 2**23 + 64, {"draws": 256, "burn_in": 0}  # the last 64 lie past it
    criterion = make_criterion(backend.name, samples, 1024, **options)
    small = make_criterion("torch", 128, 1024, **options)
    for logits, labels, index in make_batches(3, 256, 128, 1024):
        small.drawn.copy_(criterion.drawn[-128:])
        loss = criterion(logits.requires_grad_(), labels, index + (samples - 128))
        loss.backward()
        actual = Step(loss, logits.grad, criterion.drawn[-128:], criterion.visits[-128:])
        assert_steps_agree(actual, take_step(small, logits, labels, index))
    assert_same_bits(criterion.drawn[-128:].any(1), small.visits > 0)
    assert criterion.drawn[:-128].amax() == 0
    assert not criterion.visits[:-128].any()


@pytest.mark.usefixtures("room_for_ten_gigabytes")
def test_a_table_past_two_to_the_31_elements(backend):
    criterion = make_criterion(backend.name, MANY, 1024)
    small = make_criterion(backend.name, 128, 1024)
    for logits, labels, index in make_batches(3, 256, 128, 1024):
        expected = take_step(small, logits, labels, index)
        loss = criterion(logits.requires_grad_(), labels, index + (MANY - 128))
        loss.backward()
        ends = criterion.ema[-128:], criterion.visits[-128:]
        assert_same_bits((loss, logits.grad, *ends), expected)
    assert criterion.ema[:-128].amax() == 0
    assert not criterion.visits[:-128].any()


@pytest.mark.usefixtures("room_for_ten_gigabytes")
def test_logits_past_two_to_the_31_elements(backend, draws):
    criterion = make_criterion(backend.name, 128, 1024, draws=draws, reduction="none")
    (batch,) = make_batches(1, 128, 128, 1024, torch.bfloat16)
    criterion.observe(batch[0].flip(0), batch[2])
    expected = take_step(criterion, *batch, record=False)

    padded = [tensor.new_zeros(MANY, *tensor.shape[1:]) for tensor in batch]
    for whole, end in zip(padded, batch, strict=True):
        whole[-128:] = end
    loss = criterion(padded[0].requires_grad_(), *padded[1:], record=False)
    (gradient,) = torch.autograd.grad(
        loss, padded[0], torch.full((MANY,), 2, device=DEVICE).to(loss)
    )

    assert_same_bits((loss[-128:], gradient[-128:]), (expected.loss, 2 * expected.gradient))
