"""Language modelling: the effect of width and depth, and of each part of our recipes."""

from collections.abc import Iterator
from itertools import pairwise, product
from statistics import median
from typing import Any

from lm.model.table_specs import TABLES
from randombody.experiments import plots
from randombody.experiments.claims import (
    Claim,
    Condition,
    Precondition,
    exceeds_spread,
    require_control,
    require_gap,
)
from randombody.experiments.jobs import BODIES, SEEDS, Jobs, Key, Scale
from randombody.experiments.records import Result, Results
from randombody.experiments.tables import format_seeds

TITLE = "Stories"
ABOUT = (
    "Random and fully trained bodies of equal shape learn from the same short children's stories. "
    "A random body trains only its embedding matrices, but has designed parts, such as ALiBi and "
    "an induction head. Shorter runs then remove each part in turn, and add lookup tables."
)
FULL_RECIPE = "tuned recipe"
TABLE_VARIANTS: dict[str, dict[str, Any]] = {
    "with all lookup tables": {"recipe": "tables"},
    **{
        f"all but the {name.replace('-', ' ')}": {"recipe": "tables", "without": (name,)}
        for name in TABLES
    },
}
OTHER_VARIANTS: dict[str, dict[str, Any]] = {
    "with invented names": {"name_swap": 0.8},
    "no recency gap": {"without": ("gap",)},
    "no attention sink": {"without": ("sink",)},
    "one-token match": {"without": ("bigram",)},
    "no induction head": {"without": ("copying-head",)},
    "dense matrices": {"without": ("monarch",)},
    "queries and keys zeroed": {"without": ("query-key",)},
    "no ALiBi": {"without": ("alibi",)},
    "paper's recipe": {"recipe": "paper"},
    "no body": {"without": ("body",), "layers": None},
}
VARIANTS: dict[str, dict[str, Any]] = {FULL_RECIPE: {}} | TABLE_VARIANTS | OTHER_VARIANTS
LAPTOP_SETTINGS: dict[str, Any] = {
    "recipe": "tuned",
    "layers": 2,
    "heads": 4,
    "context": 256,
    "batch_size": 8,
    "vocab_size": 4096,
    "steps": 300,
    "eval_every": 100,
}
PAPER_SETTINGS: dict[str, Any] = {
    "recipe": "paper",
    "max_documents": 0,
    "heads": 8,
    "context": 512,
    "batch_size": 20,
    "vocab_size": 10_000,
    "steps": 230_000,  # about five epochs, if TinyStories has 470 million tokens
}
# Long enough for the curves of random and trained bodies to diverge.
SEEDED_SETTINGS = LAPTOP_SETTINGS | {"steps": 600, "eval_every": 200}
DEEP = 4  # layers, against the usual two


def make_jobs(scale: Scale) -> Jobs:
    seeded, main_width = scale.pick(SEEDED_SETTINGS, PAPER_SETTINGS), scale.pick(128, 512)
    widths = scale.pick((64, 128, 256), (64, 128, 256, 512))
    for body, width, seed in product(BODIES, widths, SEEDS):
        yield (body, width, seed), scale.story_job(body=body, width=width, seed=seed, **seeded)
    for seed in SEEDS:
        deep = seeded | {"layers": DEEP}
        yield ("deep", seed), scale.story_job(body="random", width=main_width, seed=seed, **deep)
    for name, overrides in VARIANTS.items():
        settings = scale.pick(LAPTOP_SETTINGS, PAPER_SETTINGS) | {"recipe": "tuned"} | overrides
        yield ("variant", name), scale.story_job(body="random", width=main_width, **settings)


def get_bits_per_byte(results: Results, *prefix: Any) -> dict[Any, float]:
    return {last: run.validation["bits_per_byte"] for last, run in results.group(*prefix).items()}


def get_bigram_bits(run: Result) -> float:
    bits_per_nat = run.validation["bits_per_byte"] / run.validation["loss"]
    return float(bits_per_nat * run.data["reference_losses"]["bigram"])


def group_by_width(
    results: Results, body: str, metric: str = "bits_per_byte"
) -> dict[int, list[float]]:
    """Return each width's validation `metric`, over the seeds."""
    widths = dict.fromkeys(key[1] for key in results if key[0] == body)
    return {size: [run.validation[metric] for run in results.runs(body, size)] for size in widths}


def format_bits(run: Result) -> str:
    return f"{run.validation['bits_per_byte']:.3f}"


def format_losses(seeds: list[float]) -> str:
    return format_seeds(seeds, "{:.3f}".format)


def summarize_results(results: Results) -> str:
    random, trained = (group_by_width(results, body) for body in BODIES)
    bigram, width = get_bigram_bits(results["variant", FULL_RECIPE]), max(trained)
    return (
        "These are much smaller models, in shorter runs, than the shipped story models. "
        f"As a language model of width {width}, a random body reaches {median(random[width]):.3f} "
        "bits per byte of validation text (lower is better). A fully trained model reaches "
        f"{median(trained[width]):.3f}, and counting pairs of tokens {bigram:.3f}."
    )


