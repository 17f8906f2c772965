"""Converts ONNX's convolutions, pools and their inverses, and works out their padding."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, layers, patches, pooling, reducing, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.operands import add_windowed, building
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, limits
from tinyconv.ir.index import row_major
from tinyconv.ir.ops.convolution import spans
from tinyconv.ir.sizes import ceil_div, is_dynamic, larger, smaller

PadPairs = list[tuple[int, int]]
"""The padding before and after each axis."""


def torch_pad_list(pairs: Sequence[tuple[int, int]]) -> list[int]:
    """Flattens padding into the list that `tc.pad` takes, which has the last axis first."""
    return [amount for pair in reversed(pairs) for amount in pair]


def reshaped(operand: Any, shape: Any) -> Any:
    """Reshapes a value or an array. An array stays one, and adds nothing to the graph."""
    return shapes.reshape(operand, shape) if isinstance(operand, Value) else operand.reshape(shape)


def per_channel(operand: Any, x: Value) -> Any:
    """Reshapes a vector so that it broadcasts along the channel axis of x."""
    return reshaped(operand, (-1, *[1] * (x.ndim - 2)))


def _per_axis(call: OnnxCall, name: str, default: int) -> tuple[int, ...]:
    """Returns an attribute that has an entry for each spatial axis, none less than `default`."""
    return arguments.per_axis(name, call.get(name) or default, call.x.ndim - 2, default)


def _auto_pad(call: OnnxCall) -> str:
    rules = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    return arguments.choice("auto_pad", call.get("auto_pad") or "NOTSET", rules)


def _split_padding(call: OnnxCall, totals: Sequence[int]) -> PadPairs:
    """Shares each axis's total padding between its ends.

    An odd element goes last for SAME_UPPER, and first otherwise. A negative total all goes last.
    """
    is_upper = _auto_pad(call) == "SAME_UPPER"
    pairs = []
    for total in totals:
        before = larger(total // 2 if is_upper else total - total // 2, 0)
        pairs.append((before, total - before))
    return pairs


def explicit_pads(call: OnnxCall) -> PadPairs:
    """Returns the attribute `pads`, or zeros if it is absent or `auto_pad` overrides it."""
    rank = call.x.ndim - 2
    pads = call.get("pads")
    if _auto_pad(call) != "NOTSET" or not pads:
        pads = [0] * (2 * rank)
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _pads(call: OnnxCall, window: Sequence[int]) -> PadPairs:
    """Returns the padding of a convolution or a pool whose dilated kernel spans `window`."""
    if not _auto_pad(call).startswith("SAME"):
        return explicit_pads(call)
    totals = []
    axes = zip(call.x.shape[2:], _per_axis(call, "strides", 1), window, strict=True)
    for size, stride, span in axes:
        output_size = ceil_div(size, stride)
        totals.append(larger(0, (output_size - 1) * stride + span - size))
    return _split_padding(call, totals)


def conv_options(call: OnnxCall) -> dict[str, Any]:
    """Checks `kernel_shape`, and returns the keywords that both kinds of convolution take."""
    weight = call[1]
    kernel_shape = call.get("kernel_shape")
    if kernel_shape and tuple(kernel_shape) != tuple(weight.shape[2:]):
        raise GraphError(f"kernel_shape is {kernel_shape}, but the weight is {weight.shape}")
    return {
        "stride": _per_axis(call, "strides", 1),
        "dilation": _per_axis(call, "dilations", 1),
        "groups": call.get("group", 1),
    }


@converts("Conv")
def _conv(call: OnnxCall) -> Value:
    x, weight, bias = call[0], call[1], call[2]
    options = conv_options(call)
    pads = _pads(call, spans(weight.shape[2:], options["dilation"]))
    return layers.conv(x, weight, bias, padding=pads, **options)


def _transposed_pads(call: OnnxCall, options: dict[str, Any]) -> PadPairs:
    """Returns how much a ConvTranspose crops from its full result. A negative amount extends it."""
    input_sizes = call.x.shape[2:]
    pads = explicit_pads(call)
    if call.get("output_shape"):
        output_sizes = call.get("output_shape")[-len(input_sizes) :]
    elif _auto_pad(call).startswith("SAME"):
        output_sizes = list(map(operator.mul, input_sizes, options["stride"]))
    else:
        return pads
    window = spans(call[1].shape[2:], options["dilation"])
    axes = zip(input_sizes, options["stride"], window, options["output_padding"], strict=True)
    full_sizes = [(size - 1) * stride + span + extra for size, stride, span, extra in axes]
    totals = [full - size for full, size in zip(full_sizes, output_sizes, strict=True)]
    return _split_padding(call, totals)


@converts("ConvTranspose")
def _conv_transpose(call: OnnxCall) -> Value:
    x, weight, bias = call[0], call[1], call[2]
    options = conv_options(call)
    options["output_padding"] = _per_axis(call, "output_padding", 0)
    pads = _transposed_pads(call, options)
    crops = [(before, larger(after, 0)) for before, after in pads]
    if crops == pads:
        return layers.conv_transpose(x, weight, bias, padding=pads, **options)
    # No tap reaches the elements by which the result grows, but the bias does.
    y = layers.conv_transpose(x, weight, padding=crops, **options)
    y = shapes.pad(y, torch_pad_list([(0, larger(-after, 0)) for _, after in pads]))
    return y if bias is None else y + per_channel(bias, y)


converts("GlobalAveragePool")(lambda call: pooling.global_avg_pool(*call.inputs))
converts("GlobalMaxPool")(lambda call: pooling.global_max_pool(*call.inputs))


@converts("MaxPool")
def _max_pool(call: OnnxCall) -> list[Value]:
    """Converts a pool, and its indices if it has that output. They count through all of x."""
    x, top = call.x, _pool(call)
    if not any(call.node.output[1:]):
        return [top]
    kernel, dilation = tuple(call.need("kernel_shape")), _per_axis(call, "dilations", 1)
    before = tuple(before for before, _ in _pads(call, spans(kernel, dilation)))
    op = ops.MaxPool(kernel, _per_axis(call, "strides", 1), before, dilation)
    indices = pooling.indices_of_maxima(op, top, x)
    size = x.shape[2:]
    if call.get("storage_order"):  # The first spatial axis then changes fastest.
        steps = zip(size, row_major(size), row_major(size[::-1])[::-1], strict=True)
        indices = reduce(operator.add, (indices // old % n * new for n, old, new in steps))
    planes = shapes.iota(x.graph, x.shape[0] * x.shape[1]) * math.prod(size)
    return [top, indices + shapes.reshape(planes, (*x.shape[:2], *[1] * len(size)))]


@converts("MaxUnpool")
def _max_unpool(call: OnnxCall) -> Value:
    """Converts the inverse of a pool, whose indices count through the whole result."""
    x, indices = call.x, call.value(1)
    geometry = x.shape[2:], _per_axis(call, "strides", 1), call.need("kernel_shape")
    axes = zip(*geometry, explicit_pads(call), strict=True)
    least = (*x.shape[:2], *((n - 1) * s + k - sum(pads) for n, s, k, pads in axes))
    shape = least if call[2] is None else call.sizes("output_shape", 2, 0)
    if shape != least and not _come_from_a_pool(indices):
        raise UnsupportedError(
            f"releases of ONNX disagree on whether its indices count in {shape} or in {least}; "
            "take them from a MaxPool in the model, or leave out output_shape"
        )
    return pooling.unpool_into(x, indices, shape, 0)


def _come_from_a_pool(indices: Value) -> bool:
    network = indices.graph.network
    sources = network.needed_for([indices.name])
    return any(isinstance(n.op, ops.MaxPoolIndices) and n.name in sources for n in network.nodes)


@converts("Col2Im")
def _col2im(call: OnnxCall) -> Value:
    size, kernel = call.sizes("image_shape", 1, 1), call.need("block_shape", 2)
    pads = call.get("pads") or [0] * (2 * len(size))
    pairs = list(zip(pads[: len(size)], pads[len(size) :], strict=True))
    dilation, stride = call.get("dilations") or 1, call.get("strides") or 1
    return patches.fold(call.x, size, kernel, dilation, pairs, stride)


@converts("AveragePool")
def _pool(call: OnnxCall) -> Value:
    """Converts a pool. Padding that torch's pools cannot express becomes a pad op before it."""
    x = call.x
    kernel = call.need("kernel_shape")
    stride = _per_axis(call, "strides", 1)
    dilation = _per_axis(call, "dilations", 1)
    window = spans(kernel, dilation)
    pads = _pads(call, window)
    ceil_mode = bool(call.get("ceil_mode")) and _auto_pad(call) == "NOTSET"
    counts_pads = bool(call.get("count_include_pad"))
    is_max = call.node.op_type == "MaxPool"

    torch_can_pad = all(
        before == after and not is_dynamic(after) and after <= taps // 2
        for (before, after), taps in zip(pads, kernel, strict=True)
    )
    if torch_can_pad and (is_max or max(dilation) == 1):
        padding = [before for before, _ in pads]
        if is_max:
            return pooling.max_pool(x, kernel, stride, padding, dilation, ceil_mode)
        return pooling.avg_pool(x, kernel, stride, padding, ceil_mode, counts_pads)

    axes = zip(x.shape[2:], window, stride, pads, strict=True)
    exact_pads = [_pads_to_last_window(*axis, ceil_mode) for axis in axes]
    if is_max:
        lowest = -math.inf if x.dtype in FLOATS else limits(x.dtype)[0]
        padded = shapes.pad(x, torch_pad_list(exact_pads), value=lowest)
        return pooling.max_pool(padded, kernel, stride, 0, dilation)
    padded = shapes.pad(x, torch_pad_list(exact_pads), value=0)
    mask = _counted_elements(x, pads, exact_pads, counts_pads)
    return _window_sums(call, padded) / _window_sums(call, mask)


