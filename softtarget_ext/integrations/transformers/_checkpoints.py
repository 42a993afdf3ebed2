"""The criterion in a trainer's checkpoint.

``softtarget.json`` lists them: one, or one for each group of ranks that keeps its own. A table is
a safetensors file or, if it is sharded, the folder of a distributed checkpoint. A run that distils
has no table, and the list holds just its options.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from transformers import Trainer

from ..._module.loss import SoftTargetLoss
from ._column import DRAWS_COLUMN
from ._loss import Criterion, assigned
from ._numbering import Fingerprint, first_difference
from ._table import ranks_sharing

_FORMAT = 1
_LIST = "softtarget.json"
_NAMES = re.compile(r"softtarget(-\d+)?(\.json|\.safetensors)?")
_TO_GO_ON = (
    "To go on with other data, load the weights with from_pretrained and call train() without "
    "resume_from_checkpoint"
)

FIXED_OPTIONS = ("burn_in", "draws", "num_classes", "shard")  # only the constructor sets these
_RULE_OPTIONS = ("beta", "gamma", "update_every", "label_smoothing", "init", "lagged")
# Not the back end or the device, which belong to the machine.
_SAVED_OPTIONS = (*FIXED_OPTIONS, *_RULE_OPTIONS, "online", "check_labels", "sync")
_DISTILLATION_OPTIONS = ("gamma", "label_smoothing")  # the temperature belongs to the data


class SavedTable(NamedTuple):
    """An entry of the list. Checkpoints from before there was one have no ``options``."""

    name: str
    ranks: list[int] | None  # those that shared it; None if it is the only table
    fingerprint: Fingerprint
    options: dict[str, Any]
    is_users_criterion: bool


class SavedDistillation(NamedTuple):
    options: dict[str, Any]
    is_users_criterion: bool


def options_of(criterion: Criterion) -> dict[str, Any]:
    """As JSON holds them."""
    names = _SAVED_OPTIONS if isinstance(criterion, SoftTargetLoss) else _DISTILLATION_OPTIONS
    options = {name: getattr(criterion, name) for name in names}
    return options | {"weight": None if criterion.weight is None else criterion.weight.tolist()}


def remove_tables(checkpoint: Path) -> None:
    """Those that an earlier run left in this folder do not belong to the weights that follow."""
    for path in checkpoint.glob("softtarget*"):
        if _NAMES.fullmatch(path.name) and path.is_dir():
            shutil.rmtree(path, ignore_errors=True)  # another node may be removing it too
        elif _NAMES.fullmatch(path.name):
            path.unlink(missing_ok=True)


def save_table(
    trainer: Trainer,
    criterion: SoftTargetLoss,
    checkpoint: Path,
    fingerprint: Fingerprint,
    is_users_criterion: bool,
) -> None:
    """Call it on every rank."""
    args, ranks = trainer.args, ranks_sharing(criterion)
    is_only = len(ranks) >= args.world_size
    name = "softtarget" if is_only else f"softtarget-{ranks[0]}"
    name += "" if criterion.shard else ".safetensors"
    entry = SavedTable(
        name, None if is_only else ranks, fingerprint, options_of(criterion), is_users_criterion
    )
    is_first = args.process_index == (0 if is_only else ranks[0])
    # No rank passes this before the earlier run's tables are gone.
    tables = gather_object([entry._asdict()] if is_first else [])
    # First, since a table without the list would be loaded unchecked.
    _write_list(trainer, checkpoint, tables=tables)
    if criterion.shard:
        state, group = {"criterion": criterion}, criterion.process_group
        state_dict_saver.save(state, checkpoint_id=checkpoint / name, process_group=group)
    elif args.should_save if is_only else is_first:
        save_file(criterion.state_dict(), checkpoint / name)
    trainer.accelerator.wait_for_everyone()  # Trainer goes on to delete older checkpoints


def save_distillation(
    trainer: Trainer, criterion: Criterion, checkpoint: Path, is_users_criterion: bool
) -> None:
    saved = SavedDistillation(options_of(criterion), is_users_criterion)
    _write_list(trainer, checkpoint, tables=[], distillation=saved._asdict())


def find_distillation(checkpoint: Path) -> SavedDistillation:
    """A plain trainer's checkpoint has all the state that distillation needs."""
    tables, distillation = _read_list(checkpoint)
    if tables:
        raise ValueError(
            f"the run that wrote {checkpoint} kept a SoftTarget table, but this training set has a "
            f"teacher's draws. {_TO_GO_ON}"
        )
    return distillation or SavedDistillation({}, False)


