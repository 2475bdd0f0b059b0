"""One run of `START_REPLICATION`: frames come in, and status reports go out.

A *frame* is one message of the replication protocol. A *status report* tells the server how
far the consumer has got, which lets the slot move on, and shows that the client is alive.

Invariants:

- Only the pump's task waits on the link. A report is a sync write of a few bytes, so a timer
  can make one while that task waits for a slow consumer.
- The only position ever confirmed is the one that the `AckTracker` gives.
"""

import math
import struct
import time
from contextlib import suppress
from typing import NoReturn

import psycopg
import trio
from psycopg import errors, pq
from psycopg.pq.abc import PGresult

from ..._util.fork import ForkGuard
from ...cdc import LSN, DecodeError
from ...cdc._acks import AckTracker
from .._catalog import publications, slots
from .._catalog.queries import query
from .._pgoutput.sequencer import EPOCH, Sequencer
from .._source.connection import ReplicationConnection
from .._source.options import Config
from .._sql.names import quote
from .._wire.link import check

_status_report = struct.Struct("!cQQQq?").pack

# After a read of this many bytes there is probably more, and looking costs less than waiting.
_LARGE_READ = 4096
# Waiting is also what gives other tasks their turn, so only this many waits in a row are skipped.
_EAGER_READS = 16
# See `wait_for_input`. Both are seconds.
_BACKLOG_AGE, _BACKLOG_PAUSE = 0.05, 0.001


