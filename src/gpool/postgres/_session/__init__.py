"""One backend of a pool: its statements and their cache, pipelines, COPY and LISTEN.

`session.PostgresSession` is what the vendor-neutral client layer sees. The other modules are
operations on it, or parts of it.
"""
