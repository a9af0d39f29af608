"""Render findings as Markdown: an overview, a page for each paper, our questions and the method."""

import posixpath
import re
from pathlib import Path
from typing import Any

import jinja2

from lm.files import write_atomically
from randombody.experiments import claims, report
from randombody.experiments.report import Finding
from randombody.wording import DEFINITIONS

OVERVIEW_PAGE = "results.md"

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_templates.filters["anchor"] = lambda title: re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def render_pages(
    findings: list[Finding], results_dir: str, shipped: bool = False
) -> dict[str, str]:
    """Return each page's text by its path, relative to the overview's directory.

    `results_dir` is the path from that directory to the one with the records and figures.
    `shipped` adds the disclosures that apply only to the records in this package.
    """
    by_paper = {paper: group for paper, group in report.group_by_paper(findings).items() if paper}
    with_questions = [f for f in findings if any(claim.source == "ours" for claim in f.claims)]
    context = {
        "findings": findings,
        "by_paper": by_paper,
        "with_questions": with_questions,
        "count_verdicts": report.count_verdicts,
        "verdicts": claims.VERDICTS,
        "terms": DEFINITIONS,
        "shipped": shipped,
        "results_dir": posixpath.normpath(f"../{results_dir}"),  # from the pages under results/
    }

    def render_page(template: str, **extra: Any) -> str:
        return _templates.get_template(f"{template}.md.jinja").render(context, **extra)

    pages = {OVERVIEW_PAGE: render_page("overview"), "results/method.md": render_page("method")}
    for paper in by_paper:
        pages[f"results/{paper.page}.md"] = render_page("paper", paper=paper)
    if with_questions:
        pages["results/our-questions.md"] = render_page("questions")
    return pages


def write_pages(pages: dict[str, str], directory: Path) -> None:
    for path, text in pages.items():
        (directory / path).parent.mkdir(exist_ok=True)
        write_atomically(directory / path, text)
