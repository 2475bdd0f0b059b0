"""A record's key and headers, as the headers of a NATS message. No I/O."""

import json
import re

from ._errors import BrokerError
from ._sink import SinkRecord

_RESERVED_NAME = re.compile("(?i)nats-|gpool-")


def add_headers(headers: dict[str, str], record: SinkRecord) -> int:
    """Add the record's key and headers, and return the number of bytes that they take."""
    size = 0
    if record.key is not None:
        headers["Gpool-Key"] = text = _escaped(record.key)
        size += len(text)
    for name, value in record.headers:
        text = _escaped(value) if name.startswith("__debezium.") else value.decode()
        if name in headers or _RESERVED_NAME.match(name) or "Nats-" in name + text:
            raise BrokerError(
                f"NATS cannot carry the header {name!r} of a record for {record.about}. A name may "
                "come only once and not begin with Gpool-, and no name or value may hold Nats-"
            )
        headers[name] = text
        size += len(name) + len(text.encode()) + 4
    return size


def _escaped(value: bytes) -> str:
    """Return the same JSON in ASCII, with nothing in it that looks like a header's name."""
    text = value.decode()
    if not text.isascii():
        text = re.sub(r"[^\0-\x7f]+", lambda found: json.dumps(found[0])[1:-1], text)
    # Older servers find their own headers by searching the whole block, values included.
    return text.replace("Nats-", "Nats\\u002d")
