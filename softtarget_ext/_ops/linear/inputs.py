"""The operands of the fused head: checked, and flattened to rows."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._checks import check_is_tensor, check_not_freed
from ..inputs import Index, flatten, to_int64, to_samples

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Head(NamedTuple):
    """``softcap * tanh(logit_scale * (input @ weight.T + bias) / softcap)``, not yet computed."""

    input: Tensor  # [rows, hidden]
    weight: Tensor  # [classes, hidden]
    bias: Tensor | None  # [classes]
    logit_scale: float
    softcap: float | None
    dtype: torch.dtype  # of the products, which autocast may make narrower than the operands


class HeadBatch(NamedTuple):
    """A ``Batch`` with a head in place of its logits."""

    head: Head
    target: Tensor  # int64 [rows]
    samples: Tensor  # int64 [rows]


def to_head(input: Tensor, weight: Tensor, bias: Tensor | None, scale: Any, softcap: Any) -> Head:
    tensors = {"input": input, "linear_weight": weight}
    if bias is not None:
        tensors["linear_bias"] = bias
    for name, tensor in tensors.items():
        _check_operand(name, tensor, input)
    if weight.dim() != 2 or input.dim() == 0 or input.shape[-1] != weight.shape[1]:
        raise ValueError(
            "input must have shape [..., hidden] and linear_weight [num_classes, hidden], got "
            f"{list(input.shape)} and {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear_bias must have shape [{len(weight)}], got {list(bias.shape)}")
    dtype = _product_dtype(input)
    for name, tensor in tensors.items():
        if _product_dtype(tensor) is not dtype:
            raise TypeError(f"{name} must have the input's type, {input.dtype}, got {tensor.dtype}")
    scale = _checked_number("logit_scale", scale)
    if softcap is not None and not (softcap := _checked_number("softcap", softcap)) > 0:
        raise ValueError(f"softcap must be positive or None, got {softcap}")
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    return Head(rows, weight, bias, scale, softcap, dtype)


def to_labels(target: Tensor, input: Tensor) -> Tensor:
    check_is_tensor("target", target)
    if target.is_floating_point():
        raise TypeError(
            f"linear() takes integer labels, got a {target.dtype} target. For probabilities, "
            "compute the logits and call the criterion"
        )
    return _one_for_each_row("target", to_int64("target", target, input.device), input)


def to_row_samples(index: Index, input: Tensor) -> Tensor:
    return _one_for_each_row("index", to_samples(index, input.device), input)


def whole_logits(head: Head, labels: Tensor, ignore_index: int) -> Tensor:
    """The logits in plain PyTorch. An ignored row's input may be anything, so it is zeroed."""
    input = head.input.where((labels != ignore_index)[:, None], 0)
    logits = F.linear(input, head.weight, head.bias)
    if head.logit_scale != 1:
        logits = logits * head.logit_scale
    return logits if head.softcap is None else head.softcap * torch.tanh(logits / head.softcap)


def _check_operand(name: str, tensor: Tensor, input: Tensor) -> None:
    check_is_tensor(name, tensor)
    if hasattr(tensor, "placements"):
        raise TypeError(
            f"{name} is a DTensor, and linear() does not take a sharded or vocabulary-parallel "
            "head. Under FSDP, call it inside the module's forward; otherwise pass full_tensor()"
        )
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {tensor.dtype}")
    if tensor.device != input.device:
        raise ValueError(
            f"{name} must be on the input's device, {input.device}, got {tensor.device}"
        )
    check_not_freed(name, tensor)


def _product_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which ``F.linear`` would use ``tensor``."""
    device = tensor.device.type
    if tensor.dtype is torch.float64 or tensor.is_meta or not torch.is_autocast_enabled(device):
        return tensor.dtype
    return torch.get_autocast_dtype(device)


def _checked_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not abs(float(value)) < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def _one_for_each_row(name: str, values: Tensor, input: Tensor) -> Tensor:
    if values.shape != input.shape[:-1]:
        raise ValueError(
            f"{name} must have one entry for each row of input {list(input.shape)}, "
            f"that is shape {list(input.shape[:-1])}, got {list(values.shape)}"
        )
    return flatten(values)
