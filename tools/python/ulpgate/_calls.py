"""The arguments of an operator, as the native half takes them. Its operator table has the layouts."""

from collections.abc import Sequence
from typing import Any

from . import _core
from ._tensors import RawTensor, Tensor, get_stored_name, narrow_format, to_raw_tensor


def make_native_options(name: str, options: dict[str, Any]) -> Any:
    native = _core.Options()
    known = {*_core.list_options(name), "out_dtype"}
    for key, value in options.items():
        if key not in known:
            raise _core.Error(f"{name}: has no option {key}; it has {', '.join(sorted(known))}")
        if value is not None:
            setattr(native, key, get_stored_name(value) if key == "out_dtype" else value)
    return native


def take_named_inputs(name: str, tensors: Sequence[Tensor], options: dict[str, Any]) -> list[Tensor]:
    """The inputs, with those that are given by name, such as `mask`, moved out of `options`."""
    inputs = list(tensors)
    for index, spec in enumerate(_core.list_inputs(name)):
        if spec.is_optional and spec.name in options:
            inputs += [None] * (index + 1 - len(inputs))
            if inputs[index] is not None:
                raise _core.Error(f"{name}: {spec.name} is given twice")
            inputs[index] = options.pop(spec.name)
    while inputs and inputs[-1] is None:
        inputs.pop()
    return inputs


def make_native_inputs(name: str, tensors: Sequence[Tensor], dtype: Any = None) -> list[RawTensor | None]:
    """`dtype` names the format of 16-bit inputs that are held in fp32."""
    inputs = [None if tensor is None else to_raw_tensor(tensor) for tensor in tensors]
    if dtype is not None:
        for index, (raw, spec) in enumerate(zip(inputs, _core.list_inputs(name), strict=False)):
            if raw is not None and not spec.is_fp32:
                inputs[index] = narrow_format(raw, get_stored_name(dtype))
    return inputs
