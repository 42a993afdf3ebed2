"""What a rank remembers of a table between calls, to tell whether it still matches the others'."""

import itertools
import weakref

from .. import _compat
from .._tables import Table

_SERIALS = itertools.count()
_ALIVE: "weakref.WeakSet[History]" = weakref.WeakSet()


class History:
    def __init__(self, table: Table) -> None:
        self.is_new = True  # it has not been in a call yet
        self._shape = table.num_samples, table.num_classes, table.draws
        self._serial = next(_SERIALS)
        self._last_call = 0
        self._versions: list[tuple[int, int]] | None = None
        _ALIVE.add(self)

    def last_call(self, table: Table) -> int:
        """The number of the table's last finished call, or 0 if the table has changed since."""
        return self._last_call if _versions_of(table) == self._versions else 0

    def note_finished(self, table: Table, call: int) -> None:
        self._last_call, self._versions, self.is_new = call, _versions_of(table), False

    def forget(self) -> None:
        self._versions = None

    def count_older_twins(self) -> int:
        """How many tables of the same shape were built before this one, and still exist."""
        return sum(h._shape == self._shape and h._serial < self._serial for h in list(_ALIVE))


def _versions_of(table: Table) -> list[tuple[int, int]]:
    """Changes whenever the table is written, loaded, moved or replaced."""
    return [(tensor.data_ptr(), _compat.version_of(tensor)) for tensor in table.tensors[:2]]
