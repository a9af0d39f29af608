"""Write a run directory's model card, README.md."""

import html
import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lm.bodies import huggingface
from lm.files import write_atomically
from lm.model.config import EMBEDDING_PARTS, EMBEDDINGS, ModelConfig
from lm.model.network import Network
from lm.provenance import LOCAL, SOURCES_KEY, get_sources
from lm.runs import CARD, PARENT_DIRECTORIES, Run, RunRecord
from lm.text.hub import is_hub_id
from lm.training.options import Flags, format_flag

# The card's training command omits these: they depend on the machine, or --steps replaces them.
MACHINE_OPTIONS = ("epochs", "minutes", "save_every", "accumulate", "precision", "threads")
HUB_SNAPSHOT = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/[0-9a-f]{40}")
TEMPLATE = """{front_matter}
# {name}

A randombody model. {title}.

{metadata}

{note}

{fence}sh
{command}
{fence}
"""


def write_card(run: Run, network: Network, note: str = "") -> None:
    """Write the card. `note` replaces the sentence that introduces the training command."""
    record = _replace_cache_paths(run)
    shell_command = format_train_command(record.kind, record.settings)
    fence = "```"
    while fence in shell_command:  # a file's name must not close the code block
        fence += "`"
    card = TEMPLATE.format(
        front_matter=front_matter(record),
        name=escape_markdown(run.directory.resolve().name),
        title=escape_markdown(network.config.title),
        metadata=format_metadata(record, network),
        note=note or "To train it again:",
        command=shell_command,
        fence=fence,
    )
    write_atomically(run.directory / CARD, card)


def _replace_cache_paths(run: Run) -> RunRecord:
    """Return the record with each cached parent named by its Hub id, or by the run's own copy."""
    settings = dict(run.record.settings)
    for option, subdirectory in PARENT_DIRECTORIES.items():
        if not (parent := settings[option]):
            continue
        if (run.directory / subdirectory).is_dir():
            settings[option] = str(run.absolute_directory / subdirectory)
        elif match := HUB_SNAPSHOT.fullmatch(Path(parent).as_posix()):
            settings[option] = "/".join(match.groups())
    return replace(run.record, settings=settings)


def redact_card(card: str, record: RunRecord, name: str) -> str:
    """Write again from `record` each part of a card that names a file. The user's edits stay."""
    replacements = {
        r"^# .*(?=\n\nA randombody model)": f"# {escape_markdown(name)}",
        r"(?<=\d parameters, ).*(?= \|$)": escape_markdown(_describe_frozen_origin(record)),
        r"(?<=^\| Options \| ).*(?= \|$)": escape_markdown("; ".join(list_model_options(record))),
        r"^\| Data \|.*": f"| Data | {escape_markdown(_describe_data(record))} |",
        r"^accelerate launch (?s:.*?)(?=\n```)": format_train_command(record.kind, record.settings),
    }
    for pattern, text in replacements.items():
        card = re.sub(pattern, text.replace("\\", r"\\"), card, flags=re.MULTILINE)
    if SOURCES_KEY not in record.data and LOCAL in get_sources(record):
        # The card's default licence was chosen without regard to the sources.
        card = re.sub(r"^license: (mit|other)\n", "", card, count=1, flags=re.MULTILINE)
    return card if card.startswith("---") else f"{front_matter(record)}\n{card}"


def front_matter(record: RunRecord, library: str = "randombody") -> str:
    """Return the YAML header that the Hugging Face Hub reads."""
    from huggingface_hub import ModelCardData

    sources = get_sources(record)
    license_id = (
        "other" if record.parent_name or record.settings["embeddings_from"] or sources else "mit"
    )  # a source keeps its own licence
    data = ModelCardData(
        library_name=library,
        license=None if LOCAL in sources else license_id,
        pipeline_tag="text-generation" if record.kind == "stories" else None,
        tags=[
            "randombody",
            f"{record.model.body}-body" + "-with-tables" * bool(record.model.tables),
        ],
    )
    return f"---\n{data.to_yaml()}\n---\n"


def format_metadata(record: RunRecord, network: Network) -> str:
    """Return a Markdown table of the model's shape, training and results."""
    model, settings = record.model, record.settings
    num_trained = sum(segment.size for segment in network.parameter_counts() if segment.trained)
    num_frozen = sum(segment.size for segment in network.parameter_counts() if not segment.trained)
    frozen_origin = _describe_frozen_origin(record)
    optimizer = {
        name: value
        for name, value in asdict(record.optimizer).items()
        if (model.tables or not name.startswith("table_"))
        and ("basis" in model.trained or name != "basis_learning_rate")
        and not (model.tie_embeddings and name == "unembedding_learning_rate")
    }
    scales = asdict(model.scales)
    if model.architecture.startswith(huggingface.PREFIX):  # the library draws the other weights
        scales = {name: scale for name, scale in scales.items() if "embedding" in name}
    blocks = f"{model.heads} heads, {network.body.summary()}, " if model.layers else ""
    metadata = {
        "Trained": f"{', '.join(model.trained_parts)}: {num_trained:,} parameters",
        "Frozen": f"{num_frozen:,} parameters" + (f", {frozen_origin}" if num_frozen else ""),
        "Architecture": f"{model.architecture}, width {model.width}, {model.layers} layers, "
        f"{blocks}context length {model.context}, vocabulary size {model.vocab_size:,}",
        "Recipe": f"{record.recipe}; initialisation scales: {_format_values(scales)}",
        "Options": "; ".join(list_model_options(record)),
        "Additions to the paper": _describe_additions(record),
        "Optimiser": _format_values(optimizer),
        "Data": _describe_data(record),
        "Training": f"{record.step:,} of {record.steps:,} steps at batch size "
        f"{record.batch_size}, in {record.seconds / 60:.1f} minutes",
        "Hardware": f"{record.hardware}; {settings['precision']}; processes: "
        f"{record.num_processes}; threads per process: {settings['threads']}",
        "Validation": _format_values(record.validation)
        or ("not measured since the edit" if model.edited else "the run has not finished"),
    }
    rows = "\n".join(
        f"| {name} | {escape_markdown(value)} |" for name, value in metadata.items() if value
    )
    return f"| | |\n|---|---|\n{rows}"


