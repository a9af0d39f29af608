"""The tabs that need only the standard task panel, including that of the user's own tasks."""

import re
from dataclasses import asdict

from app.components.task_panel import TaskPanelConfig, add_task_panel
from app.registry import Registry, filter_by_task
from synthetic.tasks import TASKS

# The keys are names in `synthetic.tasks.TASKS`.
PANELS = {
    "dyck": TaskPanelConfig(
        "Brackets",
        "Each model says whether every bracket has its partner.",
        {
            "closes too soon": "(()(()))())(()(())",
            "balanced": "(()(()))(()())",
            "left open": "(()())((())",
            "deep": "(" * 15 + ")" * 15,
        },
        "Type up to {length} round brackets. A string can have as many ( as ) and still close too "
        "soon, so comparing the totals is not enough. A head that spreads its attention evenly can "
        "count the open ones.",
        "dyck",
        get_sizes=lambda task: {"length": 2 * task.pairs},
    ),
    "modular": TaskPanelConfig(
        "Modular addition",
        "Each model adds two numbers, and gives the remainder after dividing by {modulus}.",
        {text: text for text in ("104 + 128", "137 + 8", "198 + 198")},
        "Each number below {modulus} is a single token, so a model is never told that 8 follows 7. "
        "A random problem is one that training never showed.",
        get_sizes=asdict,
    ),
    "needle": TaskPanelConfig(
        "Needle in a haystack",
        "Each model looks up the value of the label after the question mark.",
        {"short": "3:17 9:101 ? 9", "longer": "5:40 21:8 14:77 2:126 30:1 8:64 ? 14"},
        "Type pairs of a label (1 to {markers}) and a value (1 to {values}). The list is new each "
        "time, so the frozen attention has to find the answer.",
        get_sizes=asdict,
    ),
    "khop": TaskPanelConfig(
        "Hops",
        "Each model starts at the last letter, and hops to the one after its previous copy, as "
        "many times as the number says.",
        {
            "two hops": "2 : bcdbacda",
            "one hop": "1 : adcbcadb",
            "three hops": "3 : bdacbadcdabcdbac",
            "four hops": "4 : cabdacbdcadbacdbcabdcbad",
        },
        "Type the number of hops ({fewest_hops} to {most_hops}), a colon, and up to {length} "
        "letters from the first {letters} of the alphabet, none twice in a row. A model answers "
        "from every letter, and one mistake makes it wrong. The shipped khop-random is very wide, "
        "has only attention, and trained on few hops before many.",
        "khop",
        get_sizes=asdict,
    ),
}
TASKS_WITH_A_TAB = [
    TASKS[name]
    for name in (*PANELS, "addition", "long-addition", "composition", "composition-direct")
]


def build(models: Registry, names: list[str]) -> None:
    """Add the panel of each named task."""
    for name in names:
        add_task_panel(name, PANELS[name], filter_by_task(models, TASKS[name]))


def build_custom(models: Registry) -> None:
    """Add a panel for each task without a tab, described by its docstring's first paragraph."""
    names: list[str] = []
    for cls in find_custom_tasks(models):
        name = "task-" + re.sub("[^a-z0-9]+", "-", cls.__name__.lower())  # as links show it
        names.append(f"{name}-{len(names) + 1}" if name in names else name)
        description = "Type a problem, and see each model's answer."
        # A dataclass that has no docstring is given its signature as one.
        if cls.__doc__ and not cls.__doc__.startswith(f"{cls.__name__}("):
            description = cls.__doc__.strip().partition("\n\n")[0]
        config = TaskPanelConfig(cls.__name__, description, examples={})
        add_task_panel(names[-1], config, filter_by_task(models, cls))


def find_custom_tasks(models: Registry) -> list[type]:
    """Return the classes of the user's models' tasks that have no tab of their own."""
    entries = (entry for entry in models.values() if not entry.is_shipped)
    classes = (type(entry.task) for entry in entries if entry.task is not None)
    return [cls for cls in dict.fromkeys(classes) if cls not in TASKS_WITH_A_TAB]
