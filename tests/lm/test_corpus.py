import json
import math
import subprocess
import sys
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.errors import UserError
from lm.migrations import find_legacy_corpus, get_legacy_split_rules
from lm.stories.dataset import StoryDataset
from lm.text import cache, corpus, ngrams
from lm.text.sources import find_data
from lm.text.tokenizer import Tokenizer
from lm.training.options import StoryOptions
from tests.support import ROOT, make_story_config

TOKENIZER = Tokenizer.fit(["the cat sat on the mat"], 4096)


def prepare(path, **options):
    return corpus.prepare_corpus(find_data(str(path)), 300, **options)


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def read_train(prepared):
    ends = np.flatnonzero(prepared.train == prepared.tokenizer.end)
    return [
        prepared.tokenizer.decode(part.tolist()) for part in np.split(prepared.train, ends)[1:-1]
    ]


@given(st.text() | st.sampled_from(["é猫🐈", "a <|endoftext|> b"]))
def test_tokenizer_round_trip(text):
    tokens = TOKENIZER.encode(text)
    assert TOKENIZER.end not in tokens
    assert TOKENIZER.decode(tokens) == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_stream_preserves_characters(text):
    assert "".join(TOKENIZER.decode_stream(TOKENIZER.encode(text), after=[TOKENIZER.end])) == text


def test_small_corpus_limits_vocabulary():
    assert 257 < TOKENIZER.size < 280


def test_cleaning_drop_counts(tmp_path):
    write(tmp_path / "train.jsonl", ["One.", " ", "ONE.", "Held  out.", "Itâ€™s two.", None])
    write(tmp_path / "validation.jsonl", ["Held out."])
    prepared = prepare(tmp_path)
    assert (read_train(prepared), prepared.validation) == (
        ["One.", "It’s two."],
        ["Held out."],
    )
    assert (
        "2 empty, 1 repeated and 1 that are also in validation; repaired 1."
        in prepared.format_summary()
    )


