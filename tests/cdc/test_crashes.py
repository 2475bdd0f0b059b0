"""Telling a stream that crashes its server from one that suffers ordinary outages."""

import itertools

import pytest

from gpool.cdc import DecodeError
from gpool.postgres._replication.crashes import CrashJudge

STUCK = {"crash": True, "seconds": 1, "reached": 50, "log_end": 100}


def judge(*links):
    """Play these links, and return how many had ended when the stream gave up, or `None`."""
    crashes, recoveries, recovery = CrashJudge("slot"), itertools.count(1), "0"
    crashes.connected(recovery)
    for number, link in enumerate((STUCK | link for link in links), 1):
        crashes.streaming(link["log_end"], 0)
        crashes.link_lost(link["reached"], link["seconds"])
        crashes.link_lost(link["reached"], 999)  # An attempt that found the server down.
        recovery = str(next(recoveries)) if link["crash"] else recovery
        try:
            crashes.connected(recovery)
        except DecodeError:
            return number
    return None


def test_the_third_crash_at_one_place_stops_the_stream():
    assert judge({}, {}, {}, {}) == 3
    assert judge({"log_end": 40}, {}, {}, {}) == 3  # The first link had caught up.


@pytest.mark.parametrize("other", [{"crash": False}, {"seconds": 60}])
def test_another_kind_of_outage_breaks_the_run(other):
    assert judge(*[other] * 9) is None
    assert judge({}, {}, other, {}, {}, {}) == 6


def test_crashes_are_ordinary_while_the_stream_gets_further_or_catches_up():
    assert judge(*({"reached": lsn} for lsn in range(1, 9))) is None
    assert judge(*[{"log_end": 50}] * 9) is None
