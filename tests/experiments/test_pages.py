"""The results pages and charts, which are generated from the shipped records."""

import re
from collections import Counter

import pytest

from randombody.experiments import plots, report
from randombody.experiments.claims import PARTLY, UNDECIDED
from randombody.experiments.jobs import Scale, merge_jobs
from randombody.experiments.report import EXPERIMENTS
from randombody.experiments.tables import Table
from scripts import publish_results
from tests.support import ROOT

HINT = "run scripts/publish_results.py"


@pytest.fixture(scope="module")
def pages(shipped):
    rendered = publish_results.render_docs(list(shipped.values()))
    return {ROOT / "docs" / path: text for path, text in rendered.items()}


def test_pages_match_records(shipped, pages):
    assert list(shipped) == list(EXPERIMENTS)
    assert set(pages) == {ROOT / "docs/results.md", *(ROOT / "docs/results").iterdir()}
    for path, text in pages.items():
        assert path.read_text("utf-8") == text, HINT


def test_quoted_tables_match_records(shipped):
    for page, table in publish_results.make_quoted_tables(list(shipped.values())).items():
        text = page.read_text("utf-8")
        assert publish_results.replace_table(text, table) == text, HINT


def test_replace_table_by_header():
    other = "| Task | Typed |\n|---|---|\n| a | b |\n\n"
    table = Table(("Task", "Score"), (("new", "2"),))
    before = f"{other}| Task | Score |\n|:--|--:|\n| old | 1 |\n\nText.\n"
    after = f"{other}| Task | Score |\n|---|---|\n| new | 2 |\n\nText.\n"
    assert publish_results.replace_table(before, table) == after
    with pytest.raises(SystemExit, match="exactly one table"):
        publish_results.replace_table(other, table)


def test_link_targets_and_anchors(pages):
    for path, text in pages.items():
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), (path, file)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                assert anchor in {re.sub("[,'?]", "", item).replace(" ", "-") for item in headings}


def test_claim_titles_tables_and_commands(shipped):
    titles = []
    for name, finding in shipped.items():
        assert finding.command == f"randombody reproduce {name}"
        for claim in finding.claims:
            titles.append(claim.title)
            assert {len(row) for row in claim.table.rows} == {len(claim.table.columns)}
            prose = claim.title + claim.paper + claim.differences + claim.rule + finding.summary
            assert not re.search("`|--|_|=", prose + finding.experiment.ABOUT)
    assert len(set(titles)) == len(titles)


def test_table_test_set_size_column(shipped):
    (claim,) = (item for item in shipped["composition"].claims if "two bijections" in item.title)
    assert claim.table.columns[-1] == "Test problems"
    assert [row[-1] for row in claim.table.rows] == [str(625 - 500), str(625 - 250)]


def test_count_verdicts_of_paper_claims_only(shipped):
    sources = Counter(claim.source for claim in shipped["tasks"].claims)
    assert sources == {"paper": 6, "third party": 1, "ours": 3}
    assert report.count_verdicts([shipped["tasks"]]).total() == 6
    assert report.format_verdicts([shipped["one-body"], shipped["memorization"]]) == "2 reproduced"


def test_cost_deduplicates_runs(shipped):
    for name, finding in shipped.items():
        num_runs = len(merge_jobs(job for _, job in EXPERIMENTS[name].make_jobs(Scale())))
        assert finding.cost.startswith(f"{num_runs} runs")


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_chart_data_and_axis_labels(shipped, name):
    charts = plots.list_charts(shipped[name].draw_figure())
    assert charts
    assert all(axes.get_xlabel() and axes.get_ylabel() and axes.has_data() for axes in charts)


def test_undecided_and_partial_verdict_reasons(shipped):
    claims = [claim for finding in shipped.values() for claim in finding.claims]
    undecided = [claim for claim in claims if claim.verdict == UNDECIDED]
    assert all(re.search(r"(minutes|hours?)\b", claim.to_decide) for claim in undecided)
    assert all(claim.figure for claim in claims if claim.verdict == PARTLY)
