"""``softtarget sft``: what ``trl sft`` does, with the trainer that has soft targets."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trl

from ..integrations.trl import SoftTargetSFTTrainer
from . import data, tokens
from .config import Config, parse
from .folder import Folder, is_captured


def sft(options: argparse.Namespace, keys: Mapping[str, Any], flags: list[str]) -> None:
    config = parse(keys, flags, options.softtarget)
    args, name = config.training, config.script.dataset_name
    if name and is_captured(Path(name).expanduser()):
        trainer = _trainer_for_folder(config, Folder(name))
    else:
        trainer = _trainer(config, data.load_splits(config))
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model(args.output_dir)
    trainer.accelerator.print(f"Saved the model in {args.output_dir}")
    if args.push_to_hub:
        is_local = name and Path(name).expanduser().exists()
        trainer.push_to_hub(dataset_name=None if is_local else name)
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()


def _trainer(config: Config, splits: data.Splits) -> Any:
    return SoftTargetSFTTrainer(
        model=config.model.model_name_or_path,
        args=config.training,
        train_dataset=splits["train"],
        eval_dataset=splits.get("test"),
        quantization_config=trl.get_quantization_config(config.model),
        peft_config=trl.get_peft_config(config.model),
        softtarget=config.softtarget,
    )


def _trainer_for_folder(config: Config, folder: Folder) -> Any:
    args, manifest = config.training, folder.read_manifest()
    for name in tokens.PREPARATION:
        captured, given = manifest["settings"][name], getattr(args, name)
        if captured != given:
            raise ValueError(
                f"{folder.path} was captured with {name}={captured!r}, and this run has {given!r}: "
                "give both commands the same"
            )
    streaming = config.script.dataset_streaming or config.mixture.streaming
    splits = {split: folder.load(split, streaming) for split in data.split_names(config)}

    # The samples are already masked, cut and packed, and no longer conversations.
    args.dataset_kwargs = (args.dataset_kwargs or {}) | {"skip_prepare_dataset": True}
    args.assistant_only_loss = False
    trainer = _trainer(config, splits)
    tokens.check_student(trainer.processing_class, manifest["tokenizer"], str(folder.path))

    # Given conversations, TRL would make the model stop at the end of its turn.
    stops = tokens.stop_tokens(trainer.model)
    if added := [token for token in manifest["stop_tokens"] if token not in stops]:
        trainer.model.generation_config.eos_token_id = stops + added
    return trainer
