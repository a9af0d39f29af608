"""Resolve `--data` to a file, a directory, an archive, a dataset on the Hub, or the sample."""

import hashlib
import itertools
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

from lm.errors import UserError
from lm.text.cleaning import fix_mojibake, normalize_whitespace
from lm.text.decoding import validate_encoding
from lm.text.delimited import CSV_FORMATS
from lm.text.files import ARCHIVE_FORMATS, File, get_sort_key, list_archive, report_read_errors
from lm.text.hub import HubData, is_hub_id
from lm.text.json_rows import SPLIT_NAMES
from lm.text.plain import NAMED_SEPARATORS
from lm.text.readers import FORMATS, MARKDOWN_FORMATS, TABLE_FORMATS, Reader

SAMPLE = "sample"
SAMPLE_FILE = Path(__file__).with_name("sample.txt")
SAMPLE_ORIGIN = "sample (60 model-written stories, not TinyStories)"
MAX_ONE_DOCUMENT_BYTES = 50_000  # a larger file is always treated as a collection
PROJECT_DOCS = re.compile(r"(readme|licen[cs]e|changelog|contributing)\b", re.IGNORECASE)
TEST_SPLIT = re.compile(r"(?<![a-z])test(?![a-z])", re.IGNORECASE)
DATASETS_METADATA = re.compile(r"(dataset_info|dataset_dict|state)\.json|cache-\w+\.arrow")
# These may hold a user's text too, though a directory's files of these types are never read.
OTHER_TEXT_FORMATS = (
    *("", ".text", ".rst", ".tex", ".html", ".htm", ".xml"),
    *(".rtf", ".doc", ".docx", ".odt", ".epub", ".pdf", ".xlsx"),
)

log = logging.getLogger(__name__)


