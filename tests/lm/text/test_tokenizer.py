"""External tokenizers, which may be lossy, random or unable to encode some text."""

import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from lm.errors import UserError
from lm.text.corpus import prepare_corpus
from lm.text.sources import find_data
from lm.text.tokenizer import Tokenizer


def build_tokenizer(model, **components):
    backend = tokenizers.Tokenizer(model)
    for name, component in components.items():
        setattr(backend, name, component)
    return Tokenizer(backend.to_str())


def make_vocab(tokens):
    return {token: index for index, token in enumerate(tokens)}


# Token N is the byte N, and token 256 is the word " cat".
BYTE_FALLBACK = build_tokenizer(
    models.BPE(
        make_vocab([*(f"<0x{byte:02X}>" for byte in range(256)), "▁cat"]), [], byte_fallback=True
    ),
    decoder=decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    ),
)
UNCASED = build_tokenizer(
    models.WordPiece(make_vocab(["[UNK]", "the", "cat", "sat"]), unk_token="[UNK]"),
    normalizer=normalizers.Lowercase(),
    pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
    decoder=decoders.WordPiece(),
)


def test_byte_fallback_matches_python_decoding():
    rng = random.Random(0)
    for _ in range(300):
        parts = rng.choices([[256], [0xFF], [0xC3], [0xA9], [0x41], *map(str.encode, "é猫🐈")], k=8)
        tokens = [token for part in parts for token in part]
        content = b"".join(b" cat" if token == 256 else bytes([token]) for token in tokens)
        expected = content.decode("utf-8", "replace")
        assert BYTE_FALLBACK.decode(tokens) == expected
        pieces = list(BYTE_FALLBACK.decode_stream([*tokens, 256]))
        assert ("".join(pieces), len(pieces)) == (expected + " cat", len(tokens) + 1)


def test_disable_bpe_dropout():
    tokenizer = build_tokenizer(models.BPE(make_vocab(["a", "b", "ab"]), [("a", "b")], dropout=0.5))
    assert tokenizer.encode("ab" * 50) == [2] * 50
    exported = tokenizers.Tokenizer.from_str(tokenizer.to_export_json())
    assert exported.encode("ab" * 50).ids == [tokenizer.end] + [2] * 50


@pytest.mark.parametrize(
    ("tokens", "split_at", "text", "named"),
    [
        ("Mira ", "", "Mira Mira?", "'?'"),
        ("Mira ", "", "Mira\nMira", r"'\n'"),
        (["the", "cat", " "], " ", "the hat", "'hat'"),
    ],
)
def test_report_unencodable_text(tokens, split_at, text, named):
    tokenizer = build_tokenizer(
        models.WordLevel(make_vocab(tokens), unk_token="<unk>"),
        pre_tokenizer=pre_tokenizers.Split(split_at, "isolated"),
    )
    with pytest.raises(UserError) as caught:
        tokenizer.encode_all([tokens[0], text])
    assert f"cannot encode {named}:" in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "lost"),
    [("the cat sat", 0), ("The Cat sat", 2 / 11), ("the\ncat", 1 / 7), ("αλεπού", 1), ("", 0)],
)
def test_lost_fraction_counts_changed_characters(text, lost):
    assert UNCASED.lost_fraction([text]) == pytest.approx(lost)
    assert BYTE_FALLBACK.lost_fraction([text]) == 0


def test_lost_fraction_counts_dropped_characters():
    tokenizer = build_tokenizer(models.BPE(make_vocab("ab"), []), decoder=decoders.Fuse())
    assert tokenizer.lost_fraction(["abab", "a猫b猫"]) == 2 / 8


def test_warn_on_lossy_tokenizer_with_cache(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("The cat\nThe sat")
    prepare_corpus(find_data(str(tmp_path / "a.txt")), BYTE_FALLBACK)
    assert "loses" not in caplog.text
    for _ in range(2):
        prepare_corpus(find_data(str(tmp_path / "a.txt")), UNCASED)
    assert caplog.text.count("loses 14.3% of the characters of a.txt") == 2
