"""A claim, the conditions that confirm or contradict it, and the verdict that follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal, NamedTuple

from randombody.experiments.records import Result
from randombody.experiments.tables import Row, Table, make_table

REPRODUCED = "reproduced"
PARTLY = "partly"
NOT_REPRODUCED = "not reproduced"
UNDECIDED = "not decided"
VERDICTS = (REPRODUCED, PARTLY, NOT_REPRODUCED, UNDECIDED)
OWN_QUESTION = "not in the paper"

SOLVED_SCORE = 0.99
FAILED_SCORE = 0.9
MIN_TRAIN_SCORE = 0.9


class Precondition(NamedTuple):
    """A requirement for a `Condition` to decide a claim. `text` is printed in the rule."""

    text: str
    holds: bool


def require_control(
    text: str,
    failed_run: Result,
    control_run: Result,
    succeeds: bool,
    fit: Precondition | None = None,
) -> list[Precondition]:
    """Return the preconditions of a failure, which too little training could otherwise explain.

    `text` describes `succeeds`. A fully trained `failed_run` must also fit its training data.
    A frozen body need not, because its capacity to fit is the measured quantity.
    """
    preconditions = [Precondition(text, succeeds)]
    if control_run is not failed_run:
        is_fair = control_run.num_train_examples <= failed_run.num_train_examples
        preconditions.append(Precondition("the control trains on no more examples", is_fair))
    if failed_run.is_fully_trained:
        preconditions.append(fit or require_fit(failed_run))
    return preconditions


def require_fit(run: Result) -> Precondition:
    fits = (run.train_score or 0) >= MIN_TRAIN_SCORE
    return Precondition("the failing model gets 90% of its training problems right", fits)


def exceeds_spread(larger: Sequence[float], smaller: Sequence[float]) -> bool:
    """Return whether one median is above another by more than either's spread over its seeds."""
    spread = max(max(values) - min(values) for values in (larger, smaller))
    return median(larger) - median(smaller) > spread


def require_gap(one: Sequence[float], other: Sequence[float]) -> Precondition:
    differ = exceeds_spread(one, other) or exceeds_spread(other, one)
    return Precondition("the difference is larger than the spread over three seeds", differ)


class Condition(NamedTuple):
    """An outcome that decides a claim if it is observed and all its preconditions hold."""

    text: str
    observed: bool
    preconditions: Sequence[Precondition] = ()

    def __str__(self) -> str:
        if not self.preconditions:
            return self.text
        return (
            f"{self.text}, provided that {join_words([item.text for item in self.preconditions])}"
        )

    @property
    def unmet(self) -> list[str]:
        return [precondition.text for precondition in self.preconditions if not precondition.holds]

    @property
    def holds(self) -> bool:
        return self.observed and not self.unmet


def join_words(clauses: Sequence[str]) -> str:
    """Join the distinct clauses, as in "a, b and c"."""
    *first, last = dict.fromkeys(clauses)
    return f"{', '.join(first)} and {last}" if first else last


def check_min(subject: str, score: float, threshold: float) -> Condition:
    return Condition(f"{subject} is at least {100 * threshold:g}%", score >= threshold)


def check_max(
    subject: str, score: float, threshold: float, preconditions: Sequence[Precondition]
) -> Condition:
    return Condition(f"{subject} is under {100 * threshold:g}%", score < threshold, preconditions)


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A published claim with our measurements, or, without conditions, a question of our own."""

    title: str  # makes sense without the claims around it
    columns: Sequence[str]  # these two make the table of our measurements
    rows: Sequence[Row]
    differences: str = ""  # from the published settings; by default, the module's `DIFFERENCES`
    paper: str = ""  # what the source reports, if anything
    confirmed_by: Condition | None = None
    contradicted_by: Condition | None = None
    charts: tuple[int, ...] = ()  # the indices of those that show it; by default, all of them
    figure: str = ""  # a sentence with the deciding figure, shown if the verdict is "partly"
    to_decide: str = ""  # the run that would decide it, and its cost, shown while it is undecided
    from_third_party: bool = False  # made by a replication, so it says nothing against the paper

    @property
    def table(self) -> Table:
        return make_table(self.columns, self.rows)

    @property
    def source(self) -> Literal["paper", "third party", "ours"]:
        if self.from_third_party:
            return "third party"
        return "paper" if self.confirmed_by else "ours"

    @property
    def verdict(self) -> str:
        if not (self.confirmed_by and self.contradicted_by):
            return OWN_QUESTION
        conditions = (self.confirmed_by, self.contradicted_by)
        if self.confirmed_by.holds != self.contradicted_by.holds:
            return REPRODUCED if self.confirmed_by.holds else NOT_REPRODUCED
        return UNDECIDED if any(item.observed or item.unmet for item in conditions) else PARTLY

    @property
    def reason(self) -> str:
        """The explanation of a PARTLY or UNDECIDED verdict, and empty for any other."""
        if self.verdict == PARTLY:
            return f"Our result lies between the rule's two conditions. {self.figure}".strip()
        if self.verdict != UNDECIDED:
            return ""
        conditions = [item for item in (self.confirmed_by, self.contradicted_by) if item]
        observed = [item for item in conditions if item.observed] or conditions
        unmet = [text for condition in observed for text in condition.unmet]
        missing = join_words(unmet or ["only one of the rule's conditions holds"])
        return f"Our runs do not show that {missing}. {self.to_decide}".strip()

    @property
    def rule(self) -> str:
        if not (self.confirmed_by and self.contradicted_by):
            return ""
        return f"Reproduced if {self.confirmed_by}. Not reproduced if {self.contradicted_by}."
