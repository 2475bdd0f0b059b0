"""One run of `START_REPLICATION`: frames in, status reports out.

One task at a time waits on the link. Reports are sync writes of a few bytes, so the
timer can make them while the reader is blocked on a slow consumer.
"""

import math
import struct
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import NoReturn

import psycopg
import trio
from psycopg import errors, pq
from psycopg.pq.abc import PGresult

from ...cdc import LSN
from ...cdc._feed import MAX_BYTES, Feed
from .._sql.names import quote
from .._wire.connect import ConnectError
from .._wire.link import check
from . import publications, slots
from .options import Config
from .sequencer import EPOCH, Sequencer
from .server import Server, ordinary_link

_status = struct.Struct("!cQQQq?").pack
_PROBE_PERIOD = 3.0
# After a read of this many bytes there is probably more, and looking costs less than waiting.
# A wait is a checkpoint, so only so many in a row are skipped.
_FLOOD, _EAGER_READS = 4096, 16


class Sender:
    """The client's end of a WAL sender."""

    def __init__(self, server: Server, config: Config, feed: Feed) -> None:
        self.link = server.link
        self.sequencer = Sequencer(feed.ledger.latest, typed=config.typed, messages=config.messages)
        self.confirmed = 0
        self.has_answered = False
        self._server = server
        self._config = config
        self._feed = feed
        self._timeout = server.sender_timeout
        self.interval = min(config.standby_interval, self._timeout / 3)
        self._unanswered: int | None = None  # Ticks spent in this wait for input, if in one.
        self._dropped: str | None = None
        self._skipping_changes = False
        self._run = 0  # Bytes taken since the socket was last read.
        self._eager_reads = 0

    async def start(self) -> None:
        config, lsn = self._config, LSN(self._feed.ledger.latest[0])
        # A list of identifiers inside a literal, in a grammar that knows no backslash escapes.
        names = quote(config.publication).replace("'", "''")
        command = (
            f"START_REPLICATION SLOT {quote(config.slot)} LOGICAL {lsn} "
            f"(proto_version '1', publication_names '{names}', messages 'true')"
        )
        self.link.on_notice = self._notice
        with self._server.answering():
            try:
                await self.link.execute(command.encode())
            except errors.ObjectInUse:
                raise slots.in_use(config.slot, None) from None
            except (errors.UndefinedObject, errors.ObjectNotInPrerequisiteState) as error:
                raise slots.lost(config.slot, "was dropped or invalidated") from error

    def _notice(self, notice: PGresult) -> None:
        # From 18 the server skips changes that it has no publication for, and only warns.
        if notice.error_field(pq.DiagnosticField.SOURCE_FUNCTION) == b"LoadPublications":
            self._skipping_changes = True

    def take_in(self) -> int:
        """Feed the sequencer what libpq has, as far as there is room.

        Returns 0 if libpq ran dry, -1 if the stream is over, and otherwise more than 0.
        """
        if self._dropped:
            raise psycopg.OperationalError(self._dropped)
        self._unanswered = None  # Ends a wait that `readable` began.
        sequencer, feed, get = self.sequencer, self._feed, self.link.pgconn.get_copy_data
        events, take = sequencer.events, sequencer.feed
        places, room = feed.capacity - feed.count, MAX_BYTES - feed.size
        size = 1
        while len(events) < places and room > 0 and sequencer.deferred is None:
            size, frame = get(1)
            if self._skipping_changes:
                raise publications.missing_in_the_past(self._config.publication)
            if size > 0:
                take(frame.tobytes())
                room -= size
                self._run += size
            elif size == 0 and self._run >= _FLOOD and self._eager_reads:
                self._run, self._eager_reads = 0, self._eager_reads - 1
                self.link.pgconn.consume_input()
            else:
                break
            self.has_answered = True
        return size

    def _begin_wait(self) -> None:
        self._unanswered, self._run, self._eager_reads = 0, 0, _EAGER_READS

    def readable(self) -> Awaitable[None]:
        """Like `wait_for_input`, but the input is left unread."""
        self._begin_wait()
        return self.link.readable()

    async def wait_for_input(self) -> None:
        self._begin_wait()
        try:
            await self.link.read()
        except psycopg.OperationalError:
            if not self._dropped:
                raise
        finally:
            self._unanswered = None

    async def raise_ending(self) -> NoReturn:
        """Find out why the stream is over: an error, a shutdown and CopyDone all look alike."""
        try:
            with trio.move_on_after(self._timeout):
                check(await self.link.collect())
        except errors.UndefinedObject as error:
            raise publications.missing_in_the_past(self._config.publication) from error
        except (errors.ObjectNotInPrerequisiteState, errors.UndefinedFile) as error:
            raise slots.lost(self._config.slot, "can no longer be read") from error
        raise psycopg.OperationalError("the server ended the stream")

    def report(self, *, ask: bool = False) -> None:
        """Confirm what is done. A broken link is left for the reader to find."""
        done = self._feed.ledger.position[0]
        if self._send(max(done, self.sequencer.received), done, ask):
            self.confirmed = done

    def reply(self) -> None:
        self.sequencer.reply_wanted = False
        self.report()
        if self.confirmed < self.sequencer.received:
            # A stopping server waits for `flush` to catch up, or for `write` if `flush` is 0.
            self._send(self.sequencer.received, 0, False)

    def _send(self, write: int, flush: int, ask: bool) -> bool:
        with suppress(psycopg.OperationalError):
            now = time.time_ns() // 1000 - EPOCH
            self.link.pgconn.put_copy_data(_status(b"r", write, flush, flush, now, ask))
            self.link.pgconn.flush()
            return True
        return False

    def tick(self) -> None:
        """Report, and drop a link that stays silent though asked to answer."""
        self.report(ask=self._unanswered is not None)
        if self._unanswered is not None:
            # Counted in ticks, so that time for which the program blocked trio is no silence.
            self._unanswered += 1
            if self._unanswered > math.ceil(self._timeout / self.interval) + 1:
                self._drop(f"the server has been silent for over {self._timeout:g} s")

    async def watch_for_shutdown(self) -> None:
        """Let go of a stopping server, which would wait for ever on a link that is not read."""
        while not self.link.broken:
            await trio.sleep(min(_PROBE_PERIOD, max(self.interval, 0.5)))
            if self._feed.full:
                try:
                    async with ordinary_link(self._server.connector):
                        pass
                except ConnectError as error:
                    self._drop(f"the server seems to be stopping: {error}")
                except Exception:  # A hook failed, which says nothing about the server.
                    continue

    def _drop(self, reason: str) -> None:
        self._dropped = reason
        self.link.close()

    async def finish(self) -> None:
        """Report once more. If this returns, the server has taken the report in."""
        self.report()
        pgconn = self.link.pgconn
        pgconn.put_copy_end()
        await self.link.flush()
        while (size := pgconn.get_copy_data(1)[0]) >= 0:
            if not size:
                await self.link.read()
        check(await self.link.collect())
