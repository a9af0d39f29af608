"""Build the wheel, install it outside the checkout, and use it."""

import os
import subprocess
import sys
import urllib.request

import pytest

import randombody
from tests.support import ROOT, TINY_STORIES, find_free_port, flags, serving

# Saved as app.py, which users may call their own scripts although we have a package `app`.
SCRIPT = f"""
import randombody

print(*randombody.load("stories-random").generate(["Once upon a"], top_k=1, max_tokens=1))
randombody.train(**{TINY_STORIES}, steps=2)
small = dict(width=16, steps=2, threads=1)
model = randombody.train(task="addition", **small)
rows = randombody.sweep(dict(seed=[0, 1]), task="dyck", **small, out="runs/seeds")
print(list(model.trace("12+30").hidden.shape), len(rows))
"""


def run_pip(*arguments):
    command = [sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--no-index"]
    subprocess.run(command, check=True)


def get_modification_times(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path: path.stat().st_mtime_ns for path in files}


@pytest.mark.slow
def test_installed_wheel_runs_without_modifying_package(tmp_path):
    site, working_directory = tmp_path / "site", tmp_path / "work"
    run_pip("wheel", "--no-build-isolation", "--wheel-dir", working_directory, ROOT)
    run_pip("install", "--no-compile", "--target", site, *working_directory.glob("*.whl"))
    before = get_modification_times(site)
    python_path = os.pathsep.join([str(site), str(ROOT / "tests/startup")])
    outside_checkout = {"cwd": working_directory, "env": os.environ | {"PYTHONPATH": python_path}}

    def run_python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], text=True, **outside_checkout)

    assert run_python("-c", "import app; print(app.__file__)").startswith(str(site))
    (working_directory / "app.py").write_text(SCRIPT)
    assert run_python("app.py") == " time\n[3, 33, 16] 2\n"

    # The app.py in the current directory must not be run in place of our package.
    assert run_python("-m", "randombody", "solve", "addition-random", "12+30").split()[-1] == "42"
    launcher = ["-m", "accelerate.commands.launch", "-m", "randombody"]
    run_python(*launcher, "train-lm", *flags(**TINY_STORIES, steps=2, out="runs/launched"))
    assert randombody.load(working_directory / "runs/launched").history[-1]["step"] == 2

    demo = [sys.executable, site / "bin/randombody", "demo", "runs/stories-random", "--no-training"]
    with (
        serving([*demo, "--port", str(find_free_port())], **outside_checkout) as url,
        urllib.request.urlopen(f"{url}config") as response,
    ):
        page = response.read().decode()
    assert all(part in page for part in ("stories-random (yours)", "target-dyck", "Four tasks"))
    assert "tab-stories" in page and "tab-train" not in page
    assert get_modification_times(site) == before
