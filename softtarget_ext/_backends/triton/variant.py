"""Compiles and launches a kernel for argument types that the caller states.

``kernel[grid](...)`` would specialise on the alignment of each pointer and the value of each
integer. That costs Python time at every launch. It also lets an address decide how a row is spread
over threads, which changes the order of its sums and so the bits of the table.
"""

import re
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from ... import _compat
from .tiles import divide_up

IS_INTERPRETED: bool = triton.knobs.runtime.interpret

_REGISTERS_PER_THREAD = 255
_REGISTERS_PER_PROGRAM = 65536
_ELEMENT_TYPES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Pointer(NamedTuple):
    """The type of a tensor argument."""

    dtype: torch.dtype
    width: int = 1  # its address is promised to be a multiple of this many elements


# The types of arguments, for annotating the named tuples that kernels take. Flags are integers.
Int32 = Annotated[tl.tensor, "i32"]
Int64 = Annotated[tl.tensor, "i64"]
Float32 = Annotated[tl.tensor, "fp32"]
Int32s = Annotated[tl.tensor, Pointer(torch.int32)]
Int64s = Annotated[tl.tensor, Pointer(torch.int64)]
Float32s = Annotated[tl.tensor, Pointer(torch.float32)]


def type_of(annotation: Any, **fields: Any) -> Any:
    """The type that an annotation states. ``fields`` replace those of a named tuple."""
    if isinstance(annotation, type):
        stated = get_type_hints(annotation, include_extras=True) | fields
        return annotation(*map(type_of, stated.values()))
    return getattr(annotation, "__metadata__", [annotation])[0]


class Variant:
    """One build of a kernel.

    ``types`` maps the name of each run-time argument to an annotation or a type: a ``Pointer``,
    None, or a named tuple of types. ``constants`` holds the compile-time arguments, which come
    last. A program takes ``rows`` of the rows that ``launch`` is given.
    ``registers`` limits each thread's on NVIDIA GPUs, unless that would make the kernel spill.
    """

    def __init__(
        self,
        kernel: Any,
        types: dict[str, Any],
        constants: dict[str, Any],
        *,
        warps: int,
        rows: int = 1,
        registers: int | None = None,
    ) -> None:
        names = kernel.arg_names[: len(types)]
        assert [*names, *constants] == kernel.arg_names
        self.kernel = kernel
        self.types = {name: type_of(types[name]) for name in names}
        self.constants = constants
        self.warps = warps
        self.rows = rows
        self.registers = registers
        self._constants = tuple(constants.values())
        self._built: dict[int, Any] = {}  # by device

    def launch(self, device: int, rows: int, *arguments: Any) -> None:
        """Run on ``rows`` rows, on the device's current stream, which differs between threads.

        The arguments are in the kernel's order, without the constants.
        """
        programs = divide_up(rows, self.rows)
        if not programs:
            return
        if IS_INTERPRETED:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about inf and NaN
                self.kernel[(programs,)](*map(_without_bools, arguments), *self._constants)
        elif device != torch.cuda.current_device():  # switching takes longer than asking
            with torch.cuda.device(device):
                self.launch(device, rows, *arguments)
        else:
            if device not in self._built:
                self.prepare(device)
            stream = _compat.current_raw_stream(device)
            self._built[device][programs, 1, 1](*arguments, *self._constants, stream=stream)

    def prepare(self, device: int) -> None:
        """Compile and load now, so that the first launch does not."""
        if not IS_INTERPRETED and device not in self._built:
            with torch.cuda.device(device):
                target = triton.runtime.driver.active.get_current_target()
                kernel = self.compile(target)
                kernel[1, 1, 1]  # Triton loads a kernel when it is first given a grid
                self._built[device] = kernel

    def compile(self, target: Any) -> Any:
        """Build for a ``GPUTarget``, which need not be present."""
        types = (*self.types.values(), *self._constants)
        leaves = dict(_leaves(types))
        source = ASTSource(
            self.kernel,
            dict(zip(self.kernel.arg_names, map(_spelling, types), strict=True)),
            {path: leaf for path, leaf in leaves.items() if _spelling(leaf) == "constexpr"},
            {
                path: [["tt.divisibility", leaf.width * leaf.dtype.itemsize]]
                for path, leaf in leaves.items()
                if isinstance(leaf, Pointer)
            },
        )
        options = {
            "num_warps": self.warps,
            "debug": True,  # without it, device_assert compiles to nothing
            "sanitize_overflow": False,
            "enable_fp_fusion": False,  # so that every variant rounds alike
        }
        if target.backend != "cuda":
            return triton.compile(source, target, options)
        kernel = triton.compile(source, target, {**options, "maxnreg": self.registers})
        if _has_spills(kernel.asm["cubin"]):
            # ptxas spills to fit one more program on a multiprocessor, unless its limit is raised.
            # Which kernels it does that to changes with its version and the architecture.
            limit = min(_REGISTERS_PER_THREAD, _REGISTERS_PER_PROGRAM // (32 * self.warps))
            kernel = triton.compile(source, target, {**options, "maxnreg": limit})
        return kernel


def _spelling(type_: Any) -> Any:
    if isinstance(type_, Pointer):
        return "*" + _ELEMENT_TYPES[type_.dtype]
    if isinstance(type_, tuple):
        return type(type_)(*map(_spelling, type_))
    return type_ if isinstance(type_, str) else "constexpr"


def _leaves(type_: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(type_, tuple) and not isinstance(type_, Pointer):
        for position, member in enumerate(type_):
            yield from _leaves(member, (*path, position))
    else:
        yield path, type_


def _without_bools(argument: Any) -> Any:
    """Older interpreters cannot take a bool, so kernels take their flags as integers."""
    if isinstance(argument, tuple):
        return type(argument)(*map(_without_bools, argument))
    return int(argument) if isinstance(argument, bool) else argument


def _has_spills(cubin: bytes) -> bool:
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
