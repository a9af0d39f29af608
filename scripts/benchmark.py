"""Time training and generation on an idle machine, against transformers' GPT-2 and llama.cpp."""

import json
import os
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from benchmarks import gpu, llama_cpp, workloads
from benchmarks.evaluation import set_up_evaluation
from benchmarks.random_text import write_stories
from benchmarks.timing import Workload, measure_throughput, occupy_one_core, run_in_subprocess

from app.arguments import parse_script_arguments
from app.cli import exit_on_error
from lm.errors import UserError, require_range
from lm.training.options import MAX_STEPS, Precision, StoryOptions
from synthetic.options import TaskOptions

GENERATION_BATCH_SIZE = 16
STEPS_PER_CALL = 10  # spread over the schedule, because late steps can cost more

Results = dict[str, Any]


@dataclass(kw_only=True)
class BenchmarkOptions:
    data: Annotated[str | None, "text to train on (default: random words)"] = None
    rounds: Annotated[int, "timing rounds for each workload"] = 6
    precision: Annotated[Precision | None, "default: bf16 if the hardware supports it"] = None
    only: Annotated[
        Literal["training", "generating", "busy", "quality", "gpu"] | None,
        "run only this part; quality and gpu run only when named",
    ] = None
    width: Annotated[int, "with --only gpu, the width of every model"] = 1024
    batch_size: Annotated[int, "with --only gpu, their batch size"] = 64
    figure: Annotated[Path | None, "with --only quality, also draw the result in this PNG"] = None
    json: Annotated[bool, "print the result as one JSON object"] = False


class Setup(NamedTuple):
    """The settings that all parts of the benchmark share."""

    data: str
    is_real_text: bool
    scratch: Path
    rounds: int
    threads: int
    precision: Precision

    @property
    def baseline_precisions(self) -> dict[str, bool]:
        """Return the precisions in which to time the baseline, as {name: use_bf16}.

        Without hardware support, bf16 would make the baseline ten times slower than it need be.
        """
        return {"bf16": True, "fp32": False} if self.precision == "bf16" else {"fp32": False}


def time_training(setup: Setup) -> tuple[Results, Results]:
    """Return the training throughputs, and our speed relative to each baseline."""
    threads, bf16 = setup.threads, setup.precision == "bf16"
    paper = workloads.make_gpt2_options(setup.data, precision=setup.precision)
    default = StoryOptions(
        data=setup.data, max_documents=workloads.DOCUMENTS, precision="fp32", steps=MAX_STEPS
    )  # without steps, the default ten minutes would choose another width
    timed: dict[str, Workload] = {
        "matmul": partial(workloads.matrix_product, threads, bf16),
        "train": partial(workloads.set_up_training, paper),
        **{
            f"train_transformers_{name}": partial(
                workloads.set_up_hf_training, threads, use_bf16, "random"
            )
            for name, use_bf16 in setup.baseline_precisions.items()
        },
        "train_default": partial(workloads.set_up_training, default, STEPS_PER_CALL),
        "train_full": partial(workloads.set_up_training, replace(paper, body="trained")),
        "train_full_transformers": partial(workloads.set_up_hf_training, threads, bf16, "trained"),
    }
    if setup.is_real_text:  # generated words have too few names to swap
        timed["feed"] = partial(workloads.set_up_feeding, setup.data)
    measured = measure_throughput(timed, setup.rounds)
    versus = partial(get_speedup, measured)
    return measured, {
        "train_vs_transformers_bf16": versus("train", "train_transformers_bf16"),
        "train_vs_transformers_fp32": versus("train", "train_transformers_fp32"),
        "train_default_vs_transformers": versus("train_default", "train_transformers_fp32"),
        "train_full_vs_transformers": versus("train_full", "train_full_transformers"),
        "feed_tokens_per_second": measured.get("feed", {}).get("median"),
        "train_share_of_matmul_peak": versus("train", "matmul", workloads.FLOPS_PER_TOKEN / 1e9),
    }


def time_generation(setup: Setup) -> tuple[Results, Results]:
    """Return the generation throughputs, and our speed relative to each baseline."""
    threads, run = setup.threads, setup.scratch / "run"
    baselines: dict[str, Workload] = {
        f"generate_transformers_{name}": partial(workloads.set_up_hf_generation, threads, use_bf16)
        for name, use_bf16 in setup.baseline_precisions.items()
    }
    timed: dict[str, Workload] = {
        "generate": partial(workloads.set_up_generation, run, threads),
        "generate_batch": partial(workloads.set_up_generation, run, threads, GENERATION_BATCH_SIZE),
        "generate_shipped_random": partial(workloads.set_up_generation, "stories-random", threads),
        "generate_shipped_trained": partial(
            workloads.set_up_generation, "stories-trained", threads
        ),
    } | baselines
    if llama_cpp.is_installed():
        timed["generate_llama_cpp"] = partial(llama_cpp.generation, setup.scratch, threads)
    measured = measure_throughput(timed, setup.rounds)
    best_baseline = max(baselines, key=lambda name: measured[name]["median"])
    return measured, {
        "generate_vs_transformers": get_speedup(measured, "generate", best_baseline),
        "generate_vs_llama_cpp": get_speedup(measured, "generate", "generate_llama_cpp"),
        "generate_batch_vs_single": get_speedup(measured, "generate_batch", "generate"),
    }


