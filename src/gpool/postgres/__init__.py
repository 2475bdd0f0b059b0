"""The PostgreSQL vendor, with every capability."""

from ._cluster import Cluster, Member, Primary, Replica
from ._pool import Connection, Multiplexed, Pool, Transaction
from ._replication import Subscriber
from ._tracking.installation import schema_tracking_sql

__all__ = [
    "Cluster",
    "Connection",
    "Member",
    "Multiplexed",
    "Pool",
    "Primary",
    "Replica",
    "Subscriber",
    "Transaction",
    "schema_tracking_sql",
]
