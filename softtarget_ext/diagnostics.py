"""Looks into the table: which classes a model confuses, and which labels it doubts."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._checks import check_is_tensor
from ._module.loss import SoftTargetLoss
from ._ops.inputs import to_int64
from ._tables.saved_state import row_chunks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["LabelIssues", "colabel_covariance", "find_label_issues", "plot_colabel_covariance"]

_MAX_NAMED_CLASSES = 50  # more names than this would overlap


class LabelIssues(NamedTuple):
    """Samples in order of suspicion, as four tensors of one length on the table's device."""

    index: Tensor  # type: ignore[assignment]  # hides tuple.index
    """The sample's number."""
    label: Tensor
    """The label it was given."""
    suggested: Tensor
    """The class that its average favours; often the label itself, far down the list."""
    score: Tensor
    """The average's mass on the given label. Low is suspect."""


def find_label_issues(
    criterion: SoftTargetLoss, labels: Tensor | NDArray[Any] | Sequence[int]
) -> LabelIssues:
    """Rank the samples by how little their averaged predictions agree with their labels.

    Samples that have no average yet, or whose label is ``criterion.ignore_index``, are left out.
    The ranking is best before the model has memorised its labels. A sampled table's scores are
    multiples of ``1 / draws``, and ties stay in the order of their samples.

    Args:
        criterion: The loss that the model was trained with.
        labels: One class for each sample, in the order of the training set, such as
            ``train_set.targets``.
    """
    if not isinstance(criterion, SoftTargetLoss):
        raise TypeError(f"criterion must be a SoftTargetLoss, got {type(criterion).__name__}")
    labels = _checked_labels(labels, criterion)
    visits: Any = criterion.visits
    if hasattr(visits, "full_tensor"):  # a sharded table's
        visits = visits.full_tensor()
    is_ranked = (visits > criterion.burn_in) & (labels != criterion.ignore_index)
    index = is_ranked.nonzero()[:, 0]
    labels = labels[index]
    score, suggested = labels.new_empty(len(index), dtype=torch.float32), torch.empty_like(labels)
    for chunk in row_chunks(len(index), criterion.num_classes):
        averages = criterion.averages(index[chunk])
        score[chunk] = averages.gather(1, labels[chunk, None])[:, 0]
        suggested[chunk] = averages.argmax(1)
    score, order = score.sort(stable=True)
    return LabelIssues(index[order], labels[order], suggested[order], score)


@torch.no_grad()
def colabel_covariance(probabilities: Tensor | SoftTargetLoss) -> Tensor:
    """How alike each pair of classes looks to a model: the paper's equations 6 to 8.

    Args:
        probabilities: A criterion with either kind of table, or ``[samples, classes]``, such as
            the softmax of a model's logits. It is read in chunks and never copied whole. Rows of
            zeros, as of samples that have no average, are left out.

    Returns:
        The covariances between classes, float32 ``[classes, classes]``. Entries off the diagonal
        are scaled to span [0, 1], or are 0 if all are equal. The diagonal is 0.
    """
    scatter = _scatter_matrix(*_in_chunks(probabilities))  # dividing by N - 1 would cancel
    noise = 1e-12 * scatter.diagonal().max()
    lowest = scatter.fill_diagonal_(torch.inf).min()
    span = scatter.fill_diagonal_(-torch.inf).max() - lowest
    return scatter.sub_(lowest).div_(span if span > noise else torch.inf).fill_diagonal_(0).float()


