"""The metrics in float64, from whole logits. They share no code with the package."""

import torch


def expected_metrics(logits, target, had_average, ignore_index=-100):
    """``[4, rows]`` for logits of ``[rows, classes]``."""
    logits, target = logits.detach().cpu().double(), target.cpu()
    log_p = logits.log_softmax(1)
    if target.is_floating_point():
        counted = torch.ones(len(target), dtype=torch.bool)
        cross_entropy = -(target * log_p).where(target != 0, 0).sum(1)
        is_correct = (logits.argmax(1) == target.argmax(1)) & ~target.isnan().any(1)
    else:
        counted = target != ignore_index
        cross_entropy = -log_p.gather(1, target.where(counted, 0)[:, None])[:, 0]
        is_correct = logits.argmax(1) == target
    entropy = torch.special.entr(log_p.exp()).sum(1)
    had_average = torch.as_tensor(had_average).cpu().expand(len(target))
    return torch.stack([cross_entropy, is_correct, entropy, had_average]).where(counted, 0)


def expected_totals(logits, target, had_average, ignore_index=-100):
    rows = len(target) if target.is_floating_point() else (target != ignore_index).sum().item()
    sums = expected_metrics(logits, target, had_average, ignore_index).sum(1)
    return torch.cat([sums.new_tensor([rows]), sums])


def assert_metrics(actual, expected):
    """For metrics or totals. The tolerance is that of a loss, and far less than a count's 1."""
    actual = actual.cpu().double()
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-6, equal_nan=True)
