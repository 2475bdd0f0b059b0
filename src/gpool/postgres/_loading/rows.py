"""Turning the lines that COPY sends into `Op.READ` events."""

import sys
from collections.abc import Sequence

from psycopg.abc import Buffer

from ...cdc import Event, Op
from ...cdc._buffer import EventBuffer
from ...cdc._event import RawRows, Subject, Values, new_event
from ...cdc._position import At
from .._pgoutput.values import ERRORS, converter, recoding, split_copy_line
from .._wire.link import Link


def take_lines(link: Link, max_rows: int, max_bytes: int) -> tuple[list[Buffer], int]:
    """Return the lines of a COPY that libpq has, up to a limit, and libpq's last status.

    That is 0 if more must be read first, -1 if the COPY is over, and otherwise more than 0.
    """
    get, size = link.pgconn.get_copy_data, 1
    lines: list[Buffer] = []
    for _ in range(max_rows):
        size, line = get(1)
        if size <= 0:
            break
        lines.append(line)
        if (max_bytes := max_bytes - size) <= 0:
            break
    return lines, size


class RowEvents:
    """Gives one table's rows the columns and values that its changes have."""

    def __init__(self, subject: Subject, typed: bool, codec: str, *, raw: bool) -> None:
        self._subject = subject
        self._codec = codec
        self._raw = raw
        self._names = [column.name for column in subject.columns]
        types = [(each.name, each.base_type_oid or each.type_oid) for each in subject.columns]
        self._convert = recoding(codec, converter(types) if typed else None)

    def room_in(self, buffer: EventBuffer) -> int:
        """Return how many lines the buffer can take now."""
        return sys.maxsize if self._raw else buffer.capacity - buffer.count

    def make(self, lines: Sequence[Buffer], at: At) -> list[Event]:
        subject, names, convert, op = self._subject, self._names, self._convert, Op.READ
        if self._raw:
            text = b"".join(lines)
            if self._codec != "utf-8":
                text = text.decode(self._codec, ERRORS).encode("utf-8", ERRORS)
            return [RawRows(subject, text, len(lines), at)]
        events = []
        for line in lines:
            row: Values = dict(zip(names, split_copy_line(line), strict=False))
            if convert is not None:
                convert(row)
            events.append(new_event(op, subject, None, row, len(line), at))
        return events
