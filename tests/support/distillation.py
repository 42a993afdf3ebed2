"""The distillation loss in float64, on dense targets. It shares no code with the package."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.support.batches import CLASSES, random_probabilities
from tests.support.metrics import expected_totals
from tests.support.rule import MASKED_GAP, Expected
from tests.support.tables import DRAWS

HIDDEN = 8
IGNORED_ROW, UNTAUGHT_ROW = 1, 2


class Lesson(NamedTuple):
    logits: torch.Tensor
    target: torch.Tensor
    drawn: torch.Tensor

    def to(self, device):
        return Lesson(*(tensor.to(device) for tensor in self))


def make_lesson(rows=5, classes=CLASSES, draws=DRAWS, dtype=torch.float32, probabilities=False):
    """One row has no teacher. With labels another is ignored, and its draws are garbage."""
    target, drawn = torch.randint(classes, (rows,)), torch.randint(classes, (rows, draws))
    drawn[UNTAUGHT_ROW] = -1
    if probabilities:
        target = random_probabilities(rows, classes)
    else:
        target[IGNORED_ROW], drawn[IGNORED_ROW] = -100, 2**40
    return Lesson((3 * torch.randn(rows, classes)).to(dtype), target, drawn)


def make_head(rows=5, classes=CLASSES, dtype=torch.float32, device="cpu"):
    """Input, weight and bias: small multiples of 1/4, whose logits are exact in any type."""
    shapes = [(rows, HIDDEN), (classes, HIDDEN), (classes,)]
    return [(torch.randint(-3, 4, s) / 4).to(device, dtype).requires_grad_() for s in shapes]


def expected_of(
    lesson,
    upstream=1.0,
    *,
    gamma=0.5,
    temperature=1.0,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
):
    logits, target, drawn = (tensor.detach().cpu() for tensor in lesson)
    rows, classes = logits.shape
    weight = torch.ones(classes).double() if weight is None else weight.cpu().double()
    losses, shares = torch.zeros(2, rows).double()
    pushes, pulls = torch.zeros(2, rows, classes).double()
    counted = [r for r in range(rows) if target.is_floating_point() or target[r] != ignore_index]
    for row in counted:
        z, y, shares[row] = logits[row].double(), target[row], 1
        if not y.is_floating_point():
            y, shares[row] = F.one_hot(y, classes), weight[y]
        y = (1 - label_smoothing) * y.double() + label_smoothing / classes
        terms = [(y, 1)]
        if (drawn[row] != -1).all():
            q = drawn[row].long().bincount(minlength=classes).double() / drawn.shape[1]
            q = q.masked_fill((z.max() - z) / temperature > MASKED_GAP, 0)
            terms = [((1 - gamma) * y, 1), (gamma * temperature**2 * q, temperature)]
        for t, divisor in terms:
            log_p, t = (z / divisor).log_softmax(0), weight * t
            losses[row] -= (t * log_p)[t != 0].sum()
            pushes[row] += t.sum() * log_p.exp() / divisor
            pulls[row] += t / divisor
    divisor = shares.sum() if reduction == "mean" else 1
    scale = torch.zeros(rows, 1).double()
    scale[counted, 0] = torch.as_tensor(upstream).cpu().double().expand(rows)[counted] / divisor
    loss = losses if reduction == "none" else losses.sum() / divisor
    return Expected(loss, scale * (pushes - pulls), scale.abs() * (pushes + pulls), pulls)


def totals_of(lesson):
    return expected_totals(lesson.logits, lesson.target, (lesson.drawn != -1).all(1))


def assert_head_is_right(results, head, target, drawn, upstream, rounding, **options):
    """``results`` are the loss and the gradients of ``head``, each off by ``rounding`` at most.

    That is a share of the tensor's largest element.
    """
    scale, softcap = options.pop("logit_scale", 1), options.pop("softcap", None)
    leaves = [leaf.detach().cpu().double().requires_grad_() for leaf in head]
    logits = scale * F.linear(*leaves)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    expected = expected_of(Lesson(logits, target, drawn), upstream, **options)
    gradients = torch.autograd.grad(logits, leaves, expected.gradient)
    for actual, exact in zip(results, (expected.loss, *gradients), strict=True):
        largest = exact.abs().max().item()
        assert 0 < largest < math.inf
        torch.testing.assert_close(actual.cpu().double(), exact, rtol=0, atol=rounding * largest)
