"""Runs PyTorch code, and builds the expression that each of its tensors is the value of."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _core
from ._aten import MOVEMENTS, TRANSLATIONS
from ._decompositions import DECOMPOSITIONS
from ._dtypes import UnsupportedOperatorError, get_formula_dtype, to_formula_tensor
from ._views import Expr, find_window, list_offsets, read_window, to_memory_order, write_window

_LIBRARY_DIRECTORIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
# Of exact values, their results are exact. Of rounded ones, they would depend on the rounding.
_SELECTIONS = ("sort", "topk", "kthvalue", "histc", "max_pool2d_with_indices")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_ALIASES = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh", "lift_fresh_copy")


@dataclass
class _Storage:
    owner: torch.Tensor  # keeps the storage's address from being reused
    contents: Expr  # in memory order; or the name of an operator whose result cannot be followed
    is_computed: bool  # otherwise the tensor's own values are exact


def _get_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _count_stored(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().nbytes() // tensor.itemsize)


def _are_16_bit_on_cpu(args: Any) -> bool:
    return args[0].dtype in (torch.bfloat16, torch.float16) and all(
        isinstance(x, torch.Tensor) and x.is_cpu and x.dtype == args[0].dtype for x in args
    )


def find_caller() -> str:
    """The innermost line of the user's code; empty in a backward pass."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_DIRECTORIES):
        if frame.f_code.co_name in ("_engine_run_backward", "run_captured"):
            return ""
        frame = frame.f_back
    return "" if frame is None else f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def list_tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_alias(operator: Any) -> bool:
    """True if it only gives other shapes or strides to the elements that it is given."""
    name = operator.overloadpacket.__name__
    return bool(operator.is_view or torch.Tag.inplace_view in operator.tags or name in _ALIASES)


