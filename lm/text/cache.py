"""The token cache: one directory per corpus, written atomically and verified by checksums."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

CHECKSUMS_FILE = "checksums.json"
LOCK_FILE = ".lock"
SCRATCH_PREFIX = ".partial-"


def get_cache_root() -> Path:
    if override := os.environ.get("RANDOMBODY_CACHE"):
        return Path(override).expanduser()
    return user_cache_path("randombody", appauthor=False)


def is_intact(directory: Path) -> bool:
    """Return whether the directory exists and its files match their recorded checksums."""
    try:
        recorded = json.loads((directory / CHECKSUMS_FILE).read_bytes())
        return bool(recorded) and recorded == _compute_checksums(directory, recorded)
    except (OSError, ValueError, TypeError):
        return False


@contextmanager
def create_scratch_dir(root: Path) -> Iterator[Path]:
    """Yield a temporary directory, locked to mark it as in use for other processes."""
    root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with FileLock(root / LOCK_FILE):  # so that no clean-up sees it before it is locked
            scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=root))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            stack.enter_context(FileLock(scratch / LOCK_FILE))
        yield scratch


def remove_stale_scratch_dirs(root: Path) -> None:
    """Delete the scratch directories of killed processes, whose locks were released."""
    for scratch in root.glob(f"{SCRATCH_PREFIX}*"):
        # A lock that is held raises an OSError, as does a cache that is read-only.
        with suppress(OSError), FileLock(root / LOCK_FILE):
            with FileLock(scratch / LOCK_FILE, blocking=False):
                pass
            shutil.rmtree(scratch)


def publish(source: Path, directory: Path) -> None:
    """Move `built` to `directory`, unless another process has just put the same corpus there."""
    names = sorted(path.name for path in source.iterdir())
    (source / CHECKSUMS_FILE).write_text(json.dumps(_compute_checksums(source, names)), "utf-8")
    with FileLock(directory.parent / LOCK_FILE):
        if not is_intact(directory):
            if directory.exists():
                directory.rename(source.with_name("damaged"))
            source.rename(directory)


def _compute_checksums(directory: Path, names: list[str]) -> dict[str, str]:
    def hash_file(name: str) -> str:
        with (directory / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return {name: hash_file(name) for name in names}
