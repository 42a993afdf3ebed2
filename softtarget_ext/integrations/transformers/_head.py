"""Leaves a language model's head to ``criterion.linear``, where that gives the same loss."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._data.refresh import in_evaluation_mode
from ._interception import Call, run_without_loss
from ._isolation import keeping_random_state
from ._tasks import base_model, output_head

_FACTORS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_CAPS = ("final_logit_softcapping", "logits_soft_cap")
# Far enough from zero for any cap to show, which a new model's own logits are not.
_PROBE_RANGE = 100.0


class Head(NamedTuple):
    """A linear layer, and what the model does to its output."""

    linear: nn.Linear
    added_bias: Tensor | None
    logit_scale: float
    softcap: float | None

    @property
    def bias(self) -> Tensor | None:
        own: Tensor | None = self.linear.bias
        if self.added_bias is None:
            return own
        added = self.added_bias.flatten().to(self.linear.weight)
        return added if own is None else own + added

    def logits(self, hidden: Tensor) -> Tensor:
        return self.finish(F.linear(hidden, self.linear.weight, self.linear.bias))

    def finish(self, output: Tensor) -> Tensor:
        """The logits, from the layer's output."""
        if self.added_bias is not None:
            output = output + self.added_bias.to(output.device)
        logits = output * self.logit_scale
        return logits if self.softcap is None else self.softcap * (logits / self.softcap).tanh()

    def left_out(self) -> contextlib.AbstractContextManager[list[Tensor]]:
        """In this block the layer computes nothing. Yields its inputs, as ``[rows, hidden]``."""
        # NaN, so that no other use of the logits can pass unnoticed.
        return _standing_in(self.linear, lambda x, shape: x.new_full(shape, torch.nan))


def find_head(model: nn.Module, batch: Mapping[str, Any]) -> Head | None:
    """The head of ``model``, if a trial on ``batch`` shows that its loss sees just those logits.

    The layer's output is replaced by known values for one position, so the trial needs no
    memory for logits.
    """
    linear = output_head(model)
    if not _is_plain(linear):
        return None
    outputs: list[Tensor] = []

    def known_values(hidden: Tensor, shape: tuple[int, ...]) -> Tensor:
        torch.set_grad_enabled(True)  # from here on, to see what else reaches the loss
        values = torch.linspace(-_PROBE_RANGE, _PROBE_RANGE, shape[-1], device=hidden.device)
        outputs.append(values.expand(shape).clone().requires_grad_())
        return outputs[-1].clone()

    def trial() -> tuple[Any, list[Call]]:
        base_model(model).training = True  # for any term that it adds only in training
        return run_without_loss(model, batch)

    with keeping_random_state(linear.weight.device), _standing_in(linear, known_values) as inputs:
        try:
            result, calls = in_evaluation_mode(model, trial)
        except (RuntimeError, ValueError, IndexError):
            # The model needs every position's logits. A fault of another kind will come again.
            return None
    if len(inputs) != 1 or len(calls) != 1 or len(inputs[0]) != len(calls[0].target):
        return None
    output, logits = outputs[0], calls[0].logits
    loss = result["loss"] if isinstance(result, Mapping) else result[0]
    if _leaves(logits) != {id(output)} or id(output) in _leaves(loss):
        return None  # a learned scale, or a penalty on the logits
    for head in _candidates(base_model(model), linear):
        expected = head.finish(output).flatten(0, -2)
        if expected.shape == logits.shape and torch.allclose(logits.float(), expected, 1e-5, 1e-5):
            return head
    return None


def _is_plain(linear: Any) -> bool:
    """No adapter, quantisation, sharding, offloading or hook."""
    return (
        type(linear) is nn.Linear
        and type(linear.weight) is nn.Parameter
        and "forward" not in vars(linear)
        and not (linear._forward_hooks or linear._forward_pre_hooks)
        and not (linear._backward_hooks or linear._backward_pre_hooks)
    )


@contextlib.contextmanager
def _standing_in(
    linear: nn.Linear, make: Callable[[Tensor, tuple[int, ...]], Tensor]
) -> Iterator[list[Tensor]]:
    inputs: list[Tensor] = []

    def forward(input: Tensor) -> Tensor:
        inputs.append(input.flatten(0, -2))
        return make(input, (*input.shape[:-2], 1, linear.out_features))

    vars(linear)["forward"] = forward
    try:
        yield inputs
    finally:
        del vars(linear)["forward"]


def _candidates(model: Any, linear: nn.Linear) -> Iterator[Head]:
    """What the settings suggest. One name is a factor in one model, and a divisor in another."""
    config = model.config.get_text_config(decoder=True)

    def numbers(names: tuple[str, ...]) -> list[float]:
        values = (getattr(config, name, None) for name in names)
        return [float(value) for value in values if isinstance(value, int | float) and value > 0]

    scales = [1.0, *(factor**power for factor in numbers(_FACTORS) for power in (1, -1))]
    bias = getattr(model, "final_logits_bias", None)
    for scale, cap in itertools.product(scales, [None, *numbers(_CAPS)]):
        yield Head(linear, bias, scale, cap)


def _leaves(tensor: Tensor) -> set[int]:
    """The ``id`` of each tensor that a gradient of ``tensor`` would reach."""
    seen: set[Any] = set()
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(child for child, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
