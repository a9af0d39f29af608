"""`deploy` and `push`, against a fake Hub."""

import json
import os
import re
import shlex
import shutil
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from gradio_client import Client
from huggingface_hub import constants
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

import randombody
from app.deploy import staging
from lm import sharing
from lm.text.sources import SAMPLE_FILE
from tests.app.fake_hub_account import ErrorResponse, fake_hub_account
from tests.support import (
    ROOT,
    extract_code,
    find_free_port,
    flags,
    serving,
    train_on_task,
    train_stories,
)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with fake_hub_account() as hub:
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.address)
        url_template = hub.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub cache"))
        yield hub


@pytest.fixture(scope="module")
def user_run(tmp_path_factory):
    return train_stories(
        tmp_path_factory.mktemp("private") / "mine", data=str(SAMPLE_FILE), steps=3
    )


@pytest.mark.slow
def test_deploy_single_commit_and_redeploy_preserves_files(cli, hub, user_run, monkeypatch):
    line = re.search(r"^randombody (deploy .*)", (ROOT / "README.md").read_text("utf-8"), re.M)[1]
    substitutions = {"you/my-demo": "me/demo", "runs/mine": user_run.directory}
    argv = [substitutions.get(word, word) for word in shlex.split(line, comments=True)]
    assert cli(*argv)[:2] == (0, f"{hub.address}/spaces/me/demo\n")
    assert hub.commits == 1
    request, files = hub.created[0], hub.repositories["me/demo"]
    assert (request["sdk"], request["hardware"]) == ("gradio", "zero-a10g")  # the free route
    assert request["token"] == "Bearer hf_made_up"
    front = yaml.safe_load(files["README.md"].split(b"---")[1])
    assert front["python_version"] == "3.12.12"
    assert b"@spaces.GPU" in files[front["app_file"]]
    pins = {"spaces", "torch==2.13.0", f"gradio=={front['sdk_version']}"}
    assert pins <= set(files["requirements.txt"].decode().split())
    assert {"models/mine/model.safetensors", "randombody/models/stories-random/config.json"} <= set(
        files
    )
    assert not any("checkpoints/" in name or name.endswith(".pyc") for name in files)
    assert not any(str(SAMPLE_FILE.parent).encode() in content for content in files.values())

    monkeypatch.setattr(
        staging, "list_project_files", lambda *_: []
    )  # uploading the models again is slow
    files["notes.txt"] = b"the owner's"
    assert cli("deploy", "me/demo")[0] == 0
    hub.private_names.clear()
    assert "exists and is public" in cli("deploy", "me/demo", "--private")[2]
    assert hub.commits == 2
    assert "notes.txt" in files
    assert "models/mine/config.json" not in files


@pytest.mark.slow
@pytest.mark.parametrize("hardware", [("zero-a10g", "cpu-basic"), ("cpu-basic", "zero-a10g")])
def test_deploy_preserves_existing_hardware(cli, hub, monkeypatch, hardware):
    monkeypatch.setattr(staging, "list_project_files", lambda *_: [])
    for name in hardware:
        assert cli("deploy", "me/demo", "--hardware", name)[0] == 0
        assert b"torch==2.13.0" in hub.repositories["me/demo"]["requirements.txt"].split()
    assert [request["hardware"] for request in hub.created] == [hardware[0]] * 2


def get_builder_constraints(sdk_version):
    """Return the versions that the builder allows, for each package that its arguments reach."""
    arguments = f"torch<=2.13.0 gradio[oauth,mcp]=={sdk_version} uvicorn>=0.14.0 websockets>=10.4"
    # `spaces` is not installed here. These are the dependencies of its version 0.51.3.
    spaces = "spaces packaging typing-extensions>=4,<5 requests>=2.19,<3 pydantic>=1,<3 httpx>=0.20"
    pending = [Requirement(text) for text in f"{arguments} {spaces}".split()]
    constraints, visited = defaultdict(SpecifierSet), set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        constraints[name] &= requirement.specifier
        for extra in {"", *requirement.extras}:
            if (name, extra) in visited:
                continue
            visited.add((name, extra))
            with suppress(metadata.PackageNotFoundError):
                for required in map(Requirement, metadata.requires(name) or ()):
                    if not required.marker or required.marker.evaluate({"extra": extra}):
                        pending.append(required)
    return dict(constraints)


