"""What one fine-tuning run is."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Setting:
    """A data set, a loss and a learning rate."""

    dataset: Literal["wikitext", "banking77"]
    samples: int  # sequences or questions to train on
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int = 0
    flipped: float = 0.0  # the share of labels that is replaced by another class
    dropout: float = 0.1  # as both models were pretrained
    label_smoothing: float = 0.0
    gamma: float = 0.0  # 0 is torch's cross-entropy, and the fields below are then unused
    draws: int | None = None
    burn_in: int = 0
    update_every: int = 1
    refresh: bool = False
