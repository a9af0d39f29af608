"""A user's own body or task, and their own scripts beside our packages."""

import re
import shlex
import subprocess
import sys
from dataclasses import replace

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from torch import nn

import randombody
from lm.bodies import BODIES
from lm.training.checks import validate_body
from randombody import UserError
from tests.support import (
    CONFIG,
    ROOT,
    SMALL_TASK,
    TINY,
    TINY_STORIES,
    assert_same_weights,
    extract_code,
)
from tests.synthetic.uneven import Uneven

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_test_sets")]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Mean(randombody.Body):
    def __init__(self, config):
        super().__init__(config)
        self.mix = nn.Linear(config.width, config.width)

    def initializers(self):
        return {"*.weight": self.matrix(), "*.bias": self.normal(0.1)}

    def forward(self, x, ctx):
        return self.mix(x.cumsum(1)).tanh()


def test_documented_body(tmp_path, cli):
    source, commands, _ = extract_code("docs/your-own-body.md")
    assert len(source.splitlines()) <= 30
    (tmp_path / "convolutions.py").write_text(source)
    results = [cli(*shlex.split(line)[1:]) for line in commands.splitlines()]
    assert [status for status, _, _ in results] == [0, 0, 0]
    assert results[1][1].startswith("One day")

    model = randombody.load("runs/mine", architecture="convolutions.py:Convolutions")
    assert model.history[-1]["loss"] < model.history[0]["loss"] - 1
    assert model.trace("One").hidden.shape[0] == 3
    for words in (["generate", "runs/mine"], ["train-lm", "--resume", "--out", "runs/mine"]):
        assert "add --architecture convolutions.py:Convolutions" in cli(*words)[2]
    (tmp_path / "convolutions.py").write_text(source.replace("gain=2", "gain=3"))
    with pytest.raises(UserError, match="or code were changed"):
        randombody.load("runs/mine", architecture="convolutions.py:Convolutions")


def test_accept_class_objects():
    model = randombody.train(**TINY, task=Uneven, architecture=Mean, steps=3, lora=2)
    again = randombody.load(model.run.directory, Uneven, Mean)
    assert model.run.directory.name == "uneven-mean-random"
    assert again.evaluate() == pytest.approx(model.run.record.validation)
    trace = again.trace("512345")
    assert (len(trace.hidden), trace.attention) == (2, None)
    assert again.attempt(again.task.parse("512345")).tokens == trace.logits[5:].argmax(1).tolist()


def test_uncached_generation_matches_logits():
    model = randombody.train(**TINY_STORIES, architecture=Mean, steps=3)
    text = [model.tokenizer.end, *model.tokenizer.encode("One")]
    for _ in range(8):
        text.append(int(model.network(torch.tensor([text]))[0, -1].argmax()))
    written = "".join(model.stream("One", temperature=0, max_tokens=8))
    assert "One" + written == model.tokenizer.decode(text).rstrip("\ufffd")


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("initializers", lambda self: {"*.weight": self.matrix()}, "how mix.bias starts"),
        ("forward", lambda self, x, ctx: x + x.mean(1, keepdim=True), "is not causal"),
        ("forward", lambda self, x, ctx: x[:, -1], r"\[batch, time, width\]"),
        ("forward", lambda self, x, ctx: x.double(), "must return its input's dtype"),
        ("forward", lambda self, x, ctx: x.log(), "not finite"),
        ("initializers", lambda self: None, "must return a dict of initialisers"),
        ("initializers", lambda self: {"*": 0.5}, "must return a dict of initialisers"),
        ("initializers", lambda self: {"*": nn.init.zeros_}, r"initializers\['\*'\] must map"),
        ("initializers", lambda self: {"*": self.matrix}, "must map"),
        ("initializers", lambda self: {"*": lambda *_: torch.ones(3)}, "tensor of that shape"),
        (
            "__init__",
            lambda self, config: Mean.__init__(self, config) or (self.double() and None),
            "float32",
        ),
        ("uses_cache", True, "a step from ctx.cache differs from the full pass"),
    ],
)
def test_reject_invalid_body(name, method, message, tmp_path):
    with pytest.raises(UserError, match=message):
        randombody.train(**TINY, task="dyck", architecture=type("Faulty", (Mean,), {name: method}))
    assert not any(tmp_path.iterdir())


def test_reject_body_ignoring_cache_padding():
    class Counting(Mean):
        uses_cache = joins_caches = True

        def forward(self, x, ctx):
            return x * torch.arange(ctx.past_length + 1, ctx.past_length + x.shape[1] + 1)[:, None]

    with pytest.raises(UserError, match="sets joins_caches"):
        randombody.train(**SMALL_TASK, architecture=Counting)


