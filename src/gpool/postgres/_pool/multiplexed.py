"""`pool.multiplexed`, as the program sees it."""

from ..._rows import Result
from .._session.request import PostgresRequest
from .._values.placeholders import Params, Query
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
        result: Result = await self._runner.run(
            PostgresRequest(sql, args, params, prepare, summary)
        )
        return result
