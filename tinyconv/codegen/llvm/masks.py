"""Emits vector loads and stores that touch only some lanes.

A guard that tests the variable `lane`, as at the end of a row, holds in only part of a vector. It
becomes a vector of `i1`s, which LLVM's masked intrinsics take:

    if 8*i + lane < n: y[8*i :+8] = ...    ->    call @llvm.masked.store(..., <8 x i1> %mask)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tinyconv.codegen.llvm.blocks import Integer
from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.spelling import type_name
from tinyconv.ir.dtypes import real
from tinyconv.ir.expr import Expr, Load, lane_of
from tinyconv.ir.index import Guard


def tests_lanes(guard: Guard, vector: Expr) -> bool:
    """Tells whether a guard can differ among the lanes of a vector."""
    return any(lane_of(vector.lanes) in condition.slack.variables for condition in guard)


@dataclass(frozen=True)
class Mask:
    """Holds a set of lanes, at first all of them. Its methods emit into `function`."""

    function: FunctionBuilder
    declared: set[str]  # collects the declarations of the intrinsics that it calls
    lanes: int
    bits: str = "splat (i1 true)"  # the LLVM value

    def _from_instruction(self, instruction: str) -> Mask:
        return Mask(self.function, self.declared, self.lanes, self.function.value(instruction))

    def _test_each_lane(self, slack: Integer, step: int) -> str:
        """Emits, for each lane, whether `slack + step*lane >= 0`."""
        emit, type_ = self.function.value, f"<{self.lanes} x i32>"
        # Beyond this reach all lanes agree, so the slack is clamped to it, and fits in 32 bits.
        reach = abs(step) * self.lanes
        for test, limit in (("sgt", -reach - 1), ("slt", reach)):
            is_within = emit(f"icmp {test} i64 {slack}, {limit}")
            slack = emit(f"select i1 {is_within}, i64 {slack}, i64 {limit}")
        narrow = emit(f"trunc i64 {slack} to i32")
        first = emit(f"insertelement {type_} poison, i32 {narrow}, i64 0")
        slacks = emit(f"shufflevector {type_} {first}, {type_} poison, {type_} zeroinitializer")
        thresholds = ", ".join(f"i32 {-step * lane}" for lane in range(self.lanes))
        return emit(f"icmp sge {type_} {slacks}, <{thresholds}>")

    def where(self, guard: Guard) -> Mask:
        """Returns those of these lanes in which `guard` holds. It must be linear in `lane`."""
        lane = lane_of(self.lanes)
        mask = self
        for condition in guard:
            step = condition.slack.stride(lane) or 0
            at_lane_zero = self.function.integer(condition.slack - step * lane)
            holds = self._test_each_lane(at_lane_zero, step)
            mask = mask._from_instruction(f"and <{self.lanes} x i1> {mask.bits}, {holds}")
        return mask

    def without(self, part: Mask) -> Mask:
        """Returns these lanes less `part`, which must be a subset of them."""
        return self._from_instruction(f"xor <{self.lanes} x i1> {self.bits}, {part.bits}")

    def any(self) -> str:
        """Emits whether any lane is set."""
        word = self.function.value(f"bitcast <{self.lanes} x i1> {self.bits} to i{self.lanes}")
        return self.function.value(f"icmp ne i{self.lanes} {word}, 0")

    def leaves(self, access: Load, last: int) -> str:
        """Emits whether one of these lanes of an access has an offset below 0 or above `last`."""
        offset = access.offset + lane_of(self.lanes)
        return self.without(self.where((offset >= 0, offset <= last))).any()

    def if_any(self, type_: str, compute: Callable[[], str]) -> str:
        """Runs what `compute` emits only if a lane is set. The result is otherwise zero."""
        return self.function.choose(self.any(), type_, compute, lambda: "zeroinitializer")

    def blend(self, type_: str, then: str, otherwise: str) -> str:
        """Takes these lanes from `then`, and the others from `otherwise`."""
        sides = f"{type_} {then}, {type_} {otherwise}"
        return self.function.value(f"select <{self.lanes} x i1> {self.bits}, {sides}")

    def _callee(self, action: str, access: Load) -> str:
        kind = "f" if access.dtype == real(access.dtype) else "i"
        return f"@llvm.masked.{action}.v{self.lanes}{kind}{8 * access.buffer.item_size}.p0"

    def load(self, access: Load, pointer: str, epoch: object) -> str:
        """Reads these lanes, and gives zero in the others. `epoch` is as for `function.value`."""
        type_, bits = type_name(*access.type), f"<{self.lanes} x i1>"
        callee = f"{type_} {self._callee('load', access)}"
        self.declared.add(f"declare {callee}(ptr, i32, {bits}, {type_})")
        place = f"ptr {pointer}, i32 {access.buffer.item_size}, {bits} {self.bits}"
        return self.function.value(f"call {callee}({place}, {type_} zeroinitializer)", epoch)

    def store(self, access: Load, pointer: str, value: str) -> None:
        """Writes these lanes of `value`."""
        type_, bits = type_name(*access.type), f"<{self.lanes} x i1>"
        callee = f"void {self._callee('store', access)}"
        self.declared.add(f"declare {callee}({type_}, ptr, i32, {bits})")
        place = f"ptr {pointer}, i32 {access.buffer.item_size}, {bits} {self.bits}"
        self.function.do(f"call {callee}({type_} {value}, {place})")
