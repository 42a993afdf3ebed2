"""The samples that ``SFTTrainer`` would train on, made by its own code but with no weights."""

import functools
from typing import Any, NamedTuple

import torch
import transformers
import trl

from .config import Config
from .data import Splits, load_splits
from .tokens import stop_tokens


class Prepared(NamedTuple):
    splits: Splits
    processing_class: Any
    num_classes: int
    is_chat: bool
    stop_tokens: list[int]  # that TRL gives the model's generation config


class _PreparationDone(Exception):
    pass


class _Stop(transformers.Trainer):
    """Takes the place of ``Trainer.__init__``, to which TRL hands what it has prepared."""

    def __init__(self, **arguments: Any) -> None:
        raise _PreparationDone(arguments)


class _Preparer(trl.SFTTrainer, _Stop):
    pass


def prepare(config: Config) -> Prepared:
    args, name = config.training, config.model.model_name_or_path
    splits = load_splits(config)
    sample = next(iter(splits["train"]))
    if "image" in sample or "images" in sample:
        raise ValueError("capture takes text alone, and the data has images")
    is_chat = "input_ids" not in sample and (
        trl.is_conversational(sample) or trl.is_conversational_from_value(sample)
    )

    loading, args.model_init_kwargs = args.model_init_kwargs, None
    source = {key: loading[key] for key in ("revision", "trust_remote_code")}
    model = _without_weights(name, source)
    model.generation_config.eos_token_id = None
    # A model that takes images has a processor, whose chat template may be another.
    takes_images = "image" in model.input_modalities
    kind = transformers.AutoProcessor if takes_images else transformers.AutoTokenizer
    try:
        _Preparer(
            model,
            args,
            train_dataset=splits["train"],
            eval_dataset=splits.get("test"),
            processing_class=kind.from_pretrained(name, **source),
        )
    except _PreparationDone as done:
        (given,) = done.args
    return Prepared(
        {split: given["train_dataset" if split == "train" else "eval_dataset"] for split in splits},
        given["processing_class"],
        model.config.get_text_config().vocab_size,
        is_chat,
        stop_tokens(model),
    )


def _without_weights(name: str, source: dict[str, Any]) -> Any:
    """The model of the class that TRL would load."""
    config = transformers.AutoConfig.from_pretrained(name, **source)
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if kind is None:
            model = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=source["trust_remote_code"]
            )
        else:
            model = kind(config)
    # A cloned chat template adds tokens, whose embeddings would start from the others' mean.
    model.resize_token_embeddings = functools.partial(
        model.resize_token_embeddings, mean_resizing=False
    )
    return model
