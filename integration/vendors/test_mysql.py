"""What is particular to MySQL and MariaDB."""

import random
import socket
import struct
import subprocess
import sys
import threading
import traceback

import pymysql
import pytest
import trio
import trustme

import gpool

from ..pool.helpers import at_rest, cancel_once
from ..support.waiting import until

TLS_VERSION = "SHOW SESSION STATUS LIKE 'Ssl_version'"


async def test_keys_named_arguments_and_isolation(mysql):
    async with mysql.open(max_conns=1) as pool:
        await pool.execute("CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, n int)")
        add = "INSERT INTO t (n) VALUES (%(n)s)"
        assert [(await pool.execute(add, params={"n": 0})).lastrowid for _ in "ab"] == [1, 2]
        assert (await pool.execute("UPDATE t SET n = 0")).lastrowid is None
        for level, sees_it in [("read committed", True), (None, False)]:
            async with pool.transaction(isolation=level) as tx:
                before = await tx.fetch("SELECT * FROM t")
                mysql.ask("UPDATE t SET n = n + 1")
                assert (await tx.fetch("SELECT * FROM t") != before) == sees_it


async def test_only_a_script_may_have_two_statements(mysql):
    two = "SELECT 1; DELETE FROM items"
    async with mysql.open(max_conns=1) as pool:
        with pytest.raises(pymysql.ProgrammingError, match="nowhere"):
            await pool.execute("INSERT INTO items VALUES (1, ';'); SELECT * FROM nowhere; DO 1")
        assert (await pool.execute("DO 1; SELECT 2; SELECT 3;")).rows == [(3,)]
        with pytest.raises(pymysql.ProgrammingError, match="syntax"):
            await pool.fetch(two)
    assert mysql.stored() == [1]


async def test_a_procedures_later_rows_and_errors_are_not_dropped(mysql):
    async with mysql.open(max_conns=1) as pool:
        await pool.execute("CREATE PROCEDURE one() SELECT 1")
        await pool.execute("CREATE PROCEDURE two() BEGIN SELECT 1; SELECT 2; END")
        await pool.execute("CREATE PROCEDURE bad() BEGIN SELECT 1; SELECT * FROM nowhere; END")

        async def stream(sql):
            async with pool.query(sql) as rows:
                return [row async for row in rows]

        for read in [pool.fetch, stream]:
            with pytest.raises(pymysql.NotSupportedError, match="more than one set"):
                await read("CALL two()")
            with pytest.raises(pymysql.ProgrammingError, match="nowhere"):
                await read("CALL bad()")
            assert await read("CALL one()") == [(1,)]
        assert pool.statistics().opened_connections == 1


async def test_a_loss_that_a_rollback_finds_is_the_drivers_error(mysql):
    async with mysql.open() as pool, pool.acquire() as conn:
        async with conn.transaction() as tx:
            mysql.kill(conn.backend_pid)
            await until(lambda: not mysql.connections())
            await tx.rollback()
        with pytest.raises(pymysql.OperationalError, match="lost"):
            await conn.execute("DO 1")


async def test_autocommit_is_restored_for_the_next_holder(mysql):
    async with mysql.open(max_conns=1) as pool:
        async with pool.acquire() as conn:
            await conn.execute("SET autocommit = 0")
            await conn.execute(mysql.insert, 1, "")
        await pool.execute(mysql.insert, 2, "")
        assert mysql.stored() == [2]


@pytest.mark.parametrize(
    "sql",
    [
        "LOCK TABLES other WRITE",
        "DO 1; /* x */ lock table other read",
        "FLUSH TABLES WITH READ LOCK",
        "SET TRANSACTION READ ONLY",
        "CALL read_only()",
    ],
)
async def test_locks_and_the_next_transactions_mode_do_not_reach_the_next_holder(mysql, sql):
    mysql.ask("CREATE TABLE other (n int)")
    mysql.ask("CREATE PROCEDURE read_only() SET TRANSACTION READ ONLY")
    async with mysql.open(max_conns=1) as pool:
        async with pool.acquire() as conn:
            await conn.execute(sql)
        await pool.execute(mysql.insert, 1, "")
        assert pool.statistics().opened_connections == 1
    assert mysql.stored() == [1]


def as_own_user(mysql, mysql_server, password=""):
    """The pool then logs in with no rights beyond its database."""
    user = mysql.conninfo.rpartition("/")[2]
    mysql_server.run(f"CREATE USER {user} IDENTIFIED BY %s", password)
    mysql_server.run(f"GRANT ALL ON {user}.* TO {user}")
    mysql.conninfo = mysql.conninfo.replace("root@", f"{user}@")
    return user


