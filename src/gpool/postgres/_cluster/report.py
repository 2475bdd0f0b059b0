"""What a server says about itself: who it is, its role, and how far its log has come.

Nothing here needs a privilege. Without `pg_read_all_stats`, though, a standby's timeline
comes from its control file alone, which learns of a new one only minutes later.

Every number travels as an integer. The query also runs under a pool's own settings, and
`extra_float_digits` would change how a float prints.
"""

from dataclasses import dataclass
from typing import NamedTuple

import psycopg
import trio

from ..._api.errors import InvalidConfigError
from .._sql.oneshot import fetch
from .._wire.link import Link

# The server may be promoted while this runs, so its role is read just once.
_QUERY = """
WITH role AS MATERIALIZED (SELECT pg_catalog.pg_is_in_recovery() AS standby)
SELECT
    (pg_catalog.pg_control_system()).system_identifier,
    pg_catalog.current_database(),
    (extract(epoch FROM pg_catalog.pg_postmaster_start_time()) * 1000000)::int8,
    standby,
    CASE WHEN standby THEN pg_catalog.pg_last_wal_replay_lsn()
        ELSE pg_catalog.pg_current_wal_flush_lsn() END - '0/0',
    CASE WHEN standby THEN pg_catalog.pg_last_wal_replay_lsn()
        ELSE pg_catalog.pg_current_wal_insert_lsn() END - '0/0',
    CASE WHEN standby THEN greatest(
            (SELECT received_tli FROM pg_catalog.pg_stat_wal_receiver),
            (pg_catalog.pg_control_checkpoint()).timeline_id,
            (pg_catalog.pg_control_recovery()).min_recovery_end_timeline)
        ELSE ('x' || left(pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()), 8))
            ::bit(32)::int END,
    pg_catalog.pg_has_role('pg_read_all_stats', 'USAGE'),
    (extract(epoch FROM CASE WHEN standby THEN pg_catalog.pg_last_xact_replay_timestamp()
        ELSE pg_catalog.clock_timestamp() END) * 1000000)::int8,
    pg_catalog.current_setting('synchronous_standby_names') <> '',
    pg_catalog.pg_backend_pid(),
    max_data_alignment, wal_block_size, bytes_per_wal_segment
FROM role, pg_catalog.pg_control_init()
"""
_IS_AURORA = "SELECT pg_catalog.to_regprocedure('aurora_version()') IS NOT NULL"


class UnsupportedServerError(InvalidConfigError):
    """The server cannot say how far its log has come, and all routing rests on that."""

    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}. A cluster needs PostgreSQL's streaming replication. On Amazon Aurora, "
            "whose readers report no replay position, open one pool for the writer endpoint "
            "and one for the reader endpoint"
        )


class Identity(NamedTuple):
    """What a primary has in common with all its standbys, and with no other server."""

    system: int
    database: str

    def __str__(self) -> str:
        return f"database {self.database!r} of system {self.system}"


class Layout(NamedTuple):
    """The sizes, in bytes, by which the log is laid out."""

    alignment: int
    page: int
    segment: int

    def end_of_record(self, lsn: int) -> int:
        """Return the place at which replay has covered all that lies before `lsn`.

        When a record ends with its page, the insert LSN points behind the next page's header,
        while replay stays at the boundary. No record ends just behind a header, so stepping
        back over one skips nothing.
        """
        fields = 36 if lsn % self.segment < self.page else 20  # A segment's first is longer.
        header = fields + -fields % self.alignment
        return lsn - header if lsn % self.page == header else lsn


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    asked_at: float
    """On trio's clock. The server had come at least this far by then, or came just after."""
    answered_at: float
    identity: Identity
    started: int
    """When the server started, which tells it from the others and from its former self."""
    standby: bool
    position: int
    """What a standby has replayed, or what a primary has flushed and so can send."""
    end: int
    """The same, but with what a primary has yet to flush."""
    timeline: int
    sees_timeline: bool
    """Whether a standby's `timeline` is up to date, and not merely a lower bound."""
    clock: float | None
    """By the primary's clock: the present or, on a standby, the last commit that it replayed."""
    synchronous: bool
    """Whether a commit may wait for a standby, unseen by readers though it is in the log."""
    behind_pooler: bool
    layout: Layout

    def is_same_run(self, earlier: "Report") -> bool:
        """Whether the server has run without a break since `earlier`, promoted or not.

        After a crash a standby takes connections before it has replayed all that it once had.
        """
        same = (self.identity, self.started) == (earlier.identity, earlier.started)
        return same and (not self.standby or self.position >= earlier.position)


async def refuse_aurora(link: Link) -> None:
    if await fetch(link, _IS_AURORA) == [(True,)]:
        raise UnsupportedServerError("this server is Amazon Aurora")


async def ask(link: Link) -> Report:
    asked_at = trio.current_time()
    try:
        [row] = await fetch(link, _QUERY)
    except psycopg.errors.FeatureNotSupported as error:
        if "aurora" in str(error).lower():
            raise UnsupportedServerError(str(error.diag.message_primary)) from error
        raise
    system, database, started, standby, position, end, timeline, sees, clock, *rest = row
    synchronous, pid, *sizes = rest
    if position is None:
        raise UnsupportedServerError("this standby reports no replay position")
    layout = Layout(*sizes)
    return Report(
        asked_at=asked_at,
        answered_at=trio.current_time(),
        identity=Identity(system, database),
        started=started,
        standby=standby,
        position=int(position),
        end=layout.end_of_record(int(end)),
        timeline=timeline,
        sees_timeline=sees,
        clock=None if clock is None else clock / 1e6,
        synchronous=synchronous,
        behind_pooler=pid != link.backend_pid,
        layout=layout,
    )
