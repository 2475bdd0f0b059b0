"""What a statement's error says about its connection, or about the whole pool."""

import psycopg

from ..._errors import ConnectionReleasedError
from ..._pooling.core import Core
from ..._pooling.slot import Slot
from .session import Session


def gone(core: Core[Session], slot: Slot[Session]) -> Exception:
    if slot.fate == "pool closed":
        return core.closed_error()
    return ConnectionReleasedError("the connection has been released: acquire another")


def explain(core: Core[Session], slot: Slot[Session], error: BaseException) -> None:
    """Act on an error that is on its way to the caller, or raise its real cause instead."""
    if slot.fate is not None and isinstance(error, psycopg.OperationalError):
        raise gone(core, slot) from error
    if isinstance(error, psycopg.errors.ReadOnlySqlTransaction) and _is_demoted(slot):
        core.stock.evict()


def _is_demoted(slot: Slot[Session]) -> bool:
    """Whether libpq would now refuse this server. A read-only transaction does not count."""
    if slot.evicted or slot.conn.link.broken:
        return False
    pgconn = slot.conn.pgconn
    wanted = next(option.val for option in pgconn.info if option.keyword == b"target_session_attrs")
    standby = pgconn.parameter_status(b"in_hot_standby") == b"on"
    read_only = pgconn.parameter_status(b"default_transaction_read_only") == b"on"
    return (wanted == b"read-write" and (standby or read_only)) or (
        wanted == b"primary" and standby
    )
