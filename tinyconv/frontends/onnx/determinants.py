"""Converts ONNX's Det, by Gaussian elimination with one round of graph ops for each column."""

from __future__ import annotations

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.builder import functions, logic, reducing, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.ir.sizes import is_dynamic

LARGEST_MATRIX = 64  # Each column adds a few kernels.


def _eliminate(x: Value) -> tuple[Value, Value]:
    """Returns a factor and a matrix with a row and a column less, which give the determinant of x.

    The pivot is the first column's largest element, and its row changes places with the first.
    """
    best = reducing.argmax(abs(x[..., :1]), -2, keepdim=True)
    is_best = logic.eq(shapes.unsqueeze(shapes.iota(x.graph, x.shape[-2]), 1), best)
    pivot_row = reducing.sum(functions.where(is_best, x, 0), -2, keepdim=True)
    others = functions.where(is_best, x[..., :1, :], x)[..., 1:, :]
    pivot = pivot_row[..., :1]
    ratios = others[..., :1] / functions.where(logic.eq(pivot, 0), 1, pivot)
    factor = functions.where(best > 0, -pivot, pivot)
    return factor, others[..., 1:] - ratios * pivot_row[..., 1:]


@converts("Det")
def _determinant(call: OnnxCall) -> Value:
    x = call.x
    *batch, rows, columns = x.shape
    if is_dynamic(rows, columns) or rows > LARGEST_MATRIX:
        raise UnsupportedError(
            f"x has shape {x.shape}; it takes a fixed size up to {LARGEST_MATRIX}"
        )
    if rows != columns:
        raise GraphError(f"x has shape {x.shape}; its matrices must be square")
    if not rows:
        return shapes.expand(call.graph.constant(1, x.dtype), batch)
    factors = []
    for _ in range(rows - 1):
        factor, x = _eliminate(x)
        factors.append(factor)
    for factor in factors:
        x = x * factor
    return shapes.reshape(x, batch)
