"""Run directories of previous formats, converted to the current one. No other module reads them.

| Format | What the next one changed                                                          |
|--------|------------------------------------------------------------------------------------|
| 1      | biases and norm gains got a flag each, and the frozen weights a digest and checksum |
| 2, 3   | only fields were added, whose defaults give the previous behaviour                 |
| 4      | lookup tables got their own recipe, name swapping a flag, and `without` a list;    |
|        | documents are held out by hash and not by position, and `encoding` always applies  |
| 5      | a custom class's fingerprint hashes its behaviour, and not its code;               |
|        | encodings are not detected, and a table's rows may be the lines of one document    |
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm.errors import UserError
from lm.text.cleaning import fix_mojibake

if TYPE_CHECKING:  # opening a run needs none of the readers, so they are imported only to resume
    from lm.text.corpus import Corpus
    from lm.text.readers import Reader
    from lm.text.splits import Holdout, SplitRule
    from lm.text.tokenizer import Tokenizer

FORMAT_VERSION = 6
Fields = dict[str, Any]  # the contents of config.json
# Formats 1 and 2 also took rare signs, such as the hair space in TinyStories, for a closing quote.
LEGACY_CLOSING_QUOTE = re.compile("â€(?![œ™˜¦“”¢žš\\x80-\\x9f])")


def migrate_config(fields: Fields) -> Fields:
    """Return a config.json of any format with today's fields. `format_version` is kept."""
    if fields["format_version"] <= 4:  # a run that began in format 1 may name no architecture
        settings = dict(fields["settings"])
        settings["architecture"] = settings.get("architecture") or "transformer"
        fields = fields | {"settings": settings}
    if fields["format_version"] == 1:
        fields = _migrate_format_1(fields)
    if fields["format_version"] <= 4 and fields["kind"] == "stories":
        fields = _migrate_story_format_4(fields)
    if fields["format_version"] <= 5:
        fields = _migrate_format_5(fields)
    return fields


def requires_checksum(format_version: int) -> bool:
    """Return whether a run's weights must have a checksum, which format 1 did not save."""
    return format_version > 1


def _migrate_format_1(fields: Fields) -> Fields:
    model, settings = dict(fields["model"]), fields["settings"]
    model["bias"] = model["affine_norms"] = model.pop("affine")
    model["architecture"] = settings["architecture"]
    return fields | {
        "model": model,
        "batch_size": settings["batch_size"],
        "steps": settings["steps"],
        "frozen_digest": fields["body_digest"],
    }


def _migrate_story_format_4(fields: Fields) -> Fields:
    settings, has_tables = dict(fields["settings"]), bool(fields["model"].get("tables"))
    without = settings.get("without")
    settings["without"] = None if without in (None, "tables", "name-swap") else [without]
    settings["name_swap"] = fields.get("name_swap", 0.0)
    if any(name.startswith("utf") for name in fields["data"].get("encodings", ())):
        settings["encoding"] = None  # it did not apply to files that were detected as Unicode
    settings["recipe"] = recipe = "tables" if has_tables else fields["recipe"]
    return fields | {"recipe": recipe, "settings": settings}


def _migrate_format_5(fields: Fields) -> Fields:
    recorded = fields.get("fingerprints", {})
    parents = {name: recorded[name] for name in ("init_from", "body_from") if name in recorded}
    settings, encodings = fields["settings"], fields["data"].get("encodings", [])
    if len(encodings) == 1 and encodings != ["utf-8"] and not settings.get("encoding"):
        settings = settings | {"encoding": encodings[0]}
    return fields | {"fingerprints": parents, "settings": settings}


