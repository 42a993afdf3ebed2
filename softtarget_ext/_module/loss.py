"""The module that takes the place of ``nn.CrossEntropyLoss``."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _compat
from .._data.tracking import Loader, track
from .._ops.inputs import Index
from .._ops.linear.inputs import Head, to_head
from .._options import make_options, with_option
from .._ranks.peers import SHARD_NEEDS_SYNC
from .._tables import make_table
from . import calls, lookups
from .pickling import PickledModule
from .rates import Rates
from .saving import SavedModule
from .usual_call import eager_loss


class SoftTargetLoss(SavedModule, PickledModule, nn.CrossEntropyLoss):
    """Cross-entropy against a blend of each sample's label and its averaged past predictions.

    The loss must know which sample each row is. Either let it watch the loader::

        criterion = SoftTargetLoss(len(train_set), num_classes=10)
        for x, y in criterion.track(train_loader):
            criterion(model(x), y).backward()

    or wrap the data set in :class:`IndexedDataset` and call ``criterion(model(x), y, index)``.
    In evaluation mode, and under ``no_grad`` or ``inference_mode``, it is plain cross-entropy.

    Args:
        num_samples: The size of the training set.
        num_classes: The model's number of outputs.
        draws: Keep this many random draws from each average, from 1 to 256, in
            ``4 * draws + 8`` bytes a sample. None keeps each whole average.
        beta: The share of its old value that an average keeps at an update.
        gamma: The average's share of the target; the label has the rest.
        burn_in: How many visits a sample trains on its label alone.
        update_every: After burn-in, a sample's average moves at one visit in this many.
        weight, ignore_index, reduction, label_smoothing: As in ``nn.CrossEntropyLoss``.
        init: Where an average starts: ``"prediction"`` or ``"label"``.
        lagged: Blend the average as it was before this visit's update.
        online: If ``False``, calls never record; only :meth:`observe` and :meth:`refresh` do.
        check_labels: Warn when a sample comes back with another label, which usually means that
            rows are recorded under the wrong sample.
        shard: With ``draws``, keep a part of the table on each rank. Every call that reads the
            table is then a collective, and its state is made of DTensors.
        backend: ``"auto"``, ``"cuda"``, ``"triton"``, ``"cpu"`` or ``"torch"``.
        device: Where the table starts. It follows the logits from there.
        sync: Under ``torch.distributed``, keep one table on all ranks. Recording calls,
            :meth:`observe` and :meth:`refresh` are then collectives.
        process_group: The ranks that share a table; all of them by default.

    Attributes:
        ema: A dense table's averages, float32 ``[num_samples, num_classes]``; zero until burn-in
            ends.
        drawn: A sampled table's draws, int32 ``[num_samples, draws]``.
        visits: Each sample's count of visits, int32 ``[num_samples]``.
    """

    update_every: int
    init: str
    lagged: bool
    online: bool
    check_labels: bool
    backend: str
    sync: bool

    def __init__(
        self,
        num_samples: int,
        num_classes: int,
        *,
        draws: int | None = None,
        beta: float = 0.7,
        gamma: float = 0.5,
        burn_in: int = 2,
        update_every: int = 2,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        init: str = "prediction",
        lagged: bool = False,
        online: bool = True,
        check_labels: bool = True,
        shard: bool = False,
        backend: str = "auto",
        device: torch.device | str | int | None = None,
        sync: bool = True,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        options = make_options(
            burn_in=burn_in,
            update_every=update_every,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            init=init,
            lagged=lagged,
            online=online,
            check_labels=check_labels,
            backend=backend,
            sync=sync,
        )
        device = torch.get_default_device() if device is None else torch.device(device)
        if shard and not options.sync:
            raise ValueError(SHARD_NEEDS_SYNC)
        table = make_table(num_samples, num_classes, options.burn_in, draws, device, bool(shard))
        super().__init__(options, Rates(beta, gamma, table.device), table, weight)
        self.process_group = process_group

    @classmethod
    def selc(
        cls, num_samples: int, num_classes: int, *, burn_in: int, **options: Any
    ) -> "SoftTargetLoss":
        """Self-ensemble label correction (SELC), for noisy labels.

        The average starts at the label, moves at every visit with ``beta=0.9``, and is the whole
        target. Set ``burn_in`` to end before the model starts to memorise wrong labels.
        ``options`` are the constructor's, and override these settings.
        """
        options = {"init": "label", "beta": 0.9, "gamma": 1.0, "update_every": 1, **options}
        return cls(num_samples, num_classes, burn_in=burn_in, **options)

    @classmethod
    def self_adaptive(
        cls, num_samples: int, num_classes: int, *, burn_in: int, **options: Any
    ) -> "SoftTargetLoss":
        """Self-adaptive training: :meth:`selc`, with confident samples counting for more.

        Each row's loss is weighted by the largest entry of its updated average (1 during
        burn-in), and ``mean`` divides by the sum of those weights.
        """
        criterion = cls.selc(num_samples, num_classes, burn_in=burn_in, **options)
        criterion._options = with_option(criterion._options, "weighs_by_confidence", True)
        return criterion

    @classmethod
    def ps_kd(cls, num_samples: int, num_classes: int, **options: Any) -> "SoftTargetLoss":
        """Progressive self-knowledge distillation: blend the prediction of the previous visit.

        ``gamma`` starts at 0. Raise it linearly before each epoch:
        ``criterion.gamma = 0.8 * (epoch + 1) / epochs``.
        ``options`` are the constructor's, and override these settings.
        """
        options = {"init": "label", "lagged": True, "beta": 0.0, "gamma": 0.0, **options}
        options = {"burn_in": 0, "update_every": 1, **options}
        return cls(num_samples, num_classes, **options)

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        """The ranks that share the table. A copy keeps it; after unpickling, assign it again."""
        return self._peers.group

    @process_group.setter
    def process_group(self, group: "dist.ProcessGroup | None") -> None:
        self._peers.group = group

    def forward(
        self, input: Tensor, target: Tensor, index: Index | None = None, *, record: bool = True
    ) -> Tensor:
        """The loss of a batch, which counts as one visit to each of its samples.

        Args:
            input: Logits of shape ``[C]``, ``[B, C]`` or ``[B, C, d1, ...]``.
            target: Integer labels, one for each row, or probabilities shaped as ``input``.
            index: The sample number of each row. Leave it out inside a :meth:`track` loop.
            record: ``False`` uses the table and leaves it unchanged, as a second pass over a
                batch should.
        """
        if record is True and type(input) is Tensor and _compat.is_eager_with_gradients():
            return eager_loss(self, input, target, index)
        return calls.logits_loss(self, input, target, index, bool(record))

    def linear(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        index: Index | None = None,
        *,
        linear_bias: Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        record: bool = True,
    ) -> Tensor:
        """The loss of a linear head's logits. With a sampled table they never exist whole.

        It equals a call on ``z = logit_scale * F.linear(input, linear_weight, linear_bias)``, or
        with a soft cap on ``softcap * tanh(z / softcap)``.

        Args:
            input: Hidden states, ``[..., hidden]``.
            linear_weight, linear_bias: ``[num_classes, hidden]`` and ``[num_classes]``.
            target, index: Integer labels and sample numbers, each ``[...]``.
            record: As for a call of the loss.
        """

        def make_head() -> Head:
            return to_head(input, linear_weight, linear_bias, logit_scale, softcap)

        return calls.head_loss(self, input, make_head, target, index, bool(record))

    def observe(self, input: Tensor, index: Index) -> None:
        """Fold the predictions for these samples into their averages, in any mode, with no loss.

        The schedule does not apply: a sample with no average yet takes the prediction as its
        average and leaves burn-in.
        """
        calls.observe(self, input, index)

    def refresh(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        *,
        forward: Callable[[Any, Any], Tensor] | None = None,
    ) -> None:
        """:meth:`observe` the predictions of ``model`` in one evaluation-mode pass over ``loader``.

        Args:
            model: Each of its submodules gets its own mode back afterwards.
            loader: A tracked loader, or one over an :class:`IndexedDataset`.
            forward: ``forward(model, batch) -> logits``, for batches whose first item is not the
                model's one input.
        """
        calls.refresh(self, self.observe, model, loader, forward)

    def track(self, loader: Loader, *, lookahead: int = 0) -> Loader:
        """A copy of ``loader`` with the same batches, which tells this loss the samples in each.

        Args:
            loader: A ``DataLoader`` over a map-style data set, whose ``collate_fn`` keeps one row
                for each item, in order; or a prefetcher that holds one as an attribute; or what
                another criterion's ``track`` returned, to serve both.
            lookahead: For a prefetcher, the most batches that it reads ahead of the loop: 1 for
                timm's.
        """
        return track(loader, self, self._tracker, lookahead)

    def averages(self, index: Index) -> Tensor:
        """The averages of these samples, for either kind of table.

        Returns:
            A new float32 ``[*index.shape, num_classes]`` on the table's device, with zeros for a
            sample that has no average.
        """
        return lookups.averages(self, index)

    def targets(self, target: Tensor, index: Index | None = None) -> Tensor:
        """The blended targets that a call with ``record=False`` would train on. Writes nothing.

        Mix them as you would mix one-hot labels, and pass them to any loss.

        Args:
            target, index: As for a call of the loss.

        Returns:
            float32 ``[*rows, num_classes]`` on the device of ``target``, with zeros for ignored
            rows. Class weights are not applied.
        """
        return lookups.targets(self, target, index)

    def reindex(self, rows: Index) -> None:
        """Follow a data set that has grown, shrunk or been reordered.

        Sample ``j`` becomes what sample ``rows[j]`` was, or a new sample where that is -1, and
        ``num_samples`` becomes ``len(rows)``. Call it on every rank.
        """
        lookups.reindex(self, rows)

    def reset(self) -> None:
        """Forget every average, visit and label. The table keeps its address, for CUDA graphs."""
        self._table.reset()

    def reset_parameters(self) -> None:
        """:meth:`reset`, under the name by which code reinitialises a model's modules."""
        self.reset()

    def extra_repr(self) -> str:
        table = (
            "num_samples",
            "num_classes",
            *["draws"] * bool(self.draws),
            *["shard"] * self.shard,
        )
        names = (*table, "beta", "gamma", "burn_in", "update_every")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
