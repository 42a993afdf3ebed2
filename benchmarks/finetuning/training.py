"""One fine-tuning run, with the optimiser and schedule of Transformers' ``Trainer``."""

import copy
import math
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softtarget_ext import SoftTargetLoss

from ..paper.results import Result
from .scoring import Predictions, batches, fit_temperature, logits_of, mean_loss, predict, score
from .setting import Setting
from .task import Examples, Task, Top


def run(
    task: Task, setting: Setting, loss_to_beat: float = math.inf, bfloat16: bool = False
) -> Result:
    """Each epoch's validation loss, and held-out figures at the best epoch and at the last.

    A run that does not beat ``loss_to_beat`` has lost the search, and never sees the test split.
    """
    start = time.process_time()
    splits = task.splits(setting)
    train, validation = splits.pop("train"), splits.pop("validation")
    torch.manual_seed(setting.seed)
    model = task.top()
    if bfloat16:
        model.use_bfloat16()
    if not setting.epochs:
        predictions = predict(model, validation)
        figures = _figures(model, predictions, splits)
        return {"validation_loss": [mean_loss(predictions)], "best": figures, "last": figures}

    trainer = _Trainer(model, train, setting)
    losses: list[float] = []
    for _ in range(setting.epochs):
        trainer.train_epoch()
        predictions = predict(model, validation)
        losses.append(mean_loss(predictions))
        if losses[-1] == min(losses):
            best_model, best_predictions = _snapshot(model), predictions
    result: Result = {"validation_loss": losses, "table_bytes": trainer.table_bytes()}
    if min(losses) < loss_to_beat:
        result["best"] = result["last"] = _figures(model, predictions, splits)
        if best_predictions is not predictions:
            result["best"] = _figures(best_model, best_predictions, splits)
    return {**result, "cpu_seconds": round(time.process_time() - start)}


def _snapshot(model: Top) -> Top:
    frozen = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, frozen)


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
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(
            self._weights, setting.learning_rate, weight_decay=0, fused=True
        )
        steps = setting.epochs * math.ceil(len(train.labels) / setting.batch_size)
        self._schedule = torch.optim.lr_scheduler.LinearLR(self._optimizer, 1, 0, steps)
        # A generator apart from dropout's gives every setting the same batches.
        self._generator = torch.Generator().manual_seed(setting.seed)
        self._rows = torch.arange(train.labels.numel()).view(train.labels.shape)
        self._criterion = self._build_criterion() if setting.gamma else None

    def train_epoch(self) -> None:
        self._model.train()
        order = torch.randperm(len(self._rows), generator=self._generator)
        for index in order.split(self._setting.batch_size):
            with self._model.autocast():
                loss = self._loss(index)
            loss.backward()
            nn.utils.clip_grad_norm_(self._weights, 1.0)
            self._optimizer.step()
            self._schedule.step()
            self._optimizer.zero_grad()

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
        logits, smoothing = head(hidden).flatten(0, -2), self._setting.label_smoothing
        return F.cross_entropy(logits, batch.labels.flatten(), label_smoothing=smoothing)

    @torch.no_grad()
    def _build_criterion(self) -> SoftTargetLoss:
        model, setting = self._model, self._setting
        criterion = SoftTargetLoss(
            self._rows.numel(),
            model.head.out_features,
            draws=setting.draws,
            gamma=setting.gamma,
            burn_in=setting.burn_in,
            update_every=setting.update_every,
            label_smoothing=setting.label_smoothing,
        )
        if setting.refresh:
            model.eval()
            for index in batches(self._train):
                logits = logits_of(model, self._train.select(index))
                criterion.observe(logits, self._rows[index].flatten())
        return criterion
