import subprocess
import sys

import pytest

from gpool import InvalidConfigError
from gpool.relay import open_jetstream, open_kafka, run
from gpool.relay._jetstream import _covers

URL, KAFKA = "nats://127.0.0.1:1", {"bootstrap.servers": "127.0.0.1:1"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: open_jetstream([], stream="a"), "servers"),
        (lambda: open_jetstream(None, stream="a"), "servers"),
        (lambda: open_jetstream(URL, stream="a.b"), "stream"),
        (lambda: open_jetstream(URL, stream="a", replicas=True), "replicas"),
        (lambda: open_jetstream(URL, stream="a", pasword="b"), "pasword"),
        (lambda: open_kafka("127.0.0.1:1"), "bootstrap.servers"),
        (lambda: open_kafka(KAFKA | {"partitioner": "murmur2_random"}), "out of order"),
        (lambda: open_kafka(KAFKA | {"delivery.report.only.error": True}), "each offset"),
    ],
)
def test_a_mistake_is_refused_before_connecting(mistake, message):
    with pytest.raises(InvalidConfigError, match=message):
        mistake()


async def test_run_says_what_it_takes():
    with pytest.raises(TypeError, match="async with"):
        await run(object(), open_kafka(KAFKA), topic_prefix="shop")
    with pytest.raises(InvalidConfigError, match="True or False"):
        await run(object(), object(), topic_prefix="shop", snapshot="never")


def test_the_clients_are_needed_only_on_opening_and_the_error_names_the_package():
    program = """if True:
        import sys
        sys.modules["nats"] = sys.modules["confluent_kafka"] = None
        from gpool.relay import open_jetstream, open_kafka
        for call in (lambda: open_jetstream("", stream=""), lambda: open_kafka({})):
            try:
                call()
            except ImportError as error:
                print(error)
    """
    nats, kafka = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert nats.endswith('"nats" extra, or pip install nats-py')
    assert kafka.endswith('"kafka" extra, or pip install confluent-kafka')


def test_which_subjects_cover_a_prefix():
    patterns = [">", "a.>", "*.>", "a.b.>", "a.*.>", "a.b.*", "a.b.*.>", "a.c.>", "a.b"]
    assert [pattern for pattern in patterns if _covers(pattern, "a.b")] == patterns[:5]
