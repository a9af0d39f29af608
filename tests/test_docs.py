"""Check that the manual's links resolve and that its introductory examples run."""

import re
import shlex
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import randombody
from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

# The tutorial's training commands take minutes, so these flags are appended to shrink them, by
# output directory. The last value of a repeated flag wins.
TINY_TASK = "--width 16 --steps 2 --batch-size 4"
SHRINKING_FLAGS = {
    "runs/frozen": TINY_TASK,
    "runs/twin": TINY_TASK,
    "runs/probe": TINY_TASK,
    "runs/finetuned": "--steps 1 --batch-size 1 --context 16",
    "runs/scratch": "--width 16 --steps 2 --batch-size 2 --context 16",
}


def parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def find_code_blocks(page, language):
    tokens = parse_markdown(page)
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def find_links(page):
    """Return the targets of a page's links and images."""
    inline_tokens = [child for token in parse_markdown(page) for child in token.children or []]
    targets = [token.attrGet("href") or token.attrGet("src") for token in inline_tokens]
    return [target for target in targets if target]


def find_anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    tokens = parse_markdown(page)
    headings = [tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ["".join(child.content for child in heading.children) for heading in headings]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def find_broken_links(page):
    broken = []
    for link in find_links(page):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        anchor = unquote(url.fragment)
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_detect_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("# The `--out` flag, again\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n[ok](#top) [ok](other.md#the---out-flag-again) [ok](https://example.com/a#b)\n"
        "[bad](gone.md) ![bad](gone.png) [link over\ntwo lines](other.md#comment) [bad](#bottom)\n"
    )
    assert find_broken_links(page) == ["gone.md", "gone.png", "other.md#comment", "#bottom"]


def test_readme_links_all_manual_pages():
    linked = {urlsplit(link).path for link in find_links(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= linked


def test_concepts_page_matches_shipped_model(capsys):
    (example,) = find_code_blocks(ROOT / "docs/concepts.md", "python")
    exec(example, {})
    assert example.endswith(f"# {capsys.readouterr().out}")

    network = randombody.load("addition-random").network
    sizes = [
        network.tokens.numel() + network.positions.numel(),
        sum(weight.numel() for weight in network.body.parameters()),
        network.unembedding.numel(),
    ]
    diagram = (ROOT / "docs/frozen-body.svg").read_text("utf-8")
    assert re.findall(r"([\d,]+) parameters", diagram) == [f"{size:,}" for size in sizes]


@pytest.mark.slow
def test_run_tutorial_with_small_models(tmp_path, monkeypatch, cli):
    tutorial = ROOT / "docs/tutorial.md"
    (shared_body_example,) = find_code_blocks(tutorial, "python")
    commands = "".join(find_code_blocks(tutorial, "sh")).splitlines()

    monkeypatch.chdir(tmp_path)
    stories = [f"One day, Sam found {count} shells. He took them home." for count in range(2, 42)]
    Path("my-stories.txt").write_text("\n\n".join(stories))
    app_pages = []  # `demo` builds its page, but starts no server
    monkeypatch.setattr("app.server.serve", lambda build, *_, **__: app_pages.append(build()))

    exec(shared_body_example, {})
    for command in commands:
        without_minutes = re.sub(r"--minutes \d+", "", command)  # it conflicts with --steps
        program, *args = shlex.split(without_minutes, comments=True)
        assert program == "randombody"
        if args[0].startswith("train-"):
            run_dir = args[args.index("--out") + 1]
            args += [*SHRINKING_FLAGS[run_dir].split(), "--threads", "1"]
        elif args[0] == "generate":
            args += ["--max-tokens", "5"]
        status, output, errors = cli(*args)
        assert status == 0, f"{command}\n{errors}"
        if expected := command.partition("# prints ")[2]:
            assert output.strip() == expected

    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    finetuned, original = randombody.load("runs/finetuned"), randombody.load("stories-random")
    assert finetuned.body_digest == original.body_digest
    (app_page,) = app_pages
    assert "finetuned" in str(app_page.get_config_file())
