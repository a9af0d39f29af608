"""The Train tab, in a browser."""

import base64
import io
import re
import shutil
import sys
import zipfile
from contextlib import ExitStack

import pytest
from PIL import Image
from playwright.sync_api import expect

import randombody
from app.live_training import jobs
from app.tabs import train
from randombody.catalog import SHIPPED_DIR
from tests.app.web.browser_helpers import (
    click_button,
    delay_replies,
    get_status,
    select_choice,
    submit_problem,
    switch_tab,
    wait_for_idle,
    wait_until,
)
from tests.support import train_on_task

pytestmark = pytest.mark.slow
QUICK_PRESET = train.TaskPreset(
    "addition modulo 23", "--task modular --set modulus=23 --batch-size 64", steps=40
)
BLOCKING_TRAINER = [sys.executable, "-c", "import sys; sys.stdin.read()"]
# It moves the finished run named by its first argument to the path of --out, which comes last.
REPLAY_TRAINER = [sys.executable, "-c", "import os, sys; os.rename(sys.argv[1], sys.argv[-1])"]


@pytest.fixture
def started_jobs(monkeypatch):
    """A live list of the jobs that the test starts. They are deleted after it."""
    monkeypatch.setitem(train.TASK_PRESETS, "modular", QUICK_PRESET)
    monkeypatch.setattr(train, "SAVES_PER_RUN", 2)
    started_jobs, start = [], jobs.JobManager.start_job
    with ExitStack() as cleanup:

        def record_job(manager, visitor, *args):
            cleanup.callback(manager.delete_all)
            retained_jobs = start(manager, visitor, *args)
            started_jobs.append(retained_jobs[-1])
            return retained_jobs

        monkeypatch.setattr(jobs.JobManager, "start_job", record_job)
        yield started_jobs


def start_run(page, task, trainable="input and output"):
    panel = page.locator("#train")
    select_choice(panel, "Task", task)
    select_choice(panel, "Width", "32")
    select_choice(panel, "What learns", trainable)
    click_button(panel, "Train")
    return panel


def get_changed_matrices(panel):
    """Return the names of the matrices whose heatmap of changes is not blank."""

    def is_visible(name):
        png = panel.locator(f"img.{name}").last.get_attribute("src").partition(",")[2]
        return Image.open(io.BytesIO(base64.b64decode(png))).getchannel("A").getbbox() is not None

    return list(filter(is_visible, ("input", "body", "output")))


def test_train_two_runs_then_solve_and_download(open_tab, started_jobs, cli, monkeypatch, tmp_path):
    # The first run is trained in this process, which saves importing torch. The second is real.
    flags = f"{QUICK_PRESET.flags} --steps {QUICK_PRESET.steps} --width 32 --threads 1".split()
    assert cli("train-synthetic", *flags, "--out", tmp_path / "first")[0] == 0
    page = open_tab("train")
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "TRAINER_COMMAND", [*REPLAY_TRAINER, tmp_path / "first"])
        panel = start_run(page, "modular")
        expect(panel.locator(".progress")).to_contain_text(re.compile(r"Run 1[^F]*Finished"))
    assert get_changed_matrices(wait_for_idle(panel)) == ["input", "output"]
    expect(panel.locator(".circle [data-tooltip]")).to_have_count(23)
    expect(panel).to_contain_text("clock face")
    digests = panel.locator(".digest").all_inner_texts()

    start_run(page, "modular", "output only")
    expect(panel.locator(".progress")).to_contain_text(re.compile(r"Run 2[^F]*Finished"))
    assert get_changed_matrices(wait_for_idle(panel)) == ["output"]
    expect(panel).not_to_contain_text("clock face")
    expect(panel.locator(".legend span")).to_contain_text(["and output: ", "output only: "])
    expect(panel.locator("polyline:not([points=''])")).to_have_count(4)
    assert randombody.load(started_jobs[1].run_dir).run.record.settings["precision"] == "fp32"

    # A run that is stopped before its first save leaves the earlier model, to try and download.
    monkeypatch.setattr(jobs, "TRAINER_COMMAND", BLOCKING_TRAINER)
    with delay_replies(page, "train-train", 1):
        start_run(page, "needle")
        click_button(panel, "Stop")
    expect(panel.locator(".progress")).to_contain_text("Stopped before it had saved a model")
    assert started_jobs[0].run_dir.exists()
    assert not started_jobs[2].running

    with page.expect_download() as download:
        click_button(panel, "Download the run")
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    model = randombody.load(tmp_path / "run-2")
    assert model.run.record.finished
    assert {*digests, *panel.locator(".digest").all_inner_texts()} == {model.body_digest[:10]}
    rows = [row.locator("td").all_inner_texts() for row in panel.locator(".samples tr").all()[1:]]
    assert (
        [answer for _, answer, *_ in rows] == [model.solve(problem) for problem, *_ in rows] != []
    )
    submit_problem(page.locator("#try-run"), "20+5")
    expect(page.locator("#try-run .problem")).to_have_text("20 + 5 mod 23")
    expect(page.locator("#try-run .answer")).to_have_text(model.solve("20+5"))


