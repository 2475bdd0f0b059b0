"""The life of a temporary server."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from .. import _options
from .._errors import Error
from ._programs import find_programs, unprivileged

_DEFAULTS = {"wal_level": "logical", "fsync": "off", "listen_addresses": "127.0.0.1"}
_SIGNALS = {"smart": "SIGTERM", "fast": "SIGINT", "immediate": "SIGQUIT"}
_PATIENCE = 60.0

# Cleans up when told to, or when its input closes because this process was killed.
_JANITOR = 'read _; "$0/pg_ctl" stop -m immediate -D "$1/data"; rm -rf "$1" || rm -rf "$1"'


class Server:
    """A local PostgreSQL that trusts every loopback connection. Its methods block."""

    conninfo: str
    """`key=value` pairs that connect as the superuser."""

    def __init__(self, programs: Path, folder: Path, port: int) -> None:
        self.conninfo = f"host=127.0.0.1 port={port} user=postgres dbname=postgres"
        self._programs = programs
        self._folder = folder
        self._data = folder / "data"
        self._port = port
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the server, unless it is running, and wait until it takes connections."""
        if self._process is not None and self._process.poll() is None:
            return
        self._process = self._spawn(
            "postgres", "-D", self._data, "-p", str(self._port), "-k", self._folder
        )
        deadline = time.monotonic() + _PATIENCE
        while not self._is_ready(self._process.pid):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._failure("PostgreSQL did not start")
            time.sleep(0.01)

    def stop(self, mode: Literal["smart", "fast", "immediate"] = "fast") -> None:
        """Stop the server as `pg_ctl stop -m` would, and wait. `"immediate"` is a crash."""
        _options.reject_unknown([mode], _SIGNALS, "mode")
        if self._process is not None:
            self._process.send_signal(signal.Signals[_SIGNALS[mode]])
            try:
                self._process.wait(_PATIENCE)
            except subprocess.TimeoutExpired:
                raise self._failure("PostgreSQL did not stop") from None

    def _create(self, settings: Mapping[str, object]) -> None:
        options = "--username=postgres --auth=trust --encoding=UTF8 --locale=C --no-sync"
        self._run("initdb", "-D", self._data, *options.split())
        with (self._data / "postgresql.conf").open("a", encoding="utf-8") as file:
            for name, value in settings.items():
                escaped = str(value).replace("\\", "\\\\").replace("'", "''").replace("\n", "\\n")
                file.write(f"{name} = '{escaped}'\n")

    def _run(self, program: str, *args: str | Path) -> None:
        process = self._spawn(program, *args)
        try:
            if process.wait():
                raise self._failure(f"{program} failed")
        finally:
            process.terminate()  # Still running only after Ctrl-C.
            process.wait()

    def _spawn(self, program: str, *args: str | Path) -> subprocess.Popen[bytes]:
        with (self._folder / "log").open("ab") as log:
            try:
                return subprocess.Popen(
                    [self._programs / program, *args],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=self._folder,
                    start_new_session=True,  # Ctrl-C is for the program, which then stops this.
                    **unprivileged(),
                )
            except PermissionError as error:
                raise Error(
                    f"cannot run {self._programs / program}; under root it runs as `nobody`, "
                    "so it must be in a folder that every user can enter"
                ) from error

    def _is_ready(self, pid: int) -> bool:
        with suppress(FileNotFoundError, IndexError):
            lines = (self._data / "postmaster.pid").read_text().splitlines()
            return lines[0] == str(pid) and lines[7].strip() in ("ready", "standby")
        return False

    def _failure(self, what: str) -> Error:
        log = (self._folder / "log").read_text(errors="replace")
        return Error(f"{what}. Its log ends:\n{log[-2000:]}")


@contextmanager
def temporary_server(**settings: object) -> Iterator[Server]:
    """Run a new PostgreSQL on a free loopback port, for the length of a `with` block.

    `settings` go into `postgresql.conf`, over `wal_level=logical` and `fsync=off`. The
    server and its files are removed afterwards, even if this process is killed.
    """
    programs, account = find_programs(), unprivileged()
    folder = Path(tempfile.mkdtemp(prefix="gpool-"))
    if account:
        os.chown(folder, account["user"], account["group"])
    janitor = subprocess.Popen(
        ["sh", "-c", _JANITOR, programs, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
        **account,
    )
    server = Server(programs, folder, int(str(settings.pop("port", 0))) or _free_port())
    try:
        server._create(_DEFAULTS | settings)
        server.start()
        yield server
    finally:
        try:
            server.stop("immediate")
        finally:
            janitor.communicate(b"\n")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
