"""Each extra installs by itself and runs its example, and the bare install has none of them."""

import shutil
import tomllib

import pytest

from ..relay.test_examples import PRINTED as RELAYED
from .environments import ROOT, Environment

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def run_example(environment, name):
    shutil.copy(ROOT / "docs" / "examples" / name, environment.folder)
    return environment.run("-W", "error", name)


def use_duckdb(environment, request):
    assert run_example(environment, "mirror_duckdb.py") == "paid: 25.00, differences: []\n"


def use_mysql(environment, request):
    request.getfixturevalue("monkeypatch").setenv("MYSQL_URL", request.getfixturevalue("mysql_url"))
    printed = run_example(environment, "mysql_transfers.py")
    assert printed == "[Row(id=1, balance=400), Row(id=2, balance=600)]\n"


def use_sqlalchemy(environment, request):
    assert run_example(environment, "orm_sessions.py") == "200 users\n"


def use_nats(environment, request):
    request.getfixturevalue("monkeypatch").setenv("NATS_URL", request.getfixturevalue("nats_url"))
    assert set(run_example(environment, "relay_jetstream.py").splitlines()) >= RELAYED


def use_kafka(environment, request):
    request.getfixturevalue("monkeypatch").delenv("KAFKA_SERVERS", raising=False)
    assert set(run_example(environment, "relay_kafka.py").splitlines()) >= RELAYED


# For each extra: a line that needs it, and a check that it works. A new extra fails until listed.
USES = {
    "duckdb": ("import gpool.mirror; gpool.mirror.open_duckdb('copy')", use_duckdb),
    "kafka": ("import gpool.relay; gpool.relay.open_kafka({})", use_kafka),
    "mysql": ("gpool.open_pool('mysql://127.0.0.1', vendor='mysql')", use_mysql),
    "nats": ("import gpool.relay; gpool.relay.open_jetstream([], stream='s')", use_nats),
    "sqlalchemy": ("import gpool.sqlalchemy", use_sqlalchemy),
}

ON_SQLITE = """
import gpool, trio

async def main():
    async with gpool.open_pool(":memory:", vendor="sqlite") as pool:
        print(await pool.fetchval("SELECT 6 * 7"))

trio.run(main)
"""


@pytest.mark.parametrize("source", ["wheel", "git URL"])
@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_installs_and_runs_its_example(
    extra, source, wheel, repository, tmp_path, request
):
    environment = Environment(tmp_path)
    url = wheel.as_uri() if source == "wheel" else f"git+{repository.as_uri()}"
    environment.install(f"gpool[{extra}] @ {url}")
    USES[extra][1](environment, request)


def test_the_bare_install_has_no_extra_and_says_which_one_is_needed(wheel, tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheel)
    assert environment.run("-W", "error", "-c", ON_SQLITE) == "42\n"
    for extra in EXTRAS:
        program = f"import gpool\ntry: {USES[extra][0]}\nexcept Exception as error: print(error)"
        assert f'"{extra}" extra' in environment.run("-c", program)
