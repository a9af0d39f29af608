"""The commands that train: one run, or a grid of them."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from app.arguments import CONFIG_HELP
from app.output import format_metrics, format_table
from lm.errors import UserError
from lm.training.options import StoryOptions, TrainOptions, format_flag
from randombody import catalog, sweeps
from randombody.config_file import parse_grid_value
from synthetic.options import TaskOptions

if TYPE_CHECKING:
    from lm.runs import Run

SAMPLE_PROMPT = "Once upon a time"


def train_lm(options: StoryOptions) -> None:
    # Torch is imported only when a command needs it, so that --help is quick.
    from lm.stories.model import StoryModel
    from lm.stories.training import train_on_stories

    runs = train_on_stories(options, catalog.find_model_dir)
    for run in runs:
        print(f"Validation{_format_label(run, runs)}: {format_metrics(run.record.validation)}\n")
        model = StoryModel(run, options.architecture)
        with suppress(UserError):  # an outside tokenizer may be unable to encode this prompt
            print(SAMPLE_PROMPT + model.generate([SAMPLE_PROMPT], max_tokens=200, seed=0)[0] + "\n")
    if runs:
        print(_format_demo_hint(runs, options))


def train_synthetic(options: TaskOptions) -> None:
    from synthetic.training import train_on_task

    runs = train_on_task(options, catalog.find_model_dir)
    for run in runs:
        distinct = {k: v for k, v in run.record.data.items() if k == "distinct_problems"}
        metrics = format_metrics(run.record.validation | distinct)
        print(f"Test set{_format_label(run, runs)}: {metrics}\nSaved in {run.directory}")
    if len(runs) > 1:
        print(_format_demo_hint(runs, options))


def _format_label(run: "Run", runs: Sequence["Run"]) -> str:
    return f" ({run.record.model.body} body)" if len(runs) > 1 else ""


def _format_demo_hint(runs: Sequence["Run"], options: TrainOptions) -> str:
    """Return the line with the command that opens a run or a pair, and its custom classes."""
    is_pair = len(runs) > 1
    argv = ["randombody", "demo", str(runs[0].directory.parent if is_pair else runs[0].directory)]
    for name in options.CLASS_OPTIONS:
        if ":" in (spec := str(getattr(options, name))):
            argv += [format_flag(name), spec]
    return f"To open {'them' if is_pair else 'it'}: {shlex.join(argv)}"


@dataclass(frozen=True)
class SweepOptions(TaskOptions, StoryOptions):
    """Train every combination of some settings, and tabulate them. Run it again to resume."""

    grid: Annotated[
        tuple[str, ...],
        "what varies, such as width=32,64 seed=0,1,2 scales.query_key=0,1 set.digits=3,5 "
        "train=unembedding,tokens+unembedding",
    ] = field(default=(), kw_only=False)
    config: Annotated[Path | None, CONFIG_HELP] = field(default=None, kw_only=True)


def sweep(options: SweepOptions) -> None:
    flags = vars(options)
    fixed = {key: v for key, v in flags.items() if key not in ("grid", "resume") and v != ()}
    grid = dict(map(_parse_axis, options.grid))
    if len(grid) < len(options.grid):
        raise UserError("The grid names a setting twice. List its values once: width=32,64.")
    rows = sweeps.sweep(grid, **fixed)
    directory = Path(rows[0]["run"]).parent
    print(format_table(sweeps.summarize_over_seeds(rows)))
    print(
        f"\nMedian (range) over seeds. The table is {directory / sweeps.TABLE_FILE}, and the "
        f"figure is {directory / sweeps.FIGURE_FILE}"
    )
    if failed := [row for row in rows if "error" in row]:
        raise UserError(f"{len(failed)} of {len(rows)} runs failed. {failed[0]['error']}")


def _parse_axis(word: str) -> tuple[str, list[Any]]:
    """Turn "width=32,64" into ("width", ["32", "64"])."""
    name, _, values = word.partition("=")
    if not values:
        raise UserError(f"Give {word!r} its values, as in width=32,64.")
    name = name.replace("-", "_")
    return name, [parse_grid_value(name, value) for value in values.split(",")]
