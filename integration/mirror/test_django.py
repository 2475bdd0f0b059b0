"""A real application's migrations, while the mirror is killed again and again."""

import random
import subprocess
import sys
from functools import partial

import pytest
import trio

from .helpers import assert_equal, mirroring, process_of

STEPS_IN_A_LIFE = 7


@pytest.mark.slow
async def test_a_mirror_follows_the_migrations_of_djangos_own_apps(source, copy):
    source.sql("CREATE PUBLICATION pub FOR ALL TABLES")
    command = [sys.executable, "-m", "integration.mirror.django_site", source.dsn]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    rng, steps, is_done = random.Random(3), 0, False
    async with trio.open_nursery() as nursery:
        django = await nursery.start(partial(trio.run_process, command, **pipes))

        async def step():
            try:
                await django.stdin.send_all(b"\n")
            except trio.BrokenResourceError:
                return False
            return bool(await django.stdout.receive_some())

        while not is_done:
            async with process_of(source, copy) as report:
                while not (await report())["tables"]:
                    pass
                for _ in range(STEPS_IN_A_LIFE):
                    if is_done := not await step():
                        break
                    steps += 1
                await trio.sleep(rng.uniform(0, 0.05))  # It is at work on the last of them.
        await django.stdin.aclose()
        await django.stdout.aclose()
    async with mirroring(source, copy, create_publication=False) as mirror:
        assert_equal(source, copy)
        assert await mirror.verify() == []
    assert steps > 20 and copy.sql("SELECT count(*) FROM public.auth_user")[0][0] > 20
