"""Find a task or body class from a built-in name, `package.module:Name` or `file.py:Name`.

Only code that the user names is imported. A run directory records the name of a custom class, but
opening the directory never imports it. Below, `spec` is such a name or the class itself.
"""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from lm.errors import UserError, get_first_line


def find_class[T](spec: str | type, built_in: Mapping[str, type[T]], base: type[T]) -> type[T]:
    """Return the class that `spec` names, which must be a concrete subclass of `base`."""
    if isinstance(spec, str) and spec in built_in:
        return built_in[spec]
    cls = _import_class(spec, base.__name__.lower(), built_in) if isinstance(spec, str) else spec
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise UserError(f"{spec} is not a subclass of randombody.{base.__name__}.")
    if missing := sorted(getattr(cls, "__abstractmethods__", ())):
        raise UserError(f"{get_recorded_class_name(spec)} must define {', '.join(missing)}.")
    return cls


def get_recorded_class_name(spec: str | type) -> str:
    """Return the name that a run directory records for a class. It reveals no local path."""
    if isinstance(spec, str):
        return Path(spec).name
    module = sys.modules.get(spec.__module__)
    if spec.__module__ == "__main__" and (script := getattr(module, "__file__", None)):
        return f"{Path(script).name}:{spec.__name__}"
    return f"{spec.__module__}:{spec.__name__}"


def class_name(spec: str | type) -> str:
    """Return the class's name without its file or module."""
    return get_recorded_class_name(spec).rpartition(":")[2]


def require_built_in(recorded: str, built_in: Mapping[str, type], flag: str, run: object) -> str:
    """Return a run's recorded class name if it is built in. Otherwise ask the user for `flag`."""
    if recorded not in built_in:
        raise UserError(
            f"{run} was trained with a custom class, and a run directory cannot choose code to "
            f"import. If you trust it, add {flag} {recorded}."
        )
    return recorded


def require_same_class(spec: str | type, recorded: str, run: object) -> None:
    """Refuse a class whose name differs from the recorded one. Its file may have moved."""
    if class_name(spec).lower() != class_name(recorded).lower():
        raise UserError(f"{run} was trained with {recorded}, not {get_recorded_class_name(spec)}.")


def _import_class(spec: str, noun: str, built_in: Mapping[str, type]) -> object:
    """Import `module:Name` or `file.py:Name`. `noun` is "task" or "body", for error messages."""
    location, _, name = spec.rpartition(":")
    if not (location and name):
        names = ", ".join([*built_in, *["hf-TYPE (such as hf-llama)"] * (noun == "body")])
        raise UserError(f"No {noun} {spec!r}. Choose {names}, file.py:Name or package.module:Name.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        if location.endswith(".py"):
            return getattr(_import_file(Path(location)), name)
        return getattr(importlib.import_module(location), name)
    except (ImportError, AttributeError, TypeError, SyntaxError, OSError) as error:
        raise UserError(f"Could not import the {noun} {spec}: {get_first_line(error)}.") from error


def _import_file(path: Path) -> ModuleType:
    """Import a Python file.

    The module's name holds a hash of the file, so it shadows no installed package, and the file is
    imported again only after an edit.
    """
    path = path.expanduser().resolve()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # it may import files beside it
        module_spec = importlib.util.spec_from_file_location(name, path)
        assert module_spec is not None and module_spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(module_spec)
        try:
            module_spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
