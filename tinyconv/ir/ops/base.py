"""Defines `Op`, the base class of every operation, and the ops that start a graph."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace
from functools import lru_cache
from typing import (
    ClassVar,
    cast,
)

from tinyconv.errors import Error, GraphError
from tinyconv.ir.dtypes import FLOATS, DType
from tinyconv.ir.evaluate import Array, evaluate
from tinyconv.ir.expr import Buffer, Expr, substitute
from tinyconv.ir.formula import Axes, Formula, tensor_axes
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Var
from tinyconv.ir.lazy_arrays import Data, LazyArray, Placeholder, computed, type_of_data
from tinyconv.ir.names import Namer, axis_name
from tinyconv.ir.ops import field_checks
from tinyconv.ir.types import Shape, TensorType

__all__ = ["Constant", "Input", "Op"]


@dataclass(frozen=True, eq=False)
class Op:
    """An operation, whose dataclass fields are its attributes.

    A subclass defines `shape` and `formula`. Lowering, evaluation and gradients all work from
    those two. The class variables are *traits*: passes ask for them instead of listing classes.
    Their defaults are safe for any op on floats that has a formula.
    """

    # The names by which the formula reads the operands, in order.
    roles: ClassVar[tuple[str, ...]] = ("x",)
    # The operands may be integers or booleans, and not only floats.
    takes_integers: ClassVar[bool] = False

    # The value is given to the program, as an input or a constant is. No kernel computes it.
    is_source: ClassVar[bool] = False
    # The program's own steps carry it out, and no kernel: it is a `Control`, in ir/graph.py.
    is_control: ClassVar[bool] = False
    # `formula` defines the result. An op that has none overrides `evaluate`.
    has_formula: ClassVar[bool] = True
    # It can be no part of a reader's expression, although it is no reduction.
    needs_own_loops: ClassVar[bool] = False
    # It is a `Routine`, which writes its own loops, and so is a whole kernel by itself.
    is_routine: ClassVar[bool] = False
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
        field_checks.check_fields(self)

    def shape(self, *shapes: Shape) -> Shape:
        """Returns the result's shape, or raises GraphError if the operands do not fit."""
        return shapes[0]

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        """Returns the formula for the result's element at `axes`, which reads `operands`."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        """Names the op in dumps and messages."""
        return label_of(type(self))

    @property
    def attributes(self) -> str:
        """Lists the attributes that differ from their defaults, as a dump shows them."""
        texts = []
        for field in fields(self):
            value = getattr(self, field.name)
            if field.default is MISSING or value != field.default:
                texts.append(f"{field.name}={value!r}")
        return ", ".join(texts)

    @property
    def is_built_in(self) -> bool:
        """Tells whether tinyconv defines the op. A user's op is checked, and never cached."""
        return type(self).__module__.startswith("tinyconv.")

    def operand_names(self, count: int) -> Sequence[str]:
        """Names the buffers by which the formula reads `count` operands.

        Those past the end of `roles` are called x1, x2 and so on.
        """
        return (*self.roles[:count], *(f"x{n}" for n in range(len(self.roles), count)))

    def infer(self, *types: TensorType) -> TensorType:
        """Returns the result's type. By default the operands share one dtype, which it keeps."""
        dtypes = sorted({operand.dtype for operand in types})
        if not (self.takes_integers or FLOATS.issuperset(dtypes)):
            raise GraphError(f"got {min({*dtypes} - FLOATS)}; convert it to a float with tc.cast")
        if len(dtypes) > 1:
            raise GraphError(
                f"got both {dtypes[0]} and {dtypes[1]} operands; convert one with tc.cast"
            )
        return TensorType.plain(self.shape(*(operand.shape for operand in types)), dtypes[0])

    def checked_type(self, *types: TensorType) -> TensorType:
        """Runs `infer` on unchecked attributes and operands, and makes any fault a GraphError."""
        try:
            return self.infer(*types)
        except Error:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            shapes = ", ".join(str(operand.shape) for operand in types) or "nothing"
            raise GraphError(f"({self.attributes}) does not apply to {shapes}: {error}") from error

    def formula_for(self, *types: TensorType) -> Formula:
        """Returns the formula for operands of these types. It is cached, unlike `formula`."""
        return _formula_for(self, types)

    def evaluate(self, *arrays: Array) -> Array:
        """Computes the result with NumPy."""
        operands = dict(zip(self.operand_names(len(arrays)), arrays, strict=True))
        return evaluate(self.formula_for(*map(type_of, arrays)), operands)


