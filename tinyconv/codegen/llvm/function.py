"""One LLVM function under construction: its instructions, blocks and integer arithmetic."""

from __future__ import annotations

import re
import struct
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count

import numpy as np

from tinyconv.ir.dtypes import FORMATS, DType
from tinyconv.ir.index import Atom, Guard, Index, Lookup, Var, ceil_div
from tinyconv.ir.tables import Listed, Ramp

Integer = int | str
"""An i64 that is known now, or the name of one that is not."""

LONGEST_READABLE_TABLE = 4096
LOCAL_NAME = re.compile(r"%[\w.]+")


def vector_of(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    return vector_of(FORMATS[dtype].spelled, lanes)


def splat(scalar_type: str, text: str, lanes: int) -> str:
    return text if lanes == 1 else f"splat ({scalar_type} {text})"


def literal(value: float, dtype: DType, lanes: int = 1) -> str:
    """LLVM spells a constant of either type as the bits of a double."""
    with np.errstate(over="ignore"):
        rounded = float(np.array(value, dtype))
    return splat(FORMATS[dtype].spelled, f"0x{struct.pack('>d', rounded).hex().upper()}", lanes)


def _array(table: Listed) -> str:
    """A long one as a string of bytes, which LLVM reads many times as fast."""
    if table.size <= LONGEST_READABLE_TABLE:
        return f"[{table.size} x i64] [i64 {', i64 '.join(map(str, table.entries))}]"
    escaped = table.entries.astype("<i8").data.hex("\\")
    return f'[{8 * table.size} x i8] c"\\{escaped}", align 8'


class Function:
    """An instruction that repeats one which dominates it is not emitted again, and arithmetic goes
    before every loop that does not change it. LLVM then needs few passes of its own.
    """

    def __init__(self, symbol: str, parameters: str, linkage: str = "internal") -> None:
        self.symbol, self.parameters, self.linkage = symbol, parameters, linkage
        self.tables: dict[Listed, str] = {}
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.block = "entry"
        self.counters: dict[Var, Integer] = {}
        self._known: ChainMap[object, str] = ChainMap()
        self._before_loops: list[list[str]] = []  # for each open loop, what has moved out of it
        self._depths: dict[str, int] = {}  # how many loops are around each value
        self._orders: dict[Index, list[tuple[Atom, int]]] = {}
        self._numbers = count()

    def name(self, hint: str = "") -> str:
        return f"{hint or 'v'}.{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def value(self, instruction: str, epoch: object = None) -> str:
        """The result of an instruction. Only those of the same `epoch` count as repeats."""
        key = (instruction, epoch)
        for scope in self._known.maps:
            if key in scope:
                return scope[key]
        name = self._known[key] = f"%{self.name()}"
        depth = inmost = len(self._before_loops)
        if not instruction.startswith(("load", "phi", "call")):
            operands = LOCAL_NAME.findall(instruction)
            depth = max((self._depths.get(operand, 0) for operand in operands), default=0)
        self._depths[name] = depth = min(depth, inmost)
        (self._before_loops[depth] if depth < inmost else self.lines).append(
            f"  {name} = {instruction}"
        )
        return name

    def alloca(self, type_: str, hint: str) -> str:
        name = f"%{self.name(hint)}"
        self.allocas.append(f"  {name} = alloca {type_}, align 64")
        return name

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    @contextmanager
    def branch(self, label: str, then: str) -> Iterator[None]:
        """A block that may not run, which goes on to the block `then`."""
        self.start_block(label)
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.do(f"br label %{then}")

    def choose(self, holds: str, type_: str, *sides: Callable[[], str]) -> str:
        """The value of the first side if `holds`, else of the second. Only that side runs."""
        label, incoming = self.name("select"), []
        self.do(f"br i1 {holds}, label %{label}.then, label %{label}.else")
        for name, side in zip(("then", "else"), sides, strict=True):
            with self.branch(f"{label}.{name}", f"{label}.end"):
                incoming.append(f"[{side()}, %{self.block}]")
        self.start_block(f"{label}.end")
        return self.value(f"phi {type_} {', '.join(incoming)}")

    @contextmanager
    def loop(self, hint: str, extent: Integer) -> Iterator[str]:
        """A loop of at least one step; yields its counter."""
        label, before, start = self.name(hint), self.block, len(self.lines)
        self._before_loops.append([])
        self._depths[f"%{label}"] = len(self._before_loops)
        self.do(f"br label %{label}.body")
        self.start_block(f"{label}.body")
        self.do(f"%{label} = phi i64 [0, %{before}], [%{label}.next, %{label}.latch]")
        yield f"%{label}"
        self.do(f"br label %{label}.latch")
        self.start_block(f"{label}.latch")
        self.do(f"%{label}.next = add nuw nsw i64 %{label}, 1")
        self.do(f"%{label}.more = icmp ne i64 %{label}.next, {extent}")
        self.do(f"br i1 %{label}.more, label %{label}.body, label %{label}.end")
        self.start_block(f"{label}.end")
        self.lines[start:start] = self._before_loops.pop()

    def terms(self, index: Index) -> tuple[list[str], int]:
        """The products that vary, outer loops' first so that partial sums hoist, and the rest."""
        if (order := self._orders.get(index)) is None:  # an unrolled loop asks again and again
            depth = {var: level for level, var in enumerate(self.counters)}
            order = sorted(index.terms, key=lambda t: max(map(depth.__getitem__, t[0].variables)))
            self._orders[index] = order
        products, constant = [], index.constant
        for atom, factor in order:
            value = self._atom(atom)
            if isinstance(value, int):
                constant += factor * value
            else:
                products.append(
                    value if factor == 1 else self.value(f"mul nsw i64 {value}, {factor}")
                )
        return products, constant

    def integer(self, index: Index) -> Integer:
        products, constant = self.terms(index)
        if not products:
            return constant
        total = products[0]
        for term in [*products[1:], *([constant] if constant else [])]:
            total = self.value(f"add nsw i64 {total}, {term}")
        return total

    def _atom(self, atom: Atom) -> Integer:
        if isinstance(atom, Var):
            return self.counters[atom]
        if isinstance(atom, Lookup):
            return self._entry(atom)
        # Unsigned division is floor division once the dividend is lifted above zero.
        lift = max(0, ceil_div(-atom.dividend.bounds[0], atom.divisor))
        dividend = self.integer(atom.dividend + lift * atom.divisor if lift else atom.dividend)
        if isinstance(dividend, int):
            return dividend % atom.divisor if atom.remainder else dividend // atom.divisor - lift
        if atom.remainder:
            return self.value(f"urem i64 {dividend}, {atom.divisor}")
        quotient = self.value(f"udiv i64 {dividend}, {atom.divisor}")
        return self.value(f"sub nsw i64 {quotient}, {lift}") if lift else quotient

    def _entry(self, lookup: Lookup) -> Integer:
        position, table = self.integer(lookup.position), lookup.table
        if isinstance(position, int):
            return int(table.at(position))
        if isinstance(table, Ramp):
            return self._ramp(table, position)
        # Guards read tables too, so even a step that they discard must stay inside.
        inside = self.value(f"icmp ult i64 {position}, {table.size}")
        position = self.value(f"select i1 {inside}, i64 {position}, i64 0")
        name = self.tables.setdefault(table, f"@{self.symbol}.table{len(self.tables)}")
        cell = self.value(f"getelementptr i64, ptr {name}, i64 {position}")
        return self.value(f"load i64, ptr {cell}")

    def _ramp(self, ramp: Ramp, position: str) -> str:
        number = self.value(f"sitofp i64 {position} to double")
        for factor, addend, dtype in ramp.steps:
            number = self.value(f"fmul double {number}, {literal(factor, 'float64')}")
            number = self.value(f"fadd double {number}, {literal(addend, 'float64')}")
            if dtype == "float32":
                number = self.value(f"fptrunc double {number} to float")
                number = self.value(f"fpext float {number} to double")
        # SSE2 has no instruction for the floor.
        whole = self.value(f"fptosi double {number} to i64")
        above = self.value(
            f"fcmp ogt double {self.value(f'sitofp i64 {whole} to double')}, {number}"
        )
        entry = self.value(f"sub i64 {whole}, {self.value(f'zext i1 {above} to i64')}")
        for test, bound in zip(("slt", "sgt"), ramp.bounds, strict=True):
            outside = self.value(f"icmp {test} i64 {entry}, {bound}")
            entry = self.value(f"select i1 {outside}, i64 {bound}, i64 {entry}")
        return entry

    def test(self, guard: Guard) -> bool | str:
        result: bool | str = True
        for condition in guard:
            margin = self.integer(condition.margin)
            if isinstance(margin, str):
                holds = self.value(f"icmp sge i64 {margin}, 0")
                result = holds if result is True else self.value(f"and i1 {result}, {holds}")
            elif margin < 0:
                return False
        return result

    def text(self) -> str:
        head = f"define {self.linkage} void @{self.symbol}({self.parameters}) #0 {{"
        lines = [head, "entry:", *self.allocas, *self.lines, "}"]
        tables = (
            f"{name} = private constant {_array(table)}" for table, name in self.tables.items()
        )
        return "\n".join([*tables, *lines])
