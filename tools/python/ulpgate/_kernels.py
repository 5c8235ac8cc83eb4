"""Verdicts on a single operator, of any model."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from . import _core
from ._calls import make_native_inputs, make_native_options, take_named_inputs
from ._results import ConformanceError, PathLike, Result
from ._tensors import (
    RawTensor,
    Tensor,
    copy_in_layout,
    get_stored_name,
    is_torch,
    to_numpy,
    to_raw_tensor,
    to_torch,
)
from .types import CheckData, KernelData, OperatorData

Kernel = Callable[..., Tensor]

# What kernels call each optional input.
_PARAMETER_PATTERNS = {
    "gain": r"w|g|.*(weight|gain|gamma|scale).*",
    "bias": r"b|.*(bias|beta).*",
    "mask": r".*mask|.*bias",
    "state": r"[hs]0?|.*state",
}


def _require_pass(report: Any) -> Result[Any]:
    __tracebackhide__ = True
    result: Result[Any] = Result(report)
    if not result:
        raise ConformanceError(result)
    return result


def _as_formula(reference: str | Kernel, inputs: Sequence[Tensor], options: dict[str, Any]) -> Kernel | None:
    """None for an operator of the table. A linear map of fp8 codes is a formula, and takes its options."""
    if callable(reference):
        return reference
    if not isinstance(reference, str):
        raise _core.Error(
            f"the reference has type {type(reference).__name__}; expected a function or an operator's name, "
            "from which ulpgate computes the expected values"
        )
    if reference != "linear" or not any("float8" in str(getattr(x, "dtype", "")) for x in inputs):
        return None
    from ._formulas import make_fp8_linear

    return make_fp8_linear(options.pop("out_dtype", None))


def assert_conforms(
    reference: str | Kernel,
    output: Tensor,
    *inputs: Tensor,
    require: str = "wider",
    dtype: Any = None,
    **options: Any,
) -> Result[OperatorData]:
    """Raises ConformanceError unless `output` is shown to be a right result of `reference` on these inputs.

    `reference` is a PyTorch function, which is called with the inputs and options; or the name of an
    operator, such as "linear", which takes those of `ulpgate.linear`. `require` is "exact", "conforming",
    "wider" or "narrower". For an operator, `dtype` names the format of 16-bit inputs held in fp32.
    """
    __tracebackhide__ = True
    if formula := _as_formula(reference, inputs, options):
        from ._formulas import check_arguments, judge_outputs

        options |= {} if dtype is None else {"dtype": dtype}
        check_arguments(formula, inputs, options, "assert_conforms(reference, output, *inputs)")
        verdicts = judge_outputs(formula, output, inputs, options)
        return _require_pass(max(verdicts, key=lambda verdict: verdict.rank(require)).report(require))
    name = str(reference)
    native_inputs = make_native_inputs(name, take_named_inputs(name, inputs, options), dtype)
    return _require_pass(
        _core.judge(name, native_inputs, make_native_options(name, options), to_raw_tensor(output), require)
    )


def _bind_inputs(name: str, kernel: Kernel, usual_count: int) -> tuple[list[str | None], list[int]]:
    """The keyword of each input that the kernel takes, or None if it is positional; and how many of them
    it can be called with, from the most."""
    try:
        parameters = list(inspect.signature(getattr(kernel, "forward", kernel)).parameters.values())
    except ValueError:
        return [None] * usual_count, [usual_count]
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return [None] * usual_count, [usual_count]

    specs = _core.list_inputs(name)
    positional = [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    required_count = sum(parameter.default is parameter.empty for parameter in positional)
    bound = positional[: min(len(specs), max(required_count, sum(not spec.is_optional for spec in specs)))]
    for index, spec in enumerate(specs[len(bound) :], len(bound)):
        pattern = _PARAMETER_PATTERNS.get(spec.name, "")
        matches = [p for p in parameters if p not in bound and re.fullmatch(pattern, p.name)]
        if index < usual_count:
            matches += positional[index : index + 1]
        if not matches:
            break
        bound.append(matches[0])

    counts = [len(bound)]
    while counts[-1] > 0 and specs[counts[-1] - 1].is_optional and bound[counts[-1] - 1].default is None:
        counts.append(counts[-1] - 1)
    return [None if positional[i : i + 1] == [p] else p.name for i, p in enumerate(bound)], counts


def _call_with_kernel(call: Callable[[Any], Any], kernel: Kernel, device: Any) -> Result[Any]:
    """Gives a native function a kernel that takes copies on a PyTorch device, or NumPy arrays without one."""
    __tracebackhide__ = True
    errors: list[Exception] = []

    def run_kernel(name: str, inputs: list[Any], layout: str) -> RawTensor | str:
        raws = [RawTensor(*raw) for raw in inputs]
        tensors = [
            copy_in_layout(to_numpy(raw) if device is None else to_torch(raw, device), layout) for raw in raws
        ]
        pairs = list(zip(_bind_inputs(name, kernel, len(tensors))[0], tensors, strict=False))
        try:
            output = kernel(*(x for key, x in pairs if key is None), **{key: x for key, x in pairs if key})
        except Exception as error:
            errors[:] = [error]
            return f"{type(error).__name__}: {error}"
        return to_raw_tensor(output[0] if isinstance(output, tuple) else output)

    try:
        return _require_pass(call(run_kernel))
    except _core.Error as error:
        # The kernel rejected its first, ordinary inputs, so its own traceback helps most.
        if errors and str(error) == f"{type(errors[-1]).__name__}: {errors[-1]}":
            raise errors[-1] from None
        raise


def check_kernel(
    reference: str | Kernel,
    kernel: Kernel,
    *examples: Tensor,
    dtype: Any = None,
    device: Any = None,
    grad: bool = False,
    require: str = "wider",
    seed: int = 0,
    fixed_shapes: bool = False,
    contiguous: bool = False,
    repeatable: bool = False,
    batch_invariant: bool = False,
    save_to: PathLike = "",
    **options: Any,
) -> Result[KernelData]:
    """Drives `kernel` with hard inputs, and raises ConformanceError unless every result is right.

    If `reference` is a PyTorch function, both are called with tensors like the `examples`, and the `options`.
    With `grad`, the gradients are judged too: those of the examples that require one, or else of all.

    If it names an operator, the kernel is called with the tensors that the function of this name takes, and
    must use the `options` given here. `examples` are such tensors: the trials have their widths, dtypes,
    library and device, and other lengths unless `fixed_shapes`. Without them the widths are built in, and the
    tensors are PyTorch's on `device` if `dtype` is. Optional inputs are tried as far as the kernel's
    signature names them. Of a tuple, the first result is judged.

    `contiguous` leaves out strided and misaligned inputs. `repeatable` and `batch_invariant` require the
    same bits on every run and in every batch. A failure's inputs are saved in `save_to`, by default the
    temporary directory.
    """
    __tracebackhide__ = True
    settings = _core.KernelSettings(
        require, seed, fixed_shapes, contiguous, repeatable, batch_invariant, os.fspath(save_to)
    )
    if formula := _as_formula(reference, examples, options):
        from ._formula_trials import check_formula

        if batch_invariant or save_to or dtype is not None or device is not None:
            raise _core.Error("batch_invariant, save_to, dtype and device apply only to an operator's name")
        return _require_pass(
            check_formula(
                formula,
                kernel,
                examples,
                options,
                settings,
                grad=grad,
                require=require,
                seed=seed,
                contiguous=contiguous,
            )
        )
    name = str(reference)
    if grad:
        raise _core.Error(f"{name}: grad needs a PyTorch function as the reference")
    tensors = take_named_inputs(name, examples, options)
    if any(tensor is None for tensor in tensors) or (not tensors and dtype is None):
        raise _core.Error(f"{name}: expected a dtype, or examples of the inputs with none left out")
    if tensors and is_torch(tensors[0]):
        device = device or tensors[0].device
    else:
        device = (device or "cpu") if is_torch(dtype) and not tensors else None

    input_counts = _bind_inputs(name, kernel, len(tensors) or _core.count_usual_inputs(name))[1]
    if input_counts[0] < len(tensors):
        raise _core.Error(
            f"{name}: the kernel takes {input_counts[0]} inputs; expected {len(tensors)}, as in the examples"
        )
    arguments = (
        name,
        make_native_inputs(name, tensors, dtype),
        None if dtype is None else get_stored_name(dtype),
        make_native_options(name, options),
        settings,
        input_counts,
        "" if device is None else f", device={str(device)!r}",
    )
    return _call_with_kernel(lambda native: _core.check_kernel(native, *arguments), kernel, device)


def replay(
    path: PathLike, kernel: Kernel, *, device: Any = None, require: str = "wider"
) -> Result[OperatorData]:
    """`assert_conforms` on the inputs that `check_kernel` saved.

    They are PyTorch tensors on `device`, or without one NumPy arrays.
    """
    __tracebackhide__ = True
    return _call_with_kernel(lambda native: _core.replay(native, os.fspath(path), require), kernel, device)


def exact(reference: Kernel, *inputs: Tensor, **options: Any) -> Any:
    """What a PyTorch function returns under the contract: with each of its steps correctly rounded."""
    from ._formulas import evaluate_exactly

    return evaluate_exactly(reference, inputs, options)


def audit(
    model: Any, *inputs: Any, reference: Any = None, require: str = "narrower", **options: Any
) -> Result[CheckData]:
    """Runs a PyTorch model on the inputs and options, and judges each operator on its own inputs.

    With a plain copy as `reference`, it judges each module by the copy's module of the same name instead.
    """
    from ._audit import audit_model

    _core.check_required(require)
    return Result(audit_model(model, inputs, options, reference, require))
