"""The research commands: `compare`, `analyze`, `universal` and `reproduce`."""

import json
import sys
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Interval

from app.commands.inference import (
    CustomBody,
    CustomTask,
    JsonFlag,
    ModelName,
    Step,
    reject_text_options,
)
from app.output import format_table
from lm.errors import UserError
from lm.files import write_atomically
from lm.training.options import MAX_SEED, TINYSTORIES, Encoding, Separator, TextColumn
from randombody import catalog
from randombody.differences import describe_run_differences


@dataclass
class CompareOptions:
    """Tabulate runs, list the settings in which they differ, and plot their validation curves."""

    models: Annotated[tuple[str, ...], "runs, pairs, shipped models or Hub ids"] = ()
    _: KW_ONLY
    out: Annotated[Path, "where to save the plot: .png, .svg or .pdf"] = Path("comparison.png")


def compare_runs(options: CompareOptions) -> None:
    if not options.models:
        raise UserError("Name the runs to compare, such as addition-random addition-trained.")
    file_format = options.out.suffix[1:].lower()
    if file_format not in ("png", "svg", "pdf"):
        raise UserError(f"--out must end in .png, .svg or .pdf, unlike {options.out}.")
    from randombody import comparison

    # Skip files, because the shell expands runs/sweep/* to include sweep.csv.
    names = catalog.expand_pairs(options.models)
    runs = {name: catalog.open_run(name) for name in names if not Path(name).is_file()}
    if not runs:
        raise UserError(f"{options.models[0]} is a file, not a run directory.")
    write_atomically(options.out, comparison.plot_curves(runs, file_format))
    print(format_table(comparison.summarize_runs(runs)))
    if lines := describe_run_differences({name: run.record for name, run in runs.items()}):
        print("\n  ".join(["\nThese settings differ between the runs:", *lines]))
    print(f"\nThe curves are in {options.out}")


@dataclass
class AnalyzeOptions:
    """Report each block's variance in its top components and neurons, and logit-lens accuracy."""

    model: ModelName
    _: KW_ONLY
    data: Annotated[
        str | None, "text or a file of problems (default: the `sample` text, or the test set)"
    ] = None
    text_column: TextColumn = None
    encoding: Encoding = None
    separator: Separator = None
    step: Step = None
    task: CustomTask = None
    architecture: CustomBody = None
    json: JsonFlag = False


def analyze_model(options: AnalyzeOptions) -> None:
    from lm.analysis import probes
    from lm.text.sources import SAMPLE, read_evaluation_documents
    from synthetic.model import TaskModel
    from synthetic.scoring import make_probe_examples

    model = catalog.load(options.model, options.task, options.architecture, step=options.step)
    if isinstance(model, TaskModel):
        reject_text_options(options)
        examples = make_probe_examples(*model.get_eval_problems(options.data))
    else:
        documents = read_evaluation_documents(
            options.data or SAMPLE,
            options.text_column,
            encoding=options.encoding,
            separator=options.separator,
        )
        examples = probes.make_story_examples(
            model.tokenizer, model.network.config.context, documents
        )
    stages = probes.probe_network(model.network, examples)
    if options.json:
        print(json.dumps(stages))
        return
    print(f"{'after':14}{'top 10 components':>19}{'top 10 neurons':>19}{'logit-lens accuracy':>21}")
    for stage, metrics in stages.items():
        components, neurons, accuracy = metrics.values()
        print(f"{stage:14}{components:19.1%}{neurons:19.1%}{accuracy:21.1%}")