def find_table(checkpoint: Path, criterion: SoftTargetLoss) -> SavedTable:
    """The table that this rank resumes with."""
    tables, distillation = _read_list(checkpoint)
    if distillation:
        raise ValueError(
            f"the run that wrote {checkpoint} distilled, but this training set has no "
            f"{DRAWS_COLUMN!r}. {_TO_GO_ON}"
        )
    if not tables:
        return _unlisted_table(checkpoint, criterion)
    if tables[0].ranks is None:
        return tables[0]
    by_rank = {rank: table for table in tables for rank in table.ranks or ()}
    if len(by_rank) != (dist.get_world_size() if dist.is_initialized() else 1):
        raise ValueError(
            f"{checkpoint} holds {len(tables)} SoftTarget tables, which cannot be merged or "
            f"divided: resume on {len(by_rank)} ranks, as before"
        )
    return by_rank[dist.get_rank()]


def check_table(saved: SavedTable, checkpoint: Path, fingerprint: Fingerprint) -> None:
    path = checkpoint / saved.name
    if not path.exists():
        raise FileNotFoundError(
            f"cannot resume without the SoftTarget table {path}; save_only_model and a plain "
            "Trainer do not write it. To start a new table from these weights, load them "
            "with from_pretrained and call train() without resume_from_checkpoint"
        )
    if difference := first_difference(saved.fingerprint, fingerprint):
        raise ValueError(
            f"the SoftTarget table {path} was made for other tokens or labels, or for these in "
            f"another order (they differ in the {difference}): resume with the same training set, "
            f"shuffled and packed as before. {_TO_GO_ON}"
        )


def load_table(criterion: SoftTargetLoss, saved: SavedTable, checkpoint: Path) -> None:
    """Call it on every rank."""
    path = checkpoint / saved.name
    if saved.ranks not in (None, ranks_sharing(criterion)):
        raise ValueError(
            f"the SoftTarget table {path} belongs to ranks {saved.ranks}, but this criterion is "
            f"shared by ranks {ranks_sharing(criterion)}: give it sync and process_group as before"
        )
    # Class weights are in the state too, but they are an option, which is settled by now.
    stand_in = {}
    if saved.options:
        has_weight = saved.options["weight"] is not None
        stand_in = {"weight": torch.ones(criterion.num_classes) if has_weight else None}
    with assigned(criterion, **stand_in):
        if path.is_dir():
            state_dict_loader.load(
                {"criterion": criterion},
                checkpoint_id=path,
                process_group=criterion.process_group,
            )
        else:
            criterion.load_state_dict(load_file(path))


def _write_list(trainer: Trainer, checkpoint: Path, **entries: Any) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    if trainer.args.should_save:
        (checkpoint / _LIST).write_text(json.dumps({"format": _FORMAT} | entries), encoding="utf-8")


def _read_list(checkpoint: Path) -> tuple[list[SavedTable], SavedDistillation | None]:
    if not (checkpoint / _LIST).is_file():
        return [], None
    try:
        listed = json.loads((checkpoint / _LIST).read_text(encoding="utf-8"))
        if listed["format"] > _FORMAT:
            raise RuntimeError(f"{checkpoint / _LIST} was written by a newer softtarget_ext")
        if not listed["tables"]:
            return [], SavedDistillation(**listed["distillation"])
        return [SavedTable(**entry) for entry in listed["tables"]], None
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{checkpoint / _LIST} is damaged: {error!r}") from error


def _unlisted_table(checkpoint: Path, criterion: SoftTargetLoss) -> SavedTable:
    """From a release that wrote no list, and left an earlier run's table beside its own."""
    file = checkpoint / "softtarget.safetensors"
    fingerprint: Fingerprint = {}
    if (checkpoint / "softtarget").is_dir() and (criterion.shard or not file.is_file()):
        return SavedTable("softtarget", None, {}, {}, False)
    if file.is_file():
        with safe_open(file, "pt") as saved:
            fingerprint = saved.metadata() or {}
    return SavedTable(file.name, None, fingerprint, {}, False)
