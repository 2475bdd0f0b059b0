"""`copy_out`: the bytes of a COPY TO STDOUT."""

from __future__ import annotations

from typing import TYPE_CHECKING

import psycopg

from .._wire.link import COPY_OUT, COPYING, check
from .stream import Stream

if TYPE_CHECKING:
    from .connection import Connection

_BYTES_PER_CHUNK = 65536


class CopyOut(Stream[bytes]):
    _usage = "x.copy_out(...) as chunks"
    _copying = True

    async def _start(self, conn: Connection, sql: str) -> None:
        session = conn._session
        if (await session.run_script(session.encode(sql))).status != COPY_OUT:
            raise psycopg.ProgrammingError("copy_out needs a statement like COPY ... TO STDOUT")

    async def _read(self, conn: Connection) -> None:
        link = conn._session.link
        if not self._copying:
            if check(await link.collect())[-1].status in COPYING:
                raise psycopg.ProgrammingError("copy_out takes one COPY statement")
            self._exhausted = True
            return
        # libpq's buffer grows without limit unless it is emptied before each read.
        chunk = bytearray()
        while len(chunk) < _BYTES_PER_CHUNK:
            size, data = link.pgconn.get_copy_data(1)
            if size <= 0:
                self._copying = size == 0
                break
            chunk += data
        if chunk:
            self._ready.append(bytes(chunk))
        elif self._copying:
            await link.read()
