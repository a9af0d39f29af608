"""The settings that `train` needs besides the config: where and how to run, and what to save."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from lm.bodies.transformer import Transformer
from lm.machine import count_process_cores
from lm.model.body import Body
from lm.training.hardware import choose_precision
from lm.training.merge import get_body_class, get_run_directory
from lm.training.options import Flags, Precision, TrainOptions

SAVES_PER_RUN = 10


@dataclass(frozen=True, kw_only=True)
class RuntimeSettings:
    """Given the config's steps, these affect a run's result only through rounding."""

    directory: Path = Path()
    body_class: type[Body] = Transformer  # the config has only its name
    flags: Flags = field(default_factory=dict)  # recorded, so that a command can repeat the run
    minutes: float | None = None  # if set, `train` lowers the config's steps to fit
    precision: Precision = "fp32"
    threads: int = 1
    accumulate: int = 1
    save_every: int | None = None
    keep_checkpoints: bool = False
    trackers: tuple[str, ...] = ()
    print_config: bool = False

    @classmethod
    def from_options(cls, options: TrainOptions) -> Self:
        return cls(
            directory=get_run_directory(options),
            body_class=get_body_class(options),
            flags=options.as_json(),
            minutes=options.time_budget,
            precision=options.precision or choose_precision(),
            threads=options.threads or count_process_cores(),
            accumulate=options.accumulate or 1,
            save_every=options.save_every,
            keep_checkpoints=bool(options.keep_checkpoints),
            trackers=options.trackers,
            print_config=options.print_config,
        )

    def get_save_interval(self, steps: int) -> int:
        return self.save_every or math.ceil(steps / SAVES_PER_RUN)
