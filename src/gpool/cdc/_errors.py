"""The errors that a retry cannot mend, and one warning. Each message gives the remedy."""

import trio

from .._api.errors import Error, InvalidConfigError


class NoTablesError(InvalidConfigError):
    """The call needs at least one table."""


class AlreadySubscribedError(Error):
    """The subscriber has a stream open already."""


class SubscriberClosedError(Error, trio.ClosedResourceError):
    """The subscriber, or this stream of it, is closed."""


class SlotLostError(Error):
    """The slot is missing or invalidated, and the changes that it kept are gone."""


class SlotInUseError(Error):
    """Another consumer holds the slot."""

    def __init__(self, message: str, pid: int | None = None) -> None:
        super().__init__(message)
        self.pid = pid
        """The server process that holds it, if known."""


class PublicationMissingError(Error):
    """The publication does not exist, or did not yet when a change was made."""


class PositionLostError(Error):
    """The server cannot resume from the position without a gap."""


class ServerConfigError(Error):
    """The server, slot or publication is not set up for what was asked."""


class ReplicaIdentityError(Error):
    """A table's replica identity does not suit its being published. Nothing was changed."""


class DecodeError(Error):
    """The server sent something that cannot be read. Nothing from there on is confirmed."""


class PublicationWarning(UserWarning):
    """The publication lacks a table that was asked for, or has one that is unfit for it."""