@pytest.mark.parametrize("installed_torch", ["2.13.0+cpu", "2.14.1+cu130"])
def test_requirements_match_builder_constraints(cli, tmp_path, monkeypatch, installed_torch):
    version = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: installed_torch if name == "torch" else version(name)
    )
    monkeypatch.setattr(staging, "list_project_files", lambda *_: [])
    assert cli("deploy", "me/demo", "--dry-run", tmp_path)[0] == 0
    front_matter = yaml.safe_load((tmp_path / "README.md").read_bytes().split(b"---")[1])
    constraints = get_builder_constraints(front_matter["sdk_version"])
    assert "mcp" in constraints  # the extras were followed

    lines = (tmp_path / "requirements.txt").read_text().splitlines()
    staged = {canonicalize_name(each.name): each.specifier for each in map(Requirement, lines)}
    assert str(staged["tokenizers"]) == f"=={version('tokenizers')}"
    for name in staged.keys() & constraints.keys():
        allowed = staged[name] & constraints[name]
        # If two ranges overlap, the overlap holds one of their bounds or the installed version.
        candidates = [bound.version for bound in allowed]
        with suppress(metadata.PackageNotFoundError):
            candidates.append(version(name))
        assert not candidates or any(map(allowed.contains, candidates)), f"{name}{allowed}"
        assert name in ("gradio", "torch") or "==" not in str(staged[name]), name


def test_publish_assets_excludes_stray_files(tmp_path):
    expected = {"app/a.js", "app/tabs/train/b.js", "app/styles/c.css", "app/tabs/templates/d.html"}
    for name in expected | {"app/.env", "app/notes.txt", "app/a.js.orig", "runs/e.js"}:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert set(staging.list_project_files(tmp_path)) == {tmp_path / name for name in expected}


def test_publish_includes_all_app_files():
    files = {path for path in ROOT.glob("app/**/[!.]*.*") if "__pycache__" not in path.parts}
    assert files - set(staging.list_project_files(ROOT)) == set()


@pytest.mark.parametrize(
    ("error_status", "message"),
    [
        (None, "no Hugging Face token"),
        (401, "does not accept your token"),
        (402, "add --hardware zero-a10g. A free account needs a verified email address and must"),
        (403, "needs write access, and me must be you"),
    ],
)
def test_hub_error_messages(cli, hub, monkeypatch, error_status, message):
    hub.error_response = ErrorResponse("/repos/create", error_status, {"error": "Its own words."})
    if error_status is None:
        monkeypatch.delenv("HF_TOKEN")
    status, _, stderr = cli("deploy", "me/demo")
    assert (status, stderr.count("\n")) == (2, 1)
    assert message in stderr
    assert error_status is None or f"Its own words (HTTP {error_status})." in stderr
    assert not hub.created


@pytest.mark.parametrize("command", ["push", "deploy"])
@pytest.mark.parametrize(
    ("error_response", "reason"),
    [
        (ErrorResponse("/repos/create", 400, {"error": "Bad name."}), "Bad name (HTTP 400)"),
        (
            ErrorResponse("/commit/", 400, {"error": ["Too big.", "Use LFS"]}),
            "Too big. Use LFS (HTTP 400)",
        ),
        (
            ErrorResponse("/validate-yaml", 400, {"errors": [{"message": "No sdk"}]}),
            "No sdk (HTTP 400)",
        ),
        (ErrorResponse("/repos/create", 503, {}), "Service Unavailable (HTTP 503)"),
    ],
)
def test_upload_failure_message(cli, hub, user_run, monkeypatch, command, error_response, reason):
    monkeypatch.setattr(staging, "list_project_files", lambda *_: [])
    hub.error_response = error_response
    arguments = [user_run.directory, "me/x"] if command == "push" else ["me/x"]
    status, _, stderr = cli(command, *arguments)
    assert (status, stderr.splitlines()[-1]) == (2, f"error: Could not upload me/x: {reason}.")
    assert hub.commits == 0


