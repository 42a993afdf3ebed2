"""The losses that are compared. Each is checked against the formula before it is timed."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn

from softtarget_ext import DistillationLoss, SoftTargetLoss
from softtarget_ext.functional import draw_classes

from .measure import Call, reserve_heap
from .workload import (
    BETA,
    GAMMA,
    IGNORED,
    IMAGENET_SAMPLES,
    IS_REHEARSAL,
    TEACHER_DRAWS,
    Batches,
    Workload,
    actual_device,
    scattered_batches,
    sizes,
    trained_criterion,
    workload,
)

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # of logits, labels and index
HeadLoss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of input, weight, labels and index
# Of logits, labels, a teacher's logits, and the draws from those.
StudentLoss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

TEMPERATURE = 2  # of the contender "tempered"
# The formula is taken in chunks of rows, which stay in a CPU's cache and fill a GPU.
CHUNK_ELEMENTS = {"cpu": 2**18, "cuda": 2**24}
HEAD_DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}

# Compiled contenders get kernels of their own for every shape and type.
torch._dynamo.config.recompile_limit = 64
# They tune them here, and do not reuse a choice made while other processes shared the GPU.
torch._inductor.config.autotune_local_cache = False


@dataclass
class Step:
    """Forward plus backward of one loss, apart from the drawing of its batch."""

    loss: Loss
    logits: Tensor
    batches: Batches
    labels: Tensor = field(init=False)
    index: Tensor = field(init=False)

    def draw(self) -> None:
        self.labels, self.index = next(self.batches)

    def run(self) -> None:
        self.loss(self.logits, self.labels, self.index).backward()
        self.logits.grad = None

    def __call__(self) -> None:
        self.draw()
        self.run()


def by_hand(logits: Tensor, labels: Tensor, index: Tensor, ema: Tensor) -> Tensor:
    """SoftTarget as a user would write it, with no schedule, options or care for repeats."""
    if logits.dim() > 2:
        logits, labels, index = as_rows(logits), labels.flatten(), index.flatten()
    log_p = logits.float().log_softmax(1)
    with torch.no_grad():
        average = BETA * ema[index] + (1 - BETA) * log_p.exp()
        ema[index] = average
        target = GAMMA * average + (1 - GAMMA) * F.one_hot(labels, logits.shape[1])
    return -(target * log_p).sum(1).mean()


def backend_for(name: str) -> str:
    return "cpu" if IS_REHEARSAL and name == "cuda" else name


def forget_steps() -> None:
    for function in (
        checked_step,
        checked_head_step,
        checked_student_step,
        head_operands,
        workload,
    ):
        function.cache_clear()


@functools.cache
def checked_step(name: str, work: Workload, source: str = "memory") -> Step:
    """A step of the named contender.

    Its batches come from ``"memory"``, from a ``"loader"``, or from a loader under ``"track"``,
    where SoftTarget is called with no index.
    """
    is_plain = name.startswith("plain")
    criterion = work.criterion()
    loss = _make_loss(name, criterion)
    if source == "track" and not is_plain:
        loss, batches = _without_index(criterion), work.loaded_batches(criterion)
    else:
        batches = work.batches if source == "memory" else work.loaded_batches()
    if work.scale:
        loss = _scaled(loss, work.scale)
    logits = work.logits.clone() if name == "plain-liger" else work.logits  # it overwrites them
    step = Step(loss, logits.detach().requires_grad_(), batches)
    with work.autocast():
        check_step(step, work, criterion, gamma=0 if is_plain else GAMMA)
    if work.device == "cpu":
        reserve_heap(logits.numel())
    return step


def _make_loss(name: str, criterion: SoftTargetLoss) -> Loss:
    if name == "plain-liger":
        return _without_index(_library("liger_kernel.transformers").LigerCrossEntropyLoss())
    if name == "plain-quack":
        return _without_index(_library("quack").cross_entropy)
    if name.startswith("plain"):
        return _without_index(_compiled_if_named(name, nn.CrossEntropyLoss(criterion.weight)))
    if name.startswith("by-hand"):
        soft, ema = _compiled_if_named(name, by_hand), criterion.ema
        return lambda logits, labels, index: soft(logits, labels, index, ema)
    if name == "unchecked":
        criterion.check_labels = False
    else:
        criterion.backend = backend_for(name)
    return criterion


def _library(name: str) -> ModuleType:
    """Without it the benchmark is skipped, and the report says so."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        pytest.skip(str(error))


