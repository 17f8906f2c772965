"""Emits an expression of the loop IR as LLVM instructions, on scalars or on whole vectors.

It walks the tree and picks out a few patterns that have shorter code. The instructions themselves
come from arithmetic.py, integers.py, elementary.py and conversions.py, and loads from memory.py.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tinyconv.codegen.llvm.arithmetic import ArithmeticEmitter, LlvmOperand
from tinyconv.codegen.llvm.conversions import arithmetic_for, convert
from tinyconv.codegen.llvm.dots import emit_dot
from tinyconv.codegen.llvm.elementary import Elementary
from tinyconv.codegen.llvm.masks import tests_lanes
from tinyconv.codegen.llvm.memory import MemoryEmitter
from tinyconv.codegen.llvm.spelling import literal, type_name
from tinyconv.ir.dtypes import FLOATS, DType
from tinyconv.ir.expr import (
    Apply,
    Buffer,
    Const,
    Convert,
    Dot,
    Expr,
    FunctionName,
    IndirectLoad,
    Load,
    ReduceLanes,
    Select,
    Shuffle,
    loads,
)
from tinyconv.ir.index import Index
from tinyconv.ir.module import BAD_INDEX
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS


def _constant_in(expr: Expr) -> float | None:
    """Returns the number that every lane of an expression holds, if it is a constant."""
    if type(expr) is Shuffle and len(expr.sources) == 1:
        expr = expr.sources[0]
    return expr.value if type(expr) is Const else None


class ExpressionEmitter:
    """Emits expressions into the function of a `MemoryEmitter`. Each result is an LLVM value."""

    def __init__(self, memory: MemoryEmitter) -> None:
        self.memory, self.function = memory, memory.function
        self._declarations = memory.unit.declarations
        self._arithmetics: dict[tuple[DType, int], ArithmeticEmitter] = {}

    def arithmetic(self, dtype: DType, lanes: int) -> ArithmeticEmitter:
        """Returns the emitter of instructions on values of one type."""
        key = dtype, lanes
        if key not in self._arithmetics:
            self._arithmetics[key] = arithmetic_for(self.function, *key, self._declarations)
        return self._arithmetics[key]

    def emit(self, expr: Expr) -> str:
        """Emits what computes the expression."""
        match expr:
            case Load():
                return self.memory.load(expr)
            case Apply():
                return self._call(expr)
            case Const() | Shuffle() if (value := _constant_in(expr)) is not None:
                return literal(value, *expr.type)
            case Shuffle():
                vectors = [(self.emit(source), source.lanes) for source in expr.sources]
                return self.arithmetic(*expr.type).shuffle(vectors, expr.picks)
            case Select(guard) if tests_lanes(guard, expr):
                return self._select_lanes(expr)
            case Select():
                return self._select(expr)
            case Convert(Index() as source, dtype):
                index = str(self.function.integer(source))
                return convert(self.arithmetic("int64", 1), index, dtype)
            case Convert(Expr() as source, dtype):
                return convert(self.arithmetic(*source.type), self.emit(source), dtype)
            case IndirectLoad():
                return self._indirect_load(expr)
            case Dot():
                return self.dot(expr, literal(0, *expr.type))
            case ReduceLanes(combine, source):
                vector = self.emit(source)
                return self.arithmetic(*expr.type).reduce_lanes(combine, vector, source.lanes)
        raise TypeError(expr)

    def dot(self, dot: Dot, sums: str) -> str:
        """Emits `sums + dot`."""
        return emit_dot(self.arithmetic(*dot.type), dot, sums, self.emit)

    def _operand(self, expr: Expr) -> LlvmOperand:
        """Emits the expression, or returns a Python number if every lane is that constant."""
        value = _constant_in(expr)
        return self.emit(expr) if value is None else value

    def _elementary(self, expr: Expr) -> Elementary:
        return Elementary(self.function, *expr.type, self._declarations)

    def _call(self, call: Apply) -> str:
        """Emits a call of a scalar function, together with its argument if that is shorter."""
        match call.function, call.arguments:
            # Sigmoid, GELU and ELU lower to the first two patterns.
            case "add", (Apply("exp" | "erf" as name, (x,)), one) if (
                _constant_in(one) == 1 and call.dtype == "float32"
            ):
                return self._elementary(call).one_plus(name, self.emit(x))
            case "expm1", (Apply("min", (x, zero)),) if _constant_in(zero) == 0:
                return self._elementary(call).expm1_up_to_zero(self.emit(x))
            case "add", (addend, Apply("mul", (x, Shuffle() as factor))) if (
                _constant_in(factor) is not None and call.dtype in FLOATS
            ):
                # LLVM would not fuse a product that has two uses, as in Winograd's transforms.
                operands = map(self._operand, (x, factor, addend))
                return self.arithmetic(*call.type).intrinsic("fmuladd", *operands)
        arithmetic = self.arithmetic(*call.arguments[-1].type)
        return self._apply(arithmetic, call.function, list(map(self._operand, call.arguments)))

    def _apply(
        self, arithmetic: ArithmeticEmitter, name: FunctionName, operands: list[LlvmOperand]
    ) -> str:
        """Emits a scalar function: through the expansion in its row, if that has one."""
        expansion = SCALAR_FUNCTIONS[name].expansion
        if expansion is None:
            return arithmetic.apply(name, operands)
        # The expansion is built on scalars that stand for the operands, and emitted on all lanes.
        parameters = [Buffer(f"operand{n}", (), arithmetic.dtype)[()] for n in range(len(operands))]
        emitted: dict[Expr, LlvmOperand] = dict(zip(parameters, operands, strict=True))

        def emit_part(part: Expr) -> LlvmOperand:
            if isinstance(part, Const):
                return part.value
            if part not in emitted:
                assert isinstance(part, Apply), "an expansion holds only calls and constants"
                values = list(map(emit_part, part.arguments))
                typed = self.arithmetic(part.arguments[-1].dtype, arithmetic.lanes)
                emitted[part] = self._apply(typed, part.function, values)
            return emitted[part]

        return arithmetic.spell(emit_part(expansion(*parameters)))

    def _indirect_load(self, load: IndirectLoad) -> str:
        """Reads at computed indices. One that is out of range counts as 0, and may be reported."""
        self.memory.flush()
        function, integers = self.function, self.arithmetic("int64", 1)
        pointer, last_step = self.memory.shared_address(replace(load.origin, width=load.width))
        scalar = type_name(load.dtype)
        for position, size, stride in load.steps:
            index = self.emit(position)
            is_inside = function.value(f"icmp ult i64 {index}, {function.size(size)}")
            if load.checked:
                with function.only_if(function.value(f"xor i1 {is_inside}, true")):
                    function.do(f"store atomic i64 {BAD_INDEX}, ptr %status monotonic, align 8")
            safe_index = integers.select(is_inside, index, 0)
            step = integers.binary("mul", safe_index, str(function.size(stride)))
            pointer = function.value(f"getelementptr {scalar}, ptr {pointer}, i64 {step}")
        if last_step:
            pointer = function.value(f"getelementptr {scalar}, ptr {pointer}, i64 {last_step}")
        place = f"ptr {pointer}, align {load.buffer.item_size}"
        return function.value(f"load {type_name(*load.type)}, {place}")

    def _select(self, select: Select) -> str:
        """Branches on a guard that is the same for all lanes."""
        holds = self.function.test(select.guard)
        if isinstance(holds, bool):
            return self.emit(select.then if holds else select.otherwise)
        self.memory.flush()
        then, otherwise = (partial(self.emit, side) for side in select.children)
        return self.function.choose(holds, type_name(*select.type), then, otherwise)

    def _select_lanes(self, select: Select) -> str:
        """Emits both sides under masks and blends them, for a guard that differs among lanes."""
        self.memory.flush()
        type_ = type_name(*select.type)
        chosen = self.memory.narrowed_mask(select.guard, select)
        others = self.memory.narrowed_mask((), select).without(chosen)
        sides = []
        for mask, side in zip((chosen, others), select.children, strict=True):
            with self.memory.masked(mask):
                if all(load.width > 1 for load in loads(side)):
                    sides.append(self.emit(side))
                else:  # No mask guards a scalar load, so it must not run unless a lane needs it.
                    sides.append(mask.if_any(type_, partial(self.emit, side)))
        return chosen.blend(type_, *sides)
