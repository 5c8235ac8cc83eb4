"""The correctly rounded operators: each returns its exact result, rounded once to nearest even.

A result has the first input's kind, device and dtype, unless `out_dtype` says otherwise. If that input
is on an NVIDIA GPU, the GPU computes it.
"""

from typing import Any

from . import _core
from ._calls import make_native_inputs, make_native_options
from ._cuda import get_device_index, run_on_device
from ._tensors import RawTensor, Tensor, to_kind_of


def _run(name: str, *tensors: Tensor, **options: Any) -> Tensor:
    native_options = make_native_options(name, options)
    if (index := get_device_index(tensors[0])) is not None:
        return run_on_device(name, tensors, native_options, index)
    result = _core.run(name, make_native_inputs(name, tensors), native_options)
    return to_kind_of(tensors[0], RawTensor(*result))


def linear(x: Tensor, weight: Tensor, bias: Tensor = None, *, out_dtype: Any = None) -> Tensor:
    """x @ weight.T + bias, for x [..., K] and weight [N, K], or a batch of weights [..., N, K]."""
    return _run("linear", x, weight, bias, out_dtype=out_dtype)


def rms_norm(x: Tensor, weight: Tensor = None, *, eps: float = 2.0**-23) -> Tensor:
    """x / sqrt(mean(x²) + eps) · weight, over the last axis."""
    return _run("rms_norm", x, weight, eps=eps)


def layer_norm(x: Tensor, weight: Tensor = None, bias: Tensor = None, *, eps: float = 1e-5) -> Tensor:
    """(x - mean) / sqrt(variance + eps) · weight + bias, over the last axis."""
    return _run("layer_norm", x, weight, bias, eps=eps)


def group_norm(
    x: Tensor, weight: Tensor = None, bias: Tensor = None, *, groups: int, eps: float = 1e-5
) -> Tensor:
    """The same over each of `groups` runs of channels, for x [N, C, ...]."""
    return _run("group_norm", x, weight, bias, groups=groups, eps=eps)


def softmax(x: Tensor) -> Tensor:
    """Over the last axis, rounded to fp32 and then to x's dtype. -inf is a mask."""
    return _run("softmax", x)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    causal: bool = True,
    softcap: float | None = None,
) -> Tensor:
    """Attention on [..., heads, T, D], with the roundings of an unfused implementation.

    k and v may have fewer heads, and v another head size. If it is causal, the queries are the last
    positions, and position t sees the keys from t - window to t. A mask applies as well: it is boolean
    (true attends), or is added to the scores. The scale is 1 / sqrt(D) unless given.
    """
    return _run("attention", q, k, v, mask, scale=scale, window=window, causal=causal, softcap=softcap)


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = True) -> Tensor:
    """cos[j]·x[j] + sin[j]·x[pair of j], each product rounded, for x [T, heads, D] and tables [T, D].

    Adjacent channels pair if `interleaved`, and otherwise the halves. The sine carries each channel's sign.
    """
    return _run("rope", x, cos, sin, interleaved=interleaved)


def sigmoid(x: Tensor) -> Tensor:
    return _run("sigmoid", x)


def silu(x: Tensor) -> Tensor:
    return _run("silu", x)


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """The erf form, or with approximate="tanh" the tanh approximation."""
    return _run("gelu", x, approximate=approximate)


def tanh(x: Tensor) -> Tensor:
    return _run("tanh", x)


def relu2(x: Tensor) -> Tensor:
    """max(x, 0)²."""
    return _run("relu2", x)


def softcap(x: Tensor, *, a: float = 23, b: float = 5, c: float = 7.5, kind: str = "sigmoid") -> Tensor:
    """a · sigmoid((x + b) / c), or with kind="tanh" a · tanh(x / a). Each step is rounded to fp32."""
    return _run("softcap", x, a=a, b=b, c=c, kind=kind)


def wkv6(r: Tensor, k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor, state: Tensor = None) -> Tensor:
    """RWKV-6's recurrence, for [T, heads, S] and a bonus [heads, S]. The result is fp32.

    `decay` is the factor itself, between 0 and 1, not its logarithm. The initial state is
    [heads, key channel, value channel], or zero.
    """
    return _run("wkv6", r, k, v, decay, bonus, state)
