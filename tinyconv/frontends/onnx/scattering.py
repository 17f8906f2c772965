"""Converts ONNX's scatters."""

from __future__ import annotations

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import assigning, logic, scattering, shapes
from tinyconv.frontends.builder.gathering import Selection, as_indices
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.ir.ops.requirements import all_equal
from tinyconv.ir.ops.scattering import Update
from tinyconv.ir.sizes import larger

UPDATES: dict[str, Update] = {"none": "set", "add": "add", "mul": "mul", "max": "max", "min": "min"}


def _update(call: OnnxCall) -> Update:
    if call.get("reduction") == "mean":
        raise UnsupportedError("the reduction 'mean' is not supported; add, and divide by a count")
    return UPDATES[arguments.choice("reduction", call.get("reduction", "none"), list(UPDATES))]


@converts("ScatterND")
def _scatter_nd(call: OnnxCall) -> Value:
    indices, update = call[1], _update(call)
    key = tuple(indices[..., axis] for axis in range(indices.shape[-1]))
    if update == "set" and not isinstance(indices, Value):  # Its reads can fuse with others.
        return assigning.assign(call.x, key, call[2])
    return scattering.scatter_axes(call.x, dict(enumerate(key)), 0, call.value(2), update)


@converts("Scatter", "ScatterElements")
def _scatter_elements(call: OnnxCall) -> Value:
    x, dim = call.x, call.get("axis", 0)
    return scattering.scatter_along(x, dim, call.value(1), call.value(2), _update(call))


@converts("TensorScatter")
def _tensor_scatter(call: OnnxCall) -> Value:
    """Converts TensorScatter, which writes each sample's update into a cache at its own start."""
    cache, update = call.x, call.value(1)
    dim = arguments.axis(call.get("axis", -2), cache.ndim)
    length, count = cache.shape[dim], update.shape[dim]
    others = [(*x.shape[:dim], *x.shape[dim + 1 :]) for x in (cache, update)]
    call.graph.require(
        [dim > 0, count <= length, *all_equal(*others)],
        f"an update of shape {update.shape} does not fit {cache.shape} along axis {dim}",
    )
    steps = shapes.iota(call.graph, count)
    positions = shapes.reshape(steps, (count, *[1] * (cache.ndim - 1 - dim)))
    if call[2] is not None:
        starts = as_indices(cache, call.value(2))
        positions += shapes.reshape(starts, (update.shape[0], *[1] * (cache.ndim - 1)))
    if arguments.choice("mode", call.get("mode", "linear"), ("linear", "circular")) == "circular":
        positions = logic.remainder(positions, larger(length, 1))
    follows = tuple(None if axis == dim else axis for axis in range(cache.ndim))
    return scattering.write(
        cache, Selection(update.shape, follows, [positions]), update, wraps=False
    )
