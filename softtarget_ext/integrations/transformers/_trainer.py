"""The methods of ``Trainer`` that SoftTarget overrides."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers import Trainer

from ..._data.dataset import is_map_style
from ..._module.loss import SoftTargetLoss
from . import _checkpoints, _indexed, _options, _tasks, _trl
from ._head import Head, find_head
from ._isolation import assigned
from ._loss import BatchLoss
from ._numbering import ROWS, NumberedDataset
from ._refresh import fill_table
from ._training_set import TrainingSet, first_item, stock_data

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class SoftTargetMixin(_Base):
    """Makes a subclass of ``Trainer`` train with SoftTarget. It must come first among the bases::

        class SoftTargetSFTTrainer(SoftTargetMixin, trl.SFTTrainer):
            pass

    It handles causal language models, sequence-to-sequence models, and token and sequence
    classification. Each checkpoint holds the table in a file of its own, which
    ``resume_from_checkpoint`` restores and ``from_pretrained`` ignores. The evaluation loss is
    plain cross-entropy.

    Args:
        softtarget: Options of :class:`SoftTargetLoss`, for a criterion that the trainer builds
            with one row for each label of the training set. By default ``update_every`` is 1, and
            ``draws`` is 16 where a dense table would exceed 256 MiB. A language model has
            ``gamma=0.7`` and ``burn_in=0``, and a classifier ``gamma=0.5`` and ``burn_in=1``.
        criterion: In place of that, a loss of your own with ``reduction="mean"``, kept outside
            the model. In sequence classification, an item's ``"index"`` is then its sample
            number; a map-style data set without one is numbered by position.
        args, kwargs: As for the trainer.

    Attributes:
        criterion: The loss, with its table. One that the trainer builds needs a ``train_dataset``.
    """

    criterion: SoftTargetLoss

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(SoftTargetMixin)]:
            raise TypeError(
                f"SoftTargetMixin must come before the trainer among the bases of {cls.__name__}"
            )

    def __init__(
        self,
        *args: Any,
        criterion: SoftTargetLoss | None = None,
        softtarget: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        _options.check_arguments(criterion, softtarget)
        self.__has_criterion = self.__reads_index = False
        super().__init__(*args, **kwargs)
        model: Any = self.model
        self.__task = _tasks.task_of(model, first_item(self, self.train_dataset))
        _tasks.refuse_other_losses(self, self.__task)
        _trl.refuse_other_sft_losses(self.args)
        options = dict(softtarget or {}) if criterion is None else None
        self.__training_set = TrainingSet(self.__task, options)
        self.__heads: dict[nn.Module, Head | None] = {}
        self.__checks_schedule = self.__has_warned = self.__has_run_loss = False

        if criterion is not None:
            _tasks.check_criterion(criterion)
            self.criterion, self.__has_criterion = criterion, True
            has_stock_loss = self.__next_loss is Trainer.compute_loss
            self.__reads_index = has_stock_loss and not self.__task.labels_tokens
        if self.__reads_index:
            # Trainer then divides each loss by the number of accumulated batches, as a mean needs.
            self.model_accepts_loss_kwargs = False
            self.train_dataset = _indexed.with_index(self.train_dataset)
        elif self.train_dataset is not None:
            self.__number(self.train_dataset)

    def refresh(self, teacher: nn.Module | None = None) -> None:
        """Fill the table in one pass over the training set, in evaluation mode.

        Called before ``train``, it gives even the first epoch its averages. Averages that exist
        are updated, as by :meth:`SoftTargetLoss.observe`. Call it on every rank.

        Args:
            teacher: A model with the same inputs and classes, whose predictions are taken in
                place of those of the trainer's model. It is not kept.
        """
        if not isinstance(teacher, nn.Module | None):
            raise TypeError(f"teacher must be an nn.Module, got {type(teacher).__name__}")
        if self.model_init is not None and not self.is_in_train:
            raise RuntimeError(
                "with model_init, train() starts a new model and empties the table: "
                "call refresh() from a callback's on_train_begin"
            )
        if not is_map_style(self.train_dataset):
            raise TypeError(
                "refresh() needs a map-style train_dataset; for a stream, call criterion.observe()"
            )
        if self.__reads_index:
            dataset, collator = stock_data(self, self.train_dataset)
        else:
            dataset = NumberedDataset(self.__number(self.train_dataset))
            collator = self.__training_set.numbering
        model: Any = self.model if teacher is None else teacher
        with self.accelerator.autocast():
            fill_table(
                self.criterion, model, dataset, collator, self.__task, self.args, self.__may_fuse
            )

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """As in the trainer, with the criterion in place of cross-entropy."""
        self.__has_run_loss = True
        if model.training:
            self.criterion.train()
        if self.__reads_index:
            loss, outputs = _indexed.indexed_loss(self.criterion, model, inputs)
            return (loss, outputs) if return_outputs else loss

        stock_loss = super().compute_loss

        def forward(inputs: dict[str, Any]) -> Any:
            return stock_loss(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )

        if not model.training:
            return forward(_indexed.without(inputs, ROWS))
        if ROWS not in inputs:
            raise ValueError(
                f"the batch has no {ROWS!r}, which the trainer's own loader adds for SoftTarget: "
                "override _get_train_sampler and not get_train_dataloader, and keep that key"
            )
        head = None if return_outputs else self.__head_for(inputs)
        if not _trl.is_sft_loss(self.__next_loss):
            return BatchLoss(self.criterion, head).run(forward, inputs)
        loss, outputs = _trl.sft_loss(self, model, inputs, self.criterion, head, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As in the trainer. Warns if the run is too short for SoftTarget to take effect."""
        self.__checks_schedule = not self.__has_warned
        self.__heads = {}
        return super().train(*args, **kwargs)

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """As in the trainer."""
        if self.__checks_schedule:  # only now has a resume, or a callback, filled the table
            self.__checks_schedule = False
            self.__has_warned = _options.warn_if_too_short(self.criterion, self.__epochs)
        self.__has_run_loss = False
        self.criterion.train()
        loss = super().training_step(model, *args, **kwargs)
        if not (self.__has_run_loss or self.__reads_index):
            raise RuntimeError(
                f"{type(self).__name__}.compute_loss never reached SoftTarget: call "
                "super().compute_loss, or define it in a base class after SoftTargetMixin"
            )
        return loss

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """As in the trainer; the model never sees the sample numbers."""
        inputs = _indexed.without(inputs, "index" if self.__reads_index else ROWS)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """As in the trainer; a new model starts with an empty table."""
        if self.__has_criterion:
            self.criterion.reset()
        return super().call_model_init(trial)

    @property
    def __next_loss(self) -> Any:
        """The ``compute_loss`` that this class overrides."""
        method: Any = super().compute_loss
        return method.__func__

    @property
    def __may_fuse(self) -> bool:
        # FSDP and DeepSpeed gather a weight only around its own layer. A compiled model would
        # keep the layer that it first saw.
        is_wrapped = self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.torch_compile
        return self.__task.generates and self.criterion.draws is not None and not is_wrapped

    @property
    def __epochs(self) -> int:
        if is_map_style(self.train_dataset):
            return self.state.num_train_epochs
        items = self.state.max_steps * self.get_total_train_batch_size(self.args)
        return math.ceil(items / self.criterion.num_samples)

    def __head_for(self, batch: Mapping[str, Any]) -> Head | None:
        # Any other compute_loss may read the logits.
        is_known = self.__next_loss is Trainer.compute_loss or _trl.is_sft_loss(self.__next_loss)
        model: Any = self.model
        if not (is_known and self.__may_fuse):
            return None
        if model not in self.__heads:
            self.__heads[model] = find_head(model, batch)
        return self.__heads[model]

    def __number(self, dataset: Any) -> Any:
        """Number ``dataset`` unless that is done, and return it as the loader reads it."""
        criterion = self.criterion if self.__has_criterion else None
        kept, self.criterion = self.__training_set.number(self, dataset, criterion)
        self.__has_criterion = True
        return kept

    def _get_dataloader(  # type: ignore[override]
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        **kwargs: Any,
    ) -> Any:
        make_loader: Any = super()._get_dataloader
        if self.__reads_index or not is_training:
            return make_loader(dataset, description, batch_size, sampler_fn, is_training, **kwargs)
        # Only the loader sees the numbers: train_dataset, the sampler and the collator do not.
        kept = self.__number(dataset)
        sample = sampler_fn and (lambda _: sampler_fn(kept))
        with assigned(self, data_collator=self.__training_set.numbering):
            return make_loader(
                NumberedDataset(kept), description, batch_size, sample, True, **kwargs
            )

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        kept_columns: Any = self._signature_columns
        if self.__reads_index and "index" not in kept_columns:
            kept_columns.append("index")

    # The table is training state, so it goes wherever the optimiser's state goes.
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        fingerprint = self.__training_set.fingerprint
        _checkpoints.save_table(self.criterion, output_dir, fingerprint, self.args.should_save)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            _checkpoints.load_table(self.criterion, checkpoint, self.__training_set.fingerprint)


class SoftTargetTrainer(SoftTargetMixin, Trainer):
    """A ``Trainer`` that trains with SoftTarget::

        SoftTargetTrainer(model, args, train_dataset=train_set, softtarget={}).train()

    :class:`SoftTargetMixin` describes its two further arguments, ``softtarget`` and ``criterion``.
    """
