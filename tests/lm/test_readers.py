import csv
import gzip
import io
import json
import lzma
import sys
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from lm.errors import UserError
from lm.text.sources import find_data
from tests.lm.text.forms import read_texts, write_tar, write_zip

STORIES = ['Zoë said, "Hi; bye."\nShe left.', "A cat’s nap, at a café.", "The end"]


def make_csv(delimiter=",", header=("id", "text"), above=""):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *enumerate(STORIES)]
    )
    return above + file.getvalue()


FILES = {
    "a.txt": "\n<|endoftext|>\n".join(STORIES),
    "blank lines [1].TXT": "\n \n\n".join(STORIES),
    "a.jsonl": "".join(
        json.dumps({"n": 1, "Story": s}, ensure_ascii=False) + "\n" for s in STORIES
    ),
    "strings.json": json.dumps(STORIES),
    "wrapped.json": json.dumps({"stories": [{"text": s} for s in STORIES]}, indent=1),
    "lines.json": "\n".join(json.dumps({"text": s}) for s in STORIES),
    "a.csv": make_csv(),
    "semicolons.csv": make_csv(";", ("id", " Text "), above="My stories, 2026\n\n"),
    "a.tsv": make_csv("\t"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_read_each_format(tmp_path, name, encoding):
    for line_end in ("\n", "\r\n"):
        content = FILES[name].replace("\n", line_end).encode(encoding)
        (tmp_path / name).write_bytes(content)
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
        option = encoding if encoding in ("utf-16-be", "cp1252") else None
        for path in (tmp_path / name, tmp_path / f"{name}.gz"):
            assert read_texts(path, encoding=option) == STORIES


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "tsv", "parquet", "arrow"])
def test_split_table_at_marker_rows(tmp_path, extension):
    stories = ["Story:\n\nPim ran.\nOla sat.", "Story:\nOla ran.", "The end."]
    lines = "\n<|endoftext|>\n".join(stories).split("\n")
    table, path = pyarrow.table({"text": lines}), tmp_path / f"a.{extension}"
    if extension == "parquet":
        pyarrow.parquet.write_table(table, path)
    elif extension == "arrow":
        with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table)
    elif extension in ("csv", "tsv"):
        path.write_text("\n".join(["text", *lines]))
    else:
        path.write_text("\n".join(map(json.dumps, table.to_pylist())))
    assert read_texts(path) == stories
    assert read_texts(path, separator="line") == [
        line for line in lines if line not in ("", "<|endoftext|>")
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'id\ttext\n1\t"Hi," said Tom.\n2\tOne day, he ran.'),
        ("a.csv", 'text\n"Hi," said Tom.\nOne day, he ran.'),
        ("a.csv", 'Story,\nid,text\n1,"""Hi,"" said Tom."\n2,"One day, he ran."'),
    ],
)
def test_preserve_quotes_and_commas(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_texts(tmp_path / name) == ['"Hi," said Tom.', "One day, he ran."]


def test_read_file_per_document_in_split_directory(tmp_path):
    for name in ("train/1.txt", "train/2.txt", "validation/1.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("One.\n\nStill one.")
    assert read_texts(tmp_path) == ["One.\n\nStill one."] * 2


def test_read_parquet(tmp_path):
    table = pyarrow.table({"id": range(4), "text": [*STORIES, None]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read_texts(tmp_path / "a.parquet") == STORIES


def test_read_file_per_document(tmp_path):
    stories = {
        "a.txt": "One.\n\nStill one.",
        "aunt_val.txt": "Two.",
        "the-train.txt": "Three.",
        "z/b.txt": "Four.",
    }
    (tmp_path / "z").mkdir()
    for name, text in (stories | {".hidden.txt": "No.", "README.md": "No."}).items():
        (tmp_path / name).write_text(text)
    assert read_texts(tmp_path) == list(stories.values())


@pytest.mark.parametrize(
    "pattern",
    [
        "{}.txt",
        "Tiny-{}.txt",
        "{}_data.txt",
        "stories.{}.txt",
        "data/{}-00000-of-00001-ab.txt",
        "{}/story.txt",
    ],
)
def test_read_directory_with_splits(tmp_path, pattern):
    for split in ("train", "validation", "test"):
        path = tmp_path / pattern.format(split)
        path.parent.mkdir(exist_ok=True)
        path.write_text(split)
    data = find_data(str(tmp_path))
    assert (list(data.train()), list(data.validation())) == (["train"], ["validation"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", bytes(range(256)), "line 1, is not text in UTF-8"),
        ("a.txt.gz", gzip.compress(b"story " * 99)[:-9], "truncated"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2, is truncated or is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 3}', "row 2, contains 3"),
        ("a.jsonl", b'{"text": "a"}\n{"title": "b"}', "row 2, has no column 'text'"),
        ("a.json", b'[{"text": "a"}', "truncated or is not JSON"),
        ("a.csv", b"first,second\na,b", "'first', 'second'. Choose with --text-column"),
        ("a.csv", b"id,text\n1,One day, a cat", "line 2, has more cells"),
        ("a.csv", b"My stories\nid,title,body\n1,a,b", "'id', 'title', 'body'. Choose"),
        ("a.csv", b"My stories,,\nid,title,body\n1,a,b", "'id', 'title', 'body'. Choose"),
        ("a.csv", b'text\n"never closed', "row that starts on line 2"),
        ("a.txt", b'"A ""b"" c"\n"D ""e"" f"\n"never closed', "row that starts on line 3"),
        ("a.tsv", b'id\ttext\n7\t"Wait\n8\tgo on\n9\tfor 3"', "line 2, has an unclosed quote"),
        ("a.tsv", b'text\tby\nHi\tAl\n"Wait\tBo\nfor 3"\tCy', "line 3, has an unclosed quote"),
        ("a.csv", b'id,text\n7,"Wait\n8,go on\n9,for 3"', "line 2, has an unclosed quote"),
        ("a.json", b'["a" "b"]', "truncated or is not JSON"),
        ("a.json", b'[["a", "b"]]', "'0', '1'. Choose with --text-column"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b'"a"\n' + b'{"a":' * 100_000, "line 2, is nested too deeply"),
        ("a.jsonl", b'{"text": ' + b"[" * 500 + b"]" * 500 + b"}", "which is not text"),
        ("a.csv", b"id\n1\n2", "no unambiguous text column"),
        ("a.txt", b"A story.\0", "line 1, is not text in UTF-8"),
        ("a.arrow", b"no stream", "not an Arrow stream"),
        ("a.zip", b"PK\x03\x04 and no more", "truncated or corrupt"),
        ("a.txt.xz", lzma.compress(b"story " * 99)[:-20], "truncated"),
        ("a.txt.zst", pyarrow.compress(b"story " * 99, "zstd", asbytes=True)[:-3], "Truncated"),
        ("a.parquet", b"PAR1 and no more", "truncated or not Parquet"),
        ("a.txt", "é, é".encode()[:-1], "line 1, is not text in UTF"),
        ("a.txt", "a story".encode("utf-16")[:-1], "line 1, is not text in UTF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_report_invalid_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as caught:
        read_texts(tmp_path / name)
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


def test_read_shards_and_skip_other_files(tmp_path):
    for name in ("train-0.txt", "train-1.txt", "eval.txt", "LICENSE.txt"):
        (tmp_path / name).write_text("One.\n\nTwo.")
    assert read_texts(tmp_path) == ["One.", "Two."] * 2


def test_read_headerless_column(tmp_path):
    (tmp_path / "a.csv").write_text("The cat sat down.\nThe dog ran off.")
    assert read_texts(tmp_path / "a.csv") == ["The cat sat down.", "The dog ran off."]


def test_mistyped_path_is_not_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpora").mkdir()
    with pytest.raises(UserError, match="No such file or directory"):
        find_data("corpora/storys")


def test_override_table_delimiter(tmp_path):
    (tmp_path / "a.csv").write_text("id~text\n1~One, two; three.")
    assert read_texts(tmp_path / "a.csv", separator="~") == ["One, two; three."]


def test_read_named_column(tmp_path):
    (tmp_path / "a.csv").write_text("text,summary\nlong,short")
    assert read_texts(tmp_path / "a.csv", "Summary") == ["short"]


def test_read_files_in_natural_order(tmp_path):
    for number in range(1, 12):
        (tmp_path / f"story {number}.txt").write_text(f"Story {number}.")
    assert read_texts(tmp_path) == [f"Story {number}." for number in range(1, 12)]


@pytest.mark.parametrize("pack", [write_zip, write_tar])
def test_read_archive_as_directory(tmp_path, pack):
    files = {
        "tales/README.md": b"About.",
        "tales/valid.txt": b"Three.",
        "tales/train.txt.gz": gzip.compress(b"One.\n\nTwo."),
        "__MACOSX/tales/._train.txt": b"\0\0",
    }
    archive = pack(tmp_path / "tales", files)
    for path in (archive, tmp_path):
        data = find_data(str(path))
        assert list(data.validation()) == ["Three."]
        assert read_texts(path) == ["One.", "Two."]
    assert list(tmp_path.iterdir()) == [archive]


def test_read_archive_per_split(tmp_path):
    write_zip(tmp_path / "train", {"a.jsonl": b'"One."', "b.jsonl": b'"Two."'})
    write_tar(tmp_path / "validation", {"a.jsonl": b'"Three."'})
    assert read_texts(tmp_path) == ["One.", "Two."]
    assert list(find_data(str(tmp_path)).validation()) == ["Three."]


def test_skip_archives_and_notes_beside_table(tmp_path, caplog):
    caplog.set_level("INFO", "lm")
    write_zip(tmp_path / "backup", {"a.jsonl": b'"Old."'})
    (tmp_path / "notes.md").write_text("About.")
    (tmp_path / "a.jsonl").write_text('"New."\n' * 50)
    assert read_texts(tmp_path) == ["New."] * 50
    assert "Not reading 2 of the files" in caplog.text


@pytest.mark.parametrize(
    ("little", "extension"),
    [
        ({"tags.json": b'["cats", "dogs"]'}, "md"),
        ({"tags.json": json.dumps(["cats"] * 999).encode()}, "md"),
        ({"the-train.txt": b"One."}, "md"),
        ({"notes.txt": b"One."}, "html"),
        ({"train.txt": b"One.", "valid.txt": b"Two."}, "txt"),
        ({"README.txt": b"About."}, "zip"),
    ],
)
def test_reject_ambiguous_directory(tmp_path, little, extension):
    files = little | {f"{n}.{extension}": b"A story about a cat." for n in range(50)}
    (directory := tmp_path / "tales").mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)
    both = rf"could be {next(iter(little))}.* or 0\.{extension} and 49 more \(1,000 bytes\)"
    for path in (directory, write_zip(tmp_path / "a", files)):
        with pytest.raises(UserError, match=both):
            read_texts(path)


def test_ignore_json_tag_list(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"tags": ["cat"], "tales": {"a": STORIES[0]}}))
    with pytest.raises(UserError, match=r"'tags', 'tales'\. Choose with --text-column"):
        read_texts(tmp_path / "a.json")
    assert read_texts(tmp_path / "a.json", "tales") == STORIES[:1]


def test_read_word_list_without_header(tmp_path):
    (tmp_path / "a.csv").write_text("emma\nolivia\nava")
    assert read_texts(tmp_path / "a.csv") == ["emma", "olivia", "ava"]


@pytest.mark.parametrize("length", [600, 1024, 1200, 1600, 2048])
def test_reject_truncated_tar(tmp_path, length):
    archive = write_tar(tmp_path / "a", {"1.txt": b"a" * 500, "2.txt": b"b" * 500}, "")
    archive.write_bytes(archive.read_bytes()[:length])
    with pytest.raises(UserError, match="truncated"):
        read_texts(archive)


def test_decompress_tar_once(tmp_path, monkeypatch):
    stories = [f"Story {n}." for n in range(300, 0, -1)]
    archive = write_tar(tmp_path / "a", {f"{story}txt": story.encode() for story in stories})
    bytes_read = []

    class CountingFile(io.FileIO):
        def readinto(self, buffer):
            bytes_read.append(count := super().readinto(buffer))
            return count

    monkeypatch.setattr(Path, "open", lambda path, _: io.BufferedReader(CountingFile(path)))
    assert read_texts(archive) == stories
    assert 0 < sum(bytes_read) < 5 * archive.stat().st_size


@pytest.mark.slow
def test_read_saved_datasets_directory(tmp_path):
    from datasets import Dataset, DatasetDict, load_from_disk

    splits = {"train": STORIES, "validation": ["Held out."], "test": ["Not read."]}
    saved = DatasetDict({name: Dataset.from_dict({"text": t}) for name, t in splits.items()})
    saved.save_to_disk(tmp_path, num_shards={"train": 2})
    load_from_disk(tmp_path).map(lambda row: {"text": "Left by a map."})
    assert read_texts(tmp_path) == read_texts(tmp_path / "train") == STORIES
    assert list(find_data(str(tmp_path)).validation()) == ["Held out."]


@pytest.mark.parametrize("row", [str, lambda text: {"text": text}])
def test_read_json_with_splits(tmp_path, row):
    splits = {"test": [row("No.")], "dev": [row("Held out.")], "train": list(map(row, STORIES))}
    (tmp_path / "a.json").write_text(json.dumps(splits))
    assert read_texts(tmp_path / "a.json") == STORIES
    assert list(find_data(str(tmp_path / "a.json")).validation()) == ["Held out."]


def test_read_nonstandard_python_json(tmp_path):
    rows = [{"text": "Half an emoji: \ud83d.", "score": float("nan")}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert read_texts(tmp_path / "a.json") == ["Half an emoji: \ufffd."]


def test_reject_encrypted_zip(tmp_path):
    archive = write_zip(tmp_path / "a", {"1.txt": b"One."})
    content = bytearray(archive.read_bytes())
    content[content.index(b"PK\x01\x02") + 8] |= 1  # the directory's "encrypted" flag
    archive.write_bytes(content)
    with pytest.raises(UserError, match="is encrypted"):
        read_texts(archive)


TURNS = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]


@pytest.mark.parametrize(
    "row",
    [
        TURNS,
        {"id": "x", "messages": [*TURNS, {"role": "assistant", "content": None}]},
        {"conversations": [{"from": "human", "value": "Hi."}, {"from": "gpt", "value": "Hello."}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi."}]}, TURNS[1]]},
    ],
)
@pytest.mark.parametrize("count", [1, 2])
def test_read_chat_turns_in_order(tmp_path, row, count):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(row)}\n" * count)
    (tmp_path / "a.json").write_text(json.dumps([row] * count))
    assert (
        read_texts(tmp_path / "a.jsonl")
        == read_texts(tmp_path / "a.json")
        == ["Hi.\n\nHello."] * count
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "One.\n" + "a" * 101, "line 2, is over 100 characters"),
        ("a.csv", "text\n" + "a" * 101, "line 2, is over 100 characters"),
        (
            "a.csv",
            'text\n"' + "a\n" * 101 + '"',
            r"limit \(100\), in the row that starts on line 2",
        ),
        ("a.jsonl", json.dumps("a" * 101), "row 1, is over 100 characters"),
        ("a.jsonl", json.dumps("a" * 9999), "line 1, starts a value of over 1,000 characters"),
        ("a.json", json.dumps({"text": ["a"] * 999}), "a value of over 1,000 characters"),
    ],
    ids=range(6),
)
def test_reject_oversized_input(tmp_path, small_limits, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_texts(tmp_path / name)


def test_reject_oversized_parquet_cell(tmp_path, small_limits):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 999]}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="has text that is over 100 characters"):
        read_texts(tmp_path / "a.parquet")


def test_read_quoted_tabs_and_newlines(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Prices:\ntea\t3"')
    assert read_texts(tmp_path / "a.tsv") == ["Prices:\ntea\t3"]


def test_read_large_file_of_small_documents(tmp_path, small_limits):
    stories = [f"{'猫' * 90} {n}." for n in range(99)]
    (tmp_path / "a.json").write_text(json.dumps(stories))
    (tmp_path / "a.txt").write_text("<|endoftext|>".join(s[50:] for s in stories), "utf-8")
    (tmp_path / "b.txt").write_text("\n".join(stories), "utf-8")
    assert (
        read_texts(tmp_path / "a.json")
        == read_texts(tmp_path / "b.txt", separator="file")
        == stories
    )
    assert read_texts(tmp_path / "a.txt") == [story[50:] for story in stories]


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr("lm.text.decoding.MAX_LINE_CHARS", 100)
    monkeypatch.setattr("lm.text.json_rows.MAX_VALUE_CHARS", 1000)
    monkeypatch.setattr("lm.text.json_rows.BLOCK_SIZE", 16)
    before = csv.field_size_limit()
    yield
    csv.field_size_limit(before)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="zipfile reads Zstandard from 3.14")
def test_reject_corrupt_zstandard_zip(tmp_path, cli):
    path = tmp_path / "stories.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("stories.txt", "Tom ran home.\n\n" * 50)
    path.write_bytes(path.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"\0\0\0\0"))
    status, _, errors = cli("train-lm", "--data", path, "--out", tmp_path / "run")
    assert status == 2
    assert "is truncated or corrupt" in errors.splitlines()[-1]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["A\nB", "C\nD", "<|endoftext|>", "E"], ["A\nB", "C\nD", "E"]),
        (["A\nB", "C", "<|endoftext|>", "D", "E"], ["A\nB\nC", "D\nE"]),
    ],
)
def test_marker_rows_require_single_line_cells(tmp_path, cells, expected):
    (tmp_path / "a.json").write_text(json.dumps(cells))
    assert read_texts(tmp_path / "a.json") == expected
