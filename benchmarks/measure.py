"""Clocks, percentiles and memory."""

import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

# "rate" a second, client "cpu" seconds for each, "p50" and "p99" seconds, or "bytes".
Figures = dict[str, float]


@dataclass(frozen=True)
class Job:
    """One side's run, in a process of its own."""

    side: str
    dsn: str
    seconds: float
    rows: int  # For works that are measured over a fixed amount.


@contextmanager
def timing(figures: Figures) -> Iterator[None]:
    """Turn `figures["count"]`, which the block sets, into a rate and a cost."""
    started, cpu = time.perf_counter(), time.process_time()
    yield
    count = figures.pop("count")
    figures["rate"] = count / (time.perf_counter() - started)
    figures["cpu"] = (time.process_time() - cpu) / count


def percentiles(durations: list[float]) -> Figures:
    durations.sort()
    return {f"p{p}": durations[len(durations) * p // 100] for p in (50, 99)}


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
