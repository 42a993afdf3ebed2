"""With a sampled table, a call acts as one process would on the ranks' batches joined."""

import warnings
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from softtarget_ext import IndexedDataset, SoftTargetLoss, SoftTargetWarning
from softtarget_ext._module.monitors import LabelMonitor
from tests.ranks.steps import (
    Traffic,
    at_sizes,
    each_kind,
    joined,
    pair,
    refused,
    step,
    train,
    trained_pair,
    with_draws,
)
from tests.support.problem import (
    CLASSES,
    FEATURES,
    SAMPLES,
    assert_same_bits,
    draw,
    new_dataset,
    new_model,
    soft_labels,
    whole_table_of,
)
from tests.support.tables import DRAWS, assert_identical
from tests.support.world import on_every_rank

SCHEDULE = [
    (8, 8, 8, 8),
    (7, 1, 30, 2),
    (0, 5, 5, 0),
    (5, 0, 5, 1),
    (0, 0, 0, 0),
    (1, 0, 0, 0),
    (3, 3, 0, 9),
    (8, 8, 8, 8),
]


def head_loss_and_gradients(criterion, hidden, labels, index, **keywords):
    # Small integers make the product exact, however its rows are grouped.
    weight = (torch.arange(CLASSES * FEATURES).view(CLASSES, FEATURES) % 7 - 3) / 4
    operands = hidden.round().requires_grad_(), weight.requires_grad_()
    loss = criterion.linear(*operands, labels, index, **keywords)
    return loss, *torch.autograd.grad(loss.sum(), operands)


@at_sizes(2, 3, 4)
@with_draws
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "torch", "check_labels": False},
        {"init": "label", "lagged": True, "label_smoothing": 0.1, "reduction": "none"},
        {"weight": torch.linspace(0.5, 2, CLASSES), "ignore_index": 2, "update_every": 1},
    ],
    ids=["defaults", "torch", "from-label", "weighted"],
)
@on_every_rank
def test_uneven_and_empty_batches(rank, size, kind, options):
    shared, alone = pair(**kind, **options)
    for number, rows in enumerate(SCHEDULE):
        step(shared, alone, [draw(rows[r], 10 * number + r) for r in range(size)], rank)
    assert_same_bits(shared, alone)


@at_sizes(2, 3, 4)
@with_draws
@pytest.mark.parametrize("reduction", ["mean", "none"])
@on_every_rank
def test_the_fused_head(rank, size, kind, reduction):
    shared, alone = pair(**kind, reduction=reduction, ignore_index=2)
    for number, rows in enumerate(SCHEDULE):
        batches = [draw(rows[r], 10 * number + r, FEATURES) for r in range(size)]
        step(shared, alone, batches, rank, head_loss_and_gradients)
    assert_same_bits(shared, alone)

    batch = draw(3 * rank, rank, FEATURES)
    assert_identical(*(head_loss_and_gradients(c, *batch, record=False) for c in (shared, alone)))
    with Traffic() as traffic:
        assert_identical(*(head_loss_and_gradients(c.eval(), *batch) for c in (shared, alone)))
    assert traffic.collectives == []
    assert_same_bits(shared, alone)


@on_every_rank
def test_the_head_of_a_dense_table(rank, size):
    shared, alone = pair()
    for number, rows in enumerate(SCHEDULE):
        batches = [draw(rows[r], 10 * number + r, FEATURES) for r in range(size)]
        step(shared, alone, batches, rank, head_loss_and_gradients)
    assert_same_bits(shared, alone)


@with_draws
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@on_every_rank
def test_other_types_and_probability_targets(rank, size, kind, dtype):
    shared, alone = pair(**kind, init="label")
    for number in range(5):
        batches = [draw(7, 10 * number + r) for r in range(size)]
        step(shared, alone, [(z.to(dtype), soft_labels(z, y), i) for z, y, i in batches], rank)
    assert_same_bits(shared, alone)


@at_sizes(2, 3, 4)
@with_draws
@on_every_rank
def test_a_sample_on_several_ranks_takes_the_lowest_ranks_sound_row(rank, size, kind):
    shared, _ = pair(**kind, burn_in=0)
    logits, labels = torch.eye(CLASSES).log()[[rank] * 3], torch.tensor([rank] * 3)
    if rank == 0:
        logits[1, 0], labels[2] = torch.nan, -100
    shared(logits, labels, [4, 11, 22])
    assert_identical(shared.averages([4, 11, 22]), torch.eye(CLASSES)[[0, 1, 1]])
    assert whole_table_of(shared)[1].sum() == 3


@at_sizes(2, 3, 4)
@with_draws
@on_every_rank
def test_ignored_and_overflowed_rows_are_left_out_everywhere(rank, size, kind):
    shared, alone = trained_pair(rank, size, **kind)
    batches = [draw(4, r) for r in range(size)]
    batches[0][0][1, 2] = torch.inf
    batches[0][1][2], batches[0][2][2] = -100, -7
    batches[1][1][:], batches[1][2][:] = -100, 10**12
    step(shared, alone, batches, rank)
    assert_same_bits(shared, alone)


@with_draws
@on_every_rank
def test_a_count_at_its_maximum_still_draws(rank, size, kind):
    shared, alone = trained_pair(rank, size, **kind, update_every=1)
    alone.visits.fill_(2**31 - 1)
    shared.load_state_dict(alone.state_dict())
    train(shared, alone, rank, size)


