"""The run directory: its config.json and metrics, and saving and loading its network."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lm.bodies import BODIES
from lm.errors import UserError, get_first_line
from lm.files import report_write_errors, write_atomically
from lm.machine import check_memory
from lm.migrations import FORMAT_VERSION, migrate_config, requires_checksum
from lm.model.body import Body
from lm.model.network import Network
from lm.plugins import class_name, find_class, require_built_in, require_same_class
from lm.serialization import InvalidField, parse_dataclass, to_plain_data
from lm.training.config import RunConfig
from lm.training.options import Flags, StoryOptions, TrainOptions

CONFIG, WEIGHTS, METRICS, CARD = "config.json", "model.safetensors", "metrics.jsonl", "README.md"
TOKENIZER, PAIRS, CHECKPOINTS = "tokenizer.json", "pairs.json", "checkpoints"
# The keys that config.json must have under "data", for each kind of run.
DATA_KEYS = {
    "stories": ("origin", "fingerprint"),
    "task": ("origin", "fingerprint", "task", "sizes"),
}
PARENT = "parent"  # the subdirectory for a parent model that has no run directory of its own
PARENT_DIRECTORIES = {
    "init_from": PARENT,
    "body_from": PARENT,
    "embeddings_from": "embeddings-parent",
}
EDITED_MODELS = "edited-models"  # the cache subdirectory in which such a model is first saved


@dataclass(frozen=True, kw_only=True)
class RunRecord(RunConfig):
    """The contents of config.json: a run's configuration, its data and hardware, its progress."""

    format_version: int = FORMAT_VERSION
    kind: str
    seed: int
    body_digest: str
    frozen_digest: str  # a hash of every frozen weight, which is checked on loading
    data: dict[str, Any]  # `Dataset.info`, and the sources that `lm.provenance` tracks
    settings: Flags  # the options of a command that repeats the run
    # Hashes of a custom task's problems, a custom body's outputs and the parent's weights, by the
    # option that names each.
    fingerprints: dict[str, str] = field(default_factory=dict)
    num_processes: int
    hardware: str
    step: int = 0
    seconds: float = 0.0
    validation: dict[str, int | float] = field(default_factory=dict)  # empty until the end

    @property
    def finished(self) -> bool:
        return bool(self.validation)

    @property
    def parent_name(self) -> str | None:
        """This is the model that the body was taken from."""
        return self.settings["init_from"] or self.settings["body_from"]

    def describe_hardware(self) -> str:
        return (
            f"{self.settings['precision']} on {self.hardware} "
            f"(processes: {self.num_processes}, threads: {self.settings['threads']})"
        )