@pytest.mark.slow
def test_staged_space_serves_user_models(cli, tmp_path, user_run):
    space, port = tmp_path / "space", find_free_port()
    classes = {
        "task": f"{tmp_path}/sorting.py:Sorting",
        "architecture": f"{tmp_path}/c.py:Convolutions",
    }
    (tmp_path / "sorting.py").write_text(extract_code("docs/your-own-task.md")[0])
    (tmp_path / "c.py").write_text(extract_code("docs/your-own-body.md")[0])
    runs = user_run.directory, train_on_task(tmp_path / "sorter", **classes).directory
    assert "add --task sorting.py:Sorting" in cli("deploy", "me/demo", *runs, "--dry-run", space)[2]
    assert cli("deploy", "me/demo", *runs, *flags(**classes), "--dry-run", space)[0] == 0
    (tmp_path / "sorting.py").unlink()
    (space / "spaces.py").write_text("def GPU(function): open('decorated', 'w').close()")
    (space / "app/templates/header.html").write_text("the staged copy")
    server_env = {"GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": str(port)}
    with serving([sys.executable, "space.py"], cwd=space, env=os.environ | server_env) as address:
        client = Client(f"http://127.0.0.1:{port}", verbose=False)
        story = client.predict("mine", "One", 9, seed=1, api_name="/generate")
    assert str(port) in address
    assert all(item in str(client.config) for item in ("the staged copy", "Sorting", "sorter"))
    assert story == "".join(randombody.load(user_run.directory).stream("One", max_tokens=9, seed=1))
    assert (space / "decorated").exists()


@pytest.mark.slow
def test_only_mine_space_serves_pair_without_shipped_files(cli, tmp_path, user_run):
    space, port = tmp_path / "space", find_free_port()
    train_stories(tmp_path / "pair/trained", steps=2, body="trained")
    shutil.copytree(user_run.directory, tmp_path / "pair/random")
    options = "--only-mine", "--no-training", "--dry-run", space
    assert cli("deploy", "me/demo", tmp_path / "pair", *options)[0] == 0
    assert {path.suffix for path in (space / "randombody").rglob("*.*")} == {".py"}
    assert "shipped" not in (space / "README.md").read_text("utf-8")
    server_env = {"GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": str(port)}
    with serving([sys.executable, "space/space.py"], cwd=tmp_path, env=os.environ | server_env):
        client = Client(f"http://127.0.0.1:{port}", verbose=False)
        story = client.predict("pair-random", "One", 9, seed=1, api_name="/generate")
    components = client.config["components"]
    assert [item["props"]["id"] for item in components if item["type"] == "tabitem"] == ["stories"]
    assert "stories-random" not in str(client.config)
    assert story == "".join(randombody.load(user_run.directory).stream("One", max_tokens=9, seed=1))


@pytest.mark.parametrize(
    ("runs", "message"), [((), "needs at least one run"), (("dyck-random",), "is a shipped model")]
)
def test_only_mine_requires_user_runs(cli, tmp_path, runs, message):
    status, _, stderr = cli("deploy", "me/demo", *runs, "--only-mine", "--dry-run", tmp_path / "x")
    assert (status, stderr.count("\n")) == (2, 1)
    assert message in stderr
    assert not (tmp_path / "x").exists()


@pytest.mark.slow
def test_load_pushed_run_by_repo_id(cli, hub, user_run):
    assert cli("push", user_run.directory, "me/stories", "--private")[0] == 0
    assert "private" in str(hub.created[0])
    argv = ["--prompt", "One", "--seed", "1", "--max-tokens", "9"]
    status, story, _ = cli("generate", "me/stories", *argv)
    assert (status, story) == cli("generate", user_run.directory, *argv)[:2]
    assert status == 0

    status, _, stderr = cli("generate", "me/nothing", *argv)
    assert (status, stderr.count("\n")) == (2, 1)
    assert "no run directory me/nothing" in stderr


@pytest.mark.slow
def test_push_with_data_includes_table(cli, hub):
    directory = ROOT / "tests/fixtures/format-3/pairs"
    status, _, stderr = cli("push", directory, "me/sums", "--with-data")
    assert status == 0 and "includes all 60 problems and answers" in stderr
    assert randombody.load("me/sums").task.table == randombody.load(directory).task.table
    assert cli("evaluate", "me/sums")[:2] == cli("evaluate", directory)[:2]


def find_leaks(files, marker=b"secret"):
    return [name for name, content in files.items() if marker in name.encode() + content]