class ReplicationLink:
    def __init__(
        self,
        connection: ReplicationConnection,
        config: Config,
        sequencer: Sequencer,
        acks: AckTracker,
        fork_guard: ForkGuard,
    ) -> None:
        self.confirmed = 0
        self.report_interval = min(config.standby_interval, connection.sender_timeout / 3)
        self._connection = connection
        self._link = connection.link
        self._config = config
        self._sequencer = sequencer
        self._acks = acks
        self._fork_guard = fork_guard
        self._silent_ticks: int | None = None  # `None` unless the pump is waiting for input.
        self._drop_reason: str | None = None
        self._publication_missing = False
        self._bytes_since_read = 0
        self._eager_reads_left = 0

    async def start(self, at: int) -> None:
        config, lsn = self._config, LSN(at)
        # This is a list of identifiers inside a literal, in a grammar without backslash escapes.
        names = quote(config.publication).replace("'", "''")
        command = (
            f"START_REPLICATION SLOT {quote(config.slot)} LOGICAL {lsn} "
            f"(proto_version '1', publication_names '{names}', messages 'true')"
        )
        self._link.on_notice = self._notice
        with self._connection.expecting_answers():
            try:
                if encoding := self._connection.raw_encoding:
                    await query(self._link, "SET client_encoding = {}", encoding)
                await self._link.execute(command.encode(self._connection.codec))
            except errors.ObjectInUse:
                raise slots.in_use(config.slot, None) from None
            except (errors.UndefinedObject, errors.ObjectNotInPrerequisiteState) as error:
                raise slots.lost(config.slot, "was dropped or invalidated") from error

    def _notice(self, notice: PGresult) -> None:
        # From 18 the server skips changes that it has no publication for, and only warns.
        if notice.error_field(pq.DiagnosticField.SOURCE_FUNCTION) == b"LoadPublications":
            self._publication_missing = True

    def receive(self, max_events: int, max_bytes: int) -> int:
        """Give the sequencer the frames that have arrived, until it pauses or a limit is reached.

        Returns 0 if no whole frame is left, -1 if the stream is over, and otherwise more than 0.
        """
        if self._fork_guard.forked:  # Reading would take frames away from the parent.
            self._fork_guard.check()
        if self._drop_reason:
            raise psycopg.OperationalError(self._drop_reason)
        sequencer, get = self._sequencer, self._link.pgconn.get_copy_data
        events, feed = sequencer.events, sequencer.feed
        size, room = 1, max_bytes
        room_at_read = room + self._bytes_since_read
        while len(events) < max_events and room > 0 and sequencer.paused_on is None:
            size, frame = get(1)
            if self._publication_missing:
                raise publications.missing_in_the_past(self._config.publication)
            if size > 0:
                feed(frame.tobytes())
                room -= size
            elif size == 0 and room_at_read - room >= _LARGE_READ and self._eager_reads_left:
                room_at_read = room
                self._eager_reads_left -= 1
                self._link.pgconn.consume_input()
            else:
                break
        self._bytes_since_read = room_at_read - room
        return size

    async def wait_for_input(self) -> None:
        # A server that is working through a backlog sends each small frame by itself, and a
        # client that waits on the socket makes it pay for a wake-up each time. A short pause
        # lets frames gather instead. Changes that are fresh never wait for it.
        pause = 0 < self._bytes_since_read < _LARGE_READ and self._sequencer.age > _BACKLOG_AGE
        self._silent_ticks, self._bytes_since_read, self._eager_reads_left = 0, 0, _EAGER_READS
        try:
            if pause:
                await trio.sleep(_BACKLOG_PAUSE)
            await self._link.read()
        except psycopg.OperationalError:
            if not self._drop_reason:  # Otherwise `receive` raises, with the reason.
                raise
        finally:
            self._silent_ticks = None

    async def raise_ending(self) -> NoReturn:
        """Find out why the stream is over. An error, a shutdown and CopyDone all look alike."""
        try:
            with trio.move_on_after(self._connection.sender_timeout):
                # The server's error may be here already. `collect` can read again before it
                # looks, and would then report only that the link has closed.
                if (result := await self._link.next_result()) is not None:
                    check([result])
                check(await self._link.collect())
        except errors.UndefinedObject as error:
            raise publications.missing_in_the_past(self._config.publication) from error
        except (errors.ObjectNotInPrerequisiteState, errors.UndefinedFile) as error:
            raise slots.lost(self._config.slot, "can no longer be read") from error
        except (errors.UntranslatableCharacter, errors.CharacterNotInRepertoire) as error:
            raise DecodeError(
                f"the server cannot convert a change to UTF-8: {error.diag.message_primary}. The "
                "slot cannot be read past it. Correct or delete that row, then drop the slot and "
                "load again with snapshot=True"
            ) from error
        raise psycopg.OperationalError("the server ended the stream")

    def report(self, *, ask_for_reply: bool = False) -> None:
        """Confirm what is done. If the link is broken, the next read will find that out."""
        done = self._acks.confirmable
        if self._send(max(done, self._sequencer.received), done, ask_for_reply):
            self.confirmed = done

    def reply(self) -> None:
        """Answer the server's request for a report."""
        self.report()
        if self.confirmed < self._sequencer.received:
            # A server that is shutting down waits until `flush` reaches all that it has sent.
            # If `flush` is 0 it looks at `write` instead, and confirms nothing.
            self._send(self._sequencer.received, 0, False)

    def _send(self, write: int, flush: int, ask_for_reply: bool) -> bool:
        if self._fork_guard.forked:
            return False
        with suppress(psycopg.OperationalError):
            now, pgconn = time.time_ns() // 1000 - EPOCH, self._link.pgconn
            pgconn.put_copy_data(_status_report(b"r", write, flush, flush, now, ask_for_reply))
            pgconn.flush()
            return True
        return False

    def tick(self) -> None:
        """Report, and drop a link that stays silent. Called once in each `report_interval`."""
        self.report(ask_for_reply=self._silent_ticks is not None)
        if self._silent_ticks is not None:
            # Silence is counted in ticks and not by the clock, so that a program which blocks
            # trio for a while does not have that time held against the server.
            self._silent_ticks += 1
            timeout = self._connection.sender_timeout
            if self._silent_ticks > math.ceil(timeout / self.report_interval) + 1:
                self.drop(f"the server has been silent for over {timeout:g} s")

    def drop(self, reason: str) -> None:
        """Close the link, from any task. The pump's next `receive` raises with `reason`."""
        self._drop_reason = reason
        self._link.close()

    async def finish(self) -> None:
        """Report once more and end the stream. If this returns, the server has the report."""
        self.report()
        pgconn = self._link.pgconn
        pgconn.put_copy_end()
        await self._link.flush()
        while (size := pgconn.get_copy_data(1)[0]) >= 0:
            if not size:
                await self._link.read()
        check(await self._link.collect())
