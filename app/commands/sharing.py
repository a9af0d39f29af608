"""The commands that share models: `demo`, `export`, `push` and `deploy`."""

import tempfile
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from app.commands.inference import ModelName, Step
from lm.errors import UserError
from randombody import catalog

PrivateFlag = Annotated[bool, "make the repository private"]
PublicFlag = Annotated[bool, "make it public even if a run learned from local or private data"]
WithData = Annotated[bool, "also upload the problems and answers of a run trained with --pairs"]
OnlyMine = Annotated[bool, "leave out the shipped models, and the tabs that need them"]
NoTraining = Annotated[bool, "leave out the Train tab"]
CustomTasks = Annotated[tuple[str, ...], "your task classes: file.py:Name or package.module:Name"]
CustomBodies = Annotated[tuple[str, ...], "your body classes: file.py:Name or package.module:Name"]


@dataclass
class DemoOptions:
    """Serve the web app."""

    models: Annotated[tuple[str, ...], "runs or pairs to show beside the shipped models"] = ()
    _: KW_ONLY
    host: Annotated[str, "the address to listen on"] = "127.0.0.1"
    port: Annotated[int | None, "the port (default: the first free one from 7860)"] = None
    share: Annotated[bool, "also open a public link, through Gradio's tunnel"] = False
    root_path: Annotated[
        str | None, "the URL prefix behind a reverse proxy, such as /randombody"
    ] = None
    only_mine: OnlyMine = False
    no_training: NoTraining = False
    task: CustomTasks = ()
    architecture: CustomBodies = ()


def serve_demo(options: DemoOptions) -> None:
    from app import page, server
    from app.registry import load_registry

    def build_page() -> Any:
        models = load_registry(
            options.models, options.task, options.architecture, options.only_mine
        )
        return page.build(models, training=not options.no_training)

    server.serve(build_page, options.host, options.port, options.share, options.root_path)


@dataclass
class ExportOptions:
    """Export a story model in the format of Hugging Face transformers."""

    model: ModelName
    _: KW_ONLY
    out: Annotated[Path, "a new or empty directory"]
    step: Step = None


def export_model(options: ExportOptions) -> None:
    from lm.export import gpt2
    from lm.stories.model import StoryModel

    run = catalog.open_run(options.model)
    if run.record.kind != "stories":
        raise UserError(f"{options.model} is a task model, and only story models can be exported.")
    gpt2.require_exportable(run.record.model)
    model = StoryModel(run)
    if options.step is not None:
        model.load_step(options.step)
    print(gpt2.export(model, options.out, catalog.list_shipped_names()))


@dataclass
class PushOptions:
    """Upload a run to the Hugging Face Hub. Other commands then accept its Hub id."""

    model: ModelName
    name: Annotated[str, "the Hub repository, as OWNER/NAME"]
    _: KW_ONLY
    private: PrivateFlag = False
    public: PublicFlag = False
    with_data: WithData = False


def push_run(options: PushOptions) -> None:
    from app.deploy.public_copy import copy_run
    from lm import sharing
    from lm.bodies import BODIES

    sharing.require_hub_id(options.name)
    visibility = sharing.parse_visibility(options.private, options.public)
    run = catalog.open_run(options.model)
    # Load the run first, so that a damaged one is never uploaded.
    if run.record.model.architecture in BODIES:
        run.load_network()
    else:
        run.load_weights()  # a custom body's class is not available here
    with tempfile.TemporaryDirectory() as temp_dir:
        copy = copy_run(run, Path(temp_dir, options.name.partition("/")[2]), options.with_data)
        print(sharing.push(copy.directory, options.name, visibility))


@dataclass
class DeployOptions:
    """Deploy the web app to a Hugging Face Space."""

    space: Annotated[str, "the Space, as OWNER/NAME"]
    models: Annotated[tuple[str, ...], "runs or pairs to show beside the shipped models"] = ()
    _: KW_ONLY
    hardware: Annotated[
        Literal["cpu-basic", "zero-a10g"],
        "hardware of a new Space; free accounts can use only zero-a10g (ZeroGPU)",
    ] = "cpu-basic"
    private: PrivateFlag = False
    public: PublicFlag = False
    with_data: WithData = False
    only_mine: OnlyMine = False
    no_training: NoTraining = False
    dry_run: Annotated[
        Path | None, "write the Space's files to this new directory, and upload nothing"
    ] = None
    task: CustomTasks = ()
    architecture: CustomBodies = ()


def deploy_app(options: DeployOptions) -> None:
    from app.deploy import staging
    from lm.sharing import list_upload, parse_visibility

    visibility = parse_visibility(options.private, options.public)
    content = staging.UserContent(
        options.models,
        options.task,
        options.architecture,
        options.with_data,
        options.only_mine,
        options.no_training,
    )
    if options.dry_run:
        staging.stage(options.space, content, options.dry_run)
        list_upload(options.dry_run, staging.PACKAGES)
        script = staging.ENTRY_POINT.name
        print(f"Staged in {options.dry_run}. To try it, run `python {script}` there.")
    else:
        print(staging.deploy_space(options.space, content, options.hardware, visibility))
