import asyncio
import subprocess
import sys

import pytest

import gpool
from gpool.testing._server import _free_port

NOBODY_THERE = f"host=127.0.0.1 port={_free_port()}"


async def test_no_server_running():
    with pytest.raises(gpool.ConnectError, match=r"(?s)127\.0\.0\.1, port .*Is the server running"):
        async with gpool.open_pool(NOBODY_THERE):
            pass


async def test_a_forgotten_async_with_is_named():
    async with gpool.open_pool(NOBODY_THERE, lazy=True) as pool:
        for unentered in (
            gpool.open_pool(NOBODY_THERE),
            gpool.open_engine(),
            pool.acquire(),
            pool.transaction(),
            pool.query("SELECT 1"),
            pool.copy_out("COPY t TO STDOUT"),
            pool.notifications("a"),
        ):
            with pytest.raises(TypeError, match="write `async with"):
                await unentered
            with pytest.raises(TypeError, match="write `async with"), unentered:
                pass
            with pytest.raises(TypeError, match="write `async with"):
                aiter(unentered)
            with pytest.raises(AttributeError, match="write `async with"):
                unentered.fetch  # noqa: B018


async def test_a_forgotten_await_is_named_by_python():
    async with gpool.open_pool(NOBODY_THERE, lazy=True) as pool:
        with pytest.warns(RuntimeWarning, match="fetchval' was never awaited"):
            pool.fetchval("SELECT 1")


def test_asyncio_is_named():
    async def main():
        async with gpool.open_pool(NOBODY_THERE):
            pass

    with pytest.raises(RuntimeError, match="runs on trio, not asyncio"):
        asyncio.run(main())


def test_importing_loads_no_driver():
    check = "import sys, gpool, gpool.cdc, gpool.testing; sys.exit('psycopg' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_subpackages_load_on_first_use_after_a_plain_import():
    program = """
import sys, gpool
loaded = {name.partition(".")[0] for name in sys.modules} | set(sys.modules)
heavy = {"psycopg", "sqlalchemy", "sqlite3", "pymysql", "gpool.postgres", "gpool.dbapi"}
assert not heavy & loaded, heavy & loaded
assert gpool.cdc.Op.INSERT and "psycopg" not in sys.modules
assert gpool.testing.temporary_server and gpool.dbapi.Pool
assert "CREATE" in gpool.postgres.schema_tracking_sql()
assert not hasattr(gpool, "postgre")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
