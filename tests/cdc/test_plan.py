"""What a new link is for, given what the server says and what the stream remembers."""

from dataclasses import replace

import pytest

from gpool.cdc import (
    LSN,
    Position,
    PositionLostError,
    ServerConfigError,
    SlotInUseError,
    SlotLostError,
    SlotStatus,
)
from gpool.cdc._checkpoint import NO_HOLD, Hold
from gpool.postgres._catalog.slots import ReplicationSlot
from gpool.postgres._replication.plan import Create, Load, Memory, Refuse, Resume, make_plan
from gpool.postgres._source.history import History, NotReadyError
from gpool.postgres._source.options import read_options, read_request

LOG = History(1, 2, 3, {1: 0}, end=900, started=1, is_standby=False)
TRACKED = replace(LOG, tracking=7)
ELSEWHERE = replace(LOG, system_id=9)
STANDBY = replace(LOG, is_standby=True)
STARTED = Memory((500, 2), LOG, had_slot=True)


def slot(confirmed=100, pid=None, **fields):
    status = SlotStatus(
        active_pid=pid, wal_status="reserved", confirmed_lsn=LSN(confirmed), retained_bytes=0
    )
    return replace(ReplicationSlot("s", status, True, "pgoutput", *[False] * 4), **fields)


def checkpoint(lsn, hold=NO_HOLD, history=LOG):
    return str(history.checkpoint((lsn, 0), hold))


def plan(slot=None, memory=None, history=LOG, after=None, **options):
    flags = {name: options.pop(name, False) for name in ("snapshot", "heartbeats", "manual_ack")}
    config = read_options("", {"slot_name": "s", "publication_name": "p", **options})
    request = read_request(config, after, **flags)
    return make_plan(config, request, memory or Memory(), history, slot)


CASES = {
    "no slot": ({}, SlotLostError),
    "create": ({"create_slot": True}, Create()),
    "a new slot would be a gap": ({"create_slot": True, "after": Position(5)}, SlotLostError),
    "or after starting": ({"create_slot": True, "memory": STARTED}, SlotLostError),
    "first load": ({"snapshot": True, "create_slot": True}, Load(again=False)),
    "a load whatever the checkpoint": (
        {"snapshot": True, "after": checkpoint(50, history=ELSEWHERE)},
        Load(again=True),
    ),
    "a load that broke": ({"snapshot": True, "memory": Memory((0, 0), LOG)}, Load(again=True)),
    "no load once there was a slot": ({"snapshot": True, "memory": STARTED}, SlotLostError),
    "from the slot": ({"slot": slot(), "snapshot": True}, Resume((100, 0))),
    "from a checkpoint": ({"slot": slot(), "after": checkpoint(200)}, Resume((200, 0))),
    "the slot is further": ({"slot": slot(300), "after": checkpoint(200)}, Resume((300, 0))),
    "which heartbeats show as a gap": (
        {"slot": slot(300), "after": checkpoint(200), "heartbeats": True},
        PositionLostError,
    ),
    "a hold is read again": (
        {"slot": slot(), "after": checkpoint(200, Hold(150))},
        Resume((200, 0), replay_from=150),
    ),
    "as far as the slot has it": (
        {"slot": slot(170), "after": checkpoint(200, Hold(150))},
        Resume((200, 0), replay_from=170),
    ),
    "a position may hide a load": ({"slot": slot(), "after": Position(200)}, Resume((200, 0), 100)),
    "and so may start_lsn": ({"slot": slot(), "start_lsn": 200}, Resume((200, 0), 100)),
    "a checkpoint without tracking may hide a migration": (
        {"slot": slot(), "after": checkpoint(200), "schema_changes": True, "history": TRACKED},
        Resume((200, 0), replay_from=100),
    ),
    "one with tracking does not": (
        {
            "slot": slot(),
            "after": checkpoint(200, history=TRACKED),
            "schema_changes": True,
            "history": TRACKED,
        },
        Resume((200, 0)),
    ),
    "a new link ignores the slot's place": ({"slot": slot(), "memory": STARTED}, Resume((500, 2))),
    "unless another reader moved it": ({"slot": slot(600), "memory": STARTED}, PositionLostError),
    "another cluster": (
        {"slot": slot(), "memory": STARTED, "history": ELSEWHERE},
        PositionLostError,
    ),
    "beyond the log": ({"slot": slot(), "after": Position(901)}, PositionLostError),
    "a standby may catch up": (
        {"slot": slot(), "after": Position(901), "history": STANDBY},
        NotReadyError,
    ),
    "a synced slot": ({"slot": slot(synced=True), "history": STANDBY}, NotReadyError),
    "in use": ({"slot": slot(pid=42)}, SlotInUseError),
    "invalidated": ({"slot": slot(invalidated=True), "snapshot": True}, SlotLostError),
    "another plugin": ({"slot": slot(plugin="wal2json")}, ServerConfigError),
    "physical": ({"slot": slot(is_ours=False)}, ServerConfigError),
    "made a failover slot": (
        {"slot": slot(), "failover": True},
        Resume((100, 0), make_failover=True),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_plan(case):
    given, expected = CASES[case]
    found = plan(**given)
    assert (type(found.error) if isinstance(found, Refuse) else found) == expected
