"""A model's predictions of a batch's labels, for a pass that does not train."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._head import OutputLayer, leaving_out
from ._labels import Interception, LossArguments, as_rows, at_positions
from ._numbering import NO_ROW, PROBABILITIES, ROWS, label_key, without
from ._tasks import IGNORED, Task


class Predictions(NamedTuple):
    """One row for each prediction. ``to_logits`` takes any selection of ``states``."""

    states: Tensor  # the output layer's input, or the logits where that cannot be left out
    labels: Tensor
    rows: Tensor  # the entry of the batch's ROWS that belongs to each label, or NO_ROW
    to_logits: Callable[[Tensor], Tensor]


class Predictor:
    """Runs ``model`` on batches that have ``ROWS``. Call it in evaluation mode.

    Where it can, a language model makes no logits, so that the caller can make few at a time.
    """

    def __init__(self, model: nn.Module, task: Task) -> None:
        self._model, self._task, self._layer = model, task, OutputLayer(model)

    def __call__(self, batch: Mapping[str, Any]) -> Predictions:
        if not self._task.labels_tokens:  # so a teacher needs no loss of its own
            outputs = self._model(**without(batch, "labels", ROWS, PROBABILITIES))
            if not isinstance(outputs, Tensor):
                outputs = outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]
            labels, rows = batch["labels"].flatten(), batch[ROWS].flatten()
            return Predictions(as_rows(outputs), labels, rows, lambda logits: logits)
        calls: list[LossArguments] = []

        def note(call: LossArguments) -> Tensor:
            calls.append(call)
            return call.logits.new_zeros(call.target.shape if call.reduction == "none" else ())

        is_left_out = self._task.generates and not self._layer.obstacle(batch)
        with leaving_out(self._layer if is_left_out else None) as heads:
            Interception(batch, note).run(lambda inputs: self._model(**inputs))
        logits, labels, positions = calls[0][:3]
        if self._task is Task.CAUSAL and _predicts_its_inputs(batch, labels):
            positions = positions.view(batch["labels"].shape).roll(-1, 1)
            positions[:, -1] = -1
            positions = positions.flatten()
            labels = at_positions(labels, positions, IGNORED)
        rows = at_positions(batch[ROWS].flatten(), positions, NO_ROW)
        rows = rows.masked_fill(labels == IGNORED, NO_ROW)
        if heads:
            return Predictions(heads[0].hidden, labels, rows, heads[0].logits)
        return Predictions(logits, labels, rows, lambda logits: logits)


@contextlib.contextmanager
def gathering_weights(model: nn.Module) -> Iterator[None]:
    """Lets a model run that ZeRO 3 has partitioned, but that no DeepSpeed engine runs.

    Its blocks are gathered one at a time, and the rest throughout. Enter it on every rank.
    """
    if not any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        yield
        return
    from deepspeed import zero

    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    inner = {module for each in lists for block in each for module in block.modules()}
    blocks = [block for each in lists if each not in inner for block in each]
    rest = dict.fromkeys(
        parameter
        for module in model.modules()
        if module not in inner
        for parameter in module.parameters(recurse=False)
    )
    with zero.GatheredParameters(list(rest)), contextlib.ExitStack() as hooks:
        running = hooks.enter_context(contextlib.ExitStack())

        def gather(block: nn.Module, _: Any) -> None:
            own = [parameter for parameter in block.parameters() if parameter not in rest]
            running.enter_context(zero.GatheredParameters(own))

        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(gather))
            hooks.enter_context(block.register_forward_hook(lambda *_: running.close()))
        yield


def _predicts_its_inputs(batch: Mapping[str, Any], target: Tensor) -> bool:
    """Whether the model, as BART's decoder does, has left it to its caller to shift the labels."""
    labels, tokens = batch[label_key(batch)].flatten().to(target), batch.get("input_ids")
    if tokens is None or tokens.numel() != len(labels) or label_key(batch) != "labels":
        return False
    is_input = (labels == tokens.flatten().to(target)) | (labels == IGNORED)
    return torch.equal(labels, target) and bool(is_input.all())
