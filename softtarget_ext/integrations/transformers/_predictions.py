"""A model's predictions of a batch's labels, for a pass that does not train."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ._loss import OutputLayer, as_rows, find_output_layer, run_without_loss
from ._numbering import PROBABILITIES, ROWS, without
from ._tasks import Task


class Predictions(NamedTuple):
    """One row for each prediction. ``to_logits`` takes any selection of ``states``."""

    states: Tensor  # the output layer's input, or the logits where that cannot be left out
    labels: Tensor
    rows: Tensor  # the entry of the batch's ROWS that belongs to each label, or NO_ROW
    to_logits: Callable[[Tensor], Tensor]


class Predictor:
    """Runs ``model`` on batches that have ``ROWS``. Call it in evaluation mode.

    With ``may_fuse``, a language model makes no logits, so that the caller can make few at a time.
    """

    def __init__(self, model: nn.Module, task: Task, may_fuse: bool = True) -> None:
        self._model, self._task = model, task
        self._seeks_layer = may_fuse and task.generates
        self._layer: OutputLayer | None = None

    def __call__(self, batch: Mapping[str, Any]) -> Predictions:
        if not self._task.labels_tokens:  # so a teacher needs no loss of its own
            outputs = self._model(**without(batch, "labels", ROWS, PROBABILITIES))
            if not isinstance(outputs, Tensor):
                outputs = outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]
            labels, rows = batch["labels"].flatten(), batch[ROWS].flatten()
            return Predictions(as_rows(outputs), labels, rows, lambda logits: logits)
        if self._seeks_layer:
            self._layer, self._seeks_layer = find_output_layer(self._model, batch), False
        layer = self._layer
        with layer.left_out() if layer else contextlib.nullcontext([]) as hidden:
            _, (call, *_) = run_without_loss(self._model, batch)
        if layer and hidden:
            return Predictions(hidden[0], call.target, call.samples, layer.logits)
        return Predictions(call.logits, call.target, call.samples, lambda logits: logits)
