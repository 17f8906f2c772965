"""The arithmetic that exporters write on shapes, where those hold open sizes.

Such a tensor is an array of objects: integers and sizes, or else floats and quotients.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import shapes
from tinyconv.frontends.builder.functions import like
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.dynamic_sizes import Quotient, holds
from tinyconv.frontends.onnx.call import OnnxCall
from tinyconv.frontends.onnx.constants import evaluate_constant
from tinyconv.ir.dtypes import FLOATS, real
from tinyconv.ir.evaluate import Array
from tinyconv.ir.sizes import distance, is_dynamic, larger, smaller

# These only move the elements of their first input about, or for Concat of all.
MOVERS = "Identity Gather Slice Concat Unsqueeze Squeeze Reshape Transpose Flatten Split Tile"
# These take sizes in the inputs after their first.
TAKERS = "Reshape Expand Slice Pad Resize Upsample Split Gather Tile"
COMPARISONS = ("Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual")


def has_sizes(operand: Any) -> bool:
    return (
        isinstance(operand, np.ndarray)
        and operand.dtype == object
        and operand.size > 0
        and (not isinstance(operand.flat[0], str | bytes))
    )


def as_tensor(items: Any, dtype: Any) -> Array:
    """Gives an ordinary array or, if an open size is among the items, one that notes its dtype."""
    array = np.array(items, object)
    if np.dtype(dtype).kind in "iu" and np.dtype(dtype).itemsize < 4:  # A size may not fit.
        low, span = np.iinfo(dtype).min, 1 << np.iinfo(dtype).bits
        array = _each(lambda item: (item - low) % span + low, array)
    if any(is_dynamic(item) or isinstance(item, Quotient) for item in array.flat):
        return array.view(np.dtype(object, metadata={"stands for": np.dtype(dtype)}))
    return np.array(array.tolist()).reshape(array.shape).astype(dtype)


def _dtype_of(operand: Any) -> Any:
    return operand.dtype.metadata["stands for"] if has_sizes(operand) else operand.dtype


def as_value(graph: Graph, array: Array) -> Value:
    """Gives a tensor of sizes as a value, in the dtype that it has in the model."""
    dtype = arguments.dtype(_dtype_of(array))
    wide = real(dtype) if dtype in FLOATS else "int64"
    cells = [like(Quotient.of(item).value(graph, wide), dtype) for item in array.flat]
    return shapes.reshape(shapes.stack(cells), array.shape)


def _is_real(item: Any) -> bool:
    return isinstance(item, float | Quotient)


def _plain(number: Quotient) -> Any:
    is_known = not is_dynamic(number.numerator, number.denominator)
    return number.numerator / number.denominator if is_known else number


def _either(on_reals: Callable[..., Any], on_integers: Callable[..., int]) -> Callable[..., Any]:
    def function(*items: Any) -> Any:
        if any(map(_is_real, items)):
            return _plain(on_reals(*map(Quotient.of, items)))
        return on_integers(*items)

    return function


def _margin(first: Any, second: Any) -> int:
    return (Quotient.of(first) - Quotient.of(second)).numerator


def _is_equal(first: Any, second: Any) -> int:
    return holds(-distance(_margin(first, second), 0))


def _compare_sizes(graph: Graph, first: Any, second: Any) -> int:
    """An exported `expand` asks whether each size is -1. A guard settles that, to keep it plain."""
    if not (is_dynamic(first, second) and -1 in (first, second)):
        return _is_equal(first, second)
    size = first if is_dynamic(first) else second
    graph.require(size >= 0, f"the model takes {size} for a size, so it must not be negative")
    return 0


def _choose(test: int, first: Any, second: Any) -> Any:
    if not is_dynamic(test):
        return first if test else second
    return FUNCTIONS["Add"](*map(FUNCTIONS["Mul"], (test, 1 - test), (first, second)))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _either(operator.add, operator.add),
    "Sub": _either(operator.sub, operator.sub),
    "Mul": _either(operator.mul, operator.mul),
    "Neg": _either(operator.neg, operator.neg),
    "Div": _either(operator.truediv, lambda a, b: (Quotient.of(a) / Quotient.of(b)).trunc()),
    "Floor": _either(lambda a: Quotient(a.floor("float32")), lambda a: a),
    "Ceil": _either(lambda a: Quotient(a.ceil()), lambda a: a),
    "Reciprocal": lambda a: _plain(Quotient(1) / Quotient.of(a)),
    "Min": _either(Quotient.smaller, smaller),
    "Greater": lambda a, b: holds(_margin(a, b) - 1),
    "Less": lambda a, b: holds(_margin(b, a) - 1),
    "GreaterOrEqual": lambda a, b: holds(_margin(a, b)),
    "LessOrEqual": lambda a, b: holds(_margin(b, a)),
    "Not": lambda a: 1 - a,
    "And": smaller,
    "Or": larger,
    "Where": _choose,
}
FUNCTIONS["Max"] = lambda *items: FUNCTIONS["Neg"](FUNCTIONS["Min"](*map(FUNCTIONS["Neg"], items)))
FUNCTIONS["Abs"] = lambda item: FUNCTIONS["Max"](item, FUNCTIONS["Neg"](item))
REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMin": "Min", "ReduceMax": "Max"}


def _each(function: Callable[..., Any], *operands: Array) -> Array:
    arrays = np.broadcast_arrays(*(x.astype(object) for x in operands))
    items = [function(*cells) for cells in zip(*(x.flat for x in arrays), strict=True)]
    return np.array(items, object).reshape(arrays[0].shape)


def _moved(node: onnx.NodeProto, operands: Mapping[str, Any], opsets: Mapping[str, int]) -> Any:
    """The op runs on the items' numbers."""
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


