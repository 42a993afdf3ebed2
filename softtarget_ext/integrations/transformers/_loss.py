"""The criterion's loss of one training batch, in place of each cross-entropy of its labels."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from ..._module.distillation import DistillationLoss
from ..._module.loss import SoftTargetLoss
from ..._ops.distillation import NO_TEACHER
from ._draws import DRAWS
from ._head import HeadOperands, OutputLayer, check_placeholder, leaving_out, through_placeholder
from ._labels import Interception, LossArguments, at_positions
from ._numbering import NO_ROW, ROWS, label_key
from ._tasks import IGNORED

Criterion = SoftTargetLoss | DistillationLoss


class BatchLoss:
    """``criterion_for`` is told the number of classes, which only the logits show for sure.

    Attributes:
        totals: The criterion's sums for the logs, on the logits' device.
        is_fused: Whether the criterion was given a head in place of logits.
    """

    def __init__(self, batch: Mapping[str, Any], criterion_for: Callable[[int], Criterion]) -> None:
        self._batch, self._criterion_for = batch, criterion_for
        self._heads: list[HeadOperands] = []
        self._visited: Tensor | None = None  # by position; the last is for labels with none
        self.totals: Tensor | None = None
        self.is_fused = False

    def run(self, forward: Callable[[dict[str, Any]], Any], layer: OutputLayer | None) -> Any:
        """``forward(inputs)``. With a ``layer``, the logits are never made."""
        with leaving_out(layer) as self._heads:
            return Interception(self._batch, self.loss).run(forward)

    def loss(self, call: LossArguments, head: HeadOperands | None = None) -> Tensor:
        """With a ``head``, ``call.logits`` is not read."""
        if head is None and self._heads:
            head = self._heads.pop()
            check_placeholder(call.logits, head)
            return through_placeholder(self.loss(call, head), call.logits)
        if head is None and not (torch.is_grad_enabled() and call.logits.requires_grad):
            # A metric of the user's, or the loss of a frozen model beside the one that trains.
            return call.cross_entropy()
        scores = call.logits if head is None else head
        criterion = self._criterion_for(call.logits.shape[1] if head is None else len(head.weight))
        self.is_fused = head is not None
        if self.totals is None:
            self.totals = torch.zeros(5, device=call.target.device)
        options: dict[str, Any] = {"reduction": call.reduction}
        if call.weight is not None:
            options["weight"] = call.weight
        if call.label_smoothing:
            options["label_smoothing"] = call.label_smoothing
        with assigned(criterion, **options):
            if isinstance(criterion, SoftTargetLoss):
                return self._with_table(criterion, scores, call.target, call.positions)
            drawn = at_positions(self._batch[DRAWS].flatten(0, -2), call.positions, NO_TEACHER)
            return _call(criterion, scores, call.target, drawn, totals=self.totals)

    def _with_table(
        self,
        criterion: SoftTargetLoss,
        scores: Tensor | HeadOperands,
        target: Tensor,
        positions: Tensor,
    ) -> Tensor:
        rows = at_positions(self._batch[ROWS].flatten(), positions, NO_ROW)
        index, is_repeat = rows.clamp(min=0), self._note_visits(positions)
        # Under left padding, a model predicts an item's first token from the padding.
        lacks_row = (rows == NO_ROW) & (target != IGNORED if target.dim() == 1 else False)
        is_new = ~is_repeat & (positions >= 0)
        has_new, has_repeats, has_unnumbered = (
            torch.stack([is_new, is_repeat, lacks_row]).any(1).tolist()
        )

        def soft(labels: Tensor, record: bool) -> Tensor:
            totals = self.totals if record else None
            return _call(criterion, scores, labels, index, record=record, totals=totals)

        if not (has_unnumbered or (has_new and has_repeats)):
            return soft(target, record=not has_repeats)
        reduction = criterion.reduction
        with assigned(criterion, reduction="none" if reduction == "none" else "sum"):
            loss = sum(
                soft(target.masked_fill(lacks_row | ~is_chosen, IGNORED), record)
                for is_chosen, record in [(is_new, True)] * has_new
                + [(is_repeat, False)] * has_repeats
            )
            if has_unnumbered:
                loss = loss + self._on_labels_alone(criterion, scores, target, lacks_row)
        assert isinstance(loss, Tensor)
        if reduction != "mean":
            return loss
        labels, weight = target[target != IGNORED], criterion.weight
        return loss / (len(labels) if weight is None else weight.to(loss)[labels].sum())

    def _note_visits(self, positions: Tensor) -> Tensor:
        """Which labels have been in the loss already. A second pass over one is no second visit."""
        if self._visited is None:
            count = self._batch[label_key(self._batch)].numel()
            self._visited = positions.new_zeros(count + 1, dtype=torch.bool)
        order = torch.arange(len(positions), device=positions.device)
        slots = positions.where(positions >= 0, len(self._visited) - 1)
        first = order.new_empty(len(self._visited))
        first.scatter_reduce_(0, slots, order, "amin", include_self=False)
        is_repeat = self._visited[slots] | (first[slots] != order)
        self._visited[slots] = True
        return is_repeat & (positions >= 0)

    def _on_labels_alone(
        self, like: SoftTargetLoss, scores: Tensor | HeadOperands, target: Tensor, chosen: Tensor
    ) -> Tensor:
        """Plain cross-entropy of the ``chosen`` rows, with the options of ``like``."""
        plain = DistillationLoss(
            weight=like.weight, reduction=like.reduction, label_smoothing=like.label_smoothing
        )
        if isinstance(scores, Tensor):
            scores = scores[chosen]
        else:
            scores = scores._replace(hidden=scores.hidden[chosen])
        loss = _call(plain, scores, target[chosen], None, totals=self.totals)
        return loss.new_zeros(len(target)).masked_scatter(chosen, loss) if loss.dim() else loss


def _call(
    criterion: Any, scores: Tensor | HeadOperands, target: Tensor, third: Tensor | None, **more: Any
) -> Tensor:
    """``third`` is the index, or the draws."""
    if isinstance(scores, Tensor):
        return cast(Tensor, criterion(scores, target, third, **more))
    hidden, weight, bias, logit_scale, softcap, _ = scores
    more |= {"linear_bias": bias, "logit_scale": logit_scale, "softcap": softcap}
    with _float32_loss(hidden):
        return cast(Tensor, criterion.linear(hidden, weight, target, third, **more))


@contextlib.contextmanager
def assigned(owner: Any, **values: Any) -> Iterator[None]:
    """Give ``owner`` these attributes for the length of the block."""
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def _float32_loss(hidden: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Autocast makes the loss float32. A 16-bit sum over a batch would round, or overflow."""
    device = hidden.device.type
    if hidden.dtype.itemsize == 2 and not torch.is_autocast_enabled(device):
        return torch.autocast(device, hidden.dtype)
    return contextlib.nullcontext()
