"""Regenerate the shipped charts, the results pages and the other pages' tables from the records.

Usage: python scripts/publish_results.py [DIRECTORY ...]

The records of each DIRECTORY, an output directory of `randombody reproduce`, are copied in first.
"""

import re
import sys
from pathlib import Path

from randombody.catalog import RESULTS_DIR, SHIPPED_DIR, open_run
from randombody.experiments import architectures, pages, records, report
from randombody.experiments.composition_claims import STEP_BY_STEP
from randombody.experiments.jobs import BODIES, Scale
from randombody.experiments.report import Finding
from randombody.experiments.tables import Table, format_scores

ROOT = Path(__file__).parent.parent
README_COLUMNS = (
    "Task",
    "Trained parameters",
    "Frozen, shared by all tasks",
    "Frozen, tuned for the task",
    "Fully trained",
)
README_ROWS = {
    "addition": "Ten-digit addition",
    "modular": "Addition modulo 199",
    "needle": "Needle in a haystack",
    "dyck": "Balanced brackets",
    "composition": "Unseen compositions of five functions",
}


def make_readme_table(findings: list[Finding]) -> Table:
    results = {finding.name: finding.results for finding in findings}
    rows = []
    for task, label in README_ROWS.items():
        num_parameters = open_run(
            SHIPPED_DIR / f"{task}-random"
        ).record.model.num_embedding_parameters
        experiment, key = (task, STEP_BY_STEP) if task == "composition" else ("tasks", task)
        shared = format_scores(results["one-body"].runs(task))
        tuned, trained = (format_scores(results[experiment].runs(key, body)) for body in BODIES)
        rows.append((label, f"{num_parameters:,}", shared, tuned, trained))
    return Table(README_COLUMNS, tuple(rows))


def make_quoted_tables(findings: list[Finding]) -> dict[Path, Table]:
    """Return the tables that stand in pages which are not generated, by page."""
    (results,) = (finding.results for finding in findings if finding.name == "architectures")
    return {
        ROOT / "README.md": make_readme_table(findings),
        ROOT / "docs/research.md": architectures.make_score_table(results),
    }


def replace_table(markdown: str, table: Table) -> str:
    """Replace the Markdown table that has the same header row as `table`."""
    new = table.as_markdown()
    header = new.splitlines()[0]
    pattern = rf"^{re.escape(header)}(\n\|.*)*"
    markdown, count = re.subn(pattern, lambda _: new, markdown, flags=re.MULTILINE)
    if count != 1:
        raise SystemExit(f"The page must have exactly one table with the header {header}")
    return markdown


def render_docs(findings: list[Finding]) -> dict[str, str]:
    return pages.render_pages(findings, results_dir="../randombody/results", shipped=True)


def copy_records(directory: Path) -> None:
    if not (directory / records.RECORDS_DIR).is_dir():
        raise SystemExit(f"{directory} is not an output directory of `randombody reproduce`.")
    for experiment in report.EXPERIMENTS.values():
        for _, job in experiment.make_jobs(Scale()):
            if result := records.read_record(directory, job):
                records.write_record(RESULTS_DIR, job, result)


def main(directories: list[str]) -> None:
    for directory in directories:
        copy_records(Path(directory))
    findings = report.load_findings(RESULTS_DIR, Scale(), check_samplers=True)
    if stale := set(report.EXPERIMENTS) - {finding.name for finding in findings}:
        raise SystemExit(
            f"Some records are stale. Run: randombody reproduce {' '.join(sorted(stale))}"
        )
    report.save_figures(findings, RESULTS_DIR)
    pages.write_pages(render_docs(findings), ROOT / "docs")
    for page, table in make_quoted_tables(findings).items():
        page.write_text(replace_table(page.read_text("utf-8"), table), "utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
