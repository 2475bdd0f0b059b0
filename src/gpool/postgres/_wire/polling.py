"""Waiting on libpq's sockets.

libpq may close its socket inside any call, too early to tell trio. So trio only ever
sees a duplicate, which gpool closes itself.
"""

import socket
from collections.abc import Callable

import trio
from psycopg import pq
from psycopg.pq.abc import PGcancelConn, PGconn


def duplicate(fd: int) -> socket.socket:
    sock = socket.socket(fileno=socket.dup(fd))
    sock.setblocking(False)
    return sock


def close_socket(sock: socket.socket) -> None:
    if sock.fileno() >= 0:
        trio.lowlevel.notify_closing(sock)
        sock.close()


async def handshake(conn: PGconn | PGcancelConn, poll: Callable[[], int]) -> bool:
    """Drive a started connect or cancel request to its end, and say if it succeeded."""
    state: int = pq.PollingStatus.WRITING
    while conn.status != pq.ConnStatus.BAD:
        sock = duplicate(conn.socket)  # Any poll may have replaced the socket.
        try:
            if state == pq.PollingStatus.READING:
                await trio.lowlevel.wait_readable(sock)
            else:
                await trio.lowlevel.wait_writable(sock)
        finally:
            close_socket(sock)
        if (state := poll()) == pq.PollingStatus.OK:
            return True
    return False


async def wait_for_hang_up(sock: socket.socket) -> None:
    """Discard input until the peer closes, which a backend does only as its process ends."""
    while sock.fileno() >= 0:
        await trio.lowlevel.wait_readable(sock)
        try:
            if not sock.recv(65536):
                return
        except BlockingIOError:
            pass
        except OSError:
            return
