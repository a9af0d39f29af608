"""The model card, as a Markdown renderer shows it."""

import shlex
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from lm.card import redact_card, write_card
from lm.runs import Run
from lm.sharing import copy_for_sharing, redact_record
from tests.support import train_stories


@pytest.mark.parametrize(
    "name", ["<img src=x onerror=f()>", "a|b", r"a\|b", "[a](b) *c* _d_ `e` &lt; #", "a\n```\n<b>"]
)
def test_card_escapes_names(story_run, tmp_path, name):
    record = story_run.record
    settings = record.settings | {"data": name, "init_from": name}
    record = replace(record, settings=settings, data=record.data | {"origin": name})
    (tmp_path / name).mkdir()
    write_card(Run(tmp_path / name, record), story_run.load_network())

    markdown = (tmp_path / name / "README.md").read_text("utf-8").split("\n---\n", 1)[1]
    blocks = MarkdownIt("commonmark").enable("table").parse(markdown)
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} == {"text"}
    texts, shown = [span.content for span in spans], name.replace("\n", " ")
    assert texts[0] == shown
    assert texts[texts.index("Frozen") + 1].endswith(f"taken from {shown}")
    assert texts[texts.index("Data") + 1] == f"{shown}; fingerprint {record.data['fingerprint']}"
    assert blocks[-1].type == "fence"
    assert shlex.split(blocks[-1].content).count(name) == 2


def test_card_lists_model_options(tmp_path):
    options = {"embedding_rank": 4, "tie_embeddings": True, "dropout": 0.1, "body_seed": 7}
    train_stories(tmp_path, steps=1, recipe="plain", train=("tokens", "positions"), **options)
    card = (tmp_path / "README.md").read_text("utf-8")
    expected = "embedding rank 4 (frozen basis); tied embeddings; dropout 0.1; body seed 7"
    assert f"| Options | {expected} |" in card
    assert "from seed 7 (the body) and from seed 0 (basis) |" in card
    assert "| Recipe | plain;" in card and "unembedding learning rate" not in card


def test_default_card_has_no_options_row(story_run):
    card = (story_run.directory / "README.md").read_text("utf-8")
    assert "| Options |" not in card and "basis" not in card


def test_redact_embeddings_source(story_run, tmp_path):
    settings = story_run.record.settings | {"embeddings_from": "/private/secret-run"}
    record = replace(story_run.record, settings=settings)
    write_card(Run(tmp_path, record), story_run.load_network())
    card = (tmp_path / "README.md").read_text("utf-8")
    assert "| Options | embeddings from secret-run |" in card
    assert "secret-run" not in redact_card(card, redact_record(record), "model")


def test_shared_copy_omits_ancestor_dataset_name(story_run, tmp_path):
    data = story_run.record.data | {"sources": ["dataset:acme/secret-notes"]}
    run = Run(story_run.directory, replace(story_run.record, data=data))
    copy = copy_for_sharing(run, tmp_path / "copy", redact_record(run.record), {})
    assert copy.record.data["sources"] == ["local"]
