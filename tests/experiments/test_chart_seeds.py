"""The seed counts in the charts' captions, against the data that the charts plot."""

import random
from dataclasses import replace

import pytest

from randombody.experiments import plots, report
from randombody.experiments.chart_seeds import count_chart_seeds, describe_chart_seeds
from randombody.experiments.records import Results


def perturb_numbers(value, rng):
    """Replace every number with a small random one, which changes any median, mean or ratio."""
    if isinstance(value, dict):
        return {key: perturb_numbers(item, rng) for key, item in value.items()}
    if isinstance(value, list):
        return [perturb_numbers(item, rng) for item in value]
    return rng.uniform(0.001, 0.002) if isinstance(value, int | float) else value


def list_plotted_values(finding):
    return [
        [
            *(list(line.get_ydata()) for line in axes.lines),
            *(bar.get_height() for bar in axes.patches),
            *(image.get_array().tolist() for image in axes.images),
            *(points.get_offsets().tolist() for points in axes.collections),
        ]
        for axes in plots.list_charts(finding.draw_figure())
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", report.EXPERIMENTS)
def test_multi_seed_caption_matches_plotted_data(shipped, name):
    """A chart has several seeds exactly if it changes with the runs after each setting's first."""
    finding, first_seeds, perturbed = shipped[name], {}, Results()
    rng = random.Random(0)
    for key, run in finding.results.items():
        seeds = run.seed, run.settings.get("body_seed")
        perturbed[key] = run
        if first_seeds.setdefault(key[:-1], seeds) != seeds:
            validation, studies = perturb_numbers([run.validation, run.studies], rng)
            perturbed[key] = replace(run, validation=validation, studies=studies)
    if perturbed == finding.results:
        assert count_chart_seeds(finding, 0) == {1}
        return
    before, after = map(list_plotted_values, (finding, replace(finding, results=perturbed)))
    expected = [old != new for old, new in zip(before, after, strict=True)]
    assert [max(count_chart_seeds(finding, index)) > 1 for index in range(len(before))] == expected


def test_caption_follows_records(shipped):
    finding = shipped["memorization"]
    assert describe_chart_seeds(finding, 0) == "3 seeds"
    del (results := Results(finding.results))["trained", 2]
    assert describe_chart_seeds(replace(finding, results=results), 0).startswith("2 to 3 seeds")
