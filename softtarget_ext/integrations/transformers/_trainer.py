"""The methods of ``Trainer`` that SoftTarget overrides."""

import contextlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.integrations.fsdp import is_fsdp_enabled
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..._data.dataset import is_map_style
from ..._module.distillation import DistillationLoss
from ..._module.loss import SoftTargetLoss
from . import _checkpoints, _draws, _logs, _numbering, _table, _tasks, _trl_head
from ._column import DRAWS_COLUMN
from ._draws import DRAWS, DrawsCollator
from ._head import OutputLayer, hooks_on_logits
from ._labels import Interception, LossArguments
from ._loss import BatchLoss, Criterion, assigned
from ._numbering import PROBABILITIES, ROWS, Numbering, without, without_unused_columns
from ._predictions import gathering_weights

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object

_TEACHERS_SHARE = 0.75  # did best for a language model; docs/settings.md has the study
_PREPARE_PARAMETERS = (
    "dataset",
    "processing_class",
    "args",
    "packing",
    "formatting_func",
    "dataset_name",
)


class SoftTargetMixin(_Base):
    """Makes a subclass of ``Trainer`` train with SoftTarget. It must come first among the bases::

        class SoftTargetSeq2SeqTrainer(SoftTargetMixin, Seq2SeqTrainer):
            pass

    It handles causal language models, sequence-to-sequence models, and token and sequence
    classification. If the training set has a teacher's draws, it distils from them. Otherwise it
    keeps a table, which each checkpoint holds in a file of its own. ``resume_from_checkpoint``
    restores the table and the options. The evaluation loss is the model's own.

    Args:
        softtarget: Options for the criterion that the trainer builds: those of
            :class:`DistillationLoss` if it distils, and else of :class:`SoftTargetLoss`, with one
            row for each label of the training set. By default ``update_every`` is 1, and
            ``draws`` is 16 where a dense table would exceed 256 MiB. A language model has
            ``gamma=0.7`` and ``burn_in=0``, and a classifier ``gamma=0.5`` and ``burn_in=1``.
            A language model that distils has ``gamma=0.75``.
        criterion: In place of that, a loss of your own with ``reduction="mean"``, kept outside
            the model. In sequence classification, items may name their rows of its table in an
            ``"index"``, as those of a stream must.
        args, kwargs: As for the trainer.

    Attributes:
        criterion: The loss. One that the trainer builds needs a ``train_dataset``.
    """

    criterion: Any  # a SoftTargetLoss or a DistillationLoss, as the data decides
    __own_choices: dict[str, Any]  # the criterion's options as the trainer last set them
    # What the collator was made from.
    __dataset: Any
    __users_collator: Any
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
        criterion: Criterion | None = None,
        softtarget: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        _check_arguments(criterion, softtarget)
        if _trl_head.is_sft(self):
            _trl_head.check_version()
        self.__options = dict(softtarget or {}) if criterion is None else None
        self.__collator: Numbering | DrawsCollator | None = None
        self.__layer: OutputLayer | None = None
        self.__is_first_step = self.__has_run_loss = self.__is_restart = False
        self.__reads_index = self.__has_new_model = False
        self.__first_table: dict[str, Tensor] | None = None  # for a restart to go back to
        self.__metrics: dict[str, float] = {}  # for the log that is about to be written
        self.__announced_head: str | None = None
        super().__init__(*args, **kwargs)
        self.__totals = _logs.Totals(self.args.device)
        model: Any = self.model
        self.__task = _tasks.task_of(model, _numbering.first_item(self, self.train_dataset))
        _tasks.refuse_other_losses(self, self.__task)
        if criterion is not None:
            self.criterion = criterion
            # An "index" can name a row only of a table that the user has sized.
            self.__reads_index = self.__has_table and not self.__task.labels_tokens
        if self.train_dataset is not None:
            self.__collator_for(self.train_dataset)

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
        if is_fsdp_enabled() and (teacher is not None or self.optimizer is None):
            raise RuntimeError(
                "with cpu_ram_efficient_loading, only one rank has a model's weights until FSDP "
                "has sharded it: call refresh() from a callback's on_train_begin, with no teacher, "
                "or turn that option off"
            )
        numbering = self.__collator_for(self.train_dataset)
        if not isinstance(numbering, Numbering):
            raise TypeError(f"refresh() fills a table, but a set with {DRAWS_COLUMN!r} needs none")
        self.__check_ranks_agree()
        dataset = numbering.loader_dataset(without_unused_columns(self, self.train_dataset)[0])
        model: Any = self.model if teacher is None else teacher
        # A teacher's classes must not size the student's table.
        fit = self.__criterion_for if teacher is None else lambda _: None
        is_in_engine = teacher is None and self.deepspeed is not None
        gathering = contextlib.nullcontext() if is_in_engine else gathering_weights(model)
        with self.accelerator.autocast(), gathering:
            _table.fill_table(
                self.criterion, fit, model, dataset, numbering, self.__task, self.args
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

        key = ROWS if self.__has_table else DRAWS
        # A subclass may train in evaluation mode, to have no dropout.
        if not (model.training or (key in inputs and torch.is_grad_enabled())):
            inputs = without(inputs, key)
            labels = inputs.get("labels")
            is_float = isinstance(labels, Tensor) and labels.is_floating_point()
            if self.__task.labels_tokens or not is_float:
                return forward(inputs)
            # The model's own loss cannot take class probabilities.
            batch = _numbering.with_class_numbers(inputs)
            return Interception(batch, LossArguments.cross_entropy).run(forward)
        if key not in inputs:
            raise ValueError(
                f"the batch has no {key!r}, which the trainer's own loader adds for SoftTarget: "
                "override _get_train_sampler and not get_train_dataloader, and keep that key"
            )
        shape = inputs[_numbering.label_key(inputs)].shape
        if inputs[key].shape[: len(shape)] != shape:
            raise ValueError(
                f"the labels have been cut or joined to {list(shape)}, but the batch's {key!r} is "
                f"still {list(inputs[key].shape)}: do the same to it"
            )
        next_loss = stock_loss.__func__  # type: ignore[attr-defined]
        if PROBABILITIES in inputs and next_loss is not Trainer.compute_loss:
            raise ValueError("with a compute_loss of your own, labels must be class numbers")
        self.criterion.train()
        unwrapped: Any = self.model
        loss = BatchLoss(inputs, self.__criterion_for)
        if _trl_head.is_sft(self):
            is_trls = next_loss is _trl_head.sft_trainer_class().compute_loss
            obstacle = "compute_loss asks for them"
            with _trl_head.replacing_head(self, is_trls and not hooks_on_logits(unwrapped, model)):
                result = loss.run(forward, None)
        else:
            obstacle = self.__obstacle_to_fusing(model, inputs, next_loss, return_outputs)
            result = loss.run(forward, None if obstacle else self.__layer)
        if loss.totals is not None:
            self.__totals.add(loss.totals)
        self.__announce(loss.is_fused, obstacle)
        return result

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As in the trainer. Raises before the first step if SoftTarget could not take effect."""
        self.__is_restart = False
        try:
            return super().train(*args, **kwargs)
        finally:
            self.__first_table = None

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """As in the trainer."""
        # Only now has a resume, or a callback, filled the table.
        if self.__is_first_step and self.__has_table:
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
        inputs = without(inputs, ROWS, DRAWS, PROBABILITIES, *["index"] * self.__reads_index)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """As in the trainer. Beside the training loss stand the criterion's metrics."""
        if "loss" in logs:
            logs.update(self.__metrics)
            self.__metrics = {}
        super().log(logs, *args, **kwargs)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """As in the trainer; a new model starts with an empty table."""
        if self.__has_table:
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
    def __has_table(self) -> bool:
        return isinstance(getattr(self, "criterion", None), SoftTargetLoss)

    @property
    def __epochs(self) -> int:
        if is_map_style(self.train_dataset):
            return self.state.num_train_epochs
        items = self.state.max_steps * self.get_total_train_batch_size(self.args)
        return math.ceil(items / int(self.criterion.num_samples))

    def __obstacle_to_fusing(
        self, wrapped: nn.Module, batch: Mapping[str, Any], next_loss: Any, return_outputs: bool
    ) -> str:
        """Why this step needs whole logits; empty if it does not."""
        if not self.__task.generates:
            return "the model is a classifier"
        if self.__has_table and self.criterion.draws is None:
            return "the table is dense"
        if return_outputs or next_loss is not Trainer.compute_loss:
            return "compute_loss may read them"
        if self.is_fsdp_enabled and not self.accelerator.is_fsdp2:
            return "FSDP is of version 1"
        model: Any = self.model
        self.__layer = self.__layer or OutputLayer(model)
        return self.__layer.obstacle(batch, wrapped)

    def __announce(self, is_fused: bool, obstacle: str) -> None:
        """One line at the start, and one whenever the head stops or starts being fused."""
        if self.__has_table and self.criterion.draws is None and is_fused:
            is_fused, obstacle = False, "the table is dense"
        obstacle = obstacle or "the model has not called its output layer"
        head = "the head is fused" if is_fused else f"the logits are made whole, since {obstacle}"
        if self.__announced_head is None:
            unit = "labelled tokens" if self.__task.labels_tokens else "items"
            line = _logs.describe(self.criterion, self.__collator, self.train_dataset, unit)
            _logs.announce(self, f"{line}; {head}")
        elif head != self.__announced_head:
            _logs.announce(self, f"from step {self.state.global_step + 1}, {head}")
        self.__announced_head = head

    def __collator_for(self, dataset: Any) -> Numbering | DrawsCollator:
        """The training loader's collator. Makes the criterion fit ``dataset``.

        Code may replace the data set or the collator after the trainer is built, to mask prompts.
        """
        _tasks.refuse_split_batches(self)
        old, length = self.__collator, len(dataset) if is_map_style(dataset) else None
        is_same_data = old is not None and dataset is self.__dataset and length == self.__length
        if old is not None and is_same_data and self.data_collator is self.__users_collator:
            return old
        if self.__has_table and self.__options is None:  # reading an item could use a stream up
            distils = DRAWS_COLUMN in (getattr(dataset, "column_names", None) or ())
        else:
            distils = _draws.has_draws(dataset)
        if hasattr(self, "criterion") and distils == self.__has_table:
            raise ValueError(
                f"the training set has {'' if distils else 'no '}{DRAWS_COLUMN!r}, but the "
                f"criterion is a {type(self.criterion).__name__}. Such a column needs a "
                "DistillationLoss, and only it; a new trainer with no criterion= picks the loss"
            )
        new = self.__read_draws(dataset) if distils else self.__number(dataset, is_same_data)
        _check_criterion(self.criterion, new)
        self.__collator, self.__users_collator = new, self.data_collator
        self.__dataset, self.__length = dataset, length
        return new

    def __read_draws(self, dataset: Any) -> DrawsCollator:
        options = self.__options or {}
        self._set_signature_columns_if_needed()
        columns: Any = self._signature_columns
        keep = set(columns) if self.args.remove_unused_columns else None
        classes = _table.classes_of(self, self.__task, options)
        collator = DrawsCollator(dataset, self.data_collator, self.__task, classes, keep)
        if not hasattr(self, "criterion"):
            if collator.temperature is None and "temperature" not in options:
                raise ValueError(
                    f"the column that add_teacher_draws stored beside {DRAWS_COLUMN!r} is gone, "
                    "and the temperature with it: keep it, or pass softtarget={'temperature': ...}"
                )
            settings: dict[str, Any] = {"temperature": collator.temperature, **options}
            if self.__task.generates:
                settings.setdefault("gamma", _TEACHERS_SHARE)
            self.criterion = DistillationLoss(**without(settings, "num_classes"))
            self.__own_choices = _checkpoints.options_of(self.criterion)
        return collator

    def __number(self, dataset: Any, is_same_data: bool) -> Numbering:
        old = self.__collator
        new = _numbering.number_samples(self, dataset, self.__task, self.__reads_index)
        if old is None and self.__options is not None:
            self.criterion = _table.build_table(self, self.__task, new.num_rows, self.__options)
            self.__own_choices = _checkpoints.options_of(self.criterion)
        elif isinstance(old, Numbering) and not new.has_rows_of(old, is_same_data):
            if _table.most_visits(self.criterion):
                raise ValueError(
                    "the training set or its labels have changed, but the SoftTarget table holds "
                    "averages for the earlier ones: call trainer.criterion.reset() first"
                )
            if self.__options is not None:
                self.criterion.reindex(torch.full((new.num_rows,), -1))
        _table.check_size(self.criterion, new.num_rows)
        return new

    def __criterion_for(self, classes: int) -> Criterion:
        """An empty table that the trainer has sized follows the model's logits."""
        criterion: Criterion = self.criterion
        if isinstance(criterion, DistillationLoss):
            _check_criterion(criterion, self.__collator)  # a callback may have changed it
        elif criterion.num_classes != classes and self.__options is not None:
            given = self.__options
            if _table.most_visits(criterion):
                raise ValueError(
                    f"the model now has {classes} classes, but the SoftTarget table holds averages "
                    f"over {criterion.num_classes}: call trainer.criterion.reset() first"
                )
            if "num_classes" not in given:
                options = _checkpoints.options_of(criterion) | {"num_classes": classes}
                self.__rebuild(options if "draws" in given else without(options, "draws"))
                self.__own_choices |= {"num_classes": classes, "draws": criterion.draws}
        return criterion

    def __rebuild(self, options: Mapping[str, Any]) -> None:
        """An empty table for the same samples. ``options`` are as a checkpoint holds them."""
        old = self.criterion
        kept = {"backend": old.backend, "process_group": old.process_group, "weight": old.weight}
        options = {**options, **kept, "device": old.visits.device}
        # In place, since a callback may hold the criterion.
        vars(old).update(vars(_table.build_table(self, self.__task, old.num_samples, options)))

    def __fingerprint(self) -> _numbering.Fingerprint:
        """Of the data that the table was filled from, even if a callback has replaced it since."""
        numbering = self.__collator or self.__collator_for(self.train_dataset)
        assert isinstance(numbering, Numbering)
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
        now = _checkpoints.options_of(self.criterion)
        taken = {
            name: value
            for name, value in saved.items()
            if name not in given and now[name] == self.__own_choices[name]
        }
        if now.get("shard") and taken.get("draws", 0) is None:  # a dense table loads into it
            del taken["draws"]
        if any(taken[name] != now[name] for name in taken.keys() & _checkpoints.FIXED_OPTIONS):
            self.__rebuild(now | taken)
        for name in taken.keys() - _checkpoints.FIXED_OPTIONS:
            value = taken[name]
            setattr(self.criterion, name, torch.tensor(value) if type(value) is list else value)
        self.__own_choices |= taken

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        # With auto_find_batch_size, it starts again from the first step if memory runs out.
        if self.__has_table and self.__is_restart:
            self.criterion.reset()
            if self.__first_table is not None:
                self.criterion.load_state_dict(self.__first_table)
        elif self.__has_table and self.args.auto_find_batch_size:
            self.__first_table = _table.copy_of_state(self.criterion)
        self.__is_restart = self.__is_first_step = True
        self.__layer = self.__announced_head = None
        self.__totals = _logs.Totals(self.args.device)
        return super()._inner_training_loop(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        # Not in log(), which a user's code may call on one rank alone.
        if self.control.should_log and self.state.global_step > self._globalstep_last_logged:
            self.__metrics = self.__totals.take_means(self)
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's would lose the draws, or leave them out of line."""
        stock = super()._prepare_dataset  # type: ignore[misc]
        if not _trl_head.is_sft(self):
            return stock(*args, **kwargs)
        given = dict(zip(_PREPARE_PARAMETERS, args, strict=False)) | kwargs

        def prepare(dataset: Any) -> Any:
            if args:
                return stock(dataset, *args[1:], **kwargs)
            return stock(**kwargs | {"dataset": dataset})

        if given.get("dataset_name") == "train" and _draws.has_draws(given["dataset"]):
            return _draws.prepare_for_sft(prepare, given["dataset"], given["args"])
        return prepare(_draws.without_draws(given["dataset"]))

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
            dataset = dataset if self.__has_table else _draws.without_draws(dataset)
            return make_loader(dataset, description, batch_size, sampler_fn, is_training, **kwargs)
        # Only the loader sees what is added: train_dataset, the sampler and the collator do not.
        collator = self.__collator_for(dataset)
        if isinstance(collator, Numbering):
            kept, _ = without_unused_columns(self, dataset)
            dataset = collator.loader_dataset(kept)
        else:
            kept, _ = without_unused_columns(self, _draws.without_draws(dataset))
            dataset = collator.loader_dataset()
        sample = sampler_fn and (lambda _: sampler_fn(_numbering.for_sampler(kept)))
        # The collator has its own way to leave out unused columns.
        with (
            assigned(self, data_collator=collator),
            assigned(self.args, remove_unused_columns=False),
        ):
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
        folder, is_users = Path(output_dir), self.__options is None
        if self.__has_table:
            _checkpoints.save_table(self, self.criterion, folder, self.__fingerprint(), is_users)
        else:
            _checkpoints.save_distillation(self, self.criterion, folder, is_users)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        table = _checkpoints.find_table(folder, self.criterion) if self.__has_table else None
        saved = table or _checkpoints.find_distillation(folder)
        if saved.is_users_criterion and self.__options is not None:
            raise ValueError(
                f"the run that wrote {checkpoint} was given criterion=, which the trainer cannot "
                "build again: pass it as before"
            )
        if table:
            _checkpoints.check_table(table, folder, self.__fingerprint())
        if self.__options is not None:
            self.__take_options(saved.options, self.__options)
        if table:
            _checkpoints.load_table(self.criterion, table, folder)


class SoftTargetTrainer(SoftTargetMixin, Trainer):
    """A ``Trainer`` that trains with SoftTarget::

        SoftTargetTrainer(model, args, train_dataset=train_set, softtarget={}).train()

    :class:`SoftTargetMixin` describes its two further arguments, ``softtarget`` and ``criterion``.
    """


def _check_arguments(criterion: Any, softtarget: Any) -> None:
    if criterion is not None and softtarget is not None:
        raise ValueError("pass criterion or softtarget, not both: softtarget builds a criterion")
    if not isinstance(criterion, Criterion | None):
        raise TypeError(
            "criterion must be a SoftTargetLoss or a DistillationLoss, "
            f"got {type(criterion).__name__}"
        )
    if not isinstance(softtarget, Mapping | None):
        raise TypeError(
            f"softtarget must be a dict of the loss's options, got {type(softtarget).__name__}"
        )
    if "num_samples" in (softtarget or {}):
        raise ValueError(
            "softtarget cannot set num_samples, which the trainer counts: to size the table "
            "yourself, pass criterion=SoftTargetLoss(num_samples, num_classes) instead"
        )


def _check_criterion(criterion: Criterion, collator: Any) -> None:
    if criterion.reduction != "mean":
        raise ValueError(f"criterion must have reduction='mean', got {criterion.reduction!r}")
    if criterion.ignore_index != _tasks.IGNORED:
        raise ValueError(
            f"ignore_index must be {_tasks.IGNORED}, as in Transformers, "
            f"got {criterion.ignore_index}"
        )
    stored = collator.temperature if isinstance(collator, DrawsCollator) else None
    if stored is not None and not math.isclose(stored, criterion.temperature, rel_tol=1e-6):
        raise ValueError(
            f"the draws were made at temperature {stored:g}, but the criterion has "
            f"{criterion.temperature:g}: leave it to the trainer, or capture them again"
        )
