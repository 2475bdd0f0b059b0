"""Running one statement: dumping its arguments, finding it in the cache, sending it, reading it.

A statement is *ready* once nothing more must be asked of the server before it is sent. It has
to be *described* first if it is to be prepared, if a list or dict needs the type that the SQL
expects, or if its columns' types decide the result's format.

Invariants:

- A statement that may have run is never sent again. A stale one was refused before it ran.
- A deferred BEGIN goes out before anything else, so an error in describing fails the
  transaction just as an error in running would.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import psycopg
from psycopg.abc import Transformer
from psycopg.pq.abc import PGresult

from ..._client.state import TransactionState
from .._values import arguments, results
from .._values.bound import Bound
from .._values.converter import Converter
from .._values.placeholders import Arguments
from .._wire.link import FATAL_ERROR, HUGE, IDLE, Link
from . import loading
from .cache import StatementCache
from .effects import Effects
from .expected_types import ExpectedTypes
from .failures import SUCCEEDED, failure, was_stale
from .loading import ROWS_PER_SLICE
from .request import PostgresRequest
from .statement import Statement


class Statements:
    def __init__(
        self,
        link: Link,
        converter: Converter,
        cache: StatementCache,
        effects: Effects,
        transactions: TransactionState,
        catch_up: Callable[[], Awaitable[None]],
    ) -> None:
        self.expected_types = ExpectedTypes()
        self.sent_early: Statement | None = None  # For the caller who is about to wake.
        self._link = link
        self._pgconn = link.pgconn
        self._converter = converter
        self._cache = cache
        self._effects = effects
        self._transactions = transactions
        self._catch_up = catch_up

    async def run(self, request: PostgresRequest) -> Any:
        may_retry, link = True, self._link
        transformer: Any
        while True:
            if (statement := self.sent_early) is not None:
                self.sent_early, transformer = None, statement.ready_for
                result = (await link.collect(look_first=True))[-1]
            else:
                if self._effects.settings_stale:
                    await self._catch_up()
                transformer = self._converter.transformer()
                bound = Bound(transformer, request.sql, request.args)
                statement = self._cache.get(bound, request.prepare)
                if bound.containers or statement.ready_for is not transformer:
                    statement = await self.make_ready(statement, bound)
                if self._transactions.begin_deferred:
                    result = await self._run_with_begin(statement, bound)
                else:
                    self.send(statement, bound)
                    result = (await link.collect())[-1]
            if result.status in SUCCEEDED:
                load, names = request.load, statement.column_names
                if result.ntuples <= ROWS_PER_SLICE and statement.name:
                    return load(transformer, result, names, request.into)
                self.check_format(statement, result)
                return await loading.load(load, transformer, result, names, request.into)
            error = failure(self._cache, statement, result)
            if not (may_retry and was_stale(error)) or self._pgconn.transaction_status != IDLE:
                raise error
            may_retry = False

    async def _run_with_begin(self, statement: Statement, bound: Bound) -> PGresult:
        self._transactions.take_deferred_begin()
        self._pgconn.enter_pipeline_mode()
        self._pgconn.send_query_params(b"BEGIN", None)
        self.send(statement, bound)
        self._link.sync()
        begun, *rest = await self._link.collect()
        return begun if begun.status == FATAL_ERROR else rest[-1]

    def send_early(self, request: PostgresRequest) -> None:
        """Send a prepared statement with plain arguments. All else is left to `run`.

        This runs in the task that releases the connection, which is no place for a wait, an
        error, or the user's own dumpers.
        """
        args = request.args
        if type(args) is dict:
            given: Iterable[object] = args.values()
        elif type(args) is tuple:
            given = args
        else:
            return
        try:
            transformer = self._converter.transformer()
            plain = self._converter.plain
            for value in given:
                if type(value) not in plain:
                    return
            bound = Bound(transformer, request.sql, args)
            statement = self._cache.get(bound, request.prepare)
            if statement.ready_for is transformer and not self._effects.settings_stale:
                self.send(statement, bound)
                self.sent_early = statement
        except Exception:  # Nothing was sent. `run` will meet the same error, and raise it.
            return

    def find_ready(self, transformer: Transformer, bound: Bound, prepare: bool) -> Statement | None:
        """Return a statement that is ready, or `None` if the server must be asked first."""
        if self._effects.settings_stale:
            return None
        statement = self._cache.get(bound, prepare)
        if bound.containers or statement.ready_for is not transformer:
            if self.needs_describing(statement, bound):
                return None
            return self._make_ready_now(statement, bound)
        return statement

    async def bind_unnamed(self, sql: str, args: Arguments) -> tuple[Statement, Bound]:
        """Return a statement that is ready, and that leaves nothing behind on the server."""
        bound = Bound(self._converter.transformer(), sql, args)
        statement = self._cache.get(bound, prepare=False)
        return await self.make_ready(statement, bound), bound

    def send(self, statement: Statement, bound: Bound) -> int:
        """Hand a statement to libpq, and return about how many bytes that is."""
        values, formats = bound.values, bound.formats
        if statement.effects:
            self._effects.note(statement.effects)
        if statement.name:
            self._pgconn.send_query_prepared(statement.name, values, formats, statement.binary)
        else:
            self._pgconn.send_query_params(
                statement.text, values, statement.types, formats, statement.binary
            )
        size = len(statement.text)
        for value in values:
            if value:
                size += len(value)
        if size > HUGE:
            self._link.note_size(size)
        return size

    def needs_describing(self, statement: Statement, bound: Bound) -> bool:
        """Whether `make_ready` will talk to the server."""
        containers = bound.containers
        if statement.name or containers:
            types = statement.parameter_types
            if types is None or any(types[at] not in self.expected_types for at in containers):
                return True
        return self._converter.floats_are_rounded and (not statement.name or bool(containers))

    async def make_ready(self, statement: Statement, bound: Bound) -> Statement:
        """Fill in the values of the containers, and return the statement to send."""
        if self.needs_describing(statement, bound):
            containers = bound.containers
            if self._transactions.begin_deferred:
                await self._catch_up()
            if statement.parameter_types is None and (statement.name or containers):
                await self._describe(statement)
                statement = statement.safe_for(bound)
            if containers and (types := statement.parameter_types):
                await self.expected_types.learn(self._link, (types[at] for at in containers))
        statement = self._make_ready_now(statement, bound)
        if self._converter.floats_are_rounded and not statement.name:
            # Only binary is exact. The columns may change at any time, so this is not cached.
            await self._describe(statement := statement.unnamed_copy(statement.types))
            self._choose_format(statement)
        return statement

    def _make_ready_now(self, statement: Statement, bound: Bound) -> Statement:
        """Like `make_ready`, for a statement that needs no describing."""
        if bound.containers:
            statement = self._fill_in(statement, bound)
        if statement.ready_for is not (transformer := self._converter.transformer()):
            if statement.name:
                self._choose_format(statement)
            elif not self._converter.floats_are_rounded:
                statement.choose_format(False, transformer)
        return statement

    def _fill_in(self, statement: Statement, bound: Bound) -> Statement:
        described, types = statement.parameter_types or (), list(statement.types)
        fits, values = bool(statement.name), bound.values
        for at in bound.containers:
            value, expected = bound.args[at], self.expected_types.get(described[at])
            if (
                isinstance(value, list)
                and expected is not None
                and statement.is_compared(at)
                and (wider := arguments.comparison_type(value, expected))
            ):
                values[at] = arguments.dump_array(self._converter.transformer(), value, ",")
                types[at], fits = wider, False
            else:
                values[at] = arguments.dump_container(self._converter, value, expected)
                if at in statement.guesses and not arguments.loses_nothing(value, expected):
                    types[at], fits = 0, False
                else:  # With the type that it was made for, a changed column gets a cast or fails.
                    types[at] = described[at]
        return statement if fits else statement.unnamed(tuple(types))

    def _choose_format(self, statement: Statement) -> None:
        binary = self.suits_binary(statement.column_types, bool(statement.name))
        statement.choose_format(binary, self._converter.transformer())

    def suits_binary(self, columns: Sequence[int], named: bool = False) -> bool:
        adapters, rounded = self._converter.adapters, self._converter.floats_are_rounded
        return (named and results.suits_binary(adapters, columns)) or (
            rounded and results.suits_binary(adapters, columns, for_floats=True)
        )

    def check_format(self, statement: Statement, result: PGresult) -> None:
        """The server does not tell an unnamed statement that DDL has changed its columns."""
        unchecked = statement.binary and not statement.name and result.ntuples
        if unchecked and results.column_types(result) != statement.column_types:
            raise psycopg.DataError(
                "the statement ran, but its columns changed just before, so its result cannot "
                "be read. This can happen only while extra_float_digits is below 1"
            )

    async def _describe(self, statement: Statement) -> None:
        try:
            self._pgconn.enter_pipeline_mode()  # One round trip, and one Sync for a pooler's sake.
            for name in self._cache.take_names_to_close():
                self._pgconn.send_close_prepared(name)
            self._pgconn.send_prepare(statement.name, statement.text, statement.types)
            self._pgconn.send_describe_prepared(statement.name)
            self._link.sync()
            for result in (answers := await self._link.collect()):
                if result.status == FATAL_ERROR:
                    raise failure(self._cache, statement, result)
        except BaseException:
            self._cache.forget(statement)  # It may or may not exist now, so its name is spent.
            raise
        statement.described(answers[-1])
