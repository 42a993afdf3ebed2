"""``torch.compile(fullgraph=True)`` gives eager's results, and leaves the table where it is."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

from softtarget_ext import SoftTargetLoss
from softtarget_ext.functional import soft_target_cross_entropy
from tests.support.problem import CLASSES, assert_same_bits, draw, new_criterion, soft_labels
from tests.support.tables import each_table

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def loss_and_gradient(loss_of, logits, *rest):
    logits = logits.clone().requires_grad_()
    loss = loss_of(logits, *rest)
    return loss.detach().clone(), torch.autograd.grad(loss.sum(), logits)[0].clone()


def assert_same_step(compiled, eager, batch):
    actual, expected = loss_and_gradient(compiled, *batch), loss_and_gradient(eager, *batch)
    torch.testing.assert_close(actual, expected)


@each_table
@pytest.mark.parametrize("device", DEVICES)
def test_batch_sizes_and_schedules_do_not_recompile(device, draws):
    criterion, eager = (new_criterion(device=device, draws=draws) for _ in range(2))
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(criterion, fullgraph=True, backend=counter)
    for number, rows in enumerate([8, 8, 7, 30, 3, 12, 8, 19]):
        for each in (criterion, eager):
            each.gamma, each.beta = 0.1 * number, 0.9 - 0.05 * number
        assert_same_step(compiled, eager, [part.to(device) for part in draw(rows, number)])
    assert_same_bits(criterion, eager)
    assert counter.frame_count == 2  # one size, then any size


@pytest.mark.parametrize(
    ("options", "form"),
    [
        ({"reduction": "none"}, lambda z, y, i: (z.t()[None], y[None], i[None])),
        ({"reduction": "sum", "init": "label"}, lambda z, y, i: (z, soft_labels(z, y), i)),
        ({"weight": torch.linspace(1, 2, CLASSES), "ignore_index": 1}, lambda *batch: batch),
        ({"label_smoothing": 0.1}, lambda z, y, i: (z.bfloat16(), y.int(), i.int())),
        ({"backend": "torch"}, lambda z, y, i: (z.half(), y, i)),
    ],
    ids=["spatial", "probabilities", "weighted", "bfloat16", "float16"],
)
def test_every_form_of_call_compiles_whole(options, form):
    criterion, eager = new_criterion(**options), new_criterion(**options)
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    for number in range(4):
        assert_same_step(compiled, eager, form(*draw(16, number)))
    assert_same_bits(criterion, eager)


@each_table
def test_calls_in_one_graph_keep_their_order_and_none_is_dropped(draws):
    def calls_of(criterion):
        def calls(logits, labels, index):
            first = criterion(logits, labels, index)
            criterion(logits, labels, index)  # the same arguments, and an unused result
            criterion.observe(logits.flip(0), index)
            first = first + criterion.linear(logits, torch.eye(CLASSES), labels, index)
            return first + criterion(logits, labels, index, record=False)

        return calls

    criterion, eager = new_criterion(draws=draws), new_criterion(draws=draws)
    compiled = torch.compile(calls_of(criterion), fullgraph=True)
    for number in range(3):
        assert_same_step(compiled, calls_of(eager), draw(8, number))
    assert_same_bits(criterion, eager)


def test_evaluation_reset_and_loading_between_compiled_steps():
    criterion, eager = new_criterion(burn_in=0), new_criterion(burn_in=0)
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    assert_same_step(compiled, eager, draw(8, 0))
    assert_same_step(compiled.eval(), torch.nn.CrossEntropyLoss(), draw(8, 1)[:2])
    with torch._dynamo.config.patch(error_on_recompile=True):
        criterion.reset()
        criterion.load_state_dict(eager.state_dict())
        assert_same_step(compiled.train(), eager, draw(8, 2))
    assert_same_bits(criterion, eager)


def test_the_functional_form_with_a_tensor_for_gamma():
    def loss_of(logits, labels, index, gamma):
        return soft_target_cross_entropy(
            logits, labels, index, table.ema, table.visits, gamma=gamma, burn_in=1
        )

    table, eager = new_criterion(), new_criterion()
    compiled = torch.compile(loss_of, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for number in range(5):
            eager.gamma = 0.2 * number
            batch = draw(8, number)
            actual = loss_and_gradient(compiled, *batch, torch.tensor(eager.gamma))
            torch.testing.assert_close(actual, loss_and_gradient(eager, *batch))
    assert_same_bits(table, eager)


def test_a_bad_index_is_refused_inside_a_graph():
    criterion = new_criterion()
    logits, labels, _ = draw(2, 0)
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match="index 99 is out of range"):
        compiled(logits, labels, torch.tensor([0, 99]))
    assert not criterion.visits.any()


@pytest.mark.parametrize(
    ("compiler", "num_samples", "copies"),
    [("inductor", 250_000, False), ("aot_eager", 1000, True)],  # 1 GB; and one that must be caught
)
def test_inductor_makes_no_copy_of_the_table(compiler, num_samples, copies):
    criterion = SoftTargetLoss(num_samples, 1000, burn_in=0)
    compiled = torch.compile(criterion, fullgraph=True, backend=compiler)
    batch = draw(8, 0, width=1000)
    loss_and_gradient(compiled, *batch)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        loss_and_gradient(compiled, *batch)
    largest = max(event.nbytes() for event in profile.kineto_results.events())
    assert (largest >= criterion.ema.nbytes) == copies
    assert criterion.visits.sum() == 16


@pytest.mark.parametrize("call", ["forward", "linear"])
def test_inductor_makes_no_copy_of_a_sampled_table_at_any_batch_size(call):
    criterion = SoftTargetLoss(1_000_000, CLASSES, burn_in=0, draws=4)
    head = torch.eye(CLASSES)
    step = criterion if call == "forward" else lambda x, *rest: criterion.linear(x, head, *rest)
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    loss_and_gradient(compiled, *draw(8, 0))
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        torch.autograd.profiler.profile(profile_memory=True) as profile,
    ):
        loss_and_gradient(compiled, *draw(11, 1))
    assert (
        max(event.nbytes() for event in profile.kineto_results.events()) < criterion.visits.nbytes
    )
    assert criterion.visits.sum() == sum(len(draw(*size)[2].unique()) for size in [(8, 0), (11, 1)])


@pytest.mark.parametrize("cause", ["budget", "checkpoint"])
def test_recomputation_is_right_or_refused_and_never_a_second_visit(cause):
    criterion, eager = new_criterion(burn_in=0), new_criterion(burn_in=0)

    def loss_of(*batch):
        if cause == "checkpoint":
            return checkpoint(criterion, *batch, use_reentrant=False)
        return criterion(*batch)

    compiled = torch.compile(loss_of, fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=0 if cause == "budget" else 1):
        for number in range(3):
            expected = loss_and_gradient(eager, *draw(8, number))
            try:  # whether the compiler recomputes the loss depends on its version
                actual = loss_and_gradient(compiled, *draw(8, number))
            except RuntimeError as error:
                if "Keep the loss outside activation checkpointing" not in str(error):
                    raise
            else:
                torch.testing.assert_close(actual, expected)
    assert_same_bits(criterion, eager)


def test_a_checkpointed_model_with_the_loss_outside():
    def step_of(criterion):
        return lambda z, *rest: criterion(checkpoint(torch.sin, z, use_reentrant=False), *rest)

    criterion, eager = new_criterion(), new_criterion()
    compiled = torch.compile(step_of(criterion), fullgraph=True, backend="aot_eager")
    for number in range(4):
        assert_same_step(compiled, step_of(eager), draw(8, number))
    assert_same_bits(criterion, eager)


def test_a_graph_from_before_the_job_began_is_not_used_in_it():
    compiled = torch.compile(new_criterion(), fullgraph=True, backend="eager")
    compiled(*draw(4, 0))
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        with pytest.raises(RuntimeError, match="outside the region compiled with fullgraph=True"):
            compiled(*draw(4, 0))
    finally:
        dist.destroy_process_group()


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build cannot fake a GPU")
def test_the_table_follows_the_logits_from_inside_a_graph():
    with FakeTensorMode():  # stands in for a GPU
        criterion = new_criterion(weight=torch.ones(CLASSES))
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(criterion, fullgraph=True, backend=counter)
        labels = torch.zeros(4, dtype=torch.int64, device="cuda:0")
        for number in range(4):
            criterion.gamma = 0.1 * number
            compiled(torch.zeros(4, CLASSES, device="cuda:0"), labels, labels.new_zeros(4))
    assert all(t.is_cuda for t in (criterion.ema, criterion.visits, criterion.weight))
    assert counter.frame_count == 2  # the move, then every other step


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("start", ["cpu", "cuda"])
def test_on_a_gpu_from_either_device(start, mode):
    weight = torch.linspace(1, 2, CLASSES)
    criterion, eager = new_criterion(weight=weight, device=start), new_criterion(weight=weight)
    compiled = torch.compile(criterion, fullgraph=True, mode=mode)
    for number in range(8):
        criterion.gamma = eager.gamma = 0.1 * number
        assert_same_step(compiled, eager, [part.cuda() for part in draw(8, number)])
    assert_same_bits(criterion, eager)
