"""One pass over the training set that fills the table."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import TrainingArguments

from ..._data.refresh import batch_to_device, in_evaluation_mode
from ..._module.loss import SoftTargetLoss
from ._head import Head, find_head
from ._indexed import logits_of, require_keys, without
from ._interception import run_without_loss
from ._isolation import keeping_random_state
from ._numbering import NO_ROW, ROWS, Collator
from ._tasks import Task

_LOGITS_PER_CHUNK = 2**25


def fill_table(
    criterion: SoftTargetLoss,
    model: nn.Module,
    dataset: Any,
    collator: Collator,
    task: Task,
    args: TrainingArguments,
    may_fuse: bool,
) -> None:
    """Observe the predictions of ``model`` for each item once. Ranks share the work."""
    rank, ranks = _place_among_ranks(criterion)
    shares = _shares(len(dataset), args.per_device_eval_batch_size, rank, ranks)
    # Each rank makes as many calls, since they may be collectives. A spare one reads item 0.
    loader = DataLoader(
        dataset,
        batch_sampler=[share or [0] for share in shares],
        collate_fn=collator,
        num_workers=args.dataloader_num_workers,
    )
    is_silent = args.disable_tqdm or args.process_index != 0
    device = next(model.parameters(), torch.empty(0, device=args.device)).device

    def observe_all() -> None:
        head = None
        for step, batch in enumerate(tqdm(loader, "Filling the table", disable=is_silent)):
            batch = batch_to_device(dict(batch), device)
            if step == 0 and may_fuse:
                head = find_head(model, batch)
            rows, index, to_logits = _predictions(model, batch, task, head)
            kept = ((index != NO_ROW) & bool(shares[step])).nonzero()[:, 0]
            for chunk in _chunks(kept, criterion, ranks, args.device):
                logits = to_logits(rows[chunk]).to(args.device)
                criterion.observe(logits, index[chunk].to(args.device))

    with keeping_random_state(args.device):
        in_evaluation_mode(model, observe_all)


def _predictions(
    model: nn.Module, batch: Mapping[str, Any], task: Task, head: Head | None
) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """A batch's logits or hidden states, their rows of the table, and what makes them logits."""
    if not task.labels_tokens:
        key = ROWS if ROWS in batch else "index"
        require_keys(batch, key)
        logits = logits_of(model(**without(batch, "labels", key)))
        return logits.movedim(1, -1).flatten(0, -2), batch[key].flatten(), lambda rows: rows
    with head.left_out() if head else contextlib.nullcontext([]) as hidden:
        _, calls = run_without_loss(model, batch)
    if head and hidden:
        return hidden[0], calls[0].samples, head.logits
    return calls[0].logits, calls[0].samples, lambda rows: rows


def _place_among_ranks(criterion: SoftTargetLoss) -> tuple[int, int]:
    if not (criterion.sync and dist.is_available() and dist.is_initialized()):
        return 0, 1
    return dist.get_rank(criterion.process_group), dist.get_world_size(criterion.process_group)


def _shares(items: int, batch_size: int, rank: int, ranks: int) -> list[list[int]]:
    """This rank's items at each step. The last may be empty."""
    starts = range(rank * batch_size, items + rank * batch_size, ranks * batch_size)
    return [list(range(start, min(start + batch_size, items))) for start in starts]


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
