import textwrap

import pytest

from lm.errors import UserError
from lm.text.sources import read_evaluation_documents
from tests.lm.text.forms import read_texts

END = "<|endoftext|>"
PROSE = "The ferry left at dawn, and nobody on the pier knew when it would come back to them. " * 30


def read_text(tmp_path, text, **choices):
    (tmp_path / "a.txt").write_text(text, "utf-8")
    return read_texts(tmp_path / "a.txt", **choices)


@pytest.mark.parametrize(
    "outlier",
    [
        f"The token {END} ends a text.",
        f"We wrote `{END}` there.",
        f'It printed "{END}" twice.',
        f"{END} is a token.",
        f"It ends with {END}",
        "It cost <s>five</s>",
        "Story, song and rhyme",
        "A title\n=======",
        '"Come in," she said.',
        '"All of it in quotes."',
        "    An indent.\nAnd none.",
    ],
)
@pytest.mark.parametrize("index", range(3))
def test_detect_separator_with_outlier_paragraph(tmp_path, outlier, index):
    texts = ["One.\nStill one.", "Two."]
    texts.insert(index, outlier)
    assert read_text(tmp_path, "\n\n".join(texts)) == texts


@pytest.mark.parametrize(
    ("texts", "between"),
    [
        (["One.\n\nStill one.", "Two."], END),
        (["One.\n\nStill one.", "Two.", "left unfinished and", "Four."], f" {END} "),
        (["a cat", "a dog", "an owl"], f" {END} "),
        (["One.", "left unfinished and", "Three.", "Four."], f" {END}\n"),
        ([f"The token {END} ends a text.", "Two.\n\n---\n\nStill two."], f"\n{END}\n"),
        (['"One."', '"Two."', '"Three."'], f"\n{END}\n"),
        (['"One."', '"Two."', '"Three."'], "\n\n"),
        (["ada", "grace", "edsger"], "\n"),
        (["1+2=3", "2+2=4", "3+2=5"], "\n"),
        ([f"The otter found shell number {n}" for n in range(9)], "\n"),
        (['{"move": "e4", "by": "white"}', '{"move": "e5", "by": "black"}'], "\n"),
    ],
)
def test_detect_separator(tmp_path, texts, between):
    assert read_text(tmp_path, between.join(texts)) == texts


def test_split_lowercase_lines_at_markers(tmp_path):
    assert read_text(tmp_path, "<s> a cat </s>\n<s> a dog </s>\n") == ["a cat", "a dog"]


@pytest.mark.parametrize("width", [40, 72, 100])
def test_read_hard_wrapped_text(tmp_path, width):
    book = textwrap.fill(PROSE, width)
    assert read_text(tmp_path, book) == [book]
    assert read_text(tmp_path, f"{book}\n\n{book}") == [book, book]


def test_ignore_isolated_rule_or_blank_line(tmp_path):
    texts = [f"Story {n}." for n in range(500)]
    assert read_text(tmp_path, "\n".join([*texts[:9], "", *texts[9:]])) == texts
    texts.insert(9, "---")
    assert read_text(tmp_path, "\n\n".join(texts)) == texts


@pytest.mark.parametrize(
    ("separator", "expected"),
    [
        ("blank", ["A.\nB. %% C.", "---\nD."]),
        ("line", ["A.", "B. %% C.", "---", "D."]),
        ("rule", ["A.\nB. %% C.", "D."]),
        ("file", ["A.\nB. %% C.\n\n---\nD."]),
        ("%%", ["A.\nB.", "C.\n\n---\nD."]),
    ],
)
def test_override_separator(tmp_path, separator, expected):
    assert read_text(tmp_path, "A.\nB. %% C.\n\n---\nD.", separator=separator) == expected
    assert list(read_evaluation_documents(str(tmp_path / "a.txt"), separator=separator)) == expected


@pytest.mark.parametrize(
    ("name", "separator", "message"),
    [
        ("a.txt", "lines", "has no 'lines' in it. Give --separator one of blank, line"),
        ("a.txt", "", "--separator must be one of"),
        ("a.csv", "blank", "--separator is for plain text"),
        ("a.csv", "|", "has no .* in its first rows"),
    ],
)
def test_reject_inapplicable_separator(tmp_path, name, separator, message):
    (tmp_path / name).write_text("id;text\n1;One.")
    with pytest.raises(UserError, match=message):
        read_texts(tmp_path / name, separator=separator)
