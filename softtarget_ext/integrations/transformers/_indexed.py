"""Sequence classification with a criterion of the user's own, where items carry an ``"index"``.

The model never sees the labels, so it needs no loss of its own.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._data.dataset import IndexedDataset, is_map_style
from ..._module.loss import SoftTargetLoss
from ..._warnings import warn

_RENAME = (
    "If that column is not the sample number, rename it, and the trainer numbers items by position"
)


def is_arrow(dataset: Any) -> bool:
    datasets = sys.modules.get("datasets")  # it is optional
    return datasets is not None and isinstance(dataset, datasets.Dataset)


def with_index(dataset: Any) -> Any:
    """``dataset`` if its items have an ``"index"``, or else one that numbers them by position."""
    if not is_map_style(dataset):
        return dataset
    if "index" in dataset[0]:
        _check_distinct(dataset)
        return dataset
    # Trainer reads a column of lengths only from a real Dataset. A transform may drop a column.
    is_plain = is_arrow(dataset) and dataset.format["type"] != "custom"
    if is_plain and "index" not in dataset.column_names:
        return dataset.add_column("index", np.arange(len(dataset)))
    return IndexedDataset(dataset)


def indexed_loss(
    criterion: SoftTargetLoss, model: nn.Module, inputs: Mapping[str, Any]
) -> tuple[Tensor, Any]:
    """The loss, and the model's outputs as ``Trainer`` expects them."""
    require_keys(inputs, "labels", *(["index"] if model.training else []))
    outputs = model(**without(inputs, "labels", "index"))
    logits = logits_of(outputs)
    _refuse_multi_label(inputs["labels"], logits)
    loss = criterion(logits, inputs["labels"], inputs.get("index"))
    return loss, (outputs if isinstance(outputs, Mapping) else (loss, *outputs))


def require_keys(inputs: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if key not in inputs:
            raise ValueError(
                f"the batch has no {key!r}, only {sorted(inputs)}: the training set's items "
                "must have it, and the data collator must keep it. A stream must yield its own "
                "sample numbers"
            )


def logits_of(outputs: Any) -> Tensor:
    """From the outputs of a model that was given no labels."""
    if isinstance(outputs, Tensor):
        return outputs
    logits: Tensor = outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]
    return logits


def without(inputs: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in inputs.items() if key not in keys}


def _refuse_multi_label(labels: Tensor, logits: Tensor) -> None:
    """Labels shaped as the logits are class probabilities only if each row sums to 1."""
    if labels.shape == logits.shape:
        sums = labels.sum(1, dtype=torch.float32)
        if labels.is_floating_point() and not (
            ((sums - 1).abs() > 0.02).any() | (labels < 0).any()
        ):
            return
    elif not labels.is_floating_point():
        return
    raise ValueError(
        "SoftTarget does not support multi-label classification or regression: labels must be "
        f"class numbers, or probabilities that sum to 1, got {labels.dtype} {list(labels.shape)}"
    )


def _check_distinct(dataset: Any) -> None:
    """Other data sets may be slow to read whole, and are left to the criterion's label check."""
    if is_arrow(dataset) and "index" in dataset.column_names:
        names = [name for name in ("index", "label", "labels") if name in dataset.column_names]
        items = dataset.with_format(None).select_columns(names).to_list()
    elif isinstance(dataset, list | tuple):
        items = dataset
    else:
        return
    first: dict[int, int] = {}
    repeat = None
    for position, item in enumerate(items):
        if np.ndim(item["index"]):
            return
        earlier = first.setdefault(int(item["index"]), position)
        if earlier == position:
            continue
        repeat = f"items {earlier} and {position} both have the 'index' {int(item['index'])}"
        if not np.array_equal(_label_of(items[earlier]), _label_of(item)):
            raise ValueError(f"{repeat}, and different labels. {_RENAME}")
    if repeat:
        warn(f"{repeat}, so they share one average. {_RENAME}")


def _label_of(item: Mapping[str, Any]) -> Any:
    return item.get("label", item.get("labels"))
