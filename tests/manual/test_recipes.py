"""Each recipe in the examples runs, and its last step has its method's gradient."""

import ast
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from softtarget_ext import IndexedDataset
from tests.support.docs import python_blocks, run_page
from tests.support.libraries import needs

pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")

SCRIPT = "examples/recipes.py"


class Recipe:
    """A recipe after it ran: the script's names, and the last step's model and gradient."""

    def __init__(self, *headings):
        names = run_page(SCRIPT, headings=["Set-up"])
        descend = names["descend"]

        def spy(loss):
            self.before = copy.deepcopy(names["model"])
            descend(loss)
            self.gradient = [weight.grad for weight in names["model"].parameters()]

        vars(self).update(run_page(SCRIPT, {**names, "descend": spy}, headings=headings))

    def label(self):
        return (self.y[:, None] == torch.arange(self.C)).float()

    def blend(self, label=None):
        label = self.label() if label is None else label
        return 0.5 * self.criterion.ema[self.index] + 0.5 * label

    def assert_descended(self, loss):
        expected = torch.autograd.grad(loss, list(self.before.parameters()))
        torch.testing.assert_close(self.gradient, list(expected))

    def assert_visited_once_an_epoch(self):
        assert self.criterion.visits.tolist() == [self.EPOCHS] * self.N


def row_losses(logits, target):
    return -(target * logits.log_softmax(1)).sum(1)


