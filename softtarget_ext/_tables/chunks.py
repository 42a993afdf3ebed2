"""Whole tables are read a few rows at a time, so that temporaries stay small."""

from collections.abc import Iterator

CHUNK_ELEMENTS = 2**22


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    """Slices that cover ``rows`` rows of ``width`` elements. Each has at least one row."""
    size = max(1, CHUNK_ELEMENTS // max(1, width))
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))
