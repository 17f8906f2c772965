"""Converts the ATen ops that reshape, index, join, pad or overwrite tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import assigning, functions, gathering, indexing, shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.pytorch.aten.elementwise import with_dtype
from tinyconv.frontends.pytorch.aten.registry import as_values, converts, converts_as_named

converts_as_named(shapes, "pad flip flatten reshape squeeze unsqueeze permute transpose")
converts_as_named(shapes, "slice split chunk stack roll pixel_shuffle pixel_unshuffle")
converts_as_named(assigning, "slice_scatter")
converts_as_named(indexing, "unfold diagonal")
converts("view", "_unsafe_view")(shapes.reshape)
converts("split_with_sizes")(shapes.split)
converts("constant_pad_nd")(lambda x, pad, value=0: shapes.pad(x, pad, value=value))
converts("reflection_pad{}d")(partial(shapes.pad, mode="reflect"))
converts("replication_pad{}d")(partial(shapes.pad, mode="replicate"))
converts("expand")(lambda x, size, implicit=False: shapes.expand(x, size))
converts("unbind")(lambda x, dim=0: [shapes.select(x, dim, i) for i in range(x.shape[dim])])


def index_key(indices: Sequence[Any]) -> tuple[Any, ...]:
    """Returns ATen's list of indices as a Python key. In that list, None takes a whole axis."""
    return tuple(slice(None) if index is None else index for index in indices)


converts("index", "_unsafe_index")(lambda x, indices: indexing.index(x, index_key(indices)))
converts("repeat", "tile")(shapes.repeat)


# torch takes no negative index in `gather`, `index_select` or `embedding`, so those do not wrap.
@converts("gather")
def _gather(x: Operand, dim: int, index: Any, sparse_grad: bool = False) -> Value:
    if isinstance(index, Value):
        return gathering.gather_along(as_value(index.graph, x), dim, index, wraps=False)
    return indexing.gather(x, dim, index)


@converts("index_select")
def _index_select(x: Operand, dim: int, index: Any) -> Value:
    if not isinstance(index, Value):
        return indexing.index_select(x, dim, index)
    dim = arguments.axis(dim, x.ndim)
    return gathering.gather_axes(
        as_value(index.graph, x), {dim: shapes.flatten(index)}, dim, wraps=False
    )


@converts("select")
def _select(x: Operand, dim: int, index: Any) -> Value:
    if isinstance(index, Value):
        return indexing.index_select(x, dim, index)
    return shapes.select(x, dim, index)


@converts("embedding")
def _embedding(
    weight: Operand, index: Any, padding_idx: int = -1, by_frequency: bool = False, *_: bool
) -> Value:
    if isinstance(weight, Value) and by_frequency:
        raise UnsupportedError("scale_grad_by_freq is not supported")
    if isinstance(weight, Value) and padding_idx >= 0:
        # The padding's row is read like any other, but gets no gradient.
        is_padding = np.arange(weight.shape[0])[:, None] == padding_idx
        weight = functions.where(is_padding, functions.detach(weight), weight)
    if isinstance(index, Value):
        return gathering.gather_axes(as_value(index.graph, weight), {0: index}, 0, wraps=False)
    return indexing.index_select(weight, 0, index)


@converts("channel_shuffle")
def _channel_shuffle(x: Value, groups: int) -> Value:
    grouped = shapes.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return shapes.reshape(shapes.transpose(grouped, 1, 2), x.shape)


@converts("getitem")
def _getitem(results: Sequence[Any], position: int) -> Any:
    """Picks one result of an op that has several, of which its converter may give only some."""
    if position >= len(results):
        raise UnsupportedError("only the op's first result is supported, not its statistics")
    result = results[position]
    return result(results[0]) if isinstance(result, partial) else result


@converts("cat", "concat", "concatenate")
def _cat(tensors: Sequence[Operand], dim: int = 0) -> Value:
    # torch skips a tensor of shape (0,), whatever the rank of the others.
    return shapes.concat([x for x in tensors if tuple(x.shape) != (0,)] or tensors, dim)


@converts("copy")
def _copy(destination: Operand, source: Operand, non_blocking: bool = False) -> Value:
    """Returns what `destination[...] = source` leaves: the source, cast and broadcast."""
    if not isinstance(source, Value):
        source = destination.graph.constant(source, destination.dtype)
    return shapes.expand(with_dtype(source, dtype=destination.dtype), tuple(destination.shape))


@converts("select_scatter")
def _select_scatter(x: Operand, src: Operand, dim: int, index: int) -> Value:
    src = shapes.unsqueeze(src, dim) if isinstance(src, Value) else src.unsqueeze(dim)
    x, src = as_values(x, src)
    count = x.shape[dim]
    x.graph.require([index >= -count, index < count], f"the index {index} is out of range")
    start = arguments.from_start(index, count)
    return assigning.slice_scatter(x, src, dim, start, start + 1)
