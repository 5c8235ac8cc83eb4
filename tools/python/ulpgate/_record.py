"""A dump of every operator's result in a run of an unmodified PyTorch model."""

import inspect
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from . import _core
from ._capture import find_caller, is_alias, list_tensors
from ._results import PathLike
from ._tensors import RawTensor, to_raw_tensor

_PROMPT_NAMES = ("attention_mask", "position_ids")


class _Spooled(NamedTuple):
    """A tensor in the spool file."""

    offset: int
    shape: tuple[int, ...]
    dtype: str
    bits_dtype: np.dtype[Any]


class _Spool:
    """Holds the results on the disk, since those of a large model would not fit in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._mapping = np.empty(0, np.uint8)

    def append(self, raw: RawTensor) -> _Spooled:
        offset = self._file.tell()
        self._file.write(raw.bits.data)
        return _Spooled(offset, raw.bits.shape, raw.dtype, raw.bits.dtype)

    def map_contents(self) -> None:
        self._file.flush()
        self._mapping = np.memmap(self._file, mode="r")

    def read(self, tensor: _Spooled) -> RawTensor:
        return RawTensor(
            np.ndarray(tensor.shape, tensor.bits_dtype, self._mapping, tensor.offset), tensor.dtype
        )


def _get_storage_key(tensor: Tensor) -> Any:
    """While it exists, no other storage gets this one's address."""
    return StorageWeakRef(tensor.untyped_storage())


class _OperatorDump(TorchDispatchMode):  # type: ignore[misc]
    """A result is named for its module, source line and operator, which each decoding step shares."""

    def __init__(self, spool: _Spool, model: torch.nn.Module) -> None:
        super().__init__()
        self.results: dict[str, _Spooled] = {}
        self.modules = ["model"]
        self._spool = spool
        self._counts: Counter[str] = Counter()
        self._weights = set(map(_get_storage_key, model.parameters()))

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        inputs = list_tensors((args, kwargs))
        is_weight = bool(inputs) and all(_get_storage_key(x) in self._weights for x in inputs)
        if is_weight:
            self._weights.update(map(_get_storage_key, list_tensors(result)))
        is_widening = (
            name == "_to_copy" and result.itemsize >= args[0].itemsize and args[0].is_floating_point()
        )
        if is_alias(operator) or is_weight or is_widening or name == "clone" or "empty" in name:
            return result
        for tensor in list_tensors(result):
            if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 0:
                key = f"{self.modules[-1]}: {name} at {find_caller()}"
                self._counts[key] += 1
                suffix = f" #{self._counts[key]}" if self._counts[key] > 1 else ""
                self.results[key + suffix] = self._spool.append(to_raw_tensor(tensor))
        return result


def _run_step(
    model: torch.nn.Module, spool: _Spool, input_ids: Tensor, options: dict[str, Any]
) -> tuple[Any, dict[str, _Spooled]]:
    dump = _OperatorDump(spool, model)

    def leave_module(*_: Any) -> None:
        dump.modules.pop()

    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(
                module.register_forward_pre_hook(lambda *_, name=name: dump.modules.append(name or "model"))
            )
            stack.enter_context(module.register_forward_hook(leave_module))
        with torch.no_grad(), dump:
            output = model(input_ids, **options)
    logits = list_tensors(getattr(output, "logits", output))
    if not logits:
        raise _core.Error(f"record: the model returns {type(output).__name__}; expected its logits")
    dump.results["logits"] = spool.append(to_raw_tensor(logits[0]))
    return output, dump.results


