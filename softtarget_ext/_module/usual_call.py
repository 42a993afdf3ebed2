"""A recording call in eager code, with little Python: at small batches that is most of its time.

Where the native module finds the operands ready, it does the rest in one call. Any other call takes
the general path in ``calls.py``, which gives the same bits and holds every error message.
"""

from torch import Tensor

from .. import _compat
from .._backends import BACKENDS, resolve_backend
from .._ops.autograd import AttachGradient
from .._ops.inputs import Index, row_shape, to_samples
from .._ops.visits import lock_of
from .calls import logits_loss
from .table_module import TableModule


def eager_loss(module: TableModule, input: Tensor, target: Tensor, index: Index | None) -> Tensor:
    table, options, tracker = module._table, module._options, module._tracker
    records_here = module.training and options.online and not input.is_meta
    if not records_here or module._peers.share(table, options, True):
        return logits_loss(module, input, target, index, True)

    tracker.note_call()
    samples = tracker.index_for(row_shape(input), True) if index is None else index
    if input.is_cuda and type(samples) is Tensor and samples.is_cpu:  # as a loader gives it
        samples = to_samples(samples, input.device)
    backend = resolve_backend(options.backend, input)
    tensors = table.tensors if options.check_labels else table.without_labels()
    rates, weight = module._rates.tensor, module._buffers["weight"]
    with lock_of(tensors):
        result = BACKENDS[backend].usual_forward(
            input, target, samples, tensors, rates, weight, options, table.num_classes
        )

    if result is None:
        loss = logits_loss(module, input, target, samples, True)
    else:
        outputs, may_have_label_changes = result
        _compat.increment_version(tensors[:2])
        loss = AttachGradient.apply(input, outputs, backend)
        module._idle.note_training()
    if index is None:
        tracker.note_recorded()
    if result is not None and may_have_label_changes:
        module._label_monitor.poll(tensors.label_changes)
    return loss
