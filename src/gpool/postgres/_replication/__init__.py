"""Change data capture through logical replication and the `pgoutput` plugin."""

from .options import SubscriberOptions
from .subscriber import Subscriber, open_subscriber

__all__ = ["Subscriber", "SubscriberOptions", "open_subscriber"]
