"""Whether NVIDIA's assembler has spilled a kernel's registers."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton


def has_spills(cubin: bytes) -> bool:
    """False if Triton was packaged without ``cuobjdump``: a spill costs only time."""
    try:
        cuobjdump = triton.knobs.nvidia.cuobjdump.path
    except RuntimeError:
        return False
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        usage = subprocess.run([cuobjdump, "-res-usage", path], capture_output=True, check=False)
    return re.search(rb"STACK:[1-9]", usage.stdout) is not None
