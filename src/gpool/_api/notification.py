"""What LISTEN delivers."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Notification:
    """One NOTIFY: its `channel`, its `payload`, and the `pid` of the backend that sent it."""

    channel: str
    payload: str
    pid: int


@dataclass(frozen=True, slots=True)
class NotificationGap:
    """Notifications may have been missed before this. Listening has resumed: catch up now."""
