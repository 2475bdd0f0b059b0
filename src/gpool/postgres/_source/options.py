"""A subscriber's options, checked before any I/O."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypedDict

from ..._api.errors import InvalidConfigError
from ..._api.instrument import Instrument
from ..._util import checks
from ..._util.observers import check_instruments
from ...cdc import LSN, NoTablesError, Position
from ...cdc._checkpoint import Checkpoint
from ...cdc._position import NOWHERE, At
from .._catalog.publications import OPERATIONS
from .._sql.names import Table, TableName, check_name, schema_name
from .._wire import conninfo as conninfos
from .._wire.connect import Connector
from .history import Origin

# Outside a stream a link may rightly be silent for hours (a load, a wait for a lock or for
# a new slot), so TCP has to tell that the server has vanished. This takes it a minute.
_DEFAULT_PARAMS = {
    "fallback_application_name": "gpool",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
    "tcp_user_timeout": "60000",
}


class SubscriberOptions(TypedDict, total=False):
    """The keywords of `gpool.open_subscriber`. The first two are required."""

    slot_name: str
    publication_name: str
    tables: Iterable[Table]
    schemas: Iterable[str]
    create_publication: bool
    create_slot: bool
    publish: Iterable[str]
    start_lsn: int | str
    standby_interval: float | None
    buffer: int
    chunk_size: int
    typed: bool
    messages: bool
    schema_changes: bool
    reconnect_timeout: float | None
    failover: bool
    control_conninfo: str | None
    connect_timeout: float | None
    before_connect: Callable[[dict[str, str]], Awaitable[None]] | None
    instruments: Iterable[Instrument]


@dataclass(frozen=True)
class Config:
    source: Connector  # The server that has the slot.
    control: Connector
    slot: str
    publication: str
    tables: tuple[TableName, ...]
    schemas: tuple[str, ...]
    create_publication: bool
    create_slot: bool
    publish: tuple[str, ...] | None  # None accepts whatever an existing publication has.
    start_lsn: int
    standby_interval: float
    buffer: int
    chunk_size: int
    typed: bool
    messages: bool
    schema_changes: bool
    reconnect_timeout: float
    failover: bool
    instruments: tuple[Instrument, ...]


@dataclass(frozen=True)
class Request:
    """The arguments of one `subscribe()`."""

    after: At  # NOWHERE leaves it to the slot.
    origin: Origin | None  # Only a checkpoint has one.
    snapshot: bool
    manual_ack: bool
    heartbeats: bool
    incremental: bool = False
    raw_rows: bool = False
    """Deliver a load's rows as `RawRows`. Only gpool's own consumers can ask for that."""


def read_options(conninfo: str, options: dict[str, Any]) -> Config:
    checks.reject_unknown(options, SubscriberOptions.__annotations__)
    for name in ("slot_name", "publication_name"):
        if name not in options:
            raise InvalidConfigError(f"{name} is required, for example {name}='search'")

    def flag(name: str) -> bool:
        return checks.flag(name, options.get(name, False))

    def connector(string: str, option: str) -> Connector:
        timeout = None
        if "connect_timeout" in options:
            timeout = checks.seconds("connect_timeout", options["connect_timeout"])
        hook = checks.hook("before_connect", options.get("before_connect"))
        params = conninfos.parse(string, option)
        params.pop("replication", None)  # Each link says for itself what it is.
        return Connector(params, timeout, hook, defaults=_DEFAULT_PARAMS)

    source, control = connector(conninfo, "conninfo"), options.get("control_conninfo")
    config = Config(
        source=source,
        control=source if control is None else connector(control, "control_conninfo"),
        slot=slot_name(options["slot_name"]),
        publication=check_name(options["publication_name"], "publication_name"),
        tables=table_names(_several("tables", options.get("tables", ()))),
        schemas=_schemas(options.get("schemas", ())),
        create_publication=flag("create_publication"),
        create_slot=flag("create_slot"),
        publish=_operations(options["publish"]) if "publish" in options else None,
        start_lsn=_start_lsn(options.get("start_lsn", 0)),
        standby_interval=checks.seconds("standby_interval", options.get("standby_interval", 10)),
        buffer=checks.count("buffer", options.get("buffer", 256), least=1),
        chunk_size=checks.count("chunk_size", options.get("chunk_size", 10_000), least=1),
        typed=flag("typed"),
        messages=flag("messages"),
        schema_changes=flag("schema_changes"),
        reconnect_timeout=checks.seconds(
            "reconnect_timeout", options.get("reconnect_timeout", 120), zero=True
        ),
        failover=flag("failover"),
        instruments=tuple(check_instruments(options.get("instruments", ()))),
    )
    if config.create_publication and not (config.tables or config.schemas or config.messages):
        raise NoTablesError(
            "create_publication needs tables, for example tables=['public.users']; or schemas; "
            "or messages=True for a stream of messages alone"
        )
    return config


def read_request(config: Config, after: object, **flags: object) -> Request:
    at, origin = _read_after(after)
    if config.start_lsn and at != NOWHERE:
        raise InvalidConfigError("give start_lsn or after, not both; after is the exact one")
    if origin and origin.tracking and origin.hold.lsn and not config.schema_changes:
        raise InvalidConfigError(
            "this checkpoint is from a stream that still owed a load after a migration, and only "
            "one with schema_changes=True can make that good"
        )
    checked = {name: checks.flag(name, value) for name, value in flags.items()}
    return Request(max(at, (config.start_lsn, 0)), origin, **checked)


def _read_after(after: object) -> tuple[At, Origin | None]:
    if isinstance(after, str):
        if not re.fullmatch(r"[\s0-9A-Fa-f/:]*", after):
            checkpoint = Checkpoint.parse(after)
            return checkpoint.at, Origin.of(checkpoint)
        after = Position.parse(after)
    if after is None:
        return NOWHERE, None
    if isinstance(after, Position):
        return (int(after.lsn), after.index), None
    raise InvalidConfigError(
        f"after must be an event's checkpoint, its position, or None, not {after!r:.80}"
    )


def slot_name(name: object) -> str:
    if isinstance(name, str) and re.fullmatch("[a-z0-9_]{1,63}", name):
        return name
    raise InvalidConfigError(
        f"slot_name must be 1 to 63 lower-case letters, digits or underscores, not {name!r:.80}"
    )


def table_names(tables: Iterable[object]) -> tuple[TableName, ...]:
    names = []
    for table in tables:
        if isinstance(table, list | set):
            raise InvalidConfigError(
                f"{table!r:.80} is not one table: pass tables one by one, or unpack them with *"
            )
        names.append(TableName.parse(table))
    return tuple(names)


def _several(name: str, value: object) -> list[object]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, Iterable):
        return list(value)
    raise InvalidConfigError(f"{name} must be a list, not {value!r:.80}")


def _schemas(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(schema_name, _several("schemas", value))))


def _operations(value: object) -> tuple[str, ...]:
    words = ",".join(map(str, _several("publish", value))).lower().replace(",", " ").split()
    checks.reject_unknown(words or [""], OPERATIONS, "publish operation")
    return tuple(operation for operation in OPERATIONS if operation in words)


def _start_lsn(value: Any) -> int:
    try:
        return int(LSN(value))
    except InvalidConfigError as error:
        raise InvalidConfigError(
            f"start_lsn: {error}. A position goes to subscribe(after=...)"
        ) from None
