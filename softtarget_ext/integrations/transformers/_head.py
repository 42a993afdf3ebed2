"""Leaves a language model's output layer out of its forward pass, for the criterion to run it.

That is right only if nothing but the loss looks at the logits. A trial shows whether the model
does. At every step, hooks are looked for, and a placeholder shows what is done to the logits.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ... import _compat
from ..._data.refresh import in_evaluation_mode
from ._labels import Interception, LossArguments
from ._numbering import keeping_random_state
from ._tasks import base_model, output_head

_FACTORS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_CAPS = ("final_logit_softcapping", "logits_soft_cap")
# Far enough from zero for any cap to show, which a new model's own logits are not.
_TRIAL_RANGE = 100.0
_PLACEHOLDER_POSITIONS = 2
_SMALL_BUFFER = 2**20  # elements
# Their hooks move weights and activations, and read no values.
_BLIND_HOOKS = ("torch.distributed.", "deepspeed.", "trl.models.activation_offloading")


class HeadOperands(NamedTuple):
    """What the criterion's ``linear`` takes in place of logits."""

    hidden: Tensor  # [rows, hidden]
    weight: Tensor
    bias: Tensor | None
    logit_scale: float = 1.0
    softcap: float | None = None
    expected: Tensor | None = None  # what those make of the layer's placeholder, if it gave one

    def logits(self, hidden: Tensor) -> Tensor:
        return _finish(F.linear(hidden, self.weight, self.bias), self.logit_scale, self.softcap)


