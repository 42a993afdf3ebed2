"""How large a table is, and the error for one that does not fit."""

import re
from pathlib import Path

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from softtarget_ext._backends import native
from softtarget_ext._tables import tables
from tests.support.requirements import require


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


def test_a_containers_memory_limit_counts(monkeypatch, tmp_path):
    files = [tmp_path / name for name in ("absent", "unlimited", "limited")]
    files[1].write_text("max\n")
    files[2].write_text("1000000\n")
    monkeypatch.setattr(tables, "MEMORY_LIMIT_FILES", files)
    assert SoftTargetLoss(1000, 200).ema.nbytes == 800_000
    with pytest.raises(torch.OutOfMemoryError, match="more than cpu has free"):
        SoftTargetLoss(1000, 300)


def flags_of_mapping(address):
    mappings = Path("/proc/self/smaps").read_text()
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    for start, end, flags in re.findall(pattern, mappings, re.MULTILINE | re.DOTALL):
        if int(start, 16) <= address < int(end, 16):
            return flags.split()
    raise LookupError(address)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
@pytest.mark.parametrize("draws", [None, 16])
def test_a_large_table_asks_for_huge_pages_and_starts_at_zero(draws):
    require(not native.unavailable, "the native module is not built")
    criterion = SoftTargetLoss(2**20, 16, draws=draws)
    rows = criterion.drawn if draws else criterion.ema
    assert "hg" in flags_of_mapping(rows[len(rows) // 2].data_ptr())
    assert not rows.any()
