"""Long sums: the models that answer them, and cards that fill in digit by digit."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch

from app.generation import decode_in_time_slices
from app.panel import Slots
from app.registry import ModelEntry, Registry
from app.render import render
from lm.model.cache import Cache
from lm.model.decoding import get_last_logits
from lm.model.hooks import get_interventions, use_interventions
from synthetic.problems import is_problem
from synthetic.scoring import make_position_ids

WINDOW_COLUMNS = 16
MAX_SHORT_DIGITS = 40  # a card shows a longer sum in small type, and only the ends of its operands
STEPS_PER_RENDER = 30  # rendering a long card costs as much as generating two digits
PREFILL_TOKENS = 128  # in one pass, which bounds its memory and other requests' latency


def select_long_model(models: Registry, entry: ModelEntry, problem: str) -> ModelEntry:
    """Return `entry`, or a shipped long-addition model if the sum is too long for it."""
    long_entry = models.get(f"long-addition-{entry.body}")
    return entry if long_entry is None or is_problem(problem, entry.task) else long_entry


def stream_sum_cards(cards: Mapping[str, tuple[ModelEntry, str]], problem: str) -> Iterator[Slots]:
    """Yield cards as their answers grow in step. Each slot has a model and the name in its menu."""
    prompts = {slot: entry.task.parse(problem) for slot, (entry, _) in cards.items()}

    def render_cards(steps: list[tuple[int | None, ...]]) -> Slots:
        slots: Slots = {}
        for index, (slot, card) in enumerate(cards.items()):
            slots |= render_sum(slot, *card, prompts[slot], [step[index] for step in steps])
        return slots

    yield render_cards([])
    if cards:
        streams = [generate_digits(entry, prompts[slot]) for slot, (entry, _) in cards.items()]
        num_shown = 0
        for steps, finished in decode_in_time_slices(zip(*streams, strict=True)):
            if finished or len(steps) >= num_shown + STEPS_PER_RENDER:
                num_shown = len(steps)
                yield render_cards(steps)
            else:
                yield {}  # so that other requests run, and an aborted request ends here


def render_sum(
    slot: str, entry: ModelEntry, selected_name: str, prompt: list[int], steps: list[int | None]
) -> Slots:
    """Render the answer so far. The templates index digits by column, counted from the right."""
    task, tokens = entry.task, [token for token in steps if token is not None]
    padded_sum, operands = task.solve(prompt), task.operands(prompt)
    mismatches = [column for column, token in enumerate(tokens) if token != padded_sum[column]]
    # The task pads the sum with a zero, which is shown only if the model writes something else.
    expected = str(sum(operands))[::-1]
    column_count = max([len(expected), *(column + 1 for column in mismatches)])
    # The window follows the newest digit, or centres on the first error.
    focus = mismatches[0] + WINDOW_COLUMNS // 2 if mismatches else len(tokens)
    end = min(max(focus, WINDOW_COLUMNS), column_count)
    render_part = partial(
        render,
        entry=entry,
        task=task,
        selected_name=selected_name,
        operands=[str(operand)[::-1] for operand in operands],
        max_short_digits=MAX_SHORT_DIGITS,
        expected=expected,
        column_count=column_count,
        digits=[task.vocabulary[token] for token in tokens] + ["·"] * column_count,
        num_generated=len(tokens),
        finished=len(tokens) == len(padded_sum),
        mismatches=set(mismatches),
        window_columns=range(max(0, end - WINDOW_COLUMNS), end),
    )
    return {
        slot: render_part("cards/long_addition"),
        f"details-{slot}": render_part("cards/long_sum"),
    }


def generate_digits(entry: ModelEntry, prompt: list[int]) -> Iterator[int | None]:
    """Yield `None` for each pass that only reads the prompt, and then the greedy answer."""
    network = entry.model.network
    length = len(prompt) + len(entry.task.solve(prompt))
    tokens, cache = torch.tensor([prompt]), Cache(length)
    all_ids = make_position_ids(entry.task, np.array([prompt]), length)
    with entry.intervene():
        interventions = get_interventions(network)

    def forward_until(end: int) -> torch.Tensor:
        ids = None if all_ids is None else all_ids[:, :end]
        with use_interventions(network, interventions):
            return get_last_logits(network, tokens[:, cache.length : end], cache, ids)

    for end in range(PREFILL_TOKENS, len(prompt), PREFILL_TOKENS):
        forward_until(end)
        yield None
    for end in range(len(prompt), length):
        tokens = torch.cat([tokens, forward_until(end).argmax(1, keepdim=True).cpu()], 1)
        yield int(tokens[0, -1])
