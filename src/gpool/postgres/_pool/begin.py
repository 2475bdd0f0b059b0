"""A transaction's options, and the statements that open and close it."""

from dataclasses import dataclass, field
from typing import Literal, get_args

import trio

from ... import _options
from ..._errors import InvalidConfigError, TransactionAbortedError
from .._wire.link import check
from .options import check_settings
from .outcome import await_outcome
from .session import Session

Isolation = Literal["read committed", "repeatable read", "serializable"]


@dataclass(frozen=True, slots=True)
class Begin:
    modes: bytes = b""
    settings: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(isolation: object, read_only: object, deferrable: object, settings: object) -> "Begin":
        if isolation is read_only is deferrable is settings is None:
            return PLAIN
        modes = ""
        if isolation is not None:
            level = " ".join(str(isolation).lower().replace("_", " ").split())
            _options.reject_unknown([level], get_args(Isolation), "isolation")
            modes += f" ISOLATION LEVEL {level.upper()}"
        if read_only is not None:
            modes += " READ ONLY" if _options.flag("read_only", read_only) else " READ WRITE"
        if deferrable is not None:
            modes += " DEFERRABLE" if _options.flag("deferrable", deferrable) else " NOT DEFERRABLE"
        return Begin(modes.encode(), {} if settings is None else check_settings(settings))

    def statement(self, savepoint: bytes | None) -> bytes:
        if savepoint is None:
            return b"BEGIN" + self.modes
        if self.modes:
            raise InvalidConfigError(
                "isolation, read_only and deferrable belong on the outermost transaction, "
                "and this one is a savepoint"
            )
        return b"SAVEPOINT " + savepoint

    async def send(self, session: Session, statement: bytes) -> None:
        pgconn = session.pgconn
        session.interruptible = False
        if self.settings:
            pgconn.enter_pipeline_mode()
            pgconn.send_query_params(statement, None)
            for name, value in self.settings.items():
                set_local = b"SELECT pg_catalog.set_config($1, $2, true)"
                pgconn.send_query_params(set_local, [name.encode(), value.encode()])
            session.link.sync()
        else:
            pgconn.send_query(statement)
        results = await session.link.collect()
        session.interruptible = True
        check(results)


PLAIN = Begin()


async def commit(session: Session, savepoint: bytes | None) -> None:
    async def answer() -> bytes | None:
        return check(await session.link.collect())[0].command_status

    if session.begin_owed:  # The server has heard nothing of this transaction.
        session.begin_owed = False
        return await trio.lowlevel.cancel_shielded_checkpoint()
    session.pgconn.send_query(b"COMMIT" if savepoint is None else b"RELEASE " + savepoint)
    tag = await await_outcome(session, answer, commits=savepoint is None, interrupt=False)
    if tag == b"ROLLBACK":
        raise TransactionAbortedError("the server answered COMMIT with ROLLBACK")


def owe_rollback(session: Session, savepoint: bytes | None) -> None:
    if savepoint is None:
        session.owe_rollback()
    else:
        session.owe(b"ROLLBACK TO %s; RELEASE %s" % (savepoint, savepoint))
