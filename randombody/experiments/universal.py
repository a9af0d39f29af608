"""Liu, Andoni and Hsu: training only the embedding matrices of a fixed universal body."""

from collections.abc import Iterator
from typing import Any

from randombody.experiments import plots
from randombody.experiments.claims import (
    FAILED_SCORE,
    SOLVED_SCORE,
    Claim,
    Condition,
    Precondition,
    check_max,
    check_min,
    require_control,
)
from randombody.experiments.jobs import Jobs, Scale
from randombody.experiments.measurements import NUM_PROBLEMS, SCORE_BY_HOPS
from randombody.experiments.records import Result, Results
from randombody.experiments.tables import Row
from randombody.wording import percent

TITLE = "Fixed universal bodies"
ABOUT = (
    "A universal body is a fixed attention-only transformer that can simulate any target "
    "transformer of a given shape, when it is given suitable embeddings. The sparse one has "
    "weights of 0 and 1, and the random one Gaussian weights. We train only their embedding "
    "matrices, and the control is a fully trained model like the target. Each is run with "
    "attention alone, and with residual connections and LayerNorm. In the k-hop task, a hop goes "
    "from a letter to the one that followed its previous occurrence, and the label is the letter "
    "reached after k hops. One model learns 1 to 4 hops on strings of 24 letters, and its score is "
    "the share of labelled positions that are right. One seed."
)
PLAIN, RESIDUAL = "plain", "residual-norm"
WIRINGS = {PLAIN: "Attention alone", RESIDUAL: "With residual connections and LayerNorm"}
MODEL_OPTIONS: dict[str, dict[str, Any]] = {
    "sparse": {"architecture": "universal-sparse"},
    "random": {"architecture": "universal-random"},
    "trained": {"architecture": "attention-only", "body": "trained"},
}
MODEL_LABELS = {"sparse": "Sparse body", "random": "Random body", "trained": "Fully trained"}
FROZEN = ("sparse", "random")
# This shape needs the paper's widest embedding, 2,280. The paper's other settings are unknown.
PAPER_SETTINGS: dict[str, Any] = {"heads": 2, "layers": 4, "width": 30, "steps": 50_000}
# Of widths 8, 12, 16 and 24, these are the narrowest at which a fully trained model solves k-hop.
CURRICULUM: dict[str, Any] = {"width": 12, "steps": 2500, "curriculum": True}
KHOP_SETTINGS = {
    (PLAIN, "trained"): {"width": 24},
    (RESIDUAL, "trained"): CURRICULUM,
    (RESIDUAL, "random"): CURRICULUM,
}
DIFFERENCES = "The table gives our shapes. The paper's are not known to us."
WORST = "its score on the hardest number of hops"
SHAPE_COLUMNS = ("Layers", "Target's width", "Embedding width", "Training steps")
BRACKET_COLUMNS = ("Model", "Exact match", *SHAPE_COLUMNS)
HOP_COLUMNS = ("Model", *(f"{k}-hop ({NUM_PROBLEMS} problems)" for k in "1234"), *SHAPE_COLUMNS)


def make_jobs(scale: Scale) -> Jobs:
    for wiring in WIRINGS:
        for task, measurements in (("dyck", []), ("khop", [SCORE_BY_HOPS])):
            for model, options in MODEL_OPTIONS.items():
                laptop = KHOP_SETTINGS.get((wiring, model), {}) if task == "khop" else {}
                settings = options | scale.pick(laptop, PAPER_SETTINGS) | {"wiring": wiring}
                job = scale.task_job(task, "random", *measurements, recipe="tuned", **settings)
                yield (wiring, task, model), job


def get_hop_accuracy(run: Result) -> dict[str, float]:
    return {hops: scores["token_accuracy"] for hops, scores in run.studies[SCORE_BY_HOPS].items()}


def get_worst_score(run: Result) -> float:
    """Return the accuracy at the hardest number of hops, or the exact match on brackets."""
    return min(get_hop_accuracy(run).values()) if SCORE_BY_HOPS in run.studies else run.score


def require_controls(results: Results, wiring: str, task: str, model: str) -> list[Precondition]:
    """Require a control no larger than the target, which is all that universality covers."""
    run, control = results[wiring, task, model], results[wiring, task, "trained"]
    is_no_larger = all(control.settings[key] <= run.settings[key] for key in ("layers", "width"))
    text = "a fully trained control, no larger than the target, scores 99%"
    return require_control(
        text, run, control, is_no_larger and get_worst_score(control) >= SOLVED_SCORE
    )


def summarize_results(results: Results) -> str:
    def format_score(wiring: str, task: str, model: str) -> str:
        return percent(get_worst_score(results[wiring, task, model]))

    return (
        "A universal body is a fixed one that can copy any small attention-only transformer, given "
        "the right embedding. Here that embedding is learned by training, not calculated, so it "
        f"can fall short. On {results[PLAIN, 'dyck', 'sparse'].num_test_problems:,} strings of "
        f"brackets, the sparse body (made of zeros and ones) scores "
        f"{format_score(PLAIN, 'dyck', 'sparse')} and the random one "
        f"{format_score(PLAIN, 'dyck', 'random')}. Given residual connections and LayerNorm, "
        f"they score {format_score(RESIDUAL, 'dyck', 'sparse')} and "
        f"{format_score(RESIDUAL, 'dyck', 'random')}. With those, on chains of up to four look-ups "
        f"in {NUM_PROBLEMS} strings, they get at least {format_score(RESIDUAL, 'khop', 'sparse')} "
        f"and {format_score(RESIDUAL, 'khop', 'random')} of positions right."
    )


