"""SoftTarget for the trainers of Transformers and TRL. Needs the ``transformers`` extra."""

from ._capture import add_teacher_draws
from ._trainer import SoftTargetMixin, SoftTargetTrainer

__all__ = ["SoftTargetMixin", "SoftTargetTrainer", "add_teacher_draws"]
