"""The calls that take more than one job: streams, and `executemany`."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from trio.lowlevel import checkpoint_if_cancelled, disable_ki_protection

from .._client import Source
from .._rows import row_maker
from ._cursors import Answer, Arguments, combine
from ._driver import Modes
from ._reader import Reader, Values
from ._session import ThreadSession
from ._sqltext import first_word

_ROWS_PER_JOB = 1000


@disable_ki_protection
def make_rows(rows: Sequence[Values], columns: tuple[str, ...], into: Any) -> list[Any]:
    """`into` is the user's code, so it runs in the caller's task, and Ctrl-C may interrupt it."""
    try:
        return list(map(row_maker(into, columns), rows)) if rows else []
    except Exception as error:
        error.add_note(
            "The statement ran, and this error does not undo it: only its rows could not be made."
        )
        raise


class QuerySource(Source[ThreadSession, Any]):
    """In a transaction it is a cursor, so that other statements can run between its rows."""

    def __init__(self, args: Arguments | None, into: Any) -> None:
        self._args = args
        self._into = into
        self._reader = Reader()

    async def start(self, session: ThreadSession, sql: str) -> list[Any]:
        shared = session.in_transaction
        rows = await session.open_stream(self._reader, sql, self._args, exclusive=not shared)
        self.columns, self.is_cursor = self._reader.columns, shared
        return self._make(rows)

    async def read(self, session: ThreadSession) -> list[Any]:
        return self._make(await session.read(self._reader))

    def _make(self, rows: Sequence[Values]) -> list[Any]:
        self.exhausted = not rows
        return make_rows(rows, self.columns, self._into)

    async def close_cursor(self, session: ThreadSession) -> None:
        await session.close_stream(self._reader)


async def executemany(session: ThreadSession, sql: str, rows: Iterable[Arguments]) -> Answer:
    """Run in a transaction of its own or, inside one, fail that unless every row is done."""
    own, source = not session.in_transaction, iter(rows)
    answers: list[Answer] = []
    try:
        if own:
            await session.begin(None, Modes())
        while chunk := _next_chunk(source):
            await checkpoint_if_cancelled()
            answers.append(await session.call(session.driver.run_many, sql, chunk))
        if own:
            await session.commit(None)
    except BaseException:
        if own:
            session.transactions.roll_back_everything()
        else:
            session.transactions.add_step(session.fail_transaction)
        raise
    return combine(answers[0].word if answers else first_word(sql), answers)


@disable_ki_protection
def _next_chunk(source: Iterable[Arguments]) -> list[Arguments]:
    """Copy each row, since a generator may fill the same list or dict again."""
    chunk: list[Arguments] = []
    for row in islice(source, _ROWS_PER_JOB):
        if isinstance(row, str | bytes):
            raise TypeError("each row must be a sequence of arguments: write (value,) for one")
        chunk.append(dict(row) if isinstance(row, Mapping) else tuple(row))
    return chunk
