"""The programs in docs/examples, run as their readers would run them."""

import runpy
import signal
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import trio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

from .support.programs import EXAMPLES, environment, running, serving
from .support.waiting import until

PYTHON = [sys.executable, "-W", "error"]

TOUR_LEFTOVERS = """
SELECT slot_name FROM pg_replication_slots WHERE database = current_database()
UNION ALL SELECT pubname FROM pg_publication
UNION ALL SELECT nspname FROM pg_namespace WHERE nspname LIKE 'gpool%'
UNION ALL SELECT relname FROM pg_stat_user_tables
UNION ALL SELECT evtname FROM pg_event_trigger
"""


def load(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / name)))


def run(*args, dsn="", status=0):
    done = subprocess.run([*PYTHON, *args], env=environment(dsn), capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_tour_starts_a_server_if_it_is_given_none():
    assert "no change lost or repeated" in run(EXAMPLES / "tour.py")


def test_the_tour_leaves_nothing_in_the_database_that_it_is_given(dsn, admin):
    output = run(EXAMPLES / "tour.py", dsn=dsn)
    assert "stopped inside a transaction" in output and "6,000 of 6,000 changes" in output
    assert "worth 7,492.50" in output and "found no difference" in output
    assert admin.execute(TOUR_LEFTOVERS).fetchall() == []


def test_the_tour_fails_if_its_copy_is_wrong(dsn, admin, tmp_path):
    source = (EXAMPLES / "tour.py").read_text()
    broken = source.replace("Order(**event.after)", "Order(event.after['id'], 0, 'wrong')")
    (tmp_path / "tour.py").write_text(broken)
    assert "FAILED" in run(tmp_path / "tour.py", dsn=dsn, status=1)
    assert admin.execute(TOUR_LEFTOVERS).fetchall() == []


async def test_the_tour_cleans_up_after_ctrl_c(dsn, admin, tmp_path):
    # Far more work than it could finish, so that the signal always finds it running.
    source = (EXAMPLES / "tour.py").read_text().replace("EACH = 5", "EACH = 50_000")
    (tmp_path / "tour.py").write_text(source)
    streaming = """
        SELECT FROM pg_stat_activity
        WHERE datname = current_database() AND query LIKE 'START_REPLICATION%'
    """
    # A test run in the background would otherwise pass on its deafness to the signal.
    hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [*PYTHON, tmp_path / "tour.py"]
    async with running(command, env=environment(dsn), preexec_fn=hear) as process:
        await until(lambda: admin.execute(streaming).rowcount)
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 130
    assert admin.execute(TOUR_LEFTOVERS).fetchall() == []


@pytest.fixture
async def web(dsn):
    async with serving("web_service", dsn) as url:
        async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
            assert (await client.get("/notes/1")).status_code == 404
            yield client


async def test_the_web_service_stores_notes_and_refuses_bad_ones(web):
    draft = {"title": "it's $1", "body": "Zoë"}
    created = await web.post("/notes", json=draft)
    assert (created.status_code, created.json()) == (201, {"id": 1, **draft})
    assert (await web.get("/notes/1")).json() == created.json()
    assert (await web.post("/notes", json=draft)).status_code == 409
    assert (await web.post("/notes", json={"title": "\0", "body": ""})).status_code == 422
    assert (await web.get(f"/notes/{10**30}")).status_code == 404


async def test_the_web_service_commits_before_it_responds(web, admin):
    admin.execute("ALTER TABLE notes ADD UNIQUE (body) DEFERRABLE INITIALLY DEFERRED")
    answers = [await web.post("/notes", json={"title": t, "body": "same"}) for t in "ab"]
    assert [answer.status_code for answer in answers] == [201, 409]


async def test_the_web_service_answers_503_while_its_pool_is_exhausted(web, admin):
    blocked = "SELECT FROM pg_locks WHERE relation = 'notes'::regclass AND NOT granted"
    statuses = []

    async def get():
        # On a busy machine, opening a connection can take longer than the service waits for one.
        while (status := (await web.get("/notes/1")).status_code) == 503:
            pass
        statuses.append(status)

    async with trio.open_nursery() as nursery:
        with admin.transaction():
            admin.execute("LOCK notes")
            for held in range(1, 6):
                nursery.start_soon(get)
                await until(lambda held=held: admin.execute(blocked).rowcount == held)
            refused = await web.get("/notes/1")
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    await get()
    assert statuses == [404] * 6


def test_the_job_queue_runs_good_jobs_and_marks_the_bad_one():
    output = run(EXAMPLES / "job_queue.py")
    assert "done: 20\n" in output and "job 21 failed: InvalidTextRepresentation" in output


async def test_notified_workers_run_jobs_side_by_side_and_give_them_back_if_cancelled(pool):
    queue = load("job_queue.py")
    queue.serve.__globals__["RECHECK"] = 3600  # Only a notification can wake them.
    await pool.execute(queue.SCHEMA)
    started = []

    async def hang(tx, job):
        started.append(job.payload["n"])
        await trio.sleep_forever()

    def all_asleep():
        now = pool.statistics()
        return now.acquire_count >= 4 and now.active_connections == 1

    async with trio.open_nursery() as nursery:
        nursery.start_soon(queue.serve, pool, hang, 2)
        await until(all_asleep)
        async with pool.transaction() as tx:
            for n in range(3):
                await queue.enqueue(tx, {"n": n})
        await until(lambda: len(started) == 2)
        nursery.cancel_scope.cancel()
    assert sorted(started) == [0, 1]
    assert await pool.fetch("SELECT error FROM jobs FOR UPDATE") == [(None,)] * 3


def test_the_telemetry_example_prints_spans_and_metrics():
    output = run(EXAMPLES / "telemetry.py")
    assert '"db.query.text": "SELECT 12 / $1"' in output and "gpool_acquires_total 3.0" in output


async def test_each_statement_is_traced_under_its_own_request_and_counted(dsn):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    scrape = await load("telemetry.py").main(dsn, provider.get_tracer("test"))

    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
    errors = {
        spans[span.parent.span_id].name: span.attributes.get("error.type")
        for span in spans.values()
        if span.name == "shop"
    }
    assert errors == {"request 0": "DivisionByZero", "request 1": None, "request 2": None}
    families = text_string_to_metric_families(scrape)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert values["gpool_wait_seconds_count"] == values["gpool_acquires_total"] == 3
    assert (values["gpool_active"], values["gpool_max"]) == (0, 2)


def test_a_users_own_tests_pass_without_this_projects_configuration(tmp_path):
    (tmp_path / "test_accounts.py").write_text((EXAMPLES / "test_accounts.py").read_text())
    assert "3 passed" in run("-m", "pytest", "--rootdir", tmp_path, tmp_path)
