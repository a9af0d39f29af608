"""How a model composes functions: attention selects them, and the MLP applies them."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from statistics import median

from randombody.experiments import plots
from randombody.experiments.claims import Claim, Condition, Precondition, join_words, require_gap
from randombody.experiments.composition_claims import COMPOSES_SCORE
from randombody.experiments.jobs import SEEDS, Jobs, Key, Scale
from randombody.experiments.measurements import ATTENTION, CONSTRUCTION, PROBES
from randombody.experiments.records import Result, Results

TITLE = "How composition works inside"
ABOUT = (
    "We look inside step-by-step models on new compositions, giving them the true answer so far. "
    "Each answer digit depends on one function token and one earlier digit, and we measure the "
    "attention paid to those on 100 problems. Read-out accuracy is the token accuracy, on 300 "
    "problems, when the final norm and the unembedding are applied after an earlier block (the "
    "logit lens). Like the paper's claims, the verdicts concern the fully trained model, which has "
    "three seeds. The charts show the first."
)
DIFFERENCES = "4 layers of width 64, not 12 of 120."
ATTENTION_TARGETS = {"function": "The function to apply", "digit": "The digit to apply it to"}


def make_jobs(scale: Scale) -> Jobs:
    job = partial(scale.task_job, "composition")
    for seed in SEEDS:
        measurements = (PROBES, ATTENTION) if seed else (PROBES, ATTENTION, CONSTRUCTION)
        yield ("trained", seed), job("trained", *measurements, layers=scale.pick(4, 12), seed=seed)
    yield ("random", 0), job("random", PROBES, ATTENTION)


def get_readout_accuracy(run: Result) -> dict[str, float]:
    """Return the accuracy after each stage, by names such as "attention 1" and "MLP 1"."""
    return {stage: measured["accuracy"] for stage, measured in run.studies[PROBES].items()}


def get_accuracy_gains(run: Result) -> dict[str, float]:
    accuracy = get_readout_accuracy(run)
    return {stage: accuracy[stage] - accuracy[before] for before, stage in pairwise(accuracy)}


def find_peak_stage(run: Result) -> str:
    gains = get_accuracy_gains(run)
    return max(gains, key=lambda stage: gains[stage])


def get_peak_attention(run: Result) -> dict[str, float]:
    """Return the highest mean attention weight that any head gives to each target."""
    attention = run.studies[ATTENTION]
    return {label: max(attention[target]) for target, label in ATTENTION_TARGETS.items()}


def get_largest_gains(runs: list[Result], stages: list[str]) -> list[float]:
    """Return each run's largest rise in read-out accuracy after any of these stages."""
    return [max(get_accuracy_gains(run)[stage] for stage in stages) for run in runs]


def collect_attention(runs: list[Result]) -> dict[str, list[float]]:
    labels = ATTENTION_TARGETS.values()
    return {label: [get_peak_attention(run)[label] for run in runs] for label in labels}


def summarize_results(results: Results) -> str:
    runs = results.runs("trained")
    function, digit = map(median, collect_attention(runs).values())
    stages = join_words([find_peak_stage(run) for run in runs])
    return (
        "This asks whether attention fetches the right inputs, and an MLP then applies the "
        f"function. In a fully trained model, the best head for each job gives {function:.0%} of "
        f"its attention to the function to apply next, and {digit:.0%} to the digit that it "
        f"applies to, among dozens of tokens. Of {runs[0].settings['layers']} layers, the answer "
        f"becomes readable mostly after {stages}, over three seeds."
    )


def make_claims(results: Results) -> Iterator[Claim]:
    runs, run, random = results.runs("trained"), results["trained", 0], results["random", 0]
    stages, constructed = list(get_accuracy_gains(run)), run.studies[CONSTRUCTION]
    attention = collect_attention(runs)
    least_attention = min(map(median, attention.values()))
    worst_score = min(each.score for each in runs)
    composes = Precondition("the model scores at least 95%", worst_score >= COMPOSES_SCORE)

    def make_gain_claim(title: str, paper: str, stage_groups: dict[str, list[str]]) -> Claim:
        """Claim that the first of the two `stage_groups` has the larger gain."""
        gains = {label: get_largest_gains(runs, each) for label, each in stage_groups.items()}
        (claimed, claimed_gains), (other, other_gains) = gains.items()
        is_larger = median(claimed_gains) > median(other_gains)
        preconditions = [composes, require_gap(claimed_gains, other_gains)]
        return Claim(
            title=f"When composing, read-out accuracy rises most {title}",
            paper=paper,
            charts=(0,),
            columns=("Where", "Largest rise in read-out accuracy"),
            rows=[(label[0].upper() + label[1:], seeds) for label, seeds in gains.items()],
            confirmed_by=Condition(f"the largest rise is {claimed}", is_larger, preconditions),
            contradicted_by=Condition(f"it is {other}", not is_larger, preconditions),
        )

    yield Claim(
        title="When composing, attention selects one function token and one input digit",
        paper="The paper reports one of each.",
        charts=(2,),
        columns=("Token", "Attention from the best head"),
        rows=list(attention.items()),
        confirmed_by=Condition("both get at least 40%", least_attention >= 0.4, [composes]),
        contradicted_by=Condition("either gets less", least_attention < 0.4, [composes]),
    )
    by_block = {"after an MLP": stages[1::2], "after attention": stages[::2]}
    yield make_gain_claim("after an MLP", "The paper reports a jump after an MLP.", by_block)
    half = len(stages) // 2
    by_half = {"in the second half": stages[half:], "in the first half": stages[:half]}
    yield make_gain_claim("in the later layers", "The paper reports a jump there.", by_half)
    yield Claim(
        title="Does a random body compose in the same way as a fully trained model?",
        columns=(
            "Model",
            *(f"Attention to {label.lower()}" for label in ATTENTION_TARGETS.values()),
            "Read-out accuracy rises most after",
        ),
        rows=[
            (label, *get_peak_attention(each).values(), find_peak_stage(each))
            for label, each in (("Random body", random), ("Fully trained", run))
        ],
        differences="The random body has 2 layers of width 256.",
    )
    yield Claim(
        title="Can a transformer be constructed to compose, without training?",
        paper="The paper has such a construction, but it was not available to us.",
        columns=("Model", "Exact match", "Test problems"),
        rows=[("Constructed", constructed["exact_match"], constructed["examples"])],
        differences="Ours has one layer, in which two heads select and the MLP applies. It is "
        "tested on every in-order composition, with one random string each.",
    )


def list_chart_keys(results: Results) -> list[list[Key]]:
    return [[("trained", 0)], [("random", 0)]] * 2


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 8)
    panels = figure.subplots(2, 2)
    for (upper, lower), body in zip(panels.T, ("trained", "random"), strict=True):
        run = results[body, 0]
        series = {body: get_readout_accuracy(run)}
        plots.plot_lines(upper, series, "read out after", "token accuracy (%)", body)
        upper.tick_params("x", rotation=90)
        attention = run.studies[ATTENTION]
        image = lower.imshow(
            attention["map"], cmap=plots.make_colour_map(body), vmin=0, aspect="auto"
        )
        figure.colorbar(image, label="mean attention")
        lower.set(
            xlabel="position attended to (0 to 4 are the functions)",
            ylabel="answer digit being generated",
            title=f"{body}: layer {attention['layer']}, all heads",
        )
