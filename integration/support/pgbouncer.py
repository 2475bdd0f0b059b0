"""PgBouncer in transaction mode."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo

from gpool.testing._programs import unprivileged
from gpool.testing._server import _free_port

CONFIG = """
[databases]
{dbname} = host={host} port={port} user={user} {password}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {listen_port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = {backends}
server_round_robin = 1
max_client_conn = 500
log_connections = 0
log_disconnections = 0
"""


@contextmanager
def run_pgbouncer(dsn, backends=2):
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "these tests need PgBouncer: apt-get install pgbouncer"
    with psycopg.connect(dsn) as conn:
        target = {key: getattr(conn.info, key) for key in ("dbname", "host", "port", "user")}
        password = f"password='{conn.info.password}'" if conn.info.password else ""
    port = _free_port()
    config = CONFIG.format(**target, password=password, listen_port=port, backends=backends)
    version = subprocess.check_output([program, "--version"], text=True).split()[1]
    if [int(part) for part in version.split(".")[:2]] >= [1, 21]:
        config += "max_prepared_statements = 0\n"  # Behave as the older ones do.
    conninfo = make_conninfo(dsn, host="127.0.0.1", port=port, sslmode="disable")
    with tempfile.TemporaryDirectory(prefix="gpool-") as folder:
        os.chmod(folder, 0o755)
        Path(folder, "pgbouncer.ini").write_text(config)
        command = [program, "--quiet", "pgbouncer.ini"]
        with subprocess.Popen(command, cwd=folder, **unprivileged()) as process:
            try:
                while psycopg.pq.PGconn.ping(conninfo.encode()) != psycopg.pq.Ping.OK:
                    assert process.poll() is None, "PgBouncer did not start"
                    time.sleep(0.01)
                yield conninfo
            finally:
                process.kill()
