"""Single operators beside PyTorch, both called from Python; and exact sums beside MPFR and Arb."""

import json
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import ulpgate
from measuring import BUILD, DTYPE_NAMES, PRETRAINED, Row, time_functions
from rwkv6_port import recurrence
from torch import Tensor
from torch.nn import functional

LIMITE_SHAPES = [(1792, 1280), (1280, 1280), (3328, 1280), (1280, 3328)]
# For a CPU with the bf16 instruction.
LINEAR_TARGETS = {torch.bfloat16: 0.5, torch.float32: 2.0, torch.float64: 4.0}


def time_linear(
    work: str,
    pairs: list[tuple[Tensor, Tensor]],
    dtype: torch.dtype = torch.bfloat16,
    targets: dict[torch.dtype, float] = LINEAR_TARGETS,
) -> Iterator[Row]:
    def bind_inputs(linear: Callable[..., Any], input_dtype: torch.dtype) -> Callable[[], object]:
        cast_pairs = [(x.to(input_dtype), weight.to(input_dtype)) for x, weight in pairs]
        return lambda: sum(len(linear(x, weight)) for x, weight in cast_pairs)

    ulpgate_time, *peer_times = time_functions(
        bind_inputs(ulpgate.linear, dtype), *(bind_inputs(functional.linear, peer) for peer in targets)
    )
    gigaflop = sum(2 * x.numel() * len(weight) for x, weight in pairs) / 1e9
    for (peer, target), seconds in zip(targets.items(), peer_times, strict=True):
        yield Row(
            work,
            f"PyTorch {DTYPE_NAMES[peer]}",
            seconds / ulpgate_time,
            target,
            f"{gigaflop / ulpgate_time:.0f} against {gigaflop / seconds:.0f} GFLOP/s",
        )


def make_limite_operands() -> list[tuple[Tensor, Tensor]]:
    return [
        (torch.randn(512, depth), torch.randn(output_count, depth)) for output_count, depth in LIMITE_SHAPES
    ]


def measure_avx2_linear() -> Iterator[Row]:
    for dtype in (torch.bfloat16, torch.float16):
        work = f"{DTYPE_NAMES[dtype]} linear, 512 rows, Limite's shapes"
        yield from time_linear(work, make_limite_operands(), dtype, {torch.float32: 0.8})


def measure_linear() -> Iterator[Row]:
    yield from time_linear("bf16 linear, 512 rows, Limite's shapes", make_limite_operands())
    yield from time_linear(
        "bf16 linear, 512 x 5120 x 5120", [(torch.randn(512, 5120), torch.randn(5120, 5120))]
    )


def measure_pretrained() -> Iterator[Row]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.bfloat16)
    pairs: list[tuple[Tensor, Tensor]] = []
    for module in model.model.layers[::3].modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda layer, inputs: pairs.append((inputs[0][0], layer.weight)))
    text = (BUILD.parent / "docs" / "contract.md").read_text()
    model(AutoTokenizer.from_pretrained(PRETRAINED)(text, return_tensors="pt").input_ids[:, :512])
    yield from time_linear("bf16 linear, 512 rows, SmolLM2's weights and activations", pairs)


