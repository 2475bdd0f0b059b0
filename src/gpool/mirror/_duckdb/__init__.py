"""A mirror's copy in DuckDB."""

from .writer import open_target

__all__ = ["open_target"]
