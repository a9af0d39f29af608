"""The optimiser or the body? The tuned and the paper's body, each with SOAP and with AdamW."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from randombody.experiments import plots
from randombody.experiments.claims import (
    FAILED_SCORE,
    SOLVED_SCORE,
    Claim,
)
from randombody.experiments.jobs import Job, Jobs, Key, Scale
from randombody.experiments.records import Result, Results
from randombody.experiments.stories import format_bits, get_bigram_bits
from randombody.experiments.tables import Row
from randombody.wording import percent

TITLE = "The optimiser or the body?"
ABOUT = (
    "The tuned recipe differs from the paper's in both its body and its optimiser. We cross the "
    "two bodies with SOAP and AdamW, and freeze the body in all four cells. Within a task, the "
    "cells have the same width, depth, heads, MLP width, batches, steps, schedule, betas and "
    "weight decay. The body then means the initialisation: the scale of each matrix and of the "
    "embeddings, and orthogonal against Gaussian matrices. (The paper's body also uses the tanh "
    "approximation of GELU.) On stories, the tuned body adds ALiBi in place of a position "
    "embedding, Monarch matrices and the induction head, so there its gain is not the "
    "initialisation's alone; the experiment that follows separates the two. One seed."
)
BODY_LABELS = {"tuned": "Tuned body", "paper": "Paper's body"}
OPTIMIZER_LABELS = {"soap": "SOAP", "adamw": "AdamW"}
CELLS = {
    (body, optimizer): f"{BODY_LABELS[body]}, {OPTIMIZER_LABELS[optimizer]}"
    for body, optimizer in product(BODY_LABELS, OPTIMIZER_LABELS)
}
CONTROL, OTHER_BODY, OTHER_OPTIMIZER = ("tuned", "soap"), ("paper", "soap"), ("tuned", "adamw")
LEARNING_RATE_FACTORS = {"⅓": 1 / 3, "1": 1, "3": 3}
# Smaller than the tasks' defaults, so that sixty runs take minutes.
SETTINGS: dict[str, dict[str, Any]] = {
    "addition": {"digits": 4, "width": 160, "steps": 1200},
    "modular": {"modulus": 59, "width": 96, "batch_size": 128, "steps": 600},
    "needle": {"markers": 8, "values": 32, "width": 64, "steps": 600},
    "dyck": {"pairs": 10, "width": 64, "steps": 700},
    # The tuned recipe samples its softmax and the paper's does not. With this vocabulary, the
    # sample is always the whole of it.
    "stories": {"width": 128, "context": 256, "vocab_size": 640, "batch_size": 8, "steps": 250},
}
LABELS = {
    "addition": "Addition, 4 digits",
    "modular": "Addition modulo 59",
    "needle": "Needle, 8 pairs",
    "dyck": "Brackets, 10 pairs",
    "stories": "Stories (bits per byte)",
}
FULL_SIZE = "Ten-digit addition"
TASKS = [task for task in SETTINGS if task != "stories"]
LARGE_COST_BITS, SMALL_COST_BITS = 0.05, 0.01  # the thresholds for stories, in bits per byte


def make_jobs(scale: Scale) -> Jobs:
    """Return the same jobs at either scale, since no paper has settings for them."""
    for task, settings in SETTINGS.items():
        if task == "stories":
            tuned = scale.story_job(body="random", recipe="tuned", **settings)
        else:
            tuned = Scale().task_job(task, **settings)
        for (body, optimizer), (label, factor) in product(CELLS, LEARNING_RATE_FACTORS.items()):
            yield (task, body, optimizer, label), make_job(tuned, body, optimizer, factor)
    yield (FULL_SIZE, "soap"), Scale().task_job("addition")
    yield (FULL_SIZE, "adamw"), Scale().task_job("addition", optimizer="adamw")


def make_job(base: Job, body: str, optimizer: str, factor: float) -> Job:
    """Return a job with the shape and schedule of `base`, and its learning rates times `factor`."""
    config = base.config
    shared = {"batch_size": config.batch_size, "eval_every": config.steps}
    for name in ("layers", "heads", "mlp_width"):
        shared[name] = getattr(config.model, name)
    for name in (
        *("beta2", "weight_decay", "embedding_weight_decay"),
        *("warmup_steps", "schedule", "decay_fraction"),
    ):
        shared[name] = getattr(config.optimizer, name)
    overrides: dict[str, Any] = {"recipe": body, "optimizer": optimizer, **shared}
    options = replace(base.options, **overrides)
    scales = Job(options).config.model.scales
    if body == "paper":
        # The paper's recipe gives GPT-2's standard deviation only to an MLP four times as wide.
        options = replace(options, scales=(f"mlp_out={scales.attention_out:.4g}",))
    # Adam's steps do not shrink with the weights, so smaller embeddings need a lower learning rate.
    embedding_factor = factor * scales.embedding / config.model.scales.embedding
    embedding = embedding_factor * config.optimizer.embedding_learning_rate
    unembedding = factor * config.optimizer.unembedding_learning_rate
    return Job(
        replace(
            options,
            embedding_learning_rate=float(f"{embedding:.2g}"),
            unembedding_learning_rate=float(f"{unembedding:.2g}"),
        )
    )


def get_best_trial(results: Results, *prefix: str) -> str:
    """Return the key under `prefix` with the lowest training loss. The test set is not used."""
    runs = results.group(*prefix)
    return min(runs, key=lambda trial: runs[trial].train_loss or 0)


def get_best_run(results: Results, *prefix: str) -> Result:
    return results[*prefix, get_best_trial(results, *prefix)]


def get_metric(run: Result) -> float:
    """Return bits per byte for stories, and exact match for a task."""
    return run.score if "task" in run.settings else run.validation["bits_per_byte"]


def format_metric(run: Result) -> str:
    return percent(run.score) if "task" in run.settings else format_bits(run)


def judge_necessity(results: Results, task: str, cell_without: Key) -> str:
    """Say whether the control needs the part that `cell_without` replaces."""
    control, run = get_best_run(results, task, *CONTROL), get_best_run(results, task, *cell_without)
    if task == "stories":
        succeeds = get_metric(control) < get_bigram_bits(control)
        cost = get_metric(run) - get_metric(control)
        needed, not_needed = cost >= LARGE_COST_BITS, cost < SMALL_COST_BITS
    else:
        succeeds = control.score >= SOLVED_SCORE
        needed, not_needed = run.score < FAILED_SCORE, run.score >= SOLVED_SCORE
    if not succeeds or needed == not_needed:
        return "not decided"
    return "yes" if needed else "no"


def summarize_results(results: Results) -> str:
    cells = CONTROL, OTHER_OPTIMIZER, OTHER_BODY, ("paper", "adamw")
    solved = [
        sum(get_best_run(results, task, *cell).score >= SOLVED_SCORE for task in TASKS)
        for cell in cells
    ]
    bits = [format_metric(get_best_run(results, "stories", *cell)) for cell in cells]
    return (
        f"Of four small tasks, the tuned body solves {solved[0]} to at least 99% with SOAP and "
        f"{solved[1]} with AdamW. The paper's body, at the same size and budget, solves "
        f"{solved[2]} with SOAP and {solved[3]} with AdamW. On stories the four reach "
        f"{', '.join(bits[:3])} and {bits[3]} bits per byte, in that order. On ten-digit "
        f"addition at its default budget, the tuned body gets "
        f"{percent(results[FULL_SIZE, 'adamw'].score)} with AdamW."
    )


def describe_choice(results: Results, task: str, cell: Key) -> str:
    factor = get_best_trial(results, task, *cell)
    settings = results[task, *cell, factor].settings
    rates = (f"{settings[f'{part}_learning_rate']:g}" for part in ("embedding", "unembedding"))
    edge = {"⅓": " (lowest)", "1": "", "3": " (highest)"}[factor]
    return " and ".join(rates) + edge


def make_claims(results: Results) -> Iterator[Claim]:
    outcomes: list[Row] = []
    choices: list[Row] = []
    for task, label in LABELS.items():
        control = get_best_run(results, task, *CONTROL)
        scores = (format_metric(get_best_run(results, task, *cell)) for cell in CELLS)
        needs = (judge_necessity(results, task, cell) for cell in (OTHER_BODY, OTHER_OPTIMIZER))
        tested_on = int(control.validation.get("documents") or control.num_test_problems)
        outcomes.append((label, *scores, *needs, tested_on))
        rates = (describe_choice(results, task, cell) for cell in CELLS)
        choices.append((label, control.width, control.settings["steps"], *rates))
    yield Claim(
        title="Does the tuned recipe need its body, or its optimiser?",
        columns=("Task", *CELLS.values(), "Needs the body", "Needs SOAP", "Tested on"),
        rows=outcomes,
        differences="The rule was fixed before the runs. The control, the tuned body with "
        "SOAP, must reach 99%. A part is needed if replacing it alone gives under 90%, and not "
        "needed if that still gives 99%. On stories the control must beat a bigram, and a part "
        f"is needed if replacing it costs at least {LARGE_COST_BITS} bits per byte, and not "
        f"needed if it costs under {SMALL_COST_BITS}. The answers hold for these sizes and "
        "budgets, which are smaller than our defaults and were chosen so that the control "
        "just learns: a cell that fails may succeed with more steps, and with one seed an "
        "answer near a threshold is weak. The paper's models have a width of 1,024, at which "
        "GPT-2's initialisation has larger gains, and train for far longer. No story run uses "
        "invented names or lookup tables, and all compute the full softmax over a vocabulary "
        "of 640 tokens.",
    )
    yield Claim(
        title="Which learning rates did each body and optimiser choose?",
        columns=("Task", "Width", "Steps", *CELLS.values()),
        rows=choices,
        differences="Each cell gives the embeddings' rate and the unembedding's. It tries a "
        "centre, a third of it and three times it, and keeps the run with the lowest training "
        "loss over its last tenth. The centre is the tuned recipe's, which was tuned with "
        "SOAP. For the paper's body, the embeddings' rate is lowered in proportion to their "
        "smaller initial scale. Where the lowest or the highest won, a better rate may lie "
        "outside the range.",
    )
    yield Claim(
        title="Does addition need SOAP at its default size and budget?",
        columns=("Task", CELLS[CONTROL], CELLS[OTHER_OPTIMIZER]),
        rows=[(FULL_SIZE, *results.runs(FULL_SIZE))],
        differences="We added this after seeing the short runs. Both use the default recipe "
        "and its learning rates, with no search.",
    )


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 11)
    *panels, unused = figure.subplots(3, 2).flat
    unused.remove()
    for task, axes in zip(SETTINGS, panels, strict=True):
        series = {
            label: {factor: get_metric(run) for factor, run in results.group(task, *cell).items()}
            for cell, label in CELLS.items()
        }
        ylabel = "bits per byte" if task == "stories" else plots.EXACT_MATCH
        plots.plot_lines(axes, series, "learning rates, times the centre", ylabel, LABELS[task])