class OutputLayer:
    """A model's last linear layer, and what the model does to its output."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tried: tuple[Any, ...] | None = None
        self._trial_obstacle = ""
        self._transform: tuple[float, float | None] = 1.0, None  # the scale and the cap
        self._stand_in: Callable[[Tensor], Tensor] | None = None

    def obstacle(self, batch: Mapping[str, Any], wrapped: nn.Module | None = None) -> str:
        """Why a pass of the ``wrapped`` model over ``batch`` needs the layer; empty if it does not.

        Under FSDP and ZeRO 3 a trial is a collective, so no hook decides whether there is one.
        """
        base, self._linear = base_model(self._model), _active_linear(output_head(self._model))
        if not _is_plain(self._linear):
            return f"the output layer is a {type(self._linear).__name__}, and no plain nn.Linear"
        hooks = hooks_on_logits(self._model, wrapped or self._model)
        facts = self._linear, base.forward, getattr(base, "loss_function", None), _transforms(base)
        if facts != self._tried:
            with _suspended(hooks):
                self._trial_obstacle, self._tried = self._trial(batch), facts
        return f"a hook on {hooks[0].place} may read them" if hooks else self._trial_obstacle

    @contextlib.contextmanager
    def left_out(self) -> Iterator[list[HeadOperands]]:
        """In this block the layer computes nothing. Yields the operands of its calls."""
        calls: list[HeadOperands] = []

        def stand_in(input: Tensor) -> Tensor:
            linear = self._linear
            # FSDP frees the memory itself of a layer that it shards apart from the rest.
            placeholder, hidden, weight, bias = _LeftOut.apply(
                isinstance(linear, FSDPModule), input, linear.weight, linear.bias
            )
            if (added := self._added_bias) is not None:
                bias = added.to(weight) if bias is None else bias + added.to(bias)
            expected = self._finished(placeholder.detach())
            calls.append(
                HeadOperands(hidden.flatten(0, -2), weight, bias, *self._transform, expected)
            )
            return placeholder  # type: ignore[no-any-return]

        with self._standing_in(stand_in):
            yield calls

    @property
    def _added_bias(self) -> Tensor | None:
        bias: Tensor | None = getattr(base_model(self._model), "final_logits_bias", None)
        return None if bias is None else bias.flatten()

    def _finished(self, output: Tensor) -> Tensor:
        """``[rows, classes]``: a copy of the layer's output, as the loss should get it."""
        added = self._added_bias
        output = output + (0 if added is None else added.to(output.device))
        return _finish(output, *self._transform).flatten(0, -2)

    @contextlib.contextmanager
    def _standing_in(self, stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
        self._stand_in = stand_in
        try:
            with _forward_replaced(self._linear, self._forward):
                yield
        finally:
            self._stand_in = None

    @_compat.never_compiled
    def _forward(self, input: Tensor) -> Tensor:
        if self._stand_in is None:  # a compiled graph has kept this method
            return nn.Linear.forward(self._linear, input)
        return self._stand_in(input)

    def _trial(self, batch: Mapping[str, Any]) -> str:
        """The obstacle, if the loss sees anything but the layer's output, scaled and capped.

        That output is replaced by a placeholder, so the trial needs no memory for logits.
        """
        model, base = getattr(self._model, "_orig_mod", self._model), base_model(self._model)
        outputs: list[Tensor] = []
        rows: list[int] = []
        calls: list[LossArguments] = []
        losses: list[Tensor] = []

        def known_values(input: Tensor) -> Tensor:
            weight = self._linear.weight
            if type(weight) not in (nn.Parameter, Tensor) or weight.dim() != 2:
                raise ValueError(f"the output layer's weight is a {type(weight).__name__}")
            torch.set_grad_enabled(True)  # from here on, to see what else reaches the loss
            outputs.append(_placeholder(input, len(weight)).requires_grad_())
            rows.append(input.shape[:-1].numel())
            return outputs[-1].clone().as_subclass(_TrialLogits)

        def note(call: LossArguments) -> Tensor:
            calls.append(call._replace(logits=call.logits.as_subclass(Tensor)))
            return calls[-1].logits.new_zeros(call.target.shape if call.reduction == "none" else ())

        # Inside the model's hooks, so that FSDP and DeepSpeed see a pass that ends, with no
        # gradient. A fault of another kind will come again.
        def guarded(*args: Any, forward: Any = model.forward, **kwargs: Any) -> None:
            with contextlib.suppress(Exception):
                result = forward(*args, **kwargs)
                losses.append(result["loss"] if isinstance(result, Mapping) else result[0])
            torch.set_grad_enabled(False)

        def run() -> None:
            base.training = True  # for any term that it adds only in training
            copies = {k: v.clone() if isinstance(v, Tensor) else v for k, v in batch.items()}
            with contextlib.suppress(RuntimeError):  # the pass has not reached its loss
                Interception(copies, note).run(lambda inputs: model(**inputs))

        with (
            keeping_random_state(self._linear.weight.device),
            _keeping_buffers(model),
            torch.compiler.set_stance("force_eager"),
            self._standing_in(known_values),
            _forward_replaced(model, guarded),
        ):
            in_evaluation_mode(model, run)
        unknown = "the model does more with them than to scale and cap them for its loss"
        if not (losses and len(calls) == 1 and rows == [len(calls[0].target)]):
            return unknown
        output, logits = outputs[0], calls[0].logits
        if _leaves(logits) != {id(output)} or id(output) in _leaves(losses[0]):
            return unknown  # a learned scale, or a penalty on the logits
        attributes = (value for module in model.modules() for value in vars(module).values())
        if any(isinstance(value, _TrialLogits) for value in attributes):
            return unknown
        for self._transform in _transforms(base):
            if _is_close(logits, self._finished(output)):
                return ""
        return unknown


class Hook(NamedTuple):
    place: str
    table: dict[int, Any]
    key: int


def hooks_on_logits(model: nn.Module, wrapped: nn.Module) -> list[Hook]:
    """The hooks that would be handed the logits, or whatever stood in for them."""
    head = _active_linear(output_head(model))
    path = next((name for name, module in wrapped.named_modules() if module is head), "")
    tables = {"every module": _compat.hook_tables(None, with_inputs=True)}
    for name in itertools.accumulate(path.split("."), "{}.{}".format, initial=""):
        module = wrapped.get_submodule(name[1:])
        tables[name[1:] or "the model"] = _compat.hook_tables(module, with_inputs=False)
        for child_name, child in module.named_children():  # such as a cap, or a loss
            if not (child is head or isinstance(child, nn.Embedding) or any(child.children())):
                tables[f"{name}.{child_name}"[1:]] = _compat.hook_tables(child, with_inputs=True)
    return [
        Hook(place, table, key)
        for place, found in tables.items()
        for table in found
        for key, hook in table.items()
        if not str(getattr(hook, "__module__", "")).startswith(_BLIND_HOOKS)
    ]


def leaving_out(layer: OutputLayer | None) -> contextlib.AbstractContextManager[list[HeadOperands]]:
    return contextlib.nullcontext([]) if layer is None else layer.left_out()


def check_placeholder(logits: Tensor, head: HeadOperands) -> None:
    if head.expected is None or not _is_close(logits, head.expected):
        raise RuntimeError(
            "the model now does something else to its logits than it did in the first step, which "
            "the fused head cannot follow. To keep the logits whole, put any hook on its output "
            "layer, such as model.get_output_embeddings().register_forward_hook(lambda *_: None)"
        )


def through_placeholder(loss: Tensor, placeholder: Tensor) -> Tensor:
    """``loss``, whose backward pass visits the layer's output, where sharding has its hooks."""
    result: Tensor = _Visit.apply(loss, placeholder)
    return result


class _LeftOut(torch.autograd.Function):
    """Gives a placeholder for the output, and operands that outlive the layer's call.

    Their gradients pass through here, between the hooks on the layer's output and on its input.
    """

    @staticmethod
    def forward(ctx: Any, copies: bool, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        kept = [None if each is None else each.to(each, copy=copies) for each in (weight, bias)]
        operands = [None if each is None else each.detach() for each in (input, *kept)]
        frozen = zip(operands, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*(x for x, needed in frozen if x is not None and not needed))
        return _placeholder(input, len(weight)), *operands

    @staticmethod
    def backward(ctx: Any, _placeholder: Any, *gradients: Tensor | None) -> Any:
        return None, *gradients


class _Visit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, placeholder: Tensor) -> Tensor:
        ctx.zeros = torch.zeros_like(placeholder)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        return upstream, ctx.zeros


class _TrialLogits(Tensor):
    """Stops the trial where code reads the values, as for a metric, and autograd would not show."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if func in (Tensor.detach, Tensor.view_as):  # as backward hooks are attached
            return result
        parts = result if isinstance(result, tuple) else [result]
        plain = [part.as_subclass(Tensor) for part in parts if isinstance(part, cls)]
        if func in (Tensor.item, Tensor.tolist) or any(part.grad_fn is None for part in plain):
            raise ValueError("the model reads its logits")
        return result


def _placeholder(input: Tensor, classes: int) -> Tensor:
    """The first few positions' logits. Each row differs, so that it shows if they are moved."""
    shape = *input.shape[:-2], min(input.shape[-2], _PLACEHOLDER_POSITIONS)
    values = torch.linspace(-_TRIAL_RANGE, _TRIAL_RANGE, classes, device=input.device)
    values[0] = torch.nan  # so that no other use of them can pass unnoticed
    factors = torch.linspace(1, 0.01, math.prod(shape), device=input.device)
    return factors.view(*shape, 1) * values


def _is_close(logits: Tensor, expected: Tensor) -> bool:
    is_same_shape = logits.shape == expected.shape
    return is_same_shape and logits.float().allclose(expected.to(logits.device), 1e-5, 1e-5, True)


@contextlib.contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    """A model may count or average something in every pass."""
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.numel() <= _SMALL_BUFFER and not buffer.is_meta
    ]
    try:
        yield
    finally:
        for module, name, buffer, copy in saved:
            setattr(module, name, buffer if buffer.equal(copy) else buffer.detach().copy_(copy))


