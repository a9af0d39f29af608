"""Load an output directory's records as findings, and save their charts."""

import io
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from lm.files import write_atomically
from randombody.experiments import plots, records
from randombody.experiments.claims import Claim
from randombody.experiments.jobs import BODIES, Scale
from randombody.experiments.records import Results

FIGURES_DIR = "figures"
LAPTOP = Scale()
PAPER_SCALE_DIFFERENCES = (
    "The published settings where they are known, and ours elsewhere. The records list them."
)


class Paper(NamedTuple):
    title: str
    authors: str
    arxiv: str
    page: str  # the name of its results page
    experiments: tuple[str, ...]  # the names of their modules, with hyphens for underscores

    @property
    def link(self) -> str:
        return f"https://arxiv.org/abs/{self.arxiv}"


PAPERS = (
    Paper(
        "Algorithmic Capabilities of Random Transformers",
        "Zhong and Andreas, 2024",
        "2410.04368",
        "random-transformers",
        (
            *("tasks", "ablation", "memorization", "imitation", "subspace", "stories"),
            *("one-body", "bodies", "architectures", "optimizer", "built-in", "length"),
            *("rank", "body-seeds"),
        ),
    ),
    Paper(
        "Compositional Capabilities of Autoregressive Transformers",
        "Ramesh et al., 2024",
        "2311.12997",
        "composition",
        ("composition", "mechanism"),
    ),
    Paper(
        "Fixed Universal Transformers",
        "Liu, Andoni and Hsu, 2026",
        "2605.31423",
        "universal-transformers",
        ("universal",),
    ),
)
EXPERIMENTS = {
    name: import_module(f"randombody.experiments.{name.replace('-', '_')}")
    for paper in PAPERS
    for name in paper.experiments
}


@dataclass(frozen=True)
class Finding:
    """An experiment whose runs have all finished, with their results."""

    name: str
    scale: Scale
    results: Results

    @property
    def experiment(self) -> ModuleType:
        return EXPERIMENTS[self.name]

    @property
    def paper(self) -> Paper:
        return next(paper for paper in PAPERS if self.name in paper.experiments)

    @property
    def summary(self) -> str:
        return str(self.experiment.summarize_results(self.results))

    @property
    def command(self) -> str:
        return f"randombody reproduce {self.name}" + self.scale.pick("", " --scale paper")

    @property
    def claims(self) -> list[Claim]:
        """The published claims, followed by our own questions."""
        claims = []
        for claim in self.experiment.make_claims(self.results):
            differences = self.scale.pick(
                claim.differences or self.experiment.DIFFERENCES, PAPER_SCALE_DIFFERENCES
            )
            claims.append(replace(claim, differences=differences))
        return claims

    @property
    def cost(self) -> str:
        """A phrase with the number of runs, their training time and their hardware."""
        jobs = dict(self.experiment.make_jobs(self.scale))
        runs = {jobs[key].name: result for key, result in self.results.items()}.values()
        minutes = sum(run.seconds for run in runs) / 60
        machines = sorted({f"{run.hardware} in {run.settings['precision']}" for run in runs})
        threads = max(run.settings["threads"] for run in runs)
        return (
            f"{len(runs)} runs and {minutes:.0f} minutes of wall time, with "
            f"{threads} thread{'s' if threads > 1 else ''} each, on {'; '.join(machines)}."
        )

    def group_claims_by_chart(self, directory: Path) -> list[tuple[list[str], list[Claim]]]:
        """Group the claims under the SVGs that show them, which `save_figures` wrote."""
        paths = sorted((directory / FIGURES_DIR).glob(f"{self.name}-[0-9].svg"))
        groups: dict[tuple[int, ...], list[Claim]] = {}
        for claim in self.claims:
            groups.setdefault(claim.charts or tuple(range(len(paths))), []).append(claim)
        return [
            ([paths[index].read_text("utf-8") for index in key], claims)
            for key, claims in groups.items()
        ]

    def draw_figure(self) -> plots.Figure:
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        self.experiment.draw_charts(self.results, figure)
        return figure


def load_findings(
    directory: Path, scale: Scale = LAPTOP, check_samplers: bool = False
) -> list[Finding]:
    """Load every experiment for which the directory has a full set of current records.

    Checking the samplers takes seconds, so it is for whatever writes results, and not for the app.
    """
    findings = []
    for name, experiment in EXPERIMENTS.items():
        jobs = list(experiment.make_jobs(scale))
        if all(records.is_done(directory, job, check_samplers) for _, job in jobs):
            findings.append(Finding(name, scale, records.read_results(directory, jobs)))
    return findings


def get_headline_scores(findings: Mapping[str, Finding]) -> dict[str, dict[str, float]]:
    """Return the main result: each of the four tasks' median scores, by kind of body."""
    if "tasks" not in findings:
        return {}
    results, tasks = findings["tasks"].results, EXPERIMENTS["tasks"].TASKS
    return {
        label: {body: results.median_run(task, body).score for body in BODIES}
        for task, label in tasks.items()
    }


def count_verdicts(findings: Iterable[Finding]) -> Counter[str]:
    """Count the verdicts on the papers' own claims."""
    claims = [claim for finding in findings for claim in finding.claims]
    return Counter(claim.verdict for claim in claims if claim.source == "paper")


def format_verdicts(findings: Iterable[Finding]) -> str:
    """Format the counts of verdicts, as in "3 reproduced, 1 not reproduced"."""
    counts = count_verdicts(findings).most_common()
    return ", ".join(f"{count} {verdict}" for verdict, count in counts)


def group_by_paper(findings: Iterable[Finding]) -> dict[Paper | None, list[Finding]]:
    """Group the findings by paper. Those that test no published claim come last, under None."""
    groups: dict[Paper | None, list[Finding]] = {paper: [] for paper in (*PAPERS, None)}
    for finding in findings:
        groups[finding.paper if count_verdicts([finding]) else None].append(finding)
    return {paper: group for paper, group in groups.items() if group}


def save_figures(findings: Iterable[Finding], directory: Path) -> None:
    """Save each experiment's charts as a PNG for the pages, and each as an SVG for the app."""
    (directory / FIGURES_DIR).mkdir(exist_ok=True)
    for finding in findings:
        png, figure = io.BytesIO(), finding.draw_figure()
        figure.savefig(png, dpi=110, metadata={"Software": None})
        write_atomically(directory / FIGURES_DIR / f"{finding.name}.png", png.getvalue())
        for index in range(len(plots.list_charts(figure))):
            name = f"{finding.name}-{index}"
            svg = plots.render_themed_svg(
                plots.keep_one_chart(finding.draw_figure(), index), id_salt=name
            )
            write_atomically(directory / FIGURES_DIR / f"{name}.svg", svg)
