"""Conversion between dataclasses and plain data, such as a file's JSON or a caller's keywords."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, cast

from lm.errors import UserError


class InvalidField(UserError):
    """A field is missing, or has the wrong type."""


def saved_as(key: str) -> dict[str, str]:
    """Return the metadata of a dataclass field whose key in saved files differs from its name."""
    return {"alias": key}  # pydantic reads this when parsing


def parse_dataclass[T](cls: type[T], values: Mapping[str, Any]) -> T:
    """Build a dataclass from plain data, checking each field's type."""
    from pydantic import ValidationError

    try:
        return _get_type_adapter(cast(type, cls)).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), UserError):
            raise cause from None
        name = next((step for step in reversed(first["loc"]) if str(step).isidentifier()), "it")
        if first["type"] == "missing":
            raise InvalidField(f"it has no {name!r}") from None
        expected = first["msg"].removeprefix("Input ")
        raise InvalidField(f"{name} {expected}, not {repr(first['input'])[:40]}") from None


def to_plain_data(value: Any, canonical: bool = False) -> Any:
    """Convert nested dataclasses to dicts and lists, under the keys that saved files use.

    The `canonical` form is for hashing. It writes 2.0 as 2 and omits fields that are at their
    defaults, so that adding a field changes no existing hash.
    """
    if is_dataclass(value):
        return {
            f.metadata.get("alias", f.name): to_plain_data(getattr(value, f.name), canonical)
            for f in fields(value)
            if not canonical or getattr(value, f.name) not in (f.default, {})
        }
    if isinstance(value, tuple):
        return [to_plain_data(item, canonical) for item in value]
    return int(value) if canonical and isinstance(value, float) and value.is_integer() else value


@cache  # building an adapter takes far longer than using it
def _get_type_adapter(cls: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(cls)
