"""The `randombody` command: parse the arguments, run a subcommand, and report errors in a line."""

import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from app.arguments import Parser, add_dataclass_arguments, to_dataclass
from app.commands import COMMANDS
from lm.errors import TrainingInterrupted, UserError

DESCRIPTION = "Train and study transformers whose body stays frozen at its random initialisation."


def main(argv: Sequence[str] | None = None) -> None:
    limit_openmp_spinning()
    _configure_output()
    with exit_on_error():
        _run_command(sys.argv[1:] if argv is None else argv)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End the program with one line, and no traceback, on bad input or an interruption."""
    try:
        yield
    except UserError as error:
        _exit_with_message(f"error: {error}", 2)
    except TrainingInterrupted as interrupt:
        _exit_with_message(str(interrupt), interrupt.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as in `randombody generate ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:  # such as a full disk or a read-only directory
        location = f": {error.filename}" if error.filename else ""
        _exit_with_message(f"error: {error.strerror or error}{location}.", 2)


def limit_openmp_spinning() -> None:
    """Shorten the busy-wait of idle OpenMP threads. Call this before torch is imported.

    With the default, one other busy program can slow a small model a hundredfold.
    """
    # Still long enough to keep the threads spinning between two matrix multiplications.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def _run_command(argv: Sequence[str]) -> None:
    parser = Parser("randombody", description=DESCRIPTION)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (options_class, _) in COMMANDS.items():
        summary = options_class.__doc__
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        add_dataclass_arguments(subparser, options_class)
    if not argv or argv[0] not in COMMANDS:
        parser.parse_args(argv[:1])  # prints the help or raises an error
    options_class, command = COMMANDS[argv[0]]
    # Flags may appear between positional arguments, which argparse allows only on the subparser.
    arguments = subparsers.choices[argv[0]].parse_intermixed_args(argv[1:])
    command(to_dataclass(options_class, arguments))


def _configure_output() -> None:
    """Send results to standard output in UTF-8, whatever the locale, and logs to standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    handler = logging.StreamHandler()
    for package in ("lm", "synthetic", "randombody", "app"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)


def _exit_with_message(message: str, status: int) -> NoReturn:
    print(" ".join(message.splitlines()), file=sys.stderr)
    sys.exit(status)
