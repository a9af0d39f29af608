"""The progress bar of each stage of preparing a corpus."""

import logging
import sys
from collections.abc import Iterable, Iterator

from tqdm import tqdm

log = logging.getLogger(__name__)


def show_progress(
    documents: Iterable[str], description: str, total: int | None = None
) -> Iterator[str]:
    """Yield `documents`, and count them on stderr if the log level includes INFO."""
    yield from tqdm(
        documents,
        desc=description,
        total=total,
        unit=" documents",
        mininterval=0.1 if sys.stderr.isatty() else 10,
        disable=not log.isEnabledFor(logging.INFO),
    )
