"""Forward plus backward of one loss, apart from the drawing of its batch."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from .workload import Batches

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # of logits, labels and index


@dataclass
class Step:
    loss: Loss
    logits: Tensor
    batches: Batches
    labels: Tensor = field(init=False)
    index: Tensor = field(init=False)

    def draw(self) -> None:
        self.labels, self.index = next(self.batches)

    def run(self) -> None:
        self.loss(self.logits, self.labels, self.index).backward()
        self.logits.grad = None

    def __call__(self) -> None:
        self.draw()
        self.run()
