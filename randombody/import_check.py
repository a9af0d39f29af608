"""Raise a clear error if a user's lm.py or synthetic.py shadows our package of that name.

A script's directory comes first on `sys.path`, so `randombody` imports this module first.
"""

from importlib.util import find_spec
from pathlib import Path

for package in ("lm", "synthetic"):
    expected = Path(__file__).resolve().parents[1] / package / "__init__.py"
    spec = find_spec(package)
    if spec and spec.origin and Path(spec.origin).resolve() != expected:
        raise ImportError(f"{spec.origin} hides randombody's own package `{package}`. Rename it.")
