"""The Composition tab: one problem, answered step by step and directly, by each kind of body."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from app.components.answer_notes import is_held_out
from app.components.task_panel import TaskPanelConfig, add_task_panel
from app.panel import Slots
from app.registry import ModelEntry, Registry, filter_by_task, get_default_pair
from app.render import render
from app.wording import format_problem
from randombody.experiments import load_pair_results
from synthetic.tasks.composition import DIGITS, Composition, DirectComposition

NUM_EXAMPLE_CANDIDATES = 50
EXAMPLE_DIGITS = [3, 8, 1, 9, 0, 4] * 5  # as many as the longest string has
# The names of the shipped models' panels in links, by the key that `get_function_key` returns.
PANEL_NAMES = {"bbbbb-4-6-0": "composition", "pb-24-6-0": "pair"}


def get_function_key(task: Composition) -> str:
    """Return a key that tasks share if they accept the same problems and have the same answers."""
    return f"{task.slots}-{task.functions}-{task.length}-{task.draw}"


def list_examples(tasks: Sequence[Composition]) -> dict[str, str]:
    """Return example problems by label. A label is included only if it is true of all `tasks`."""
    task, rng = tasks[0], np.random.default_rng(0)
    in_order = rng.choice(task.in_order, NUM_EXAMPLE_CANDIDATES)
    candidates = {
        "never seen": (in_order, True),
        "seen in training": (task.train_compositions[:NUM_EXAMPLE_CANDIDATES], False),
        "out of order": (in_order[in_order.any(1), ::-1], True),
    }
    examples = {}
    for label, (compositions, held_out) in candidates.items():
        for functions in sorted(compositions, key=np.count_nonzero, reverse=True):
            prompt = [*(DIGITS + functions).tolist(), *EXAMPLE_DIGITS[: task.length]]
            if all(is_held_out(other, prompt) == held_out for other in tasks):
                examples[label] = format_problem(task, prompt)
                break
    return examples


def get_sizes(task: Composition) -> dict[str, int | str]:
    effects = {"p": "reorders", "b": "replaces"}
    return {
        "slots": len(task.slots),
        "effects": " or ".join(effect for slot, effect in effects.items() if slot in task.slots),
        "seen": len(task.train_compositions) - task.seen_out_of_order,
        "total": len(task.in_order),
    }


def render_function_tables(entry: ModelEntry, problem: str) -> Slots:
    """Render the lookup tables of the functions that the problem uses."""
    used = entry.task.get_functions(entry.task.parse(problem))
    return {"functions": render("function_tables", task=entry.task, used=used)}


CONFIG = TaskPanelConfig(
    "Composition",
    "Apply {slots} functions in turn, each of which {effects} digits; training showed {seen} of "
    "the {total} combinations.",
    list_examples,
    "The models learned each function from examples; id changes nothing. A combination is in order "
    "if its first function is an a, its second a b, and so on. A step-by-step model reads back "
    "each string that it writes, so it only ever applies one function at a time.",
    details_template="composition",
    panel_template="composition",
    render_extra_slots=render_function_tables,
    get_sizes=get_sizes,
)
REORDER_AND_REPLACE_CONFIG = replace(
    CONFIG,
    title="Where direct answers work",
    sentence="A reordering with a replacement can be learned directly, because neither needs the "
    "other's result: one says which position to read, and the other what to write for the digit "
    "there. Training showed {seen} of the {total} pairs.",
)


def build(models: Registry) -> None:
    """Add a panel for each set of functions, with a pair of cards for each format that it has."""
    groups = defaultdict[str, Registry](dict)
    entries = filter_by_task(models, Composition, DirectComposition).values()
    for entry in sorted(entries, key=lambda entry: entry.is_shipped):
        groups[get_function_key(entry.task)][entry.name] = entry
    for key, group in groups.items():
        task = next(iter(group.values())).task
        formats = [filter_by_task(group, cls) for cls in (Composition, DirectComposition)]
        pairs = [(get_default_pair(choices), choices) for choices in formats if choices]
        is_reorder_and_replace = sorted(task.slots) == ["b", "p"]
        add_task_panel(
            PANEL_NAMES.get(key, f"composition-{key}"),
            REORDER_AND_REPLACE_CONFIG if is_reorder_and_replace else CONFIG,
            group,
            defaults=[name for names, _ in pairs for name in names],
            pairs=pairs,
            task=task,
            control_runs=load_pair_results() if is_reorder_and_replace else {},
        )
