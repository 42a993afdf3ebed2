"""One fine-tuning run, with the optimiser and schedule of Transformers' ``Trainer``.

Its held-out figures are taken before and after temperature scaling.
"""

import copy
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softtarget_ext import SoftTargetLoss

from ..paper.training import calibration_error
from ..results import Result
from .optimizer import Optimizer
from .studies import Setting
from .tasks import Banking77, Examples, Top

_POSITIONS_PER_BATCH = 512
_LOGITS_IN_CACHE = 2**16


class Predictions(NamedTuple):
    logits: list[Tensor]  # in parts that fit the processor's cache
    labels: list[Tensor]

    def parts(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip((logits.float() for logits in self.logits), self.labels, strict=True)


def batches(examples: Examples) -> Iterator[Tensor]:
    """The examples' numbers, grouped by length so that little is padded."""
    size = _POSITIONS_PER_BATCH // int(examples.lengths.median())
    yield from examples.lengths.argsort(stable=True).split(size)


@torch.no_grad()
def predict(model: Top, examples: Examples) -> Predictions:
    model.eval()
    predictions = Predictions([], [])
    rows = max(1, _LOGITS_IN_CACHE // model.head.out_features)
    for batch in map(examples.select, batches(examples)):
        with model.autocast():
            predictions.logits.extend(model.head(model(batch)).split(rows))
        predictions.labels.extend(batch.labels.split(rows))
    return predictions


def mean_loss(predictions: Predictions, temperature: float = 1.0) -> float:
    losses = [
        F.cross_entropy(logits / temperature, labels, reduction="none")
        for logits, labels in predictions.parts()
    ]
    return torch.cat(losses).mean().item()


def score(predictions: Predictions, temperature: float) -> dict[str, float]:
    confidence = torch.cat([logits.softmax(1).amax(1) for logits, _ in predictions.parts()])
    predicted = torch.cat([torch.from_numpy(x.numpy().argmax(1)) for x, _ in predictions.parts()])
    correct = (predicted == torch.cat(predictions.labels)).float()
    return {
        "loss": mean_loss(predictions),
        "scaled_loss": mean_loss(predictions, temperature),
        "accuracy": correct.mean().item(),
        "calibration_error": calibration_error(confidence, correct).item(),
    }


def fit_temperature(predictions: Predictions) -> float:
    """The temperature with the least loss, by Newton's method. The loss is convex in 1 / T."""
    inverse = 1.0
    for _ in range(20):
        slope = curvature = 0.0
        for logits, labels in predictions.parts():
            margins = logits - logits.gather(1, labels[:, None])
            weighted = (inverse * margins).softmax(1).mul_(margins)
            means = weighted.sum(1)
            slope += means.sum().item()
            curvature += (weighted.mul_(margins).sum() - means.square().sum()).item()
        step = min(max(slope / curvature, -inverse / 3), inverse / 3)
        inverse -= step
        if abs(step) < 0.01:  # the error is now about the square of this
            break
    return 1 / inverse


def run(
    task: Banking77, setting: Setting, loss_to_beat: float = math.inf, bfloat16: bool = False
) -> Result:
    """Each epoch's validation loss, and held-out figures at the best epoch and at the last.

    A run that does not beat ``loss_to_beat`` has lost the search, and never sees the test split.
    """
    start = time.process_time()
    splits = task.splits(setting)
    train, validation = splits.pop("train"), splits.pop("validation")
    torch.manual_seed(setting.seed)
    model = task.top()
    model.bfloat16 = bfloat16
    trainer = _Trainer(model, train, setting)
    losses: list[float] = []
    for _ in range(setting.epochs):
        trainer.train_epoch()
        predictions = predict(model, validation)
        losses.append(mean_loss(predictions))
        if losses[-1] == min(losses):
            best_model, best_predictions = copy.deepcopy(model), predictions
    result: Result = {"validation_loss": losses, "table_bytes": trainer.table_bytes()}
    if min(losses) < loss_to_beat:
        result["best"] = result["last"] = _figures(model, predictions, splits)
        if best_predictions is not predictions:
            result["best"] = _figures(best_model, best_predictions, splits)
    return {**result, "cpu_seconds": round(time.process_time() - start)}


def _figures(model: Top, validation: Predictions, splits: dict[str, Examples]) -> Result:
    temperature = fit_temperature(validation)
    figures = {name: score(predict(model, split), temperature) for name, split in splits.items()}
    return {"temperature": temperature, **figures}


class _Trainer:
    def __init__(self, model: Top, train: Examples, setting: Setting) -> None:
        self._model, self._train, self._setting = model, train, setting
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = setting.dropout
        steps = setting.epochs * math.ceil(len(train.labels) / setting.batch_size)
        self._optimizer = Optimizer(model, setting.learning_rate, steps)
        # A generator apart from dropout's gives every setting the same batches.
        self._generator = torch.Generator().manual_seed(setting.seed)
        self._rows = torch.arange(len(train.labels))
        self._criterion = self._build_criterion() if setting.gamma else None

    def train_epoch(self) -> None:
        self._model.train()
        order = torch.randperm(len(self._rows), generator=self._generator)
        for index in order.split(self._setting.batch_size):
            with self._model.autocast():
                loss = self._loss(index)
            self._optimizer.descend(loss)

    def table_bytes(self) -> int:
        tensors = self._criterion.state_dict().values() if self._criterion else ()
        return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))

    def _loss(self, index: Tensor) -> Tensor:
        batch, head = self._train.select(index), self._model.head
        hidden = self._model(batch)
        if self._criterion is not None:
            return self._criterion.linear(
                hidden, head.weight, batch.labels, self._rows[index], linear_bias=head.bias
            )
        logits, smoothing = head(hidden), self._setting.label_smoothing
        return F.cross_entropy(logits, batch.labels, label_smoothing=smoothing)

    def _build_criterion(self) -> SoftTargetLoss:
        model, setting = self._model, self._setting
        return SoftTargetLoss(
            self._rows.numel(),
            model.head.out_features,
            draws=setting.draws,
            gamma=setting.gamma,
            burn_in=setting.burn_in,
            update_every=setting.update_every,
            label_smoothing=setting.label_smoothing,
        )
