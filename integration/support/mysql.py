"""A temporary MariaDB or MySQL on loopback. GPOOL_MYSQLD names the program, if not MariaDB's."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pymysql
import trustme

from gpool.testing._programs import unprivileged
from gpool.testing._server import _free_port

# Runs the server until its own input closes, which it also does if this process is killed.
KEEPER = 'folder=$1; shift; "$@" & read _; kill -9 $!; wait; rm -rf "$folder"'
QUICK = ["--skip-log-bin", "--innodb-flush-log-at-trx-commit=0", "--performance-schema=OFF"]


class MysqlServer:
    def __init__(self, folder, port):
        self.port = port
        self.socket = str(folder / "socket")
        self.ca = str(folder / "ca.pem")  # It has signed for the name localhost alone.
        self.url = f"mysql://root@127.0.0.1:{port}"

    def connect(self, database=None, **options):
        """Return a blocking connection, as a witness."""
        options = {"autocommit": True, "ssl_disabled": True, **options}
        return pymysql.connect(unix_socket=self.socket, user="root", database=database, **options)

    def run(self, sql, *args):
        with self.connect() as conn, conn.cursor() as cursor:
            cursor.execute(sql, args or None)
            return list(cursor.fetchall())

    @contextmanager
    def temporary_database(self):
        name = f"gpool_{uuid.uuid4().hex[:12]}"
        self.run(f"CREATE DATABASE {name}")
        try:
            yield f"{self.url}/{name}"
        finally:
            users = "SELECT id FROM information_schema.processlist WHERE db = %s"
            for (id,) in self.run(users, name):
                with suppress(pymysql.OperationalError):
                    self.run(f"KILL {id}")
            self.run(f"DROP DATABASE {name}")


def find_program():
    path = f"{os.environ['PATH']}:/usr/sbin:/usr/libexec"
    if found := os.environ.get("GPOOL_MYSQLD") or shutil.which("mariadbd", path=path):
        return os.path.abspath(found)
    raise RuntimeError("no MariaDB or MySQL: run `scripts/install mariadb`, or set GPOOL_MYSQLD")


@contextmanager
def run_mysql():
    program, account = find_program(), unprivileged()
    folder = Path(tempfile.mkdtemp(prefix="gpool-mysql-"))
    server = MysqlServer(folder, _free_port())
    authority = trustme.CA()
    authority.cert_pem.write_to_path(server.ca)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(folder / "cert")
    if account:
        os.chown(folder, account["user"], account["group"])

    common = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=16M"]
    command = [program, *common, *QUICK, "--character-set-server=utf8mb4"]
    if b"MariaDB" in subprocess.check_output([program, "--version"]):
        create = ["mariadb-install-db", *common, "--auth-root-authentication-method=normal"]
        create.append("--skip-test-db")
    else:
        create = [program, *common, "--initialize-insecure"]
        command.append("--mysqlx=OFF")  # That protocol would listen on every address.
    command += ["--bind-address=127.0.0.1", f"--port={server.port}", f"--socket={server.socket}"]
    command += [f"--ssl-cert={folder}/cert", f"--ssl-key={folder}/cert", f"--tmpdir={folder}"]
    command.append(f"--pid-file={folder}/pid")

    with (folder / "log").open("wb") as log:
        options = {"stdout": log, "stderr": log, "cwd": folder, **account}
        if subprocess.run([*create, f"--tmpdir={folder}"], **options).returncode:
            raise RuntimeError((folder / "log").read_text())
        keeper = ["sh", "-c", KEEPER, "sh", folder, *command]
        with subprocess.Popen(keeper, stdin=subprocess.PIPE, start_new_session=True, **options):
            wait_until_ready(server, folder)
            yield server


def wait_until_ready(server, folder):
    deadline = time.monotonic() + 60
    while True:
        with suppress(OSError, pymysql.OperationalError):
            # PyMySQL leaves a refused socket open, and the warning would fail some later test.
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(server.socket)
            return server.run("SELECT 1")
        if time.monotonic() > deadline or b"Aborting" in (folder / "log").read_bytes():
            raise RuntimeError((folder / "log").read_text())
        time.sleep(0.02)