@pytest.fixture
def fine_tuned(tmp_path, monkeypatch):
    """A run on words, in which everything private holds "secret", as does the parent's path."""
    monkeypatch.chdir(tmp_path)
    rows = [f"w{a} w{b},w{(a + b) % 5},x" for a in range(5) for b in range(5)]
    header = "secretquestion,secretanswer,other"
    Path("secretold.csv").write_text("\n".join([header, *rows, "secretword w1,secretreply,x"]))
    Path("secretnew.csv").write_text("\n".join([header, *rows]))
    columns = {"problem_column": "secretquestion", "answer_column": "secretanswer", "header": "yes"}
    parent = "secretclient/secretparent"
    train_on_task(Path(parent), pairs="secretold.csv", set=("symbol=word",), **columns)
    model = randombody.train(init_from=parent, pairs="secretnew.csv", steps=1, **columns)
    Path("secretclient").rename("moved")  # the parent's path now looks like a Hub id
    return model


def test_push_omits_private_data_and_replaces_table(cli, hub, fine_tuned):
    hub.private_names.add("me/sums")
    directory, files = fine_tuned.run.directory, hub.repositories["me/sums"]
    with (directory / "README.md").open("a") as card:
        card.write("My own remark.")
    assert cli("push", directory, "me/sums", "--with-data")[0] == 0
    assert find_leaks(files, b"w1 w2") == ["pairs.json"]
    for marker in (b"secretword", b"secretreply", b"secretclient", b"secretparent", b"secretold"):
        assert not find_leaks(files, marker)

    status, _, stderr = cli("push", directory, "me/sums")
    assert status == 0 and not find_leaks(files) and not find_leaks(files, b"w1 w2")
    assert b"My own remark." in files["README.md"]
    listed = re.findall(r"([\d,]+) bytes  (.+)", stderr)
    assert {name: int(size.replace(",", "")) for size, name in listed} == {
        name: len(content) for name, content in files.items()
    }

    published = randombody.load("me/sums")
    for problem in ("w1 w2", "w4 w0 ="):
        assert published.trace(problem).logits.equal(fine_tuned.trace(problem).logits)
    assert published.attempt(published.task.parse("w1 w2")).right is None
    assert published.evaluate(["w1 w2=w3"]) == fine_tuned.evaluate(["w1 w2=w3"])
    assert cli("solve", "me/sums", "w1 w2")[0] == 0
    for argv in (
        ["evaluate", "me/sums"],
        ["score", "me/sums", "w1 w2"],
        ["train-synthetic", "--init-from", "me/sums"],
        ["push", "me/sums", "me/again", "--with-data"],
    ):
        status, _, stderr = cli(*argv)
        assert (status, stderr.count("\n")) == (2, 1) and "without its table" in stderr

    Path("more.csv").write_text("w1 w1,w2\nw2 w2,w4\nw0 w1,w1\n")
    child = randombody.train(init_from="me/sums", pairs="more.csv", header="no", steps=1)
    assert cli("push", child.run.directory, "me/child")[0] == 0
    settings = json.loads(hub.repositories["me/child"]["config.json"])["settings"]
    assert settings["init_from"] == "me/sums"  # a parent on the Hub keeps its credit


def test_deploy_omits_private_data(cli, hub, fine_tuned, monkeypatch):
    monkeypatch.setattr(staging, "list_project_files", lambda *_: [])
    fine_tuned.save("mine")
    assert cli("deploy", "me/demo", "mine", "--with-data")[0] == 0
    files = hub.repositories["me/demo"]
    assert find_leaks(files, b"w1 w2") == ["models/mine/pairs.json"]
    status, _, stderr = cli("deploy", "me/demo", "mine")
    assert status == 0 and not find_leaks(files) and not find_leaks(files, b"w1 w2")
    assert set(re.findall("bytes  (.+)", stderr)) == set(files)


