"""The criterion's answer to a model's call of cross-entropy."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._module.loss import SoftTargetLoss
from ._head import Head
from ._interception import Call, run_intercepted
from ._isolation import assigned
from ._numbering import NO_ROW
from ._tasks import IGNORED


class BatchLoss:
    """One training batch. With a ``head``, the logits are never made.

    Attributes:
        value: The criterion's loss, before the model scales it or adds to it.
    """

    value: Tensor

    def __init__(
        self, criterion: SoftTargetLoss, head: Head | None, reduction: str | None = None
    ) -> None:
        self._criterion, self._head, self._reduction = criterion, head, reduction
        self._hidden: list[Tensor] = []
        self._is_recorded = False

    def run(self, forward: Callable[[dict[str, Any]], Any], batch: Mapping[str, Any]) -> Any:
        """``forward(inputs)``, with the criterion in place of its cross-entropy."""
        with self._head.left_out() if self._head else contextlib.nullcontext([]) as self._hidden:
            return run_intercepted(forward, batch, self._answer)

    def _answer(self, call: Call) -> Tensor:
        options: dict[str, Any] = {"reduction": self._reduction or call.reduction}
        if call.weight is not None:
            options["weight"] = call.weight
        if call.label_smoothing:
            options["label_smoothing"] = call.label_smoothing
        with assigned(self._criterion, **options):
            # Under left padding, a model predicts an item's first token from the padding.
            rowless = ((call.target != IGNORED) & (call.samples == NO_ROW)).nonzero()[:, 0]
            self.value = self._with_rowless(call, rowless) if len(rowless) else self._soft(call)
        return self.value

    def _soft(self, call: Call) -> Tensor:
        # A second pass over a batch is no second visit.
        record, self._is_recorded = not self._is_recorded, True
        index = call.samples.clamp(min=0)
        if not (self._head and self._hidden):
            loss: Tensor = self._criterion(call.logits, call.target, index, record=record)
            return loss
        head, hidden = self._head, self._hidden[-1]
        with _float32_loss(hidden):
            return self._criterion.linear(
                hidden,
                head.linear.weight,
                call.target,
                index,
                linear_bias=head.bias,
                logit_scale=head.logit_scale,
                softcap=head.softcap,
                record=record,
            )

    def _with_rowless(self, call: Call, rowless: Tensor) -> Tensor:
        """The tokens at ``rowless`` train on their labels alone."""
        criterion, reduction = self._criterion, self._criterion.reduction
        with assigned(criterion, reduction="none" if reduction == "none" else "sum"):
            soft = self._soft(call._replace(target=call.target.index_fill(0, rowless, IGNORED)))
        if self._head and self._hidden:
            logits = self._head.logits(self._hidden[-1][rowless]).float()
        else:
            logits = call.logits[rowless]
        weight = None if criterion.weight is None else criterion.weight.to(logits)
        plain = F.cross_entropy(
            logits,
            call.target[rowless],
            weight,
            reduction="none",
            label_smoothing=criterion.label_smoothing,
        ).to(soft.dtype)
        if reduction == "none":
            return soft.index_add(0, rowless, plain)
        if reduction == "sum":
            return soft + plain.sum()
        labels = call.target[call.target != IGNORED]
        return (soft + plain.sum()) / (len(labels) if weight is None else weight[labels].sum())


def _float32_loss(hidden: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Autocast makes the loss float32. A 16-bit sum over a batch would round, or overflow."""
    device = hidden.device.type
    if hidden.dtype.itemsize == 2 and not torch.is_autocast_enabled(device):
        return torch.autocast(device, hidden.dtype)
    return contextlib.nullcontext()