async def test_a_writer_that_has_become_read_only_is_left(mysql, mysql_server):
    as_own_user(mysql, mysql_server)
    async with mysql.open() as pool:
        async with pool.acquire(), pool.acquire():
            before = mysql.connections()
        with pytest.raises(pymysql.OperationalError, match="READ ONLY"):
            async with pool.transaction(read_only=True) as tx:
                await tx.execute(mysql.insert, 1, "")
        assert (await at_rest(pool)).idle_connections == len(before) == 2
        mysql_server.run("SET GLOBAL read_only = 1")
        try:
            with pytest.raises(pymysql.OperationalError, match="read-only"):
                await pool.execute(mysql.insert, 1, "")
        finally:
            mysql_server.run("SET GLOBAL read_only = 0")
        await until(lambda: not before & mysql.connections())
        await pool.execute(mysql.insert, 2, "")


async def test_a_password_that_rotates_serves_connections_and_kills(mysql, mysql_server):
    async def add_password(params):
        seen.append(dict(params))
        params.setdefault("password", password)

    seen, user = [], as_own_user(mysql, mysql_server, password := "fïrst")
    async with mysql.open(before_connect=add_password, max_conns=1) as pool:
        mysql_server.run(f"ALTER USER {user} IDENTIFIED BY %s", password := "second")
        await cancel_once(mysql.running, pool.execute, mysql.slow)
        assert await pool.fetchval("SELECT 1") == 1
        assert pool.statistics().opened_connections == 1
        pool.evict()
        assert await pool.fetchval("SELECT 1") == 1
    given = {"host": "127.0.0.1", "port": str(mysql_server.port), "user": user, "database": user}
    assert seen == [given] * 3


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"pasword": "x"}, gpool.InvalidConfigError, "did you mean 'password'"),
        ({"password": b"x"}, gpool.InvalidConfigError, "not bytes"),
        (1, TypeError, "not iterable"),
    ],
)
async def test_a_mistake_in_before_connect_reaches_the_caller(mysql, change, error, cause):
    async def hook(params):
        params.update(change)

    with pytest.raises(error, match=cause):
        async with mysql.open(before_connect=hook):
            pass


async def test_executemany_with_placeholders_outside_the_row(mysql):
    upsert = f"{mysql.insert} ON DUPLICATE KEY UPDATE name = "
    async with mysql.open() as pool:
        await pool.executemany(upsert + "%s", [(1, "a", "x"), (1, "b", "y"), (2, "c", "z")])
        await pool.executemany(upsert + "'5%%'", [(2, ""), (3, "d")])
    assert mysql.ask("SELECT * FROM items") == [(1, "y"), (2, "5%"), (3, "d")]


def test_what_gpool_needs_beyond_pymysqls_documented_api(mysql):
    """If this fails, PyMySQL has moved something: see dbapi/_pymysql.py."""
    for name in ["_execute_command", "_read_packet", "_create_ssl_ctx", "_secure", "_sock"]:
        assert hasattr(pymysql.Connection, name), name
    result = mysql.witness._result
    assert (result.unbuffered_active, result.has_next, result.warning_count) == (False, False, 0)
    assert result.server_status == mysql.witness.server_status


async def test_a_rollback_that_leaves_changes_warns(mysql):
    with pytest.warns(RuntimeWarning, match="could not undo"):
        async with mysql.open() as pool:
            await pool.execute("CREATE TABLE old (n int) ENGINE = MyISAM")
            async with pool.transaction() as tx:
                await tx.execute("INSERT INTO old VALUES (1)")
                await tx.rollback()


async def test_a_late_kill_does_not_hit_the_next_statement(mysql):
    with mysql.behind_a_proxy() as proxy:
        async with mysql.open(max_conns=1) as pool:
            proxy.freeze_on = b"KILL QUERY"
            await cancel_once(mysql.running, pool.execute, "SELECT SLEEP(0.3)")
            await until(lambda: proxy.freeze_on is None and not mysql.running())
            with trio.move_on_after(0.1) as scope:
                await pool.execute("DO 1")
            assert scope.cancelled_caught
            proxy.thaw()
            assert await pool.fetchval("SELECT SLEEP(0.05)") == 0
            assert pool.statistics().opened_connections == 1


