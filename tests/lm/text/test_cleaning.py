import ftfy
import pytest

from lm.text.cleaning import fix_mojibake, make_dedup_key, normalize_whitespace, strip_markers

CORRECT = [
    "“Château” 猫 🐈 <b>&amp;",
    "“A MAÇÃ”, pediu a irmã.",
    "IRMÃ… volta",
    "A IRMÃ—disse ele—saiu. «LÃ»",
    "A letra “Ã” é nasal.",
    "«Hâlâ…» dedi. Câți ani ai?",
]


def make_mojibake(text):
    return text.encode().decode("sloppy-windows-1252")


@pytest.mark.parametrize("text", CORRECT)
def test_fix_mojibake_round_trip(text):
    assert fix_mojibake(text) == text
    assert fix_mojibake(make_mojibake(text)) == text


@pytest.mark.parametrize(
    ("broken", "correct"),
    [
        ("He said, â€œHi.â€ Itâ€™s me â€“ Tom!â€", "He said, “Hi.” It’s me – Tom!”"),
        ("â€œNo,â€\nshe said, â€œnever.â€\x9d", "“No,”\nshe said, “never.”"),
        ("â€žJaâ€œ, â€œyesâ€ ", "„Ja“, “yes” "),
        ("piÃ±ata", "piñata"),
        ("ESPAÃ‘A, KÃ–LN, CAFÃ‰", "ESPAÑA, KÖLN, CAFÉ"),
        ("PÃ… VÃ„G", "PÅ VÄG"),
        ("“A MAÇÃ”, itâ€™s here", "“A MAÇÃ”, it’s here"),
    ],
)
def test_fix_mojibake_examples(broken, correct):
    assert fix_mojibake(broken) == correct


def test_fix_mojibake_general_punctuation():
    for sign in map(chr, range(0x2000, 0x2040)):
        assert fix_mojibake(make_mojibake(f"on{sign}off")) == f"on{sign}off"


def test_fix_mojibake_hair_space():
    assert fix_mojibake("A café, â€œonâ€Š/â€Šoffâ€ too") == "A café, “on\u200a/\u200aoff” too"


def test_fix_mojibake_bounds_ftfy_input(monkeypatch):
    read, fix = [], ftfy.fix_encoding
    monkeypatch.setattr(ftfy, "fix_encoding", lambda text: read.append(text) or fix(text))
    broken, correct = "A café, â€œItâ€™s a piÃ±ata.â€ So ", "A café, “It’s a piñata.” So "
    assert fix_mojibake(broken * 5000) == correct * 5000
    assert fix_mojibake(make_mojibake(correct) * 5000) == correct * 5000
    assert sum(map(len, read)) < 100


def test_dedup_key_ignores_case_and_whitespace():
    assert make_dedup_key("The  CAT\nsat.") == make_dedup_key("the cat sat.")
    distinct = ["बेटा", "बेटी", "y < 2", "y > 2", "1 23", "12 3", "Go 🐈", "Go 🐕", "Go.", "Go?"]
    assert len(set(map(make_dedup_key, distinct))) == len(distinct)


@pytest.mark.parametrize(
    ("text", "tidied"),
    [
        ("\n \n\tif x:\r\n\t\ty \n", "\tif x:\n\t\ty"),
        (" One.", "One."),
        ("　猫", "　猫"),
        (" \n ", ""),
    ],
)
def test_preserve_first_line_indent(text, tidied):
    assert normalize_whitespace(text) == tidied


@pytest.mark.parametrize("text", ["<s>Five</s> four", "Four <s>five</s>", "A <eos> b"])
def test_preserve_marker_inside_text(text):
    assert strip_markers(text) == text
