"""The panel that shows one frozen body beside each task's own embedding matrices."""

from collections import defaultdict

import torch
from torch import Tensor

from app.components.scores import sample_problems
from app.components.task_panel import render_answer, require_valid_problem
from app.panel import Panel, Slots, View, get_choice
from app.registry import ModelEntry, Registry
from app.render import render
from lm.model.config import EMBEDDING_PARTS
from lm.model.network import Network
from randombody.wording import TASK_LABELS

HEATMAP_SIZE = 48  # pixels a side
MAX_EXAMPLE_CHARS, NUM_EXAMPLE_CANDIDATES = 40, 40
MODEL_LABELS = {f"{task}-random": label for task, label in TASK_LABELS.items()} | {
    "composition-random": "Five functions, in steps",
    "composition-direct-random": "Five at once (fails)",
    "composition-pair-random": "Two at once",
}
MATRIX_LABELS = {"out": "attention output", "up": "MLP input", "down": "MLP output"}


def add_shared_body_panel(models: Registry) -> None:
    models = _find_models_sharing_a_body(models)
    if len(models) < 2:
        return

    def solve_problem(model_name: str, problem: str) -> Slots:
        entry = get_choice(models, model_name)
        require_valid_problem([entry.task], problem)
        matrices = _subsample_body_weights(entry.model.network)
        body = render("frozen_body", model=entry.model, matrices=matrices)
        return render_answer("answer", entry, problem, "embeddings") | {"body": body}

    Panel("shared-body", solve=View(solve_problem, ("model", "problem"))).add_to_page(
        "shared_body",
        examples={name: _select_example(entry) for name, entry in models.items()},
        labels=MODEL_LABELS,
    )


def _find_models_sharing_a_body(models: Registry) -> Registry:
    """Return the largest group of task models of the `shared` recipe with identical bodies."""
    groups = defaultdict[str, Registry](dict)
    # A task's variants, such as composition-direct-random, have more hyphens and so come last.
    for entry in sorted(models.values(), key=lambda entry: entry.name.count("-")):
        record = entry.run.record
        embeddings_only = {*record.model.trained, "basis"} == set(EMBEDDING_PARTS)
        if (
            record.kind == "task"
            and record.recipe == "shared"
            and embeddings_only
            and entry.body == "random"
        ):
            groups[record.body_digest][entry.name] = entry
    return max(groups.values(), key=len, default={})


def _select_example(entry: ModelEntry) -> str:
    """Return the longest sampled problem that is short enough to read, or else the shortest."""
    problems = sorted(sample_problems(entry.task, NUM_EXAMPLE_CANDIDATES, seed=0), key=len)
    readable = [problem for problem in problems if len(problem) <= MAX_EXAMPLE_CHARS]
    return readable[-1] if readable else problems[0]


def _subsample_body_weights(network: Network) -> dict[str, Tensor]:
    """Return evenly spaced entries of each of the body's matrices, by a label in words."""
    matrices = {}
    for name, weight in network.body.named_parameters():
        _, layer, _, projection, _ = name.split(".")
        rows, columns = (torch.linspace(0, size - 1, HEATMAP_SIZE).long() for size in weight.shape)
        label = f"layer {int(layer) + 1} {MATRIX_LABELS.get(projection, projection)}"
        matrices[label] = weight[rows][:, columns]
    return matrices
