"""Distillation on the sampled pass: a teacher's draws stand where a table's would.

A row with draws is a sample that has an average, and a row of -1 is one that was never visited. At
temperature 1 the loss is one pass that reads them. At another, the label and the teacher see
different softmaxes, so each has a pass. To draw is to observe a new sample.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._checks import check_is_tensor, check_not_freed, counted_rows
from .._operands import MAX_DRAWS, Batch, Rule, TableRows, arithmetic_dtype
from .._options import Options
from .inputs import classes_last, to_int64
from .library import define
from .loss import sampled_pass, soft_target_loss, unvisited_rows

NO_TEACHER = -1


def draw_with_seeds(
    logits: Tensor, seeds: Tensor, draws: int, temperature: float, backend: str = "auto"
) -> Tensor:
    """int32 ``[rows, draws]`` from ``[rows, classes]``, with any int64 seed for each row.

    On one back end, a row's draws depend on nothing but its logits and its seed.
    """
    logits = logits.detach()
    if temperature != 1:
        logits = tempered(logits, temperature)
    batch = Batch(classes_last("input", logits), None, seeds.contiguous())
    drawn = seeds.new_zeros((1, draws), dtype=torch.int32)
    new_sample = TableRows(drawn, drawn.new_zeros(1), None, torch.zeros_like(batch.samples))
    rule = Rule(seeds.new_zeros(2, dtype=torch.float32), None, Options(burn_in=0, backend=backend))
    _, updates = sampled_pass(batch, new_sample, rule, record=True, loss_dtype=None)
    assert updates is not None
    # Each back end has an order of its own, and sorted draws compress better.
    return updates.drawn.where(updates.visits[:, None] > 0, NO_TEACHER).sort().values


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """``logits / temperature``, never rounded to 16 bits."""
    dtype = arithmetic_dtype(logits)
    return logits / temperature if logits.dtype is dtype else logits.to(dtype).div_(temperature)


def to_teacher_rows(
    drawn: Tensor | None, target: Tensor, shape: tuple[int, ...], classes: int, ignore_index: int
) -> TableRows:
    """``[*shape, draws]`` as the rows of a table, for a ``target`` that is flat already."""
    if drawn is None:
        return unvisited_rows(target)
    rows, device = target.shape[0], target.device
    check_is_tensor("drawn", drawn)
    if drawn.dim() == 0 or drawn.shape[:-1] != shape or not 1 <= drawn.shape[-1] <= MAX_DRAWS:
        raise ValueError(
            f"drawn must have 1 to {MAX_DRAWS} draws for each row, that is shape "
            f"[{''.join(f'{size}, ' for size in shape)}draws], got {list(drawn.shape)}"
        )
    check_not_freed("drawn", drawn)
    if drawn.dtype is torch.uint64:  # whose largest value would become -1
        drawn = drawn.long().where(drawn.long() >= 0, 2**63 - 1)
    if drawn.dtype is not torch.int32 or drawn.device != device:
        drawn = to_int64("drawn", drawn, device)
    is_plain = type(drawn) is Tensor and _compat.is_plain_eager()
    narrow = _narrow if is_plain else _narrow_operator
    drawn, visits = narrow(drawn.reshape(rows, drawn.shape[-1]), target, classes, ignore_index)
    return TableRows(drawn, visits, None, torch.arange(rows, device=device))


def _narrow(
    drawn: Tensor, target: Tensor, classes: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """An int32 copy of the draws, and as each row's count of visits, whether it has a teacher.

    Backward may read the copy, by when the caller's tensor has changed. Nor could autograd save one
    that was made under ``inference_mode``, as a teacher's often is.
    """
    # What is out of range must stay so, and not become -1.
    narrow = drawn.clamp(NO_TEACHER - 1, classes).int().contiguous()
    if drawn.is_cpu and drawn.numel():  # at a small batch, the steps below cost as much as the pass
        least, most = narrow.aminmax()
        if least.item() >= 0 and most.item() < classes:
            return narrow, narrow.new_ones(drawn.shape[0])
    least, most = narrow.amin(1), narrow.amax(1)
    has_teacher = (least != NO_TEACHER) | (most != NO_TEACHER)
    # Elsewhere this would wait for the device, whose kernels assert the range.
    if drawn.is_cpu:
        is_wrong = has_teacher & ((least < 0) | (most == classes))
        if not target.is_floating_point():
            is_wrong &= target != ignore_index
        for (row,) in is_wrong.nonzero()[:1].tolist():
            raise _out_of_range(drawn[row].tolist(), row, classes)
    return narrow, has_teacher.int()


def _fake_narrow(drawn: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    narrow = drawn.new_empty(drawn.shape, dtype=torch.int32)
    return narrow, narrow.new_empty(drawn.shape[0])


def _out_of_range(draws: list[int], row: int, classes: int) -> IndexError:
    for draw in draws:
        if not NO_TEACHER <= draw < classes:
            return IndexError(
                f"row {row} of drawn has {draw}, which is out of range for the student's "
                f"{classes} classes"
            )
    return IndexError(
        f"row {row} of drawn has both classes and -1: a row with no teacher is -1 throughout"
    )


class Term(NamedTuple):
    """The label's or the teacher's part of the loss: a pass with no reduction, times ``share``."""

    target: Tensor
    rule: Rule
    share: Tensor  # [rows]

    def weighted(self, losses: Tensor) -> Tensor:
        """With no share it is 0, even where a masked class makes the loss infinite."""
        return (self.share * losses).where((self.share != 0) | losses.isnan(), 0)


def split_terms(
    batch: Batch, has_teacher: Tensor, rule: Rule, temperature: float
) -> tuple[Term, Term]:
    """The label's term, for the logits, and the teacher's, for the :func:`tempered` logits."""
    assert batch.target is not None
    options = rule.options._replace(reduction="none")
    is_taught = (has_teacher != 0) & counted_rows(batch, options.ignore_index)
    gamma = rule.rates[1].to(arithmetic_dtype(batch.logits)) * is_taught
    label_rule = Rule(torch.zeros_like(rule.rates), rule.weight, options)
    # With gamma=1 a label only says whether its row counts.
    teacher_options = options._replace(ignore_index=-1, label_smoothing=0.0)
    teacher_rule = Rule(torch.ones_like(rule.rates), rule.weight, teacher_options)
    return (
        Term(batch.target, label_rule, 1 - gamma),
        Term(is_taught.long() - 1, teacher_rule, gamma * temperature**2),
    )


def distillation_loss(
    batch: Batch,
    rows: TableRows,
    rule: Rule,
    temperature: float,
    dtype: torch.dtype,
    totals: Tensor | None,
) -> Tensor:
    """The differentiable loss of a batch, whose teacher's draws are in ``rows``."""
    if temperature == 1:
        return soft_target_loss(batch, rows, rule, False, dtype, totals)
    # Autograd adds the two gradients before they are rounded to 16 bits.
    logits = batch.logits.to(arithmetic_dtype(batch.logits))

    def losses_of(term: Term, logits: Tensor, totals: Tensor | None) -> Tensor:
        term_batch = Batch(logits, term.target, batch.samples)
        losses = soft_target_loss(term_batch, rows, term.rule, False, logits.dtype, totals)
        return term.weighted(losses)

    label, teacher = split_terms(batch, rows.visits, rule, temperature)
    label_losses = losses_of(label, logits, totals)
    teacher_losses = losses_of(teacher, tempered(logits, temperature), None)
    return _reduced(label_losses + teacher_losses, batch, rule).to(dtype)


def _reduced(losses: Tensor, batch: Batch, rule: Rule) -> Tensor:
    target, reduction = batch.target, rule.options.reduction
    assert target is not None
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    counted = counted_rows(batch, rule.options.ignore_index)
    if rule.weight is None or target.is_floating_point():
        return losses.sum() / counted.sum()
    return losses.sum() / (rule.weight[target.where(counted, 0)] * counted).sum()


_narrow_operator = define(
    "narrow_draws",
    "(Tensor drawn, Tensor target, SymInt classes, int ignore_index) -> (Tensor, Tensor)",
    kernel=_narrow,
    fake=_fake_narrow,
)
