"""The page's structure, its chart axes and its training jobs, without a server."""

import os
import re
import shutil
import subprocess
import sys

import gradio as gr
import httpx
import psutil
import pytest
import torch
from safetensors.torch import load_file

import randombody
from app import page, render, wording
from app.components.chart import Axis, LogAxis
from app.components.learning_curves import render_learning_curves
from app.components.task_panel import render_answer
from app.live_training import jobs
from app.panel import Panel
from app.registry import load_registry
from app.tabs import stories, tasks
from lm.errors import UserError
from randombody.catalog import RESULTS_DIR, SHIPPED_DIR
from synthetic.tasks import make_task
from tests.app.web.small_page import wait_until
from tests.support import extract_code, train_on_task, train_stories

FLAGS = ["--task", "modular"]


@pytest.mark.slow
def test_build_page_lazy_loading_and_no_training():
    models = load_registry([])
    listeners = page.build(models, training=False).get_config_file()["dependencies"]
    assert all(listener["queue"] for listener in listeners if listener["backend_fn"])
    endpoints = {listener["api_name"] for listener in listeners}
    assert {"generate", "addition-solve"} <= endpoints
    assert not any(str(name).startswith(("train", "try-run")) for name in endpoints)
    assert not any(entry.loaded_model for entry in models.values())
    assert models["dyck-random"].model is models["dyck-random"].model


@pytest.fixture
def manager(monkeypatch):
    """A `JobManager` whose trainer saves nothing, and exits when its stdin closes."""
    command = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    monkeypatch.setattr(jobs, "TRAINER_COMMAND", command)
    manager = jobs.JobManager()
    yield manager
    manager.delete_all()


def finish_job(manager, visitor):
    job = manager.start_job(visitor, "modular", "a run", FLAGS)[-1]
    shutil.copytree(SHIPPED_DIR / "modular-random", job.run_dir)
    (job.run_dir / "checkpoints").mkdir()
    job.process.stdin.close()
    job.process.wait()
    return job


def test_job_isolation_and_retention_at_limit(manager, monkeypatch):
    run_count = jobs.MAX_CURVES + 1
    monkeypatch.setattr(jobs, "MAX_RETAINED_JOBS", run_count + 1)
    finished = [finish_job(manager, "one") for _ in range(run_count)]
    assert manager.list_jobs("another") == []
    with pytest.raises(UserError, match="no longer kept"):
        manager.get_job("another", "1")
    other = finish_job(manager, "another")
    with pytest.raises(UserError, match="limit of 8 runs"):
        manager.start_job("one", "modular", "a run", FLAGS)
    assert (manager.list_jobs("one"), manager.list_jobs("another")) == (finished, [other])
    assert manager.get_job("one", "1").load_model().solve("104 + 128") == "33"
    assert wait_until(lambda: not (finished[0].run_dir / "checkpoints").exists())


def test_job_expires_after_own_ttl(manager, monkeypatch):
    first = finish_job(manager, "one")
    assert wait_until(lambda: not (first.run_dir / "checkpoints").exists())
    monkeypatch.setattr(jobs, "RUN_TTL_SECONDS", 0)
    second = finish_job(manager, "one")
    assert wait_until(lambda: not second.run_dir.parent.exists())
    assert manager.list_jobs("one") == [first]


def list_tab_names(blocks):
    components = blocks.get_config_file()["components"]
    return [item["props"]["id"] for item in components if item["type"] == "tabitem"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "tab"),
    [
        ("stories-no-body", "stories"),
        ("addition-random", "addition"),
        ("needle-random", "recall"),
        ("composition-random", "composition"),
        ("composition-direct-random", "composition"),
        ("target-dyck", "dyck programs"),
    ],
)
def test_only_mine_tabs(source, tab, tmp_path, monkeypatch):
    for module in ("length", "composition"):  # as in an --only-mine Space, which has no records
        monkeypatch.setattr(f"randombody.experiments.{module}.RESULTS_DIR", tmp_path)
    shutil.copytree(SHIPPED_DIR / source, tmp_path / "mine")
    models = load_registry([str(tmp_path / "mine")], only_mine=True)
    assert list(models) == ["mine"]
    blocks = page.build(models)
    assert set(list_tab_names(blocks)) == {"train", *tab.split()}
    assert "train-example" not in str(blocks.get_config_file())


