"""A model of a source, a stream and a consumer, around the real ledger of loads.

The source is a few tables and their log. Each method of `World` is one thing that can happen
next, so a test can try them in any order. The consumer stores each checkpoint with its effect.
"""

from collections import deque
from itertools import islice

from gpool.cdc import Column, Op, SchemaChange
from gpool.cdc._acks import AckTracker
from gpool.cdc._checkpoint import NO_HOLD
from gpool.cdc._event import Subject, end_transaction, new_event, rows_of, table_oid
from gpool.postgres._catalog.publications import Published
from gpool.postgres._loading.chunk import Chunk
from gpool.postgres._loading.ledger import Ledger
from gpool.postgres._loading.rows import RowEvents
from gpool.postgres._loading.schedule import Schedule
from gpool.postgres._loading.steps import Kind, Steps
from gpool.postgres._loading.watermark import Bookmark
from gpool.postgres._sql.names import TableName

COLUMNS = (Column("id", 23, -1, True), Column("n", 23, -1, False), Column("big", 25, -1, False))
KEYS, CHUNK = 8, 2


class Source:
    def __init__(self):
        self.rows = {oid: {k: self.row(k, 0) for k in range(2, KEYS)} for oid in (101, 102)}
        self.names = {oid: f"t{oid}" for oid in self.rows}
        self.log = []  # Each entry is a transaction. The nth commits at 10 * n, and ends 5 later.

    @staticmethod
    def row(key, n):
        return {"id": str(key), "n": str(n), "big": f"big {key} {n}"}

    @property
    def end(self):
        return 10 * len(self.log) + 5

    def subject(self, oid):
        return Subject("public", self.names[oid], COLUMNS, oid=oid)

    def write(self, oid, a, b):
        rows, n = self.rows[oid], len(self.log)
        if a not in rows:
            rows[a] = self.row(a, n)
            change = Op.INSERT, None, rows[a]
        elif b in rows and b != a and n % 2:
            self.write(oid, a, a)
            return
        elif b in rows and b != a:
            del rows[a]
            change = Op.DELETE, {"id": str(a)}, None
        else:
            rows[b] = rows.pop(a) | {"id": str(b), "n": str(n)}
            sent = {k: v for k, v in rows[b].items() if k != "big" or n % 3 == 0}
            change = Op.UPDATE, None if a == b else {"id": str(a)}, sent
        self.log.append(("change", self.subject(oid), *change))

    def truncate(self, oid):
        self.rows[oid].clear()
        self.log.append(("change", self.subject(oid), Op.TRUNCATE, None, None))

    def rewrite(self, oid):
        self.rows[oid] = {key: self.row(key, len(self.log)) for key in self.rows[oid]}
        self.log.append(("rewrite", oid))

    def rename(self, oid):
        change = SchemaChange(previous=("public", self.names[oid]))
        self.names[oid] = f"t{oid}_{len(self.log)}"
        self.log.append(
            ("change", self.subject(oid)._replace(change=change), Op.SCHEMA, None, None)
        )

    def drop(self, oid):
        self.log.append(("drop", self.subject(oid)._replace(change=SchemaChange(dropped=True))))
        del self.rows[oid], self.names[oid]

    def published(self):
        return Published({TableName("public", name): oid for oid, name in self.names.items()})


