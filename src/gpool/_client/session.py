"""What a vendor provides: one connection to its server."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from .._pooling.connection import Poolable
from .state import Mark, RollBack, TransactionState


class Session(Poolable, ABC):
    """A connection that outlasts each lease of it. `Poolable` has the pool's half of the calls.

    Any async method may be cancelled. The session is then `busy` until `interrupt` has run.
    """

    run: Callable[[Any], Awaitable[Any]]
    """Runs one statement, given the vendor's own `Request`. It sees to its own `catch_up`."""

    def __init__(self) -> None:
        self.transactions = TransactionState()

    @property
    @abstractmethod
    def busy(self) -> bool:
        """Whether something was sent and its end has not been read."""

    @property
    @abstractmethod
    def in_transaction(self) -> bool:
        """Whether the server has a transaction open. Ask the driver: a flag would drift."""

    @property
    @abstractmethod
    def transaction_failed(self) -> bool:
        """Whether the server will refuse everything until a rollback."""

    @abstractmethod
    def render(self, sql: object) -> str:
        """Return the text of a statement that the caller gave as something other than a str."""

    @property
    def sent_early(self) -> bool:
        """Whether `Request.send_early` has sent a statement that `run` has yet to read."""
        return False

    async def catch_up(self) -> None:
        """Send what has to come before a statement. Not a checkpoint if there is nothing."""
        if self.transactions.take_deferred_begin():
            await self.begin(None, None)

    @abstractmethod
    async def begin(self, savepoint: str | None, options: Any) -> None:
        """Begin a transaction or a savepoint. `interrupt` must let this finish, not cancel it."""

    def check_savepoint_options(self, options: Any) -> None:
        """Raise if these options belong only on a whole transaction."""

    @abstractmethod
    async def commit(self, savepoint: str | None) -> None:
        """Commit or release. Once sent, a commit ends in its answer or `CommitUnknownError`."""

    @abstractmethod
    async def roll_back(self, savepoint: str | None) -> None:
        """Roll back. There may be no transaction left, which is not an error."""

    @abstractmethod
    async def fail_transaction(self) -> None:
        """Keep the user's own COMMIT from committing the present transaction."""

    @abstractmethod
    async def interrupt(self) -> None:
        """Stop whatever is under way, or raise if the connection cannot be used again."""

    @abstractmethod
    def is_disconnection(self, error: BaseException) -> bool:
        """Whether this is how the driver reports a closed connection."""

    def shows_wrong_server(self, error: BaseException) -> bool:
        """Whether `error` proves that the pool should reconnect, as after a failover."""
        return False

    async def recover(self) -> None:
        if self.busy:
            await self.interrupt()
        while self.transactions.pending:
            match step := self.transactions.take_step():
                case RollBack(savepoint):
                    await self.roll_back(savepoint)
                case Mark():
                    await self.fail_transaction()
                case _:
                    await step()


S = TypeVar("S", bound=Session)
