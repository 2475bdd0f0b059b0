"""The calls that return one statement's rows."""

from collections.abc import Awaitable
from typing import Any, Protocol, TypeVar, overload

from ..._rows import Row, check_into
from .._values.placeholders import Params, Query, combine
from .._values.results import all_rows, first_row, first_value

T = TypeVar("T")


class RunsStatements(Protocol):
    def run(self, sql: object, *args: Any) -> Awaitable[Any]: ...


class Fetching:
    """Arguments go by position for `$1`, or as `params` for `$name`."""

    __slots__ = ("_runner",)

    def __init__(self, runner: RunsStatements) -> None:
        self._runner = runner

    @overload
    async def fetch(
        self, sql: Query, /, *args: object, params: Params | None = None, prepare: bool = True
    ) -> list[Row]: ...
    @overload
    async def fetch(
        self,
        sql: Query,
        /,
        *args: object,
        params: Params | None = None,
        into: type[T],
        prepare: bool = True,
    ) -> list[T]: ...
    async def fetch(
        self,
        sql: Query,
        /,
        *args: Any,
        params: Params | None = None,
        into: Any = Row,
        prepare: bool = True,
    ) -> Any:
        """Return all rows, as `Row`s or as `into`: `tuple`, `dict`, or a class built by name."""
        if into is not Row:
            check_into(into)
        given: Any = args
        if params is not None or type(sql) is not str:
            sql, given = combine(sql, args, params)
        return await self._runner.run(sql, given, prepare, all_rows, into)

    @overload
    async def fetchrow(
        self, sql: Query, /, *args: object, params: Params | None = None, prepare: bool = True
    ) -> Row | None: ...
    @overload
    async def fetchrow(
        self,
        sql: Query,
        /,
        *args: object,
        params: Params | None = None,
        into: type[T],
        prepare: bool = True,
    ) -> T | None: ...
    async def fetchrow(
        self,
        sql: Query,
        /,
        *args: Any,
        params: Params | None = None,
        into: Any = Row,
        prepare: bool = True,
    ) -> Any:
        """Return the first row, or `None`."""
        if into is not Row:
            check_into(into)
        given: Any = args
        if params is not None or type(sql) is not str:
            sql, given = combine(sql, args, params)
        return await self._runner.run(sql, given, prepare, first_row, into)

    async def fetchval(
        self, sql: Query, /, *args: object, params: Params | None = None, prepare: bool = True
    ) -> Any:
        """Return the first value of the first row, or `None`."""
        given: Any = args
        if params is not None or type(sql) is not str:
            sql, given = combine(sql, args, params)
        return await self._runner.run(sql, given, prepare, first_value, None)
