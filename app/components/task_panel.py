"""The panel that every task has: a problem box, the models' answers, scoring and attention."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from markupsafe import Markup, escape

from app.components.answer_notes import describe_split, explain_failure, format_solve_command
from app.components.attention_map import render_attention
from app.components.examples import sample_shared_problems, select_examples
from app.components.head_switches import get_field_values, list_card_fields, select_entries
from app.components.long_sums import select_long_model, stream_sum_cards
from app.components.scores import render_scores
from app.panel import Panel, Slots, View, get_choice
from app.registry import ModelEntry, Registry, get_default_pair
from app.render import render
from app.wording import compare_sizes, explain_terms, format_sizes
from lm.errors import UserError, prefix_errors
from synthetic.parsing import MAX_PROBLEM_CHARS
from synthetic.problems import is_problem
from synthetic.task import Task
from synthetic.tasks.long_addition import LongAddition

NUM_RANDOM_PROBLEMS = 8  # fetched in advance, so that "random" fills the box at once


@dataclass(frozen=True)
class TaskPanelConfig:
    """The text and templates that set one task's panel apart from the others."""

    title: str
    sentence: str  # the only text above the answers
    # Problems by button label, or a function that returns them for the selected models' tasks.
    examples: Mapping[str, str] | Callable[[Sequence[Any]], Mapping[str, str]]
    about: str = ""  # opens on request
    details_template: str = ""  # in templates/cards; it shows one model's intermediate steps
    panel_template: str = "task"  # in templates/panels
    render_extra_slots: Callable[[ModelEntry, str], Slots] | None = None  # from model and problem
    # From a task to the values of the {fields} in `sentence` and `about`, if they have any.
    get_sizes: Callable[[Any], Mapping[str, int | str]] | None = None

    def list_examples(self, tasks: Sequence[Task]) -> dict[str, str]:
        presets = self.examples(tasks) if callable(self.examples) else self.examples
        return select_examples(presets, tasks)

    def render_description(self, tasks: Sequence[Task]) -> Slots:
        """Render the text and the example buttons, which depend on the sizes of `tasks`."""
        sentence, about = self.sentence, self.about
        if self.get_sizes:
            sizes = list(map(self.get_sizes, tasks))
            sentence, about = format_sizes(sentence, sizes), format_sizes(about, sizes)
        return {
            "sentence": escape(sentence),
            "about": explain_terms(about),
            "examples": Markup(render("example_buttons", examples=self.list_examples(tasks))),
        }


