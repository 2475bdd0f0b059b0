"""The cluster's judgement of its servers, from made-up reports."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpool.postgres._cluster.report import Identity, Layout, Report
from gpool.postgres._cluster.topology import Topology

OURS, THEIRS = Identity(1, "shop"), Identity(2, "shop")


class World:
    """Servers named "a", "b" and "c". Each piece of news is followed by a review."""

    def __init__(self, max_lag=5):
        self.topology = Topology("abc", max_lag)
        self.now = 0.0

    def primary(self, name, position=100, timeline=1, **rest):
        return self.hear(name, False, position, timeline, **rest)

    def standby(self, name, position=100, timeline=1, **rest):
        return self.hear(name, True, position, timeline, **rest)

    def hear(self, name, standby, position, timeline, unfit=None, **rest):
        self.now += 0.1
        fields = {
            "asked_at": self.now,
            "answered_at": self.now + 0.01,
            "identity": OURS,
            "started": ord(name),
            "end": position,
            "sees_timeline": True,
            "clock": None,
            "synchronous": False,
            "behind_pooler": False,
            "layout": Layout(8, 8192, 2**24),
        }
        report = Report(standby=standby, position=position, timeline=timeline, **fields | rest)
        self.topology.hear(name, report, unfit)
        return self.topology.review()

    def lose(self, name):
        self.topology.lose(name, "refused")
        return self.topology.review()

    @property
    def duties(self):
        return self.topology.primary, "".join(name for name, _ in self.topology.rotation)

    def problem(self, name):
        return self.topology.standings[name].problem


@pytest.fixture
def world():
    """A primary, "a", with two replicas that have caught up."""
    world = World()
    world.primary("a")
    world.standby("b")
    world.standby("c")
    assert world.duties == ("a", "bc")
    return world


def test_a_lost_replica_gives_up_its_callers_and_returns(world):
    orders = world.lose("b")
    assert (orders.redirect, orders.disconnect) == (["b"], [])
    assert (world.duties, world.problem("b")) == (("a", "c"), "refused")
    assert world.standby("b").redirect == []
    assert world.duties == ("a", "bc")


def test_an_unreachable_primary_keeps_its_connections_until_it_is_replaced(world):
    orders = world.lose("a")
    assert (orders.redirect, orders.disconnect, world.duties) == (["a"], [], (None, "bc"))
    orders = world.primary("b", timeline=2)
    assert (orders.redirect, orders.disconnect, world.duties) == (["b", "c"], ["a"], ("b", ""))
    world.standby("c", timeline=2)
    assert world.duties == ("b", "c")


def test_a_standby_on_a_later_timeline_deposes_the_primary(world):
    assert world.standby("c", timeline=2).disconnect == ["a"]
    assert world.duties == (None, "c")
    assert world.topology.standings["a"].role == "deposed"


def test_a_deposed_primary_stays_so_when_its_successor_dies(world):
    world.primary("b", timeline=2)
    world.lose("b")
    assert world.primary("a", position=500).disconnect == ["a"]
    assert world.duties == (None, "")
    assert world.problem("a") == "it is on timeline 1, but a promotion began 2"


def test_a_name_that_leads_to_the_old_primary_again_undoes_no_promotion(world):
    world.primary("a", timeline=2, started=1)
    assert world.primary("a", timeline=1).disconnect == ["a"]
    assert world.duties == (None, "")


def test_a_promotion_is_forgotten_once_its_server_is_rebuilt_as_a_standby(world):
    world.primary("b", timeline=2)
    world.standby("b", timeline=1, started=1)
    assert world.duties == ("a", "bc")


def test_a_tie_stops_every_call_until_one_gives_way(world):
    world.primary("b", timeline=2)
    assert world.primary("c", timeline=2).disconnect == ["a", "b", "c"]
    assert world.duties == (None, "")
    assert world.problem("b") == "b and c each claim to be the primary, on timeline 2"
    assert world.lose("b").disconnect == ["a", "b"]
    assert world.duties == ("c", "")


def test_two_names_of_one_primary_are_no_tie(world):
    world.primary("c", started=ord("a"))
    assert (world.duties, world.problem("c")) == (("a", "b"), "it is the same server as a")


def test_a_stranger_counts_for_nothing(world):
    assert world.primary("c", timeline=9, identity=THEIRS).disconnect == []
    assert world.duties == ("a", "b")
    assert "but the cluster has database 'shop' of system 1" in world.problem("c")


def test_nobody_is_believed_while_the_first_reports_disagree():
    world = World()
    world.topology.review, review = lambda: None, world.topology.review
    world.primary("a")
    world.primary("b", identity=THEIRS)
    review()
    assert (world.topology.identity, world.duties) == (None, (None, ""))


def test_lag_counts_from_when_the_log_moved_on_and_idleness_is_none(world):
    world.now += 60
    world.primary("a")
    world.standby("b")
    assert world.topology.standings["b"].lag == 0
    world.primary("a", position=200)
    world.standby("c", position=200)
    world.now += 4
    world.standby("b")
    assert world.duties == ("a", "bc")
    world.now += 1
    assert world.standby("b").redirect == ["b"]
    assert world.problem("b") == "it lags by 5.5 s, and max_lag is 5"
    world.standby("b", position=200)
    assert world.topology.rotation == [("b", 200), ("c", 200)]


def test_without_a_primary_the_furthest_replica_is_the_measure(world):
    world.lose("a")
    world.standby("c", position=200)
    world.now += 6
    world.standby("b")
    assert world.duties == (None, "c")


@pytest.mark.parametrize(
    ("last_commit", "max_lag", "problem"),
    [
        (998, 5, None),
        (990, 5, "it lags by 10.1 s, and max_lag is 5"),
        (None, 5, "it lags by an unknown time, and max_lag is 5"),
        (None, math.inf, None),
    ],
)
def test_lag_from_before_the_first_report_is_read_from_the_clocks(last_commit, max_lag, problem):
    world = World(max_lag)
    world.primary("a", position=200, clock=1000)
    world.standby("b", clock=last_commit)
    assert world.problem("b") == problem


def test_a_replica_that_ran_ahead_stays_out_when_the_primary_passes_it(world):
    world.standby("b", position=150)
    assert world.duties == ("a", "bc")  # The primary's report is older, so it proves nothing.
    world.primary("a", position=120)
    world.primary("a", position=300)
    world.standby("b", position=300)
    assert world.problem("b") == "it has replayed log that the primary never wrote"
    world.standby("b", position=300, started=1)  # It has been rebuilt.
    assert world.duties == ("a", "bc")


def test_any_standby_may_have_forked_while_there_is_no_primary(world):
    world.standby("c", position=90)
    assert world.topology.earliest_fork == math.inf
    world.lose("a")
    assert world.topology.earliest_fork == 90


def test_being_unfit_keeps_a_server_from_reading_and_not_from_promotion(world):
    assert world.standby("b", unfit="its hook failed").redirect == ["b"]
    assert (world.duties, world.problem("b")) == (("a", "c"), "its hook failed")
    world.primary("b", timeline=2, unfit="its hook failed")
    assert world.duties == ("b", "")


NEWS = st.tuples(
    st.sampled_from("abc"),
    st.sampled_from(["primary", "standby", "down"]),
    st.integers(1, 3),
    st.sampled_from([100, 200, 300]),
)


@given(st.lists(NEWS, max_size=25))
def test_the_invariants_hold_after_any_news(news):
    world, present, shown = World(max_lag=0.35), {}, {}
    for name, state, timeline, position in news:
        primary, replicas = world.duties
        if state == "down":
            orders = world.lose(name)
            present.pop(name, None)
        else:
            orders = world.hear(name, state == "standby", position, timeline)
            present[name] = state, timeline
            shown[name] = timeline if state == "standby" else max(timeline, shown.get(name, 0))
        latest = max(shown.values(), default=0)
        claimants = [each for each in present if present[each] == ("primary", latest)]
        new_primary, new_replicas = world.duties
        assert new_primary == (claimants[0] if len(claimants) == 1 else None)
        assert all(present[each] == ("standby", latest) for each in new_replicas)
        pretenders = {each for each in present if present[each][0] == "primary"} - {new_primary}
        assert pretenders <= set(orders.disconnect)
        assert not {new_primary, *new_replicas} & set(orders.disconnect)
        relieved = ({primary} - {new_primary, None}) | (set(replicas) - set(new_replicas))
        assert set(orders.redirect) == relieved
