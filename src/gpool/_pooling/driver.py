"""What the pool needs from a vendor."""

from typing import Protocol, TypeVar

C = TypeVar("C")


class Driver(Protocol[C]):
    """Opens, cleans and closes connections. The pool sets every deadline but `connect`'s.

    An exception from `recover`, `clean`, `reset` or `ping` condemns the connection.
    """

    async def connect(self) -> C:
        """Raise `ConnectError` if the server is at fault; anything else goes to a caller."""
        ...

    def backend_pid(self, conn: C, /) -> int: ...

    def is_alive(self, conn: C, /) -> bool:
        """Say, without waiting, whether an idle connection may be lent."""
        ...

    def is_clean(self, conn: C, /) -> bool:
        """Say whether a released connection needs none of the next three."""
        ...

    async def recover(self, conn: C, /) -> None:
        """Wind up whatever the holder abandoned. The holder may go on afterwards."""

    async def clean(self, conn: C, /) -> None:
        """Undo what must not outlast a lease."""

    async def reset(self, conn: C, /) -> None:
        """Run the user's own clean-up."""

    async def ping(self, conn: C, /) -> None: ...

    async def aclose(self, conn: C, /) -> None:
        """Stop the server's work, and wait until it has let the connection go."""

    def close(self, conn: C, /) -> None:
        """Close at once. May be called again."""
