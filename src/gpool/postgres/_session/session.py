"""One PostgreSQL backend, as the client layer and the pool see it."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar, cast

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.pq.abc import PGresult

from ..._api.errors import InvalidConfigError, TransactionAbortedError
from ..._api.notification import Notification
from ..._client import Session
from ..._rows import Result, Row
from .._values import results, sqltext
from .._values.adapters import new_template
from .._values.converter import Converter
from .._values.lexer import has_escapes
from .._wire.link import COPYING, FAILED, IDLE, Link, check
from .._wire.undocumented import adapter_connection
from . import loading
from .begin import BeginOptions
from .cache import Epoch, StatementCache
from .effects import Effects
from .failures import failure
from .outcome import await_outcome
from .request import PostgresRequest
from .statements import Statements

T = TypeVar("T")

_DROPS_STATEMENTS = (b"DISCARD ALL", b"DEALLOCATE")
_FAIL_TRANSACTION = b"DO $$BEGIN RAISE 'a statement of this transaction was abandoned'; END$$"
_STYLES = sqltext.SETS_FLOAT_DIGITS | sqltext.RESETS
_SET_LOCAL = b"SELECT pg_catalog.set_config($1, $2, true)"


@dataclass(frozen=True, kw_only=True)
class SessionConfig:
    """What the sessions of one pool share."""

    settings: Mapping[str, str]
    reset_query: str | None
    cleanup_timeout: float
    statement_cache_capacity: int
    description_cache_capacity: int
    adapters: AdaptersMap = field(default_factory=new_template)
    epoch: Epoch = field(default_factory=Epoch)


class PostgresSession(Session):
    def __init__(self, link: Link, config: SessionConfig) -> None:
        super().__init__()
        self.link = link
        self.pgconn = link.pgconn
        self.converter = Converter(adapter_connection(link.pgconn), config.adapters)
        self.cache = StatementCache(
            config.statement_cache_capacity,
            config.description_cache_capacity,
            config.epoch,
            self.converter,
        )
        self.effects = Effects(link, self.converter, self.cache, config.settings)
        self.statements = Statements(
            link, self.converter, self.cache, self.effects, self.transactions, self.catch_up
        )
        self.run = self.statements.run
        self.may_share: bool | None = None  # With `None`, `get_ready_to_share` must come first.
        self._config = config

    def on_notice(self, report: Callable[..., None]) -> None:
        """Have `report` called with the fields of each notice that the server sends."""

        def handle(result: PGresult) -> None:
            notice = psycopg.errors.Diagnostic(result)
            report(
                severity=notice.severity_nonlocalized or "",
                sqlstate=notice.sqlstate or "",
                message=notice.message_primary or "",
            )

        self.link.on_notice = handle

    # Statements.

    @property
    def escapes(self) -> bool:
        """Whether a backslash is an escape in every literal, as `lexer` explains."""
        return has_escapes(self.converter)

    def render(self, sql: object) -> str:
        return sqltext.render(sql, self.converter)

    @property
    def sent_early(self) -> bool:
        return self.statements.sent_early is not None

    async def catch_up(self) -> None:
        await super().catch_up()
        if self.effects.settings_stale:
            await self.effects.refresh()

    async def send_script(self, sql: str) -> PGresult:
        """Run the user's SQL as a simple query, and return its last result."""
        text = sqltext.encode(sql)
        self.effects.note(sqltext.effects_of(sql))
        self.link.note_size(len(text))
        self.pgconn.send_query(text)
        answers = await self.link.collect()
        if any((each.command_status or b"").startswith(_DROPS_STATEMENTS) for each in answers):
            self.cache.clear()
        return check(answers)[-1]

    async def run_script(self, sql: str) -> Result:
        if self.converter.floats_are_rounded and sqltext.is_one_query(sql, self.escapes):
            # A simple query's results are always text, which would lose digits.
            return cast(
                Result, await self.run(PostgresRequest(sql, (), None, False, results.summary))
            )
        if (result := await self.send_script(sql)).status in COPYING:
            raise failure(self.cache, None, result)
        if result.ntuples and self.effects.settings_stale:
            await self.effects.refresh()
        transformer = self.converter.transformer()
        return cast(Result, await loading.load(results.summary, transformer, result, None, Row))

    def read_rows_in_chunks(self, size: int) -> None:
        """Have the statement that was just sent give its rows a few at a time."""
        self.pgconn.set_chunked_rows_mode(size)
        # libpq stays in this mode until the next command outside a pipeline, so the first
        # statement of a pipeline would get it too.
        self.may_share = None

    async def get_ready_to_share(self) -> None:
        """Find out whether callers may pipeline here, which they may not through a pooler.

        A pooler may pass the backend to another client at one statement's Sync, when it has
        already forwarded half of the next. The other half then meets somebody else's SQL. It
        gives itself away by the process number that it makes up for cancel requests.
        """
        self.pgconn.send_query(b"SELECT pg_catalog.pg_backend_pid()")
        answer = (await self.link.collect_whole())[-1]
        self.may_share = answer.ntuples == 1 and answer.get_value(0, 0) == b"%d" % self.backend_pid

    def await_outcome(
        self, answer: Callable[[], Awaitable[T]], *, commits: bool, interrupt: bool
    ) -> Awaitable[T]:
        patience = self._config.cleanup_timeout
        return await_outcome(
            self.link, answer, patience=patience, commits=commits, interrupt=interrupt
        )

    def is_disconnection(self, error: BaseException) -> bool:
        return isinstance(error, psycopg.OperationalError)

    def shows_wrong_server(self, error: BaseException) -> bool:
        """Whether libpq would now refuse this server. A read-only transaction does not count."""
        if not isinstance(error, psycopg.errors.ReadOnlySqlTransaction) or self.link.broken:
            return False
        pgconn = self.pgconn
        wanted = next(each.val for each in pgconn.info if each.keyword == b"target_session_attrs")
        standby = pgconn.parameter_status(b"in_hot_standby") == b"on"
        read_only = pgconn.parameter_status(b"default_transaction_read_only") == b"on"
        return (wanted == b"read-write" and (standby or read_only)) or (
            wanted == b"primary" and standby
        )

    # Transactions.

    @property
    def in_transaction(self) -> bool:
        return self.pgconn.transaction_status != IDLE

    @property
    def transaction_failed(self) -> bool:
        return self.pgconn.transaction_status == FAILED

    def check_savepoint_options(self, options: BeginOptions | None) -> None:
        if options is not None and options.modes:
            raise InvalidConfigError(
                "isolation, read_only and deferrable belong on the outermost transaction, "
                "and this one is a savepoint"
            )

    async def begin(self, savepoint: str | None, options: BeginOptions | None) -> None:
        options = options or BeginOptions()
        command = b"SAVEPOINT " + savepoint.encode() if savepoint else b"BEGIN" + options.modes
        if options.settings:
            pairs = [(name.encode(), value.encode()) for name, value in options.settings.items()]
            self.cache.enter_transaction(options.settings, nested=bool(savepoint))
            self.effects.note(sqltext.effects_of(" ".join(options.settings)) & _STYLES)
            self.pgconn.enter_pipeline_mode()
            self.pgconn.send_query_params(command, None)
            for pair in pairs:
                self.pgconn.send_query_params(_SET_LOCAL, pair)
            self.link.sync()
        else:
            self.pgconn.send_query(command)
        check(await self.link.collect_whole())

    async def commit(self, savepoint: str | None) -> None:
        async def answer() -> bytes | None:
            return check(await self.link.collect())[0].command_status

        self.pgconn.send_query(b"RELEASE " + savepoint.encode() if savepoint else b"COMMIT")
        if await self.await_outcome(answer, commits=not savepoint, interrupt=False) == b"ROLLBACK":
            raise TransactionAbortedError("the server answered COMMIT with ROLLBACK")
        self.effects.leave_transaction(nested=bool(savepoint))

    async def roll_back(self, savepoint: str | None) -> None:
        self.effects.leave_transaction(nested=bool(savepoint))
        if self.in_transaction:
            name = (savepoint or "").encode()
            await self._try(b"ROLLBACK TO %s; RELEASE %s" % (name, name) if name else b"ROLLBACK")

    async def fail_transaction(self) -> None:
        await self._try(_FAIL_TRANSACTION)

    async def _try(self, sql: bytes) -> None:
        """An error here leaves the transaction failed, which its COMMIT will report."""
        self.pgconn.send_query(sql)
        await self.link.collect_whole()

    # LISTEN.

    async def listen(self, sql: str, forget_others: bool) -> None:
        if forget_others:  # An earlier lease may have listened unseen, in a function.
            await self.effects.unlisten_all()
        await self.send_script(sql)

    def next_notification(self) -> Notification | None:
        if (found := self.pgconn.notifies()) is None:
            return None
        self.effects.note(sqltext.LISTENS)
        return Notification(found.relname.decode(), found.extra.decode(), found.be_pid)

    async def wait_for_input(self) -> None:
        """Return once the server has sent something, such as a notification."""
        await self.link.read()

    # What the pool needs.

    @property
    def backend_pid(self) -> int:
        return self.link.backend_pid

    @property
    def busy(self) -> bool:
        return self.link.busy

    @property
    def worn_out(self) -> bool:
        return self.link.bloated

    @property
    def lost(self) -> bool:
        return self.link.broken

    def is_alive(self) -> bool:
        # A notification on an idle connection was meant for an earlier lease.
        return self.link.poll_idle() and self.pgconn.notifies() is None

    def is_clean(self) -> bool:
        pgconn = self.pgconn
        if pgconn.transaction_status != IDLE or self.transactions.pending:
            return False
        if pgconn.notifies() is not None:  # It listens, then, perhaps by way of a function.
            self.effects.note(sqltext.LISTENS)
        return not (
            self.effects.may_be_listening or pgconn.pipeline_status or self._config.reset_query
        ) and (pgconn.parameter_status(b"client_encoding") == b"UTF8")

    async def interrupt(self) -> None:
        await self.link.interrupt()

    async def recover(self) -> None:
        await super().recover()
        if self.link.broken:
            raise psycopg.OperationalError("the connection is closed")

    async def clean(self) -> None:
        await self.roll_back(None)
        if self.effects.may_be_listening:
            await self.effects.unlisten_all()
        if self.pgconn.parameter_status(b"client_encoding") != b"UTF8":
            await self.link.execute(b"SET client_encoding = 'UTF8'")

    async def reset(self) -> None:
        if self._config.reset_query is not None:
            await self.send_script(self._config.reset_query)
            if self.in_transaction:
                raise psycopg.ProgrammingError("reset_query left a transaction open")

    async def ping(self) -> None:
        await self.link.execute(b"")

    def hang_up(self) -> None:
        self.link.hang_up()

    async def aclose(self) -> None:
        await self.link.aclose()

    def close(self) -> None:
        self.link.close()
