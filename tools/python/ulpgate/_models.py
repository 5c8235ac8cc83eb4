"""Whole models: their stages, and the check, validate and drift commands."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import _core
from ._cuda import open_device
from ._hub import locate_model, tokenize_text
from ._results import PathLike, Result
from ._tensors import (
    RawTensor,
    Tensor,
    get_stored_name,
    get_token_ids,
    get_unpadded_ids,
    list_prompts,
    to_numpy,
    to_raw_tensor,
    to_torch,
)
from .types import CheckData, DriftData, ValidationData

Trace = PathLike | Mapping[str, Tensor]
"""A file or directory as `ulpgate check` takes it, or tensors by name."""


def _make_run_options(dtype: Any = None, **overrides: Any) -> Any:
    texts = {name: str(value) for name, value in overrides.items() if value is not None}
    return _core.RunOptions(None if dtype is None else get_stored_name(dtype), texts)


class Model:
    """A checkpoint or a Hugging Face id, run under the contract.

    `dtype` and its family's own options override its config. `device` is "cpu", "cuda" or "cuda:N", and
    changes no bit. Stages come as PyTorch tensors on that device with `as_torch`, and otherwise as NumPy
    arrays.
    """

    def __init__(
        self, path: PathLike, *, as_torch: bool = False, device: Any = "cpu", **options: Any
    ) -> None:
        self._path = locate_model(path)
        gpu = open_device(device)
        self._native = _core.Model(self._path, _make_run_options(**options), gpu)
        self._stays_on_device = as_torch and gpu is not None
        self._convert: Callable[[RawTensor], Tensor] = to_torch if as_torch else to_numpy

    def stream(
        self,
        tokens: Any,
        receive: Callable[[str, int, Tensor], object],
        *stages: str,
        prompt: int | None = None,
    ) -> None:
        """Calls receive(stage, first position, rows) as the pass goes, for the stages that match a pattern.

        The tokens after the first `prompt` are decoded one by one, which changes no bit.
        """
        ids = get_unpadded_ids(tokens)

        def deliver(name: str, first: int, raw: Any) -> None:
            is_capsule = self._stays_on_device
            receive(
                name,
                first,
                sys.modules["torch"].from_dlpack(raw) if is_capsule else self._convert(RawTensor(*raw)),
            )

        self._native.run(ids, stages, len(ids) if prompt is None else prompt, self._stays_on_device, deliver)

    def trace(self, tokens: Any = None, *stages: str, text: str | None = None) -> dict[str, Tensor]:
        """The stages that match a pattern, or all, shaped as in a trace file. `text` replaces `tokens`."""
        if text is not None and isinstance(tokens, str):
            tokens, stages = None, (tokens, *stages)
        ids = self._get_ids(tokens, text)
        parts: dict[str, list[Any]] = {}
        self.stream(ids, lambda name, _, rows: parts.setdefault(name, []).append(rows), *stages)
        join = sys.modules["torch"].cat if self._convert is to_torch else np.concatenate
        return {
            name: join(chunks).reshape(self._native.get_shape(name, len(ids)))
            for name, chunks in parts.items()
        }

    def _get_ids(self, tokens: Any, text: str | None) -> list[int]:
        if (tokens is None) == (text is None):
            raise _core.Error("expected either tokens or text")
        return get_unpadded_ids(tokens) if text is None else tokenize_text(self._path, text)


def _to_native_trace(trace: Trace) -> Any:
    if not isinstance(trace, Mapping):
        return os.fspath(trace)
    # A tokenizer's own lists will do.
    return {
        name: to_raw_tensor(
            np.array(get_token_ids(t)) if name == "input_ids" and not hasattr(t, "shape") else t
        )
        for name, t in trace.items()
    }


def _to_native_names(names: Mapping[str, str | None] | None) -> dict[str, str]:
    return {trace_name: stage_name or "" for trace_name, stage_name in (names or {}).items()}


def check(
    trace: Trace,
    model: PathLike,
    *,
    require: str = "narrower",
    names: Mapping[str, str | None] | None = None,
    match: bool = False,
    **options: Any,
) -> Result[CheckData]:
    """Judges each stage of a trace. `names` maps its names to the stages', with "*" for the layer.

    With `match`, and in a trace from `record`, the stages are found by their values.
    `result["names"]` is then the map.
    """
    native = Model(model, **options)._native
    return Result(native.check(_to_native_trace(trace), _to_native_names(names), match, require))


def record(model: Any, input_ids: Any, path: PathLike, *, prompt: int | None = None, **options: Any) -> Any:
    """Calls a PyTorch model with the ids and options, and writes every operator's result for `check`.

    `input_ids` may be a tokenizer's result. The tokens after the first `prompt` are decoded one by one, with
    the model's cache. Returns the model's last output.
    """
    from ._record import record_model

    return record_model(model, input_ids, path, prompt, options)


def validate(
    model: PathLike,
    *,
    against: PathLike | None = None,
    forward: bool = True,
    strict: bool = False,
    **options: Any,
) -> Result[ValidationData]:
    """Checks an exported checkpoint, on its own or against its source. With `strict`, a warning fails."""
    if against == "":
        raise _core.Error("against: is empty; expected a path or None")
    return Result(
        _core.validate(
            locate_model(model), locate_model(against or ""), _make_run_options(**options), forward, strict
        )
    )


def drift(
    model: PathLike | Sequence[PathLike],
    tokens: Any = None,
    *,
    text: str | None = None,
    against: PathLike | None = None,
    max_kl: float | None = None,
    window: int | None = None,
    attribute: bool = False,
    trace: Trace | None = None,
    names: Mapping[str, str | None] | None = None,
    compare: Sequence[str] = (),
    precision: int = 0,
    baseline: PathLike | None = None,
    **options: Any,
) -> Result[DriftData]:
    """Measures one model's numerical drift, or what each of several exports loses `against` their source.

    `tokens` may be what any tokenizer returns, or several prompts. Without them, `text` or a trace, the
    prompt is seeded. `.save("report.html")` writes the page.
    """
    models = [model] if isinstance(model, (str, os.PathLike)) else list(model)
    if not models or against == "" or (against is None and len(models) > 1):
        raise _core.Error("expected one model, or exports and their source as `against`")
    source = Model(models[0] if against is None else against, **options)
    corpus = [] if tokens is None else list_prompts(tokens)
    if text is not None:
        corpus = [source._get_ids(tokens, text)]
    request = _core.DriftRequest(
        corpus, text is not None, window, max_kl, attribute, list(compare), precision
    )
    return Result(
        source._native.drift(
            request,
            [] if against is None else [locate_model(path) for path in models],
            None if trace is None else _to_native_trace(trace),
            _to_native_names(names),
            baseline and os.fspath(baseline),
        )
    )
