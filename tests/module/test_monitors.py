"""Training in which the method cannot be acting is stopped, and a changed label is reported."""

import warnings
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from softtarget_ext import SoftTargetLoss, SoftTargetWarning
from softtarget_ext._module import monitors
from tests.support.batches import CLASSES, random_rows
from tests.support.tables import assert_identical, each_table, table_unchanged

pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")


def run_epochs(criterion, epochs, backward=True, call=None, passes=1):
    for index in torch.arange(6).repeat(epochs).split(3):
        for _ in range(passes):
            logits = torch.randn(3, CLASSES, requires_grad=True)
            loss = (call or criterion)(logits, index, index)
            if backward:
                loss.backward()


def train_on_targets(criterion):
    return lambda logits, labels, index: (logits * criterion.targets(labels, index)).sum()


def test_training_in_evaluation_mode_is_stopped_after_an_epoch():
    criterion = SoftTargetLoss(6, CLASSES).eval()
    run_epochs(criterion, 1)
    logits, target, index = random_rows([0])
    with pytest.raises(RuntimeError, match=r"evaluation mode.*criterion\.train\(\)"):
        criterion(logits.requires_grad_(), target, index).backward()
    assert logits.grad is None
    run_epochs(criterion.train(), 3)


@pytest.mark.parametrize("batch_size", [2, 6])
def test_so_is_a_tracked_loop(batch_size):
    criterion = SoftTargetLoss(6, CLASSES).eval()
    loader = criterion.track(DataLoader(TensorDataset(*random_rows(range(6))[:2]), batch_size))

    def run_epoch():
        for logits, target in loader:
            criterion(logits.requires_grad_(), target).backward()

    run_epoch()
    with pytest.raises(RuntimeError, match="evaluation mode"):
        run_epoch()


def test_evaluation_attacks_and_saliency_maps_are_legal():
    criterion = SoftTargetLoss(6, CLASSES)
    run_epochs(criterion.eval(), 5, backward=False)
    run_epochs(criterion, 5, call=lambda logits, labels, _: criterion(logits, labels))
    for _ in range(3):
        run_epochs(criterion.train(), 1)
        run_epochs(criterion.eval(), 1)
    for index in torch.arange(6).repeat(3).split(3):
        logits = torch.randn(3, CLASSES, requires_grad=True)
        criterion.train()(logits, index, index)
        for _ in range(10):
            criterion.eval()(logits, index, index).backward()


@pytest.mark.parametrize("uses_targets", [False, True], ids=["online=False", "targets"])
def test_a_whole_epoch_on_an_empty_table_is_an_error_until_it_is_filled(uses_targets):
    criterion = SoftTargetLoss(6, CLASSES, online=uses_targets)
    call = train_on_targets(criterion) if uses_targets else None
    run_epochs(criterion, criterion.burn_in, call=call, passes=2)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"no sample has an average.*refresh"):
            run_epochs(criterion, 1, call=call)
    criterion.observe(torch.randn(6, CLASSES), range(6))
    run_epochs(criterion, 3, call=call)


def test_an_empty_table_is_no_fault_where_nothing_needs_it():
    run_epochs(SoftTargetLoss(6, CLASSES, online=False, gamma=0), 9)
    recording = SoftTargetLoss(6, CLASSES, burn_in=5)
    for _ in range(5):
        run_epochs(recording, 2, call=train_on_targets(recording))
        run_epochs(recording, 1)


def test_padding_does_not_shorten_an_epoch():
    criterion = SoftTargetLoss(6, CLASSES, online=False)

    def run_epoch():
        for sample in range(6):
            logits, target, index = random_rows([sample] * 9)
            target[1:] = -100
            criterion(logits.requires_grad_(), target, index).backward()

    for _ in range(criterion.burn_in):
        run_epoch()
    with pytest.raises(RuntimeError, match="no sample has an average"):
        run_epoch()
    criterion.eval()
    run_epoch()


def run_labelled_epoch(criterion, labels, index=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SoftTargetWarning)
        for batch in (torch.randperm(len(labels)) if index is None else index).split(16):
            criterion(torch.randn(len(batch), CLASSES), labels[batch], batch)


@each_table
@pytest.mark.parametrize(("share", "epochs"), [(1, 3), (0.3, 5)])
def test_labels_that_keep_changing_are_an_error(draws, share, epochs):
    criterion, labels = SoftTargetLoss(160, CLASSES, draws=draws), torch.zeros(160).long()
    for epoch in range(epochs - 1):
        labels[: int(share * 160)] = epoch
        run_labelled_epoch(criterion, labels)
    labels[: int(share * 160)] = epochs
    with pytest.raises(RuntimeError, match=f"kept changing.* {share:.0%} of the rows"):
        run_labelled_epoch(criterion, labels)


@each_table
@pytest.mark.parametrize("with_replacement", [False, True])
def test_relabelling_now_and_then_or_of_a_few_samples_never_raises(draws, with_replacement):
    criterion, labels = SoftTargetLoss(160, CLASSES, draws=draws), torch.zeros(160).long()
    for epoch in range(24):
        if epoch % 6 == 5:
            labels = (labels + 1) % CLASSES
        elif not with_replacement:
            labels[:30] = (labels[:30] + 1) % CLASSES
        run_labelled_epoch(
            criterion, labels, torch.randint(160, (160,)) if with_replacement else None
        )


