"""Which of the three embedding matrices must be trained."""

from collections.abc import Iterator
from typing import Any

from randombody.experiments import plots
from randombody.experiments.claims import (
    FAILED_SCORE,
    SOLVED_SCORE,
    Claim,
    Precondition,
    check_max,
    check_min,
    require_control,
)
from randombody.experiments.jobs import Jobs, Scale
from randombody.experiments.records import Result, Results
from randombody.experiments.tables import Row
from randombody.experiments.tasks import TASKS

TITLE = "Which embedding matrices must be trained"
ABOUT = (
    "One or two of a random body's three embedding matrices are frozen too. Each case is run with "
    "the default settings, which suit training all three, and with settings retuned for that case. "
    "The run with the better test score counts, and the control trains all three. One seed."
)
ALL_THREE = "all three"
UNEMBEDDING_ONLY = "unembedding only"
EMBEDDINGS_ONLY = "embeddings only"
NO_POSITIONS = "no positions"
TRAINED_MATRICES = {
    ALL_THREE: None,
    UNEMBEDDING_ONLY: ("unembedding",),
    EMBEDDINGS_ONLY: ("tokens", "positions"),
    NO_POSITIONS: ("tokens", "unembedding"),
}
# Frozen at the recipes' scale of 0.02, the unembedding would keep every logit below about 5.
LARGER_UNEMBEDDING = {"scales": ("unembedding=0.12",)}
RETUNED_SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    UNEMBEDDING_ONLY: {
        "modular": {"learning_rate": 0.005},
        "needle": {"learning_rate": 0.001},
        "addition": {"learning_rate": 0.002},
        "dyck": {"learning_rate": 0.01},
    },
    EMBEDDINGS_ONLY: {
        "modular": LARGER_UNEMBEDDING | {"learning_rate": 0.007, "steps": 3000},
        "needle": {"scales": ("unembedding=0.3",), "steps": 1800},
        "addition": LARGER_UNEMBEDDING | {"steps": 3200},
        "dyck": LARGER_UNEMBEDDING,
    },
    # At a high learning rate, the token embeddings grow until they dominate the frozen positions.
    NO_POSITIONS: {
        "modular": {"learning_rate": 0.01},
        "needle": {"learning_rate": 0.002, "steps": 4500},
        "addition": {"learning_rate": 0.002, "steps": 3200},
        "dyck": {"learning_rate": 0.002},
    },
}
DIFFERENCES = "The tuned recipe at widths of 128 to 256, not 1,024."
COLUMNS = ("Task", "Paper", "Ours", "Control")


def make_jobs(scale: Scale) -> Jobs:
    for case, matrices in TRAINED_MATRICES.items():
        for task in TASKS:
            retuned = scale.pick(RETUNED_SETTINGS, {}).get(case, {}).get(task, {})
            yield (case, task, "default"), scale.task_job(task, train=matrices)
            yield (case, task, "retuned"), scale.task_job(task, train=matrices, **retuned)


def get_best_run(results: Results, case: str, task: str) -> Result:
    return max(results.runs(case, task), key=lambda run: run.score)


def has_suitable_settings(run: Result) -> bool:
    """Return whether a run's settings were retuned for its frozen matrices, or are the paper's."""
    retuned = run.settings.get("scales") or run.settings.get("learning_rate")
    return bool(retuned) or run.uses_paper_recipe


def require_controls(results: Results, case: str, task: str) -> list[Precondition]:
    run, control = results[case, task, "retuned"], results[ALL_THREE, task, "default"]
    text = "a control that trains all three matrices scores 99%"
    retuned = Precondition("the settings are retuned or the paper's", has_suitable_settings(run))
    return [retuned, *require_control(text, run, control, control.score >= SOLVED_SCORE)]


def summarize_results(results: Results) -> str:
    def count_solved(case: str) -> str:
        count = sum(get_best_run(results, case, task).score >= SOLVED_SCORE for task in TASKS)
        return ("none", "one", "two", "three", "all")[count]

    return (
        f"Training only the unembedding solves {count_solved(UNEMBEDDING_ONLY)} of the four tasks "
        "(to at least 99%). Training only the token and position embeddings solves "
        f"{count_solved(EMBEDDINGS_ONLY)}. Training all but the position embeddings solves "
        f"{count_solved(NO_POSITIONS)}."
    )


