"""The options of `train-synthetic`. Like lm/training/options.py, this imports nothing heavy."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal, override

from lm.errors import UserError
from lm.plugins import class_name
from lm.training.options import Encoding, Flags, TrainOptions


@dataclass(frozen=True, kw_only=True)
class TaskOptions(TrainOptions):
    """Train a model on an algorithmic task, or on a table of problems and answers."""

    task: Annotated[
        str | type | None,
        "addition, long-addition, modular, needle, dyck, composition, composition-direct, khop, "
        "memorization, imitation, or your own as file.py:Name or package.module:Name",
    ] = None
    set: Annotated[tuple[str, ...] | None, "the task's sizes, such as digits=5"] = None
    pairs: Annotated[
        str | None,
        "instead of --task, a table of problems and answers, such as sums.csv. Its sizes are "
        "symbol=character (or word) and test_percent=10",
    ] = None
    test_pairs: Annotated[str | None, "a table to test on, instead of holding some out"] = None
    problem_column: Annotated[str | None, "the column of those tables with the problems"] = None
    answer_column: Annotated[str | None, "the column with the answers"] = None
    encoding: Encoding = None
    separator: Annotated[
        str | None, "the text between a problem and its answer, or `tab` (default: detected)"
    ] = None
    header: Annotated[
        Literal["yes", "no"] | None, "whether the first row names the columns (default: detected)"
    ] = None

    kind = "task"
    CLASS_OPTIONS = (*TrainOptions.CLASS_OPTIONS, "task")
    TABLE_OPTIONS: ClassVar[tuple[str, ...]] = (
        *("pairs", "test_pairs", "problem_column", "answer_column", "encoding"),
        *("separator", "header"),
    )
    # A table may have been moved or saved again, so its fingerprint is compared instead.
    MAY_CHANGE_ON_RESUME = (*TrainOptions.MAY_CHANGE_ON_RESUME, *TABLE_OPTIONS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task and self.pairs:
            raise UserError("Give --task or --pairs, not both.")

    @property
    @override
    def dataset_name(self) -> str:
        if self.pairs:
            return Path(self.pairs).name.lstrip(".").partition(".")[0] or "pairs"
        if self.task is None:
            raise UserError("Name a task, such as --task addition, or give --pairs FILE.")
        return class_name(self.task).lower()

    @override
    def find_conflicts(self, recorded: Flags, names: Iterable[str] | None = None) -> list[str]:
        # A run that inherited its embeddings took its other sizes from its parent.
        inherits_sizes = recorded.get("init_from") or recorded.get("embeddings_from")
        if inherits_sizes and set(self.set or ()) <= set(recorded.get("set") or ()):
            recorded = recorded | {"set": self.as_json()["set"]}
        return super().find_conflicts(recorded, names)