@with_draws
@on_every_rank
def test_observe_and_refresh(rank, size, kind):
    (shared, alone), model = pair(**kind, online=False), new_model()
    for number in range(3):
        batches = [draw(5 * r + number, 10 * number + r)[::2] for r in range(size)]
        with torch.inference_mode():
            shared.observe(*batches[rank])
        alone.observe(*joined(batches))
    assert_same_bits(shared, alone)

    dataset, samples = IndexedDataset(new_dataset()), torch.arange(SAMPLES).split((20, 3, 0))
    loaders = [DataLoader(dataset, 4, sampler=samples[r].tolist()) for r in range(size)]
    shared.refresh(model, loaders[rank])
    for loader in loaders:
        alone.refresh(model, loader)
    assert_same_bits(shared, alone)


@with_draws
@on_every_rank
def test_a_label_that_changes_between_ranks_is_reported(rank, size, kind):
    shared, _ = pair(**kind)
    logits, labels, last = torch.zeros(1, CLASSES), torch.tensor([rank]), SAMPLES - 1
    shared(logits, labels, [last - rank])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SoftTargetWarning)
        shared(logits, labels, [last if rank == 1 else rank])
    is_told = not shared.shard or rank == size - 1  # the sample's owner
    expected = [f"sample {last} had label 0 and now has label 1"] * is_told
    assert [str(each.message).split(",")[0] for each in caught] == expected


@at_sizes(2, 3, 4)
@with_draws
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        ({"index": [0, SAMPLES]}, IndexError, f"index {SAMPLES} is out of range"),
        ({"index": [-1, 0]}, IndexError, "index -1 is out of range"),
        ({"target": torch.tensor([0, CLASSES])}, IndexError, f"target {CLASSES} is out of range"),
        ({"index": [0]}, ValueError, "one entry for each row"),
        ({"input": torch.zeros(2, CLASSES).double()}, TypeError, "backend='cpu' takes float32"),
    ],
    ids=["index", "negative", "label", "short", "float64"],
)
@on_every_rank
def test_an_error_on_one_rank_is_raised_on_all(rank, size, kind, spoil, error, message):
    shared, alone = trained_pair(rank, size, **kind, backend="cpu")
    arguments = dict(zip(("input", "target", "index"), draw(2, rank), strict=True))
    with refused(shared, error, message if rank == 1 else f"on rank 1: .*{message}"):
        shared(**(arguments | spoil if rank == 1 else arguments))
    train(shared, alone, rank, size)


@with_draws
@on_every_rank
def test_a_bad_index_in_the_head_or_in_observe_is_raised_on_all(rank, size, kind):
    shared, alone = trained_pair(rank, size, **kind)
    index = [99 if rank == 0 else 0]
    with refused(shared, IndexError, "index 99 is out of range"):
        head_loss_and_gradients(shared, torch.zeros(1, FEATURES), torch.tensor([0]), index)
    with refused(shared, IndexError, "index 99 is out of range"):
        shared.observe(torch.zeros(1, CLASSES), index)
    train(shared, alone, rank, size)


@on_every_rank
def test_ranks_must_agree_on_the_draws(rank, size):
    shared, _ = pair(draws=[DRAWS, None, DRAWS][rank])
    with refused(shared, RuntimeError, f"on draws, but rank 0 has {DRAWS} and rank 1 has None"):
        shared(*draw(4, rank))


@pytest.mark.parametrize(("samples", "classes"), [(SAMPLES, CLASSES), (100_000, 4096)])
@pytest.mark.parametrize("name", ["forward", "linear", "observe"])
@on_every_rank
def test_a_call_costs_two_all_gathers_whatever_the_classes(rank, size, name, samples, classes):
    shared = SoftTargetLoss(samples, classes, draws=DRAWS)
    hidden, labels, index = draw(12 if rank == 1 else 3, rank, FEATURES)
    weight = torch.ones(classes, FEATURES)
    call = {
        "forward": lambda: shared(hidden @ weight.T, labels, index),
        "linear": lambda: shared.linear(hidden, weight, labels, index),
        "observe": lambda: shared.observe(hidden @ weight.T, index),
    }[name]
    call()
    with Traffic() as traffic:
        call()
    assert traffic.collectives == [
        ("_allgather_base_.default", 56),
        ("_allgather_base_.default", 12 * (4 * DRAWS + 16)),
    ]


@with_draws
@on_every_rank
def test_a_call_under_a_dispatch_mode_draws_the_same(rank, size, kind):
    shared, alone = pair(**kind)
    for number in range(4):
        batches = [draw(9, 10 * number + r) for r in range(size)]
        with Traffic():
            shared(*batches[rank])
        alone(*joined(batches))
    assert_same_bits(shared, alone)


@at_sizes(2)
@each_kind
@on_every_rank
def test_a_call_waits_for_the_device_once(rank, size, kind):
    shared, _ = trained_pair(rank, size, **kind)
    batch, tolist = draw(9, rank), mock.Mock(wraps=torch.Tensor.tolist)
    with Traffic() as traffic, mock.patch.object(torch.Tensor, "tolist", lambda t: tolist(t)):
        with mock.patch.object(LabelMonitor, "poll"):  # which reads only a table on the CPU
            shared(*batch)
        assert (traffic.waits, tolist.call_count) == ([], 1)
        batch[1][batch[1] > 0].sum().item()
    assert len(traffic.waits) == 2, "the waits of a mask and of item() must be seen"
