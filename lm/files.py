"""File writes that never leave half a file after a crash or on a full disk."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lm.errors import UserError, get_first_line


def is_nonempty_dir(path: Path) -> bool:
    """Return whether `path` is a directory with contents. A file in its place counts too."""
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


@contextmanager
def create_output_dir(directory: Path) -> Iterator[None]:
    """Create an empty directory for the block to fill, and empty it if the block fails."""
    if is_nonempty_dir(directory):
        raise UserError(f"{directory} already exists. Choose a new or empty directory.")
    existed = directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with report_write_errors(directory):
            yield
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        if existed:
            directory.mkdir(exist_ok=True)
        raise


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write to a temporary file beside `path`, then rename it to `path`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with report_write_errors(path):
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            _rename_with_retries(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _rename_with_retries(source: Path, target: Path) -> None:
    # Windows refuses to replace a file while another process is reading it.
    for _ in range(20):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.1)
    source.replace(target)


@contextmanager
def report_write_errors(path: Path, hint: str = "") -> Iterator[None]:
    """Turn an `OSError` into a `UserError` that names `path`, which a full disk's does not."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or get_first_line(error)
        raise UserError(f"Could not write {path}: {cause}. {hint}".rstrip()) from error
