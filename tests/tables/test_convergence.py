"""On wrong labels that cross-entropy memorises, the sampled table keeps the dense table's gain."""

import torch
import torch.nn.functional as F
from torch import nn

from softtarget_ext import SoftTargetLoss

SAMPLES, FEATURES, CLASSES, EPOCHS = 1000, 32, 50, 30


def final_test_loss(**options):
    torch.manual_seed(0)
    labels = torch.randint(CLASSES, (2 * SAMPLES,))
    points = torch.randn(CLASSES, FEATURES)[labels] + torch.randn(2 * SAMPLES, FEATURES)
    noisy = labels[:SAMPLES].where(torch.rand(SAMPLES) > 0.4, torch.randint(CLASSES, (SAMPLES,)))
    model = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    criterion = SoftTargetLoss(SAMPLES, CLASSES, **options)
    for _ in range(EPOCHS):
        for index in torch.randperm(SAMPLES).split(100):
            optimizer.zero_grad()
            criterion(model(points[index]), noisy[index], index).backward()
            optimizer.step()
    return F.cross_entropy(model(points[SAMPLES:]), labels[SAMPLES:]).item()


def test_draws_keep_the_dense_tables_gain():
    plain, dense = final_test_loss(gamma=0), final_test_loss()
    assert dense < 0.75 * plain, "the problem must give the dense table a gain to keep"
    few, many = ((plain - final_test_loss(draws=draws)) / (plain - dense) for draws in (16, 64))
    assert many > 0.85
    # Wrong labels spread these averages over many classes, which is the hard case for few draws.
    assert few > 0.6
