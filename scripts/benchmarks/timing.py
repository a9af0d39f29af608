"""Time several workloads in interleaved rounds, each in its own process.

Interleaving spreads drift in the machine's speed evenly over the workloads. Separate processes keep
one workload's threads, allocator and memory out of another's measurements.
"""

import multiprocessing
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager

from tqdm import trange

Step = Callable[[], float]  # runs one step, and returns the units processed, such as tokens
Workload = Callable[[], AbstractContextManager[Step]]  # sets up a step, and cleans up afterwards
StepIterator = Iterator[Step]  # the return type of a workload written with @contextmanager

SECONDS_PER_ROUND = 1.5

# The state of a worker process: its workload's context, and the step to time.
_worker_context = ExitStack()
_worker_step: Step


def measure_throughput(
    workloads: Mapping[str, Workload], rounds: int
) -> dict[str, dict[str, float]]:
    """Return each workload's units per second (median, lowest, highest) and peak memory in MB."""
    throughputs: dict[str, list[float]] = {name: [] for name in workloads}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(_make_worker()) for name in workloads}
        set_ups = [workers[name].submit(_set_up_and_warm_up, workloads[name]) for name in workers]
        for set_up in set_ups:  # they run at once, since compiling for a GPU takes a minute
            set_up.result()
        for _ in trange(rounds, leave=False):
            for name, process in workers.items():
                throughputs[name].append(process.submit(_time_round).result())
        for process in workers.values():
            process.submit(_clean_up).result()
        return {
            name: {
                "median": statistics.median(throughputs[name]),
                "lowest": min(throughputs[name]),
                "highest": max(throughputs[name]),
                "peak_memory_mb": process.submit(get_peak_mb).result(),
            }
            for name, process in workers.items()
        }


@contextmanager
def occupy_one_core() -> Iterator[None]:
    """Keep one core busy with a child process, which exits even if this one is killed."""
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"
    with subprocess.Popen([sys.executable, "-c", spin]) as program:
        try:
            yield
        finally:
            program.kill()


def run_in_subprocess[T](function: Callable[..., T], *arguments: object) -> T:
    with _make_worker() as process:
        return process.submit(function, *arguments).result()


def get_peak_mb() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6


def _make_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _set_up_and_warm_up(workload: Workload) -> None:
    global _worker_step
    _worker_step = _worker_context.enter_context(workload())
    _worker_step()  # this compiles, which may take longer than a round
    _time_round()


def _clean_up() -> None:
    _worker_context.close()


def _time_round() -> float:
    """Repeat this worker's step for one round, and return its units per second."""
    start, units = time.perf_counter(), 0.0
    while (seconds := time.perf_counter() - start) < SECONDS_PER_ROUND:
        units += _worker_step()
    return units / seconds
