"""Checks of a saved table. Each raises ``ValueError`` with the reason for refusing it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor

from .._operands import NO_LABEL
from .._options import INT32_MAX

CHUNK_ELEMENTS = 2**22
_FORMATS = {
    0: "that of a table whose write did not finish",
    1: "a dense table's: build the criterion without draws",
    2: "a sampled table's: build the criterion with the draws that it was saved with",
    3: "a dense table's: build the criterion without draws",
}


def unsaveable_version(message: str) -> Tensor:
    """The ``_format_version`` of a state that may be loaded into, and raises if it is saved."""
    version = torch.tensor(0, device="cpu")  # no format, for a saver that reads only the memory
    vars(version)["__create_write_items__"] = _Refusal(message)
    return version


class _Refusal:
    """Distributed checkpoints call this attribute of a tensor, and pickles reduce it."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *_: Any) -> NoReturn:
        raise RuntimeError(self._message)

    __reduce__ = __call__


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    """Slices that cover a table a few rows at a time, so that temporaries stay small."""
    size = max(1, CHUNK_ELEMENTS // max(1, width))
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def check_scalars(saved: Mapping[str, Any], keys: list[str], scalars: dict[str, int]) -> None:
    """The state has a tensor for each key, and each scalar has the given value."""
    version = saved.get("_format_version")
    found = int(version.item()) if _is_number(version) else None
    if found == 1 and scalars["_format_version"] == 3:  # format 3 with no labels
        scalars = scalars | {"_format_version": 1}
    if found is not None and found != scalars["_format_version"]:
        meaning = _FORMATS.get(found, "newer than this release: upgrade softtarget_ext")
        raise ValueError(f"it has format version {found}, which is {meaning}")
    if absent := [key for key in (*keys, *scalars) if not isinstance(saved.get(key), Tensor)]:
        raise ValueError(f"the state has no tensor for {', '.join(absent)}")
    for key, own in scalars.items():
        if not _is_number(saved[key]):
            raise ValueError(f"{key} must hold one finite number, got {saved[key]}")
        _check_same(key.removeprefix("_"), int(saved[key].item()), own)


def check_shapes(saved: Mapping[str, Tensor], keys: list[str], samples: int, width: int) -> None:
    """The first key's tensor has a row for each sample, and the others an element."""
    first, *others = keys
    shape = saved[first].shape
    for key in others:
        if len(shape) != 2 or saved[key].shape != shape[:1]:
            raise ValueError(
                f"{first} {list(shape)} and {key} {list(saved[key].shape)} do not form a table"
            )
    _check_same("num_samples", shape[0], samples)
    _check_same("num_classes" if first == "ema" else "draws", shape[1], width)


def check_saved_tensor(key: str, tensor: Tensor, classes: int, has_words: bool = False) -> None:
    """The tensor holds values that a run could have written. ``has_words`` is of format 3."""
    if key == "ema" and not tensor.is_floating_point():
        raise ValueError(f"ema must hold floating-point averages, got {tensor.dtype}")
    if tensor.is_complex() or tensor.dtype is torch.bool:
        raise ValueError(f"{key} must hold integers, got {tensor.dtype}")
    if key == "ema":
        _check_values(key, tensor, _could_be_average, "finite and not negative")
        return
    if key != "visits" and tensor.is_floating_point():
        raise ValueError(f"{key} must hold integers, got {tensor.dtype}")
    if key == "visits" and has_words and tensor.dtype is torch.int64:

        def is_word(rows: Tensor) -> Tensor:
            return (rows.int() >= 0) & (rows >= 0) & (rows >> 32 <= classes)

        _check_values(
            key, tensor, is_word, f"counts, with a label below {classes} in the high half"
        )
        return
    least = NO_LABEL if key == "_labels" else 0
    most = INT32_MAX if key == "visits" else classes - 1

    def is_valid(rows: Tensor) -> Tensor:
        whole = rows.long()  # a checkpoint that was cast as a whole has floating-point visits
        return (whole == rows) & (whole >= least) & (whole <= most)

    _check_values(key, tensor, is_valid, f"integers from {least} to {most}")


def check_sums(ema: Tensor, has_average: Tensor) -> None:
    """An average that started at a prediction sums to 1, even after a cast to 16 bits."""
    for chunk in () if ema.is_meta else row_chunks(*ema.shape):
        sums = ema[chunk].detach().float().sum(1).where(has_average[chunk].to(ema.device), 1)
        for row in ((sums - 1).abs() > 0.1).nonzero()[:1, 0].tolist():
            raise ValueError(
                f"row {chunk.start + row} of ema sums to {sums[row].item():.3g}, but an average of "
                "predictions sums to 1. If unnormalised targets started it, or you wrote it "
                'yourself, load it while criterion.init is "label"'
            )


def first_invalid(tensor: Tensor, is_valid: Callable[[Tensor], Tensor]) -> list[int] | None:
    """The position of the first element that is not valid, found a few rows at a time."""
    if tensor.is_meta:
        return None
    for chunk in row_chunks(len(tensor), tensor[:1].numel()):
        valid = is_valid(tensor[chunk].detach())
        if not valid.all():
            row, *column = (~valid).nonzero()[0].tolist()
            return [chunk.start + row, *column]
    return None


def _could_be_average(rows: Tensor) -> Tensor:
    return rows.float().isfinite() & (rows.float() >= 0)


def _check_values(
    key: str, tensor: Tensor, is_valid: Callable[[Tensor], Tensor], rule: str
) -> None:
    if at := first_invalid(tensor, is_valid):
        value = tensor[tuple(at)].item()
        raise ValueError(f"row {at[0]} of {key} holds {value}, but its values must be {rule}")


def _check_same(name: str, saved: int, own: int) -> None:
    if saved != own:
        raise ValueError(
            f"it was saved with {name}={saved} and this criterion has {name}={own}; build the "
            f"criterion with {name}={saved}, or leave its keys out to start a new table"
        )


def _is_number(value: Any) -> TypeGuard[Tensor]:
    is_scalar = isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta
    return is_scalar and bool(value.isfinite())
