"""Reading a table of problems and answers."""

import csv
import gzip
import json
import random

import pytest

from lm.errors import UserError
from synthetic.pairs_reading import PairReader

ROWS = [("1+2", "3"), ("007+5", "12"), ("é+9", "-1")]
RECORDS = [{"id": n, "Answer": answer, "Problem": x} for n, (x, answer) in enumerate(ROWS)]
COLUMNS = {name: {str(row["id"]): row[name] for row in RECORDS} for name in RECORDS[0]}
FIRST_TWO = {"problem_column": "column 1", "answer_column": "column 2"}


def format_lines(template, header=""):
    return header + "".join(template.format(*row) for row in ROWS)


def read_pairs(path, **flags):
    return [pair[:2] for pair in PairReader(**flags).read(path).pairs]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", format_lines("{},{}\n", "problem,answer\n")),
        ("a.csv", format_lines("{},{}\n")),
        ("a.csv", format_lines("{},{},,\n\n,,,\n")),
        ("a.csv", format_lines("{},{}\n", "My sums\n\n")),
        ("a.csv", format_lines("{},{}\n", "sum,result\n")),
        ("a.csv", format_lines("{},{}\n", "My sums,\nsum,result\n")),
        ("a.csv", format_lines("{},{}\n", "Sums, by hand\nproblem,answer\n")),
        ("a.csv", format_lines("{},{}\n", "Made by,Ada\nYear,2026\n\nproblem,answer\n")),
        ("a.csv", format_lines("{};{}\n", "Sums, by hand\n")),
        ("a.csv", format_lines("{1},{0}\n", "answer,sum\n")),
        ("a.csv", format_lines("7,{},{}\n", ",sum,result\n")),
        ("a.csv", format_lines("{},{}\nproblem,answer\n", "problem,answer\n")),
        ("a.csv", format_lines('x;"{1}"; {0}\r\n', "Sums, by hand\n\nNote;Target;Input\r\n")),
        ("a.csv", format_lines("{}\t{}\r\n", "prompt\tcompletion\r\n").encode("utf-16")),
        ("a.csv.gz", gzip.compress(format_lines("{}|{}\n").encode(), mtime=0)),
        ("a.txt", format_lines("{} = {}\n")),
        ("a.json", json.dumps(RECORDS)),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps({"data": RECORDS})),
        ("a.json", json.dumps(COLUMNS)),
        ("a.json", json.dumps({name: list(x.values()) for name, x in COLUMNS.items()})),
        ("a.jsonl", format_lines('{{"question": "{}", "answer": {}}}\n')),
    ],
)
def test_read_pairs_in_each_format(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert read_pairs(tmp_path / name) == ROWS


def test_read_parquet_and_named_columns(tmp_path):
    from pyarrow import Table, parquet

    parquet.write_table(Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert read_pairs(tmp_path / "a.parquet") == ROWS
    assert read_pairs(tmp_path / "a.parquet", problem_column="id")[1] == ("1", "12")


@pytest.mark.parametrize(
    ("name", "content", "flags", "expected"),
    [
        ("a.txt", "max(1,2)=2\nmax(4,3)=4", {}, [("max(1,2)", "2"), ("max(4,3)", "4")]),
        ("a.txt", "x=1\t1\nx=2\t2", {}, [("x=1", "1"), ("x=2", "2")]),
        ("a.csv", "sum;result\n1:4;0,25\n1:2;0,5", {}, [("1:4", "0,25"), ("1:2", "0,5")]),
        ("a.csv", "1:4;0,25\n1:2;0,5", {"separator": ";"}, [("1:4", "0,25"), ("1:2", "0,5")]),
        ("a.csv", "1,2\t3", {"separator": "tab"}, [("1,2", "3")]),
        ("a.txt", "1, 2 -> 3", {"separator": "->"}, [("1, 2", "3")]),
        ("a.tsv", "1\t2,3\t4", FIRST_TWO, [("1", "2,3")]),
        ("a.tsv", 'input\toutput\n"Hi," I said.\t"Oi"!', {}, [('"Hi," I said.', '"Oi"!')]),
        (
            "a.csv",
            "en,de\nanswer,Antwort\ngo,gehen",
            {"header": "yes"},
            [("answer", "Antwort"), ("go", "gehen")],
        ),
        ("a.csv", "word,opposite\ninput,output", {"header": "yes"}, [("input", "output")]),
        ("a.csv", "0,1\ngo,gehen", {"header": "yes"}, [("go", "gehen")]),
        ("a.csv", "go,gehen\nsee,sehen", {"header": "no"}, [("go", "gehen"), ("see", "sehen")]),
        ("a.jsonl", '{"input": 1e3, "output": 0.50}', {}, [("1e3", "0.50")]),
    ],
)
def test_split_and_format_cells(tmp_path, name, content, flags, expected):
    (tmp_path / name).write_text(content)
    assert read_pairs(tmp_path / name, **flags) == expected


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_csv_round_trip(tmp_path, delimiter):
    for seed in range(25):
        rng = random.Random(seed)
        cells = [f"a{''.join(rng.choices('b1 ,;|=' + chr(34), k=5))}z" for _ in range(12)]
        rows = list(zip(cells[::2], cells[1::2], strict=True))
        with (tmp_path / "a.csv").open("w", newline="") as file:
            above = rng.choice([[], [["My table"]], [["My table", ""], []]])
            csv.writer(file, delimiter=delimiter).writerows([*above, ["Input", "Output"], *rows])
        assert read_pairs(tmp_path / "a.csv") == rows, seed


def test_read_evaluation_file_with_other_encoding(tmp_path):
    reader, path = PairReader(encoding="cp1251"), tmp_path / "a.csv"
    for encoding in ("cp1251", "utf-8"):
        path.write_text("кошка\nсобака\n", encoding)
        pairs = reader.adapt_to_file(path).read(path, for_training=False).pairs
        assert [x.problem for x in pairs] == ["кошка", "собака"]
    path.write_text("cat,chat\ndog,chien\n")
    with pytest.raises(UserError, match=r"a header or a pair\? Start the file with"):
        reader.read(path, for_training=False)


def test_numeric_first_row_is_data(tmp_path):
    (tmp_path / "a.csv").write_text("1+1,\n1+2,3\n")
    assert read_pairs(tmp_path / "a.csv") == [("1+1", ""), ("1+2", "3")]
    (tmp_path / "a.csv").write_text("one,1\ntwo,2\n")
    assert read_pairs(tmp_path / "a.csv") == [("one", "1"), ("two", "2")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "contains no problems"),
        ("a.csv", "problem,answer\n", "contains no problems"),
        ("a.csv", "a,b,sum\n1,2,3\n", "no clear columns .* 'a', 'b', 'sum'"),
        ("a.csv", "1,2,3\n", "no clear columns"),
        ("a.csv", "problem,answer,answer\n1,2,3\n", "two columns called 'answer'"),
        ("a.csv", "problem,answer\n1+1,2\n999+1,1,000\n", "line 3, has more cells"),
        ("a.csv", 'problem,answer\n"1+1,2\n1+2,3\n', "starts on line 2"),
        ("a.csv", 'problem,answer\n"1+1,2\n1+2",3\n', "line 2, has a cell with a line break"),
        ("a.csv", "1,1\n2,2\n3,3\n4,4\n", "over 3 rows"),
        ("a.jsonl", 2 * '{"problem": [1], "answer": 1}', r"row 1, contains \['1'\]"),
        ("a.json", '["1+1"]', "row 1, is '1\\+1', which is not a pair"),
        ("a.csv", "1 : 4;0,25\n2 : 4;0,50\n", "at ',' or at ';'. Choose with --separator"),
        ("a.csv", "Sums, halved\n1 : 4;0,25\n2 : 4;0,50\n", "Choose with --separator"),
        ("a.tsv", "a\tf(x, y)\ttrain\nb\tg(x, y)\ttest\n", "'column 3'.*--problem-column"),
        ("a.txt", "IN: hop OUT: HOP\nIN: sit OUT: SIT\n", "No separator .* --separator"),
        ("a.csv", "Verb (en),Verb (de)\ngo,gehen\nsee,sehen\n", "--header yes or --header no"),
        ("a.csv", "0,1\n2,3\n4,5\n", "--header yes or --header no"),
        ("a.csv", "cat,chat\ndog,chien\n", "line 1: is 'cat', 'chat' a header or a pair"),
        ("a.tsv", "ice cream\tglace\ndog\tchien\n", "--header yes or --header no"),
        ("a.xlsx", "PK\x03\x04\0\0", "Save it as CSV"),
    ],
)
def test_reject_invalid_table(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr("synthetic.pairs_reading.MAX_ROWS", 3)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_pairs(tmp_path / name)


def test_report_or_drop_invalid_byte(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_bytes(b"problem,answer\na,b\nc,\xe2\x80\n\xc3\xa9,f\n")
    with pytest.raises(UserError, match=r"a\.csv, line 3, .*--encoding"):
        PairReader().read(path)
    pairs = PairReader(encoding="utf-8").read(path).pairs
    assert [pair[:2] for pair in pairs] == [("a", "b"), ("é", "f")]
    assert "dropped 1 rows" in caplog.text
