"""Pins the public names and signatures to public_api.txt.

Lines may be added there. Changing or removing one breaks somebody's program. To write the
file anew, run `python -m tests.test_public_api`. Annotations print differently in each
version of Python, so they are left to `make checks`.
"""

import dataclasses
import enum
import importlib
import inspect
import typing
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

from gpool.postgres._cluster import ClusterOptions
from gpool.postgres._pool import PoolOptions
from gpool.postgres._replication import SubscriberOptions

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "gpool",
    "gpool.cdc",
    "gpool.dbapi",
    "gpool.mirror",
    "gpool.postgres",
    "gpool.relay",
    "gpool.sqlalchemy",
    "gpool.testing",
]
OPTIONS = {
    "gpool.open_cluster": ClusterOptions,
    "gpool.open_pool": PoolOptions,
    "gpool.open_subscriber": SubscriberOptions,
}
PROTOCOL_METHODS = {"__aiter__", "__anext__", "__getitem__", "__iter__", "__len__"}
# Users are given these and never construct them, so their constructors are free to change.
GIVEN = {"Connection", "Engine", "Pool", "Server", "Subscriber", "Transaction"}
GIVEN |= {"Cluster", "Mirror", "Primary", "Relay", "Replica"}


def parameters(function):
    kept = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]
    return str(inspect.Signature(kept)).replace("<class 'gpool._rows.Row'>", "Row")


def describe_function(name, function):
    return f"{'async ' * inspect.iscoroutinefunction(function)}def {name}{parameters(function)}"


def describe_member(cls, owner, name):
    if issubclass(cls, enum.Enum) and name in cls.__members__:
        return [f"{name} = {cls[name].value!r}"]
    value = vars(owner).get(name)
    if not isinstance(value, staticmethod | classmethod) and not inspect.isfunction(value):
        return [name]
    function = getattr(cls, name)
    if function.__module__.startswith("sqlalchemy"):  # A copy, whose signature is SQLAlchemy's.
        return []
    if function.__name__ != name:  # A protocol's overloads, which have no implementation.
        key = SimpleNamespace(__module__=owner.__module__, __qualname__=f"{owner.__name__}.{name}")
        return [describe_function(name, each) for each in typing.get_overloads(key)]
    return [describe_function(name, function)]


def describe_class(name, cls):
    ours = [each for each in cls.__mro__ if each.__module__.startswith("gpool")]
    bases = [base.__name__ for base in cls.__bases__ if is_worth_pinning(base)]
    yield f"class {name}({', '.join(bases)})".removesuffix("()")
    constructor = next(
        (getattr(cls, m) for m in ("__init__", "__new__") if any(m in vars(c) for c in ours)), None
    )
    if constructor and not (is_protocol(cls) or issubclass(cls, enum.Enum) or name in GIVEN):
        yield f"    {name}{parameters(constructor)}"
    owners = {
        member: owner
        for owner in reversed(ours)
        for member in [*vars(owner), *inspect.get_annotations(owner)]
        if not member.startswith("_") or member in PROTOCOL_METHODS
    }
    if dataclasses.is_dataclass(cls):  # The constructor's line has the fields.
        owners = {k: v for k, v in owners.items() if k not in cls.__dataclass_fields__}
    for member in sorted(owners):
        yield from (f"    {line}" for line in describe_member(cls, owners[member], member))


def is_protocol(cls):
    return typing.Protocol in cls.__bases__


def is_worth_pinning(base):
    if not base.__module__.startswith("gpool"):
        return base is not object
    return any(base in vars(importlib.import_module(name)).values() for name in MODULES)


def describe_module(module):
    yield f"[{module.__name__}]"
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from describe_class(name, value)
        elif callable(value):
            yield describe_function(name, value)
            if options := OPTIONS.get(f"{module.__name__}.{name}"):
                yield from (f"    option {each}" for each in sorted(options.__annotations__))
        else:
            yield f"{name} = {value!r}"


def describe():
    modules = map(importlib.import_module, MODULES)
    return "\n".join("".join(f"{line}\n" for line in describe_module(each)) for each in modules)


def test_the_public_api_is_as_pinned():
    assert describe() == PINNED.read_text()


@pytest.mark.parametrize("name", MODULES)
def test_nothing_looks_public_without_being_listed(name):
    module = importlib.import_module(name)
    visible = {key for key in vars(module) if not key.startswith("_")}
    visible -= {key for key in visible if isinstance(getattr(module, key), ModuleType)}
    if name == "gpool.postgres":
        visible -= {"register_pool", "register_subscriber"}  # It registers itself with these.
    assert visible == set(module.__all__)


if __name__ == "__main__":
    PINNED.write_text(describe())
