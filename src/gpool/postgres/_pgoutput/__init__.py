"""Turns the bytes of logical replication into events with positions. It does no I/O."""