@dataclass(kw_only=True)
class UniversalOptions:
    """Compile an attention-only transformer into a fixed body's embedding, and report the error."""

    body: Annotated[Literal["sparse", "random"], "the kind of fixed body"] = "sparse"
    target: Annotated[
        str | None, "the attention-only run to compile, such as target-dyck (default: a random one)"
    ] = None
    heads: Annotated[
        int | None, Interval(ge=1, le=1000), "attention heads of the random target (default: 2)"
    ] = None
    layers: Annotated[
        int | None, Interval(ge=1, le=64), "layers of the random target (default: 2)"
    ] = None
    width: Annotated[
        int | None, Interval(ge=1, le=4096), "width of the random target (default: 4)"
    ] = None
    residual: Annotated[bool, "give the random target residual connections"] = False
    embedding_width: Annotated[
        int | None,
        Interval(ge=1, le=10**9),
        "embedding width of a random body (default: the smallest that is universal)",
    ] = None
    seed: Annotated[
        int, Interval(ge=0, le=MAX_SEED), "seed of the random target and the inputs"
    ] = 0
    body_seed: Annotated[int, "seed of the random body"] = 0
    step: Step = None
    task: CustomTask = None
    json: JsonFlag = False

    def __post_init__(self) -> None:
        if self.step is not None and not self.target:
            raise UserError("--step needs --target.")
        if self.target and (self.heads or self.layers or self.width or self.residual):
            raise UserError("--target sets the shape, so omit the flags for a random target.")


def compile_target(options: UniversalOptions) -> None:
    from lm.bodies.universal_layout import Layout
    from synthetic.model import TaskModel
    from synthetic.universal import compiler, simulation

    def build_body(layout: Layout) -> compiler.FixedBody:
        return compiler.FixedBody(options.body, layout, options.body_seed, options.embedding_width)

    if options.target:
        model = catalog.load(options.target, options.task, step=options.step)
        target = compiler.convert_to_target(model.network)
        assert isinstance(model, TaskModel)
        body = build_body(Layout.of(target.config))
        inputs = simulation.make_task_inputs(model, target, options.seed)
    else:
        heads, layers, width = options.heads or 2, options.layers or 2, options.width or 4
        body = build_body(Layout(heads, layers, width, options.residual))
        target = compiler.make_random_target(body.layout, options.seed)
        inputs = simulation.make_random_inputs(body.layout.target_width, options.seed)
    simulated = simulation.simulate(body, target, inputs)
    is_exact = simulated.error < 1e-8
    if body.kind == "random" and not is_exact:
        print("The simulation is not exact. A larger --embedding-width will help.", file=sys.stderr)
    report = {
        "embedding_width": body.width,
        "needed_width": body.layout.width,
        "max_error": simulated.error,
        "max_attention_error": simulated.attention_error,
        "body_digest": body.digest,
    }
    lines = (f"{name.replace('_', ' '):21}{value}" for name, value in report.items())
    print(json.dumps(report) if options.json else "\n".join(lines))


@dataclass
class ReproduceOptions:
    """Run the papers' experiments, and write their records, figures and verdicts."""

    experiments: Annotated[
        tuple[str, ...], "experiments to run; --list names them (default: all)"
    ] = ()
    _: KW_ONLY
    list: Annotated[bool, "list the remaining runs and their estimated time, and exit"] = False
    scale: Annotated[
        Literal["laptop", "paper"], "size of the runs; `paper` needs weeks on a GPU"
    ] = "laptop"
    data: Annotated[str, "text for the story runs: a file, a directory or a Hub data set"] = (
        TINYSTORIES
    )
    out: Annotated[Path | None, "the output directory (default: results/SCALE)"] = None
    workers: Annotated[
        int | None, Interval(ge=1, le=256), "parallel runs (default: one per core, or one on a GPU)"
    ] = None


def run_experiments(options: ReproduceOptions) -> None:
    from randombody.experiments.jobs import Scale
    from randombody.experiments.reproduce import Reproduction

    reproduction = Reproduction(
        options.experiments,
        Scale(options.scale, options.data),
        options.out or Path("results", options.scale),
        options.workers,
    )
    print(reproduction.format_time_estimates(), file=sys.stdout if options.list else sys.stderr)
    if not options.list:
        print(f"The results are in {reproduction.run()}")
