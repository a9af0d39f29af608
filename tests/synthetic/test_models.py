"""Training on tasks, and scoring a model's answers."""

import shlex

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lm.model.context import ForwardContext
from randombody import Body
from synthetic import scoring
from synthetic.model import TaskModel
from synthetic.task import PAD, Problems
from synthetic.tasks import TASKS
from tests.lm.test_network import convert_to_gpt2
from tests.support import VARIANTS, extract_code, network, tokens, train_on_task, weights

pytestmark = pytest.mark.usefixtures("small_test_sets")


@pytest.mark.parametrize("name", TASKS)
def test_batch_score_matches_single_attempts(tmp_path, name):
    sizes = {"modular": ("modulus=23",), "memorization": ("side=8",)}.get(name)
    model = TaskModel(train_on_task(tmp_path, task=name, set=sizes))
    problems = model.task.sample(np.random.default_rng(0), 12)
    attempts = [model.attempt(row[row != PAD].tolist()) for row in problems.prompts]
    assert model.evaluate(problems)["exact_match"] == np.mean(
        [attempt.right for attempt in attempts]
    )


@pytest.mark.parametrize(
    ("options", "saved"),
    [
        ({"train": ("unembedding",)}, {"unembedding"}),
        ({"train": ("tokens", "positions")}, {"tokens", "positions"}),
        ({"architecture": "lstm", "heads": None}, {"tokens", "body", "unembedding"}),
        (
            {"architecture": "lstm", "heads": None, "recipe": "paper"},
            {"tokens", "body", "unembedding"},
        ),
    ],
)
def test_train_only_selected_parts(tmp_path, options, saved):
    run = train_on_task(tmp_path, task="modular", set=("modulus=23",), **options)
    assert {name.split(".")[0] for name in weights(tmp_path)} == saved
    assert TaskModel(run).evaluate() == pytest.approx(run.record.validation)


def test_linearized_body_is_linear_except_norms(tmp_path):
    body = train_on_task(tmp_path, task="dyck", architecture="linearized").load_network().body
    for module in list(body.modules()):
        if hasattr(module, "norm"):
            module.norm = torch.nn.Identity()
    a, b = torch.randn(2, 1, 5, 16)
    both, *each = (body(x, ForwardContext()) for x in (a + 2 * b, a, b))
    torch.testing.assert_close(both, each[0] + 2 * each[1], atol=1e-3, rtol=1e-4)


def test_chrono_initialization_range(tmp_path):
    network = train_on_task(
        tmp_path, task="needle", architecture="lstm", heads=None, body="random"
    ).load_network()
    cells = network.body.cells
    input_gate, forget_gate, *_ = (cells.bias_ih_l0 + cells.bias_hh_l0).sigmoid().chunk(4)
    spans = 1 / (1 - forget_gate)
    assert spans[0] == 2
    assert spans[-1] == pytest.approx(network.config.context, rel=0.1)
    assert (spans.diff() > 0).all()
    torch.testing.assert_close(input_gate, 1 - forget_gate)


def test_batch_variable_length_prompts():
    problems = Problems(np.array([[1, 2, 3], [4, PAD, PAD]]), np.array([[5, 6], [7, 8]]))
    batch = scoring.make_batch(TASKS["addition"](), problems)
    assert batch.tokens.tolist() == [[1, 2, 3, 5], [4, 7, 0, 0]]
    assert batch.output_positions.tolist() == [[2, 3], [0, 1]]


class CountingNetwork:
    """A stub network: after token t it always predicts t + 1."""

    device, body = torch.device("cpu"), Body
    config = network().config

    def __call__(self, text, positions, cache=None, position_ids=None):
        return 9.0 * F.one_hot((text if positions is None else text.gather(1, positions)) + 1, 20)


def test_exact_match_uses_greedy_decoding():
    # Only the last two tokens are scored. With teacher forcing the model gets them in both rows,
    # and with greedy decoding only in the first.
    problems = Problems(np.array([[0], [0]]), np.array([[1, 2, 3], [5, 6, 7]]))
    metrics = scoring.average_metrics(
        scoring.sum_metrics(CountingNetwork(), TASKS["composition"](length=2), problems)
    )
    assert (metrics["exact_match"], metrics["token_accuracy"]) == (0.5, 1)


@pytest.mark.slow
def test_attention_maps_match_transformers():
    ours, text = network(VARIANTS["paper"]), tokens(1, 9)
    for name, weight in ours.named_parameters():
        weight.data *= 1 if "norm" in name else 10
    theirs = convert_to_gpt2(ours)
    theirs.set_attn_implementation("eager")
    expected = torch.cat(theirs(text, output_attentions=True).attentions)
    torch.testing.assert_close(torch.cat(ours.trace(text)[1].attention), expected)


@pytest.mark.slow
def test_run_documented_example(tmp_path, monkeypatch, cli):
    source, commands = extract_code("docs/your-own-task.md")
    (tmp_path / "sorting.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lm.training.runtime.count_process_cores", lambda: 1)
    results = [cli(*shlex.split(line)[1:]) for line in commands.splitlines()]
    assert [status for status, _, _ in results] == [0, 0]
    assert results[1][1] == "1 1 3 4 5\n"

    for words in (
        ["solve", "runs/sorting", "1"],
        ["train-synthetic", "--resume", "--out", "runs/sorting"],
    ):
        status, _, stderr = cli(*words)
        assert status == 2
        assert "cannot choose code to import" in stderr
