"""A criterion and the float64 rule, given the same calls and compared after each."""

import numpy as np
import torch

from softtarget_ext import SoftTargetLoss
from tests.support.batches import CLASSES
from tests.support.rule import Float64Rule
from tests.support.tables import fill_table

# float32 arithmetic: the exponential of a logit 30 below the largest is off by some 50 ulp.
ARITHMETIC_ERROR = 2e-5


class Comparison:
    def __init__(self, backend, num_samples=6, num_classes=CLASSES, **options):
        self.device = backend.device
        self.rule = Float64Rule(num_samples, num_classes, **options)
        build = SoftTargetLoss
        if options.pop("weighs_by_confidence", False):
            names = ("beta", "gamma", "burn_in", "update_every", "init")
            options |= {name: getattr(self.rule, name) for name in names}
            build = SoftTargetLoss.self_adaptive
        self.criterion = build(
            num_samples, num_classes, backend=backend.name, device=backend.device, **options
        )
        self.adopt_table()

    def filled(self):
        """Start from a table with samples at every stage of the schedule."""
        fill_table(self.criterion)
        self.adopt_table()
        return self

    def adopt_table(self):
        """Give the rule the criterion's table as it stands."""
        if self.rule.draws is None:
            self.rule.ema[:] = self.criterion.ema.cpu().numpy()
        else:
            self.rule.ema[:] = self._counts() / self.rule.draws
            self._old = self.rule.ema.copy()
        self.rule.visits[:] = self.criterion.visits.cpu().numpy()

    def step(self, rows, *, record=True, upstream=None):
        """Check the loss, the gradient and the table. Returns the first two, on the CPU."""
        logits, target, index = rows.to(self.device)
        logits = logits.detach().requires_grad_()
        loss = self.criterion(logits, target, index, record=record)
        upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss)
        (gradient,) = torch.autograd.grad(loss, logits, upstream)

        expected = self.rule(*rows, record=record, upstream=upstream)
        assert_loss(loss, expected)
        assert_gradient(gradient, expected)
        self.check_table()
        return loss.detach().cpu(), gradient.cpu()

    def observe(self, rows):
        self.criterion.observe(rows.logits.to(self.device), rows.index.to(self.device))
        self.rule.observe(rows.logits, rows.index)
        self.check_table()

    def check_table(self):
        assert self.criterion.visits.tolist() == self.rule.visits.tolist()
        if self.rule.draws is None:
            expected = torch.from_numpy(self.rule.ema)
            _assert_within("ema", self.criterion.ema, expected, ARITHMETIC_ERROR * expected)
        else:
            self._check_draws()
            self.adopt_table()

    def _check_draws(self):
        """Each count is within 2 of its expectation, and no class without mass is drawn."""
        counts, new = self._counts(), self.rule.ema
        is_same = (new == self._old).all(1)
        assert (counts[is_same] == np.rint(self.rule.draws * new[is_same])).all()
        is_drawn = ~is_same & (self.rule.visits > self.rule.burn_in)
        counts, new = counts[is_drawn], new[is_drawn]
        expected = self.rule.draws * new / new.sum(1, keepdims=True)
        assert (abs(counts - expected) < 2).all(), "the draws are uneven"
        assert not counts[new == 0].any(), "a class with no mass was drawn"

    def _counts(self):
        """How often each class occurs among each sample's draws; 0 where there is no average."""
        drawn, visits = self.criterion.drawn.cpu().numpy(), self.criterion.visits.cpu().numpy()
        counts = np.zeros_like(self.rule.ema)
        np.add.at(counts, (np.arange(len(drawn))[:, None], drawn), 1)
        return counts * (visits > self.rule.burn_in)[:, None]


def assert_loss(loss, expected):
    # A loss near 0 is the logarithm of a sum near 1, so its error does not shrink with it.
    _assert_within("loss", loss, expected.loss, ARITHMETIC_ERROR * (expected.loss.abs() + 0.1))


def assert_gradient(gradient, expected):
    error = ARITHMETIC_ERROR * expected.gradient_terms
    _assert_within("gradient", gradient, expected.gradient, error)


def _assert_within(name, actual, expected, arithmetic_error):
    """Allows each element its arithmetic's error, two roundings to its type, and underflow."""
    assert actual.shape == expected.shape
    limits = torch.finfo(actual.dtype)
    # float16 keeps its subnormal numbers. Kernels may flush float32's, before scaling too.
    underflow = limits.tiny * limits.eps if actual.dtype is torch.float16 else 1e-30
    actual = actual.detach().cpu().double()
    allowed = arithmetic_error + limits.eps * expected.abs() + underflow
    is_right = torch.where(
        expected.isfinite(),
        (actual - expected).abs() <= allowed,
        (actual == expected) | (actual.isnan() & expected.isnan()),
    )
    if not is_right.all():
        at = tuple((~is_right).nonzero()[0].tolist())
        raise AssertionError(
            f"{name} is wrong in {(~is_right).sum()} of {is_right.numel()} places. At {list(at)} "
            f"it is {actual[at]:.9g}, not {expected[at]:.9g} ± {allowed[at]:.2g}"
        )
