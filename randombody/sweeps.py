"""`randombody.sweep`: train one run for each point of a grid, and tabulate the results."""

import hashlib
import itertools
import json
import logging
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm.errors import TrainingInterrupted, UserError, get_first_line
from lm.files import is_nonempty_dir, write_atomically
from lm.training.options import StoryOptions, parse_body_options
from randombody import catalog
from randombody.baselines import BASELINE_COLUMNS, compare_with_baselines, compute_baseline_columns
from randombody.config_file import ASSIGNMENT_OPTIONS, apply_config, to_mapping
from randombody.differences import (
    describe_sweep_differences,
    find_sweep_columns,
    list_sweep_settings,
)
from randombody.sweep_figure import SCORE_LABELS, plot_sweep
from randombody.sweep_table import Row, format_value, has_text, list_columns, read_table, to_csv
from randombody.training import (
    Options,
    make_options,
    require_one_process,
    run_training,
)
from synthetic.options import TaskOptions

if TYPE_CHECKING:
    from lm.runs import Run

TABLE_FILE = "sweep.csv"  # one row of results for each run
FIGURE_FILE = "sweep.png"
LOCK = ".sweep.lock"
MAX_RUNS = 1000
SUMMARY_METRICS = re.compile(
    "exact_match.*|bits_per_byte|loss.*|(uni|bi)gram_(bits|loss)_.*|lost_fraction|kl"
)
RESULT_COLUMNS = {
    *("error", "seconds", "loss", "lost_fraction", "documents"),
    *SCORE_LABELS,
    *BASELINE_COLUMNS,
}
OPTION_NAMES = {"config", *(field.name for field in fields(StoryOptions) + fields(TaskOptions))}

Point = dict[str, Any]  # one value for each name in the grid

log = logging.getLogger(__name__)


def sweep(grid: Mapping[str, Iterable[Any]] | None = None, **keywords: Any) -> list[Row]:
    """Train every combination of the grid's values, one after another, and return a row for each.

    The grid's keys are keywords of `train`, or dotted names such as "scales.query_key" and
    "set.digits". The other keywords apply to every run. Calling it again keeps finished runs and
    resumes the rest. The rows are also saved to sweep.csv in `out`, beside those of previous calls,
    and drawn in sweep.png. A `config` file may hold the keywords and the grid.
    A failed run's row has an `error`. Any other flag, data or code in which the directory's runs
    differ gets a column, and a warning lists what the recipes changed along with the grid.
    """
    require_one_process()
    grid, keywords = _merge_config(grid or {}, keywords)
    if "out" not in keywords:
        raise UserError(
            "Give the sweep a directory, such as --out runs/widths (in a file, above [grid])."
        )
    directory = Path(keywords.pop("out")).expanduser()
    points = _expand_grid(grid, keywords)
    options = [_parse_options(_merge_keywords(point, keywords), directory) for point in points]
    identities = list(map(_get_run_key, points, options))
    if len(set(identities)) < len(points):
        raise UserError("The grid holds the same value twice.")
    if any(run_options.print_config for run_options in options):
        raise UserError("--print-config is for one run. Give it to train-lm or train-synthetic.")
    if any(run.body == "both" for run in options):
        raise UserError("A sweep does not accept --body both. Put body=random,trained in the grid.")
    story_options = [run for run in options if isinstance(run, StoryOptions)]
    if not all(run.steps or run.epochs or run.minutes for run in story_options):
        raise UserError(
            "A sweep on text needs --steps or --epochs, to train every run on as much, or "
            "--minutes, to give every run as long."
        )

    results: dict[str, Row] = {}
    with _lock_sweep_dir(directory):
        table = read_table(directory / TABLE_FILE)
        names = _name_runs(points, identities, directory, table)
        for name, run_options in zip(names, options, strict=True):
            _require_same_options(run_options, directory / name)
        if not (directory / TABLE_FILE).exists():
            write_atomically(directory / TABLE_FILE, "")  # marks the directory as a sweep
        settings = {name: _read_settings(directory / name) for name in table}
        for index, name in enumerate(names):
            log.info(f"[{index + 1}/{len(names)}] {name}")
            row = {key: format_value(value) for key, value in points[index].items()}
            row |= _train_run(options[index], directory / name)
            row["run"] = str(directory / name)
            results[name], settings[name] = row, _read_settings(directory / name)
            with _warn_if_not_saved():
                _update_table(directory / TABLE_FILE, results, settings)
    rows = list(results.values())
    if all("error" in row for row in rows):
        raise UserError(f"Every run failed. {rows[0]['error']}")
    figure = plot_sweep(
        list(map(separate_lossy_scores, rows)), list(grid), directory.resolve().name
    )
    with _warn_if_not_saved():
        write_atomically(directory / FIGURE_FILE, figure)
    _warn_about_other_differences(rows, list(grid))
    return rows


