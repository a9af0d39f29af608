"""Copy a finished run into the package as a shipped model, with its trained weights in fp16."""

import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import torch

from app.arguments import parse_script_arguments
from app.cli import exit_on_error
from app.deploy.public_copy import copy_run
from lm.card import write_card
from lm.errors import UserError
from lm.provenance import SOURCES_KEY
from lm.training.options import TINYSTORIES
from randombody import catalog
from synthetic.model import TaskModel

STORIES_ORIGIN = (
    "a {train:,}-story subset of TinyStories (Ronen Eldan and Yuanzhi Li, 2023; CDLA-Sharing-1.0), "
    "with {validation:,} more stories for validation"
)
STORIES_NOTE = (
    "The subset mixes stories from the first TinyStories and its GPT-4 edition, and is not on the "
    "Hub. This command trains on the Hub's copy, so its results will differ somewhat:"
)


@dataclass
class ShipOptions:
    run: Annotated[Path, "a finished run; a story model must be trained on a TinyStories subset"]
    name: Annotated[str, "the shipped model's name, such as stories-random"]


def ship(options: ShipOptions) -> None:
    """Copy the run, and measure its metrics again on the fp16 weights that users will get."""
    source, directory = catalog.open_run(options.run), catalog.SHIPPED_DIR / options.name
    if not source.record.finished:
        raise UserError(f"{options.run} has not finished.")
    if not re.fullmatch("[a-z-]+", options.name) or source.directory.resolve().is_relative_to(
        directory
    ):
        raise UserError("Give a run outside the package, and a name of letters and hyphens.")
    shutil.rmtree(directory, ignore_errors=True)
    shipped = copy_run(source, directory, with_data=True)
    shipped.save(source.load_network(), torch.float16)

    model, record, note = catalog.load(directory), shipped.record, ""
    if isinstance(model, TaskModel):
        record = replace(record, validation=model.evaluate())
    else:
        counts, note = record.data["counts"], STORIES_NOTE
        hub_data = {"data": TINYSTORIES, "max_documents": counts["train"]}
        record = replace(
            record,
            validation=model.evaluate(source.record.settings["data"]),
            data=record.data | {"origin": STORIES_ORIGIN.format(**counts), SOURCES_KEY: []},
            settings=record.settings | hub_data,
        )
    shipped.record = record
    shipped.save(model.network, torch.float16)
    # The learning curve must end at the score that the card shows.
    last_row = shipped.metrics()[-1] | {f"validation_{k}": v for k, v in record.validation.items()}
    shipped.rewind_metrics(record.step - 1)
    shipped.append_metrics(last_row)
    write_card(shipped, model.network, note)
    print(options.name, record.validation)


if __name__ == "__main__":
    with exit_on_error():
        ship(parse_script_arguments(ShipOptions, __doc__))
