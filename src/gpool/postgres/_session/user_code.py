"""Keeping Ctrl-C from passing for the end of the user's rows."""

import trio


async def let_ctrl_c_arrive(source: object) -> None:
    """Call this between exhausting `source` and committing what came from it.

    Ctrl-C also stops the process at the other end of a pipe, so the source ends early, with no
    error. If the signal came while gpool's own code was running, trio passes it to the main
    task, whose nursery then cancels this one. That takes up to three turns of the scheduler.
    """
    if type(source) not in (list, tuple):
        for _ in range(3):
            await trio.lowlevel.checkpoint()
