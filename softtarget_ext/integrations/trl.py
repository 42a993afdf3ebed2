"""SoftTarget for TRL's ``SFTTrainer``. Needs the ``trl`` extra."""

from trl import SFTTrainer

from .transformers import SoftTargetMixin

__all__ = ["SoftTargetSFTTrainer"]


class SoftTargetSFTTrainer(SoftTargetMixin, SFTTrainer):
    """An ``SFTTrainer`` that trains with SoftTarget, or distils if the data has a teacher's draws::

        SoftTargetSFTTrainer(model, args, train_dataset=train_set).train()

    :class:`SoftTargetMixin` describes its two further arguments, ``softtarget`` and ``criterion``.
    """