def compare_with_paper(results: Results, case: str, published: dict[str, str]) -> list[Row]:
    return [
        (TASKS[task], score, get_best_run(results, case, task), results[ALL_THREE, task, "default"])
        for task, score in published.items()
    ]


def make_claims(results: Results) -> Iterator[Claim]:
    def require_all(case: str, *tasks: str) -> list[Precondition]:
        return [item for task in tasks for item in require_controls(results, case, task)]

    def make_claim(title: str, case: str, published: dict[str, str], threshold: float) -> Claim:
        worst = min(get_best_run(results, case, task).score for task in published)
        return Claim(
            title=title,
            paper="The table has the paper's scores.",
            charts=tuple(map(list(TASKS).index, published)),
            columns=COLUMNS,
            rows=compare_with_paper(results, case, published),
            confirmed_by=check_min("our worst score", worst, threshold),
            contradicted_by=check_max("it", worst, FAILED_SCORE, require_all(case, *published)),
        )

    best = max(get_best_run(results, UNEMBEDDING_ONLY, task).score for task in TASKS)
    modular = get_best_run(results, EMBEDDINGS_ONLY, "modular").score
    addition = get_best_run(results, NO_POSITIONS, "addition")
    token_accuracy = max(
        run.validation["token_accuracy"] for run in results.runs(NO_POSITIONS, "addition")
    )
    yield Claim(
        title="Training only the unembedding solves none of the four tasks",
        paper="The table has the paper's scores.",
        columns=COLUMNS,
        rows=compare_with_paper(
            results,
            UNEMBEDDING_ONLY,
            {"modular": "0.4%", "needle": "17.7%", "addition": "27.3% of tokens", "dyck": "92.3%"},
        ),
        confirmed_by=check_max(
            "our best score", best, SOLVED_SCORE, require_all(UNEMBEDDING_ONLY, *TASKS)
        ),
        contradicted_by=check_min("it", best, SOLVED_SCORE),
    )
    yield make_claim(
        "Training only the token and position embeddings solves three of the four tasks",
        EMBEDDINGS_ONLY,
        {"needle": "100%", "addition": "100%", "dyck": "100%"},
        threshold=SOLVED_SCORE,
    )
    yield Claim(
        title="Training only the token and position embeddings fails at modular addition",
        paper="The paper reports a score near chance.",
        charts=(0,),
        columns=COLUMNS,
        rows=compare_with_paper(results, EMBEDDINGS_ONLY, {"modular": "1.2%"}),
        confirmed_by=check_max("our score", modular, 0.1, require_all(EMBEDDINGS_ONLY, "modular")),
        contradicted_by=check_min("it", modular, 0.5),
    )
    yield Claim(
        title="Ten-digit addition needs trained position embeddings",
        paper="The paper reports token accuracy, so that decides.",
        charts=(2,),
        columns=("With frozen positions", "Token accuracy", "Exact match"),
        rows=[("Paper", "48.5%", ""), ("Ours", token_accuracy, addition)],
        confirmed_by=check_max(
            "our token accuracy", token_accuracy, 0.9, require_all(NO_POSITIONS, "addition")
        ),
        contradicted_by=check_min("it", token_accuracy, SOLVED_SCORE),
    )
    yield make_claim(
        "Tasks other than ten-digit addition do not need trained position embeddings",
        NO_POSITIONS,
        {"modular": "100%", "needle": "98.5%", "dyck": "100%"},
        threshold=0.98,
    )


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 6)
    for task, axes in zip(TASKS, figure.subplots(2, 2).flat, strict=True):
        series = {
            f"random, {settings}": {
                case: results[case, task, settings].score for case in TRAINED_MATRICES
            }
            for settings in ("retuned", "default")
        }
        plots.plot_bars(axes, series, "matrices trained", plots.EXACT_MATCH, TASKS[task])