@dataclass
class Run:
    """A run directory, with its config.json parsed."""

    directory: Path
    record: RunRecord
    loaded_digest: str = ""  # of the weights as a model loaded them, to detect later edits

    def __post_init__(self) -> None:
        self.absolute_directory = self.directory.resolve()  # in case the working directory changes

    @classmethod
    def open(cls, directory: Path) -> Self:
        if not (directory / CONFIG).is_file():
            raise UserError(f"{directory} is not a run directory: it has no {CONFIG}.")
        with report_read_errors(directory / CONFIG) as path:
            fields = json.loads(path.read_bytes())
            try:
                if fields["format_version"] > FORMAT_VERSION:
                    raise UserError(
                        f"{directory} has format {fields['format_version']}, and this randombody "
                        f"reads up to {FORMAT_VERSION}. Upgrade randombody."
                    )
                fields = migrate_config(fields)
                settings, data_keys = fields["settings"], DATA_KEYS[fields["kind"]]
                if missing := [key for key in data_keys if key not in fields["data"]]:
                    raise KeyError(missing[0])
            except KeyError as error:
                raise UserError(
                    f"{path} is damaged or not randombody's: it has no {error}."
                ) from error
            try:
                # This checks the types, and adds the options that an older release lacked.
                options_class = StoryOptions if fields["kind"] == "stories" else TrainOptions
                flags = parse_dataclass(options_class, settings).as_json()
                record = parse_dataclass(RunRecord, fields | {"settings": settings | flags})
                return cls(directory, record)
            except UserError as error:
                raise InvalidField(get_first_line(error)) from error

    @property
    def finetune_hint(self) -> str:
        return f"To train it further, start a new run with --init-from {self.directory}."

    def save(self, network: Network, dtype: torch.dtype = torch.float32, **changes: Any) -> None:
        """Write the weights in `dtype`, then config.json, which marks the save as complete."""
        changes |= {"format_version": FORMAT_VERSION, "body_digest": network.body_digest()}
        self.record = replace(self.record, **changes)
        weights = {
            name: weight.detach().to("cpu", dtype if weight.requires_grad else torch.float32)
            for name, weight in network.stored_weights().items()
        }
        weights = {name: weight.contiguous() for name, weight in weights.items()}
        metadata = {"sha256": self._compute_checksum(weights)}
        if type(network.body) not in BODIES.values():  # its code may be edited later
            as_loaded = Network(self.record.model, weights, type(network.body))
            metadata["probe"] = json.dumps(as_loaded.probe().tolist())
        write_atomically(self.directory / WEIGHTS, save(weights, metadata))
        ordered = {"format_version": FORMAT_VERSION} | to_plain_data(self.record)
        write_atomically(self.directory / CONFIG, json.dumps(ordered, indent=2) + "\n")

    def body_class(self, architecture: str | type | None = None) -> type[Body]:
        """Return the run's body class. One that is not built in must be named by the caller."""
        recorded = self.record.model.architecture
        if recorded in BODIES or architecture is None:
            architecture = require_built_in(recorded, BODIES, "--architecture", self.directory)
        require_same_class(architecture, recorded, self.directory)
        return find_class(architecture, BODIES, Body)

    def load_weights(self) -> dict[str, Tensor]:
        with report_read_errors(self.directory / WEIGHTS) as path, safe_open(path, "pt") as file:
            saved = (file.metadata() or {}).get("sha256")
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if not all(weight.isfinite().all() for weight in weights.values()):
                raise ValueError("some of its weights are not numbers")
        has_checksum = saved or requires_checksum(self.record.format_version)
        if has_checksum and saved != self._compute_checksum(weights):
            others = f"{CONFIG} or {TOKENIZER}" if self.record.kind == "stories" else CONFIG
            raise UserError(
                f"{path} is damaged, or {others} was edited: the run's checksum does not match."
            )
        return weights

    def load_network(self, architecture: str | type | None = None) -> Network:
        """Load the stored weights, and draw the others again from the seed."""
        model, body = self.record.model, self.body_class(architecture)
        what, hint = f"The model in {self.directory}", "Open it on a larger machine."
        embeddings = model.num_embedding_parameters
        check_memory(what, 4 * embeddings, hint)  # first, as an absurd width breaks `footprint`
        check_memory(what, 4 * (embeddings + body.footprint(model).weights), hint)
        weights = self.load_weights()
        with report_read_errors(self.directory / WEIGHTS):
            network = Network(model, weights, body)
            if weights.keys() != network.stored_weights().keys():
                raise ValueError("it does not hold the weights that the config describes")
        self._check_frozen_weights(network)
        self._check_behavior(network)
        return network.eval()

    def restore_frozen_weights(self, network: Network) -> None:
        """Prepare a new network for resuming: load any inherited weights, and check the frozen."""
        if self.record.model.inherited or network.body.stores_weights:
            network.load_state_dict(self.load_weights(), strict=False)
        self._check_frozen_weights(network)

    def _check_frozen_weights(self, network: Network) -> None:
        if network.frozen_digest() != self.record.frozen_digest:
            raise UserError(
                f"The body drawn from {self.directory / CONFIG} is not the one that the run "
                "trained on: its seed, shape, scales or code were changed."
            )

    def _check_behavior(self, network: Network) -> None:
        """Refuse a custom body whose code no longer computes what it did when the run was saved."""
        with report_read_errors(self.directory / WEIGHTS) as path, safe_open(path, "pt") as file:
            saved = torch.tensor(json.loads((file.metadata() or {}).get("probe", "[]")))
        if len(saved) and (network.probe() - saved).abs().max() > 1e-3 * saved.abs().max():
            raise UserError(
                f"The behaviour of {class_name(network.config.architecture)} has changed since "
                f"{self.directory} was saved: the same weights give other outputs. Restore its "
                "code, or train again."
            )

    def metrics(self) -> list[dict[str, float]]:
        """Return the rows of metrics.jsonl."""
        with report_read_errors(self.directory / METRICS) as path:
            # What follows the last line break is a line that a killed run left unfinished.
            lines = path.read_bytes().split(b"\n")[:-1]
            rows = [json.loads(line) for line in lines if line.strip()]
            if not all(isinstance(row, dict) and "step" in row for row in rows):
                raise ValueError("one of its rows has no step")
            return rows

    def append_metrics(self, row: dict[str, float]) -> None:
        path = self.directory / METRICS
        with report_write_errors(path), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Delete the rows after `step`, since a resumed run is about to repeat them."""
        rows = self.metrics() if (self.directory / METRICS).exists() else []
        lines = [json.dumps(row) + "\n" for row in rows if row["step"] <= step]
        write_atomically(self.directory / METRICS, "".join(lines))

    def _compute_checksum(self, weights: Mapping[str, Tensor]) -> str:
        """Hash the weights together with everything else that determines their outputs."""
        inputs = [to_plain_data(self.record.model, canonical=True), self.record.data.get("sizes")]
        if self.record.kind == "stories":
            with report_read_errors(self.directory / TOKENIZER) as path:
                inputs.append(json.loads(path.read_bytes()))
        return checksum(weights, json.dumps(inputs, sort_keys=True))


def checksum(tensors: Mapping[str, Tensor], prefix: str = "") -> str:
    """Return a SHA-256 of `prefix` and of the tensors' names and bytes."""
    digest = hashlib.sha256(prefix.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@contextmanager
def report_read_errors(path: Path) -> Iterator[Path]:
    """Turn an error in reading one of a run's files into a `UserError` that names the file."""
    try:
        yield path
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing: the run is damaged or has not saved yet.") from error
    except (OSError, ValueError, TypeError, RecursionError, SafetensorError) as error:
        if isinstance(error, UserError) and not isinstance(error, InvalidField):
            raise
        raise UserError(f"{path} is damaged: {get_first_line(error)}.") from error