def _merge_config(
    grid: Mapping[str, Any], flags: Mapping[str, Any]
) -> tuple[Point, dict[str, Any]]:
    """Merge in any config file. `flags` and `grid` axes override its values."""
    flags = {name: value for name, value in flags.items() if value is not None}
    keywords = apply_config(flags)
    if not isinstance(saved_grid := keywords.pop("grid", {}), Mapping):
        raise UserError("The grid must be a table, such as [grid] and then width = [32, 64].")
    fixed = {
        *flags,
        *(f"{name}.{key}" for name in ASSIGNMENT_OPTIONS for key in to_mapping(flags.get(name))),
    }
    saved_grid = {
        name: values
        for name, values in saved_grid.items()
        if ".".join(name.split(".")[:2]) not in fixed
    }
    keywords = {key: value for key, value in keywords.items() if key in flags or key not in grid}
    return saved_grid | dict(grid), keywords


def summarize_over_seeds(rows: Sequence[Row]) -> list[dict[str, str]]:
    """Merge the rows that differ only in their seed, giving each metric's median and range."""
    settings = [name for name in list_columns(rows) if name in OPTION_NAMES or "." in name]
    names = [name for name in settings if name != "seed"]
    rows = [separate_lossy_scores(row) for row in rows]
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row.get(name) for name in names)].append(row)
    metrics = [column for column in list_columns(rows) if SUMMARY_METRICS.fullmatch(column)]

    summaries = []
    for group in groups.values():
        summary = {name: str(group[0].get(name, "")) for name in names}
        summary["seeds"] = str(sum("error" not in row for row in group))
        for metric in metrics:
            summary[metric] = _summarize_values([row[metric] for row in group if metric in row])
        summaries.append(summary | compare_with_baselines(group))
    return summaries


