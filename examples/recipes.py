"""SoftTarget with other training methods, and related methods built on its table.

python examples/recipes.py
Every cell needs "Set-up". Some also use the loader of "Unlabelled samples", or the loop of "Mixed
images". The mixers need torchvision and timm.
"""

# ruff: noqa: E402 - a cell imports what it alone needs

# %% Set-up
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from softtarget_ext import IndexedDataset, SoftTargetLoss

N, C, EPOCHS = 64, 4, 4
images, labels = torch.randn(N, 1, 8, 8), torch.randint(C, (N,))
train_set = IndexedDataset(TensorDataset(images, labels))
loader = DataLoader(train_set, batch_size=16, shuffle=True)
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, C))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def batches(loader: DataLoader) -> Iterator[list[Tensor]]:
    for _ in range(EPOCHS):
        yield from loader


def descend(loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


# %% Distillation
# One refresh stores the teacher's predictions in the table, and online=False keeps the student's
# out of it. The teacher never runs again, so it does not see each epoch's random augmentation.
# Refresh before you train: a table that is still empty an epoch after burn-in is an error.
teacher = nn.Sequential(nn.Flatten(), nn.Linear(64, C))  # your trained model
criterion = SoftTargetLoss(N, C, gamma=0.7, online=False)
criterion.refresh(teacher, loader)
for x, y, index in batches(loader):
    descend(criterion(model(x), y, index))
# For a temperature of 2, pass forward=lambda teacher, batch: teacher(batch[0]) / 2 to refresh.

# %% Unlabelled samples
# Here three samples in four have no label, which is written as -100.
partial = labels.masked_fill(torch.arange(N) % 4 > 0, -100)
partial_loader = DataLoader(IndexedDataset(TensorDataset(images, partial)), 16, shuffle=True)

# %% Soft targets from the table
# A label of -100 would make the loss skip the row. Give it a probability target of zeros instead:
# the row's loss is then 0 during burn-in, and afterwards it trains towards its average with weight
# gamma.
criterion = SoftTargetLoss(N, C)
for x, y, index in batches(partial_loader):
    target = F.one_hot(y.clamp(min=0), C).float() * (y >= 0)[:, None]
    descend(criterion(model(x), target, index))

# %% Hard pseudo-labels
# An unlabelled sample takes its average's top class once the average is confident enough.
criterion = SoftTargetLoss(N, C)
threshold = 0.3  # for this toy; real data needs a far higher one
for x, y, index in batches(partial_loader):
    logits = model(x)
    criterion.observe(logits, index)
    confidence, guess = criterion.averages(index).max(1)
    pseudo = torch.where((y < 0) & (confidence > threshold), guess, y)
    descend(F.cross_entropy(logits, pseudo, reduction="sum") / len(x))
# observe takes no labels, so the guesses may change freely. To pass guesses to the criterion as
# labels, build it with check_labels=False. Otherwise each changed guess starts its sample anew, and
# guesses that keep changing in over a quarter of the rows are an error.

# %% Minimum entropy
# Unlabelled samples are pushed towards confident predictions.
criterion = SoftTargetLoss(N, C, reduction="sum")
for x, y, index in batches(partial_loader):
    logits = model(x)
    entropy = F.cross_entropy(logits[y < 0], logits[y < 0].softmax(1), reduction="sum")
    descend((criterion(logits, y, index) + 0.1 * entropy) / len(x))

# %% Bootstrapping
# Bootstrapping blends the label with the current prediction. The paper's section 1.3 presents it,
# and minimum entropy, as SoftTarget with beta=0 and no burn-in. That gives the value of the soft
# bootstrapping loss, but not its effect. No gradient flows through the target, so the gradient is
# cross-entropy's times 1 - gamma, and this loop only has a lower learning rate:
criterion = SoftTargetLoss(N, C, beta=0, gamma=0.2, burn_in=0, update_every=1)
for x, y, index in batches(loader):
    descend(criterion(model(x), y, index))

# %% Soft bootstrapping
# The gradient must pass through the prediction in the target, which makes that term the entropy. No
# table is needed.
for x, y, _ in batches(loader):
    logits = model(x)
    descend(0.8 * F.cross_entropy(logits, y) + 0.2 * F.cross_entropy(logits, logits.softmax(1)))

# %% Hard bootstrapping
# The predicted class takes a share of the label. Here SoftTarget is applied on top. If the share is
# a half or more, the target's most likely class can change, which counts as a changed label. Pass
# check_labels=False then, so that the sample keeps its average.
criterion = SoftTargetLoss(N, C)
for x, y, index in batches(loader):
    logits = model(x)
    target = 0.8 * F.one_hot(y, C) + 0.2 * F.one_hot(logits.argmax(1), C)
    descend(criterion(logits, target, index))

# %% Regularisers on the averages
# These methods also keep an average of each sample's predictions, but use it in a separate loss
# term. observe updates it and averages reads it. An average starts at the first prediction, so it
# needs no correction for a start at zero.

# %% Early-learning regularisation
# ELR, for noisy labels, rewards agreement between the prediction and its average.
criterion = SoftTargetLoss(N, C, beta=0.7)
for x, y, index in batches(loader):
    logits = model(x)
    criterion.observe(logits, index)
    agreement = (criterion.averages(index) * logits.softmax(1)).sum(1)
    descend(F.cross_entropy(logits, y) + 3 * (1 - agreement).clamp(min=1e-4).log().mean())

# %% Temporal ensembling
# The prediction is pulled towards the average of the earlier epochs, so read before you observe.
# Rows labelled -100 take part in the second term only. Ramp its weight up from zero.
criterion = SoftTargetLoss(N, C, beta=0.6)
for epoch in range(EPOCHS):
    for x, y, index in partial_loader:
        logits, earlier = model(x), criterion.averages(index)
        criterion.observe(logits, index)
        supervised = F.cross_entropy(logits, y, reduction="sum") / len(x)
        descend(supervised + 10 * epoch / EPOCHS * F.mse_loss(logits.softmax(1), earlier))


# %% Mixed images
# The prediction for a mixed image belongs to neither sample, so refresh fills the table from
# unmixed images. Its schedule takes the place of update_every. Call targets before mixing, and give
# the mixed targets to a plain loss: the criterion would blend them again, and take them for labels
# that keep changing.
def train_mixed(mix: Callable, loss: Callable = F.cross_entropy, **options: Any) -> SoftTargetLoss:
    criterion = SoftTargetLoss(N, C, **options)
    for epoch in range(EPOCHS):
        if epoch in range(criterion.burn_in, EPOCHS, 2):
            criterion.refresh(model, loader)
        for x, y, index in loader:
            mixed, target = mix(x, criterion.targets(y, index))
            descend(loss(model(mixed), target))
    return criterion


# %% torchvision's mixup and CutMix
from torchvision.transforms import v2

mix = v2.RandomChoice([v2.MixUp(alpha=0.2), v2.CutMix(alpha=1.0)])
criterion = train_mixed(mix)

# %% timm's mixup and binary cross-entropy
# Use Mixup in place of FastCollateMixup. With multi_label=True it takes probabilities, but would
# smooth them towards 0.5, so give the smoothing to the criterion.
from timm.data import Mixup
from timm.loss import BinaryCrossEntropy

mix = Mixup(0.8, cutmix_alpha=1.0, label_smoothing=0.0, num_classes=C, multi_label=True)
criterion = train_mixed(mix, BinaryCrossEntropy(smoothing=0.0), label_smoothing=0.1)

# %% A mixer that takes only integer labels
# Pass each row's position in the batch as its label. The mixed labels are then the mixing matrix:
# how much of row j is in image i. This also works with an older timm, whose Mixup has no
# multi_label.
from timm.data import Mixup


def mix(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    mixer = Mixup(0.8, cutmix_alpha=1.0, mode="elem", label_smoothing=0.0, num_classes=len(x))
    mixed, matrix = mixer(x, torch.arange(len(x), device=x.device))
    return mixed, matrix @ target


criterion = train_mixed(mix)

# %% Two passes over a batch
# Record the first pass only. With record=False the second pass reads the average that the first
# left, and the sample is visited once.

# %% Adversarial training
# An attack may also put the criterion in evaluation mode for its own passes. Call train() again
# before the step that learns: a whole epoch back-propagated in evaluation mode with sample numbers
# is an error.
criterion = SoftTargetLoss(N, C)
for x, y, index in batches(loader):
    x.requires_grad_()
    (slope,) = torch.autograd.grad(criterion(model(x), y, index), x)
    descend(criterion(model(x.detach() + 0.03 * slope.sign()), y, index, record=False))

# %% Sharpness-aware minimisation
criterion = SoftTargetLoss(N, C)
for x, y, index in batches(loader):
    weights = dict(model.named_parameters())
    slopes = torch.autograd.grad(criterion(model(x), y, index), list(weights.values()))
    scale = 0.05 / (nn.utils.get_total_norm(slopes) + 1e-12)
    uphill = {name: weights[name] + scale * s for name, s in zip(weights, slopes, strict=True)}
    descend(criterion(torch.func.functional_call(model, uphill, x), y, index, record=False))

# %% Bagging
# Give each member of the ensemble its own bag and its own criterion. A sample that was drawn twice
# is visited twice an epoch, even within one batch, and so leaves burn-in sooner.
bag = torch.randint(N, (N,))
bag_loader = DataLoader(train_set, batch_size=16, sampler=SubsetRandomSampler(bag.tolist()))
criterion = SoftTargetLoss(N, C)
for x, y, index in batches(bag_loader):
    descend(criterion(model(x), y, index))
is_out_of_bag = criterion.visits == 0

# %% Per-sample weights
# Use reduction="none" and weight the rows yourself. Here, as in boosting, the samples that the last
# model got wrong count for more.
with torch.no_grad():
    weights = torch.where(model(images).argmax(1) == labels, 1.0, 3.0)
weights /= weights.mean()
criterion = SoftTargetLoss(N, C, reduction="none")
for x, y, index in batches(loader):
    descend((weights[index] * criterion(model(x), y, index)).mean())

# %% L1 activation penalty
# The loss is an ordinary tensor, so any penalty adds to it.
criterion = SoftTargetLoss(N, C)
for x, y, index in batches(loader):
    hidden = model[:-1](x)
    descend(criterion(model[-1](hidden), y, index) + 1e-3 * hidden.abs().sum(1).mean())
