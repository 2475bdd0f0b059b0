"""`pool.multiplexed`, as the program sees it."""

from typing import Any

from ..._rows import Result, Row
from .._values.placeholders import Params, Query, combine
from .._values.results import summary
from .fetching import Fetching


class Multiplexed(Fetching):
    """Calls that share connections, from `pool.multiplexed`. Each statement commits alone.

    They take one SELECT, INSERT, UPDATE, DELETE, MERGE, WITH, VALUES or TABLE, which must
    leave nothing behind in its session. A cancelled call returns at once, but a statement that
    has been sent runs on for as long as any other caller needs its connection.
    """

    __slots__ = ()

    async def execute(
        self, sql: Query, /, *args: object, params: Params | None = None, prepare: bool = True
    ) -> Result:
        """Run one statement."""
        given: Any = args
        if params is not None or type(sql) is not str:
            sql, given = combine(sql, args, params)
        result: Result = await self._runner.run(sql, given, prepare, summary, Row)
        return result