def test_stop_reports_retained_step(open_tab, started_jobs, monkeypatch, tmp_path):
    # The trainer's only save appears at the very moment when it is killed.
    run = train_on_task(tmp_path / "run", task="modular", steps=7)
    run.save(run.load_network(), validation={})
    stop = jobs.Job.stop

    def save_and_stop(job):
        if run.directory.exists():
            shutil.move(run.directory, job.run_dir)
        stop(job)

    finished = train_on_task(tmp_path / "finished", task="modular")
    monkeypatch.setattr(jobs, "TRAINER_COMMAND", [*REPLAY_TRAINER, finished.directory])
    panel = start_run(page := open_tab("train"), "modular")
    expect(panel.locator(".progress")).to_contain_text("Finished")

    monkeypatch.setattr(jobs, "TRAINER_COMMAND", BLOCKING_TRAINER)
    click_button(wait_for_idle(panel), "Train")
    expect(panel.locator(".progress")).to_contain_text("Run 2")
    monkeypatch.setattr(jobs.Job, "stop", save_and_stop)
    expect(panel.locator(".progress")).to_contain_text("Starting")
    click_button(panel, "Stop")
    expect(panel.locator(".progress")).to_contain_text("Stopped at step 7.")
    click_button(panel, "Solve")
    expect(panel.locator("#try-run .name")).to_have_text("run 2, at step 7")

    # The finished model stays, through any number of runs that do not finish.
    click_button(wait_for_idle(panel), "Train")
    expect(panel.locator(".progress")).to_contain_text("Run 3")
    click_button(page.locator("#try-previous"), "Solve")
    expect(panel.locator("#try-previous .name")).to_have_text("run 1, at step 2")


def test_finished_runs_survive_later_runs_and_reload(
    load_page, started_jobs, monkeypatch, tmp_path
):
    shutil.copytree(SHIPPED_DIR / "modular-random", tmp_path / "best")
    train_on_task(tmp_path / "worse", task="modular")
    panel = (page := load_page("train")).locator("#train")
    for run_number, source, outcome in (
        (1, "best", "Finished"),
        (2, "worse", "Finished"),
        (3, "missing", "Training failed"),
    ):
        monkeypatch.setattr(jobs, "TRAINER_COMMAND", [*REPLAY_TRAINER, tmp_path / source])
        start_run(page, "modular")
        expect(panel.locator(".progress")).to_contain_text(
            re.compile(f"Run {run_number}.*{outcome}", re.DOTALL)
        )
        wait_for_idle(panel)

    page.reload()
    expect(panel.locator(".progress")).to_contain_text(
        re.compile("Run 3.*Training failed", re.DOTALL)
    )
    expect(page.locator("#try-run")).to_contain_text("Try run 2")
    expect(page.locator("#previous-runs option")).to_contain_text(["Run 1, "])
    submit_problem(page.locator("#try-previous"), "104 + 128")
    expect(page.locator("#try-previous .answer")).to_have_text("33")
    with page.expect_download() as download:
        click_button(page.locator("#try-previous"), "Download the run")
    expected = (SHIPPED_DIR / "modular-random/model.safetensors").read_bytes()
    assert zipfile.ZipFile(download.value.path()).read("run-1/model.safetensors") == expected
    assert len(started_jobs) == 3
    assert started_jobs[0].visitor not in page.url

    # The menu lists every earlier run, and opens on the best instead of the latest.
    train_on_task(tmp_path / "last", task="modular")
    monkeypatch.setattr(jobs, "TRAINER_COMMAND", [*REPLAY_TRAINER, tmp_path / "last"])
    start_run(page, "modular")
    expect(page.locator("#previous-runs option")).to_contain_text(["Run 1, ", "Run 2, "])
    expect(page.locator("#try-previous")).to_contain_text("Try run 1")
    select_choice(panel, "Earlier run", "2")
    expect(page.locator("#try-previous")).to_contain_text("Try run 2")

    # The same URL shows another visitor none of them.
    other_page = load_page("train")
    assert other_page.url == page.url
    expect(other_page.locator("#train-progress")).to_have_attribute("data-state", "done")
    expect(other_page.locator(".progress, #try-run, #previous-runs")).to_have_count(0)
    other_page.close()
    page.close()


