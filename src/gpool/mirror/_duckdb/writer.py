"""The DuckDB target, and a run's session in it.

Each run has a thread, which makes its calls in order. A cancelled caller leaves at once. The
run's last call ends its turn, so no other run can begin while a statement of this one goes on.
"""

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TypeVar

import duckdb
import trio

from ..._util.backoff import Backoff
from ...cdc import SchemaChange
from ...dbapi._threads import Worker
from .._changes import Changes
from .._source import Source
from .._table import OWN_SCHEMA, Field, Table
from .._target import Drift, Found, Mismatch, Target, Writer
from .database import Database, Location, Locked, check_location
from .definitions import Definitions
from .rows import Rows, labels_lacking, not_in_enums
from .session import Session, explaining
from .shapes import Shape, read_shape
from .types import TypeChoices, Types

T = TypeVar("T")

_LABELS = """
SELECT enumtypid::int8, enumlabel::text FROM pg_catalog.pg_enum
WHERE enumtypid = ANY ($1::oid[]) ORDER BY enumsortorder
"""
_RECORDS = Table(OWN_SCHEMA, "records", ())
_CLOSE_TIMEOUT = 30.0  # A close writes the log into the file. If it is left, the next open does.

_log = logging.getLogger("gpool.mirror")


def open_target(database: Location, types: Types | None) -> AbstractAsyncContextManager[Target]:
    return _open(Database(check_location(database)), TypeChoices(types))


@asynccontextmanager
async def _open(database: Database, choices: TypeChoices) -> AsyncIterator[Target]:
    async with _thread(last=database.close) as worker:
        with suppress(Locked):  # Each run waits for the file.
            await _call(worker, database.open)
        yield DuckdbTarget(database, choices)


@asynccontextmanager
async def _thread(
    last: Callable[[], object], stop: Callable[[], object] = lambda: None
) -> AsyncIterator[Worker]:
    worker = Worker("gpool mirror in DuckDB", lambda: None)
    try:
        yield worker
    finally:
        worker.finish(last)
        with trio.move_on_after(_CLOSE_TIMEOUT, shield=True):
            while not worker.exited.is_set():
                stop()  # It does nothing to a statement that has yet to start, so it is repeated.
                with trio.move_on_after(0.05):
                    await worker.exited.wait()


async def _call(worker: Worker, fn: Callable[..., T], *args: Any) -> T:
    job = worker.submit(fn, *args)
    await job.done.wait()
    return job.result()


class DuckdbTarget(Target):
    def __init__(self, database: Database, choices: TypeChoices) -> None:
        self._database = database
        self._choices = choices

    def __repr__(self) -> str:
        return "<gpool.mirror target in DuckDB>"

    @asynccontextmanager
    async def writer(self, name: str, source: Source) -> AsyncIterator[Writer]:
        # The thread sets this itself, so a turn that comes just as we are cancelled is ended too.
        session: Session | None = None

        def begin() -> None:
            nonlocal session
            session = self._database.begin_turn(name)

        def end() -> None:
            if session is not None:
                self._database.end_turn(name, session)

        def stop() -> None:
            if session is not None:
                session.stop()

        async with _thread(end, stop) as worker:
            backoff, has_told = Backoff(0.01, 0.5), False
            while session is None:
                try:
                    await _call(worker, begin)
                except Locked as error:
                    if not has_told:
                        _log.warning("the mirror %s is waiting for its file: %s", name, error)
                    has_told = True
                if session is None:
                    await backoff.sleep()
            yield DuckdbWriter(worker, session, source, self._choices)