@pytest.mark.parametrize("cls", BODIES.values())
def test_builtin_bodies_pass_validation(cls):
    validate_body(cls, cls.configure(replace(CONFIG, width=4, mlp_width=4)))


def test_detect_changed_constant_in_body_file(tmp_path):
    source = extract_code("docs/your-own-body.md")[0].replace(
        "return norm(x)", "return SCALE * norm(x)"
    )
    options = SMALL_TASK | {"architecture": "body.py:Convolutions", "steps": 1, "out": "sweep"}
    (tmp_path / "body.py").write_text(source + "SCALE = 1\n")
    (row,) = randombody.sweep({"seed": [0]}, **options)
    (tmp_path / "body.py").write_text(source + "SCALE = 1  # a comment changes nothing\n")
    assert randombody.sweep({"seed": [0]}, **options) == [row]
    (tmp_path / "body.py").write_text(source + "SCALE = 1.1\n")
    with pytest.raises(UserError, match="behaviour of Convolutions has changed"):
        randombody.load(row["run"], architecture=options["architecture"])
    with pytest.raises(UserError, match="behaviour of Convolutions has changed"):
        randombody.sweep({"seed": [0]}, **options)


def test_documented_cached_body_matches_uncached():
    plain, _, cached = extract_code("docs/your-own-body.md")
    exec(plain + cached, classes := {"__name__": __name__})
    models = [
        randombody.train(**TINY_STORIES, architecture=classes[name], steps=2)
        for name in ("Convolutions", "CachedConvolutions")
    ]
    one, other = (model.generate(["One day", "A"], max_tokens=40, seed=0) for model in models)
    assert one == other
    assert models[1].hook_points == ["embedding", "blocks.0.residual", "blocks.1.residual"]


def make_body(make):
    class Holder(Mean):
        def __init__(self, config):
            super().__init__(config)
            self.held = make(config.width)

        def forward(self, x, ctx):
            held = self.held
            return self.mix(
                x * held if torch.is_tensor(held) else held(x.flatten(0, 1)).view(x.shape)
            )

    return Holder


@pytest.mark.parametrize("make", [torch.randn, nn.BatchNorm1d])
def test_reject_body_with_unreproducible_load(make):
    body = make_body(make)
    body.initializers = lambda self: {"*": self.normal(1)}
    with pytest.raises(UserError, match="would not load again"):
        randombody.train(**TINY, task="dyck", architecture=body)


def test_reject_lora_on_unused_layer():
    body = type("Raw", (Mean,), {"forward": lambda self, x, ctx: x @ self.mix.weight})
    with pytest.raises(UserError, match="--lora cannot reach mix"):
        randombody.train(**TINY, task="dyck", architecture=body, lora=1)


def test_seeded_dropout_and_required_class():
    body = make_body(lambda _: nn.Dropout(0.5))
    options = TINY | {"task": Uneven, "architecture": body, "steps": 3}
    one, two = (randombody.train(**options).run.directory for _ in range(2))
    assert_same_weights(one, two)
    with pytest.raises(UserError, match=r"was trained with .*Holder, not .*Mean"):
        randombody.load(one, Uneven, Mean)


def test_sweep_detects_edited_class():
    options = TINY | {"task": Uneven, "steps": 1, "out": "sweep"}
    randombody.sweep({"seed": [0]}, **options, architecture=Mean)
    edited = type("Mean", (Mean,), {"forward": lambda self, x, ctx: x, "__module__": __name__})
    with pytest.raises(UserError, match="behaviour of Mean has changed"):
        randombody.sweep({"seed": [0]}, **options, architecture=edited)


@pytest.mark.parametrize("name", ["lm.py", "synthetic.py", "lm/__init__.py"])
def test_report_file_shadowing_package(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("")
    done = subprocess.run([sys.executable, "-c", "import randombody"], capture_output=True)
    assert f"{tmp_path / name} hides randombody's own package" in done.stderr.decode()


def test_package_import_layers():
    layers = ["lm", "synthetic", "randombody", "app"]
    for index, package in enumerate(layers[:-1]):
        above = re.compile(rf"^\s*(from|import) ({'|'.join(layers[index + 1 :])})\b", re.MULTILINE)
        files = set((ROOT / package).rglob("*.py")) - {ROOT / "randombody/__main__.py"}
        assert not [path for path in files if above.search(path.read_text("utf-8"))]


def test_notebook_trains_model(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "notebooks/tour.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "The name is copied by blocks.0.head.3" in printed
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 5
    assert randombody.load("runs/modular-random").evaluate()["exact_match"] > 0.5  # chance: 0.03
