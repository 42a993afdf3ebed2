"""The losses that are compared, each checked against the formula before it is timed."""

import copy
import functools
import importlib.util
from collections.abc import Callable

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn

from softtarget_ext import available_backends

from .workload import Workload

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
Step = Callable[[], None]

BETA, GAMMA = 0.7, 0.5

# Compiled contenders get kernels of their own for every shape and type.
torch._dynamo.config.recompile_limit = 64
# They tune them here, and do not reuse a choice made while other processes shared the GPU.
torch._inductor.config.autotune_local_cache = False


def by_hand(logits: Tensor, labels: Tensor, index: Tensor, ema: Tensor) -> Tensor:
    """SoftTarget as a user would write it, with no schedule, options or care for repeats."""
    log_p = logits.float().log_softmax(1)
    with torch.no_grad():
        average = BETA * ema[index] + (1 - BETA) * log_p.exp()
        ema[index] = average
        target = GAMMA * average + (1 - GAMMA) * F.one_hot(labels, logits.shape[1])
    return -(target * log_p).sum(1).mean()


def fused_backends(device: str) -> list[str]:
    return [name for name in available_backends(device) if name != "torch"]


def has_liger(device: str) -> bool:
    return device == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def contender_names(device: str, is_dense: bool = True) -> list[str]:
    names = [*fused_backends(device), "plain", "plain-compiled"]
    names += ["by-hand", "by-hand-compiled"] * is_dense
    return names + ["plain-liger"] * has_liger(device)


@functools.lru_cache(maxsize=8)  # one workload's contenders, which come back at every turn
def checked_step(name: str, work: Workload) -> Step:
    """Forward and backward of the named contender, on the next samples at each call."""
    loss = _make_loss(name, work)
    _check(loss, work, gamma=0 if name.startswith("plain") else GAMMA)
    return step_of(loss, work)


def step_of(loss: Loss, work: Workload) -> Step:
    logits = work.logits.detach().clone().requires_grad_()  # its own, since Liger overwrites them

    def step() -> None:
        loss(logits, work.labels, next(work.indices)).backward()
        logits.grad = None

    return step


def _make_loss(name: str, work: Workload) -> Loss:
    if name == "plain-liger":
        from liger_kernel.transformers import LigerCrossEntropyLoss

        liger = LigerCrossEntropyLoss()
        return lambda logits, labels, _: liger(logits, labels)
    if name.startswith("plain"):
        plain = _compiled_if_named(name, nn.CrossEntropyLoss())
        return lambda logits, labels, _: plain(logits, labels)
    if name.startswith("by-hand"):
        soft = _compiled_if_named(name, by_hand)
        return lambda logits, labels, index: soft(logits, labels, index, work.criterion.ema)
    criterion = copy.copy(work.criterion)  # on the same table
    if name == "unchecked":
        criterion.check_labels = False
    else:
        criterion.backend = name
    return criterion


def _compiled_if_named(name: str, loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(loss, fullgraph=True, dynamic=False) if "compiled" in name else loss


def _check(loss: Loss, work: Workload, gamma: float) -> None:
    index = next(work.indices)
    log_p = work.logits.detach().double().log_softmax(1)
    average = BETA * work.criterion.averages(index).double() + (1 - BETA) * log_p.exp()
    target = gamma * average + (1 - gamma) * F.one_hot(work.labels, log_p.shape[1])

    logits = work.logits.detach().clone().requires_grad_()
    value = loss(logits, work.labels, index)
    value.backward()
    pairs = [
        (value, -(target * log_p).sum(1).mean()),
        (logits.grad, (log_p.exp() - target) / len(index)),
    ]
    if gamma and work.criterion.draws is None:
        pairs.append((work.criterion.ema[index], average))
    tolerance = 1e-2 if logits.dtype is torch.bfloat16 else 1e-5
    for got, expected in pairs:
        assert (got - expected).norm() <= tolerance * expected.norm()
