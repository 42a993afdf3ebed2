"""Follows a batch's labels to the ``F.cross_entropy`` that a model or a trainer calls on them.

Models differ in how they shift labels, divide the loss and add other terms to it, and many have no
hook for their loss. So the labels go in as a tensor subclass, which catches that one call and
leaves the rest to their own code. It carries each label's position in the batch along.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import get_default_nowrap_functions

from ... import _compat
from ._numbering import PROBABILITIES, label_key, without
from ._tasks import IGNORED

NO_POSITION = -1
_WAS_IGNORED = -2  # in place of a position, where clamp() has made a class of an ignored label

# These move the entries of their first argument, and change none.
_MOVES = frozenset(
    """
    __getitem__ T chunk contiguous expand expand_as flatten flip gather hsplit index_select mT
    masked_select moveaxis movedim narrow permute ravel repeat repeat_interleave reshape reshape_as
    roll select split split_with_sizes squeeze swapaxes swapdims t take take_along_dim tensor_split
    tile transpose unbind unflatten unfold unsqueeze view view_as vsplit
    """.split()  # noqa: SIM905
)
_JOINS = frozenset(["cat", "concat", "concatenate", "hstack", "stack", "vstack"])


class LossArguments(NamedTuple):
    """The arguments of a call of ``F.cross_entropy``, with one row for each label."""

    logits: Tensor  # [rows, classes], or a placeholder if the output layer was left out
    target: Tensor  # [rows], or probabilities [rows, classes]
    positions: Tensor  # [rows]: each label's place among the batch's, flattened, or negative
    weight: Tensor | None = None
    reduction: str = "mean"
    label_smoothing: float = 0.0

    def cross_entropy(self) -> Tensor:
        options: dict[str, Any] = without(self._asdict(), "logits", "target", "positions")
        return F.cross_entropy(self.logits, self.target, **options)


class Interception:
    """Answers each cross-entropy of one batch's labels with ``replacement``."""

    def __init__(self, batch: Mapping[str, Any], replacement: Callable[..., Tensor]) -> None:
        self.replacement, self._batch, self._key = replacement, batch, label_key(batch)
        self._labels = batch[self._key].flatten().clone()  # a model may edit its own in place
        self._is_called = False

    def run(self, forward: Callable[[dict[str, Any]], Any]) -> Any:
        """``forward(inputs)``, where the inputs have none of the trainer's own keys."""
        labels = self._batch[self._key]
        positions = torch.arange(labels.numel(), device=labels.device).view(labels.shape)
        inputs = {k: v for k, v in self._batch.items() if not k.startswith("softtarget_")}
        result = forward(inputs | {self._key: _watch(labels, positions, self)})
        if not self._is_called:
            raise RuntimeError(
                "SoftTarget takes the place of the F.cross_entropy of the batch's labels, but "
                "neither the model nor compute_loss called it on them, or on an integer tensor "
                "that torch made from them (labels copied through a list, NumPy or a tensor of "
                "torch.zeros are lost). Turn off any other fused loss: for Liger, pass "
                "liger_kernel_config={'fused_linear_cross_entropy': False}"
            )
        return result

    def locate(self, labels: "WatchedLabels", ignore_index: int | None) -> tuple[Tensor, Tensor]:
        """A loss's labels as rows, and their positions.

        With no ``ignore_index``, those are ignored that were before they were clamped.
        """
        self._is_called = True
        target, positions = labels.as_subclass(Tensor).flatten(), labels.positions.flatten()
        original = at_positions(self._labels, positions, IGNORED)
        is_ignored = positions == _WAS_IGNORED if ignore_index is None else target == ignore_index
        is_lost = (positions == NO_POSITION) | ((original != target) & (original != IGNORED))
        if (is_lost := is_lost & ~is_ignored).any():
            raise ValueError(
                f"{int(is_lost.sum())} of the labels that the loss is taken over are not the "
                "batch's, so SoftTarget cannot tell which sample or token they belong to. A model "
                "or compute_loss may slice, reshape, pad, join and ignore labels, but not change "
                "their values: do that in the data set or the data collator"
            )
        return target.long().masked_fill(is_ignored, IGNORED), positions

    def cross_entropy(
        self,
        input: Tensor,
        target: "WatchedLabels",
        *,
        weight: Tensor | None,
        ignore_index: int,
        reduction: str,
        label_smoothing: float,
        **_deprecated: Any,
    ) -> Tensor:
        labels, positions = self.locate(target, ignore_index)
        if PROBABILITIES in self._batch:
            labels = at_positions(as_rows(self._batch[PROBABILITIES]), positions, 0)
        loss = self.replacement(
            LossArguments(as_rows(input), labels, positions, weight, reduction, label_smoothing)
        )
        # A copy, since models add to their loss in place.
        return loss.view(target.shape).clone() if loss.dim() else loss.clone()


