"""Checks that a position in a loader's data set can serve as a row of the table."""

import operator
from collections.abc import Sized
from typing import Any, Protocol, cast

import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from .dataset import is_map_style
from .window import USE_INDEX

MAY_BE_SHARD = f"""\
this rank's tracked loader reads the whole of its data set. If ranks hold different shards, each \
numbers its own from zero and they overwrite each other's rows, which the label check cannot see \
here. Give each rank the whole data set and a sampler that divides it or, before sharding, \
{USE_INDEX}."""


class Criterion(Protocol):
    training: bool
    sync: bool
    check_labels: bool
    visits: Tensor

    @property
    def num_samples(self) -> int: ...

    @property
    def process_group(self) -> "dist.ProcessGroup | None": ...


def check_trackable(loader: DataLoader[Any], criterion: Criterion) -> None:
    dataset: Any = loader.dataset
    if not is_map_style(dataset):
        raise TypeError(
            f"track() takes a map-style data set with a length, got {type(dataset).__name__}. "
            "Have it yield its own sample numbers, as IndexedDataset does, and call "
            "criterion(input, target, index)"
        )
    num_samples = criterion.num_samples
    if len(dataset) > num_samples:
        raise ValueError(
            f"the loader's data set has {len(dataset)} samples, but num_samples={num_samples}: "
            f"build the criterion with num_samples={len(dataset)}, or call criterion.reindex() if "
            f"the data set has grown. To number the samples of a smaller data set, {USE_INDEX}"
        )
    sampler = _sampler_of(loader)
    may_be_shard = len(dataset) < num_samples and not isinstance(sampler, DistributedSampler)
    if may_be_shard and _shares_table(criterion):
        raise ValueError(
            f"this rank's data set has {len(dataset)} of num_samples={num_samples} samples, so it "
            "may be a shard, and every rank would number its shard from zero. Give each rank the "
            f"whole data set and a sampler or, before sharding, {USE_INDEX}"
        )


def may_read_a_shard(loader: DataLoader[Any], criterion: Criterion) -> bool:
    """Whether ranks share a table, and yet the sampler leaves no samples to the other ranks."""
    sampler, dataset = _sampler_of(loader), cast(Sized, loader.dataset)
    if not _shares_table(criterion) or isinstance(sampler, DistributedSampler):
        return False
    return operator.length_hint(sampler) == len(dataset)


def _sampler_of(loader: DataLoader[Any]) -> Any:
    outermost = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(outermost, "sampler", outermost)


def _shares_table(criterion: Criterion) -> bool:
    if not (criterion.sync and dist.is_available() and dist.is_initialized()):
        return False
    return dist.get_world_size(criterion.process_group) > 1