def _filled(call: OnnxCall) -> Value:
    given = call.get("value")
    fill = np.float32(0) if given is None else numpy_helper.to_array(given).reshape(())
    return shapes.expand(call.graph.constant(fill, fill.dtype), call[0].tolist())


def _result_dtype(call: OnnxCall) -> Any:
    kind = call.node.op_type
    if kind == "Cast":
        return helper.tensor_dtype_to_np_dtype(call.need("to"))
    if kind in COMPARISONS:
        return np.dtype(bool)
    return _dtype_of(call[1] if kind in ("CastLike", "Where") else call[0])


def evaluate_sizes(call: OnnxCall, operands: Mapping[str, Any], opsets: Mapping[str, int]) -> Any:
    """Gives the results of a node that reads only sizes and constants, or None for a kernel's."""
    if (results := _results(call, operands, opsets)) is None:
        return None
    return [x if isinstance(x, Value) else as_tensor(x, _result_dtype(call)) for x in results]


def _results(call: OnnxCall, operands: Mapping[str, Any], opsets: Mapping[str, int]) -> Any:
    kind = call.node.op_type
    match kind:
        case "Cast" | "CastLike":
            dtype = _result_dtype(call)
            category = "f" if dtype.name in FLOATS else dtype.kind
            casts: dict[str, Callable[..., Any]] = {
                "f": lambda item: _plain(Quotient.of(item)),
                "b": lambda item: 1 - _is_equal(item, 0),
                "i": lambda item: Quotient.of(item).trunc("float32"),
            }
            return [_each(casts.get(category, casts["i"]), call[0])]
        case "Equal":
            return [_each(partial(_compare_sizes, call.graph), *call.inputs)]
        case "Mod" if not call.get("fmod"):
            return [_each(operator.mod, *call.inputs)]
        case _ if kind in REDUCTIONS and call[0].ndim == 1 and not call.get("noop_with_empty_axes"):
            total = reduce(FUNCTIONS[REDUCTIONS[kind]], call[0])
            return [np.array(total, object).reshape([1] * call.get("keepdims", 1))]
        case "Clip":
            result, limits = call[0], (call.get("min", None, 1), call.get("max", None, 2))
            for function, limit in zip(("Max", "Min"), limits, strict=True):
                if limit not in (None, math.inf, -math.inf):
                    result = _each(FUNCTIONS[function], result, np.array(limit, object))
            return [result]
        case "Min" | "Max":
            return [reduce(lambda *pair: _each(FUNCTIONS[kind], *pair), call.inputs)]
        case "ConstantOfShape":
            return [_filled(call)]
        case "Range":
            bounds = [Quotient.of(x.item()) for x in call.inputs]
            if any(x.denominator != 1 for x in bounds) or is_dynamic(bounds[2].numerator):
                raise UnsupportedError("with an open size, its bounds and step must be whole")
            start, end, step = (x.numerator for x in bounds)
            dtype = arguments.dtype(_result_dtype(call))
            return [shapes.arange(call.graph, start, end, step, dtype)]
    if kind in FUNCTIONS:
        return [_each(FUNCTIONS[kind], *call.inputs)]
    return _moved(call.node, operands, opsets) if kind in MOVERS.split() else None
