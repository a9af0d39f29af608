"""Scoring: exact input text, maximum context, and one definition of bits per byte."""

import math
import re

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

import randombody
from app.registry import ModelEntry
from app.tabs.stories import render_surprisals
from lm.stories import scoring
from lm.text.cleaning import normalize_whitespace
from lm.text.tokenizer import Tokenizer


@pytest.mark.parametrize("words", [2, 9, 10, 11, 30])
def test_score_uses_maximum_context(story_run, words):
    model, prompt, continuation = (
        randombody.load(story_run.directory),
        "A" + " dog" * words,
        " ran off",
    )
    ids = [model.tokenizer.end, *model.tokenizer.encode(prompt + continuation)]
    expected = [
        model.network(torch.tensor([ids[:n][-32:]]))[0, -1].log_softmax(0)[ids[n]].item()
        for n in range(len(ids) - len(model.tokenizer.encode(continuation)), len(ids))
    ]
    assert model.score(prompt, continuation).token_logprobs == pytest.approx(expected, abs=1e-4)


def make_external_tokenizer(kind):
    if kind == "wordpiece":
        backend = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
        backend.normalizer = normalizers.Lowercase()
        trainer = trainers.WordPieceTrainer(special_tokens=["[UNK]"], show_progress=False)
    else:
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.BpeTrainer(show_progress=False)
    backend.train_from_iterator(["the cat jumped over 0 beds. ed did not jump"] * 9, trainer)
    return Tokenizer(backend.to_str())


@pytest.mark.parametrize("kind", ["metaspace", "wordpiece"])
def test_scored_tokens_decode_to_continuation(kind):
    tokenizer, text = make_external_tokenizer(kind), "the cat jumped over the beds"
    for cut in (n for n in range(len(text)) if not text[:n].endswith(" ")):
        before = tokenizer.encode(text[:cut])
        if tokenizer.decode(before) == text[:cut]:
            assert tokenizer.decode(before + tokenizer.encode_after(before, text[cut:])) == text


def test_reject_lossy_continuation():
    with pytest.raises(randombody.UserError, match="cannot encode ' Cat'"):
        make_external_tokenizer("wordpiece").encode_after([], " Cat")


@pytest.mark.parametrize("text", ["A cat ran.", "  A cat ran. \r\n\r\n It hid." * 9])
def test_bits_per_byte_matches_in_app_and_evaluate(story_run, tmp_path, text):
    (file := tmp_path / "story.txt").write_bytes(text.encode())
    model = randombody.load(story_run.directory)
    card = render_surprisals({"m": ModelEntry("m", model.run, model)}, text, "m", "")["surprisal-0"]
    shown = float(re.search(r"<b>([\d.]+)</b> per byte", card)[1])
    # `evaluate` also scores the end-of-text token, which the page leaves out.
    document = normalize_whitespace(text)
    end_bits_per_byte = model.surprisals(document)[-1].nats / math.log(2) / len(document.encode())
    expected = model.evaluate(file, separator="file")["bits_per_byte"] - end_bits_per_byte
    assert shown == pytest.approx(expected, abs=1e-3)
    assert ("overlap by half" in card) == (len(text) > 99)


def test_loss_sums_match_per_token_forward_passes(story_run, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_BATCH_TOKENS", 100)
    monkeypatch.setattr(scoring, "DOCUMENTS_PER_CHUNK", 4)
    model = randombody.load(story_run.directory)
    texts = ["A dog ran. " * count for count in (1, 12, 0, 3, 7, 2)]
    expected = []
    for text in texts:
        ids = scoring.encode_document(model.tokenizer, text)
        for index in range(1, len(ids)):
            offset = 0 if index <= 32 else (index - 17) // 16 * 16
            logits = model.network(torch.tensor([ids[offset:index]]))[0, -1]
            expected.append(-logits.log_softmax(0)[ids[index]].item())
    sums = scoring.sum_loss(model.network, model.tokenizer, texts)
    assert (sums["nats"], sums["tokens"]) == (pytest.approx(sum(expected)), len(expected))


def test_score_uses_batches_of_bounded_size(story_run):
    model, shapes = randombody.load(story_run.directory), []
    model.network.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    assert model.score("A", "").token_logprobs == []
    token_count = len(model.score("A", " dog" * 200).token_logprobs)
    assert max(shape.numel() for shape in shapes) == scoring.MAX_BATCH_TOKENS
    assert len(shapes) <= 2 + token_count * 32 // scoring.MAX_BATCH_TOKENS
