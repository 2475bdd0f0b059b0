"""A stream's memory of its tables, at each place in the log."""

import pickle

from gpool.cdc import SchemaChange
from gpool.postgres._tracking.memory import Memory
from gpool.postgres._tracking.shapes import Shape

STORED = (
    "eAGFi8EKwjAQBf/lnfdQrSDkV6TIJkYa2SYlSaUQ9t+NYM8eh5lpCLFUFuEaUoQ5EdbNSnA/xgrC2+dyWL+zq/dnTk"
    "uPB8IeHjAjwXLxMA1XmFtDcbNfGAal75WtdAeG0jgp4ZW2HFm++Xn4M9k+XSZV/QA+TDUe"
    ""
)


def named(table):
    return Shape({"schema": "s", "table": str(table)})


def name_at(memory, lsn, oid=7):
    memory.rewind(lsn)
    return (shape := memory[oid].shape) and shape.name[1]


def renamed_at(*commits):
    memory = Memory({7: named(0)}, exact_from=5, xid=1)
    for lsn in commits:
        memory.change(7, named(lsn), lsn, lsn)
        memory.commit(lsn)
    return memory


def test_the_first_stored_format_opens():
    memory, labels = Memory.load(STORED)
    assert (labels["installation"], labels["publication"]) == (1, "p")
    assert [name_at(memory, lsn) for lsn in (20, 21)] == ["a", "b"]
    assert not memory.needs_saving


def test_only_news_needs_saving():
    memory = renamed_at(10, 20)
    memory.saved()
    memory.rewind(20)
    for lsn, is_news in ((20, False), (30, True)):
        memory.change(7, named(lsn), lsn, lsn)
        memory.commit(lsn)
        assert memory.needs_saving == is_news


def test_what_a_lost_link_did_not_deliver_is_forgotten():
    memory = renamed_at(10, 20)
    memory.change(7, None, 30, 30)  # This transaction did not end.
    assert name_at(memory, 99) == "20"
    memory.forget_after(15)
    assert name_at(memory, 99) == "10"


def test_folding_keeps_every_place_that_the_slot_has_and_bounds_the_rest():
    memory = renamed_at(*range(10, 10_000, 10))
    memory.fold(9_000)
    loaded, fields = Memory.load(memory.dump())
    assert len(fields["journal"]) == 200
    assert [name_at(loaded, lsn) for lsn in (8_000, 9_000, 9_999)] == ["7990", "8990", "9990"]
    loaded.rewind(100)
    assert loaded.is_guess(7, 100) and not loaded.is_guess(7, 8_000)


def test_a_change_that_the_first_release_pickled_has_an_empty_fill():
    pickled = bytes.fromhex(
        "80026367706f6f6c2e6364632e5f6576656e740a536368656d614368616e67650a7100298171015d7102284e"
        "897d710358010000006e7104857105292965622e"
    )
    assert pickle.loads(pickled) == SchemaChange(added_columns=("n",))
    filled = SchemaChange(fill={"n": 1})
    assert pickle.loads(pickle.dumps(filled)).fill == {"n": 1}
