"""Keeps the numbering and the table in step with a trainer's data set and collator."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import Trainer

from ..._data.dataset import is_map_style
from ..._module.loss import SoftTargetLoss
from ._indexed import is_arrow
from ._isolation import keeping_random_state
from ._numbering import Collator, ItemNumbering, TokenNumbering
from ._options import build_criterion, local_visits
from ._tasks import IGNORED, Task, check_criterion, class_count, refuse_split_batches


class TrainingSet:
    """Code may replace a trainer's data set or collator after it is built, to mask prompts."""

    numbering: ItemNumbering
    fingerprint: str | None = None

    def __init__(self, task: Task, options: Mapping[str, Any] | None) -> None:
        """``options`` are None if the criterion is the user's own, which is never resized."""
        self._task, self._options = task, options
        self._dataset: Any = None
        self._collator: Any = None
        self._length = 0

    def number(
        self, trainer: Trainer, dataset: Any, criterion: SoftTargetLoss | None
    ) -> tuple[Any, SoftTargetLoss]:
        """``dataset`` as a loader should read it, and a criterion that fits ``numbering``."""
        refuse_split_batches(trainer)
        _refuse_unnumbered(dataset, trainer.data_collator)
        kept, collator = stock_data(trainer, dataset)
        is_same = dataset is self._dataset and trainer.data_collator is self._collator
        if criterion is not None and is_same and len(dataset) == self._length:
            return kept, criterion

        numbering = self._new_numbering(trainer, kept, collator)
        if criterion is None:
            criterion = self._new_criterion(trainer, dataset, numbering.num_rows)
        elif self._dataset is not None and not self._keeps_rows(numbering, dataset):
            _follow_new_data(criterion, numbering.num_rows, may_resize=self._options is not None)
        _check_fit(criterion, numbering.num_rows)
        self.numbering, self.fingerprint = numbering, numbering.fingerprint
        self._dataset, self._collator, self._length = dataset, trainer.data_collator, len(dataset)
        return kept, criterion

    def _new_numbering(self, trainer: Trainer, dataset: Any, collator: Collator) -> ItemNumbering:
        if not self._task.labels_tokens:
            return ItemNumbering(dataset, collator)
        show_progress = not trainer.args.disable_tqdm and trainer.is_world_process_zero()
        with keeping_random_state(trainer.args.device):
            return TokenNumbering(dataset, collator, self._task, show_progress)

    def _new_criterion(self, trainer: Trainer, dataset: Any, rows: int) -> SoftTargetLoss:
        options = dict(self._options or {})
        if "num_classes" not in options:
            model: Any = trainer.model
            options["num_classes"] = class_count(model, self._task, first_item(trainer, dataset))
        criterion = build_criterion(rows, self._task, options, trainer.args.device)
        check_criterion(criterion)
        return criterion

    def _keeps_rows(self, numbering: ItemNumbering, dataset: Any) -> bool:
        if self._task.labels_tokens:
            return numbering.fingerprint == self.fingerprint
        return dataset is self._dataset and len(dataset) == self._length


def stock_data(trainer: Trainer, dataset: Any) -> tuple[Any, Collator]:
    """The data set and collator that ``Trainer`` gives its loader, without the unused columns."""
    if is_arrow(dataset):
        return trainer._remove_unused_columns(dataset, "Training"), trainer.data_collator
    return dataset, trainer._get_collator_with_removed_columns(trainer.data_collator, "Training")


def first_item(trainer: Trainer, dataset: Any) -> Any:
    """None for a stream, which reading could use up."""
    if not is_map_style(dataset):
        return None
    if len(dataset) == 0:
        raise ValueError("train_dataset is empty")
    with keeping_random_state(trainer.args.device):
        return dataset[0]


def _refuse_unnumbered(dataset: Any, collator: Any) -> None:
    if not is_map_style(dataset):
        raise TypeError(
            f"SoftTarget does not support a stream with no sample numbers, and cannot number this "
            f"{type(dataset).__name__}: use a map-style data set. For sequence classification, a "
            "stream may give each item an 'index', with criterion= in place of softtarget="
        )
    if getattr(collator, "mlm", False):
        raise ValueError(
            "SoftTarget does not support masked language modelling, whose labelled tokens change "
            f"at each epoch: for a causal model, pass mlm=False to {type(collator).__name__}"
        )


def _follow_new_data(criterion: SoftTargetLoss, rows: int, may_resize: bool) -> None:
    if local_visits(criterion).any():
        raise ValueError(
            "the training set or its labels have changed, but the SoftTarget table holds averages "
            "for the earlier ones: call trainer.criterion.reset() first"
        )
    if may_resize:
        criterion.reindex(torch.full((rows,), -1))


def _check_fit(criterion: SoftTargetLoss, rows: int) -> None:
    if criterion.num_samples < rows:
        raise ValueError(
            f"the training set has {rows} labels, each of which needs a row, but the criterion has "
            f"num_samples={criterion.num_samples}: pass softtarget={{}} and the trainer sizes it"
        )
    if criterion.ignore_index != IGNORED:
        raise ValueError(
            f"ignore_index must be {IGNORED}, as in Transformers, got {criterion.ignore_index}"
        )
