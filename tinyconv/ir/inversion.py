"""Solves the indices of a read for its variables, so that a gradient gathers and never scatters.

A formula says which element of an operand each step of its loops reads. The gradient of that
operand needs the inverse: which steps read a given element. `ir/ops/gradients.py` sums over them.

    x[2*p + k - 1], for p < 8 and k < 3, reads the element w when, for some j < 2,
        p = (w + 1)//2 - j    and    k = (w + 1)%2 + 2*j    are in range

So the gradient at w sums 2 terms, where testing every p and k would take 24.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from tinyconv.ir.evaluate import Grid
from tinyconv.ir.formula import Axes, extents
from tinyconv.ir.index import (
    Condition,
    Division,
    Index,
    IndexLike,
    Var,
    index,
    lookup,
    unflatten,
    within,
)
from tinyconv.ir.sizes import as_plain_int, ceil_div, is_dynamic, larger, size_hint, smaller

LARGEST_TABLE = 1 << 24  # entries of an inverse table, and steps that are enumerated to fill it
MOST_SPLITS = 4  # divisions that are removed from one equation


class Inverse:
    """The set of loop steps that read one element, refined by one equation for each axis.

    Call `equate` for each index of the read, and then `narrow`. Three fields describe the set:

    - `free` lists the variables that are not solved for, and so must still be summed over.
    - `values` gives each original variable in terms of `free` and the element's axes.
    - `guard` lists the conditions under which those values are a step that reads the element.

    Each such step comes from exactly one value of the free variables.
    """

    def __init__(self, variables: Axes, guard: Iterable[Condition]) -> None:
        """Starts with every step of `variables` in which `guard` holds."""
        # A prefix keeps their names apart from those of the element's axes.
        self.values = {var: index(Var(f"k{var.name}", var.extent)) for var in variables}
        self.free = [var for value in self.values.values() for var in value.variables]
        self.guard = [condition.substitute(self.values) for condition in guard]
        self._residual = Index(())  # The equation being solved is `_residual == 0`.

    def equate(self, position: Index, axis: Var) -> None:
        """Keeps only the steps in which the read's index `position` equals the element's `axis`.

        Divisions are removed first. What is then affine is solved by arithmetic, and the rest by an
        inverse table. If neither works, as at some dynamic sizes, each step tests the equation.
        """
        self._residual = position.substitute(self.values) - axis
        for _ in range(MOST_SPLITS):
            if not self._split_division():
                break
        is_solved = self._solve_by_table() or self._solve_affine()
        if not is_solved:
            self.guard += [self._residual >= 0, self._residual <= 0]

    def narrow(self) -> None:
        """Shrinks the range of each free variable that a condition tests alone.

        Under the guard k >= 2, a k in range(5) becomes k + 2 for a k in range(3).
        """
        # `_assign` replaces the guard, so each condition is read afresh.
        for number in range(len(self.guard)):
            slack = self.guard[number].slack
            match slack.terms:
                case ((Var() as var, 1),) if var in self.free:
                    start, stop = -slack.constant, var.extent
                case ((Var() as var, -1),) if var in self.free:
                    start, stop = 0, smaller(var.extent, slack.constant + 1)
                case _:
                    continue
            narrowed = Var(var.name, larger(stop - start, 1))
            self._assign({var: narrowed + start}, narrowed)

    def _assign(self, values: Mapping[Var, IndexLike], *new_free: Var) -> None:
        """Eliminates free variables in favour of `values`, which may use the variables `new_free`.

        The guard gains the conditions that each value lies in the range of its variable.
        """
        self.values = {var: value.substitute(values) for var, value in self.values.items()}
        self.guard = [condition.substitute(values) for condition in self.guard]
        self.guard += within(list(values.values()), extents(list(values)))
        self.free = [var for var in self.free if var not in values]
        self.free += [var for var in new_free if var.extent != 1]
        self._residual = self._residual.substitute(values)

    def _strides(self, position: Index) -> list[tuple[Var, int]]:
        """Returns the free variables that `position` is affine in, with their strides.

        The largest extent comes first, since solving for that variable saves the most steps.
        """
        strides = []
        for var in self.free:
            if stride := position.stride(var):
                strides.append((var, stride))
        return sorted(strides, key=lambda pair: -size_hint(pair[0].extent))

    def _split_division(self) -> bool:
        """Removes one division from the equation, and returns whether it could.

        Its quotient and remainder become variables: with p = 2*q + r, p // 2 is q and p % 2 is r.
        """
        for atom, _ in self._residual.terms:
            if not isinstance(atom, Division):
                continue
            for var, stride in self._strides(atom.dividend):
                if stride != 1:
                    continue
                low, high = (bound // atom.divisor for bound in atom.dividend.bounds)
                quotient = Var(f"{var}q", high - low + 1)
                remainder = Var(f"{var}r", atom.divisor)
                dividend = (quotient + low) * atom.divisor + remainder
                self._assign({var: dividend - (atom.dividend - var)}, quotient, remainder)
                return True
        return False

    def _solve_by_table(self) -> bool:
        """Solves an equation that is not affine by enumeration, and returns whether it could.

        The table has a row for each element, which lists the steps that read it. If p reads the
        elements [1, 0, 1, 2], the rows are [1], [0, 2] and [3]. A new variable runs along the row.
        """
        # The equation is `read == target`, where only `read` has free variables.
        known, read = self._residual.separate(frozenset(self.free))
        target = -known
        variables = tuple(var for var in self.free if var in read.variables)
        is_affine = all(isinstance(atom, Var) for atom, _ in read.terms)
        has_other_variables = len(variables) < len(read.variables)
        if is_affine or has_other_variables or self._residual.is_dynamic:
            return False
        shape = extents(variables)
        step_count = math.prod(shape)
        low, high = target.bounds
        if is_dynamic(step_count, low, high) or step_count > LARGEST_TABLE:
            return False

        # Steps are numbered in row-major order, and sorted by the element that they read.
        row_count = high - low + 1
        row_of_step = np.broadcast_to(Grid(variables, {}).index(read), shape).ravel() - low
        steps = np.flatnonzero((row_of_step >= 0) & (row_of_step < row_count))
        steps = steps[row_of_step[steps].argsort(kind="stable")]
        row_lengths = np.bincount(row_of_step[steps], minlength=row_count)
        width = max(int(row_lengths.max()), 1)
        if row_count * width > LARGEST_TABLE:
            return False
        table = np.zeros((row_count, width), np.int64)
        table[np.arange(width) < row_lengths[:, None]] = steps

        row = target - low
        column = Var(f"{variables[0]}t", width)
        step = unflatten(lookup(table, row * width + column), shape)
        self._assign(dict(zip(variables, step, strict=True)), column)
        self.guard.append(column < lookup(row_lengths, row))
        return True

    def _solve_affine(self) -> bool:
        """Solves the equation for a variable that it is affine in, and returns whether it could."""
        strides = self._strides(self._residual)
        if not strides:
            return False
        longest, longest_stride = strides[0]

        # Two variables may form strided windows, as p and k do in the module's example.
        tap = next((var for var, stride in strides if stride == 1), None)
        if tap is not None:
            for window, stride in strides:
                if as_plain_int(stride) <= 1:
                    continue
                # Windows that do not overlap leave nothing to sum, whichever variable is longest.
                if window == longest or size_hint(tap.extent - stride) <= 0:
                    self._solve_windows(window, stride, tap)
                    return True

        # Otherwise 3*p == w has the solution p = w // 3, under the guard w % 3 < 1.
        target = longest * longest_stride - self._residual
        if as_plain_int(longest_stride) < 0:
            target = -target
        self.guard.append(target % abs(longest_stride) < 1)
        self._assign({longest: target // abs(longest_stride)})
        return True

    def _solve_windows(self, window: Var, stride: int, tap: Var) -> None:
        """Solves `stride*window + tap == target` for both variables.

        Each window that covers the element has just one tap on it, so a new variable counts those
        windows, from the last one back.
        """
        target = window * stride + tap - self._residual
        back = Var(f"{tap}t", ceil_div(tap.extent, stride))
        self._assign({window: target // stride - back, tap: target % stride + back * stride}, back)
