"""The co-label covariance, its heat map, and the ranking of suspect labels."""

from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from softtarget_ext import SoftTargetLoss
from softtarget_ext._tables import saved_state
from softtarget_ext.diagnostics import (
    colabel_covariance,
    find_label_issues,
    plot_colabel_covariance,
)
from tests.support.world import on_every_rank

AVERAGES = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.1, 0.8], [0.3, 0.6, 0.1], [0.5, 0.4, 0.1]])


def equations_6_to_8(probabilities):
    covariance = np.cov(probabilities.double().numpy(), rowvar=False)
    is_off_diagonal = ~np.eye(len(covariance), dtype=bool)
    low, high = covariance[is_off_diagonal].min(), covariance[is_off_diagonal].max()
    return torch.from_numpy((covariance - low) / (high - low) * is_off_diagonal).float()


def criterion_with_averages(**options):
    """Samples 0, 1, 3 and 4 have the ``AVERAGES``; sample 2 has just finished burn-in."""
    criterion = SoftTargetLoss(5, 3, burn_in=1, **options)
    criterion.observe(AVERAGES.log(), [0, 1, 3, 4])
    criterion(torch.zeros(1, 3), torch.tensor([0]), [2])
    return criterion


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("chunk_elements", [1, 7 * 30, 2**22])
def test_covariance_follows_the_paper_however_it_is_chunked(dtype, chunk_elements, monkeypatch):
    monkeypatch.setattr(saved_state, "CHUNK_ELEMENTS", chunk_elements)
    probabilities = torch.randn(7, 100).softmax(0).T.to(dtype)
    untouched = probabilities.clone()
    covariance = colabel_covariance(probabilities.requires_grad_())
    torch.testing.assert_close(covariance, equations_6_to_8(untouched))
    assert torch.equal(covariance, covariance.T)
    assert torch.equal(probabilities, untouched)
    assert not covariance.requires_grad


def test_covariance_of_nearly_constant_predictions_keeps_its_digits():
    probabilities = (1e-3 * torch.randn(5000, 5)).softmax(1)
    torch.testing.assert_close(colabel_covariance(probabilities), equations_6_to_8(probabilities))


def test_covariance_makes_nothing_larger_than_a_chunk(monkeypatch):
    monkeypatch.setattr(saved_state, "CHUNK_ELEMENTS", 100)
    probabilities, sizes = torch.randn(200, 5).softmax(1), []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with RecordSizes():
        colabel_covariance(probabilities)
    assert max(sizes) == 100


def peak_bytes(run):
    with torch.profiler.profile(profile_memory=True) as profiler:
        run()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(np.cumsum([0, *(event.nbytes() for event in events)]))


def test_covariance_needs_eight_bytes_for_each_pair_of_classes(monkeypatch):
    monkeypatch.setattr(saved_state, "CHUNK_ELEMENTS", 2**12)
    probabilities = torch.randn(20, 500).softmax(1)
    assert 4 * 500**2 < peak_bytes(lambda: colabel_covariance(probabilities)) < 8.5 * 500**2


def test_covariance_refuses_a_vocabulary_before_it_allocates():
    def refuse():
        with pytest.raises(ValueError, match=r"at most 32,768 classes, got 50,257.*20 GB"):
            colabel_covariance(criterion)

    criterion = SoftTargetLoss(4, 50_257, draws=2)
    assert peak_bytes(refuse) < 1000


def test_covariance_leaves_out_samples_without_an_average():
    covariance = colabel_covariance(criterion_with_averages().ema)
    torch.testing.assert_close(covariance, equations_6_to_8(AVERAGES))


def test_covariance_accepts_averages_that_rounding_took_past_one():
    probabilities = torch.tensor([[1.0000001, 0, 0], [0, 0.5, 0.5], [0.2, 0.8, 0]])
    torch.testing.assert_close(colabel_covariance(probabilities), equations_6_to_8(probabilities))