def add_task_panel(
    name: str,
    config: TaskPanelConfig,
    models: Registry,
    defaults: Sequence[str] = (),
    **context: Any,
) -> None:
    """Add a panel with a card for each model name in `defaults`, or else for the default pair."""
    if not models:
        return
    defaults = defaults or get_default_pair(models)
    default_tasks = [models[model_name].task for model_name in defaults]
    examples = config.list_examples(default_tasks)
    cards = list_card_fields(len(defaults))
    head_fields = [f"head-{index}" for index in range(len(defaults))]

    def score_models(_click: str, *card_values: str) -> Slots:
        return {"scores": render_scores(select_entries(models, card_values))}

    # `solve_problem` sends this panel, so a change of models replaces it, together with its scores.
    test_panel = Panel(
        f"{name}-test", score=View(score_models, ("score", *cards), "score", "scores")
    )

    def select_solvers(problem: str, card_values: Sequence[str]) -> list[ModelEntry]:
        if not (problem or examples):  # the box starts empty
            raise UserError("Type a problem.")
        substitute = partial(select_long_model, models, problem=problem)
        entries = select_entries(models, card_values, substitute)
        require_valid_problem([entry.task for entry in entries], problem)
        return entries

    def solve_problem(problem: str, *card_values: str) -> Iterator[Slots]:
        entries = select_solvers(problem, card_values)
        slots, streamed = {"switches": render("head_switches", entries=entries)}, {}
        slots["sizes"] = compare_sizes([sum(size for *_, size in entry.parts) for entry in entries])
        slots["commands"] = render_commands(entries, problem)
        if examples:
            slots["test-panel"] = test_panel.render("test", fields=get_field_values(entries))
        for index, entry in enumerate(entries):
            if isinstance(entry.task, LongAddition):
                streamed[str(index)] = (entry, card_values[2 * index])
            else:
                slots |= render_answer(str(index), entry, problem, config.details_template)
        if config.render_extra_slots:
            slots |= config.render_extra_slots(entries[0], problem)
        card_updates = stream_sum_cards(streamed, problem)
        yield slots | next(card_updates)
        yield from card_updates

    # A separate view, so that opening the maps or choosing a head does not restart a long sum.
    def render_maps(problem: str, map_open: str, *values: str) -> Slots:
        heads, card_values = values[: len(defaults)], values[len(defaults) :]
        if not map_open:
            return {f"map-{index}": "" for index in range(len(defaults))}
        return {
            f"map-{index}": render_attention(entry, problem, head_fields[index], heads[index])
            for index, entry in enumerate(select_solvers(problem, card_values))
        }

    def describe_tasks(_click: str, *model_names: str) -> Slots:
        tasks = [get_choice(models, model_name).task for model_name in model_names]
        problems = sample_shared_problems(tasks, NUM_RANDOM_PROBLEMS)
        random_problems = render("random_problems", problems=problems)
        return config.render_description(tasks) | {"random-problems": random_problems}

    has_long_sums = any(isinstance(entry.task, LongAddition) for entry in models.values())
    Panel(
        name,
        solve=View(
            solve_problem, ("problem", *cards), queue="sums" if has_long_sums else "answers"
        ),
        maps=View(render_maps, ("problem", f"{name}-map", *head_fields, *cards)),
        describe=View(describe_tasks, ("random", *cards[::2])),
    ).add_to_page(
        config.panel_template,
        config=config,
        models=models,
        defaults=defaults,
        first_example=next(iter(examples.values()), ""),
        description=config.render_description(default_tasks),
        **context,
    )


def render_commands(entries: Sequence[ModelEntry], problem: str) -> str:
    """Render a command for each answer. `randombody solve` cannot ablate heads, so skip those."""
    commands = [
        format_solve_command(entry, problem.strip())
        for entry in entries
        if not entry.ablated_heads and is_problem(problem, entry.task)
    ]
    return render("solve_commands", commands=commands) if commands else ""


def require_valid_problem(tasks: Sequence[Task], problem: str) -> None:
    """Raise the parse error of `tasks[0]` if no task accepts `problem`."""
    if len(problem) > MAX_PROBLEM_CHARS and not any(
        isinstance(task, LongAddition) for task in tasks
    ):
        with prefix_errors("That is too long."):
            tasks[0].parse("")
        raise UserError(f"A problem has at most {MAX_PROBLEM_CHARS:,} characters.")
    if not any(is_problem(problem, task) for task in tasks[1:]):
        tasks[0].parse(problem)


def render_answer(slot: str, entry: ModelEntry, problem: str, details_template: str = "") -> Slots:
    """Render one model's card and details. A parse error stays on the card: another may accept."""
    task, context = entry.task, {"entry": entry, "task": entry.task}
    try:
        prompt = task.parse(problem)
    except UserError as error:
        return {slot: render("cards/answer", **context, error=str(error)), f"details-{slot}": ""}
    with entry.intervene():
        attempt = entry.model.attempt(prompt)
    expected = None if attempt.right is None else task.solve(prompt)  # a table may lack it
    notes = {
        "training_note": "" if expected is None else describe_split(task, prompt),
        "failure_note": explain_failure(entry, prompt, attempt) if attempt.right is False else "",
    }
    context |= {"prompt": prompt, "attempt": attempt, "expected": expected}
    return {
        slot: render("cards/answer", **context, **notes, error=""),
        f"details-{slot}": details_template and render(f"cards/{details_template}", **context),
    }
