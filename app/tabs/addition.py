"""The Addition tab: sums of up to 1,000 digits, and the curve of exact match against length."""

from dataclasses import replace

from app.components.chart import Axis, Line, LogAxis
from app.components.task_panel import TaskPanelConfig, add_task_panel
from app.registry import Registry, filter_by_task
from randombody.experiments import load_length_curves
from synthetic.tasks.addition import Addition
from synthetic.tasks.long_addition import MAX_DIGITS, LongAddition

CONFIG = TaskPanelConfig(
    "Addition",
    "Each model adds numbers of up to {digits} digits, one digit at a time.",
    {"small": "1,234 + 987", "ten digits": "8675309421 + 7438291056"},
    "Models read and write each number backwards, padded with zeros, as the attention maps show.",
    details_template="addition",
    panel_template="addition",
    get_sizes=lambda task: {
        "digits": MAX_DIGITS if isinstance(task, LongAddition) else task.digits
    },
)
CONFIG_WITH_LONG_MODELS = replace(
    CONFIG,
    sentence="These models add numbers of up to {digits} digits, and a second pair takes over "
    f"up to {MAX_DIGITS:,}.",
    about=f"{CONFIG.about} The models that take over longer sums trained on at most ten digits, "
    "but we line the digits up for them and bias their attention to nearby columns. They learn "
    "only to add one column and carry.",
)
CURVE_LABELS = {"random": "Random body", "trained": "Fully trained"}


def build(models: Registry) -> None:
    models = filter_by_task(models, Addition, LongAddition)
    long_entries = [entry for entry in models.values() if isinstance(entry.task, LongAddition)]
    has_shipped_long_models = any(entry.is_shipped for entry in long_entries)
    curves = load_length_curves() if has_shipped_long_models else {}
    lines = [
        Line(
            CURVE_LABELS.get(name, f"Control: {name}"),
            name if name in CURVE_LABELS else f"run-{index}",
            [(x, 100 * y) for x, y in zip(curve.lengths, curve.exact_match, strict=True)],
        )
        for index, (name, curve) in enumerate(curves.items())
    ]
    add_task_panel(
        "addition",
        CONFIG_WITH_LONG_MODELS if has_shipped_long_models else CONFIG,
        models,
        has_long_models=bool(long_entries),
        max_digits=MAX_DIGITS,
        curves=curves,
        lines=lines,
        x_axis=LogAxis(1, MAX_DIGITS),
        y_axis=Axis(0, 100),
    )
