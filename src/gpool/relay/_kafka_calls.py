"""Waiting for confluent-kafka's calls. They block, so all of this runs in a thread.

Nothing can interrupt one of the client's calls. So a call is either made in short steps, or left
to run in the background, and a cancellation is looked for meanwhile.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import TypeVar

import trio
from confluent_kafka import KafkaError, KafkaException
from outcome import Outcome
from trio.from_thread import check_cancelled

from ._errors import BrokerError
from ._sink import Retry

T = TypeVar("T")

STEP = 0.2  # The seconds between two looks for a cancellation.
# No retry can mend these.
REFUSALS = {
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.UNSUPPORTED_VERSION,
    KafkaError._UNSUPPORTED_FEATURE,
}


class Patience:
    """How long one step of the relay's work may take before it is started over.

    The time doubles whenever it has run out, so a link is never too slow to get anything done.
    """

    FIRST, LONGEST = 5.0, 60.0

    def __init__(self) -> None:
        self.seconds = self.FIRST

    @contextmanager
    def attempt(self) -> Iterator[float]:
        """Yield a deadline. Turn the client's errors into `Retry`, or into `BrokerError`."""
        deadline = time.monotonic() + self.seconds
        try:
            yield deadline
        except KafkaException as exception:
            error = exception.args[0]
            if error.code() in REFUSALS:
                raise BrokerError(f"Kafka refused the relay: {error.str()}") from exception
            raise Retry(error.str()) from exception
        finally:
            if time.monotonic() > deadline - self.seconds / 10:  # The client's timers run early.
                self.seconds = min(2 * self.seconds, self.LONGEST)

    def see_through(self, call: Callable[[float], object]) -> None:
        """Make a transactional call, which goes on in the background after it has timed out."""
        with self.attempt() as deadline:
            while True:
                try:
                    call(STEP)
                    return
                except KafkaException as exception:
                    if not exception.args[0].retriable() or time.monotonic() > deadline:
                        raise
                check_cancelled()


def result_of(future: "Future[T]") -> T:
    while not wait([future], STEP).done:
        check_cancelled()
    return future.result()


def in_background(call: Callable[[], T]) -> T:
    """Make a call that has a long timeout. A cancellation leaves it to end by itself."""
    answers: SimpleQueue[Outcome[T]] = SimpleQueue()
    trio.lowlevel.start_thread_soon(call, answers.put)
    while True:
        try:
            return answers.get(timeout=STEP).unwrap()
        except Empty:
            check_cancelled()