def entropy(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


def test_the_script_runs_from_top_to_bottom_and_trains():
    needs("timm")
    names = run_page(SCRIPT)
    assert F.cross_entropy(names["model"](names["images"]), names["labels"]) < 0.5


def test_every_cell_with_code_is_tested():
    with open(__file__) as tests:
        source = tests.read()
    headings = [cell.heading for cell in python_blocks(SCRIPT) if ast.parse(cell.code).body]
    assert [heading for heading in headings if f'"{heading}"' not in source] == []


def test_distillation():
    r = Recipe("Distillation")
    target = 0.7 * r.teacher(r.x).softmax(1).detach() + 0.3 * r.label()
    r.assert_descended(row_losses(r.before(r.x), target).mean())


def test_unlabelled_samples_train_towards_their_averages():
    r = Recipe("Unlabelled samples", "Soft targets from the table")
    assert 0 < (r.y < 0).sum() < len(r.y)
    r.assert_visited_once_an_epoch()
    r.assert_descended(row_losses(r.before(r.x), r.blend()).mean())


def test_confident_averages_become_labels():
    r = Recipe("Unlabelled samples", "Hard pseudo-labels")
    average = r.criterion.ema[r.index]
    guessed = (average == average.amax(1, keepdim=True)) & (average > 0.3) & (r.y < 0)[:, None]
    assert 0 < guessed.sum() < (r.y < 0).sum()
    r.assert_descended(row_losses(r.before(r.x), r.label() + guessed).mean())


def test_minimum_entropy():
    r = Recipe("Unlabelled samples", "Minimum entropy")
    logits = r.before(r.x)
    losses = torch.where(r.y < 0, 0.1 * entropy(logits), row_losses(logits, r.blend()))
    r.assert_descended(losses.mean())


def test_a_beta_of_zero_only_scales_the_gradient():
    r = Recipe("Bootstrapping")
    r.assert_descended(0.8 * F.cross_entropy(r.before(r.x), r.y))


def test_soft_bootstrapping():
    r = Recipe("Soft bootstrapping")
    logits = r.before(r.x)
    r.assert_descended(row_losses(logits, 0.8 * r.label() + 0.2 * logits.softmax(1)).mean())


def test_hard_bootstrapping():
    r = Recipe("Hard bootstrapping")
    logits = r.before(r.x)
    label = 0.8 * r.label() + 0.2 * (logits == logits.amax(1, keepdim=True))
    r.assert_descended(row_losses(logits, r.blend(label)).mean())


def test_early_learning_regularisation():
    r = Recipe("Early-learning regularisation")
    assert (r.criterion.visits == r.criterion.burn_in + r.EPOCHS).all()
    logits, average = r.before(r.x), r.criterion.ema[r.index]
    assert not torch.allclose(average, logits.softmax(1), atol=1e-3)
    penalty = torch.log1p(-torch.einsum("bc,bc->b", average, logits.softmax(1)))
    r.assert_descended((row_losses(logits, r.label()) + 3 * penalty).mean())


def test_temporal_ensembling_aims_at_the_earlier_epochs():
    r = Recipe("Unlabelled samples", "Temporal ensembling")
    logits = r.before(r.x)
    earlier = (r.criterion.ema[r.index] - 0.4 * logits.softmax(1).detach()) / 0.6
    distance = (logits.softmax(1) - earlier).square().mean(1)
    assert distance.min() > 0
    r.assert_descended((row_losses(logits, r.label()) + 7.5 * distance).mean())


def binary_losses(logits, target):
    return -(target * F.logsigmoid(logits) + (1 - target) * F.logsigmoid(-logits))


@pytest.mark.parametrize(
    ("heading", "losses", "smoothing"),
    [
        ("torchvision's mixup and CutMix", row_losses, 0.0),
        ("timm's mixup and binary cross-entropy", binary_losses, 0.1),
        ("A mixer that takes only integer labels", row_losses, 0.0),
    ],
)
def test_mixed_images_mix_the_targets_and_are_not_recorded(heading, losses, smoothing):
    needs("timm")
    np.random.seed(0)
    names = run_page(SCRIPT, headings=["Set-up"])
    # Sample i is all ones in channel i, so a mixed image's channel means are its shares.
    images = torch.eye(64)[:, :, None, None].expand(-1, -1, 8, 8)
    dataset = IndexedDataset(TensorDataset(images, names["labels"]))
    pooled = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    model, steps = torch.nn.Sequential(pooled, torch.nn.Linear(64, 4)), []
    pooled.register_forward_hook(lambda _, __, shares: names.update(shares=shares))
    names |= {"model": model, "loader": DataLoader(dataset, 16, shuffle=True)}
    names["descend"] = lambda loss: steps.append((loss, names["shares"]))
    criterion = run_page(SCRIPT, names, headings=["Mixed images", heading])["criterion"]

    assert (criterion.visits == criterion.burn_in + 1).all()  # the one refresh
    torch.testing.assert_close(criterion.ema, model(images).softmax(1))
    label = (1 - smoothing) * F.one_hot(names["labels"]) + smoothing / 4
    assert any(shares.amax(1).min() < 0.9 for _, shares in steps[8:])
    for step, (loss, shares) in enumerate(steps):
        target = label if step < 8 else 0.5 * criterion.ema + 0.5 * label
        torch.testing.assert_close(loss, losses(model[1](shares), shares @ target).mean())


def test_mixed_images_are_first_refreshed_when_burn_in_ends():
    names = run_page(SCRIPT, headings=["Set-up", "Mixed images"])
    names["EPOCHS"] = 6
    criterion = names["train_mixed"](lambda x, target: (x, target), burn_in=5)
    assert (criterion.visits == criterion.burn_in + 1).all()


def test_adversarial_training():
    r = Recipe("Adversarial training")
    r.assert_visited_once_an_epoch()
    (slope,) = torch.autograd.grad(row_losses(r.before(r.x), r.blend()).mean(), r.x)
    r.assert_descended(row_losses(r.before(r.x + 0.03 * slope.sign()), r.blend()).mean())


def test_sharpness_aware_minimisation():
    r = Recipe("Sharpness-aware minimisation")
    r.assert_visited_once_an_epoch()
    row_losses(r.before(r.x), r.blend()).mean().backward()
    length = torch.cat([weight.grad.flatten() for weight in r.before.parameters()]).norm()
    torch.optim.SGD(r.before.parameters(), lr=0.05 / length.item(), maximize=True).step()
    r.assert_descended(row_losses(r.before(r.x), r.blend()).mean())


def test_bagging_visits_a_sample_as_often_as_it_was_drawn():
    r = Recipe("Bagging")
    draws = r.bag.bincount(minlength=r.N)
    assert draws.max() > 1
    assert r.criterion.visits.tolist() == (r.EPOCHS * draws).tolist()
    assert r.is_out_of_bag.tolist() == (draws == 0).tolist()


def test_per_sample_weights():
    r = Recipe("Per-sample weights")
    assert r.weights[r.index].std() > 0
    r.assert_descended((r.weights[r.index] * row_losses(r.before(r.x), r.blend())).mean())


def test_activation_penalty():
    r = Recipe("L1 activation penalty")
    penalty = r.before[1](r.x.flatten(1)).relu().sum(1)
    r.assert_descended((row_losses(r.before(r.x), r.blend()) + 1e-3 * penalty).mean())
