"""`randombody reproduce`: estimate the time, run the missing jobs, and write the results."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from lm.bodies.huggingface import import_transformers
from lm.errors import UserError, prefix_errors
from lm.machine import count_process_cores
from lm.training import hardware
from randombody.catalog import RESULTS_DIR
from randombody.experiments import pages, records, report
from randombody.experiments.jobs import Job, Scale, merge_jobs
from randombody.experiments.report import EXPERIMENTS
from randombody.experiments.runner import run_jobs, stop_on_sigterm

FLOPS_PER_SECOND = {"laptop": 2e11, "paper": 20e12}


class Reproduction:
    """The named experiments (all of them if none is named), run into one output directory."""

    def __init__(
        self, names: Sequence[str], scale: Scale, directory: Path, workers: int | None
    ) -> None:
        if unknown := set(names) - set(EXPERIMENTS):
            raise UserError(
                f"No experiment {min(unknown)!r}. Choose from {', '.join(EXPERIMENTS)}."
            )
        self.scale, self.directory = scale, directory
        cores = count_process_cores()
        # Small runs go faster on one core each than one at a time on all cores.
        self.workers = workers or (1 if hardware.has_gpu() or scale.name == "paper" else cores)
        self.threads = max(1, cores // self.workers)
        self.jobs_by_experiment = {
            name: merge_jobs(job for _, job in EXPERIMENTS[name].make_jobs(scale))
            for name in names or EXPERIMENTS
        }
        self.jobs = merge_jobs(job for jobs in self.jobs_by_experiment.values() for job in jobs)

    def format_time_estimates(self) -> str:
        """Return a line for each experiment, with its remaining runs and their estimated time."""
        lines = [
            self._format_estimate(name, jobs, EXPERIMENTS[name].TITLE)
            for name, jobs in self.jobs_by_experiment.items()
        ]
        assumption = self.scale.pick(
            f"{self.workers} at once on cores like ours; allow three times as long without bf16",
            "rough, for a GPU that sustains 20 TFLOP/s",
        )
        return "\n".join([*lines, self._format_estimate("together", self.jobs, assumption)])

    @stop_on_sigterm()
    def run(self) -> Path:
        """Run the remaining jobs, write the charts and pages, and return the overview's path."""
        self._check_story_data()
        if self._list_pending(self.jobs_by_experiment.get("architectures", [])):
            with prefix_errors("The experiment `architectures` cannot run, so name the others."):
                import_transformers()
        self.directory.mkdir(parents=True, exist_ok=True)
        errors = run_jobs(self._list_pending(self.jobs), self.directory, self.workers, self.threads)
        if findings := report.load_findings(self.directory, self.scale, check_samplers=True):
            report.save_figures(findings, self.directory)
            pages.write_pages(pages.render_pages(findings, results_dir="."), self.directory)
        if errors:
            raise UserError(f"{len(errors)} runs failed, and the rest are kept. {errors[0]}")
        return self.directory / pages.OVERVIEW_PAGE

    def _list_pending(self, jobs: Iterable[Job]) -> list[Job]:
        return [job for job in jobs if not records.is_done(self.directory, job)]

    def _check_story_data(self) -> None:
        """Refuse to mix story runs on different data in one directory."""
        story_jobs = [job for job in self.jobs if job.options.kind == "stories"]
        if not story_jobs:
            return
        source = records.identify_data(self.scale.data)
        for job in story_jobs:
            previous = records.read_record(self.directory, job)
            if previous and previous.data["source"] != source:
                raise UserError(
                    f"{self.directory} holds story runs on other data ({previous.data['origin']}). "
                    "Give the same --data, or another --out."
                )

    def _format_estimate(self, name: str, jobs: list[Job], note: str) -> str:
        pending = self._list_pending(jobs)
        minutes = sum(map(self._estimate_seconds, pending)) / 60 / self.workers
        duration = f"{minutes:.0f} min" if minutes < 180 else f"{minutes / 60:,.0f} hours"
        return f"{name:14}{len(pending):4} runs to go {duration:>12}   {note}"

    def _estimate_seconds(self, job: Job) -> float:
        if self.scale.name == "laptop" and (shipped := records.read_record(RESULTS_DIR, job)):
            return shipped.seconds
        config = job.config
        model = config.model
        num_parameters = model.width * (12 * model.layers * model.width + model.vocab_size)
        num_tokens = model.context * config.batch_size * config.steps
        return 6 * num_parameters * num_tokens / FLOPS_PER_SECOND[self.scale.name]
