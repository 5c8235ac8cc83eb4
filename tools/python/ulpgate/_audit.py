"""Verdicts on the parts of an unmodified PyTorch model, each on its own inputs."""

import copy
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten_with_path, tree_map, tree_map_only

from . import _core
from ._aten import MOVEMENTS
from ._capture import Capture, is_alias, list_tensors
from ._dtypes import UnsupportedOperatorError
from ._formulas import Verdict, capture_call, judge_tensor


class _Auditor:
    def __init__(self, module_count: int) -> None:
        self.verdicts: list[Verdict] = []
        self.unsupported: dict[str, int] = defaultdict(int)
        self._module_count = module_count
        self._visited: set[str] = set()

    def add_verdict(self, verdict: Verdict, name: str) -> None:
        """Verdicts that differ only in the first number of their names are reported together."""
        if layer := re.search(r"\.(\d{1,9})\b", name):
            verdict.layer, verdict.role = int(layer[1]), f"{name[: layer.start()]}.*{name[layer.end() :]}"
        self.verdicts.append(verdict)

    def judge(self, name: str, capture: Capture, expected: Tensor, actual: Tensor) -> None:
        if actual.numel() > 0 and actual.is_floating_point():
            self.add_verdict(judge_tensor(capture, name, expected, actual), name)

    @contextmanager
    def guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedOperatorError as error:
            self.unsupported[error.operator] += 1
            self.add_verdict(_core.Verdict(name, str(error), 0, False), name)

    def show_progress(self, module_name: str) -> None:
        self._visited.add(module_name)
        if sys.stderr.isatty():
            printable_name = ascii(module_name)[1:-1][-50:]
            print(
                f"\r\x1b[K{len(self._visited)} of {self._module_count} modules: {printable_name}",
                end="",
                file=sys.stderr,
                flush=True,
            )


def _get_formula(operator: Any) -> Callable[..., Any]:
    """PyTorch has an operator for each fused attention kernel. The public function defines them all."""
    if not re.fullmatch(r"_scaled_dot_product_\w+_attention(_for_cpu)?", operator.overloadpacket.__name__):
        return operator  # type: ignore[no-any-return]

    def attend(*args: Any, **options: Any) -> Tensor:
        options |= zip((argument.name for argument in operator._schema.arguments), args, strict=False)
        return torch.nn.functional.scaled_dot_product_attention(
            *args[:3],
            options.get("attn_mask", options.get("attn_bias")),
            options.get("dropout_p", 0),
            options.get("is_causal", False),
            scale=options.get("scale"),
            enable_gqa=True,
        )

    return attend


class _OperatorAudit(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, auditor: _Auditor) -> None:
        super().__init__()
        self._auditor = auditor
        self._modules = ["model"]

    def enter(self, name: str, *_: Any) -> None:
        self._modules.append(name)

    def leave(self, name: str, *_: Any) -> None:
        self._auditor.show_progress(name)
        self._modules.pop()

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        is_movement = (
            is_alias(operator)
            or name in (*MOVEMENTS, "cat", "clone", "stack")
            or name.endswith("_like")
            or name.startswith("new_")
        )
        if is_movement or not any(tensor.is_floating_point() for tensor in list_tensors((args, kwargs))):
            return operator(*args, **kwargs)
        inputs = (
            tree_map_only(Tensor, Tensor.clone, (args, kwargs))
            if operator._schema.is_mutable
            else (args, kwargs)
        )
        result = operator(*args, **kwargs)
        outputs = list_tensors(result)
        if outputs and outputs[0].is_floating_point():
            with self._auditor.guard(label := f"{self._modules[-1]}: {name}"):
                capture, expected = capture_call(
                    _get_formula(operator),
                    inputs[0],
                    inputs[1],
                    names=[f"input {i}" for i in range(len(args))],
                )
                self._auditor.judge(label, capture, list_tensors(expected)[0], outputs[0])
        return result


@dataclass
class _Call:
    name: str
    arguments: Any  # args and kwargs, as they were before the call
    output: Any = None
    children: list["_Call"] = field(default_factory=list)


def _snapshot(tree: Any) -> Any:
    """An object such as a key-value cache changes during the call."""
    return tree_map(
        lambda leaf: (
            leaf.clone() if isinstance(leaf, Tensor) else leaf if callable(leaf) else copy.deepcopy(leaf)
        ),
        tree,
    )


