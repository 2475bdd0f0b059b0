"""Running a program beside a test."""

import os
import signal
import socket
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import trio

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def environment(dsn):
    return {**os.environ, "DATABASE_URL": dsn}


async def _stop(process):
    """trio's own way gives a program 5 s, which on a busy machine is not enough for a server."""
    process.terminate()
    await trio.sleep(60)  # This is cancelled as soon as the program has ended.
    os.killpg(process.pid, signal.SIGKILL)
    raise AssertionError(f"{process} did not stop when it was told to")


@asynccontextmanager
async def running(command, **options):
    options |= {"check": False, "deliver_cancel": _stop, "process_group": 0}
    async with trio.open_nursery() as nursery:
        yield await nursery.start(partial(trio.run_process, command, **options))
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def serving(example, dsn):
    """Run an example's `app` under Hypercorn's own command, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        command = [sys.executable, "-m", "hypercorn", "--worker-class", "trio"]
        command += ["--bind", f"fd://{fd}", f"{example}:app"]
        async with running(command, cwd=EXAMPLES, env=environment(dsn), pass_fds=[fd]):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
