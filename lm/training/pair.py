"""`--body both`: derive the options of a random body and of its fully trained twin.

The two are ordinary runs, in OUT/random and OUT/trained. `train` saves both at step 0 before it
trains either, so each resumes from its own config.json.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lm.errors import UserError
from lm.files import is_nonempty_dir
from lm.runs import CONFIG
from lm.training.config import RunConfig
from lm.training.main_process import call_on_main_process
from lm.training.merge import get_body_class, get_run_directory
from lm.training.options import TrainOptions, format_flag
from lm.training.run_dir import is_unsaved_run
from lm.training.unused_options import has_mlp

PAIR_BODIES = ("random", "trained")  # in training order; also the subdirectories' names
CONTRADICTING_OPTIONS = ("init_from", "body_from", "lora", "match_recipe")


def is_pair_directory(directory: Path) -> bool:
    has_runs = all((directory / body / CONFIG).is_file() for body in PAIR_BODIES)
    return has_runs and not (directory / CONFIG).exists()


def is_pair(options: TrainOptions) -> bool:
    """Return whether the options start a pair, or resume one."""
    if options.resume and options.out and not options.body:
        return call_on_main_process(lambda: is_pair_directory(get_run_directory(options)))
    return options.body == "both"


def get_first_run_options[Options: TrainOptions](user_options: Options) -> Options:
    """Return the options of a pair's random body, or a single run's options unchanged."""
    if not is_pair(user_options):
        return user_options
    _check_pair_options(user_options)
    directory = get_run_directory(user_options)
    call_on_main_process(lambda: _check_pair_directory(directory, user_options))
    return replace(user_options, body="random", out=directory / "random", body_learning_rate=None)


def get_twin_options[Options: TrainOptions](user_options: Options, random: RunConfig) -> Options:
    """Return the twin's options, with the shape, batch size and steps of the `random` config."""
    changes: dict[str, Any] = {"out": get_run_directory(user_options) / "trained", "train": None}
    if without := getattr(user_options, "without", None):  # trained matrices are never Monarch
        changes["without"] = tuple(name for name in without if name != "monarch") or None
    options = replace(user_options, body="trained", **changes)
    if options.resume:
        return options
    model = random.model
    return options.with_defaults(
        width=get_body_class(options).requested_width(model),
        layers=model.layers,
        heads=model.heads,
        mlp_width=model.mlp_width if has_mlp(model) else None,
        batch_size=random.batch_size,
        # A length in minutes or epochs converts to the same steps for both.
        steps=None if options.time_budget or options.epochs else random.steps,
    )


def _check_pair_options(options: TrainOptions) -> None:
    flags = [format_flag(name) for name in CONTRADICTING_OPTIONS if getattr(options, name)]
    if options.trains_body or "lora" in (options.train or ()):
        flags.append(f"--train {' '.join(options.train or ())}")
    if "body" in (getattr(options, "without", None) or ()):
        flags.append("--without body")
    if flags:
        raise UserError(
            f"{flags[0]} contradicts --body both, which trains a frozen random body and a fully "
            "trained one from scratch, each with its own recipe. Train the two runs separately."
        )
    if not get_body_class(options).trainable:
        raise UserError(f"A {options.architecture} body is always frozen. Leave out --body both.")


def _check_pair_directory(directory: Path, options: TrainOptions) -> None:
    if options.resume:
        if not is_pair_directory(directory):
            raise UserError(
                f"Cannot resume {directory} as a pair: it needs random/{CONFIG} and "
                f"trained/{CONFIG}. Start a new pair without --resume."
            )
    elif is_nonempty_dir(directory) and not options.print_config:
        is_unsaved = directory.is_dir() and all(
            path.name in PAIR_BODIES and is_unsaved_run(path) for path in directory.iterdir()
        )
        if not is_unsaved:
            hint = "Add --resume, or choose" if is_pair_directory(directory) else "Choose"
            raise UserError(f"{directory} already exists. {hint} another --out.")
