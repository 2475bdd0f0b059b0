"""The life of a temporary server, and of its standbys."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from .._api.errors import Error
from .._util import checks
from ._programs import find_programs, unprivileged

_DEFAULTS = {"wal_level": "logical", "fsync": "off", "listen_addresses": "127.0.0.1"}
_STANDBY_DEFAULTS = {
    "hot_standby_feedback": "on",  # Decoding on a standby, and syncing slots, both need it.
    "wal_receiver_status_interval": "1s",
    "wal_retrieve_retry_interval": "100ms",
    # Once promoted, a standby that inherited this would wait for standbys that it does not have.
    "synchronous_standby_names": "",
}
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
        if self._is_running():
            return
        process = self._process = self._spawn(
            "postgres", "-D", self._data, "-p", str(self._port), "-k", self._folder
        )
        self._wait_until(lambda: self._is_ready(process.pid), "PostgreSQL did not start")

    def stop(self, mode: Literal["smart", "fast", "immediate"] = "fast") -> None:
        """Stop the server as `pg_ctl stop -m` would, and wait. `"immediate"` is a crash."""
        checks.reject_unknown([mode], _SIGNALS, "mode")
        if self._process is not None:
            self._process.send_signal(signal.Signals[_SIGNALS[mode]])
            try:
                self._process.wait(_PATIENCE)
            except subprocess.TimeoutExpired:
                raise self._failure("PostgreSQL did not stop") from None

    @contextmanager
    def standby(self, **settings: object) -> Iterator["Server"]:
        """Run a streaming standby of this server, for the length of a `with` block.

        It starts as a copy of this server, settings included, and `settings` go over those.
        It streams through a physical slot, which `primary_slot_name` can name.
        """
        if not self._is_running():
            raise Error("cannot copy a server that is stopped: call start() first")
        if not all((self._programs / name).is_file() for name in ("pg_basebackup", "psql")):
            raise Error(f"a standby needs pg_basebackup and psql, which {self._programs} lacks")
        with _empty_server(self._programs, settings.pop("port", 0)) as standby:
            slot = str(settings.setdefault("primary_slot_name", f"standby_{standby._port}"))
            self._sql("SELECT pg_create_physical_replication_slot(:'slot', true)", slot)
            try:
                standby._copy(self.conninfo, settings)
                standby.start()
                standby._wait_until(lambda: self._is_streaming(slot), "the standby did not connect")
                yield standby
            finally:
                standby.stop("immediate")
                self._drop_slot(slot)

    def promote(self) -> None:
        """Make this standby a primary, and wait until it takes writes.

        The server that it followed is left as it is, running or not.
        """
        if not (self._data / "standby.signal").exists():
            raise Error("cannot promote a server that is not a standby")
        if not self._is_running():
            raise Error("cannot promote a standby that is stopped: call start() first")
        self._run("pg_ctl", "promote", "--wait", "-D", self._data)

    def _create(self, settings: Mapping[str, object]) -> None:
        options = "--username=postgres --auth=trust --encoding=UTF8 --locale=C --no-sync"
        self._run("initdb", "-D", self._data, *options.split())
        self._configure("postgresql.conf", _DEFAULTS | dict(settings))

    def _copy(self, upstream: str, settings: Mapping[str, object]) -> None:
        options = "--checkpoint=fast --no-sync --no-manifest"
        self._run("pg_basebackup", "-d", upstream, "-D", self._data, *options.split())
        (self._data / "standby.signal").touch()
        defaults = _STANDBY_DEFAULTS | {"primary_conninfo": upstream}
        if int((self._data / "PG_VERSION").read_text()) >= 17:
            defaults["synchronized_standby_slots"] = ""  # As with synchronous_standby_names.
        # This file is read last, and the copy may hold what ALTER SYSTEM set on the original.
        self._configure("postgresql.auto.conf", defaults | dict(settings))

    def _configure(self, file_name: str, settings: Mapping[str, object]) -> None:
        with (self._data / file_name).open("a", encoding="utf-8") as file:
            for name, value in settings.items():
                escaped = str(value).replace("\\", "\\\\").replace("'", "''").replace("\n", "\\n")
                file.write(f"{name} = '{escaped}'\n")

    def _is_streaming(self, slot: str) -> bool:
        query = """
            SELECT 1 FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid
            WHERE slot_name = :'slot' AND state IN ('catchup', 'streaming')
        """
        return bool(self._sql(query, slot))

    def _drop_slot(self, slot: str) -> None:
        """Drop a departed standby's slot, which would hold back vacuum and keep WAL for ever."""
        where = "FROM pg_replication_slots WHERE slot_name = :'slot'"
        if not self._is_running():  # Its port may be somebody else's by now.
            return
        with suppress(Error):  # It may be frozen, or on its way down.
            self._sql(f"SELECT pg_terminate_backend(active_pid, 5000) {where}", slot)
            self._sql(f"SELECT pg_drop_replication_slot(slot_name) {where}", slot)

    def _sql(self, query: str, slot: str) -> str:
        """Run a query in which `:'slot'` stands for a slot's name, and return what it printed."""
        options = "--no-psqlrc --tuples-only --no-align --set=ON_ERROR_STOP=1"
        conninfo = f"{self.conninfo} connect_timeout=5"
        answer = subprocess.run(
            [self._programs / "psql", *options.split(), f"--set=slot={slot}", "-d", conninfo],
            input=query,
            capture_output=True,
            text=True,
        )
        if answer.returncode:
            raise Error(f"cannot manage the standby's slot: {answer.stderr.strip()}")
        return answer.stdout.strip()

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

    def _wait_until(self, condition: Callable[[], bool], otherwise: str) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            if not self._is_running() or time.monotonic() > deadline:
                raise self._failure(otherwise)
            time.sleep(0.01)

    def _is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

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
    with _empty_server(find_programs(), settings.pop("port", 0)) as server:
        server._create(settings)
        server.start()
        yield server


@contextmanager
def _empty_server(programs: Path, port: object) -> Iterator[Server]:
    """Yield a server that has no data yet, and see that nothing of it outlives the block."""
    account = unprivileged()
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
    server = Server(programs, folder, int(str(port)) or _free_port())
    try:
        yield server
    finally:
        try:
            server.stop("immediate")
        finally:
            janitor.communicate(b"\n")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # A connection that the listener's side closes first leaves the port in TIME_WAIT. For a
        # while the system then offers it to nobody else, and yet a server can ask for it.
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return int(listener.getsockname()[1])