def label_of(kind: type) -> str:
    """Returns the name of an op's class in snake case."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind.__name__).lower()


@lru_cache(maxsize=1 << 9)
def _formula_for(op: Op, types: tuple[TensorType, ...]) -> Formula:
    buffers = map(TensorType.logical, types, op.operand_names(len(types)))
    axes = tensor_axes(op.infer(*types).shape)
    if not op.is_built_in:
        return _users_formula(op, axes, *buffers)
    return _as_formula(op.formula(axes, *buffers), axes)


def _as_formula(formula: object, axes: Axes) -> Formula:
    """Accepts a bare expression for a formula with no reduction."""
    if isinstance(formula, Expr):
        return Formula(axes, formula)
    if not isinstance(formula, Formula):
        raise GraphError(f"its formula is {formula!r}; return a tc.Formula or an expression")
    return formula


def _users_formula(op: Op, axes: Axes, *buffers: Buffer) -> Formula:
    """Calls a user's `formula`, and gives its axes names that are distinct identifiers.

    A user may call a reduction axis anything, even what an axis of the result is called. So the
    user's code gets the result's axes under primed names, which are undone here.
    """
    primed = tuple(Var(f"{axis.name}\N{PRIME}", axis.extent) for axis in axes)
    formula = _as_formula(op.formula(primed, *buffers), primed)
    formula = replace(formula, axes=tuple(formula.axes), over=tuple(formula.over))

    renamed = dict(zip(primed, axes, strict=True))
    taken: set[str] = set()
    for axis in formula.axes + formula.over:
        name = Namer(taken)(axis_name(renamed.get(axis, axis).name))
        renamed[axis] = Var(name, axis.extent)
        taken.add(name)
    return Formula(
        tuple(renamed[axis] for axis in formula.axes),
        substitute(formula.value, renamed),
        tuple(renamed[axis] for axis in formula.over),
        formula.combine or ("add" if formula.over else None),
        None if formula.finish is None else substitute(formula.finish, renamed),
    )


def type_of(array: Array) -> TensorType:
    return TensorType.plain(array.shape, cast(DType, array.dtype.name))


@frozen
class Input(Op):
    """A value that the caller passes."""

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

    has_no_sizes = True  # So a search for dynamic sizes reads no `array`, which may be lazy.
    is_source = True
    has_formula = False

    @property
    def is_shown(self) -> bool:
        """Tells whether a dump gives its value, and not just its name."""
        return self.infer().size == 1

    @property
    def attributes(self) -> str:
        return str(self.array.tolist()) if self.is_shown else ""

    @property
    def data(self) -> Data:
        """Returns its elements without computing them, so a lazy constant's stay lazy."""
        return self.array

    def infer(self, *types: TensorType) -> TensorType:
        return type_of(self.array)

    def evaluate(self, *arrays: Array) -> Array:
        return self.array


class Absent(Constant):
    """A constant of a parsed graph, whose text gave only its name and its type."""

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
    """A constant that is defined by a formula over others, such as a prepacked weight.

    It may also be a placeholder. Its `array` is computed anew on each access, so passes use `data`.
    """

    lazy_array: LazyArray | Placeholder
    label = "constant"

    def __init__(self, lazy_array: LazyArray | Placeholder, is_parameter: bool = True) -> None:
        self.__dict__.update(lazy_array=lazy_array, is_parameter=is_parameter)

    @property
    def array(self) -> Array:
        return computed(self.lazy_array)

    @property
    def data(self) -> Data:
        return self.lazy_array

    def infer(self, *types: TensorType) -> TensorType:
        return type_of_data(self.lazy_array)

    def __repr__(self) -> str:
        return f"LazyConstant({self.infer()})"


def constant_of(data: Data, is_parameter: bool = True) -> Constant:
    """Returns the op that holds a real array, a lazy one or a placeholder."""
    if isinstance(data, LazyArray | Placeholder):
        return LazyConstant(data, is_parameter)
    return Constant(data, is_parameter)
