"""Evaluates the arithmetic that exporters write on shapes, when those hold dynamic sizes.

    Shape(x) -> Gather(2) -> Mul(2) -> Concat -> Reshape(y, ...)

becomes

    reshape(y, (n, 2*h))

So none of those nodes reaches the graph. Between them flows a *size tensor*: a NumPy array of
objects, whose dtype's metadata notes the dtype that it has in the model. An integer or boolean
element is an `int` or a symbolic `Size`. A real one is a `float` or a `Quotient` of sizes.
Where floats may round that to another integer, the program computes the integer and measures it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any, cast

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import shapes
from tinyconv.frontends.builder.elements import elements
from tinyconv.frontends.builder.functions import as_dtype, soft_cast
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.builder.sizes import as_size, hint_of
from tinyconv.frontends.dynamic_sizes import Quotient
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.call import OnnxCall, convert
from tinyconv.frontends.onnx.constants import evaluate_constant
from tinyconv.frontends.onnx.protos import NodeProto, dtype_of
from tinyconv.ir.dtypes import FLOATS, real
from tinyconv.ir.evaluate import Array
from tinyconv.ir.sizes import can_prove, distance, holds, is_dynamic, larger, smaller

# These ops only move the elements of their first input about, or for Concat those of all inputs.
MOVES_ELEMENTS = (
    "Identity", "Gather", "Slice", "Concat", "Unsqueeze", "Squeeze", "Reshape", "Transpose",
    "Flatten", "Split", "Tile",
)  # fmt: skip
# The converters of these ops take size tensors as they are, in the inputs after the first.
TAKES_SIZES = ("Reshape", "Expand", "Slice", "Pad", "Resize", "Upsample", "Split", "Gather", "Tile")
# And these take them in any input.
TAKES_ONLY_SIZES = ("ConstantOfShape", "Range", "If", "Loop", *models.ON_CONTAINERS)
ROUNDINGS = ("Floor", "Ceil", "Cast", "CastLike")
COMPARISONS = ("Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual")


def has_sizes(operand: Any) -> bool:
    """Tells whether an operand is a size tensor. ONNX's strings are arrays of objects too."""
    return (
        isinstance(operand, np.ndarray)
        and operand.dtype == object
        and operand.size > 0
        and (not isinstance(operand.flat[0], str | bytes))
    )


def size_tensor(items: Any, dtype: Any, maker: OnnxCall | None = None) -> Array:
    """Returns the items as a size tensor, or as an ordinary array if none of them is dynamic.

    `maker` is the node that computes them.
    """
    array = np.array(items, object)
    if np.dtype(dtype).kind in "iu" and np.dtype(dtype).itemsize < 4:
        # A size may not fit in so few bits, and then wraps round.
        low, span = np.iinfo(dtype).min, 1 << np.iinfo(dtype).bits
        array = _elementwise(lambda item: (item - low) % span + low, array)
    if any(is_dynamic(item) or isinstance(item, Quotient) for item in array.flat):
        return array.view(
            np.dtype(object, metadata={"stands for": np.dtype(dtype), "maker": maker})
        )
    return np.array(array.tolist()).reshape(array.shape).astype(dtype)


def model_dtype(operand: Any) -> Any:
    """Returns the dtype that an operand has in the model, even if it is a size tensor."""
    return operand.dtype.metadata["stands for"] if has_sizes(operand) else operand.dtype


def _is_inexact(item: Any) -> bool:
    return isinstance(item, Quotient) and item.is_inexact


def as_data(graph: Graph, tensor: Any) -> Value:
    """Returns any tensor as a value of the graph, in the dtype that it has in the model."""
    if not isinstance(tensor, Value | np.ndarray):
        raise UnsupportedError("it has a sequence or an optional where only a tensor may be")
    if isinstance(tensor, Value) or not has_sizes(tensor):
        return as_value(graph, tensor)
    maker = (tensor.dtype.metadata or {})["maker"]
    if maker and any(map(_is_inexact, tensor.flat)):  # Only the model's own ops round as it does.
        return cast(Value, convert(with_data_operands(maker))[0])
    dtype = arguments.dtype(model_dtype(tensor))
    wide = real(dtype) if dtype in FLOATS else "int64"
    items = [soft_cast(Quotient.of(item).value(graph, wide), dtype) for item in tensor.flat]
    return shapes.reshape(shapes.stack(items), tensor.shape)


