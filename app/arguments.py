"""Build argparse arguments from a dataclass, so that each option is declared once.

Declare a field as `name: Annotated[type, bounds, "help text"]`; the bounds are optional. A
keyword-only field becomes a flag, and any other field a positional argument.
"""

import argparse
from dataclasses import MISSING, Field, fields
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from lm.errors import UserError
from lm.serialization import InvalidField, parse_dataclass
from lm.training.options import format_flag
from randombody.config_file import apply_config, to_words

CONFIG_HELP = "a TOML file with any of these flags, as in width = 64; those given here win"


class Parser(argparse.ArgumentParser):
    """An argument parser that raises a one-line `UserError` instead of printing its usage."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def add_dataclass_arguments(parser: argparse.ArgumentParser, cls: Any) -> None:
    """Add an argument for each field, and --config unless `cls` has that field, to read itself."""
    for field in fields(cls):
        name = format_flag(field.name) if field.kw_only else field.name
        parser.add_argument(name, **_get_argparse_kwargs(field))
    if not hasattr(cls, "config"):
        parser.add_argument("--config", metavar="FILE", help=CONFIG_HELP)


def to_dataclass(cls: Any, arguments: argparse.Namespace) -> Any:
    """Return the arguments, over those in any config file, as a checked instance of `cls`."""
    values = {name: value for name, value in vars(arguments).items() if value not in (None, [])}
    if not hasattr(cls, "config"):
        values = {name: to_words(name, value) for name, value in apply_config(values).items()}
    if unknown := values.keys() - {field.name for field in fields(cls)}:
        raise UserError(f"{arguments.config} sets {min(unknown)!r}, which this command lacks.")
    for field in fields(cls):
        if field.default is MISSING and field.name not in values:
            name = format_flag(field.name) if field.kw_only else field.name.upper()
            raise UserError(f"{name} is required. See --help.")
        if field.default == () and isinstance(values.get(field.name), str):  # a scalar in TOML
            values[field.name] = [values[field.name]]
    try:
        return parse_dataclass(cls, values)
    except InvalidField as error:
        name, _, reason = str(error).partition(" ")
        raise UserError(f"{format_flag(name)} {reason}.") from None


def parse_script_arguments(cls: Any, description: str | None) -> Any:
    """Parse the command line of a standalone script into an instance of `cls`."""
    parser = Parser(description=description)
    add_dataclass_arguments(parser, cls)
    return to_dataclass(cls, parser.parse_args())


def _get_argparse_kwargs(field: Field[Any]) -> dict[str, Any]:
    """Return the keyword arguments of `add_argument` for one field."""
    value_type, *_, help_text = get_args(field.type)
    # An omitted argument is `None`, so that a config file or the field's default can set it.
    kwargs: dict[str, Any] = {"help": help_text, "default": None}
    if not field.kw_only:
        kwargs["nargs"] = "?"
    if value_type in (bool, bool | None):
        return kwargs | {"action": "store_true"}
    if field.default not in (MISSING, None, (), ""):
        kwargs["help"] += f" (default: {field.default})"

    if get_origin(value_type) in (Union, UnionType):
        # A class can be passed only from Python.
        (value_type,) = set(get_args(value_type)) - {NoneType, type}
    if get_origin(value_type) is tuple:
        value_type = get_args(value_type)[0]
        kwargs["nargs"] = "*"
        if field.kw_only:  # a repeated flag accumulates its values
            kwargs |= {"nargs": "+", "action": "extend"}
    if get_origin(value_type) is Literal:
        return kwargs | {"choices": get_args(value_type)}
    metavar = {int: "N", float: "X"}.get(value_type, field.name.upper())
    return kwargs | {"type": value_type, "metavar": metavar}
