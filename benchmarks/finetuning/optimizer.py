"""The optimiser of Transformers' ``Trainer``: AdamW, linear decay to zero, and clipping at 1."""

import torch
from torch import Tensor, nn
from transformers import get_linear_schedule_with_warmup


class Optimizer:
    def __init__(
        self, model: nn.Module, rate: float, steps: int, warm_up: int = 0, weight_decay: float = 0.0
    ) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        groups = [
            {"params": [w for w in self._weights if w.dim() > 1], "weight_decay": weight_decay},
            {"params": [w for w in self._weights if w.dim() == 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, rate, fused=True)
        self._schedule = get_linear_schedule_with_warmup(self._adam, warm_up, steps)

    def descend(self, loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self._weights, 1.0)
        self._adam.step()
        self._schedule.step()
        self._adam.zero_grad()
