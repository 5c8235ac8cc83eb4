"""Hard inputs for a kernel whose specification is a PyTorch function."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import _core
from ._capture import list_tensors
from ._dtypes import get_formula_dtype, is_fp8
from ._formulas import Function, Verdict, check_arguments, get_function_name, judge_outputs, list_input_names
from ._tensors import copy_in_layout


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not is_fp8(value.dtype)


def _with_gradients(function: Function, indices: list[int], options: dict[str, Any]) -> Function:
    """A function of the inputs and the outputs' gradients. It returns the outputs, then the gradients."""

    def differentiate(*arguments: Any) -> list[Tensor]:
        *inputs, output_gradients = arguments
        for i in indices:
            inputs[i] = inputs[i].detach().requires_grad_()
        with torch.enable_grad():
            outputs = list_tensors(function(*inputs, **options))
            pairs = [
                (y, gradient)
                for y, gradient in zip(outputs, output_gradients, strict=True)
                if y.requires_grad
            ]
            if not pairs:
                raise _core.Error(f"{get_function_name(function)}: no output has a gradient")
            ends, seeds = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(
                ends, [inputs[i] for i in indices], seeds, materialize_grads=True, allow_unused=True
            )
        return [*(y.detach() for y in outputs), *gradients]

    differentiate.__name__ = get_function_name(function)
    return differentiate


def _list_hard_inputs(examples: Sequence[Any], seed: int) -> Iterator[tuple[str, list[Any]]]:
    """Only inputs that look like activations change. One of a single sign, or within [-1, 1] with a value at
    either end, may be a scale, a probability or a table whose domain the kernel relies on."""
    generator = torch.Generator().manual_seed(seed)

    def is_free(x: Any) -> bool:
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.numel() < 2:
            return False
        low, high = (float(end) for end in x.float().aminmax())
        return low < 0 < high and math.isfinite(high - low) and max(-low, high) != 1 and -low < 1e4

    def draw(x: Tensor) -> Tensor:
        return torch.randn(x.shape, generator=generator).to(x.device) * x.float().square().mean().sqrt()

    def choose(x: Tensor, shape: Sequence[int], fraction: float) -> Tensor:
        return (torch.rand(shape, generator=generator) < fraction).to(x.device)

    patterns: dict[str, Callable[[Tensor], Tensor]] = {
        "normal inputs": draw,
        "inputs 1,024 times smaller": lambda x: draw(x) / 1024,
        "inputs 16 times larger": lambda x: draw(x) * 16,
        "outlier columns": lambda x: draw(x) * (1 + 49 * choose(x, x.shape[-1:], 0.03)),
        "a common offset": lambda x: draw(x) / 4 + 2 * x.float().std(),
        "negative inputs": lambda x: -draw(x).abs() * 4,
        "rows of zeros": lambda x: draw(x) * ~choose(x, (*x.shape[:-1], 1), 0.2),
    }
    yield "the examples", list(examples)
    free = [i for i, x in enumerate(examples) if is_free(x)]
    if not free:
        return

    def apply_pattern(pattern: Callable[[Tensor], Tensor], indices: list[int]) -> list[Any]:
        inputs = list(examples)
        for i in free:
            limit = torch.finfo(inputs[i].dtype).max
            inputs[i] = (
                (pattern if i in indices else draw)(inputs[i]).clamp(-limit, limit).to(inputs[i].dtype)
            )
        return inputs

    # A pattern in every factor of a product would only overflow, or leave nothing to measure.
    for name, pattern in patterns.items():
        yield name, apply_pattern(pattern, free[:1])
    # But a sum, such as the one before a norm's epsilon, is small only if each of its terms is.
    terms = [i for i in free if examples[i].shape == examples[free[0]].shape]
    if len(terms) > 1:
        yield (
            "several inputs 1,024 times smaller",
            apply_pattern(patterns["inputs 1,024 times smaller"], terms),
        )


