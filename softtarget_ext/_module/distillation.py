"""The loss that trains a student on a teacher's stored draws."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_is_tensor, check_totals, check_weight
from .._operands import Rule
from .._ops.distillation import distillation_loss, to_teacher_rows
from .._ops.inputs import result_dtype, row_shape, to_batch, to_weight
from .._ops.linear import distillation_linear_loss, to_head, to_labels
from .._ops.loss import plain_cross_entropy, shaped_as_rows
from .._options import Rates, checked_temperature, make_options, moved
from .loss import option_attribute, rate_attribute

_PICKLE_KEY = "_softtarget"
_OPTIONS = ("ignore_index", "reduction", "label_smoothing", "backend")


class DistillationLoss(nn.Module):
    """Cross-entropy against each row's label and a few classes drawn from a teacher's prediction.

    With ``q`` the share of each class among a row's draws and ``T`` the temperature::

        (1 - gamma) * cross_entropy(z, y) + gamma * T**2 * cross_entropy(z / T, q)

    It holds no state, and computes the same in evaluation mode.

    Args:
        gamma: The teacher's share of the loss; the label has the rest.
        temperature: The one that :func:`~softtarget_ext.functional.draw_classes` was given.
        weight, ignore_index, reduction: As in ``nn.CrossEntropyLoss``.
        label_smoothing: Acts on the label alone.
        backend: ``"auto"``, ``"cuda"``, ``"triton"``, ``"cpu"`` or ``"torch"``.
    """

    gamma: float = rate_attribute("gamma")
    ignore_index: int = option_attribute("ignore_index")
    reduction: str = option_attribute("reduction")
    label_smoothing: float = option_attribute("label_smoothing")
    backend: str = option_attribute("backend")
    temperature: float
    weight: Tensor | None

    def __init__(
        self,
        *,
        gamma: float = 0.5,
        temperature: float = 1.0,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self._set_up(
            gamma,
            torch.get_default_device(),
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            backend=backend,
        )
        self.temperature = temperature
        self.register_buffer("weight", None)
        self.weight = weight

    def _set_up(self, gamma: float, device: torch.device, **options: Any) -> None:
        self._options = make_options(burn_in=0, **options)
        self._rates = Rates(beta=1.0, gamma=gamma, device=device)

    def forward(
        self, input: Tensor, target: Tensor, drawn: Tensor | None, *, totals: Tensor | None = None
    ) -> Tensor:
        """The loss of a batch.

        Args:
            input: Logits of shape ``[C]``, ``[B, C]`` or ``[B, C, d1, ...]``.
            target: Integer labels, one for each row, or probabilities shaped as ``input``.
            drawn: The teacher's classes, ``[*rows, draws]`` of any integer type. A row of -1 trains
                on its label alone, as every row does with None.
            totals: Five running sums to add this batch's metrics to, as for ``SoftTargetLoss``.
        """
        check_is_tensor("input", input)
        check_is_tensor("target", target)
        if totals is not None:
            check_totals(totals, input.device)
        shape = row_shape(input)
        if input.is_meta:
            return plain_cross_entropy(input, target, self.weight, self._options)
        positions = torch.arange(math.prod(shape), device=input.device)
        batch = to_batch(input, target, positions.view(shape))
        assert batch.target is not None
        rows = to_teacher_rows(drawn, batch.target, shape, batch.logits.shape[1], self.ignore_index)
        temperature = 1.0 if drawn is None else self.temperature
        dtype = result_dtype(input, target)
        loss = distillation_loss(batch, rows, self._rule_for(input), temperature, dtype, totals)
        return shaped_as_rows(loss, input)

    def linear(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        drawn: Tensor | None,
        *,
        linear_bias: Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        totals: Tensor | None = None,
    ) -> Tensor:
        """The loss of a linear head's logits, which never exist whole.

        It equals a call on ``z = logit_scale * F.linear(input, linear_weight, linear_bias)``, or
        with a soft cap on ``softcap * tanh(z / softcap)``.

        Args:
            input: Hidden states, ``[..., hidden]``.
            linear_weight, linear_bias: ``[num_classes, hidden]`` and ``[num_classes]``.
            target, drawn: Integer labels ``[...]``, and the teacher's classes ``[..., draws]``.
            totals: As for a call of the loss.
        """
        head = to_head(input, linear_weight, linear_bias, logit_scale, softcap, classes=None)
        if totals is not None:
            check_totals(totals, input.device)
        labels, shape = to_labels(target, input), tuple(input.shape[:-1])
        rows = to_teacher_rows(drawn, labels, shape, linear_weight.shape[0], self.ignore_index)
        temperature = 1.0 if drawn is None else self.temperature
        rule = self._rule_for(input)
        loss = distillation_linear_loss(head, labels, rows, rule, temperature, totals)
        return loss.view(shape) if self.reduction == "none" else loss

    def _rule_for(self, input: Tensor) -> Rule:
        """``gamma`` and the class weights follow the input to its device."""
        device, weight = input.device, self.weight
        if input.is_meta:  # nothing would bring the values back
            rates = input.new_empty(2, dtype=torch.float32)
            return Rule(rates, to_weight(weight, input), self._options)
        if device != self._rates.device:
            self._rates.move_to(device)
        if weight is not None and weight.device != device:
            weight = self._buffers["weight"] = moved(weight, device)
        return Rule(self._rates.tensor, to_weight(weight, input), self._options)

    # The conventions of nn.Module.

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, temperature={self.temperature}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "temperature":
            value = checked_temperature(value)
        elif name == "weight" and value is not None:
            check_is_tensor("weight", value)
            check_weight(value, value.numel())  # only a call shows the number of classes
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DistillationLoss":
        # Take the device from .to(), .cuda() and the like, and never the type.
        self._rates.move_to(fn(self._rates.tensor.new_empty(0)).device)
        nn.Module._apply(self, fn, recurse)
        return self

    def _replicate_for_data_parallel(self) -> "DistillationLoss":
        """Each replica moves a ``gamma`` of its own, on a thread of its own."""
        replica: DistillationLoss = nn.Module._replicate_for_data_parallel(self)
        replica._rates = copy.copy(self._rates)
        return replica

    # A pickle holds plain data, and so does not name the private classes.

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        del state["_options"], state["_rates"]
        state["_buffers"] = dict(
            self._buffers
        )  # so that a shallow copy has its own weight to assign
        # torch.load's map_location applies to a tensor, and not to a device.
        plain = {name: getattr(self, name) for name in ("gamma", *_OPTIONS)}
        return state | {_PICKLE_KEY: plain | {"like": self._rates.tensor.new_empty(0)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        plain = dict(state.pop(_PICKLE_KEY))
        nn.Module.__setstate__(self, state)
        self._set_up(device=plain.pop("like").device, **plain)
