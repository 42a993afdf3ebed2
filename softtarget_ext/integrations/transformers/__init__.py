"""SoftTarget for the trainers of Transformers and TRL. Needs the ``transformers`` extra."""

from ._trainer import SoftTargetMixin, SoftTargetTrainer

__all__ = ["SoftTargetMixin", "SoftTargetTrainer"]
