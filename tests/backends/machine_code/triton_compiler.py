"""Compiles what the Triton back end would launch for a call, with no GPU.

It runs in a process of its own, since a process that interprets kernels cannot compile them.
"""

import contextlib
import functools
import os
from collections import defaultdict
from typing import NamedTuple
from unittest import mock

import torch

from softtarget_ext import SoftTargetLoss, _backends, _compat
from softtarget_ext._operands import Batch, Outputs, Rule, TableRows
from softtarget_ext._options import Options


class Case(NamedTuple):
    classes: int
    dtype: torch.dtype
    target: str  # "labels", "probabilities", or "none" to observe
    has_weight: bool
    draws: int | None = None
    rows: int = 3
    reduction: str = "mean"
    stride: int | None = None  # of padded rows
    with_metrics: bool = False


class Build(NamedTuple):
    constants: dict
    warps: int
    shared_bytes: int
    assembly: str  # PTX or AMD's
    cubin: bytes | None


def leave_the_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


def launched_kernels(case):
    return [variant.kernel.__name__ for variant, _ in _launches(case)]


def argument_mismatches(case, offset):
    """The arguments that are not of the type or alignment that their kernel was built for."""
    from softtarget_ext._backends.triton.variant import _leaves

    return [
        f"{variant.kernel.__name__}{list(path)}: {value!r:.40} is no {type_}"
        for variant, arguments in _launches(case, offset)
        for (path, type_), (_, value) in zip(
            _leaves(tuple(variant.types.values())),
            _leaves(arguments),
            strict=True,
        )
        if not _fits(value, type_)
    ]


def update_runs_the_code_of_loss(case):
    """Whether ``update`` on shifted views takes the build that a longer batch's ``loss`` does."""
    backend = _backends.BACKENDS["triton"]

    dense_pass = backend.dense_pass

    def update_instead(batch, table, rule, record, outputs):
        dense_pass(batch, table, rule, record, None)

    of_loss = {variant for variant, _ in _launches(case._replace(rows=300))}
    with mock.patch.object(backend, "dense_pass", update_instead):
        of_update = _launches(case, offset=1)
    (visit,) = (variant for variant, _ in of_update if variant.kernel.__name__ == "dense_rows")
    return visit in of_loss


def launches_as_on_a_gpu(case, current_device):
    """Two steps on device 1: each launch's current device, stream and arity, and the builds."""
    from softtarget_ext._backends.triton.variant import Variant

    @contextlib.contextmanager
    def switch_to(device):
        devices.append(device)
        yield
        devices.pop()

    def run(*arguments, stream):
        seen.append((devices[-1], stream, len(arguments) == len(variant.kernel.arg_names)))

    devices, seen = [current_device], []
    with (
        mock.patch.object(torch.cuda, "device", switch_to),
        mock.patch.object(torch.cuda, "current_device", side_effect=lambda: devices[-1]),
        mock.patch.object(_compat, "current_raw_stream", "stream of {}".format),
        mock.patch("triton.runtime.driver"),
        mock.patch.object(Variant, "compile", return_value=defaultdict(lambda: run)) as compiled,
    ):
        for variant, arguments in _launches(case) * 2:
            variant.launch(1, case.rows, *arguments)
    for variant, _ in _launches(case):
        variant._built.clear()
    return seen, compiled.call_count


def launches_if_loading_fails(case, failing_kernel):
    """The kernels that run on a GPU that has no memory left to load ``failing_kernel``."""
    from softtarget_ext._backends.triton.variant import Variant

    def compile_lazily(variant, target):
        def load(grid):  # Triton loads a kernel when it is first given a grid
            if variant.kernel.__name__ == failing_kernel:
                raise MemoryError
            return lambda *arguments, stream: launched.append(variant.kernel.__name__)

        return mock.MagicMock(**{"__getitem__.side_effect": load})

    launched = []
    with (
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
        mock.patch.object(torch.cuda, "current_device", return_value=-1),
        mock.patch.object(_compat, "current_raw_stream"),
        mock.patch("triton.runtime.driver"),
        mock.patch.object(Variant, "compile", compile_lazily),
        contextlib.suppress(MemoryError),
    ):
        _step(case)
    for variant, _ in _launches(case):
        variant._built.clear()
    return launched


def sampled_tile_of(case, offset):
    (variant,) = (each for each, _ in _launches(case, offset) if "seeds" in each.types)
    return variant.constants["TILE"]


def build(case, target, offset=0):
    """Each kernel of the case, by name, built for ``GPUTarget(*target)``."""
    launches = _launches(case, offset)
    return {variant.kernel.__name__: _build(variant, target) for variant, _ in launches}


@functools.cache
def _build(variant, target):
    from triton.backends.compiler import GPUTarget

    kernel = variant.compile(GPUTarget(*target))
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    shared_bytes = kernel.metadata.shared
    return Build(variant.constants, variant.warps, shared_bytes, assembly, kernel.asm.get("cubin"))


def _launches(case, offset=0):
    """Each variant, with its arguments, that a forward and a backward pass ask for."""
    from softtarget_ext._backends.triton.variant import Variant

    with (
        mock.patch.object(Variant, "prepare"),
        mock.patch.object(Variant, "launch", autospec=True) as launch,
    ):
        if case.stride:
            _padded_step(case)
        else:
            _step(case, offset)
    return [(launched.args[0], launched.args[3:]) for launched in launch.call_args_list]


def _padded_step(case):
    """As the fused head calls the back end: the gradient overwrites the logits."""
    rows, backend = case.rows, _backends.BACKENDS["triton"]
    logits = torch.zeros(rows, case.stride, dtype=case.dtype)[:, : case.classes]
    index, counts = torch.arange(rows), torch.zeros(rows, dtype=torch.int32)
    table_rows = TableRows(counts.new_zeros(rows, case.draws), counts, None, index)
    outputs = Outputs(torch.zeros(rows), logits, torch.zeros(2, rows))
    rule = Rule(torch.zeros(2), None, Options(reduction="none"))
    backend.sampled_pass(Batch(logits, index, index), table_rows, rule, None, outputs)
    backend.backward(logits, outputs.factors, outputs.loss, logits)


def _step(case, offset=0):
    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(offset + torch.Size(shape).numel(), dtype=dtype)[offset:].view(shape)

    rows, weight = case.rows, zeros(case.classes) if case.has_weight else None
    criterion = SoftTargetLoss(
        rows,
        case.classes,
        weight=weight,
        draws=case.draws,
        reduction=case.reduction,
        backend="triton",
    )
    logits = zeros(rows, case.classes, dtype=case.dtype).requires_grad_()
    index = torch.arange(rows)
    with mock.patch.object(_backends.BACKENDS["triton"], "why_unavailable", return_value=None):
        if case.target == "none":
            criterion.observe(logits, index)
        else:
            target = (
                zeros(rows, dtype=torch.int64) if case.target == "labels" else zeros(*logits.shape)
            )
            totals = zeros(5) if case.with_metrics else None
            criterion(logits, target, index, totals=totals).sum().backward()


def _fits(value, type_):
    if type_ is None:
        return value is None
    if isinstance(type_, str):
        return isinstance(value, float if type_ == "fp32" else int)
    if value is None:  # a null pointer
        return True
    return value.dtype is type_.dtype and value.data_ptr() % (type_.width * value.itemsize) == 0
