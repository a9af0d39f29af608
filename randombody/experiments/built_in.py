"""Split a frozen story model's gain over the paper's into initialisation and built-in parts."""

from collections.abc import Iterator
from statistics import median

from randombody.experiments import optimizer, plots
from randombody.experiments.claims import Claim, exceeds_spread
from randombody.experiments.jobs import SEEDS, Job, Jobs, Key, Scale
from randombody.experiments.optimizer import (
    LARGE_COST_BITS,
    LEARNING_RATE_FACTORS,
    SMALL_COST_BITS,
)
from randombody.experiments.records import Results
from randombody.experiments.stories import (
    format_bits,
    format_losses,
    get_bigram_bits,
    get_bits_per_byte,
)
from randombody.experiments.tables import Row

TITLE = "Built-in parts"
ABOUT = (
    "Three frozen bodies learn stories with the same shape, tokenizer, batches, softmax, optimiser "
    "(SOAP), schedule and weight decay. The paper's has GPT-2's initialisation. The plain body has "
    "orthogonal matrices and tuned scales. The tuned body also has built-in parts: ALiBi in place "
    "of learned positions, Monarch matrices and an induction head that is wired by hand."
)
RECIPE_LABELS = {"paper": "Paper's body", "plain": "Plain body", "tuned": "Tuned body"}
# The recipes before and after each change.
CHANGES = {"Initialisation": ("paper", "plain"), "Built-in parts": ("plain", "tuned")}
SETTINGS = optimizer.SETTINGS["stories"]
LONG_STEPS = 4 * SETTINGS["steps"]
DOMINANT_SHARE = 2 / 3  # of the total gain
SEARCH_SEED = SEEDS[0]
# The learning rate factor with the lowest training loss at SEARCH_SEED. The other seeds reuse it.
CHOSEN_FACTORS = {"paper": "1", "plain": "1", "tuned": "3"}


def make_jobs(scale: Scale) -> Jobs:
    """Return the same jobs at either scale. `optimizer` shares six of the search's runs."""
    for recipe, chosen_factor in CHOSEN_FACTORS.items():
        for factor in LEARNING_RATE_FACTORS:
            yield ("search", recipe, factor), make_job(scale, recipe, factor, SEARCH_SEED)
        for seed in SEEDS:
            yield (recipe, seed), make_job(scale, recipe, chosen_factor, seed)
            yield ("long", recipe, seed), make_job(scale, recipe, chosen_factor, seed, LONG_STEPS)


def make_job(
    scale: Scale, recipe: str, factor: str, seed: int, steps: int = SETTINGS["steps"]
) -> Job:
    # The paper's learning rates are for AdamW and far longer runs, so it starts from `tuned`'s.
    base_recipe = "tuned" if recipe == "paper" else recipe
    base = scale.story_job(
        body="random", recipe=base_recipe, seed=seed, **SETTINGS | {"steps": steps}
    )
    return optimizer.make_job(base, recipe, "soap", LEARNING_RATE_FACTORS[factor])


def get_long_results(results: Results) -> Results:
    """Return the runs of `LONG_STEPS`, under the keys that the short ones have."""
    return Results({key[1:]: run for key, run in results.items() if key[0] == "long"})


def list_bits(results: Results, recipe: str) -> list[float]:
    """Return each seed's bits per byte."""
    return list(get_bits_per_byte(results, recipe).values())


def compute_gain(results: Results, before: str, after: str) -> float:
    """Return the decrease in median bits per byte from recipe `before` to recipe `after`."""
    return median(list_bits(results, before)) - median(list_bits(results, after))


def judge_gain(results: Results, before: str, after: str) -> str:
    """Return whether changing the recipe from `before` to `after` lowers the loss."""
    gain = compute_gain(results, before, after)
    is_resolved = exceeds_spread(list_bits(results, before), list_bits(results, after))
    if gain >= LARGE_COST_BITS and is_resolved:
        return "yes"
    return "no" if gain < SMALL_COST_BITS else "not decided"


def judge_share(results: Results, before: str, after: str) -> str:
    """Return whether that change accounts for at least DOMINANT_SHARE of the total gain."""
    if judge_gain(results, "paper", "tuned") != "yes":
        return "not decided"
    share = compute_gain(results, before, after) / compute_gain(results, "paper", "tuned")
    return "yes" if share >= DOMINANT_SHARE else "no"