def _without_index(loss: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    return lambda logits, labels, _: loss(logits, labels)


def _scaled(loss: Loss, scale: Callable[[Tensor], Tensor]) -> Loss:
    return lambda logits, labels, index: scale(loss(logits, labels, index))


def _compiled_if_named(name: str, loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(loss, fullgraph=True, dynamic=False) if "compiled" in name else loss


def as_rows(scores: Tensor) -> Tensor:
    return scores.movedim(1, -1).flatten(0, -2)


def check_step(step: Step, work: Workload, criterion: SoftTargetLoss, gamma: float) -> None:
    """``criterion`` holds the table that the step uses. ``gamma=0`` is plain cross-entropy."""
    step.draw()
    labels, index = step.labels.flatten(), step.index.flatten()
    old_averages = criterion.averages(index)
    logits = work.logits.clone().requires_grad_()  # Liger overwrites them
    loss = step.loss(logits, step.labels, step.index)
    loss.backward()

    classes = logits.shape[1]
    weight = (logits.new_ones(classes) if work.weight is None else work.weight).double()
    factor = 1 / weight[labels[labels != IGNORED]].sum()
    if work.scale:
        factor *= work.scale(loss.new_ones(()))
    tolerance = 1e-5 if logits.dtype is torch.float32 else 1e-2
    gradient_error, average_error, expected_loss = _Error(), _Error(), 0

    columns = as_rows(work.logits), labels, index, old_averages, as_rows(logits.grad)
    rows = CHUNK_ELEMENTS[work.device] // classes + 1
    for z, y, samples, old, gradient in zip(*(each.split(rows) for each in columns), strict=True):
        is_kept = (y != IGNORED)[:, None]
        log_p = z.double().log_softmax(1)
        p = log_p.exp()
        average = BETA * old.double() + (1 - BETA) * p
        target = gamma * average + (1 - gamma) * F.one_hot(y.clamp(min=0), classes)
        target *= is_kept * weight * factor
        expected_loss -= (target * log_p).sum()
        gradient_error.add(gradient, target.sum(1, keepdim=True) * p - target)
        if gamma and work.table == "dense":
            average_error.add(criterion.ema[samples], average.where(is_kept, old))

    assert abs(loss - expected_loss) <= tolerance * expected_loss, "wrong loss"
    assert gradient_error.is_within(tolerance), "wrong gradient"
    assert average_error.is_within(tolerance), "wrong averages"


class _Error:
    """The norm of a difference against that of the expected values, summed over chunks."""

    def __init__(self) -> None:
        self.squared_error = self.squared_norm = 0.0

    def add(self, got: Tensor, expected: Tensor) -> None:
        self.squared_error += float((got - expected).square().sum())
        self.squared_norm += float(expected.square().sum())

    def is_within(self, tolerance: float) -> bool:
        return self.squared_error <= tolerance**2 * self.squared_norm


@functools.cache
def checked_student_step(name: str, work: Workload) -> Call:
    """A step on a teacher's draws, on its whole logits (``"kl-div"``), or on labels alone."""
    logits, (labels, _) = work.logits.detach().requires_grad_(), next(work.batches)
    teacher = 3 * torch.randn_like(logits)
    drawn = draw_classes(teacher, TEACHER_DRAWS)
    loss = _make_student_loss(name)
    with work.autocast():
        check_student(name, loss, *(tensor[:64] for tensor in (logits, labels, teacher, drawn)))
    if work.device == "cpu":
        reserve_heap(logits.numel())
    return lambda: torch.autograd.grad(loss(logits, labels, teacher, drawn), logits)


def _make_student_loss(name: str) -> StudentLoss:
    if name == "plain":
        plain = nn.CrossEntropyLoss()
        return lambda z, y, *_: plain(z, y)
    if name == "kl-div":
        return lambda z, _, teacher, __: F.kl_div(
            z.log_softmax(1), teacher.log_softmax(1), reduction="batchmean", log_target=True
        )
    options = {"temperature": TEMPERATURE} if name == "tempered" else {"backend": backend_for(name)}
    criterion = DistillationLoss(gamma=GAMMA, **options)
    return lambda z, y, _, drawn: criterion(z, y, drawn)


def check_student(
    name: str, loss: StudentLoss, logits: Tensor, labels: Tensor, teacher: Tensor, drawn: Tensor
) -> None:
    z = logits.double()
    expected = F.cross_entropy(z, labels)
    if name == "kl-div":
        p = teacher.double().softmax(1)
        expected = F.cross_entropy(z, p) - torch.special.entr(p).sum(1).mean()
    elif name != "plain":
        temperature = TEMPERATURE if name == "tempered" else 1
        taught = -(z / temperature).log_softmax(1).gather(1, drawn.long()).mean()
        expected = (1 - GAMMA) * expected + GAMMA * temperature**2 * taught
    got, exact = (
        (value.detach(), *torch.autograd.grad(value, logits))
        for value in (loss(logits, labels, teacher, drawn), expected)
    )
    tolerance = 1e-5 if logits.dtype is torch.float32 else 5e-2
    _assert_close(("loss", "gradient"), got, exact, tolerance)


@functools.cache
def head_operands(shape: str, device: str) -> tuple[Tensor, Tensor]:
    """The input and the weight. ``shape`` is rows x hidden x classes."""
    rows, hidden, classes = sizes(shape)
    with torch.device(actual_device(device)):
        operands = torch.randn(rows, hidden), 3 * torch.randn(classes, hidden) / hidden**0.5
    input, weight = (operand.to(HEAD_DTYPES[device]).requires_grad_() for operand in operands)
    return input, weight


@functools.cache
def checked_head_step(name: str, shape: str, device: str) -> Call:
    """A step from hidden states to a loss and its gradients."""
    input, weight = head_operands(shape, device)
    if name == "products":
        return _bare_products(input.detach(), weight.detach())
    classes, device = len(weight), weight.device.type
    criterion = trained_criterion("sampled", IMAGENET_SAMPLES, classes, device)
    loss = _make_head_loss(name, criterion)
    labels = torch.randint(classes, (IMAGENET_SAMPLES,), device=device)
    batches = scattered_batches(labels, (len(input),))
    few_rows = (tensor[:128] for tensor in (input, *next(batches)))
    check_head(loss, weight, *few_rows, criterion, gamma=0 if name.startswith("head") else GAMMA)
    if device == "cpu":
        reserve_heap(len(input) * classes)
    return lambda: torch.autograd.grad(loss(input, weight, *next(batches)), (input, weight))


def _bare_products(input: Tensor, weight: Tensor) -> Call:
    """The floor of any head: the logits and the two gradients, into buffers that already exist.

    The classes are rounded up to a multiple of 64. Unaligned, the products would be slower than
    they need be, and would flatter the head.
    """
    weight = F.pad(weight, (0, 0, 0, -len(weight) % 64))
    logits = input.new_zeros(len(input), len(weight))
    input_gradient, weight_gradient = torch.zeros_like(input), torch.zeros_like(weight)

    def step() -> None:
        torch.mm(input, weight.T, out=logits)
        torch.mm(logits, weight, out=input_gradient)
        torch.mm(logits.T, input, out=weight_gradient)

    return step


def _make_head_loss(name: str, criterion: SoftTargetLoss) -> HeadLoss:
    if name == "head-plain":
        return lambda h, w, y, _: F.cross_entropy(F.linear(h, w).float(), y)
    if name == "head-chunked":
        if not hasattr(F, "linear_cross_entropy"):
            pytest.skip(f"torch {torch.__version__} has no F.linear_cross_entropy")
        options = torch.nn.LinearCrossEntropyOptions()
        return lambda h, w, y, _: F.linear_cross_entropy(h, w, y, options=options)
    if name == "head-liger":
        liger = _library("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss()
        return lambda h, w, y, _: liger(w, h, y)
    if name == "head-quack":
        quack = _library("quack.linear_cross_entropy").chunked_linear_cross_entropy
        if criterion.num_classes % 8:
            pytest.skip("it needs a multiple of 8 classes")
        return lambda h, w, y, _: quack(h, w, y, tuned=False)  # tuning compiles many kernels
    if name == "totals":
        return functools.partial(criterion.linear, totals=criterion.visits.new_zeros(5).float())
    criterion.backend = backend_for(name)
    return criterion.linear


def check_head(
    loss: HeadLoss,
    weight: Tensor,
    input: Tensor,
    labels: Tensor,
    index: Tensor,
    criterion: SoftTargetLoss,
    gamma: float,
) -> None:
    """The arguments are as for :func:`check_step`."""
    logits = F.linear(input, weight).float()
    average = BETA * criterion.averages(index) + (1 - BETA) * logits.detach().softmax(1)
    target = gamma * average + (1 - gamma) * F.one_hot(labels, len(weight))
    got, expected = (
        (value.detach(), *torch.autograd.grad(value, (input, weight)))
        for value in (loss(input, weight, labels, index), F.cross_entropy(logits, target))
    )
    tolerance = 2e-2 if weight.dtype is torch.bfloat16 else 1e-4
    _assert_close(("loss", "input gradient", "weight gradient"), got, expected, tolerance)


def _assert_close(
    names: Sequence[str], got: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float
) -> None:
    for name, ours, theirs in zip(names, got, expected, strict=True):
        error = (ours.float() - theirs.float()).norm()
        assert error <= tolerance * theirs.float().norm(), f"wrong {name}"