def list_model_options(record: RunRecord) -> list[str]:
    """Return a phrase for each option that changed the embeddings, dropout or body seed."""
    model, source = record.model, record.settings["embeddings_from"]
    basis_state = "trained" if "basis" in model.trained else "frozen"
    phrases = {
        f"embedding rank {model.embedding_rank} ({basis_state} basis)": model.embedding_rank,
        "tied embeddings": model.tie_embeddings,
        f"embeddings from {strip_local_path(source or '')}": source,
        f"dropout {model.dropout:g}": model.dropout,
        f"body seed {model.body_seed}": record.settings["body_seed"] is not None,
    }
    return [phrase for phrase, applies in phrases.items() if applies]


def format_train_command(kind: str, settings: Flags) -> str:
    """Return the shell command that trains a model with these settings."""
    script = "train_lm" if kind == "stories" else "train_synthetic"
    argv = ["accelerate", "launch", f"scripts/{script}.py"]
    for name, value in settings.items():
        if isinstance(value, bool):
            argv += [format_flag(name)] if value else []
        elif value is not None and name not in MACHINE_OPTIONS:
            values = value if isinstance(value, list) else [value]
            argv += [format_flag(name), *map(str, values)]
    return shlex.join(argv)


def escape_markdown(text: str) -> str:
    """Return Markdown that shows `text` literally and on one line, even in a table's cell."""
    one_line = " ".join(text.splitlines())
    escaped = re.sub(r"[\\`*_\[\]|#~$]", r"\\\g<0>", one_line)
    return html.escape(escaped, quote=False)


def strip_local_path(name: str) -> str:
    """Return a Hub id unchanged, or the last component of a local path."""
    return name if is_hub_id(name) else Path(name).name


def _describe_frozen_origin(record: RunRecord) -> str:
    is_stored = record.model.architecture.startswith(huggingface.PREFIX)
    origin = (
        f"{'drawn' if is_stored else 'regenerated'} from seed {record.model.effective_body_seed}"
    )
    if parent := record.parent_name:
        origin = f"taken from {strip_local_path(parent)}"
    source = record.settings["embeddings_from"]
    has_other_origin = source or parent or record.model.effective_body_seed != record.model.seed
    parts = _list_frozen_embeddings(record.model)
    if parts and has_other_origin and not record.settings["init_from"]:
        embedding_origin = strip_local_path(source) if source else f"seed {record.model.seed}"
        origin += f" (the body) and from {embedding_origin} ({', '.join(parts)})"
    return origin + ", apart from any that were edited" * record.model.edited


def _list_frozen_embeddings(model: ModelConfig) -> list[str]:
    parts = EMBEDDING_PARTS if model.embedding_rank else EMBEDDINGS
    existing_parts = replace(model, trained=parts).trained_parts
    return [part for part in existing_parts if part not in model.trained]


def _describe_data(record: RunRecord) -> str:
    return f"{record.data['origin']}; fingerprint {record.data['fingerprint']}"


def _describe_additions(record: RunRecord) -> str:
    """Return sentences that disclose the tables, the induction head and the name augmentation."""
    sentences = []
    if layout := record.model.table_layout:
        heights = ", ".join(f"{name} {table.num_rows:,}" for name, table in layout.items())
        sentences.append(
            "It has lookup tables, whose rows are selected by a token or a pair of tokens "
            f"(rows: {heights}). Training zeroed {record.bigram_dropout:.0%} of the bigram rows "
            f"that it looked up, and {record.table_dropout:.0%} of any others."
        )
    if record.model.layers and (head := record.model.induction_head):
        sentences.append(
            "The first layer has a built-in induction head, which the paper's body lacks "
            f"({_format_values(asdict(head))})."
        )
        if record.model.body == "random":
            sentences.append("Every weight of the body still comes from the seed and is frozen.")
    if record.name_swap:
        sentences.append(
            f"In {record.name_swap:.0%} of the training stories, the characters' names were "
            "replaced with made-up ones."
        )
    return " ".join(sentences)


def _format_values(values: Mapping[str, Any]) -> str:
    """Return the values as "name value, name value", leaving out those that are None."""
    items = []
    for name, value in values.items():
        if value is not None:
            text = f"{value:.5g}" if isinstance(value, float) else value
            items.append(f"{name.replace('_', ' ')} {text}")
    return ", ".join(items)
