"""Tracing with OpenTelemetry and metrics with prometheus_client, from gpool's public hooks."""

import time
from collections.abc import Iterator
from contextlib import suppress

import psycopg
import trio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, Tracer
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import gpool
from gpool.postgres import Pool
from gpool.testing import temporary_server


class Tracing(gpool.Instrument):
    """A span for each statement. The hook runs in the caller's task, so it finds its parent."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def statement_finished(self, record: gpool.StatementFinished) -> None:
        # Made afterwards and backdated, so there is nothing to keep between two hooks.
        now = time.time_ns()
        span = self._tracer.start_span(
            record.pool_name or "postgresql",
            kind=SpanKind.CLIENT,
            start_time=now - int(record.duration * 1e9),
            attributes={"db.system.name": "postgresql", "db.query.text": record.sql},
        )
        if record.error is not None:
            # Only its class, since a server's message may quote an argument.
            span.set_attribute("error.type", type(record.error).__name__)
            span.set_status(StatusCode.ERROR)
        span.end(now)


class WaitHistogram(gpool.Instrument):
    """The spread of waits, of which `statistics()` has only the sum."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._waits = Histogram("gpool_wait_seconds", "Waits for a connection", registry=registry)

    def acquired(self, record: gpool.Acquired) -> None:
        self._waits.observe(record.waited)


class PoolCollector(Collector):
    """Reads the statistics on each scrape.

    A pool is not thread-safe, so call `generate_latest` from a trio task, such as a `/metrics`
    handler, rather than using prometheus_client's threaded server.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def collect(self) -> Iterator[Metric]:
        now = self._pool.statistics()
        yield GaugeMetricFamily("gpool_idle", "Connections not in use", now.idle_connections)
        yield GaugeMetricFamily("gpool_active", "Connections lent", now.active_connections)
        yield GaugeMetricFamily("gpool_max", "The cap on connections", now.max_connections)
        yield GaugeMetricFamily("gpool_waiting", "Callers in the queue", now.waiting_acquires)
        yield CounterMetricFamily("gpool_acquires", "Leases begun", now.acquire_count)
        yield CounterMetricFamily("gpool_connect_errors", "Failed connects", now.connect_errors)
        # Its rate is the mean number of busy connections.
        yield CounterMetricFamily("gpool_held_seconds", "Time lent", now.hold_duration)


async def main(dsn: str, tracer: Tracer) -> str:
    """Serve three traced requests, one of which fails, and return a scrape."""
    registry = CollectorRegistry()
    instruments = [Tracing(tracer), WaitHistogram(registry)]
    async with gpool.open_pool(dsn, name="shop", max_conns=2, instruments=instruments) as pool:
        registry.register(PoolCollector(pool))

        async def request(divisor: int) -> None:
            with tracer.start_as_current_span(f"request {divisor}"), suppress(psycopg.DataError):
                await pool.fetchval("SELECT 12 / $1", divisor)

        async with trio.open_nursery() as nursery:
            for divisor in range(3):
                nursery.start_soon(request, divisor)
        return generate_latest(registry).decode()


if __name__ == "__main__":
    provider = TracerProvider()
    # With an exporter that uses the network, use BatchSpanProcessor: a hook must not block.
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
    with temporary_server() as server:
        print(trio.run(main, server.conninfo, provider.get_tracer("shop")))