@pytest.mark.parametrize("count", [2, 19, 100])
def test_split_by_document(tmp_path, count):
    texts = [f"Story {n}." for n in range(count)]
    prepared = prepare(write(tmp_path / "a.jsonl", texts))
    assert 1 <= len(prepared.validation) <= max(1, count // 8)
    assert sorted(read_train(prepared) + prepared.validation) == sorted(texts)


def test_legacy_repair_fingerprint(tmp_path):
    path = write(tmp_path / "a.jsonl", ["An onâ€Š/â€Šoff switch.", "Two."])
    current, legacy = (prepare(path, rule=rule) for rule in get_legacy_split_rules())
    assert read_train(current) == ["An on\u200a/\u200aoff switch."]
    assert current.metadata["fingerprint"] != legacy.metadata["fingerprint"] == "24e53e7e6aa9bd6f"


def test_split_book_into_passages(tmp_path):
    words = [f"word{n}" for n in range(5000)]
    prepared = prepare(write(tmp_path / "a.jsonl", [" ".join(words)]))
    assert sorted(" ".join(read_train(prepared) + prepared.validation).split()) == sorted(words)


def test_max_documents_stops_reading(tmp_path):
    path = write(tmp_path / "a.jsonl", ["a", "b", "c"])
    path.write_text(path.read_text() + "not JSON")
    prepared = prepare(path, max_documents=3)
    assert sorted(read_train(prepared) + prepared.validation) == ["a", "b", "c"]


def test_reject_insufficient_text(tmp_path):
    with pytest.raises(UserError, match=r"a\.jsonl is empty"):
        prepare(write(tmp_path / "a.jsonl", []))
    with pytest.raises(UserError, match=r"a\.jsonl has too little text"):
        prepare(write(tmp_path / "a.jsonl", ["One."]))


def test_disk_full_error_names_cache(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setenv("RANDOMBODY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("lm.text.corpus.make_splits", raise_disk_full)
    with pytest.raises(UserError, match=r"cache: No space left on device\. Free disk space"):
        prepare(write(tmp_path / "a.jsonl", ["One.", "Two."]))
    assert not any(path.is_dir() for path in (tmp_path / "cache").iterdir())


def test_cache_key_uses_file_contents(tmp_path, monkeypatch):
    first = prepare(write(tmp_path / "a.jsonl", ["p", "q", "r"]))
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "_build_corpus", None)
        assert prepare(write(tmp_path / "moved.jsonl", ["p", "q", "r"])).metadata == first.metadata
    edited = prepare(write(tmp_path / "a.jsonl", ["p", "s", "r"]))
    assert edited.metadata["fingerprint"] != first.metadata["fingerprint"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("RANDOMBODY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def contents(prepared):
    return prepared.train.tolist(), prepared.validation, prepared.metadata, prepared.tokenizer.json


DAMAGE = {
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 4 * 2]),
    "edited": lambda path: path.write_bytes(path.read_bytes().replace(b"1", b"2", 1)),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name", ["train.bin", "tokenizer.json", "facts.json", "validation.json", "checksums.json"]
)
def test_rebuild_corrupt_cache(tmp_path, root, caplog, name, damage):
    path = write(tmp_path / "a.jsonl", [f"Q{n}Q" for n in range(20)])
    before = contents(prepare(path))
    DAMAGE[damage](next(root.glob(f"*/{name}")))
    assert contents(prepare(path)) == before
    assert contents(prepare(path)) == before
    assert caplog.text.count("corrupt, and will be rebuilt") == 1


@pytest.mark.slow
def test_delete_only_orphaned_temp_directories(tmp_path, root):
    path = write(tmp_path / "a.jsonl", ["One.", "Two."])
    script = "from lm.text.cache import *\n"
    script += "with create_scratch_dir(get_cache_root()): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as builder:
        builder.stdout.readline()
        live = list(root.glob(".partial-*"))
        (root / ".partial-without-a-lock").mkdir()
        prepare(path)
        assert list(root.glob(".partial-*")) == live != []
        builder.kill()
    prepare(path)
    assert not list(root.glob(".partial-*"))


def test_platform_cache_directory(monkeypatch):
    monkeypatch.delenv("RANDOMBODY_CACHE")
    assert "randombody" in cache.get_cache_root().parts
    assert cache.get_cache_root().is_absolute()


def test_cache_key_flags_and_separator_summary(tmp_path):
    (tmp_path / "a.txt").write_text("One.\nTwo.\n\nThree.\nFour.")
    for separator, count, way in ((None, 2, "blank lines"), ("line", 4, "line ends")) * 2:
        prepared = corpus.prepare_corpus(
            find_data(str(tmp_path / "a.txt"), separator=separator), 300
        )
        assert len(read_train(prepared) + prepared.validation) == count
        assert f"told apart by {way}; --separator" in prepared.format_summary()


def test_sample_legacy_fingerprint():
    prepared = corpus.prepare_corpus(find_data("sample"), 4096, rule=get_legacy_split_rules()[0])
    assert (prepared.metadata["fingerprint"], len(prepared.train)) == ("7fa2ab49764860ba", 7768)


@pytest.mark.parametrize("name", ["train.bin", "validation.json"])
def test_find_cached_corpus_by_fingerprint(tmp_path, root, name):
    prepared = prepare(write(tmp_path / "a.jsonl", [f"Q{n}Q" for n in range(20)]))
    fingerprint = prepared.metadata["fingerprint"]
    assert contents(corpus.find_cached_corpus(fingerprint, prepared.tokenizer)) == contents(
        prepared
    )
    assert corpus.find_cached_corpus("0" * 16, prepared.tokenizer) is None
    assert corpus.find_cached_corpus(fingerprint, TOKENIZER) is None
    next(root.glob("*/checksums.json")).unlink()  # format 1 had none
    assert corpus.find_cached_corpus(fingerprint, prepared.tokenizer) is None
    format_1 = {"fingerprint": fingerprint}
    assert contents(find_legacy_corpus(format_1, prepared.tokenizer)) == contents(prepared)
    DAMAGE["halved"](next(root.glob(f"*/{name}")))
    assert find_legacy_corpus(format_1, prepared.tokenizer) is None


def test_reference_losses_match_manual_counts(monkeypatch):
    monkeypatch.setattr(ngrams, "CHUNK_TOKENS", 7)
    rng = np.random.default_rng(0)
    train, validation = rng.integers(5, size=40), rng.integers(6, size=30)
    pairs, seconds = Counter(pairwise(train)), Counter(train[1:])

    def unigram(_, b):
        return (seconds[b] + 1) / (39 + 6)

    def bigram(a, b):
        after = [count for (first, _), count in pairs.items() if first == a]
        spared = 0.75 * len(after) * unigram(a, b)
        return (max(pairs[a, b] - 0.75, 0) + spared) / sum(after) if after else unigram(a, b)

    expected = {
        model.__name__: -sum(map(math.log, map(model, validation, validation[1:]))) / 29
        for model in (unigram, bigram)
    }
    assert ngrams.compute_reference_losses(train, validation, 6) == pytest.approx(expected)


@given(st.integers(9, 200), st.integers(0, 5))
def test_epoch_reads_each_window_once(length, seed):
    counting = corpus.Corpus(TOKENIZER, np.arange(length), [], {})
    options = StoryOptions(recipe="paper", batch_size=1, context=8, seed=seed)
    source = StoryDataset(counting, make_story_config(options, TOKENIZER.size))
    batches = [source.batch(step, 1000) for step in range(source.num_windows)]
    assert all((batch.targets == batch.tokens + 1).all() for batch in batches)
    seen = [token for batch in batches for token in batch.tokens.flatten().tolist()]
    assert len(set(seen)) == len(seen) > length - 16
