"""Running one statement on a DB-API cursor. This half of a `Driver` keeps no state."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ._reader import Values, as_sequences, column_names
from ._sqltext import QUERIES, first_word

Arguments = Sequence[object] | Mapping[str, object]


class Answer(NamedTuple):
    word: str
    columns: tuple[str, ...]
    rows: Sequence[Values]
    rowcount: int  # Negative if the driver has none.
    lastrowid: int | None
    refusal: Exception | None = None  # For a caller who would take `rows` for all that there are.


class Cursors:
    """Each method does what PEP 249 says. A vendor overrides those where its driver differs."""

    raw: Any = None  # The driver's own connection.

    def _execute(self, word: str, sql: str, args: Arguments | None) -> Answer:
        cursor = self._cursor()
        try:
            self._send(cursor, sql, args)
            answer = self._answer(word, sql, cursor)
            refusal = None if word in QUERIES else self._further_results(cursor)
            return answer if refusal is None else answer._replace(refusal=refusal)
        finally:
            self._close_cursor(cursor)

    def _send(self, cursor: Any, sql: str, args: Arguments | None) -> None:
        if args is None:  # Many drivers then leave a % alone.
            cursor.execute(sql)
        else:
            cursor.execute(sql, args)

    def _answer(self, word: str, sql: str, cursor: Any) -> Answer:
        columns = column_names(cursor)
        rows = as_sequences(cursor.fetchall(), len(columns)) if columns else ()
        inserted = word in ("INSERT", "REPLACE") and cursor.rowcount > 0
        lastrowid = self._lastrowid(sql, cursor) if inserted else None
        return Answer(word, columns, rows, cursor.rowcount, lastrowid)

    def _execute_many(self, sql: str, rows: Sequence[Arguments]) -> int:
        cursor = self._cursor()
        try:
            cursor.executemany(sql, rows)
            return int(cursor.rowcount)
        finally:
            self._close_cursor(cursor)

    def _command(self, sql: str) -> Answer:
        return self._execute("", sql, None)

    def _run_script(self, sql: str) -> Answer:
        return self._execute(first_word(sql), sql, None)

    def _cursor(self) -> Any:
        return self.raw.cursor()

    def _streaming_cursor(self) -> Any:
        return self._cursor()

    def _close_cursor(self, cursor: Any) -> None:
        cursor.close()

    def _lastrowid(self, sql: str, cursor: Any) -> Any:
        return getattr(cursor, "lastrowid", None) or None

    def _further_results(self, cursor: Any) -> Exception | None:
        """Return an error if more sets of rows follow the one that has been read."""
        return None
