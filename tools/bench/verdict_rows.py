"""The time to a verdict on a kernel's output, beside a float64 reference with `assert_close`."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import ulpgate
from measuring import DTYPE_NAMES, Row, time_functions
from torch import Tensor
from torch.nn import functional


def time_verdict(
    work: str,
    operator: str,
    reference: Callable[..., Any],
    inputs: list[Tensor],
    output: Tensor,
    target: float,
) -> Row:
    def compare_with_float64() -> None:
        expected = reference(*(tensor.double() for tensor in inputs))
        torch.testing.assert_close(output, expected.to(output.dtype), rtol=1e-2, atol=1e-2)

    ulpgate_time, peer_time = time_functions(
        lambda: ulpgate.assert_conforms(operator, output, *inputs), compare_with_float64, rounds=5
    )
    note = f"{ulpgate_time:.2f} against {peer_time:.2f} s"
    return Row(work, "float64 and assert_close", peer_time / ulpgate_time, target, note)


def attend(*inputs: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(*inputs, is_causal=True)


def measure_verdicts(linear_target: float) -> Iterator[Row]:
    for dtype in (torch.bfloat16, torch.float16):
        x, weight = torch.randn(2048, 4096).to(dtype), (torch.randn(4096, 4096) / 64).to(dtype)
        output = functional.linear(x.float(), weight.float()).to(dtype)
        work = f"verdict on a {DTYPE_NAMES[dtype]} linear map, 2,048 x 4,096 x 4,096"
        yield time_verdict(work, "linear", functional.linear, [x, weight], output, linear_target)
    inputs = [torch.randn(1, 8, 4096, 128).bfloat16() for _ in range(3)]
    yield time_verdict(
        "verdict on bf16 attention, 8 heads x 4,096 x 128", "attention", attend, inputs, attend(*inputs), 1
    )
