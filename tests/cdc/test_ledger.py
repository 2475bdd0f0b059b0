"""Checks the ledger of loads against a model, and that the check catches planted bugs."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpool.postgres._loading.chunk import Edits
from gpool.postgres._loading.chunked_load import ChunkedLoad
from gpool.postgres._loading.hold import SlotHold
from gpool.postgres._loading.ledger import Ledger
from gpool.postgres._loading.steps import Steps
from gpool.postgres._loading.watermark import Bookmark, Watermark

from .load_model import KEYS, World

WEIGHTS = {"pump": 30, "load": 40, "consume": 35, "write": 20, "confirm": 8, "lose_checkpoint": 4}
WEIGHTS |= {"request": 2, "restart": 2, "reconnect": 2, "rewrite": 1, "rename": 1}
ACTIONS = [name for name, weight in WEIGHTS.items() for _ in range(2 * weight)]
ACTIONS += ["truncate", "drop"]


def play(script, incremental):
    world = World(incremental=incremental)
    for action, number in script:
        tables = list(world.source.rows)
        oid = tables[number % len(tables)]
        if action == "write":
            world.source.write(oid, number // 2 % KEYS, number // 2 // KEYS)
        elif action == "request":
            world.request(oid)
        elif hasattr(world, action):
            getattr(world, action)()
        elif action != "drop" or len(tables) > 1:
            getattr(world.source, action)(oid)
    world.finish()


def random_script(rng):
    steps = rng.randrange(20, 300)
    script = [(rng.choice(ACTIONS), rng.randrange(2 * KEYS * KEYS)) for _ in range(steps)]
    return [("request", 0), *script]


@pytest.mark.parametrize("incremental", [False, True])
@settings(max_examples=500, deadline=None)
@given(rng=st.randoms(use_true_random=True))
def test_the_copy_ends_equal_whatever_happens(incremental, rng):
    play(random_script(rng), incremental)


def nothing(*args, **kwargs):
    pass


def forget_new_keys(self, event, was, now, values, lsn):
    self._leave(was)
    self._leave(now)


BUGS = {
    "a migration does not hold the slot": (False, SlotHold, "move_to", nothing),
    "a checkpoint does not name its tables": (False, SlotHold, "name", nothing),
    "changes to an unfinished table are delivered": (False, Ledger, "screen", lambda *_: True),
    "updates are not merged into a chunk": (True, Edits, "update", nothing),
    "updated rows are dropped": (True, Edits, "update", lambda self, key, *_: self.remove(key)),
    "deleted rows stay in a chunk": (True, Edits, "remove", nothing),
    "a truncate leaves a chunk whole": (True, Edits, "truncate", nothing),
    "a moved row is not missed": (True, ChunkedLoad, "_arrive", forget_new_keys),
    "the slot is parked past a missing row": (True, ChunkedLoad, "oldest_missing", float("inf")),
    "a watermark is not taken over": (True, Ledger, "_adopt", nothing),
    "no step is ever void": (True, Steps, "is_void", lambda *_: False),
}


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.slow
def test_a_planted_bug_is_caught(bug, monkeypatch):
    incremental, *patch = BUGS[bug]
    monkeypatch.setattr(*patch)
    with pytest.raises((AssertionError, KeyError)):
        for seed in range(5000):
            play(random_script(random.Random(seed)), incremental)


def test_the_stored_format_of_a_watermark():
    stored = bytes.fromhex(
        "67706f6f6c2d6c6f616420363535383833383333316237343261362031207801258c310e80200c45afd274ee"
        "00a2a867a90c4461229a201dbcbd559a26fdf9af798c554e2470bace13cc04ad4a22e089600c7aad77cb1f58"
        "193346fdc64d8c492b2ac7129f4b9a968cb6a363cff94339965b4d83e9cea0f30212e51d6a"
    )
    bookmarks = {7: Bookmark(("a", "é"), "layout", ("1", "\udcff"), False, 20, True)}
    expected = Watermark("run", 3, 0x150, 7, True, (5, 9), (16384,), bookmarks)
    assert Watermark.decode(stored, "slot") == expected
    assert Watermark.decode(expected.encode("slot"), "slot") == expected
    assert Watermark.decode(stored, "another") is None
    assert {Watermark.decode(stored[:end], "slot") for end in range(len(stored) - 5)} == {None}
