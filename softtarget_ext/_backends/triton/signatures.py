"""The argument types and compile-time constants of each kernel's variants."""

import functools

import torch

from ..._operands import gradient_dtype
from ..alignment import pack_width
from .batch import KernelBatch
from .commit_kernels import claim_samples, commit_rows, write_claimed
from .dense_kernel import KernelDenseTable, dense_rows
from .divisor import Count, LossTerms, count_divisor
from .label_check import LabelCheck
from .link_kernel import Keys, link_rows
from .outputs import KernelOutputs
from .rule import KernelRule
from .run_kernels import Runs, join_runs, link_runs
from .sampled_kernel import KernelSampledTable, KernelUpdates, sampled_rows
from .scale_kernels import Scaling, reduce_rows, scale_rows
from .tiles import (
    RUN_REACH,
    dense_tile,
    is_plain_call,
    next_power_of_2,
    sampled_tile,
    scale_tile,
)
from .variant import IS_INTERPRETED, Pointer, Variant

_FLOATS, _INT32S, _INT64S = Pointer(torch.float32), Pointer(torch.int32), Pointer(torch.int64)
_LABEL_CHECK = LabelCheck(is_on="i32", labels=_INT32S, changes=_INT64S)
_SAMPLED_TABLE = KernelSampledTable(drawn=_INT32S, visits=_INT32S)
_UPDATES = KernelUpdates(
    is_wanted="i32", has_labels="i32", drawn=_INT32S, visits=_INT32S, labels=_INT32S
)
_TERMS = LossTerms(buffer=_FLOATS, is_mean="i32", is_counted="i32", gradient_scale="fp32")
_COUNT = Count(
    labels=_INT64S,
    weight=_FLOATS,
    terms=_FLOATS,
    num_rows="i32",
    num_weights="i32",
    ignore_index="i64",
)
_RUNS = Runs(bits="i32", entries=_INT32S)
# The interpreter's time grows with the number of programs, and hardly with their size.
_PAIRS = {"ROWS": 256 if IS_INTERPRETED else 16, "OTHERS": 512}
_COMMIT_TYPES = {
    "samples": _INT64S,
    "updates": _UPDATES,
    "table": _SAMPLED_TABLE,
    "check": _LABEL_CHECK,
    "num_rows": "i32",
}


@functools.cache
def count_variant() -> Variant:
    return Variant(count_divisor, {"count": _COUNT}, {}, warps=8)


@functools.cache
def link_variant(has_labels: bool) -> Variant:
    types = {"keys": _keys_type(has_labels), "links": _INT32S, "count": _COUNT}
    return Variant(link_rows, types, _PAIRS, warps=8, rows=_PAIRS["ROWS"])


@functools.cache
def run_variant(has_labels: bool) -> Variant:
    types = {"keys": _keys_type(has_labels), "links": _INT32S, "runs": _RUNS}
    rows = 4096 if IS_INTERPRETED else 128
    return Variant(link_runs, types, {"ROWS": rows, "REACH": RUN_REACH}, warps=4, rows=rows)


@functools.cache
def join_variant(has_labels: bool) -> Variant:
    types = {"keys": _keys_type(has_labels), "links": _INT32S, "runs": _RUNS, "count": _COUNT}
    rows = 4096 if IS_INTERPRETED else 256
    return Variant(join_runs, types, {"ROWS": rows}, warps=8, rows=rows)


@functools.cache
def dense_variant(
    classes: int, dtype: torch.dtype, target_dtype: torch.dtype | None, has_weight: bool
) -> Variant:
    width = pack_width(classes)
    types = {
        "batch": _batch_type(dtype, target_dtype, width),
        "table": KernelDenseTable(ema=Pointer(torch.float32, width), visits=_INT32S),
        "check": _LABEL_CHECK,
        "rule": _rule_type(has_weight, width),
        "outputs": _outputs_type(dtype, width),
        "links": _INT32S,
        "records": "i32",
    }
    tile = dense_tile(classes, IS_INTERPRETED)
    return Variant(dense_rows, types, {"TILE": tile}, warps=tile.warps, rows=tile.rows)