class World:
    def __init__(self, *, incremental):
        self.source, self.incremental = Source(), incremental
        self.copy = {oid: dict(rows) for oid, rows in self.source.rows.items()}
        self.loading, self.last_was_a_step = set(), False
        self.checkpoint, self.slot = ((5, 0), NO_HOLD), 5
        self.restart()

    # Interruptions.

    def restart(self):
        """The process is killed, and the next starts from the checkpoint."""
        at, hold = self.checkpoint
        self.acks, self.buffer = AckTracker(), deque()
        self.acks.start_at(at := max(at, (self.slot, 0)))
        self.ledger = Ledger("slot", self.acks.hold, incremental=self.incremental)
        start = max(hold.lsn or at[0], self.slot)
        self.ledger.resume(hold, start if start < at[0] else 0)
        self.reconnect()

    def lose_checkpoint(self):
        """The process is killed, and the next has only the slot. Nothing has been done since."""
        if self.slot == self.checkpoint[0][0] - 5 and self.last_was_a_step:
            self.checkpoint = (0, 0), NO_HOLD
            self.restart()

    def reconnect(self):
        self.resume_at = self.acks.latest[0]
        self.reached = min(self.ledger.replay_from or self.resume_at, self.resume_at)
        self.log_end = self.source.end
        self.ledger.rewind(self.reached, self.resume_at, self.log_end)
        self.steps, self.schedule = Steps(self.ledger), Schedule(self.ledger)
        self.step = self.content = self.whole = None

    # The consumer.

    def request(self, oid):
        self.ledger.request({TableName("public", self.source.names[oid]): oid})

    def consume(self):
        if not self.buffer:
            return
        event = self.buffer.popleft()
        oid, op = table_oid(event), event.op
        if op is Op.SNAPSHOT:
            self.copy[oid] = {}
            self.loading.add(oid)
        elif op is Op.LOADED:
            self.loading.remove(oid)
        elif op is Op.SNAPSHOT_END:
            assert not (self.incremental and self.loading)
            self.loading.clear()
        elif op is Op.TRUNCATE:
            self.copy[oid] = {}
        elif op is Op.SCHEMA and event.change.dropped:
            del self.copy[oid]
            self.loading.discard(oid)
        elif event.key is not None:
            self._apply(event, self.copy[oid], oid in self.loading)
        self.checkpoint = event._at, event._stamp.hold
        self.last_was_a_step = event.ends_transaction and op in (Op.READ, Op.LOADED)
        self.acks.finish_one(event)

    def _apply(self, event, rows, is_loading):
        old = {}
        if event.op in (Op.UPDATE, Op.DELETE):
            if (old := rows.pop(int(event.key["id"]), None)) is None:
                assert is_loading and self.incremental, "a change to a row that is missing"
                return
        else:
            assert event.op is Op.INSERT or is_loading
        if event.after is not None:
            rows[int(event.after["id"])] = old | event.after

    def confirm(self):
        self.slot = max(self.slot, self.acks.confirmable)

    # The pump.

    def _put(self, *events):
        self.acks.register(events)
        self.buffer += events

    def pump(self):
        if self.whole is not None or self.reached >= self.source.end:
            return
        lsn, ledger = (self.reached + 9) // 10 * 10, self.ledger
        kind, what, *change = self.source.log[lsn // 10 - 1]
        event = None
        if kind == "rewrite":
            ledger.owe(what, lsn)
        elif kind == "drop":
            ledger.forget(what.oid)
            event = new_event(Op.SCHEMA, what)
        elif kind == "change":
            event = new_event(change[0], what, change[1], change[2])
        elif ledger.watermark(what, lsn):
            self._arrive(lsn)
        is_wanted = event and (not ledger.tables or ledger.screen(event, lsn, lsn, rows_of))
        if is_wanted and lsn >= self.resume_at:
            self._put(end_transaction(event, lsn + 5))
        self.reached = lsn + 5
        if self.reached >= self.resume_at:
            ledger.settle()
        if not ledger.is_broken:
            self.acks.advance((self.reached, 0))

    # The loader.

    def load(self):
        (self._load_in_chunks if self.incremental else self._load_whole)()

    def _load_whole(self):
        ledger, source = self.ledger, self.source
        if self.whole is None:
            if ledger.is_due and self.reached >= self.resume_at:
                ledger.look_up(source.published(), list(ledger.requested_names))
                wanted = ledger.for_snapshot()
                while self.reached < source.end:
                    self.pump()
                found = [oid for oid in source.rows if oid in wanted or 0 in wanted]
                self.whole = wanted, [(source.subject(o), dict(source.rows[o])) for o in found]
        elif self.whole[1]:
            (subject, rows), at = self.whole[1].pop(), self.acks.latest
            self.whole[0].add(subject.oid)
            ledger.begun(subject.oid, at[0])
            self._put(new_event(Op.SNAPSHOT, subject, at=at))
            self._put(*(new_event(Op.READ, subject, None, row, at=at) for row in rows.values()))
        else:
            ledger.completed(self.whole[0], self.reached)
            self._put(end_transaction(new_event(Op.SNAPSHOT_END, Subject()), self.reached))
            self.whole = None

    def _load_in_chunks(self):
        if self.reached < self.log_end or self.content is not None:
            return
        if self.step is None:
            self._start_step()
        elif self.subject is None and self.step.load is not None:
            self._read(self.step)
        elif self.steps.is_void(self.step):
            self.steps.abandon(self.step)
            self.step = None
        else:
            self.content = self.steps.watermark(self.step, self.reached)
            self.source.log.append(("watermark", self.content))

    def _start_step(self):
        ledger, self.subject = self.ledger, None
        ledger.look_up(self.source.published(), list(ledger.requested_names))
        ledger.spell_out(self.source.rows)
        self.schedule.drop_outdated()
        if choice := self.schedule.choose(()):
            self.step = self.steps.start(*choice)
            self.schedule.note_turn(*choice)
        elif ledger.is_due:
            self.step = self.steps.start(Kind.NOTE)

    def _read(self, step):
        if step.oid not in self.source.rows:
            step.kind, step.edits, self.subject = Kind.LAPSE, None, Subject()
            return
        self.subject, rows = self.source.subject(step.oid), self.source.rows[step.oid]
        if step.kind is Kind.BEGIN:
            step.bookmark = Bookmark(("id",), "layout")
        elif step.kind is Kind.CHUNK and step.load.chunks is not None:
            mark, missing = step.bookmark, dict(islice(step.missing.items(), CHUNK))
            if mark.is_at_end or (missing and len(self.source.log) % 2):
                keys, step.asked = [int(key) for (key,) in missing if int(key) in rows], missing
            else:
                keys = sorted(k for k in rows if not mark.cursor or k > int(mark.cursor[0]))[:CHUNK]
                cursor = (str(keys[-1]),) if keys else mark.cursor
                step.bookmark = mark._replace(cursor=cursor, is_at_end=len(keys) < CHUNK)
            lines = [("\t".join(rows[key].values()) + "\n").encode() for key in keys]
            step.edits.chunk = Chunk(self.subject, ["id"], lines)

    def _arrive(self, lsn):
        step, self.step, self.content = self.step, None, None
        if not self.steps.arrive(step, lsn):
            return
        at, events = self.acks.latest, []
        if step.chunk is not None:
            events = RowEvents(self.subject, False, "utf-8", raw=False).make(step.chunk.lines, at)
        elif step.kind in (Kind.BEGIN, Kind.FINISH):
            events = [
                new_event(Op.SNAPSHOT if step.kind is Kind.BEGIN else Op.LOADED, self.subject)
            ]
        elif step.ends_loads:
            events = [new_event(Op.SNAPSHOT_END, Subject())]
        self._put(*events[:-1])
        self.ledger.settle()
        self._put(*(end_transaction(event, lsn + 5) for event in events[-1:]))

    # The end.

    def finish(self):
        """Let everything run to its end, and compare."""
        for _ in range(2000):
            self.pump()
            self.load()
            self.consume()
            if not (self.ledger.is_due or self.buffer or self.reached < self.source.end):
                break
        else:
            raise AssertionError("the loads never end")
        assert not self.loading, "a load was forgotten"
        assert self.copy == self.source.rows
        self.ledger.settle()
        assert self.acks.confirmable == self.acks.position[0], "the slot is held for nothing"