def plot_colabel_covariance(
    covariance: Tensor, class_names: Sequence[str] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Draw the result of :func:`colabel_covariance` as a heat map, and return its axes.

    It needs matplotlib: ``pip install softtarget_ext[plots]``.

    Args:
        covariance: ``[classes, classes]``, with entries in [0, 1].
        class_names: One for each class. Of more than 50, evenly spaced ones are shown.
        ax: Where to draw. By default, a new figure with a colour bar.
    """
    check_is_tensor("covariance", covariance)
    if covariance.dim() != 2 or covariance.shape[0] != covariance.shape[1]:
        raise ValueError(
            f"covariance must have shape [classes, classes], got {list(covariance.shape)}: "
            "pass the result of colabel_covariance()"
        )
    classes = len(covariance)
    names = [str(name) for name in (range(classes) if class_names is None else class_names)]
    if len(names) != classes:
        raise ValueError(f"class_names must have {classes} entries, got {len(names)}")
    import matplotlib.pyplot as plt

    axes = plt.subplots(layout="constrained")[1] if ax is None else ax
    image = axes.imshow(covariance.float().numpy(force=True), vmin=0, vmax=1)
    stride = -(-classes // _MAX_NAMED_CLASSES)
    axes.set_xticks(range(0, classes, stride), names[::stride], rotation=90)
    axes.set_yticks(range(0, classes, stride), names[::stride])
    if ax is None:
        axes.figure.colorbar(image, label="scaled covariance")
    return axes


def _in_chunks(source: Tensor | SoftTargetLoss) -> tuple[Iterable[Tensor], int, torch.device]:
    """The rows a few at a time, with their class count and device."""
    if isinstance(source, SoftTargetLoss):
        shape, device = [source.num_samples, source.num_classes], source.visits.device
    else:
        check_is_tensor("probabilities", source)
        if not source.is_floating_point():
            raise TypeError(f"probabilities must be floating-point, got {source.dtype}")
        shape, device = list(source.shape), source.device
    if len(shape) != 2 or shape[1] < 2:
        raise ValueError(
            f"probabilities must have shape [samples, classes] with at least 2 classes, got {shape}"
        )
    samples, classes = shape
    chunks = row_chunks(samples, classes)
    if isinstance(source, Tensor):
        return (source[chunk] for chunk in chunks), classes, device
    ranges = (torch.arange(chunk.start, chunk.stop) for chunk in chunks)
    return map(source.averages, ranges), classes, device


def _scatter_matrix(chunks: Iterable[Tensor], classes: int, device: torch.device) -> Tensor:
    """The summed products of deviations from the mean, over the rows that are not zero."""
    products = torch.zeros(classes, classes, dtype=torch.float64, device=device)
    sums, count, origin = products.new_zeros(classes), 0, None
    for chunk in chunks:
        is_probability = (chunk >= 0) & (chunk <= 1.01)  # an average may round past 1
        if not is_probability.all():
            raise ValueError(
                f"probabilities must lie in [0, 1], got {chunk[~is_probability][0].item()}: "
                "for logits, pass logits.softmax(1)"
            )
        rows = chunk[chunk.any(1)].double()
        if not len(rows):
            continue
        # Measured from one of the rows, what all rows share cancels exactly.
        origin = rows[0].clone() if origin is None else origin
        rows -= origin
        products.addmm_(rows.T, rows)
        sums += rows.sum(0)
        count += len(rows)
    if count < 2:
        raise ValueError(
            f"a covariance needs at least 2 rows that are not zero, got {count}; "
            "a table's rows are zero until burn-in ends"
        )
    products.addr_(sums, sums, alpha=-1 / count)
    return (products + products.T) / 2  # rounding may differ between the two triangles


def _checked_labels(
    labels: Tensor | NDArray[Any] | Sequence[int], criterion: SoftTargetLoss
) -> Tensor:
    if not isinstance(labels, Tensor):
        array = np.array(labels)  # a copy, since torch refuses read-only and reversed arrays
        if array.dtype.kind not in "iu":
            raise TypeError(f"labels must hold class numbers as integers, got {labels!r:.80}")
        labels = torch.from_numpy(array)
    checked = to_int64("labels", labels, criterion.visits.device)
    if checked.shape != (criterion.num_samples,):
        raise ValueError(
            "labels must have one class for each sample of the training set, that is shape "
            f"[{criterion.num_samples}], got {list(checked.shape)}"
        )
    is_invalid = (checked < 0) | (checked >= criterion.num_classes)
    is_invalid &= checked != criterion.ignore_index
    if is_invalid.any():
        sample = int(is_invalid.nonzero()[0])
        raise IndexError(
            f"labels[{sample}] is {int(checked[sample])}, but must lie in "
            f"[0, {criterion.num_classes}) or be ignore_index ({criterion.ignore_index})"
        )
    return checked
