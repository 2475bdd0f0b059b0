"""One backend's state, which outlasts each lease of it."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import psycopg
import trio
from psycopg.adapt import AdaptersMap

from ..._notification import Notification
from .._sql.adapters import Converter
from .._wire.link import IDLE, Link, check
from . import sqltext
from .cache import Epoch, Statement, StatementCache
from .options import PostgresConfig

if TYPE_CHECKING:
    from psycopg.pq.abc import PGresult

    from .containers import Expectation

_DROPS_STATEMENTS = (b"DISCARD ALL", b"DEALLOCATE")


class Session:
    def __init__(
        self, link: Link, config: PostgresConfig, adapters: AdaptersMap, epoch: Epoch
    ) -> None:
        self.link = link
        self.pgconn = link.pgconn
        self.cleanup_timeout = config.cleanup_timeout
        self.converter = Converter(link.pgconn, adapters)
        self.statements = StatementCache(
            config.statement_cache_capacity, config.description_cache_capacity, epoch
        )
        self.expectations: dict[int, Expectation] = {}
        self.listened = False
        self.sent_early: Statement | None = None  # For the caller who is about to wake.
        self.begin_owed = False  # A transaction is open, and its BEGIN has yet to be sent.
        # False while a cancel would harm more than what is running: a SAVEPOINT's transaction.
        self.interruptible = True
        self.owed: list[Callable[[], None]] = []  # Sent in order, before anything else.
        self._names = 0

    @property
    def in_transaction(self) -> bool:
        return self.pgconn.transaction_status != IDLE or self.begin_owed

    @property
    def needs_recovery(self) -> bool:
        return bool(self.owed) or self.link.busy

    def new_name(self) -> bytes:
        """Return a name for a savepoint or a cursor."""
        self._names += 1
        return b"gpool_%d" % self._names

    def owe(self, sql: bytes) -> None:
        self.owed.append(partial(self.pgconn.send_query, sql))

    def owe_rollback(self) -> None:
        self.begin_owed = False
        self.owed[:] = [self._send_rollback]  # It settles all other debts too.

    def _send_rollback(self) -> None:
        if self.in_transaction:
            self.pgconn.send_query(b"ROLLBACK")

    async def begin_if_owed(self) -> None:
        if self.begin_owed:
            await trio.lowlevel.checkpoint_if_cancelled()
            self.begin_owed = self.interruptible = False
            await self.link.execute(b"BEGIN")
            self.interruptible = True

    async def recover(self) -> None:
        """Stop what was abandoned, then send what is owed."""
        link = self.link
        if link.busy:
            await (link.interrupt() if self.interruptible else link.drain())
        self.interruptible = True
        while self.owed:
            self.owed.pop(0)()
            # An error here leaves the transaction failed, which its COMMIT will report.
            await link.collect()
        if link.broken:
            raise psycopg.OperationalError("the connection is closed")

    async def run_script(self, sql: bytes) -> "PGresult":
        """Run a simple query, and return its last result."""
        self.pgconn.send_query(sql)
        results = await self.link.collect()
        if any((result.command_status or b"").startswith(_DROPS_STATEMENTS) for result in results):
            self.statements.clear()
        return check(results)[-1]

    def next_notification(self) -> Notification | None:
        if (found := self.pgconn.notifies()) is None:
            return None
        return Notification(found.relname.decode(), found.extra.decode(), found.be_pid)

    async def unlisten_all(self) -> None:
        await self.link.execute(b"UNLISTEN *")
        while self.pgconn.notifies():
            pass
        self.listened = False

    def encode(self, sql: str) -> bytes:
        """Encode the user's SQL for a simple query."""
        self.listened = self.listened or sqltext.may_listen(sql)
        return sqltext.encode(sql)
