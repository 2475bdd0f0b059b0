"""Change data capture through logical replication.

A change travels one way. `ReplicationLink` reads it from the server, `_pgoutput` decodes it,
and `Pump` puts it into the buffer that the consumer reads. Only the position of what is done
travels back. `Reconnector` runs all of that in one task, and replaces a link that is lost.
"""

from .._source.options import SubscriberOptions
from .subscriber import Subscriber, open_subscriber

__all__ = ["Subscriber", "SubscriberOptions", "open_subscriber"]
