"""Strided views of a storage whose contents are an expression."""

import math
from typing import Any, NamedTuple

import torch

Expr = Any
"""An expression of the native half."""


class Window(NamedTuple):
    """A view as a slice of its storage, once that is reshaped to `grid`."""

    grid: list[int]
    ranges: list[tuple[int, int]]
    axes: list[int]  # those of the view that have more than one stored element, by falling stride


def find_window(view: torch.Tensor, storage_size: int) -> Window | None:
    """None if the view is no such slice, as when its elements overlap."""
    axes = [axis for axis in range(view.ndim) if view.shape[axis] > 1 and view.stride(axis) > 0]
    axes.sort(key=view.stride, reverse=True)
    grid, ranges = [], []
    outer, offset = storage_size, view.storage_offset()
    for stride, extent in [*((view.stride(axis), view.shape[axis]) for axis in axes), (1, 1)]:
        first, offset = divmod(offset, stride)
        if outer % stride != 0 or first + extent > outer // stride:
            return None
        grid.append(outer // stride)
        ranges.append((first, first + extent))
        outer = stride
    if len(grid) > 1 and grid[-1] == 1:
        return Window(grid[:-1], ranges[:-1], axes)
    return Window(grid, ranges, axes)


def permute(expr: Expr, axes: list[int]) -> Expr:
    return expr if axes == sorted(axes) else expr.permute(axes)


def read_window(contents: Expr, view: torch.Tensor, window: Window) -> Expr:
    if window.ranges != [(0, extent) for extent in window.grid]:
        contents = contents.reshape(window.grid)
        for axis, (begin, end) in enumerate(window.ranges):
            contents = contents.slice(axis, begin, end)
    stored_shape = [extent if axis in window.axes else 1 for axis, extent in enumerate(view.shape)]
    if window.axes != sorted(window.axes):
        contents = contents.reshape([view.shape[axis] for axis in window.axes])
        contents = contents.permute([window.axes.index(axis) for axis in sorted(window.axes)])
    return contents.reshape(stored_shape).expand(list(view.shape))


def to_memory_order(value: Expr, view: torch.Tensor, window: Window) -> Expr:
    """`value` has the view's shape."""
    if window.axes == sorted(window.axes):
        return value
    return value.permute([axis for axis in range(view.ndim) if axis not in window.axes] + window.axes)


def write_window(contents: Expr, value: Expr, window: Window, concat: Any) -> Expr:
    """The storage's contents, with `value`, which is in memory order, in the window."""

    def insert(block: Expr, axis: int) -> Expr:
        if axis == len(window.grid):
            return value.reshape(block.shape)
        (begin, end), extent = window.ranges[axis], window.grid[axis]
        before = [block.slice(axis, 0, begin)] if begin > 0 else []
        after = [block.slice(axis, end, extent)] if end < extent else []
        return concat([*before, insert(block.slice(axis, begin, end), axis + 1), *after], axis)

    return insert(contents.reshape(window.grid), 0)


def list_offsets(view: torch.Tensor, contents: Expr) -> torch.Tensor:
    """Each element's index in the storage."""
    return torch.arange(math.prod(contents.shape)).as_strided(
        view.shape, view.stride(), view.storage_offset()
    )
