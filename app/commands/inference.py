"""The commands that run one trained model: `generate`, `solve`, `score` and `evaluate`."""

import json
import sys
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from app.output import format_metrics, format_table
from lm.errors import UserError, require_range
from lm.training.options import Encoding, Separator, TextColumn, format_flag, parse_assignments
from randombody import catalog

if TYPE_CHECKING:
    from lm.stories.model import StoryModel
    from synthetic.model import TaskModel

ModelName = Annotated[str, "a run directory, a shipped model such as stories-random, or a Hub id"]
CustomTask = Annotated[
    str | None, "the model's task class, if it is your own: file.py:Name or package.module:Name"
]
CustomBody = Annotated[
    str | None, "the model's body class, if it is your own: file.py:Name or package.module:Name"
]
JsonFlag = Annotated[bool, "print the result as one JSON object"]
Step = Annotated[int | None, "open the checkpoint at this step, which --keep-checkpoints kept"]
STORY_SEPARATOR = "\n---\n\n"


@dataclass(kw_only=True)
class SamplingOptions:
    """The fields of `Sampler`, whose module imports torch."""

    temperature: Annotated[float, "sampling temperature; 0 is greedy decoding"] = 0.8
    top_k: Annotated[int, "sample from the N most likely tokens; 0 sets no limit"] = 0
    top_p: Annotated[float, "nucleus sampling: the probability mass to sample from"] = 0.95
    min_p: Annotated[
        float, "exclude tokens whose probability is below X times the most likely token's"
    ] = 0.0
    presence_penalty: Annotated[
        float, "subtract X, from -2 to 2, from the logit of each token already generated"
    ] = 0.0

    def get_sampling_settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(SamplingOptions)}


@dataclass
class GenerateOptions(SamplingOptions):
    """Generate a story from a prompt."""

    model: ModelName
    _: KW_ONLY
    prompt: Annotated[str, "the text to continue"] = ""
    max_tokens: Annotated[int, "maximum number of tokens to generate"] = 300
    stop: Annotated[tuple[str, ...], "end a story before the first of these strings"] = ()
    seed: Annotated[int | None, "sampling seed; the same seed gives the same story"] = None
    count: Annotated[int, "number of stories, with consecutive seeds starting at --seed"] = 1
    step: Step = None
    architecture: CustomBody = None
    json: JsonFlag = False


def generate_stories(options: GenerateOptions) -> None:
    from lm.stories.generation import BatchGenerator
    from lm.stories.model import MAX_PROMPTS, StoryModel, get_prompt_seeds

    require_range("--count", options.count, 1, MAX_PROMPTS)
    prompt = options.prompt.rstrip(" ")  # the model ignores trailing spaces
    seeds = get_prompt_seeds([prompt] * options.count, options.seed)
    model = catalog.load(options.model, architecture=options.architecture, step=options.step)
    if not isinstance(model, StoryModel):
        raise UserError(f"{options.model} is a task model. Use `randombody solve`.")
    if warning := model.truncation_warning(prompt):
        print(warning, file=sys.stderr)
    generator = BatchGenerator(model.network)  # streams that share it are generated in one batch
    streams = [
        model.stream(
            prompt,
            max_tokens=options.max_tokens,
            **options.get_sampling_settings(),
            stop=options.stop,
            seed=seed,
            generator=generator,
        )
        for seed in seeds
    ]
    if options.json:
        stories = [
            {"text": "".join(stream), "finish_reason": stream.finish_reason, "seed": seed}
            for stream, seed in zip(streams, seeds, strict=True)
        ]
        print(json.dumps({"prompt": prompt, "stories": stories}))
        return
    for index, stream in enumerate(streams):
        if index > 0:
            print(STORY_SEPARATOR, end="")
        print(prompt, end="", flush=True)
        for piece in stream:
            print(piece, end="", flush=True)
        print()


@dataclass
class SolveOptions:
    """Print a task model's answer to each problem, one per line."""

    model: Annotated[str, "a run directory, a shipped model such as addition-random, or a Hub id"]
    problem: Annotated[tuple[str, ...], "one or more problems, such as 1234+987"] = ()
    _: KW_ONLY
    file: Annotated[Path | None, "a text file with one problem per line"] = None
    step: Step = None
    task: CustomTask = None
    architecture: CustomBody = None


def solve_problems(options: SolveOptions) -> None:
    if bool(options.problem) == bool(options.file):
        raise UserError("Give a problem or --file, but not both.")
    from synthetic.model import TaskModel
    from synthetic.problems import parse_arguments

    model = catalog.load(options.model, options.task, options.architecture, step=options.step)
    if not isinstance(model, TaskModel):
        raise UserError(f"{options.model} is a story model. Use `randombody generate`.")
    if options.file is None:
        prompts = parse_arguments(options.problem, model.task)
    else:
        prompts = model.read_prompts(options.file)
    for attempt in model.attempts(prompts):
        print(attempt.text)


