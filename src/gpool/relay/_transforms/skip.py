"""The transform that drops kinds of record."""

from ... import InvalidConfigError
from .record import Record, Transform

_CODES = {
    "insert": "c",
    "update": "u",
    "delete": "d",
    "truncate": "t",
    "read": "r",
    "message": "m",
    "schema": "s",
}


def skip(*ops: str) -> Transform:
    """Return a transform that drops the records with these `op`s. `"d"` includes tombstones.

    Args:
        *ops: Letters such as `"t"`, words such as `"truncate"`, or members of `gpool.cdc.Op`.
    """
    codes = [_CODES.get(op.lower(), op.lower()) if isinstance(op, str) else op for op in ops]
    if not codes or not all(code in _CODES.values() for code in codes):
        choices = ", ".join(f"{code!r} ({word})" for word, code in _CODES.items())
        raise InvalidConfigError(
            f"skip takes one or more of {choices}, each as an argument of its own, not {ops!r:.80}"
        )

    def skip_ops(record: Record) -> Record | None:
        return None if record.op in codes else record

    return skip_ops
