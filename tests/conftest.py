import gc
import os
import sys

import pytest
import torch
from accelerate.state import AcceleratorState
from huggingface_hub import constants
from hypothesis import settings

from tests.support import TABLES_RUN, train_stories

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would scan all of torch's and Gradio's objects again


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Tests have caches of their own, and reach no Hub but the stand-in that they start."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(
        RANDOMBODY_CACHE=str(home / "corpora"),
        HF_HOME=str(home / "huggingface"),
        HF_HUB_OFFLINE="1",
        GRADIO_ANALYTICS_ENABLED="False",
        OMP_NUM_THREADS="1",  # for subprocesses, since each core already runs a test
    )
    for phase in ("ETAG", "DOWNLOAD"):  # the client has already read the user's values
        os.environ.pop(f"HF_HUB_{phase}_TIMEOUT", None)
        default = getattr(constants, f"DEFAULT_{phase}_TIMEOUT")
        setattr(constants, f"HF_HUB_{phase}_TIMEOUT", default)
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        os.environ["GLOO_SOCKET_IFNAME"] = loopback


@pytest.fixture(scope="session")
def story_run(tmp_path_factory):
    """A tiny finished run. Copy it before changing it."""
    return train_stories(tmp_path_factory.mktemp("runs") / "tiny", steps=30)


@pytest.fixture(scope="session")
def tables_run(tmp_path_factory):
    """The same, with lookup tables and swapped names."""
    return train_stories(tmp_path_factory.mktemp("runs") / "tables", **TABLES_RUN)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns its status, output and errors."""
    from app.cli import main

    def run(*words):
        capsys.readouterr()
        try:
            main([str(word) for word in words])
            status = 0
        except SystemExit as leaving:
            status = leaving.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def small_test_sets(monkeypatch):
    """Shrink the sampled test sets, which would otherwise take most of a tiny run's time."""
    for module in ("task", "problems", "tasks.addition", "tasks.long_addition", "tasks.imitation"):
        monkeypatch.setattr(f"synthetic.{module}.TEST_SET_SIZE", 50)
    monkeypatch.setattr("synthetic.tasks.composition.MAX_EXHAUSTIVE_TEST", 50)


@pytest.fixture(autouse=True)
def reset_accelerate():
    """A test that builds a trainer itself would otherwise fix the precision of the later ones."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