class WatchedLabels(Tensor):
    """Labels, and any integer tensor that is made from them."""

    positions: Tensor  # of the same shape
    interception: Interception

    @classmethod
    @_compat.never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.cross_entropy and isinstance(args[1], WatchedLabels):
            return args[1].interception.cross_entropy(*args, **kwargs)
        watched: list[WatchedLabels] = []

        def unwrap(value: Any) -> Any:
            if not isinstance(value, WatchedLabels):
                return value
            watched.append(value)
            return value.as_subclass(Tensor)

        plain, named = _compat.tree_map(unwrap, (args, kwargs))
        result = func(*plain, **named)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name == "__setitem__" and all(isinstance(args[at], WatchedLabels) for at in (0, 2)):
            args[0].positions[plain[1]] = args[2].positions
        parts = result if type(result) in (tuple, list) else [result]
        if not (parts and all(map(_is_labels, parts))) or func in get_default_nowrap_functions():
            return result

        first = args[0] if args else None
        if name in _MOVES and isinstance(first, WatchedLabels):
            moved = func(first.positions, *plain[1:], **named)
        elif name in _JOINS and first is not None:
            moved = func([_positions_of(part) for part in first], *plain[1:], **named)
        elif name == "pad":
            moved = F.pad(watched[0].positions, plain[1], value=NO_POSITION)
        elif type(result) is not Tensor:
            return result
        elif args and result is plain[0]:  # in place, or no change
            return first
        elif name == "clamp" and isinstance(first, WatchedLabels):
            moved = first.positions.masked_fill(plain[0] == IGNORED, _WAS_IGNORED)
        elif result.shape == watched[0].positions.shape:  # locate() checks that none has moved
            moved = watched[0].positions.to(result.device, copy=True)
        else:
            moved = _positions_of(result)
        owner = watched[0].interception
        return _compat.tree_map(lambda part, at: _watch(part, at, owner), result, moved)


def at_positions(values: Tensor, positions: Tensor, missing: int) -> Tensor:
    """The entries of ``values``, which has one for each of the batch's labels."""
    found = values.to(positions.device)[positions.clamp(min=0)]
    is_missing = (positions < 0).view(-1, *[1] * (found.dim() - 1))
    return found.masked_fill_(is_missing, missing)


def as_rows(scores: Tensor) -> Tensor:
    """``[batch, classes, ...]`` as ``[rows, classes]``."""
    return scores.movedim(1, -1).flatten(0, -2) if scores.dim() > 1 else scores[None]


def _watch(labels: Tensor, positions: Tensor, interception: Interception) -> Tensor:
    watched = labels.as_subclass(WatchedLabels)
    watched.positions, watched.interception = positions, interception
    return watched


def _positions_of(labels: Tensor) -> Tensor:
    if isinstance(labels, WatchedLabels):
        return labels.positions
    return torch.full_like(labels, NO_POSITION, dtype=torch.int64)


def _is_labels(value: Any) -> bool:
    return type(value) is Tensor and value.dtype in (torch.int64, torch.int32)
