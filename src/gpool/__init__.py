"""PostgreSQL connection pooling and change data capture for trio."""

from ._errors import ConnectError, Error, InvalidConfigError
from ._registry import open_pool, open_subscriber, register_pool, register_subscriber

__all__ = [
    "ConnectError",
    "Error",
    "InvalidConfigError",
    "open_pool",
    "open_subscriber",
    "register_pool",
    "register_subscriber",
]