def _copy_inputs(inputs: Sequence[Any], layout: str) -> list[Any]:
    def copy(x: Tensor) -> Tensor:
        return copy_in_layout(x.detach(), layout) if _is_differentiable(x) and x.ndim > 0 else x.clone()

    return list(tree_map_only(Tensor, copy, list(inputs)))


def _have_same_values(first: Any, second: Any) -> bool:
    pairs = zip(list_tensors(first), list_tensors(second), strict=True)
    return all(
        torch.equal(a.flatten().contiguous().view(torch.uint8), b.flatten().contiguous().view(torch.uint8))
        for a, b in pairs
    )


def check_formula(
    reference: Function,
    kernel: Function,
    examples: Sequence[Any],
    options: dict[str, Any],
    settings: Any,
    *,
    grad: bool,
    require: str,
    seed: int,
    contiguous: bool,
) -> Any:
    name = get_function_name(reference)
    if not list_tensors(list(examples)):
        raise _core.Error(f"{name}: expected examples of the inputs, as PyTorch tensors")
    check_arguments(reference, examples, options, "check_kernel(reference, kernel, *examples)")
    output_names = None
    trial_inputs = list(_list_hard_inputs(examples, seed))
    if grad:
        indices = [i for i, x in enumerate(examples) if _is_differentiable(x)]
        indices = [i for i in indices if examples[i].requires_grad] or indices
        outputs = list_tensors(reference(*_copy_inputs(examples, "contiguous"), **options))
        generator = torch.Generator().manual_seed(seed + 1)
        for _, inputs in trial_inputs:
            inputs.append([torch.randn(y.shape, generator=generator).to(y) for y in outputs])
        input_names = list_input_names(reference, len(examples))
        output_names = [name if len(outputs) == 1 else f"output {i} of {name}" for i in range(len(outputs))]
        output_names += [f"the gradient of {input_names[i]}" for i in indices]
        reference, kernel, options = (
            _with_gradients(reference, indices, options),
            _with_gradients(kernel, indices, options),
            {},
        )

    trials: list[tuple[str, Verdict]] = []
    untried = ["other shapes"] + (
        [] if len(trial_inputs) > 1 else ["other values, since no input has both signs"]
    )

    def add_trial(description: str, inputs: list[Any], outputs: Any) -> None:
        trials.extend(
            (description, verdict)
            for verdict in judge_outputs(reference, outputs, inputs, options, output_names)
        )

    def run_kernel(inputs: list[Any], layout: str = "contiguous") -> Any:
        with torch.no_grad():
            return tree_map_only(Tensor, Tensor.clone, kernel(*_copy_inputs(inputs, layout), **options))

    first_inputs = trial_inputs[0][1]
    first_outputs = run_kernel(first_inputs)
    for description, inputs in trial_inputs:
        add_trial(description, inputs, first_outputs if inputs is first_inputs else run_kernel(inputs))
    for layout in () if contiguous else ("padded", "transposed", "misaligned"):
        try:
            outputs = run_kernel(first_inputs, layout)
        except Exception:
            untried.append(f"{layout} inputs, which the kernel rejects")
            continue
        if not _have_same_values(outputs, first_outputs):
            add_trial(f"the examples, {layout} in memory", first_inputs, outputs)

    is_repeatable = _have_same_values(first_outputs, run_kernel(first_inputs))
    # A trial that overflows is no worse than one that passes.
    ranks = [
        (fails, verdict_rank, has_cause)
        for fails, _, verdict_rank, has_cause in (verdict.rank(require) for _, verdict in trials)
    ]
    dtypes = [
        get_formula_dtype(x.dtype)
        for x in list_tensors([first_outputs, list(examples)])
        if x.is_floating_point()
    ]
    return _core.report_trials(
        name, (dtypes or ["F32"])[0], settings, trials, ranks.index(max(ranks)), is_repeatable, untried
    )
