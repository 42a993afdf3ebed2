"""Input as people bring it gives the very result of clean input."""

import copy

import numpy as np
import pytest
import torch

from softtarget_ext import SoftTargetLoss
from tests.support.batches import CLASSES, class_weights, loss_and_gradient, random_rows
from tests.support.tables import assert_identical, assert_same_table, filled_criterion

INDEX = [4, 2, 5, 4]
INTEGER_TYPES = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32)]


def assert_acts_as(clean, **brought):
    criterion = filled_criterion(reduction="none")
    duplicate = copy.deepcopy(criterion)
    assert_identical(
        loss_and_gradient(criterion, *clean._replace(**brought)),
        loss_and_gradient(duplicate, *clean),
    )
    assert_same_table(criterion, duplicate)


@pytest.mark.parametrize("dtype", [*INTEGER_TYPES, torch.uint64], ids=str)
def test_labels_and_index_of_any_integer_type(dtype):
    rows = random_rows(INDEX)
    assert_acts_as(rows, target=rows.target.to(dtype), index=rows.index.to(dtype))


def test_uint8_labels_are_compared_with_ignore_index_as_numbers():
    # -100 and 156 are the same byte.
    criterion = SoftTargetLoss(2, 200)
    criterion(torch.zeros(2, 200), torch.tensor([156, 0], dtype=torch.uint8), [0, 1])
    assert criterion.visits.tolist() == [1, 1]


INDEX_FORMS = {
    "list": INDEX,
    "tuple": tuple(INDEX),
    "list-of-numpy-integers": list(np.array(INDEX)),
    "list-of-tensors": list(torch.tensor(INDEX)),
    "array": np.array(INDEX),
    "uint32-array": np.array(INDEX, dtype=np.uint32),
    "reversed-array": np.array(INDEX[::-1])[::-1],
    "read-only-array": np.frombuffer(np.array(INDEX).tobytes(), dtype=np.array(INDEX).dtype),
    "column-of-a-tensor": torch.tensor([INDEX, [0] * 4]).t().contiguous()[:, 0],
}


@pytest.mark.filterwarnings("error", "ignore::softtarget_ext.SoftTargetWarning")
@pytest.mark.parametrize("index", INDEX_FORMS.values(), ids=INDEX_FORMS)
def test_forms_of_index(index):
    assert_acts_as(random_rows(INDEX), index=index)


def test_a_range_and_an_empty_list_as_index():
    assert_acts_as(random_rows(range(2, 6)), index=range(2, 6))
    assert_acts_as(random_rows([]), index=[])


STRIDES = {
    "transposed": lambda scores: scores.t().contiguous().t(),
    "padded-vocabulary": lambda scores: torch.cat([scores, scores], dim=1)[:, :CLASSES],
    "every-other": lambda scores: scores.repeat_interleave(2, dim=1)[:, ::2],
}


@pytest.mark.parametrize("restride", STRIDES.values(), ids=STRIDES)
def test_any_strides(restride):
    rows = random_rows(INDEX, probabilities=True)
    assert_acts_as(rows, logits=restride(rows.logits), target=restride(rows.target))


def test_expanded_tensors():
    rows = random_rows([4]).take([0, 0, 0])
    expanded = {name: tensor[:1].expand_as(tensor) for name, tensor in rows._asdict().items()}
    assert_acts_as(rows, **expanded)


@pytest.mark.parametrize(
    ("index", "label_shape"), [(4, ()), (np.int32(4), ()), (torch.tensor(4), (1,))]
)
def test_a_single_row_without_a_batch_dimension(index, label_shape):
    criterion = filled_criterion()
    duplicate = copy.deepcopy(criterion)
    rows = random_rows([4])
    loss, gradient = loss_and_gradient(
        criterion, rows.logits[0], rows.target.view(label_shape), index
    )
    assert_identical((loss, gradient[None]), loss_and_gradient(duplicate, *rows))
    assert_same_table(criterion, duplicate)


@pytest.mark.parametrize("probabilities", [False, True], ids=["labels", "soft"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_each_pixel_is_filed_under_its_own_index(layout, probabilities):
    def as_images(tensor):
        if tensor.dim() == 1:
            return tensor.view(2, 2, 3)
        return tensor.view(2, 2, 3, CLASSES).permute(0, 3, 1, 2).contiguous(memory_format=layout)

    criterion = filled_criterion(reduction="none")
    duplicate = copy.deepcopy(criterion)
    rows = random_rows(torch.randperm(12) % 6, probabilities=probabilities)
    expected = [as_images(result) for result in loss_and_gradient(duplicate, *rows)]
    assert_identical(loss_and_gradient(criterion, *map(as_images, rows)), expected)
    criterion.observe(as_images(rows.logits), as_images(rows.index))
    duplicate.observe(rows.logits, rows.index)
    assert_same_table(criterion, duplicate)


def test_a_float64_probability_target_from_numpy():
    criterion = filled_criterion()
    rows = random_rows(INDEX, probabilities=True)
    loss, gradient = loss_and_gradient(copy.deepcopy(criterion), *rows)
    brought = rows._replace(target=rows.target.double())
    assert_identical(loss_and_gradient(criterion, *brought), (loss.double(), gradient))


@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.double, torch.Tensor.half, torch.Tensor.long, lambda w: w.repeat(2, 1).t()[:, 0]],
    ids=["float64", "float16", "counts", "view"],
)
def test_class_weights_of_any_type(convert, training):
    weight = 4 * class_weights()  # whole numbers
    rows = random_rows(INDEX)
    losses = [
        SoftTargetLoss(6, CLASSES, weight=given).train(training)(*rows)
        for given in (convert(weight), weight)
    ]
    assert_identical(*losses)


def test_options_from_numpy_and_torch():
    criterion = SoftTargetLoss(
        np.int64(6),
        torch.tensor([3, 9]).max() + 1,
        beta=np.float32(0.25),
        gamma=torch.tensor(0.75),
        burn_in=np.uint8(0),
        update_every=np.int32(1),
        label_smoothing=0,
        lagged=np.True_,
    )
    clean = SoftTargetLoss(6, 10, beta=0.25, gamma=0.75, burn_in=0, update_every=1, lagged=True)
    rows = random_rows(INDEX)
    assert_identical(criterion(*rows), clean(*rows))
    assert repr(criterion) == repr(clean)


def test_a_default_dtype_of_float64_changes_nothing():
    rows = random_rows(INDEX)
    expected = SoftTargetLoss(6, CLASSES, burn_in=0)(*rows)
    torch.set_default_dtype(torch.float64)
    try:
        loss = SoftTargetLoss(6, CLASSES, burn_in=0)(*rows)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(loss, expected)


@pytest.mark.parametrize("shape", [(4, CLASSES), (2, CLASSES, 2)], ids=str)
def test_unreduced_losses_can_be_edited_in_place(shape):
    logits = torch.randn(shape, requires_grad=True)
    labels = logits.argmin(1)
    index = torch.tensor(INDEX).view(labels.shape)
    criterion = filled_criterion(reduction="none")
    _, gradient = loss_and_gradient(copy.deepcopy(criterion), logits, labels, index)
    losses = criterion(logits, labels, index)
    losses *= 2
    losses[0] = 0
    losses.sum().backward()
    gradient[0] = 0
    assert_identical(logits.grad, 2 * gradient)
