"""Rows on their way out of a driver's cursor. All of this runs in the connection's thread."""

import pickle
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

Values = Sequence[Any]

ROWS_PER_READ = 200
_SPILL_ABOVE = 2**20


def column_names(cursor: Any) -> tuple[str, ...]:
    return tuple([column[0] for column in cursor.description or ()])


def as_sequences(rows: Sequence[Any], width: int) -> Sequence[Values]:
    """A driver may have been told to make dicts, and iterating over one would give its keys."""
    if not rows or type(rows[0]) is tuple or not isinstance(rows[0], Mapping):
        return rows
    if len(rows[0]) != width:
        raise ValueError("the driver's rows are dicts, which cannot hold two columns of one name")
    return [tuple(row.values()) for row in rows]


class Reader:
    """One stream's rows: from its cursor or, once they have been set aside, from a file."""

    def __init__(self) -> None:
        self.columns: tuple[str, ...] = ()
        self.cursor: Any = None
        self.error: BaseException | None = None  # Raised after the rows that were set aside.
        self._file: IO[bytes] | None = None
        self._offset = 0

    def fetch(self) -> Sequence[Values]:
        """Return the cursor's next rows, or none at its end."""
        rows = self.cursor.fetchmany(ROWS_PER_READ) if self.columns else ()
        return as_sequences(rows, len(self.columns))

    def set_aside(self, rows: Sequence[Values]) -> None:
        if self._file is None:
            self._file = tempfile.SpooledTemporaryFile(_SPILL_ABOVE)  # noqa: SIM115
        # Some drivers give binary values as memoryviews, which cannot be pickled.
        plain = [tuple([bytes(v) if type(v) is memoryview else v for v in row]) for row in rows]
        self._file.write(pickle.dumps(plain))

    def take_back(self) -> Sequence[Values]:
        """Return the next rows that were set aside, or none at their end."""
        if self._file is not None and self._offset < self._file.seek(0, 2):
            self._file.seek(self._offset)
            rows: Sequence[Values] = pickle.load(self._file)
            self._offset = self._file.tell()
            return rows
        if self.error is not None:
            raise self.error
        return ()

    def drop_file(self) -> None:
        if self._file is not None:
            self._file.close()

    def start_over(self) -> None:
        self.drop_file()
        self._file = None
