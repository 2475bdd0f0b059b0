"""A throwaway PostgreSQL server for tests and demos."""

from ._server import Server, temporary_server

__all__ = ["Server", "temporary_server"]
