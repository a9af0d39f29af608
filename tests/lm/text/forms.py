"""Helpers that write documents in each supported format and read them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pandas
import pyarrow

from lm.text.cleaning import normalize_whitespace
from lm.text.sources import find_data


def read_texts(path, column=None, **choices):
    return [
        text
        for text in map(normalize_whitespace, find_data(str(path), column, **choices).train())
        if text
    ]


def write_zip(stem, files):
    with zipfile.ZipFile(path := stem.with_name(f"{stem.name}.zip"), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content, zipfile.ZIP_DEFLATED)
    return path


def write_tar(stem, files, compression=".gz"):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    path = stem.with_name(f"{stem.name}.tar{compression}")
    path.write_bytes(COMPRESSIONS[compression](packed.getvalue()))
    return path


COMPRESSIONS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lambda content: lzma.compress(content, preset=0),
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    ".lz4": lambda content: pyarrow.compress(content, "lz4", asbytes=True),
}


def make_table(texts):
    return pandas.DataFrame({"id": range(len(texts)), "text": texts})


def quote_all(texts):
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(zip(texts))
    return file.getvalue()


def dump_json_values(texts, **style):
    return "\n".join(json.dumps({"text": text}, **style) for text in texts)


def make_chat(text):
    return {"messages": [{"role": "user", "content": turn} for turn in text.split("\n\n")]}


TEXT_FORMS = {
    "ended.txt": "\n<|endoftext|>\n".join,
    "marked.txt": lambda texts: "".join(f"<|startoftext|>{t}<|endoftext|>\n" for t in texts),
    "started.txt": lambda texts: "".join(f"<|startoftext|>{t}\n" for t in texts),
    "llama.txt": lambda texts: "".join(f"<s>{t}</s>\n" for t in texts),
    "dashes.txt": "\n\n---\n\n".join,
    "stars.md": "\n\n* * *\n\n".join,
    "equals.txt": lambda texts: "".join(f"==========\n{t}\n\n" for t in texts),
    "quoted.txt": quote_all,
    "headed.txt": lambda texts: "text\n" + quote_all(texts),
    "json.txt": dump_json_values,
    "a.jsonl": lambda texts: dump_json_values(texts, ensure_ascii=False),
    "indented.jsonl": lambda texts: dump_json_values(texts, indent=2),
    "array.jsonl": lambda texts: json.dumps(texts, indent=1),
    "chat.jsonl": lambda texts: "\n".join(json.dumps(make_chat(t)) for t in texts),
    "lists.json": lambda texts: json.dumps(make_table(texts).to_dict("list")),
    "a.csv": lambda texts: make_table(texts).to_csv(lineterminator="\n"),
    "csv.txt": lambda texts: make_table(texts).to_csv(lineterminator="\n"),
    "a.tsv": lambda texts: make_table(texts).to_csv(sep="\t", index=False, lineterminator="\n"),
    "marked.csv": lambda texts: "text\n" + quote_all(f"<s>{t}</s>" for t in texts),
    **{
        f"{orient}.json": lambda texts, orient=orient: make_table(texts).to_json(orient=orient)
        for orient in ("records", "columns", "index", "split", "values", "table")
    },
    **{
        f"series-{orient}.json": lambda texts, o=orient: make_table(texts)["text"].to_json(orient=o)
        for orient in ("records", "index", "split", "table")
    },
}
