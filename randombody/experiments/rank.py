"""Low-rank embeddings with a trained and a fixed basis: a test of subspace selection."""

from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import Any

from randombody.experiments import optimizer, plots
from randombody.experiments.claims import FAILED_SCORE, Claim, exceeds_spread
from randombody.experiments.jobs import SEEDS, Job, Jobs, Scale
from randombody.experiments.optimizer import LABELS, LARGE_COST_BITS, TASKS, get_metric
from randombody.experiments.records import Results
from randombody.experiments.stories import format_losses, get_bigram_bits
from randombody.experiments.tables import Row, format_seeds

TITLE = "Embedding rank"
ABOUT = (
    "Zhong and Andreas infer from explained variance that training steers a random body's input "
    "into a subspace in which the body computes the task. We test that by intervention. The token "
    "and position embeddings get a low rank and share one basis, which either trains or stays a "
    "random subspace. The body is frozen, and the unembedding keeps its full rank. The control has "
    "ordinary embeddings, of full rank. Three seeds; the charts show each median and range."
)
# Smaller than the optimiser experiment's story model, to keep the experiment short.
STORY_SETTINGS = {"width": 64, "context": 128, "vocab_size": 512, "batch_size": 8, "steps": 250}
SETTINGS: dict[str, dict[str, Any]] = optimizer.SETTINGS | {"stories": STORY_SETTINGS}
RANKS = (4, 10, 32)
TUNED_RANK, FULL_RANK = 10, "full"
BASES = {"trained": "trained basis", "fixed": "random, fixed basis"}
# The best of a search at TUNED_RANK, as a multiple of the recipe's embedding learning rate.
FIXED_BASIS_LEARNING_RATE_FACTORS: dict[str, float] = {"needle": 9, "stories": 9}
MIN_SCORE_GAP = 0.1
SELECTS, NO_EFFECT, UNDECIDED = "yes", "no", "not decided"


def make_jobs(scale: Scale) -> Jobs:
    """Return the same jobs at either scale, since no paper has settings for them."""
    for task, seed in product(SETTINGS, SEEDS):
        control = make_job(scale, task, seed=seed)
        yield (task, FULL_RANK, seed), control
        fixed: dict[str, Any] = {"train": control.config.model.trained_parts}
        if factor := FIXED_BASIS_LEARNING_RATE_FACTORS.get(task):
            learning_rate = factor * control.config.optimizer.embedding_learning_rate
            fixed["embedding_learning_rate"] = float(f"{learning_rate:.2g}")
        for rank in RANKS:
            shared = {"seed": seed, "embedding_rank": rank}
            yield (task, "trained", rank, seed), make_job(scale, task, **shared)
            yield (task, "fixed", rank, seed), make_job(scale, task, **shared, **fixed)


def make_job(scale: Scale, task: str, **overrides: Any) -> Job:
    """Return a run of a random body with `SETTINGS[task]`, evaluated only at its last step."""
    settings = SETTINGS[task] | {"eval_every": SETTINGS[task]["steps"]} | overrides
    if task == "stories":
        return scale.story_job(body="random", recipe="tuned", **settings)
    return Scale().task_job(task, **settings)


def get_metrics(results: Results, *prefix: Any) -> list[float]:
    """Return each seed's exact match for a task, or its bits per byte for stories."""
    return [get_metric(run) for run in results.runs(*prefix)]


def format_metrics(task: str, values: list[float]) -> str:
    return format_losses(values) if task == "stories" else format_seeds(values)


def get_story_bigram_bits(results: Results) -> float:
    return get_bigram_bits(results["stories", FULL_RANK, 0])


def has_valid_control(results: Results, task: str) -> bool:
    control = median(get_metrics(results, task, FULL_RANK))
    if task == "stories":
        return control < get_story_bigram_bits(results)
    return control >= FAILED_SCORE


