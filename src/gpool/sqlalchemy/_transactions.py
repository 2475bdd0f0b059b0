"""SQLAlchemy's transactions and savepoints, as gpool's on one lease.

Each is a gpool transaction, so gpool's rules for cancellation and for COMMIT apply unchanged.

SQLAlchemy takes a transaction or savepoint for ended once it has called for a commit or a
rollback, even if that call raises, and it never asks again. So here each such call does end it.
Otherwise the next commit would take along work that the program had given up.

A rollback never raises. SQLAlchemy's clean-up is a chain of calls that would stop half-way, with
the lease still out. In a cancelled scope it returns at once and the pool finishes the job, and
trio raises `Cancelled` again at the caller's next checkpoint.
"""

from contextlib import suppress

import psycopg
import trio

import gpool
from gpool import _client
from gpool.postgres import Connection, Transaction
from gpool.postgres._session.begin import read_begin_options
from gpool.postgres._session.session import PostgresSession

Level = _client.Transaction[PostgresSession]


class Transactions:
    """A savepoint goes by SQLAlchemy's name for it, and `None` names the transaction itself."""

    def __init__(self, lease: _client.Lease[PostgresSession], conn: Connection) -> None:
        self.autocommit = False
        self.isolation: str | None = None
        self.read_only: bool | None = None
        self.deferrable: bool | None = None
        self.ends = 0  # A task compares this around a wait, to see if another has ended something.
        self._lease = lease
        self._conn = conn
        self._levels: dict[str | None, Level] = {}  # Outermost first.
        self._begun_in_sql = False

    @property
    def is_busy(self) -> bool:
        return self._lease.in_use

    @property
    def any_open(self) -> bool:
        return bool(self._levels) or self._server_has_its_own()

    def has_savepoint(self, name: str) -> bool:
        return name in self._levels

    def check_not_open(self, setting: str) -> None:
        if self._levels:
            raise psycopg.ProgrammingError(
                f"{setting} cannot change inside a transaction: commit or roll back first"
            )

    async def executor(self) -> Connection | Transaction:
        """Return what runs the next statement, and begin a transaction if one is due."""
        if self._levels:
            return Transaction(self._levels[None])
        return self._conn if self.autocommit else Transaction(await self._begin())

    def statement_ran(self) -> None:
        """Remember a BEGIN in the SQL, of which a lost connection would leave no trace."""
        if not self._levels:
            self._begun_in_sql = self._server_has_its_own()

    async def _begin(self) -> Level:
        lease, ends = self._lease, self.ends
        # gpool has no name for this level, which PostgreSQL treats as READ COMMITTED.
        uncommitted = self.isolation == "READ UNCOMMITTED"
        isolation = None if uncommitted else self.isolation
        if options := read_begin_options(isolation, self.read_only, self.deferrable, None):
            level = await Level.begin(lease, options)
        else:
            level = await self._adopt() or await Level.begin_deferred(lease)
        if self.ends != ends:
            await level.end_block(error := ended_by_another_task())
            raise error
        self._levels[None] = level
        if uncommitted:
            await Transaction(level).execute("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
        return level

    def _server_has_its_own(self) -> bool:
        """Whether the server may have a transaction that no block of gpool's has begun.

        The answer is certain only while nothing is under way on the connection.
        """
        if not self._lease.is_held():
            return self._begun_in_sql
        session = self._lease.session
        return session.in_transaction and not session.transactions.levels

    async def _adopt(self) -> Level | None:
        """Take over a transaction that a BEGIN in the SQL has begun, if there is one."""
        if self._server_has_its_own():
            await self._lease.enter(cancel_dooms=False)  # This waits for any clean-up.
            self._lease.leave()
            if self._server_has_its_own():
                return Level(self._lease, self._lease.session.transactions.open(False))
        return None

    async def savepoint(self, name: str) -> None:
        await self.executor()
        self._levels[name] = await Level.begin(self._lease, None)

    async def commit(self, savepoint: str | None = None) -> None:
        level = self._levels.get(savepoint)
        try:
            if level is None:
                if self._lease.in_use:  # Another task may be about to begin the transaction.
                    self._lease.check_free()
                level = await self._adopt()
            if level is not None:
                await level.commit()
        except BaseException as error:
            await self._undo(level, error)  # noqa: ASYNC102 - raises no Cancelled
            raise
        finally:
            self._forget(level)

    async def roll_back(self, savepoint: str | None = None) -> None:
        self._forget(level := self._levels.get(savepoint))
        await self._undo(level, None)

    async def _undo(self, level: Level | None, cause: BaseException | None) -> None:
        lease = self._lease
        with suppress(trio.Cancelled, gpool.TransactionClosedError):
            if level is None:
                if lease.is_held() and self._server_has_its_own():
                    lease.session.transactions.roll_back_everything()
                    lease.clean_up_soon()
                    await lease.wait_for_cleanup()
            elif cause is None and lease.is_held() and not lease.in_use:
                await level.rollback()
            else:
                # Unlike `rollback`, this needs no turn on the connection. If another task has
                # one, it fails the enclosing levels too, since that task's work is undone unseen.
                await level.end_block(cause or ended_by_another_task())

    def _forget(self, level: Level | None) -> None:
        """Drop a level, and those inside it."""
        self.ends += 1
        self._begun_in_sql = False
        while level in self._levels.values():
            self._levels.popitem()


def ended_by_another_task() -> Exception:
    return gpool.TransactionAbortedError(
        "another task ended this transaction while it was in use: give each task a connection "
        "or session of its own"
    )
