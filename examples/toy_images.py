"""Made-up images for the torchvision and timm examples, so that neither needs a download."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

SAMPLES, SIZE, CLASSES, EPOCHS = 96, 16, 3, 6


class Colours(Dataset[tuple[Any, int]]):
    """Noise with one brighter colour channel, which is the class."""

    def __init__(self, transform: Callable[[Image.Image], Any] = np.array) -> None:
        self.transform = transform
        self.targets = [sample % CLASSES for sample in range(SAMPLES)]

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, sample: int) -> tuple[Any, int]:
        pixels = np.random.default_rng(sample).integers(160, size=(SIZE, SIZE, 3), dtype=np.uint8)
        pixels[..., self.targets[sample]] += 90
        return self.transform(Image.fromarray(pixels)), self.targets[sample]


class RepeatSampler(Sampler[int]):
    """Repeated augmentation: an epoch of the usual length, in which each sample comes 3 times."""

    epoch = 0

    def __len__(self) -> int:
        return SAMPLES

    def __iter__(self) -> Iterator[int]:
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(self.epoch))
        return iter(order.repeat_interleave(3)[:SAMPLES].tolist())

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, CLASSES))


@torch.no_grad()
def report(model: nn.Module, loader: DataLoader[tuple[Tensor, Tensor]]) -> None:
    model.eval()
    correct = sum(int((model(x).argmax(1) == y).sum()) for x, y in loader)
    print(f"accuracy {correct / SAMPLES:.0%}")
