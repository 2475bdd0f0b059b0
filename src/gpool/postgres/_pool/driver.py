"""PostgreSQL's side of the vendor-neutral pool."""

from functools import partial

import psycopg
from psycopg.pq.abc import PGresult

from ..._instrument import Notice
from ..._pooling.core import Core
from ..._pooling.slot import Slot
from .._sql.adapters import new_template
from .._wire.connect import ConnectError
from .._wire.link import IDLE, Link
from .cache import Epoch
from .connection import NewConnection
from .options import PostgresConfig
from .session import Session


class PostgresDriver:
    core: Core[Session]  # Set before the first connect.

    def __init__(self, config: PostgresConfig) -> None:
        self._config = config
        self._adapters = new_template()
        self._epoch = Epoch()

    async def connect(self) -> Session:
        return await self._config.connector.connect(self._set_up)

    async def _set_up(self, link: Link) -> Session:
        session = Session(link, self._config, self._adapters, self._epoch)
        if self.core.instruments.installed:
            link.on_notice = partial(self._notice, link.backend_pid)
        if self._config.after_connect is not None:
            conn = NewConnection(self.core, Slot(session, link.backend_pid, 0, 0))
            try:
                await self._config.after_connect(conn)
            finally:
                conn.release()
            if link.broken:
                raise ConnectError("the connection was lost or discarded during after_connect")
            await self.recover(session)
            await self.clean(session)
        return session

    def _notice(self, backend_pid: int, result: PGresult) -> None:
        notice = psycopg.errors.Diagnostic(result)
        self.core.instruments.tell(
            "notice",
            Notice,
            None,
            backend_pid=backend_pid,
            severity=notice.severity_nonlocalized or "",
            sqlstate=notice.sqlstate or "",
            message=notice.message_primary or "",
        )

    def backend_pid(self, session: Session) -> int:
        return session.link.backend_pid

    def is_alive(self, session: Session) -> bool:
        # A notification on an idle connection was meant for an earlier lease.
        return session.link.poll_idle() and session.pgconn.notifies() is None

    def is_clean(self, session: Session) -> bool:
        pgconn = session.pgconn
        if pgconn.transaction_status != IDLE or session.listened or session.owed:
            return False
        session.listened = pgconn.notifies() is not None
        return not (session.listened or pgconn.pipeline_status or self._config.reset_query) and (
            pgconn.parameter_status(b"client_encoding") == b"UTF8"
        )

    async def recover(self, session: Session) -> None:
        await session.recover()

    async def clean(self, session: Session) -> None:
        if session.in_transaction:
            await session.link.execute(b"ROLLBACK")
        session.statements.leave_transaction(nested=False)
        if session.listened:
            await session.unlisten_all()
        if session.pgconn.parameter_status(b"client_encoding") != b"UTF8":
            await session.link.execute(b"SET client_encoding = 'UTF8'")

    async def reset(self, session: Session) -> None:
        if self._config.reset_query is not None:
            await session.run_script(self._config.reset_query)
            if session.in_transaction:
                raise psycopg.ProgrammingError("reset_query left a transaction open")

    async def ping(self, session: Session) -> None:
        await session.link.execute(b"")

    async def aclose(self, session: Session) -> None:
        await session.link.aclose()

    def close(self, session: Session) -> None:
        session.link.close()
