"""What the user's SQL may have done to a session, where the server does not report it.

We guess from the SQL that a setting may have changed, and ask the server for its value before the
next statement. We ask with SHOW, because a SELECT would fix the snapshot of a transaction whose
user may yet want to choose its isolation level or lock its tables.
"""

from collections.abc import Mapping

from .._values import sqltext
from .._values.converter import Converter
from .._wire import settings
from .._wire.link import FAILED, FATAL_ERROR, IDLE, Link
from .cache import StatementCache

_SHOW_PATH = "".join(f"SHOW {name};" for name in sqltext.PATH_SETTINGS).encode()


class Effects:
    def __init__(
        self,
        link: Link,
        converter: Converter,
        cache: StatementCache,
        pool_settings: Mapping[str, str],
    ) -> None:
        self.may_be_listening = False
        self.settings_stale = True  # `refresh` must come before the next statement.
        self._link = link
        self._converter = converter
        self._cache = cache
        self._reassertion = settings.reassertion(link.pgconn, pool_settings)
        self._resets_matter = bool(self._reassertion)
        self._styles_stale = True  # These are the settings that say how values are written.
        self._styles_changed = False  # By SQL whose transaction may yet be rolled back.
        self._path_stale = False
        self._path_may_revert = False  # When the present transaction or savepoint ends.

    def note(self, effects: int) -> None:
        """Record that SQL with these `sqltext.effects_of` is being sent."""
        if effects & sqltext.LISTENS:
            self.may_be_listening = True
        if effects & sqltext.SETS_FLOAT_DIGITS:
            self._resets_matter = True
        if self._resets_matter and effects & (sqltext.SETS_FLOAT_DIGITS | sqltext.RESETS):
            self.settings_stale = self._styles_stale = self._styles_changed = True
        if effects & sqltext.SETS_PATH:
            self._path_may_revert = True
        if self._path_may_revert and effects & (sqltext.SETS_PATH | sqltext.ENDS_TRANSACTION):
            self._doubt_path()

    def leave_transaction(self, nested: bool) -> None:
        """Record that gpool itself is ending a transaction or, if `nested`, a savepoint."""
        self._cache.leave_transaction(nested)
        if self._path_may_revert:
            self._doubt_path()
            self._path_may_revert = nested

    def _doubt_path(self) -> None:
        self._cache.set_session_path(object())
        if self._cache.prepares:  # Otherwise too little is kept to be worth a round trip.
            self.settings_stale = self._path_stale = True

    async def refresh(self) -> None:
        if self._link.pgconn.transaction_status == FAILED:
            return
        if self._path_stale:
            await self._read_path()
        if self._styles_stale:
            await self._read_styles()
        self.settings_stale = self._styles_stale

    async def _read_path(self) -> None:
        pgconn = self._link.pgconn
        pgconn.send_query(_SHOW_PATH)
        shown = await self._link.collect_whole()
        if shown[-1].status != FATAL_ERROR:
            self._cache.set_session_path(tuple(each.get_value(0, 0) for each in shown))
        self._path_stale = False
        self._path_may_revert = pgconn.transaction_status != IDLE and (
            self._path_may_revert or self._cache.has_local_path
        )

    async def _read_styles(self) -> None:
        """Read `extra_float_digits`, and restore any setting that a RESET gave to libpq's own."""
        pgconn = self._link.pgconn
        script = self._reassertion if self._styles_changed else b""
        pgconn.send_query(script + b"SHOW extra_float_digits")
        shown = (await self._link.collect_whole())[-1]
        if shown.status != FATAL_ERROR:  # PgBouncer's own console has no such setting.
            self._converter.note_float_digits(int(shown.get_value(0, 0) or 1))
        if pgconn.transaction_status == IDLE:
            self._styles_changed = False
        self._styles_stale = self._styles_changed

    async def unlisten_all(self) -> None:
        await self._link.execute(b"UNLISTEN *")
        while self._link.pgconn.notifies():
            pass
        self.may_be_listening = False
