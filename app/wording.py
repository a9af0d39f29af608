"""The page's words for technical terms, numbers and tasks. Templates use them as filters."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields

from markupsafe import Markup, escape

from randombody import wording
from synthetic.task import Task
from synthetic.tasks import TASKS
from synthetic.tasks.composition import Composition
from synthetic.tasks.modular import Modular

DEFINITIONS = {term.lower(): meaning for term, meaning in wording.DEFINITIONS.items()} | {
    "attention": "the step in which each token reads from earlier ones. Its query is compared with "
    "their keys, and it receives a mix of the values of those that match.",
    "attention-only": "made of attention layers alone, with no MLPs.",
    "bijection": "a function that replaces each digit by another, and no two by the same one.",
    "embedding": "a matrix with one vector for each token, or for each position in the text.",
    "gelu": "the nonlinear function inside an MLP. Without it, the MLP is just one matrix.",
    "head": "one of a layer's parallel attention units. Each chooses its own tokens to read.",
    "held-out": "kept out of training, so that a model cannot have memorised the answer.",
    "layernorm": "a step that rescales each token's vector to a standard size.",
    "linear attention": "a cheaper form of attention, which keeps running sums and has no softmax.",
    "linearized": "with every head averaging evenly and no nonlinear function in the MLPs. It "
    "shows how much those two contribute.",
    "lstm": "a recurrent network, which reads one token at a time and has no attention.",
    "mlp": "a small feed-forward network, which a transformer applies to each token.",
    "nats": "the unit of cross-entropy when logarithms are natural. One nat is 1.44 bits.",
    "residual connection": "a shortcut that adds a layer's input to its output.",
    "seed": "the number that fixes a sequence of random draws, so that they can be repeated.",
    "soap": "the optimiser that we train with, a relative of Adam that needs fewer steps.",
    "state-space": "a layer that replaces attention with a fading memory of the earlier tokens.",
    "token": "the unit that a model reads and predicts: a word, part of one, a digit or a symbol.",
    "tuned recipe": "the scales of the random weights, the learning rates and the optimiser that "
    "we chose. The paper's recipe is GPT-2's initial weights with AdamW.",
    "unembedding": "the output layer, which turns the body's last vector into a score for each "
    "possible next token.",
    "universal": "able to imitate any small attention-only transformer of a given shape, when "
    "given the right embedding.",
    "validation": "measured on text that training never showed.",
    "width": "the length of the vector that stands for each token inside a model.",
}
del DEFINITIONS["body"]  # each model's diagram shows it
# It also matches whole tags and code, so that a term inside one is skipped.
TERM_PATTERN = re.compile(
    r"<code>.*?</code>|<[^>]*>|\b({})s?\b".format(
        "|".join(map(re.escape, sorted(DEFINITIONS, key=len, reverse=True)))
    ),
    re.IGNORECASE,
)
SIZE_PHRASES = {
    "modulus": "modulo {}",
    "digits": "numbers of up to {} digits",
    "train_digits": "trained on up to {} digits",
    "pairs": "up to {} pairs of brackets",
    "markers": "{} markers",
    "values": "{} values",
    "length": "strings of length {}",
    "letters": "{} different letters",
    "fewest_hops": "k at least {}",
    "most_hops": "k at most {}",
    "functions": "functions numbered up to {}",
    "seen": "trained on {} of the combinations",
}
MIN_SHOWN_PROBABILITY = 0.001


def explain_terms(text: str) -> Markup:
    """Give the first use of each defined term a tooltip with its definition."""
    explained = set()

    def add_tooltip(match: re.Match[str]) -> str:
        term = (match[1] or "").lower()
        if not term or term in explained:
            return match[0]
        explained.add(term)
        tooltip = escape(f"{match[1]}: {DEFINITIONS[term]}")
        return f'<dfn tabindex="0" data-tooltip="{tooltip}">{match[0]}</dfn>'

    return Markup(TERM_PATTERN.sub(add_tooltip, str(escape(text))))


def abbreviate_count(count: float) -> str:
    """Format 1234567 as "1.23M". Three significant digits show every axis tick exactly."""
    count = float(f"{count:.3g}")
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:g}{unit}"
    return f"{count:g}"


def pluralize(count: float, noun: str) -> str:
    """Format a count with its noun, as in "1 token" and "2,000 tokens"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def compare_sizes(sizes: Sequence[int]) -> str:
    """Describe the ratio of two `sizes`, since the model diagrams are not to scale."""
    if len(sizes) != 2:
        return ""
    side, ratio = "left" if sizes[0] > sizes[-1] else "right", max(sizes) / min(sizes)
    return f"The {side} model has {ratio:,.1f} times as many weights." * (ratio >= 1.05)


def format_sizes(template: str, sizes: Sequence[Mapping[str, int | str]]) -> str:
    """Fill each field of `template` with its distinct values in `sizes`, as in "97 or 199"."""

    def join_values(name: str) -> str:
        values = dict.fromkeys(size[name] for size in sizes)
        return " or ".join(f"{value:,}" if isinstance(value, int) else value for value in values)

    return template.format_map({name: join_values(name) for name in sizes[0]})


def format_probability(probability: float) -> str:
    if probability < MIN_SHOWN_PROBABILITY:
        return f"under {MIN_SHOWN_PROBABILITY:.1%}"
    return f"{probability:.1%}" if probability < 0.999 else "over 99.9%"


def format_problem(task: Task, prompt: list[int]) -> str:
    """Format a problem so that it needs no context. `task.parse` accepts the result."""
    if isinstance(task, Modular):
        return f"{prompt[0]} + {prompt[1]} mod {task.modulus}"
    if isinstance(task, Composition):
        functions = " ".join(map(task.label, task.get_functions(prompt)))
        return f"{functions} : {task.show_answer(prompt)}"
    return task.show_problem(prompt)


def describe_sizes(task: Task) -> str:
    """Describe the task's numeric sizes that are not its defaults, as in "modulo 97"."""
    phrases = SIZE_PHRASES if type(task) in TASKS.values() else {}
    return ", ".join(
        phrases.get(size.name, size.name.replace("_", " ") + " {}").format(value)
        for size in fields(task)
        if type(value := getattr(task, size.name)) in (int, float) and value != size.default
    )
