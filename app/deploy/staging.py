"""Assemble a Gradio Space in a directory, and upload it."""

import inspect
import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from app.deploy.public_copy import copy_run
from app.registry import load_user_models
from lm import sharing
from lm.bodies import BODIES, HuggingFaceBody
from lm.errors import UserError
from lm.files import create_output_dir
from lm.model.body import Body
from lm.plugins import find_class
from lm.provenance import get_sources
from lm.runs import RunRecord
from randombody import catalog
from synthetic.task import Task
from synthetic.tasks import TASKS

ZERO_GPU = "zero-a10g"
ZERO_GPU_CONDITIONS = "A free account needs a verified email address and must be 30 days old."
PACKAGES = ("app", "lm", "randombody", "synthetic")
PUBLISHED_PATTERNS = (
    *(f"{package}/**/*.py" for package in PACKAGES),
    *(f"app/**/*.{suffix}" for suffix in ("css", "html", "js", "svg")),
    "lm/text/sample.txt",
)
SHIPPED_PATTERNS = (  # --only-mine excludes these
    *(f"randombody/models/*/{name}" for name in sharing.SHARED_FILES),
    "randombody/results/records/*.json",
    "randombody/results/figures/*.svg",
)
CLASSES_DIR = "classes"
FLAGS_FILE = "demo-flags.json"  # the entry point passes its contents to `demo`
ENTRY_POINT = Path(__file__).with_name("space.py")  # app.py would shadow the package `app`
# ZeroGPU supports both, and the Hub's builder allows no newer torch on any hardware.
PYTHON_VERSION, TORCH_VERSION = "3.12.12", "2.13.0"
# These decide how text and weights are read, and nothing that the builder installs depends on them.
PINNED_PACKAGES = ("accelerate", "datasets", "ftfy", "safetensors", "tokenizers")
README = """---
title: "{title}"
emoji: "🎲"
colorFrom: "blue"
colorTo: "yellow"
sdk: gradio
sdk_version: {gradio_version}
python_version: "{python_version}"
app_file: {app_file}
{license_line}short_description: "Transformers with a frozen, randomly initialised body"
---

# randombody

Transformers whose body stays frozen at its random initialisation, so that only the embedding and
unembedding matrices are trained, beside fully trained models for comparison.

The code is under the MIT licence.
"""
SHIPPED_MODELS_CREDIT = """
The shipped story models were trained on a part of TinyStories (Ronen Eldan and Yuanzhi Li, 2023;
CDLA-Sharing-1.0).
"""


class UserContent(NamedTuple):
    """The user's runs, the custom classes that they need, and what the Space leaves out."""

    runs: Sequence[str] = ()
    tasks: Sequence[str] = ()
    bodies: Sequence[str] = ()
    with_data: bool = False  # whether a run's table of pairs goes with it
    only_mine: bool = False
    no_training: bool = False


def deploy_space(
    name: str, content: UserContent, hardware: str, visibility: sharing.Visibility = "auto"
) -> str:
    """Create or update the Space, and return its URL."""
    if hardware == ZERO_GPU:
        payment_hint = f"{ZERO_GPU_CONDITIONS} It may also have used up its ZeroGPU Spaces."
    else:
        payment_hint = f"ZeroGPU is free: add --hardware {ZERO_GPU}. {ZERO_GPU_CONDITIONS}"
    with (
        sharing.get_authenticated_api(name, payment_hint) as api,
        tempfile.TemporaryDirectory() as directory,
    ):
        if api.repo_exists(name, repo_type="space"):  # an existing Space keeps its hardware
            runtime = api.get_space_runtime(name)
            # A sleeping Space reports only the hardware that was requested.
            hardware = runtime.requested_hardware or runtime.hardware or hardware
        records = stage(name, content, Path(directory))
        url = sharing.create_repo(
            api, name, "space", visibility, records, space_sdk="gradio", space_hardware=hardware
        )
        sharing.list_upload(Path(directory), PACKAGES)
        _upload_in_one_commit(api, name, Path(directory))
    return url


