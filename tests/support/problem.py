"""A small classification problem, the same in every process."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from softtarget_ext import SoftTargetLoss

SAMPLES, FEATURES, CLASSES = 23, 6, 5  # no world size divides 23, so samplers pad


def new_criterion(**options):
    """One whose averages start at the second visit and move at every other one."""
    return SoftTargetLoss(SAMPLES, CLASSES, **{"burn_in": 1, **options})


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, 8), nn.Tanh(), nn.Linear(8, CLASSES))


def new_dataset():
    features, labels, _ = draw(SAMPLES, seed=0, width=FEATURES)
    return TensorDataset(features, labels)


def draw(rows, seed, width=CLASSES):
    """Logits (or features), labels and sample numbers, of which some repeat with their label."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(rows, width, generator=generator)
    index = torch.randint(SAMPLES, (rows,), generator=generator)
    return values, 3 * index % CLASSES, index


def soft_labels(logits, labels):
    """Probabilities that differ at each call, and are always largest at the label."""
    return 0.6 * nn.functional.one_hot(labels, CLASSES) + 0.4 * logits.flip(0).softmax(1)


class Classifier(nn.Module):
    """A model that owns its criterion."""

    def __init__(self, **options):
        super().__init__()
        self.model = new_model()
        self.criterion = new_criterion(**options)

    def forward(self, features, labels, index):
        return self.criterion(self.model(features), labels, index)


def table_of(criterion):
    """A copy of what the criterion saves of each sample. Of a sharded table, this rank's part."""
    names = ("ema", "visits") if criterion.draws is None else ("drawn", "visits", "_labels")
    tensors = [getattr(criterion, name) for name in names]
    return tuple(getattr(tensor, "to_local", tensor.detach)().clone() for tensor in tensors)


def whole_table_of(criterion):
    """For a sharded table, a collective."""
    if not criterion.shard:
        return table_of(criterion)
    state = criterion.state_dict()
    tensors = [state[key] for key in ("drawn", "visits", "_labels")]
    return tuple(getattr(tensor, "full_tensor", tensor.clone)() for tensor in tensors)


def assert_same_bits(criterion, expected):
    actual, expected = whole_table_of(criterion), whole_table_of(expected)
    assert expected[0].any(), "a table with no averages shows nothing"
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_close_tables(criterion, expected):
    """For runs whose logits differ in their rounding."""
    assert table_of(expected)[0].any(), "a table with no averages shows nothing"
    torch.testing.assert_close(table_of(criterion), table_of(expected))
