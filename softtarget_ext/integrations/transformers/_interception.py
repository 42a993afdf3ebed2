"""Takes the place of the ``F.cross_entropy`` that a model calls on its labels.

Models differ in how they shift labels, divide the loss and add other terms to it, and many have no
hook for their loss. So the labels go in as a tensor subclass, which catches that one call and
leaves the rest to the model's own code.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import get_default_nowrap_functions

from ... import _compat
from ._numbering import NO_ROW, ROWS, label_key
from ._tasks import IGNORED


class Call(NamedTuple):
    """The arguments of a call of ``F.cross_entropy``, with one row for each label."""

    logits: Tensor  # [rows, classes], or the stand-in of a head that was left out
    target: Tensor  # [rows]
    samples: Tensor  # [rows]: each label's row of the table, or NO_ROW
    weight: Tensor | None
    reduction: str
    label_smoothing: float


def run_intercepted(
    run: Callable[[dict[str, Any]], Any],
    batch: Mapping[str, Any],
    replacement: Callable[[Call], Tensor],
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
        logits = input.movedim(1, -1).flatten(0, -2) if input.dim() > 2 else input
        labels = target.flatten()
        index = _rows_of(labels, batch[key], batch[ROWS])
        if ignore_index != IGNORED:
            labels = labels.masked_fill(labels == ignore_index, IGNORED)
        loss = replacement(Call(logits, labels, index, weight, reduction, label_smoothing))
        # A copy, since models add to their loss in place.
        return loss.view(target.shape).clone() if loss.dim() else loss.clone()

    inputs = {name: value for name, value in batch.items() if name != ROWS}
    result = run(inputs | {key: _watch(batch[key], cross_entropy)})
    if not calls:
        raise RuntimeError(
            "SoftTarget takes the place of the F.cross_entropy of the batch's labels, but neither "
            "the model nor compute_loss called it. Turn off any other fused loss: for Liger, pass "
            "liger_kernel_config={'fused_linear_cross_entropy': False}. Under SFTTrainer, a class "
            "with its own compute_loss must come before SoftTargetMixin"
        )
    return result


def run_without_loss(model: nn.Module, batch: Mapping[str, Any]) -> tuple[Any, list[Call]]:
    """The model's outputs, with zero for each cross-entropy, and the arguments of those calls."""
    calls: list[Call] = []

    def note(call: Call) -> Tensor:
        calls.append(call)
        return call.logits.new_zeros(call.target.shape if call.reduction == "none" else ())

    return run_intercepted(lambda inputs: model(**inputs), batch, note), calls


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
