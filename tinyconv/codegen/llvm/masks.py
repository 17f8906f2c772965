"""Vector accesses of which only some lanes happen: those under a guard that tests `lane`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tinyconv.codegen.llvm.function import FunctionBuilder, Integer, type_name
from tinyconv.ir.dtypes import real
from tinyconv.ir.expr import Expr, Load, lane_of
from tinyconv.ir.index import Guard


def tests_lanes(guard: Guard, vector: Expr) -> bool:
    return any(lane_of(vector.lanes) in condition.slack.variables for condition in guard)


@dataclass(frozen=True)
class Mask:
    function: FunctionBuilder
    declared: set[str]
    lanes: int
    bits: str = "splat (i1 true)"

    def _new(self, instruction: str) -> Mask:
        return Mask(self.function, self.declared, self.lanes, self.function.value(instruction))

    def _reaches(self, slack: Integer, step: int) -> str:
        """For each lane, whether `margin + step*lane` is not negative."""
        value, far, type_ = self.function.value, abs(step) * self.lanes, f"<{self.lanes} x i32>"
        for test, limit in (("sgt", -far - 1), ("slt", far)):  # so that it fits in 32 bits
            is_within = value(f"icmp {test} i64 {slack}, {limit}")
            slack = value(f"select i1 {is_within}, i64 {slack}, i64 {limit}")
        short = value(f"trunc i64 {slack} to i32")
        first = value(f"insertelement {type_} poison, i32 {short}, i64 0")
        every = value(f"shufflevector {type_} {first}, {type_} poison, {type_} zeroinitializer")
        needed = ", ".join(f"i32 {-step * lane}" for lane in range(self.lanes))
        return value(f"icmp sge {type_} {every}, <{needed}>")

    def where(self, guard: Guard) -> Mask:
        mask, lane = self, lane_of(self.lanes)
        for slack in (condition.slack for condition in guard):
            step = slack.stride(lane) or 0
            holds = self._reaches(self.function.integer(slack - step * lane), step)
            mask = mask._new(f"and <{self.lanes} x i1> {mask.bits}, {holds}")
        return mask

    def without(self, part: Mask) -> Mask:
        return self._new(f"xor <{self.lanes} x i1> {self.bits}, {part.bits}")

    def any(self) -> str:
        word = self.function.value(f"bitcast <{self.lanes} x i1> {self.bits} to i{self.lanes}")
        return self.function.value(f"icmp ne i{self.lanes} {word}, 0")

    def leaves(self, access: Load, last: int) -> str:
        """Whether a lane of the access is before its buffer, or after the cell `last`."""
        cell = access.offset + lane_of(self.lanes)
        return self.without(self.where((cell >= 0, cell <= last))).any()

    def if_any(self, type_: str, compute: Callable[[], str]) -> str:
        return self.function.choose(self.any(), type_, compute, lambda: "zeroinitializer")

    def blend(self, type_: str, then: str, otherwise: str) -> str:
        sides = f"{type_} {then}, {type_} {otherwise}"
        return self.function.value(f"select <{self.lanes} x i1> {self.bits}, {sides}")

    def _callee(self, action: str, access: Load) -> str:
        kind = "f" if access.dtype == real(access.dtype) else "i"
        return f"@llvm.masked.{action}.v{self.lanes}{kind}{8 * access.buffer.item_size}.p0"

    def load(self, access: Load, pointer: str, epoch: object) -> str:
        type_, bits = type_name(*access.type), f"<{self.lanes} x i1>"
        callee = f"{type_} {self._callee('load', access)}"
        self.declared.add(f"declare {callee}(ptr, i32, {bits}, {type_})")
        place = f"ptr {pointer}, i32 {access.buffer.item_size}, {bits} {self.bits}"
        return self.function.value(f"call {callee}({place}, {type_} zeroinitializer)", epoch)

    def store(self, access: Load, pointer: str, value: str) -> None:
        type_, bits = type_name(*access.type), f"<{self.lanes} x i1>"
        callee = f"void {self._callee('store', access)}"
        self.declared.add(f"declare {callee}({type_}, ptr, i32, {bits})")
        place = f"ptr {pointer}, i32 {access.buffer.item_size}, {bits} {self.bits}"
        self.function.do(f"call {callee}({type_} {value}, {place})")
