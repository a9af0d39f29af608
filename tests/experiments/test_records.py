"""The shipped records, and when a record counts as current."""

import shlex

import pytest

from app.arguments import Parser, add_dataclass_arguments, to_dataclass
from lm.text.sources import find_data
from lm.training.options import StoryOptions
from randombody.catalog import RESULTS_DIR
from randombody.experiments import records
from randombody.experiments.jobs import Job, Scale
from synthetic.options import TaskOptions
from synthetic.tasks.needle import Needle
from tests.support import ROOT


@pytest.mark.slow
def test_records_match_current_jobs(laptop_jobs):
    stems = {path.stem for path in (RESULTS_DIR / "records").iterdir()}
    assert stems == {job.file_stem for job in laptop_jobs}
    assert len(stems) == len(laptop_jobs)
    assert [job.name for job in laptop_jobs if not records.is_done(RESULTS_DIR, job)] == []
    for job in laptop_jobs:
        assert bool(records.read_record(RESULTS_DIR, job).sampler_digest) == (
            job.options.kind == "task"
        )


def test_stale_record_after_recipe_change(monkeypatch):
    job, recipe = Scale().task_job("needle"), Needle.recipes["random"]
    assert records.is_done(RESULTS_DIR, job)
    changed = recipe.override(optimizer=recipe.optimizer.with_learning_rate(99))
    monkeypatch.setitem(Needle.recipes, "random", changed)
    assert not records.is_done(RESULTS_DIR, job)


@pytest.mark.parametrize(
    ("method", "edit"),
    [
        ("sample", lambda problems: problems.take(slice(None, None, -1))),
        ("training_set", lambda problems: problems._replace(answers=problems.answers + 1)),
        ("test_set", lambda problems: problems.take(slice(-1))),
    ],
)
def test_stale_record_after_sampler_change(method, edit, edit_sampler):
    job = Scale().task_job("needle")
    edit_sampler(Needle, method, lambda problems: problems)  # other code, the same behaviour
    assert records.is_done(RESULTS_DIR, job)
    edit_sampler(Needle, method, edit)
    assert not records.is_done(RESULTS_DIR, job)


def parse_command(command, data):
    """Return the options that a recorded command gives its script, with $DATA set to `data`."""
    accelerate, launch, script, *words = shlex.split(command.replace("${DATA:?}", str(data)))
    assert (accelerate, launch) == ("accelerate", "launch")
    assert (ROOT / script).is_file()
    cls = {"scripts/train_lm.py": StoryOptions, "scripts/train_synthetic.py": TaskOptions}[script]
    add_dataclass_arguments(parser := Parser(allow_abbrev=False), cls)
    return to_dataclass(cls, parser.parse_args(words))


@pytest.mark.slow
def test_recorded_commands_resolve_to_runs(laptop_jobs, tmp_path):
    data = tmp_path / "my stories.txt"
    data.write_text("Once upon a time.")
    for job in laptop_jobs:
        record = records.read_record(RESULTS_DIR, job)
        options = parse_command(record.command, data.as_posix())
        assert Job(options).config.digest == record.config_digest, job.name
        if isinstance(options, StoryOptions):
            assert find_data(options.data).name == data.name
        else:
            assert (options.task, options.set) == (job.options.task, job.options.set)


def test_story_command_omits_local_path(tmp_path):
    (local := tmp_path / "stories.txt").write_text("Once upon a time.")
    cases = {str(local): "elsewhere", "sample": "sample", "owner/name": "owner/name"}
    for data, expected in cases.items():
        command = records.make_portable_command("stories", {"data": data})
        assert parse_command(command, "elsewhere").data == expected


def test_record_path_for_long_job_name(tmp_path):
    result = records.read_record(RESULTS_DIR, Scale().task_job("needle"))
    job = Scale().task_job("needle", scales=("value=1",) * 50)
    (tmp_path / records.RECORDS_DIR).mkdir()
    assert records.read_record(tmp_path, job) is None
    records.write_record(tmp_path, job, result)
    assert records.read_record(tmp_path, job) == result
