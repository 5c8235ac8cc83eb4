import os
import sys
from types import TracebackType
from typing import Any

import numpy as np

from . import _core
from ._results import PathLike
from ._tensors import RawTensor, Tensor, get_token_ids, to_raw_tensor


class Recorder:
    """Collects stages, and writes them as a trace when its block ends without an exception.

        with ulpgate.Recorder("trace.safetensors", input_ids) as record:
            record.watch(model.layers[0], "layers.0.out")
            record("logits", model(input_ids))

    A stage that is recorded again gets more tokens, as when decoding; a state or the loss is replaced.
    `input_ids` may be a tokenizer's result, whose attention_mask is recorded too.
    """

    def __init__(self, path: PathLike, input_ids: Any) -> None:
        self._path = os.fspath(path)
        _core.check_output(self._path)
        self._stages = {"input_ids": [to_raw_tensor(np.array(get_token_ids(input_ids), dtype=np.int64))]}
        self._hooks: list[Any] = []
        self._watched_names: list[str] = []
        self._compiled_names: list[str] = []
        for name in ("attention_mask", "position_ids"):
            if hasattr(input_ids, "keys") and name in input_ids:
                self._stages[name] = [to_raw_tensor(np.array(get_token_ids(input_ids[name]), dtype=np.int64))]

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        """Keeps a copy of the tensor, and returns the tensor."""
        # A copy would split the compiled graph, and so change the bits that are to be recorded.
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling():
            self._compiled_names.append(name)
            return tensor
        bits, dtype = to_raw_tensor(tensor)
        if name == "loss" or name.endswith(".state"):
            self._stages.pop(name, None)
        self._stages.setdefault(name, []).append(RawTensor(bits.copy(), dtype))
        return tensor

    def watch(self, module: Any, name: str) -> None:
        """Records what a PyTorch module returns, or the first of its results."""

        def hook(_module: Any, _inputs: Any, output: Any) -> None:
            self(name, output[0] if isinstance(output, (tuple, list)) else output)

        self._watched_names.append(name)
        self._hooks.append(module.register_forward_hook(hook))

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        for hook in self._hooks:
            hook.remove()
        if kind is not None:
            return
        for name in self._compiled_names:
            raise _core.Error(
                f"{name}: cannot be recorded inside torch.compile, because that would change the compiled "
                "program. Return it from the compiled function and record it outside, or run eagerly"
            )
        problems = [
            f"{name}: the watched module was never called, or only by code that was compiled earlier"
            for name in self._watched_names
            if name not in self._stages
        ]
        # The run may have been long, so the complete stages are kept in any case.
        stages = {}
        for name, parts in self._stages.items():
            try:
                stages[name] = self._join_parts(name, parts)
            except _core.Error as problem:
                problems.append(str(problem))
        _core.write_tensors(self._path, stages, False)
        if problems:
            raise _core.Error(f"{problems[0]}; {self._path} has the other stages")

    def _join_parts(self, name: str, parts: list[RawTensor]) -> RawTensor:
        if len(parts) == 1:
            return parts[0]
        # The tokens' axis is the first that can take all of them: it may follow a batch, or the heads.
        tokens = self._stages["input_ids"][0].bits.size
        for axis in range(parts[0].bits.ndim):
            others = {(part.dtype, part.bits.shape[:axis], part.bits.shape[axis + 1 :]) for part in parts}
            if len(others) == 1 and sum(part.bits.shape[axis] for part in parts) == tokens:
                return RawTensor(np.concatenate([part.bits for part in parts], axis), parts[0].dtype)
        raise _core.Error(
            f"{name}: was recorded {len(parts)} times, and the parts do not add up to {tokens} tokens"
        )
