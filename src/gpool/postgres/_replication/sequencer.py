"""From a replication link's frames to events with positions. No I/O.

Invariants:

- Every LSN given out is one that the server sent as a boundary: the start or end of a
  commit, the end of a lone message, or a keepalive's. None is computed, and none is a row's.
- An event is held back until the next message shows whether it ends its transaction.
- `reached` never passes an event that is not yet in `events`.
"""

import math
import struct

from ...cdc import DecodeError, Event, Op
from ...cdc._event import NO_ORIGIN
from ...cdc._position import At
from .pgoutput import Decoder, LoneMessage

EPOCH = 946_684_800_000_000  # PostgreSQL counts microseconds from 2000, Python from 1970.
_END_OF_TIME = 250 * 10**15  # Near the end of `datetime`.

_DATA, _KEEPALIVE, _BEGIN, _COMMIT = b"wkBC"
_HEADER_SIZE = 25
# Each of these reads a whole frame, and refuses one of another length.
_keepalive = struct.Struct("!xQ8x?").unpack
_begin = struct.Struct("!26xQqI").unpack
_commit = struct.Struct("!27xQQ8x").unpack
_MESSAGE = Op.MESSAGE


class Sequencer:
    def __init__(self, resume: At, *, typed: bool = False, messages: bool = False) -> None:
        self.events: list[Event] = []
        self.reached = 0  # The last boundary between transactions.
        self.received = 0
        self.reply_wanted = False
        # The first frame that starts anything at or past `limit` is set aside in `deferred`.
        self.limit: float = math.inf
        self.deferred: bytes | None = None
        self._decode = Decoder(typed=typed).decode
        self._resume = resume
        self._messages = messages
        self._commit_lsn: int | None = None
        self._origin = NO_ORIGIN
        self._index = 0
        self._skip = 0
        self._held: Event | None = None

    @property
    def in_transaction(self) -> bool:
        return self._commit_lsn is not None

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
        except (IndexError, struct.error):
            raise _unknown(frame) from None

    def _change(self, event: Event) -> None:
        if (lsn := self._commit_lsn) is None:
            raise DecodeError("a change came outside any transaction")
        self._index = index = self._index + 1
        if index <= self._skip or (event.op is _MESSAGE and not self._messages):
            return
        event._at = lsn, index
        event._origin = self._origin
        if self._held is not None:
            self.events.append(self._held)
        self._held = event

    def _begin(self, frame: bytes) -> None:
        lsn, time, xid = _begin(frame)
        if self._admit(lsn, frame):
            self._commit_lsn = lsn
            self._origin = xid, time + EPOCH if -EPOCH <= time < _END_OF_TIME else None
            self._index = 0
            self._skip = self._resume[1] if lsn == self._resume[0] else 0

    def _commit(self, frame: bytes) -> None:
        lsn, end_lsn = _commit(frame)
        if lsn != self._commit_lsn or end_lsn <= lsn:
            raise DecodeError("a commit does not match the transaction that was begun")
        self._end(end_lsn, self._held)
        self._commit_lsn = self._held = None

    def _lone_message(self, message: LoneMessage, frame: bytes) -> None:
        if self._admit(message.end_lsn, frame):
            self._end(message.end_lsn, message.event if self._messages else None)

    def _keepalive(self, frame: bytes) -> None:
        if frame[0] != _KEEPALIVE:
            raise _unknown(frame)
        lsn, reply_wanted = _keepalive(frame)
        if reply_wanted:
            self.reply_wanted = True
        if lsn > self.reached or lsn >= self.limit:  # Most only repeat the end of a commit.
            self.received = max(self.received, lsn)
            if self._commit_lsn is None and self._admit(lsn, frame):
                self._end(lsn, None)

    def _admit(self, lsn: int, frame: bytes) -> bool:
        if self._commit_lsn is not None:
            raise DecodeError("a transaction was cut short by another")
        if lsn >= self.limit:
            self.deferred = frame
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