def _join_steps(
    parts: list[np.ndarray[Any, Any]], ends: list[int], batch_size: int
) -> np.ndarray[Any, Any] | None:
    """One result of each step, as a single pass would have given it. None if it has no token axis."""
    counts = np.diff(ends, prepend=0)
    if all(
        part.ndim > 1 and len(part) == batch_size * count for part, count in zip(parts, counts, strict=True)
    ):
        parts = [part.reshape(batch_size, -1, *part.shape[1:]) for part in parts]
    # One token's result may have any shape, as when the heads of a group are passed as queries.
    first = parts[0]
    if counts[0] in first.shape[:-1] and all(part.size * counts[0] == first.size for part in parts[1:]):
        axis = first.ndim - 2 - first.shape[-2::-1].index(counts[0])
        shape = (*first.shape[:axis], 1, *first.shape[axis + 1 :])
        parts[1:] = [
            part if part.shape.count(1) >= shape.count(1) else part.reshape(shape) for part in parts[1:]
        ]
    if len({part.ndim for part in parts}) > 1 or parts[0].ndim == 0:
        return None
    extents = np.array([part.shape for part in parts]).T
    token_axes = [axis for axis, extent in enumerate(extents) if (extent == counts).all()]
    growing_axes = [axis for axis, extent in enumerate(extents) if len(set(extent)) > 1]
    if not token_axes or not set(growing_axes) <= {token_axes[0], len(extents) - 1}:
        return None
    if token_axes[0] < len(extents) - 1 and len(extents) - 1 in growing_axes:
        if (extents[-1] > ends).any():
            return None
        # The last axis is of keys, which end at the step's last token. A cache may drop the first.
        parts = [
            np.pad(part, [(0, 0)] * (part.ndim - 1) + [(end - part.shape[-1], ends[-1] - end)])
            for part, end in zip(parts, ends, strict=True)
        ]
    return np.concatenate(parts, token_axes[0])


@contextmanager
def _forbid_compiled_code() -> Iterator[None]:
    """Under a dispatch mode, a compiled function would silently run eagerly, with other bits."""
    stance = "fail_on_recompile"
    try:
        with torch.compiler.set_stance(stance):
            yield
    except RuntimeError as error:
        if stance not in str(error):
            raise
        raise _core.Error(
            "record: cannot record under torch.compile, which stores no results of fused operators. Record "
            "the model before it is compiled, or check the compiled one's logits with require='plausible'"
        ) from None


def record_model(
    model: torch.nn.Module, input_ids: Any, path: PathLike, prompt: int | None, options: dict[str, Any]
) -> Any:
    _core.check_output(os.fspath(path))
    if isinstance(input_ids, Mapping):
        options = {name: input_ids[name] for name in _PROMPT_NAMES if name in input_ids} | options
        input_ids = input_ids["input_ids"]
    device = next(model.parameters(), torch.empty(0)).device
    ids = torch.as_tensor(input_ids, device=device)
    if hasattr(model, "config"):
        ids = torch.atleast_2d(ids)
    rows = {
        name: torch.atleast_2d(torch.as_tensor(options[name], device=device))
        for name in _PROMPT_NAMES
        if options.get(name) is not None
    }
    token_count = ids.shape[-1]
    if prompt is not None and not 1 <= prompt <= token_count:
        raise _core.Error(f"record: prompt is {prompt}; expected 1 to {token_count}, the number of tokens")
    ends = list(range(prompt or token_count, token_count + 1))

    with tempfile.TemporaryFile(dir=Path(path).absolute().parent) as file, _forbid_compiled_code():
        spool = _Spool(file)
        steps = []
        for begin, end in zip([0, *ends], ends, strict=False):
            # The mask covers the cached tokens too.
            options |= {name: row[:, begin * (name == "position_ids") : end] for name, row in rows.items()}
            output, results = _run_step(
                model, spool, ids[..., begin:end], options | ({"use_cache": True} if len(ends) > 1 else {})
            )
            steps.append(results)
            if len(ends) > 1:
                options |= _make_cache_option(model, output)
        spool.map_contents()
        if len(steps) > 1:
            results = {}
            for name in (name for name in steps[0] if all(name in step for step in steps)):
                joined = _join_steps(
                    [spool.read(step[name]).bits for step in steps], ends, ids.numel() // token_count
                )
                if joined is not None:
                    results[name] = spool.append(
                        RawTensor(np.ascontiguousarray(joined), steps[0][name].dtype)
                    )
            spool.map_contents()
        tensors = {name: spool.read(tensor) for name, tensor in results.items()}
        for name, row in {"input_ids": ids, **rows}.items():
            tensors[name] = to_raw_tensor(torch.atleast_2d(row).expand(torch.atleast_2d(ids).shape).long())
        _core.write_tensors(os.fspath(path), tensors, True)
    return output


def _make_cache_option(model: torch.nn.Module, output: Any) -> dict[str, Any]:
    for name in ("cache", "past_key_values", "state"):
        if (cache := getattr(output, name, None)) is not None:
            return {"cache" if "cache" in inspect.signature(model.forward).parameters else name: cache}
    raise _core.Error("record: with prompt, the model must return its cache, past_key_values or state")
