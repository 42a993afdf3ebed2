"""What the training loop needs from a task.

A model's lower layers are frozen, so a task computes their output once. Only the top is trained.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .setting import Setting


class Examples(NamedTuple):
    hidden: Tensor  # the frozen layers' output, [examples, positions, width]
    lengths: Tensor  # the positions of each example that are not padding
    labels: Tensor  # [examples], or [examples, positions]

    def select(self, index: Tensor) -> "Examples":
        lengths = self.lengths[index]
        return Examples(self.hidden[index, : int(lengths.max())], lengths, self.labels[index])


class Top(nn.Module):
    """The trained part of a model. A call on ``Examples`` returns the input of ``head``."""

    head: nn.Linear
    bfloat16 = False

    def use_bfloat16(self) -> None:
        self.bfloat16 = True
        if not self.head.weight.requires_grad:  # autocast would convert it again at every step
            self.head.bfloat16()

    def autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16)


class Task(Protocol):
    def splits(self, setting: Setting) -> dict[str, Examples]:
        """``train``, ``validation``, and the splits that are only scored."""

    def top(self) -> Top:
        """A new copy of the pretrained top."""
