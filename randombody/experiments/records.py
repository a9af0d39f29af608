"""The JSON record of a finished run, which holds all that the tables and charts need."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from lm.card import format_train_command
from lm.files import write_atomically
from lm.runs import Run, report_read_errors
from lm.sharing import strip_local_paths
from lm.text.hub import HubData, is_hub_id
from lm.text.sources import SAMPLE, find_data
from lm.training.options import Flags
from randombody.experiments.jobs import Job, Jobs, Key

RECORDS_DIR = "records"
TRAIN_SCORE = "seen"  # the study that scores a model on its training problems


@dataclass
class Result:
    """The contents of one record. The field names are its JSON keys."""

    command: str
    settings: dict[str, Any]
    seed: int
    hardware: str
    seconds: float
    data: dict[str, Any]
    width: int
    trained_parameters: int
    validation: dict[str, float]
    curve: dict[str, list[float]]  # each validation metric, at each of `curve["step"]`
    studies: dict[str, Any] = field(default_factory=dict)
    config_digest: str = ""
    sampler_digest: str = ""  # if it is empty, a changed sampler goes unnoticed
    train_loss: float | None = None  # the mean over the last tenth of the run

    @classmethod
    def from_run(cls, run: Run) -> Self:
        record, weights = run.record, run.load_network().trained_weights()
        data = dict(record.data)
        if record.kind == "stories":
            data["source"] = identify_data(record.settings["data"])
        rows = [row for row in run.metrics() if "validation_loss" in row]
        last_rows = [row for row in run.metrics() if row["step"] > 0.9 * record.steps]
        return cls(
            command=make_portable_command(record.kind, record.settings),
            settings=strip_local_paths(record.settings),
            seed=record.seed,
            hardware=record.hardware,
            seconds=record.seconds,
            data=data,
            width=record.model.width,
            trained_parameters=sum(weight.numel() for weight in weights.values()),
            validation=record.validation,
            curve={
                name.removeprefix("validation_"): [row[name] for row in rows]
                for name in rows[0]
                if name == "step" or name.startswith("validation_")
            },
            train_loss=statistics.fmean(row["loss"] for row in last_rows),
        )

    @property
    def score(self) -> float:
        """The exact match on the test set."""
        return self.validation["exact_match"]

    @property
    def train_score(self) -> float | None:
        """The exact match on training problems, if it was measured."""
        return self.studies.get(TRAIN_SCORE)

    @property
    def num_test_problems(self) -> int:
        return int(self.validation["examples"])

    @property
    def num_train_examples(self) -> int:
        return int(self.settings["steps"] * self.settings["batch_size"])

    @property
    def uses_paper_recipe(self) -> bool:
        return bool(self.settings["recipe"] == "paper")

    @property
    def is_fully_trained(self) -> bool:
        return bool(self.settings["body"] == "trained")


class Results(dict[Key, Result]):
    """An experiment's results, under the keys that it gave its jobs."""

    def group(self, *prefix: Any) -> dict[Any, Result]:
        """Return the results whose key is `(*prefix, last)`, indexed by `last`."""
        return {key[-1]: result for key, result in self.items() if key[:-1] == prefix}

    def runs(self, *prefix: Any) -> list[Result]:
        return list(self.group(*prefix).values())

    def scores(self, *prefix: Any) -> dict[Any, float]:
        return {last: result.score for last, result in self.group(*prefix).items()}

    def median_run(self, *prefix: Any, metric: str = "exact_match") -> Result:
        return median_run(self.runs(*prefix), metric)


def median_run(seeds: Sequence[Result], metric: str = "exact_match") -> Result:
    """Return the median of an odd number of runs."""
    return sorted(seeds, key=lambda run: run.validation[metric])[len(seeds) // 2]


def make_portable_command(kind: str, settings: Flags) -> str:
    """Return the command that repeats a run. It reads the path of any local text from $DATA."""
    data = settings.get("data") or SAMPLE
    if data == SAMPLE or is_hub_id(data):
        return format_train_command(kind, settings)
    # With `:?`, the shell says that DATA is unset instead of passing an empty path.
    command = format_train_command(kind, settings | {"data": "DATA"})
    return command.replace("--data DATA", '--data "${DATA:?}"')


def identify_data(path_or_hub_id: str) -> str:
    """Return a data set's Hub id, or a hash of its files that does not depend on their location."""
    data = find_data(path_or_hub_id)
    return data.name if isinstance(data, HubData) else data.version[:16]


def read_record(directory: Path, job: Job) -> Result | None:
    """Return the job's record in an output directory, current or stale, or None if it has none."""
    if not (path := _get_path(directory, job)).exists():
        return None
    with report_read_errors(path):
        return Result(**json.loads(path.read_bytes()))


def read_results(directory: Path, jobs: Jobs) -> Results:
    """Return the records of those jobs that have one, under the jobs' keys."""
    return Results({key: run for key, job in jobs if (run := read_record(directory, job))})


def write_record(directory: Path, job: Job, result: Result) -> None:
    """Save a record with one key to a line and five significant digits, to keep diffs small."""
    (directory / RECORDS_DIR).mkdir(parents=True, exist_ok=True)
    rounded = json.loads(json.dumps(asdict(result)), parse_float=lambda s: float(f"{float(s):.5g}"))
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items()]
    write_atomically(_get_path(directory, job), "{\n" + ",\n".join(lines) + "\n}\n")


def has_other_sampler(result: Result, job: Job) -> bool:
    """Return whether the job's task generates other problems than it did for this record."""
    return bool(result.sampler_digest) and result.sampler_digest != job.sampler_digest


def is_done(directory: Path, job: Job, check_sampler: bool = True) -> bool:
    """Return whether the job has a record with its measurements, and that record is not stale."""
    result = read_record(directory, job)
    if result is None or result.config_digest != job.config.digest:
        return False
    if check_sampler and has_other_sampler(result, job):
        return False
    return set(job.studies) <= result.studies.keys()


def _get_path(directory: Path, job: Job) -> Path:
    return directory / RECORDS_DIR / f"{job.file_stem}.json"
