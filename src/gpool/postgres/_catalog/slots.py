"""Replication slots. Everything here works on ordinary and replication links alike."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from psycopg import errors

from ...cdc import LSN, ServerConfigError, SlotInUseError, SlotLostError, SlotStatus
from .._wire.link import Link
from .queries import query, require_logical, require_version

# As JSON, because the view's columns differ between versions.
_FIND = """
SELECT to_jsonb(s), s.database IS NOT DISTINCT FROM current_database(),
  CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END
    - s.restart_lsn
FROM pg_replication_slots s WHERE slot_name = {}
"""


@dataclass(frozen=True)
class ReplicationSlot:
    name: str
    status: SlotStatus
    is_ours: bool  # Logical, and of this database.
    plugin: str | None
    two_phase: bool
    failover: bool
    synced: bool
    """Whether it began as a standby's copy of a failover slot."""
    invalidated: bool

    def check_ours(self) -> None:
        if not self.is_ours:
            self.check_usable()

    def check_usable(self) -> None:
        if problem := self.problem():
            raise problem

    def problem(self) -> Exception | None:
        """Return the reason why gpool cannot read this slot, if there is one."""
        if not self.is_ours:
            return ServerConfigError(
                f"the slot {self.name!r} is physical or belongs to another database; slot names "
                "are shared by the whole cluster, so choose another slot_name"
            )
        if self.invalidated:
            return lost(self.name, "has been invalidated, most likely by max_slot_wal_keep_size")
        if self.plugin != "pgoutput" or self.two_phase:
            kind = "two-phase" if self.two_phase else f"for the plugin {self.plugin!r}"
            return ServerConfigError(
                f"the slot {self.name!r} is {kind}, and gpool needs a plain pgoutput slot: "
                "choose another slot_name, or drop it if nothing else reads it"
            )
        return None


def lost(name: str, how: str = "does not exist") -> SlotLostError:
    return SlotLostError(
        f"the slot {name!r} {how}, so the changes since its position are gone. To start over, "
        "drop what is left of it with drop_slot(), then subscribe with snapshot=True; or, to "
        "begin from now, with create_slot=True and no position"
    )


def in_use(name: str, pid: int | None) -> SlotInUseError:
    return SlotInUseError(
        f"the slot {name!r} is in use by server process {pid or '(unknown)'}. A slot serves one "
        "consumer: stop the other, or give each its own slot_name",
        pid,
    )


async def find(link: Link, name: str) -> ReplicationSlot | None:
    for row, is_ours, retained in await query(link, _FIND, name):
        status = SlotStatus(
            active_pid=row["active_pid"],
            wal_status=row["wal_status"],
            confirmed_lsn=LSN(row["confirmed_flush_lsn"] or 0),
            retained_bytes=max(0, int(retained or 0)),
        )
        invalidated = (
            row["wal_status"] == "lost" or row.get("conflicting") or row.get("invalidation_reason")
        )
        failover, synced = row.get("failover", False), row.get("synced", False)
        return ReplicationSlot(
            name,
            status,
            is_ours,
            row["plugin"],
            row["two_phase"],
            failover,
            synced,
            bool(invalidated),
        )
    return None


@contextmanager
def explaining_limit() -> Iterator[None]:
    try:
        yield
    except errors.ConfigurationLimitExceeded as error:
        raise ServerConfigError(
            "the server has no free replication slot (a load needs a second one while it runs): "
            "drop an unused one, or raise max_replication_slots"
        ) from error


async def create(link: Link, name: str, *, failover: bool) -> None:
    await require_logical(link)
    if failover:
        require_version(link, 17, "failover=True")
    extra = ", failover => true" if failover else ""
    with explaining_limit(), suppress(errors.DuplicateObject):
        await query(
            link, f"SELECT pg_create_logical_replication_slot({{}}, 'pgoutput'{extra})", name
        )


async def drop(link: Link, name: str) -> None:
    if (slot := await find(link, name)) is None:
        return
    slot.check_ours()
    try:
        with suppress(errors.UndefinedObject):
            await query(link, "SELECT pg_drop_replication_slot({})", name)
    except errors.ObjectInUse:
        raise in_use(name, slot.status.active_pid) from None


async def evict(link: Link, name: str) -> None:
    """End the session that has this temporary slot, if there is one, and so drop the slot."""
    if (slot := await find(link, name)) is not None and slot.is_ours:
        pid = slot.status.active_pid
        with suppress(errors.InsufficientPrivilege):
            await query(link, "SELECT pg_terminate_backend({}, 5000)", str(pid or 0))
        if await find(link, name):
            raise in_use(name, pid)


async def advance(link: Link, name: str, lsn: int) -> int:
    """Return where the slot then is. On a standby, that may be short of `lsn`."""
    sql = "SELECT end_lsn FROM pg_replication_slot_advance({}, {})"
    [(reached,)] = await query(link, sql, name, str(LSN(lsn)))
    return int(LSN(reached))
