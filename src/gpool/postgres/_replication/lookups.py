"""Fills a stream's `Facts` from the catalog.

This never uses the link that streams. The server would keep the answers in that session's
caches, and decode old changes as if they had been made today.
"""

from collections.abc import Collection

import trio

from ..._util.observers import Observers
from ...cdc import LSN
from .._catalog import tables, unlocked
from .._catalog.queries import query
from .._pgoutput.facts import Described, Facts
from .._source.connection import ordinary_link
from .._source.options import Config
from .._wire.link import Link

_TIMEOUT = 10.0
_NOW = """
SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END
"""


class Lookups:
    def __init__(self, config: Config, observers: Observers) -> None:
        self.facts = Facts()
        self._config = config
        self._observers = observers

    async def read(self, link: Link, only: Collection[int] | None = None) -> None:
        """Learn of the tables with these OIDs, or of all that are published."""
        [(now,)] = await query(link, _NOW)
        for table in await unlocked.describe(link, self._config.publication, only):
            self.facts.learn(table.oid, table.subject.columns, table.key_is_partial, LSN(now))

    async def answer(self, table: Described, commit_lsn: int) -> None:
        """Look up a table that the stream has met. A failure here does not stop the stream."""
        try:
            with trio.fail_after(_TIMEOUT):
                async with ordinary_link(self._config.control) as link:
                    await self.read(link, [table.oid])
                    if types := self.facts.unknown_types(table):
                        self.facts.learn_types(await tables.type_names(link, types))
        except Exception as error:  # It can be anything, since connecting runs the user's hook.
            if self.facts.lacks(table):
                message = (
                    f"cannot look up the table with OID {table.oid}, so its events may lack "
                    f"primary_key and type names: {error!r}"
                )
                self._observers.warn(RuntimeWarning(message))
        self.facts.make_do(table, commit_lsn)
