"""Holding out validation documents, so that a fine-tune is not scored on its parent's text."""

import hashlib
import json
import random
import unicodedata

import pytest

from lm.stories.loading import load_corpus
from lm.stories.training import merge_story_options
from lm.text.cleaning import make_dedup_key
from lm.text.sources import SAMPLE_FILE, find_data
from lm.text.splits import BY_HASH, SPACE_AND_PUNCTUATION, hash_for_holdout, make_splits
from lm.training.options import StoryOptions
from lm.training.parent import open_parent
from tests.support import ROOT

STORIES = [f"Story {n}." for n in range(400)]


@pytest.fixture
def split(tmp_path):
    def split(texts, max_documents=None):
        (tmp_path / "a.json").write_text(json.dumps(texts))
        data = find_data(str(tmp_path / "a.json"))
        splits = make_splits(data, max_documents, tmp_path / "spool", BY_HASH)
        return set(splits.train()), set(splits.validation)

    return split


def test_hold_out_lowest_hashes(split):
    digests = (hashlib.blake2b(b"story%d" % n, digest_size=8).hexdigest() for n in range(400))
    expected = {x for x, digest in zip(STORIES, digests, strict=True) if digest < "0ccccccc"}
    assert split(STORIES) == (set(STORIES) - expected, expected)


@pytest.mark.parametrize("cap", [3, 1000])
def test_splits_disjoint_across_file_versions(split, monkeypatch, cap):
    monkeypatch.setattr("lm.text.splits.MAX_VALIDATION_DOCUMENTS", cap)
    versions = [STORIES, ["New.", *STORIES], STORIES[::-1], STORIES[::2], STORIES[250:]]
    trained, scored = zip(*map(split, versions), split(STORIES, 150), strict=True)
    assert not set.union(*trained) & set.union(*scored)
    assert all(1 <= len(texts) <= cap for texts in scored)


def test_splits_disjoint_for_growing_small_file(split):
    seen = set()
    for count in range(2, 30):
        train, validation = split(STORIES[:count])
        assert train and validation and not validation & seen
        seen = train


def test_near_duplicates_share_split(split):
    _, validation = split(STORIES + [f"“STORY, {n}!”" for n in range(400)])
    numbers = [text.split()[1].strip(".!”") for text in validation]
    assert all(numbers.count(number) == 2 for number in numbers)


@pytest.mark.parametrize("space", [" ", "\n", ""])
def test_prefix_changes_only_first_passages(split, space):
    rng = random.Random(0)
    book = space.join(f"{rng.getrandbits(32):x}" for _ in range(15_000))
    train, validation = split([book])
    new_train, new_validation = split(["A preface. " * 70 + book])
    assert len((new_train | new_validation) - train - validation) <= 5 < len(train) / 10
    assert not any(text[500:600] in passage for text in new_validation for passage in train)


def run_finetune(parent, data):
    options = StoryOptions(init_from=str(ROOT / "tests/fixtures" / parent), data=str(data))
    parent = open_parent(options, lambda name: ROOT / name)
    return load_corpus(merge_story_options(options, parent), parent)


@pytest.mark.parametrize("parent", ["format-1/stories-tuned", "format-4/tables"])
def test_finetune_keeps_legacy_split(tmp_path, caplog, parent):
    stories = [text.strip() for text in SAMPLE_FILE.read_text("utf-8").split("<|endoftext|>")][:60]
    assert run_finetune(parent, "sample").validation == stories[19::20]
    assert "was trained on" not in caplog.text

    (tmp_path / "a.json").write_text(json.dumps(["New.", *stories]))
    validation = run_finetune(parent, tmp_path / "a.json").validation
    seen = set(validation) - {"New.", *stories[19::20]}
    assert f"was trained on {len(seen)} of the {len(validation)} validation" in caplog.text


@pytest.mark.parametrize("text", ["A cat, a “dog”—and\x1c\xa0Émile’s ﬁsh!", "?! …", "a-b_c#d (e)"])
def test_holdout_hash_matches_regex_definition(text):
    words = SPACE_AND_PUNCTUATION.sub("", unicodedata.normalize("NFKC", text))
    assert hash_for_holdout(text) == int.from_bytes(make_dedup_key(words or text))