def separate_lossy_scores(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the loss of a run whose tokenizer loses text, so that it shares no column or plot."""
    if "lost_fraction" not in metrics:
        return dict(metrics)
    names = {"loss": "loss_on_lossy_text"}
    return {names.get(key, key): value for key, value in metrics.items() if key != "bits_per_byte"}


def _get_run_key(point: Point, options: Options) -> str:
    """Return a string that tells the point from every other one."""
    values = {}
    for name, value in point.items():
        is_model = hasattr(value, "run")  # `options` has its path, which is unique unlike its name
        values[name] = str(getattr(options, name) if is_model else format_value(value))
    return json.dumps(values)


def _name_runs(
    points: Sequence[Point], identities: Sequence[str], directory: Path, table: Mapping[str, Row]
) -> list[str]:
    """Return a distinct directory name for each point, such as "width-32_seed-0".

    Names drop punctuation, and some file systems ignore case, so two points can want the same
    name. The later one then gets a hash as a suffix. A point keeps its name from call to call.
    """
    previous = {name.lower(): row for name, row in table.items()}
    names: list[str] = []
    for point, identity in zip(points, identities, strict=True):
        values = {key: format_value(value) for key, value in point.items()}
        name = re.sub(r"[^\w.+-]+", "-", "_".join(f"{key}-{v}" for key, v in values.items()))
        suffixed = f"{name}_{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
        row = previous.get(name.lower())
        is_taken = name.lower() in map(str.lower, names) or (row and not has_text(row, values))
        names.append(suffixed if is_taken or (directory / suffixed).exists() else name)
    return names


def _open_if_started(run_dir: Path) -> "Run | None":
    from lm.runs import CONFIG, Run

    return Run.open(run_dir) if (run_dir / CONFIG).exists() else None


def _read_settings(run_dir: Path) -> dict[str, str]:
    """Return a run's settings, or none if it never started or has been damaged or deleted."""
    with suppress(UserError):
        if run := _open_if_started(run_dir):
            return list_sweep_settings(run.record)
    return {}


@contextmanager
def _warn_if_not_saved() -> Iterator[None]:
    """Continue if another program has locked an output file. The run directories hold its data."""
    try:
        yield
    except (UserError, OSError) as error:
        log.warning(
            f"{error} If it is open in another program, close it. It is updated after the next "
            "run, or when you repeat this command."
        )


def _update_table(
    path: Path, results: Mapping[str, Row], settings: Mapping[str, dict[str, str]]
) -> None:
    """Merge `results` into the file's current contents, keeping the cells that a user added."""
    saved = read_table(path)
    generated = {*RESULT_COLUMNS, *list_columns(settings.values())}
    table: dict[str, Row] = {}
    user_cells: dict[str, Row] = {}
    for name, row in saved.items():
        table[name] = {column: cell for column, cell in row.items() if cell}
        user_cells[name] = {k: v for k, v in row.items() if k.replace("-", "_") not in generated}
    table |= results
    _add_setting_columns(table, {name: settings.get(name, {}) for name in table})
    merged = {name: user_cells.get(name, {}) | row for name, row in table.items()}
    write_atomically(path, to_csv(merged, saved))


def _add_setting_columns(table: Mapping[str, Row], settings: Mapping[str, dict[str, str]]) -> None:
    """Give every row its value of each setting that differs, or that another row shows."""
    known = {name: run for name, run in settings.items() if run}
    recorded = set(list_columns(known.values()))
    shown = [key for key in list_columns(table.values()) if key.replace("-", "_") in recorded]
    differing = find_sweep_columns(list(known.values()))
    columns = {column.replace("-", "_"): column for column in differing + shown}
    for name, run in known.items():
        for setting, column in columns.items():
            table[name].setdefault(column, run.get(setting, "none"))


def _require_same_options(options: Options, run_dir: Path) -> None:
    """Refuse to reuse a run whose config.json contradicts the options."""
    run = _open_if_started(run_dir)
    if run and (conflicts := options.find_conflicts(run.record.settings)):
        raise UserError(f"In {run_dir}, {'; '.join(conflicts)}. Choose a new --out.")


def _train_run(options: Options, run_dir: Path) -> Row:
    """Train or resume one run, and return its metrics or its `error`."""
    started = _open_if_started(run_dir)
    try:
        run = run_training(replace(options, out=run_dir, resume=bool(started)))
    except TrainingInterrupted:  # Ctrl-C or SIGTERM ends the whole sweep
        raise
    except UserError as error:
        if started and started.record.finished:  # its data or code has changed, so keep its row
            raise
        log.warning(f"{run_dir.name}: {error}")
        return {"error": str(error)}
    except Exception as error:  # such as running out of memory, or a bug in a custom class
        log.exception(f"{run_dir.name} failed:")
        return {"error": f"{type(error).__name__}: {get_first_line(error)}."}
    assert run is not None
    record = run.record
    baselines = compute_baseline_columns(record.data, record.validation)
    return record.validation | baselines | {"seconds": record.seconds}


def _warn_about_other_differences(rows: Sequence[Row], axes: Sequence[str]) -> None:
    """List the settings that the recipes changed along with the grid's own."""
    finished = [row for row in rows if "error" not in row]
    records = [catalog.open_run(Path(row["run"])).record for row in finished]
    points = [{axis: row[axis] for axis in axes} for row in finished]
    if lines := describe_sweep_differences(records, points):
        log.warning("\n  ".join(["These settings also differ between the runs:", *lines]))


def _expand_grid(grid: Mapping[str, Iterable[Any]], fixed: Mapping[str, Any]) -> list[Point]:
    """Return every combination of the grid's values."""
    axes = []
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise UserError(f"The grid needs a list of values for {name}, not {values!r}.")
        if name in ("out", "resume") or fixed.get(name) is not None:
            raise UserError(f"{name} cannot vary: it is set for the whole sweep.")
        axes.append(list(itertools.islice(values, MAX_RUNS + 1)))
    points = list(itertools.islice(itertools.product(*axes), MAX_RUNS + 1))
    if not grid:
        raise UserError(
            "Give a grid, such as width=32,64 seed=0,1, before the flags, or in a file's [grid]."
        )
    if not 1 <= len(points) <= MAX_RUNS:
        raise UserError(f"A grid has from 1 to {MAX_RUNS:,} points, such as width=32,64 seed=0,1.")
    return [dict(zip(grid, point, strict=True)) for point in points]


def _merge_keywords(point: Point, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of `train` for one point, with "scales.value" folded into `scales`."""
    keywords = {name: value for name, value in {**fixed, **point}.items() if "." not in name}
    for name, value in point.items():
        if "." not in name:
            continue
        option, _, key = name.partition(".")
        if option not in ASSIGNMENT_OPTIONS:
            raise UserError(
                f"There is no option {name!r}. Only scales., set. and body_options. take a name."
            )
        assignments = to_mapping(keywords.get(option))
        if option == "body_options" and "." in key:
            words = tuple(map("=".join, assignments.items()))
            (parsed_value,) = parse_body_options((f"{key}={value}",)).values()
            nested = _set_nested(parse_body_options(words), key, parsed_value)
            key = key.partition(".")[0]
            value = nested[key]
        keywords[option] = assignments | {key: value}
    return keywords


def _set_nested(mapping: Any, dotted_key: str, value: Any) -> dict[str, Any]:
    """Return a copy of `mapping` with `value` at a key such as "rope_parameters.rope_theta"."""
    key, _, rest = dotted_key.partition(".")
    items = mapping if isinstance(mapping, dict) else {}
    return items | {key: _set_nested(items.get(key), rest, value) if rest else value}


def _parse_options(keywords: dict[str, Any], directory: Path) -> Options:
    """Return one run's options, even if the parent of a started sweep has been deleted.

    Without `task` or `data`, `make_options` opens the parent to learn whether it is a
    story or a task model. A run that started from that parent is of the same kind, so it stands in.
    """
    option = "init_from" if keywords.get("init_from") else "embeddings_from"
    parent = keywords.get(option)
    if isinstance(parent, str | PathLike) and not Path(parent).expanduser().exists():
        parent = os.fspath(parent)
        for run in filter(None, map(_open_if_started, directory.glob("*/"))):
            if run.record.settings[option] == parent:
                options = make_options(keywords | {option: run.directory})
                changes: dict[str, Any] = {option: parent}
                return replace(options, **changes)
    return make_options(keywords)


@contextmanager
def _lock_sweep_dir(directory: Path) -> Iterator[None]:
    """Create the sweep's directory if needed, and keep other sweeps out of it."""
    from filelock import FileLock, Timeout

    is_sweep = any((directory / name).is_file() for name in (TABLE_FILE, LOCK, "sweep.json"))
    if is_nonempty_dir(directory) and not is_sweep:
        raise UserError(f"{directory} already exists and is not a sweep. Choose another --out.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK).acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"Another sweep is running in {directory}.") from error
    with lock:
        yield


def _summarize_values(values: Sequence[float]) -> str:
    if not values:
        return ""
    median, low, high = (f"{reduce(values):.4f}" for reduce in (statistics.median, min, max))
    return median if low == high else f"{median} ({low}–{high})"