class Capture(TorchDispatchMode):  # type: ignore[misc]
    """Tensors are followed by their storage, so that any view of a result, or write to one, is understood."""

    def __init__(self) -> None:
        super().__init__()
        self.locations: list[tuple[Expr, str]] = []
        self._storages: dict[int, _Storage] = {}
        self._views: dict[Any, tuple[Expr, Expr]] = {}
        self._constants: dict[str, Expr] = {}
        self._expanding: list[Any] = []

    def run_captured(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH), torch.compiler.set_stance("force_eager"), self:
            return function(*args, **kwargs)

    @contextmanager
    def pause(self) -> Iterator[None]:
        with torch.utils._python_dispatch._disable_current_modes():
            yield

    def add_input(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, which the code may overwrite."""
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        if copy.is_floating_point() and copy.numel() > 0:
            self._storages[_get_key(copy)] = _Storage(copy, self.make_literal(copy, name), False)
        return copy

    def make_literal(self, tensor: torch.Tensor, name: str = "a tensor") -> Expr:
        return self.locate(_core.Expr.literal(name, to_formula_tensor(tensor)))

    def make_constant(self, value: float) -> Expr:
        """Equal constants are one node, so that a fault in one is fitted in all."""
        key = float(value).hex()
        if key not in self._constants:
            self._constants[key] = self.locate(_core.Expr.constant(value))
        return self._constants[key]

    def locate(self, expr: Expr) -> Expr:
        if location := find_caller():
            self.locations.append((expr, location))
        return expr

    def is_computed(self, tensor: torch.Tensor) -> bool:
        storage = self._storages.get(_get_key(tensor))
        return storage is not None and storage.is_computed

    def read(self, tensor: torch.Tensor) -> Expr:
        """A bool tensor's expression is boolean, and that of integers or fp8 is fp32."""
        storage = self._storages.get(_get_key(tensor))
        if storage is None:
            if not tensor.is_contiguous() or tensor.numel() != _count_stored(tensor) or tensor.numel() == 0:
                return self.make_literal(tensor)
            storage = self._storages[_get_key(tensor)] = _Storage(tensor, self.make_literal(tensor), False)
        if isinstance(storage.contents, str):
            raise UnsupportedOperatorError(storage.contents)
        if storage.owner.dtype != tensor.dtype:
            raise UnsupportedOperatorError("view with another dtype")
        key = (id(storage.contents), tensor.storage_offset(), tensor.shape, tensor.stride())
        if key not in self._views:
            window = find_window(tensor, _count_stored(tensor))
            if window is None:
                expr = self.gather([storage.contents], list_offsets(tensor, storage.contents))
            else:
                expr = read_window(storage.contents, tensor, window)
            self._views[key] = (storage.contents, expr)
        return self._views[key][1]

    def gather(self, tables: list[Expr], offsets: torch.Tensor) -> Expr:
        """From the elements of all the tables, one after another."""
        flat = _core.Expr.concat([table.reshape([math.prod(table.shape)]) for table in tables], 0)
        indices = _core.Expr.literal("indices", (offsets.cpu().contiguous().numpy(), "I64"))
        return flat.gather(indices.reshape(list(offsets.shape)))

    def write(self, tensor: torch.Tensor, value: Expr | str) -> None:
        """Call it before an existing tensor is overwritten."""
        size = _count_stored(tensor)
        window = find_window(tensor, size)
        if window is None:
            raise UnsupportedOperatorError("a write to overlapping or irregular strides")
        if not isinstance(value, str):
            value = to_memory_order(self.locate(value).expand(list(tensor.shape)), tensor, window)
            if tensor.numel() < size:
                contents = self.read(tensor.as_strided([size], [1], 0))
                value = write_window(contents, value.cast(contents.dtype), window, _core.Expr.concat)
        self._storages[_get_key(tensor)] = _Storage(tensor, value, True)

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        tensors = list_tensors((args, kwargs))
        is_computed = any(map(self.is_computed, tensors))
        if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name:
            raise UnsupportedOperatorError(f"{name}, which is random")
        if is_alias(operator) and not operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            return operator(*args, **kwargs)
        is_factory = name.endswith("_like") or name.startswith("new_")
        if (
            not tensors
            or is_factory
            or name in ("_local_scalar_dense", "equal", "_assert_async", "_assert_tensor_metadata")
        ):
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            return self._run_mutation(operator, name, args, kwargs)
        if (
            not is_computed
            and not any(tensor.is_floating_point() for tensor in tensors)
            and name not in ("_to_copy", "where", "mul", "div", "add", "sub", "pow")
        ):
            result = operator(*args, **kwargs)
            if not any(tensor.is_floating_point() for tensor in list_tensors(result)):
                return result

        if name in _SELECTIONS and not is_computed:
            return operator(*args, **kwargs)
        if name in MOVEMENTS and not MOVEMENTS[name](*args, **kwargs):
            return self._run_movement(operator, name, args, kwargs, is_computed)
        if name in TRANSLATIONS and operator.namespace == "aten":
            return self._run_translation(operator, name, args, kwargs, is_computed)
        return self._run_decomposition(operator, name, args, kwargs, is_computed)

    def _run_translation(self, operator: Any, name: str, args: Any, kwargs: Any, is_computed: bool) -> Any:
        if name in _PRODUCTS and _are_16_bit_on_cpu(args):
            # On most CPUs, PyTorch's 16-bit products would take many times as long as the verdict.
            result = operator(*(tensor.float() for tensor in args), **kwargs).to(args[0].dtype)
        else:
            result = operator(*args, **kwargs)
        outputs = list_tensors(result)
        # Integers that follow from exact values are exact.
        if outputs[0].numel() == 0 or (
            not is_computed and not any(output.is_floating_point() for output in outputs)
        ):
            return result
        values = TRANSLATIONS[name](self, outputs[0], *args, **kwargs)
        for output, value in zip(outputs, values if isinstance(values, tuple) else (values,), strict=True):
            if isinstance(value, str) and not is_computed:
                continue
            self.write(
                output,
                value
                if isinstance(value, str)
                else value.reshape(list(output.shape))
                if math.prod(value.shape) == output.numel()
                else value,
            )
        return result

    def _run_movement(self, operator: Any, name: str, args: Any, kwargs: Any, is_computed: bool) -> Any:
        """The operator itself, run on the elements' indices, says where each one goes."""
        result = operator(*args, **kwargs)
        if not is_computed or result.numel() == 0:
            return result
        tables: list[Expr] = []

        def replace(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.dtype != result.dtype:
                if self.is_computed(tensor):
                    raise UnsupportedOperatorError(f"{name} with computed indices")
                return tensor
            first = sum(math.prod(table.shape) for table in tables)
            tables.append(self.read(tensor))
            return torch.arange(first, first + tensor.numel(), device=tensor.device).view(tensor.shape)

        offsets = operator(*tree_map_only(torch.Tensor, replace, args), **kwargs)
        self.write(result, self.gather(tables, offsets))
        return result

    def _run_mutation(self, operator: Any, name: str, args: Any, kwargs: Any) -> Any:
        outputs = [argument.name for argument in operator._schema.arguments if argument.is_out]
        functional = getattr(torch.ops.aten, name.removesuffix("_"), None)
        if len(outputs) > 1 or functional is None or not (outputs or name.endswith("_")):
            raise UnsupportedOperatorError(name)
        target = kwargs[outputs[0]] if outputs else args[0]
        with self:
            if name == "copy_":
                value = args[1].to(target.dtype).expand(target.shape)
            elif name in ("zero_", "fill_") and not isinstance(
                args[-1] if name == "fill_" else 0, torch.Tensor
            ):
                value = torch.full_like(target, args[1] if name == "fill_" else 0)
            else:
                value = functional(*args, **{k: v for k, v in kwargs.items() if k not in outputs}).to(
                    target.dtype
                )
        if target.shape != value.shape:
            target.resize_(value.shape)
        if target.numel() > 0 and (self.is_computed(value) or self.is_computed(target)):
            self.write(target, self.read(value))
        else:
            self._storages.pop(_get_key(target), None)
        return target.copy_(value)

    def _run_decomposition(self, operator: Any, name: str, args: Any, kwargs: Any, is_computed: bool) -> Any:
        decompose = (
            DECOMPOSITIONS.get(name) if operator.namespace == "aten" else getattr(operator, "impl_aten", None)
        )
        if decompose is None and operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            decompose = operator.decompose
        decompose = decompose or decomposition_table.get(operator)
        # PyTorch defines some operators by primitives that it defines by those operators.
        if decompose is not None and operator not in self._expanding:
            self._expanding.append(operator)
            try:
                with self:
                    result = decompose(*args, **kwargs)
            finally:
                self._expanding.pop()
            if result is not NotImplemented:
                return result
        result = operator(*args, **kwargs)
        if is_computed or any(output.is_floating_point() for output in list_tensors(result)):
            raise UnsupportedOperatorError(
                name if operator.namespace == "aten" else str(operator.overloadpacket)
            )
        return result

    def read_as(self, value: Any, dtype: torch.dtype) -> Expr:
        """An operand, converted as type promotion would convert it. Widening is left to the operation."""
        name = get_formula_dtype(dtype)
        if not isinstance(value, torch.Tensor):
            return self.make_constant(value).cast(name)
        if not self.is_computed(value) and not value.is_floating_point():
            return self.make_literal(value.to(torch.float32)).cast(name)
        expr = self.read(value)
        if expr.dtype == "BOOL":
            return expr.select(self.make_constant(1), self.make_constant(0))
        return expr if name == "F32" else expr.cast(name)
