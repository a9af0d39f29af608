"""Preparing a corpus in concurrent chunks, with progress bars."""

import logging

from lm.text import corpus
from lm.text.sources import find_data


def test_chunked_tokenization_keeps_order_and_shows_progress(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setattr(corpus, "DOCUMENTS_PER_CHUNK", 3)
    monkeypatch.setenv("RANDOMBODY_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "lm")
    texts = [f"Story {index}." + " A dog ran." * (index % 7) for index in range(40)]
    (data_directory := tmp_path / "data").mkdir()
    (data_directory / "train.txt").write_text("\n\n".join(texts))
    (data_directory / "validation.txt").write_text("A cat hid.")
    prepared = corpus.prepare_corpus(find_data(str(data_directory)), 300)

    expected = [prepared.tokenizer.end]
    for text in texts:
        expected += [*prepared.tokenizer.encode(text), prepared.tokenizer.end]
    assert prepared.train.tolist() == expected
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    for expected_text in ("Cleaning: 40 documents", "Tokenizing: 100%"):
        assert expected_text in stderr
