"""Running one statement: dumping its arguments, finding it in the cache, sending it, reading it.

A statement is *ready* once nothing more must be asked of the server before it is sent. It has
to be *described* first if it is to be prepared, if a list or dict needs the type that the SQL
expects, or if its columns' types decide the result's format.

Invariants:

- A statement that may have run is never sent again. A stale one was refused before it ran.
- A deferred BEGIN goes out before anything else, so an error in describing fails the
  transaction just as an error in running would.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import psycopg
from psycopg.abc import Transformer
from psycopg.pq.abc import PGresult

from ..._client.state import TransactionState
from .._values import arguments, placeholders, results, sqltext
from .._values.arguments import AUTO, Values
from .._values.converter import Converter
from .._wire.link import FATAL_ERROR, HUGE, IDLE, Link
from . import loading
from .cache import Statement, StatementCache
from .effects import Effects
from .expected_types import ExpectedTypes
from .failures import SUCCEEDED, failure, was_stale
from .loading import ROWS_PER_SLICE

Bound = tuple[Statement, Values, Any]  # The last is the values' formats.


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

    async def run(self, sql: str, args: Any, prepare: bool, how: results.Load, into: Any) -> Any:
        """The fast path. It repeats parts of `bind`, which saves a coroutine in every call."""
        may_retry, link = True, self._link
        transformer: Any
        while True:
            if (statement := self.sent_early) is not None:
                self.sent_early, transformer = None, statement.ready_for
                result = (await link.collect(look_first=True))[-1]
            else:
                if self._effects.settings_stale:
                    await self._catch_up()
                text, given = (
                    (sql, args) if type(args) is tuple else placeholders.by_position(sql, args)
                )
                transformer = self._converter.transformer()
                values, types, formats, containers = arguments.dump(transformer, given)
                statement = self._cache.get(text, types, prepare)
                if containers or statement.ready_for is not transformer:
                    statement = await self.make_ready(statement, given, values, containers)
                if self._transactions.begin_deferred:
                    result = await self._run_with_begin(statement, values, formats)
                else:
                    self.send(statement, values, formats)
                    result = (await link.collect())[-1]
            if result.status in SUCCEEDED:
                if result.ntuples <= ROWS_PER_SLICE and statement.name:
                    return how(transformer, result, statement.column_names, into)
                self.check_format(statement, result)
                return await loading.load(how, transformer, result, statement.column_names, into)
            error = failure(self._cache, statement, result)
            if not (may_retry and was_stale(error)) or self._pgconn.transaction_status != IDLE:
                raise error
            may_retry = False

    async def _run_with_begin(self, statement: Statement, values: Values, formats: Any) -> PGresult:
        self._transactions.take_deferred_begin()
        self._pgconn.enter_pipeline_mode()
        self._pgconn.send_query_params(b"BEGIN", None)
        self.send(statement, values, formats)
        self._link.sync()
        begun, *rest = await self._link.collect()
        return begun if begun.status == FATAL_ERROR else rest[-1]

    def send_early(self, sql: str, call: tuple[Any, ...]) -> None:
        """Send a prepared statement with plain arguments. All else is left to `run`.

        `call` holds the rest of `run`'s arguments. This runs in the task that releases the
        connection, which is no place for a wait, an error, or the user's own dumpers.
        """
        args, prepare, _, _ = call
        try:
            if type(args) is not tuple:
                if type(args) is not dict:
                    return
                sql, args = placeholders.by_position(sql, args)
            transformer = self._converter.transformer()
            if self._converter.plain.issuperset(map(type, args)):
                values = transformer.dump_sequence(args, AUTO)
                statement = self._cache.get(sql, transformer.types or (), prepare)
                if statement.ready_for is transformer and not self._effects.settings_stale:
                    self.send(statement, values, transformer.formats)  # type: ignore[arg-type]
                    self.sent_early = statement
        except Exception:  # Nothing was sent. `run` will meet the same error, and raise it.
            return

    def bind_now(
        self, transformer: Transformer, sql: str, args: Any, prepare: bool
    ) -> Bound | None:
        """Return a statement that is ready, or `None` if the server must be asked first."""
        if self._effects.settings_stale:
            return None
        if type(args) is not tuple:
            sql, args = placeholders.by_position(sql, args)
        values, types, formats, containers = arguments.dump(transformer, args)
        statement = self._cache.get(sql, types, prepare)
        if containers or statement.ready_for is not transformer:
            if self.needs_describing(statement, containers):
                return None
            statement = self.make_ready_now(statement, args, values, containers)
        return statement, values, formats

    async def bind(self, sql: str, args: Any) -> Bound:
        """Return an unnamed statement that is ready, with its values and their formats."""
        if type(args) is not tuple:
            sql, args = placeholders.by_position(sql, args)
        values, types, formats, containers = arguments.dump(self._converter.transformer(), args)
        statement = self._cache.get(sql, types, prepare=False)
        return await self.make_ready(statement, args, values, containers), values, formats

    def send(self, statement: Statement, values: Values, formats: Any) -> int:
        """Hand a statement to libpq, and return about how many bytes that is."""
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

    def needs_describing(self, statement: Statement, containers: Sequence[int]) -> bool:
        """Whether `make_ready` will talk to the server."""
        if statement.name or containers:
            types = statement.parameter_types
            if types is None or any(types[at] not in self.expected_types for at in containers):
                return True
        return self._converter.floats_are_rounded and (not statement.name or bool(containers))

    async def make_ready(
        self, statement: Statement, args: Sequence[Any], values: Values, containers: Sequence[int]
    ) -> Statement:
        """Fill in the containers among `values`, and return the statement to send."""
        if self.needs_describing(statement, containers):
            if self._transactions.begin_deferred:
                await self._catch_up()
            if statement.parameter_types is None and (statement.name or containers):
                await self._describe(statement)
            if containers and (types := statement.parameter_types):
                await self.expected_types.learn(self._link, (types[at] for at in containers))
        statement = self.make_ready_now(statement, args, values, containers)
        if self._converter.floats_are_rounded and not statement.name:
            # Only binary is exact. The columns may change at any time, so this is not cached.
            await self._describe(statement := statement.unnamed_copy(statement.types))
            self._choose_format(statement)
        return statement

    def make_ready_now(
        self, statement: Statement, args: Sequence[Any], values: Values, containers: Sequence[int]
    ) -> Statement:
        """Like `make_ready`, for a statement that needs no describing."""
        if containers:
            statement = self._fill_in(statement, args, values, containers)
        if statement.ready_for is not (transformer := self._converter.transformer()):
            if statement.name:
                self._choose_format(statement)
            elif not self._converter.floats_are_rounded:
                statement.choose_format(False, transformer)
        return statement

    def _fill_in(
        self, statement: Statement, args: Sequence[Any], values: Values, containers: Sequence[int]
    ) -> Statement:
        described, types = statement.parameter_types or (), list(statement.types)
        fits = bool(statement.name)
        for at in containers:
            value, expected = args[at], self.expected_types.get(described[at])
            if (
                isinstance(value, list)
                and expected is not None
                and at in sqltext.compared_parameters(statement.sql)
                and (wider := arguments.comparison_type(value, expected))
            ):
                values[at] = arguments.dump_array(self._converter.transformer(), value, ",")
                types[at], fits = wider, False
            else:
                values[at] = arguments.dump_container(self._converter, value, expected)
                # Declaring the type that it was made for turns a changed column into an error.
                types[at] = described[at]
        return statement if fits else statement.unnamed_copy(tuple(types))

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