def time_with_busy_core(setup: Setup) -> tuple[Results, Results]:
    """Return the throughputs with one core busy, and the slowdown relative to a single thread."""
    runs: dict[str, StoryOptions | TaskOptions] = {
        "addition": TaskOptions(task="addition"),
        "small_stories": StoryOptions(
            data=setup.data, max_documents=workloads.DOCUMENTS, width=64, batch_size=8
        ),
    }
    timed: dict[str, Workload] = {}
    for suffix, threads in (("", setup.threads), ("_one_thread", 1)):
        for name, run in runs.items():
            options = replace(run, threads=threads, precision=setup.precision)
            timed[f"busy_{name}{suffix}"] = partial(
                workloads.set_up_training, options, STEPS_PER_CALL
            )
        timed[f"busy_generate{suffix}"] = partial(
            workloads.set_up_generation, setup.scratch / "run", threads
        )
        timed[f"busy_evaluate{suffix}"] = partial(set_up_evaluation, "stories-trained", threads)
    with occupy_one_core():
        measured = measure_throughput(dict(sorted(timed.items())), setup.rounds)
    return measured, {
        f"busy_{name}_slowdown": get_speedup(measured, f"busy_{name}_one_thread", f"busy_{name}")
        for name in (*runs, "generate", "evaluate")
    }


def get_speedup(measured: Results, ours: str, theirs: str, factor: float = 1) -> float | None:
    """Return the ratio of two median throughputs, or None if `theirs` was not measured."""
    if theirs not in measured:
        return None
    return factor * float(measured[ours]["median"] / measured[theirs]["median"])


def compare_with_baselines(options: BenchmarkOptions, scratch: Path) -> Results:
    require_range("--rounds", options.rounds, 1)
    llama_cpp.is_installed()  # fails early if llama.cpp is present but gguf is not
    libraries = get_versions()
    data = options.data or str(write_stories(scratch / "stories.txt", workloads.DOCUMENTS))
    machine = run_in_subprocess(workloads.set_up, data, scratch / "run", options.precision)
    setup = Setup(
        data, bool(options.data), scratch, options.rounds, machine["threads"], machine["precision"]
    )
    report: Results = machine | libraries | {"sides": {}}
    parts = {"training": time_training, "generating": time_generation, "busy": time_with_busy_core}
    for name, time_part in parts.items():
        if options.only in (None, name):
            measured, ratios = time_part(setup)
            report["sides"] |= measured
            report |= ratios
    return report


def compare_on_gpu(options: BenchmarkOptions, scratch: Path) -> Results:
    """Compare the faster compile mode of each of our recipes with the baseline's faster one."""
    data = options.data or str(write_stories(scratch / "stories.txt", workloads.DOCUMENTS))
    device = run_in_subprocess(gpu.describe_gpu)
    timed = gpu.make_workloads(data, options.width, options.batch_size)
    measured = measure_throughput(timed, options.rounds)
    paper, default, baseline = (
        max(measured[name + suffix]["median"] for suffix in gpu.COMPILE_MODES)
        for name in ("gpu_paper", "gpu_default", "gpu_transformers")
    )
    return {
        "hardware": device,
        **get_versions(),
        "sides": measured,
        "gpu_paper_vs_transformers": paper / baseline,
        "gpu_default_vs_transformers": default / baseline,
    }


def compare_quality(options: BenchmarkOptions) -> Results:
    if not options.data:
        raise UserError("--only quality needs real text to learn. Give it with --data.")
    libraries = get_versions()
    from benchmarks import quality  # it imports torch, which the other parts' workers must not

    report: Results = quality.measure(options.data, options.precision) | libraries
    if options.figure:
        quality.draw(report["quality_runs"], options.figure)
    return report


def get_versions() -> dict[str, str]:
    try:
        return {name: version(name) for name in ("torch", "transformers")}
    except PackageNotFoundError as error:
        raise UserError("The baseline needs transformers. Run: pip install transformers") from error


def check_figure_path(options: BenchmarkOptions) -> None:
    """Refuse a figure that could not be written, before the minutes of training."""
    if options.figure and options.only != "quality":
        raise UserError("--figure is for --only quality.")
    if options.figure and not (options.figure.suffix == ".png" and options.figure.parent.is_dir()):
        raise UserError(f"--figure must be a .png in an existing directory, not {options.figure}.")


def print_table(report: dict[str, Any]) -> None:
    for model, runs in report.pop("quality_runs", {}).items():
        for run in runs:
            print(f"{model:32}" + ", ".join(f"{name} {value:.4g}" for name, value in run.items()))
    if measured := report.pop("sides", None):
        headings = "".join(f"{name:>11}" for name in ("median", "lowest", "highest", "MB"))
        print(f"{'tokens/s (matmul: GFLOP/s)':32}{headings}")
        for name, stats in measured.items():
            print(f"{name:32}" + "".join(f"{value:11,.0f}" for value in stats.values()))
        print()
    for name, value in report.items():
        print(f"{name:32}{f'{value:,.2f}' if isinstance(value, float) else value}")


def main() -> None:
    options = parse_script_arguments(BenchmarkOptions, __doc__)
    check_figure_path(options)
    if options.only != "gpu" and (options.width, options.batch_size) != (
        BenchmarkOptions.width,
        BenchmarkOptions.batch_size,
    ):
        raise UserError("--width and --batch-size are for --only gpu.")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["RANDOMBODY_CACHE"] = directory
        if options.only != "gpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if options.only == "gpu":
            report = compare_on_gpu(options, Path(directory))
        elif options.only == "quality":
            report = compare_quality(options)
        else:
            report = compare_with_baselines(options, Path(directory))
    if options.json:
        print(json.dumps(report))
    else:
        print_table(report)


if __name__ == "__main__":
    with exit_on_error():
        main()
