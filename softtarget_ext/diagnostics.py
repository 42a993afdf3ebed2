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
_MAX_COVARIANCE_CLASSES = 2**15  # ImageNet-21k has 21,841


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
    multiples of ``1 / draws``, and ties stay in the order of their samples. Its time goes by the
    draws, whatever the class count.

    Args:
        criterion: The loss that the model was trained with.
        labels: One class for each sample, in the order of the training set, such as
            ``train_set.targets``.
    """
    if not isinstance(criterion, SoftTargetLoss):
        raise TypeError(f"criterion must be a SoftTargetLoss, got {type(criterion).__name__}")
    labels = _checked_labels(labels, criterion)
    criterion.averages(labels[:0])  # raises if the table cannot be used, as its attributes do not
    if criterion.draws is None:
        visits = criterion.visits
        score, suggested = _judge_averages(criterion.ema, labels)
    elif hasattr(criterion.visits, "full_tensor"):  # sharded, in a distributed job
        visits, score, suggested = _judge_blocks(criterion.drawn, criterion.visits, labels)
    else:
        visits = criterion.visits
        score, suggested = _judge_draws(criterion.drawn, labels)
    index = ((visits > criterion.burn_in) & (labels != criterion.ignore_index)).nonzero()[:, 0]
    score, order = score[index].sort(stable=True)
    index = index[order]
    return LabelIssues(index, labels[index], suggested[index], score)


@torch.no_grad()
def colabel_covariance(probabilities: Tensor | SoftTargetLoss) -> Tensor:
    """How alike each pair of classes looks to a model: the paper's equations 6 to 8.

    It takes up to 32,768 classes, and needs 8 bytes for each pair of them.

    Args:
        probabilities: A criterion with either kind of table, or ``[samples, classes]``, such as
            the softmax of a model's logits. It is read in chunks and never copied whole. Rows of
            zeros, as of samples that have no average, are left out.

    Returns:
        The covariances between classes, float32 ``[classes, classes]``. Entries off the diagonal
        are scaled to span [0, 1], or are 0 if all are equal. The diagonal is 0.
    """
    chunks, classes, device = _in_chunks(probabilities)
    strips = _scatter_strips(chunks, classes, device)  # dividing by N - 1 would cancel
    noise = 1e-12 * max(strip.diagonal().max().item() for _, strip in strips)
    lowest = min(_with_diagonal(strip, torch.inf).min().item() for _, strip in strips)
    span = max(_with_diagonal(strip, -torch.inf).max().item() for _, strip in strips) - lowest
    covariance = torch.empty(classes, classes, dtype=torch.float32, device=device)
    for rows, strip in strips:
        _with_diagonal(strip.sub_(lowest).div_(span if span > noise else torch.inf), 0)
        covariance[rows, rows.start :] = strip
        covariance[rows.start :, rows] = strip.T
    return covariance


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


def _judge_averages(ema: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's mass on its label, and its first most likely class."""
    in_range = labels.clamp(0, ema.shape[1] - 1)  # an ignored label may be anything
    return ema.gather(1, in_range[:, None])[:, 0], ema.argmax(1)


def _judge_draws(drawn: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The same from a sampled table, with no row as long as the class count."""
    score, suggested = torch.empty_like(labels, dtype=torch.float32), torch.empty_like(labels)
    for chunk in row_chunks(*drawn.shape):
        draws = drawn[chunk].sort(1).values
        counts = torch.searchsorted(draws, draws, right=True) - torch.searchsorted(draws, draws)
        suggested[chunk] = draws.gather(1, counts.argmax(1, keepdim=True))[:, 0]
        score[chunk] = (draws == labels[chunk, None]).sum(1)
    return score.div_(drawn.shape[1]), suggested


def _judge_blocks(drawn: Any, visits: Any, labels: Tensor) -> list[Tensor]:
    """Visits, scores and classes of all samples. Each rank reads its block, and sends no draws."""
    from torch.distributed.tensor import DTensor, distribute_tensor  # slow to import

    layout = visits.device_mesh, visits.placements
    own_labels = distribute_tensor(labels, *layout, src_data_rank=None).to_local()
    blocks = visits.to_local(), *_judge_draws(drawn.to_local(), own_labels)
    return [
        DTensor.from_local(block, *layout, shape=visits.shape, stride=(1,)).full_tensor()
        for block in blocks
    ]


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
    if classes > _MAX_COVARIANCE_CLASSES:
        raise ValueError(
            f"colabel_covariance takes at most {_MAX_COVARIANCE_CLASSES:,} classes, got "
            f"{classes:,}, for which it would need {8 * classes**2 / 1e9:.0f} GB. Pass the columns "
            "of the classes that interest you, as in criterion.averages(index)[:, classes]"
        )
    chunks = row_chunks(samples, classes)
    if isinstance(source, Tensor):
        return (source[chunk] for chunk in chunks), classes, device
    ranges = (torch.arange(chunk.start, chunk.stop) for chunk in chunks)
    return map(source.averages, ranges), classes, device


def _scatter_strips(
    chunks: Iterable[Tensor], classes: int, device: torch.device
) -> list[tuple[slice, Tensor]]:
    """The summed products of deviations from the mean, over the rows that are not zero.

    The matrix is symmetric, so each strip of its rows starts at the diagonal. That halves the
    memory and the work.
    """
    sums, count, origin = torch.zeros(classes, dtype=torch.float64, device=device), 0, None
    strips = [
        (part, sums.new_zeros(part.stop - part.start, classes - part.start))
        for part in row_chunks(classes, classes)
    ]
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
        for part, strip in strips:
            strip.addmm_(rows[:, part].T, rows[:, part.start :])
        sums += rows.sum(0)
        count += len(rows)
    if count < 2:
        raise ValueError(
            f"a covariance needs at least 2 rows that are not zero, got {count}; "
            "a table's rows are zero until burn-in ends"
        )
    for part, strip in strips:
        strip.addr_(sums[part], sums[part.start :], alpha=-1 / count)
        square = strip[:, : len(strip)]
        square.copy_((square + square.T) / 2)  # rounding may differ between its two triangles
    return strips


def _with_diagonal(strip: Tensor, value: float) -> Tensor:
    strip.diagonal().fill_(value)
    return strip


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
