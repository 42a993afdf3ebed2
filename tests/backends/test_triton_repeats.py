"""Triton links a long batch through runs of nearby rows, and commits it by reserving samples."""

import copy
from unittest import mock

import pytest
import torch

from softtarget_ext._backends import BACKENDS
from softtarget_ext._backends.triton import tiles
from softtarget_ext._operands import NO_LABEL, SampledTensors, Updates
from tests.support.backends import backend_parameters
from tests.support.batches import class_weights, random_rows
from tests.support.comparison import Comparison
from tests.support.tables import DRAWS, assert_identical, assert_same_table, filled_criterion

pytestmark = pytest.mark.parametrize(
    "backend", [each for each in backend_parameters() if "triton" in each.id], indirect=True
)

ROWS, IGNORED = tiles.MAX_ROWS_COMPARED + 300, -100


def link(samples, labels, device):
    """The links, and the length of the hash table's longest chain."""
    from softtarget_ext._backends.triton import reduction, repeats

    keys = repeats.Keys(samples.to(device), labels.to(device), IGNORED, len(samples))
    links = torch.empty(2, len(samples), dtype=torch.int32, device=device)
    *_, join = repeats._link_variants(True)
    with mock.patch.object(join, "launch", wraps=join.launch) as launch:
        repeats.link(links.get_device(), keys, links, reduction._NO_COUNT)
    bits, entries = launch.call_args.args[4]
    others, chain = entries.cpu().long().split([2**bits, len(samples)])
    longest = 0
    while len(others := others[others >= 0]):
        others, longest = chain[others], longest + 1
    return links.cpu(), longest


def check_links(links, samples, labels):
    is_first, following, last_row = [True] * len(samples), [-1] * len(samples), {}
    for row, (sample, label) in enumerate(zip(samples.tolist(), labels.tolist(), strict=True)):
        if label != IGNORED:
            if sample in last_row:
                is_first[row], following[last_row[sample]] = False, row
            last_row[sample] = row
    assert (links[0] == -1).tolist() == is_first
    assert links[1].tolist() == following


def test_repeats_at_every_distance_among_padding(backend):
    samples = torch.randint(2**40, (ROWS // 8,))[torch.randint(ROWS // 8, (ROWS,))]
    labels = torch.where(torch.rand(ROWS) < 0.2, IGNORED, 0)
    # The longest step within a run, the shortest between runs, and the whole batch.
    rows = [0, tiles.RUN_REACH, 2 * tiles.RUN_REACH + 1, ROWS - 1]
    samples[rows], labels[rows] = 0, 0
    links, _ = link(samples, labels, backend.device)
    check_links(links, samples, labels)


@pytest.mark.parametrize(
    ("samples", "max_steps"),
    [(torch.zeros(ROWS).long(), 1), (torch.arange(ROWS) % (ROWS // 2) * 1024, 6)],
    ids=["one-sample", "two-views"],
)
def test_no_row_takes_more_than_a_few_steps(backend, samples, max_steps):
    labels = torch.zeros_like(samples)
    links, steps = link(samples, labels, backend.device)
    check_links(links, samples, labels)
    assert 0 < steps <= max_steps


def test_a_pass_follows_the_links_between_runs(backend, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_ROWS_COMPARED", 0)
    comparison = Comparison(backend, update_every=1, weight=class_weights()).filled()
    rows = random_rows(torch.randint(6, (100,)))
    rows.index[[0, 2, 97, 99]] = 4
    rows.target[3:97] = IGNORED
    comparison.step(rows)
    comparison.observe(random_rows([1, 5, 1]))


@pytest.mark.parametrize("changes", [False, True], ids=["same-labels", "a-changed-label"])
@pytest.mark.parametrize("max_rows_compared", [0, 300], ids=["reservations", "pairs"])
def test_either_commit_writes_what_the_torch_backend_does(
    backend, monkeypatch, max_rows_compared, changes
):
    monkeypatch.setattr(tiles, "MAX_ROWS_COMPARED", max_rows_compared)
    rows, count = 300, 100
    samples, visits = torch.randint(count, (rows,)), torch.randint(3, (rows,)).int()
    samples[[3, 290]], visits[[3, 290]] = count, 1  # a sample that no other row has
    labels = samples.int().where(torch.rand(rows) < 0.8, NO_LABEL)
    labels[3], labels[290] = count, count + changes
    updates = Updates(torch.randint(10, (rows, DRAWS)).int(), visits, labels)
    start = SampledTensors(
        drawn=torch.zeros(count + 1, DRAWS).int(),
        visits=torch.full([count + 1], 7).int(),
        labels=torch.full([count + 1], NO_LABEL).int(),
        label_changes=torch.zeros(4).long(),
    )

    def committed(name, device):
        table = SampledTensors(*(tensor.to(device, copy=True) for tensor in start))
        on_device = Updates(*(tensor.to(device) for tensor in updates))
        BACKENDS[name].commit(samples.to(device), on_device, table)
        *tensors, report = (tensor.cpu() for tensor in table)
        return *tensors, report[:2], report[2:].sort().values  # either row may report the other

    assert_identical(committed("triton", backend.device), committed("torch", "cpu"))


def test_an_interrupted_commit_leaves_no_reservation_in_the_table(backend, monkeypatch):
    from softtarget_ext._backends.triton.repeats import _RESERVE_VARIANT

    def interrupted(*arguments):
        launch(*arguments)
        raise KeyboardInterrupt

    criterion = filled_criterion(draws=DRAWS, backend="triton", device=backend.device)
    finished, rows = copy.deepcopy(criterion), random_rows([4, 2, 4]).to(backend.device)
    finished(*rows)
    launch = _RESERVE_VARIANT.launch
    monkeypatch.setattr(_RESERVE_VARIANT, "launch", interrupted)
    monkeypatch.setattr(tiles, "MAX_ROWS_COMPARED", 0)
    with pytest.raises(KeyboardInterrupt):
        criterion(*rows)
    assert_same_table(criterion, finished)
