"""The methods of ``Trainer`` that SoftTarget overrides."""

import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..._data.dataset import is_map_style
from ..._module.loss import SoftTargetLoss
from . import _checkpoints, _loss, _numbering, _table, _tasks
from ._loss import BatchLoss, OutputLayer
from ._numbering import PROBABILITIES, ROWS, Numbering, without_unused_columns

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
    ``resume_from_checkpoint`` restores with its options, and ``from_pretrained`` ignores. The
    evaluation loss is the model's own.

    Args:
        softtarget: Options of :class:`SoftTargetLoss`, for a criterion that the trainer builds
            with one row for each label of the training set. By default ``update_every`` is 1, and
            ``draws`` is 16 where a dense table would exceed 256 MiB. A language model has
            ``gamma=0.7`` and ``burn_in=0``, and a classifier ``gamma=0.5`` and ``burn_in=1``.
        criterion: In place of that, a loss of your own with ``reduction="mean"``, kept outside
            the model. In sequence classification, items may name their rows of its table in an
            ``"index"``, as those of a stream must.
        args, kwargs: As for the trainer.

    Attributes:
        criterion: The loss, with its table. One that the trainer builds needs a ``train_dataset``.
    """

    criterion: SoftTargetLoss
    __own_choices: dict[str, Any]  # the criterion's options as the trainer last set them
    # What the numbering was made from.
    __dataset: Any
    __collator: Any
    __length: int | None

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
        _check_arguments(criterion, softtarget)
        self.__options = dict(softtarget or {}) if criterion is None else None
        self.__numbering: Numbering | None = None
        self.__layers: dict[nn.Module, OutputLayer | None] = {}
        self.__is_first_step = self.__has_run_loss = False
        self.__reads_index = self.__has_new_model = False
        super().__init__(*args, **kwargs)
        model: Any = self.model
        self.__task = _tasks.task_of(model, _numbering.first_item(self, self.train_dataset))
        _tasks.refuse_other_losses(self, self.__task)
        if criterion is not None:
            self.criterion = criterion
            # An "index" can name a row only of a table that the user has sized.
            self.__reads_index = not self.__task.labels_tokens
        if self.train_dataset is not None:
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
        numbering = self.__number(self.train_dataset)
        self.__check_ranks_agree()
        dataset = numbering.loader_dataset(without_unused_columns(self, self.train_dataset)[0])
        model: Any = self.model if teacher is None else teacher
        with self.accelerator.autocast():
            _table.fill_table(
                self.criterion, model, dataset, numbering, self.__task, self.args, self.__may_fuse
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
        stock_loss = super().compute_loss

        def forward(inputs: dict[str, Any]) -> Any:
            return stock_loss(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )

        if not model.training:
            labels = inputs.get("labels")
            is_float = isinstance(labels, Tensor) and labels.is_floating_point()
            if self.__task.labels_tokens or not is_float:
                return forward(inputs)
            # The model's own loss cannot take class probabilities.
            batch = _numbering.with_class_numbers(inputs)
            batch[ROWS] = torch.zeros_like(batch["labels"])
            return _loss.run_intercepted(forward, batch, _loss.LossArguments.cross_entropy)
        if ROWS not in inputs:
            raise ValueError(
                f"the batch has no {ROWS!r}, which the trainer's own loader adds for SoftTarget: "
                "override _get_train_sampler and not get_train_dataloader, and keep that key"
            )
        if PROBABILITIES in inputs and not self.__has_known_loss:
            raise ValueError("with a compute_loss of your own, labels must be class numbers")
        self.criterion.train()
        layer = None if return_outputs else self.__layer_to_fuse(inputs)
        if not _is_sft_loss(self.__next_loss):
            return BatchLoss(self.criterion, layer).run(forward, inputs)
        loss, outputs = _sft_loss(self, model, inputs, layer, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As in the trainer. Raises before the first step if SoftTarget could not take effect."""
        self.__is_first_step = True
        self.__layers = {}
        return super().train(*args, **kwargs)

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """As in the trainer."""
        if self.__is_first_step:  # only now has a resume, or a callback, filled the table
            self.__is_first_step = False
            self.__check_ranks_agree()
            # A smoke test, or a run that has begun and whose checkpoint must not be lost.
            may_be_short = self.args.max_steps > 0 or self.state.global_step > 0
            _table.check_it_can_act(self.criterion, self.__epochs, may_be_short)
        self.__has_run_loss = False
        loss = super().training_step(model, *args, **kwargs)
        if not self.__has_run_loss:
            raise RuntimeError(
                f"{type(self).__name__}.compute_loss never reached SoftTarget: call "
                "super().compute_loss, or define it in a base class after SoftTargetMixin"
            )
        return loss

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """As in the trainer; the model never sees the sample numbers."""
        inputs = _numbering.without(inputs, ROWS, PROBABILITIES, *["index"] * self.__reads_index)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """As in the trainer; a new model starts with an empty table."""
        if hasattr(self, "criterion"):
            if not self.__has_new_model and _table.most_visits(self.criterion):
                raise RuntimeError(
                    "with model_init, train() starts a new model and would empty the table that "
                    "you have filled: fill it from a callback's on_train_begin, or call "
                    "trainer.criterion.reset()"
                )
            self.__has_new_model = True
            self.criterion.reset()
        return super().call_model_init(trial)

    @property
    def __next_loss(self) -> Any:
        """The ``compute_loss`` that this class overrides."""
        method: Any = super().compute_loss
        return method.__func__

    @property
    def __has_known_loss(self) -> bool:
        """Any other ``compute_loss`` may read the logits and labels for itself."""
        return self.__next_loss is Trainer.compute_loss or _is_sft_loss(self.__next_loss)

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

    def __layer_to_fuse(self, batch: Mapping[str, Any]) -> OutputLayer | None:
        model: Any = self.model
        if not (self.__has_known_loss and self.__may_fuse):
            return None
        if model not in self.__layers:
            self.__layers[model] = _loss.find_output_layer(model, batch)
        return self.__layers[model]

    def __number(self, dataset: Any) -> Numbering:
        """Number ``dataset`` unless that is done, and make the table fit it.

        Code may replace the data set or the collator after the trainer is built, to mask prompts.
        """
        _tasks.refuse_split_batches(self)
        old, length = self.__numbering, len(dataset) if is_map_style(dataset) else None
        is_same_data = old is not None and dataset is self.__dataset and length == self.__length
        if old is not None and is_same_data and self.data_collator is self.__collator:
            return old

        new = _numbering.number_samples(self, dataset, self.__task, self.__reads_index)
        if old is None and self.__options is not None:
            self.criterion = _table.build_criterion(self, self.__task, new.num_rows, self.__options)
            self.__own_choices = _checkpoints.options_of(self.criterion)
        elif old is not None and not new.has_rows_of(old, is_same_data):
            if _table.most_visits(self.criterion):
                raise ValueError(
                    "the training set or its labels have changed, but the SoftTarget table holds "
                    "averages for the earlier ones: call trainer.criterion.reset() first"
                )
            if self.__options is not None:
                self.criterion.reindex(torch.full((new.num_rows,), -1))
        _table.check_criterion(self.criterion, new.num_rows)
        self.__numbering, self.__collator = new, self.data_collator
        self.__dataset, self.__length = dataset, length
        return new

    def __fingerprint(self) -> _numbering.Fingerprint:
        """Of the data that the table was filled from, even if a callback has replaced it since."""
        numbering = self.__numbering or self.__number(self.train_dataset)
        return numbering.fingerprint(without_unused_columns(self, self.__dataset)[0])

    def __check_ranks_agree(self) -> None:
        if len(ranks := _table.ranks_sharing(self.criterion)) == 1:
            return
        fingerprints = _table.from_each_rank(self.criterion, self.__fingerprint())
        for rank, fingerprint in zip(ranks, fingerprints, strict=True):
            if difference := _numbering.first_difference(fingerprints[0], fingerprint):
                raise ValueError(
                    f"ranks {ranks[0]} and {rank} share a SoftTarget table, but their training "
                    f"sets differ in the {difference}. Give each the whole set, shuffled and "
                    "split with the same seed: the trainer divides it between them"
                )

    def __take_options(self, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """Take each ``saved`` option that the user has neither given nor assigned since."""
        old, now = self.criterion, _checkpoints.options_of(self.criterion)
        taken = {
            name: value
            for name, value in saved.items()
            if name not in given and now[name] == self.__own_choices[name]
        }
        if old.shard and taken.get("draws", 0) is None:  # a dense table loads into a sharded one
            del taken["draws"]
        options = now | taken
        options["weight"] = old.weight
        if "weight" in taken:
            options["weight"] = taken["weight"] and torch.tensor(taken["weight"])
        if any(options[name] != now[name] for name in _checkpoints.FIXED_OPTIONS):
            options |= {"backend": old.backend, "process_group": old.process_group}
            self.criterion = SoftTargetLoss(
                old.num_samples, old.num_classes, device=old.visits.device, **options
            )
        for name in taken.keys() - _checkpoints.FIXED_OPTIONS:
            setattr(self.criterion, name, options[name])
        self.__own_choices |= taken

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
        if not is_training:
            return make_loader(dataset, description, batch_size, sampler_fn, is_training, **kwargs)
        # Only the loader sees the numbers: train_dataset, the sampler and the collator do not.
        numbering, (kept, _) = self.__number(dataset), without_unused_columns(self, dataset)
        sample = sampler_fn and (lambda _: sampler_fn(_numbering.for_sampler(kept)))
        with _loss.assigned(self, data_collator=numbering):
            dataset = numbering.loader_dataset(kept)
            return make_loader(dataset, description, batch_size, sample, True, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        kept_columns: Any = self._signature_columns
        if self.__reads_index and "index" not in kept_columns:
            kept_columns.append("index")

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            _checkpoints.remove_tables(Path(self._get_output_dir(trial), name))
        super()._save_checkpoint(model, trial)

    # The table is training state, so it goes wherever the optimiser's state goes.
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        _checkpoints.save_table(
            self, self.criterion, Path(output_dir), self.__fingerprint(), self.__options is None
        )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        saved = _checkpoints.find_table(Path(checkpoint), self.criterion)
        if saved.is_users_criterion and self.__options is not None:
            raise ValueError(
                f"the run that wrote {checkpoint} was given criterion=, which the trainer cannot "
                "build again: pass it as before"
            )
        _checkpoints.check_table(saved, Path(checkpoint), self.__fingerprint())
        if self.__options is not None:
            self.__take_options(saved.options, self.__options)
        _checkpoints.load_table(self.criterion, saved, Path(checkpoint))


class SoftTargetTrainer(SoftTargetMixin, Trainer):
    """A ``Trainer`` that trains with SoftTarget::

        SoftTargetTrainer(model, args, train_dataset=train_set, softtarget={}).train()

    :class:`SoftTargetMixin` describes its two further arguments, ``softtarget`` and ``criterion``.
    """


def _check_arguments(criterion: Any, softtarget: Any) -> None:
    if criterion is not None and softtarget is not None:
        raise ValueError("pass criterion or softtarget, not both: softtarget builds a criterion")
    if not isinstance(criterion, SoftTargetLoss | None):
        raise TypeError(f"criterion must be a SoftTargetLoss, got {type(criterion).__name__}")
    if not isinstance(softtarget, Mapping | None):
        raise TypeError(
            "softtarget must be a dict of SoftTargetLoss's options, "
            f"got {type(softtarget).__name__}"
        )
    if "num_samples" in (softtarget or {}):
        raise ValueError(
            "softtarget cannot set num_samples, which the trainer counts: to size the table "
            "yourself, pass criterion=SoftTargetLoss(num_samples, num_classes) instead"
        )


def _is_sft_loss(compute_loss: Any) -> bool:
    module = sys.modules.get("trl.trainer.sft_trainer")  # TRL is optional, and slow to import
    return module is not None and compute_loss is module.SFTTrainer.compute_loss


def _sft_loss(
    trainer: Any,
    model: nn.Module,
    batch: Mapping[str, Any],
    layer: OutputLayer | None,
    num_items_in_batch: Tensor | int | None,
) -> tuple[Tensor, Any]:
    """As ``SFTTrainer.compute_loss``, whose own fused head never calls cross-entropy."""
    options = {"use_cache": False}
    if trainer.aux_loss_enabled:
        options["output_router_logits"] = True
    summed = BatchLoss(trainer.criterion, layer, reduction="sum")
    outputs = summed.run(lambda inputs: model(**inputs | options), batch)

    accelerator, steps = trainer.accelerator, 1
    if num_items_in_batch is None:
        key = _numbering.label_key(batch)
        count = (batch[key][:, int(key == "labels") :] != _tasks.IGNORED).sum()
    else:
        count, steps = num_items_in_batch, trainer.current_gradient_accumulation_steps
    loss = summed.value / torch.as_tensor(count).clamp(min=1).to(summed.value.device)
    if num_items_in_batch is not None and trainer.args.average_tokens_across_devices:
        loss = loss * accelerator.num_processes

    metrics = trainer._metrics["train"]
    if trainer.aux_loss_enabled:
        loss = loss + trainer.router_aux_loss_coef * outputs.aux_loss / steps
        metrics["aux_loss"].append(accelerator.gather(outputs.aux_loss.detach()).mean().item())
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    trainer._total_train_tokens += accelerator.gather(mask.sum()).sum().item()
    metrics["num_tokens"] = [trainer._total_train_tokens]
    return loss, outputs
