"""Takes the place of the chunked head through which TRL's ``SFTTrainer`` computes its loss.

TRL never calls the model's own loss or output layer. Its shift of the labels, scale, divisor,
auxiliary loss and gathering of a sharded weight all stay its own: only the last step is replaced.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ... import _compat
from ._head import HeadOperands
from ._labels import LossArguments, WatchedLabels
from ._loss import assigned
from ._tasks import IGNORED

OLDEST_TRL = "1.17.1"


def sft_trainer_class() -> Any:
    """None unless it has been imported: TRL is optional, and slow to import."""
    return getattr(sys.modules.get("trl.trainer.sft_trainer"), "SFTTrainer", None)


def is_sft(trainer: Any) -> bool:
    return isinstance(trainer, sft_trainer_class() or ())


def check_version() -> None:
    if Version(found := sys.modules["trl"].__version__) < Version(OLDEST_TRL):
        raise ImportError(
            f"SoftTarget needs TRL {OLDEST_TRL} or newer, but {found} is installed, whose "
            "SFTTrainer computes its loss in another way: pip install --upgrade trl"
        )


@contextlib.contextmanager
def replacing_head(trainer: Any, is_only_summed: bool) -> Iterator[None]:
    """For the length of a training step's forward pass.

    If ``is_only_summed``, no code but TRL's sees the head's outputs, and it takes just their sums.
    """
    stand_in = _SummedHead if is_only_summed else _TokenHead
    with assigned(sys.modules["trl.trainer.utils"], _ChunkedLogProbFunction=stand_in):
        yield
    for name in ("entropy", "mean_token_accuracy"):  # the criterion has them, weighted by tokens
        trainer._metrics["train"].pop(name, None)


class _SummedHead:
    """Has the signature of TRL's autograd function."""

    @staticmethod
    @_compat.never_compiled
    def apply(*operands: Any) -> tuple[Tensor | None, ...]:
        loss, is_labelled = _loss_of("sum", *operands)
        # Equal shares, since a sum's gradient is ready after one pass over the head.
        shares = -loss * is_labelled / is_labelled.sum().clamp(min=1)
        return shares, torch.zeros_like(shares), None, None, is_labelled, None


class _TokenHead:
    """Gives every token its own loss, and leaves the other outputs to TRL."""

    @staticmethod
    @_compat.never_compiled
    def apply(*operands: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, *options = operands
        own = sys.modules["trl.kernels"].ChunkedLogProbFunction
        log_probs, *others = own.apply(hidden, weight, bias, labels.as_subclass(Tensor), *options)
        if isinstance(labels, WatchedLabels) and log_probs.requires_grad:
            log_probs = -_loss_of("none", *operands)[0]
        return log_probs, *others


def _loss_of(
    reduction: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: WatchedLabels,
    temperature: float,
    _chunk_size: int,
    softcap: float | None,
    logit_scale: float,
    _outputs: Any,
    _support_ids: Any = None,
    _score_ids: Any = None,
    classes: int | None = None,
) -> tuple[Tensor, Tensor]:
    if temperature != 1:
        raise ValueError(f"SoftTarget does not support a temperature in TRL's head: {temperature}")
    target, positions = labels.interception.locate(labels, ignore_index=None)
    dtype = weight.dtype if torch.is_autocast_enabled(weight.device.type) else hidden.dtype
    # Views, which keep what ZeRO 3 has gathered. Some models score only their first classes.
    weight = weight[:classes].to(dtype)
    bias = None if bias is None else bias[:classes].to(dtype)
    head = HeadOperands(hidden, weight, bias, logit_scale, softcap)
    call = LossArguments(hidden, target, positions, reduction=reduction)
    return labels.interception.replacement(call, head), target != IGNORED