class DuckdbWriter(Writer):
    def __init__(
        self, worker: Worker, session: Session, source: Source, choices: TypeChoices
    ) -> None:
        self._worker = worker
        self._session = session
        self._source = source
        self._choices = choices
        self._definitions = Definitions(session, choices)
        self._rows = Rows(session)
        self._shapes: dict[Table, Shape] = {}  # Only the thread uses this.
        self._keyed: set[str] = set()  # The staging tables that may have two rows under one key.

    async def _do(self, what: str, fn: Callable[..., T], *args: Any) -> T:
        with explaining(what):
            return await _call(self._worker, fn, *args)

    async def _learn_labels(self, fields: Iterable[Field]) -> None:  # noqa: ASYNC910
        if oids := [field.type.oid for field in fields if field.type.is_enum]:
            found: dict[int, list[str]] = {oid: [] for oid in oids}
            for oid, label in await self._source.fetch(_LABELS, oids):
                found[oid].append(label)
            self._definitions.labels |= found

    def _shape(self, table: Table) -> Shape:
        """Return a table that is about to be used. The user may have altered it since last time."""
        if (shape := self._shapes.pop(table, None)) is not None:
            with suppress(duckdb.CatalogException):
                if self._session.types_of(table) == shape.types:
                    return self._shapes.setdefault(table, shape)
        if (shape := read_shape(self._session, table)) is None:
            raise Drift(table, "its table is gone")
        shape.check()
        return self._shapes.setdefault(table, shape)

    async def records(self, prefix: str) -> dict[str, str]:
        sql = f"SELECT key, value FROM {self._session.name(_RECORDS)} WHERE starts_with(key, $1)"
        return dict(await self._do("read the mirror's records", self._session.fetch, sql, prefix))

    async def commit(self, records: Mapping[str, str | None]) -> None:
        def commit() -> None:
            session, name = self._session, self._session.name(_RECORDS)
            for key, value in records.items():
                if value is None:
                    session.execute(f"DELETE FROM {name} WHERE key = $1", key)
                elif not session.execute(
                    f"UPDATE {name} SET value = $2 WHERE key = $1", key, value
                ):
                    session.execute(f"INSERT INTO {name} VALUES ($1, $2)", key, value)
            session.commit()

        await self._do("commit to the copy", commit)

    async def rollback(self) -> None:
        await self._do("roll back", self._session.rollback)
        self._shapes.clear()

    # Tables.

    async def find(self, table: Table) -> Found | None:
        def find() -> Found | None:
            if (shape := read_shape(self._session, table)) is None:
                return None
            has_rows = bool(self._session.fetch(f"SELECT 1 FROM {shape.name} LIMIT 1"))
            return Found(has_rows, shape.is_marked, shape.generated)

        return await self._do(f"read {table}", find)

    async def create(self, table: Table) -> None:
        await self._learn_labels(table.fields)
        await self._do(f"create {table}", self._definitions.create, table)

    async def check(self, table: Table) -> None:
        await self._do(f"adopt {table}", lambda: self._shape(table).check(self._choices))

    async def refit(self, table: Table) -> bool:
        return await self._do(f"apply types= to {table}", self._definitions.refit, table)

    async def drop(self, table: Table) -> None:
        def drop() -> None:
            self._shapes.pop(table, None)
            self._keyed.discard(table.name)
            self._session.execute(f"DROP TABLE IF EXISTS {self._session.name(table)}")

        await self._do(f"drop {table}, which has left the stream", drop)

    async def alter(self, old: Table, new: Table, change: SchemaChange) -> bool:
        def alter() -> bool:
            self._shapes.clear()
            shape = read_shape(self._session, old)  # Somebody may have dropped a staging table.
            return shape is not None and self._definitions.alter(shape, new, change)

        changed = {*change.added_columns, *change.retyped_columns}
        await self._learn_labels(field for field in new.fields if field.name in changed)
        return await self._do(f"follow a migration of {old}", alter)

    # Rows.

    async def clear(self, table: Table) -> None:
        def clear() -> None:
            self._session.execute(f"DELETE FROM {self._shape(table).name}")

        await self._do(_writing(table), clear)

    async def write(self, table: Table, changes: Changes) -> None:
        def write() -> dict[Field, set[str]]:
            if not (lacking := labels_lacking(shape := self._shape(table), changes)):
                self._rows.write(shape, changes)
            return lacking

        await self._with_labels(table, write)

    async def _with_labels(self, table: Table, write: Callable[[], dict[Field, set[str]]]) -> None:
        """`write` does nothing if the table's enums lack some labels, but returns those."""
        while lacking := await self._do(_writing(table), write):
            await self._learn_labels(lacking)
            await self._do(f"add a label to an enum of {table}", self._add_labels, table, lacking)

    def _add_labels(self, table: Table, lacking: dict[Field, set[str]]) -> None:
        self._shapes.pop(table, None)  # Its definition must be fresh, for it is copied.
        self._definitions.add_labels(self._shape(table), lacking)

    # Loads.

    async def begin_load(self, table: Table, staging: Table) -> None:
        def begin() -> None:
            self._definitions.create_staging(self._shape(table), staging)

        await self._do(_writing(staging), begin)

    async def load_rows(self, staging: Table, key: tuple[str, ...], text: bytes) -> None:
        if key:
            self._keyed.add(staging.name)
        await self._do(_writing(staging), lambda: self._rows.load(self._shape(staging), text))

    async def change_over(self, table: Table, staging: Table, key: tuple[str, ...]) -> None:
        def change_over() -> dict[Field, set[str]]:
            shape, staged = self._shape(table), self._shape(staging)
            used = self._rows.labels_in_load(shape, staged)
            if not (lacking := not_in_enums(shape, used)):
                self._rows.settle(staged, key)
                self._rows.replace(shape, staged, key)
                self._definitions.tidy_labels(table, used)
            return lacking

        await self._learn_labels(table.fields)
        await self._with_labels(table, change_over)

    async def compare(self, table: Table, staging: Table, key: tuple[str, ...]) -> list[Mismatch]:
        def compare() -> list[Mismatch]:
            if staging.name in self._keyed:  # A load that is to be compared never outlasts a run.
                self._rows.settle(self._shape(staging), key)
            return self._rows.compare(self._shape(table), self._shape(staging), key)

        return await self._do(f"verify {table}", compare)


def _writing(table: Table) -> str:
    return "store a load" if table.is_staging else f"write to {table}"