def test_stop_failure_and_no_restart(open_tab, started_jobs, monkeypatch):
    monkeypatch.setattr(jobs, "TRAINER_COMMAND", BLOCKING_TRAINER)
    panel = start_run(page := open_tab("train"), "modular")
    expect(panel.locator(".progress")).to_contain_text("Starting")
    page.route("**/call/train-cancel", lambda route: route.abort(), times=1)
    click_button(panel, "Stop")
    expect(panel.locator(".stop-bar [role=status]")).to_contain_text("cannot be reached")
    expect(panel.locator(".stop-bar")).to_be_in_viewport(ratio=1)
    click_button(panel, "Stop")
    expect(panel.locator(".progress")).to_contain_text("Stopped before")

    page.route("**/call/train-train", lambda route: route.abort(), times=1)  # as in a restart
    click_button(wait_for_idle(panel), "Train")
    expect(get_status(panel)).to_contain_text("cannot be reached")
    with page.expect_response("**/call/train-cancel/*"):
        panel.locator("[data-cancel]").dispatch_event("click")
    expect(get_status(wait_for_idle(panel))).to_contain_text("cannot be reached")
    assert len(started_jobs) == 1


def test_single_concurrent_training_job(open_tab, load_page, started_jobs, monkeypatch):
    monkeypatch.setattr(jobs, "TRAINER_COMMAND", BLOCKING_TRAINER)
    first, second = open_tab("train"), load_page("train")
    first.bring_to_front()
    panel = start_run(first, "needle")
    expect(panel.locator(".progress")).to_contain_text("Run 1")
    open_tab("recall")
    expect(first.locator("#modular .answer")).to_have_text(["33"] * 2)

    other = start_run(second, "needle", "everything")
    expect(get_status(other)).to_contain_text("only one trains at a time")
    expect(other.locator(".legend")).to_have_count(0)

    switch_tab(first, "train")
    start_run(first, "needle", "input only")
    expect(panel.locator(".progress")).to_contain_text("Run 2")
    assert [job.running for job in started_jobs] == [False, True]
    click_button(panel, "Stop")
    expect(panel.locator(".progress")).to_contain_text("Stopped before")
    wait_until(first, lambda: not started_jobs[1].running)

    click_button(other, "Train")
    expect(other.locator(".legend span")).to_have_text([re.compile("Run 1: .*everything")])
    assert started_jobs[2].running
    second.close()
    wait_until(first, lambda: not started_jobs[2].running)

    monkeypatch.setattr(jobs, "MAX_RUN_SECONDS", 0.1)
    click_button(panel, "Train")
    expect(panel.locator(".progress")).to_contain_text("by the time limit")

    panel.locator("[name=width] option:checked").evaluate("option => option.value = '4096'")
    click_button(panel, "Train")
    expect(get_status(panel)).to_have_text("Choose one of these: 32, 64, 128, 256.")
