"""What one training run is."""

from dataclasses import dataclass, replace
from typing import Literal

Method = Literal["plain", "single-pass", "algorithm-1", "selc", "self-adaptive", "ps-kd"]


@dataclass(frozen=True)
class Setting:
    """A network, its data and its loss. The defaults are the paper's 3×256 perceptron."""

    dataset: str = "mnist"
    depth: int = 3  # hidden layers of the perceptron; the other networks have a fixed depth
    width: int = 256
    dropout: float = 0.0
    batch_norm: bool = False
    method: Method = "plain"
    gamma: float = 0.5  # the relatives bring their own
    burn_in: int = 2
    label_smoothing: float = 0.0
    loss_scale: float = 1.0
    weight_decay: float = 0.0
    flipped: float = 0.0  # the share of training labels that is replaced by another class
    held_out: float = 0.0  # the share of the training set that is kept for validation
    epochs: int = 100
    batch_size: int = 128
    seed: int = 0

    def as_algorithm_1(self) -> "Setting":
        """The same, with the single-pass update replaced by the paper's."""
        return replace(self, method="algorithm-1") if self.method == "single-pass" else self
