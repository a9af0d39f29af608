"""The timed workload for a story model's `evaluate`."""

from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.random_text import write_stories
from benchmarks.timing import StepIterator

DOCUMENT_COUNT = 64


@contextmanager
def set_up_evaluation(model: Path | str, threads: int) -> StepIterator:
    """Time `evaluate` on `DOCUMENT_COUNT` generated stories. The unit is a document."""
    from app.cli import limit_openmp_spinning

    limit_openmp_spinning()
    import torch

    import randombody
    from lm.stories.model import StoryModel

    torch.set_num_threads(threads)
    loaded = randombody.load(model)
    assert isinstance(loaded, StoryModel)
    with TemporaryDirectory() as directory:
        path = write_stories(Path(directory, "stories.txt"), DOCUMENT_COUNT)
        yield lambda: loaded.evaluate(path)["documents"]
