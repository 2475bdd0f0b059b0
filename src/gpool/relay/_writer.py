"""Turns each batch of events into records, and has the sink store them with their progress."""

import trio

from ..cdc import Event
from ._envelope import Envelopes
from ._progress import Progress
from ._sink import Sink, SinkRecord
from ._transforms import Masks, Pipeline


class Writer:
    def __init__(
        self, sink: Sink, envelopes: Envelopes, masks: Masks, pipeline: Pipeline | None
    ) -> None:
        self.stored_records = 0
        self.dropped_records = 0
        self._sink = sink
        self._envelopes = envelopes
        self._masks = masks
        self._pipeline = pipeline
        self._writing_since: float | None = None

    @property
    def broker_wait(self) -> float:
        return 0.0 if self._writing_since is None else trio.current_time() - self._writing_since

    async def write(self, progress: Progress, events: list[Event]) -> None:
        """Store the records of `events`, and move `progress` past them."""
        if self._masks:
            await self._masks.prepare_for(events)
        progress.masks = str(self._masks)
        envelopes, pipeline = self._envelopes, self._pipeline
        records: list[tuple[SinkRecord, str]] = []
        made = 0
        envelopes.begin_batch()
        for event in events:
            steps = progress.advance(event, envelopes.records(event))
            made += len(steps)
            records += steps if pipeline is None else pipeline.apply(event, steps)
        self._writing_since = trio.current_time()
        try:
            await self._sink.write(records, str(progress))
        finally:
            self._writing_since = None
        self.stored_records += len(records)
        self.dropped_records += made - len(records)
        if events:
            self._masks.passed(events[-1].lsn)
