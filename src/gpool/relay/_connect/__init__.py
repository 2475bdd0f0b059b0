"""Kafka Connect's form of JSON, in which each key and value carries its own schema. No I/O."""

from .fitting import unwrap, wrap
from .format import ConnectFormat
from .schemas import Schema

__all__ = ["ConnectFormat", "Schema", "unwrap", "wrap"]
