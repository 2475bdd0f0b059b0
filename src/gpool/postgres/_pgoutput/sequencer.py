"""Turns the frames of a replication link into events with positions.

The decoder reads single changes. The sequencer follows the transactions around them: it numbers
each change, marks the last of each transaction, and drops those that a resumed stream has
already had. A *boundary* is an LSN at which a stream can resume.

Invariants:

- Every LSN given out is a boundary that the server sent: the start or end of a commit, the end
  of a message outside any transaction, or a keepalive's. None is computed, and none is a row's.
- An event is held back until the next message shows whether it ends its transaction.
- `reached` never passes an event that is not yet in `events`.
"""

import math
import struct
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple, Protocol

from ...cdc import DecodeError, Event, Op
from ...cdc._event import NO_ORIGIN
from ...cdc._position import At
from .decoder import PREFIX, WATERMARK, Decoder, LoneMessage, Rows
from .facts import Described, Facts

EPOCH = 946_684_800_000_000  # PostgreSQL counts microseconds from 2000, Python from 1970.
_END_OF_TIME = 250 * 10**15  # Near the end of `datetime`.

_DATA, _KEEPALIVE, _BEGIN, _COMMIT = b"wkBC"
_HEADER_SIZE = 25
# Each of these reads a whole frame, and refuses one of another length.
_keepalive = struct.Struct("!xQ8x?").unpack
_begin = struct.Struct("!17xqxQqI").unpack
_commit = struct.Struct("!27xQQ8x").unpack
_MESSAGE = Op.MESSAGE


class Screen(Protocol):
    """The ledger of loads, which has a say in the events of the tables that it wants."""

    @property
    def tables(self) -> Collection[int]:
        """Always the same object. While it is empty, `screen` is not called."""

    def screen(self, event: Event, lsn: int, xid: int, as_text: Callable[[Event], Rows]) -> bool:
        """Say whether to deliver the event."""

    def watermark(self, content: bytes, lsn: int) -> bool:
        """Say whether the stream must pause at this watermark."""


class Arrival(NamedTuple):
    """A watermark that a load was waiting for, and the transaction that has it."""

    content: bytes
    commit_lsn: int
    end_lsn: int


