"""`accelerate launch --num_machines 2`, with a network namespace for each machine."""

import os
import shutil
import signal
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from lm.runs import METRICS, Run
from tests.support import TINY_STORIES, assert_same_weights, flags, launch

pytestmark = pytest.mark.slow

IP = shutil.which("ip") or shutil.which("/usr/sbin/ip")
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved by RFC 5737; the namespaces have no other route
INTERFACE = "veth0"
TIMEOUT_SECONDS = 240
STEPS = 100


@dataclass
class Machine:
    rank: int
    namespace: str
    directory: Path

    def read_log(self):
        return (self.directory / "launcher.log").read_text("utf-8")


def run_ip(*arguments):
    subprocess.run([IP, *arguments], check=True)


@contextmanager
def create_machines(root):
    """Yield two machines that a veth pair connects, and delete their namespaces afterwards."""
    prefix = f"randombody-{uuid.uuid4().hex[:8]}"
    machines = [Machine(rank, f"{prefix}-{rank}", root / f"machine-{rank}") for rank in range(2)]
    with ExitStack() as cleanup:
        for machine in machines:
            (machine.directory / "tmp").mkdir(parents=True)
            run_ip("netns", "add", machine.namespace)
            cleanup.callback(run_ip, "netns", "delete", machine.namespace)
        main, worker = (machine.namespace for machine in machines)
        peer = ("peer", "name", INTERFACE, "netns", worker)
        run_ip("-n", main, "link", "add", "name", INTERFACE, "type", "veth", *peer)
        for machine, address in zip(machines, ADDRESSES, strict=True):
            run_ip("-n", machine.namespace, "address", "add", f"{address}/30", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                run_ip("-n", machine.namespace, "link", "set", "dev", interface, "up")
        yield machines


@pytest.fixture
def machines(tmp_path):
    if not (IP and os.geteuid() == 0):
        abort_test = pytest.fail if os.environ.get("CI") else pytest.skip
        abort_test("Network namespaces require root and iproute2's `ip`.")
    with create_machines(tmp_path) as created:
        yield created


def start_launcher(machine, arguments):
    """Start the command of docs/training.md, with one process on each machine."""
    accelerate, subcommand, *script = launch("train_lm.py", *arguments)
    command = [IP, "netns", "exec", machine.namespace, accelerate, subcommand, "--multi_gpu"]
    command += ["--num_machines", "2", "--num_processes", "2", "--machine_rank", str(machine.rank)]
    command += ["--main_process_ip", ADDRESSES[0], "--main_process_port", "29500", *script]
    environment = os.environ | {
        "RANDOMBODY_CACHE": str(machine.directory / "cache"),
        "HF_HOME": str(machine.directory / "huggingface"),
        "TMPDIR": str(machine.directory / "tmp"),
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "CUDA_VISIBLE_DEVICES": "",
        "RES_OPTIONS": "attempts:0",  # disables the DNS queries of torch's reverse lookups
    }
    with (machine.directory / "launcher.log").open("w") as log:
        return psutil.Popen(command, cwd=machine.directory, env=environment, stdout=log, stderr=log)


def kill_process_tree(launcher):
    with suppress(psutil.NoSuchProcess):
        for process in (*launcher.children(recursive=True), launcher):
            process.kill()
    launcher.wait()


@contextmanager
def start_launchers(machines, *arguments):
    """Yield each machine's launcher, and wait for all of them to exit after the block."""
    with ExitStack() as cleanup:
        launchers = [start_launcher(machine, arguments) for machine in machines]
        for launcher in launchers:
            cleanup.callback(kill_process_tree, launcher)
        yield launchers
        for launcher in launchers:
            launcher.wait(TIMEOUT_SECONDS)


def train_to_completion(machines, *arguments):
    with start_launchers(machines, *arguments) as launchers:
        for machine, launcher in zip(machines, launchers, strict=True):
            assert launcher.wait(TIMEOUT_SECONDS) == 0, machine.read_log()


def wait_for_metrics(run_directory, machines, launchers):
    path, deadline = run_directory / METRICS, time.monotonic() + TIMEOUT_SECONDS
    while not (path.exists() and path.stat().st_size):
        for machine, launcher in zip(machines, launchers, strict=True):
            assert launcher.poll() is None, machine.read_log()
            assert time.monotonic() < deadline, machine.read_log()
        time.sleep(0.01)


def test_resume_on_two_machines_matches_uninterrupted_run(machines):
    main, worker = machines
    stories = [f"Cat {index} ran up the hill and saw {index % 7} dogs. " * 9 for index in range(60)]
    for machine in machines:  # so the absolute path of --data differs between them
        (machine.directory / "stories.txt").write_text("<|endoftext|>".join(stories), "utf-8")
    arguments = flags(**TINY_STORIES | {"data": "stories.txt"}, steps=STEPS)
    resumed, expected = main.directory / "resumed", main.directory / "expected"

    with start_launchers(machines, *arguments, "--out", resumed.name) as launchers:
        wait_for_metrics(resumed, machines, launchers)
        launchers[worker.rank].send_signal(signal.SIGTERM)  # must stop the main process too
    stop_step = Run.open(resumed).record.step
    assert 0 < stop_step < STEPS
    for machine in machines:
        assert f"Stopped and saved at step {stop_step}." in machine.read_log()

    train_to_completion(machines, *arguments, "--out", resumed.name, "--resume")
    assert f"Resuming from step {stop_step}." in main.read_log()
    train_to_completion(machines, *arguments, "--out", expected.name)

    assert_same_weights(resumed, expected)
    record = Run.open(resumed).record
    assert (record.step, record.num_processes) == (STEPS, 2)
    assert record.validation == Run.open(expected).record.validation
    assert not (worker.directory / resumed.name).exists()
    assert not list(worker.directory.glob("tmp/randombody-*"))
    assert all(any((machine.directory / "cache").iterdir()) for machine in machines)
