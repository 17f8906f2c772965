"""Builder functions that draw random numbers, anew on each call and in each step of a loop.

They are arithmetic on the op `RandomBits`. The distributions are torch's, but not the numbers.
"""

from __future__ import annotations

import math
from typing import Any

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder import functions, logic, reducing, running, shapes, sizes, sorting
from tinyconv.frontends.builder.gathering import gather_axes
from tinyconv.frontends.builder.graph import BuildStep, Graph, Operand, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.frontends.builder.random_keys import new_key
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, DType, limits, promoted
from tinyconv.ir.sizes import is_dynamic

__all__ = [
    "bernoulli",
    "dropout",
    "multinomial",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
]

# A float holds every whole number of so many bits.
SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def _drawing(label: str, graph: Graph, name: str | None) -> BuildStep:
    if not isinstance(graph, Graph):
        raise GraphError(f"{label}: got {type(graph).__name__}; give the tc.Graph first")
    return BuildStep(graph, label, name)


def _float_dtype(dtype: Any) -> DType:
    known = arguments.dtype(dtype)
    if known not in FLOATS:
        raise GraphError(f"the dtype is {known}; it must be a float")
    return known


def _bits(step: BuildStep, size: Ints, count: int) -> Value:
    op = ops.RandomBits(sizes.as_sizes(step.graph, "size", size, 0), count)
    return step.add(op, new_key(step.graph), part="bits")


def rand(graph: Graph, size: Ints, dtype: Any = "float32", *, name: str | None = None) -> Value:
    """Draws floats that are uniform from 0 up to, but not including, 1."""
    with _drawing("rand", graph, name).atomically() as step:
        dtype = _float_dtype(dtype)
        count = SIGNIFICANT_BITS[dtype]
        whole = functions.cast(_bits(step, size, count), promoted([dtype, "float32"]))
        return step.finish(functions.soft_cast(whole * 2.0**-count, dtype))


def randn(graph: Graph, size: Ints, dtype: Any = "float32", *, name: str | None = None) -> Value:
    """Draws floats from the normal distribution with mean 0 and variance 1."""
    with _drawing("randn", graph, name).atomically() as step:
        dtype = _float_dtype(dtype)
        wide = promoted([dtype, "float32"])
        # This is the Box-Muller transform.
        radius = functions.sqrt(functions.log(1 - rand(graph, size, wide)) * -2)
        angle = rand(graph, size, wide) * math.tau
        return step.finish(functions.soft_cast(radius * functions.cos(angle), dtype))


def rand_like(x: Operand, dtype: Any = None, *, name: str | None = None) -> Value:
    """Draws as `rand` does, in the shape of x and by default in its dtype."""
    with building("rand_like", name, x=x) as (step, (x,)):
        return step.finish(rand(x.graph, x.shape, x.dtype if dtype is None else dtype))


def randn_like(x: Operand, dtype: Any = None, *, name: str | None = None) -> Value:
    """Draws as `randn` does, in the shape of x and by default in its dtype."""
    with building("randn_like", name, x=x) as (step, (x,)):
        return step.finish(randn(x.graph, x.shape, x.dtype if dtype is None else dtype))


def randint(
    graph: Graph, low: int, high: int, size: Ints, dtype: Any = "int64", *, name: str | None = None
) -> Value:
    """Draws whole numbers that are uniform from `low` up to, but not including, `high`."""
    with _drawing("randint", graph, name).atomically() as step:
        dtype = arguments.dtype(dtype)
        low, high = (n if is_dynamic(n) else arguments.integer("a bound", n) for n in (low, high))
        graph.require(low < high, f"low is {low} and high is {high}; low must be less")
        exact = 1 << SIGNIFICANT_BITS.get(dtype, 0)
        least, most = (-exact, exact) if dtype in FLOATS else limits(dtype)
        # No dynamic size is too large for the widest dtypes.
        fits = (
            [low >= least, high - 1 <= most] if most < 1 << 53 or not is_dynamic(low, high) else []
        )
        graph.require(fits, f"{dtype} cannot hold every number from {low} up to {high}")

        offset = _bits(step, size, 64)
        if high - low != 1 << 64:
            offset = logic.remainder(offset, graph.constant(high - low, "uint64"))
        wide = "uint64" if dtype == "uint64" else "int64"
        drawn = functions.as_dtype(offset, wide) + graph.constant(low, wide)
        return step.finish(functions.as_dtype(drawn, dtype))


def bernoulli(x: Operand, *, name: str | None = None) -> Value:
    """Draws 1 with the probability in each element of x, and else 0, in the dtype of x."""
    with building("bernoulli", name, x=x) as (step, (x,)):
        uniform = rand_like(x, promoted([_float_dtype(x.dtype), "float32"]))
        return step.finish(functions.cast(uniform < x, x.dtype))


def drop_elements(x: Value, p: Operand, size: Ints) -> tuple[Value, Value]:
    """Computes `dropout` for a mask of `size`, and returns that too. `p` may be a value."""
    wide = promoted([_float_dtype(x.dtype), "float32"])
    scale: Operand
    if isinstance(p, Value):
        p = functions.as_dtype(p, wide)
        scale = functions.where(p < 1, 1 / (1 - p), 0)
    else:
        p = arguments.real("p", p)
        if not 0 <= p <= 1:
            raise GraphError(f"p is {p}; a probability is from 0 to 1")
        scale = 1 / (1 - p) if p < 1 else 0.0
    is_kept = rand(x.graph, size, wide) >= p
    factor = functions.cast(is_kept, wide) * scale
    return functions.soft_cast(x * factor, x.dtype), is_kept


def dropout(x: Operand, p: float = 0.5, training: bool = True, *, name: str | None = None) -> Value:
    """Zeroes each element with probability `p`, and divides the others by 1 - p, if `training`."""
    with building("dropout", name, x=x) as (step, (x,)):
        return step.finish(drop_elements(x, p, x.shape)[0]) if training and p else x


def multinomial(
    x: Operand, num_samples: int, replacement: bool = False, *, name: str | None = None
) -> Value:
    """Draws indices along the last axis of x, each with a probability in proportion to its element.

    If a row has a negative or NaN element, or its sum is 0 or infinite, the call fails as for an
    index that is out of range.
    """
    with building("multinomial", name, x=x) as (step, (x,)):
        if x.ndim == 0:
            raise GraphError("x has no axis to draw from")
        _float_dtype(x.dtype)
        count, classes = arguments.size("num_samples", num_samples, 1), x.shape[-1]
        weights = functions.as_dtype(functions.detach(x), "float64")
        sums = running.cumsum(weights, -1)
        total = shapes.slice(sums, -1, classes - 1)
        if replacement:  # Each draw counts the running sums that a uniform number has reached.
            reached = rand(x.graph, (*x.shape[:-1], count), "float64") * total
            drawn = sorting.searchsorted(sums, reached, right=True)
        else:  # The classes race, each with an exponential time at a rate of its weight.
            x.graph.require(count <= classes, f"{count} samples cannot all differ among {classes}")
            times = -functions.log(rand_like(weights))
            drawn = sorting.topk(weights / times, count)[1]
        is_valid = (reducing.amin(weights, -1, True) >= 0) & (total > 0) & (total < math.inf)
        checked = functions.where(is_valid, drawn, -1)
        return step.finish(gather_axes(shapes.iota(x.graph, classes), {0: checked}, 0, wraps=False))
