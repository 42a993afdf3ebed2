"""Compiles C++ for the tests. Results are kept under ``build/``, named by a hash of their input."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

from tests.support.requirements import require

ROOT = Path(__file__).parents[3]
CACHE = ROOT / "build" / "emulator"
COMPILER = os.environ.get("CXX", "g++")


def compile_object(source, *flags):
    """The object file of ``source``, a path from the repository's root."""
    command = [COMPILER, "-std=c++17", "-fPIC", "-fvisibility=hidden", *flags, "-c", source]
    texts = [path.read_text() for path in sorted(_with_headers(ROOT / source))]
    return _cached(f"{Path(source).stem}.o", command, texts)


def link(name, objects, *flags):
    return _cached(name, [COMPILER, *flags, *map(str, objects)], [])


def compile_on_emulator(source, *flags):
    """The object files of a source that includes ``intrinsics.h``, and of the scheduler."""
    cuda_flags = ("-isystem", _cuda_include_folder(), "-fno-strict-aliasing")
    return [
        compile_object(source, *cuda_flags, *flags),
        compile_object("tests/backends/emulator/scheduler.cpp", "-O2"),
    ]


@functools.cache
def _cuda_include_folder():
    require(shutil.which("nvcc"), "the emulator needs the headers of nvcc, which is not on PATH")
    # nvcc may be a wrapper far from its toolkit, so it is asked.
    plan = subprocess.run(["nvcc", "--dryrun", "-E", "any.cu"], capture_output=True, text=True)
    return re.search(r'INCLUDES="-I([^"]+)"', plan.stderr)[1]


def _with_headers(source):
    names = re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE)
    return {source}.union(*(_with_headers((source.parent / name).resolve()) for name in names))


def _cached(name, command, texts):
    require(shutil.which(COMPILER), f"{COMPILER} is not on PATH")
    digest = hashlib.sha256(repr((command, texts)).encode()).hexdigest()[:16]
    output = CACHE / f"{digest}-{name}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{output}.lock"):
        if not output.exists():
            unfinished = Path(f"{output}.part")
            subprocess.run([*command, "-o", unfinished], cwd=ROOT, check=True)
            unfinished.rename(output)
    return output
