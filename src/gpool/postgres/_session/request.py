"""A call such as `fetch`, as its caller made it."""

from typing import Any

from ..._client import Request
from ..._rows import Row, check_into
from .._values.placeholders import Arguments, Params, combine
from .._values.results import Load


class PostgresRequest(Request):
    """`load` makes the call's result from the server's answer, with rows of the class `into`."""

    __slots__ = ("args", "into", "load", "prepare")

    def __init__(
        self,
        sql: object,
        args: tuple[object, ...],
        params: Params | None,
        prepare: bool,
        load: Load,
        into: Any = Row,
    ) -> None:
        if into is not Row:
            check_into(into)
        self.args: Arguments
        if params is None and type(sql) is str:
            self.sql, self.args = sql, args
        elif type(params) is dict and type(sql) is str and not args:
            self.sql, self.args = sql, params
        else:
            self.sql, self.args = combine(sql, args, params)
        self.prepare = prepare
        self.load = load
        self.into = into

    def send_early(self, session: Any) -> None:
        session.statements.send_early(self)