def _upload_in_one_commit(api: Any, name: str, directory: Path) -> None:
    """Replace the Space's files under `managed_prefixes`, and keep all other files.

    A Space builds each commit, and `upload_folder` would split this many files into several.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    files = (path for path in directory.rglob("*") if path.is_file())
    staged = {path.relative_to(directory).as_posix(): path for path in files}
    managed_prefixes = tuple(f"{directory}/" for directory in (*PACKAGES, "models", CLASSES_DIR))
    operations = [CommitOperationAdd(file, path) for file, path in staged.items()]
    for file in api.list_repo_files(name, repo_type="space"):
        if file.startswith(managed_prefixes) and file not in staged:
            operations.append(CommitOperationDelete(file))
    api.create_commit(name, operations, repo_type="space", commit_message="Deploy randombody")


def stage(name: str, content: UserContent, directory: Path) -> list[RunRecord]:
    """Write the Space's files into a new directory, and return the records of the user's runs."""
    sharing.require_hub_id(name)
    models = load_user_models(content.runs, content.tasks, content.bodies, content.only_mine)
    records = [model.run.record for model in models.values()]
    root = Path(catalog.__file__).parents[1]
    files = list_project_files(root, content.only_mine)
    with create_output_dir(directory):
        for path in files:
            destination = directory / path.relative_to(root)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination)
        for label, model in models.items():
            copy_run(model.run, directory / "models" / label, content.with_data)
        flags = _stage_custom_classes(content, directory / CLASSES_DIR)
        flags += ["--only-mine"] * content.only_mine + ["--no-training"] * content.no_training
        (directory / FLAGS_FILE).write_text(json.dumps(flags), "utf-8")
        shutil.copyfile(ENTRY_POINT, directory / ENTRY_POINT.name)
        licence = metadata.distribution("randombody").read_text("licenses/LICENSE")
        readme = README.format(
            title=name.partition("/")[2],
            gradio_version=metadata.version("gradio"),
            python_version=PYTHON_VERSION,
            app_file=ENTRY_POINT.name,
            license_line="" if any(map(get_sources, records)) else "license: mit\n",
        )
        if not content.only_mine:
            readme += SHIPPED_MODELS_CREDIT
        (directory / "LICENSE").write_text(licence or "MIT\n", "utf-8")
        (directory / "README.md").write_text(readme, "utf-8")
        bodies = {type(model.network.body) for model in models.values()}
        requirements = _build_requirements(with_transformers=HuggingFaceBody in bodies)
        (directory / "requirements.txt").write_text(requirements, "utf-8")
    return records


def list_project_files(root: Path, only_mine: bool = False) -> list[Path]:
    """Return the files to publish. The patterns keep a checkout's other files private."""
    patterns = PUBLISHED_PATTERNS if only_mine else PUBLISHED_PATTERNS + SHIPPED_PATTERNS
    return [path for pattern in patterns for path in root.glob(pattern)]


def _stage_custom_classes(content: UserContent, directory: Path) -> list[str]:
    """Copy each custom class's file, and return the `demo` flags that name the copies."""
    classes: list[tuple[str, type]] = []
    for spec in content.tasks:
        if spec not in TASKS:
            classes.append(("--task", find_class(spec, TASKS, Task)))
    for spec in content.bodies:
        if spec not in BODIES:
            classes.append(("--architecture", find_class(spec, BODIES, Body)))
    if not classes:
        return []

    directory.mkdir()
    flags = []
    sources: dict[str, Path] = {}
    for flag, cls in classes:
        source = Path(inspect.getfile(cls))
        if sources.setdefault(source.name, source) != source:
            raise UserError(f"Two of your classes are in files called {source.name}. Rename one.")
        shutil.copyfile(source, directory / source.name)
        flags += [flag, f"{CLASSES_DIR}/{source.name}:{cls.__name__}"]
    return flags


def _build_requirements(with_transformers: bool) -> str:
    """Return the Space's requirements.txt.

    The Hub installs it in one pip call with `gradio[oauth,mcp]`, `spaces` and a cap on torch. An
    exact pin of anything that those depend on can make that call unsolvable (the `mcp` extra caps
    pydantic), so such packages keep the ranges in pyproject.toml.
    """
    lines = []
    for requirement in metadata.requires("randombody") or ():
        if "extra ==" in requirement:
            continue
        name = re.split(r"[^\w.-]", requirement)[0]
        if name == "torch":
            lines.append(f"torch=={TORCH_VERSION}")
        elif name == "gradio" or name in PINNED_PACKAGES:  # the builder takes our Gradio version
            lines.append(f"{name}=={metadata.version(name).partition('+')[0]}")
        else:
            lines.append(requirement)
    if with_transformers:
        lines.append(f"transformers=={metadata.version('transformers')}")
    return "\n".join([*lines, "spaces"]) + "\n"  # the Hub chooses the version of `spaces`
