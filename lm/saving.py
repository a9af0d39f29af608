"""Saving a network as it is in memory, including any weights that its user has edited."""

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from lm.card import write_card
from lm.errors import UserError
from lm.files import create_output_dir, write_atomically
from lm.model.hooks import get_interventions
from lm.model.network import Network
from lm.runs import EDITED_MODELS, METRICS, PARENT_DIRECTORIES, Run, checksum
from lm.text.cache import get_cache_root

EDITED_NOTE = "Its weights were edited after training. This command trains the model before that:"


def save_network(run: Run, network: Network, files: Mapping[str, str], directory: Path) -> None:
    """Write a new run directory with the network's weights, `run`'s record, and `files`."""
    body, record = type(network.body), run.record
    seeded = Network(network.config, body=body)
    _check_only_weights_differ(network, seeded)
    weights = {name: weight.detach().cpu() for name, weight in network.named_parameters()}

    # A frozen weight that no longer follows from the seed must be stored, as an inherited one is.
    stored = seeded.stored_weights()
    edited = [
        name
        for name, weight in seeded.named_parameters()
        if name not in stored and not weights[name].equal(weight)
    ]
    config = replace(network.config, inherited=(*network.config.inherited, *edited))
    if edited or network.stored_digest() != run.loaded_digest:  # the metrics no longer apply
        config, record = replace(config, edited=True), replace(record, validation={})
    copy = Network(config, weights, body)

    with create_output_dir(directory):
        for name, content in files.items():
            write_atomically(directory / name, content)
        saved = Run(directory, replace(record, model=config, frozen_digest=copy.frozen_digest()))
        saved.save(copy)
        old_metrics = run.absolute_directory / METRICS
        write_atomically(
            directory / METRICS, old_metrics.read_bytes() if old_metrics.exists() else ""
        )
        saved.rewind_metrics(record.step)
        for name in set(PARENT_DIRECTORIES.values()):
            if (run.absolute_directory / name).is_dir():
                shutil.copytree(run.absolute_directory / name, directory / name)
        write_card(saved, copy, EDITED_NOTE if config.edited else "")


def ensure_run_directory(run: Run, network: Network, files: Mapping[str, str]) -> Path:
    """Return a run directory that holds this network: its own, or else a copy in the cache."""
    _check_only_weights_differ(network, Network(network.config, body=type(network.body)))
    if _matches_directory(run.absolute_directory, network):
        return run.absolute_directory
    weights = {name: weight.detach().cpu() for name, weight in network.named_parameters()}
    parent = get_cache_root() / EDITED_MODELS / checksum(weights, repr(run.record))[:16]
    directory = parent / run.absolute_directory.name
    if not directory.exists():
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            save_network(run, network, files, Path(scratch, directory.name))
            Path(scratch, directory.name).rename(directory)
    return directory


def _matches_directory(directory: Path, network: Network) -> bool:
    with suppress(UserError):  # the directory may have been deleted or replaced since it was loaded
        saved = Run.open(directory).load_network(type(network.body))
        current = dict(network.named_parameters())
        return saved.config == network.config and all(
            weight.equal(current[name].cpu()) for name, weight in saved.named_parameters()
        )
    return False


@torch.no_grad()
def _check_only_weights_differ(network: Network, seeded: Network) -> None:
    """Refuse a network with replaced modules or hooks, which a run directory cannot hold."""
    if get_interventions(network):
        raise UserError("A run directory cannot hold an intervention. Do this outside `intervene`.")
    if network.unembedding is network.tokens:
        raise UserError(
            "A run directory cannot hold weights that were tied by assignment. Train with "
            "--tie-embeddings (tie_embeddings=True)."
        )
    weights = {name: weight.cpu() for name, weight in network.named_parameters()}
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise UserError("Some of the model's weights are not finite numbers.")
    shapes = {name: weight.shape for name, weight in seeded.named_parameters()}
    if shapes == {name: weight.shape for name, weight in weights.items()}:
        rebuilt = Network(network.config, weights, type(network.body))
        if torch.allclose(network.probe(), rebuilt.probe(), rtol=1e-3, atol=1e-3):
            return
    raise UserError(
        "The network has replaced modules or hooks, and a run directory holds only weights. Put "
        "that change in a body of your own."
    )
