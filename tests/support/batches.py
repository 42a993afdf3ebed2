"""Random input, always drawn on the CPU so that every device sees the same numbers."""

from typing import NamedTuple

import torch

# Most tests share one class count, because Triton compiles its kernels anew for each.
CLASSES = 10
FLOAT_TYPES = [torch.float32, torch.bfloat16, torch.float16]


class Inputs(NamedTuple):
    logits: torch.Tensor
    target: torch.Tensor
    index: torch.Tensor

    def to(self, device):
        return Inputs(*(tensor.to(device) for tensor in self))

    def take(self, rows):
        return Inputs(*(tensor[rows] for tensor in self))


def random_rows(index, classes=CLASSES, *, dtype=torch.float32, probabilities=False):
    """A row for each sample in ``index``. A sample's label is the same at every call."""
    index = torch.as_tensor(index, dtype=torch.int64)
    rows = len(index)
    target = labels = (40_507 * index + 3) % classes
    if probabilities:  # rotated, so that the largest is at the label
        target = random_probabilities(rows, classes)
        shifts = target.argmax(1) - labels
        target = target.gather(1, (torch.arange(classes) + shifts[:, None]) % classes)
    return Inputs((3 * torch.randn(rows, classes)).to(dtype), target, index)


def random_probabilities(rows, classes=CLASSES):
    return (2 * torch.randn(rows, classes)).softmax(1)


def class_weights(classes=CLASSES):
    """Uneven weights that draw no random numbers, so that they can be parameters of tests."""
    return 0.25 + (torch.arange(classes) * 7 % 11) / 4


def offset_copy(tensor):
    """The same values, contiguous, one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def loss_and_gradient(criterion, logits, *rest):
    """One training call, and the gradient of its summed loss."""
    logits = logits.detach().requires_grad_()
    loss = criterion(logits, *rest)
    return loss.detach(), torch.autograd.grad(loss.sum(), logits)[0]
