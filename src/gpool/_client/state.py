"""The transaction state of one connection. It does no I/O: others report here what happened.

A *level* is a transaction, or a savepoint inside one. Levels nest, and each goes this way:

                       committed()
    open() ──► OPEN ─────────────────► ENDED
                │  └─────────────────►   ▲
    abandoned() │       roll_back()      │
                ▼                        │
              DOOMED ────────────────────┘
                        roll_back()

A doomed level had a statement cancelled. The server may have finished that statement, and
would then commit it, so it is we who must refuse.

Ending a level never waits for the server, because the task that ends it may be cancelled.
It adds a step to `pending` instead, and the session runs those before anything else.

Invariants:

- `levels` holds the levels that have not ended, outermost first. Ending one ends those in it.
- Once `pending` has been run, the server has exactly these levels open, unless the BEGIN is
  still deferred or the user's own SQL has begun or ended a transaction.
- Nothing is sent for a transaction whose BEGIN was never sent.
"""

import enum
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from .._api.errors import TransactionAbortedError, TransactionClosedError


@dataclass(eq=False, slots=True)
class Level:
    """Only `TransactionState` changes these."""

    savepoint: str | None  # None for a whole transaction.
    doomed: bool = False
    ended: bool = False

    def check_open(self) -> None:
        if self.ended:
            raise TransactionClosedError("the transaction has been committed or rolled back")


@dataclass(frozen=True, slots=True)
class RollBack:
    """Roll back to this savepoint and release it, or roll back the whole transaction."""

    savepoint: str | None


class Mark(enum.Enum):
    FAIL = "make the server's transaction fail, so that it cannot be committed"


# The last kind is the vendor's own tidying inside the transaction, such as closing a cursor.
Step = RollBack | Mark | Callable[[], Awaitable[object]]


class TransactionState:
    __slots__ = ("_names", "begin_deferred", "levels", "pending")

    def __init__(self) -> None:
        self.levels: list[Level] = []
        self.begin_deferred = False  # A transaction is open, and its BEGIN is yet to be sent.
        self.pending: list[Step] = []
        self._names = 0

    def new_name(self) -> str:
        """Return a name for a savepoint or a cursor."""
        self._names += 1
        return f"gpool_{self._names}"

    def open(self, server_in_transaction: bool) -> Level:
        """Add a level, whose BEGIN or SAVEPOINT the caller is about to send."""
        self.levels.append(level := Level(self.new_name() if server_in_transaction else None))
        return level

    def open_deferred(self) -> Level:
        """Add an outermost level, whose BEGIN will travel with its first statement."""
        self.begin_deferred = True
        self.levels.append(level := Level(None))
        return level

    def take_deferred_begin(self) -> bool:
        """Say whether a BEGIN is due. If it is, the caller must send it before it next waits."""
        due, self.begin_deferred = self.begin_deferred, False
        return due

    def check_usable(self, level: Level, server_in_transaction: bool) -> None:
        """Refuse a statement that would otherwise run in no transaction, or in a broken one."""
        if level.ended:
            level.check_open()
        if level.doomed:
            raise TransactionAbortedError(
                "a statement was cancelled or abandoned part-way, so this transaction can "
                "only be rolled back. To survive that, run it in a savepoint: tx.transaction()"
            )
        if not server_in_transaction and not self.begin_deferred:
            raise TransactionClosedError(
                "a COMMIT or ROLLBACK in the SQL has ended this transaction: call tx.commit() or "
                "tx.rollback() instead, or run such a script outside a transaction block"
            )

    def abandoned(self) -> None:
        """A statement inside a transaction was cancelled, or left part-way."""
        if self.levels:
            self.levels[-1].doomed = True
        else:  # The user's own SQL began it, so only the server can remember.
            self.pending.append(Mark.FAIL)

    def doom_all(self) -> None:
        for level in self.levels:
            level.doomed = True

    def committed(self, level: Level) -> None:
        """The server has committed `level`, or never heard of it."""
        self.begin_deferred = False
        self._end(level)

    def roll_back(self, level: Level) -> None:
        """End `level`, if it has not ended, and queue its rollback."""
        if self._end(level):
            if level.savepoint is None:
                self.roll_back_everything()
            else:
                self.pending.append(RollBack(level.savepoint))

    def roll_back_everything(self) -> None:
        """Queue a full rollback, which makes all other pending steps needless."""
        self.pending[:] = [] if self.take_deferred_begin() else [RollBack(None)]

    def lease_ended(self) -> None:
        """The connection was released inside a transaction block.

        Its levels are forgotten but not ended, so that their blocks cannot pass for committed.
        """
        self.levels.clear()
        self.roll_back_everything()

    def add_step(self, step: Callable[[], Awaitable[object]]) -> None:
        self.pending.append(step)

    def take_step(self) -> Step:
        return self.pending.pop(0)

    def _end(self, level: Level) -> bool:
        """Say whether the level was one of ours. If not, the connection has a new holder."""
        ours = level in self.levels
        while ours and not level.ended:
            self.levels.pop().ended = True
        level.ended = True
        return ours
