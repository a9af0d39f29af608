"""The Train tab: train a small model on the server, and watch it learn."""

import base64
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from app.components.scores import sample_problems
from app.components.task_panel import render_answer, require_valid_problem
from app.live_training import jobs, snapshot
from app.panel import Panel, Slots, View, get_choice
from app.registry import ModelEntry, Registry
from app.render import render
from lm.runs import RunRecord
from synthetic.task import Task


class TaskPreset(NamedTuple):
    """A task that is small enough to train while a visitor waits."""

    title: str
    flags: str  # for `randombody train-synthetic`
    steps: int
    details_template: str = ""


# Visitors can choose only from these three menus, which bounds the size of a run.
TASK_PRESETS = {
    "modular": TaskPreset("addition modulo 97", "--task modular --set modulus=97", 800),
    "addition": TaskPreset(
        "three-digit addition", "--task addition --set digits=3", 3000, "addition"
    ),
    "needle": TaskPreset("needle in a haystack", "--task needle --set markers=8 values=30", 800),
    "dyck": TaskPreset("balanced brackets", "--task dyck --set pairs=10", 1500, "dyck"),
}
WIDTH_FLAGS = {str(width): f"--width {width}" for width in (32, 64, 128, 256)}
TRAINABLE_FLAGS = {
    "input and output": "",
    "output only": "--train unembedding",
    "input only": "--train tokens positions",
    "everything": "--body trained",
}
DEFAULT_WIDTH = "128"
EXAMPLE_MODELS, EXAMPLE_PROBLEM = ("modular-random", "modular-trained"), "104 + 128"
SAVES_PER_RUN, NUM_SAMPLES, POLL_SECONDS = 40, 6, 0.5


class RunPanels(NamedTuple):
    """The panels that are sent once there is a model to try, and are not added to the page."""

    latest: Panel
    menu: Panel  # selects one of the previous runs


