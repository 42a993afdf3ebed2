"""DDP, FSDP2 and distributed checkpoints train and save as one process does."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support.problem import (
    CLASSES,
    FEATURES,
    Classifier,
    assert_close_tables,
    assert_same_bits,
    draw,
    new_criterion,
)
from tests.support.world import assert_same_on_all_ranks, on_every_rank

ROWS = 12  # of a step, over all ranks


def train(loss_of, parameters, rank=0, size=1, steps=range(8)):
    optimizer = torch.optim.SGD(parameters, lr=0.5)
    for number in steps:
        optimizer.zero_grad()
        loss_of(*(part.chunk(size)[rank] for part in draw(ROWS, number, FEATURES))).backward()
        optimizer.step()


def trained_alone():
    alone = Classifier(sync=False)
    train(alone, alone.parameters())
    return alone


def assert_trained_as_alone(classifier):
    alone = trained_alone()
    assert_close_tables(classifier.criterion, alone.criterion)
    for actual, expected in zip(classifier.parameters(), alone.parameters(), strict=True):
        whole = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
        torch.testing.assert_close(whole, expected)
    assert_same_on_all_ranks(classifier.criterion)


def shard(classifier, **options):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(classifier.model[0], mesh=mesh, **options)
    return fully_shard(classifier, mesh=mesh, **options)


@on_every_rank
def test_ddp_with_the_criterion_outside(rank, size):
    classifier = Classifier()
    model = DistributedDataParallel(classifier.model)
    train(lambda x, y, i: classifier.criterion(model(x), y, i), model.parameters(), rank, size)
    assert_trained_as_alone(classifier)


@on_every_rank
def test_ddp_with_the_criterion_inside(rank, size):
    classifier = Classifier(weight=torch.ones(CLASSES))  # a buffer, which DDP broadcasts
    train(DistributedDataParallel(classifier), classifier.parameters(), rank, size)
    assert_trained_as_alone(classifier)


@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.parametrize("outer", ["compile", "ddp"])
@on_every_rank
def test_ddp_and_compile_with_the_criterion_inside(rank, size, outer):
    torch.compiler.reset()
    classifier = Classifier()
    if outer == "compile":
        wrapped = torch.compile(DistributedDataParallel(classifier), backend="aot_eager")
    else:
        wrapped = DistributedDataParallel(torch.compile(classifier, backend="aot_eager"))
    train(wrapped, classifier.parameters(), rank, size, range(2))
    with torch._dynamo.config.patch(error_on_recompile=True):
        train(wrapped, classifier.parameters(), rank, size, range(2, 8))
    assert_trained_as_alone(classifier)


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_fullgraph_says_why_it_cannot_hold_a_shared_table(rank, size):
    torch.compiler.reset()
    compiled = torch.compile(new_criterion(), fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="outside the region compiled with fullgraph=True"):
        compiled(*draw(4, rank))


@on_every_rank
def test_ddp_accumulation_without_gradient_sync_still_shares_the_table(rank, size):
    classifier, alone = Classifier(), Classifier(sync=False)
    wrapped = DistributedDataParallel(classifier)
    for number in range(4):
        batch = draw(ROWS, number, FEATURES)
        with wrapped.no_sync():
            wrapped(*(part.chunk(size)[rank] for part in batch)).backward()
        alone(*batch)
    assert_close_tables(classifier.criterion, alone.criterion)


@on_every_rank
def test_ddp_join_with_a_table_on_each_rank(rank, size):
    classifier = Classifier(sync=False)
    wrapped = DistributedDataParallel(classifier)
    with wrapped.join():
        train(wrapped, classifier.parameters(), rank, size, range(2 + rank))
    assert classifier.criterion.visits.sum() == (2 + rank) * ROWS // size


@on_every_rank
def test_fsdp_with_the_criterion_inside(rank, size):
    classifier = shard(Classifier())
    train(classifier, classifier.parameters(), rank, size)
    assert_trained_as_alone(classifier)


@on_every_rank
def test_fsdp_from_the_meta_device_in_bfloat16(rank, size):
    with torch.device("meta"):
        classifier = Classifier()
    shard(classifier, mp_policy=MixedPrecisionPolicy(torch.bfloat16)).to_empty(device="cpu")
    for parameter in classifier.parameters():
        torch.nn.init.constant_(parameter, 0.1)
    train(classifier, classifier.parameters(), rank, size)
    assert classifier.criterion.ema.dtype is torch.float32
    assert classifier.criterion.visits.sum() == 8 * ROWS
    assert_same_on_all_ranks(classifier.criterion)


@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.parametrize("wrapper", ["ddp", "compiled-ddp", "fsdp", "fsdp-from-meta"])
@pytest.mark.parametrize("is_sharded", [False, True], ids=["sampled", "sharded"])
@on_every_rank
def test_a_sampled_table_inside_a_wrapper(rank, size, wrapper, is_sharded, tmp_path):
    def build():
        with torch.device("meta" if wrapper == "fsdp-from-meta" else "cpu"):
            classifier = Classifier(draws=4, shard=is_sharded)
        if wrapper == "fsdp-from-meta":
            shard(classifier).to_empty(device="cpu")
            options = StateDictOptions(full_state_dict=True)
            set_model_state_dict(classifier, Classifier(draws=4).state_dict(), options=options)
            return classifier, classifier
        if wrapper == "fsdp":
            return classifier, shard(classifier)
        ddp = DistributedDataParallel(classifier)
        return classifier, ddp if wrapper == "ddp" else torch.compile(ddp, backend="aot_eager")

    torch.compiler.reset()
    classifier, wrapped = build()
    train(wrapped, classifier.parameters(), rank, size, range(4))
    dcp.save(get_model_state_dict(wrapped), checkpoint_id=tmp_path)
    classifier, wrapped = build()
    set_model_state_dict(classifier, loaded(get_model_state_dict(classifier), tmp_path))
    train(wrapped, classifier.parameters(), rank, size, range(4, 8))

    alone = Classifier(draws=4, sync=False)
    train(alone, alone.parameters())
    assert_same_bits(classifier.criterion, alone.criterion)


@on_every_rank
def test_a_full_state_must_reach_every_rank(rank, size):
    alone, classifier = trained_alone(), shard(Classifier())
    # PyTorch broadcasts only parameters and buffers.
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=False)
    set_model_state_dict(classifier, alone.state_dict() if rank == 0 else {}, options=options)
    with pytest.raises(RuntimeError, match="hold different SoftTarget tables"):
        classifier.criterion(*draw(4, rank))

    options = StateDictOptions(full_state_dict=True)
    set_model_state_dict(classifier, alone.state_dict(), options=options)
    assert_same_bits(classifier.criterion, alone.criterion)


@on_every_rank
def train_the_first_half(rank, size, folder):
    classifier = shard(Classifier())
    train(classifier, classifier.parameters(), rank, size, range(4))
    dcp.save(get_model_state_dict(classifier), checkpoint_id=folder)


@on_every_rank
def train_the_second_half(rank, size, folder):
    classifier = shard(Classifier())
    set_model_state_dict(classifier, loaded(get_model_state_dict(classifier), folder))
    train(classifier, classifier.parameters(), rank, size, range(4, 8))
    assert_trained_as_alone(classifier)

    other = Classifier(burn_in=3)
    with pytest.raises(RuntimeError, match="saved with burn_in=1"):
        other.load_state_dict(loaded(other.state_dict(), folder))


def loaded(state, folder):
    dcp.load(state, checkpoint_id=folder)
    return state


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2)])
def test_a_distributed_checkpoint_resumes_at_another_world_size(worlds, tmp_path, before, after):
    train_the_first_half(worlds[before], folder=tmp_path)
    train_the_second_half(worlds[after], folder=tmp_path)


def test_data_parallel_may_evaluate_but_not_train():
    criterion = new_criterion()
    with pytest.raises(RuntimeError, match="keep the criterion outside the wrapped module"):
        criterion._replicate_for_data_parallel()  # what nn.DataParallel calls for each GPU
    logits, labels, _ = draw(4, 0)
    replica = criterion.eval()._replicate_for_data_parallel()
    assert replica(logits, labels) == criterion(logits, labels)
