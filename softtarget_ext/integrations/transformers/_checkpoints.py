"""The table in a trainer's checkpoint."""

from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver

from ..._module.loss import SoftTargetLoss

_TABLE_FILE = "softtarget.safetensors"
_SHARDS_FOLDER = "softtarget"


def save_table(
    criterion: SoftTargetLoss, checkpoint: str, fingerprint: str | None, is_writer: bool
) -> None:
    """Call it on every rank. ``fingerprint`` stands for the numbering of the tokens."""
    if criterion.shard:
        state_dict_saver.save(
            {"criterion": criterion}, checkpoint_id=Path(checkpoint, _SHARDS_FOLDER)
        )
    elif is_writer:
        metadata = None if fingerprint is None else {"tokens": fingerprint}
        save_file(criterion.state_dict(), Path(checkpoint, _TABLE_FILE), metadata)


def load_table(criterion: SoftTargetLoss, checkpoint: str, fingerprint: str | None) -> None:
    file, shards = Path(checkpoint, _TABLE_FILE), Path(checkpoint, _SHARDS_FOLDER)
    if shards.is_dir():
        state_dict_loader.load({"criterion": criterion}, checkpoint_id=shards)
        return
    if not file.is_file():
        raise FileNotFoundError(
            f"cannot resume without the SoftTarget table {file}; save_only_model and a plain "
            "Trainer do not write it. To start a new table from these weights, load them "
            "with from_pretrained and call train() without resume_from_checkpoint"
        )
    with safe_open(file, "pt") as saved:
        if (saved.metadata() or {}).get("tokens") != fingerprint:
            raise ValueError(
                f"the SoftTarget table {file} was made for other tokens, or for these in another "
                "order: resume with the same training set, shuffled and packed as before"
            )
    criterion.load_state_dict(load_file(file))