def measure_stages() -> Iterator[Row]:
    def bf16(*shape: int) -> Tensor:
        return torch.randn(*shape).bfloat16()

    def fp16(*shape: int) -> Tensor:
        return torch.randn(*shape).half()

    def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return cos[:, None] * x + sin[:, None] * x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)

    affine = [1 + fp16(5120) / 4, fp16(5120) / 10]
    heads = [fp16(256, 80, 64) for _ in range(3)]
    benchmarks: dict[str, tuple[Callable[..., Any], Callable[..., Any], list[Tensor]]] = {
        "RMS norm, bf16": (
            ulpgate.rms_norm,
            lambda x: functional.rms_norm(x, (1280,), eps=2**-23),
            [bf16(512, 1280)],
        ),
        "layer norm, fp16": (
            ulpgate.layer_norm,
            lambda x, *a: functional.layer_norm(x, (5120,), *a),
            [fp16(256, 5120), *affine],
        ),
        "group norm, fp32": (
            partial(ulpgate.group_norm, groups=80),
            lambda x, *a: functional.group_norm(x, 80, *a),
            [torch.randn(256, 5120), *(a.float() for a in affine)],
        ),
        "softmax, bf16": (
            ulpgate.softmax,
            lambda x: x.softmax(-1, dtype=torch.float32).bfloat16(),
            [bf16(10, 512, 512)],
        ),
        "softcap, bf16": (
            ulpgate.softcap,
            lambda x: 23 * torch.sigmoid((x.float() + 5) / 7.5),
            [10 * bf16(64, 151680)],
        ),
        "RoPE, bf16": (ulpgate.rope, rope, [bf16(512, 10, 128), bf16(512, 128), bf16(512, 128)]),
        "silu, bf16": (ulpgate.silu, functional.silu, [bf16(512, 3328)]),
        "gelu, bf16": (ulpgate.gelu, functional.gelu, [bf16(512, 3328)]),
        "sigmoid, fp16": (ulpgate.sigmoid, torch.sigmoid, [fp16(256, 5120)]),
        "squared ReLU, fp16": (ulpgate.relu2, lambda x: x.relu().square(), [fp16(256, 17920)]),
        "the recurrence, fp16": (
            ulpgate.wkv6,
            lambda *a: recurrence(a[0], a[1], a[2], a[3], a[4], torch.zeros(80, 64, 64)),
            [*heads, torch.rand(256, 80, 64), fp16(80, 64)],
        ),
    }
    for name, (kernel, peer, inputs) in benchmarks.items():
        ulpgate_time, peer_time = time_functions(partial(kernel, *inputs), partial(peer, *inputs))
        yield Row(
            f"{name}, {' x '.join(map(str, inputs[0].shape))}",
            "PyTorch",
            peer_time / ulpgate_time,
            2 if name.startswith(("RMS", "group", "softcap", "squared", "the recurrence")) else 1.5,
            f"{ulpgate_time * 1e6:.0f} against {peer_time * 1e6:.0f} µs",
        )


def run_native_benchmarks(pattern: str, seconds_each: float) -> dict[str, float]:
    """Microseconds, by name, from the Google Benchmark suite."""
    command = [
        str(BUILD / "ulpgate_bench"),
        f"--benchmark_filter={pattern}",
        f"--benchmark_min_time={seconds_each}",
        "--benchmark_format=json",
    ]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["benchmarks"]
    return {result["name"].removesuffix("/real_time"): result["real_time"] for result in results}


def measure_exact() -> Iterator[Row]:
    times = run_native_benchmarks("^exact/|^linear/.*/512x3328x1280", 1)
    per_term = times["exact/dot/reference"] * 1000 / (64 * 1280)
    for peer, target in (("arb_dot", 3), ("mpfr_dot", 30)):
        yield Row(
            "the reference's dot product, one thread",
            peer,
            times[f"exact/dot/{peer}"] / times["exact/dot/reference"],
            target,
            f"{per_term:.2f} ns a term",
        )
    yield Row(
        "bf16 linear, 512 x 1280 x 1280, one thread",
        "arb_mat_mul",
        times["exact/product/arb_mat_mul"] / times["exact/product/kernels"],
        60,
        "",
    )
    for name, time in times.items():
        if name.startswith("linear/") and "/bf16/" in name:
            path = name.split("/")[1]
            yield Row(
                f"bf16 linear, 512 x 3328 x 1280, {path} path",
                "Eigen fp32",
                times["linear/eigen/fp32/512x3328x1280"] / time,
                1 if path == "avx512-bf16" else None,
                "",
            )


def measure_retries() -> Iterator[Row]:
    times = run_native_benchmarks("/retries/", 0.03)
    by_path: dict[str, list[tuple[float, str]]] = {}
    for name, time in times.items():
        path = name.split("/")[1]
        if path != "reference":
            by_path.setdefault(path, []).append(
                (times[name.replace(f"/{path}/", "/reference/")] / time, name)
            )
    for path, ratios in by_path.items():
        yield Row(
            f"the worst of {len(ratios)} inputs that force retries, {path} path",
            "the reference",
            min(ratios)[0],
            0.5,
            min(ratios)[1],
        )
