"""The class counts at which the CUDA kernels change path, read from their table of tilings."""

import math
import re
from pathlib import Path

_CUDA = Path(__file__).parents[3] / "csrc" / "cuda"
_SOURCE = "".join(path.read_text() for path in sorted(_CUDA.iterdir()))
_ITEM_SIZES = (2, 4)


def class_boundaries() -> list[int]:
    """The largest class count of each tiling, dense and sampled, in ascending order."""
    return sorted({*dense_boundaries(), *(n for s in _ITEM_SIZES for n in sampled_boundaries(s))})


def dense_boundaries() -> list[int]:
    """The longest row that each of the dense kernel's tilings holds in registers."""
    rows = re.findall(r"= +TileConfig<\w+, +(\d+), +(\d+), +\d+>", _SOURCE)
    assert rows, "csrc/cuda has no table of tilings"
    return sorted({int(per_thread) * int(threads) for per_thread, threads in rows})


def staged_boundary() -> int:
    """The longest row of 16-bit logits that the dense kernel reads only once."""
    found = re.search(r"Staged<TileConfig<\w+, +(\d+), +(\d+),", _SOURCE)
    assert found, "csrc/cuda has no staged tiling"
    return int(found[1]) * int(found[2])


def sampled_boundaries(item_size: int) -> list[int]:
    """The longest row that one warp takes, and the longest that an H100's shared memory holds."""
    lanes = constant("kWarp")
    one_warp = lanes * constant("kSampledBytesPerThread")
    return [one_warp // item_size, constant("kMaxWindowBytes") // item_size]


def constant(name: str) -> int:
    """The value of a ``constexpr int`` in ``csrc/cuda`` that is a number or a product of them."""
    found = re.search(rf"constexpr int {name} = ([\d *]+);", _SOURCE)
    assert found, f"csrc/cuda does not define {name}"
    return math.prod(map(int, found[1].split("*")))
