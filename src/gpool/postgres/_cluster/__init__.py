"""A primary and its replicas: one pool for each server, and the choice between them.

A `Monitor` gets a `Report` from its server twice a second. The `Topology` turns the reports
into a primary and a rotation of replicas. A route sends each call to one of those.
`Primary` and `Replica` are the pool's own public classes, with a route as their runner.
"""

from .cluster import Cluster, Member, open_cluster
from .options import ClusterOptions, UnnamedClusterOptions
from .primary import Primary
from .replica import Replica

__all__ = [
    "Cluster",
    "ClusterOptions",
    "Member",
    "Primary",
    "Replica",
    "UnnamedClusterOptions",
    "open_cluster",
]