def make_rows(results: Results, wiring: str, task: str, *models: str) -> list[Row]:
    """Return a row for each model, with its scores and then its `SHAPE_COLUMNS`."""
    rows: list[Row] = []
    for model in models:
        run = results[wiring, task, model]
        scores = get_hop_accuracy(run).values() if task == "khop" else [run]
        shape = run.settings["layers"], run.settings["width"], run.width, run.settings["steps"]
        rows.append((MODEL_LABELS[model], *scores, *shape))
    return rows


def make_claims(results: Results) -> Iterator[Claim]:
    def require_all(wiring: str, task: str, *models: str) -> list[Precondition]:
        return [key for model in models for key in require_controls(results, wiring, task, model)]

    brackets = results.scores(PLAIN, "dyck")
    bracket_score = results[RESIDUAL, "dyck", "random"].score
    plain, residual = results.group(PLAIN, "khop"), results.group(RESIDUAL, "khop")
    best_plain = max(max(get_hop_accuracy(plain[model]).values()) for model in FROZEN)
    sparse, random = (get_worst_score(residual[model]) for model in FROZEN)
    trained = get_worst_score(plain["trained"])
    with_residual = require_control(
        "a control with residual connections and LayerNorm scores 99%",
        plain["trained"],
        residual["trained"],
        get_worst_score(residual["trained"]) >= SOLVED_SCORE,
    )
    yield Claim(
        title="With attention alone, universal bodies learn balanced brackets",
        paper="The paper reports 100% for the sparse body, 94.4% for the random body and 100% "
        "fully trained.",
        charts=(0,),
        columns=BRACKET_COLUMNS,
        rows=make_rows(results, PLAIN, "dyck", *FROZEN, "trained"),
        confirmed_by=Condition(
            "the sparse body scores at least 99% and the random body 94%",
            brackets["sparse"] >= SOLVED_SCORE and brackets["random"] >= 0.94,
        ),
        contradicted_by=Condition(
            "either scores under 90%",
            min(brackets[model] for model in FROZEN) < FAILED_SCORE,
            require_all(PLAIN, "dyck", *FROZEN),
        ),
    )
    yield Claim(
        title="With residual connections and LayerNorm, the random universal body solves "
        "balanced brackets",
        paper="The paper reports 100% for the random body and 93.0% fully trained.",
        charts=(1,),
        columns=BRACKET_COLUMNS,
        rows=make_rows(results, RESIDUAL, "dyck", *FROZEN, "trained"),
        confirmed_by=check_min("its score", bracket_score, SOLVED_SCORE),
        contradicted_by=check_max(
            "it", bracket_score, FAILED_SCORE, require_all(RESIDUAL, "dyck", "random")
        ),
    )
    yield Claim(
        title="With attention alone, universal bodies do not learn the k-hop task",
        paper="The paper reports 29% to 39%.",
        charts=(0,),
        columns=HOP_COLUMNS,
        rows=make_rows(results, PLAIN, "khop", *FROZEN, "trained"),
        differences=f"{DIFFERENCES} No fully trained model as narrow as these bodies' target "
        "solves the task, so only their success can count.",
        confirmed_by=check_max(
            "the best score of the two bodies, at any number of hops,",
            best_plain,
            0.6,
            require_all(PLAIN, "khop", *FROZEN),
        ),
        contradicted_by=check_min("it", best_plain, FAILED_SCORE),
    )
    yield Claim(
        title="With attention alone, a fully trained model learns the k-hop task",
        paper="The paper reports 99.5% on 3 and 4 hops.",
        charts=(0,),
        columns=HOP_COLUMNS,
        rows=make_rows(results, PLAIN, "khop", "trained"),
        differences="We chose width 24 knowing that it succeeds. Widths 8, 12 and 16 fall short.",
        confirmed_by=check_min(WORST, trained, SOLVED_SCORE),
        contradicted_by=check_max("it", trained, FAILED_SCORE, with_residual),
    )
    yield Claim(
        title="With residual connections and LayerNorm, the sparse universal body learns 1 to "
        "4 hops",
        paper="The paper reports 100%.",
        charts=(1,),
        columns=HOP_COLUMNS,
        rows=make_rows(results, RESIDUAL, "khop", "sparse", "trained"),
        confirmed_by=check_min(WORST, sparse, SOLVED_SCORE),
        contradicted_by=check_max(
            "it", sparse, FAILED_SCORE, require_all(RESIDUAL, "khop", "sparse")
        ),
    )
    yield Claim(
        title="With residual connections and LayerNorm, the random universal body nearly "
        "learns 1 to 4 hops",
        paper="The paper reports 85.7% to 96.1%.",
        charts=(1,),
        columns=HOP_COLUMNS,
        rows=make_rows(results, RESIDUAL, "khop", "random", "trained"),
        differences=f"{DIFFERENCES} Both train on few hops first, and then mostly on many.",
        confirmed_by=check_min(WORST, random, 0.857),
        contradicted_by=check_max("it", random, 0.75, require_all(RESIDUAL, "khop", "random")),
    )


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 8)
    for axes, (wiring, title) in zip(figure.subplots(2), WIRINGS.items(), strict=True):
        series = {}
        for model in MODEL_OPTIONS:
            by_hops = get_hop_accuracy(results[wiring, "khop", model])
            series[model] = {"brackets": results[wiring, "dyck", model].score}
            series[model] |= {f"{hops}-hop": accuracy for hops, accuracy in by_hops.items()}
        plots.plot_bars(axes, series, "task", "accuracy (%)", title)
