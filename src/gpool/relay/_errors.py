"""The relay's own errors. After any of them, a new run goes on with no gap and no repeat."""

from .. import Error


class BrokerError(Error):
    """The broker refused something, in a way that waiting will not mend."""


class RecordTooLargeError(BrokerError):
    """A change does not fit in one of the broker's records. It has not been skipped."""


class FencedError(Error):
    """Another relay has taken over, so this one can write no more."""
