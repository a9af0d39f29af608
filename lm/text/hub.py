"""Stream a dataset from the Hugging Face Hub."""

import io
import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import Any

from lm.errors import UserError, get_first_line
from lm.hub_client import use_download_client
from lm.text.columns import extract_texts
from lm.text.files import ARCHIVE_FORMATS, File, get_file_format, list_archive
from lm.text.json_rows import SPLIT_NAMES
from lm.text.progress import show_progress
from lm.text.readers import FORMATS, Reader, read_parquet

REQUEST_BYTES = 2 << 20
BUILDER_NAMES = {
    ".txt": "text",
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".parquet": "parquet",
}
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

log = logging.getLogger(__name__)


def is_hub_id(name: str) -> bool:
    """Return whether this is OWNER/NAME or OWNER/NAME:CONFIG, and not a mistyped local path."""
    repo_id = name.partition(":")[0]
    path = Path(repo_id)
    in_local_dir = path.parent.is_dir() or path.parent.name == "runs"
    is_local = in_local_dir or get_file_format(path) in FORMATS + ARCHIVE_FORMATS
    return bool(HUB_ID.fullmatch(repo_id)) and not is_local


class HubError(UserError):
    """A dataset could not be fetched from the Hub."""


class HubUnreachableError(HubError):
    """The Hub sent no HTTP response."""


@dataclass
class HubData:
    """A dataset on the Hub, of which only the documents that are read get downloaded."""

    name: str  # OWNER/NAME or OWNER/NAME:CONFIG
    reader: Reader

    @property
    def repo_id(self) -> str:
        return self.name.partition(":")[0]

    @cached_property
    def version(self) -> str:
        """The repository's latest commit."""
        from huggingface_hub import HfApi
        from huggingface_hub.errors import OfflineModeIsEnabled
        from huggingface_hub.utils import httpx

        with _wrap_hub_errors(self.name):
            try:
                return str(HfApi().dataset_info(self.repo_id).sha)
            except (httpx.TransportError, OfflineModeIsEnabled) as error:
                raise HubUnreachableError(
                    f"Could not reach the Hub for {self.name}: {get_first_line(error)}."
                ) from error

    def train(self, limit: int | None = None) -> Iterator[str]:
        if "train" not in self._shards:
            raise UserError(f"{self.name} has no train split, only {', '.join(self._shards)}.")
        return self._download("train", limit)

    def validation(self, limit: int | None = None) -> Iterator[str] | None:
        for split in SPLIT_NAMES["validation"]:
            if split in self._shards:
                return self._download(split, limit)
        return None

    @property
    def _shards(self) -> dict[str, list[str]]:
        """The URLs of each split's files."""
        return dict(self._builder.config.data_files)

    @cached_property
    def _builder(self) -> Any:
        import datasets

        config, revision = self.name.partition(":")[2] or None, self.version
        # The Hub client already retries. Twenty more retries would delay a connection error.
        datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 1
        with _wrap_hub_errors(self.name):
            try:
                return datasets.load_dataset_builder(self.repo_id, config, revision=revision)
            except ValueError as error:
                configs = datasets.get_dataset_config_names(self.repo_id, revision=revision)
                if config in configs or (config is None and len(configs) < 2):
                    raise
                reason = f"has no config {config!r}" if config else "has several configs"
                raise UserError(
                    f"{self.repo_id} {reason}. Name one of {', '.join(configs[:20])}, "
                    f"as in {self.repo_id}:{configs[0]}."
                ) from error

    def _download(self, split: str, limit: int | None) -> Iterator[str]:
        with _wrap_hub_errors(self.name):
            documents = itertools.islice(self._read_documents(split), limit)
            yield from show_progress(documents, f"Downloading {split}", limit)

    def _read_documents(self, split: str) -> Iterator[str]:
        # `datasets` infers one builder for all configs, whose formats may differ.
        extension, reader = get_file_format(PurePath(self._shards[split][0])), self.reader
        builder_name = BUILDER_NAMES.get(extension, self._builder.name)
        texts = map(reader.decode_file, self._list_files(split))
        if builder_name == "text":
            lines = (line for text in texts for line in text.lines())
            return reader.read_lines(line.removesuffix("\n") + "\n" for line in lines)
        if reader.separator not in (None, "line") and builder_name != "csv":
            raise UserError(
                f"--separator is for plain text, and {self.name} has a document per row."
            )
        if builder_name in ("csv", "json"):
            return itertools.chain.from_iterable(map(reader.read_text, texts))
        if reader.encoding not in (None, "utf-8"):
            raise UserError(f"--encoding is for text, CSV and JSON, and {self.name} has none.")
        if builder_name == "parquet":
            return reader.read_cells(self._read_parquet_texts(split))
        rows = self._builder.as_streaming_dataset(split)
        return reader.read_cells(extract_texts(rows, reader.column, self.name))

    def _list_files(self, split: str) -> Iterator[File]:
        """Yield the files of `split`, with each archive replaced by its data files."""
        for url in self._shards[split]:
            path = PurePath(self.repo_id, url.partition("@")[2].partition("/")[2])
            file = File(path, 0, partial(_open_url, url))
            if file.format in ARCHIVE_FORMATS:
                for member in list_archive(file) or ():
                    is_hidden = member.path.name.startswith(".")
                    if member.format in FORMATS and member.format != ".md" and not is_hidden:
                        yield member
            else:
                yield file

    def _read_parquet_texts(self, split: str) -> Iterator[str]:
        # `datasets` reads Parquet far ahead, on Arrow's threads, and a read that is still in
        # flight when Python exits aborts it (apache/arrow#45214).
        for url in self._shards[split]:
            with _open_url(url) as shard:
                yield from read_parquet(shard, self.reader.column, self.name)


def _open_url(url: str) -> Any:
    import fsspec

    filesystem, path = fsspec.url_to_fs(url)
    return io.BufferedReader(filesystem.open(path, block_size=REQUEST_BYTES))


@contextmanager
def _wrap_hub_errors(name: str) -> Iterator[None]:
    """Use the download client, and turn any failure into `HubError`."""
    try:
        with use_download_client():
            yield
    except UserError:
        raise
    except Exception as error:  # the Hub's clients share no base class of errors
        reason = (getattr(error, "server_message", None) or get_first_line(error)).splitlines()[0]
        raise HubError(f"Could not fetch {name} from the Hub: {reason.rstrip('.')}.") from error