async def test_kills_that_race_with_the_statements_end_harm_no_other(mysql):
    async def work():
        for _ in range(15):
            with trio.move_on_after(0.002):
                await pool.execute("SELECT SLEEP(%s)", random.uniform(0.01, 0.04))
            assert await pool.fetchval("SELECT SLEEP(0.002)") == 0

    async with mysql.open(max_conns=2) as pool, trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(work)


async def test_a_kill_that_is_refused_costs_the_connection(mysql, mysql_server):
    user = mysql.conninfo.rpartition("/")[2]
    mysql_server.run(f"CREATE USER {user} WITH MAX_USER_CONNECTIONS 1")
    mysql_server.run(f"GRANT ALL ON {user}.* TO {user}")
    mysql.conninfo = mysql.conninfo.replace("root@", f"{user}@")
    with pytest.warns(RuntimeWarning, match="stopping.*max_user_connections"):
        async with mysql.open(max_conns=1) as pool:
            await cancel_once(mysql.running, pool.execute, mysql.slow)
            await until(lambda: pool.statistics().unhealthy_connections)


@pytest.mark.parametrize("sql", ["DO SLEEP(600); INSERT INTO items VALUES (1, '')", "CALL nap()"])
async def test_a_killed_sleep_does_not_let_what_follows_it_commit(mysql, sql):
    async def in_a_savepoint():
        async with tx.transaction():
            await tx.execute(sql)

    mysql.ask("CREATE PROCEDURE nap() BEGIN DO SLEEP(600); INSERT INTO items VALUES (1, ''); END")
    async with mysql.open(max_conns=1) as pool:
        async with pool.transaction() as tx:
            await cancel_once(mysql.running, in_a_savepoint)
            await tx.execute(mysql.insert, 2, "")
        async with pool.acquire() as conn:
            await cancel_once(mysql.running, conn.execute, sql)
        await until(lambda: conn.backend_pid not in mysql.connections())
        assert await pool.fetch("SELECT id FROM items") == [(2,)]


@pytest.mark.parametrize("change", ["another server", "restarted"])
async def test_no_kill_is_sent_where_the_id_would_be_somebody_elses(mysql, change):
    kills = mysql.ask("SHOW GLOBAL STATUS LIKE 'Com_kill'")
    with pytest.warns(RuntimeWarning, match=change):
        async with mysql.open() as pool:
            async with pool.acquire() as conn:
                if change == "restarted":  # It then seems older than the server.
                    conn._runner.session.driver._connected_at -= 10**6
                else:
                    mysql.ask("SET GLOBAL server_id = @@server_id + 1")
                await cancel_once(mysql.running, conn.execute, mysql.slow)
            await until(lambda: pool.statistics().unhealthy_connections)
    assert mysql.ask("SHOW GLOBAL STATUS LIKE 'Com_kill'") == kills


@pytest.mark.parametrize("fault", ["refusal", "other error"])
async def test_only_a_known_refusal_makes_a_commit_a_failure(mysql, fault):
    async def interrupt():
        await until(lambda: mysql.connections("info LIKE 'COMMIT%'"))
        mysql.ask(f"KILL QUERY {conn.backend_pid}")

    expected = pymysql.OperationalError if fault == "refusal" else gpool.CommitUnknownError
    async with mysql.open() as pool, pool.acquire() as conn, trio.open_nursery() as nursery:
        if fault == "refusal":
            await conn.execute("SET lock_wait_timeout = 0")
        else:
            nursery.start_soon(interrupt)
        with pytest.raises(expected):
            async with conn.transaction() as tx:
                await tx.execute(mysql.insert, 1, "")
                mysql.ask("FLUSH TABLES WITH READ LOCK")
        mysql.ask("UNLOCK TABLES")
        assert await conn.fetch("SELECT * FROM items") == []


async def first_row(url, sql):
    async with gpool.open_pool(url, vendor="mysql") as pool:
        return await pool.fetchrow(sql)


