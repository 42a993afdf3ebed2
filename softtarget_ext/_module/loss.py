"""The module that takes the place of ``nn.CrossEntropyLoss``."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _compat
from .._checks import check_class_count, check_is_tensor, check_old_rows, check_totals, check_weight
from .._data.refresh import observe_loader
from .._data.tracking import Loader, Tracker, track
from .._operands import Rule, SampledTensors
from .._ops.inputs import Index, result_dtype, row_shape, to_batch, to_int64, to_rows, to_weight
from .._ops.labels import count_label_changes, labels_of
from .._ops.linear import holding, linear_loss, plain_linear_loss, to_head, to_labels, whole_logits
from .._ops.loss import (
    LocalTable,
    TableAccess,
    add_plain_metrics,
    only_for_evaluation,
    plain_cross_entropy,
    shaped_as_rows,
    soft_target_loss,
)
from .._ops.targets import blended_targets, read_averages, target_rows
from .._options import Options, Rates, checked_flag, make_options, moved, with_option
from .._ranks.exchange import LOSS, OBSERVE, READ
from .._ranks.peers import SHARD_NEEDS_SYNC, Peers
from .._tables.tables import ShardedTable, Table, make_table
from .migration import plain_data_of_format_1
from .monitors import IdleMonitor, LabelMonitor

if TYPE_CHECKING:
    from typing_extensions import Self

_Result = TypeVar("_Result")
_PICKLE_KEY = "_softtarget"
_PRIVATE_OBJECTS = ("_options", "_rates", "_table", "_peers", "_tracker", "_label_monitor", "_idle")
_OTHER_KIND = {
    "ema": "a sampled table has no ema: read its averages with criterion.averages(index)",
    "drawn": "a dense table has no drawn: build the criterion with draws, or read criterion.ema",
}


def option_attribute(name: str) -> Any:
    """An attribute for an option, whose new value is checked."""

    def assign(criterion: Any, value: Any) -> None:
        criterion._options = with_option(criterion._options, name, value)

    return property(lambda criterion: getattr(criterion._options, name), assign)


def rate_attribute(name: str) -> Any:
    """An attribute for ``beta`` or ``gamma``, whose new value needs no recompilation."""
    return property(
        lambda criterion: criterion._rates.values[name],
        lambda criterion, value: criterion._rates.assign(name, value),
    )


def _table_tensor(field: str) -> Any:
    """An attribute for one of the table's tensors."""

    def assign(criterion: "SoftTargetLoss", tensor: Tensor) -> None:
        getattr(criterion, field)  # raises for the other kind of table
        criterion._table.assign(field, tensor)

    return property(lambda criterion: criterion._table.public_tensor(field), assign)


