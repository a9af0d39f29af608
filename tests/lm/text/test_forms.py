"""Round trips of seeded random documents through every format."""

import json
import random

import pytest

from tests.lm.text.forms import (
    COMPRESSIONS,
    TEXT_FORMS,
    make_table,
    read_texts,
    write_tar,
    write_zip,
)

WORDS = [
    *("otter", "Rain", "a", "the", "42", "it's", "so,", "and;", "a|b", "<b>", "{x}", "[1]", "\\n"),
    *('"Look,"', "Zoë", "AMANHÃ”", "лиса", "猫", "नदी", "🦦", "-", "*", "="),
]
SEEDS = range(12)


def make_documents(rng, breaks=("\n", "\n\n", "\n    ")):
    def make_sentence():
        return " ".join(["Then", *rng.choices(WORDS, k=rng.randint(1, 9))]) + rng.choice(".!?")

    def make_document():
        more = [rng.choice(breaks) + make_sentence() for _ in range(rng.randint(0, 3))]
        return rng.choice(["", "", "  "]) + make_sentence() + "".join(more)

    return [make_document() for _ in range(rng.randint(2, 6))]


def encode_text(rng, text):
    text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))


def pack_file(rng, directory, name, content):
    """Compressed, in an archive, both or neither."""
    compression = rng.choice(list(COMPRESSIONS))
    name, content = name + compression, COMPRESSIONS[compression](content)
    match rng.choice(["zip", "tar", "file"]):
        case "zip":
            return write_zip(directory / "a", {name: content})
        case "tar":
            return write_tar(directory / "a", {name: content}, rng.choice(list(COMPRESSIONS)))
    (directory / name).write_bytes(content)
    return directory / name


@pytest.mark.parametrize("name", TEXT_FORMS)
def test_read_any_format_encoding_and_archive(tmp_path, name):
    for seed in SEEDS:
        texts = make_documents(rng := random.Random(f"{name} {seed}"))
        path = pack_file(rng, tmp_path, name, encode_text(rng, TEXT_FORMS[name](texts)))
        assert read_texts(path) == texts, seed


@pytest.mark.parametrize(("within", "between"), [("\n", "\n\n"), ("\n", "\n \n\n"), (" ", "\n")])
def test_read_paragraphs_and_lines(tmp_path, within, between):
    for seed in SEEDS:
        texts = make_documents(rng := random.Random(seed), [within])
        assert (
            read_texts(pack_file(rng, tmp_path, "a.txt", encode_text(rng, between.join(texts))))
            == texts
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_read_parquet_and_file_per_document(tmp_path, seed):
    texts = make_documents(rng := random.Random(seed))
    assert (
        read_texts(pack_file(rng, tmp_path, "a.parquet", make_table(texts).to_parquet())) == texts
    )

    files = {f"{n}{rng.choice(['.txt', '.md'])}": encode_text(rng, t) for n, t in enumerate(texts)}
    (directory := tmp_path / "directory").mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)
    for path in (directory, write_zip(directory, files), write_tar(directory, files)):
        assert read_texts(path) == texts


@pytest.mark.parametrize("block", range(1, 12))
def test_read_json_with_any_block_size(tmp_path, monkeypatch, block):
    monkeypatch.setattr("lm.text.json_rows.BLOCK_SIZE", block)
    texts = make_documents(random.Random(block))
    rows = [{"a": True, "b": -1.5e300, "text": text, "c": None} for text in texts]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=block % 3 or None))
    assert read_texts(tmp_path / "a.json") == texts
