"""Track the data sources of a run and of its ancestors, which decide whether it may be public.

A source is `LOCAL`, or a Hub repository as "dataset:OWNER/NAME" or "model:OWNER/NAME". The sample,
TinyStories and the built-in tasks are known to be public, so they are not listed.
"""

from pathlib import Path

from lm.runs import RunRecord
from lm.text.hub import is_hub_id
from lm.text.sources import SAMPLE
from lm.training.options import PATH_OPTIONS, TINYSTORIES

LOCAL = "local"  # also any source that cannot be determined
SOURCES_KEY = "sources"  # in `RunRecord.data`; stored, because an ancestor may be deleted later


def get_sources(record: RunRecord) -> set[str]:
    """Return every source that the run's weights or tokenizer may have learned from."""
    if SOURCES_KEY in record.data:
        sources = set(record.data[SOURCES_KEY])
    else:
        sources = _get_dataset_sources(record)
        if any(record.settings.get(option) for option in PATH_OPTIONS if option != "data"):
            sources.add(LOCAL)
    # Edited weights may have been trained on any data, in the user's own loop.
    return sources | {LOCAL} if record.model.edited else sources


def collect_sources(record: RunRecord, parent_sources: set[str]) -> list[str]:
    """Return the value of `SOURCES_KEY` for a new run."""
    sources = _get_dataset_sources(record) | parent_sources
    tokenizer = record.settings.get("tokenizer")
    is_inherited = record.settings["init_from"] or record.settings["embeddings_from"]
    if tokenizer and not is_inherited:  # the parent's sources cover an inherited tokenizer
        sources.add(get_model_source(tokenizer))
    return sorted(sources)


def get_model_source(name: str) -> str:
    """Return the source of a tokenizer or transformers model that was just loaded by `name`."""
    return LOCAL if Path(name).expanduser().exists() else f"model:{name}"


def _get_dataset_sources(record: RunRecord) -> set[str]:
    if record.kind != "stories":
        task = record.data["task"]  # a custom task, "file.py:Name", may read local files
        return {LOCAL} if task == "pairs" or ":" in task else set()
    name = record.settings["data"] or ""
    if name in (SAMPLE, TINYSTORIES):
        return set()
    # The origin of a local dataset is only the last component of its path.
    if is_hub_id(name) and name == record.data["origin"]:
        return {f"dataset:{name.partition(':')[0]}"}
    return {LOCAL}
