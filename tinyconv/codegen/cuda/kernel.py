"""Loops over blocks as a `__global__` function. A thread runs its own step of each thread loop."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tinyconv.codegen.cuda.expressions import LARGEST_INT, TYPES, Expressions, Scope, literal
from tinyconv.errors import CompilerError
from tinyconv.ir.expr import Apply, Buffer, Expr, Select
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Allocate, Barrier, Body, For, If, Store, stores, walk

INDENT, WIDTH = "  ", 100


def _bound(loop: For) -> tuple[list[Var], Body]:
    """The directly nested loops of the same kind as `loop`, and what they hold."""
    match loop.body:
        case (For(kind=loop.kind) as inner,):
            variables, body = _bound(inner)
            return [loop.var, *variables], body
    return [loop.var], loop.body


def grid_size(loop: For) -> int:
    return math.prod(var.extent for var in _bound(loop)[0])


def block_threads(blocks: For) -> int:
    return max(grid_size(s) for s in walk(blocks.body) if isinstance(s, For) and s.kind == "thread")


def _repeated(value: Expr) -> list[Expr]:
    """The parts that are evaluated several times whatever the guards say, inner ones first."""
    seen: Counter[Expr] = Counter()

    def visit(expr: Expr) -> None:
        if expr not in seen and not isinstance(expr, Select):
            for child in expr.children:
                visit(child)
        seen[expr] += 1

    visit(value)
    return [expr for expr, times in seen.items() if times > 1 and isinstance(expr, Apply | Select)]


class FunctionWriter(Expressions):
    def function(self, name: str, parameters: tuple[Buffer, ...], blocks: For) -> str:
        self.threads, self.taken = block_threads(blocks), {buffer.name for buffer in parameters}
        self.taken |= {s.buffer.name for s in walk(blocks.body) if isinstance(s, Allocate)}
        self.accesses = {store.target.buffer.name: store.target for store in stores(blocks.body)}
        self.thread_vars = {
            s.var for s in walk(blocks.body) if isinstance(s, For) and s.kind == "thread"
        }
        self._bind(blocks, "blockIdx.x")

        declared = [
            f"{'const ' * (b is not parameters[-1])}{TYPES[b.dtype]} *__restrict__ {b.name}"
            for b in parameters
        ] + ["int *status"] * (self.kernel_number is not None)
        # Without the 1, ptxas may spill registers to fit one more block on a processor.
        lines = [f'extern "C" __global__ void __launch_bounds__({self.threads}, 1) {name}(']
        lines += [
            INDENT * 2 + ", ".join(declared) + ") {",
            *(INDENT + line for line in self.scopes[0].lines),
        ]
        return "\n".join([*map(_wrapped, lines), "}"])

    def _line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    @contextmanager
    def _braces(self, *head: str, variables: dict[Var, str] | None = None) -> Iterator[None]:
        self.scopes.append(Scope(variables or {}))
        yield
        inner = (INDENT + line for line in self.scopes.pop().lines)
        self.scopes[-1].lines += [*head[:-1], f"{head[-1]} {{".lstrip(), *inner, "}"]

    def _body(self, body: Body) -> None:
        for statement in body:
            match statement:
                case For(kind="thread"):
                    size, self.threads_here = grid_size(statement), _bound(statement)[0]
                    with self._braces(f"if (threadIdx.x < {size})" * (size < self.threads)):
                        self._bind(statement, "threadIdx.x")
                case For():
                    self._loop(statement)
                case If(guard, then, otherwise):
                    with self._braces(f"if ({self.guard(guard)})"):
                        self._body(then)
                    if otherwise:
                        with self._braces("else"):
                            self._body(otherwise)
                case Store(target, value, combine, guard) if guard:
                    self._body((If(guard, (Store(target, value, combine),)),))
                case Store():
                    self._store(statement)
                case Allocate():
                    self._allocate(statement)
                case Barrier():
                    self._line("__syncthreads();")

    def _name(self, var: Var) -> str:
        name = var.name.rpartition(".")[2]
        while name in self.taken or any(name in s.variables.values() for s in self.scopes):
            name += "_"
        return name

    def _bind(self, loop: For, counter: str) -> None:
        """The loops' variables are the digits of `counter`."""
        variables, body = _bound(loop)
        digits, size = list[str](), grid_size(loop)
        for var in (var for var in variables if var.extent > 1):
            size //= var.extent
            name = self.scopes[-1].variables[var] = self._name(var)
            quotient = counter + f" / {size}" * (size > 1)
            digits.append(f"{name} = {quotient}" + f" % {var.extent}" * bool(digits))
        if digits:
            self._line(f"const int {', '.join(digits)};")
        self._body(body)

    def _loop(self, loop: For) -> None:
        name = self._name(loop.var)
        type_ = "int" if loop.var.extent <= LARGEST_INT else "long long"
        head = [f"for ({type_} {name} = 0; {name} < {loop.var.extent}; ++{name})"]
        if loop.kind == "unrolled":
            head.insert(0, "#pragma unroll")
        elif any(isinstance(statement, Barrier) for statement in loop.body):
            head.insert(0, "#pragma unroll 1")  # its body is large already
        with self._braces(*head, variables={loop.var: name}):
            self._body(loop.body)

    def _store(self, store: Store) -> None:
        if not store.target.is_aligned:
            raise CompilerError(f"a vector store to {store.target.buffer.name} is not aligned")
        for part in _repeated(store.value):
            text, self.values[part] = self.value(part), self.new_name("v")
            self._line(f"const auto {self.values[part]} = {text};")
        target, value = self.access(store.target), self.value(store.value)
        forms = {None: f"= {value}", "add": f"+= {value}", "max": f"= maximum({target}, {value})"}
        self._line(f"{target} {forms[store.combine]};")
        self.values.clear()

    def _allocate(self, allocation: Allocate) -> None:
        buffer, fill = allocation.buffer, allocation.fill
        if buffer.scope == "scratch" or (buffer.scope == "shared" and fill is not None):
            raise CompilerError(f"a GPU has no place for {buffer.name} as it is declared")
        # In C, a private array loses the axes that count threads, and any array those of size 1.
        at = self.accesses.get(buffer.name, buffer[(0,) * len(buffer.shape)]).indices
        own = self.thread_vars if buffer.scope == "private" else set()
        axes = [a for a, size in enumerate(buffer.shape) if size > 1 and at[a].variable not in own]
        self.axes[buffer.name] = axes
        shape, type_ = [buffer.shape[axis] for axis in axes], TYPES[buffer.dtype]
        array = f"__align__(16) {type_} {buffer.name}{''.join(f'[{size}]' for size in shape)}"
        is_shared = buffer.scope == "shared"
        self._line(f"{'__shared__ ' * is_shared}{array}{' = {}' * (fill == 0)};")
        if fill == 0 or (fill is None and self.kernel_number is None):
            return
        value = literal(math.nan if fill is None else fill, buffer.dtype)
        first, step = ("threadIdx.x", f"i += {self.threads}") if is_shared else ("0", "++i")
        loop = f"for (int i = {first}; i < {math.prod(shape)}; {step})"
        with self._braces(*["#pragma unroll"] * (not is_shared), loop):
            self._line(f"(({type_} *)&{buffer.name})[i] = {value};")
        if is_shared:
            self._line("__syncthreads();")


def _wrapped(line: str) -> str:
    """Breaks between conditions and operands, and never inside an index."""
    first, *pieces = re.split(r"(?<=&& )|(?<=, )|(?= \? | : )|(?<=[])] [-+*/=] )|(?<=\+= )", line)
    lines, margin = [first], line[: len(line) - len(line.lstrip())] + 2 * INDENT
    for piece in pieces:
        if len(lines[-1] + piece) > WIDTH or (piece.startswith(" ? ") and len(line) > WIDTH):
            lines.append(margin + piece.lstrip())
        else:
            lines[-1] += piece
    return "\n".join(map(str.rstrip, lines))
