"""A column reaches its field, whatever other name a library has given that field."""

import attrs
import msgspec
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel


class Generated(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)
    release_year: int = 0


class AliasOnly(BaseModel):
    model_config = ConfigDict(extra="forbid")
    release_year: int = Field(0, alias="releaseYear")


class Choices(BaseModel):
    release_year: int = Field(0, validation_alias=AliasChoices("year", "releaseYear"))


@pydantic.dataclasses.dataclass
class Checked:
    release_year: int = Field(0, alias="releaseYear")


@attrs.define
class Attrs:
    release_year: int = attrs.field(default=0, alias="releaseYear")


class Struct(msgspec.Struct, rename="camel"):
    release_year: int = 0


@pytest.mark.parametrize("cls", [Generated, AliasOnly, Choices, Checked, Attrs, Struct])
async def test_a_column_may_have_either_name(pool, cls):
    for column in ("release_year", '"releaseYear"'):
        film = await pool.fetchrow(f"SELECT 2012 AS {column}, 1 AS extra", into=cls)
        assert film.release_year == 2012
    assert (await pool.fetchrow("SELECT 1 AS extra", into=cls)).release_year == 0


async def test_an_alias_may_point_into_a_column(pool):
    class Film(BaseModel):
        year: int = Field(0, validation_alias=AliasPath("facts", "year"))

    assert (await pool.fetchrow("""SELECT '{"year": 7}'::json AS facts""", into=Film)).year == 7
    with pytest.raises(TypeError, match="validate_by_name"):
        await pool.fetchrow("SELECT 7 AS year", into=Film)
