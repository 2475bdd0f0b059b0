"""What relays and mirrors share: the loop that follows a stream, and the handle that steers it."""

from .follower import Follower, following
from .handle import Handle

__all__ = ["Follower", "Handle", "following"]
