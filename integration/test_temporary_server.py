import os
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
import trio

import gpool
from gpool.testing import temporary_server
from gpool.testing._server import _free_port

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


def test_a_port_is_not_given_out_again_before_its_server_has_started():
    assert len({_free_port() for _ in range(500)}) == 500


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
        with gpool.testing.temporary_server() as server, server.standby() as standby:
            print(server.conninfo, standby.conninfo, sep="\\n", flush=True)
            time.sleep(600)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-c", source], start_new_session=True, **pipes) as child:
        conninfos = [child.stdout.readline(), child.stdout.readline()]
        folders = [Path(run_sql(each, "SHOW data_directory")[0][0]).parent for each in conninfos]
        os.killpg(child.pid, how)  # To the whole group, as a terminal sends it.
    await until(lambda: not any(folder.exists() for folder in folders))
    for conninfo in conninfos:
        assert psycopg.pq.PGconn.ping(conninfo.encode()) == psycopg.pq.Ping.NO_RESPONSE


async def test_a_chain_of_standbys_follows_a_promotion(new_server):
    primary = new_server(work_mem="7MB")
    run_sql(primary.conninfo, "CREATE TABLE t AS SELECT 1 AS n")
    run_sql(primary.conninfo, "ALTER SYSTEM SET lock_timeout = '1min'")
    run_sql(primary.conninfo, "ALTER SYSTEM SET synchronous_standby_names = 'absent'")
    with primary.standby(lock_timeout="2min") as first, first.standby() as second:
        settings = "SELECT current_setting('work_mem'), current_setting('lock_timeout')"
        assert run_sql(second.conninfo, settings) == [("7MB", "2min")]
        primary.stop()
        first.promote()
        run_sql(first.conninfo, "INSERT INTO t VALUES (2)")
        await until(lambda: run_sql(second.conninfo, "TABLE t") == [(1,), (2,)])
        with pytest.raises(gpool.Error, match="not a standby"):
            first.promote()
        second.stop()
        with pytest.raises(gpool.Error, match="stopped"):
            second.promote()
        with pytest.raises(gpool.Error, match="stopped"), primary.standby():
            pass


def test_a_standby_leaves_no_slot_behind_even_if_it_cannot_start(new_server):
    primary = new_server()
    slots = "SELECT slot_name, active FROM pg_replication_slots"
    with primary.standby(primary_slot_name="mine"):
        with pytest.raises(gpool.Error, match="exists"), primary.standby(primary_slot_name="mine"):
            pass
        assert run_sql(primary.conninfo, slots) == [("mine", True)]
    with pytest.raises(gpool.Error, match="no_such_setting"), primary.standby(no_such_setting=1):
        pass
    assert run_sql(primary.conninfo, slots) == []


@pytest.mark.postgres(17)
async def test_a_standby_syncs_failover_slots_and_decodes(new_server):
    primary = new_server(synchronized_standby_slots="a")
    create = "SELECT pg_create_logical_replication_slot(%s, 'pgoutput', failover => %s)"
    run_sql(primary.conninfo, create, "synced", True)
    with primary.standby(primary_slot_name="a", sync_replication_slots="on") as standby:

        def has(slot):
            run_sql(primary.conninfo, "SELECT pg_log_standby_snapshot()")
            advance = "SELECT pg_replication_slot_advance('synced', pg_current_wal_lsn())"
            run_sql(primary.conninfo, advance)
            ready = "NOT temporary AND confirmed_flush_lsn IS NOT NULL AND slot_name = %s"
            return run_sql(
                standby.conninfo, f"SELECT FROM pg_replication_slots WHERE {ready}", slot
            )

        await until(lambda: has("synced"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                trio.to_thread.run_sync, run_sql, standby.conninfo, create, "local", False
            )
            await until(lambda: has("local"))
        assert run_sql(standby.conninfo, "SHOW synchronized_standby_slots") == [("",)]
