"""Running one statement on a DB-API cursor. This half of a `Driver` keeps no state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ._reader import Values, as_sequences, column_names
from ._sqltext import QUERIES, SQLITE, Dialect, has_returning

Arguments = Sequence[object] | Mapping[str, object]
KeyFinder = Callable[[Any], int | None]


class Answer(NamedTuple):
    word: str
    columns: tuple[str, ...]
    rows: Sequence[Values]
    rowcount: int  # Negative if the driver has none.
    lastrowid: int | None
    refusal: Exception | None = None  # For a caller who would take `rows` for all that there are.

    @property
    def count_of_rows(self) -> int:
        return len(self.rows) if self.columns else max(self.rowcount, 0)


def combine(word: str, answers: Sequence[Answer]) -> Answer:
    """Return one answer for the runs of one statement."""
    columns = answers[-1].columns if answers else ()
    rows = [row for answer in answers for row in answer.rows]
    return Answer(word, columns, rows, sum(answer.count_of_rows for answer in answers), None)


class Cursors:
    """Each method does what PEP 249 says. A vendor overrides those where its driver differs."""

    raw: Any = None  # The driver's own connection.
    dialect: Dialect = SQLITE

    def _execute(self, word: str, sql: str, args: Arguments | None) -> Answer:
        find_key = self._expect_key(sql) if word in ("INSERT", "REPLACE") else None
        cursor = self._cursor()
        try:
            self._send(cursor, sql, args)
            answer = self._answer(word, cursor, find_key)
            refusal = None if word in QUERIES else self._further_results(cursor)
            return answer if refusal is None else answer._replace(refusal=refusal)
        finally:
            self._close_cursor(cursor)

    def _send(self, cursor: Any, sql: str, args: Arguments | None) -> None:
        if args is None:  # Many drivers then leave a % alone.
            cursor.execute(sql)
        else:
            cursor.execute(sql, args)

    def _answer(self, word: str, cursor: Any, find_key: KeyFinder | None) -> Answer:
        columns = column_names(cursor)
        rows = as_sequences(cursor.fetchall(), len(columns)) if columns else ()
        lastrowid = find_key(cursor) if find_key is not None and cursor.rowcount > 0 else None
        return Answer(word, columns, rows, cursor.rowcount, lastrowid)

    def _execute_many(self, word: str, sql: str, rows: Sequence[Arguments]) -> Answer:
        if not self._driver_can_repeat(word, sql):
            return combine(word, [self._execute(word, sql, row) for row in rows])
        cursor = self._cursor()
        try:
            self._send_many(cursor, sql, rows)
            return Answer(word, (), (), int(cursor.rowcount), None)
        finally:
            self._close_cursor(cursor)

    def _driver_can_repeat(self, word: str, sql: str) -> bool:
        """Whether the driver's own `executemany` tells the truth. It drops any rows."""
        return word not in QUERIES and not has_returning(sql, self.dialect)

    def _send_many(self, cursor: Any, sql: str, rows: Sequence[Arguments]) -> None:
        cursor.executemany(sql, rows)

    def _command(self, sql: str) -> Answer:
        return self._execute("", sql, None)

    def _run_script(self, word: str, sql: str) -> Answer:
        return self._execute(word, sql, None)

    def _cursor(self) -> Any:
        return self.raw.cursor()

    def _streaming_cursor(self) -> Any:
        return self._cursor()

    def _close_cursor(self, cursor: Any) -> None:
        cursor.close()

    def _expect_key(self, sql: str) -> KeyFinder:
        """Before an insert, return a function that gives its key from the cursor afterwards."""
        return lambda cursor: getattr(cursor, "lastrowid", None) or None

    def _further_results(self, cursor: Any) -> Exception | None:
        """Return an error if more sets of rows follow the one that has been read."""
        return None
