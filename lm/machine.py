"""The CPU cores and memory that this process may use, within any container's limits."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil

from lm.errors import UserError

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
MEMORY_QUOTA = Path("/sys/fs/cgroup/memory.max")


def count_process_cores() -> int:
    """Return the usable physical cores, divided among the training processes on this machine."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # there is no quota outside a container
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, -(-quota // period))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def check_memory(what: str, needed: int, hint: str, available: int | None = None) -> None:
    """Raise `UserError` if `needed` bytes exceed `available`, by default the machine's memory."""
    if available is None:
        available = psutil.virtual_memory().total
        with suppress(OSError, ValueError):
            available = min(available, int(MEMORY_QUOTA.read_text()))
    if needed > available:
        gigabytes = f"{needed / 1e9:,.1f}" if needed < 1e15 else format_count(needed // 10**9)
        raise UserError(
            f"{what} needs at least {gigabytes} GB of memory and there are "
            f"{available / 1e9:,.1f}. {hint}"
        )


def format_count(number: int) -> str:
    """Format an integer of any size, in scientific notation beyond 15 digits."""
    digits = str(number)
    return f"{number:,}" if len(digits) <= 15 else f"{digits[0]}.{digits[1]}e{len(digits) - 1}"


def keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the system, only to page them in again.

    Call it after tokenizing, whose threads would contend for the single arena's lock.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold, m_arena_max = -1, -3, -8
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(m_trim_threshold, 2**30)
        mallopt(m_mmap_threshold, 2**28)
        mallopt(m_arena_max, 1)  # the other threads' arenas would ignore both thresholds
