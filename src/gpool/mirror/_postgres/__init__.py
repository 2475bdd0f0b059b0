"""A mirror's copy in PostgreSQL."""

from .writer import open_target

__all__ = ["open_target"]
