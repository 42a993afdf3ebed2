"""Batches, training steps, and comparisons of what the steps leave behind."""

import contextlib
import copy
from typing import NamedTuple

import torch
from torch import Tensor

from softtarget_ext import SoftTargetLoss
from tests.backends.emulator.boundaries import constant
from tests.support.backends import GPU
from tests.support.tables import stored_of

SAMPLES, CLASSES, ROWS = 48, 1000, 64
SPAN_ROWS = constant("kSpanRows")
SPANNING_ROWS = 8 * SPAN_ROWS + 300  # linked, counted and summed in several parts


class Step(NamedTuple):
    loss: Tensor
    gradient: Tensor
    stored: Tensor  # a dense table's averages, or a sampled one's draws
    visits: Tensor


def make_criterion(backend, samples=SAMPLES, classes=CLASSES, **options):
    """Three visits take a sample through burn-in, an update and a holding visit."""
    options = {"burn_in": 1, "device": GPU, **options}
    return SoftTargetLoss(samples, classes, backend=backend, **options)


def make_batches(count, rows=ROWS, samples=SAMPLES, classes=CLASSES, dtype=torch.float32):
    """Logits, labels and index on the GPU, with repeated samples and ignored rows."""
    batches = []
    for _ in range(count):
        logits = 3 * torch.randn(rows, classes, device=GPU)
        labels = torch.randint(classes, (rows,), device=GPU)
        labels[3::7] = -100
        batches.append((logits.to(dtype), labels, torch.randint(samples, (rows,), device=GPU)))
    return batches


def take_step(criterion, logits, labels, index, **options):
    """Forward and backward, with copies of the results."""
    logits = logits.detach().requires_grad_()
    loss = criterion(logits, labels, index, **options)
    (gradient,) = torch.autograd.grad(loss, logits, torch.ones_like(loss))
    results = loss, gradient, stored_of(criterion), criterion.visits
    return Step(*(tensor.detach().clone() for tensor in results))


class CapturedStep:
    """``take_step`` as a CUDA graph. Each call replays it on a new batch."""

    def __init__(self, criterion, batch):
        self._inputs = [tensor.clone() for tensor in batch]
        take_step(copy.deepcopy(criterion), *batch)  # kernels compile and load outside the capture
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._outputs = take_step(criterion, *self._inputs)

    def __call__(self, *batch):
        for fixed, tensor in zip(self._inputs, batch, strict=True):
            fixed.copy_(tensor)
        self._graph.replay()
        return self._outputs


@contextlib.contextmanager
def forbidding_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def share_draws(criterion, other):
    """Give ``other`` the draws of ``criterion``, so that their next steps can be compared."""
    if criterion.draws is not None:
        other.drawn.copy_(criterion.drawn)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_steps_agree(actual, expected):
    """Each side may round twice to a 16-bit type, and sums in float32 in an order of its own.

    Draws are not compared, since back ends may draw differently.
    """
    assert_same_bits(actual.visits, expected.visits)
    is_dense = expected.stored.is_floating_point()
    for name in ("loss", "gradient", "stored") if is_dense else ("loss", "gradient"):
        ours, theirs = getattr(actual, name), getattr(expected, name)
        limits = torch.finfo(theirs.dtype)
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=max(2 * limits.eps, 2e-5),
            atol=1e-6 * theirs.abs().max().item() + limits.tiny * limits.eps,
            msg=lambda report, name=name: f"{name}: {report}",
        )
