"""Converts the ATen ops that write at indices. Only `index_put` and `index_fill` wrap them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import assigning, functions, gathering, scattering, shapes
from tinyconv.frontends.builder.broadcasting import joint_shape
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.running import cumsum
from tinyconv.frontends.pytorch.aten.movement import index_key
from tinyconv.frontends.pytorch.aten.registry import as_values, converts
from tinyconv.ir.ops.scattering import Update

UPDATES: dict[str | None, Update] = {None: "set", "add": "add", "multiply": "mul"}


def _with_axis(x: Any) -> Any:
    """Makes a vector of a scalar value, as torch does for these ops."""
    return shapes.reshape(x, 1) if isinstance(x, Value) and not x.ndim else x


@converts("scatter")
def _scatter(x: Operand, dim: int, index: Any, src: Operand, reduce: str | None = None) -> Value:
    x, index, src = as_values(x, index, src)
    rows, index, update = _with_axis(x), _with_axis(index), UPDATES[reduce]
    written = scattering.scatter_along(rows, dim, index, src, update, wraps=False)
    return shapes.as_shape(written, x.shape)


converts("scatter_add")(lambda x, dim, index, src: _scatter(x, dim, index, src, "add"))


@converts("scatter_reduce")
def _scatter_reduce(
    x: Operand, dim: int, index: Any, src: Operand, reduce: str, include_self: bool = True
) -> Value:
    x, index, src = as_values(x, index, src)
    rows, index = _with_axis(x), _with_axis(index)
    written = scattering.reduce_along(rows, dim, index, src, reduce, include_self, wraps=False)
    return shapes.as_shape(written, x.shape)


def _slices(x: Value, dim: int, index: Value) -> gathering.Selection:
    dim = arguments.axis(dim, x.ndim)
    return gathering.on_axes(x, {dim: _with_axis(index)}, dim)


def _write_slices(x: Any, dim: int, index: Any, source: Any, update: Update, wraps: bool) -> Value:
    x, index, source = as_values(x, index, source)
    rows = _with_axis(x)
    written = scattering.write(rows, _slices(rows, dim, index), source, update, wraps=wraps)
    return shapes.as_shape(written, x.shape)


converts("index_copy")(
    lambda x, dim, index, source: _write_slices(x, dim, index, source, "set", False)
)
converts("index_fill")(
    lambda x, dim, index, value: _write_slices(x, dim, index, value, "set", True)
)


@converts("index_add")
def _index_add(x: Operand, dim: int, index: Any, source: Operand, alpha: float = 1) -> Value:
    return _write_slices(x, dim, index, source if alpha == 1 else source * alpha, "add", False)


@converts("index_reduce")
def _index_reduce(
    x: Operand, dim: int, index: Any, source: Operand, reduce: str, include_self: bool = True
) -> Value:
    x, index, source = as_values(x, index, source)
    rows = _with_axis(x)
    at = _slices(rows, dim, index)
    written = scattering.reduce_into(rows, at, source, reduce, include_self, wraps=False)
    return shapes.as_shape(written, x.shape)


@converts("index_put", "_unsafe_index_put")
def _index_put(
    x: Operand, indices: Sequence[Any], values: Operand, accumulate: bool = False
) -> Value:
    return assigning.assign(x, index_key(indices), values, accumulate=accumulate)


@converts("masked_scatter")
def _masked_scatter(x: Operand, mask: Operand, source: Operand) -> Value:
    """Gives each true element the next one of `source`. Its shape does not depend on the mask."""
    x, mask, source = as_values(x, mask, source)
    shape = joint_shape(x.shape, mask.shape)
    flat = shapes.flatten(shapes.expand(mask, shape))
    # A false element reads the 0 in front, so that even an empty source has something to read.
    padded = shapes.pad(shapes.flatten(source), [1, 0])
    new = gathering.gather_axes(padded, {0: functions.where(flat, cumsum(flat, 0), 0)}, 0)
    return functions.where(mask, shapes.reshape(new, shape), x)