class Sequencer:
    def __init__(
        self,
        resume: At,
        *,
        typed: bool = False,
        messages: bool = False,
        codec: str = "utf-8",
        facts: Facts | None = None,
        screen: Screen | None = None,
    ) -> None:
        """The link may start before `resume`. What lies between is shown to `screen` alone."""
        self.events: list[Event] = []
        self.reached = 0
        """The last boundary between two transactions."""
        self.received = 0
        """The furthest LSN that the server has mentioned."""
        self.paused_on: bytes | None = None
        """The frame that reached the LSN given to `pause_at`. Feed no more until `resume`."""
        self.question: Described | Arrival | Callable[[], Awaitable[None]] | None = None
        """Set if the pause is instead for a look-up, a watermark, or a function to be awaited."""
        self._facts = facts
        self._limit: float = math.inf
        self._reply_wanted = False
        self._age = 0
        self._screened: Collection[int] = () if screen is None else screen.tables
        self._decoder = Decoder(typed=typed, codec=codec, facts=facts, loading=self._screened)
        self._decode = self._decoder.decode
        self._resume = resume
        self._repeats_until = 0
        self._messages = messages
        self._commit_lsn: int | None = None
        self._origin = NO_ORIGIN
        self._index = 0
        self._skip: float = 0
        self._screen = screen
        self._watermark: bytes | None = None  # In this transaction, and to be paused at.
        self._held: Event | None = None

    @property
    def in_transaction(self) -> bool:
        return self._commit_lsn is not None

    @property
    def is_repeating(self) -> bool:
        """Whether the link is still in the part of the log that the consumer has had."""
        return self.received < self._repeats_until

    @property
    def is_at_rest(self) -> bool:
        return self._commit_lsn is None and self.received >= self._repeats_until

    @property
    def age(self) -> float:
        """Seconds from the latest transaction's commit until the server began to send it."""
        return self._age / 1e6

    def starts_at(self, lsn: int) -> None:
        """Say where the link starts, which may be before the place to resume at."""
        self._repeats_until = self._resume[0] if lsn < self._resume[0] else 0

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def take_reply_request(self) -> bool:
        """Say whether the server has asked for a status report since the last call."""
        wanted, self._reply_wanted = self._reply_wanted, False
        return wanted

    def pause_at(self, lsn: float) -> None:
        """Pause before the first transaction, lone message or keepalive at or after `lsn`."""
        self._limit = lsn

    def resume(self) -> None:
        """Take the frame that caused the pause. It may cause another."""
        frame, self.paused_on, self.question = self.paused_on, None, None
        if frame is not None:
            self.feed(frame)

    def feed(self, frame: bytes) -> None:
        """Take one CopyData payload, or raise `DecodeError`."""
        try:
            if frame[0] != _DATA:
                self._keepalive(frame)
            elif (kind := frame[_HEADER_SIZE]) == _BEGIN:
                self._begin(frame)
            elif kind == _COMMIT:
                self._commit(frame)
            elif type(message := self._decode(frame, _HEADER_SIZE)) is Event:
                self._change(message)
            elif type(message) is LoneMessage:
                self._lone_message(message, frame)
            elif type(message) is list:
                for event in message:
                    self._change(event)
            elif type(message) is Described:
                self._described(message, frame)
        except (IndexError, struct.error):
            raise _unknown(frame) from None

    def _change(self, event: Event) -> None:
        if (lsn := self._commit_lsn) is None:
            raise DecodeError("a change came outside any transaction")
        self._index = index = self._index + 1
        if event.op is _MESSAGE:
            if not self._wants(event):
                self._hidden_message(event, lsn)
                return
        elif self._screened:
            assert self._screen is not None
            if not self._screen.screen(event, lsn, self._origin[0] or 0, self._decoder.as_text):
                return
        if index <= self._skip:
            return
        event._at = lsn, index
        event._origin = self._origin
        if self._held is not None:
            self.events.append(self._held)
        self._held = event

    def _hidden_message(self, message: Event, lsn: int) -> None:
        content = message.content or b""
        is_watermark = message.prefix == PREFIX and content.startswith(WATERMARK)
        if is_watermark and self._screen is not None and self._screen.watermark(content, lsn):
            self._watermark = content

    def _wants(self, message: Event) -> bool:
        return self._messages and message.prefix != PREFIX

    def _described(self, table: Described, frame: bytes) -> None:
        if self._facts is not None and self._facts.should_look_up(table, self.received):
            self.paused_on, self.question = frame, table

    def _begin(self, frame: bytes) -> None:
        sent, lsn, time, xid = _begin(frame)
        if self._commit_lsn is None and self.received <= lsn < self._limit:
            self.received = lsn  # The usual case of `_admit`, without the call.
        elif not self._admit(lsn, frame):
            return
        self._commit_lsn = lsn
        self._origin = xid, time + EPOCH if -EPOCH <= time < _END_OF_TIME else None
        self._age = sent - time
        self._index = 0
        if lsn > self._resume[0]:
            self._skip = 0
        else:
            self._skip = self._resume[1] if lsn == self._resume[0] else math.inf

    def _commit(self, frame: bytes) -> None:
        lsn, end_lsn = _commit(frame)
        if lsn != self._commit_lsn or end_lsn <= lsn:
            raise DecodeError("a commit does not match the transaction that was begun")
        if self._watermark is not None:
            self.paused_on, self.question = frame, Arrival(self._watermark, lsn, end_lsn)
            self._watermark = None
            return
        self._end(end_lsn, self._held)
        self._commit_lsn = self._held = None

    def _lone_message(self, message: LoneMessage, frame: bytes) -> None:
        if self._admit(message.end_lsn, frame):
            wanted = self._wants(message.event) and message.end_lsn > self._repeats_until
            self._end(message.end_lsn, message.event if wanted else None)

    def _keepalive(self, frame: bytes) -> None:
        if frame[0] != _KEEPALIVE:
            raise _unknown(frame)
        lsn, reply_wanted = _keepalive(frame)
        if reply_wanted:
            self._reply_wanted = True
        if lsn > self.reached or lsn >= self._limit:  # Most only repeat the end of a commit.
            self.received = max(self.received, lsn)
            if self._commit_lsn is None and self._admit(lsn, frame):
                self._end(lsn, None)

    def _admit(self, lsn: int, frame: bytes) -> bool:
        if self._commit_lsn is not None:
            raise DecodeError("a transaction was cut short by another")
        if lsn >= self._limit:
            self.paused_on = frame
            return False
        if lsn > self.received:
            self.received = lsn
        return True

    def _end(self, lsn: int, last: Event | None) -> None:
        if last is not None:
            last._at = lsn, 0
            last.ends_transaction = True
            self.events.append(last)
        if lsn > self.reached:  # Just after connecting, keepalives can lie in the past.
            self.reached = lsn
            if lsn > self.received:
                self.received = lsn


def _unknown(frame: bytes) -> DecodeError:
    kind = frame[:1] + frame[_HEADER_SIZE : _HEADER_SIZE + 1]
    return DecodeError(f"cannot decode a replication frame of kind {kind!r} and {len(frame)} bytes")