def _pair_tensors(expected: Any, actual: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Those at the same path of both. A lone tensor stands for the first of a tuple."""
    if isinstance(expected, Tensor) or isinstance(actual, Tensor):
        yield from zip(list_tensors(expected)[:1], list_tensors(actual)[:1], strict=False)
        return
    others = dict(tree_flatten_with_path(actual)[0])
    for path, tensor in tree_flatten_with_path(expected)[0]:
        if isinstance(tensor, Tensor) and isinstance(others.get(path), Tensor):
            yield tensor, others[path]


class _ModuleAudit:
    """A module is judged by the reference's module of the same name. Submodules that both call are not
    run again: their inputs are judged and their actual outputs used, so that a fault stays where it is."""

    def __init__(self, auditor: _Auditor, reference: torch.nn.Module) -> None:
        self._auditor = auditor
        self._references = {
            name or "model": module for name, module in reference.named_modules(remove_duplicate=False)
        }
        self._calls: list[_Call] = []

    def enter(self, name: str, _module: Any, args: Any, kwargs: Any) -> None:
        if name in self._references:
            self._calls.append(_Call(name, _snapshot((args, kwargs))))

    def leave(self, name: str, _module: Any, _args: Any, output: Any) -> None:
        if name not in self._references:
            return
        call = self._calls.pop()
        call.output = tree_map_only(Tensor, Tensor.clone, output)
        with self._auditor.guard(name):
            self._judge_call(call)
        self._auditor.show_progress(name)
        call.children.clear()
        if self._calls:
            self._calls[-1].children.append(call)

    def _judge_call(self, call: _Call) -> None:
        capture = Capture()
        claims: list[tuple[str, Tensor, Tensor]] = []
        pending: dict[torch.nn.Module, deque[_Call]] = defaultdict(deque)
        for child in call.children:
            pending[self._references[child.name]].append(child)

        def replay(module: torch.nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not pending[module]:
                return forward(*args, **kwargs)
            child = pending[module].popleft()
            # The copy keeps the expression that the tensor has now.
            for expected, actual in _pair_tensors((args, kwargs), child.arguments):
                if expected.is_floating_point() and expected.shape == actual.shape:
                    claims.append(
                        (
                            f"{call.name}: the input of {child.name.rpartition('.')[2]}",
                            expected.clone(),
                            actual,
                        )
                    )
            with capture.pause():
                return tree_map_only(
                    Tensor, lambda x: capture.add_input(f"the output of {child.name}", x), child.output
                )

        with ExitStack() as stack:
            for module in pending:
                stack.enter_context(
                    _replace_forward(
                        module, lambda *a, m=module, f=module.forward, **k: replay(m, f, *a, **k)
                    )
                )
            args, kwargs = tree_map_only(
                Tensor, lambda x: capture.add_input("an input", x), _snapshot(call.arguments)
            )
            output = capture.run_captured(self._references[call.name].forward, *args, **kwargs)
        claims += [(call.name, *pair) for pair in _pair_tensors(output, call.output)]
        for name, expected, actual in claims:
            if expected.shape != actual.shape:
                self._auditor.add_verdict(
                    _core.Verdict(
                        name,
                        f"has shape {list(actual.shape)}; expected {list(expected.shape)}",
                        actual.numel(),
                        True,
                    ),
                    name,
                )
            # What is only passed on is not a stage of its own, unless it has changed.
            elif (
                name == call.name
                or not torch.equal(expected, actual.to(expected.dtype))
                or _is_rounded(capture, expected)
            ):
                self._auditor.judge(name, capture, expected, actual)


def _is_rounded(capture: Capture, tensor: Tensor) -> bool:
    return tensor.numel() > 0 and bool(capture.read(tensor).is_rounded)


@contextmanager
def _replace_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


def audit_model(
    model: torch.nn.Module,
    inputs: Sequence[Any],
    options: dict[str, Any],
    reference: torch.nn.Module | None,
    require: str,
) -> Any:
    modules = {name or "model": module for name, module in model.named_modules()}
    if reference is not None and not set(modules.values()).isdisjoint(reference.modules()):
        raise _core.Error("audit: the reference shares modules with the model; expected a copy")
    auditor = _Auditor(len(modules))
    audit = _OperatorAudit(auditor) if reference is None else _ModuleAudit(auditor, reference)
    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(
                module.register_forward_pre_hook(
                    lambda *a, name=name: audit.enter(name, *a), with_kwargs=True
                )
            )
            stack.enter_context(module.register_forward_hook(lambda *a, name=name: audit.leave(name, *a)))
        if sys.stderr.isatty():
            stack.callback(print, "\r\x1b[K", end="", file=sys.stderr)
        stack.enter_context(torch.no_grad())
        if isinstance(audit, _OperatorAudit):
            stack.enter_context(audit)
        model(*inputs, **options)
    gaps = [
        f"{count} of the calls use {operator}, which ulpgate cannot evaluate"
        for operator, count in auditor.unsupported.items()
    ]
    return _core.report_audit(auditor.verdicts, require, gaps)
