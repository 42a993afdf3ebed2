"""The top block of a GPT-2 model is fine-tuned on little text. The layers below it run once."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from softtarget_ext import DistillationLoss, SoftTargetLoss
from softtarget_ext.functional import draw_classes

from ..finetuning.optimizer import Optimizer
from ..finetuning.tasks import read_questions
from ..finetuning.training import Predictions, fit_temperature, mean_loss, score
from ..results import Result
from .text import IGNORED, LENGTH, Corpus, Examples

SEQUENCES = {"train": 48, "validation": 48, "test": 128, "other": 48}
BATCH_SIZE = 4
_CHECKPOINTS_PER_EPOCH = 4
_KEPT_TRAININGS = 10


@dataclass(frozen=True)
class Setting:
    learning_rate: float
    epochs: int
    label_smoothing: float = 0.0
    dropout: float = 0.1  # as the model was pretrained
    weight_decay: float = 0.0
    lora_rank: int = 0
    gamma: float = 0.0  # SoftTarget's
    draws: int | None = 16
    base_gamma: float = 0.0  # the share of the loss that 64 draws of the base model have
    averaged: int = 1  # how many of the latest checkpoints the scored weights are the mean of
    interpolation: float = 0.0  # the base model's share of the scored weights
    seed: int = 0
    tested: bool = False

    dataset = "wikitext"


class Top(nn.Module):
    """The last block and its norm. The head is tied to the embeddings, so frozen with them."""

    def __init__(self, corpus: Corpus, setting: Setting) -> None:
        super().__init__()
        body = corpus.model.transformer
        # With no mask, "sdpa" attention is causal.
        self.layers = copy.deepcopy(nn.Sequential(body.h[-1], body.ln_f)).requires_grad_()
        self.head = corpus.head
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = setting.dropout
        if rank := setting.lora_rank:
            matrices = ["c_attn", "c_proj", "c_fc"]
            lora = LoraConfig(r=rank, lora_alpha=rank, target_modules=matrices, fan_in_fan_out=True)
            inject_adapter_in_model(lora, self.layers)
        self.trained = [weight for weight in self.parameters() if weight.requires_grad]

    def forward(self, batch: Examples) -> Tensor:
        return F.linear(self.layers(batch.inputs)[batch.labels != IGNORED], self.head)

    @torch.no_grad()
    def predict(self, examples: Examples) -> Predictions:
        self.eval()
        batches = list(examples.batches())
        return Predictions([*map(self, batches)], [batch.targets for batch in batches])


class Task:
    """Each seed trains on other sequences. BANKING77's questions are the text of another kind."""

    def __init__(self, root: Path, model: str) -> None:
        self._corpus = corpus = Corpus(root, model)
        questions = "\n".join(question["text"] for question in read_questions(root, "test"))
        corpus.sequences["other"] = corpus.cut(questions)
        self.split = functools.cache(self._split)
        # Averaging and interpolation reuse the checkpoints of a run without them.
        self._trained = functools.lru_cache(_KEPT_TRAININGS)(self._train)

    def run(self, setting: Setting) -> Result:
        """Each epoch's validation loss and, if it is tested, figures at the best epoch."""
        training = replace(setting, averaged=1, interpolation=0.0, tested=False)
        model, base, checkpoints = self._trained(training)

        def load(epoch: int) -> None:
            latest = checkpoints[: epoch * _CHECKPOINTS_PER_EPOCH][-setting.averaged :] or [base]
            weights = (sum(latest) / len(latest)).lerp(base, setting.interpolation)
            vector_to_parameters(weights, model.trained)

        validation = {}
        for epoch in range(1, setting.epochs + 1) or [0]:
            load(epoch)
            validation[epoch] = model.predict(self.split("validation"))
        losses = {epoch: mean_loss(predictions) for epoch, predictions in validation.items()}
        result: Result = {"validation_loss": list(losses.values())}
        if setting.tested:
            load(best := min(losses, key=losses.__getitem__))
            test = score(model.predict(self.split("test")), fit_temperature(validation[best]))
            other_loss = mean_loss(model.predict(self.split("other")))
            result |= {"test": test | {"other_loss": other_loss}, "epoch": best}
        return result

    def _split(self, name: str, seed: int = 0) -> Examples:
        tokens, labels = self._corpus.sample(name, SEQUENCES[name], seed)
        body = self._corpus.model.transformer
        hidden = body.wte(tokens) + body.wpe.weight[:LENGTH]
        for block in body.h[:-1]:
            hidden = block(hidden)
        return Examples(hidden, labels)

    def _train(self, setting: Setting) -> tuple[Top, Tensor, list[Tensor]]:
        """The model, its weights at the start, and its weights at each checkpoint."""
        train = self.split("train", setting.seed)
        torch.manual_seed(setting.seed)
        model = Top(self._corpus, setting)
        loss = _loss(model, train, setting)
        steps = math.ceil(len(train.labels) / BATCH_SIZE)
        rate, decay = setting.learning_rate, setting.weight_decay
        optimizer = Optimizer(model, rate, setting.epochs * steps, weight_decay=decay)
        # A generator apart from dropout's gives every setting the same batches.
        generator = torch.Generator().manual_seed(setting.seed)
        base, checkpoints = parameters_to_vector(model.trained).detach(), []
        model.train()
        for epoch in range(setting.epochs):
            for step, (batch, places) in enumerate(train.shuffled(BATCH_SIZE, generator), 1):
                optimizer.descend(loss(model(batch), batch.targets, places))
                while len(checkpoints) < (epoch * steps + step) * _CHECKPOINTS_PER_EPOCH // steps:
                    checkpoints.append(parameters_to_vector(model.trained).detach())
        return model, base, checkpoints


def _loss(
    base: Top, train: Examples, setting: Setting
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """A function of logits, labels and their places."""
    smoothing = setting.label_smoothing
    if not (setting.gamma or setting.base_gamma):
        return lambda logits, labels, _: F.cross_entropy(logits, labels, label_smoothing=smoothing)
    if setting.base_gamma:
        generator = torch.Generator().manual_seed(setting.seed)
        drawn = draw_classes(torch.cat(base.predict(train).logits), 64, generator=generator)
        criterion = DistillationLoss(gamma=setting.base_gamma, label_smoothing=smoothing)
        return lambda logits, labels, places: criterion(logits, labels, drawn[places])
    options = {"gamma": setting.gamma, "draws": setting.draws, "burn_in": 0, "update_every": 1}
    return SoftTargetLoss(len(train.targets), len(base.head), label_smoothing=smoothing, **options)
