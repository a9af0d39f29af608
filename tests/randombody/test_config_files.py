"""`--config FILE.toml`, and the figure of a sweep."""

import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import randombody
from lm.training.options import parse_body_options
from randombody.config_file import read_config, to_words
from randombody.sweep_figure import draw_sweep, plot_sweep

RUN = """
task = "modular"
set = {modulus = 23}
width = 8
heads = 2
batch-size = 4
steps = 1
threads = 1
seed = 5
train = ["tokens", "unembedding"]
scales.value = 2
scales.query_key = 3
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.toml").write_text(RUN)


def test_flags_override_config_file(cli):
    flags = ["--seed", 0, "--train", "unembedding", "--scales", "value=4", "--out", "a"]
    assert cli("train-synthetic", "--config", "run.toml", *flags)[0] == 0
    keywords = {"seed": 0, "train": ["unembedding"], "scales": {"value": 4}}
    for model in (randombody.load("a"), randombody.train(config="run.toml", **keywords)):
        config = model.network.config
        assert (config.width, config.seed, config.trained) == (8, 0, ("unembedding",))
        assert (config.scales.value, config.scales.query_key) == (4, 3)


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_read_command_arguments_from_file(encode, cli):
    Path("solve.toml").write_bytes(encode('model = "modular-random"\nproblem = "3+4"\n'))
    assert cli("solve", "--config", "solve.toml")[:2] == (0, "7\n")


def test_sweep_grid_from_file_and_override(cli):
    grid = "[grid]\nwidth = [4, 8]\nlayers = [1, 2]\nscales.mlp_in = [1, 2]\nbatch-size = [2, 3]"
    Path("sweep.toml").write_text(
        'out = "s"' + RUN.replace("width = 8", "#").replace("batch", "#") + grid
    )
    words = ["width=6", "seed=1", "--layers", 3, "--scales", "mlp_in=7"]
    assert cli("sweep", "--config", "sweep.toml", *words)[0] == 0
    runs = [row["run"] for row in csv.DictReader(Path("s/sweep.csv").read_text().splitlines())]
    records = [randombody.load(run).run.record for run in runs]
    assert [record.batch_size for record in records] == [2, 3]
    model = records[0].model
    assert (model.width, model.seed, model.layers, model.scales.mlp_in) == (6, 1, 3, 7)
    assert (
        len(
            randombody.sweep(
                {"width": [6], "seed": [1]}, config="sweep.toml", layers=3, scales="mlp_in=7"
            )
        )
        == 2
    )


def test_file_grid_parses_none_and_lists():
    Path("grid.toml").write_text('[grid]\nlora = ["none", 2]\ntrain = ["tokens+mlp", ["mlp"]]')
    expected = {"lora": [None, 2], "train": [["tokens", "mlp"], ["mlp"]]}
    assert read_config("grid.toml") == {"grid": expected}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"width = ", "as TOML in UTF-8: Invalid value"),
        ("width = 8".encode("utf-16"), "as TOML in UTF-8"),
        (b"widht = 8", "sets 'widht', which this command lacks"),
        (b"[grid]\nwidth = [8]", "sets 'grid'"),
        (b'width = "wide"', "--width should be a valid integer"),
        (b"batch-size = 1\nbatch_size = 2", "one flag twice"),
        (b'config = "run.toml"', "names another config file"),
        (rb'out = "runs\test"', r"out = 'runs\test' contains a control character"),
        (rb'grid.data = ["a", "data\new"]', "grid.data = "),
        (b"#" * 1_000_001, "longer than 1,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reject_invalid_config_file(content, message, cli):
    if content:
        Path("bad.toml").write_bytes(content)
    status, _, errors = cli("train-synthetic", "--task", "dyck", "--config", "bad.toml")
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)


@given(
    st.recursive(
        SCALARS | st.just("gelu_new"),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=5,
    )
)
def test_parse_body_option_flag(value):
    assert parse_body_options(to_words("body_options", {"key": value})) == {"key": value}


def test_figure_median_and_range_over_seeds():
    scores = {("32", "a"): [0.1, 0.2, 0.6], ("8", "a"): [0.0, 0.1, 0.1], ("8", "$b^$"): [0.9]}
    rows = [
        {"width": width, "body": body, "seed": seed, "exact_match": score}
        for (width, body), seeds in scores.items()
        for seed, score in enumerate(seeds)
    ]
    rows.append({"width": "32", "body": "$b^$", "seed": 0, "error": "It failed."})
    by_width, by_body = draw_sweep(rows, ["width", "body", "seed"]).axes
    assert (by_width.get_xlabel(), by_body.get_xlabel()) == ("width", "body")
    first, second = by_width.containers
    assert (first.get_label(), second.get_label()) == ("body = a", "body = $b^$")
    assert first.lines[0].get_xydata().tolist() == [[8, 0.1], [32, 0.2]]
    assert first.lines[2][0].get_segments()[1][:, 1].tolist() == pytest.approx([0.1, 0.6])
    assert second.lines[0].get_xydata().tolist() == [[8, 0.9]]
    assert plot_sweep(rows, ["width", "body", "seed"]).startswith(b"\x89PNG")


def test_config_keeps_literal_backslashes_and_text_escapes():
    Path("a.toml").write_text("out = 'runs\\test'\n" + r'prompt = "a\nb"')
    assert read_config("a.toml") == {"out": r"runs\test", "prompt": "a\nb"}


@pytest.mark.slow
def test_grid_varies_nested_body_option():
    Path("grid.toml").write_text(
        'body_options.rope_parameters = {rope_type = "linear", factor = 2.0}\n'
        "[grid]\nbody_options.rope_parameters.rope_theta = [100.0, 10000.0]"
    )
    options = {"task": "modular", "set": {"modulus": 23}, "width": 8, "heads": 2, "steps": 1}
    rows = randombody.sweep(config="grid.toml", architecture="hf-llama", out="s", **options)
    configs = [randombody.load(row["run"]).network.config for row in rows]
    assert [config.body_options["rope_parameters"] for config in configs] == [
        {"rope_type": "linear", "factor": 2.0, "rope_theta": theta} for theta in (100.0, 10000.0)
    ]
