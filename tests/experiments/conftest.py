import pytest

from randombody.catalog import RESULTS_DIR
from randombody.experiments import report
from randombody.experiments.jobs import Scale, fingerprint_sampler, merge_jobs


@pytest.fixture(scope="session")
def shipped():
    """The findings of the records that ship with the package, by experiment."""
    return {finding.name: finding for finding in report.load_findings(RESULTS_DIR, Scale())}


@pytest.fixture(scope="session")
def laptop_jobs():
    experiments = report.EXPERIMENTS.values()
    return merge_jobs(job for module in experiments for _, job in module.make_jobs(Scale()))


@pytest.fixture
def edit_sampler(monkeypatch):
    """A function that passes the problems returned by a task's method through `edit`."""

    def patch_sampler(task_class, method, edit):
        original = getattr(task_class, method)
        monkeypatch.setattr(task_class, method, lambda *args: edit(original(*args)))
        fingerprint_sampler.cache_clear()

    yield patch_sampler
    fingerprint_sampler.cache_clear()
