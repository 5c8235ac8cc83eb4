"""The CUDA back end beside cuBLAS, PyTorch and the CPU back end."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import ulpgate
from limite_port import Limite
from measuring import Row, measure_seconds, time_interleaved
from model_rows import DECODED, ModelBenchmark, make_checkpoint
from torch.nn import functional

# Output and input widths of Limite's MLP and head, and of Mobius's channel mixing.
DECODING_SHAPES = [(3328, 1280), (151680, 1280), (17920, 5120), (5120, 17920)]


def time_on_gpu(*works: Callable[[], object]) -> list[float]:
    """The seconds of one call of each, with the host's share, from a queue of calls."""
    call_count = 20

    def run_queue(work: Callable[[], object]) -> None:
        for _ in range(call_count):
            work()
        torch.cuda.synchronize()

    timers = [partial(measure_seconds, partial(run_queue, work)) for work in works]
    for timer in timers:
        timer()
    return [seconds / call_count for seconds in time_interleaved(*timers, rounds=9)]


def measure_linear(row_count: int, shape: tuple[int, int], targets: dict[str, float]) -> Iterator[Row]:
    x = torch.randn(row_count, shape[1], device="cuda").bfloat16()
    weight = (torch.randn(shape, device="cuda") / shape[1] ** 0.5).bfloat16()
    peers = [
        partial(functional.linear, x.to(getattr(torch, name)), weight.to(getattr(torch, name)))
        for name in targets
    ]
    seconds, *peer_times = time_on_gpu(partial(ulpgate.linear, x, weight), *peers)
    for (name, target), peer_seconds in zip(targets.items(), peer_times, strict=True):
        work = f"bf16 linear, {row_count} x {shape[0]} x {shape[1]}, {torch.cuda.get_device_name()}"
        note = f"{seconds * 1e6:.0f} against {peer_seconds * 1e6:.0f} µs"
        yield Row(work, f"cuBLAS {name}", peer_seconds / seconds, target, note)


def measure_cuda(directory: Path, threads: int) -> Iterator[Row]:
    for shape in DECODING_SHAPES:
        yield from measure_linear(1, shape, {"bfloat16": 0.8})
    yield from measure_linear(4096, (4096, 4096), {"bfloat16": 0.2, "float64": 2})

    path = make_checkpoint(directory, "limite-1b")
    port = Limite(path, device="cuda")

    def run_port(tokens: torch.Tensor) -> None:
        port(tokens.cuda())
        torch.cuda.synchronize()

    def time_port_step() -> float:
        port.reset()
        run_port(on_gpu.tokens[:512])
        steps = on_gpu.tokens[512 : 512 + DECODED, None]
        return statistics.median(measure_seconds(partial(run_port, token)) for token in steps)

    on_gpu, on_cpu = ModelBenchmark(path, port, "cuda"), ModelBenchmark(path, port)
    seconds, peer_seconds = time_interleaved(partial(on_gpu.time_ulpgate_step, 512), time_port_step, rounds=5)
    note = f"{1 / seconds:.0f} against {1 / peer_seconds:.0f} tokens/s"
    yield Row(
        "Limite 1B, decoding after 512 tokens, GPU", "PyTorch eager bf16", peer_seconds / seconds, 2, note
    )
    seconds, peer_seconds = time_interleaved(
        *(partial(model.time_ulpgate_prompt, 512) for model in (on_gpu, on_cpu)), rounds=5
    )
    note = f"{512 / seconds:.0f} against {512 / peer_seconds:.0f} tokens/s"
    yield Row(
        "Limite 1B, 512-token prompt, GPU", f"ulpgate on {threads} cores", peer_seconds / seconds, 10, note
    )