def make_claims(results: Results) -> Iterator[Claim]:
    random, trained = (group_by_width(results, body) for body in BODIES)
    bigram, width = get_bigram_bits(results["variant", FULL_RECIPE]), max(trained)
    random_run, trained_run, deep_run = (
        results.median_run(*key, metric="loss")
        for key in (("random", width), ("trained", width), ("deep",))
    )
    deep, shallow = list(get_bits_per_byte(results, "deep").values()), random[deep_run.width]
    counts = random_run.data["counts"]
    differences = (
        f"The tuned recipe, for 1.2 million tokens of {counts['train']:,} stories, not five epochs "
        f"of 2 million, and scored on {counts['validation']:,} others. The vocabulary has 4,096 "
        "tokens, not 10,000, so our losses cannot be compared with the paper's. Three seeds."
    )
    widenings = [(random[narrow], random[wide]) for narrow, wide in pairwise(random)]
    rises = any(exceeds_spread(wide, narrow) for narrow, wide in widenings)
    random_learns, trained_learns = (median(bits[width]) < bigram for bits in (random, trained))
    fit = Precondition("both beat the bigram", trained_learns and random_learns)
    depth_differs = [require_gap(deep, shallow)]
    yield Claim(
        title="A random body models stories, and does so better as it widens",
        paper="The paper reports a loss of 2.64 nats per token at width 512.",
        charts=(0,),
        columns=("Width", "Bits per byte, random body", "Bits per byte, bigram"),
        rows=[(size, format_losses(random[size]), f"{bigram:.3f}") for size in random],
        differences=differences,
        confirmed_by=Condition(
            "the loss falls at each greater width, and ends below the bigram's",
            all(median(wide) < median(narrow) for narrow, wide in widenings) and random_learns,
            [require_gap(*pair) for pair in widenings],
        ),
        contradicted_by=Condition(
            "it rises at any by more than that spread, or ends above the bigram's",
            rises or not random_learns,
            require_control(
                "a fully trained control beats the bigram", random_run, trained_run, trained_learns
            ),
        ),
    )
    yield Claim(
        title="On stories, a random body stays behind a fully trained model",
        paper="The paper reports losses of 2.64 against 1.35 nats per token.",
        charts=(0,),
        columns=("Width", "Bits per byte, random body", "Bits per byte, fully trained"),
        rows=[(size, format_losses(random[size]), format_losses(trained[size])) for size in random],
        differences=differences,
        confirmed_by=Condition(
            "the random body's loss is higher at every width",
            all(median(random[size]) > median(trained[size]) for size in trained),
            [fit, *(require_gap(random[size], trained[size]) for size in trained)],
        ),
        contradicted_by=Condition(
            "it is lower at any width by more than that spread",
            any(
                exceeds_spread(trained[size], random[size]) and median(trained[size]) < bigram
                for size in trained
            ),
            [fit],
        ),
    )
    yield Claim(
        title="On stories, two random layers beat four",
        paper="The paper's random models did better with two layers than with four.",
        charts=(3,),
        columns=("Layers", "Bits per byte"),
        rows=[(2, format_losses(shallow)), (DEEP, format_losses(deep))],
        differences=f"{differences} Width {deep_run.width}, with the initialisation scales and "
        "learning rates that were tuned for two layers.",
        confirmed_by=Condition(
            "the loss is higher with four layers",
            median(deep) > median(shallow),
            [Precondition("two layers beat the bigram", median(shallow) < bigram), *depth_differs],
        ),
        contradicted_by=Condition("it is lower", median(deep) < median(shallow), depth_differs),
    )
    yield Claim(
        title="How much does each designed part of the story model contribute?",
        charts=(1, 2),
        columns=("Variant", "Bits per byte"),
        rows=[(name, format_bits(run)) for name, run in results.group("variant").items()],
        differences="Each row changes a random body of width 128, which trains on 0.6 million "
        "tokens with one seed. The tuned recipe has block-structured matrices, and an "
        "induction head that matches two tokens, skips the last 16 (the recency gap), and "
        "attends to nothing when nothing matches (the attention sink). Those details, and "
        "invented names, aim at names and loops, which the loss of such short runs hardly "
        "shows. Lookup tables are trained, so they go beyond the paper's rule; such runs see "
        "most of their rows only a few times. Only the paper's recipe has its own learning "
        "rates, which are the paper's and are too low for so short a run.",
    )


def list_chart_keys(results: Results) -> list[list[Key]]:
    width = results["variant", FULL_RECIPE].width
    return [
        [(body,) for body in BODIES],
        [("variant",)],
        [("variant",)],
        [("random", width), ("deep",)],
    ]


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 14)
    above, *below, last = figure.subplots(4)
    series = {
        body: {width: median(bits) for width, bits in group_by_width(results, body).items()}
        for body in BODIES
    }
    series["bigram"] = dict.fromkeys(
        series["random"], get_bigram_bits(results["variant", FULL_RECIPE])
    )
    plots.plot_lines(above, series, "width", "bits per byte", "Lower is better")
    bits, width = get_bits_per_byte(results, "variant"), results["variant", FULL_RECIPE].width
    groups = {"Adding lookup tables": TABLE_VARIANTS, "Other changes": OTHER_VARIANTS}
    for axes, (title, names) in zip(below, groups.items(), strict=True):
        variants = {"random body": {name: bits[name] for name in (FULL_RECIPE, *names)}}
        plots.plot_bars(axes, variants, "variant", "bits per byte", f"{title}, at width {width}")
        axes.tick_params("x", labelsize=8)
    depths = {
        2: group_by_width(results, "random")[width],
        DEEP: get_bits_per_byte(results, "deep").values(),
    }
    series = {"random": {layers: median(seeds) for layers, seeds in depths.items()}}
    plots.plot_lines(last, series, "layers", "bits per byte", f"By depth, at width {width}")
