"""Making rows from a large result without holding up every other task."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from psycopg.abc import Transformer
from psycopg.pq.abc import PGresult
from trio.lowlevel import checkpoint

from .._values import results

ROWS_PER_SLICE = 250
_SECONDS_PER_TURN = 0.005


async def load(
    how: results.Load,
    transformer: Transformer,
    result: PGresult,
    names: results.Names,
    into: Any,
    pause: Callable[[], Awaitable[None]] = checkpoint,
) -> Any:
    """Return `how(transformer, result, names, into)`, with a `pause` every few milliseconds."""
    count = result.ntuples
    if count <= ROWS_PER_SLICE or how not in (results.all_rows, results.summary):
        return how(transformer, result, names, into)
    names, rows = names or results.column_names(result), []
    turn_ends = time.perf_counter() + _SECONDS_PER_TURN
    for start in range(0, count, ROWS_PER_SLICE):
        stop = min(start + ROWS_PER_SLICE, count)
        rows += results.all_rows(transformer, result, names, into, start, stop)
        if time.perf_counter() > turn_ends:
            await pause()
            turn_ends = time.perf_counter() + _SECONDS_PER_TURN
    return rows if how is results.all_rows else results.summary_of(result, names, rows)