def migrate_reader(reader: "Reader", info: Fields) -> "Reader":
    """Return a reader that yields a resumed run's documents, given its config's "data".

    Up to format 5, each row of a table was a document, and each file had its own encoding.
    """
    from lm.text.decoding import UNDECODABLE, TextFile, validate_encoding
    from lm.text.files import File
    from lm.text.readers import Reader

    if "cache_version" in info:
        return reader
    # Files in utf-16 and utf-32 have a byte order mark, which `TextFile` reads.
    recorded = set(map(validate_encoding, info.get("encodings", ["cp1252"])))
    encodings = sorted(recorded - {"utf-8", "utf-16", "utf-32"})

    class LegacyReader(Reader):
        read_cells = Reader.read_rows

        @property
        def cache_key(self) -> tuple[object, ...]:
            return *super().cache_key, "format 5", encodings

        def decode_file(self, file: File) -> TextFile:
            """Use the first recorded encoding in which all of `file` decodes."""
            for encoding in ["utf-8", *encodings] if encodings and not self.encoding else ():
                text = TextFile(file, encoding)
                with suppress(UserError):  # the byte order mark contradicts `encoding`
                    if not any(UNDECODABLE in line for line in text.lines()):
                        return text
            return super().decode_file(file)

    return LegacyReader(reader.column, reader.encoding, reader.separator)


def find_legacy_corpus(info: Fields, tokenizer: "Tokenizer") -> "Corpus | None":
    """Return the cached tokens of a run that began in format 1, given its config's "data".

    That format may have divided the same files into other documents, and did not record how.
    """
    from lm.text.corpus import find_cached_corpus

    if "told_apart_by" in info:
        return None
    return find_cached_corpus(info["fingerprint"], tokenizer, _matches_recorded_losses)


def _matches_recorded_losses(directory: Path) -> bool:
    """Verify cached tokens that have no checksums: their n-gram losses depend on every token."""
    from lm.text.corpus import Corpus, compute_ngram_losses

    corpus = Corpus.open(directory)
    losses = compute_ngram_losses(corpus.train, corpus.validation, corpus.tokenizer)
    recorded = corpus.metadata["reference_losses"]
    return all(math.isclose(loss, recorded[name], rel_tol=1e-12) for name, loss in losses.items())


def migrate_corpus(
    corpus: "Corpus", info: Fields, prepare: Callable[["SplitRule"], "Corpus"], resuming: bool
) -> "Corpus":
    """Return the corpus as a previous run split it, if that run had the same documents.

    `info` is the "data" in the config of the run that is resumed or fine-tuned. The fingerprint
    decides and the format does not, since a run takes today's format whenever it is saved.
    """
    if info.get("split_rule") == corpus.metadata["split_rule"]:
        return corpus
    if corpus.metadata["fingerprint"] == info["fingerprint"]:
        return corpus
    if resuming or _may_be_same_documents(info.get("counts", {}), corpus.metadata["counts"]):
        for legacy in map(prepare, get_legacy_split_rules()):
            if legacy.metadata["fingerprint"] == info["fingerprint"]:
                return legacy
    return corpus


def _may_be_same_documents(old: dict[str, int], new: dict[str, int]) -> bool:
    """Compare two corpora's counts, which spares tokenizing unrelated data again."""
    names = ["train", "validation", "validation_unused"]
    if "cut_into_passages" in new:  # the number of passages depends on the rule
        names = ["cut_into_passages"]
    return sum(old.get(name, 0) for name in names) == sum(new.get(name, 0) for name in names)


def get_legacy_split_rules() -> list["SplitRule"]:
    """Return the rule of formats 3 and 4, and that of formats 1 and 2."""
    from lm.text.splits import SplitRule, split_by_length

    return [
        SplitRule("position", fix_mojibake, split_by_length, _hold_out_by_position),
        SplitRule("position, first repair", repair_legacy, split_by_length, _hold_out_by_position),
    ]


def _hold_out_by_position(read: Callable[[], Iterator[str]]) -> "Holdout":
    """Hold out every 20th document, or fewer so as to have at most 1,000."""
    count = sum(1 for _ in read())
    stride = max(min(20, count), math.ceil(count / 1000))
    held_out = range(stride - 1, count, stride)
    return held_out, [text for i, text in enumerate(read()) if i in held_out]


def repair_legacy(text: str) -> str:
    """Undo mis-decoding as formats 1 and 2 did."""
    return fix_mojibake(text, LEGACY_CLOSING_QUOTE)
