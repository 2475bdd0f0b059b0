"""A healthy stream keeps going, and one that cannot says why."""

import subprocess
import sys
import textwrap

import psycopg
import pytest
import trio
from psycopg.conninfo import make_conninfo

import gpool
from gpool.cdc import Op

from ..support.waiting import until
from .helpers import Replica, Source, has_id, ids, is_load_end, span, take, take_until

PROGRAM = """
import os, resource, sys, trio, gpool

async def main():
    options = dict(slot_name=sys.argv[2], publication_name="pub", reconnect_timeout=0.5)
    async with gpool.open_subscriber(sys.argv[1], **options) as subscriber:
{}

trio.run(main)
"""


async def run_program(source, body):
    program = PROGRAM.format(textwrap.indent(textwrap.dedent(body), " " * 8))
    command = [sys.executable, "-u", "-c", program, source.dsn, source.slot]
    with trio.fail_after(30):
        run = await trio.run_process(
            command, capture_stdout=True, stderr=subprocess.STDOUT, check=False
        )
    return run.stdout.decode()


@pytest.mark.parametrize("refusal", ["NOLOGIN", "CONNECTION LIMIT 0"])
async def test_a_backlogged_stream_outlasts_refused_logins(source, role, refusal):
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    attempts = []

    async def count(params):
        attempts.append(params)

    dsn = make_conninfo(source.dsn, user=role, password="secret")
    # With no listed table to watch, each attempt is the stream's look for a shutdown.
    options = {"create_publication": False, "before_connect": count, "reconnect_timeout": 0}
    async with source.stream(dsn, buffer=8, **options) as stream:
        source.sql(f"ALTER ROLE {role} {refusal}")
        source.insert(1, 6000, width=1900)
        attempts.clear()
        await until(lambda: len(attempts) >= 2)
        assert ids(await take(stream, 6000)) == span(1, 6000)


async def test_a_load_that_never_gets_a_connection_raises_with_the_cause(new_server):
    source = Source(new_server(max_wal_senders=1).conninfo)
    async with source.stream(reconnect_timeout=0.5, patience=15) as stream:
        stream.request_snapshot("items")
        with pytest.raises(gpool.ConnectError, match="max_wal_senders"):
            await anext(stream)


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory as Linux does")
async def test_a_row_too_large_for_memory_raises_with_the_cause(source):
    await source.prepare()
    source.insert(1, width=40_000_000)
    printed = await run_program(
        source,
        """
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 30_000_000,) * 2)
        async with subscriber.subscribe() as stream:
            await anext(stream)
        """,
    )
    assert "ConnectError: the stream could not go on" in printed and "allocate memory" in printed


async def test_outages_with_progress_between_them_do_not_add_up(source):
    async with source.stream(reconnect_timeout=1) as stream:
        deadline, count = trio.current_time() + 1.5, 0
        while trio.current_time() < deadline:
            source.terminate_senders()
            source.insert(count := count + 1)
            assert ids(await take(stream, 1)) == [count]


async def test_a_forked_child_is_refused_and_its_parent_misses_nothing(source):
    await source.prepare()
    source.insert(1, 3)
    printed = await run_program(
        source,
        """
        async with subscriber.subscribe() as stream:
            if (child := os.fork()) == 0:
                for loop in (stream, stream.batches(), stream.transactions()):
                    try:
                        await anext(aiter(loop))
                    except gpool.Error as error:
                        print(error)
                os._exit(0)
            os.waitpid(child, 0)
            print([(await anext(stream)).after["id"] for _ in range(3)])
        """,
    )
    assert printed.count("open a subscriber in each process") == 3
    assert printed.endswith("['1', '2', '3']\n")


async def test_a_load_outlasts_the_servers_tcp_user_timeout(source):
    source.set("tcp_user_timeout = '300ms'")
    source.insert(1, 6000, width=1900)
    async with source.stream(snapshot=True, reconnect_timeout=0) as stream:
        await trio.sleep(2)  # The consumer's pause is what is under test.
        assert len(await take_until(stream, is_load_end)) == 6002


