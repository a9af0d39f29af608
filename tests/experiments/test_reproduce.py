"""`randombody reproduce`, on tiny jobs."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import replace

import psutil
import pytest

from lm.model.network import Network
from lm.runs import Run
from lm.text.cache import SCRATCH_PREFIX
from randombody.catalog import RESULTS_DIR
from randombody.experiments import memorization, records, runner
from randombody.experiments.jobs import BODIES, Scale
from randombody.experiments.report import EXPERIMENTS
from synthetic.tasks import make_task
from synthetic.tasks.memorization import Memorization
from tests.support import ROOT, make_trainer, resolve_run


def list_paper_jobs():
    """Return a job for each task and kind of model. The rest differ in seed, data or size."""
    options = ("body", "architecture", "wiring", "recipe", "without")
    by_kind = defaultdict(dict)
    for module in EXPERIMENTS.values():
        laptop_jobs = dict(module.make_jobs(Scale("laptop", "sample")))
        for key, job in module.make_jobs(Scale("paper", "sample")):
            if job == laptop_jobs.get(key):
                continue  # it has a shipped record
            settings = job.options.as_json()
            kind = (job.options.kind, *(str(settings.get(name)) for name in options))
            by_kind[kind].setdefault(settings.get("task"), job)
    return [job for by_task in by_kind.values() for job in by_task.values()]


@pytest.mark.slow
@pytest.mark.parametrize("job", list_paper_jobs(), ids=lambda job: job.name)
def test_paper_scale_job_train_step(job):
    """The settings are resolved at the paper's width, and the step is taken at a small one."""
    width = 2 * job.config.model.heads
    config, dataset = resolve_run(replace(job.options, batch_size=1, width=width))
    trainer = make_trainer(Network(config.model), config.optimizer)
    assert trainer.step(dataset.batch(0, 10), 0)[0] > 0


@pytest.mark.slow
def test_reproduce_skips_finished_jobs(cli, tmp_path, monkeypatch):
    jobs = {(body, 0): Scale().task_job("memorization", body, side=4, steps=5) for body in BODIES}
    monkeypatch.setattr(memorization, "make_jobs", lambda scale: jobs.items())
    arguments = ("reproduce", "memorization", "--out", tmp_path, "--workers", 1)
    assert "2 runs to go" in cli(*arguments, "--list")[1]
    assert not any(tmp_path.iterdir())

    # A lost record is rebuilt from its finished run.
    runner.run_job(jobs["random", 0], tmp_path, threads=1)
    (path,) = (tmp_path / "records").iterdir()
    record = json.loads(path.read_bytes())
    assert (record["seed"], record["settings"]["steps"]) == (0, 5)
    assert record["hardware"]
    assert 0 <= record["studies"]["seen"] <= 1
    path.unlink()
    assert cli(*arguments)[0] == 0
    assert json.loads(path.read_bytes()) == record
    assert "For each weight that it trains" in (tmp_path / "results.md").read_text("utf-8")
    page = (tmp_path / "results/random-transformers.md").read_text("utf-8")
    assert "](../figures/memorization.png)" in page
    assert (tmp_path / "figures/memorization.png").read_bytes().startswith(b"\x89PNG")

    # A record does not need its run.
    shutil.rmtree(tmp_path / "runs")
    assert "0 runs to go" in cli(*arguments)[2]
    assert not (tmp_path / "runs").exists()
    path.unlink()
    assert "1 runs to go" in cli(*arguments, "--list")[1]


@pytest.mark.parametrize(
    ("name", "answer"), [("Sorting", [1, 1, 3, 4]), ("Reversal", [1, 4, 1, 3])]
)
def test_run_job_with_custom_task(name, answer, tmp_path):
    job = dict(EXPERIMENTS["one-body"].make_jobs(Scale()))["new", name]
    job = replace(job, options=replace(job.options, steps=2, width=8, set=("length=4",)))
    runner.run_job(job, tmp_path, threads=1)
    assert records.is_done(tmp_path, job)
    task = make_task(job.options.task, {"length": 4})
    assert task.solve(task.parse("3141")) == answer


def test_reject_story_records_from_other_data(cli, tmp_path):
    shutil.copytree(RESULTS_DIR / "records", tmp_path / "records")
    status, _, error = cli("reproduce", "stories", "--data", "sample", "--out", tmp_path)
    assert status == 2
    assert "Give the same --data, or another --out" in error


def test_retrain_after_sampler_change(tmp_path, edit_sampler):
    job = Scale().task_job("memorization", side=4, steps=2)
    runner.run_job(job, tmp_path, threads=1)
    assert records.is_done(tmp_path, job)
    before = records.read_record(tmp_path, job)

    edit_sampler(Memorization, "sample", lambda batch: batch._replace(answers=0 * batch.answers))
    assert not records.is_done(tmp_path, job)
    for _ in range(2):
        runner.run_job(job, tmp_path, threads=1)
        assert records.is_done(tmp_path, job)
        assert len(list((tmp_path / "runs").iterdir())) == 2
        assert records.read_record(tmp_path, job).validation != before.validation


LONG_NAMED_JOB = Scale().task_job(
    "memorization",
    side=4,
    steps=2,
    width=8,
    batch_size=4,
    train=("tokens", "unembedding"),
    seed=10**18,
)


def test_is_done_without_sampler_digest(tmp_path):
    job = Scale().task_job("needle")
    record = json.loads((RESULTS_DIR / f"records/{job.file_stem}.json").read_bytes())
    del record["sampler_digest"]
    (tmp_path / "records").mkdir()
    (tmp_path / f"records/{job.file_stem}.json").write_text(json.dumps(record))
    assert records.is_done(tmp_path, job)


def test_path_length_with_long_job_name(tmp_path):
    assert len(LONG_NAMED_JOB.name) > 90
    runner.run_job(LONG_NAMED_JOB, tmp_path, threads=1)
    assert max(len(str(path.relative_to(tmp_path))) for path in tmp_path.rglob("*")) < 120


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM that can be caught")
@pytest.mark.parametrize("phase", ["training", "tokenizing"])
def test_sigterm_cleans_up_workers_and_temporary_files(phase, tmp_path):
    out, cache, temp, text = (tmp_path / name for name in ("out", "cache", "temp", "stories.txt"))
    temp.mkdir()
    if phase == "training":
        arguments, directory, started = ["memorization"], out, "runs/*/metrics.jsonl"
    else:
        text.write_text("\n\n".join(f"Story {n}. " + "A cat sat. " * 40 for n in range(20_000)))
        arguments, directory, started = (
            ["stories", "--data", str(text)],
            cache,
            f"{SCRATCH_PREFIX}*/*",
        )
    command = [sys.executable, "-m", "randombody", "reproduce", *arguments]
    process = subprocess.Popen(
        [*command, "--out", str(out), "--workers", "1"],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(temp), "RANDOMBODY_CACHE": str(cache)},
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        while not any(path.stat().st_size for path in directory.glob(started)):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        children = psutil.Process(process.pid).children()
        (worker,) = (child for child in children if "spawn_main" in " ".join(child.cmdline()))
    finally:
        process.terminate()
        error = process.communicate()[1]

    assert process.returncode == 128 + signal.SIGTERM
    assert error.endswith("Run the same command again to resume.\n")
    assert not worker.is_running()
    assert not [*temp.iterdir(), *cache.glob(f"{SCRATCH_PREFIX}*"), *out.rglob("*.partial")]
    if phase == "training":
        (run_dir,) = (out / "runs").iterdir()  # the second job never started
        record = Run.open(run_dir).record
        assert 0 < record.step < record.steps