def test_labels_that_change_on_purpose_keep_their_averages():
    criterion = SoftTargetLoss(160, CLASSES, check_labels=False)
    for epoch in range(5):
        run_labelled_epoch(criterion, torch.full((160,), epoch))
    assert criterion.visits.tolist() == [5] * 160


@each_table
@pytest.mark.parametrize("call", ["forward", "linear"])
def test_offline_a_changed_label_is_an_error_at_once(draws, call):
    criterion = SoftTargetLoss(6, CLASSES, draws=draws, online=False)
    logits, target, index = random_rows([4, 2, 5])
    head = (torch.eye(CLASSES),) if call == "linear" else ()
    criterion.observe(logits, index, target)
    getattr(criterion, call)(logits, *head, target.index_fill(0, index[:1] * 0, -100), index)
    message = f"sample 4 had label {target[0]} and now has label {target[2]}.*online=False"
    with table_unchanged(criterion), pytest.raises(RuntimeError, match=message):
        getattr(criterion, call)(logits, *head, target.flip(0), index)
    getattr(criterion, call)(logits, *head, target, index)


@each_table
def test_calls_that_only_read_give_a_relabelled_sample_its_label_alone(draws):
    criterion = SoftTargetLoss(6, CLASSES, draws=draws, reduction="none")
    logits, target, index = random_rows([4, 2])
    criterion.observe(torch.randn(2, CLASSES), index, target)
    target[0] = (target[0] + 1) % CLASSES
    plain = torch.nn.functional.cross_entropy(logits, target, reduction="none")
    blended = criterion.targets(target, index)
    assert (blended.amax(1) == 1).tolist() == [True, False]
    for loss in (
        criterion(logits, target, index, record=False),
        criterion.linear(logits, torch.eye(CLASSES), target, index, record=False),
    ):
        assert torch.isclose(loss, plain).tolist() == [True, False]


@each_table
def test_observing_with_labels_skips_ignored_rows_and_starts_a_relabelled_sample_anew(draws):
    criterion, expected = (SoftTargetLoss(6, CLASSES, draws=draws, online=False) for _ in range(2))
    first, (logits, target, index) = random_rows([4, 2, 5]), random_rows([4, 2, 5])
    criterion.observe(first.logits, index, first.target)
    target[0], target[1], index[1] = (target[0] + 1) % CLASSES, -100, 99
    with pytest.warns(SoftTargetWarning, match="sample 4 had label"):
        criterion.observe(logits, index, target)
    expected.observe(first.logits[1:], [2, 5])
    expected.observe(logits[::2], [4, 5])
    assert_identical(criterion.visits, expected.visits)
    assert_identical(criterion.averages(range(6)), expected.averages(range(6)))
    criterion(logits, target, index)


@each_table
@pytest.mark.parametrize(
    ("target", "error"),
    [(torch.tensor([0, CLASSES]), IndexError), (torch.ones(2, CLASSES), TypeError)],
)
def test_observing_refuses_bad_labels_before_anything_is_written(draws, target, error):
    criterion = SoftTargetLoss(6, CLASSES, draws=draws)
    with table_unchanged(criterion), pytest.raises(error, match="target"):
        criterion.observe(torch.randn(2, CLASSES), [0, 1], target)


def test_an_images_index_expanded_over_its_pixels_warns_at_once():
    labels, index = torch.randint(CLASSES, (2, 4, 4)), torch.arange(2)[:, None, None]
    with pytest.warns(SoftTargetWarning, match="an image's index repeated for each pixel"):
        SoftTargetLoss(2, CLASSES)(torch.randn(2, CLASSES, 4, 4), labels, index.expand_as(labels))


@each_table
@pytest.mark.parametrize("then", ["call", "eval", "state_dict"])
def test_a_change_inside_a_compiled_graph_is_reported_afterwards(draws, then):
    torch.compiler.reset()
    criterion, rows = SoftTargetLoss(6, CLASSES, draws=draws), random_rows([4, 2])
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    for labels in ([1, 2], [1, 3]):
        compiled(*rows._replace(target=torch.tensor(labels)))
    with pytest.warns(SoftTargetWarning, match="sample 2 had label 2 and now has label 3"):
        criterion(*random_rows([0])) if then == "call" else getattr(criterion, then)()


class OnGpu:
    """Label changes on a device that runs ``lag`` calls behind the host."""

    is_cuda, is_cpu, device = True, False, None

    def __init__(self, lag):
        self.values, self.lag = torch.zeros(4, dtype=torch.int64), lag

    def to(self, device, non_blocking):
        assert non_blocking
        self._arrivals = iter([False] * self.lag + [True])
        return self.values.clone()

    def zero_(self):
        self.values.zero_()

    def record_event(self):
        return mock.Mock(spec=["query"], query=lambda: next(self._arrivals))


@pytest.mark.parametrize("lag", [0, 30])
@pytest.mark.parametrize("quiet_calls", [0, 1, 20])
def test_on_a_gpu_a_change_is_reported_within_100_calls_with_no_wait(monkeypatch, lag, quiet_calls):
    monitor, changes = monitors.LabelMonitor(), OnGpu(lag)
    monkeypatch.setattr(monitors, "_can_read", lambda _: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: changes)
    table = mock.Mock(label_changes=changes, visits=torch.empty(10**6, device="meta"))
    for _ in range(quiet_calls):
        monitor.poll(table, 8, True)
    changes.values[:] = torch.tensor([1, 5, 2, 3])
    with pytest.warns(SoftTargetWarning, match="sample 5 had label 2"):  # noqa: PT031
        for _ in range(100):
            monitor.poll(table, 8, True)
