"""Each kind of launch, small enough for ``make gpu-sanitizers`` to run under compute-sanitizer.

Operands are made on the host, so that next to none of torch's own kernels run. Results are copied
back, which is when initcheck notices an element that was never written.
"""

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from tests.gpu.steps import DEVICE, fitted, labels_of, rehearsed

# Labels change once, so that the kernels' label check reports.
pytestmark = [rehearsed, pytest.mark.filterwarnings("ignore::softtarget_ext.SoftTargetWarning")]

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
    (16500, 3, torch.float32, 0, {"draws": 5}),  # a long batch has commit kernels of its own
    (19, 1001, torch.float16, 1, {"draws": 256, "reduction": "none"}),
    (9, 4101, torch.float32, 0, {"draws": 33, "weight": torch.ones(4101), "label_smoothing": 0.1}),
    (5, 50257, torch.bfloat16, 0, {"draws": 16}),
    (5, 60001, torch.float32, 3, {"draws": 16}),  # longer than any GPU's window in shared memory
]


# The second makes every reduction that the first makes, except the count of the divisor.
each_variant = pytest.mark.parametrize(
    "build", [SoftTargetLoss, SoftTargetLoss.self_adaptive], ids=["default", "self-adaptive"]
)


def case_id(case):
    rows, classes, dtype, _, options = case
    return f"{'sampled' if 'draws' in options else 'dense'}-{rows}x{classes}-{dtype}"


def new_batch(rows, classes):
    """Labels and index on the host, with each sample twice, and the number of samples."""
    samples = rows // 2 + 1
    index = torch.arange(rows) % samples
    return labels_of(index, classes), index, samples


def check_gradients(loss, operands, upstream, **options):
    upstream = torch.full(loss.shape, upstream, dtype=loss.dtype).to(DEVICE)
    for result in (loss, *torch.autograd.grad(loss, operands, upstream, **options)):
        assert result.cpu().isfinite().all()


def check_table(criterion):
    assert criterion.visits.cpu().max() > criterion.burn_in
    if criterion.draws is None:
        torch.testing.assert_close(criterion.ema.cpu().sum(1), torch.ones(criterion.num_samples))
    else:
        drawn = criterion.drawn.cpu()
        assert drawn.min() >= 0
        assert drawn.max() < criterion.num_classes


@pytest.mark.parametrize("case", CASES, ids=case_id)
@each_variant
def test_the_loss_of_logits(backend, build, case):
    rows, classes, dtype, offset, options = case
    rows, classes = fitted(rows, classes)
    if "weight" in options:
        options = options | {"weight": options["weight"][:classes]}
    labels, index, samples = new_batch(rows, classes)
    criterion = build(samples, classes, burn_in=1, update_every=2, backend=backend.name, **options)
    storage = torch.randn(offset + rows * classes).to(dtype).to(DEVICE)
    logits = storage[offset:].view(rows, classes).requires_grad_()
    scores = torch.rand(rows, classes)
    scores[torch.arange(rows), labels_of(index, classes, ignores=False)] = 2
    probabilities = scores.softmax(1)  # whose largest is the sample's label
    relabelled = labels.where(labels < 0, (labels + 1) % classes)
    index = index.to(DEVICE)

    # A sampled table's visits are burn-in, a first draw, a hold and a draw that keeps old ones.
    calls = [(labels, True), (probabilities, True), (probabilities, True), (labels, True)]
    for number, (target, record) in enumerate([*calls, (labels, False), (relabelled, True)]):
        totals = torch.zeros(5, device=DEVICE) if number in (2, 3) else None
        loss = criterion(logits, target.to(DEVICE), index, record=record, totals=totals)
        check_gradients(loss, logits, 3, retain_graph=True)  # scaled into a new tensor
        check_gradients(loss, logits, 2)  # and in place
    criterion.observe(logits, index)
    check_table(criterion)


# The head writes each chunk's gradient over its logits, and pads the rows of an odd vocabulary.
@pytest.mark.parametrize(
    ("rows", "classes", "dtype", "reduction"),
    [
        (5, 50257, torch.bfloat16, "mean"),
        (9, 32001, torch.float16, "mean"),  # a float32 gradient beside the logits
        (5, 60001, torch.float32, "none"),  # backward computes the chunks again
        (19, 1024, torch.bfloat16, "sum"),  # no padding
        (4900, 11, torch.bfloat16, "mean"),  # several chunks, and a long batch's commit
    ],
)
def test_linear(backend, rows, classes, dtype, reduction):
    rows, classes = fitted(rows, classes)
    labels, index, samples = new_batch(rows, classes)
    options = {"draws": 16, "burn_in": 1, "update_every": 1, "reduction": reduction}
    criterion = SoftTargetLoss(samples, classes, backend=backend.name, **options)
    input, weight = (
        (torch.randn(size, 16) / 2).to(dtype).to(DEVICE).requires_grad_()
        for size in (rows, classes)
    )
    # Burn-in, a first draw, and a draw that keeps old ones.
    for totals in (None, None, torch.zeros(5, device=DEVICE)):
        loss = criterion.linear(input, weight, labels.to(DEVICE), index.to(DEVICE), totals=totals)
        check_gradients(loss, (input, weight), 2)
    check_table(criterion)
