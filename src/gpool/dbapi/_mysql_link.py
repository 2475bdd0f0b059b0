"""The half of MySQL's driver that connects, closes, and stops a running statement.

A statement is stopped by a KILL on a second connection. SLEEP, BENCHMARK and GET_LOCK swallow a
KILL QUERY, and the server goes on with whatever follows them. Where further statements could
commit, the whole connection is killed instead.
"""

import math
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import replace

import trio

from .._api import errors as _errors
from ._driver import Driver, Stopped
from ._mysql_url import Target
from ._pymysql import Link, open_socket, pymysql

Hook = Callable[[dict[str, str]], Awaitable[object]]

_WHICH_SERVER = "SELECT @@hostname, @@port, @@server_id"

_ACCESS_DENIED = 1045
_NO_SUCH_THREAD = 1094
_SERVER_GONE = 2006

_GOODBYE_TIMEOUT = 1.0
_UPTIME_ERROR = 2.0  # The server counts whole seconds, on a clock of its own.


class ConnectError(_errors.ConnectError, pymysql.OperationalError):
    pass


class LinkDriver(Driver):
    connect_error = ConnectError

    def __init__(self, target: Target, connect_timeout: float, before_connect: Hook | None) -> None:
        super().__init__()
        self._given = self._target = target  # As the URL has it, and as the hook has changed it.
        self._timeout = None if connect_timeout == math.inf else connect_timeout
        self._before_connect = before_connect
        self._token = trio.lowlevel.current_trio_token()
        self._server: object = None
        self._connected_at = math.inf
        self._could_commit_after_kill = False
        # Duplicates of PyMySQL's sockets, which it may close at any time. Shutting one down
        # wakes a thread that is blocked on the original.
        self._sockets: list[socket.socket] = []
        self._sockets_lock = threading.Lock()
        self._severed = False

    async def prepare(self) -> None:
        self._target = await self._ask_hook()

    async def _ask_hook(self) -> Target:
        if self._before_connect is None:
            return self._given
        await self._before_connect(params := self._given.params())
        return self._given.with_params(params)

    def connect(self) -> None:
        try:
            self.raw = self._open_link(self._target)
            self.backend_pid = self.raw.thread_id()
            self._server = _which_server(self.raw)
            self._connected_at = time.monotonic()
        except Exception as error:  # PyMySQL can raise anything at a server of another kind.
            reason = error.args[-1] if isinstance(error, pymysql.Error) else error
            raise ConnectError(f"cannot connect to {self._target.label}: {reason}") from error

    def _open_link(self, target: Target) -> Link:
        with open_socket(target, self._timeout) as sock:
            with self._sockets_lock:
                if self._severed:
                    raise Stopped
                self._sockets.append(sock.dup())
            link = Link(target)
            link.connect(sock.dup())
        return link

    def is_alive(self) -> bool:
        """The server sends nothing to an idle connection, unless it is closing it."""
        try:
            self._sockets[0].recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return not self.lost
        except OSError:
            pass
        return False

    def ping(self) -> None:
        self.raw.ping(reconnect=False)

    def sever(self) -> None:
        with self._sockets_lock:
            self._severed = True
            for sock in self._sockets:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """A child's descriptors would keep the connection, and its locks, if the parent died."""
        super().disown()
        for sock in self._sockets:
            sock.close()
        if self.raw is not None:
            self.raw.drop_socket()

    def _close(self) -> None:
        try:
            if self.raw is not None:
                self.raw.forget_results()
                self.raw.close()
                with suppress(OSError):  # The server counts the connection until it hangs up.
                    self._sockets[0].settimeout(_GOODBYE_TIMEOUT)
                    while self.live is None and self._sockets[0].recv(65536):
                        pass
        finally:
            self._close_sockets(keep=0)

    def _close_sockets(self, keep: int) -> None:
        with self._sockets_lock:
            while len(self._sockets) > keep:
                self._sockets.pop().close()

    def _stop(self) -> None:
        try:
            with closing(self._open_second_link()) as link, link.cursor() as cursor:
                self._check_same_server(link)
                if self._could_commit_after_kill:
                    self.lost = True
                    cursor.execute("KILL CONNECTION %s", (self.backend_pid,))
                else:
                    cursor.execute("KILL QUERY %s", (self.backend_pid,))
        except pymysql.Error as error:
            if error.args[0] != _NO_SUCH_THREAD:
                raise
        finally:
            self._close_sockets(keep=1)

    def _open_second_link(self) -> Link:
        """The password that opened this connection may have expired since."""
        try:
            return self._open_link(replace(self._target, database=None))
        except pymysql.OperationalError as error:
            if self._before_connect is None or error.args[0] != _ACCESS_DENIED:
                raise
        fresh = trio.from_thread.run(self._ask_hook_again, trio_token=self._token)
        self._target = replace(self._target, user=fresh.user, password=fresh.password)
        return self._open_link(replace(self._target, database=None))

    async def _ask_hook_again(self) -> Target:
        with trio.fail_after(self._timeout or math.inf):
            return await self._ask_hook()

    def _check_same_server(self, link: Link) -> None:
        """Anywhere else, this connection's id would be somebody else's."""
        age = time.monotonic() - self._connected_at
        if _which_server(link) != self._server:
            raise pymysql.OperationalError("KILL QUERY would have reached another server")
        if _uptime(link) + _UPTIME_ERROR < age:
            raise pymysql.OperationalError("KILL QUERY would have reached a restarted server")

    def lost_error(self) -> Exception:
        return pymysql.OperationalError(_SERVER_GONE, "the connection has been lost")


def _uptime(link: Link) -> float:
    with link.cursor() as cursor:
        cursor.execute("SHOW GLOBAL STATUS LIKE 'Uptime'")
        return float(row[1]) if (row := cursor.fetchone()) else math.inf


def _which_server(link: Link) -> object:
    with link.cursor() as cursor:
        cursor.execute(_WHICH_SERVER)
        return cursor.fetchone()
