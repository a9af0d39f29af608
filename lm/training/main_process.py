"""Broadcasts from the main process, whose machine alone needs to hold the run directory."""

from collections.abc import Callable
from typing import cast

from accelerate.utils import broadcast_object_list

from lm.errors import UserError
from lm.training.hardware import get_distributed_state


def call_on_main_process[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on the main process. All processes return its result or raise its error.

    Every process must make this call. The result must be picklable.
    """
    outcome: Result | UserError | None = None
    if get_distributed_state().is_main_process:
        try:
            outcome = function()
        except UserError as error:
            outcome = error
    [outcome] = broadcast_object_list([outcome])
    if isinstance(outcome, UserError):
        raise outcome
    return cast(Result, outcome)
