"""A process's first call with ``backend="auto"``, which checks the back end that it picks."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

from softtarget_ext import available_backends
from tests.gpu.steps import (
    DEVICE,
    CapturedStep,
    assert_same_bits,
    make_batches,
    make_criterion,
    rehearsed,
    take_step,
)

pytestmark = rehearsed


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def random_states():
    return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]


def assert_steps_of_the_best_backend(steps, batches, draws):
    named = make_criterion(available_backends(DEVICE)[0], draws=draws)
    assert_same_bits(steps, [take_step(named, *batch) for batch in batches])


def call_eagerly(draws):
    batches = make_batches(3, dtype=torch.bfloat16)
    criterion, before = make_criterion("auto", draws=draws), random_states()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        steps = [take_step(criterion, *batch) for batch in batches]
    assert_same_bits(random_states(), before)
    assert_steps_of_the_best_backend(steps, batches, draws)


def call_in_a_capture(draws):
    *replayed, last = batches = make_batches(3, dtype=torch.bfloat16)
    criterion = make_criterion("auto", draws=draws)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "softtarget_ext")  # torch has its own, about captures
        replay = CapturedStep(criterion, last, warms_up=False)
        steps = [[tensor.clone() for tensor in replay(*batch)] for batch in replayed]
        steps.append(take_step(criterion, *last))
    assert_steps_of_the_best_backend(steps, batches, draws)


def test_it_gives_no_warning_and_draws_no_random_number(draws):
    in_a_new_process(call_eagerly, draws)


def test_it_can_be_a_captured_one(draws):
    in_a_new_process(call_in_a_capture, draws)
