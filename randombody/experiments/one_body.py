"""Whether one frozen body can solve every task, each with its own embedding matrices."""

from collections.abc import Iterator

from randombody.experiments import plots, stories, unseen_tasks
from randombody.experiments.claims import (
    Claim,
)
from randombody.experiments.jobs import SEEDS, Job, Jobs, Scale
from randombody.experiments.records import Results
from randombody.wording import TASK_LABELS, percent
from synthetic.options import TaskOptions

TITLE = "One body for every task"
ABOUT = (
    "All tasks share one frozen body, drawn from a seed. A task chooses only the initial scale of "
    "its embedding matrices, its learning rates, its batch size and its steps. We report three "
    "such bodies, and chose the body's scales on a fourth. These three are not a blind test: some "
    "fell short with an earlier choice of modular addition's learning rates and composition's "
    "steps, and the values used are ones that did better on other seeds."
)
TASKS = {
    task: TASK_LABELS[task] for task in ("addition", "modular", "needle", "dyck", "composition")
}
NEW_TASKS = ("Sorting", "Reversal")
STORY_RECIPES = {"shared": "Shared by all tasks", "tuned": "Tuned for stories"}
WIDTH = 256


def make_jobs(scale: Scale) -> Jobs:
    """Return the same jobs at either scale, since no paper has settings for them."""
    for task in TASKS:
        for seed in SEEDS:
            yield (task, seed), scale.task_job(task, recipe="shared", seed=seed)
    for name in NEW_TASKS:
        task = f"{unseen_tasks.__name__}:{name}"
        yield ("new", name), Job(TaskOptions(task=task, body="random", recipe="shared"))
    for recipe, label in STORY_RECIPES.items():
        settings = stories.LAPTOP_SETTINGS | {"recipe": recipe}
        yield ("stories", label), scale.story_job(body="random", width=WIDTH, **settings)


def summarize_results(results: Results) -> str:
    worst = min((results.median_run(task) for task in TASKS), key=lambda run: run.score)
    sorting, reversal = results.runs("new")
    return (
        "One frozen body, with separate embedding matrices for each of five tasks, scores "
        f"{percent(worst.score)} of {worst.num_test_problems:,} problems on its worst task. On "
        "sorting and reversing digits, which were not used to tune the scales of its random "
        "weights, it scores "
        f"{percent(sorting.score)} and {percent(reversal.score)} of "
        f"{sorting.num_test_problems:,} each."
    )


def make_claims(results: Results) -> Iterator[Claim]:
    slowest = max(run.seconds for task in TASKS for run in results.runs(task))
    num_stories = results.runs("stories")[0].data["counts"]["validation"]
    yield Claim(
        title="Can one frozen body solve five tasks?",
        paper="In the paper, each task has a body of its own.",
        columns=("Task", "Exact match"),
        rows=[(label, results.runs(task)) for task, label in TASKS.items()],
        differences=f"Ours has width {WIDTH}, and its heads range from nearly uniform "
        f"attention to sharp attention. The slowest run took {slowest:.0f} s.",
    )
    yield Claim(
        title="Can the shared body solve tasks that played no part in choosing it?",
        columns=("Task", "Exact match"),
        rows=list(results.group("new").items()),
        differences="The tasks are to sort 5 digits and to reverse 10, with the default "
        "settings for a user's own task. One seed.",
    )
    yield Claim(
        title="Can the shared body model stories?",
        columns=("Frozen body", "Bits per byte"),
        rows=[(name, stories.format_bits(run)) for name, run in results.group("stories").items()],
        differences="Both bodies have the same width, train on 0.6 million tokens and are "
        f"scored on {num_stories:,} stories. The shared one has no ALiBi and no induction "
        "head. One seed.",
    )


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 4.5)
    series = {
        f"random, seed {seed}": {label: results[task, seed].score for task, label in TASKS.items()}
        for seed in SEEDS
    }
    series[f"random, seed {SEEDS[0]}"] |= results.scores("new")
    plots.plot_bars(figure.subplots(), series, "task", plots.EXACT_MATCH, "Each seed is one body")
