"""The draws are unbiased, and a class with no mass is never among them. Every seed is fixed."""

import math

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from softtarget_ext._backends import BACKENDS, reference
from softtarget_ext._operands import Batch, TableRows
from softtarget_ext._ops.loss import allocate_updates
from tests.support.backends import CPU, BackendUnderTest
from tests.support.operators import rule_of

DRAWS, GROUPS, VISITS, BETA = 8, 8, 4, 0.6
# A sound statistic passes this many standard errors once in millions of trials.
LIMIT = 5.5


def make_criterion(backend, samples, classes, **options):
    options = {"burn_in": 0, "update_every": 1, "beta": BETA, "draws": DRAWS, **options}
    return SoftTargetLoss(samples, classes, backend=backend.name, device=backend.device, **options)


def bias(counts, expected, groups):
    """The largest error of a group's mean count, in standard errors. ``counts`` is [trials, C]."""
    members = torch.nn.functional.one_hot(groups).double()
    errors = (counts.double() - expected) @ members
    return (errors.mean(0).abs() / (errors.std(0) / math.sqrt(len(errors)) + 1e-3)).max()


def bias_over_samples(backend, samples, classes, **options):
    """Many samples see the same predictions, so their mean count is the dense rule's average."""
    criterion = make_criterion(backend, samples, classes, **options)
    index, labels = torch.arange(samples), torch.full([samples], classes // 2)
    average, worst = None, 0
    if options.get("init") == "label":
        smoothing = options["label_smoothing"]
        average = (1 - smoothing) * (torch.arange(classes) == labels[0]) + smoothing / classes
    for logits in 2 * torch.randn(VISITS, classes):
        p = logits.double().softmax(0)
        average = p if average is None else BETA * average + (1 - BETA) * p
        criterion(logits.repeat(samples, 1).to(backend.device), labels, index)
        counts = DRAWS * criterion.averages(index).cpu()
        positions = torch.arange(classes)
        by_size = torch.empty_like(positions)
        mass, order = average.sort()
        by_size[order] = ((mass.cumsum(0) - mass / 2) * GROUPS).long()
        for groups in (positions * GROUPS // classes, positions % GROUPS, by_size):
            worst = max(worst, bias(counts, DRAWS * average, groups))
    return worst


def bias_over_visits(backend, visits=100, classes=12):
    """One sample forgets its past at every visit, so its counts average to the prediction."""
    criterion = make_criterion(backend, 3, classes, beta=0.0)
    logits = torch.randn(1, classes)
    counts = []
    for _ in range(visits):
        criterion.observe(logits.to(backend.device), [2])
        counts.append(DRAWS * criterion.averages(2).cpu())
    expected = DRAWS * logits[0].double().softmax(0)
    return bias(torch.stack(counts), expected, torch.arange(classes) % 4)


@pytest.mark.parametrize(
    ("samples", "classes", "options"),
    [
        (400, 24, {}),
        (400, 24, {"init": "label", "label_smoothing": 0.4}),
        (100, 2500, {}),  # several blocks of the CPU kernel, and several warps
    ],
    ids=["short", "from-label", "long"],
)
def test_no_bias_by_class_position_or_size(backend, samples, classes, options):
    assert bias_over_samples(backend, samples, classes, **options) < LIMIT


def test_no_bias_over_one_samples_visits(backend):
    assert bias_over_visits(backend) < LIMIT


FAULTS = {
    "sharpened": lambda averages, seeds, visits: (averages**1.2, seeds, visits),
    "one offset for all samples": lambda averages, seeds, visits: (averages, 0 * seeds, visits),
    "one offset for all visits": lambda averages, seeds, visits: (averages, seeds, 0 * visits),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_statistics_find_a_planted_fault(monkeypatch, fault):
    draw = reference.draw_systematically
    monkeypatch.setattr(
        reference, "draw_systematically", lambda *args: draw(*FAULTS[fault](*args[:3]), DRAWS)
    )
    backend = BackendUnderTest("torch", CPU)
    if fault == "one offset for all visits":
        assert bias_over_visits(backend) > LIMIT
    else:
        assert bias_over_samples(backend, 400, 24) > LIMIT


# Samples whose first offset is the least and the greatest that the hash gives.
EXTREME_SAMPLES = [4_771_975, 8_726_329]


def test_the_extreme_samples_are_extreme():
    bits = reference._hash(torch.tensor(EXTREME_SAMPLES), torch.ones(2, dtype=torch.int32))
    assert (bits >> 9).tolist() == [0, 2**23 - 1]


@pytest.mark.parametrize("draws", [1, 256])
@pytest.mark.parametrize("classes", [40, 5003, 70_001])
def test_a_masked_class_is_never_drawn(backend, classes, draws):
    index = torch.tensor([*EXTREME_SAMPLES, 0, 1])
    is_open = torch.rand(4, classes) < 0.3
    # Both ends of the line are masked, whatever the order in which a back end lays it out.
    is_open[:, :17] = is_open[:, -17:] = is_open[:, ::16] = is_open[:, 15::16] = False
    is_open[2], is_open[:, 20] = False, True
    logits = torch.randn(4, classes).masked_fill(~is_open, -math.inf).to(backend.device)

    # Only these samples' rows, since a table that held their numbers would be large.
    zeros = (torch.zeros(s, dtype=torch.int32).to(backend.device) for s in ([4, draws], [4]))
    rows = TableRows(*zeros, None, torch.arange(4, device=backend.device))
    rule = rule_of(make_criterion(backend, 1, classes))
    batch = Batch(logits, None, index.to(backend.device))
    for _ in range(2):
        updates = allocate_updates(rows)
        BACKENDS[backend.name].sampled_pass(batch, rows, rule, updates, None)
        assert is_open.gather(1, updates.drawn.cpu().long()).all()
        rows = rows._replace(drawn=updates.drawn, visits=updates.visits)


def test_torchs_generators_are_not_touched(backend):
    criterion = make_criterion(backend, 2, 5)
    logits, before = torch.randn(2, 5).to(backend.device), torch.get_rng_state()
    criterion.observe(logits, [0, 1])
    assert torch.equal(torch.get_rng_state(), before)
