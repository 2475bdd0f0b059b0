"""What a vendor's public classes pass their calls to."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from .lease import Lease
from .request import Request
from .session import S

T = TypeVar("T")


class Runner(Protocol[S]):
    """Finds a session for each call, and sees to cancellation, errors and instruments."""

    @property
    def lends(self) -> bool:
        """Whether `borrow` makes a new lease, which its caller must then release."""

    def run(self, request: Request) -> Awaitable[Any]:
        """Return `session.run(request)`. This is the fast path, for one statement."""

    def call(self, operation: Callable[..., Awaitable[T]], sql: object, *args: Any) -> Awaitable[T]:
        """Return `operation(session, sql_text, *args)`."""

    def borrow(self) -> Awaitable[Lease[S]]:
        """Return the lease on which a block is to run."""
