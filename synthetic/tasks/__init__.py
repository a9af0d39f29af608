"""The registry of built-in tasks. To add one, write its file and give it a row in `TASKS`."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from lm.errors import UserError
from lm.plugins import class_name, find_class
from synthetic.task import Task
from synthetic.tasks.addition import Addition
from synthetic.tasks.composition import Composition, DirectComposition
from synthetic.tasks.dyck import Dyck
from synthetic.tasks.imitation import Imitation
from synthetic.tasks.khop import KHop
from synthetic.tasks.long_addition import LongAddition
from synthetic.tasks.memorization import Memorization
from synthetic.tasks.modular import Modular
from synthetic.tasks.needle import Needle

TASKS: dict[str, type[Task]] = {
    "addition": Addition,
    "long-addition": LongAddition,
    "modular": Modular,
    "needle": Needle,
    "dyck": Dyck,
    "composition": Composition,
    "composition-direct": DirectComposition,
    "khop": KHop,
    "memorization": Memorization,
    "imitation": Imitation,
}


def make_task(task: str | type, sizes: Mapping[str, Any]) -> Task:
    """Instantiate a task by name or class. A size given as text takes its default's type."""
    cls = find_class(task, TASKS, Task)
    defaults = {field.name: field.default for field in fields(cls)}
    values = {}
    for key, value in sizes.items():
        if key not in defaults:
            known = ", ".join(defaults) or "none"
            raise UserError(f"{class_name(task)} has no size {key!r}; it has {known}.")
        values[key] = _parse_size(key, value, defaults[key]) if isinstance(value, str) else value
    return cls(**values)


def get_optional_sizes(task: Task) -> list[str]:
    """Return the names of the sizes that affect only training, and are off by default."""
    return [field.name for field in fields(task) if field.metadata.get("optional")]


def get_sizes(task: Task) -> dict[str, Any]:
    """Return the sizes to save. Optional ones that are off stay out of a run's fingerprint."""
    optional = get_optional_sizes(task)
    return {name: value for name, value in asdict(task).items() if value or name not in optional}


def _parse_size(key: str, text: str, default: object) -> object:
    try:
        if isinstance(default, bool):
            return {"true": True, "false": False}[text.lower()]
        return type(default)(text) if isinstance(default, int | float) else text
    except (KeyError, ValueError) as error:
        raise UserError(f"{key} takes a value like {default}, not {text!r}.") from error
