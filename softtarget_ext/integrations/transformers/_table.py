"""The trainer's table: building it, checking that it can act, and filling it before training."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import Trainer, TrainingArguments

from ..._data.refresh import batch_to_device, in_evaluation_mode
from ..._module.loss import SoftTargetLoss
from ..._warnings import warn
from ._column import DRAWS_COLUMN
from ._numbering import (
    NO_ROW,
    PROBABILITIES,
    ROWS,
    Collator,
    first_item,
    keeping_random_state,
    without,
)
from ._predictions import Predictor
from ._tasks import Task, class_count

# A fine-tune is short. A language model's first predictions are already worth keeping, but a
# classifier's new head predicts noise. docs/settings.md leads to the measurements.
_LANGUAGE_MODEL = {"gamma": 0.7, "burn_in": 0, "update_every": 1}
_CLASSIFIER = {"burn_in": 1, "update_every": 1}
_DRAWS = 16
_LARGEST_DENSE_BYTES = 2**28

_LOGITS_PER_CHUNK = 2**25
_ITEMS_TRIED_AS_FILLER = 1024

_Value = TypeVar("_Value")


def build_table(
    trainer: Trainer, task: Task, num_samples: int, options: Mapping[str, Any]
) -> SoftTargetLoss:
    """``options`` are the constructor's."""
    if "temperature" in options:
        raise ValueError(
            f"a temperature is for distillation, but the training set has no {DRAWS_COLUMN!r}"
        )
    classes = classes_of(trainer, task, options)
    is_large = classes > _DRAWS and 4 * num_samples * classes > _LARGEST_DENSE_BYTES
    draws = _DRAWS if is_large or options.get("shard") else None
    defaults = _LANGUAGE_MODEL if task.generates else _CLASSIFIER
    settings: dict[str, Any] = {**defaults, "draws": draws, "device": trainer.args.device}
    return SoftTargetLoss(num_samples, classes, **settings | without(options, "num_classes"))


def classes_of(trainer: Trainer, task: Task, options: Mapping[str, Any]) -> int:
    model: Any = trainer.model
    given: int | None = options.get("num_classes")
    return given or class_count(model, task, first_item(trainer, trainer.train_dataset))


def check_size(criterion: SoftTargetLoss, rows: int) -> None:
    if criterion.num_classes == 1:
        raise ValueError(
            "SoftTarget does not support regression, which is what a model with one output "
            "(num_labels=1) does: it needs two classes or more"
        )
    if criterion.num_samples < rows:
        raise ValueError(
            f"the training set has {rows} labels, each of which needs a row, but the criterion has "
            f"num_samples={criterion.num_samples}: pass softtarget={{}} and the trainer sizes it"
        )


def copy_of_state(criterion: SoftTargetLoss) -> dict[str, Tensor] | None:
    """Off the accelerator where it can be. None for an empty table. Call it on every rank."""
    if not most_visits(criterion):
        return None
    return {
        key: tensor.clone() if isinstance(tensor, DTensor) else tensor.to("cpu", copy=True)
        for key, tensor in criterion.state_dict().items()
    }


def check_it_can_act(criterion: SoftTargetLoss, epochs: int, may_be_short: bool) -> None:
    """Raise if no sample will meet an average from an earlier visit. Call it on every rank."""
    burn_in = criterion.burn_in
    if criterion.gamma == 0 or (criterion.online and epochs > burn_in + 1):
        return
    # A table may come filled, by refresh() or an earlier run.
    visits = most_visits(criterion)
    if not criterion.online:
        if visits <= burn_in:
            raise ValueError(
                "with online=False training writes no averages, and the table has none, so this "
                "would be plain cross-entropy. Call trainer.refresh() before train(), or set "
                "online=True. If a callback fills the table later, keep gamma=0 until then"
            )
    elif visits + epochs <= burn_in + 1:
        message = (
            f"SoftTarget cannot take effect in {epochs} epoch(s) with burn_in={burn_in}: averages "
            f"start in epoch {burn_in + 1}, where they only scale cross-entropy's gradient. Train "
            f"for {burn_in + 2} epochs or more, {'lower burn_in, ' if burn_in else ''}call "
            "trainer.refresh() before train(), or set gamma=0 for plain cross-entropy"
        )
        if not may_be_short:
            raise ValueError(message)
        warn(message)


