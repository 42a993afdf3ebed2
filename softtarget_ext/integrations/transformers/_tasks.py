"""What a model predicts, and which models and settings SoftTarget cannot train."""

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import Trainer

IGNORED = -100  # the label that Transformers gives to padding and prompts

_SINGLE_LABEL = "single_label_classification"
_UNSUPPORTED_HEADS = {
    "QuestionAnswering": "question answering, whose classes are positions in the input",
    "ForMaskedLM": "masked language modelling, whose labelled tokens change at each epoch",
}


class Task(enum.Enum):
    SEQUENCE_CLASSIFICATION = enum.auto()  # one label for each item, images included
    TOKEN_CLASSIFICATION = enum.auto()
    CAUSAL = enum.auto()
    SEQ2SEQ = enum.auto()

    @property
    def labels_tokens(self) -> bool:
        return self is not Task.SEQUENCE_CLASSIFICATION

    @property
    def generates(self) -> bool:
        return self in (Task.CAUSAL, Task.SEQ2SEQ)


def base_model(model: Any) -> Any:
    """The model inside the wrappers of ``torch.compile`` and PEFT."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def output_head(model: nn.Module) -> Any:
    """A language model's projection onto the vocabulary, or None."""
    base = base_model(model)
    return base.get_output_embeddings() if hasattr(base, "get_output_embeddings") else None


def task_of(model: nn.Module, item: Any) -> Task:
    """The task of ``model``. For a class of the user's own, a training item settles it."""
    base = base_model(model)
    for head, task in _UNSUPPORTED_HEADS.items():
        if _is_named(base, head):
            raise ValueError(f"SoftTarget does not support {task}; got a {type(base).__name__}")
    if _is_named(base, "ForTokenClassification"):
        return Task.TOKEN_CLASSIFICATION
    if _is_named(base, "Classification") or _is_named(base, "ForMultipleChoice"):
        return Task.SEQUENCE_CLASSIFICATION
    if hasattr(base, "can_generate") and base.can_generate():
        return Task.SEQ2SEQ if getattr(base.config, "is_encoder_decoder", False) else Task.CAUSAL
    return Task.TOKEN_CLASSIFICATION if _has_token_labels(item) else Task.SEQUENCE_CLASSIFICATION


def class_count(model: nn.Module, task: Task, item: Any) -> int:
    """As far as it shows without running the model."""
    base = base_model(model)
    config: Any = getattr(base, "config", None)
    if task.generates:
        # Not out_features, which PEFT may get wrong. A quantised weight may be packed.
        weight = getattr(output_head(base), "weight", None)
        shape: Any = getattr(weight, "ds_shape", getattr(weight, "shape", ()))  # under ZeRO 3
        is_plain = isinstance(weight, Tensor) and weight.is_floating_point() and len(shape) == 2
        text_config = config.get_text_config(decoder=True)
        count = shape[0] if is_plain else getattr(text_config, "vocab_size", None)
    elif _is_named(base, "ForMultipleChoice"):
        count = len(item["input_ids"]) if "input_ids" in item else None
    else:
        count = getattr(config, "num_labels", None)
    if count is None:
        raise ValueError(
            f"cannot tell how many classes a {type(base).__name__} predicts: "
            "pass softtarget={'num_classes': ...}"
        )
    return int(count)


def refuse_other_losses(trainer: Trainer, task: Task) -> None:
    if trainer.compute_loss_func is not None:
        raise ValueError("the criterion takes the place of compute_loss_func: leave that out")
    if smoothing := trainer.args.label_smoothing_factor:
        raise ValueError(
            f"label_smoothing_factor={smoothing} would have no effect: "
            f"pass label_smoothing={smoothing} to SoftTargetLoss, or in softtarget, instead"
        )
    if getattr(trainer.args, "loss_type", None) == "dft":
        raise ValueError("SoftTarget does not support loss_type='dft': use 'nll'")
    problem = getattr(getattr(trainer.model, "config", None), "problem_type", None)
    if problem not in (None, _SINGLE_LABEL) and not task.labels_tokens:
        raise ValueError(f"the model's problem_type must be {_SINGLE_LABEL!r}, got {problem!r}")


def refuse_split_batches(trainer: Trainer) -> None:
    """The loss runs inside the model, so one call of it must see whole rows and a whole batch."""
    model: Any = trainer.model
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    # FSDP's weights are DTensors too, but whole while the model runs.
    is_split = isinstance(getattr(output_head(model), "weight", None), DTensor) and not any(
        isinstance(module, FSDPModule) for module in model.modules()
    )
    if is_split or trainer.get_tp_size() > 1:
        raise ValueError(
            "SoftTarget does not support tensor parallelism or a vocabulary-parallel head: "
            "use data parallelism"
        )
    if getattr(parallelism, "cp_enabled", False) or getattr(parallelism, "sp_enabled", False):
        raise ValueError("SoftTarget does not support context or sequence parallelism")
    if trainer.args.n_gpu > 1:
        raise ValueError(
            f"Trainer would use nn.DataParallel on these {trainer.args.n_gpu} GPUs, which "
            "SoftTarget does not support here: launch with torchrun, or make one GPU visible"
        )


def _is_named(model: nn.Module, part: str) -> bool:
    return any(part in cls.__name__ for cls in type(model).__mro__)


def _has_token_labels(item: Any) -> bool:
    if not isinstance(item, Mapping) or "labels" not in item or "input_ids" not in item:
        return False
    if np.ndim(item.get("index", 0)):  # the user has numbered the rows
        return False
    labels = np.asarray(item["labels"])
    return labels.dtype.kind in "iu" and labels.shape == (len(item["input_ids"]),)