@pytest.mark.slow
def test_trainer_exits_with_server():
    (job,) = jobs.JobManager().start_job("one", "modular", "a run", FLAGS)
    job.process.stdin.close()  # as the system does when the server is killed
    assert job.process.wait(60) == 1
    assert not job.run_dir.parent.exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be handled on Windows")
def test_sigterm_cleans_up_trainer_and_temp_directory(tmp_path):
    command = [sys.executable, "-m", "randombody", "demo"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http\S+", server.stdout.readline())[0] + "gradio_api/call/train-train"
            values = ["visitor", "modular", "32", "everything", "1"]
            event = httpx.post(url, json={"data": [values]}).json()["event_id"]
            with httpx.stream("GET", f"{url}/{event}", timeout=60) as reply:
                lines = reply.iter_lines()
                assert any("Starting the trainer" in line for line in lines)
                (trainer,) = psutil.Process(server.pid).children()
                assert list(tmp_path.glob("randombody-*"))
                server.terminate()
                server.wait(60)
        finally:
            server.kill()
    assert not trainer.is_running()
    # Every Gradio app shares one cache directory of a fixed name, which ours leaves without files.
    assert {path.name for path in tmp_path.iterdir()} <= {"gradio"}
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.slow
def test_load_model_rejects_step_zero(monkeypatch):
    monkeypatch.setattr(jobs, "TRAINER_COMMAND", [sys.executable, "-c", ""])
    manager = jobs.JobManager()
    (job,) = manager.start_job("one", "modular", "a run", FLAGS)
    run = train_on_task(job.run_dir, task="modular", steps=2)
    assert job.saved_step == 2
    run.save(run.load_network(), step=0, validation={})
    assert job not in manager.start_job("one", "modular", "a run", FLAGS)
    manager.delete_all()


def test_curve_colours_unique_after_abandoned_runs():
    curves = []
    for saves in [True, *[False] * 5, *[True, True, False] * 4]:
        curves = jobs._add_curve(curves, "a run")
        assert len({curve.colour for curve in curves}) == len(curves) <= jobs.MAX_CURVES
        curves[-1].history = [{"step": 1}] * saves
    assert (curves[-1].run_number, len(curves)) == (18, jobs.MAX_CURVES)


def test_number_formatting():
    counts = [0, 2.5, 432, 1250, 999_700, 12_500_000]
    assert list(map(wording.abbreviate_count, counts)) == [
        "0",
        "2.5",
        "432",
        "1.25k",
        "1M",
        "12.5M",
    ]
    assert [wording.pluralize(n, "token") for n in (1, 2000)] == ["1 token", "2,000 tokens"]
    probabilities = map(wording.format_probability, (2.85e-11, 0.256, 0.99999))
    assert list(probabilities) == ["under 0.1%", "25.6%", "over 99.9%"]


def test_explain_terms_deduplicates_and_escapes():
    html = wording.explain_terms("<b>Seeds</b>: a seed is not a seedling")
    assert re.sub("<dfn [^>]*>", "<dfn>", html) == (
        "&lt;b&gt;<dfn>Seeds</dfn>&lt;/b&gt;: a seed is not a seedling"
    )


def test_describe_sizes():
    task = make_task("composition", {"slots": "pb", "functions": 24, "seen": 250})
    description = "functions numbered up to 24, trained on 250 of the combinations"
    assert wording.describe_sizes(task) == description
    assert wording.describe_sizes(make_task("modular", {})) == ""


def test_custom_tasks_exclude_shipped_models():
    assert tasks.find_custom_tasks(load_registry([])) == []


@pytest.mark.slow
def test_no_verdict_for_problem_missing_from_table(tmp_path):
    rows = "".join(f"{number}x,{number % 7}\n" for number in range(10, 90))
    (tmp_path / "sevens.csv").write_text(f"problem,answer\n{rows}", "utf-8")
    run = train_on_task(tmp_path / "run", task=None, pairs=str(tmp_path / "sevens.csv"))
    card = render_answer("0", load_registry([str(run.directory)])["run"], "99x")["0"]
    assert "the table lacks this problem" in card
    assert not re.search("✓|✗|training[ .]", card)


def render_story_card(models, name):
    *_, slots = stories.stream_story(
        models, "card", name, "", "", "", "", *["1"] * len(stories.SLIDERS)
    )
    return slots["card"]


@pytest.mark.slow
def test_edited_model_hides_score(story_run, tmp_path):
    for name, source in (("story", story_run.directory), ("task", "dyck-trained")):
        model = randombody.load(source)
        with torch.no_grad():
            model.network.unembedding.mul_(2)
        model.save(tmp_path / name)
    models = load_registry([str(tmp_path / "story"), str(tmp_path / "task")])
    story, task = models["story"], models["task"]
    for card in (render_story_card(models, story.name), render_answer("0", task, "()")["0"]):
        assert "Not scored since its weights were edited" in card
    assert "polyline" not in render_learning_curves([story], True)


@pytest.mark.slow
def test_lossy_tokenizer_hides_bits_per_byte(tmp_path, monkeypatch):
    monkeypatch.setattr("lm.text.tokenizer.Tokenizer.lost_fraction", lambda *_: 0.1)
    models = load_registry([str(train_stories(tmp_path / "lossy", steps=2).directory)])
    lossy = models["lossy"]
    card = render_story_card(models, lossy.name)
    assert "no score per byte" in card
    assert "bits per byte" not in card
    assert "per byte" not in stories.render_surprisals(models, "Hi", lossy.name, "")["surprisal-0"]
    assert "polyline" not in render_learning_curves([lossy], True)


def test_log_axis_ticks():
    axis = LogAxis(1280, 8e6)
    assert axis.ticks == [1e3, 1e4, 1e5, 1e6, 1e7]
    assert axis.to_percent(1e5) == 50


def test_linear_axis_ticks():
    axis = Axis(0.83, 2.17)
    assert axis.ticks == pytest.approx([0.75, 1, 1.25, 1.5, 1.75, 2, 2.25])
    assert axis.to_percent(1.5) == 50


def test_documented_example_tab(monkeypatch):
    (module,) = (code for code in extract_code("CONTRIBUTING.md") if "def build" in code)
    (template,) = (code for code in extract_code("CONTRIBUTING.md") if "{% from" in code)
    panels, namespace = {}, {}
    monkeypatch.setattr(Panel, "add_to_page", lambda panel, _, **kw: panels.update({panel: kw}))
    exec(module, namespace)
    models = load_registry([])
    with gr.Blocks(analytics_enabled=False):
        namespace["build"](models)
    ((panel, context),) = panels.items()

    html = render._environment.from_string(template).render(panel=panel.name, **context)
    assert 'data-view="count" data-slot="total"' in html
    saved = load_file(models["dyck-trained"].run.directory / "model.safetensors")
    total = sum(weight.numel() for weight in saved.values())
    replies = list(panel.views["count"].handle_request(["dyck-trained"]))
    assert replies == [{"slots": {"total": f"{total:,} parameters"}}]


def test_stylesheet_defines_figure_colours():
    figures = "".join(path.read_text("utf-8") for path in RESULTS_DIR.glob("figures/*.svg"))
    used = set(re.findall(r"var\((--[\w-]+)", figures))
    assets = page.load_assets()
    defined = set(re.findall(r"(--[\w-]+):", assets["css"]))
    defined |= {f"--{name.replace('_', '-')}" for name in assets["theme"].to_dict()["theme"]}
    assert "--random" in used
    assert used <= defined
