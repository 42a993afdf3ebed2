"""``python -m tests.gpu.workload BACKEND``: each kind of launch, small enough for a sanitizer.

Operands are made on the host, so that next to none of torch's own kernels run. Results are copied
back, which is when initcheck notices an element that was never written.
"""

import sys
import warnings

import torch

from softtarget_ext import SoftTargetLoss, SoftTargetWarning
from tests.support.backends import GPU

# Rows, classes, type, elements by which the logits are offset, and the criterion's options.
CASES = [
    (1, 1, torch.float32, 0, {}),
    (600, 10, torch.float32, 0, {}),
    (16500, 3, torch.float32, 0, {}),  # three spans of rows
    (37, 100, torch.float16, 1, {"reduction": "none"}),
    (19, 1000, torch.bfloat16, 0, {"reduction": "sum"}),
    (9, 1001, torch.float32, 0, {"weight": torch.ones(1001), "label_smoothing": 0.1}),
    (5, 4100, torch.float32, 3, {}),
    (9, 1001, torch.bfloat16, 3, {}),
    (5, 21841, torch.float16, 0, {}),
    (5, 21841, torch.float32, 0, {}),  # a second chunk in which some warps have nothing
    (5, 40000, torch.bfloat16, 0, {}),
    (1, 1, torch.float32, 0, {"draws": 1}),
    (600, 10, torch.float32, 0, {"draws": 5}),
    (19, 1001, torch.float16, 1, {"draws": 256, "reduction": "none"}),
    (9, 4101, torch.float32, 0, {"draws": 33, "weight": torch.ones(4101), "label_smoothing": 0.1}),
    (5, 50257, torch.bfloat16, 0, {"draws": 16}),
    (5, 60001, torch.float32, 3, {"draws": 16}),  # longer than any GPU's window in shared memory
]


def run_case(backend, build, rows, classes, dtype, offset, options):
    samples = rows // 2 + 1
    criterion = build(samples, classes, burn_in=1, update_every=2, backend=backend, **options)
    storage = torch.randn(offset + rows * classes).to(dtype).to(GPU)
    logits = storage[offset:].view(rows, classes).requires_grad_()
    index = (torch.arange(rows) % samples).to(GPU)
    labels = torch.randint(classes, (rows,))
    labels[3::7] = -100
    probabilities = torch.rand(rows, classes).softmax(1)

    # A sampled table's visits are burn-in, a first draw, a hold and a draw that keeps old ones.
    calls = [(labels, True), (probabilities, True), (probabilities, True), (labels, True)]
    for target, record in [*calls, (labels, False)]:
        loss = criterion(logits, target.to(GPU), index, record=record)
        upstream = torch.full(loss.shape, 2, dtype=loss.dtype).to(GPU)
        (gradient,) = torch.autograd.grad(loss, logits, upstream)
        assert loss.cpu().isfinite().all()
        assert gradient.cpu().isfinite().all()
    criterion.observe(logits, index)
    if criterion.draws is None:
        torch.testing.assert_close(criterion.ema.cpu().sum(1), torch.ones(samples))
    else:
        drawn = criterion.drawn.cpu()
        assert drawn.min() >= 0
        assert drawn.max() < classes


if __name__ == "__main__":
    warnings.simplefilter("ignore", SoftTargetWarning)  # labels change, so that the check reports
    for case in CASES:
        # This variant makes every reduction that the others make, except the count of the divisor.
        run_case(sys.argv[1], SoftTargetLoss.self_adaptive, *case)
        run_case(sys.argv[1], SoftTargetLoss, *case)
    print(f"ran {len(CASES)} cases on {sys.argv[1]}")
