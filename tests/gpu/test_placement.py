"""Where the table lives, and which back end serves it."""

import pytest
import torch

from softtarget_ext import available_backends
from tests.gpu.steps import (
    CLASSES,
    assert_steps_agree,
    make_batches,
    make_criterion,
    share_draws,
    take_step,
)
from tests.support.backends import CPU, GPU

pytestmark = pytest.mark.gpu


def test_cuda_is_the_first_choice():
    assert available_backends(GPU) == ["cuda", "triton", "torch"]


def test_the_table_follows_the_logits_with_all_that_it_holds(draws):
    weight = torch.linspace(0.5, 2, CLASSES)
    criterion = make_criterion("auto", device=CPU, draws=draws, weight=weight)
    reference = make_criterion("torch", draws=draws, weight=weight)
    criterion.gamma = reference.gamma = 0.8
    for device, batch in zip((CPU, GPU, GPU, CPU), make_batches(4), strict=True):
        share_draws(criterion, reference)
        step = take_step(criterion, *(tensor.to(device) for tensor in batch))
        assert step.stored.device == step.visits.device == device
        on_gpu = step._make(tensor.to(GPU) for tensor in step)
        assert_steps_agree(on_gpu, take_step(reference, *batch))


def test_a_table_too_large_for_the_gpu_is_refused_with_its_size():
    with pytest.raises(torch.OutOfMemoryError, match=r"needs 4,004\.0 GB"):
        make_criterion("auto", 10**9, 1000)
