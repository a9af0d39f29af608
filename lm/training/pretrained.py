"""What a new run starts from: `--init-from`, or `--body-from` and `--embeddings-from`."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from lm.errors import UserError
from lm.model.config import EMBEDDING_PARTS, EMBEDDINGS, ModelConfig, get_body_parts
from lm.model.embeddings import Embeddings
from lm.model.monarch import MonarchLinear
from lm.model.network import Network
from lm.provenance import get_model_source, get_sources
from lm.runs import Run, RunRecord, checksum
from lm.training.huggingface_parent import is_pretrained, load_decoder, load_decoder_embeddings
from lm.training.options import TrainOptions


@dataclass(frozen=True)
class SourceModel:
    """A saved model, with the weights that a new run takes from it."""

    name: str
    directory: Path
    config: ModelConfig
    weights: dict[str, Tensor]  # without any that the new run can draw from a seed
    record: RunRecord | None = None  # a model saved by transformers has none
    body_digest: str = ""  # identifies a seeded body, if the new run takes it

    @property
    def fingerprint(self) -> str:
        weights = {name: weight.detach() for name, weight in self.weights.items()}
        return checksum(weights, self.body_digest)[:16]

    def get_sources(self) -> set[str]:
        """Return the data sources that a new run inherits from this model."""
        return get_sources(self.record) if self.record else {get_model_source(self.name)}


@dataclass(frozen=True)
class PretrainedModel:
    """The parent of a new run. Its body and its embeddings may come from different models."""

    models: dict[str, SourceModel]  # by the option that names each

    @property
    def body(self) -> SourceModel | None:
        return self.models.get("init_from") or self.models.get("body_from")

    @property
    def embeddings(self) -> SourceModel | None:
        return self.models.get("init_from") or self.models.get("embeddings_from")

    @property
    def fingerprints(self) -> dict[str, str]:
        """These are hashes of the weights that a new run takes over, by the option's name."""
        return {option: model.fingerprint for option, model in self.models.items()}

    def get_sources(self) -> set[str]:
        """Return the data sources that a new run inherits."""
        return {source for model in self.models.values() for source in model.get_sources()}

    def adapt_config(self, config: ModelConfig) -> ModelConfig:
        """Return a new run's `config`, with the fields that describe the inherited weights."""
        if self.body:
            config = _inherit_body(self.body, config, "init_from" in self.models)
        return _inherit_embeddings(self.embeddings, config) if self.embeddings else config

    @torch.no_grad()
    def copy_weights_to(self, network: Network) -> None:
        """Copy the weights over. A larger context or vocabulary keeps its extra rows as drawn."""
        if self.body and self.body.config.matrices != network.config.matrices:
            _copy_dense_matrices(self.body, network)
        weights = {key: w for model in self.models.values() for key, w in model.weights.items()}
        for name, weight in network.named_parameters():
            if name in weights and name in EMBEDDINGS:
                weight[: len(weights[name])] = weights[name][: len(weight)]
            elif name in weights:
                weight.copy_(weights[name])
            elif name == "positions" and self.embeddings:  # noise would mask the inherited tokens
                weight.zero_()


type Parent = Run | PretrainedModel | None  # a `Run` is one that is being resumed


def get_previous_run(parent: Parent) -> Run | None:
    """Return the run that is resumed or gives the embeddings, whose vocabulary is kept."""
    if not isinstance(parent, PretrainedModel):
        return parent
    model = parent.embeddings
    return Run(model.directory, model.record) if model and model.record else None


def load_source_model(option: str, directory: Path, options: TrainOptions) -> SourceModel:
    """Load the model that `option`, one of `PARENT_OPTIONS`, names."""
    name = options.parent_names[option]
    if is_pretrained(directory):
        if option == "body_from":
            return SourceModel(name, directory, *load_decoder(directory, name))
        if option == "embeddings_from" and options.kind == "stories":
            return SourceModel(name, directory, *load_decoder_embeddings(directory, name))
        what = "a randombody run" if option == "init_from" else "a model with a task's vocabulary"
        raise UserError(f"{name} is not {what}. For its body, use --body-from.")
    run = Run.open(directory)
    record = run.record
    if option != "body_from" and record.kind != options.kind:
        raise UserError(
            f"{name} was trained by the other training command. Use that, or --body-from."
        )
    if option == "embeddings_from":
        return SourceModel(name, directory, record.model, _load_embeddings(run), record)
    network = run.load_network(options.architecture)
    names = {name for name in network.stored_weights() if name.startswith("body.")}
    if option == "init_from":
        names |= network.parameter_names((*EMBEDDING_PARTS, *network.config.tables))
    weights: dict[str, Tensor] = {key: network.get_parameter(key) for key in names}
    return SourceModel(name, directory, network.config, weights, record, record.body_digest)


def _load_embeddings(run: Run) -> dict[str, Tensor]:
    """Return a run's embeddings without building its body, which may be a custom class."""
    stored, embeddings = run.load_weights(), Embeddings(run.record.model)
    return {
        name: stored[name]
        if name in stored
        else embeddings.initialize_embedding(name, weight.shape)
        for name, weight in embeddings.named_parameters()
    }


def _inherit_body(source: SourceModel, new: ModelConfig, with_tables: bool) -> ModelConfig:
    """Return the source's config, with the fields that do not describe its body from `new`."""
    old = source.config
    config = replace(
        _copy_embedding_scales(new, old),
        vocab_size=new.vocab_size,
        context=new.context,
        seed=new.seed,
        embedding_rank=new.embedding_rank,
        tie_embeddings=new.tie_embeddings,
        dropout=new.dropout,
        trained=new.trained,
        architecture=new.architecture,
        body_seed=old.effective_body_seed,
        inherited=tuple(dict.fromkeys(get_body_parts((*old.inherited, *old.trained)))),
    )
    if old.matrices == "monarch" and new.trains_body_matrices:
        config = replace(config, matrices="orthogonal", inherited=("body",))
    if with_tables:
        return replace(config, inherited=(*old.tables, *config.inherited))
    return replace(
        config,
        edited=old.edited and bool(source.weights),
        tables=new.tables,
        bigram_rows=new.bigram_rows,
        token_rows=new.token_rows,
        learned_positions=old.learned_positions or new.learned_positions,
    )


def _inherit_embeddings(source: SourceModel, config: ModelConfig) -> ModelConfig:
    """Mark the embeddings as inherited, and take their scales, on which tied logits depend."""
    if source.config.width != config.width:
        raise UserError(
            f"Cannot start from {source.name}: its embeddings have width {source.config.width}, "
            f"and this body has width {config.width}."
        )
    parts = EMBEDDING_PARTS if config.embedding_rank else EMBEDDINGS
    config = _copy_embedding_scales(source.config, config)
    return replace(config, inherited=(*parts, *config.inherited))


def _copy_embedding_scales(source: ModelConfig, target: ModelConfig) -> ModelConfig:
    scales = replace(
        target.scales, embedding=source.scales.embedding, unembedding=source.scales.unembedding
    )
    return replace(target, scales=scales)


def _copy_dense_matrices(source: SourceModel, network: Network) -> None:
    """Give a network that trains its matrices the dense equivalent of each Monarch matrix."""
    parent = Network(source.config, source.weights, type(network.body))
    for name, layer in parent.named_modules():
        if isinstance(layer, MonarchLinear):
            network.get_parameter(f"{name}.weight").copy_(layer.weight)
