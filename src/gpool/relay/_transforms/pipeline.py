"""Puts encoded records through the transforms.

Records are decoded again for this, and not built as Python data in the first place, so that a
relay without transforms pays nothing for them. Progress counts an event's records as they are
before any transform. So a run goes on at the right record even if the transforms have changed.
"""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, Self

from ... import InvalidConfigError
from ...cdc import Event
from .._connect import Schema, unwrap, wrap
from .._format import key_bytes, to_json, utf8
from .._sink import Headers, SinkRecord
from .._source import Source
from .._topics import check_routed
from .mask import Mask
from .outbox import Outbox
from .record import Record, Transform

_Stage = Callable[[Record, Event], Record | None]

_HEADER_NAME = re.compile(r"[\w.-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"(?! )[^\0-\x1f\ud800-\udfff]*(?<! )")


def read_transforms(given: Iterable[Transform]) -> list[Transform]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InvalidConfigError(f"transforms must be a list of functions, not {given!r:.80}")
    transforms = list(given)
    for each in transforms:
        if not callable(each) or inspect.iscoroutinefunction(each):
            raise InvalidConfigError(
                f"each transform must be a function that is not async, unlike {each!r:.80}"
            )
    return transforms


class Pipeline:
    def __init__(self, stages: list[_Stage], prefix: str, connect_schemas: bool) -> None:
        self._stages = stages
        self._prefix = prefix
        self._connect_schemas = connect_schemas

    @classmethod
    async def prepare(
        cls, transforms: list[Transform], source: Source, prefix: str, connect_schemas: bool
    ) -> Self | None:
        """Return `None` if there is nothing to do. Masks have done their work by this stage."""
        stages = [
            (await each.router(source, prefix)).route if isinstance(each, Outbox) else _stage(each)
            for each in transforms
            if not isinstance(each, Mask)
        ]
        return cls(stages, prefix, connect_schemas) if stages else None

    def apply(
        self, event: Event, steps: list[tuple[SinkRecord, str]]
    ) -> list[tuple[SinkRecord, str]]:
        """Transform an event's records, each of which comes with its progress."""
        kept = []
        for record, progress in steps:
            try:
                if (result := self._transform(record, event)) is not None:
                    kept.append((result, progress))
            except Exception as error:
                error.add_note(
                    f"The relay was transforming a record of {record.about}, at {event.position}. "
                    "Nothing has been skipped: the next run meets this record again."
                )
                raise
        return kept

    def _transform(self, encoded: SinkRecord, event: Event) -> SinkRecord | None:
        key, key_schema = self._decode(encoded.key)
        value, value_schema = self._decode(encoded.value)
        headers = {name: text.decode() for name, text in encoded.headers}
        key_was, op = to_json(key), value["op"] if value else "d"
        record = Record(encoded.topic, key, value, headers)
        for stage in self._stages:
            record.op, record.schema, record.table = op, event.schema, event.table
            if (result := stage(record, event)) is None:
                return None
            record = result
        if record.topic != encoded.topic:
            check_routed(record.topic, self._prefix)
        # A key's bytes choose its partition, so one that is unchanged keeps exactly those.
        if to_json(record.key) != key_was:
            encoded = encoded._replace(key=self._encode(record.key, key_schema, key_bytes))
        return encoded._replace(
            topic=record.topic,
            value=self._encode(record.value, value_schema, utf8),
            headers=_encode_headers(record.headers),
        )

    def _decode(self, encoded: bytes | None) -> tuple[Any, Schema | None]:
        if encoded is None:
            return None, None
        data = json.loads(encoded.decode())
        return unwrap(data) if self._connect_schemas else (data, None)

    def _encode(
        self, data: object, was: Schema | None, finish: Callable[[str], bytes]
    ) -> bytes | None:
        if data is None:
            return None
        return finish(to_json(wrap(data, was) if self._connect_schemas else data))


def _stage(transform: Transform) -> _Stage:
    def call(record: Record, event: Event) -> Record | None:
        result = transform(record)
        if result is not None and not isinstance(result, Record):
            raise TypeError(
                f"the transform {transform!r:.80} returned a {type(result).__name__}. "
                "It must return a gpool.relay.Record, or None to drop it"
            )
        return result

    return call


def _encode_headers(headers: dict[str, str]) -> Headers:
    """Both brokers carry such headers unchanged."""
    for name, text in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise InvalidConfigError(
                f"a transform made the header {name!r:.80}. A header's name must be ASCII "
                "letters, digits, '_', '-' or '.'"
            )
        if not (isinstance(text, str) and _HEADER_VALUE.fullmatch(text)):
            raise InvalidConfigError(
                f"the header {name!r} from a transform must be a str, with no control character "
                "and no space at either end"
            )
    return tuple((name, text.encode()) for name, text in headers.items())
