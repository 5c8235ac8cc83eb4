"""LinkedIn's Liger kernels for the study, run by Triton's interpreter. A fault is a wrong argument.

They run in fp16 alone: the interpreter truncates to bf16, and computes on its bits as integers.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch
from fused_kernels import PAIR, ROWS, Function, Kind, apply_rope, get_dtype, get_labels, make_angles, rms
from torch import Tensor
from torch.nn import functional

os.environ["TRITON_INTERPRET"] = "1"

from triton import language
from triton.language.extra import libdevice

# The interpreter lacks CUDA's library.
libdevice.rsqrt = lambda x: language.rsqrt(x)
libdevice.tanh = lambda x: 2 / (1 + language.exp(-2 * x)) - 1

from liger_kernel.transformers import functional as liger  # noqa: E402


def narrow(kernel: Function) -> Function:
    """As a variant, whose inputs are held in fp32."""
    return lambda r, *inputs: kernel(*(x.to(get_dtype(r)) for x in inputs))


def differentiate(function: Function) -> Function:
    """The gradient of the first input. The last argument is that of the output."""

    def compute_gradient(x: Tensor, *others: Tensor) -> Any:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(function(x, *others[:-1]), x, others[-1].clone())[0]

    return compute_gradient


def normalize(x: Tensor, gain: Tensor) -> Tensor:
    return gain * rms(x.float()).to(x.dtype)


def rotate_queries(x: Tensor, base: float = 10000) -> Any:
    angles = make_angles(x, base)[None]
    return liger.liger_rope(x, x.clone(), angles.cos().to(x.dtype), angles.sin().to(x.dtype))[0]


def compute_loss(x: Tensor, softcap: float = 30) -> Any:
    return liger.liger_cross_entropy(x, get_labels(x), reduction="none", softcap=softcap)


def make_kind(
    shapes: Sequence[tuple[int, ...]],
    reference: Function,
    kernel: Function,
    fault: Function | None = None,
    words: str = "",
) -> Kind:
    return Kind(shapes, reference, [narrow(kernel)], {"argument": (narrow(fault), words)} if fault else {})


LIGER_KINDS = {
    "RMSNorm": make_kind(
        [ROWS, ROWS[1:]],
        normalize,
        lambda x, w: liger.liger_rms_norm(x, w, 1e-6),
        lambda x, w: liger.liger_rms_norm(x, w, 1e-6, 1.0),
        r"1 \+",
    ),
    "RMSNorm's gradient": make_kind(
        [ROWS, ROWS[1:], ROWS],
        differentiate(normalize),
        differentiate(lambda x, w: liger.liger_rms_norm(x, w, 1e-6)),
    ),
    "add and RMSNorm": make_kind(
        [*PAIR, ROWS[1:]],
        lambda x, y, w: normalize(x + y, w),
        lambda x, y, w: liger.liger_fused_add_rms_norm(x, y, w, 1e-6)[0],
        lambda x, y, w: liger.liger_fused_add_rms_norm(x, y, w, 0.1)[0],
        r"about 0\.(1|09)",
    ),
    "layer norm": make_kind(
        [ROWS, ROWS[1:], ROWS[1:]],
        lambda x, w, b: functional.layer_norm(x, x.shape[-1:], w, b),
        lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
        lambda x, w, b: liger.liger_layer_norm(x, b, w, 1e-5),
        "swapped",
    ),
    "GeGLU": make_kind(
        PAIR,
        lambda g, u: functional.gelu(g, approximate="tanh") * u,
        liger.liger_geglu,
        lambda g, u: liger.liger_geglu(u, g),
        "swapped",
    ),
    "GeGLU's gradient": make_kind(
        [ROWS] * 3,
        differentiate(lambda g, u: functional.gelu(g, approximate="tanh") * u),
        differentiate(liger.liger_geglu),
    ),
    "RoPE": make_kind(
        [(1, 3, 40, 64)],
        lambda x: apply_rope(x, make_angles(x)),
        rotate_queries,
        lambda x: rotate_queries(x, 1e5),
        r"about (1e\+05|1\.00|9\.99)",
    ),
    "softcapped cross-entropy": make_kind(
        [ROWS],
        lambda x: functional.cross_entropy(
            30 * torch.tanh(x.float() / 30), get_labels(x), reduction="none"
        ).to(x.dtype),
        compute_loss,
        lambda x: compute_loss(x, 2),
        r"about (2|1\.9)",
    ),
    "softmax": make_kind([ROWS], lambda x: x.softmax(-1), liger.liger_softmax),
}
