"""Our body beside random and pretrained decoders from the transformers library."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from randombody.experiments import optimizer, plots
from randombody.experiments.claims import SOLVED_SCORE, Claim, join_words
from randombody.experiments.jobs import Job, Jobs, Scale
from randombody.experiments.optimizer import format_metric, get_best_run, get_best_trial, get_metric
from randombody.experiments.records import Results
from randombody.experiments.tables import Table, make_table

TITLE = "Frozen architectures from transformers"
ABOUT = (
    "Six frozen bodies of width 128 get the same small tasks, batches, steps and search. The "
    "random ones have two layers and, where they exist, four heads and an MLP of width 512. "
    "Mamba's state has size 4, and Mixtral has four experts. Pythia-14m is pretrained, and has six "
    "layers. Our body has an advantage: its scales and the learning rates were tuned for it on "
    "these tasks, and on stories it has ALiBi, Monarch matrices and an induction head. One seed."
)
WIDTH = 128
BLOCKS = {"layers": 2, "heads": 4, "mlp_width": 4 * WIDTH}
OURS, PRETRAINED = "Ours", "Pretrained Pythia"
BODIES: dict[str, dict[str, Any]] = {
    OURS: BLOCKS,
    "GPT-2": BLOCKS | {"architecture": "hf-gpt2"},
    "Llama": BLOCKS | {"architecture": "hf-llama"},
    "Mamba": {"layers": 2, "architecture": "hf-mamba", "body_options": ("state_size=4",)},
    "Mixtral": BLOCKS | {"architecture": "hf-mixtral", "body_options": ("num_local_experts=4",)},
    PRETRAINED: {"body_from": "EleutherAI/pythia-14m"},
}
SETTINGS: dict[str, dict[str, Any]] = {
    "modular": {"modulus": 59, "batch_size": 128, "steps": 500},
    "needle": {"markers": 8, "values": 32, "steps": 400},
    "dyck": {"pairs": 10, "steps": 400},
    "stories": {"context": 64, "vocab_size": 640, "batch_size": 16, "steps": 200},
}
LABELS = {task: optimizer.LABELS[task] for task in SETTINGS}
# Each trial's factors on the learning rates and on the initialisation scale.
TRIALS = {
    "centre": (1, 1),
    "rate × ⅓": (1 / 3, 1),
    "rate × 3": (3, 1),
    "scale × ⅓": (1, 1 / 3),
    "scale × 3": (1, 3),
}


def make_jobs(scale: Scale) -> Jobs:
    """Return the same jobs at either scale, since no paper has settings for them."""
    for task, settings in SETTINGS.items():
        settings = settings | {"width": WIDTH, "eval_every": settings["steps"]}
        if task == "stories":
            base = scale.story_job(body="random", **settings)
        else:
            base = Scale().task_job(task, **settings)
        for body in BODIES:
            for trial, factors in TRIALS.items():
                yield (task, body, trial), make_job(base, body, *factors)


def make_job(base: Job, body: str, learning_rate_factor: float, scale_factor: float) -> Job:
    config, overrides = base.config, dict(BODIES[body])
    learning_rate = learning_rate_factor * config.optimizer.unembedding_learning_rate
    overrides["learning_rate"] = float(f"{learning_rate:.2g}")
    if body in (OURS, PRETRAINED):  # a pretrained body has no scale, so its input's is varied
        scales = vars(config.model.scales)
        names = [name for name in scales if "embedding" not in name]
        names = names if body == OURS else ["embedding"]
        overrides["scales"] = tuple(f"{name}={scale_factor * scales[name]:.2g}" for name in names)
    else:
        std = f"initializer_range={scale_factor * WIDTH**-0.5:.2g}"
        overrides["body_options"] = (*overrides.get("body_options", ()), std)
    return Job(replace(base.options, **overrides))


def make_score_table(results: Results) -> Table:
    rows = [
        (body, *(format_metric(get_best_run(results, task, body)) for task in SETTINGS))
        for body in BODIES
    ]
    return make_table(("Frozen body", *LABELS.values()), rows)


def summarize_results(results: Results) -> str:
    tasks = [task for task in SETTINGS if task != "stories"]
    solved = [
        f"{body} ({sum(get_best_run(results, task, body).score >= SOLVED_SCORE for task in tasks)})"
        for body in BODIES
    ]
    bits = [get_metric(get_best_run(results, "stories", body)) for body in BODIES]
    return (
        "Does it matter which architecture is frozen? Of three small tasks, the number solved to "
        f"at least 99% is: {join_words(solved)}. On stories they range from {min(bits):.3f} to "
        f"{max(bits):.3f} bits per byte."
    )


def make_claims(results: Results) -> Iterator[Claim]:
    table = make_score_table(results)
    sizes = (
        f"{get_best_run(results, task, OURS).num_test_problems:,}" for task in list(SETTINGS)[:3]
    )
    yield Claim(
        title="How do other frozen architectures compare with ours?",
        columns=table.columns,
        rows=table.rows,
        differences=f"The tasks have {join_words(list(sizes))} test problems. The runs take 200 to "
        "500 steps, so a body that fails may succeed with more, and with one seed a small "
        "difference means nothing.",
    )
    yield Claim(
        title="Which learning rates and scale did each architecture choose?",
        columns=table.columns,
        rows=[
            (body, *(get_best_trial(results, task, body) for task in SETTINGS)) for body in BODIES
        ],
        differences="Each tries a centre, and then a third and three times its learning rates or "
        "its scale, and keeps the lowest training loss. The centre has our recipe's learning "
        "rates. Its scale is our recipe's gains, a standard deviation of 0.088 for the other "
        "random bodies, and our recipe's embedding scale for Pythia. Unless the centre won, a "
        "better setting may lie further out.",
    )


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 7)
    for task, axes in zip(SETTINGS, figure.subplots(2, 2).flat, strict=True):
        series = {
            "random": {body: get_metric(get_best_run(results, task, body)) for body in BODIES}
        }
        ylabel = "bits per byte" if task == "stories" else plots.EXACT_MATCH
        plots.plot_bars(axes, series, "frozen body", ylabel, LABELS[task])