def test_story_model_omits_user_paths(cli, hub, user_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stories = (f"Tom had {count} red balls. He was very happy." for count in range(60))
    rows = (json.dumps({"secretcolumn": story}) for story in stories)
    Path("secretdiary.jsonl").write_text("\n".join(rows))
    randombody.load(user_run.directory).save("secretclient/secretparent")
    data = {"data": "secretdiary.jsonl", "text_column": "secretcolumn"}
    directory = randombody.train(
        init_from="secretclient/secretparent", steps=1, **data
    ).run.directory
    Path("secretclient").rename("moved")
    hub.private_names.add("me/x")
    files = hub.repositories["me/x"]
    files["pairs.json"] = b"the secret table of an earlier upload"
    assert (
        cli("push", directory, "me/x")[0] == cli("export", directory, "--out", "exported")[0] == 0
    )
    files |= {str(path): path.read_bytes() for path in Path("exported").iterdir()}
    for marker in (b"secretc", b"secretd", b"secretp", b"secret table"):
        assert not find_leaks(files, marker)


def test_previous_format_card_omits_parent_name(cli, hub):
    assert cli("push", ROOT / "tests/fixtures/format-2/borrowed", "me/x")[0] == 0
    assert not find_leaks(hub.repositories["me/x"], b"parent")
    assert randombody.load("me/x").run.record.settings["body_from"] == "BODY_FROM"


def publish_run(cli, command, directory, name, *options):
    return cli(command, *([directory, name] if command == "push" else [name, directory]), *options)


@pytest.mark.parametrize("command", ["push", "deploy"])
def test_local_data_requires_public_flag(cli, hub, user_run, monkeypatch, command):
    monkeypatch.setattr(staging, "list_project_files", lambda *_: [])
    assert publish_run(cli, command, user_run.directory, "me/new")[0] == 0
    assert publish_run(cli, command, user_run.directory, "me/open", "--public")[0] == 0
    assert hub.private_names == {"me/new"}
    for files in hub.repositories.values():
        assert not any(b"license:" in files[name] for name in files if name.endswith("README.md"))
    for arguments, message in (
        (["me/open"], "only --public allows"),
        (["me/new", "--public"], "exists and is private"),
        (["me/other", "--public", "--private"], "contradicts"),
    ):
        status, _, stderr = publish_run(cli, command, user_run.directory, *arguments)
        assert (status, stderr.count("\n")) == (2, 1) and message in stderr
    assert hub.commits == 2


@pytest.mark.slow
@pytest.mark.parametrize("source", ["sample", "text", "tokenizer"])
def test_visibility_follows_deleted_ancestors(cli, hub, user_run, tmp_path, source):
    options = {
        "sample": {},
        "text": {"data": str(SAMPLE_FILE)},
        "tokenizer": {"tokenizer": str(user_run.directory), "vocab_size": None},
    }
    directory = train_stories(tmp_path / "root", steps=1, **options[source]).directory
    for option in ("init_from", "body_from"):
        options = {option: directory, "data": "sample", "steps": 1, "context": 8, "threads": 1}
        child = randombody.train(**options, batch_size=2, out=tmp_path / option)
        shutil.rmtree(directory)
        directory = child.run.directory
    assert cli("push", directory, "me/x")[0] == 0
    assert ("me/x" in hub.private_names) == (source != "sample")
    assert (b"license:" in hub.repositories["me/x"]["README.md"]) == (source == "sample")


@pytest.mark.parametrize(
    ("fixture_name", "is_private"),
    [
        ("format-1/stories-tuned", False),
        ("format-1/needle", False),
        ("format-2/borrowed", True),
        ("format-3/edited", True),
        ("format-3/pairs", True),
        ("format-5/controls", False),
    ],
)
def test_visibility_of_previous_formats(cli, hub, fixture_name, is_private):
    assert cli("push", ROOT / "tests/fixtures" / fixture_name, "me/x")[0] == 0
    assert ("me/x" in hub.private_names) == is_private
    assert not is_private or b"license:" not in hub.repositories["me/x"].get("README.md", b"")


@pytest.mark.parametrize("state", ["public", "private", "deleted"])
def test_visibility_follows_hub_dataset(hub, user_run, state):
    if state != "deleted":
        hub.repositories["me/text"] = {}
    if state == "private":
        hub.private_names.add("me/text")
    settings = user_run.record.settings | {"data": "me/text"}
    record = replace(user_run.record, settings=settings, data={"origin": "me/text"})
    with sharing.get_authenticated_api("me/x") as api:
        sharing.create_repo(api, "me/x", "model", "auto", [record])
    assert ("me/x" in hub.private_names) == (state != "public")


def test_card_names_downloaded_parent_by_repo_id(cli, hub, user_run, tmp_path):
    assert cli("push", user_run.directory, "me/stories")[0] == 0
    parent = randombody.load("me/stories")
    randombody.train(init_from=parent, data="sample", steps=1, out=tmp_path / "child")
    assert "--init-from me/stories" in (tmp_path / "child/README.md").read_text("utf-8")
