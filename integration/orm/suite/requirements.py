"""Tells the suite what PostgreSQL can do. By default it would skip most of its own tests."""

import re
from pathlib import Path

import sqlalchemy.testing
from sqlalchemy.testing import exclusions
from sqlalchemy.testing.requirements import SuiteRequirements

NOT_IN_POSTGRESQL = {
    "dbapi_lastrowid",
    "delete_from",
    "denormalized_names",
    "fetch_percent",
    "foreign_keys_reflect_as_index",
    "materialized_views_reflect_pk",
    "nvarchar_types",
    "reflect_indexes_with_ascdesc_as_expression",
    "repeated_remote_col_foreign_keys",
    "timestamp_microseconds",
    "timestamp_microseconds_implicit_bound",
    "unique_index_reflect_as_unique_constraints",
}


class Requirements(SuiteRequirements):
    """Every feature that the suite asks about is on, unless it is listed above."""

    @property
    def computed_columns_virtual(self):
        return exclusions.only_on("postgresql>=18")

    @property
    def computed_columns_default_persisted(self):
        return exclusions.only_on("postgresql<18")

    def get_order_by_collation(self, config):
        return "POSIX"

    def get_isolation_levels(self, config):
        levels = ["READ COMMITTED", "READ UNCOMMITTED", "REPEATABLE READ", "SERIALIZABLE"]
        return {"default": "READ COMMITTED", "supported": ["AUTOCOMMIT", *levels]}


for path in Path(sqlalchemy.testing.__file__).parent.glob("suite/*.py"):
    for name in (
        set(re.findall(r"\w+", path.read_text())) - NOT_IN_POSTGRESQL - set(vars(Requirements))
    ):
        if isinstance(getattr(SuiteRequirements, name, None), property):
            setattr(Requirements, name, property(lambda self: exclusions.open()))
