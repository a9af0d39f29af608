"""`--config FILE.toml`: a command's flags, kept in a file."""

import re
import tomllib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from lm.errors import UserError, get_first_line
from lm.training.options import parse_assignments

LIST_OPTIONS = ("train", "trackers", "without")
ASSIGNMENT_OPTIONS = ("scales", "set", "body_options")  # lists of NAME=VALUE
TEXT_OPTIONS = ("prompt", "problem", "separator", "stop")  # these may contain tabs and newlines
MAX_CHARS = 1_000_000


def read_config(path: str | PathLike[str]) -> dict[str, Any]:
    """Return the file's values by keyword. The grid's keys are dotted, as in "scales.value"."""
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            if len(text := file.read(MAX_CHARS + 1)) > MAX_CHARS:
                raise UserError(f"it is longer than {MAX_CHARS:,} characters")
        values = _normalize_keys(tomllib.loads(text))
        if isinstance(values.get("grid"), Mapping):
            values["grid"] = {
                name: [parse_grid_value(name, v) for v in axis] if isinstance(axis, list) else axis
                for name, axis in _normalize_keys(_flatten_grid(values["grid"])).items()
            }
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or get_first_line(error)
        raise UserError(f"Cannot read {path} as TOML in UTF-8: {reason}.") from error
    _reject_control_characters(values, path)
    if "config" in values:
        raise UserError(f"{path} names another config file, which is not read. Merge the two.")
    return values


def apply_config(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that are set, over those of any `config` file among them.

    Options of the form NAME=VALUE are overridden name by name.
    """
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if "config" not in keywords:
        return keywords
    saved = read_config(keywords.pop("config"))
    for name in keywords.keys() & saved.keys() & set(ASSIGNMENT_OPTIONS):
        keywords[name] = to_mapping(saved[name]) | to_mapping(keywords[name])
    return saved | keywords


def parse_grid_value(name: str, value: Any) -> Any:
    """In a grid, "none" leaves the flag out, and "+" joins a list."""
    if value == "none":
        return None
    is_list = isinstance(value, str) and name in LIST_OPTIONS + ASSIGNMENT_OPTIONS
    return value.split("+") if is_list else value


def to_words(name: str, value: Any) -> Any:
    """Convert a dict or a string to the list that the command line would give for this option."""
    if name in ASSIGNMENT_OPTIONS and isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()] or None
    if name in LIST_OPTIONS + ASSIGNMENT_OPTIONS and isinstance(value, str):
        return value.split()
    return value


def to_mapping(value: Any) -> dict[str, str]:
    """Return an option of the form NAME=VALUE as a dict, in whichever form it was given."""
    words = to_words("set", value) or ()
    return parse_assignments(tuple(map(str, words if isinstance(words, list | tuple) else [words])))


def _normalize_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {name.replace("-", "_"): value for name, value in values.items()}
    if len(renamed) < len(values):
        raise UserError("it gives one flag twice, with hyphens and with underscores")
    return renamed


def _reject_control_characters(value: Any, path: str | PathLike[str], key: str = "") -> None:
    r"""Refuse a value such as "runs\test", in which TOML reads the backslash as an escape."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            if name not in TEXT_OPTIONS:
                _reject_control_characters(item, path, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            _reject_control_characters(item, path, key)
    elif isinstance(value, str) and re.search(r"[\x00-\x1f]", value):
        raise UserError(
            f"In {path}, {key} = {value!r} contains a control character. In double quotes, a "
            "backslash starts an escape sequence: use single quotes or forward slashes."
        )


def _flatten_grid(grid: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads `scales.value = [1, 2]` as a table within the grid, at any depth."""
    flat: dict[str, Any] = {}
    for name, values in grid.items():
        if isinstance(values, Mapping):
            flat |= {f"{name}.{key}": axis for key, axis in _flatten_grid(values).items()}
        else:
            flat[name] = values
    return flat
