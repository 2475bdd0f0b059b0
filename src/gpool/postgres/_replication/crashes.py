"""Noticing that a stream is what crashes its server. There is no I/O here.

PostgreSQL has had bugs in which decoding one record kills the process, and with it the cluster.
A stream that reconnects decodes the same record again, and so keeps the server down for everyone.

The sign is a run of crashes, each soon after streaming began, with no progress between them. An
ordinary crash does not look like that: recovery itself writes to the log, so a stream that comes
back gets further than it was, even on an idle server.
"""

from dataclasses import dataclass

from ...cdc import LSN, DecodeError

_CRASHES = 3
_SOON = 30.0  # In seconds. A server may have much log to read before it reaches the record.

# Recovery from a crash resets the server's statistics. A clean restart keeps them.
LAST_RECOVERY = "SELECT extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time())::text"


@dataclass
class _Run:
    """One link's streaming."""

    log_end: int
    began: float
    ended: float | None = None
    reached: int = 0


class CrashJudge:
    def __init__(self, slot: str) -> None:
        self._slot = slot
        self._recovery: str | None = None
        self._run: _Run | None = None
        self._crashes = 0
        self._place = 0

    def streaming(self, log_end: int, now: float) -> None:
        """Note that a link begins to stream from a server whose log ends at `log_end`."""
        self._run = _Run(log_end, now)

    def link_lost(self, reached: int, now: float) -> None:
        if self._run is not None and self._run.ended is None:
            self._run.ended, self._run.reached = now, reached

    def connected(self, recovery: str | None) -> None:
        """Take a new link's answer to `LAST_RECOVERY`, and raise if the link must not stream."""
        run, has_crashed = self._run, recovery != self._recovery
        self._run, self._recovery = None, recovery
        if run is None or run.ended is None:
            return
        if not has_crashed or run.ended - run.began > _SOON:
            self._crashes = 0
            return
        # A standby's recovery writes nothing, so catching up counts as progress too.
        got_further = run.reached > self._place or run.reached >= run.log_end
        self._crashes = 1 if got_further else self._crashes + 1
        self._place = run.reached
        if self._crashes >= _CRASHES:
            raise DecodeError(
                f"the server has crashed {_CRASHES} times in a row, each time just after it began "
                f"to stream the slot {self._slot!r} from {LSN(self._place)}. gpool suspects a bug "
                "in PostgreSQL's decoding of the next change, and has stopped so as not to crash "
                "it again. Look in the server's log, and install its latest minor release; or "
                "drop the slot and load again with snapshot=True"
            )
