"""Finds an ImageFolder's wrong labels, moves those files, and trains on with the table intact.

python examples/cleaning.py
Each cell continues from the one before. It needs torchvision and cleanlab.
"""

# ruff: noqa: E402 - a cell imports what it alone needs

# %% Set-up
# An ImageFolder of made-up images, each named after its colour. One in ten is in the wrong folder.
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor
from torchvision.utils import save_image

from softtarget_ext import SoftTargetLoss

COLOURS = ["red", "green", "blue"]
scratch = tempfile.TemporaryDirectory()
root = Path(scratch.name)
for number in range(120):
    colour = number % 3
    folder = root / COLOURS[(colour + (number % 10 == 0)) % 3]
    folder.mkdir(exist_ok=True)
    image = 0.5 * torch.rand(3, 4, 4) + 0.5 * torch.eye(3)[colour, :, None, None]
    save_image(image, folder / f"{COLOURS[colour]}-{number}.png")

train_set = ImageFolder(root, ToTensor())
model = nn.Sequential(nn.Flatten(), nn.Linear(48, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def train(criterion: SoftTargetLoss, dataset: ImageFolder, epochs: int) -> None:
    loader = criterion.track(DataLoader(dataset, batch_size=20, shuffle=True))
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()


criterion = SoftTargetLoss(len(train_set), 3)
train(criterion, train_set, epochs=9)

# %% When to rank
# A network memorises wrong labels late, and then they look right. So rank at about the epoch of
# the best validation loss, before training accuracy passes the share of labels that are right. To
# rank afterwards, save criterion.state_dict() with the best checkpoint.
from softtarget_ext.diagnostics import find_label_issues

ranking = find_label_issues(criterion, train_set.targets)
most_suspect = [train_set.samples[sample][0] for sample in ranking.index[:12]]
print("Most suspect:", *(Path(path).relative_to(root) for path in most_suspect))

# %% A verdict and a count from cleanlab
# A ranking does not say how many labels are wrong. cleanlab (pip install cleanlab) estimates that
# from a matrix of predictions, for which the averages can serve. Leave out the samples that have no
# average.
import cleanlab

samples = (criterion.visits > criterion.burn_in).nonzero()[:, 0].cpu()
averages = criterion.averages(samples).cpu().numpy()
given = torch.tensor(train_set.targets)[samples].numpy()
is_wrong = cleanlab.filter.find_label_issues(given, averages, n_jobs=1)
count = cleanlab.count.num_label_issues(given, averages)
suggested = averages[is_wrong].argmax(1).tolist()
corrections = dict(zip(samples[is_wrong].tolist(), suggested, strict=True))
print(f"cleanlab counts {count} wrong labels")
# cleanlab is designed for held-out predictions. These are not, so expect too low a count once the
# model has begun to memorise. The matrix takes 4 × samples × classes bytes, for a sampled table
# too.


# %% Following an ImageFolder that changed
# An ImageFolder numbers its files in sorted order. Moving, adding or deleting one renumbers many
# others. A number that comes back with another label starts anew, but within a class an image would
# take over its neighbour's average. Save the paths with the table:
def paths_of(dataset: ImageFolder) -> list[str]:
    return [Path(path).relative_to(dataset.root).as_posix() for path, _ in dataset.samples]


checkpoint = {"criterion": criterion.state_dict(), "paths": paths_of(train_set)}
for sample, label in corrections.items():
    file = Path(train_set.samples[sample][0])
    file.rename(root / train_set.classes[label] / file.name)

# %% Resuming
# Load the table at its old size, and tell reindex each path's old row.
train_set = ImageFolder(root, ToTensor())
criterion = SoftTargetLoss(len(checkpoint["paths"]), 3)
criterion.load_state_dict(checkpoint["criterion"])
old_rows = {path: row for row, path in enumerate(checkpoint["paths"])}
criterion.reindex([old_rows.get(path, -1) for path in paths_of(train_set)])
train(criterion, train_set, epochs=1)
# A moved file has a new path, so it starts again with no average. That is intended, since its old
# average was learned under the wrong label. The class folders must stay the same, since reindex
# does not renumber classes.

# %% Relabelling in place
# A sample that keeps its number and gets another label starts anew at its next visit, in a resumed
# run too, and the label check warns once. With online=False it is an error instead, since nothing
# would fill that row again. To say that the change is meant, forget those samples yourself:
relabelled = {0: 1, 50: 2}  # each sample's new label
for sample, label in relabelled.items():
    train_set.samples[sample] = train_set.samples[sample][0], label
    train_set.targets[sample] = label
criterion.reindex([-1 if sample in relabelled else sample for sample in range(len(train_set))])
train(criterion, train_set, epochs=1)
# With online=False, follow that with a refresh. For labels that change in every epoch, as
# pseudo-labels do, pass check_labels=False, which keeps the averages.

# %% Tidying up
scratch.cleanup()
