"""The table that `--pairs` trains on: read from the user's files, or from a previous run."""

import logging
from dataclasses import replace
from pathlib import Path

from lm.errors import UserError
from lm.runs import PAIRS, Run
from lm.training.options import parse_assignments
from lm.training.pretrained import Parent, get_previous_run
from synthetic.options import TaskOptions
from synthetic.pairs_reading import PairReader
from synthetic.pairs_table import Table, build_table, load_table
from synthetic.task import Task
from synthetic.tasks import make_task
from synthetic.tasks.pairs import TASK_NAME, Pairs

UNUSED_WORD = "<unused word>"  # it reserves a token id; no typed word can have a space

log = logging.getLogger(__name__)


def load_pairs_task(options: TaskOptions, parent: Parent) -> Task:
    """Read the user's table, or else the copy in the run that is resumed or fine-tuned."""
    sizes, table = parse_assignments(options.set), None
    resumed = parent if isinstance(parent, Run) else None
    if previous := get_previous_run(parent):
        data = previous.record.data
        if data["task"] != TASK_NAME:
            raise UserError(
                f"{previous.directory} was trained on {data['task']}, not on --pairs. To train new "
                "embeddings on its body, use --body-from."
            )
        sizes, table = data["sizes"] | sizes, load_table(previous.directory, data)
    task = make_task(Pairs, sizes)
    assert isinstance(task, Pairs)
    if table and (resumed or not options.pairs):
        task.with_table(table).require_rows("To fine-tune it, give --init-from and --pairs.")
    if previous:
        fixed = ("symbol",) if options.pairs else ("symbol", "test_percent")
        if changed := [name for name in fixed if getattr(task, name) != data["sizes"][name]]:
            name = changed[0]
            raise UserError(f"{name} must stay {data['sizes'][name]}, as in {previous.directory}.")

    # The command that started a run, or a sweep, resumes it even if the file has since gone.
    same_path = resumed and options.pairs == resumed.record.settings.get("pairs")
    if options.pairs and not (same_path and not Path(options.pairs).expanduser().exists()):
        reader = PairReader.from_options(options)
        pairs, separator = reader.read(Path(options.pairs))
        test_pairs = reader.read(Path(options.test_pairs)).pairs if options.test_pairs else []
        if not (resumed and table):
            table = build_table(task, options.dataset_name, pairs, test_pairs, table)
            table = replace(table, separator=separator)
        elif task.collect_answers(pairs + test_pairs) != table.train | table.test:
            raise UserError(
                f"Cannot resume {resumed.directory}: the table has changed. Leave out --pairs, to "
                "go on with the run's own copy."
            )
    assert table is not None
    return task.with_table(table)


def make_public_table(run: Run, with_data: bool) -> tuple[Table, str]:
    """Return the table to publish with a run, and its description. Log what it holds."""
    task, table = (
        make_task(Pairs, run.record.data["sizes"]),
        load_table(run.directory, run.record.data),
    )
    assert isinstance(task, Pairs)
    task, rows = task.with_table(table), table.train | table.test
    if with_data:
        task.require_rows("Leave out --with-data.")
    used = {symbol for row in rows.items() for text in row for symbol in task.split(text)}
    if rows and task.symbol == "word":  # a fine-tuned model also has its parent's words
        table = replace(table, symbols=[w if w in used else UNUSED_WORD for w in table.symbols])
    if with_data:
        log.info(f"{run.directory} includes all {len(rows):,} problems and answers of its table.")
        return table, f"a table of {len(rows):,} pairs, all of which are in {PAIRS}"
    log.info(
        f"{run.directory} includes its table's {task.symbol}s, but no problems or answers. "
        "--with-data adds them."
    )
    without_rows = Table(TASK_NAME, table.symbols, {}, {}, table.separator, task.layout)
    return without_rows, "a table of pairs that is not published"
