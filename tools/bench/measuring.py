"""How the benchmarks time things, and what they report."""

import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "float64"}
BUILD = Path(__file__).resolve().parents[2] / "build"
SPINNING_SECONDS = 0.02  # OpenMP's idle threads hold a core for about 10 ms after PyTorch's turn
PEER_TIMEOUT_SECONDS = 30


@dataclass
class Row:
    work: str
    peer: str
    ratio: float
    """The peer's time over ours."""
    target: float | None
    note: str
    is_lower_bound: bool = False
    """The peer was stopped at its timeout."""


def measure_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_until_timeout(work: Callable[[], object]) -> float:
    """The seconds that Python code takes, or PEER_TIMEOUT_SECONDS if it is stopped then."""

    def stop(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(PEER_TIMEOUT_SECONDS)
    try:
        return measure_seconds(work)
    except TimeoutError:
        return PEER_TIMEOUT_SECONDS
    finally:
        signal.alarm(0)


def time_interleaved(*contenders: Callable[[], float], rounds: int) -> list[float]:
    """The median of the seconds that each reports. They alternate, so that all meet the same machine."""

    def run_after_pause(contender: Callable[[], float]) -> float:
        time.sleep(SPINNING_SECONDS)
        return contender()

    times: list[list[float]] = []
    while len(times) < rounds and sum(map(max, times)) < PEER_TIMEOUT_SECONDS:
        times.append([run_after_pause(contender) for contender in contenders])
    return [statistics.median(samples) for samples in zip(*times, strict=True)]


def time_functions(*works: Callable[[], object], rounds: int = 9) -> list[float]:
    """The median seconds of one call of each, once it is warm."""

    def make_timer(work: Callable[[], object]) -> Callable[[], float]:
        seconds = measure_seconds(work)
        calls = max(1, round(0.03 / measure_seconds(work))) if seconds < 1 else 1
        return lambda: sum(measure_seconds(work) for _ in range(calls)) / calls

    return time_interleaved(*map(make_timer, works), rounds=rounds)
