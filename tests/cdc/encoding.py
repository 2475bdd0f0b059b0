"""The server's side of the protocol, written from its description and sharing no code."""

import struct

UNCHANGED = object()  # A value that is stored out of line and was not sent.


def _string(text):
    return text.encode() + b"\0"


def _row(values):
    parts = [struct.pack("!H", len(values))]
    for value in values:
        if value is None:
            parts.append(b"n")
        elif value is UNCHANGED:
            parts.append(b"u")
        else:
            data = value.encode(errors="surrogateescape")
            parts.append(b"t" + struct.pack("!I", len(data)) + data)
    return b"".join(parts)


def begin(commit_lsn, time=0, xid=1):
    return b"B" + struct.pack("!QqI", commit_lsn, time, xid)


def commit(commit_lsn, end_lsn, time=0):
    return b"C" + struct.pack("!BQQq", 0, commit_lsn, end_lsn, time)


def relation(oid, schema, table, columns):
    """`columns` have a `name`, `type_oid`, `type_modifier` and `is_key`."""
    head = b"R" + struct.pack("!I", oid) + _string(schema) + _string(table) + b"d"
    described = [
        bytes([c.is_key]) + _string(c.name) + struct.pack("!Ii", c.type_oid, c.type_modifier)
        for c in columns
    ]
    return head + struct.pack("!H", len(columns)) + b"".join(described)


def data_type(oid, schema, name):
    return b"Y" + struct.pack("!I", oid) + _string(schema) + _string(name)


def origin(lsn, name):
    return b"O" + struct.pack("!Q", lsn) + _string(name)


def stream_abort(xid):
    return b"A" + struct.pack("!II", xid, xid)


def insert(oid, new):
    return b"I" + struct.pack("!I", oid) + b"N" + _row(new)


def update(oid, new, old=None, part=b"O"):
    before = b"" if old is None else part + _row(old)
    return b"U" + struct.pack("!I", oid) + before + b"N" + _row(new)


def delete(oid, old, part=b"O"):
    return b"D" + struct.pack("!I", oid) + part + _row(old)


def truncate(*oids):
    return b"T" + struct.pack(f"!IB{len(oids)}I", len(oids), 0, *oids)


def message(prefix, content, *, transactional=True, lsn=0):
    head = b"M" + struct.pack("!BQ", transactional, lsn) + _string(prefix)
    return head + struct.pack("!I", len(content)) + content


def frame(payload, lsn=2**63):
    """Wrap a message. The LSN is absurd by default, because nothing may depend on it."""
    return b"w" + struct.pack("!QQq", lsn, lsn, 0) + payload


def keepalive(lsn, reply=False):
    return b"k" + struct.pack("!Qq?", lsn, 0, reply)
