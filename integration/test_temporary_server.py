import os
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

import gpool
from gpool.testing import temporary_server

from .support.servers import run_sql
from .support.waiting import until


def test_a_server_takes_settings_restarts_and_vanishes():
    with temporary_server(work_mem="7MB", cluster_name="it's") as server:
        server.stop("immediate")
        with pytest.raises(psycopg.OperationalError):
            run_sql(server.conninfo, "SELECT 1")
        server.start()
        shown = [
            run_sql(server.conninfo, f"SHOW {name}")
            for name in ("wal_level", "work_mem", "cluster_name")
        ]
        assert shown == [[("logical",)], [("7MB",)], [("it's",)]]
        [(folder,)] = run_sql(server.conninfo, "SHOW data_directory")
    assert not Path(folder).parent.exists()


def test_a_bad_setting_or_folder_is_explained(monkeypatch):
    with pytest.raises(gpool.Error, match="no_such_setting"), temporary_server(no_such_setting=1):
        pass
    monkeypatch.setenv("GPOOL_PG_BIN", "/nowhere")
    with pytest.raises(gpool.Error, match="GPOOL_PG_BIN"), temporary_server():
        pass


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
async def test_nothing_is_left_when_the_program_is_interrupted_or_killed(how):
    source = """if True:
        import gpool.testing, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with gpool.testing.temporary_server() as server:
            print(server.conninfo, flush=True)
            time.sleep(600)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-c", source], start_new_session=True, **pipes) as child:
        conninfo = child.stdout.readline()
        [(folder,)] = run_sql(conninfo, "SHOW data_directory")
        os.killpg(child.pid, how)  # To the whole group, as a terminal sends it.
    await until(lambda: not Path(folder).parent.exists())
    assert psycopg.pq.PGconn.ping(conninfo.encode()) == psycopg.pq.Ping.NO_RESPONSE
