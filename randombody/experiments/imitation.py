"""How wide a teacher a random body can imitate."""

from collections.abc import Iterator
from itertools import product
from statistics import median

from randombody.experiments import plots
from randombody.experiments.claims import (
    Claim,
    Condition,
    Precondition,
    require_control,
    require_gap,
)
from randombody.experiments.jobs import BODIES, SEEDS, Jobs, Scale
from randombody.experiments.measurements import CONSTANT_PREDICTOR_KL
from randombody.experiments.records import Results
from randombody.experiments.stories import format_losses, group_by_width

TITLE = "Imitating a small transformer"
ABOUT = (
    "A student model learns to match the output distribution of a teacher, a fixed random "
    "transformer with three layers. The error is the KL divergence from the teacher, in nats, on "
    "500 new strings. The two teachers that the claim compares have three seeds of each student."
)
NARROW, WIDE = 12, 32
# Long enough for the fully trained control to imitate the wide teacher, on another seed.
LAPTOP_SETTINGS = {"steps": 4000}


def make_jobs(scale: Scale) -> Jobs:
    for body, width in product(BODIES, scale.pick((12, 32, 64), (4, 8, 12, 16, 32, 64, 128))):
        for seed in SEEDS if width in (NARROW, WIDE) else SEEDS[:1]:
            settings = {"teacher_width": width, "seed": seed} | scale.pick(LAPTOP_SETTINGS, {})
            job = scale.task_job("imitation", body, CONSTANT_PREDICTOR_KL, **settings)
            yield (body, width, seed), job


def get_median_kl(results: Results, body: str) -> dict[int, float]:
    return {width: median(seeds) for width, seeds in group_by_width(results, body, "kl").items()}


def get_constant_kl(results: Results) -> dict[int, float]:
    return {width: run.studies[CONSTANT_PREDICTOR_KL] for (_, width, _), run in results.items()}


def summarize_results(results: Results) -> str:
    random, trained = (get_median_kl(results, body) for body in BODIES)
    return (
        "A student model learns to copy the predictions of a teacher transformer. Its error (the "
        "KL divergence, where 0 is a perfect copy) shows how complex a function it can take on. "
        f"A random body's error goes from {random[NARROW]:.3f} with a teacher of width 12 to "
        f"{random[WIDE]:.3f} with one of width 32. A fully trained student's goes from "
        f"{trained[NARROW]:.3f} to {trained[WIDE]:.3f}, so only the difference is due to freezing."
    )


def make_claims(results: Results) -> Iterator[Claim]:
    random, trained = (group_by_width(results, body, "kl") for body in BODIES)
    constant, doubled = get_constant_kl(results), [2 * kl for kl in random[NARROW]]
    doubles, is_clear = median(random[WIDE]) > median(doubled), require_gap(random[WIDE], doubled)
    learns = all(median(random[width]) < constant[width] / 2 for width in (NARROW, WIDE))
    control = require_control(
        "a fully trained control has under half as much there",
        results["random", WIDE, 0],
        results["trained", WIDE, 0],
        median(trained[WIDE]) < median(random[WIDE]) / 2,
    )
    yield Claim(
        title="A random body imitates a teacher of width 32 far worse than one of width 12",
        paper="The paper reports a sharp rise in KL divergence between those widths.",
        columns=(
            "Teacher's width",
            "KL, random body",
            "KL, fully trained",
            "KL, ignoring the input",
        ),
        rows=[
            (width, *map(format_losses, (random[width], trained[width], [constant[width]])))
            for width in random
        ],
        differences=f"Students of width 128, trained on "
        f"{results['random', WIDE, 0].num_train_examples:,} strings. That is four times our first "
        "budget, at which the control fell short. The paper's student is not known to us.",
        confirmed_by=Condition(
            "the random body's KL is more than twice as high at width 32",
            doubles,
            [*control, is_clear, require_gap(random[WIDE], trained[WIDE])],
        ),
        contradicted_by=Condition(
            "it is not",
            not doubles,
            [Precondition("it is under half that of ignoring the input", learns), is_clear],
        ),
    )


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 4.5)
    series = {f"{body} student": get_median_kl(results, body) for body in BODIES}
    series["ignoring the input"] = get_constant_kl(results)
    ylabel = "KL from the teacher (nats)"
    plots.plot_lines(figure.subplots(), series, "width of the teacher", ylabel)
