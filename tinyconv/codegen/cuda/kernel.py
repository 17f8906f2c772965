"""Loops over blocks as a `__global__` function. A thread runs its own step of each thread loop."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tinyconv.codegen.cuda.expressions import BracedBlock, Expressions, cell_type, literal
from tinyconv.codegen.cuda.instructions import LANE, async_copy, matrix_nest
from tinyconv.errors import CompilerError
from tinyconv.ir.expr import Apply, Buffer, Expr, Select, gathers, loads
from tinyconv.ir.index import Var
from tinyconv.ir.loops import (
    Allocate,
    Await,
    Barrier,
    Body,
    For,
    If,
    Kernel,
    Statement,
    Store,
    accesses,
    stores,
    walk,
)
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.target import BANKS_BYTES, WARP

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


def _thread_loops(blocks: For) -> list[For]:
    return [s for s in walk(blocks.body) if isinstance(s, For) and s.kind in ("warp", "thread")]


def _threads(loop: For) -> int:
    return grid_size(loop) * (WARP if loop.kind == "warp" else 1)


def block_threads(blocks: For) -> int:
    return max(map(_threads, _thread_loops(blocks)))


def shared_bytes(blocks: For) -> int:
    allocations = (s for s in walk(blocks.body) if isinstance(s, Allocate))
    ends = ((s.offset or 0) + s.buffer.bytes for s in allocations if s.buffer.scope == "shared")
    return ceil_div(max(ends, default=0), BANKS_BYTES) * BANKS_BYTES


def _bounds(blocks: For) -> str:
    """Left alone, the assembler spills a product's registers to fit one more block."""
    is_product = any(access.buffer.swizzled for access in accesses(blocks.body))
    return str(block_threads(blocks)) + ", 1" * is_product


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
    def function(self, name: str, kernel: Kernel, constants: set[Buffer], blocks: For) -> str:
        parameters = kernel.parameters
        self.symbols = {symbol: f"size{n}" for n, symbol in enumerate(kernel.sizes)}
        self.threads, self.taken = block_threads(blocks), {buffer.name for buffer in parameters}
        self.taken |= {s.buffer.name for s in walk(blocks.body) if isinstance(s, Allocate)}
        self.accesses = {store.target.buffer.name: store.target for store in stores(blocks.body)}
        self.thread_vars = {loop.var for loop in _thread_loops(blocks)}
        products = (loads(store.value) for store in stores(blocks.body) if store.combine)
        self.second_factors = {load.buffer.name for factors in products for load in factors[1:]}
        # Up to its first use of anything but weights, a kernel may overlap the one before it.
        body = self._bind(blocks, "blockIdx.x")
        changing = {buffer.name for buffer in parameters if buffer not in constants}
        first = next((n for n, s in enumerate(body) if self._must_wait(s, changing)), 0)
        self._body(body[:first])
        self._line("griddepcontrol_wait();")
        self._body(body[first:-1])
        self._line("griddepcontrol_launch_dependents();")
        self._body(body[-1:])

        # No pointer is `__restrict__`. One on a result tells the compiler that the operands are
        # constant and that the wait cannot touch the result, so either might move before the wait.
        declared = [
            f"{'' if buffer.name in self.accesses else 'const '}{cell_type(buffer)} *{buffer.name}"
            for buffer in parameters
        ]
        declared += ["int *status"] * self.has_status
        declared += [f"int {size}" for size in self.symbols.values()]
        lines = [f'extern "C" __global__ void __launch_bounds__({_bounds(blocks)}) {name}(']
        lines += [
            INDENT * 2 + ", ".join(declared) + ") {",
            *(INDENT + line for line in self.scopes[0].lines),
        ]
        return "\n".join([*map(_wrapped, lines), "}"])

    def _must_wait(self, statement: Statement, changing: set[str]) -> bool:
        """Says whether a statement may touch memory that an earlier kernel reads or writes."""
        if self.kernel_number is not None:  # any access may write the status word
            return True
        gathered = [gather for store in stores((statement,)) for gather in gathers(store.value)]
        touched = [*accesses((statement,)), *(gather.origin for gather in gathered)]
        reports = any(gather.checked for gather in gathered)
        return reports or any(access.buffer.name in changing for access in touched)

    def _line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    @contextmanager
    def _braces(self, *head: str, variables: dict[Var, str] | None = None) -> Iterator[None]:
        self.scopes.append(BracedBlock(variables or {}))
        yield
        inner = (INDENT + line for line in self.scopes.pop().lines)
        self.scopes[-1].lines += [*head[:-1], f"{head[-1]} {{".lstrip(), *inner, "}"]

    def _body(self, body: Body) -> None:
        for statement in body:
            match statement:
                case For(kind="thread" | "warp"):
                    self._each_thread(statement)
                case For(step, (Store() as store,), "async"):
                    self._line(async_copy(self, step, store))
                case For(kind="matrix"):
                    loops, (store,) = _bound(statement)[0], stores((statement,))
                    self.scopes[-1].lines += matrix_nest(self, loops, store, self.second_factors)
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
                case Await(pending):
                    self._line(f"cp_async_commit_group(); cp_async_wait_group<{pending}>();")

    def _each_thread(self, loop: For) -> None:
        size, self.threads_here = _threads(loop), _bound(loop)[0]
        with self._braces(f"if (threadIdx.x < {size})" * (size < self.threads)):
            if loop.kind == "warp":
                name = self.scopes[-1].variables[LANE] = self._name(LANE)
                self._line(f"const int {name} = threadIdx.x % {WARP};")
            self._body(self._bind(loop, "threadIdx.x", WARP if loop.kind == "warp" else 1))

    def _name(self, var: Var) -> str:
        name = var.name.rpartition(".")[2]
        while name in self.taken or any(name in s.variables.values() for s in self.scopes):
            name += "_"
        return name

    def _bind(self, loop: For, counter: str, unit: int = 1) -> Body:
        """Declares the loops' variables as the digits of `counter` / `unit`, for their body."""
        variables, body = _bound(loop)
        digits, variables = list[str](), [var for var in variables if var.extent != 1]
        for place, var in enumerate(variables, 1):
            size = math.prod(inner.extent for inner in variables[place:]) * unit
            name = self.scopes[-1].variables[var] = self._name(var)
            quotient = counter + (f" / {self.size(size)}" if size != 1 else "")
            digits.append(
                f"{name} = {quotient}" + (f" % {self.size(var.extent)}" if digits else "")
            )
        if digits:
            self._line(f"const int {', '.join(digits)};")
        return body

    def _loop(self, loop: For) -> None:
        name = self._name(loop.var)
        type_ = "long long" if self.is_long(loop.var.extent) else "int"
        head = [f"for ({type_} {name} = 0; {name} < {self.size(loop.var.extent)}; ++{name})"]
        if loop.kind == "unrolled":
            head.insert(0, "#pragma unroll")
        elif any(isinstance(statement, Barrier) for statement in loop.body):
            head.insert(0, "#pragma unroll 1")  # its body is large already
        if loop.kind == "unrolled":
            self.unrolled.add(loop.var)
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
        is_narrow = store.target.buffer.storage
        self._line(f"put({target}, {value});" if is_narrow else f"{target} {forms[store.combine]};")
        self.values.clear()

    def _allocate(self, allocation: Allocate) -> None:
        buffer, fill = allocation.buffer, allocation.fill
        if buffer.scope == "scratch" or (buffer.scope == "shared" and fill is not None):
            raise CompilerError(f"a GPU has no place for {buffer.name} as it is declared")
        # In C, a private array loses the axes that count threads, and any array those of size 1.
        at = self.accesses.get(buffer.name, buffer[(0,) * len(buffer.shape)]).indices
        own = self.thread_vars if buffer.scope in ("private", "fragment") else set()
        sizes, type_ = buffer.shape, cell_type(buffer)
        if buffer.scope == "fragment":
            sizes, type_ = sizes[:-2], f"operand<{type_}>" if buffer.storage else "sums"
        axes = [a for a, size in enumerate(sizes) if size > 1 and at[a].variable not in own]
        self.axes[buffer.name], shape = axes, [buffer.shape[axis] for axis in axes]
        bounds, is_shared = "".join(f"[{size}]" for size in shape), buffer.scope == "shared"
        if is_shared:
            place = f"shared_memory() + {allocation.offset}"
            self._line(f"auto &{buffer.name} = *({type_} (*){bounds})({place});")
        else:
            self._line(f"__align__(16) {type_} {buffer.name}{bounds}{' = {}' * (fill == 0)};")
        if fill == 0 or buffer.scope == "fragment" or (fill is None and self.kernel_number is None):
            return
        value = literal(math.nan if fill is None else fill, buffer.dtype)
        if is_shared:  # another buffer may have had its place
            self._line("__syncthreads();")
        first, step = ("threadIdx.x", f"i += {self.threads}") if is_shared else ("0", "++i")
        loop = f"for (int i = {first}; i < {math.prod(shape)}; {step})"
        with self._braces(*["#pragma unroll"] * (not is_shared), loop):
            cell = f"(({type_} *)&{buffer.name})[i]"
            self._line(f"put({cell}, {value});" if buffer.storage else f"{cell} = {value};")
        if is_shared:
            self._line("__syncthreads();")


def _wrapped(line: str) -> str:
    """Breaks between conditions and operands, and never inside an index."""
    first, *pieces = re.split(r"(?<=&& )|(?<=, )|(?= \? | : )|(?<=[])] [-+*/=] )|(?<=\+= )", line)
    lines, slack = [first], line[: len(line) - len(line.lstrip())] + 2 * INDENT
    for piece in pieces:
        if len(lines[-1] + piece) > WIDTH or (piece.startswith(" ? ") and len(line) > WIDTH):
            lines.append(slack + piece.lstrip())
        else:
            lines[-1] += piece
    return "\n".join(map(str.rstrip, lines))
