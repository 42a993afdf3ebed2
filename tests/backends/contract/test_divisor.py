"""Forward divides the gradient by the mean's true divisor, so that backward has no work left."""

import pytest
import torch

from softtarget_ext._backends import BACKENDS
from tests.support.backends import backend_parameters
from tests.support.batches import class_weights, random_rows
from tests.support.tables import assert_identical, each_table, filled_criterion

# The torch back end multiplies every row in backward anyway.
pytestmark = pytest.mark.parametrize(
    "backend", backend_parameters("cpu", "cuda", "triton"), indirect=True
)


@each_table
@pytest.mark.parametrize("weight", [None, class_weights()], ids=["unweighted", "weighted"])
def test_the_scale_is_exactly_one_despite_ignored_rows_and_class_weights(backend, draws, weight):
    criterion = filled_criterion(
        draws=draws, weight=weight, backend=backend.name, device=backend.device
    )
    logits, target, index = random_rows([4, 2, 0, 1, 3, 5, 4]).to(backend.device)
    target[[1, 5]] = -100
    # In torch 2.11 the saved tensors go with the loss, even while its grad_fn is held.
    loss = criterion(logits.requires_grad_(), target, index)
    _, _, factors = loss.grad_fn.saved_tensors
    assert factors[0].tolist() == [1, 0, 1, 1, 1, 0, 1]


def test_backward_in_place_leaves_ignored_rows_alone(backend):
    # Forward has zeroed them, so a marker shows whether they are written again. The rows
    # are whole vectors, since a vector that reaches into a scaled row has to be written.
    gradient = torch.full((3, 16), 7.0, device=backend.device)
    factors = torch.tensor([[1.0, 0, 1], [1, 0, 1]], device=backend.device)
    upstream = torch.tensor(2.0, device=backend.device)
    BACKENDS[backend.name].backward(gradient, factors, upstream, gradient)
    assert_identical(gradient.cpu(), torch.tensor([[14.0], [7], [14]]).expand(3, 16))


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_class_weights_of_any_size(compare, size):
    compare(weight=size * class_weights()).filled().step(random_rows([4, 2, 0]))
