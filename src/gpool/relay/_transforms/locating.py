"""Finds a masked column among the columns of an event. No I/O.

A column keeps its number in the catalog through every rename. But an event has only names, as
they were when its change was made, and the catalog has only the names of today. The two are
matched by what cannot change, which is the order of the columns. If that leaves a doubt, every
column that may be the masked one is named: to leave one more out is the lesser harm.
"""

from collections.abc import Collection, Sequence

from .._source import CatalogTable


def locate(
    number: int, names: Sequence[str], table: CatalogTable | None, aliases: Collection[str]
) -> list[str]:
    """Return those of `names` that may be the column with this number.

    `table` must be no older than the event, and is `None` if it has been dropped. `aliases` are
    names that the column may have had.
    """
    today = table.columns if table else {}
    numbers = {name: each for each, name in today.items()}
    # Only columns with lower numbers can come before it, and those that still have their names do.
    earliest = sum(numbers.get(name, number) < number for name in names)
    places = names[min(earliest, number - 1) : number]
    unclaimed = [name for name in places if name not in numbers or name in aliases]
    if (name_today := today.get(number)) in places:
        # That is nearly always the column. But it may have taken the name of one that was dropped,
        # as when `ssn_new` replaces `ssn`.
        doubts = {*places[places.index(name_today) + 1 :], *aliases}
        younger = range(number + 1, table.highest + 1) if table else ()
        if any(today.get(each) not in names for each in younger):
            doubts.update(places)  # The name may have been that younger column's.
        return [n for n in places if n == name_today or (n in unclaimed and n in doubts)]
    # It has been renamed or dropped since, or the event is older than the column.
    if unclaimed or table is None or number not in table.surely_sent:
        return unclaimed
    # An event that has a younger column has this one too, so that column has taken its old name.
    return [name for name in places if numbers[name] >= number]
