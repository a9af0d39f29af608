import pytest

from lm.errors import UserError
from lm.migrations import migrate_reader
from lm.text.corpus import prepare_corpus
from lm.text.decoding import TextFile
from lm.text.files import File
from lm.text.sources import find_data, read_evaluation_documents
from tests.lm.text.forms import read_texts

RUSSIAN = "Лиса бежала через поле к старой мельнице."
ENCODED_TEXTS = [
    ("cp1251", RUSSIAN),
    ("koi8-r", RUSSIAN),
    ("utf-16-le", RUSSIAN),
    ("gbk", "小狐狸跑过田野，来到一座旧磨坊。"),
    ("big5", "小狐狸跑過田野，來到一座舊磨坊。"),
    ("shift_jis", "きつねは野原を走って、古い水車小屋に着きました。"),
    ("cp949", "여우는 들판을 지나 낡은 방앗간으로 달려갔다."),
    ("cp1253", "Η αλεπού έτρεξε στον παλιό μύλο."),
    ("cp1255", "השועל רץ אל הטחנה הישנה."),
    ("cp1256", "ركض الثعلب إلى الطاحونة القديمة."),
    ("cp1250", "Mały lis biegł przez łąkę, aż zobaczył młyn."),
    ("cp1250", "Liška běžela přes louku ke starému mlýnu a večer se vrátila."),
    ("cp1254", "Küçük tilki çayırdan geçip değirmene koştu."),
]


@pytest.mark.parametrize(("encoding", "text"), ENCODED_TEXTS)
def test_non_utf8_file_requires_encoding(tmp_path, encoding, text):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_texts(tmp_path / "a.txt", encoding=encoding) == [text]
    with pytest.raises(UserError, match=r"a\.txt, line 1, .*--encoding"):
        read_texts(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("name", "header", "template"),
    [("a.txt", "\n", "{}\n"), ("a.csv", "text\r\n", "{}\r\n"), ("a.jsonl", "\n", '"{}"\n')],
)
def test_report_or_drop_invalid_byte(tmp_path, caplog, name, header, template):
    stories = [f"“Story {index}.”" for index in range(900)]
    content = (header + "".join(map(template.format, stories))).encode()
    (path := tmp_path / name).write_bytes(content.replace("800.”".encode(), b"800.\xe2\x80"))
    with pytest.raises(UserError, match=rf"{name}, line 802, .*--encoding"):
        read_texts(path)
    del stories[800]
    assert list(read_evaluation_documents(str(path), encoding="utf-8")) == stories
    assert "Dropped 1 documents" in caplog.text
    corpus = prepare_corpus(find_data(str(path), encoding="utf-8"), 300)
    counts = corpus.metadata["counts"]
    assert (counts["train"] + counts["validation"], counts["undecodable"]) == (899, 1)
    assert "Dropped 1 that do not decode as utf-8" in corpus.format_summary()


def test_legacy_reader_uses_recorded_encodings_and_rows(tmp_path):
    (tmp_path / "a.txt").write_text(RUSSIAN, "cp1251")
    (tmp_path / "b.csv").write_text("text\nZoë ran.\nShe sat.\n<|endoftext|>\n", "utf-8")
    data = find_data(str(tmp_path))
    current_key = data.reader.cache_key
    data.reader = migrate_reader(data.reader, {"encodings": ["utf-8", "windows-1251"]})
    assert list(data.train()) == [RUSSIAN, "Zoë ran.", "She sat.", ""]
    assert data.reader.cache_key != current_key


@pytest.mark.parametrize(
    "start", ["", "BM", "MZ", "ID3", '<meta charset="iso-8859-1">', "# coding: latin-1\n"]
)
def test_decode_utf8_with_any_prefix(tmp_path, start):
    (tmp_path / "a.txt").write_text(text := f"{start} Лиса and Zoë ran.", "utf-8")
    assert read_texts(tmp_path / "a.txt", separator="file") == [text.strip()]


def test_encoding_applies_to_valid_utf8(tmp_path):
    (tmp_path / "a.txt").write_bytes("A café.".encode())
    assert read_texts(tmp_path / "a.txt", encoding="cp1251") == ["A cafГ©."]


@pytest.mark.parametrize(("written", "named"), [("utf-8-sig", "utf8"), ("utf-16", "utf-16-le")])
def test_reject_bom_encoding_mismatch(tmp_path, written, named):
    (tmp_path / "a.csv").write_bytes("text,id\nЛиса бежала.,1".encode(written))
    assert read_texts(tmp_path / "a.csv", encoding=named) == ["Лиса бежала."]
    with pytest.raises(UserError, match=r"marked as utf-\d+\. Omit --encoding cp1251"):
        read_texts(tmp_path / "a.csv", encoding="Windows-1251")


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("klingon", "is not known"), ("hex", "is not known"), ("utf-8", "No document .* decodes")],
)
def test_reject_wrong_encoding(tmp_path, encoding, message):
    (tmp_path / "a.txt").write_bytes("Лиса бежала.".encode("cp1251"))
    with pytest.raises(UserError, match=message):
        prepare_corpus(find_data(str(tmp_path / "a.txt"), encoding=encoding), 300)


def test_open_independent_streams(tmp_path):
    (tmp_path / "a").write_bytes("é\r\nb".encode("utf-16"))
    text = TextFile(File.on_disk(tmp_path / "a"))
    with text.open() as one, text.open() as other:
        assert (list(one), other.read()) == (["é\n", "b"], "é\nb")