@functools.cache
def sampled_variant(
    classes: int,
    stride: int,
    draws: int,
    vector: int,
    dtype: torch.dtype,
    target_dtype: torch.dtype | None,
    has_weight: bool,
) -> Variant:
    types = {  # the kernel states the alignment of each access itself
        "batch": _batch_type(dtype, target_dtype, width=1),
        "table": _SAMPLED_TABLE,
        "rule": _rule_type(has_weight, width=1),
        "seeds": _INT64S,
        "updates": _UPDATES,
        "outputs": _outputs_type(dtype, width=1),
    }
    is_plain = is_plain_call(target_dtype, has_weight)
    tile = sampled_tile(classes, stride, draws, vector, is_plain, IS_INTERPRETED)
    # With more, one long row would fill a multiprocessor, which then idles at every barrier.
    registers = 128 if is_plain else None
    return Variant(
        sampled_rows, types, {"TILE": tile}, warps=tile.warps, rows=tile.rows, registers=registers
    )


@functools.cache
def commit_variant(draws: int) -> Variant:
    constants = {**_PAIRS, "DRAWS": draws, "BLOCK": next_power_of_2(draws)}
    return Variant(commit_rows, _COMMIT_TYPES, constants, warps=8, rows=_PAIRS["ROWS"])


@functools.cache
def claim_variant() -> Variant:
    rows = 256
    return Variant(claim_samples, _COMMIT_TYPES, {"ROWS": rows}, warps=8, rows=rows)


@functools.cache
def write_variant(draws: int) -> Variant:
    block = next_power_of_2(draws)
    rows = 256 if IS_INTERPRETED else 1024 // max(block, 4)
    constants = {"ROWS": rows, "DRAWS": draws, "BLOCK": block}
    return Variant(write_claimed, _COMMIT_TYPES, constants, warps=8, rows=rows)


@functools.cache
def reduce_variant(loss_dtype: torch.dtype) -> Variant:
    types = {"terms": _TERMS, "loss": Pointer(loss_dtype), "scales": _FLOATS, "num_rows": "i32"}
    return Variant(reduce_rows, types, {"ROWS": 2048}, warps=8)


@functools.cache
def scale_variant(
    classes: int,
    stride: int,
    vector: int,
    gradient: torch.dtype,
    upstream: torch.dtype,
    result: torch.dtype,
) -> Variant:
    types = {
        "gradient": Pointer(gradient, vector),
        "result": Pointer(result, vector),
        "scaling": Scaling(
            factors=_FLOATS,
            upstream=Pointer(upstream),
            upstream_stride="i32",
            num_rows="i32",
            is_in_place="i32",
        ),
        "rows_per_program": "i32",
    }
    tile = scale_tile(classes, stride, vector)
    return Variant(scale_rows, types, {"TILE": tile}, warps=tile.warps)


def _keys_type(has_labels: bool) -> Keys:
    return Keys(
        samples=_INT64S, marks=_INT64S if has_labels else None, left_out="i64", num_rows="i32"
    )


def _batch_type(dtype: torch.dtype, target_dtype: torch.dtype | None, width: int) -> KernelBatch:
    return KernelBatch(
        logits=Pointer(dtype, width),
        labels=_INT64S if target_dtype is torch.int64 else None,
        probabilities=Pointer(torch.float32, width) if target_dtype is torch.float32 else None,
        samples=_INT64S,
        num_rows="i32",
        num_samples="i64",
    )


def _rule_type(has_weight: bool, width: int) -> KernelRule:
    return KernelRule(
        rates=_FLOATS,
        weight=Pointer(torch.float32, width) if has_weight else None,
        burn_in="i32",
        update_every="i32",
        ignore_index="i64",
        label_smoothing="fp32",
        starts_at_label="i32",
        lagged="i32",
        weighs_by_confidence="i32",
    )


def _outputs_type(dtype: torch.dtype, width: int) -> KernelOutputs:
    return KernelOutputs(
        is_wanted="i32",
        gradient=Pointer(gradient_dtype(torch.empty(0, dtype=dtype)), width),
        factors=_FLOATS,
        terms=_TERMS,
    )
