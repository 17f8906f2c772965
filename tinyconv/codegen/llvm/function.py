"""One LLVM function under construction: its instructions, blocks and integer arithmetic."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from itertools import count

import numpy as np

from tinyconv.ir.dtypes import FLOATS, FORMATS, HALVES, DType, nearest_integer
from tinyconv.ir.index import Atom, Division, Guard, Index, Lookup, Var
from tinyconv.ir.sizes import (
    LONGEST_AXIS,
    Size,
    Symbol,
    ceil_div,
    constant_of,
    is_dynamic,
    lower_bound,
    upper_bound,
)
from tinyconv.ir.sizes import SizeFunction as SizeFunction
from tinyconv.ir.tables import Listed, Ramp, Ratio

Integer = int | str
"""An i64 that is known now, or the name of one that is not."""

LONGEST_READABLE_TABLE = 4096
LOCAL_NAME = re.compile(r"%[\w.]+")


def vector_of(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    return vector_of(FORMATS[dtype].llvm, lanes)


def splat(scalar_type: str, text: str, lanes: int) -> str:
    return text if lanes == 1 else f"splat ({scalar_type} {text})"


def literal(value: float, dtype: DType, lanes: int = 1) -> str:
    """LLVM spells a float or a double as the bits of a double."""
    if dtype not in FLOATS:
        return splat(type_name(dtype), str(nearest_integer(value, dtype)), lanes)
    with np.errstate(over="ignore"):
        rounded = np.array(value, dtype)
    if dtype in HALVES:
        return splat("i16", str(rounded.view(np.int16)), lanes)
    return splat(type_name(dtype), f"0x{struct.pack('>d', rounded).hex().upper()}", lanes)


def _array(table: Listed) -> str:
    """A long one as a string of bytes, which LLVM reads many times as fast."""
    if table.size <= LONGEST_READABLE_TABLE:
        return f"[{table.size} x i64] [i64 {', i64 '.join(map(str, table.entries))}]"
    escaped = table.entries.astype("<i8").data.hex("\\")
    return f'[{8 * table.size} x i8] c"\\{escaped}", align 8'


class FunctionBuilder:
    """An instruction that repeats one which dominates it is not emitted again, and arithmetic goes
    before every loop that does not change it. LLVM then needs few passes of its own.
    """

    def __init__(
        self, symbol: str, parameters: str, linkage: str = "internal", result: str = "void"
    ) -> None:
        self.symbol, self.parameters, self.linkage = symbol, parameters, linkage
        self.result = result
        self.tables: dict[Listed, str] = {}
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.block = "entry"
        self.counters: dict[Var, Integer] = {}
        self.sizes: dict[int, Integer] = {}  # open ones that are arguments, or that a `Let` sets
        self.table: dict[int, int] = {}  # those that `%table` holds, and where
        self._known: list[dict[object, str]] = [{}]  # for each block that dominates this one
        self._before_loops: list[list[str]] = []  # for each open loop, what has moved out of it
        self._scopes: list[dict[object, str]] = []  # and what was known at its start
        self._depths: dict[str, int] = {}  # how many loops are around each value
        self._orders: dict[Index, tuple[list[tuple[Atom, int]], int]] = {}
        self._numbers = count()

    def name(self, hint: str = "") -> str:
        return f"{hint or 'v'}.{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def value(self, instruction: str, epoch: object = None) -> str:
        """The result of an instruction. Only those of the same `epoch` count as repeats."""
        key = (instruction, epoch)
        if known := self._recall(key):
            return known
        name = self._known[-1][key] = f"%{self.name()}"
        depth = inmost = len(self._before_loops)
        if not instruction.startswith(("load", "phi", "call")):
            operands = LOCAL_NAME.findall(instruction)
            depth = max((self._depths.get(operand, 0) for operand in operands), default=0)
        self._depths[name] = depth = min(depth, inmost)
        if depth < inmost and self.sizes:
            self._scopes[depth][key] = name
        (self._before_loops[depth] if depth < inmost else self.lines).append(
            f"  {name} = {instruction}"
        )
        return name

    def _recall(self, key: object) -> str | None:
        for scope in self._known:
            if key in scope:
                return scope[key]
        return None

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
        self._known.append({})
        yield
        self._known.pop()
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
    def only_if(self, holds: bool | str) -> Iterator[None]:
        if holds is True:
            yield
            return
        label = self.name("if")
        self.do(f"br i1 {holds or 'false'}, label %{label}.then, label %{label}.end")
        with self.branch(f"{label}.then", f"{label}.end"):
            yield
        self.start_block(f"{label}.end")

    @contextmanager
    def counted(self, hint: str, extent: int) -> Iterator[str]:
        """A loop of any number of steps; yields its counter."""
        steps = self.size(extent)
        runs = lower_bound(extent) > 0 or self.value(f"icmp sgt i64 {steps}, 0")
        with self.only_if(runs), self.loop(hint, steps) as counter:
            yield counter

    @contextmanager
    def loop(self, hint: str, extent: Integer) -> Iterator[str]:
        """A loop of at least one step; yields its counter."""
        label, before, start = self.name(hint), self.block, len(self.lines)
        self._before_loops.append([])
        self._scopes.append(self._known[-1])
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
        self._scopes.pop()

    def size(self, size: int) -> Integer:
        if not isinstance(size, Size):
            return size
        if (known := self.sizes.get(size)) is not None or (known := self._recall(size)):
            return known
        if size in self.table:
            cell = self.value(f"getelementptr i64, ptr %table, i64 {self.table[size]}")
            return self.value(f"load i64, ptr {cell}")
        terms = []
        for product, factor in size.terms:
            # Alone, an atom is asked for again, and may then be known.
            is_alone = size.terms == ((product[:1], 1),)
            factors = [self._size_atom(a) if is_alone else self.size(a.size) for a in product]
            terms.append(reduce(self.multiply, factors + [factor] * (factor != 1 or not product)))
        total = reduce(lambda a, b: self.value(f"add i64 {a}, {b}"), terms)
        self._known[-1][size] = str(total)
        return str(total)

    def multiply(self, first: Integer, second: Integer) -> Integer:
        return self.value(f"mul i64 {first}, {second}")

    def _size_atom(self, atom: Symbol | SizeFunction) -> Integer:
        if isinstance(atom, Symbol):
            assert atom.definition is not None, f"nothing sets {atom}"
            return self.size(atom.definition)
        first, second = atom.parts
        if atom.name == "//":
            return self._floor(self.size(first), second, (first, first))
        if atom.name == "float32" or atom.name == "float64":
            steps = (1, 0, atom.name), (second, 0, atom.name)
            return self._ramp(Ramp(steps, (0, LONGEST_AXIS)), self.size(first))
        return self.extreme(atom.name, self.size(first), self.size(second))

    def extreme(self, name: str, first: Integer, second: Integer) -> str:
        holds = self.value(f"icmp {'slt' if name == 'min' else 'sgt'} i64 {first}, {second}")
        return self._opaque(f"select i1 {holds}, i64 {first}, i64 {second}")

    def _opaque(self, instruction: str) -> str:
        """Or else LLVM's strength reduction would work it out again, inside the innermost loop."""
        return self.value(f"freeze i64 {self.value(instruction)}")

    def _floor(self, dividend: Integer, divisor: int, bounds: tuple[int, int]) -> str:
        if lower_bound(bounds[0]) < 0:  # the complement of a negative number divides as it should
            sign = self.value(f"ashr i64 {dividend}, 63")
            quotient = self._floor(
                self.value(f"xor i64 {dividend}, {sign}"), divisor, (0, LONGEST_AXIS)
            )
            return self.value(f"xor i64 {quotient}, {sign}")
        if not is_dynamic(divisor):
            return self._opaque(f"udiv i64 {dividend}, {divisor}")
        # The reciprocal leaves every loop, also one that is empty because the divisor is 0.
        by = self.extreme("max", self.size(divisor), 1)
        if upper_bound(bounds[1]) * upper_bound(divisor) < 1 << 32:
            reciprocal = self._opaque(f"add i64 {self.value(f'udiv i64 {1 << 32}, {by}')}, 1")
            return self._opaque(f"lshr i64 {self.value(f'mul i64 {dividend}, {reciprocal}')}, 32")
        wide = (
            self.value(f"zext i64 {x} to i128")
            for x in (dividend, self.value(f"udiv i64 -1, {by}"))
        )
        high = self.value("lshr i128 {}, 64".format(self.value("mul i128 {}, {}".format(*wide))))
        rough = self.value(f"trunc i128 {high} to i64")  # right, or one too small
        rest = self.value(f"sub i64 {dividend}, {self.value(f'mul i64 {rough}, {by}')}")
        short = self.value(f"zext i1 {self.value(f'icmp uge i64 {rest}, {by}')} to i64")
        return self._opaque(f"add i64 {rough}, {short}")

    def terms(self, index: Index) -> tuple[list[str], int]:
        """The products that vary, outer loops' first so that partial sums hoist, and the rest."""
        if (known := self._orders.get(index)) is None:  # an unrolled loop asks again and again
            depth = {var: level for level, var in enumerate(self.counters)}
            order = sorted(
                index.terms, key=lambda t: max(map(depth.__getitem__, t[0].variables), default=-1)
            )
            known = self._orders[index] = order, index.constant - constant_of(index.constant)
        (order, rest), constant = known, constant_of(index.constant)
        products = [str(self.size(rest))] if rest else []
        unrolled = 0  # open strides times known steps, which go last so that the rest is shared
        for atom, factor in order:
            value = self._atom(atom)
            if isinstance(value, int) and is_dynamic(factor):
                unrolled += factor * value
            elif isinstance(value, int):
                constant += factor * value
            else:
                scale = self.size(factor)
                products.append(
                    value if factor == 1 else self.value(f"mul nsw i64 {value}, {scale}")
                )
        if is_dynamic(unrolled):
            return [*products, str(self.size(unrolled))], constant
        return products, constant + unrolled

    def gathered(self, products: list[str]) -> list[str]:
        """The same sum, with all that the innermost loop does not change as one opaque term.

        LLVM's strength reduction would try every way to regroup those, for each row of a tile.
        """
        inmost = len(self._before_loops)
        steady = [p for p in products if self._depths.get(p, 0) < inmost]
        if len(steady) < 2 or len(steady) == len(products):
            return products
        total = reduce(lambda a, b: self.value(f"add i64 {a}, {b}"), steady)
        return [self.value(f"freeze i64 {total}"), *(p for p in products if p not in steady)]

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
        if atom.dividend.is_dynamic or is_dynamic(atom.divisor, atom.dividend.bounds[0]):
            key = atom, *map(self.counters.get, atom.variables)
            return self._recall(key) or self._known[-1].setdefault(key, self._divide(atom))
        # Unsigned division is floor division once the dividend is lifted above zero.
        lift = max(0, ceil_div(-atom.dividend.bounds[0], atom.divisor))
        dividend = self.integer(atom.dividend + lift * atom.divisor if lift else atom.dividend)
        if isinstance(dividend, int):
            return dividend % atom.divisor if atom.remainder else dividend // atom.divisor - lift
        if atom.remainder:
            return self.value(f"urem i64 {dividend}, {atom.divisor}")
        quotient = self.value(f"udiv i64 {dividend}, {atom.divisor}")
        return self.value(f"sub nsw i64 {quotient}, {lift}") if lift else quotient

    def _divide(self, division: Division) -> str:
        dividend = self.integer(division.dividend)
        quotient = self._floor(dividend, division.divisor, division.dividend.bounds)
        if not division.remainder:
            return quotient
        whole = self.multiply(quotient, self.size(division.divisor))
        return self.value(f"sub i64 {dividend}, {whole}")

    def _entry(self, lookup: Lookup) -> Integer:
        position, table = self.integer(lookup.position), lookup.table
        if isinstance(position, int) and not table.is_dynamic:
            return int(table.at(position))
        if isinstance(table, Ramp):
            return self._ramp(table, position)
        # Guards read tables too, so even a step that they discard must stay inside.
        inside = self.value(f"icmp ult i64 {position}, {table.size}")
        position = self.value(f"select i1 {inside}, i64 {position}, i64 0")
        name = self.tables.setdefault(table, f"@{self.symbol}.table{len(self.tables)}")
        cell = self.value(f"getelementptr i64, ptr {name}, i64 {position}")
        return self.value(f"load i64, ptr {cell}")

    def _ramp(self, ramp: Ramp, position: Integer) -> str:
        entry = self._follow(ramp, position) if ramp.steps else position
        low, high = map(self.size, ramp.bounds)
        return self.extreme("min", self.extreme("max", entry, low), high)

    def _rounded(self, number: str, dtype: DType) -> str:
        if dtype == "float64":
            return number
        return self.value(
            f"fpext float {self.value(f'fptrunc double {number} to float')} to double"
        )

    def _real(self, number: float | Ratio) -> str:
        if not isinstance(number, Ratio):
            return literal(number, "float64")
        parts = (self.size(part) for part in (number.numerator, number.denominator))
        above, below = (self.value(f"sitofp i64 {part} to double") for part in parts)
        return self._rounded(self.value(f"fdiv double {above}, {below}"), number.dtype)

    def _follow(self, ramp: Ramp, position: Integer) -> str:
        number = self.value(f"sitofp i64 {position} to double")
        for factor, addend, dtype in ramp.steps:
            number = self.value(f"fmul double {number}, {self._real(factor)}")
            number = self._rounded(self.value(f"fadd double {number}, {self._real(addend)}"), dtype)
        # SSE2 has no instruction for the floor.
        whole = self.value(f"fptosi double {number} to i64")
        above = self.value(
            f"fcmp ogt double {self.value(f'sitofp i64 {whole} to double')}, {number}"
        )
        return self.value(f"sub i64 {whole}, {self.value(f'zext i1 {above} to i64')}")

    def test(self, guard: Guard) -> bool | str:
        result: bool | str = True
        for condition in guard:
            slack = self.integer(condition.slack)
            if isinstance(slack, str):
                holds = self.value(f"icmp sge i64 {slack}, 0")
                result = holds if result is True else self.value(f"and i1 {result}, {holds}")
            elif slack < 0:
                return False
        return result

    def text(self) -> str:
        head = f"define {self.linkage} {self.result} @{self.symbol}({self.parameters}) #0 {{"
        lines = [head, "entry:", *self.allocas, *self.lines, "}"]
        tables = (
            f"{name} = private constant {_array(table)}" for table, name in self.tables.items()
        )
        return "\n".join([*tables, *lines])


Function = FunctionBuilder  # TEMPORARY
