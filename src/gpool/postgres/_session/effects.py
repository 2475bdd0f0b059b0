"""What the user's SQL may have done to a session, where the server does not report it."""

from collections.abc import Mapping

from .._values import sqltext
from .._values.converter import Converter
from .._wire import settings
from .._wire.link import FAILED, FATAL_ERROR, IDLE, Link


class Effects:
    def __init__(self, link: Link, converter: Converter, pool_settings: Mapping[str, str]) -> None:
        self.may_be_listening = False
        self.settings_stale = True  # `refresh` must come before the next statement.
        self._link = link
        self._converter = converter
        self._reassertion = settings.reassertion(link.pgconn, pool_settings)
        self._resets_matter = bool(self._reassertion)
        self._changed = False  # By SQL whose transaction may yet be rolled back.

    def note(self, effects: int) -> None:
        """Record that SQL with these `sqltext.effects_of` is being sent."""
        if effects & sqltext.LISTENS:
            self.may_be_listening = True
        if effects & sqltext.SETS_FLOAT_DIGITS:
            self._resets_matter = True
        if self._resets_matter and effects & (sqltext.SETS_FLOAT_DIGITS | sqltext.RESETS):
            self.settings_stale = self._changed = True

    async def refresh(self) -> None:
        """Read `extra_float_digits`, and restore any setting that a RESET gave to libpq's own."""
        pgconn = self._link.pgconn
        if pgconn.transaction_status == FAILED:
            return
        script = self._reassertion if self._changed else b""
        pgconn.send_query(script + b"SHOW extra_float_digits")
        shown = (await self._link.collect_whole())[-1]
        if shown.status != FATAL_ERROR:  # PgBouncer's own console has no such setting.
            self._converter.note_float_digits(int(shown.get_value(0, 0) or 1))
        if pgconn.transaction_status == IDLE:
            self._changed = False
        self.settings_stale = self._changed

    async def unlisten_all(self) -> None:
        await self._link.execute(b"UNLISTEN *")
        while self._link.pgconn.notifies():
            pass
        self.may_be_listening = False
