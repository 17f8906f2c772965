"""Builds one LLVM function, and emits the loop IR's sizes, indices and guards in it as i64s.

What is known at compile time stays a Python int, as the counter of an unrolled loop does. With `i`
a loop and `j` unrolled at its step 2, the index `8*i + 4*j + 1` is:

    %v.1 = mul nsw i64 %i.0, 8
    %v.2 = add nsw i64 %v.1, 9
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from tinyconv.codegen.llvm import spelling
from tinyconv.codegen.llvm.blocks import BlockBuilder, Integer
from tinyconv.ir.dtypes import DType
from tinyconv.ir.index import Atom, Division, Guard, Index, Lookup, Var
from tinyconv.ir.sizes import (
    LONGEST_AXIS,
    Size,
    SizeFunction,
    Symbol,
    ceil_div,
    constant_of,
    is_dynamic,
    lower_bound,
    upper_bound,
)
from tinyconv.ir.tables import Listed, Ramp, Ratio

# A longer size is hidden from LLVM's analysis of loops, whose time would grow exponentially.
MOST_ANALYSED_TERMS = 12


class FunctionBuilder(BlockBuilder):
    """Builds the function `@symbol`. Its user says what counters and dynamic sizes stand for."""

    def __init__(
        self, symbol: str, parameters: str, linkage: str = "internal", result: str = "void"
    ) -> None:
        super().__init__()
        self.symbol, self.parameters = symbol, parameters
        self.linkage, self.result = linkage, result
        self.counters: dict[Var, Integer] = {}  # those of the open loops, from the outermost
        self.table: dict[int, int] = {}  # the dynamic sizes that `%table` holds, and their places
        self._constant_tables: dict[Listed, str] = {}  # the globals that lookups read
        # This has each index's terms in order, and the dynamic part of its constant.
        self._sorted_terms: dict[Index, tuple[list[tuple[Atom, int]], int]] = {}

    def text(self) -> str:
        """Returns the function's definition, after those of its constant tables."""
        tables = (
            f"{name} = private constant {spelling.table_constant(table)}"
            for table, name in self._constant_tables.items()
        )
        head = f"define {self.linkage} {self.result} @{self.symbol}({self.parameters}) #0 {{"
        return "\n".join([*tables, head, "entry:", *self.allocas, *self.lines, "}"])

    @contextmanager
    def counted(self, hint: str, extent: int) -> Iterator[str]:
        """Opens a loop like `loop`, but over a size, which may be dynamic and may be 0."""
        steps = self.size(extent)
        runs = True if lower_bound(extent) > 0 else self.value(f"icmp sgt i64 {steps}, 0")
        with self.only_if(runs), self.loop(hint, steps) as counter:
            yield counter

    def _add(self, first: Integer, second: Integer) -> str:
        return self.value(f"add i64 {first}, {second}")

    def multiply(self, first: Integer, second: Integer) -> Integer:
        """Emits a product of sizes. The shape function overrides this to test for overflow."""
        return self.value(f"mul i64 {first}, {second}")

    def _opaque(self, instruction: str) -> str:
        """Emits an instruction behind a `freeze`, which LLVM's analysis of loops does not enter.

        Its strength reduction would otherwise work the value out again inside the innermost loop.
        """
        return self.value(f"freeze i64 {self.value(instruction)}")

    def _extremum(self, name: str, first: Integer, second: Integer) -> str:
        """Emits the "min" or the "max" of two integers."""
        holds = self.value(f"icmp {'slt' if name == 'min' else 'sgt'} i64 {first}, {second}")
        return self._opaque(f"select i1 {holds}, i64 {first}, i64 {second}")

    # Sizes

    def size(self, size: int) -> Integer:
        """Returns a size's value. A dynamic one is an argument, is in `%table`, or is computed."""
        if not isinstance(size, Size):
            return size
        if size in self.sizes:
            return self.sizes[size]
        if size in self.known:
            return str(self.known[size])
        if size in self.table:
            address = self.value(f"getelementptr i64, ptr %table, i64 {self.table[size]}")
            return self.value(f"load i64, ptr {address}")
        terms = []
        for product, factor in size.terms:
            if size.terms == ((product[:1], 1),):  # The size is a single atom.
                factors = [self._size_atom(atom) for atom in product]
            else:  # Each atom is asked for as a size, since it may be known as one.
                factors = [self.size(atom.size) for atom in product]
            if factor != 1 or not factors:
                factors.append(factor)
            terms.append(reduce(self.multiply, factors))
        total = str(reduce(self._add, terms))
        if len(terms) > MOST_ANALYSED_TERMS:
            total = self.value(f"freeze i64 {total}")
        return self.remember(size, total)

    def _size_atom(self, atom: Symbol | SizeFunction) -> Integer:
        """Computes one factor of a dynamic size from its definition."""
        if isinstance(atom, Symbol):
            assert atom.definition is not None, f"nothing sets {atom}"
            return self.size(atom.definition)
        first, second = atom.parts
        if atom.name == "//":
            return self._floor_divide(self.size(first), second, (first, first))
        if atom.name == "float32" or atom.name == "float64":
            # This is floor(float(first) * second), the length of a resized axis.
            steps = (1, 0, atom.name), (second, 0, atom.name)
            return self._ramp_entry(Ramp(steps, (0, LONGEST_AXIS)), self.size(first))
        return self._extremum(atom.name, self.size(first), self.size(second))

    # Indices and guards

    def integer(self, index: Index) -> Integer:
        """Returns the value of an index."""
        products, constant = self.terms(index)
        if not products:
            return constant
        total = products[0]
        for product in products[1:]:
            total = self.value(f"add nsw i64 {total}, {product}")
        return self.value(f"add nsw i64 {total}, {constant}") if constant else total

    def terms(self, index: Index) -> tuple[list[str], int]:
        """Returns an index as values and a constant, for the caller to add up.

        The values of outer loops come first, so that partial sums can be hoisted.
        """
        fixed = constant_of(index.constant)
        known = self._sorted_terms.get(index)
        if known is None:  # An unrolled loop asks for the same index at each step.
            known = self._sorted_terms[index] = self._outer_first(index), index.constant - fixed
        terms, dynamic_constant = known
        products = [str(self.size(dynamic_constant))] if dynamic_constant else []
        unrolled = 0  # dynamic strides times known steps, which go last so that the rest is shared
        for atom, factor in terms:
            value = self.counters[atom] if isinstance(atom, Var) else self._atom(atom)
            if isinstance(value, str):
                if factor != 1:
                    value = self.value(f"mul nsw i64 {value}, {self.size(factor)}")
                products.append(value)
            elif type(factor) is Size:
                unrolled += factor * value
            else:
                fixed += factor * value
        if is_dynamic(unrolled):
            return [*products, str(self.size(unrolled))], fixed
        return products, fixed + unrolled

    def without_steps(self, index: Index) -> tuple[tuple[object, ...], int]:
        """Takes an index's plain number and the steps of its unrolled loops out of it.

        Returns a key that is equal wherever the rest has the same value, and the sum of those.
        """
        counters, fixed = self.counters, constant_of(index.constant)
        key: list[object] = [len(self._loops), index.constant - fixed]
        for atom, factor in index.terms:
            if not isinstance(atom, Var):
                key += atom, factor, *map(counters.get, atom.variables)
            elif type(step := counters[atom]) is int and type(factor) is int:
                fixed += factor * step
            else:
                key += atom, factor, step
        return tuple(key), fixed

    def _outer_first(self, index: Index) -> list[tuple[Atom, int]]:
        """Sorts an index's terms by the innermost loop that each depends on."""
        depths = {var: depth for depth, var in enumerate(self.counters)}
        return sorted(
            index.terms,
            key=lambda term: max(map(depths.__getitem__, term[0].variables), default=-1),
        )

    def merge_invariants(self, products: list[str]) -> list[str]:
        """Returns the same sum, with all that the innermost loop leaves alone as one opaque term.

        LLVM's strength reduction would try every way to regroup those, for each row of a tile.
        """
        innermost = len(self._loops)
        invariant = [p for p in products if self._depths.get(p, 0) < innermost]
        if len(invariant) < 2 or len(invariant) == len(products):
            return products
        total = reduce(self._add, invariant)
        return [self.value(f"freeze i64 {total}"), *(p for p in products if p not in invariant)]

    def test(self, guard: Guard) -> bool | str:
        """Returns whether a guard holds: as a bool if that is known now, and else as an `i1`."""
        result: bool | str = True
        for condition in guard:
            slack = self.integer(condition.slack)
            if isinstance(slack, str):
                holds = self.value(f"icmp sge i64 {slack}, 0")
                result = holds if result is True else self.value(f"and i1 {result}, {holds}")
            elif slack < 0:
                return False
        return result

    def _atom(self, atom: Division | Lookup) -> Integer:
        """Returns the value of one term of an index, without its factor."""
        if isinstance(atom, Lookup):
            return self._table_entry(atom)
        if atom.dividend.is_dynamic or is_dynamic(atom.divisor, atom.dividend.bounds[0]):
            return self._dynamic_division(atom)
        return self._fixed_division(atom)

    # Division

    def _fixed_division(self, division: Division) -> Integer:
        """Emits a quotient or remainder by a constant, which LLVM turns into a multiplication."""
        divisor = division.divisor
        # Unsigned division is floor division once a multiple of the divisor lifts the dividend.
        lift = max(0, ceil_div(-division.dividend.bounds[0], divisor))
        dividend = self.integer(division.dividend + lift * divisor if lift else division.dividend)
        if isinstance(dividend, int):
            return dividend % divisor if division.remainder else dividend // divisor - lift
        if division.remainder:
            return self.value(f"urem i64 {dividend}, {divisor}")
        quotient = self.value(f"udiv i64 {dividend}, {divisor}")
        return self.value(f"sub nsw i64 {quotient}, {lift}") if lift else quotient

    def _dynamic_division(self, division: Division) -> str:
        """Emits a quotient or remainder that involves a dynamic size, and remembers it whole."""
        key = division, *map(self.counters.get, division.variables)
        if key in self.known:
            return str(self.known[key])
        dividend = self.integer(division.dividend)
        result = self._floor_divide(dividend, division.divisor, division.dividend.bounds)
        if division.remainder:
            multiple = self.multiply(result, self.size(division.divisor))
            result = self.value(f"sub i64 {dividend}, {multiple}")
        return self.remember(key, result)

    def _floor_divide(self, dividend: Integer, divisor: int, bounds: tuple[int, int]) -> str:
        """Emits `dividend // divisor`, for a dividend within `bounds`.

        A dynamic divisor is inverted once, outside the loops, so that they only multiply.
        """
        lowest, highest = bounds
        if lower_bound(lowest) < 0:
            # For x < 0, ~x = -x - 1 is not negative, and x // d = ~(~x // d).
            sign = self.value(f"ashr i64 {dividend}, 63")
            positive = self.value(f"xor i64 {dividend}, {sign}")
            quotient = self._floor_divide(positive, divisor, (0, LONGEST_AXIS))
            return self.value(f"xor i64 {quotient}, {sign}")
        if not is_dynamic(divisor):
            return self._opaque(f"udiv i64 {dividend}, {divisor}")
        # The reciprocal leaves every loop, also one that is empty because the divisor is 0.
        nonzero = self._extremum("max", self.size(divisor), 1)
        if upper_bound(highest) * upper_bound(divisor) >= 1 << 32:
            return self._divide_large(dividend, nonzero)
        # The reciprocal is too large by at most 2**-32, so the quotient is by less than 1 / d.
        rounded_down = self.value(f"udiv i64 {1 << 32}, {nonzero}")
        reciprocal = self._opaque(f"add i64 {rounded_down}, 1")
        product = self.value(f"mul i64 {dividend}, {reciprocal}")
        return self._opaque(f"lshr i64 {product}, 32")

    def _divide_large(self, dividend: Integer, divisor: str) -> str:
        """Emits an unsigned quotient by way of a reciprocal of 64 bits, and then corrects it."""
        reciprocal = self.value(f"udiv i64 -1, {divisor}")  # (2**64 - 1) // d
        left = self.value(f"zext i64 {dividend} to i128")
        right = self.value(f"zext i64 {reciprocal} to i128")
        product = self.value(f"mul i128 {left}, {right}")
        upper_half = self.value(f"lshr i128 {product}, 64")
        estimate = self.value(f"trunc i128 {upper_half} to i64")  # right, or one too small
        multiple = self.value(f"mul i64 {estimate}, {divisor}")
        remainder = self.value(f"sub i64 {dividend}, {multiple}")
        is_short = self.value(f"icmp uge i64 {remainder}, {divisor}")
        correction = self.value(f"zext i1 {is_short} to i64")
        return self._opaque(f"add i64 {estimate}, {correction}")

    # Lookups in tables

    def _table_entry(self, lookup: Lookup) -> Integer:
        """Emits a read of a stored table, or the arithmetic that gives the entry of a ramp."""
        position, table = self.integer(lookup.position), lookup.table
        if isinstance(position, int) and not table.is_dynamic:
            return int(table.at(position))
        if isinstance(table, Ramp):
            return self._ramp_entry(table, position)
        # Guards read tables too, so even a step that they discard must stay inside.
        is_inside = self.value(f"icmp ult i64 {position}, {table.size}")
        position = self.value(f"select i1 {is_inside}, i64 {position}, i64 0")
        new_name = f"@{self.symbol}.table{len(self._constant_tables)}"
        name = self._constant_tables.setdefault(table, new_name)
        address = self.value(f"getelementptr i64, ptr {name}, i64 {position}")
        return self.value(f"load i64, ptr {address}")

    def _ramp_entry(self, ramp: Ramp, position: Integer) -> str:
        """Takes a position through a ramp's steps in floats, rounds it down, and clamps it."""
        entry = position
        if ramp.steps:
            number = self.value(f"sitofp i64 {position} to double")
            for factor, addend, dtype in ramp.steps:
                number = self.value(f"fmul double {number}, {self._double(factor)}")
                number = self.value(f"fadd double {number}, {self._double(addend)}")
                number = self._rounded_to(dtype, number)
            entry = self._floor(number)
        low, high = map(self.size, ramp.bounds)
        return self._extremum("min", self._extremum("max", entry, low), high)

    def _double(self, number: float | Ratio) -> str:
        """Returns a ramp's factor or addend as a double."""
        if not isinstance(number, Ratio):
            return spelling.literal(number, "float64")
        numerator = self.value(f"sitofp i64 {self.size(number.numerator)} to double")
        denominator = self.value(f"sitofp i64 {self.size(number.denominator)} to double")
        return self._rounded_to(number.dtype, self.value(f"fdiv double {numerator}, {denominator}"))

    def _rounded_to(self, dtype: DType, number: str) -> str:
        """Rounds a double to the precision of `dtype`. It stays a double."""
        if dtype == "float64":
            return number
        single = self.value(f"fptrunc double {number} to float")
        return self.value(f"fpext float {single} to double")

    def _floor(self, number: str) -> str:
        """Rounds a double down to an i64, without the instruction for that, which SSE2 lacks."""
        truncated = self.value(f"fptosi double {number} to i64")
        as_double = self.value(f"sitofp i64 {truncated} to double")
        went_up = self.value(f"fcmp ogt double {as_double}, {number}")
        correction = self.value(f"zext i1 {went_up} to i64")
        return self.value(f"sub i64 {truncated}, {correction}")
