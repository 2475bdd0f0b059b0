"""Many statements without waiting for each: `executemany` and `send_batch`.

The Sync that ends a pipeline commits, and recovery has to send one. So outside a
transaction the pipeline opens its own, and COMMIT is queued only after the last item.
Statements are unnamed, so nothing goes stale and poolers need no care.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, TypeVar

import psycopg
import trio
from psycopg.pq.abc import PGresult

from ..._batch import Batch
from ..._rows import Result, Row
from .._wire.link import COPYING, FATAL_ERROR, check
from . import binding, loading, sqltext, statements
from .cache import Statement
from .outcome import await_outcome
from .session import Session
from .statements import SUCCEEDED

T = TypeVar("T")

_BYTES_PER_TURN = 65536  # Sent between checkpoints.
_OVERHEAD = 128  # About what a statement costs beyond its values.
_CONTROL = -(2**62)  # In `_pending`: BEGIN or COMMIT.


async def executemany(session: Session, sql: str, rows: Iterable[Sequence[object]]) -> Result:
    count, last = 0, None
    returned: list[Row] = []
    unloadable: list[Exception] = []

    def add(result: PGresult) -> None:
        nonlocal count, last
        count += result.command_tuples or 0
        last = result
        if result.ntuples and not unloadable:
            try:
                returned.extend(
                    loading.all_rows(session.converter.transformer(), result, None, Row)
                )
            except Exception as error:  # COMMIT may have been sent, so see it through.
                unloadable.append(error)

    def total() -> Result:
        if unloadable:
            raise unloadable[0]
        status = (last.command_status or b"").decode() if last else ""
        if status[-1:].isdigit():
            status = f"{status.rpartition(' ')[0]} {count}"
        return Result(count, status, returned, loading.column_names(last) if last else ())

    return await _Pipeline(session, add, "row").run(zip(repeat(sql), rows), total)


async def send_batch(session: Session, _: str, batch: Batch) -> list[Result]:
    results: list[PGresult] = []

    def load() -> list[Result]:
        transformer = session.converter.transformer()
        return [loading.summary(transformer, result, None) for result in results]

    items = [(sqltext.render(sql, session.converter), args) for sql, args in batch]
    return await _Pipeline(session, results.append, "statement").run(items, load)


class _Pipeline:
    def __init__(self, session: Session, on_result: Callable[[PGresult], None], noun: str) -> None:
        self._session = session
        self._link = session.link
        self._pgconn = session.pgconn
        self._on_result = on_result
        self._noun = noun
        self._commits = not session.in_transaction
        self._begun = False
        # For each answer to come: the item's index, or the Statement that is being parsed.
        self._pending: deque[int | Statement] = deque()
        self._answered = 0
        self._answering: Statement | None = None
        self._error: psycopg.Error | None = None

    async def run(
        self, items: Iterable[tuple[str, Sequence[object]]], conclude: Callable[[], T]
    ) -> T:
        try:
            await self._feed(items)
            return await self._finish(conclude)
        except BaseException:
            if self._commits and self._begun:
                self._session.owe_rollback()
            raise

    async def _feed(self, items: Iterable[tuple[str, Sequence[object]]]) -> None:
        session, pending = self._session, self._pending
        transformer = session.converter.transformer()
        send = self._pgconn.send_query_prepared
        parsed: Statement | None = None
        key: object = None
        budget = _BYTES_PER_TURN
        for index, (sql, args) in enumerate(items):
            try:
                if type(args) is not tuple:
                    check_row(args)
                values, types, formats, deferred = binding.dump(transformer, args)
                if deferred or key != (sql, types) or parsed is None:
                    parsed = await self._parse(parsed, sql, types, args, deferred)
                    binding.fill_in(session, parsed, args, values, deferred)
                    key = parsed.key
                    budget -= len(parsed.text)
            except Exception as error:
                if error is not self._error:
                    self._blame(error, index, sql)
                raise
            send(b"", values, formats)
            pending.append(index)
            budget -= _OVERHEAD + sum(map(len, filter(None, values)))
            if budget < 0:
                budget = _BYTES_PER_TURN
                await self._catch_up()
                if self._error is not None:
                    return

    async def _parse(
        self,
        parsed: Statement | None,
        sql: str,
        types: tuple[int, ...],
        args: Sequence[Any],
        deferred: Sequence[int],
    ) -> Statement:
        """Make the server's unnamed statement one that takes these arguments."""
        session = self._session
        same = parsed is not None and parsed.key[0] == sql and len(parsed.key[1]) == len(types)
        if parsed is not None and same and sqltext.is_plain_insert(sql):
            # A NULL need not cost a Parse here, where its type cannot sway another argument's.
            previous = zip(parsed.key[1], types, args, strict=True)
            types = tuple([old if arg is None else new for old, new, arg in previous])
        statement = parsed
        if statement is None or statement.key != (sql, types):
            statement = session.statements.get((sql, types), prepare=False)
        if deferred and not binding.is_understood(session, statement, deferred):
            # Earlier items may have made the table, so they go first.
            if self._begun:
                self._link.sync()
                await self._read_to_sync()
            await binding.understand(session, statement, deferred)
            parsed = None
        if statement is not parsed:
            self._pgconn.enter_pipeline_mode()
            if self._commits and not self._begun:
                self._control(b"BEGIN")
            self._begun = True
            session.listened |= statement.listens
            self._pgconn.send_prepare(
                b"", statement.text, binding.declared_types(statement, deferred)
            )
            self._pending.append(statement)
        return statement

    def _control(self, sql: bytes) -> None:
        self._pgconn.send_query_params(sql, None)
        self._pending.append(_CONTROL)

    async def _catch_up(self) -> None:
        await self._link.flush(on_input=self._take_results)
        self._pgconn.consume_input()
        self._take_results()
        await trio.lowlevel.checkpoint()

    def _take_results(self) -> None:
        pgconn, pending = self._pgconn, self._pending
        while pending and not pgconn.is_busy():
            if (result := pgconn.get_result()) is None:  # Between two statements.
                if self._link.broken:
                    raise self._error or psycopg.OperationalError("the connection is closed")
                continue
            sent, status = pending.popleft(), result.status
            if status in SUCCEEDED and type(sent) is int and sent != _CONTROL:  # Most are this.
                self._answered += 1
                self._on_result(result)
                pgconn.get_result()  # The `None` that ends it, which needs no further input.
                continue
            if isinstance(sent, Statement):
                self._answering = sent
            if self._error is not None:
                continue  # The server skips everything up to the Sync.
            if status == FATAL_ERROR or status in COPYING:
                self._fail(result, sent)

    def _fail(self, result: PGresult, sent: int | Statement) -> None:
        self._error = statements.failure(self._session, self._answering, result)
        if sent != _CONTROL and self._answering is not None:
            self._blame(self._error, self._answered, self._answering.key[0])
        if result.status in COPYING:
            self._link.close()  # The items after it have already broken the protocol.
            raise self._error

    def _blame(self, error: Exception, index: int, sql: str) -> None:
        error.add_note(f"in {self._noun} {index + 1} (index {index}): {sql[:200]}")

    async def _finish(self, conclude: Callable[[], T]) -> T:
        async def answer() -> T:
            await self._read_to_sync()
            return conclude()

        if self._begun:
            await self._link.flush(on_input=self._take_results)
        if not self._begun:
            await trio.lowlevel.checkpoint()
            return conclude()
        await trio.lowlevel.checkpoint_if_cancelled()
        commits = self._commits and self._error is None
        if commits:
            self._control(b"COMMIT")
        self._link.sync()
        return await await_outcome(self._session, answer, commits=commits, interrupt=True)

    async def _read_to_sync(self) -> None:
        await self._link.flush(on_input=self._take_results)
        self._take_results()
        while self._pending:
            await self._link.read()
            self._take_results()
        rest = await self._link.collect()
        if self._error is not None:
            raise self._error
        check(rest)


def check_row(row: object) -> None:
    """A str or a dict has a length and items too, and would be taken apart silently."""
    if isinstance(row, str | bytes | Mapping) or not hasattr(row, "__getitem__"):
        raise TypeError(f"each row must be a tuple or list of values, not {type(row).__name__}")