@pytest.mark.parametrize(
    "probabilities",
    [torch.tensor([[0.2, 0.8], [0.6, 0.4]]), torch.eye(3), torch.tensor([[0.1, 0.2, 0.7]] * 9)],
    ids=["two classes", "one-hot", "constant"],
)
def test_equal_covariances_scale_to_zero(probabilities):
    assert not colabel_covariance(probabilities).any()


@pytest.mark.parametrize(
    ("probabilities", "error", "message"),
    [
        ([[0.5, 0.5]], TypeError, "probabilities must be a tensor"),
        (torch.eye(3).long(), TypeError, "floating-point, got torch.int64"),
        (torch.ones(3), ValueError, r"\[samples, classes\].*got \[3\]"),
        (torch.ones(3, 1), ValueError, "at least 2 classes"),
        (torch.tensor([[0.5, -2.0], [0, 1]]), ValueError, r"got -2.0: .*logits.softmax\(1\)"),
        (torch.tensor([[0.5, 3.0], [0, 1]]), ValueError, "got 3.0"),
        (torch.tensor([[0.5, torch.nan], [0, 1]]), ValueError, "got nan"),
        (torch.zeros(0, 3), ValueError, "at least 2 rows"),
        (torch.zeros(4, 3), ValueError, "zero until burn-in ends"),
    ],
)
def test_covariance_refuses(probabilities, error, message):
    with pytest.raises(error, match=message):
        colabel_covariance(probabilities)


def test_heat_map_shows_the_matrix_and_the_names():
    covariance, names = colabel_covariance(AVERAGES), ["cat", "dog", "ship"]
    axes = plot_colabel_covariance(covariance, names)
    plt.close(axes.figure)
    np.testing.assert_array_equal(axes.images[0].get_array(), covariance.numpy())
    assert axes.images[0].colorbar is not None
    assert [label.get_text() for label in axes.get_xticklabels()] == names
    assert [label.get_text() for label in axes.get_yticklabels()] == names


def test_heat_map_of_many_classes_names_some_on_the_given_axes():
    axes = Figure().subplots()
    assert plot_colabel_covariance(torch.zeros(120, 120), ax=axes) is axes
    assert axes.images[0].get_clim() == (0, 1)
    assert [int(label.get_text()) for label in axes.get_xticklabels()] == list(range(0, 120, 3))


def test_heat_map_refuses_what_does_not_fit():
    with pytest.raises(ValueError, match="pass the result of colabel_covariance"):
        plot_colabel_covariance(AVERAGES)
    with pytest.raises(ValueError, match="class_names must have 3 entries, got 2"):
        plot_colabel_covariance(torch.zeros(3, 3), ["cat", "dog"])


@pytest.mark.parametrize(
    "convert",
    [
        list,
        torch.tensor,
        lambda labels: torch.tensor(labels, dtype=torch.uint8),
        lambda labels: np.array(labels[::-1], dtype=np.int16)[::-1],
    ],
    ids=["list", "tensor", "uint8", "reversed array"],
)
def test_issues_are_the_samples_with_an_average_most_suspect_first(convert):
    issues = find_label_issues(criterion_with_averages(), convert([0, 1, 2, 1, 1]))
    assert issues.index.tolist() == [1, 4, 3, 0]
    assert issues.label.tolist() == [1, 1, 1, 0]
    assert issues.suggested.tolist() == [2, 0, 1, 0]
    torch.testing.assert_close(issues.score, torch.tensor([0.1, 0.4, 0.6, 0.7]))


@pytest.mark.parametrize("ignored", [-100, 2, 255])
def test_ignored_labels_are_left_out(ignored):
    criterion = criterion_with_averages(ignore_index=ignored)
    assert find_label_issues(criterion, [0, ignored, 0, 1, 1]).index.tolist() == [4, 3, 0]


