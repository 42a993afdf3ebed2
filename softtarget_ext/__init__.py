"""SoftTarget regularisation as a drop-in for ``nn.CrossEntropyLoss``, on fused kernels."""

from . import functional
from ._backends import available_backends
from ._data.dataset import IndexedDataset
from ._module.distillation import DistillationLoss
from ._module.loss import SoftTargetLoss
from ._warnings import SoftTargetWarning

__all__ = [
    "DistillationLoss",
    "IndexedDataset",
    "SoftTargetLoss",
    "SoftTargetWarning",
    "available_backends",
    "functional",
]
__version__ = "0.1.0"
