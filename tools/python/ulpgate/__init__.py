"""Checks 16-bit LLM kernels, ports and checkpoints, bit for bit.

Every function takes NumPy arrays or PyTorch tensors, on any device. PyTorch is optional.
"""

from . import _core, types
from ._kernels import assert_conforms, audit, check_kernel, exact, replay
from ._models import Model, check, drift, record, validate
from ._operators import (
    attention,
    gelu,
    group_norm,
    layer_norm,
    linear,
    relu2,
    rms_norm,
    rope,
    sigmoid,
    silu,
    softcap,
    softmax,
    tanh,
    wkv6,
)
from ._recorder import Recorder
from ._results import ConformanceError, Result

__version__: str = _core.version

Error: type[ValueError] = _core.Error
"""Bad input, or a job that cannot run. The message names the file and the field."""


def set_threads(count: int) -> None:
    """Sets how many threads ulpgate uses; 0 is one for each core. No bit depends on it."""
    _core.set_threads(count)


__all__ = [
    "ConformanceError",
    "Error",
    "Model",
    "Recorder",
    "Result",
    "assert_conforms",
    "attention",
    "audit",
    "check",
    "check_kernel",
    "drift",
    "exact",
    "gelu",
    "group_norm",
    "layer_norm",
    "linear",
    "record",
    "relu2",
    "replay",
    "rms_norm",
    "rope",
    "set_threads",
    "sigmoid",
    "silu",
    "softcap",
    "softmax",
    "tanh",
    "types",
    "validate",
    "wkv6",
]