async def test_a_service_file_overrides_the_default_keepalives(source, tmp_path, monkeypatch):
    (tmp_path / "services").write_text("[mine]\nkeepalives_idle=7\ntcp_user_timeout=9000\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    links = set()

    async def note(params):
        links.add((params["keepalives_idle"], params["tcp_user_timeout"]))

    await source.prepare(dsn=make_conninfo(source.dsn, service="mine"), before_connect=note)
    assert links == {("7", "9000")}


@pytest.mark.postgres(15)
async def test_a_load_needs_grants_on_the_published_columns_alone(source, role):
    source.insert(1)
    source.sql("CREATE PUBLICATION pub FOR TABLE items (id)")
    dsn = make_conninfo(source.dsn, user=role, password="secret")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="SELECT on each column"):
        await source.prepare(dsn=dsn, snapshot=True)
    source.sql(f"GRANT SELECT (id) ON items TO {role}")
    async with source.stream(dsn, snapshot=True) as stream:
        assert (await take(stream, 2))[1].after == {"id": "1"}


@pytest.mark.filterwarnings("ignore:shop.t is in `tables`")
@pytest.mark.parametrize("swap", ["", "ALTER SCHEMA staging RENAME TO shop"])
async def test_a_load_reads_the_published_table_through_a_schema_rename(source, swap):
    source.insert(1, 6000, width=1900)
    for schema in ("shop", "staging"):
        source.sql(f"""
            CREATE SCHEMA {schema}; CREATE TABLE {schema}.t (LIKE items INCLUDING ALL);
            INSERT INTO {schema}.t VALUES (1, '{schema}')""")
    replica = Replica()
    async with source.stream(snapshot=True, tables=["items", "shop.t"]) as stream:
        source.sql(f"ALTER SCHEMA shop RENAME TO old; {swap}")
        replica.apply(await take_until(stream, is_load_end))
    assert replica.tables["t"] == {"1": {"id": "1", "name": "shop"}}


async def test_a_request_for_many_tables_looks_at_each_name_a_few_times(source):
    class Counted(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return str.__eq__(self, other)

    tables = [("public", Counted(f"t{number}")) for number in range(200)]
    source.sql("".join(f"CREATE TABLE {table} ();" for _, table in tables))
    source.sql("CREATE PUBLICATION pub FOR ALL TABLES WITH (publish = 'insert')")
    async with source.stream(create_publication=False) as stream:
        stream.request_snapshot(*tables)
        assert len(await take_until(stream, is_load_end)) == 201
    assert Counted.comparisons <= 10 * len(tables)


async def test_a_request_may_name_a_table_that_was_published_from_elsewhere(source):
    source.sql("CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (7)")
    async with source.stream() as stream:
        source.sql("ALTER PUBLICATION pub ADD TABLE late")
        stream.request_snapshot("late")
        assert ids(await take_until(stream, is_load_end)) == [7]
        stream.request_snapshot("mistyped")
        with pytest.raises(gpool.InvalidConfigError, match=r"mistyped.*add_tables"):
            await anext(stream)


async def test_instruments_hear_of_reconnects_with_their_cause_and_of_loads(source):
    records = []

    class Recorder(gpool.Instrument):
        stream_reconnected = load_started = load_finished = staticmethod(records.append)

    source.insert(1, 6000, width=1900)
    async with source.stream(snapshot=True, instruments=[Recorder()]) as stream:
        await until(lambda: stream.statistics().loaded_rows)
        source.sql("DELETE FROM items WHERE id > 3")
        source.terminate_senders()
        await take_until(stream, is_load_end)
        source.insert(4)
        await take_until(stream, has_id(4))
        source.terminate_senders()
        source.insert(5)
        assert (await anext(stream)).op is Op.INSERT
        assert stream.statistics().reconnects == 2
    started, broken, first, restarted, finished, second = records
    assert (
        started == restarted == gpool.LoadStarted(slot_name=source.slot, tables=("public.items",))
    )
    assert broken.error is first.error and 0 < broken.rows < 6000
    assert (finished.rows, finished.error) == (3, None)
    assert isinstance(second.error, psycopg.errors.AdminShutdown) and second.duration > 0
