"""Change data capture through logical replication.

A change travels one way. `ReplicationLink` reads it from the server, `_pgoutput` decodes it,
and `Pump` puts it into the buffer that the consumer reads. Only the position of what is done
travels back. `Producer` is the task that runs all of that. For each new link, its `LinkRunner` asks
`make_plan` where to start, and its `Reconnector` says whether a lost link is replaced.
"""

from .._source.options import SubscriberOptions
from .consumers import subscribe_raw
from .subscriber import Subscriber, open_subscriber

__all__ = ["Subscriber", "SubscriberOptions", "open_subscriber", "subscribe_raw"]
