"""Runs an operator on CUDA tensors, which cross through DLPack."""

import functools
import re
import sys
from collections.abc import Sequence
from typing import Any

from . import _core
from ._tensors import Tensor, is_torch, to_raw_tensor

_DLPACK_CUDA = 2
_DLPACK_DEFAULT_STREAM = 1


def open_device(device: Any) -> Any:
    """The GPU that "cuda", "cuda:N" or a torch.device names, on its default stream; None for "cpu"."""
    match = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if match is None:
        raise _core.Error(f'device is {device!r}; expected "cpu", "cuda" or "cuda:N"')
    return None if match[0] == "cpu" else _core.Gpu(int(match[1] or 0), 0)


def get_device_index(tensor: Tensor) -> int | None:
    """None unless it is in the memory of an NVIDIA GPU."""
    if is_torch(tensor) and not tensor.is_cuda:
        return None
    kind, index = tensor.__dlpack_device__() if hasattr(tensor, "__dlpack_device__") else (None, None)
    return index if kind == _DLPACK_CUDA else None


# Each keeps its tables and its pool of memory.
_get_gpu = functools.lru_cache(maxsize=8)(_core.Gpu)


class _FinishedTensor:
    """A result that no stream is writing any more."""

    def __init__(self, capsule: Any, index: int) -> None:
        self._capsule = capsule
        self._index = index

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._index


def run_on_device(name: str, tensors: Sequence[Tensor], options: Any, index: int) -> Tensor:
    """On PyTorch's current stream, or for another library on the default stream and to completion."""
    first = tensors[0]
    torch = sys.modules["torch"] if is_torch(first) else None
    stream = torch.cuda.current_stream(index).cuda_stream if torch else 0

    def export(tensor: Tensor) -> Any:
        if get_device_index(tensor) != index:
            return None if tensor is None else to_raw_tensor(tensor)
        if torch and is_torch(tensor):
            return torch.utils.dlpack.to_dlpack(tensor.detach().resolve_neg())
        return tensor.__dlpack__(stream=stream or _DLPACK_DEFAULT_STREAM)

    gpu = _get_gpu(index, stream)
    inputs = [export(tensor) for tensor in tensors]
    capsule = _core.run_on_device(gpu, name, inputs, options)
    if torch:
        return torch.from_dlpack(capsule)
    gpu.synchronize()
    has_namespace = hasattr(first, "__array_namespace__")
    library = (
        first.__array_namespace__() if has_namespace else sys.modules[type(first).__module__.split(".")[0]]
    )
    return library.from_dlpack(_FinishedTensor(capsule, index))
