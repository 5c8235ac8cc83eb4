"""Gates a fused add and RMSNorm with pytest: pytest examples/fused_kernel_test.py --junitxml kernels.xml

The kernel has the signature of its reference: it takes the same tensors, and returns the same tuple.
A Triton or CUDA kernel is passed as its Python launcher.
"""

from functools import partial

import pytest
import torch
import ulpgate
from torch import Tensor

pytestmark = pytest.mark.torch


def add_and_normalize(x: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """The reference. Its dtypes say where a kernel may round."""
    total = x + residual
    wide = total.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * gain, total


def run_fused_kernel(x: Tensor, residual: Tensor, gain: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Keeps the sum in fp32, and adds its squares block by block."""
    total = x.float() + residual.float()
    squares = torch.stack([block.square().sum(-1, keepdim=True) for block in total.split(128, -1)]).sum(0)
    return (total * torch.rsqrt(squares / x.shape[-1] + eps) * gain.float()).to(x.dtype), total.to(x.dtype)


def make_examples() -> list[Tensor]:
    torch.manual_seed(0)
    return [torch.randn(shape).bfloat16() for shape in ((16, 1000), (16, 1000), (1000,))]


def test_the_kernel_conforms() -> None:
    ulpgate.check_kernel(add_and_normalize, run_fused_kernel, *make_examples())


def test_another_epsilon_is_found() -> None:
    """On the examples' own values no tolerance would notice it."""
    with pytest.raises(ulpgate.ConformanceError, match=r"about 1e-05, not 1e-06"):
        ulpgate.check_kernel(add_and_normalize, partial(run_fused_kernel, eps=1e-5), *make_examples())
