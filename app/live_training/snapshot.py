"""Render a run at its latest save: its curves, its answers and its weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from app.components.chart import Axis, Line
from app.live_training.jobs import Curve
from app.render import render
from lm.analysis.circles import find_circle
from lm.model.network import Network
from synthetic.model import TaskModel
from synthetic.tasks.modular import Modular

CROP_SIZE = 24  # the rows and columns that are shown of each matrix


def render_chart(curves: Sequence[Curve], total_steps: int) -> str:
    """Render the held-out accuracy and the training loss of each of a visitor's runs."""

    def make_lines(metric: str) -> list[Line]:
        return [
            Line(
                f"Run {curve.run_number}: {curve.title}",
                f"run-{curve.colour}",
                [(row["step"], row[metric]) for row in curve.history if metric in row],
            )
            for curve in curves
        ]

    losses = make_lines("loss")
    # The extra point gives the axes a range before the first step.
    points = [(total_steps, 1.0), *(point for line in losses for point in line.points)]
    return render(
        "training_chart",
        curves=curves,
        accuracies=make_lines("validation_exact_match"),
        losses=losses,
        step_axis=Axis(0, max(step for step, _ in points)),
        accuracy_axis=Axis(0, 1),
        loss_axis=Axis(0, max(loss for _, loss in points)),
    )


def render_samples(model: TaskModel, problems: Sequence[str], run_number: int) -> str:
    """Render the model's answer to each problem beside the true one."""
    task, rows = model.task, []
    for problem in problems:
        prompt = task.parse(problem)
        rows.append((problem, model.attempt(prompt), task.show_answer(task.solve(prompt))))
    return render("training_samples", rows=rows, run=run_number, step=model.run.record.step)


def render_weights(model: TaskModel) -> str:
    """Render a corner of each weight matrix before training, and its change since."""
    initial = Network(model.run.record.model)
    return render(
        "training_weights",
        model=model,
        initial=initial,
        before=_crop_matrices(initial),
        after=_crop_matrices(model.network),
        learns=_find_learning_matrices(model.network),
        circle=_project_onto_circle(model) if isinstance(model.task, Modular) else None,
    )


def _get_body_matrix(network: Network) -> Tensor:
    return next(weight for weight in network.body.parameters() if weight.ndim == 2)


def _find_learning_matrices(network: Network) -> dict[str, bool]:
    """Return whether training changes each matrix of `_crop_matrices`."""
    config = network.config
    input_learns = not {"tokens", "basis"}.isdisjoint(config.trained)
    return {
        "input": input_learns,
        "body": _get_body_matrix(network).requires_grad,
        "output": input_learns if config.tie_embeddings else "unembedding" in config.trained,
    }


def _crop_matrices(network: Network) -> dict[str, Tensor]:
    dense, body = network.compute_dense_matrices(), _get_body_matrix(network)
    matrices = {"input": dense["tokens"], "body": body, "output": dense["unembedding"]}
    return {name: matrix[:CROP_SIZE, :CROP_SIZE] for name, matrix in matrices.items()}


def _project_onto_circle(model: TaskModel) -> dict[str, Any]:
    """Return the token embeddings in their most circular plane, as (x, y, ideal angle in turns)."""
    circle = find_circle(model.network.compute_dense_matrices()["tokens"].numpy())
    points = np.array(circle["points"])
    turns = np.arange(len(points)) * circle["frequency"] / len(points) % 1
    # The plane's axes have arbitrary signs, which would flip the picture from one step to the next.
    ideal_points = np.stack([np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)], 1)
    points *= np.sign((points * ideal_points).sum(0))
    stride = int(abs(turns - 1 / 4).argmin())  # its multiples lie far enough apart to be labelled
    return circle | {"points": np.column_stack([points, turns]).tolist(), "stride": stride}