def get_bigram_baseline(results: Results) -> float:
    return get_bigram_bits(results["tuned", SEARCH_SEED])


def summarize_results(results: Results) -> str:
    long_results = get_long_results(results)
    paper, plain, tuned = (median(list_bits(long_results, recipe)) for recipe in RECIPE_LABELS)
    return (
        f"After {LONG_STEPS:,} steps on stories, the paper's frozen body reaches {paper:.3f} bits "
        "per byte, a "
        f"plain body with a tuned initialisation {plain:.3f}, and our tuned body {tuned:.3f}. The "
        f"initialisation thus gains {paper - plain:.2f}, and the built-in parts "
        f"{plain - tuned:.2f}. Counting pairs of tokens gives {get_bigram_baseline(results):.3f}."
    )


def make_claims(results: Results) -> Iterator[Claim]:
    gains: list[Row] = [
        (
            name,
            steps,
            *(format_losses(list_bits(runs, recipe)) for recipe in recipes),
            f"{compute_gain(runs, *recipes):.3f}",
            judge_gain(runs, *recipes),
            judge_share(runs, *recipes),
        )
        for steps, runs in ((SETTINGS["steps"], results), (LONG_STEPS, get_long_results(results)))
        for name, recipes in CHANGES.items()
    ]
    yield Claim(
        title="How much of a story model's gain is the initialisation, and how much is built in?",
        charts=(0,),
        columns=("Change", "Steps", "Before", "After", "Gain", "Helps", "Gives most of the gain"),
        rows=gains,
        differences="Bits per byte, over three seeds. A change helps if it gains at least "
        f"{LARGE_COST_BITS} and more than the spread over seeds, and does not if it gains under "
        f"{SMALL_COST_BITS}. It gives most of the gain if it gives two thirds of the total. The "
        "rule was fixed before the plain body's runs, when the other two bodies' scores with seed "
        "0 were known. We added the longer runs after seeing the short ones, with the same rule "
        f"and learning rates. Each run has width {SETTINGS['width']} and a vocabulary of "
        f"{SETTINGS['vocab_size']} tokens. The built-in parts were "
        "designed. The plain and tuned bodies' scales were tuned separately, with a larger "
        "vocabulary, and the paper's were not. Not tested: still longer runs, in which learned "
        "positions may catch up; wider bodies, for which GPT-2's initialisation has larger gains; "
        "and the built-in parts on the paper's initialisation, which could split the gain "
        f"differently. Counting pairs of tokens gives {get_bigram_baseline(results):.3f}. A body "
        "that does not beat that has made little use of its context, so its initialisation is "
        "weakly tested.",
    )
    trials: list[Row] = [
        (
            label,
            *map(format_bits, results.runs("search", recipe)),
            optimizer.get_best_trial(results, "search", recipe),
            CHOSEN_FACTORS[recipe],
        )
        for recipe, label in RECIPE_LABELS.items()
    ]
    yield Claim(
        title="How does each story body's loss depend on its learning rates?",
        charts=(1,),
        columns=(
            "Body",
            *(f"Rates × {key}" for key in LEARNING_RATE_FACTORS),
            "Lowest training loss",
            "Used for all seeds",
        ),
        rows=trials,
        differences="Bits per byte, with seed 0. Each body keeps the factor with the lowest "
        "training loss over its last tenth. The factor multiplies the recipe's rates. The paper's "
        "body uses the tuned recipe's, with the embeddings' rate lowered in proportion to their "
        "smaller initial scale. Where ⅓ or 3 was chosen, a better rate may lie outside the range.",
    )


def list_chart_keys(results: Results) -> list[list[Key]]:
    return [[("long",)], [("search",)]]


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 4.5)
    left, right = figure.subplots(1, 2)
    runs = get_long_results(results)
    bits = {label: median(list_bits(runs, recipe)) for recipe, label in RECIPE_LABELS.items()}
    bars = {"bigram": {"Bigram": get_bigram_baseline(results)}, "random body": bits}
    plots.plot_bars(left, bars, "model", "bits per byte", f"After {LONG_STEPS:,} steps")
    lines = {
        label: get_bits_per_byte(results, "search", recipe)
        for recipe, label in RECIPE_LABELS.items()
    }
    plots.plot_lines(right, lines, "learning rate factor", "bits per byte", "With seed 0")
