"""The loss as a function, for callers who keep the table themselves, and a teacher's draws."""

import math

import torch
from torch import Tensor

from ._checks import check_is_tensor, check_logit_dtype, check_not_freed
from ._operands import MAX_DRAWS, DenseTensors, Rule, SampledTensors, TableTensors
from ._ops.distillation import draw_with_seeds
from ._ops.inputs import Index, result_dtype, to_batch, to_int64, to_weight
from ._ops.loss import (
    LocalTable,
    only_for_evaluation,
    plain_cross_entropy,
    shaped_as_rows,
    soft_target_loss,
)
from ._options import (
    Options,
    checked_count,
    checked_flag,
    checked_fraction,
    checked_temperature,
    make_options,
)

__all__ = ["draw_classes", "sampled_soft_target_cross_entropy", "soft_target_cross_entropy"]


def soft_target_cross_entropy(
    input: Tensor,
    target: Tensor,
    index: Index,
    ema: Tensor,
    visits: Tensor,
    *,
    beta: float | Tensor = 0.7,
    gamma: float | Tensor = 0.5,
    burn_in: int = 2,
    update_every: int = 2,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    init: str = "prediction",
    lagged: bool = False,
    record: bool = True,
    backend: str = "auto",
) -> Tensor:
    """Cross-entropy against a blend of each sample's label and its averaged predictions.

    This is one call of :class:`softtarget_ext.SoftTargetLoss`, which describes the options. It
    never communicates between ranks, and does not check labels. Under ``no_grad`` or
    ``inference_mode`` it is plain cross-entropy and writes nothing.

    Args:
        input: Logits of shape ``[C]``, ``[B, C]`` or ``[B, C, d1, ...]``.
        target: Integer labels, one for each row, or probabilities shaped as ``input``.
        index: The sample number of each row.
        ema: Contiguous float32 ``[num_samples, C]`` on the input's device, zero at first.
            Updated in place.
        visits: Contiguous int32 ``[num_samples]`` on the same device, zero at first, or a
            criterion's ``visits``. Updated in place.
        beta, gamma: Numbers in [0, 1], or scalar tensors. A tensor on the input's device can
            change without recompilation or a new graph capture; its range is not checked.
        weight: Class weights, which must be finite; this form does not check them.
        record: ``False`` uses the table and leaves it unchanged.
    """
    check_is_tensor("ema", ema)
    options = make_options(
        burn_in=burn_in,
        update_every=update_every,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        init=init,
        lagged=lagged,
        backend=backend,
    )
    return _loss(
        input, target, index, DenseTensors(ema, visits), beta, gamma, weight, record, options
    )


def sampled_soft_target_cross_entropy(
    input: Tensor,
    target: Tensor,
    index: Index,
    drawn: Tensor,
    visits: Tensor,
    *,
    beta: float | Tensor = 0.7,
    gamma: float | Tensor = 0.5,
    burn_in: int = 2,
    update_every: int = 2,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    init: str = "prediction",
    lagged: bool = False,
    record: bool = True,
    backend: str = "auto",
) -> Tensor:
    """:func:`soft_target_cross_entropy` on a sampled table.

    Args:
        drawn: Contiguous int32 ``[num_samples, draws]`` on the input's device, with 1 to 256
            draws, zero at first. Updated in place.
    """
    check_is_tensor("drawn", drawn)
    options = make_options(
        burn_in=burn_in,
        update_every=update_every,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        init=init,
        lagged=lagged,
        backend=backend,
    )
    table = SampledTensors(drawn, visits)
    return _loss(input, target, index, table, beta, gamma, weight, record, options)


def draw_classes(
    input: Tensor,
    draws: int = 64,
    *,
    temperature: float = 1.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Classes drawn from ``softmax(input / temperature)``, for a ``DistillationLoss`` to train on.

    The draws are systematic: a class's count is unbiased, and within 2 of its expectation. They are
    not independent, so a part of a row is no fair sample.

    Args:
        input: A teacher's logits, ``[..., C]``.
        draws: How many for each row, from 1 to 256.
        generator: The source of randomness, on any device. By default it is torch's own for the
            input's device.

    Returns:
        int32 ``[..., draws]``, with each row sorted. A row with NaN or +inf, or with nothing but
        -inf, gives -1 throughout.
    """
    check_is_tensor("input", input)
    check_logit_dtype(input)
    check_not_freed("input", input)
    draws, temperature = (
        checked_count("draws", draws, 1, MAX_DRAWS),
        checked_temperature(temperature),
    )
    if input.dim() == 0 or input.shape[-1] == 0:
        raise ValueError(
            f"input must have shape [..., C] with C at least 1, got {list(input.shape)}"
        )
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    shape = input.shape[:-1]
    if input.is_meta:
        return input.new_empty((*shape, draws), dtype=torch.int32)
    rows = math.prod(shape)
    if generator is None:
        seeds = torch.randint(2**62, (rows,), device=input.device)
    else:
        seeds = torch.randint(2**62, (rows,), device=generator.device, generator=generator)
        seeds = to_int64("generator", seeds, input.device)
    logits = input.reshape(rows, input.shape[-1])
    return draw_with_seeds(logits, seeds, draws, temperature).view(*shape, draws)


def _loss(
    input: Tensor,
    target: Tensor,
    index: Index,
    table: TableTensors,
    beta: float | Tensor,
    gamma: float | Tensor,
    weight: Tensor | None,
    record: bool,
    options: Options,
) -> Tensor:
    for name, tensor in (("input", input), ("target", target), ("visits", table.visits)):
        check_is_tensor(name, tensor)
    if table.visits.dtype is not torch.int32:  # kernels would keep labels in the halves of int64
        raise TypeError(f"visits must be torch.int32, got {table.visits.dtype}")
    rates = torch.stack([_to_rate("beta", beta, input), _to_rate("gamma", gamma, input)])
    rule = Rule(rates, to_weight(weight, input), options)
    if not torch.is_grad_enabled() or input.is_meta:
        return only_for_evaluation(plain_cross_entropy(input, target, weight, options))
    batch = to_batch(input, target, index)
    loss = soft_target_loss(
        batch, LocalTable(table), rule, checked_flag("record", record), result_dtype(input, target)
    )
    return shaped_as_rows(loss, input)


def _to_rate(name: str, value: float | Tensor, input: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return input.new_full((), checked_fraction(name, value), dtype=torch.float32)
    if value.dim() != 0:
        raise ValueError(f"{name} must be a number or a scalar tensor, got {list(value.shape)}")
    return value.detach().to(input.device, torch.float32)
