"""Moves tensors between NumPy or PyTorch and the native half, bit for bit."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from . import _core

Tensor = Any
"""A NumPy array or a PyTorch tensor."""

_STORED = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "int64": "I64",
    "int32": "I32",
    "bool": "BOOL",
}
_LIBRARY_NAMES = {stored: name for name, stored in _STORED.items()}
_SHORT_NAMES = {"bf16": "BF16", "fp16": "F16", "fp32": "F32"}


class RawTensor(NamedTuple):
    """A tensor's bits as integers, and the dtype that they spell."""

    bits: np.ndarray[Any, Any]
    dtype: str

    def reshaped(self, *shape: int) -> "RawTensor":
        return RawTensor(np.ascontiguousarray(self.bits).reshape(shape), self.dtype)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, (torch.Tensor, torch.dtype))


def get_stored_name(dtype: Any) -> str:
    """The safetensors name of a NumPy or PyTorch dtype, or of "bf16", "fp16" or "fp32"."""
    name = (
        str(dtype).removeprefix("torch.")
        if isinstance(dtype, str) or is_torch(dtype)
        else np.dtype(dtype).name
    )
    stored = _STORED.get(name) or _SHORT_NAMES.get(name)
    if stored is None:
        raise _core.Error(f"the dtype {name} is not bfloat16, float16, float32 or float64")
    return stored


def to_raw_tensor(tensor: Tensor) -> RawTensor:
    """Shares the tensor's memory if it is contiguous and on the CPU."""
    # A model's output object stands for its logits.
    tensor = getattr(tensor, "logits", tensor)
    if tensor is None or isinstance(tensor, (tuple, dict)):
        raise _core.Error(f"expected a tensor, not {type(tensor).__name__}")
    if is_torch(tensor):
        dtype = get_stored_name(tensor.dtype)
        values = tensor.detach().cpu().resolve_neg()
        array = (values.view(sys.modules["torch"].int16) if dtype == "BF16" else values).numpy()
    else:
        is_exporter = hasattr(tensor, "__dlpack__") and not hasattr(tensor, "__array__")
        array = np.from_dlpack(tensor) if is_exporter else np.asarray(tensor)
        dtype = get_stored_name(array.dtype)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return RawTensor((array if array.flags.c_contiguous else array.copy()).view(f"i{array.itemsize}"), dtype)


def narrow_format(raw: RawTensor, dtype: str) -> RawTensor:
    """16-bit values that are held in fp32, in their own format."""
    if raw.dtype != "F32" or dtype == "F32":
        return raw
    values = raw.bits.view(np.float32)
    with np.errstate(over="ignore"):
        bits = (
            (raw.bits >> 16).astype(np.int16) if dtype == "BF16" else values.astype(np.float16).view(np.int16)
        )
    result = RawTensor(bits, dtype)
    if not np.array_equal(to_numpy(result).astype(np.float32), values, equal_nan=True):
        raise _core.Error(f"an input holds values that are not {_LIBRARY_NAMES[dtype]}")
    return result


def to_numpy(raw: RawTensor) -> Tensor:
    """NumPy has no bf16 of its own, so that comes as ml_dtypes' if it has been imported, or held in fp32."""
    if raw.dtype != "BF16":
        return raw.bits.view(_LIBRARY_NAMES[raw.dtype])
    if "ml_dtypes" in sys.modules:
        return raw.bits.view(sys.modules["ml_dtypes"].bfloat16)
    return (raw.bits.astype(np.int32) << 16).view(np.float32)


def to_torch(raw: RawTensor, device: Any = "cpu") -> Tensor:
    torch = sys.modules["torch"]
    return torch.from_numpy(raw.bits).view(getattr(torch, _LIBRARY_NAMES[raw.dtype])).to(device)


def to_kind_of(example: Tensor, raw: RawTensor) -> Tensor:
    return to_torch(raw, example.device) if is_torch(example) else to_numpy(raw)


def copy_in_layout(tensor: Tensor, layout: str) -> Tensor:
    """The same values on the same device, in one of check_kernel's memory layouts. Gaps hold NaN."""
    gap = 8
    library = sys.modules["torch"] if is_torch(tensor) else np
    shape, count = tuple(tensor.shape), math.prod(tensor.shape)

    def allocate(*extents: int) -> Tensor:
        return library.full(extents, math.nan, dtype=tensor.dtype, device=tensor.device)

    axis = {"transposed": -1, "permuted": -2}.get(layout, 0)
    if layout == "padded":
        copy = allocate(*shape[:-1], shape[-1] + gap)[..., :-gap]
    elif layout == "misaligned":
        copy = allocate(count + gap)[1 : count + 1].reshape(shape)
    elif -len(shape) < axis < 0:
        copy = allocate(*tensor.swapaxes(axis, axis - 1).shape).swapaxes(axis, axis - 1)
    else:
        copy = allocate(*shape)
    copy[...] = tensor
    return copy


def get_unpadded_ids(tokens: Any) -> list[int]:
    """The ids that a tokenizer's attention_mask keeps, or all if there is none."""
    ids = get_token_ids(tokens)
    mask = (
        tokens.get("attention_mask") if hasattr(tokens, "keys") else getattr(tokens, "attention_mask", None)
    )
    return (
        ids
        if mask is None
        else [token for token, keeps in zip(ids, get_token_ids(mask), strict=True) if keeps]
    )


def list_prompts(tokens: Any) -> list[list[int]]:
    """The unpadded ids of one prompt, or of each in a list or a tokenizer's batch."""
    rows = tokens["input_ids"] if hasattr(tokens, "keys") else tokens
    if not hasattr(rows, "__getitem__") or getattr(rows, "ndim", 1) == 0 or len(rows) < 2:
        return [get_unpadded_ids(tokens)]
    if isinstance(rows[0], str) or (np.ndim(rows[0]) == 0 and not hasattr(rows[0], "ids")):
        return [get_unpadded_ids(tokens)]
    if hasattr(tokens, "keys"):
        masks = tokens.get("attention_mask", [None] * len(rows))
        rows = [{"input_ids": row, "attention_mask": mask} for row, mask in zip(rows, masks, strict=True)]
    return [get_unpadded_ids(row) for row in rows]


def get_token_ids(tokens: Any) -> list[int]:
    """From a list, an array or a tensor, a batch of one, or what a tokenizer returns."""
    ids = getattr(tokens, "ids", tokens)
    ids = ids["input_ids"] if hasattr(ids, "keys") else ids
    array = np.asarray(ids.cpu() if is_torch(ids) else ids)
    if array.size == 0:
        raise _core.Error("tokens: the token list is empty")
    if array.dtype.kind not in "iu" or array.ndim == 0 or array.size != array.shape[-1]:
        raise _core.Error(
            f"tokens: must be one sequence of whole numbers, not {array.dtype} of shape {list(array.shape)}"
        )
    return [int(token) for token in array.ravel()]
