"""The column types that cannot be taken as they are from SQLAlchemy's psycopg dialect.

That dialect looks at the type of each result column, which gpool does not report, and keeps
settings on connections of its own. These look at the values instead.
"""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from sqlalchemy import types
from sqlalchemy.dialects import postgresql
from sqlalchemy.engine import Dialect

Processor = Callable[[Any], Any]


class _AnyNumber:
    """An expression's type may differ on the server: a `Numeric` may come as a float."""

    asdecimal: bool
    _effective_decimal_return_scale: Any

    def bind_processor(self, dialect: Dialect) -> None:
        return None

    def result_processor(self, dialect: Dialect, coltype: object) -> Processor:
        if not self.asdecimal:
            return lambda value: None if value is None else float(value)
        scale = self._effective_decimal_return_scale
        return lambda value: Decimal(f"{value:.{scale}f}") if type(value) is float else value


class _Numeric(_AnyNumber, types.Numeric[Any]):
    pass


class _Float(_AnyNumber, types.Float[Any]):
    pass


class _HStore(postgresql.HSTORE):
    """Comes as text, or as a dict if the pool's connections have registered the type."""

    def result_processor(self, dialect: Dialect, coltype: object) -> Processor:
        parse: Any = super().result_processor(dialect, coltype)
        return lambda value: parse(value) if isinstance(value, str) else value


class _AnyJSON:
    """Goes as text, made by the engine's `json_serializer`, and comes back already loaded."""

    render_bind_cast = True

    def result_processor(self, dialect: Dialect, coltype: object) -> None:
        return None


class _JSON(_AnyJSON, postgresql.JSON):
    pass


class _JSONB(_AnyJSON, postgresql.JSONB):
    pass


COLSPECS: dict[Any, Any] = {
    types.Numeric: _Numeric,
    types.Float: _Float,
    postgresql.HSTORE: _HStore,
    types.JSON: _JSON,
    postgresql.JSON: _JSON,
    postgresql.JSONB: _JSONB,
}
