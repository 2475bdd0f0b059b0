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

    `table` is `None` if it has been dropped. `aliases` are names that the column may have had.
    """
    today = table.columns if table else {}
    numbers = {name: each for each, name in today.items()}
    # Only columns with lower numbers can come before it, and those that still have their names do.
    earliest = sum(numbers.get(name, number) < number for name in names)
    places = names[min(earliest, number - 1) : number]
    if today.get(number) in places:
        return [today[number]]
    # It has been renamed or dropped since, or the event is older than the column.
    unclaimed = [name for name in places if name not in numbers or name in aliases]
    if len(known := [name for name in unclaimed if name in aliases and name not in numbers]) == 1:
        return known
    if unclaimed or table is None or number not in table.surely_sent:
        return unclaimed
    # An event that has a younger column has this one too, so that column has taken its old name.
    return [name for name in places if numbers[name] >= number]
