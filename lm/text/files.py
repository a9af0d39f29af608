"""Open a user's files as byte streams, whether on disk or in an archive, compressed or not."""

import bz2
import csv
import gzip
import io
import lzma
import re
import shutil
import sys
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any, Self

from lm.errors import UserError, get_first_line

BLOCK_SIZE = 1 << 20
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
ARCHIVE_FORMATS = (".zip", ".tar", ".tgz", ".tbz2", ".txz")
CORRUPT_DATA_ERRORS: tuple[type[Exception], ...] = (
    zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
)
if sys.version_info >= (3, 14):  # from which `zipfile` reads Zstandard
    from compression.zstd import ZstdError

    CORRUPT_DATA_ERRORS += (ZstdError,)


def _open_with_arrow(codec: str, stream: IO[bytes]) -> IO[bytes]:
    from pyarrow import CompressedInputStream

    return io.BufferedReader(CompressedInputStream(stream, codec))


# Keyed by magic number, because downloads often have the wrong extension.
DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": partial(_open_with_arrow, "zstd"),
    rb"\x04\x22\x4d\x18": partial(_open_with_arrow, "lz4"),
}


def get_file_format(path: PurePath) -> str:
    """Return the extension in lower case, ignoring compression: ".csv" for "a.CSV.gz"."""
    name = PurePath(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSED_SUFFIXES else name).suffix


@dataclass(frozen=True, eq=False)
class File:
    """A file on disk, or a member of an archive, with a path such as "stories.zip/1.txt"."""

    path: PurePath
    size: int  # in bytes, before `open` decompresses it
    open_raw: Callable[[], Any]

    @classmethod
    def on_disk(cls, path: Path) -> Self:
        return cls(path, path.stat().st_size, partial(path.open, "rb"))

    def __str__(self) -> str:
        return str(self.path)

    @property
    def format(self) -> str:
        return get_file_format(self.path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file for reading, and decompress it if it is compressed."""
        with self.open_raw() as raw:
            start = raw.peek(16)
            for magic, decompress in DECOMPRESSORS.items():
                if re.match(magic, start):
                    with decompress(raw) as stream:
                        yield stream
                    return
            yield raw

    @contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """Open the file for random access, through a temporary copy if it is compressed."""
        with self.open() as stream:
            if isinstance(stream, io.BufferedReader) and stream.seekable():
                yield stream
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                yield copy


def list_archive(file: File) -> list[File] | None:
    """Return the members of a zip or tar archive, or None if the file is neither."""
    with report_read_errors(file), ExitStack() as stack:
        with file.open() as stream:
            header = stream.read(tarfile.BLOCKSIZE)
        is_zip = header.startswith((b"PK\x03\x04", b"PK\x05\x06"))
        is_tar = header[257:263] in (b"ustar\0", b"ustar ") and b"\0" in header
        if not (is_zip or is_tar):
            return None
        stream = stack.enter_context(file.open_seekable())
        archive, members = _open_zip(file, stream) if is_zip else _open_tar(file, stream)
        # The members refer to the archive, so the stream stays open while any is in use.
        weakref.finalize(archive, stack.pop_all().close)
        return members


def _open_zip(file: File, stream: IO[bytes]) -> tuple[object, list[File]]:
    archive = zipfile.ZipFile(stream)
    entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    if any(entry.flag_bits & 1 for entry in entries):
        raise UserError(f"{file} is encrypted. Extract it first.")
    members = [
        File(file.path / entry.filename.lstrip("/"), entry.file_size, partial(archive.open, entry))
        for entry in entries
    ]
    return archive, sorted(members, key=get_sort_key)


def _open_tar(file: File, stream: IO[bytes]) -> tuple[object, list[File]]:
    archive = tarfile.TarFile(fileobj=stream)
    members = [
        File(file.path / entry.name.lstrip("/"), entry.size, partial(archive.extractfile, entry))
        for entry in archive
        if entry.isfile()
    ]
    # tarfile mistakes a truncated or damaged header for the end, which only zeros may follow.
    padding = stream.read(BLOCK_SIZE)
    if not padding or any(padding):
        raise UserError(f"{file} is truncated or corrupt.")
    return archive, members


def get_sort_key(file: File) -> tuple[str, PurePath]:
    """Sort numbers by value, so that story-2 comes before story-10."""
    name = file.path.as_posix().lower()
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), name), file.path


@contextmanager
def report_read_errors(path: Path | File) -> Iterator[None]:
    """Turn any error in reading a user's file into a `UserError` that names the file."""
    try:
        yield
    except UserError:
        raise
    except EOFError as error:
        raise UserError(f"{path} is truncated: its compressed data ends early.") from error
    except MemoryError as error:
        raise UserError(f"There is not enough memory to read {path}. Split it.") from error
    except FileNotFoundError as error:
        raise UserError(f"No such file: {path}.") from error
    except CORRUPT_DATA_ERRORS as error:
        raise UserError(f"{path} is truncated or corrupt: {get_first_line(error)}.") from error
    except (OSError, ValueError, NotImplementedError, csv.Error) as error:
        raise UserError(f"Could not read {path}: {get_first_line(error)}.") from error
