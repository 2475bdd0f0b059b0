"""Waiting on libpq's sockets.

libpq may close its socket inside any call, too early to tell trio. So trio only ever
sees a duplicate, which gpool closes itself.
"""

import os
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


def cut_off(fd: int) -> None:
    """Make `fd` a socket whose peer has gone. Other descriptors of its old socket go on working."""
    dead, peer = socket.socketpair()
    with dead, peer:
        os.dup2(dead.fileno(), fd, inheritable=False)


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


async def discard_input(sock: socket.socket) -> bool:
    """Wait for input and drop it. Say whether the peer has closed, as a backend does at its end."""
    if sock.fileno() < 0:
        return True
    await trio.lowlevel.wait_readable(sock)
    try:
        return not sock.recv(2**20)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
