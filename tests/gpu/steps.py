"""Batches, training steps, and comparisons of what the steps leave behind."""

import contextlib
import copy
import os
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from softtarget_ext import SoftTargetLoss
from tests.backends.emulator.boundaries import constant
from tests.support.backends import CPU, GPU
from tests.support.tables import stored_of

# A rehearsal runs the tests that have this mark on the CPU, at tiny sizes.
IS_REHEARSAL = os.environ.get("GPU_CHECK_REHEARSAL") == "1"
rehearsed = pytest.mark.gpu(rehearsed=IS_REHEARSAL)
DEVICE = CPU if IS_REHEARSAL else GPU

SAMPLES, CLASSES, ROWS = (6, 100, 8) if IS_REHEARSAL else (48, 1000, 64)
SPAN_ROWS = constant("kSpanRows")
SPANNING_ROWS = 8 * SPAN_ROWS + 300  # linked, counted and summed in several parts


class Step(NamedTuple):
    loss: Tensor
    gradient: Tensor
    stored: Tensor  # a dense table's averages, or a sampled one's draws
    visits: Tensor


def fitted(rows, classes):
    """These sizes, unless they are too large for a rehearsal."""
    return (
        (min(rows, ROWS), min(classes, CLASSES + classes % 2)) if IS_REHEARSAL else (rows, classes)
    )


def make_criterion(backend, samples=SAMPLES, classes=CLASSES, **options):
    """Three visits take a sample through burn-in, an update and a holding visit."""
    options = {"burn_in": 1, "device": DEVICE, **options}
    return SoftTargetLoss(samples, classes, backend=backend, **options)


def make_batches(count, rows=ROWS, samples=SAMPLES, classes=CLASSES, dtype=torch.float32):
    """Logits, labels and index on the device, with repeated samples and ignored rows."""
    batches = []
    for _ in range(count):
        logits = 3 * torch.randn(rows, classes, device=DEVICE)
        index = torch.randint(samples, (rows,), device=DEVICE)
        batches.append((logits.to(dtype), labels_of(index, classes), index))
    return batches


def labels_of(index, classes=CLASSES, ignores=True):
    """Each sample always has the same label, but one row in seven is ignored."""
    labels = (index * 7919 + 13) % classes
    if ignores:
        labels[3::7] = -100
    return labels


def take_step(criterion, logits, labels, index, **options):
    """Forward and backward, with copies of the results."""
    logits = logits.detach().requires_grad_()
    loss = criterion(logits, labels, index, **options)
    (gradient,) = torch.autograd.grad(loss, logits, torch.ones_like(loss))
    results = loss, gradient, stored_of(criterion), criterion.visits
    return Step(*(tensor.detach().clone() for tensor in results))


class CapturedStep:
    """A step as a CUDA graph. Each call replays it on a new batch. A rehearsal just calls it."""

    def __init__(self, criterion, batch, step=take_step, warms_up=True):
        self._inputs = [tensor.clone() for tensor in batch]
        self._step = lambda: step(criterion, *self._inputs)
        if warms_up:  # kernels compile and load outside the capture
            step(copy.deepcopy(criterion), *batch)
        if not IS_REHEARSAL:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._outputs = self._step()

    def __call__(self, *batch):
        for fixed, tensor in zip(self._inputs, batch, strict=True):
            fixed.copy_(tensor)
        if IS_REHEARSAL:
            return self._step()
        self._graph.replay()
        return self._outputs


@contextlib.contextmanager
def forbidding_synchronisation():
    if IS_REHEARSAL:
        yield
        return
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
