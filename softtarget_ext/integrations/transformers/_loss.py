"""Takes the place of the ``F.cross_entropy`` that a model calls on its labels.

Models differ in how they shift labels, divide the loss and add other terms to it, and many have no
hook for their loss. So the labels go in as a tensor subclass, which catches that one call and
leaves the rest to the model's own code.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import get_default_nowrap_functions

from ... import _compat
from ..._data.refresh import in_evaluation_mode
from ..._module.loss import SoftTargetLoss
from ._numbering import NO_ROW, PROBABILITIES, ROWS, keeping_random_state, label_key, without
from ._tasks import IGNORED, base_model, output_head

_FACTORS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_CAPS = ("final_logit_softcapping", "logits_soft_cap")
# Far enough from zero for any cap to show, which a new model's own logits are not.
_PROBE_RANGE = 100.0


class LossArguments(NamedTuple):
    """The arguments of a call of ``F.cross_entropy``, with one row for each label."""

    logits: Tensor  # [rows, classes], or a placeholder if the output layer was left out
    target: Tensor  # [rows], or probabilities [rows, classes]
    samples: Tensor  # [rows]: each label's row of the table, or NO_ROW
    weight: Tensor | None
    reduction: str
    label_smoothing: float

    def cross_entropy(self) -> Tensor:
        options: dict[str, Any] = without(self._asdict(), "logits", "target", "samples")
        return F.cross_entropy(self.logits, self.target, **options)


class OutputLayer(NamedTuple):
    """A language model's last linear layer, and what the model does to its output."""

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


class BatchLoss:
    """The criterion's loss of one training batch. With a ``layer``, the logits are never made.

    Attributes:
        value: The criterion's loss, before the model scales it or adds to it.
    """

    value: Tensor

    def __init__(
        self, criterion: SoftTargetLoss, layer: OutputLayer | None, reduction: str | None = None
    ) -> None:
        self._criterion, self._layer, self._reduction = criterion, layer, reduction
        self._hidden: list[Tensor] = []
        self._is_recorded = False

    def run(self, forward: Callable[[dict[str, Any]], Any], batch: Mapping[str, Any]) -> Any:
        """``forward(inputs)``, with the criterion in place of its cross-entropy."""
        with self._layer.left_out() if self._layer else contextlib.nullcontext([]) as self._hidden:
            return run_intercepted(forward, batch, self._answer)

    def _answer(self, call: LossArguments) -> Tensor:
        options: dict[str, Any] = {"reduction": self._reduction or call.reduction}
        if call.weight is not None:
            options["weight"] = call.weight
        if call.label_smoothing:
            options["label_smoothing"] = call.label_smoothing
        with assigned(self._criterion, **options):
            # Under left padding, a model predicts an item's first token from the padding.
            if call.target.dim() == 1 and (call.target[call.samples == NO_ROW] != IGNORED).any():
                self.value = self._partly_soft(call)
            else:
                self.value = self._soft(call)
        return self.value

    def _soft(self, call: LossArguments) -> Tensor:
        # A second pass over a batch is no second visit.
        record, self._is_recorded = not self._is_recorded, True
        index = call.samples.clamp(min=0)
        if not (self._layer and self._hidden):
            loss: Tensor = self._criterion(call.logits, call.target, index, record=record)
            return loss
        layer, hidden = self._layer, self._hidden[-1]
        with _float32_loss(hidden):
            return self._criterion.linear(
                hidden,
                layer.linear.weight,
                call.target,
                index,
                linear_bias=layer.bias,
                logit_scale=layer.logit_scale,
                softcap=layer.softcap,
                record=record,
            )

    def _partly_soft(self, call: LossArguments) -> Tensor:
        """Tokens that have no row in the table train on their labels alone."""
        criterion, reduction = self._criterion, self._criterion.reduction
        labels = call.target[call.target != IGNORED]
        at = ((call.target != IGNORED) & (call.samples == NO_ROW)).nonzero()[:, 0]
        with assigned(criterion, reduction="none" if reduction == "none" else "sum"):
            soft = self._soft(call._replace(target=call.target.index_fill(0, at, IGNORED)))
        if self._layer and self._hidden:
            logits = self._layer.logits(self._hidden[-1][at]).float()
        else:
            logits = call.logits[at]
        weight = None if criterion.weight is None else criterion.weight.to(logits)
        own = LossArguments(logits, call.target[at], at, weight, "none", criterion.label_smoothing)
        hard = own.cross_entropy().to(soft.dtype)
        if reduction == "none":
            return soft.index_add(0, at, hard)
        if reduction == "sum":
            return soft + hard.sum()
        return (soft + hard.sum()) / (len(labels) if weight is None else weight[labels].sum())