def most_visits(criterion: SoftTargetLoss) -> int:
    """Of any sample. Every rank must ask, and those that share a table get the same answer."""
    visits = criterion.visits
    own = visits.to_local() if isinstance(visits, DTensor) else visits
    return max(from_each_rank(criterion, int(own.max()) if len(own) else 0))


def ranks_sharing(criterion: SoftTargetLoss) -> list[int]:
    """The ranks that keep one table with this one, as the whole job numbers them."""
    if not (dist.is_available() and dist.is_initialized()):
        return [0]
    if not criterion.sync:
        return [dist.get_rank()]
    return dist.get_process_group_ranks(criterion.process_group or dist.group.WORLD)


def from_each_rank(criterion: SoftTargetLoss, value: _Value) -> list[_Value]:
    """``value`` as each of the ranks that share the table has it."""
    values = [value] * len(ranks_sharing(criterion))
    if len(values) > 1:
        dist.all_gather_object(values, value, criterion.process_group)
    return values


def fill_table(
    criterion: SoftTargetLoss,
    fit: Callable[[int], Any],
    model: nn.Module,
    dataset: Any,
    collator: Collator,
    task: Task,
    args: TrainingArguments,
) -> None:
    """Observe each item's predictions and labels once. Ranks share the work.

    ``fit`` is told the logits' number of classes before they are observed.
    """
    ranks = len(ranks_sharing(criterion))
    rank = dist.get_rank(criterion.process_group) if ranks > 1 else 0
    size = args.per_device_eval_batch_size
    starts = range(rank * size, len(dataset) + rank * size, ranks * size)
    loader = DataLoader(
        dataset,
        batch_sampler=[list(range(len(dataset))[start : start + size]) for start in starts],
        collate_fn=functools.partial(_never_empty, collator, dataset),
        num_workers=args.dataloader_num_workers,
    )
    is_silent = args.disable_tqdm or args.process_index != 0
    device = next(model.parameters(), torch.empty(0, device=args.device)).device

    def observe_all() -> None:
        predict = Predictor(model, task)
        for batch in tqdm(loader, "Filling the table", disable=is_silent):
            rows, labels, index, to_logits = predict(batch_to_device(batch, device))
            fit(to_logits(rows[:0]).shape[1])
            kept = (index != NO_ROW).nonzero()[:, 0]
            for chunk in _chunks(kept, criterion, ranks, args.device):
                logits = to_logits(rows[chunk]).to(args.device)
                # Probabilities have no one label for the table to check.
                target = None if PROBABILITIES in batch else labels[chunk].to(args.device)
                criterion.observe(logits, index[chunk].to(args.device), target)

    with keeping_random_state(args.device):
        in_evaluation_mode(model, observe_all)


def _never_empty(collator: Collator, dataset: Any, items: list[Any]) -> Any:
    """A batch, even of no items or of placeholders alone: every rank must make as many calls.

    Such a batch gets a readable item as a filler, whose rows are not observed.
    """
    if items:
        with contextlib.suppress(Exception):  # a fault of another kind comes again below
            return collator(items)
    for position in range(min(len(dataset), _ITEMS_TRIED_AS_FILLER)):
        filler = dataset[position]
        try:
            filler_rows = collator([filler])[ROWS]
        except Exception:
            continue
        batch = collator([filler, *items])
        return batch | {ROWS: batch[ROWS].masked_fill(torch.isin(batch[ROWS], filler_rows), NO_ROW)}
    return collator(items)


def _chunks(
    rows: Tensor, criterion: SoftTargetLoss, ranks: int, device: torch.device
) -> Iterator[Tensor]:
    """``rows`` in parts whose logits are small, and in as many parts on every rank."""
    most = torch.tensor(len(rows), device=device)
    if ranks > 1:
        dist.all_reduce(most, dist.ReduceOp.MAX, criterion.process_group)
    if most:
        yield from rows.tensor_split(
            math.ceil(int(most) * criterion.num_classes / _LOGITS_PER_CHUNK)
        )
