"""Runs an incremental stream's loads, in chunks between its live changes.

It works in a task of its own, beside the pump. It chooses a step, reads what that needs from the
server, and writes the step's watermark. When the pump meets the watermark, it calls `deliver`.
The next step starts at that moment, so the server reads one chunk while the consumer has another.

Two waits make a read exact. Neither holds up the stream, nor any other table.

- A transaction that was open when a table became wanted may commit changes that the stream never
  gets, or gets in an older form. So the table's load first waits for those who are writing to it.
- A commit that waits for a synchronous standby is streamed before other sessions can see it. So
  a read waits until every change that has been streamed for its table can be seen.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import NoReturn, Protocol

import trio
from psycopg import errors

from ..._api.errors import ConnectError
from ..._util.backoff import Backoff
from ...cdc import Event, Op
from ...cdc._buffer import EventBuffer
from ...cdc._event import Subject, end_transaction, new_event
from .._catalog import activity, unlocked
from .._catalog.activity import Writers
from .._catalog.unlocked import Description
from .._pgoutput.sequencer import Arrival, Sequencer
from .._source.connection import NotPrimaryError, ReplicationConnection, is_transient
from .._source.options import Config, Request
from .._source.outage import Outage
from .._tracking.tracker import EVERY_TABLE
from .._tracking.tracking import Shapes, Tracking
from .chunk import Chunk
from .chunk_reader import ChunkReader, Patience, ReadBrokeOff, open_reader, write_watermark
from .ledger import Ledger
from .progress import Progress, Reading, Wait
from .rows import RowEvents
from .schedule import Schedule, Visit
from .snapshot import StartOver
from .steps import Kind, Step, Steps
from .watermark import Bookmark

# All in seconds.
_LOOK_AGAIN = 0.05  # How often to see whether the sessions that are in the way have gone.
_LONGEST_WAIT_TO_SEE = 0.3


class Report(Protocol):
    def __call__(self, *, ask_for_reply: bool = False) -> None: ...


class _Later(Exception):
    """This step cannot be taken now."""


@dataclass
class _Sent:
    """A step whose watermark is on its way."""

    step: Step
    content: bytes
    visit: Visit | None
    shapes: Shapes | None
    arrived: trio.Event = field(default_factory=trio.Event)


class ChunkLoader:
    def __init__(
        self,
        config: Config,
        request: Request,
        ledger: Ledger,
        buffer: EventBuffer,
        progress: Progress,
        tracking: Tracking | None,
    ) -> None:
        self._config = config
        self._request = request
        self._ledger = ledger
        self._buffer = buffer
        self._progress = progress
        self._tracking = tracking
        self._steps, self._schedule = Steps(ledger), Schedule(ledger)
        self._outage, self._patience = Outage(config.reconnect_timeout), Patience()
        self._idle = trio.lowlevel.ParkingLot()
        self._sent: _Sent | None = None
        # For the last two steps: how many events the consumer has had once it has taken theirs.
        self._ends: deque[int | None] = deque([0, 0], maxlen=2)
        self._stragglers: tuple[int, Writers] = 0, {}  # Who was writing after a given commit.
        self._looked_at = 0.0
        self._unreadable_key: tuple[int, str | None] | None = None

    def wake(self) -> None:
        if self._idle and self._ledger.is_due:
            self._idle.unpark_all()

    async def run(
        self, stream: ReplicationConnection, sequencer: Sequencer, report: Report
    ) -> NoReturn:
        """Serve one link. `report` tells the server how far the consumer is."""
        try:
            while True:
                if not self._ledger.is_due:
                    await self._idle.park()
                try:
                    async with open_reader(stream, self._config, self._patience) as reader:
                        await self._work(reader, sequencer, report)
                except Exception as error:
                    await self._wait_to_retry(error)  # noqa: ASYNC120 - a close may replace it
        except BaseException as error:
            self._progress.reading, self._progress.wait = Reading(), None
            self._ends.extend([0, 0])
            while self._schedule.visits:
                _finish(self._schedule.visits.popitem()[1], error)
            raise

    async def _wait_to_retry(self, error: Exception) -> None:
        if not (is_transient(error) or isinstance(error, NotPrimaryError)):
            raise error
        if isinstance(error, ReadBrokeOff) and not self._patience.is_exhausted:
            return  # That is no outage. If there is one, connecting again will show it.
        self._progress.wait = Wait(f"a connection, after this error: {error}")
        if not await self._outage.wait_to_retry():
            raise ConnectError(
                "a load could not go on within reconnect_timeout "
                f"({self._config.reconnect_timeout:g} s): {error}"
            ) from error

    async def _work(self, reader: ChunkReader, sequencer: Sequencer, report: Report) -> None:
        ledger, log_end = self._ledger, reader.stream.history.end
        if sequencer.reached < log_end:
            # An earlier run's watermarks may lie anywhere up to there, and come first.
            self._progress.wait = Wait("the stream to catch up")
            with reader.stream.expecting_answers():
                await activity.log_end(reader.primary)
            await _until(lambda: sequencer.reached >= log_end, lambda: report(ask_for_reply=True))
        while ledger.is_due:
            await _until(self._has_turn, None)
            report()
            with reader.stream.expecting_answers():
                await self._look_around(reader)
            for visit in self._schedule.drop_outdated():
                _finish(visit, StartOver())
            if not await self._take_a_step(reader, sequencer):
                self._progress.reading = Reading()
                await trio.sleep(_LOOK_AGAIN)
        self._progress.wait = None

    def _has_turn(self) -> bool:
        """Stay at most one chunk ahead, so that a live change never queues behind many."""
        end = self._ends[0]
        return (
            end is not None and self._buffer.delivered >= end and not self._ledger.snapshot_is_due
        )

    async def _look_around(self, reader: ChunkReader) -> None:
        """Find the tables that are wanted by name, and see who is still in the way."""
        ledger, visits = self._ledger, self._schedule.visits.values()
        if ledger.requested_names or EVERY_TABLE in ledger.tables:
            await self._is_seen(reader, set(ledger.migration_xids))
            names = list(ledger.requested_names)
            published = await unlocked.published(reader.link, self._config.publication)
            self._progress.learn_names(published)
            ledger.look_up(published, names)
            ledger.spell_out(published.names.values())
        if ledger.stragglers and ledger.stragglers[1] != self._stragglers[0]:
            self._stragglers = ledger.stragglers[1], await activity.writers(reader.primary, 0)
        waits = [each for each in (*(v.writers for v in visits), self._stragglers[1]) if each]
        if waits and trio.current_time() >= self._looked_at + _LOOK_AGAIN:
            self._looked_at = trio.current_time()
            still_open = await activity.open_transactions(reader.primary)
            for writers in waits:
                for ended in writers.keys() - still_open:
                    del writers[ended]
        self._progress.wait = next(filter(None, map(self._wait_of, self._schedule.visits)), None)

    def _wait_of(self, oid: int) -> Wait | None:
        visit, name = self._schedule.visits[oid], self._progress.name_of(oid)
        for pid in (visit.writers or {}).values():
            return Wait(f"a transaction that has written to or locked {name}", pid)
        return Wait(visit.rests_for) if visit.rest_until > trio.current_time() else None

    async def _take_a_step(self, reader: ChunkReader, sequencer: Sequencer) -> bool:
        """Return False if there is nothing to do at the moment."""
        ledger, (after, writers) = self._ledger, self._stragglers
        if ledger.requested_names or EVERY_TABLE in ledger.tables:
            return True
        have_ended = bool(ledger.stragglers and ledger.stragglers[1] == after and not writers)
        choice = self._schedule.choose(self._schedule.blocked(trio.current_time()))
        if have_ended or ledger.is_unrecorded or (ledger.is_awaited and not ledger.tables):
            step, visit = self._steps.start(Kind.NOTE), None
            step.stragglers_ended = after if have_ended else 0
        elif choice is None:
            return False
        elif (visit := self._schedule.visit(choice[1])).writers is None:
            await self._first_look(reader, choice[1], visit)
            return True
        else:
            step = self._steps.start(*choice)
            self._schedule.note_turn(*choice)
        try:
            shapes = await self._prepare(reader, step, visit) if visit else None
            if not self._steps.is_void(step):
                content = self._steps.watermark(step, sequencer.reached)
                self._sent = sent = _Sent(step, content, visit, shapes)
                with reader.stream.expecting_answers():
                    await write_watermark(reader.primary, content)
                with trio.move_on_after(1):
                    await sent.arrived.wait()
                if not sent.arrived.is_set() and not self._buffer.full:
                    self._progress.wait = Wait("the stream to catch up")
                await sent.arrived.wait()
                self._outage.end()
        except _Later:
            await reader.roll_back()  # noqa: ASYNC120 - nothing is being raised
        finally:
            self._sent = None
            self._steps.abandon(step)
        return True

    def _rest(self, visit: Visit, what: str, seconds: float) -> None:
        visit.rests_for, visit.rest_until = what, trio.current_time() + seconds

    async def _first_look(self, reader: ChunkReader, oid: int, visit: Visit) -> None:
        with reader.stream.expecting_answers():
            writers = await activity.writers(reader.primary, oid)
            if self._tracking and await self._tracking.catch_up(reader.primary, [oid]) is None:
                self._rest(visit, f"a migration of {self._progress.name_of(oid)}", _LOOK_AGAIN)
            else:
                visit.writers = writers

    async def _prepare(self, reader: ChunkReader, step: Step, visit: Visit) -> Shapes | None:
        """Read what the step needs. Return the table's shape, if migrations are followed."""
        try:
            with reader.stream.expecting_answers():
                if not await self._is_seen(reader, visit.load.xids | self._ledger.migration_xids):
                    what = f"a change to {self._progress.name_of(step.oid)} that is not yet visible"
                    self._rest(visit, what, _LONGEST_WAIT_TO_SEE)
                    raise _Later
            await self._read(reader, step, visit)
            is_known = step.kind is Kind.CHUNK and visit.announced is visit.description
            if self._tracking is None or step.kind is Kind.LAPSE or is_known:
                return None
            with reader.stream.expecting_answers():
                return await self._tracking.look(reader.link, [step.oid])
        except StartOver:
            visit.description = None
        except errors.LockNotAvailable:
            visit.writers = None
            self._rest(visit, f"a lock on {self._progress.name_of(step.oid)}", _LOOK_AGAIN)
        except errors.DataError as error:
            # With a position, it is a key that the server cannot read, such as a renamed label.
            # Starting over mends that. If it has not, the key's text does not read back at all.
            is_a_key = step.kind is Kind.CHUNK and error.diag.statement_position
            if not is_a_key or self._unreadable_key == (step.oid, error.diag.message_primary):
                raise
            self._unreadable_key = step.oid, error.diag.message_primary
            self._ledger.request_by_oid([step.oid])
        raise _Later

    async def _is_seen(self, reader: ChunkReader, xids: set[int]) -> bool:
        """Wait a little until new statements see these commits, and say whether they do."""
        backoff, deadline = Backoff(0.001, 0.05), trio.current_time() + _LONGEST_WAIT_TO_SEE
        while xids:
            visibility = await activity.visibility(reader.link)
            self._ledger.keep_unseen(visibility.unseen)
            if xids := visibility.unseen(xids):
                if trio.current_time() > deadline:
                    return False
                await backoff.sleep()
        return True

    async def _read(self, reader: ChunkReader, step: Step, visit: Visit) -> None:
        if step.kind is not Kind.CHUNK or visit.description is None:
            visit.description = await reader.describe(step.oid)
        if (table := visit.description) is None:
            if self._tracking is None:  # Otherwise an event says that the table has gone.
                self._ledger.require([step.oid])
                if visit.load.chunks is not None:
                    self._progress.warn_of_lapse(step.oid)
            step.kind, step.edits = Kind.LAPSE, None
            return
        self._progress.learn_name(step.oid, table.table.name)
        if step.kind is Kind.BEGIN and table.key is None:
            if self._schedule.choose(self._schedule.blocked(trio.current_time())) != (
                Kind.BEGIN,
                step.oid,
            ):
                raise _Later
            step.kind = Kind.HAND_OVER
            return
        if visit.estimate is None:
            visit.estimate = await reader.estimate(table)
        if step.kind is Kind.BEGIN and table.key is not None:
            held = visit.load.was_withheld
            step.bookmark = Bookmark(table.key.names, table.layout, was_withheld=held)
        elif visit.load.chunks is None or visit.load.chunks.bookmark.layout != table.layout:
            self._ledger.request_by_oid([step.oid])
            raise _Later
        elif step.kind is Kind.CHUNK:
            await self._read_chunk(reader, step, visit, table)

    async def _read_chunk(
        self, reader: ChunkReader, step: Step, visit: Visit, table: Description
    ) -> None:
        bookmark = step.bookmark
        assert bookmark and table.key and step.edits
        limit = min(self._config.chunk_size, visit.limit or self._config.chunk_size)
        keys = dict(islice(step.missing.items(), limit))
        by_key = visit.read_keys_last = bookmark.is_at_end or bool(
            keys and not visit.read_keys_last
        )
        if by_key:
            read = await reader.read_keys(table, list(keys))
        else:
            read = await reader.read_range(table, bookmark.cursor, limit)
        if await reader.describe(step.oid) != table:
            raise StartOver
        step.edits.chunk = chunk = Chunk(table.table.subject, table.key.names, read.lines)
        if read.lines:
            visit.limit = read.rows_that_fit
        if by_key:
            step.asked = keys if read.is_complete else {}
        else:
            step.bookmark = bookmark._replace(
                cursor=chunk.key_of(read.lines[-1]) if read.lines else bookmark.cursor,
                is_at_end=read.is_complete and len(read.lines) < limit,
                rows=bookmark.rows + len(read.lines),
            )

    async def deliver(self, arrival: Arrival, codec: str) -> None:
        """Put a step's events into the buffer, which has room. The pump is at its watermark."""
        if (sent := self._sent) is None or sent.content != arrival.content:
            return
        step, visit, buffer = sent.step, sent.visit, self._buffer
        sent.arrived.set()
        if not (self._is_as_announced(sent) and self._steps.arrive(step, arrival.commit_lsn)):
            return
        self._ends.append(None)
        events = self._marks(step, visit)
        if step.chunk is not None and visit is not None and step.chunk.lines:
            subject = step.chunk.subject._replace(load_key=step.chunk.key)
            rows = RowEvents(subject, self._config.typed, codec, raw=self._request.raw_rows)
            lines, at, start = step.chunk.lines, buffer.acks.latest, 0
            while len(lines) - start > (room := rows.room_in(buffer)):
                buffer.put(rows.make(lines[start : start + room], at))
                start += room
                await buffer.wait_for_room()
            events = rows.make(lines[start:], at)
        if not events and self._request.heartbeats:
            # The slot may not pass the last event, so it could not be parked here without one.
            events = [new_event(Op.HEARTBEAT, Subject())]
        if len(events) > 1:
            buffer.put(events[:-1])
            await buffer.wait_for_room()
        self._ledger.settle()
        if events:
            buffer.put([end_transaction(events[-1], arrival.end_lsn)])
        self._ends[-1] = buffer.delivered + buffer.count

    def _is_as_announced(self, sent: _Sent) -> bool:
        """Say whether what was read has the shape that the consumer expects at this place."""
        step, visit = sent.step, sent.visit
        if visit is None or self._steps.is_void(step):
            return True  # There is nothing to compare, or no need.
        if self._tracking and sent.shapes is not None and not self._tracking.agrees(sent.shapes):
            visit.writers = None
            return False
        visit.announced = visit.description
        key, chunks = visit.description and visit.description.key, visit.load.chunks
        if step.kind is Kind.CHUNK and key and chunks and key.names != chunks.key:
            self._ledger.request_by_oid([step.oid])
            return False
        return True

    def _marks(self, step: Step, visit: Visit | None) -> list[Event]:
        """Return the step's events other than rows, and keep count."""
        if visit is None or visit.description is None or visit.load.chunks is None:
            return [new_event(Op.SNAPSHOT_END, Subject())] if step.ends_loads else []
        table, bookmark = visit.description.table, visit.load.chunks.bookmark
        visit.tally = tally = visit.tally or self._progress.start([table.name])
        if step.chunk is not None:
            tally.rows += len(step.chunk.lines)
            self._progress.reading = Reading(str(table.name), bookmark.rows, visit.estimate)
            return []
        if step.kind is Kind.FINISH:
            self._progress.reading = Reading()
            _finish(visit, None)
        subject = table.subject._replace(load_key=bookmark.key, withheld=visit.load.was_withheld)
        return [new_event(Op.LOADED if step.kind is Kind.FINISH else Op.SNAPSHOT, subject)]


def _finish(visit: Visit, error: BaseException | None) -> None:
    if visit.tally is not None:
        visit.tally.finish(error)
        visit.tally = None


async def _until(is_so: Callable[[], bool], nudge: Callable[[], None] | None) -> None:
    backoff = Backoff(0.001, _LOOK_AGAIN)
    while not is_so():
        if nudge is not None:
            nudge()
        await backoff.sleep()
