import gzip
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from huggingface_hub import HfApi, close_session, constants, get_session

from lm import hub_client
from lm.errors import UserError
from lm.machine import count_process_cores
from lm.runs import Run
from lm.stories import budget, training
from lm.stories.dataset import StoryDataset
from lm.text import hub
from tests.lm.stand_in_hub import NAME, parquet, stand_in_hub
from tests.support import ROOT, assert_same_weights, crash_at, flags, launch, train_stories

HUGE_TIMEOUTS = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "1500000000")
SHARDS = {
    f"data/{split}-0000{shard}-of-0000{shards}-ab12.parquet": parquet(
        [f"This is {split} story {shard}-{n}." for n in range(count)]
    )
    for split, shards, count in (("train", 2, 2000), ("validation", 1, 12))
    for shard in range(shards)
}


@pytest.fixture(autouse=True)
def no_download_counts(monkeypatch):
    """`datasets` would report each load to a server other than the stand-in."""
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.mark.slow
def test_stream_and_cache_default_data(tmp_path, monkeypatch):
    monkeypatch.setenv("RANDOMBODY_CACHE", str(tmp_path / "cache"))
    options = {"max_documents": 50, "vocab_size": 300, "width": 16, "context": 16, "steps": 3}
    with stand_in_hub(SHARDS) as (address, fetched):
        done = subprocess.run(
            launch("train_lm.py", *flags(**options)),
            env=os.environ | HUGE_TIMEOUTS | {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stderr
    record = Run.open(tmp_path / "runs/stories-random").record
    assert record.data["origin"] == NAME
    assert (record.data["counts"]["train"], record.data["counts"]["validation"]) == (50, 12)
    assert not any("train-00001" in name for name in fetched)
    assert record.settings["threads"] == count_process_cores()
    assert all(part in done.stderr for part in ("loss", "tokens/s", "left"))
    assert all(part in done.stdout for part in ("bits per byte", "Once upon a time"))

    monkeypatch.setattr(HfApi, "dataset_info", refuse)
    assert train_stories(tmp_path / "offline", data=NAME, **options).record.data == record.data


def refuse(*_, **__):
    raise ConnectionError("no route\nand a second line")


@pytest.fixture
def waits(tmp_path, monkeypatch):
    """Work in an empty directory with an empty cache, and record pauses in place of taking them."""
    waits = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANDOMBODY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


@pytest.fixture
def silent_hub(monkeypatch, waits):
    """Point the Hub client at a local socket that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.02)
        monkeypatch.setattr(hub_client, "MIN_READ_TIMEOUT", 0.02)
        yield server


FAULTY_RUN_SCRIPT = """
import json, time
from lm.stories.training import train_on_stories
from lm.training.options import StoryOptions

waits = []
time.sleep = waits.append
train_on_stories(StoryOptions(max_documents=50, vocab_size=300, width=16, context=16, steps=1))
print(json.dumps(waits))
"""


@pytest.mark.slow
def test_retry_after_429_503_and_delay(tmp_path):
    tries = Counter()

    def faults(request):
        tries[request] += NAME in request
        delay = 1.2 if request == f"GET /api/datasets/{NAME}" else None
        return {1: 429, 2: 503, 3: delay}.get(tries[request])

    with stand_in_hub(SHARDS, faults) as (address, _):
        settings = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HUB_DOWNLOAD_TIMEOUT": "1"}
        directories = {
            "HF_HOME": tmp_path,
            "RANDOMBODY_CACHE": tmp_path / "cache",
            "PYTHONPATH": ROOT,
        }
        done = subprocess.run(
            [sys.executable, "-c", FAULTY_RUN_SCRIPT],
            env=os.environ | settings | directories,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stderr
    data = Run.open(tmp_path / "runs/stories-random").record.data
    assert (data["origin"], data["counts"]["train"]) == (NAME, 50)
    assert json.loads(done.stdout)[0] >= 41  # the stand-in's Retry-After
    assert tries[f"GET /api/datasets/{NAME}"] == 3  # the slow reply was waited for


def test_report_persistent_hub_error(monkeypatch, waits):
    with stand_in_hub(SHARDS, lambda _: 503) as (address, _):
        monkeypatch.setattr(constants, "ENDPOINT", address)
        with pytest.raises(UserError, match=r"from the Hub: The Hub is busy\.$"):
            train_stories(None, data=None, steps=1)
    assert waits == [1, 2, 4, 8, 8]
    assert not Path("runs").exists()


def test_replaced_client_preserves_settings(silent_hub):
    get_session().headers["X-Mine"] = "kept"
    with pytest.raises(hub.HubError, match="timed out"), hub._wrap_hub_errors(NAME):
        close_session()  # as the library does after a connection error, before it retries
        assert get_session().headers["X-Mine"] == "kept"
        HfApi().dataset_info(NAME)
    assert get_session().headers.pop("X-Mine") == "kept"
    assert "post" not in vars(get_session())  # an upload must not be sent twice


@pytest.mark.parametrize("reason", ["refused", "timed out", "offline mode"])
def test_unreachable_hub_falls_back_to_sample(monkeypatch, caplog, silent_hub, reason):
    monkeypatch.setattr(training, "MIN_STEPS", 2)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", reason == "offline mode")
    if reason == "refused":
        silent_hub.close()
    record = train_stories(None, data=None, minutes=60).record
    assert (record.settings["data"], record.step) == ("sample", 2)
    assert reason in record.data["fallback"]
    assert "not TinyStories" in caplog.text
    assert [path.name for path in Path("runs").iterdir()] == ["stories-random-sample"]
    with pytest.raises(UserError, match="already holds a run on `sample`"):
        train_stories(None, data=None)


@pytest.mark.parametrize(("out", "data"), [(None, NAME), (Path("mine"), None)])
def test_no_fallback_with_explicit_data_or_directory(silent_hub, out, data):
    with pytest.raises(hub.HubUnreachableError, match="timed out"):
        train_stories(out, data=data, steps=2)
    assert {path.name for path in Path().iterdir()} <= {"cache"}


@pytest.fixture
def many_stories(monkeypatch, waits):
    """The Hub has 2,000 stories, of which a run fetches at least 40."""
    monkeypatch.setattr(budget, "MIN_HUB_DOCUMENTS", 40)
    monkeypatch.setattr(budget, "TOKENS_PER_DOCUMENT", 5)
    monkeypatch.setattr(hub.HubData, "version", "1")
    monkeypatch.setattr(hub.HubData, "_shards", {"train": []})
    monkeypatch.setattr(
        hub.HubData, "_read_documents", lambda *_: (f"Story {n}." for n in range(2000))
    )


@pytest.mark.parametrize(
    ("limit", "steps", "expected"), [(None, 1, 40), (None, 12, 160), (20, 12, 20), (0, 1, 2000)]
)
def test_download_document_limit(many_stories, limit, steps, expected):
    run = train_stories(Path("run"), data=None, max_documents=limit, steps=steps, batch_size=2)
    counts = run.record.data["counts"]
    assert counts["train"] + counts["validation"] == expected


def test_resume_fetches_same_documents(tmp_path, monkeypatch, many_stories):
    options = {"data": None, "steps": 12, "batch_size": 4, "save_every": 3}
    whole = train_stories(Path("whole"), **options)
    with crash_at(7, StoryDataset, monkeypatch):
        train_stories(Path("resumed"), **options)
    monkeypatch.setenv("RANDOMBODY_CACHE", str(tmp_path / "empty"))
    resumed = train_stories(Path("resumed"), resume=True, **options)
    assert resumed.record.settings["max_documents"] > 40
    assert_same_weights(resumed.directory, whole.directory)


READER_SCRIPT = """
import json, logging, sys, time
from huggingface_hub import constants
from lm import hub_client
from lm.errors import UserError
from lm.text.sources import find_data

logging.getLogger("lm").setLevel("INFO")
time.sleep = lambda seconds: None  # skip the client's pauses between retries
results = []
for name in sys.argv[1:]:
    try:
        hub_client.MIN_READ_TIMEOUT = constants.HF_HUB_DOWNLOAD_TIMEOUT = 60
        name, _, encoding = name.partition(" ")
        data = find_data(name, encoding=encoding)
        documents = (text for text in data.train(5) if not data.reader.is_undecodable(text))
        timeout = 0.2 if "stalled" in name else 1.5
        hub_client.MIN_READ_TIMEOUT = constants.HF_HUB_DOWNLOAD_TIMEOUT = timeout
        results.append([text.strip() for text in documents])
    except UserError as error:
        results.append(str(error))
print(json.dumps(results))
"""


def read_from_hub(files, home, *names):
    """Read five documents of each dataset, in one process that must exit cleanly.

    A name may be followed by a space and an encoding.
    Each top-level directory in `files` is a config. Return the documents or the error message of
    each dataset, the progress output, and the bytes fetched of each file.
    """
    configs = [
        {"config_name": directory, "data_files": [{"split": "train", "path": f"{directory}/*"}]}
        for directory in sorted({name.partition("/")[0] for name in files})
    ]
    card = f"---\n{json.dumps({'configs': configs})}\n---\n".encode()
    with stand_in_hub(files | {"README.md": card}) as (address, fetched):
        done = subprocess.run(
            [sys.executable, "-c", READER_SCRIPT, *names],
            env=os.environ | {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(home)},
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr, fetched


@pytest.mark.slow
def test_timeout_only_on_stalled_download(tmp_path):
    rng = random.Random(0)
    texts = [rng.randbytes(250).hex() for _ in range(40_000)]  # these do not compress
    shard = parquet(texts, row_group_size=len(texts))
    files = {"slow/a.parquet": shard, "stalled/a.parquet": shard}
    results, progress, fetched = read_from_hub(files, tmp_path, f"{NAME}:slow", f"{NAME}:stalled")
    # Each slow request takes longer than the time-out, but is never silent for that long.
    assert results == [texts[:5], f"Could not fetch {NAME}:stalled from the Hub: timed out."]
    assert 3 << 20 <= fetched["slow/a.parquet"] < len(shard) / 4
    assert all(part in progress for part in ("Downloading train", "5/5"))


@pytest.mark.slow
def test_select_hub_config_by_suffix(tmp_path):
    files = {
        "cats/a.txt": b"A cat.",
        "dogs/a.txt": b"A dog.\nIt ran.\n<|endoftext|>\n",
        "dogs/b.txt": b"A pup.",
    }
    results, _, _ = read_from_hub(files, tmp_path, f"{NAME}:dogs", NAME, f"{NAME}:owls")
    advice = f"Name one of cats, dogs, as in {NAME}:cats."
    assert results == [
        ["A dog.\nIt ran.", "A pup."],
        f"{NAME} has several configs. {advice}",
        f"{NAME} has no config 'owls'. {advice}",
    ]


@pytest.mark.slow
def test_hub_encodings_and_tables_of_lines(tmp_path):
    lines = ["A cat.", "", "It ran.", "<|endoftext|>", "A dog.", "<|endoftext|>"]
    files = {
        "parquet/a.parquet": parquet(lines),
        "json/a.jsonl.gz": gzip.compress(
            "\n".join(json.dumps({"text": line}) for line in lines).encode()
        ),
        "csv/a.csv": "text\nA fox.\nЛиса.\n".encode("cp1251"),
        "text/a.txt": b"A cat.\nA \xe2\x80 dog.\nA fox.\n",
    }
    configs = ["parquet", "json", "csv cp1251", "text utf-8", "csv", "text"]
    results, _, _ = read_from_hub(files, tmp_path, *(f"{NAME}:{config}" for config in configs))
    stories = ["A cat.\n\nIt ran.", "A dog."]
    assert results[:4] == [stories, stories, ["A fox.", "Лиса."], ["A cat.", "A fox."]]
    for message, location in zip(results[4:], ["a.csv, line 3,", "a.txt, line 2,"], strict=True):
        assert location in message
        assert "--encoding" in message
