"""Runs the suite on one driver. Usage: side.py DRIVER CONNINFO FOLDER [PYTEST ARGUMENT...]

The suite is blocking code. For gpool, all of pytest runs in one of SQLAlchemy's greenlets inside a
trio task, and every engine that the suite asks for comes from `create_async_engine`.
"""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import sqlalchemy
import trio
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.util import await_, greenlet_spawn

import gpool
import gpool.sqlalchemy

CONFIG = f"""
[sqla_testing]
requirement_cls = {__package__}.requirements:Requirements
profile_file = profiles.txt
"""


class Outcomes(dict):
    def pytest_runtest_logreport(self, report):
        # The suite adds the driver and the server's version to the names of its classes.
        name = re.sub(r"_postgresql\+[^:]*", "", report.nodeid.partition("::")[2])
        if self.get(name, "passed") == "passed":
            self[name] = report.outcome

    __hash__ = object.__hash__


def run_pytest(driver, conninfo, folder, *arguments):
    url = "postgresql+{driver}://{user}@{host}:{port}/{dbname}"
    Path(folder, "setup.cfg").write_text(CONFIG)
    Path(folder, "pytest.ini").write_text("[pytest]\npython_classes = *Test")
    pytest.main(
        [
            *["-q", "--tb=short", "--disable-warnings", "--noconftest", "--disable-asyncio"],
            *["-p", "sqlalchemy.testing.plugin.pytestplugin", "--disable-plugin-autoload"],
            # Before PostgreSQL 18 the suite's own tables cause this warning, on any driver.
            *["-W", "ignore:Computed column"],
            *["-c", f"{folder}/pytest.ini", "--rootdir", folder],
            *["--dburi", url.format(driver=driver, **conninfo_to_dict(conninfo))],
            *[str(Path(__file__).with_name("cases.py")), *arguments],
        ],
        plugins=[outcomes := Outcomes()],
    )
    Path(folder, f"{driver}.json").write_text(json.dumps(outcomes))


async def run_on_gpool(driver, conninfo, *arguments):
    create_engine = sqlalchemy.create_engine

    async def hold_pool(size, task_status):
        async with gpool.open_pool(conninfo, min_conns=0, max_conns=size) as pool:
            task_status.started(pool)
            await finished.wait()
            assert not pool.leases(), pool.leases()

    def create_on_pool(url, poolclass=None, **options):
        """The suite expects an engine's connections to be its own, and to end with `dispose`."""
        if "pool" in options:  # This is gpool's own call.
            return create_engine(url, **options)
        pool = await_(nursery.start(hold_pool, 1 if poolclass is sqlalchemy.StaticPool else 10))
        engine = gpool.sqlalchemy.create_async_engine(pool, **options).sync_engine
        sqlalchemy.event.listen(engine, "engine_disposed", lambda engine: pool.evict())
        return engine

    def load_provisioning():
        import sqlalchemy.dialects.postgresql.provision  # noqa: F401

    dialect, finished = sqlalchemy.make_url("postgresql+gpool://").get_dialect(), trio.Event()
    async with trio.open_nursery() as nursery:
        with (
            mock.patch.object(sqlalchemy, "create_engine", create_on_pool),
            mock.patch.object(dialect, "load_provisioning", load_provisioning),
        ):
            await greenlet_spawn(run_pytest, driver, conninfo, *arguments)
        finished.set()


if __name__ == "__main__":
    if sys.argv[1] == "gpool":
        trio.run(run_on_gpool, *sys.argv[1:])
    else:
        run_pytest(*sys.argv[1:])