def build(models: Registry) -> None:
    manager = jobs.JobManager()

    def show_example() -> Slots:
        left, right = (get_choice(models, name) for name in EXAMPLE_MODELS)
        render_card = partial(render_answer, problem=EXAMPLE_PROBLEM)
        return render_card("0", left) | render_card("1", right)

    def solve_problem(visitor: str, run: str, problem: str, _click: str) -> Slots:
        job = manager.get_job(visitor, run)
        model = job.load_model()
        entry = ModelEntry(f"run {run}, at step {model.run.record.step:,}", model.run, model)
        require_valid_problem([entry.task], problem)
        return render_answer("answer", entry, problem, TASK_PRESETS[job.preset].details_template)

    def download_run(visitor: str, run: str, click: str) -> Slots:
        job = manager.get_job(visitor, run)
        data = base64.b64encode(job.zip_run_dir()).decode()
        return {"link": render("download_link", name=job.run_dir.name, data=data, click=click)}

    def show_previous_run(visitor: str, run: str) -> Slots:
        job = manager.get_job(visitor, run)
        return {"panel": render_try_panel(previous_panel, job, job.load_model().task)}

    try_views = {
        "solve": View(solve_problem, ("visitor", "run", "problem", "solve"), "solve"),
        "download": View(download_run, ("visitor", "run", "download"), "download", "scores"),
    }
    previous_panel = Panel("try-previous", **try_views)
    panels = RunPanels(
        Panel("try-run", **try_views),
        Panel("previous-runs", show=View(show_previous_run, ("visitor", "run"), "visitor")),
    )

    def run_job(visitor: str, task: str, width: str, trainable: str, click: str) -> Iterator[Slots]:
        """Start a job and stream it. With an empty `click`, as on load, show the retained jobs."""
        if not click:
            if job_list := manager.list_jobs(visitor):
                yield from watch_job(job_list, panels, lambda: False)
            return
        preset = get_choice(TASK_PRESETS, task)
        save_every = max(1, preset.steps // SAVES_PER_RUN)
        flags = (
            f"{preset.flags} --steps {preset.steps} --save-every {save_every} "
            f"{get_choice(WIDTH_FLAGS, width)} {get_choice(TRAINABLE_FLAGS, trainable)}"
        )
        title = f"{preset.title}, width {width}, training {trainable}"
        job_list = manager.start_job(visitor, task, title, flags.split())
        try:
            yield from watch_job(job_list, panels, lambda: (visitor, click) in manager.cancelled)
        finally:  # also reached when the visitor starts another run, or leaves
            job_list[-1].stop()

    def cancel_job(visitor: str, click: str, _latest_train_click: str) -> Slots:
        """Signal `watch_job` to stop, so that its last reply shows the retained model."""
        manager.cancelled.append((visitor, click))
        return {}

    inputs = ("visitor", "task", "width", "trainable", "train")
    views = {
        # `visitor` is always set. Waiting for it keeps the view's inputs out of the URL.
        "train": View(run_job, inputs, wait_for="visitor", queue="training"),
        "cancel": View(cancel_job, ("visitor", "cancel", "train"), wait_for="cancel"),
    }
    if all(name in models and models[name].is_shipped for name in EXAMPLE_MODELS):
        views["example"] = View(show_example, ())
    Panel("train", **views).add_to_page(
        "train",
        has_example="example" in views,
        presets=TASK_PRESETS,
        widths=list(WIDTH_FLAGS),
        default_width=DEFAULT_WIDTH,
        trainable_choices=list(TRAINABLE_FLAGS),
        limits=jobs,
    )


def watch_job(
    job_list: list[jobs.Job], panels: RunPanels, is_cancelled: Callable[[], bool]
) -> Iterator[Slots]:
    """Yield new slots each time the trainer of the last job saves, until that job ends."""
    job = job_list[-1]
    steps = TASK_PRESETS[job.preset].steps
    record: RunRecord | None = None
    # Until `job` has saved, the previous job's model is shown.
    slots = render_saved_models(job_list[:-1], panels)[1] if job_list[:-1] else {}
    slots["chart"] = snapshot.render_chart(job.curves, steps)
    while True:
        running = job.running  # read before the saved step, or the final save could be missed
        if job.saved_step > (record.step if record else 0):
            record, slots = render_saved_models(job_list, panels)
            slots["chart"] = snapshot.render_chart(job.curves, steps)
        # Yield even when nothing is new: Gradio can close an aborted request only at a yield.
        progress = render("training_progress", job=job, steps=steps, record=record, running=running)
        yield slots | {"progress": progress}
        if not running or (record and record.finished):
            return
        slots = {}
        time.sleep(POLL_SECONDS)
        if is_cancelled():
            job.stop()


def render_saved_models(job_list: list[jobs.Job], panels: RunPanels) -> tuple[RunRecord, Slots]:
    """Show the last job's model, and a menu of the previous jobs that opens on the best one."""
    job, model = job_list[-1], job_list[-1].load_model()
    previous = [(other.curve, other.record) for other in job_list[:-1] if other.saved_step]
    menu_html = ""
    if previous:
        best_curve, _ = max(reversed(previous), key=lambda run: get_final_score(run[1]))
        menu_html = panels.menu.render(
            "previous_runs", runs=previous, selected=best_curve.run_number
        )
    problems = sample_problems(model.task, NUM_SAMPLES, seed=0)
    return model.run.record, {
        "samples": snapshot.render_samples(model, problems, job.curve.run_number),
        "weights": snapshot.render_weights(model),
        "try-run-panel": render_try_panel(panels.latest, job, model.task),
        "previous-runs-panel": menu_html,
    }


def get_final_score(record: RunRecord) -> float:
    """Return the exact match of a finished run, or -1 for an unfinished one."""
    return record.validation["exact_match"] if record.finished else -1


def render_try_panel(panel: Panel, job: jobs.Job, task: Task) -> str:
    (problem,) = sample_problems(task, 1, seed=0)
    return panel.render("try_run", run=job.curve.run_number, problem=problem)
