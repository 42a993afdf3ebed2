"""Small worked cases of what the manual states in prose."""

import io
import math

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from softtarget_ext import DistillationLoss, SoftTargetLoss
from softtarget_ext.functional import draw_classes, soft_target_cross_entropy

pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")


@pytest.fixture
def model():
    return torch.nn.Linear(16, 4)


@pytest.fixture
def loader():
    train_set = TensorDataset(torch.randn(100, 16), torch.randint(4, (100,)))
    return DataLoader(train_set, batch_size=32, shuffle=True)


def test_one_visit():
    criterion = SoftTargetLoss(1, 2, beta=0.7, gamma=0.5, burn_in=0, update_every=1)
    criterion.ema[0], criterion.visits[0] = torch.tensor([1.0, 0.0]), 1
    logits = torch.tensor([[0.0, math.log(3)]], requires_grad=True)  # p = [0.25, 0.75]
    loss = criterion(logits, torch.tensor([0]), [0])
    loss.backward()
    assert torch.allclose(criterion.ema, torch.tensor([[0.775, 0.225]]))
    assert torch.allclose(loss, torch.tensor(1.26270))
    assert torch.allclose(logits.grad, torch.tensor([[-0.6375, 0.6375]]))


def test_without_the_label_check_a_relabelled_sample_keeps_its_visits():
    criterion = SoftTargetLoss(1, 2, check_labels=False)
    for label in (0, 0, 0, 1):
        criterion(torch.zeros(1, 2), torch.tensor([label]), [0])
    assert criterion.visits.tolist() == [4]


def test_a_masked_class_is_left_out_and_nothing_is_renormalised():
    criterion = SoftTargetLoss(1, 3, burn_in=0)
    criterion.ema[0], criterion.visits[0] = torch.tensor([0.2, 0.4, 0.4]), 1
    loss = criterion(torch.tensor([[0.0, 0.0, -math.inf]]), torch.tensor([0]), [0])
    assert torch.allclose(loss, torch.tensor(0.8 * math.log(2)))  # t = [0.6, 0.2, 0]


def test_distillation_at_a_temperature():
    logits = torch.tensor([[0.0, math.log(9)]], requires_grad=True)  # softmax(z / 2) = [0.25, 0.75]
    criterion, labels = DistillationLoss(gamma=0.25, temperature=2), torch.tensor([0])
    criterion(logits, labels, torch.tensor([[0, 0, 1, 1]])).backward()
    assert torch.allclose(logits.grad, torch.tensor([[-0.8, 0.8]]))  # 0.75 * 0.9 + 0.25 * 2 * 0.25

    totals = torch.zeros(5, dtype=torch.float64)
    criterion(logits, labels, draw_classes(logits, temperature=2), totals=totals)
    assert totals[4] == totals[0] == 1


def test_algorithm_1(model, loader):
    optimizer = torch.optim.Adadelta(model.parameters())
    criterion = SoftTargetLoss(100, 4, online=False)
    tracked = criterion.track(loader)
    for epoch in range(6):
        if epoch >= criterion.burn_in and (epoch - criterion.burn_in) % criterion.update_every == 0:
            criterion.refresh(model, tracked)
        for x, y in tracked:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
    assert torch.allclose(criterion.ema.sum(1), torch.ones(100))


def test_a_sampled_table_takes_logits_or_a_head():
    criterion = SoftTargetLoss(100_000, num_classes=50_257, draws=16, burn_in=0)
    labels, index = torch.tensor([5, 6, 7, 8]), torch.arange(4)
    criterion(torch.randn(4, 50_257, requires_grad=True), labels, index).backward()
    assert criterion.drawn.shape == (100_000, 16)
    assert criterion.averages(index).sum(1).tolist() == [1, 1, 1, 1]

    head, hidden = torch.nn.Linear(32, 50_257), torch.randn(2, 2, 32, requires_grad=True)
    rows = labels.view(2, 2), index.view(2, 2)
    criterion.linear(hidden, head.weight, *rows, linear_bias=head.bias).backward()
    assert criterion.visits[:4].tolist() == [2, 2, 2, 2]


def test_a_sampled_table_draws_from_a_dense_state():
    dense, sampled = SoftTargetLoss(8, 100), SoftTargetLoss(8, 100, draws=64)
    dense.observe(torch.randn(8, 100), torch.arange(8))
    sampled.load_state_dict(dense.state_dict())
    assert (sampled.averages(range(8)) - dense.ema).abs().max() < 2 / 64


def test_the_functional_form_starts_from_zeros():
    ema, visits = torch.zeros(100, 4), torch.zeros(100, dtype=torch.int32)
    batch = torch.randn(8, 4), torch.randint(4, (8,)), torch.arange(8)
    soft_target_cross_entropy(*batch, ema, visits, gamma=0.3, burn_in=0)
    assert visits.sum() == 8


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        waiting = []
        for batch in self.loader:
            waiting.append(batch)
            if len(waiting) > 1:
                yield waiting.pop(0)
        yield from waiting


def test_one_table_through_a_prefetcher_a_second_criterion_a_refresh_and_a_reindex(model, loader):
    criterion, other = SoftTargetLoss(100, 4), SoftTargetLoss(100, 4)
    for x, y in criterion.track(Prefetcher(loader), lookahead=1):
        criterion(model(x), y).backward()
    assert (criterion.visits == 1).all()

    for x, y in other.track(criterion.track(loader)):
        (criterion(model(x), y) + other(model(x), y)).backward()
    assert (criterion.visits == 2).all()
    assert (other.visits == 1).all()

    criterion.refresh(model, criterion.track(DataLoader(loader.dataset, batch_size=50)))
    kept = list(range(0, 100, 2))
    before = criterion.averages(kept)
    criterion.reindex(kept)
    assert torch.equal(criterion.averages(torch.arange(50)), before)
    for x, y in criterion.track(DataLoader(Subset(loader.dataset, kept), batch_size=32)):
        criterion(model(x), y).backward()
    assert criterion.visits.tolist() == [4] * 50


def test_a_state_loads_with_weights_only():
    criterion, resumed = SoftTargetLoss(100, 4, burn_in=0), SoftTargetLoss(100, 4, burn_in=0)
    criterion(torch.randn(8, 4), torch.randint(4, (8,)), torch.arange(8))
    file = io.BytesIO()
    torch.save(criterion.state_dict(), file)
    file.seek(0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(resumed.ema, criterion.ema)
