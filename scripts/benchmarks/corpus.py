"""Measure the wall time, CPU time and peak memory of preparing a generated corpus.

Run it from the scripts directory: `python -m benchmarks.corpus`.
"""

import argparse
import json
import logging
import os
import tempfile
import time
from pathlib import Path

from benchmarks.random_text import write_corpus
from benchmarks.timing import get_peak_mb, run_in_subprocess
from lm.text.corpus import prepare_corpus
from lm.text.sources import find_data

VOCAB_SIZE = 4096


def measure_preparation(path: Path, cache_directory: Path) -> dict[str, float | str]:
    """Prepare the corpus at `path` in an empty `cache_directory`."""
    os.environ["RANDOMBODY_CACHE"] = str(cache_directory)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    corpus = prepare_corpus(find_data(str(path)), VOCAB_SIZE)
    return {
        "megabytes": round(path.stat().st_size / 1e6, 1),
        "documents": corpus.metadata["counts"]["train"],
        "tokens": len(corpus.train),
        "fingerprint": corpus.metadata["fingerprint"],
        "wall_seconds": round(time.perf_counter() - wall_start, 2),
        "cpu_seconds": round(time.process_time() - cpu_start, 2),
        "peak_memory_mb": round(get_peak_mb()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200, help="the size of the corpus")
    megabytes = parser.parse_args().megabytes
    if megabytes < 1:
        parser.error(f"--megabytes must be at least 1, not {megabytes}.")
    with tempfile.TemporaryDirectory() as directory:
        path = write_corpus(Path(directory, "stories.txt"), megabytes * 10**6)
        result = run_in_subprocess(measure_preparation, path, Path(directory, "cache"))
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
