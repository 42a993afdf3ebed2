"""The training loss of TRL's ``SFTTrainer``, whose own fused head never calls cross-entropy."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._module.loss import SoftTargetLoss
from ._head import Head
from ._loss import BatchLoss
from ._numbering import label_key
from ._tasks import IGNORED


def is_sft_loss(compute_loss: Any) -> bool:
    module = sys.modules.get("trl.trainer.sft_trainer")  # TRL is optional, and slow to import
    return module is not None and compute_loss is module.SFTTrainer.compute_loss


def refuse_other_sft_losses(args: Any) -> None:
    if getattr(args, "loss_type", None) == "dft":
        raise ValueError("SoftTarget does not support loss_type='dft': use 'nll'")


def sft_loss(
    trainer: Any,
    model: nn.Module,
    batch: Mapping[str, Any],
    criterion: SoftTargetLoss,
    head: Head | None,
    num_items_in_batch: Tensor | int | None,
) -> tuple[Tensor, Any]:
    """The loss and the model's outputs. TRL weighs the router's loss in its own way."""
    options = {"use_cache": False}
    if trainer.aux_loss_enabled:
        options["output_router_logits"] = True
    summed = BatchLoss(criterion, head, reduction="sum")
    outputs = summed.run(lambda inputs: model(**inputs | options), batch)

    accelerator, steps = trainer.accelerator, 1
    if num_items_in_batch is None:
        key = label_key(batch)
        count = (batch[key][:, int(key == "labels") :] != IGNORED).sum()
    else:
        count, steps = num_items_in_batch, trainer.current_gradient_accumulation_steps
    loss = summed.value / torch.as_tensor(count).clamp(min=1).to(summed.value.device)
    if num_items_in_batch is not None and trainer.args.average_tokens_across_devices:
        loss = loss * accelerator.num_processes

    metrics = trainer._metrics["train"]
    if trainer.aux_loss_enabled:
        loss = loss + trainer.router_aux_loss_coef * outputs.aux_loss / steps
        metrics["aux_loss"].append(accelerator.gather(outputs.aux_loss.detach()).mean().item())
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    trainer._total_train_tokens += accelerator.gather(mask.sum()).sum().item()
    metrics["num_tokens"] = [trainer._total_train_tokens]
    return loss, outputs
