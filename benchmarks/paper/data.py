"""Data sets as tensors that stay on the device, so that a step waits for no loader."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets
from torchvision.transforms import Compose, Grayscale

from .models import NUM_CLASSES

CIFAR10_CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"
)  # fmt: skip


class Split(NamedTuple):
    images: Tensor  # uint8 [samples, height, width, channels]
    labels: Tensor

    def select(self, index: slice) -> "Split":
        return Split(self.images[index], self.labels[index])


class Data(NamedTuple):
    train: Split
    test: Split


def load(name: str, root: Path, device: torch.device) -> Data:
    """The image folders ``train`` and ``test`` in ``root``, or else torchvision's data set."""
    train, test = (_stack(_dataset(name, root, split)) for split in ("train", "test"))
    # An image folder is sorted by class, and the validation split is cut from the end.
    order = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(0))
    return Data(
        Split(train.images[order].to(device), train.labels[order].to(device)),
        Split(test.images.to(device), test.labels.to(device)),
    )


def to_inputs(images: Tensor) -> Tensor:
    """A network's input in [0, 1], laid out channels-last."""
    return images.permute(0, 3, 1, 2) / 255


def flip(
    labels: Tensor, share: float, generator: torch.Generator, classes: int = NUM_CLASSES
) -> Tensor:
    """``labels`` with the given share moved to another class, drawn uniformly."""
    count = round(share * len(labels))
    shift = torch.zeros(len(labels), dtype=torch.int64)
    chosen = torch.randperm(len(labels), generator=generator)[:count]
    shift[chosen] = torch.randint(1, classes, (count,), generator=generator)
    return (labels + shift.to(labels.device)) % classes


def _dataset(name: str, root: Path, split: str) -> Dataset[Any]:
    transform = Compose([Grayscale(), np.atleast_3d]) if name == "mnist" else np.atleast_3d
    if (root / "train").is_dir():
        return datasets.ImageFolder(root / split, transform)
    if name == "svhn":
        return datasets.SVHN(root, split, transform, download=True)
    source = datasets.MNIST if name == "mnist" else datasets.CIFAR10
    return source(root, split == "train", transform, download=True)


def _stack(dataset: Dataset[Any]) -> Split:
    # Lists of arrays pass through pipes; tensors would fill a container's small shared memory.
    loader = DataLoader(dataset, 1000, num_workers=torch.get_num_threads() - 1, collate_fn=list)
    images, labels = zip(*(sample for batch in loader for sample in batch), strict=True)
    return Split(torch.from_numpy(np.stack(images)), torch.tensor(labels))
