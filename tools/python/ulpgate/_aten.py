"""PyTorch's operators as expressions. Each rounds once, as on a GPU."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _core
from ._dtypes import UnsupportedOperatorError, get_formula_dtype, get_value_set, is_fp8
from ._views import Expr, permute

if TYPE_CHECKING:
    from ._capture import Capture

TRANSLATIONS: dict[str, Callable[..., Any]] = {}
"""Each takes the capture, the first result and the operator's arguments. It returns an expression for each
result, or a name for one that cannot be followed."""

MOVEMENTS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(
        ("index", "index_select", "gather", "embedding", "take", "flip", "roll", "repeat", "index_copy"),
        lambda *_, **__: False,
    ),
    "index_put": lambda _x, _indices, _values, accumulate=False: accumulate,
    "scatter": lambda _x, _dim, _index, source, **options: not isinstance(source, Tensor) or bool(options),
}
"""Operators that only move elements, each with the test for arguments on which it does more."""


def register(table: dict[str, Callable[..., Any]], *names: str) -> Callable[[Any], Any]:
    def add(function: Any) -> Any:
        table.update(dict.fromkeys(names, function))
        return function

    return add


def _apply(name: str, dtype: torch.dtype, *operands: Expr) -> Expr:
    return _core.Expr.apply(name, get_formula_dtype(dtype), list(operands))


def _negate(x: Expr) -> Expr:
    return _core.Expr.apply("negate", x.dtype, [x])


def _read_wide(capture: "Capture", value: Any, dtype: torch.dtype) -> Expr:
    """A scalar factor keeps its fp32 value."""
    is_scalar = not isinstance(value, Tensor) or (value.ndim == 0 and value.is_floating_point())
    return capture.read_as(value, torch.float32 if is_scalar else dtype)


def _read_exact(capture: "Capture", value: Any, dtype: torch.dtype) -> Expr:
    """A scalar is rounded to the dtype before it is compared or stored."""
    if isinstance(value, Tensor) or not dtype.is_floating_point:
        return capture.read_as(value, dtype)
    return capture.read_as(torch.tensor(value, dtype=torch.float64).to(dtype).item(), dtype)


def _make_function(name: str) -> Callable[..., Expr]:
    return lambda capture, result, x: _apply(name, result.dtype, capture.read_as(x, result.dtype))


for _name in (
    "exp",
    "expm1",
    "log",
    "log1p",
    "sqrt",
    "rsqrt",
    "sigmoid",
    "silu",
    "tanh",
    "erf",
    "sin",
    "cos",
    "floor",
):
    TRANSLATIONS[_name] = _make_function(_name)
TRANSLATIONS |= {"neg": _make_function("negate"), "round": _make_function("rint")}


@register(TRANSLATIONS, "gelu")
def _gelu(capture: "Capture", result: Tensor, x: Tensor, approximate: str = "none") -> Expr:
    return _apply("gelu_tanh" if approximate == "tanh" else "gelu", result.dtype, capture.read(x))


def _make_sum(name: str) -> Callable[..., Expr]:
    def translate(capture: "Capture", result: Tensor, a: Any, b: Any, alpha: float = 1) -> Expr:
        if result.dtype == torch.bool:
            return capture.read(a).select(capture.read(a), capture.read(b))
        right = capture.read_as(b, result.dtype)
        if alpha != 1:
            right = _apply("multiply", torch.float32, right, capture.make_constant(alpha))
        return _apply(name, result.dtype, capture.read_as(a, result.dtype), right)

    return translate


TRANSLATIONS |= {"add": _make_sum("add"), "sub": _make_sum("subtract")}


@register(TRANSLATIONS, "mul")
def _multiply(capture: "Capture", result: Tensor, a: Any, b: Any) -> Expr:
    if result.dtype == torch.bool:
        return capture.read(a).select(capture.read(b), capture.read(a))
    return _apply("multiply", result.dtype, *(_read_wide(capture, x, result.dtype) for x in (a, b)))


@register(TRANSLATIONS, "div")
def _divide(capture: "Capture", result: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor" and not result.is_floating_point():
        quotient = _apply("divide", result.dtype, *(capture.read_as(x, result.dtype) for x in (a, b)))
        return _apply("floor", result.dtype, quotient)
    if rounding_mode is not None:
        raise UnsupportedOperatorError(f"div with rounding_mode={rounding_mode!r}")
    return _apply("divide", result.dtype, *(_read_wide(capture, x, result.dtype) for x in (a, b)))


@register(TRANSLATIONS, "pow")
def _power(capture: "Capture", result: Tensor, base: Any, exponent: Any) -> Expr:
    operands = [_read_wide(capture, x, result.dtype) for x in (base, exponent)]
    name = None if isinstance(exponent, Tensor) else {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}.get(exponent)
    return _apply(name, result.dtype, operands[0]) if name else _apply("pow", result.dtype, *operands)


@register(TRANSLATIONS, "reciprocal")
def _reciprocal(capture: "Capture", result: Tensor, x: Tensor) -> Expr:
    return _divide(capture, result, 1, x)


def _maximum(capture: "Capture", result: Tensor, a: Any, b: Any) -> Expr:
    return _apply("max", result.dtype, *(_read_exact(capture, x, result.dtype) for x in (a, b)))


def _minimum(a: Expr, b: Expr, dtype: torch.dtype) -> Expr:
    return _negate(_apply("max", dtype, _negate(a), _negate(b)))


@register(TRANSLATIONS, "clamp")
def _clamp(capture: "Capture", result: Tensor, x: Tensor, min: Any = None, max: Any = None) -> Expr:
    raised = capture.read_as(x, result.dtype) if min is None else _maximum(capture, result, x, min)
    return raised if max is None else _minimum(raised, _read_exact(capture, max, result.dtype), result.dtype)


TRANSLATIONS |= {
    "maximum": _maximum,
    "clamp_min": _maximum,
    "minimum": lambda capture, result, a, b: _clamp(capture, result, a, None, b),
    "clamp_max": lambda capture, result, a, b: _clamp(capture, result, a, None, b),
    "relu": lambda capture, result, x: _maximum(capture, result, x, 0),
    "abs": lambda capture, result, x: _apply("max", result.dtype, capture.read(x), _negate(capture.read(x))),
    "ceil": lambda capture, result, x: _negate(_apply("floor", result.dtype, _negate(capture.read(x)))),
    "clone": lambda capture, _result, x, **_: capture.read(x),
    "isnan": lambda capture, _result, x: capture.read(x).compare(_core.Comparison.ne, capture.read(x)),
}


@register(TRANSLATIONS, "trunc")
def _truncate(capture: "Capture", result: Tensor, x: Tensor) -> Expr:
    value = capture.read(x)
    is_negative = value.compare(_core.Comparison.lt, capture.make_constant(0))
    return is_negative.select(
        _negate(_apply("floor", x.dtype, _negate(value))), _apply("floor", x.dtype, value)
    ).cast(get_formula_dtype(result.dtype))


def _make_comparison(name: str, is_swapped: bool) -> Callable[..., Expr]:
    def translate(capture: "Capture", _result: Tensor, a: Tensor, b: Any) -> Expr:
        dtype = torch.result_type(a, b)
        operands = [
            _read_exact(capture, x, torch.float32 if dtype == torch.bool else dtype)
            for x in ((b, a) if is_swapped else (a, b))
        ]
        return operands[0].compare(getattr(_core.Comparison, name), operands[1])

    return translate


TRANSLATIONS |= {name: _make_comparison(name, False) for name in ("lt", "le", "eq", "ne")}
TRANSLATIONS |= {"gt": _make_comparison("lt", True), "ge": _make_comparison("le", True)}


@register(TRANSLATIONS, "where")
def _where(capture: "Capture", result: Tensor, condition: Tensor, a: Any, b: Any) -> Expr:
    if result.dtype == torch.bool:
        return capture.read(condition).select(capture.read(a), capture.read(b))
    chosen = capture.read(condition).select(*(_read_exact(capture, x, result.dtype) for x in (a, b)))
    return chosen.cast(get_formula_dtype(result.dtype))


TRANSLATIONS["masked_fill"] = lambda capture, result, x, mask, value: _where(capture, result, mask, value, x)


@register(TRANSLATIONS, "_to_copy")
def _convert(capture: "Capture", result: Tensor, x: Tensor, **_: Any) -> Expr:
    if result.dtype == x.dtype:
        return capture.read(x)
    if result.dtype == torch.bool:
        return capture.read(x).compare(_core.Comparison.ne, capture.make_constant(0))
    if x.is_floating_point() and not result.is_floating_point():
        return _truncate(capture, result, x)
    if is_fp8(result.dtype):
        return capture.read_as(x, torch.float32).quantize(get_value_set(result.dtype))
    return capture.read_as(x, result.dtype).cast(get_formula_dtype(result.dtype))


@register(TRANSLATIONS, "cat")
def _concatenate(capture: "Capture", result: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Expr:
    dtype = get_formula_dtype(result.dtype)
    read = capture.read if dtype == "BOOL" else lambda part: capture.read_as(part, result.dtype).cast(dtype)
    return _core.Expr.concat([read(part) for part in parts if part.numel() > 0], dim)


def _merge_last(x: Expr, dim: int | Sequence[int] | None) -> Expr:
    """With those axes, by default all, as one last axis."""
    rank = len(x.shape)
    merged = sorted(axis % max(rank, 1) for axis in ([dim] if isinstance(dim, int) else dim or range(rank)))[
        :rank
    ]
    kept = [axis for axis in range(rank) if axis not in merged]
    return permute(x, kept + merged).reshape(
        [*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in merged)]
    )


@register(TRANSLATIONS, "sum")
def _sum(capture: "Capture", result: Tensor, x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Expr:
    return _merge_last(capture.read_as(x, result.dtype), dim).sum(get_formula_dtype(result.dtype))


@register(TRANSLATIONS, "mean")
def _mean(capture: "Capture", result: Tensor, x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Expr:
    terms = _merge_last(capture.read_as(x, result.dtype), dim)
    return _apply(
        "divide", result.dtype, capture.locate(terms.sum("F32")), capture.make_constant(terms.shape[-1])
    )


def _make_extremum(name: str) -> Callable[..., Any]:
    def translate(capture: "Capture", result: Tensor, x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Any:
        if isinstance(dim, Tensor):
            return TRANSLATIONS[f"{name}imum"](capture, result, x, dim)
        terms = _merge_last(capture.read(x), dim)
        extremum = _negate(_negate(terms).max()) if name.endswith("min") else terms.max()
        return extremum if name.startswith("a") or dim is None else (extremum, f"the indices of {name}")

    return translate


TRANSLATIONS |= {name: _make_extremum(name) for name in ("amax", "amin", "max", "min")}


def _along_axis(x: Expr, dim: int, transform: Callable[[Expr], Expr]) -> Expr:
    axes = list(range(len(x.shape)))
    axes[dim], axes[-1] = axes[-1], axes[dim]
    return permute(transform(permute(x, axes)), axes)


@register(TRANSLATIONS, "_softmax")
def _softmax(capture: "Capture", result: Tensor, x: Tensor, dim: int, _half_to_float: bool) -> Expr:
    return _along_axis(capture.read(x), dim, lambda scores: scores.softmax(get_formula_dtype(result.dtype)))


@register(TRANSLATIONS, "cumsum")
def _cumulative_sum(capture: "Capture", result: Tensor, x: Tensor, dim: int, **_: Any) -> Expr:
    length, max_length = x.shape[dim], 8192
    if length > max_length:
        raise UnsupportedOperatorError(f"cumsum over more than {max_length} values")
    ones = capture.make_literal(torch.ones(length, length).tril())
    return _along_axis(
        capture.read_as(x, result.dtype),
        dim,
        lambda terms: terms.linear(get_formula_dtype(result.dtype), ones, None),
    )


@register(TRANSLATIONS, "mm", "bmm")
def _multiply_matrices(capture: "Capture", result: Tensor, a: Tensor, b: Tensor, *_: Any) -> Expr:
    return capture.read(a).linear(get_formula_dtype(result.dtype), capture.read(b.mT), None)


@register(TRANSLATIONS, "addmm", "baddbmm")
def _add_product(
    capture: "Capture", result: Tensor, c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Expr:
    if beta == alpha == 1 and c.shape == result.shape[-1:]:
        return capture.read(a).linear(get_formula_dtype(result.dtype), capture.read(b.mT), capture.read(c))
    terms = [
        (capture.locate(capture.read(a).linear("F32", capture.read(b.mT), None)), alpha),
        (capture.read(c), beta),
    ]
    scaled = [
        x if factor == 1 else _apply("multiply", torch.float32, x, capture.make_constant(factor))
        for x, factor in terms
    ]
    return (
        scaled[0].cast(get_formula_dtype(result.dtype)) if beta == 0 else _apply("add", result.dtype, *scaled)
    )


@register(TRANSLATIONS, "native_layer_norm")
def _layer_norm(
    capture: "Capture", result: Tensor, x: Tensor, shape: Sequence[int], gain: Any, bias: Any, epsilon: float
) -> Any:
    width, f = math.prod(shape), torch.float32
    rows = capture.read(x).reshape([*x.shape[: -len(shape)], width])
    if gain is None and bias is not None:
        gain = torch.ones_like(bias)
    parameters = [
        capture.read(parameter).reshape([width]) for parameter in (gain, bias) if parameter is not None
    ]

    def average(values: Expr) -> Expr:
        return _apply("divide", f, values.sum("F32"), capture.make_constant(width)).reshape(
            [*rows.shape[:-1], 1]
        )

    variance = average(_apply("square", f, _apply("subtract", f, rows, mean := average(rows))))
    scale = _apply("rsqrt", f, _apply("add", f, variance, capture.make_constant(epsilon)))
    return rows.norm(get_formula_dtype(result.dtype), epsilon, True, parameters), mean, scale