def judge_selection(results: Results, task: str, rank: int) -> str:
    """Say whether training the basis makes the model succeed at `rank`."""
    trained, fixed = (get_metrics(results, task, basis, rank) for basis in BASES)
    if task == "stories":
        bigram_bits = get_story_bigram_bits(results)
        succeeds, fixed_succeeds = (median(bits) < bigram_bits for bits in (trained, fixed))
        larger, smaller, min_gap = fixed, trained, LARGE_COST_BITS
    else:
        succeeds, fixed_succeeds = (median(scores) >= FAILED_SCORE for scores in (trained, fixed))
        larger, smaller, min_gap = trained, fixed, MIN_SCORE_GAP
    if not has_valid_control(results, task):
        return UNDECIDED
    if median(larger) - median(smaller) < min_gap:
        return NO_EFFECT if fixed_succeeds else UNDECIDED
    return SELECTS if succeeds and exceeds_spread(larger, smaller) else UNDECIDED


def summarize_results(results: Results) -> str:
    selecting = [
        task
        for task in SETTINGS
        if any(judge_selection(results, task, rank) == SELECTS for rank in RANKS)
    ]
    addition, stories = (
        [format_metrics(task, get_metrics(results, task, basis, TUNED_RANK)) for basis in BASES]
        for task in ("addition", "stories")
    )
    failed_controls = [task for task in SETTINGS if not has_valid_control(results, task)]
    story_outcome = "and" if "stories" in selecting else "and not"
    return (
        f"With embeddings of rank {TUNED_RANK}, four-digit addition scores {addition[0]} if their "
        f"subspace trains, and {addition[1]} if it stays random. Stories reach {stories[0]} and "
        f"{stories[1]} bits per byte, against a bigram's {get_story_bigram_bits(results):.3f}. "
        "Our rule finds the trained subspace better at some rank on "
        f"{len(set(selecting) & set(TASKS))} of four small tasks, {story_outcome} on stories. It "
        f"leaves {len(failed_controls)} of the five undecided because the full-rank control fails."
    )


def make_claims(results: Results) -> Iterator[Claim]:
    rows: list[Row] = []
    for task, label in LABELS.items():
        control = format_metrics(task, get_metrics(results, task, FULL_RANK))
        for rank in RANKS:
            cells = (format_metrics(task, get_metrics(results, task, b, rank)) for b in BASES)
            rows.append((label, rank, *cells, control, judge_selection(results, task, rank)))
    yield Claim(
        title="Does a trained subspace beat a random one of the same rank?",
        columns=("Task", "Rank", "Trained basis", "Fixed basis", "Full rank", "Trained is better"),
        rows=rows,
        differences="The rule was fixed after tuning and before these runs. A model succeeds if "
        f"its median is at least {FAILED_SCORE:.0%}, or on stories beats a bigram, and the "
        "control must succeed. The answer is yes if the trained basis succeeds, and leads by "
        f"{100 * MIN_SCORE_GAP:.0f} points or {LARGE_COST_BITS} bits per byte, and by more than "
        "the spread over three seeds. It is no if the fixed basis succeeds and the lead is under "
        "that threshold. We tuned at rank 10, on the training loss of one other seed. The basis's "
        "learning rate is the default, the best of four values on the three tasks other than "
        "brackets, and the second best on stories. The fixed basis had three or four embedding "
        "learning rates for each of those, and took the highest, nine times the recipe's, on the "
        "needle and stories. The trained basis and the control keep the recipe's. The tasks' sizes "
        "and steps are the optimiser experiment's, chosen so that one seed just learns, so a "
        "failure may pass with more steps. A trained basis has more trained parameters than a "
        "fixed one of its rank. The tasks' default sizes and the paper's recipe are not tested.",
    )


def draw_charts(results: Results, figure: plots.Figure) -> None:
    for task, axes in zip(SETTINGS, plots.make_panels(figure, len(SETTINGS)), strict=True):
        series = {
            label: {str(rank): get_metrics(results, task, basis, rank) for rank in RANKS}
            for basis, label in BASES.items()
        }
        series["control"] = {FULL_RANK: get_metrics(results, task, FULL_RANK)}
        ylabel = "bits per byte" if task == "stories" else plots.EXACT_MATCH
        plots.plot_seed_ranges(axes, series, "embedding rank", ylabel, LABELS[task])
