"""The calls that return one statement's rows."""

from collections.abc import Awaitable
from typing import Any, Protocol, TypeVar, overload

from ..._rows import Row
from .._session.request import PostgresRequest
from .._values.placeholders import Params, Query
from .._values.results import all_rows, first_row, first_value

T = TypeVar("T")


class RunsStatements(Protocol):
    def run(self, request: PostgresRequest, /) -> Awaitable[Any]: ...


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
        return await self._runner.run(PostgresRequest(sql, args, params, prepare, all_rows, into))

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
        return await self._runner.run(PostgresRequest(sql, args, params, prepare, first_row, into))

    async def fetchval(
        self, sql: Query, /, *args: object, params: Params | None = None, prepare: bool = True
    ) -> Any:
        """Return the first value of the first row, or `None`."""
        return await self._runner.run(PostgresRequest(sql, args, params, prepare, first_value))
