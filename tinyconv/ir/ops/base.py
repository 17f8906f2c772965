"""What every op provides, and the two ops that start a graph."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache, lru_cache
from inspect import formatannotation
from numbers import Integral, Real
from types import UnionType
from typing import (
    Any,
    ClassVar,
    Literal,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np

from tinyconv.errors import Error, GraphError
from tinyconv.ir.dtypes import FLOATS, DType
from tinyconv.ir.evaluate import Array, evaluate
from tinyconv.ir.expr import Buffer, Expr, substitute
from tinyconv.ir.formula import Axes, Formula, tensor_axes
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Var
from tinyconv.ir.lazy_arrays import Data, LazyArray, computed
from tinyconv.ir.names import Namer
from tinyconv.ir.sizes import Constraint, Size, is_dynamic
from tinyconv.ir.types import Shape, TensorType

T = TypeVar("T")
NUMBERS: dict[object, Any] = {int: Integral | Size, float: Real, bool: Integral | np.bool_}


@dataclass(frozen=True, eq=False)
class Op:
    """An operation, whose dataclass fields are its attributes.

    A subclass defines `shape` and `formula`. Lowering, evaluation and gradients all work from
    those two. The class variables are *traits*: passes ask for them instead of listing classes.
    Their defaults are right for any op that has a formula.
    """

    # The names by which the formula reads the operands, in order.
    roles: ClassVar[tuple[str, ...]] = ("x",)
    # The operands may be integers or booleans, and not only floats.
    takes_integers: ClassVar[bool] = False

    # The value is given to the program, as an input or a constant is. No kernel computes it.
    is_source: ClassVar[bool] = False
    # `formula` defines the result. An op that has none overrides `evaluate`.
    has_formula: ClassVar[bool] = True
    # It can be no part of a reader's expression, although it is no reduction.
    needs_own_loops: ClassVar[bool] = False
    # Each step along one axis needs the step before it, so the op is a whole kernel by itself.
    is_sequential: ClassVar[bool] = False
    # The values of one operand say which elements of another are read.
    reads_indirectly: ClassVar[bool] = False
    # It only copies elements, or fills in a constant.
    moves_elements: ClassVar[bool] = False
    # It sums products of its first two operands, as a convolution or a matrix product does.
    is_product: ClassVar[bool] = False
    # The operands after the first are weights, which are prepacked if they are constants.
    has_weights: ClassVar[bool] = False
    # It slides a window over the spatial axes.
    is_windowed: ClassVar[bool] = False
    # Its formula mentions the length of an operand's axis only to find that axis's far edge.
    uses_length_only_at_edge: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_fields(self)

    def shape(self, *shapes: Shape) -> Shape:
        """The result's shape. Raises GraphError if the operands do not fit the attributes."""
        return shapes[0]

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        """The element of the result at `axes`."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        return label_of(type(self))

    @property
    def attributes(self) -> str:
        """Those that differ from their defaults, as text."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        changed = ((f.name, v) for f, v in values if f.default is MISSING or v != f.default)
        return ", ".join(f"{name}={value!r}" for name, value in changed)

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("tinyconv.")

    def operand_names(self, count: int) -> Sequence[str]:
        more = (f"x{n}" for n in range(len(self.roles), count) if not self.is_built_in)
        return (*self.roles[:count], *more)

    def infer(self, *types: TensorType) -> TensorType:
        dtypes = sorted({operand.dtype for operand in types})
        if not (self.takes_integers or FLOATS.issuperset(dtypes)):
            raise GraphError(f"got {min({*dtypes} - FLOATS)}; convert it to a float with tc.cast")
        if len(dtypes) > 1:
            raise GraphError(
                f"got both {dtypes[0]} and {dtypes[1]} operands; convert one with tc.cast"
            )
        return TensorType.plain(self.shape(*(operand.shape for operand in types)), dtypes[0])

    def checked_type(self, *types: TensorType) -> TensorType:
        """`infer`, for attributes and operands that no builder function has looked at."""
        try:
            return self.infer(*types)
        except Error:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            shapes = ", ".join(str(operand.shape) for operand in types) or "nothing"
            raise GraphError(f"({self.attributes}) does not apply to {shapes}: {error}") from error

    def formula_for(self, *types: TensorType) -> Formula:
        return _formula_for(self, types)

    def evaluate(self, *arrays: Array) -> Array:
        operands = dict(zip(self.operand_names(len(arrays)), arrays, strict=True))
        return evaluate(self.formula_for(*map(type_of, arrays)), operands)


def label_of(kind: type) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind.__name__).lower()


def check_fields(thing: T) -> T:
    for name, (hint, text) in _declared(cast(type, type(thing))).items():
        if not _fits(value := getattr(thing, name), hint):
            raise GraphError(f"{type(thing).__name__}: {name} is {value!r}; it must be {text}")
    return thing


@cache
def _declared(kind: type) -> dict[str, tuple[Any, str]]:
    """The type of each attribute of a built-in op or record, and how it is written."""
    if not kind.__module__.startswith("tinyconv."):
        return {}
    hints = get_type_hints(kind)
    return {f.name: (hints[f.name], formatannotation(hints[f.name])) for f in fields(kind)}


