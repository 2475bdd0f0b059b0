"""Many statements without waiting for each: `executemany` and `send_batch`.

The Sync that ends a pipeline commits, and recovery has to send one. So outside a
transaction the pipeline opens its own, and COMMIT is queued only after the last item.
Statements are unnamed, so nothing goes stale and poolers need no care.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any, TypeVar

import psycopg
import trio
from psycopg.pq.abc import PGresult
from trio.lowlevel import cancel_shielded_checkpoint, disable_ki_protection

from ..._api.batch import Batch
from ..._rows import Result, Row
from .._values import arguments, placeholders, results, sqltext
from .._values.bound import Bound
from .._wire.link import COPYING, FATAL_ERROR, check
from . import loading
from .failures import SUCCEEDED, failure
from .session import PostgresSession
from .statement import Statement
from .user_code import let_ctrl_c_arrive

T = TypeVar("T")

_BYTES_PER_TURN = 65536  # Sent between checkpoints.
_OVERHEAD = 128  # About what a statement costs beyond its values.
_CONTROL = -(2**62)  # In `_pending`: BEGIN or COMMIT.


async def executemany(session: PostgresSession, sql: str, rows: Iterable[Any]) -> Result:
    count, last = 0, None
    returned: list[PGresult] = []
    loaded: list[Row] = []
    unloadable: list[Exception] = []

    def add(result: PGresult) -> None:
        nonlocal count, last
        count += result.command_tuples or 0
        last = result
        if not result.ntuples or unloadable:
            return
        if returned or result.ntuples > loading.ROWS_PER_SLICE:
            returned.append(result)  # Loading it now would hold up other tasks.
            return
        try:  # A result takes far more memory than its few rows.
            loaded.extend(results.all_rows(session.converter.transformer(), result, None, Row))
        except Exception as error:  # COMMIT may have been sent, so see it through.
            unloadable.append(error)

    async def total() -> Result:
        if unloadable:
            raise unloadable[0]
        for summary in await _load_all(session, returned):
            loaded.extend(summary.rows)
        status = (last.command_status or b"").decode() if last else ""
        if status[-1:].isdigit():
            status = f"{status.rpartition(' ')[0]} {count}"
        return Result(count, status, loaded, results.column_names(last) if last else ())

    return await _Pipeline(session, add, "row").run(repeat(sql), rows, total)


async def send_batch(session: PostgresSession, _: str, batch: Batch) -> list[Result]:
    answers: list[PGresult] = []
    items = [
        placeholders.combine(sql, *((args, None) if isinstance(args, tuple) else ((), args)))
        for sql, args in batch
    ]
    return await _Pipeline(session, answers.append, "statement").run(
        [session.render(sql) for sql, _ in items],
        [args for _, args in items],
        lambda: _load_all(session, answers),
    )


async def _load_all(session: PostgresSession, answers: list[PGresult]) -> list[Result]:
    """The work is committed by now, so a cancellation must not make it look undone."""
    transformer, pause, summaries = session.converter.transformer(), cancel_shielded_checkpoint, []
    for number, result in enumerate(answers, 1):
        summaries.append(await loading.load(results.summary, transformer, result, None, Row, pause))
        if not number % loading.ROWS_PER_SLICE:
            await pause()
    return summaries


class _Pipeline:
    def __init__(
        self, session: PostgresSession, on_result: Callable[[PGresult], None], noun: str
    ) -> None:
        self._session = session
        self._link = session.link
        self._pgconn = session.pgconn
        self._on_result = on_result
        self._noun = noun
        self._commits = not session.in_transaction
        self._begun = False
        self._found: Statement | None = None  # The last that came from the cache, which may be off.
        self._parsed: Statement | None = None  # What the server's unnamed statement is now.
        # For each answer to come: the item's index, or the Statement that is being parsed.
        self._pending: deque[int | Statement] = deque()
        self._answered = 0
        self._answering: Statement | None = None
        self._error: psycopg.Error | None = None

    async def run(
        self, texts: Iterable[str], rows: Iterable[Any], conclude: Callable[[], Awaitable[T]]
    ) -> T:
        try:
            await self._send_all(texts, rows)
            await let_ctrl_c_arrive(rows)
            return await self._finish(conclude)
        except BaseException:
            if self._commits and self._begun:
                self._session.transactions.roll_back_everything()
            raise

    @disable_ki_protection  # The rows come from the user's code, which may block.
    def _bind_each(self, texts: Iterable[str], rows: Iterable[Any]) -> Iterator[Bound]:
        transformer = self._session.converter.transformer()
        for index, (sql, args) in enumerate(zip(texts, rows, strict=False)):
            try:
                if type(args) is not tuple and not isinstance(args, Mapping):
                    arguments.check_row(args)
                try:
                    bound = Bound(transformer, sql, args)
                except psycopg.ProgrammingError:
                    if sqltext.highest_parameter(sql, self._session.escapes):
                        arguments.check_row(args)  # For `$1`, a mapping is the wrong kind of row.
                    raise
            except Exception as error:
                self._blame(error, index, sql)
                raise
            yield bound

    async def _send_all(self, texts: Iterable[str], rows: Iterable[Any]) -> None:
        pending, send = self._pending, self._pgconn.send_query_prepared
        key: object = None  # The SQL and the types that can be sent without a new Parse.
        budget, binary = _BYTES_PER_TURN, 0
        for index, bound in enumerate(self._bind_each(texts, rows)):
            sql, values = bound.sql, bound.values
            if bound.containers or key != (sql, bound.types):
                try:
                    parsed = await self._parse(bound)
                except Exception as error:
                    if error is not self._error:
                        self._blame(error, index, sql)
                    raise
                key, binary = (sql, parsed.types), parsed.binary
                budget -= len(parsed.text)
            send(b"", values, bound.formats, binary)
            pending.append(index)
            budget -= _OVERHEAD + sum(map(len, filter(None, values)))
            if budget < 0:
                self._link.note_size(-budget)
                budget = _BYTES_PER_TURN
                await self._exchange()
                if self._error is not None:
                    return

    async def _parse(self, bound: Bound) -> Statement:
        """Make the server's unnamed statement one that takes these arguments."""
        session, found, sql, types = self._session, self._found, bound.sql, bound.types
        same = found is not None and found.sql == sql and len(found.types) == len(types)
        if found is not None and same and sqltext.is_plain_insert(sql):
            # A NULL need not cost a Parse here, where its type cannot sway another argument's.
            previous = zip(found.types, types, bound.args, strict=True)
            types = bound.types = tuple([old if arg is None else new for old, new, arg in previous])
        if found is None or not same or found.types != types:
            found = self._found = session.cache.get(bound, prepare=False)
        elif self._parsed is not None and self._parsed.types == types and not bound.containers:
            return self._parsed
        if session.statements.needs_describing(found, bound):
            if self._begun:  # Earlier items may have made the table, so they go first.
                self._link.sync()
                await self._read_to_sync()
            self._parsed = None
        ready = await session.statements.make_ready(found, bound)
        if self._parsed is None or (self._parsed.sql, self._parsed.types) != (sql, ready.types):
            self._pgconn.enter_pipeline_mode()
            if self._commits and not self._begun:
                self._control(b"BEGIN")
            self._begun, self._parsed = True, ready
            session.effects.note(ready.effects)
            self._pgconn.send_prepare(b"", ready.text, ready.types)
            self._pending.append(ready)
        return self._parsed

    def _control(self, sql: bytes) -> None:
        self._pgconn.send_query_params(sql, None)
        self._pending.append(_CONTROL)

    async def _exchange(self) -> None:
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
                if result.nfields:
                    self._check_rows(result)
                self._on_result(result)
                pgconn.get_result()  # The `None` that ends it, which needs no further input.
                continue
            if isinstance(sent, Statement):
                self._answering = sent
            if self._error is not None:
                continue  # The server skips everything up to the Sync.
            if status == FATAL_ERROR or status in COPYING:
                self._fail(result, sent)

    def _check_rows(self, result: PGresult) -> None:
        self._link.weigh(result)
        if self._answering is not None:
            self._session.statements.check_format(self._answering, result)

    def _fail(self, result: PGresult, sent: int | Statement) -> None:
        self._error = failure(self._session.cache, self._answering, result)
        if sent != _CONTROL and self._answering is not None:
            self._blame(self._error, self._answered, self._answering.sql)
        if result.status in COPYING:
            self._link.hang_up()  # The items after it have already broken the protocol.
            raise self._error

    def _blame(self, error: Exception, index: int, sql: str) -> None:
        error.add_note(f"in {self._noun} {index + 1} (index {index}): {sql[:200]}")

    async def _finish(self, conclude: Callable[[], Awaitable[T]]) -> T:
        async def answer() -> T:
            await self._read_to_sync()
            return await conclude()

        if self._begun:
            await self._link.flush(on_input=self._take_results)
        if not self._begun:
            await trio.lowlevel.checkpoint()
            return await conclude()
        await trio.lowlevel.checkpoint_if_cancelled()
        commits = self._commits and self._error is None
        if commits:
            self._control(b"COMMIT")
        self._link.sync()
        return await self._session.await_outcome(answer, commits=commits, interrupt=True)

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