def run_intercepted(
    run: Callable[[dict[str, Any]], Any],
    batch: Mapping[str, Any],
    replacement: Callable[[LossArguments], Tensor],
) -> Any:
    """``run(inputs)``, with ``replacement`` for each cross-entropy of the batch's labels."""
    key = label_key(batch)
    calls = 0

    @_compat.never_compiled
    def cross_entropy(
        input: Tensor,
        target: Tensor,
        *,
        weight: Tensor | None,
        ignore_index: int,
        reduction: str,
        label_smoothing: float,
        **_deprecated: Any,
    ) -> Tensor:
        nonlocal calls
        calls += 1
        labels = target.flatten()
        index = _rows_of(labels, batch[key], batch[ROWS])
        if ignore_index != IGNORED:
            labels = labels.masked_fill(labels == ignore_index, IGNORED)
        if PROBABILITIES in batch:
            labels = as_rows(batch[PROBABILITIES]).to(labels.device)
        loss = replacement(
            LossArguments(as_rows(input), labels, index, weight, reduction, label_smoothing)
        )
        # A copy, since models add to their loss in place.
        return loss.view(target.shape).clone() if loss.dim() else loss.clone()

    result = run(without(batch, ROWS, PROBABILITIES) | {key: _watch(batch[key], cross_entropy)})
    if not calls:
        raise RuntimeError(
            "SoftTarget takes the place of the F.cross_entropy of the batch's labels, but neither "
            "the model nor compute_loss called it. Turn off any other fused loss: for Liger, pass "
            "liger_kernel_config={'fused_linear_cross_entropy': False}. Under SFTTrainer, a class "
            "with its own compute_loss must come before SoftTargetMixin"
        )
    return result


def run_without_loss(model: nn.Module, batch: Mapping[str, Any]) -> tuple[Any, list[LossArguments]]:
    """The model's outputs, with zero for each cross-entropy, and the arguments of those calls."""
    calls: list[LossArguments] = []

    def note(call: LossArguments) -> Tensor:
        calls.append(call)
        return call.logits.new_zeros(call.target.shape if call.reduction == "none" else ())

    return run_intercepted(lambda inputs: model(**inputs), batch, note), calls


def find_output_layer(model: nn.Module, batch: Mapping[str, Any]) -> OutputLayer | None:
    """The last layer, if a trial on ``batch`` shows that the loss sees just its logits.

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

    def trial() -> tuple[Any, list[LossArguments]]:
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
    for layer in _candidates(base_model(model), linear):
        expected = layer.finish(output).flatten(0, -2)
        if expected.shape == logits.shape and torch.allclose(logits.float(), expected, 1e-5, 1e-5):
            return layer
    return None


def as_rows(scores: Tensor) -> Tensor:
    """``[batch, classes, ...]`` as ``[rows, classes]``."""
    return scores.movedim(1, -1).flatten(0, -2) if scores.dim() > 2 else scores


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


class _WatchedLabels(Tensor):
    """Labels, and any integer tensor that is made from them."""

    cross_entropy: Callable[..., Tensor]

    @classmethod
    @_compat.never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        watched: list[_WatchedLabels] = []

        def unwrap(value: Any) -> Any:
            if not isinstance(value, _WatchedLabels):
                return value
            watched.append(value)
            return value.as_subclass(Tensor)

        args, named = _compat.tree_map(unwrap, (args, kwargs or {}))
        if func is F.cross_entropy:
            return watched[0].cross_entropy(*args, **named)
        result = func(*args, **named)
        is_labels = type(result) is Tensor and result.dtype in (torch.int64, torch.int32)
        if not is_labels or func in get_default_nowrap_functions():
            return result
        return _watch(result, watched[0].cross_entropy)


def _watch(labels: Tensor, cross_entropy: Callable[..., Tensor]) -> Tensor:
    watched = labels.as_subclass(_WatchedLabels)
    watched.cross_entropy = cross_entropy
    return watched


def _rows_of(target: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    """The row of each entry of ``target``, which a model has made from ``labels``.

    However it pads and flattens them, the labelled ones keep their order. A causal model also
    drops the first column.
    """
    is_labelled = target != IGNORED
    found = target[is_labelled].long()
    for first in range(min(labels.dim(), 2)):
        kept, kept_rows = (tensor[..., first:].to(target.device) for tensor in (labels, rows))
        if torch.equal(kept[kept != IGNORED].long(), found):
            index = torch.full_like(target, NO_ROW, dtype=torch.int64)
            return index.masked_scatter_(is_labelled, kept_rows[kept != IGNORED])
    raise ValueError(
        f"the loss is taken over {len(found)} labels that are neither the batch's labels nor "
        "those shifted by one, so SoftTarget cannot tell which row of its table each belongs to"
    )


def _float32_loss(hidden: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Autocast makes the loss float32. A 16-bit sum over a batch would round, or overflow."""
    device = hidden.device.type
    if hidden.dtype.itemsize == 2 and not torch.is_autocast_enabled(device):
        return torch.autocast(device, hidden.dtype)
    return contextlib.nullcontext()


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


def _candidates(model: Any, linear: nn.Linear) -> Iterator[OutputLayer]:
    """What the settings suggest. One name is a factor in one model, and a divisor in another."""
    config = model.config.get_text_config(decoder=True)

    def numbers(names: tuple[str, ...]) -> list[float]:
        values = (getattr(config, name, None) for name in names)
        return [float(value) for value in values if isinstance(value, int | float) and value > 0]

    scales = [1.0, *(factor**power for factor in numbers(_FACTORS) for power in (1, -1))]
    bias = getattr(model, "final_logits_bias", None)
    for scale, cap in itertools.product(scales, [None, *numbers(_CAPS)]):
        yield OutputLayer(linear, bias, scale, cap)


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
