"""How large a table is, and the error for one that does not fit."""

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from softtarget_ext._tables import memory


def test_sixteen_draws_take_72_bytes_a_sample_at_any_class_count():
    state = SoftTargetLoss(1000, 2**30, draws=16).state_dict()
    assert sum(tensor.nbytes for tensor in state.values() if tensor.dim()) == 72 * 1000


@pytest.mark.parametrize(
    ("draws", "error"), [(0, ValueError), (257, ValueError), (1.0, TypeError), (True, TypeError)]
)
def test_draws_must_be_an_integer_from_1_to_256(draws, error):
    with pytest.raises(error, match=f"draws must be .*got {draws}"):
        SoftTargetLoss(6, 10, draws=draws)


def test_a_dense_table_that_does_not_fit_says_how_large_a_sampled_one_would_be():
    message = r"needs 513,028,000\.0 GB .* With draws=16, a sampled table needs 72,000\.0 GB"
    with pytest.raises(torch.OutOfMemoryError, match=message):
        SoftTargetLoss(10**12, 128_256)
    with pytest.raises(torch.OutOfMemoryError, match=r"with draws=16 needs 72,000\.0 GB"):
        SoftTargetLoss(10**12, 128_256, draws=16)


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/", {"memory.max": "1000000\n"}),
        ("0::/pod/job", {"pod/job/memory.max": "max\n", "pod/memory.max": "1000000\n"}),
        ("5:cpu:/\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": "1000000\n"}),
    ],
    ids=["v2", "v2-parent", "v1"],
)
def test_a_containers_memory_limit_counts(monkeypatch, tmp_path, group, files):
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for path, text in (paths | {"proc/self/cgroup": group}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    assert SoftTargetLoss(1000, 200).ema.nbytes == 800_000
    with pytest.raises(torch.OutOfMemoryError, match="more than cpu has free"):
        SoftTargetLoss(1000, 300)
