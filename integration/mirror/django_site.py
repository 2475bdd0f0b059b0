"""Runs the migrations of Django's own apps, forwards and back, and uses the tables in between.

It takes one step for each line of its input, and prints a line after each.
"""

import sys

import django
from django.conf import settings
from psycopg.conninfo import conninfo_to_dict

APPS = ["contenttypes", "auth", "admin", "sessions", "sites", "flatpages", "redirects"]


def set_up(conninfo):
    params = conninfo_to_dict(conninfo)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": params.pop("dbname")}
    settings.configure(
        DATABASES={"default": database | {"OPTIONS": params}},
        INSTALLED_APPS=[f"django.contrib.{app}" for app in APPS],
    )
    django.setup()


def add_row(model, number):
    """Add a row to a table as some migration has left it, with a value in every column."""
    from django.utils.timezone import now

    values = {}
    for field in model._meta.concrete_fields:
        if field.is_relation:
            values[field.name] = add_row(
                field.related_model, f"{number}{field.name[0]}{len(values)}"
            )
        elif not field.auto_created and "Auto" not in (kind := field.get_internal_type()):
            others = {"BooleanField": True, "DateTimeField": now(), "PositiveSmallIntegerField": 1}
            values[field.name] = others.get(kind, f"é{number}")
    return model._base_manager.create(**values)


def use(apps, step):
    for number, model in enumerate(apps.get_models(include_auto_created=True)):
        first, second = (add_row(model, f"{step}.{number}.{n}") for n in range(2))
        second.save()
        first.delete()


def main(conninfo):
    set_up(conninfo)
    from django.db import connection
    from django.db.migrations.executor import MigrationExecutor

    executor = MigrationExecutor(connection)
    plan = executor.migration_plan(leaves := executor.loader.graph.leaf_nodes())
    targets = [[(migration.app_label, migration.name)] for migration, _ in plan]
    targets += [[("admin", None)], [("auth", "0006_require_contenttypes_0002")], [("sites", None)]]
    for step, target in enumerate([*targets, leaves]):
        sys.stdin.readline()
        state = MigrationExecutor(connection).migrate(target)
        state.clear_delayed_apps_cache()
        use(state.apps, step)
        print(target, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