def with_data_operands(call: OnnxCall) -> OnnxCall:
    """Makes values of the size tensors that a node reads as data, and not as a shape."""
    op_type = call.node.op_type
    count = 0 if op_type in TAKES_ONLY_SIZES else 1 if op_type in TAKES_SIZES else len(call.inputs)
    data = (as_data(call.graph, x) if has_sizes(x) else x for x in call.inputs[:count])
    return replace(call, inputs=[*data, *call.inputs[count:]])


def selected(test: Array, first: Array, second: Array) -> Array:
    """Returns the size tensor that is `first` where `test` is 1, and `second` where it is 0."""
    return size_tensor(_elementwise(_select, test, first, second), model_dtype(first))


def _is_real(item: Any) -> bool:
    return isinstance(item, float | Quotient)


def _float_if_constant(number: Quotient) -> Any:
    is_known = not is_dynamic(number.numerator, number.denominator)
    return number.numerator / number.denominator if is_known else number


def _by_type(on_reals: Callable[..., Any], on_integers: Callable[..., int]) -> Callable[..., Any]:
    """Returns a function that takes `on_reals` if any item is real, and else `on_integers`."""

    def function(*items: Any) -> Any:
        if any(map(_is_real, items)):
            quotients = list(map(Quotient.of, items))
            result = on_reals(*quotients)
            # The model has rounded a ratio of sizes, so h * (800 / h) may come to less than 800.
            if len(items) > 1 and is_dynamic(*(x.denominator for x in quotients)):
                result = replace(result, is_inexact=True)
            return _float_if_constant(result)
        return on_integers(*items)

    return function


def _difference(first: Any, second: Any) -> int:
    """Returns an integer or a size that has the sign of `first - second`."""
    return (Quotient.of(first) - Quotient.of(second)).numerator


def _is_equal(first: Any, second: Any) -> int:
    """Returns a size that is 1 where the two are equal, and 0 elsewhere."""
    return holds(-distance(_difference(first, second), 0))


def _equal_with_guard(graph: Graph, first: Any, second: Any) -> int:
    """Compares two items, but settles `size == -1` as false, with a guard that it is so.

    An exported `expand` asks that of every size, and a symbolic answer would clutter its shape.
    """
    if not (is_dynamic(first, second) and -1 in (first, second)):
        return _is_equal(first, second)
    size = first if is_dynamic(first) else second
    graph.require(size >= 0, f"the model takes {size} for a size, so it must not be negative")
    return 0


def _select(test: int, first: Any, second: Any) -> Any:
    """Returns `first` where `test` is 1 and `second` where it is 0. The test may be dynamic."""
    if not is_dynamic(test):
        return first if test else second
    return _add(_mul(test, first), _mul(1 - test, second))


def _max(first: Any, second: Any) -> Any:
    return _neg(_min(_neg(first), _neg(second)))


_add = _by_type(operator.add, operator.add)
_mul = _by_type(operator.mul, operator.mul)
_neg = _by_type(operator.neg, operator.neg)
_min = _by_type(Quotient.smaller, smaller)

# These compute one element of each elementwise op. A truth value is a size that is 0 or 1.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _add,
    "Sub": _by_type(operator.sub, operator.sub),
    "Mul": _mul,
    "Neg": _neg,
    "Div": _by_type(operator.truediv, lambda a, b: (Quotient.of(a) / Quotient.of(b)).trunc()),
    "Floor": _by_type(lambda a: Quotient(a.floor("float32")), lambda a: a),
    "Ceil": _by_type(lambda a: Quotient(a.ceil()), lambda a: a),
    "Reciprocal": lambda a: _float_if_constant(Quotient(1) / Quotient.of(a)),
    "Min": _min,
    "Max": _max,
    "Abs": lambda a: _max(a, _neg(a)),
    "Greater": lambda a, b: holds(_difference(a, b) - 1),
    "Less": lambda a, b: holds(_difference(b, a) - 1),
    "GreaterOrEqual": lambda a, b: holds(_difference(a, b)),
    "LessOrEqual": lambda a, b: holds(_difference(b, a)),
    "Not": lambda a: 1 - a,
    "And": smaller,
    "Or": larger,
    "Where": _select,
}
REDUCTIONS = {"ReduceProd": _mul, "ReduceSum": _add, "ReduceMin": _min, "ReduceMax": _max}