def test_no_issues_during_burn_in():
    assert [len(column) for column in find_label_issues(SoftTargetLoss(2, 3), [0, 1])] == [0] * 4


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        ([0, 1], ValueError, r"shape \[5\], got \[2\]"),
        ([0, 1, 2, 3, 0], IndexError, r"labels\[3\] is 3, but must lie in \[0, 3\)"),
        ([0, -1, 2, 0, 0], IndexError, r"labels\[1\] is -1"),
        (["cat"] * 5, TypeError, "labels must hold class numbers"),
        (torch.zeros(5), TypeError, "labels must hold integers"),
    ],
)
def test_bad_labels_are_refused(labels, error, message):
    with pytest.raises(error, match=message):
        find_label_issues(criterion_with_averages(), labels)


def test_another_loss_is_refused():
    with pytest.raises(TypeError, match="must be a SoftTargetLoss, got CrossEntropyLoss"):
        find_label_issues(nn.CrossEntropyLoss(), [0])


@pytest.mark.gpu
def test_diagnostics_of_a_table_on_the_gpu():
    criterion = criterion_with_averages().cuda()
    assert find_label_issues(criterion, [0, 1, 2, 1, 1]).index.tolist() == [1, 4, 3, 0]
    torch.testing.assert_close(colabel_covariance(criterion.ema).cpu(), equations_6_to_8(AVERAGES))


def test_a_sampled_table_is_read_as_the_dense_table_of_its_draws(monkeypatch):
    monkeypatch.setattr(saved_state, "CHUNK_ELEMENTS", 7)
    dense, sampled = criterion_with_averages(), SoftTargetLoss(5, 3, burn_in=1, draws=10)
    sampled.load_state_dict(dense.state_dict())
    dense.ema.copy_(sampled.averages(range(5)))
    labels = [0, 0, 1, 2, 1]
    torch.testing.assert_close(find_label_issues(sampled, labels), find_label_issues(dense, labels))
    for criterion in (dense, sampled):
        torch.testing.assert_close(colabel_covariance(criterion), colabel_covariance(dense.ema))


def test_ranking_a_sampled_table_makes_nothing_as_long_as_its_classes():
    criterion = SoftTargetLoss(1000, 2**24, draws=4, burn_in=0)
    criterion.visits.fill_(1)
    criterion.drawn[:] = torch.arange(1000)[:, None]
    labels = torch.arange(1000).index_fill(0, torch.tensor(700), 3)
    assert peak_bytes(lambda: find_label_issues(criterion, labels)) < 64 * criterion.drawn.numel()
    assert [each[0].item() for each in find_label_issues(criterion, labels)] == [700, 3, 700, 0]


def random_draws(samples):
    """Draws in no order and with ties, samples in burn-in, and an ignored label."""
    generator = torch.Generator().manual_seed(0)
    criterion = SoftTargetLoss(samples, 5, draws=6, burn_in=0)
    criterion.drawn.random_(5, generator=generator)
    criterion.visits.copy_(torch.arange(1, samples + 1) % 4)
    labels = torch.randint(5, (samples,), generator=generator)
    return criterion, labels.masked_fill(torch.arange(samples) == 1, -100)


def test_a_ranking_from_draws_is_that_of_their_averages():
    criterion, labels = random_draws(200)
    issues = find_label_issues(criterion, labels)
    averages = criterion.averages(issues.index)
    assert len(averages) == 149
    assert torch.equal(issues.suggested, averages.argmax(1))
    assert torch.equal(issues.score, averages.gather(1, labels[issues.index, None])[:, 0])


@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.parametrize("samples", [1, 31], ids=["an empty block", "uneven blocks"])
@on_every_rank
def test_a_sharded_table_is_ranked_from_its_draws(rank, size, samples):
    whole, labels = random_draws(samples)
    sharded = SoftTargetLoss(samples, 5, draws=6, burn_in=0, shard=True)
    sharded.load_state_dict(whole.state_dict())
    sharded.averages = mock.Mock(wraps=sharded.averages)  # whose rows are as long as the classes
    expected = find_label_issues(whole, labels)
    torch.testing.assert_close(find_label_issues(sharded, labels), expected, rtol=0, atol=0)
    assert not any(len(call.args[0]) for call in sharded.averages.call_args_list)
