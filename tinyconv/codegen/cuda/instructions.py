"""The nests that are one instruction: a copy to shared memory, and the work of a tensor core."""

from __future__ import annotations

from dataclasses import replace

from tinyconv.codegen.cuda.expressions import Expressions
from tinyconv.errors import CompilerError
from tinyconv.ir.expr import Apply, Const, Expr, Load, Select, substitute
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Store
from tinyconv.ir.target import ACCESS_BYTES, WARP

LANE = Var("lane", WARP)


def async_copy(spell: Expressions, step: Var, store: Store) -> str:
    """`store` is of a load, of zero, or of a choice among those."""

    def source(value: Expr) -> tuple[str | None, str]:
        """An address, if the value may be a load, and the test of whether it is."""
        match value:
            case Load():
                return f"&{spell.access(value)}", "true"
            case Const(0.0):
                return None, "false"
            case Select(guard, then, otherwise):
                test, (one, first), (other, second) = (
                    spell.guard(guard),
                    source(then),
                    source(otherwise),
                )
                if spell.kernel_number:  # an address that is not read must not be checked
                    one, other = one or "nullptr", other or "nullptr"
                address = f"({test} ? {one} : {other})" if one and other else one or other
                is_plain = (first, second) == ("true", "false")
                return address, test if is_plain else f"({test} ? {first} : {second})"
        raise CompilerError(f"the copy to {store.target.buffer.name} cannot be asynchronous")

    address, valid = source(substitute(store.value, {step: 0}))
    size = step.extent * store.target.buffer.item_size
    target = spell.access(store.target.at({step: 0}))
    cached = str(size < ACCESS_BYTES).lower()  # only whole pieces can bypass L1
    copy = f"cp_async<{size}, {cached}>(&{target}, {address or 'nullptr'}, {valid});"
    return f"if ({spell.guard(store.guard)}) {copy}" if store.guard else copy


def matrix_nest(spell: Expressions, loops: list[Var], store: Store, right: set[str]) -> list[str]:
    """`right` names the fragments that are a product's second factor.

    `ldmatrix` takes a 16-byte row from each lane, and makes one register of each eight rows. A
    first factor needs rows 0-7 and 8-15 of the left half and then of the right; a second needs
    both halves of rows 0-7 and then of rows 8-15. Of sums, a lane has two neighbours in row
    lane // 4, and again eight rows and eight columns on.
    """
    target = store.target
    match store.value, loops:
        case Apply("mul", (Load() as first, Load() as second)), _ if store.combine == "add":
            return [f"multiply({', '.join(map(spell.access, (target, first, second)))});"]
        case Apply(function, (Load() as load,)), (row, column) if target.buffer.scope == "fragment":
            line, half = LANE % 16, LANE // 16
            if target.buffer.name in right:
                line, half = LANE // 16 * 8 + LANE % 8, LANE // 8 % 2
            cell, fragment = (
                load.at({row: line, column: half * (column.extent // 2)}),
                spell.access(target),
            )
            rounding = [] if load.buffer.storage else [f"{function}({fragment});"]
            return [f"ldmatrix_x4({fragment}.word, &{spell.access(cell)});", *rounding]
        case Load() as sums, (row, column) if sums.buffer.scope == "fragment":
            pairs = f"{spell.access(sums)}.pair"
            places = {
                (across, down): {row: 8 * down + LANE // 4, column: 8 * across + LANE % 4 * 2}
                for across in range(2)
                for down in range(2)
            }
            return [
                f"{spell.access(replace(target.at(at), width=2))} = {pairs}[{i}][{j}];"
                for (i, j), at in places.items()
            ]
    raise CompilerError(f"no matrix instruction writes {target.buffer.name} like that")
