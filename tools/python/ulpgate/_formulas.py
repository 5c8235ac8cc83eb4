"""Verdicts on a kernel whose specification is a PyTorch function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import _core
from ._capture import Capture, list_tensors
from ._dtypes import get_formula_dtype, get_value_set, is_fp8, to_formula_tensor
from ._tensors import RawTensor, get_stored_name, to_torch

Function = Callable[..., Any]
Verdict = Any
"""The native half's verdict on one tensor."""


def get_function_name(function: Function) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return "the formula" if name == "<lambda>" else str(name)


def list_input_names(function: Function, count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:
        parameters = {}.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [names[i] if i < len(names) else f"input {i}" for i in range(count)]


def check_arguments(function: Function, inputs: Sequence[Any], options: dict[str, Any], usage: str) -> None:
    """`usage` is the call that passed them on."""
    name = get_function_name(function)
    if any(isinstance(x, np.ndarray) for x in inputs):
        raise _core.Error(f"{name}: an input is a NumPy array; a formula takes PyTorch tensors")
    try:
        inspect.signature(getattr(function, "forward", function), follow_wrapped=False).bind(
            *inputs, **options
        )
    except TypeError as error:
        remedy = "there is no tolerance to set" if options.keys() & {"atol", "rtol"} else f"expected {usage}"
        raise _core.Error(f"{name}: {error}; {remedy}") from None
    except ValueError:  # a built-in function has no signature
        return


def capture_call(
    function: Function, inputs: Sequence[Any], options: dict[str, Any], names: list[str] | None = None
) -> tuple[Capture, Any]:
    capture = Capture()
    named = [*zip(names or list_input_names(function, len(inputs)), inputs, strict=True), *options.items()]
    copies = [
        tree_map_only(Tensor, lambda x, name=name: capture.add_input(name, x), value) for name, value in named
    ]
    with torch.no_grad():
        return capture, capture.run_captured(
            function, *copies[: len(inputs)], **dict(zip(options, copies[len(inputs) :], strict=True))
        )


def judge_tensor(capture: Capture, name: str, expected: Tensor, actual: Tensor) -> Verdict:
    """`expected` is the captured tensor."""
    if expected.shape != actual.shape:
        raise _core.Error(
            f"{name}: the output has shape {list(actual.shape)}; expected {list(expected.shape)}"
        )
    if not expected.is_floating_point() and not capture.is_computed(expected):
        differing_count = int((expected.cpu() != actual.cpu()).sum())
        if differing_count > 0:
            return _core.Verdict(
                name, f"{differing_count} of {actual.numel()} integers differ", actual.numel(), True
            )
        expected = actual = actual.float()
    formula = capture.read_as(expected, torch.float32)
    # An output in a narrower dtype than the formula's has one more rounding.
    if actual.is_floating_point() and actual.dtype != expected.dtype and actual.itemsize <= expected.itemsize:
        formula = (
            formula.quantize(get_value_set(actual.dtype))
            if is_fp8(actual.dtype)
            else formula.cast(get_formula_dtype(actual.dtype))
        )
    values = to_formula_tensor(actual.float() if actual.dtype == torch.bool else actual)
    return _core.judge_formula(name, formula, values, get_value_set(actual.dtype), capture.locations)


def judge_outputs(
    function: Function,
    outputs: Any,
    inputs: Sequence[Any],
    options: dict[str, Any],
    names: list[str] | None = None,
) -> list[Verdict]:
    capture, result = capture_call(function, inputs, options)
    name = get_function_name(function)
    expected, actual = list_tensors(result), list_tensors(outputs)
    if len(expected) != len(actual) or not any(tensor.numel() for tensor in actual):
        raise _core.Error(
            f"{name}: returns {len(expected)} tensors, and the output has {len(actual)}; "
            "expected as many, with some values"
        )
    names = names or ([name] if len(actual) == 1 else [f"output {i} of {name}" for i in range(len(actual))])
    return [
        judge_tensor(capture, *pair)
        for pair in zip(names, expected, actual, strict=True)
        if pair[1].numel() > 0
    ]


def evaluate_exactly(function: Function, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    capture, result = capture_call(function, inputs, options)

    def evaluate(tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.float64:
            raise _core.Error(f"{get_function_name(function)}: returns float64; expected at most float32")
        if not capture.is_computed(tensor):
            return tensor
        return to_torch(RawTensor(*capture.read(tensor).evaluate()), tensor.device).to(tensor.dtype)

    return tree_map_only(Tensor, evaluate, result)


def make_fp8_linear(out_dtype: Any) -> Function:
    """The result is fp32 by default, and so takes the output's own rounding."""
    dtypes = {"BF16": torch.bfloat16, "F16": torch.float16}
    dtype = torch.float32 if out_dtype is None else dtypes.get(get_stored_name(out_dtype), torch.float32)

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(
            x.float(), weight.float(), None if bias is None else bias.float()
        ).to(dtype)

    return linear
