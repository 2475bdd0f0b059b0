"""Loads: putting the rows that a table already has into a change stream."""
