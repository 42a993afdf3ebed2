"""The losses that are compared. Each is checked against the formula before it is timed."""

import functools
import importlib.util
from collections.abc import Callable

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn

from softtarget_ext import SoftTargetLoss, available_backends

from . import allocator
from .check import as_rows, check_step
from .criteria import BETA, GAMMA
from .step import Loss, Step
from .workload import Workload

# Compiled contenders get kernels of their own for every shape and type.
torch._dynamo.config.recompile_limit = 64
# They tune them here, and do not reuse a choice made while other processes shared the GPU.
torch._inductor.config.autotune_local_cache = False


def by_hand(logits: Tensor, labels: Tensor, index: Tensor, ema: Tensor) -> Tensor:
    """SoftTarget as a user would write it, with no schedule, options or care for repeats."""
    if logits.dim() > 2:
        logits, labels, index = as_rows(logits), labels.flatten(), index.flatten()
    log_p = logits.float().log_softmax(1)
    with torch.no_grad():
        average = BETA * ema[index] + (1 - BETA) * log_p.exp()
        ema[index] = average
        target = GAMMA * average + (1 - GAMMA) * F.one_hot(labels, logits.shape[1])
    return -(target * log_p).sum(1).mean()


def fused_backends(device: str) -> list[str]:
    """On a CPU, Triton runs only in its interpreter."""
    fused = ("cpu",) if device == "cpu" else ("cuda", "triton")
    return [name for name in available_backends(device) if name in fused]


def has_liger(device: str) -> bool:
    return device == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def plain_contenders(device: str) -> list[str]:
    """On a CPU, compiling cross-entropy for every shape would take longer than all the timing."""
    return ["plain", *["plain-compiled"] * (device == "cuda"), *["plain-liger"] * has_liger(device)]


@functools.cache
def checked_step(name: str, work: Workload, source: str = "memory") -> Step:
    """A step of the named contender.

    Its batches come from ``"memory"``, from a ``"loader"``, or from a loader under ``"track"``,
    where SoftTarget is called with no index.
    """
    is_plain = name.startswith("plain")
    criterion = work.criterion()
    loss = _make_loss(name, criterion)
    if source == "track" and not is_plain:
        loss, batches = _without_index(criterion), work.loaded_batches(criterion)
    else:
        batches = work.batches if source == "memory" else work.loaded_batches()
    if work.scale:
        loss = _scaled(loss, work.scale)
    logits = work.logits.clone() if name == "plain-liger" else work.logits  # it overwrites them
    step = Step(loss, logits.detach().requires_grad_(), batches)
    with work.autocast():
        check_step(step, work, criterion, gamma=0 if is_plain else GAMMA)
    if work.device == "cpu":
        allocator.reserve(logits.numel())
    return step


def _make_loss(name: str, criterion: SoftTargetLoss) -> Loss:
    if name == "plain-liger":
        from liger_kernel.transformers import LigerCrossEntropyLoss

        return _without_index(LigerCrossEntropyLoss())
    if name.startswith("plain"):
        return _without_index(_compiled_if_named(name, nn.CrossEntropyLoss(criterion.weight)))
    if name.startswith("by-hand"):
        soft, ema = _compiled_if_named(name, by_hand), criterion.ema
        return lambda logits, labels, index: soft(logits, labels, index, ema)
    if name == "unchecked":
        criterion.check_labels = False
    else:
        criterion.backend = name
    return criterion


def _without_index(loss: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    return lambda logits, labels, _: loss(logits, labels)


def _scaled(loss: Loss, scale: Callable[[Tensor], Tensor]) -> Loss:
    return lambda logits, labels, index: scale(loss(logits, labels, index))


def _compiled_if_named(name: str, loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(loss, fullgraph=True, dynamic=False) if "compiled" in name else loss
