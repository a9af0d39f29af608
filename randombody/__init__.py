"""Transformers whose body stays frozen at its random initialisation.

The names in `__all__` are the public Python interface. Other packages are internal.
"""

from typing import TYPE_CHECKING

from randombody import import_check  # noqa: F401

# isort: split
from lm.errors import UserError
from randombody.catalog import load
from randombody.sweeps import sweep
from randombody.training import train
from synthetic.task import Problems, Task

if TYPE_CHECKING:
    from lm.bodies.transformer import Transformer
    from lm.model.body import Body

__all__ = ["Body", "Problems", "Task", "Transformer", "UserError", "load", "sweep", "train"]


def __getattr__(name: str) -> object:
    """Import the bodies on first use, because they need torch, which takes seconds to import."""
    if name not in ("Body", "Transformer"):
        raise AttributeError(f"module 'randombody' has no attribute {name!r}")
    from lm.bodies import Body, Transformer

    return Body if name == "Body" else Transformer