def _elementwise(function: Callable[..., Any], *operands: Array) -> Array:
    """Applies a function to each element of the operands, which it broadcasts."""
    arrays = np.broadcast_arrays(*(x.astype(object) for x in operands))
    items = [function(*elements) for elements in zip(*(x.flat for x in arrays), strict=True)]
    return np.array(items, object).reshape(arrays[0].shape)


def _move_elements(node: NodeProto, operands: Mapping[str, Any], opsets: Mapping[str, int]) -> Any:
    """Evaluates an op of `MOVES_ELEMENTS`, or returns None if its other inputs are dynamic too.

    It numbers the items, runs the op on those numbers, and looks the results up.
    """
    if node.op_type != "Concat" and node.input[0] in node.input[1:]:
        return None
    items: list[Any] = []
    numbered = dict(operands)
    for name in dict.fromkeys(node.input if node.op_type == "Concat" else node.input[:1]):
        array = operands[name]
        numbered[name] = len(items) + np.arange(array.size).reshape(array.shape)
        items += array.astype(object).flat
    if any(map(has_sizes, numbered.values())):
        return None
    table = np.array(items, object)
    return [np.array(table[x], object) for x in evaluate_constant(node, numbered, opsets)]


def _result_dtype(call: OnnxCall) -> Any:
    op_type = call.node.op_type
    if op_type == "Cast":
        return dtype_of(call.need("to"))
    if op_type in COMPARISONS:
        return np.dtype(bool)
    return model_dtype(call[1] if op_type in ("CastLike", "Where") else call[0])


def evaluate_sizes(
    call: OnnxCall, operands: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[Any] | None:
    """Returns the results of a node that reads only size tensors and constants.

    None means that the op has no symbolic rule, so a kernel must compute it at run time.
    """
    try:
        results = _results(call, operands, opsets)
    except UnsupportedError:
        if call.node.op_type not in ROUNDINGS:
            raise
        results = [_measured(call)]
    if results is None:
        return None
    maker = call if len(results) == 1 else None
    return [size_tensor(x, _result_dtype(call), maker) for x in results]


def _measured(call: OnnxCall) -> Array:
    """Rounds inexact numbers at run time, and reads the results back as sizes."""
    (rounded,) = convert(with_data_operands(call))
    items = []
    for item, value in zip(call[0].flat, elements(as_dtype(rounded, "int64")), strict=True):
        exact = Quotient.of(item)
        hint = hint_of(call.graph, exact.numerator) // max(
            hint_of(call.graph, exact.denominator), 1
        )
        size = as_size("a size", value, max(hint, 0), signed=not can_prove(exact.numerator >= 0))
        items.append(_cast(_result_dtype(call), size))
    return np.array(items, object).reshape(call[0].shape)


def _results(call: OnnxCall, operands: Mapping[str, Any], opsets: Mapping[str, int]) -> Any:
    """Returns arrays of objects, or None."""
    op_type = call.node.op_type
    match op_type:
        case "Cast" | "CastLike":
            return [_elementwise(partial(_cast, _result_dtype(call)), call[0])]
        case "Equal":
            return [_elementwise(partial(_equal_with_guard, call.graph), *call.inputs)]
        case "Mod" if not call.get("fmod"):
            return [_elementwise(operator.mod, *call.inputs)]
        case "Clip":
            return [_clip(call)]
        case "Min" | "Max":
            return [reduce(partial(_elementwise, FUNCTIONS[op_type]), call.inputs)]
    if op_type in REDUCTIONS and call[0].ndim == 1 and not call.get("noop_with_empty_axes"):
        total = reduce(REDUCTIONS[op_type], call[0])
        return [np.array([total] if call.get("keepdims", 1) else total, object)]
    if op_type in FUNCTIONS:
        return [_elementwise(FUNCTIONS[op_type], *call.inputs)]
    if op_type in MOVES_ELEMENTS:
        return _move_elements(call.node, operands, opsets)
    return None


def _cast(dtype: np.dtype[Any], item: Any) -> Any:
    if dtype.name in FLOATS or dtype.kind == "f":
        return _float_if_constant(Quotient.of(item))
    if dtype.kind == "b":
        return 1 - _is_equal(item, 0)
    return Quotient.of(item).trunc("float32")


def _clip(call: OnnxCall) -> Array:
    result: Array = call[0]
    low, high = call.get("min", position=1), call.get("max", position=2)
    for function, limit in ((_max, low), (_min, high)):
        if limit not in (None, math.inf, -math.inf):
            result = _elementwise(function, result, np.array(limit, object))
    return result