@contextlib.contextmanager
def _forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@contextlib.contextmanager
def _suspended(hooks: list[Hook]) -> Iterator[None]:
    functions = [hook.table[hook.key] for hook in hooks]
    try:
        for hook in hooks:
            hook.table[hook.key] = lambda *_: None
        yield
    finally:
        for hook, function in zip(hooks, functions, strict=True):
            hook.table[hook.key] = function


def _active_linear(head: Any) -> Any:
    """Inside the wrapper of PEFT's ``modules_to_save``, the copy that trains."""
    copies = dict(getattr(head, "modules_to_save", {}))
    if copies and not head.disable_adapters and len(head.active_adapters) == 1:
        return copies.get(head.active_adapters[0], head)
    return head


def _is_plain(linear: Any) -> bool:
    """No adapter, quantisation or offloading."""
    return (
        isinstance(linear, nn.Linear)
        and type(linear).forward is nn.Linear.forward
        and "forward" not in vars(linear)
    )


def _transforms(model: Any) -> list[tuple[float, float | None]]:
    """What the settings suggest. One name is a factor in one model, and a divisor in another."""
    config = model.config.get_text_config(decoder=True)

    def numbers(names: tuple[str, ...]) -> list[float]:
        values = (getattr(config, name, None) for name in names)
        return [float(value) for value in values if isinstance(value, int | float) and value > 0]

    scales = [1.0, *(factor**power for factor in numbers(_FACTORS) for power in (1, -1))]
    return list(itertools.product(scales, [None, *numbers(_CAPS)]))


def _finish(output: Tensor, scale: float, softcap: float | None) -> Tensor:
    logits = output if scale == 1 else output * scale
    return logits if softcap is None else softcap * (logits / softcap).tanh()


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