class SoftTargetLoss(nn.CrossEntropyLoss):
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
        check_labels: A sample that comes back with another label forgets its average, since its
            row is probably another sample's. Pass ``False`` if labels change on purpose.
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

    beta: float = rate_attribute("beta")
    gamma: float = rate_attribute("gamma")
    update_every: int = option_attribute("update_every")
    ignore_index: int = option_attribute("ignore_index")
    reduction: str = option_attribute("reduction")
    label_smoothing: float = option_attribute("label_smoothing")
    init: str = option_attribute("init")
    lagged: bool = option_attribute("lagged")
    online: bool = option_attribute("online")
    check_labels: bool = option_attribute("check_labels")
    backend: str = option_attribute("backend")
    sync: bool = option_attribute("sync")
    # These are not buffers. DDP would overwrite buffers with rank 0's at every step, and
    # .bfloat16() would round them until the averages stall.
    ema: Tensor = _table_tensor("ema")
    drawn: Tensor = _table_tensor("drawn")
    visits: Tensor = _table_tensor("visits")
    weight: Tensor | None
    _refuses_other_keys = False  # during a strict load_state_dict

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
        shard = checked_flag("shard", shard)
        if shard and not options.sync:
            raise ValueError(SHARD_NEEDS_SYNC)
        table = make_table(num_samples, num_classes, options.burn_in, draws, device, shard)
        nn.Module.__init__(self)
        self._set_up(options, Rates(beta, gamma, table.device), table)
        self.register_buffer("weight", None)
        self.weight = weight
        self.process_group = process_group

    def _set_up(
        self, options: Options, rates: Rates, table: Table, lost_group: bool = False
    ) -> None:
        self._options = options
        self._rates = rates
        self._table = table
        self._peers = Peers(table, lost_group)
        self._tracker = Tracker()
        self._label_monitor = LabelMonitor()
        self._idle = IdleMonitor()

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
    def num_samples(self) -> int:
        """The table's number of rows; if it is sharded, over all ranks."""
        return self._table.num_samples

    @property
    def num_classes(self) -> int:
        """The model's number of outputs."""
        return self._table.num_classes

    @property
    def draws(self) -> int | None:
        """How many draws a sampled table keeps of each average; None for a dense table."""
        return self._table.draws

    @property
    def shard(self) -> bool:
        """Whether each rank keeps a part of the table. Read-only."""
        return self._table.is_sharded

    @property
    def burn_in(self) -> int:
        """Visits before a sample's average starts. Read-only: ``visits`` is counted against it."""
        return self._options.burn_in

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        """The ranks that share the table. A copy keeps it; after unpickling, assign it again."""
        return self._peers.group

    @process_group.setter
    def process_group(self, group: "dist.ProcessGroup | None") -> None:
        self._peers.group = group

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        index: Index | None = None,
        *,
        record: bool = True,
        totals: Tensor | None = None,
    ) -> Tensor:
        """The loss of a batch, which counts as one visit to each of its samples.

        Args:
            input: Logits of shape ``[C]``, ``[B, C]`` or ``[B, C, d1, ...]``.
            target: Integer labels, one for each row, or probabilities shaped as ``input``.
            index: The sample number of each row. Leave it out inside a :meth:`track` loop.
            record: ``False`` uses the table and leaves it unchanged, as a second pass over a
                batch should.
            totals: A float32 or float64 ``[5]`` on the input's device, to which the call adds, in
                place and with no wait for the device, these sums over the rows that are not
                ignored: 1; the cross-entropy against ``target`` alone, with no weight or smoothing;
                whether the logits' argmax is the target's; the entropy of their softmax; and
                whether the row trained on an average from an earlier visit. Divide the last four
                by the first for means. Each rank adds only its own rows.
        """
        if not isinstance(input, Tensor):
            check_is_tensor("input", input)
        tracker, table = self._tracker, self._table
        tracked_batch = tracker.note_call() if tracker.has_followed else None
        if not (self.training and torch.is_grad_enabled()) or input.is_meta:
            check_is_tensor("input", input)
            check_is_tensor("target", target)
            loss = plain_cross_entropy(input, target, self.weight, self._options)
            if totals is not None:
                check_totals(totals, input.device)
                if not input.is_meta:
                    add_plain_metrics(totals, input, target, self.ignore_index)
            return self._after_evaluation(loss, target, index, tracked_batch)
        records = (record is True or checked_flag("record", record)) and self._options.online
        # As _with_table, whose generality a small batch would notice.
        if self._peers.is_collective(table, self._options, records):
            loss = self._with_other_ranks(
                self._loss, input, records, input, target, index, records, totals
            )
        else:
            local, rule = self._table_and_rule(input, records)
            loss = self._loss(local, rule, input, target, index, records, totals)
        self._after_training(records, target, index, tracked_batch)
        return loss if input.ndim == 2 else shaped_as_rows(loss, input)

    def _loss(
        self,
        access: TableAccess,
        rule: Rule,
        input: Tensor,
        target: Tensor,
        index: Index | None,
        records: bool,
        totals: Tensor | None,
    ) -> Tensor:
        if target is None:  # which would mean to observe
            check_is_tensor("target", target)
        if totals is not None:
            check_totals(totals, input.device)
        if index is None:
            index = self._tracker.index_for(row_shape(input), records)
        batch = to_batch(input, target, index)
        if (classes := batch.logits.shape[1]) != self._table.num_classes:
            check_class_count(classes, self._table.num_classes)
        loss = soft_target_loss(batch, access, rule, records, result_dtype(input, target), totals)
        if not rule.options.online:
            self._compare_labels(access, batch.samples, batch.target)
        return loss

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
        totals: Tensor | None = None,
    ) -> Tensor:
        """The loss of a linear head's logits. With a sampled table they never exist whole.

        It equals a call on ``z = logit_scale * F.linear(input, linear_weight, linear_bias)``, or
        with a soft cap on ``softcap * tanh(z / softcap)``.

        Args:
            input: Hidden states, ``[..., hidden]``.
            linear_weight, linear_bias: ``[num_classes, hidden]`` and ``[num_classes]``.
            target, index: Integer labels and sample numbers, each ``[...]``.
            record, totals: As for a call of the loss.
        """
        check_is_tensor("input", input)
        tracked_batch = self._tracker.note_call()
        shape, options = tuple(input.shape[:-1]), self._options
        operands = input, linear_weight, linear_bias, logit_scale, softcap
        if not (self.training and torch.is_grad_enabled()) or input.is_meta:
            head = to_head(*operands, self.num_classes)
            if totals is not None:
                check_totals(totals, input.device)
            loss = plain_linear_loss(head, to_labels(target, input), self.weight, options, totals)
            loss = self._after_evaluation(loss, target, index, tracked_batch)
        else:
            records = checked_flag("record", record) and options.online
            loss = self._with_table(
                self._linear_loss, input, records, operands, target, index, records, totals
            )
            self._after_training(records, target, index, tracked_batch)
        return loss.view(shape) if options.reduction == "none" else loss

    def _linear_loss(
        self,
        access: TableAccess,
        rule: Rule,
        operands: tuple[Tensor, Tensor, Tensor | None, float, float | None],
        target: Tensor,
        index: Index | None,
        records: bool,
        totals: Tensor | None,
    ) -> Tensor:
        input, shape = operands[0], tuple(operands[0].shape[:-1])
        if totals is not None:
            check_totals(totals, input.device)
        head, labels = to_head(*operands, self.num_classes), to_labels(target, input)
        if index is None:
            index = self._tracker.index_for(shape, records)
        samples = to_rows("index", index, "input", input, shape)
        if self.draws is None:
            logits = whole_logits(head, labels, rule.options.ignore_index)
            return self._loss(access, rule, logits, labels, samples, records, totals)
        with holding(self._table.tensors):
            loss = linear_loss(head, labels, samples, access, rule, records, totals)
        if not rule.options.online:
            self._compare_labels(access, samples, labels)
        return loss

    def observe(self, input: Tensor, index: Index, target: Tensor | None = None) -> None:
        """Fold the predictions for these samples into their averages, in any mode, with no loss.

        The schedule does not apply: a sample with no average yet takes the prediction as its
        average and leaves burn-in.

        Args:
            input, index: As for a call of the loss.
            target: The samples' labels, for the label check to remember. Ignored rows are then
                skipped, and a sample that had another label starts anew.
        """
        check_is_tensor("input", input)
        if input.is_meta:
            to_batch(input, None, index)
            return
        self._with_table(self._observe, input, True, input, index, target)
        if target is not None:
            self._report_label_changes()

    def _observe(
        self, access: TableAccess, rule: Rule, input: Tensor, index: Index, target: Tensor | None
    ) -> None:
        if target is not None:
            check_is_tensor("target", target)
            if target.is_floating_point():
                raise TypeError(f"observe() takes integer labels, got a {target.dtype} target")
        batch = to_batch(input, target, index)
        check_class_count(batch.logits.shape[1], self.num_classes)
        access.observe(batch, rule)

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

        def observe_all() -> None:
            observe_loader(self.observe, model, loader, forward)

        if not self._peers.is_collective(self._table, self._options, records=True):
            observe_all()
            return
        # A rank with no batch has no logits for its table to follow.
        if self._table.device.type == "cpu" and isinstance(model, nn.Module):
            self._move_to(next(model.parameters(), self._rates.tensor).device)
        self._peers.refresh(
            self._table,
            observe_all,
            lambda: self._table_and_rule(self._rates.tensor, records=True),
            self._rates.values,
        )

    def track(self, loader: Loader, *, lookahead: int = 0) -> Loader:
        """A copy of ``loader`` with the same batches, which tells this loss the samples in each.

        A ``collate_fn`` may drop unreadable items, and a batch with no rows needs no call. One that
        fills the gaps must leave the other rows where they were. To find dropped or reordered rows,
        items may also be collated alone; the global random generators are restored afterwards.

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
        return self._with_table(self._averages, self._where_to_read(index), False, index)

    def _averages(self, access: TableAccess, rule: Rule, index: Index) -> Tensor:
        samples = to_int64("index", index, rule.rates.device)
        flat = to_rows("index", samples, "index", samples, samples.shape)
        averages, _ = read_averages(access, flat, None, self.num_classes, rule.options)
        return averages.view(*samples.shape, self.num_classes)

    def targets(self, target: Tensor, index: Index | None = None) -> Tensor:
        """The blended targets that a call with ``record=False`` would train on. Writes nothing.

        Mix them as you would mix one-hot labels, and pass them to any loss.

        Args:
            target, index: As for a call of the loss.

        Returns:
            float32 ``[*rows, num_classes]`` on the device of ``target``, with zeros for ignored
            rows. Class weights are not applied.
        """
        tracked_batch = self._tracker.note_call()
        if self._table.device.type == "meta" and isinstance(target, Tensor):
            self._move_to(target.device)
        blended = self._with_table(self._targets, self._where_to_read(target), False, target, index)
        if not _compat.is_intercepted():
            self._note_offline(target, tracked_batch if index is None else index)
        return blended

    def _targets(
        self, access: TableAccess, rule: Rule, target: Tensor, index: Index | None
    ) -> Tensor:
        check_is_tensor("target", target)
        flat, shape = target_rows(target, self.num_classes)
        flat = flat.to(rule.rates.device)
        if index is None:
            index = self._tracker.index_for(shape, False)
        samples = to_rows("index", index, "target", flat, shape)
        blended = blended_targets(access, samples, flat, self.num_classes, rule)
        return blended.view(*shape, self.num_classes).to(target.device)

    def reindex(self, rows: Index) -> None:
        """Follow a data set that has grown, shrunk or been reordered.

        Sample ``j`` becomes what sample ``rows[j]`` was, or a new sample where that is -1, and
        ``num_samples`` becomes ``len(rows)``. Call it on every rank.
        """
        table = self._table
        self._report_label_changes()
        if self._peers.is_collective(table, self._options, records=False):
            assert isinstance(table, ShardedTable)
            self._peers.reindex(table, rows)
        else:
            old_rows = to_int64("rows", rows, table.device)
            check_old_rows(old_rows, table.num_samples)
            table.reindex(old_rows)
        self._tracker.forget_samples()

    def reset(self) -> None:
        """Forget every average, visit and label. The table keeps its address, for CUDA graphs."""
        self._table.reset()
        self._label_monitor, self._idle = LabelMonitor(), IdleMonitor()

    def reset_parameters(self) -> None:
        """:meth:`reset`, under the name by which code reinitialises a model's modules."""
        self.reset()

    # What the calls above share.

    def _with_table(
        self, method: Callable[..., _Result], like: Tensor, records: bool, *arguments: Any
    ) -> _Result:
        """``method(access, rule, *arguments)``, with the table on the device of ``like``."""
        if self._peers.is_collective(self._table, self._options, records):
            return self._with_other_ranks(method, like, records, *arguments)
        return method(*self._table_and_rule(like, records), *arguments)

    @_compat.never_compiled
    def _with_other_ranks(
        self, method: Callable[..., _Result], like: Tensor, records: bool, *arguments: Any
    ) -> _Result:
        """The same through an exchange, which raises an error of bad input on every rank."""
        call = OBSERVE if method == self._observe else LOSS if records else READ
        with self._peers.exchange(self._table, like.device) as exchange:
            exchange.prepare_table()
            local, rule = self._table_and_rule(like, records)
            exchange.start(local, rule, self._rates.values, call)
            result = method(exchange, rule, *arguments)
        return result

    def _table_and_rule(self, like: Tensor, records: bool) -> tuple[LocalTable, Rule]:
        """Both on the device of ``like``, and the class weights in the type that goes with its."""
        table, options, device = self._table, self._options, like.device
        if table.damage is not None:  # spares an undamaged table the call
            table.check_undamaged()
        if device != table.device or device != self._rates.device:
            self._move_to(device)
        weight = self._buffers["weight"]  # as self.weight, without nn.Module's slow look-up
        if weight is not None:
            if weight.device != device:
                weight = self._buffers["weight"] = moved(weight, device)
            weight = to_weight(weight, like)
        tensors = table.tensors
        if not options.check_labels and isinstance(tensors, SampledTensors):
            tensors = tensors._replace(labels=None)
        if not (records and options.check_labels):
            tensors = tensors._replace(label_changes=None)
        return LocalTable(tensors), Rule(self._rates.tensor, weight, options)

    def _where_to_read(self, argument: Any) -> Tensor:
        """A tensor on the device where a call with no logits runs, which is the table's.

        NCCL cannot send from the CPU, so a sharded table that is still there follows ``argument``.
        """
        device = self._table.device
        if self.shard and device.type in ("cpu", "meta"):
            device = argument.device if isinstance(argument, Tensor) else torch.device("cpu")
        return torch.empty(0, dtype=torch.float32, device=device)

    def _move_to(self, device: torch.device) -> None:
        self._table.move_to(device)
        self._rates.move_to(self._table.device)

    def _after_training(
        self, records: bool, target: Tensor, index: Index | None, tracked_batch: object
    ) -> None:
        table, options = self._table, self._options
        if records and index is None:
            self._tracker.note_recorded()
        if _compat.is_intercepted():
            return
        if self._idle.has_counted:
            self._idle.note_training(records)
        if not options.online:
            self._note_offline(target, tracked_batch if index is None else index)
        if options.check_labels:
            rows = target.numel() // (table.num_classes if target.dtype.is_floating_point else 1)
            rows *= self._peers.writers if records else 0
            self._label_monitor.poll(table.tensors, rows, options.online)

    def _after_evaluation(
        self, loss: Tensor, target: Tensor, index: Index | None, tracked_batch: object
    ) -> Tensor:
        if self.training:
            return loss if index is None else only_for_evaluation(loss)
        batch, options = tracked_batch if index is None else index, self._options
        if batch is not None and not (_compat.is_intercepted() or loss.is_meta):
            ranks = self._peers.count(options)
            self._idle.note_evaluation(loss, target, batch, self._table, options, ranks)
        return loss

    def _note_offline(self, target: Tensor, batch: object) -> None:
        if self.gamma:
            ranks = self._peers.count(self._options)
            self._idle.note_offline(target, batch, self._table, self._options, ranks)

    def _compare_labels(self, access: TableAccess, samples: Tensor, target: Tensor | None) -> None:
        """Kernels count changed labels only as they record, which with online=False is never."""
        options = self._options
        if options.check_labels and target is not None and not _compat.is_traced_without_guards():
            before, now = access.last_labels(samples, target, options), labels_of(target, options)
            count_label_changes(self._label_changes, samples, before, now)

    def _report_label_changes(self) -> None:
        self._label_monitor.read(self._label_changes)

    @property
    def _label_changes(self) -> Tensor:
        changes = self._table.tensors.label_changes
        assert changes is not None
        return changes

    # The conventions of nn.Module.

    def extra_repr(self) -> str:
        table = [
            "num_samples",
            "num_classes",
            *["draws"] * bool(self.draws),
            *["shard"] * self.shard,
        ]
        names = (*table, "beta", "gamma", "burn_in", "update_every")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def train(self, mode: bool = True) -> "Self":
        if self.training and not mode:
            self._label_monitor.read(self._label_changes, self._options.online)
        return super().train(mode)

    def __getattr__(self, name: str) -> Any:
        if name in _OTHER_KIND:
            raise AttributeError(_OTHER_KIND[name])
        # Distributed checkpoints and Transformers look each key of the state up as an attribute.
        table = vars(self).get("_table")
        if table is not None and (name in table.saved_fields or name in table.scalars()):
            return table.state()[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and value is not None:
            check_weight(value, self.num_classes)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SoftTargetLoss":
        # Take the device from .to(), .cuda() and the like, and never the type.
        self._move_to(fn(self._table.tensors.visits.new_empty(0)).device)
        probe = torch.empty(0, dtype=torch.int32, device="cpu")
        if fn(probe) is probe and probe.is_shared():  # share_memory(), perhaps of a parent
            self._table.share_memory()
        nn.Module._apply(self, fn, recurse)
        return self

    def _replicate_for_data_parallel(self) -> "SoftTargetLoss":
        if self.training:
            raise RuntimeError(
                "nn.DataParallel would record into copies of the table and throw them away: "
                "keep the criterion outside the wrapped module, or use DistributedDataParallel"
            )
        replica: SoftTargetLoss = nn.Module._replicate_for_data_parallel(self)
        return replica

    # The table in state_dict, and in the libraries that save and load by its keys.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._report_label_changes()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, tensor in self._table.state_dict(self._peers.for_saving).items():
            destination[prefix + key] = tensor

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As in ``nn.Module``, except that a state that is refused changes nothing."""
        # torch tells a module that every load is strict, and only decides after it has loaded.
        self._refuses_other_keys = strict
        try:
            return super().load_state_dict(state_dict, strict, assign)
        finally:
            del self._refuses_other_keys

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = dict(state_dict)
        keys = self._table.keys_to_load({key.removeprefix(prefix) for key in rest})
        saved = {key: rest.pop(prefix + key) for key in keys if prefix + key in rest}
        missing_keys.extend(prefix + key for key in keys if key not in saved)
        weight = self.weight
        try:
            if saved:
                self._table.check_state(saved, self._options.init)
            if weight is not None and prefix + "weight" in rest:
                check_weight(rest[prefix + "weight"], self.num_classes)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load the SoftTarget table {prefix}{keys[0]}: {error}")
            return

        weight_values, errors = None if weight is None else weight.clone(), len(error_msgs)
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        has_other_keys = bool(missing_keys or unexpected_keys)
        if len(error_msgs) > errors or (has_other_keys and self._refuses_other_keys):
            if weight is not None and weight_values is not None:
                self._buffers["weight"] = weight
                weight.detach().copy_(weight_values)
        elif saved:
            self._table.load(saved)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """As in ``nn.Module``, except that the table never becomes a parameter.

        Transformers' ``from_pretrained`` loads a state by assigning a parameter to each key.
        """
        table = self._table
        if param is None or not (name in table.saved_fields or name in table.scalars()):
            super().register_parameter(name, param)
            return
        try:
            table.load_key(name, param.detach(), self._options.init)
        except ValueError as error:
            raise RuntimeError(f"cannot load the SoftTarget table: {error}") from None

    # Pickles and copies. A pickle holds plain data, and so does not name the private classes.

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if isinstance(self._table, ShardedTable):  # a copy stays on its rank, so it may be a block
            self._table.check_is_whole()
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        plain = self._table.to_plain() | {
            "options": self._options._asdict(),
            "rates": dict(self._rates.values),
            "lost_group": self._peers.is_subgroup,
        }
        kept = {name: value for name, value in state.items() if name not in _PRIVATE_OBJECTS}
        return kept | {_PICKLE_KEY: plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        plain = state.pop(_PICKLE_KEY, None) or plain_data_of_format_1(state)
        nn.Module.__setstate__(self, state)
        options = make_options(**plain["options"])
        table = Table.from_plain(plain, options.burn_in)
        rates = Rates(**plain["rates"], device=table.device)
        self._set_up(options, rates, table, plain["lost_group"])

    def __copy__(self) -> "SoftTargetLoss":
        """It shares the table, and has options, rates and class weights of its own to assign."""
        duplicate = type(self).__new__(type(self))
        rates = Rates(**self._rates.values, device=self._rates.tensor.device)
        vars(duplicate).update(
            vars(self), _rates=rates, _buffers=dict(self._buffers), _peers=copy.copy(self._peers)
        )
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> "SoftTargetLoss":
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        duplicate._peers.take_group_of(self._peers)  # which a pickle cannot hold
        return duplicate
