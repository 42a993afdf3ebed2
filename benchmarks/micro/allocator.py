"""Holds glibc's malloc in one of two states.

By default it sometimes keeps a large freed buffer and sometimes returns it to the system, depending
on what ran before. The page faults of a fresh buffer can take longer than the loss.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import torch

IS_GLIBC = platform.libc_ver()[0] == "glibc"

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_MAPPED_FROM_BYTES = 2**20
_RESERVED_BUFFERS, _MOST_RESERVED_BYTES = 12, 2**31


class _Mallinfo(ctypes.Structure):
    _fields_ = (("_", ctypes.c_int * 3), ("mapped_blocks", ctypes.c_int), ("__", ctypes.c_int * 6))


if IS_GLIBC:
    _libc = ctypes.CDLL(None)
    _libc.mallinfo.restype = _Mallinfo
    _libc.malloc.restype, _libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    _libc.free.restype, _libc.free.argtypes = None, [ctypes.c_void_p]


def keep_warm() -> None:
    """From now on every buffer comes from the heap, which never shrinks."""
    if IS_GLIBC:
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)


def reserve(elements: int) -> None:
    """Touch room in the heap for buffers of this many floats.

    An aligned buffer often does not fit the hole that the last one left, so the heap would go on
    growing for many steps.
    """
    count = min(_RESERVED_BUFFERS, _MOST_RESERVED_BYTES // (4 * elements))
    buffers = [torch.zeros(elements) for _ in range(count)]
    buffers.clear()


@contextlib.contextmanager
def cold() -> Iterator[None]:
    """Inside, every buffer of 1 MiB or more is freshly mapped, and unmapped when it is freed."""
    _libc.mallopt(_M_MMAP_MAX, 2**16)
    _libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES)
    fillers = list(_fill_holes())
    try:
        yield
    finally:
        keep_warm()
        for block in fillers:
            _libc.free(block)


def _fill_holes() -> Iterator[int]:
    """Blocks that take up the heap's large holes, since malloc maps only what no hole fits."""
    size = 2**28
    while size >= _MAPPED_FROM_BYTES:
        mapped_before = _libc.mallinfo().mapped_blocks
        block = _libc.malloc(size)
        if block and _libc.mallinfo().mapped_blocks == mapped_before:
            yield block
        else:
            _libc.free(block)
            size //= 2
