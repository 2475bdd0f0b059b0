"""Change data capture: events, positions, errors and interfaces, for any vendor."""

from ._errors import (
    AlreadySubscribedError,
    DecodeError,
    NoTablesError,
    PositionLostError,
    PublicationMissingError,
    PublicationWarning,
    ReplicaIdentityError,
    ServerConfigError,
    SlotInUseError,
    SlotLostError,
    SubscriberClosedError,
)
from ._event import Column, Event, Op, SchemaChange
from ._interfaces import (
    CheckpointStream,
    EventStream,
    ReplicationManager,
    SlotStatus,
    Stream,
    StreamStatistics,
    Subscriber,
    TableManager,
)
from ._position import LSN, Position

__all__ = [
    "LSN",
    "AlreadySubscribedError",
    "CheckpointStream",
    "Column",
    "DecodeError",
    "Event",
    "EventStream",
    "NoTablesError",
    "Op",
    "Position",
    "PositionLostError",
    "PublicationMissingError",
    "PublicationWarning",
    "ReplicaIdentityError",
    "ReplicationManager",
    "SchemaChange",
    "ServerConfigError",
    "SlotInUseError",
    "SlotLostError",
    "SlotStatus",
    "Stream",
    "StreamStatistics",
    "Subscriber",
    "SubscriberClosedError",
    "TableManager",
]