@dataclass
class LocalData:
    """The files of a local dataset, by split."""

    name: str
    train_files: list[File]
    validation_files: list[File]
    reader: Reader
    one_document_per_file: bool = False

    @cached_property
    def version(self) -> str:
        """A hash of the contents: a moved corpus stays cached, and an edited one does not."""
        digest = hashlib.sha256(f"{len(self.train_files)} {self.one_document_per_file}".encode())
        for file in self.train_files + self.validation_files:
            with report_read_errors(file), file.open_raw() as stream:
                digest.update(file.format.encode() + hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def train(self, limit: int | None = None) -> Iterator[str]:
        return itertools.islice(self._read(self.train_files), limit)

    def validation(self, limit: int | None = None) -> Iterator[str] | None:
        if self.validation_files:
            return itertools.islice(self._read(self.validation_files), limit)
        if files := list(filter(self.reader.has_validation_split, self.train_files)):
            return itertools.islice(self._read(files, "validation"), limit)
        return None

    def _read(self, files: list[File], split: str = "train") -> Iterator[str]:
        for file in files:
            one_document = self.one_document_per_file and file.size <= MAX_ONE_DOCUMENT_BYTES
            yield from self.reader.read(file, one_document, split)


Data = LocalData | HubData


def find_data(
    name: str,
    column: str | None = None,
    *,
    encoding: str | None = None,
    separator: str | None = None,
) -> Data:
    """Return the dataset that `name` refers to, without reading its documents yet."""
    reader = Reader(column, validate_encoding(encoding) if encoding else None, separator)
    if separator is not None and (not separator.strip() or "\n" in separator):
        raise UserError(
            f"--separator must be one of {', '.join(NAMED_SEPARATORS)}, or text within a line."
        )
    path = Path(name).expanduser()
    if name == SAMPLE:
        data = LocalData(SAMPLE_ORIGIN, [File.on_disk(SAMPLE_FILE)], [], reader)
    elif name and path.is_dir():
        files = sorted(map(File.on_disk, filter(Path.is_file, path.rglob("*"))), key=get_sort_key)
        data = _select_files(path.resolve().name, path, files, reader)
    elif path.is_file():
        file = File.on_disk(path)
        if (members := list_archive(file)) is None:
            data = LocalData(path.name, [file], [], reader)
        else:
            data = _select_files(path.name, _find_archive_root(path, members), members, reader)
    else:
        require_data(name)
        return HubData(name, reader)
    if separator and separator != "line":
        _check_separator_occurs(data, separator)
    return data


def require_data(name: str) -> None:
    """Reject a name that is neither a path, a Hub id nor `sample`."""
    path = Path(name).expanduser()
    if not (name == SAMPLE or (name and path.is_dir()) or path.is_file() or is_hub_id(name)):
        raise UserError(f"No such file or directory: {name}. Give a path, a Hub id or `sample`.")


def read_evaluation_documents(
    name: str,
    column: str | None = None,
    *,
    encoding: str | None = None,
    separator: str | None = None,
) -> Iterator[str]:
    """Yield each non-empty, cleaned document of the validation split, or else of all the data."""
    data = find_data(name, column, encoding=encoding, separator=separator)
    is_empty, undecodable_count = True, 0
    for raw in data.validation() or data.train():
        if data.reader.is_undecodable(raw):
            undecodable_count += 1
        elif text := fix_mojibake(normalize_whitespace(raw)):
            is_empty = False
            yield text
    if undecodable_count:
        log.warning(f"Dropped {undecodable_count:,} documents that do not decode as {encoding}.")
    if is_empty:
        raise UserError(f"{name} contains no text to score.")


def _check_separator_occurs(data: LocalData, separator: str) -> None:
    """Reject a separator that never occurs, since a typo would merge all the documents."""
    plain = [
        file
        for file in data.train_files + data.validation_files
        if file.format not in TABLE_FORMATS
    ]
    if separator not in NAMED_SEPARATORS and any(
        file.format in CSV_FORMATS for file in data.train_files
    ):
        return  # it is their delimiter, which is checked as they are read
    if not plain:
        raise UserError(f"--separator is for plain text, and {data.name} has a document per row.")
    if separator in NAMED_SEPARATORS:
        return
    for file in plain:
        with report_read_errors(file):
            if any(separator in line for line in data.reader.decode_file(file).lines()):
                return
    raise UserError(
        f"{data.name} has no {separator!r} in it. "
        f"Give --separator one of {', '.join(NAMED_SEPARATORS)}, or the text between documents."
    )


def _select_files(name: str, directory: PurePath, files: list[File], reader: Reader) -> LocalData:
    """Choose which files of a directory or an archive to read, and for which split."""
    visible = [file for file in files if _is_visible(file, directory)]
    if not (files := _filter_data_files(visible, directory)):
        # Archives next to other data files are usually duplicates of them.
        archives = [file for file in visible if file.format in ARCHIVE_FORMATS]
        members = [member for archive in archives for member in list_archive(archive) or ()]
        if len(archives) == 1 and members:
            directory = _find_archive_root(archives[0].path, members)
        visible_members = [file for file in members if _is_visible(file, directory)]
        visible = [file for file in visible if file.format not in ARCHIVE_FORMATS] + visible_members
        files = _filter_data_files(visible_members, directory)
    if not files:
        raise UserError(f"{name} contains no {', '.join(FORMATS)} file.")

    splits = _find_splits(directory, files)
    train, validation = splits or (files, [])
    read = {*train, *validation}
    if unread := [
        file
        for file in visible
        if file not in read and not DATASETS_METADATA.fullmatch(file.path.name)
    ]:
        _check_skipped_files(name, directory, train, validation, unread)
        log.info(
            f"Not reading {len(unread):,} of the files in {name}, such as {unread[0].path.name}."
        )
    in_train_directory = all(
        file.path.parent.name.lower().startswith("train") and file.path.parent != directory
        for file in train
    )
    one_document_per_file = len(train) > 1 and (not splits or in_train_directory)
    return LocalData(name, train, validation, reader, one_document_per_file)


def _check_skipped_files(
    name: str, directory: PurePath, train: list[File], validation: list[File], unread: list[File]
) -> None:
    """Raise `UserError` if the `unread` text files are much larger than the selected ones."""
    read = train + validation
    skipped = [
        file
        for file in unread
        if file.format in (*FORMATS, *ARCHIVE_FORMATS, *OTHER_TEXT_FORMATS)
        and not PROJECT_DOCS.match(file.path.name)
        and not TEST_SPLIT.search(file.path.relative_to(directory).as_posix())
    ]
    read_bytes, skipped_bytes = (sum(file.size for file in files) for files in (read, skipped))
    if validation:  # the directory may also contain the unsplit source file
        exceeds_limit = skipped_bytes > 2 * read_bytes
    else:
        exceeds_limit = skipped_bytes > read_bytes or len(skipped) > 5 * len(read)
    if exceeds_limit:
        raise UserError(
            f"The data in {name} could be {_describe_files(read)} or {_describe_files(skipped)}. "
            "Give --data one file, or a directory with only the files that you mean."
        )


def _describe_files(files: list[File]) -> str:
    largest = max(files, key=lambda file: file.size).path.name
    others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
    return f"{largest}{others} ({sum(file.size for file in files):,} bytes)"


def _is_visible(file: File, directory: PurePath) -> bool:
    parts = file.path.parts[len(directory.parts) :]
    return not any(part[0] == "." or part == "__MACOSX" for part in parts)


def _find_archive_root(archive: PurePath, files: list[File]) -> PurePath:
    """Return the deepest directory that contains all the visible files of an archive."""
    directories = [file.path.parent for file in files if _is_visible(file, archive)]
    return PurePath(os.path.commonpath(directories)) if directories else archive


def _filter_data_files(files: list[File], directory: PurePath) -> list[File]:
    if any(file.format == ".arrow" for file in files):
        files = [file for file in files if not DATASETS_METADATA.fullmatch(file.path.name)]
    data = [file for file in files if file.format in (".txt", *TABLE_FORMATS)]
    # Next to tables or named splits, Markdown is documentation and not data.
    if any(file.format in TABLE_FORMATS for file in data) or (
        data and _find_splits(directory, data)
    ):
        return data
    return [
        file
        for file in files
        if file.format == ".txt"
        or (file.format in MARKDOWN_FORMATS and not PROJECT_DOCS.match(file.path.name))
    ]


def _find_splits(directory: PurePath, files: list[File]) -> tuple[list[File], list[File]] | None:
    """Return the training and validation files, or None if the names show no splits.

    Examples are train.txt, stories.valid.txt, data/train-00000-of-00004.parquet and train/a.txt.
    """
    names = {
        file: file.path.relative_to(directory).as_posix().lower().removeprefix("data/")
        for file in files
    }

    def match_files(*words: str, at_start: bool) -> list[File]:
        word = f"(?:{'|'.join(words)})"
        pattern = rf"^{word}(?:[-_]?\d|[./])" if at_start else rf"(?<![a-z]){word}(?![a-z])"
        return [file for file in files if re.search(pattern, names[file].partition("/")[0] + "/")]

    for at_start in (True, False):
        train = match_files(*SPLIT_NAMES["train"], at_start=at_start)
        validation = match_files(*SPLIT_NAMES["validation"], at_start=at_start)
        assigned = {*train, *validation, *match_files("test", at_start=at_start)}
        others = [file for file in files if file not in assigned]
        # Among many stories, the-train.txt is not a split.
        if (train and not others) or (validation and at_start):
            return train or others, validation
    return None