@dataclass
class ScoreOptions:
    """Print the log-probability, in nats, of a story's continuation or of a problem's answer."""

    model: ModelName
    prompt: Annotated[str, "the start of a story, or a problem"]
    continuation: Annotated[
        str | None, "the text to score, with any leading space (default: a problem's true answer)"
    ] = None
    _: KW_ONLY
    step: Step = None
    task: CustomTask = None
    architecture: CustomBody = None
    json: JsonFlag = False


def score_continuation(options: ScoreOptions) -> None:
    from synthetic.model import TaskModel

    model = catalog.load(options.model, options.task, options.architecture, step=options.step)
    if isinstance(model, TaskModel):
        result = model.score(options.prompt, options.continuation)
    elif options.continuation is None:
        raise UserError('Give a prompt and the text to score, as in "Her name was" " Zara".')
    else:
        result = model.score(options.prompt, options.continuation)
    if options.json:
        print(json.dumps(result._asdict()))
        return
    rows = [*zip(map(repr, result.tokens), result.token_logprobs, strict=True)]
    rows.append(("total", result.logprob))
    print(format_table([{"token": token, "logprob": f"{value:.4f}"} for token, value in rows]))


@dataclass
class EvaluateOptions(SamplingOptions):
    """Measure a story model's loss or a task model's accuracy."""

    model: ModelName
    _: KW_ONLY
    data: Annotated[
        str | None,
        "text to evaluate on, or a file of problems, optionally labelled as in 1+2=3 (default: a "
        "story model's recorded validation metrics, or a task's test set)",
    ] = None
    text_column: TextColumn = None
    encoding: Encoding = None
    separator: Separator = None
    set: Annotated[tuple[str, ...] | None, "test at other task sizes, such as digits=5"] = None
    consistency: Annotated[
        bool,
        "also sample stories, and report how many keep a rare name, give a second character the "
        "first one's name, repeat a six-word phrase, or loop",
    ] = False
    misses: Annotated[bool, "also list the problems that a task model answers wrongly"] = False
    step: Step = None
    task: CustomTask = None
    architecture: CustomBody = None
    json: JsonFlag = False


def evaluate_model(options: EvaluateOptions) -> None:
    from synthetic.model import TaskModel

    for name, default in SamplingOptions().get_sampling_settings().items():
        if getattr(options, name) != default and not options.consistency:
            raise UserError(f"{format_flag(name)} applies only with --consistency.")
    model = catalog.load(options.model, options.task, options.architecture, step=options.step)
    if isinstance(model, TaskModel):
        _evaluate_task_model(model, options)
    else:
        _evaluate_story_model(model, options)


def reject_text_options(options: Any) -> None:
    """Raise if --text-column, --encoding or --separator is set for a task model."""
    if options.text_column or options.encoding or options.separator:
        raise UserError(
            f"--text-column, --encoding and --separator are for stories, and {options.model} is a "
            "task model. One that trained on --pairs reads tables with its own flags."
        )


def _evaluate_task_model(model: "TaskModel", options: EvaluateOptions) -> None:
    if options.consistency:
        raise UserError(f"--consistency is for stories, and {options.model} is a task model.")
    reject_text_options(options)
    sizes = parse_assignments(options.set)
    metrics, miss_records = model.evaluate_with_misses(options.data, sizes, options.misses)
    misses = [miss._asdict() for miss in miss_records]

    if options.json:
        report = {**metrics, "recorded": False}
        print(json.dumps({**report, "misses": misses} if options.misses else report))
        return
    if misses:
        print(format_table(misses) + "\n")
    print(format_metrics(metrics))


def _evaluate_story_model(model: "StoryModel", options: EvaluateOptions) -> None:
    from lm.stories.consistency import measure_consistency
    from lm.stories.sampling import Sampler

    sampler = Sampler(**options.get_sampling_settings())
    if options.set or options.misses:
        raise UserError(f"--set and --misses are for tasks, and {options.model} is a story model.")
    if options.data is not None:
        metrics = model.evaluate(
            options.data,
            options.text_column,
            encoding=options.encoding,
            separator=options.separator,
        )
    elif model.run.record.finished or options.consistency:
        metrics = model.run.record.validation  # empty if the run has not finished
    else:
        raise UserError(
            f"{options.model} has no recorded metrics, which only the last step of a finished, "
            "unedited run has. Give --data."
        )
    recorded = options.data is None and model.run.record.finished
    sample_metrics = (
        measure_consistency(model.network, model.tokenizer, sampler) if options.consistency else {}
    )

    if options.json:
        print(json.dumps({**metrics, **sample_metrics, "recorded": recorded}))
        return
    if metrics:
        print(format_metrics(metrics) + (" (recorded when the run ended)" if recorded else ""))
    if sample_metrics:
        print(format_metrics(sample_metrics))