def _window_sums(call: OnnxCall, padded: Value) -> Value:
    """Sums each of a pool's windows over a value that has its padding already."""
    kernel = _per_axis(call, "kernel_shape", 1)
    geometry = _per_axis(call, "strides", 1), (0,) * len(kernel), _per_axis(call, "dilations", 1)
    with building("avg_pool", None, x=padded) as (step, _):
        return add_windowed(
            step, ops.AvgPool(kernel, *geometry, divisor_override=1), len(kernel), padded
        )


@converts("LpPool")
def _norm_pool(call: OnnxCall) -> Value:
    """Takes the p-norm of each window."""
    order = call.get("p", 2)
    window = spans(call.need("kernel_shape"), _per_axis(call, "dilations", 1))
    ceil_mode = bool(call.get("ceil_mode")) and _auto_pad(call) == "NOTSET"
    axes = zip(
        call.x.shape[2:], window, _per_axis(call, "strides", 1), _pads(call, window), strict=True
    )
    pads = [_pads_to_last_window(*axis, ceil_mode) for axis in axes]
    powers = shapes.pad(abs(call.x) ** order, torch_pad_list(pads))
    return functions.root(_window_sums(call, powers), order)


@converts("GlobalLpPool")
def _global_norm_pool(call: OnnxCall) -> Value:
    return reducing.vector_norm(call.x, call.get("p", 2), list(range(2, call.x.ndim)), True)


def _pads_to_last_window(
    size: int, span: int, stride: int, pads: tuple[int, int], ceil_mode: bool
) -> tuple[int, int]:
    """Returns padding for one axis that ends exactly where the pool's last window does."""
    before, after = pads
    room = size + before + after - span
    if ceil_mode:  # A window may overhang the padding, but may not start after the input.
        last_window = smaller(ceil_div(room, stride), (size + before - 1) // stride)
    else:
        last_window = room // stride
    return before, last_window * stride + span - size - before


def _counted_elements(x: Value, pads: PadPairs, exact_pads: PadPairs, counts_pads: bool) -> Value:
    """Returns a mask over x with its `exact_pads`, which is 1 where an average counts an element.

    With `counts_pads` the node's own `pads` count, but what `ceil_mode` adds never does.
    """
    sizes = list(x.shape[2:])
    uncounted = list(exact_pads)
    if counts_pads:
        for axis, (before, after) in enumerate(pads):
            sizes[axis] += before + after
            uncounted[axis] = (0, exact_pads[axis][1] - after)
    ones = shapes.expand(x.graph.constant(1, x.dtype), (1, 1, *sizes))
    return shapes.pad(ones, torch_pad_list(uncounted))
