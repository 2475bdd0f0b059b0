"""Connects to the server, asks for a plan, and carries it out. It has one link at a time.

Invariants:

- The only position ever confirmed is the one that the `AckTracker` gives.
- A link that streams has looked up no table or publication by name or OID. The server would
  keep that answer in its caches, and decode old changes as if they had been made today.
"""

from contextlib import suppress
from dataclasses import replace

import psycopg
import trio

from ..._api.errors import Error
from ...cdc import DecodeError, Op, PublicationMissingError
from ...cdc._checkpoint import NO_HOLD
from ...cdc._event import new_mark
from ...cdc._position import NOWHERE
from .._catalog import identity, publications, slots
from .._catalog.queries import query, require_version
from .._loading.chunk_reader import require_watermarks
from .._pgoutput.sequencer import Sequencer
from .._source.connection import ReplicationConnection, close, ordinary_link
from .._source.history import History
from .._sql.names import quote
from .._tracking.tracker import Tracker
from .._tracking.tracking import forget_slot
from .crashes import LAST_RECOVERY, CrashJudge
from .parts import Parts
from .plan import Create, Load, Memory, Plan, Refuse, Resume, make_plan
from .pump import Pump
from .reconnector import Reconnector


class LinkRunner:
    def __init__(self, parts: Parts, reconnector: Reconnector) -> None:
        self.pump: Pump | None = None
        self.began_with_load = False
        self.confirmed = 0
        """What the server has been told, as of the last `note_progress`."""
        self.received = 0
        self._parts = parts
        self._reconnector = reconnector
        self._connection: ReplicationConnection | None = None
        self._history: History | None = None
        self._crashes = CrashJudge(parts.config.slot)
        self._had_slot = False
        self._slot_lsn = 0  # Where the slot was last seen to be.

    @property
    def _has_started(self) -> bool:
        return self._reconnector.started.is_set()

    async def follow(self) -> None:
        """Make a link, and use it for the first load, to create the slot, or to stream."""
        config = self._parts.config
        self._connection = connection = await ReplicationConnection.open(config.source, config.slot)
        self._reconnector.server_answered()
        with connection.expecting_answers():
            [(recovery,)] = await query(connection.link, LAST_RECOVERY)
            self._crashes.connected(recovery)
            if config.schema_changes:
                installation = await self._parts.tracking.find(connection.link)
                history = replace(connection.history, tracking=installation.id)
                self._connection = connection = replace(connection, history=history)
            plan = await self._ask_for_plan(connection)
            await self._check_server(connection)
        if isinstance(plan, Create):
            await forget_slot(connection.link, config, config.slot)
            await slots.create(connection.link, config.slot, failover=config.failover)
            with connection.expecting_answers():
                plan = await self._ask_for_plan(connection)
        match plan:
            case Load(again):
                loader = self._parts.loader
                self._had_slot = await loader.load_first(connection, self._load_began, again=again)
            case Resume():
                await self._stream(connection, plan)
            case Refuse(error):
                raise error

    async def _ask_for_plan(self, connection: ReplicationConnection) -> Plan:
        parts, acks = self._parts, self._parts.buffer.acks
        slot = await slots.find(connection.link, parts.config.slot)
        memory = Memory(acks.latest if self._has_started else None, self._history, self._had_slot)
        plan = make_plan(parts.config, parts.request, memory, connection.history, slot)
        if isinstance(plan, Refuse) and plan.is_wrong_log:
            raise plan.error
        self._history = connection.history
        acks.set_history(connection.history)
        if slot is not None and isinstance(plan, Resume):
            self._slot_lsn = int(slot.status.confirmed_lsn)
            self.confirmed = max(self.confirmed, self._slot_lsn)
        return plan

    async def _check_server(self, connection: ReplicationConnection) -> None:
        """See that the server and the publication will do."""
        config = self._parts.config
        if config.failover:
            require_version(connection.link, 17, "failover=True")
        await publications.require(connection.link, config.publication)
        if not self._has_started:
            async with ordinary_link(config.control) as link:
                if self._parts.request.incremental:
                    await require_watermarks(link, connection.history)
                problems = await identity.find_problems(link, config.publication)
                await self._parts.lookups.read(link)
            problems.refuse_wrong_events()

    def _load_began(self) -> None:
        if not self._has_started:
            self._parts.buffer.acks.start_at(NOWHERE)
        self.began_with_load = True
        self._reconnector.link_works()

    async def _stream(self, connection: ReplicationConnection, plan: Resume) -> None:
        parts, ledger = self._parts, self._parts.loader.ledger
        request, is_first = parts.request, not self._has_started
        if is_first:
            parts.buffer.acks.start_at(plan.at)
            ledger.resume(request.origin.hold if request.origin else NO_HOLD, plan.replay_from)
        if plan.make_failover:
            with connection.expecting_answers():
                command = f"ALTER_REPLICATION_SLOT {quote(parts.config.slot)} (FAILOVER true)"
                await query(connection.link, command)
        start = min(ledger.replay_from or plan.at[0], plan.at[0])
        ledger.rewind(start, plan.at[0], connection.history.end)
        if parts.config.schema_changes:
            await parts.tracking.resume(start, plan.at[0])
        pump = Pump(connection, self._new_sequencer(plan, connection.codec), parts)
        self._crashes.streaming(connection.history.end, trio.current_time())
        await pump.start(start)
        self.pump, self._had_slot = pump, True
        if is_first and request.heartbeats and request.after == NOWHERE:
            parts.buffer.put([new_mark(Op.HEARTBEAT, plan.at[0])])
        self._reconnector.link_works()
        try:
            await pump.run()
        except (DecodeError, PublicationMissingError):
            # A program may have chosen its position to get past what cannot be read. The stream
            # was reading that part only in case it had an unfinished load.
            by_choice = request.origin is None and not parts.config.schema_changes
            if not (by_choice and pump.sequencer.is_repeating and not ledger.is_due):
                raise
            ledger.give_up_replay()

    def _new_sequencer(self, plan: Resume, codec: str) -> Sequencer:
        parts, config, ledger = self._parts, self._parts.config, self._parts.loader.ledger
        typed, messages, facts = config.typed, config.messages, parts.lookups.facts
        if not config.schema_changes:
            return Sequencer(
                plan.at, typed=typed, messages=messages, codec=codec, facts=facts, screen=ledger
            )
        return Tracker(
            plan.at,
            ledger=ledger,
            tracking=parts.tracking,
            publication=config.publication,
            on_change=parts.on_schema_change,
            typed=typed,
            fills=parts.request.incremental,
            messages=messages,
            codec=codec,
            facts=facts,
        )

    def note_progress(self) -> None:
        if self.pump is not None:
            self.confirmed = max(self.confirmed, self.pump.link.confirmed)
            self.received = max(self.received, self.pump.sequencer.received)
            self._history = self.pump.history

    async def confirm_last(self) -> None:
        """Do what can be done, as the stream closes, to spare the next consumer a repeat."""
        config, acks = self._parts.config, self._parts.buffer.acks
        if self._parts.buffer.fork_guard.forked:
            return  # The link and the slot are the parent's.
        with suppress(psycopg.Error, Error):
            await self._parts.loader.keep_slot_if_done()
            if self.pump is not None:
                with trio.move_on_after(0.25):
                    await self.pump.link.finish()
                    return
        # The link is dead, or deep in a transaction and not listening.
        await self.hang_up()
        done, known = acks.confirmable, self._history
        if self._had_slot and known is not None and done > self._slot_lsn:
            # No error here, not even a hook's, should replace the outcome of the user's block.
            with suppress(Exception):
                connection = await ReplicationConnection.open(config.source, config.slot)
                self._connection = connection
                connection.history.check_continues(acks.position, known.origin(acks.position))
                slot = await slots.find(connection.link, config.slot)
                if slot is not None and slot.is_ours and slot.status.confirmed_lsn < done:
                    await slots.advance(connection.link, slot.name, done)
                    self.confirmed = done

    async def hang_up(self) -> None:
        self.note_progress()
        self._crashes.link_lost(self.received, trio.current_time())
        if self.pump is not None:
            self.pump.note_progress()
        connection, self._connection, self.pump = self._connection, None, None
        if connection is not None:
            await close(connection.link)
