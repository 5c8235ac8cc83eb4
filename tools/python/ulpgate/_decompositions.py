"""Operators in terms of those of _aten.py, where PyTorch has no decomposition or a circular one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._aten import register

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "rsub": lambda x, other, alpha=1: torch.add(-x, other) if alpha == 1 else other - alpha * x,
    "mv": lambda matrix, vector: torch.mm(matrix, vector[:, None])[:, 0],
    "dot": lambda a, b: torch.mm(a[None], b[:, None])[0, 0],
    "exp2": lambda x: torch.pow(2.0, x),
    "log2": lambda x: (x.float().log() / math.log(2)).to(x.dtype),
    "erfc": lambda x: (1 - x.float().erf()).to(x.dtype),
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "sgn": torch.sign,
    "isinf": lambda x: x.abs() == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "bitwise_not": lambda x: x.logical_not() if x.dtype == torch.bool else -1 - x,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: a.bool() * b.bool(),
    "logical_or": lambda a, b: a.bool() + b.bool(),
    "bitwise_and": lambda a, b: a * b if a.dtype == torch.bool else NotImplemented,
    "bitwise_or": lambda a, b: a + b if a.dtype == torch.bool else NotImplemented,
    "any": lambda x, *args, **kwargs: x.bool().float().amax(*args, **kwargs) > 0,
    "all": lambda x, *args, **kwargs: x.bool().float().amin(*args, **kwargs) > 0,
    "scatter": lambda x, dim, index, value, **options: (
        NotImplemented if options else x.scatter(dim, index, x.new_full(index.shape, value))
    ),
    # A row that is all masked is then NaN, which is not judged: libraries give it zeros, NaN or the mean.
    "_safe_softmax": lambda x, dim, dtype=None: x.softmax(dim, dtype),
}


@register(DECOMPOSITIONS, "var")
def _variance(
    x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    squares = (x.float() - x.float().mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    return (squares / (x.numel() / squares.numel() - (1 if correction is None else correction))).to(x.dtype)


def _accumulate(x: Tensor, select: Callable[[Tensor], Tensor], values: Tensor) -> Any:
    """Adds the values to the elements of x that `select` gives. Each becomes one sum, padded with zeros."""
    max_term_count = 1 << 27
    targets = select(torch.arange(x.numel(), device=x.device).view(x.shape))
    terms = torch.cat([x.new_zeros(1), x.flatten(), values.expand(targets.shape).flatten()])
    targets, order = targets.flatten().sort(stable=True)
    columns = 1 + torch.arange(len(targets), device=x.device) - torch.searchsorted(targets, targets)
    width = 1 + int(columns.max())
    if x.numel() * width > max_term_count:
        return NotImplemented
    table = torch.zeros(x.numel(), width, dtype=torch.int64, device=x.device)
    table[:, 0] = 1 + torch.arange(x.numel(), device=x.device)
    table[targets, columns] = 1 + x.numel() + order
    return terms[table].sum(-1).view(x.shape)


DECOMPOSITIONS |= {
    "scatter_add": lambda x, dim, index, source: _accumulate(
        x, lambda offsets: offsets.gather(dim, index), source[tuple(map(slice, index.shape))]
    ),
    "index_put": lambda x, indices, values, _accumulates: _accumulate(
        x, lambda offsets: torch.ops.aten.index(offsets, indices), values
    ),
}


@register(DECOMPOSITIONS, "convolution")
def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    is_transposed: bool,
    _output_paddings: list[int],
    group_count: int,
) -> Any:
    if is_transposed:
        return NotImplemented
    rank = x.ndim - 2
    strides, paddings, dilations = (
        values * (rank // len(values)) for values in (strides, paddings, dilations)
    )
    windows = torch.nn.functional.pad(x, [size for size in reversed(paddings) for _ in range(2)])
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True), 2):
        windows = windows.unfold(axis, (weight.shape[axis] - 1) * dilation + 1, stride)[..., ::dilation]
    positions = windows.shape[2 : 2 + rank]
    # From [batch, group, channel, position..., tap...] to [group, batch and position, channel and tap].
    rows = windows.unflatten(1, (group_count, -1)).movedim(2, 2 + rank).transpose(0, 1)
    rows = rows.reshape(group_count, -1, weight[0].numel())
    filters = weight.reshape(group_count, -1, weight[0].numel()).mT
    y = rows @ filters if bias is None else torch.baddbmm(bias.view(group_count, 1, -1), rows, filters)
    return y.transpose(0, 1).reshape(len(x), *positions, -1).movedim(-1, 1).contiguous()


@register(DECOMPOSITIONS, "_grouped_mm")
def _multiply_groups(rows: Tensor, weights: Tensor, offs: Tensor | None = None, **options: Any) -> Any:
    """A mixture of experts: each run of rows has its own matrix."""
    if rows.ndim != 2 or weights.ndim != 3 or offs is None or offs[-1] != len(rows) or any(options.values()):
        return NotImplemented
    runs = rows.tensor_split(offs[:-1].tolist())
    return torch.cat([run @ weight for run, weight in zip(runs, weights, strict=True)])


@register(DECOMPOSITIONS, "slice_scatter")
def _slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    result = x.clone()
    torch.ops.aten.slice(result, dim, start, end, step).copy_(source)
    return result


@register(DECOMPOSITIONS, "_scaled_mm")
def _multiply_scaled(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    *_: Any,
    **__: Any,
) -> Any:
    if (
        scale_result is not None
        or scale_a.numel() not in (1, len(a))
        or scale_b.numel() not in (1, b.shape[1])
    ):
        return NotImplemented
    product = (a.float() @ b.float()) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)
