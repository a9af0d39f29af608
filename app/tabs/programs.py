"""The Programs tab: one fixed body runs any target model that is compiled into its embedding."""

import math
from functools import cache

import torch

from app.components.attention_map import select_head
from app.components.shared_body import add_shared_body_panel
from app.components.task_panel import require_valid_problem
from app.panel import Panel, Slots, View, get_choice
from app.registry import ModelEntry, Registry
from app.render import render
from lm.bodies.universal_layout import Block, Layout
from synthetic.tasks.dyck import Dyck
from synthetic.tasks.khop import KHop
from synthetic.universal import compiler, simulation

MAX_BODY_WIDTH, MAX_EMBEDDING_BLOCKS, MAX_CONTEXT = 1500, 100, 128
FLOAT64_DECIMALS = 15
BODY_KINDS: dict[str, compiler.BodyKind] = {"sparse": "sparse", "random": "random"}
BODY_LABELS = {"sparse": "zeros and ones", "random": "random"}
TITLES = {"target": "Trained model", "simulator": "Frozen imitator"}
# For each task, what its program does and an example problem.
PROGRAMS: dict[type, tuple[str, str]] = {
    Dyck: ("check brackets", "(()(()))())("),
    KHop: ("make one hop", "1 : adcbcadbac"),
}

get_fixed_body = cache(compiler.FixedBody)  # so that the same instance runs every program


def build(models: Registry) -> None:
    targets = {name: entry for name, entry in models.items() if _can_compile(entry)}

    def run_program(model_name: str, body_kind: str, head: str, problem: str) -> Slots:
        entry, kind = get_choice(targets, model_name), get_choice(BODY_KINDS, body_kind)
        require_valid_problem([entry.task], problem)
        return _render_simulation(entry, kind, head, problem)

    if targets:
        view = View(run_program, ("program", "kind", "head", "problem"))
        Panel("programs", run=view).add_to_page(
            "programs",
            programs={
                name: (entry, *PROGRAMS[type(entry.task)]) for name, entry in targets.items()
            },
            body_kinds=BODY_LABELS,
        )
    add_shared_body_panel(models)


def _render_simulation(
    entry: ModelEntry, kind: compiler.BodyKind, head: str, problem: str
) -> Slots:
    """Compile the model, run it and the fixed body on the problem, and render the comparison."""
    model, task = entry.model, entry.task
    target, prompt = compiler.convert_to_target(model.network), task.parse(problem)
    layout = Layout.of(target.config)
    body = get_fixed_body(kind, layout)
    result = simulation.simulate(
        body, target, simulation.embed_tokens(target, torch.tensor([prompt]))
    )
    outputs = {"target": result.target, "simulator": result.simulator}
    answers = {role: simulation.decode_answer(model, output) for role, output in outputs.items()}
    picker = select_head(result.target.attention[:, 0], "head", head)
    selected = picker["selected"]
    block_width = layout.target_width
    if body.kind == "random":  # it mixes the named blocks, so label each by its columns
        labels = [f"columns {i + 1}–{i + block_width}" for i in range(0, body.width, block_width)]
    else:
        labels = [_label_block(block) for block in layout.blocks]
    max_error = max(result.error, result.attention_error, 10**-FLOAT64_DECIMALS)
    return {
        "heads": render("head_picker", **picker),
        "agreement": render(
            "agreement",
            entry=entry,
            kind=kind,
            titles=TITLES,
            answers=answers,
            expected=task.show_answer(task.solve(prompt)),
            max_error=max_error,
            matching_decimals=math.floor(-math.log10(max_error)),
        ),
        "simulation": render(
            "simulation",
            titles=TITLES,
            fixed_body=body,
            embedding_blocks=zip(labels, result.embedding.split(block_width, 1), strict=True),
            tokens=[task.vocabulary[token] for token in prompt],
            attention={
                role: output.attention[selected.layer - 1, 0, selected.head - 1].tolist()
                for role, output in outputs.items()
            },
        ),
    }


def _label_block(block: Block) -> str:
    return "output" if block.role == "out" else f"layer {len(block.path) + 1} {block.role}"


def _can_compile(entry: ModelEntry) -> bool:
    """Return whether the compiler accepts this model, and it is small enough to compile live."""
    config = entry.run.record.model
    if type(entry.task) not in PROGRAMS or not compiler.is_target(config):
        return False
    max_width = min(MAX_BODY_WIDTH, MAX_EMBEDDING_BLOCKS * config.width)
    return Layout.of(config).width <= max_width and config.context <= MAX_CONTEXT
