"""Coverage-guided fuzzing of the three parsers: `make fuzz`.

Usage: python -m tests.fuzz decoder|position|table [libFuzzer's options]
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gpool"]):
    from gpool import InvalidConfigError
    from gpool.cdc import Column, DecodeError, Position
    from gpool.postgres._pgoutput.sequencer import Sequencer
    from gpool.postgres._sql.names import TableName

from .cdc import encoding

BETWEEN = b"<|>"  # Parts one input into frames.


def decoder(data):
    for typed in (False, True):
        sequencer = Sequencer((0, 0), typed=typed, messages=True)
        try:
            for frame in data.split(BETWEEN):
                sequencer.feed(frame)
        except DecodeError:
            pass
        for event in sequencer.events:
            repr((event, event.key, event.commit_time, event.columns))


def position(data):
    text = data.decode(errors="surrogateescape")
    try:
        found = Position.parse(text)
    except InvalidConfigError:
        return
    assert str(found) == text.strip().upper()


def table(data):
    try:
        found = TableName.parse(data.decode(errors="surrogateescape"))
    except InvalidConfigError:
        return
    assert TableName.parse(str(found)) == TableName.parse(found.quoted) == found


def sample_stream():
    values = {23: "1", 25: "a", 1700: "1.5", 1184: "2026-01-01 00:00:00+00", 3802: "{}"}
    values |= {1007: "{1,NULL}", 1186: "1 day", 3904: "[1,2)", 17: r"\x00", 869: "::1", 2249: "(1)"}
    columns, row = [Column(f"c{oid}", oid, -1, oid == 23) for oid in values], [*values.values()]
    messages = [
        encoding.message("lone", b"x", transactional=False, lsn=5),
        encoding.begin(10),
        encoding.origin(1, "elsewhere"),
        encoding.data_type(20_000, "", "_int4"),
        encoding.relation(1, "public", "t", columns),
        encoding.insert(1, row),
        encoding.update(1, [encoding.UNCHANGED, None, *row[2:]], row, b"K"),
        encoding.delete(1, row),
        encoding.truncate(1),
        encoding.commit(10, 20),
    ]
    return BETWEEN.join([*map(encoding.frame, messages), encoding.keepalive(30)])


TARGETS = {
    "decoder": (decoder, [sample_stream()]),
    "position": (position, [b"00000000/016B3748:00000003"]),
    "table": (table, [b"users", b' public . "My.""Table""" ']),
}

if __name__ == "__main__":
    target, samples = TARGETS[sys.argv[1]]
    corpus = Path(".fuzz", sys.argv[1])  # Kept, so that each run goes on from the last.
    corpus.mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(samples):
        (corpus / str(number)).write_bytes(sample)
    options = f"-timeout=2 -rss_limit_mb=512 -verbosity=0 -artifact_prefix={corpus}-".split()
    atheris.Setup(
        [sys.argv[0], str(corpus), *options, "-print_final_stats=1", *sys.argv[2:]], target
    )
    atheris.Fuzz()
