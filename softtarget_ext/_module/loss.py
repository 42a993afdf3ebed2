"""The module that takes the place of ``nn.CrossEntropyLoss``."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _compat
from .._checks import check_class_count, check_is_tensor, check_old_rows, check_samples
from .._data.refresh import observe_loader
from .._data.tracking import Loader, Tracker, track
from .._operands import Batch, Rule, TableTensors
from .._ops import targets
from .._ops.cross_entropy import (
    fused_loss,
    only_for_evaluation,
    plain_cross_entropy,
    result_dtype,
    shaped_as_rows,
    update_table,
)
from .._ops.inputs import Index, row_shape, to_batch, to_samples
from .._ops.library import needs_dispatcher
from .._ops.linear import fused_linear_loss, plain_linear_loss
from .._ops.linear.inputs import Head, HeadBatch, to_head, to_labels, to_row_samples, whole_logits
from .._ops.usual_call import usual_loss
from .._options import make_options, with_option
from .._ranks.peers import SHARD_NEEDS_SYNC, Peers
from .._tables import make_table
from . import pickling, sharded
from .idle_monitor import IdleMonitor
from .label_monitor import LabelMonitor
from .rates import Rates
from .saving import SavedModule

_SHOWN_SETTINGS = (
    "num_samples",
    "num_classes",
    "draws",
    "beta",
    "gamma",
    "burn_in",
    "update_every",
)


class SoftTargetLoss(SavedModule, nn.CrossEntropyLoss):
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
        self._start_helpers(Peers(table))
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
        if record is True and (usual := self._usual_loss(input, target, index)) is not None:
            return usual
        check_is_tensor("input", input)
        self._tracker.note_call()
        if not (self.training and torch.is_grad_enabled()) or input.is_meta:
            loss = plain_cross_entropy(input, target, self.weight, self._options)
            return self._after_evaluation(loss, input.numel() // self.num_classes, index)
        records = bool(record) and self._options.online

        def prepare() -> tuple[Batch, TableTensors, Rule]:
            check_is_tensor("target", target)
            samples = self._tracker.claim(row_shape(input), records) if index is None else index
            return self._prepare(input, target, samples, records)

        def compute(batch: Batch, table: TableTensors, rule: Rule) -> Tensor:
            return fused_loss(batch, table, rule, records, result_dtype(input, target))

        rows = input.numel() // self.num_classes
        return shaped_as_rows(self._train(input, rows, index, records, prepare, compute), input)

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
        check_is_tensor("input", input)
        self._tracker.note_call()
        shape, options = input.shape[:-1], self._options
        rows = math.prod(shape)

        def head_and_labels() -> tuple[Head, Tensor]:
            head = to_head(input, linear_weight, linear_bias, logit_scale, softcap)
            check_class_count(linear_weight.shape[0], self.num_classes)
            return head, to_labels(target, input)

        if not (self.training and torch.is_grad_enabled()) or input.is_meta:
            loss = plain_linear_loss(*head_and_labels(), self.weight, options)
            loss = self._after_evaluation(loss, rows, index)
            return loss.view(shape) if options.reduction == "none" else loss
        records = bool(record) and options.online

        def prepare() -> tuple[Any, TableTensors, Rule]:
            head, labels = head_and_labels()
            given = self._tracker.claim(tuple(shape), records) if index is None else index
            samples = to_row_samples(given, input)
            if self.draws is None:
                logits = whole_logits(head, labels, options.ignore_index)
                return self._prepare(logits, labels, samples, records)
            return HeadBatch(head, labels, samples), *self._operands_for(
                input, self.num_classes, records
            )

        def compute(batch: Any, table: Any, rule: Rule) -> Tensor:
            if self.draws is None:
                return fused_loss(batch, table, rule, records, result_dtype(batch.logits, target))
            return fused_linear_loss(batch, table, rule, records)

        loss = self._train(input, rows, index, records, prepare, compute)
        return loss.view(shape) if options.reduction == "none" else loss

    def observe(self, input: Tensor, index: Index) -> None:
        """Fold the predictions for these samples into their averages, in any mode, with no loss.

        The schedule does not apply: a sample with no average yet takes the prediction as its
        average and leaves burn-in.
        """
        check_is_tensor("input", input)

        def prepare() -> tuple[Batch, TableTensors, Rule]:
            return self._prepare(input, None, index, record=True)

        if input.is_meta:
            to_batch(input, None, index)
        elif self._peers.share(self._table, self._options, records=True):
            rates = self._rates.values
            self._peers.run(self._table, rates, input.device, prepare, update_table, records=True)
        else:
            update_table(*prepare())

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
        if not self._peers.share(self._table, self._options, records=True):
            observe_loader(self.observe, model, loader, forward)
            return
        # A rank with no batch has no logits for its table to follow.
        if self._table.device.type == "cpu" and isinstance(model, nn.Module):
            self._move_to(next(model.parameters(), self._rates.tensor).device)
        self._peers.refresh(
            self._table,
            self._rates.values,
            lambda: observe_loader(self.observe, model, loader, forward),
            lambda: self._operands_for(self._rates.tensor, self.num_classes, record=True),
        )

    def track(self, loader: Loader, *, lookahead: int = 0) -> Loader:
        """A copy of ``loader`` with the same batches, which tells this loss the samples in each.

        Args:
            loader: A ``DataLoader`` over a map-style data set, whose ``collate_fn`` keeps one row
                for each item, in order; or a prefetcher that holds one as an attribute; or what
                another criterion's ``track`` returned, to serve both.
            lookahead: How many batches a prefetcher reads ahead of the loop: 1 for timm's. The
                prefetcher is either ``loader`` or wrapped around the result.
        """
        return track(loader, self, lookahead)

    def averages(self, index: Index) -> Tensor:
        """The averages of these samples, for either kind of table.

        Returns:
            A new float32 ``[*index.shape, num_classes]`` on the table's device, with zeros for a
            sample that has no average.
        """
        if self._peers.share(self._table, self._options, records=False):
            return sharded.averages(self, self._peers, index)
        samples = to_samples(index, self._table.device)
        if samples.is_cpu and not torch.compiler.is_compiling():
            check_samples(samples, self.num_samples)
        return self._table.averages(samples.reshape(-1)).view(*samples.shape, self.num_classes)

    def targets(self, target: Tensor, index: Index | None = None) -> Tensor:
        """The blended targets that a call with ``record=False`` would train on. Writes nothing.

        Mix them as you would mix one-hot labels, and pass them to any loss.

        Args:
            target, index: As for a call of the loss.

        Returns:
            float32 ``[*rows, num_classes]`` on the device of ``target``, with zeros for ignored
            rows. Class weights are not applied.
        """

        def prepare() -> tuple[Tensor, tuple[int, ...], Index]:
            rows, shape = targets.target_rows(target, self.num_classes)
            self._tracker.note_call()
            return rows, shape, self._tracker.claim(shape, record=False) if index is None else index

        if self._peers.share(self._table, self._options, records=False):
            blended = sharded.targets(self, self._peers, target, prepare)
        else:
            operands = prepare()
            if self._table.device.type == "meta":
                self._move_to(target.device)
            gamma = self._rates.tensor[1]
            blended = targets.blended_targets(*operands, self._table, gamma, self._options)
        if not _compat.is_intercepted():
            rows = blended.numel() // self.num_classes
            self._idle.note_offline(rows * self._peers.count(self._options), self._table)
        return blended

    def reindex(self, rows: Index) -> None:
        """Follow a data set that has grown, shrunk or been reordered.

        Sample ``j`` becomes what sample ``rows[j]`` was, or a new sample where that is -1, and
        ``num_samples`` becomes ``len(rows)``. Call it on every rank.
        """

        def checked_rows(device: torch.device) -> Tensor:
            old = to_samples(rows, device, "rows")
            check_old_rows(old, self.num_samples)
            self._label_monitor.read(self._table.tensors.label_changes)
            return old

        if self._peers.share(self._table, self._options, records=False):
            self._peers.reindex(self._table, checked_rows)
        else:
            self._table.reindex(checked_rows(self._table.device))
        self._tracker.forget_samples()

    def reset(self) -> None:
        """Forget every average, visit and label. The table keeps its address, for CUDA graphs."""
        self._table.reset()

    def reset_parameters(self) -> None:
        """:meth:`reset`, under the name by which code reinitialises a model's modules."""
        self.reset()

    def train(self, mode: bool = True) -> "SoftTargetLoss":
        if self.training and not mode:
            self._label_monitor.read(self._table.tensors.label_changes)
        return super().train(mode)

    def extra_repr(self) -> str:
        settings = {name: getattr(self, name) for name in _SHOWN_SETTINGS}
        settings["shard"] = self.shard or None
        return ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        for name in (
            "_options",
            "_rates",
            "_table",
            "_peers",
            "_tracker",
            "_label_monitor",
            "_idle",
        ):
            del state[name]
        plain = pickling.to_plain(self._options, self._rates, self._table, self._peers.is_subgroup)
        return state | {pickling.KEY: plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        plain = state.pop(pickling.KEY, None) or pickling.migrate_format_1(state)
        nn.Module.__setstate__(self, state)
        self._options, self._rates, self._table = pickling.from_plain(plain)
        self._start_helpers(Peers(self._table, lost_group=plain["lost_group"]))

    def __copy__(self) -> "SoftTargetLoss":
        """It shares the table, and has options, rates and class weights of its own to assign."""
        twin = type(self).__new__(type(self))
        rates = Rates(**self._rates.values, device=self._rates.tensor.device)
        vars(twin).update(
            vars(self), _rates=rates, _buffers=dict(self._buffers), _peers=copy.copy(self._peers)
        )
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "SoftTargetLoss":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._peers.take_group_of(self._peers)  # which a pickle cannot hold
        return twin

    def _start_helpers(self, peers: Peers) -> None:
        self._peers = peers
        self._tracker = Tracker()
        self._label_monitor = LabelMonitor()
        self._idle = IdleMonitor()

    def _usual_loss(self, input: Tensor, target: Tensor, index: Index | None) -> Tensor | None:
        """A shortcut for an eager recording call in one process. None if it does not apply."""
        if needs_dispatcher(input) or not (self.training and torch.is_grad_enabled()):
            return None
        table, options = self._table, self._options
        if not options.online or self._peers.share(table, options, records=True):
            return None
        self._tracker.note_call()
        samples = self._tracker.claim(row_shape(input), True) if index is None else index
        tensors = table.tensors if options.check_labels else table.without_labels()
        rates, weight = self._rates.tensor, self._buffers["weight"]
        loss = usual_loss(
            input, target, samples, tensors, rates, weight, options, table.num_classes
        )
        if loss is not None:
            if index is None:
                self._tracker.note_recorded()
            self._idle.note_training()
            self._label_monitor.poll(tensors.label_changes)
        return loss

    def _prepare(
        self, input: Tensor, target: Tensor | None, index: Index, record: bool
    ) -> tuple[Batch, TableTensors, Rule]:
        batch = to_batch(input, target, index)
        return batch, *self._operands_for(input, batch.logits.shape[1], record)

    def _train(
        self,
        input: Tensor,
        rows: int,
        index: Index | None,
        records: bool,
        prepare: Callable[[], tuple[Any, TableTensors, Rule]],
        compute: Callable[[Any, Any, Rule], Tensor],
    ) -> Tensor:
        """``compute(*prepare())``, together with the other ranks if they share the table."""
        if self._peers.share(self._table, self._options, records):
            rates = self._rates.values
            loss = self._peers.run(self._table, rates, input.device, prepare, compute, records)
        else:
            loss = compute(*prepare())
        if records and index is None:
            self._tracker.note_recorded()
        if not torch.compiler.is_compiling():
            self._idle.note_training()
            if not (self._options.online or _compat.is_intercepted()):
                self._idle.note_offline(rows * self._peers.count(self._options), self._table)
            self._label_monitor.poll(self._table.tensors.label_changes)
        return loss

    def _after_evaluation(self, loss: Tensor, rows: int, index: Index | None) -> Tensor:
        if self.training:
            return loss if index is None else only_for_evaluation(loss)
        if not torch.compiler.is_compiling():
            self._idle.note_evaluation(loss, rows * self._peers.count(self._options), self._table)
        return loss

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._label_monitor.read(self._table.tensors.label_changes)
        super()._save_to_state_dict(destination, prefix, keep_vars)