async def test_tls_verifies_when_asked_to(mysql_server, tmp_path):
    trustme.CA().cert_pem.write_to_path(stranger := tmp_path / "stranger.pem")
    by_address, ours = mysql_server.url, mysql_server.ca
    by_name = by_address.replace("127.0.0.1", "localhost")
    for url, encrypted in [
        (by_address, True),
        (f"{by_address}?ssl-mode=DISABLED", False),
        (f"{by_address}?ssl-mode=required", True),
        (f"{by_address}?ssl_ca={ours}", True),
        (f"{by_name}/?ssl-mode=VERIFY_IDENTITY&ssl-ca={ours}", True),
        (f"mysql://root@/?unix_socket={mysql_server.socket}", False),
    ]:
        assert bool((await first_row(url, TLS_VERSION))[1]) == encrypted, url
    for url in [
        f"{by_address}?ssl-ca={stranger}",
        f"{by_address}?ssl-mode=required&ssl-ca={stranger}",
        f"{by_address}?sslmode=verify-full&ssl-ca={ours}",
        f"{by_name}?ssl-mode=verify-identity",
    ]:
        with pytest.raises(gpool.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            await first_row(url, TLS_VERSION)


async def test_a_server_without_tls_is_sent_nothing_if_tls_is_required():
    def serve():
        with listener.accept()[0] as client:
            greeting = b"\x0a8.0.0\0" + bytes(4) + b"12345678\0" + struct.pack("<H", 0xF7FF)
            greeting += bytes(29)
            client.sendall(struct.pack("<I", len(greeting)) + greeting)
            heard.append(client.recv(1000))

    heard = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        url = f"mysql://u:secret@127.0.0.1:{listener.getsockname()[1]}?ssl-mode=required"
        with pytest.raises(gpool.ConnectError, match="SSL is required"):
            await first_row(url, "SELECT 1")
        await until(lambda: not thread.is_alive())
    assert heard == [b""]


async def test_urls_as_people_type_them(mysql_server):
    mysql_server.run("CREATE USER 'a b'@'%%' IDENTIFIED BY %s", "sécret:@/#+")
    place, encoded = f"127.0.0.1:{mysql_server.port}", "a%20b:s%C3%A9cret%3A%40%2F%23%2B"
    try:
        for url in [
            f"mysql://{encoded}@{place}",
            f" MySQL://{encoded}@{place}/\r\n",
            f"mariadb://a b:sécret:@%2F%23+@{place}",
            f"mysql+pymysql://{encoded}@{place}/?charset=utf8mb4",
        ]:
            assert await first_row(url, "SELECT current_user()") == ("a b@%",)
        with pytest.raises(gpool.ConnectError, match="Access denied") as caught:
            await first_row(f"mysql://a%20b:wrong-cret@{place}", "SELECT 1")
        assert isinstance(caught.value, pymysql.OperationalError)
        assert "cret" not in str(caught.value)
    finally:
        mysql_server.run("DROP USER 'a b'@'%'")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://u:secret/x@127.0.0.1/db", "%2F"),
        ("mysql://u:12/secret@127.0.0.1/db", "%2F"),
        ("mysql://u:12?secret@127.0.0.1/db", "%3F"),
        ("mysql://u:secret#@127.0.0.1/db", "%23"),
        ("mysql://u:[secret@127.0.0.1/db", "%5B"),
        ("mysql://u:secret", "host:port"),
        ("'mysql://u:secret@127.0.0.1/db'", "no quotes"),
        ("postgresql://u:secret@127.0.0.1/db", "mysql://"),
        ("host=127.0.0.1 password=secret", "mysql://"),
        ("mysql://127.0.0.1/db?password=secret", "unknown URL parameter 'password'"),
        ("mysql://127.0.0.1/db?ssl_verify_cert=true", "ssl-mode"),
        ("mysql://127.0.0.1/db?ssl-mode=verify", "verify-ca"),
        ("mysql://127.0.0.1/db?ssl-mode=verify-ca", "needs ssl-ca"),
        ("mysql://127.0.0.1/db?ssl-mode=required&sslmode=disable", "one value"),
        ("mysql://127.0.0.1/db?ssl-ca=missing.pem", "missing.pem"),
        ("mysql://127.0.0.1/db?charset=latin1", "utf8mb4"),
    ],
)
def test_a_bad_url_names_its_cause_and_no_password(url, cause):
    with pytest.raises(gpool.InvalidConfigError, match=cause) as caught:
        gpool.open_pool(url, vendor="mysql")
    assert "secret" not in "".join(traceback.format_exception(caught.value))


def test_without_the_extra_the_vendor_says_what_to_install():
    program = "import sys; sys.modules['pymysql'] = None; import gpool, gpool.dbapi\n"
    program += "gpool.open_pool('mysql://127.0.0.1', vendor='mysql')"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stderr.endswith('"mysql" extra, or pip install PyMySQL\n')
