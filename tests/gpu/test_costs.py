"""What a step may ask of the GPU, counted and never timed."""

import pytest
import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from tests.gpu.steps import CLASSES, make_batches, make_criterion, take_step

pytestmark = pytest.mark.gpu

# With a dense table and a sampled one: the pass, the reduction and backward, and what it takes to
# link rows, count the mean's divisor and commit draws.
MAX_LAUNCHES = {
    ("cuda", 256): (3, 4),
    ("cuda", 4096): (4, 6),
    ("cuda", 16384): (5, 7),
    ("triton", 256): (4, 5),
    ("triton", 4096): (4, 5),
    ("triton", 16384): (6, 6),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [256, 4096, 16384])
def test_forward_and_backward_take_few_launches(backend, draws, rows, dtype):
    criterion = make_criterion(backend.name, rows, draws=draws)
    ((logits, labels, index),) = make_batches(1, rows, rows, dtype=dtype)
    upstream = torch.ones_like(take_step(criterion, logits, labels, index).loss)
    torch.cuda.synchronize()

    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        criterion(logits.requires_grad_(), labels, index).backward(upstream)
        torch.cuda.synchronize()

    launches = [event.name for event in trace.events() if event.device_type == DeviceType.CUDA]
    dense, sampled = MAX_LAUNCHES[backend.name, rows]
    assert 0 < len(launches) <= (dense if draws is None else sampled), launches


@pytest.mark.parametrize(
    ("dtype", "kept_bytes"), [(torch.float32, 4), (torch.bfloat16, 2), (torch.float16, 4)]
)
def test_forward_allocates_the_gradient_and_a_few_numbers_for_each_row(
    backend, draws, dtype, kept_bytes
):
    rows = 4096
    criterion = make_criterion(backend.name, rows, draws=draws)
    ((logits, labels, index),) = make_batches(1, rows, rows, dtype=dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]

    criterion(logits.requires_grad_(), labels, index)

    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert peak <= rows * (CLASSES * kept_bytes + 4 * (draws or 0) + 64)
