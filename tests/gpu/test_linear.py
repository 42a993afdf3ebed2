"""The fused head, eager, compiled and captured, against whole logits in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F

from softtarget_ext import SoftTargetLoss
from tests.gpu.steps import (
    DEVICE,
    ROWS,
    CapturedStep,
    assert_same_bits,
    fitted,
    labels_of,
    make_criterion,
    rehearsed,
    share_draws,
)

pytestmark = rehearsed

HIDDEN, DRAWS = 64, 16
LOSS_SCALE = 128  # as GradScaler's, it keeps float16 gradients from underflowing

each_mode = pytest.mark.parametrize("mode", ["eager", "captured", "default", "reduce-overhead"])


@pytest.fixture
def fp16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


def make_head_batches(count, rows, classes, dtype):
    """Input, weight, labels and index, whose logits are exact in every type."""
    batches = []
    with torch.device(DEVICE):
        for _ in range(count):
            input = torch.randint(-1, 2, (rows, HIDDEN)).to(dtype)
            weight = torch.randint(-2, 3, (classes, HIDDEN)).to(dtype) / 4
            index = torch.randint(rows // 2, (rows,))
            batches.append((input, weight, labels_of(index, classes), index))
    return batches


def take_head_step(head, criterion, input, weight, labels, index, autocast=None):
    """The loss, and the gradients of the input and the weight."""
    operands = [tensor.detach().requires_grad_() for tensor in (input, weight)]
    with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
        loss = head(criterion, *operands, labels, index)
    gradients = torch.autograd.grad(loss, operands, torch.full_like(loss, LOSS_SCALE))
    return [tensor.detach().clone() for tensor in (loss, *gradients)]


def unfused(criterion, input, weight, labels, index):
    return criterion(F.linear(input, weight), labels, index)


def step_in(mode, criterion, example, head=SoftTargetLoss.linear, autocast=None):
    """A function from a batch to its step. Modes past the first two are the compiler's."""
    if mode not in ("eager", "captured"):
        torch.compiler.reset()
        head = torch.compile(head, fullgraph=True, mode=mode)

    def step(criterion, *batch):
        torch.compiler.cudagraph_mark_step_begin()
        return take_head_step(head, criterion, *batch, autocast)

    if mode == "captured":
        return CapturedStep(criterion, example, step)
    return functools.partial(step, criterion)


def check_training(backend, mode, rows, classes, dtype, autocast=None, roundings=2, **options):
    rows, classes = fitted(rows, classes)
    criterion, reference = (
        make_criterion(name, rows, classes, draws=DRAWS, **options)
        for name in (backend.name, "torch")
    )
    batches = make_head_batches(4, rows, classes, dtype)
    step = step_in(mode, criterion, batches[0], autocast=autocast)
    tolerance = max(roundings * torch.finfo(autocast or dtype).eps, 2e-5)
    for input, weight, *rest in batches:
        share_draws(criterion, reference)
        actual = step(input, weight, *rest)
        expected = take_head_step(unfused, reference, input.double(), weight.double(), *rest)
        for name, ours, exact in zip(("loss", "input", "weight"), actual, expected, strict=True):
            assert ours.dtype is dtype, name
            assert (ours - exact).norm() <= tolerance * exact.norm(), name
        assert_same_bits(criterion.visits, reference.visits)


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
@each_mode
def test_under_autocast_with_an_odd_vocabulary(backend, mode, autocast):
    check_training(backend, mode, ROWS, 50_257, torch.float32, autocast)


@pytest.mark.parametrize("mode", ["eager", "captured"])
@pytest.mark.parametrize(
    ("rows", "classes", "dtype", "reduction"),
    [
        (2500, 50_257, torch.bfloat16, "mean"),  # two chunks
        (4900, 1024, torch.bfloat16, "mean"),  # three, with no padding
        (2500, 32_001, torch.float16, "mean"),
        (2500, 1001, torch.float32, "none"),
    ],
)
def test_several_chunks(backend, mode, rows, classes, dtype, reduction):
    check_training(backend, mode, rows, classes, dtype, reduction=reduction)


@pytest.mark.usefixtures("fp16_accumulation")
@pytest.mark.parametrize("mode", ["eager", "captured"])
# A sum over 1,001 classes in float16 is rounded at every 16th term.
@pytest.mark.parametrize(("autocast", "roundings"), [(torch.bfloat16, 2), (torch.float16, 16)])
def test_with_float16_accumulation_allowed(backend, mode, autocast, roundings):
    check_training(backend, mode, ROWS, 1001, torch.float32, autocast, roundings)


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("loss", [SoftTargetLoss.linear, unfused], ids=["fused", "unfused"])
@pytest.mark.parametrize("mode", ["eager", "captured", "default"])
def test_an_ignored_batch_divided_by_its_count_has_no_gradient(backend, mode, loss, autocast):
    def per_label(criterion, input, weight, labels, index):
        return loss(criterion, input, weight, labels, index) / (labels != -100).sum()

    rows, classes = fitted(ROWS, 1001)
    criterion = make_criterion(backend.name, rows, classes, draws=DRAWS, reduction="sum")
    ((input, weight, labels, index),) = make_head_batches(1, rows, classes, torch.float32)
    step = step_in(mode, criterion, (input, weight, labels, index), per_label, autocast)
    assert all(result.any() for result in step(input, weight, labels, index))
    visits = criterion.visits.clone()

    _, *gradients = step(input, weight, torch.full_like(labels, -100), index)

    assert_same_bits(gradients, [torch.zeros_like(input), torch.zeros_like(weight)])
    assert_same_bits(criterion.visits, visits)


@pytest.mark.parametrize(("classes", "dtype"), [(50_257, torch.bfloat16), (32_001, torch.float16)])
def test_padded_rows_draw_what_whole_logits_do(backend, classes, dtype):
    rows, classes = fitted(2500, classes)
    options = {"draws": DRAWS, "burn_in": 0, "update_every": 1}
    fused, whole = (make_criterion(backend.name, rows, classes, **options) for _ in range(2))
    for batch in make_head_batches(2, rows, classes, dtype):
        take_head_step(SoftTargetLoss.linear, fused, *batch)
        take_head_step(unfused, whole, *batch)
        assert_same_bits((fused.drawn, fused.visits), (whole.drawn, whole.visits))
