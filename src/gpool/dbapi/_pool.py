"""The pool, as the program sees it, and the opening of its connections."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

import trio
from trio.lowlevel import enable_ki_protection

from .._client import Client, LeaseBlock, SetUpLease, open_client
from .._client.controls import PoolControls
from .._pooling.instruments import Instruments
from ._driver import Driver
from ._executor import Connection, Executor
from ._options import ThreadConfig
from ._session import ThreadSession
from ._threads import Workers


class Pool(Executor, PoolControls):
    """A pool of SQLite, MySQL or other DB-API connections, from `gpool.open_pool`."""

    def __init__(self, client: Client[ThreadSession]) -> None:
        super().__init__(client)
        self._lender = client.lender

    def __repr__(self) -> str:
        return self._describe("gpool.dbapi.Pool")

    def acquire(self) -> AbstractAsyncContextManager[Connection, None]:
        """Borrow a connection for the length of an `async with` block."""
        return LeaseBlock(self._runner, Connection)


@asynccontextmanager
@enable_ki_protection
async def open_threads(
    new_driver: Callable[[], Driver], config: ThreadConfig
) -> AsyncIterator[Pool]:
    workers = Workers(lambda: config.max_conns)
    async with open_client(partial(_connect, new_driver, workers, config), config) as client:
        yield Pool(client)


async def _connect(
    new_driver: Callable[[], Driver],
    workers: Workers,
    config: ThreadConfig,
    instruments: Instruments,
) -> ThreadSession:
    driver = new_driver()
    delay = "every place under max_conns is held by an abandoned call that has not returned"
    with trio.move_on_after(config.connect_timeout):
        session = ThreadSession(
            driver,
            await workers.start(f"gpool connection of {config.label}"),
            instruments,
            reset_query=config.reset_query,
            cleanup_timeout=config.cleanup_timeout,
        )
        try:
            delay = "before_connect did not return"
            await driver.prepare()
            delay = "the database did not answer"
            await session.call(driver.connect, interruptible=False)
            delay = "after_connect did not return"
            await _set_up(session, config, instruments)
            return session
        except BaseException:
            await _abandon(session, config)  # noqa: ASYNC102 - shielded, with a deadline
            raise
    raise driver.connect_error(
        f"no connection within connect_timeout ({config.connect_timeout:g} s): {delay}"
    )


async def _set_up(session: ThreadSession, config: ThreadConfig, instruments: Instruments) -> None:
    if config.after_connect is None:
        return
    lease = SetUpLease(session, instruments)
    try:
        await config.after_connect(Connection(lease))
    except Exception:
        if not session.lost:
            raise
    finally:
        lease.release()
    if session.lost:
        raise session.driver.connect_error("the connection was lost during after_connect")
    await session.recover()
    await session.clean()


async def _abandon(session: ThreadSession, config: ThreadConfig) -> None:
    """Close a connection that never joined the pool. A connect under way is not waited for."""
    try:
        if session.driver.raw is not None:
            with trio.move_on_after(config.cleanup_timeout, shield=True):
                await session.aclose()
    except Exception:
        pass  # The error that led here says more.
    finally:
        session.close()
