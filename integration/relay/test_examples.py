import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
PRINTED = {
    """r {"id":1} {'id': 1, 'total': '9.50'}""",
    """c {"id":2} {'id': 2, 'total': '20.00'}""",
    """u {"id":2} {'id': 2, 'total': '18.00'}""",
    """d {"id":1} None""",
    """tombstone {"id":1} None""",
}


@pytest.mark.parametrize("sink", ["jetstream", "kafka"])
def test_each_example_prints_a_load_and_each_kind_of_change(sink, nats_url, kafka):
    real = kafka.config["bootstrap.servers"] if "GPOOL_TEST_KAFKA" in os.environ else ""
    servers = {"NATS_URL": nats_url, "KAFKA_SERVERS": real}
    command = [sys.executable, "-W", "error", EXAMPLES / f"relay_{sink}.py"]
    done = subprocess.run(command, env=os.environ | servers, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.splitlines()) - {"t None None"} == PRINTED
