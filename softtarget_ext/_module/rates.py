"""``beta`` and ``gamma``, as Python numbers and as the tensor that kernels read."""

import torch
from torch import Tensor

from .._options import checked_fraction


class Rates:
    tensor: Tensor

    def __init__(self, beta: float, gamma: float, device: torch.device) -> None:
        self.values = {
            "beta": checked_fraction("beta", beta),
            "gamma": checked_fraction("gamma", gamma),
        }
        self._place(device)

    def assign(self, name: str, value: float) -> None:
        """In place, so that compiled and captured graphs see the new value."""
        self.values[name] = checked_fraction(name, value)
        self.tensor[list(self.values).index(name)].fill_(self.values[name])

    def move_to(self, device: torch.device) -> None:
        if self.tensor.is_meta:
            self._place(device)
        else:  # a compiler would take a new tensor for a constant, and share it between criteria
            self.tensor = moved(self.tensor, device)

    def _place(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.tensor([*self.values.values()], dtype=torch.float32, device=device)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor`` on ``device``, fit for training even if it moves during inference."""
    if torch.compiler.is_compiling():
        return tensor.to(device)
    with torch.inference_mode(False):
        return tensor.to(device)
