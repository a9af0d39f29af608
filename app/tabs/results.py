"""The Results tab: the papers' claims beside the recorded results that ship with the package."""

from app.panel import Panel, Slots, View, get_choice
from app.registry import Registry
from app.render import render
from randombody import experiments
from randombody.catalog import RESULTS_DIR

OVERVIEW = ""  # the menu's first choice


def build(_models: Registry) -> None:
    findings = {finding.name: finding for finding in experiments.load_findings(RESULTS_DIR)}
    if not findings:
        return
    groups = experiments.group_by_paper(findings.values())
    headline = experiments.get_headline_scores(findings)
    overview = render(
        "findings",
        groups=groups,
        headline=headline,
        headline_seeds=experiments.describe_headline_seeds(findings) if headline else {},
        format_verdicts=experiments.format_verdicts,
    )

    def show_finding(name: str) -> Slots:
        if name == OVERVIEW:
            return {"finding": overview}
        finding = get_choice(findings, name)
        rows = []
        for svgs, claims in finding.group_claims_by_chart(RESULTS_DIR):
            indices = claims[0].charts or range(len(svgs))
            captions = [experiments.describe_chart_seeds(finding, index) for index in indices]
            rows.append((zip(svgs, captions, strict=True), claims))
        return {"finding": render("finding", finding=finding, rows=rows)}

    Panel("results", show=View(show_finding, ("experiment",))).add_to_page("results", groups=groups)
