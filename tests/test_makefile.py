"""Test the Makefile with a fake Python that records what pip is asked to install."""

import os
import shutil
import subprocess

import pytest

from tests.support import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix" or not shutil.which("make"), reason="no make"),
]

FAKE_PYTHON = """#!/bin/sh
case "$*" in
  *print*version_info*) echo "$VERSION";;
  *exit*version_info*) [ "$FAIL" != version ];;
  "-m venv"*) [ "$3" = --clear ] && rm -rf .venv
    mkdir -p .venv/bin; cp "$0" .venv/bin/python
    [ "$FAIL" != venv ] && touch ".venv/bin/pip$VERSION";;
  *--index-url*) echo "torch from $7" >> installed; [ "$FAIL" != torch ];;
  *--editable*) echo project >> installed; [ "$FAIL" != project ];;
esac
"""
TORCH_AND_PROJECT = ["torch from cpu", "project"]


@pytest.fixture(params=[".venv/has-app", ".venv/has-tests"])
def make(request, tmp_path):
    """Return a function that runs make, and returns its success and what it tried to install."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "python").write_text(FAKE_PYTHON)
    (tmp_path / "python").chmod(0o755)

    def run(*arguments, fail="", version="3.15"):
        (tmp_path / "installed").write_text("")
        command = ["make", request.param, "PYTHON=./python", *arguments]
        environment = {"PATH": os.environ["PATH"], "FAIL": fail, "VERSION": version}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        return result.returncode == 0, (tmp_path / "installed").read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("arguments", "installed"),
    [
        ([], TORCH_AND_PROJECT),
        (["TORCH_INDEX=cpu"], TORCH_AND_PROJECT),
        (["TORCH_INDEX="], ["project"]),
    ],
)
def test_persist_and_clear_torch_index(make, arguments, installed):
    assert make("TORCH_INDEX=cpu", fail="torch") == (False, ["torch from cpu"])
    assert make(*arguments) == (True, installed)
    assert make(*arguments) == (True, [])


def test_set_index_after_failed_install(make):
    assert make(fail="project") == (False, ["project"])
    assert make("TORCH_INDEX=cpu") == (True, TORCH_AND_PROJECT)


def test_changed_constraints_reinstall_from_the_same_index(make):
    assert make("TORCH_INDEX=cpu") == (True, TORCH_AND_PROJECT)
    assert make("--assume-new=constraints.txt") == (True, TORCH_AND_PROJECT)


def test_recreate_incomplete_venv(make, tmp_path):
    assert make(fail="venv") == (False, [])
    assert make() == (True, ["project"])
    assert (tmp_path / ".venv/bin/pip3.15").exists()


def test_python_version_change_recreates_venv(make, tmp_path):
    assert make("TORCH_INDEX=cpu", version="3.12") == (True, TORCH_AND_PROJECT)
    assert make() == (True, TORCH_AND_PROJECT)
    assert not (tmp_path / ".venv/bin/pip3.12").exists()
    assert make() == (True, [])


def test_failed_venv_recreation_preserves_torch_index(make):
    assert make("TORCH_INDEX=cpu", version="3.12") == (True, TORCH_AND_PROJECT)
    assert make(fail="venv") == (False, [])
    assert make() == (True, TORCH_AND_PROJECT)


def test_unsupported_python_preserves_venv(make):
    assert make() == (True, ["project"])
    assert make(version="3.11", fail="version") == (False, [])
    assert make() == (True, [])
