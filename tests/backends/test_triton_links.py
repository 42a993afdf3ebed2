"""Triton links a long batch through runs of nearby rows, and a hash table of those runs."""

from unittest import mock

import pytest
import torch

from softtarget_ext._backends.triton import tiles
from tests.support.backends import backend_parameters
from tests.support.batches import class_weights, random_rows
from tests.support.comparison import Comparison

pytestmark = pytest.mark.parametrize(
    "backend", [each for each in backend_parameters() if "triton" in each.id], indirect=True
)

ROWS, IGNORED = tiles.MAX_ROWS_COMPARED + 300, -100


def link(samples, labels, device):
    """The links, and the length of the hash table's longest chain."""
    from softtarget_ext._backends.triton import launches, signatures
    from softtarget_ext._backends.triton.link_kernel import Keys

    keys = Keys(samples.to(device), labels.to(device), IGNORED, len(samples))
    links = torch.empty(2, len(samples), dtype=torch.int32, device=device)
    join = signatures.join_variant(True)
    with mock.patch.object(join, "launch", wraps=join.launch) as launch:
        launches._link(links.get_device(), keys, links, launches._NO_COUNT)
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
