"""Which column goes to which parameter of a class that is given as `into`.

The constructor's signature tells most of it. But pydantic, attrs and msgspec can give a field
more than one name, and the signature shows only one. None of the three is imported here.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple


class Field(NamedTuple):
    keyword: str  # What the constructor calls it.
    columns: tuple[str, ...]  # What a column may call it. The first that is present is used.
    required: bool
    reachable: bool = True  # If not, the constructor would ignore `keyword`.


def match_columns(cls: type, names: tuple[str, ...]) -> dict[str, int]:
    """Return the position among `names` of the column for each keyword that has one."""
    parameters = inspect.signature(cls).parameters.values()
    renamed = list(_renamed_fields(cls))
    covered = {name for field in renamed for name in field.columns}
    fields = renamed + [
        Field(p.name, (p.name,), p.default is p.empty)
        for p in parameters
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name not in covered
    ]
    positions = {name: at for at, name in enumerate(names)}
    keywords = {field.keyword for field in fields}
    picks, missing = {}, []
    for field in fields:
        # One field's keyword may be another's second name. The column then goes to the first.
        own = [name for name in field.columns if name == field.keyword or name not in keywords]
        if found := [positions[name] for name in own if name in positions]:
            picks[field.keyword] = found[0]
            if not field.reachable:
                raise TypeError(
                    f"cannot build {cls.__name__}: it takes {field.keyword} only by its "
                    "AliasPath. Give the model validate_by_name=True"
                )
        elif field.required:
            missing.append(" or ".join(dict.fromkeys(own)))
    if missing:
        raise TypeError(
            f"cannot build {cls.__name__}: no column for {', '.join(missing)} "
            f"among {', '.join(names)}"
        )
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return {name: at for name, at in positions.items() if name not in covered} | picks
    return picks


def _renamed_fields(cls: type) -> Iterator[Field]:
    parameters = inspect.signature(cls).parameters
    pairs = [
        (getattr(each, "alias", each.name.lstrip("_")), each.name)
        for each in getattr(cls, "__attrs_attrs__", ())
    ]
    encoded = getattr(cls, "__struct_encode_fields__", ())
    pairs += zip(getattr(cls, "__struct_fields__", ()), encoded, strict=True)
    for keyword, other in pairs:
        if keyword != other and (parameter := parameters.get(keyword)):
            yield Field(keyword, (keyword, other), parameter.default is parameter.empty)
    pydantic = getattr(cls, "__pydantic_fields__", None) or getattr(cls, "__fields__", None)
    for name, info in pydantic.items() if isinstance(pydantic, dict) else ():
        yield from _pydantic_field(cls, name, info)


def _pydantic_field(cls: type, name: str, info: Any) -> Iterator[Field]:
    alias = getattr(info, "validation_alias", None) or getattr(info, "alias", None) or name
    if alias == name:
        return
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    paths = [getattr(each, "path", [each]) for each in getattr(alias, "choices", [alias])]
    aliases = [path[0] for path in paths if len(path) == 1]
    # An alias can also point inside another value, such as a JSON column, which is passed whole.
    outer = [path[0] for path in paths if len(path) > 1]
    yield from (Field(column, (column,), False) for column in outer)
    required = info.is_required() if hasattr(info, "is_required") else info.required is True
    by_alias = aliases and config.get("validate_by_alias", True)
    reachable = bool(by_alias or config.get("populate_by_name") or config.get("validate_by_name"))
    yield Field(
        aliases[0] if by_alias else name, (*aliases, name), required and not outer, reachable
    )
