"""PyTorch's dtypes in a formula, which holds integers and fp8 in fp32."""

import math
from functools import cache
from typing import Any

import torch

from . import _core
from ._tensors import RawTensor, to_raw_tensor


class UnsupportedOperatorError(_core.Error):  # type: ignore[misc]
    def __init__(self, operator: str) -> None:
        super().__init__(f"the formula uses {operator}, which ulpgate cannot evaluate")
        self.operator = operator


def is_fp8(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point and dtype.itemsize == 1)


def get_formula_dtype(dtype: torch.dtype) -> str:
    """fp64 is fp32 too: no kernel is held to more."""
    if dtype.is_complex:
        raise UnsupportedOperatorError(str(dtype))
    return {torch.bfloat16: "BF16", torch.float16: "F16", torch.bool: "BOOL"}.get(dtype, "F32")


def to_formula_tensor(tensor: torch.Tensor) -> RawTensor:
    if tensor.dtype != torch.bool and get_formula_dtype(tensor.dtype) == "F32":
        tensor = tensor.detach().float()
    return to_raw_tensor(tensor)


@cache
def get_value_set(dtype: torch.dtype) -> Any:
    """The values of fp8, or the integers; None for another dtype."""
    if not dtype.is_floating_point:
        return _core.ValueSet(24, 23, 127, 2.0**127, math.inf)
    if not is_fp8(dtype):
        return None
    if dtype == torch.float8_e8m0fnu:
        raise UnsupportedOperatorError(f"a cast to {dtype}")
    info = torch.finfo(dtype)
    # Whether a cast saturates depends on the dtype and on PyTorch's version.
    overflow = torch.tensor(1e30).to(dtype).item()
    precision = 3 if "e5m2" in str(dtype) else 4
    return _core.ValueSet(
        precision, int(math.log2(info.smallest_normal)), int(math.log2(info.max)), info.max, overflow
    )
