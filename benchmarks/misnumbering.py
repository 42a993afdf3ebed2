"""What wrong sample numbers cost on MNIST, with and without the label check.

    python -m benchmarks.misnumbering --data data

The numbers are shuffled once in mid-run, as on resuming with reordered data, or before every epoch.
All runs of a seed start from the same weights and see the same batches.
"""

import argparse
import statistics
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.datasets import MNIST

from softtarget_ext import SoftTargetLoss, SoftTargetWarning

CLASSES, HIDDEN, BATCH_SIZE = 10, 64, 100


class Digits(NamedTuple):
    images: Tensor
    labels: Tensor


class Method(NamedTuple):
    name: str
    is_soft: bool = True
    renumbered: str = "never"  # or "once", or "every epoch"
    check_labels: bool = True


class Score(NamedTuple):
    loss: float
    accuracy: float


METHODS = [
    Method("Cross-entropy", is_soft=False),
    Method("SoftTarget"),
    Method("Renumbered once", renumbered="once"),
    Method("Renumbered once, `check_labels=False`", renumbered="once", check_labels=False),
    Method("Renumbered every epoch", renumbered="every epoch"),
    Method(
        "Renumbered every epoch, `check_labels=False`", renumbered="every epoch", check_labels=False
    ),
]


def load(root: str, is_training: bool, count: int | None = None) -> Digits:
    mnist = MNIST(root, train=is_training, download=True)
    return Digits(mnist.data[:count].flatten(1) / 255, mnist.targets[:count])


def train(
    method: Method, train_set: Digits, test_set: Digits, epochs: int, gamma: float, seed: int
) -> list[Score]:
    """The test score after each epoch, up to the one in which the label check stops the run."""
    torch.manual_seed(seed)
    samples, features = train_set.images.shape
    model = nn.Sequential(nn.Linear(features, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    criterion = SoftTargetLoss(samples, CLASSES, gamma=gamma, check_labels=method.check_labels)
    numbers, renumbering = torch.arange(samples), torch.Generator().manual_seed(seed + 1000)
    renumbered_at = {"never": [], "once": [epochs // 2], "every epoch": range(epochs)}
    may_be_stopped = method.renumbered == "every epoch" and method.check_labels

    scores = []
    for epoch in range(epochs):
        if epoch in renumbered_at[method.renumbered]:
            numbers = torch.randperm(samples, generator=renumbering)
        for batch in torch.randperm(samples).split(BATCH_SIZE):
            logits, labels = model(train_set.images[batch]), train_set.labels[batch]
            try:
                if method.is_soft:
                    loss = criterion(logits, labels, numbers[batch])
                else:
                    loss = F.cross_entropy(logits, labels)
            except (RuntimeError, ValueError) as error:
                if may_be_stopped and "label" in str(error):
                    return scores
                raise
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scores.append(evaluate(model, test_set))
    return scores


@torch.no_grad()
def evaluate(model: nn.Module, test_set: Digits) -> Score:
    logits = model(test_set.images)
    accuracy = (logits.argmax(1) == test_set.labels).float().mean()
    return Score(F.cross_entropy(logits, test_set.labels).item(), 100 * accuracy.item())


def table(runs: dict[Method, list[list[Score]]], epochs: int) -> str:
    """Means and standard deviations over seeds: at the last epoch of every run, and at the end."""
    shortest = min(len(scores) for seeds in runs.values() for scores in seeds)
    shown = sorted({shortest, epochs} - {0})
    headings = [f"{name}, epoch {epoch}" for epoch in shown for name in ("Test loss", "Accuracy")]
    rows = [["Training", *headings], ["---", *["---:"] * len(headings)]]
    for method, seeds in runs.items():
        rows.append([method.name])
        for epoch in shown:
            if (completed := min(map(len, seeds))) < epoch:
                rows[-1] += [f"error in epoch {completed + 1}", ""]
                continue
            losses, accuracies = zip(*(scores[epoch - 1] for scores in seeds), strict=True)
            rows[-1] += [spread(losses, ".3f"), spread(accuracies, ".1f") + "%"]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def spread(values: tuple[float, ...], digits: str) -> str:
    mean = format(statistics.mean(values), digits)
    return f"{mean} ± {statistics.stdev(values):{digits}}" if len(values) > 1 else mean


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data", help="where MNIST is, or is downloaded to")
    parser.add_argument("--samples", type=int, default=4000, help="how many training images")
    parser.add_argument("--epochs", type=int, default=24)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--gamma", type=float, default=0.5)
    options = parser.parse_args(arguments)
    if min(options.samples, options.epochs, options.seeds) < 1:
        parser.error("--samples, --epochs and --seeds must be at least 1")

    train_set, test_set = load(options.data, True, options.samples), load(options.data, False)
    problem = train_set, test_set, options.epochs, options.gamma
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SoftTargetWarning)  # labels change here on purpose
        runs = {m: [train(m, *problem, seed) for seed in range(options.seeds)] for m in METHODS}
    print(
        f"MNIST, {len(train_set.labels)} training and {len(test_set.labels)} test images, "
        f"{HIDDEN} hidden units, gamma={options.gamma}, {options.seeds} seed(s). "
        f'"Once" is before epoch {options.epochs // 2 + 1}.\n'
    )
    print(table(runs, options.epochs))


if __name__ == "__main__":
    main()
