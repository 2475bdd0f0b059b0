"""`TransactionState` against a model: a server with savepoints, and what the caller was told.

The rules play the part of a lease and its transactions. Whatever they do in whatever order, the
server commits exactly the writes whose every enclosing level was reported as committed.
"""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import gpool
from gpool._client.state import Mark, RollBack, TransactionState


class Server:
    def __init__(self):
        self.stack, self.durable = [], set()  # Each level's savepoint and writes.

    def begin(self, savepoint):
        assert (savepoint is None) == (not self.stack)
        assert savepoint not in [name for name, _ in self.stack]
        self.stack.append((savepoint, set()))

    def write(self, value):
        (self.stack[-1][1] if self.stack else self.durable).add(value)

    def end(self, savepoint, keep):
        at = [name for name, _ in self.stack].index(savepoint)  # Raises if there is no such level.
        self.stack, ended = self.stack[:at], self.stack[at:]
        for _, writes in ended if keep else ():
            for value in writes:
                self.write(value)


class Block:
    """A transaction block, as its caller sees it."""

    def __init__(self, level):
        self.level, self.writes, self.interrupted = level, set(), False


class Transactions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.state, self.server = TransactionState(), Server()
        self.blocks, self.ended, self.promised, self.count = [], [], set(), 0

    @rule()
    def clean_up(self):
        while self.state.pending:
            step = self.state.take_step()
            assert isinstance(step, RollBack)
            self.server.end(step.savepoint, keep=False)

    def may_go_on(self):
        """Start a turn, which is refused exactly if the innermost block was interrupted."""
        self.clean_up()
        try:
            for block in self.blocks[-1:]:
                self.state.check_usable(block.level, bool(self.server.stack))
        except gpool.TransactionAbortedError:
            assert self.blocks[-1].interrupted
            return False
        assert not any(block.interrupted for block in self.blocks)
        return True

    def catch_up(self):
        if self.state.take_deferred_begin():
            self.server.begin(None)

    @rule(deferred=st.booleans())
    def begin(self, deferred):
        if not self.may_go_on():
            return
        if deferred and not self.blocks:
            level = self.state.open_deferred()
        else:
            self.catch_up()
            level = self.state.open(bool(self.server.stack))
            self.server.begin(level.savepoint)
        self.blocks.append(Block(level))

    @precondition(lambda self: self.blocks)
    @rule(fate=st.sampled_from(["done", "done", "done", "cancelled unsent", "cancelled, but ran"]))
    def write(self, fate):
        if not self.may_go_on():
            return
        self.count += 1
        if fate != "cancelled unsent":
            self.catch_up()
            self.server.write(self.count)
        if fate == "done":
            self.blocks[-1].writes.add(self.count)
        else:
            self.state.abandoned()
            self.blocks[-1].interrupted = True

    @precondition(lambda self: self.blocks)
    @rule(depth=st.integers(0, 3))
    def commit(self, depth):
        depth = max(0, len(self.blocks) - 1 - depth)
        level = self.blocks[depth].level
        if not self.may_go_on():
            return self.roll_back(len(self.blocks) - 1 - depth)
        if not self.state.begin_deferred:
            self.server.end(level.savepoint, keep=True)
        self.state.committed(level)
        outer = self.blocks[depth - 1].writes if depth else self.promised
        outer.update(*[block.writes for block in self.leave(depth)])

    @precondition(lambda self: self.blocks)
    @rule(depth=st.integers(0, 3))
    def roll_back(self, depth):
        self.state.roll_back(self.leave(max(0, len(self.blocks) - 1 - depth))[0].level)

    def leave(self, depth):
        self.blocks, left = self.blocks[:depth], self.blocks[depth:]
        self.ended += left
        return left

    @precondition(lambda self: self.blocks)
    @rule()
    def release_and_unwind_under_the_next_lease(self):
        left, self.blocks = self.blocks, []
        self.state.lease_ended()
        assert not any(block.level.ended for block in left)  # So none can pass for committed.
        self.begin(deferred=True)
        for block in reversed(left):
            self.state.roll_back(block.level)
        self.ended += left

    @precondition(lambda self: self.ended)
    @rule()
    def use_an_ended_level(self):
        self.state.roll_back(level := self.ended[-1].level)
        with pytest.raises(gpool.TransactionClosedError):
            self.state.check_usable(level, True)

    @invariant()
    def the_server_has_committed_what_was_promised(self):
        assert self.server.durable == self.promised

    @invariant()
    def the_levels_are_the_open_blocks(self):
        assert self.state.levels == [block.level for block in self.blocks]
        assert all(block.level.ended for block in self.ended)

    @invariant()
    def once_clean_the_server_has_the_same_levels(self):
        if not self.state.pending:
            ours = [] if self.state.begin_deferred else self.blocks
            assert self.server.stack == [
                (block.level.savepoint, writes if block.interrupted else block.writes)
                for block, (_, writes) in zip(ours, self.server.stack, strict=True)
            ]


TestTransactions = Transactions.TestCase
TestTransactions.settings = settings(max_examples=150, stateful_step_count=30, deadline=None)


def test_only_the_server_can_remember_a_cancel_in_the_users_own_transaction():
    (state := TransactionState()).abandoned()
    assert state.pending == [Mark.FAIL]


def test_a_level_whose_transaction_the_users_sql_ended_is_refused():
    level = (state := TransactionState()).open(server_in_transaction=False)
    with pytest.raises(gpool.TransactionClosedError, match="COMMIT or ROLLBACK in the SQL"):
        state.check_usable(level, server_in_transaction=False)