def _fits(value: Any, hint: Any) -> bool:
    kind, parts = get_origin(hint), get_args(hint)
    if kind in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if kind is Literal:
        return isinstance(value, str | int) and value in parts
    if kind is tuple and isinstance(value, tuple):
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(parts) == len(value) and all(map(_fits, value, parts))
    if hint == Array:
        return isinstance(value, np.ndarray | np.generic)
    return isinstance(value, NUMBERS.get(hint) or kind or hint)


@lru_cache(maxsize=1 << 9)
def _formula_for(op: Op, types: tuple[TensorType, ...]) -> Formula:
    buffers = map(TensorType.logical, types, op.operand_names(len(types)))
    axes = tensor_axes(op.infer(*types).shape)
    return op.formula(axes, *buffers) if op.is_built_in else _own_formula(op, axes, *buffers)


def _own_formula(op: Op, axes: Axes, *buffers: Buffer) -> Formula:
    """A user may call an axis of the sum anything, even what one of the result's is called."""
    private = tuple(Var(f"{axis.name}\N{PRIME}", axis.extent) for axis in axes)
    formula = op.formula(private, *buffers)
    formula = Formula(private, formula) if isinstance(formula, Expr) else formula
    if not isinstance(formula, Formula):
        raise GraphError(f"its formula is {formula!r}; return a tc.Formula or an expression")
    formula = replace(formula, axes=tuple(formula.axes), over=tuple(formula.over))
    names, taken = dict(zip(private, axes, strict=True)), set[str]()
    for axis in formula.axes + formula.over:
        hint = names.get(axis, axis).name
        name = Namer(taken)(hint if re.fullmatch(r"[A-Za-z]\w*", hint, re.ASCII) else "k")
        names[axis] = Var(name, axis.extent)
        taken.add(name)
    return Formula(
        tuple(map(names.__getitem__, formula.axes)),
        substitute(formula.value, names),
        tuple(map(names.__getitem__, formula.over)),
        formula.combine or ("add" if formula.over else None),
        formula.finish and substitute(formula.finish, names),
    )


def type_of(array: Array) -> TensorType:
    return TensorType.plain(array.shape, cast(DType, array.dtype.name))


_margins: ContextVar[list[int]] = ContextVar("margins")


def require(condition: object, problem: str) -> list[int]:
    """Of a list, all must hold. Those that depend on the call are left to it, as their margins."""
    parts = condition if isinstance(condition, list) else [condition]
    if not all(part.can_hold if isinstance(part, Constraint) else part for part in parts):
        raise GraphError(problem)
    constraints = [part.slack for part in parts if isinstance(part, Constraint)]
    _margins.get([]).extend(constraints)
    return constraints


def equal(first: int, second: int) -> list[object]:
    """For `require`."""
    return [first >= second, first <= second]


def agreed(sizes: Iterable[int], problem: str) -> int:
    """The plainest of some sizes that must be equal."""
    plainest, *others = sorted(set(sizes), key=lambda n: (is_dynamic(n), len(str(n)), str(n)))
    require([part for other in others for part in equal(plainest, other)], problem)
    return plainest


def constraints_of(op: Op, *types: TensorType) -> list[int]:
    """The sizes that must not be negative, for the op to apply to operands of these types."""
    token = _margins.set(found := list[int]())
    try:
        op.infer(*types)
    finally:
        _margins.reset(token)
    return found


@frozen
class Input(Op):
    type: TensorType

    is_source = True
    has_formula = False

    @property
    def attributes(self) -> str:
        return ""

    def infer(self, *types: TensorType) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """An array in its logical shape, which nobody writes to."""

    array: Array
    is_parameter: bool = True  # False for a table, or a filter that was designed and not learned

    is_source = True
    has_formula = False

    @property
    def is_shown(self) -> bool:
        """Whether text gives its value, and not just its name."""
        return self.infer().size == 1

    @property
    def attributes(self) -> str:
        return str(self.array.tolist()) if self.is_shown else ""

    @property
    def data(self) -> Data:
        return self.array

    def infer(self, *types: TensorType) -> TensorType:
        return type_of(self.array)

    def evaluate(self, *arrays: Array) -> Array:
        return self.array


class Absent(Constant):
    """A constant that text only names."""

    type: TensorType
    label = "constant"

    def __init__(self, type: TensorType, is_parameter: bool = True) -> None:
        self.__dict__.update(type=type, is_parameter=bool(is_parameter))

    @property
    def array(self) -> Array:
        raise GraphError("the text only names this constant; give it to tc.parse(constants=...)")

    def infer(self, *types: TensorType) -> TensorType:
        return self.type

    def __repr__(self) -> str:
        return f"Absent({self.type})"


class LazyConstant(Constant):
    """A constant that is made from others, each time that its array is asked for."""

    recipe: LazyArray
    label = "constant"

    def __init__(self, recipe: LazyArray, is_parameter: bool = True) -> None:
        self.__dict__.update(recipe=recipe, is_parameter=is_parameter)

    @property
    def array(self) -> Array:
        return computed(self.recipe)

    @property
    def data(self) -> Data:
        return self.recipe

    def infer(self, *types: TensorType) -> TensorType:
        return TensorType.plain(self.recipe.formula.shape, self.recipe.formula.value.dtype)

    def __repr__(self) -> str:
        return f"LazyConstant({self.infer()})"
