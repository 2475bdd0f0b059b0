"""Topic names that both brokers accept. Consumers depend on them, so they never change.

A table's topic is `prefix.schema.table`. The relay's own have only one part after the prefix.
"""

import hashlib
import re

from .. import InvalidConfigError

# Kafka's limit for a whole name, and what that leaves for each part.
_LONGEST_TOPIC, _LONGEST_PREFIX, _LONGEST_PART = 249, 64, 90
_PREFIX = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
# A hyphen is kept only before a plain character. Two in a row then always begin an escape.
_UNSAFE = re.compile(rb"[^\w-]|-(?!\w)")


def check_prefix(prefix: object) -> str:
    if isinstance(prefix, str) and len(prefix) <= _LONGEST_PREFIX and _PREFIX.fullmatch(prefix):
        return prefix
    raise InvalidConfigError(
        f"topic_prefix must be 1 to {_LONGEST_PREFIX} ASCII letters, digits, '_' or '-', "
        f"perhaps with dots between them, not {prefix!r:.80}"
    )


def table_topic(prefix: str, schema: str, table: str) -> str:
    return f"{prefix}.{_part(schema)}.{_part(table)}"


def outbox_topic(prefix: str, kind: str) -> str:
    return f"{prefix}.outbox.event.{_part(kind)}"


def check_routed(topic: object, prefix: str) -> None:
    """Refuse a topic from a transform that a broker would refuse, or that is not the relay's."""
    if not (
        isinstance(topic, str)
        and topic.startswith(f"{prefix}.")
        and len(topic) <= _LONGEST_TOPIC
        and _PREFIX.fullmatch(topic)
    ):
        raise InvalidConfigError(
            f"a transform chose the topic {topic!r:.300}. It must begin with '{prefix}.', and have "
            f"up to {_LONGEST_TOPIC} ASCII letters, digits, '_' or '-', with dots between them"
        )
    if topic in (f"{prefix}.progress", f"{prefix}.heartbeat"):
        raise InvalidConfigError(f"a transform chose the topic {topic!r}, which is the relay's own")


def _part(name: str) -> str:
    raw = name.encode("utf-8", "surrogatepass")
    part = _UNSAFE.sub(lambda found: b"--%02X" % found[0][0], raw).decode()
    if len(part) > _LONGEST_PART:  # No other name has three hyphens in a row.
        return f"{part[:55]}---{hashlib.sha256(raw).hexdigest()[:32]}"
    return part
