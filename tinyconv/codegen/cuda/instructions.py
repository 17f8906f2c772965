"""Writes the loop nests that stand for one instruction of the GPU.

An "async" loop is a `cp.async`, which copies to shared memory without waiting. A nest of "matrix"
loops works on fragments, which are small matrices spread over the registers of a warp. The wrappers
of these PTX instructions are in prelude.cuh and narrow.cuh.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tinyconv.codegen.cuda.expressions import Expressions
from tinyconv.errors import CompilerError
from tinyconv.ir.expr import Apply, Const, Expr, Load, Select, substitute
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Store
from tinyconv.ir.target import ACCESS_BYTES, WARP

LANE = Var("lane", WARP)  # a thread's place in its warp; each nest of warp loops declares it


class _CopySource(NamedTuple):
    """Says in C what an asynchronous copy reads."""

    address: str | None  # None if it never reads
    is_valid: str  # where this is false, it writes zeros


def async_copy(writer: Expressions, step: Var, store: Store) -> str:
    """Writes a loop of `store` over `step` as one copy.

    The store's value must be a load, zero, or a choice among those.
    """

    def source_of(value: Expr) -> _CopySource:
        match value:
            case Load():
                return _CopySource(f"&{writer.access(value)}", "true")
            case Const(0.0):
                return _CopySource(None, "false")
            case Select(guard, then, otherwise):
                return choice(writer.guard(guard), source_of(then), source_of(otherwise))
        raise CompilerError(f"the copy to {store.target.buffer.name} cannot be asynchronous")

    def choice(test: str, then: _CopySource, otherwise: _CopySource) -> _CopySource:
        # An address that is not read may be out of range. Only checked code must avoid forming it.
        address = then.address or otherwise.address
        if writer.kernel_number is not None or (then.address and otherwise.address):
            address = f"({test} ? {then.address or 'nullptr'} : {otherwise.address or 'nullptr'})"
        if (then.is_valid, otherwise.is_valid) == ("true", "false"):
            return _CopySource(address, test)
        return _CopySource(address, f"({test} ? {then.is_valid} : {otherwise.is_valid})")

    address, is_valid = source_of(substitute(store.value, {step: 0}))
    size = step.extent * store.target.buffer.item_size
    target = writer.access(store.target.at({step: 0}))
    through_l1 = "true" if size < ACCESS_BYTES else "false"  # Only 16 bytes can bypass L1.
    copy = f"cp_async<{size}, {through_l1}>(&{target}, {address or 'nullptr'}, {is_valid});"
    return f"if ({writer.guard(store.guard)}) {copy}" if store.guard else copy


def matrix_nest(
    writer: Expressions, loops: list[Var], store: Store, second_factors: set[str]
) -> list[str]:
    """Writes a nest of matrix loops: a product of fragments, a load of one, or a store of sums.

    `second_factors` names the fragments that are on the right of a product.
    """
    target = store.target
    match store.value, loops:
        case Apply("mul", (Load() as first, Load() as second)), _ if store.combine == "add":
            return [f"multiply({', '.join(map(writer.access, (target, first, second)))});"]
        case Apply(rounding, (Load() as load,)), (row, column) if target.buffer.scope == "fragment":
            start = _lane_address(load, row, column, target.buffer.name in second_factors)
            fragment = writer.access(target)
            lines = [f"ldmatrix_x4({fragment}.word, &{writer.access(start)});"]
            if not load.buffer.storage:  # Shared memory holds float32, which is not rounded yet.
                lines.append(f"{rounding}({fragment});")
            return lines
        case Load() as sums, (row, column) if sums.buffer.scope == "fragment":
            return _store_sums(writer, target, sums, row, column)
    raise CompilerError(f"no matrix instruction writes {target.buffer.name} like that")


def _lane_address(matrix: Load, row: Var, column: Var, is_second_factor: bool) -> Load:
    """Returns the element of a matrix of 16 rows of 32 bytes that this lane gives to `ldmatrix`.

    That takes half a row from each lane, and makes one register from each eight lanes. A first
    factor needs rows 0-7 and 8-15 of the left half and then of the right. A second factor needs
    both halves of rows 0-7 and then of rows 8-15.
    """
    if is_second_factor:
        lane_row, half = LANE // 16 * 8 + LANE % 8, LANE // 8 % 2
    else:
        lane_row, half = LANE % 16, LANE // 16
    return matrix.at({row: lane_row, column: half * (column.extent // 2)})


def _store_sums(writer: Expressions, target: Load, sums: Load, row: Var, column: Var) -> list[str]:
    """Writes the stores of this lane's part of 16 by 16 sums.

    In each 8 by 8 quarter, `mma` leaves a lane with two neighbours in row `lane // 4`.
    """
    fragment = writer.access(sums)
    lines = []
    for across in range(2):
        for down in range(2):
            first = target.at({row: 8 * down + LANE // 4, column: 8 * across + LANE % 4 * 2})
            pair = writer.access(replace(first, width=2))
            lines.append(f"{pair} = {fragment}.pair[{across}][{down}];")
    return lines
