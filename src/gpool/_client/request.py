"""One statement on its way from a public class, through a runner, to a session."""

from collections.abc import Awaitable
from typing import Any


class Request:
    """Runners read only `sql`. Each vendor adds, in a subclass, what its session needs."""

    __slots__ = ("sql",)

    sql: Any
    """As the caller gave it. A runner replaces it with its text before a session sees it."""

    def send_early(self, session: Any) -> None:
        """Perhaps start on `session`, in the step that hands it to this request's waiting caller.

        The answer is then often there when the caller wakes. This must not raise.
        """

    def run_as(self, session: Any, text: str) -> Awaitable[Any]:
        """Run on `session`, now that it has turned `sql` into `text`."""
        self.sql = text
        return session.run(self)  # type: ignore[no-any-return]
