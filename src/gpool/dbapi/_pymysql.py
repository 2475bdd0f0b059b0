"""PyMySQL's connection, with what gpool needs beyond its documented API.

All use of its private names is here, and is why the extra has an upper bound. PyMySQL has no public
way to allow several statements for one call only, or to give up the rows of a lost connection.
"""

import os
import socket
import ssl
import struct
from typing import Any

try:
    import pymysql
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'vendor="mysql" needs PyMySQL: install gpool\'s "mysql" extra, or pip install PyMySQL',
        name=error.name,
    ) from error
from pymysql.constants import CLIENT, COMMAND, SERVER_STATUS

from ._mysql_url import Target

# Older ones go on in the clear if the server offers no TLS, whatever was asked for.
if pymysql.VERSION[:2] < (1, 2):
    raise ImportError('vendor="mysql" needs PyMySQL 1.2, which gpool\'s "mysql" extra installs')

__all__ = ["Link", "open_socket", "pymysql"]


class Link(pymysql.Connection):  # type: ignore[type-arg,unused-ignore]
    server_status: int
    _result: Any
    _sock: socket.socket | None

    def __init__(self, target: Target) -> None:
        """Prepare to connect. `connect(sock)` does the rest."""
        self._tls = target.tls
        super().__init__(
            host=target.host,
            port=target.port,
            user=target.user,
            password=target.password,
            database=target.database,
            charset="utf8mb4",
            autocommit=True,
            client_flag=CLIENT.FOUND_ROWS,  # UPDATE counts the rows that it matched, as elsewhere.
            ssl=target.tls if target.tls_required else None,
            ssl_disabled=target.tls is None,
            defer_connect=True,
        )
        self._secure = target.unix_socket is not None  # A password may go over it as it is.

    def _create_ssl_ctx(self, options: object) -> ssl.SSLContext | None:
        """Where TLS is only preferred, PyMySQL would load every system certificate each time."""
        return self._tls

    @property
    def in_transaction(self) -> bool:
        """As of the last answer that had no rows and was no error."""
        return bool(self.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS)

    @property
    def backslashes_escape(self) -> bool:
        return not self.server_status & SERVER_STATUS.SERVER_STATUS_NO_BACKSLASH_ESCAPES

    @property
    def status_is_fresh(self) -> bool:
        return self._result is None or self._result.server_status is not None

    @property
    def had_warnings(self) -> bool:
        return self._result is not None and bool(self._result.warning_count)

    def allow_scripts(self, allow: bool) -> None:
        this: Any = self
        this._execute_command(COMMAND.COM_SET_OPTION, struct.pack("<H", not allow))
        this._read_packet()

    def drop_socket(self) -> None:
        """Close this process's descriptor, sending nothing and taking no lock."""
        if self._sock is not None and (descriptor := self._sock.detach()) >= 0:
            os.close(descriptor)

    def forget_results(self) -> None:
        """After an error none will follow, but PyMySQL would wait for them, even in `__del__`."""
        if self._result is not None:
            self._result.unbuffered_active = self._result.has_next = False


def open_socket(target: Target, timeout: float | None) -> socket.socket:
    if target.unix_socket is None:
        sock = socket.create_connection((target.host, target.port), timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    else:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.settimeout(timeout)
            sock.connect(target.unix_socket)
        except OSError:
            sock.close()
            raise
    sock.settimeout(None)
    return sock
