"""Private names of torch stand in one file, and one that is gone is named."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import torch._dynamo
from torch.utils.data import DataLoader

from softtarget_ext import _compat

SOURCE = Path(_compat.__file__)
NEEDED_AT_IMPORT = re.findall(r'_private\(\s*"([\w.]+)"', SOURCE.read_text())
if not hasattr(torch.jit, "trace"):
    NEEDED_AT_IMPORT.remove("torch._C._get_tracing_state")


@pytest.mark.parametrize("path", NEEDED_AT_IMPORT)
def test_a_name_that_is_gone_is_named_at_import(monkeypatch, path):
    owner, _, name = path.rpartition(".")
    if owner == "torch.Tensor":  # built-in methods cannot be deleted
        monkeypatch.setattr(
            torch,
            "Tensor",
            type(
                "Tensor",
                (),
                {
                    other: getattr(torch.Tensor, other)
                    for other in dir(torch.Tensor)
                    if other != name and not other.startswith("__")
                },
            ),
        )
    else:
        monkeypatch.delattr(path)
    with pytest.raises(ImportError, match=f"needs {re.escape(path)}, which torch"):
        runpy.run_path(str(SOURCE))


def test_the_names_that_are_looked_up_later_exist():
    assert callable(torch._dynamo.graph_break)
    assert hasattr(torch._C, "_cuda_getCurrentRawStream") or not torch.backends.cuda.is_built()
    loader = DataLoader(range(3))
    assert _compat.persistent_iterator(loader) is None
    assert _compat.batches_yielded(iter(loader)) == 0


def test_no_other_file_names_anything_private_in_torch():
    private = re.compile(
        r"\btorch(\.\w+)*\._[A-Za-z]|from torch\S* import _|\._(version|iterator)\b"
    )
    files = [path for path in SOURCE.parent.rglob("*.py") if path != SOURCE]
    assert private.search(SOURCE.read_text())
    assert [path.name for path in files if private.search(path.read_text())] == []
