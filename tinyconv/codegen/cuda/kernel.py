"""Writes a loop over blocks as a `__global__` function.

Loops over blocks and threads vanish, since each thread runs just its own step of them:

    for row in block(8):                const int row = blockIdx.x;
        for h in thread(4):             {
            for w in thread(32):   ->     const int h = threadIdx.x / 32, w = threadIdx.x % 32;
                y[row, h, w] = ...        y[128 * row + 32 * h + w] = ...;
                                        }
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tinyconv.codegen.cuda.expressions import Expressions
from tinyconv.codegen.cuda.grid import block_threads, nest_of_one_kind, thread_count
from tinyconv.codegen.cuda.indices import BracedBlock
from tinyconv.codegen.cuda.instructions import LANE, async_copy, matrix_nest
from tinyconv.codegen.cuda.spelling import counter_name, element_type, literal
from tinyconv.errors import CompilerError
from tinyconv.ir.expr import Apply, Buffer, Expr, Load, Select, gathers, loads
from tinyconv.ir.index import Var
from tinyconv.ir.loops import (
    Allocate,
    Await,
    Barrier,
    Body,
    For,
    If,
    Kernel,
    Let,
    Read,
    Statement,
    Store,
    When,
    While,
    accesses,
    stores,
    walk,
)
from tinyconv.ir.module import BAD_INDEX
from tinyconv.ir.sizes import Symbol, smaller
from tinyconv.ir.tables import Listed
from tinyconv.ir.target import WARP

INDENT = "  "
WIDTH = 100

# A long line may break at these places, which lie between conditions and between operands.
_BREAK = re.compile(
    r"""
      (?<=&&[ ]) | (?<=,[ ]) | (?<=\+=[ ])
    | (?=[ ][?:][ ])               # before each side of a choice
    | (?<=[])][ ][-+*/=][ ])       # after an operator that follows a closing bracket
    """,
    re.VERBOSE,
)


class FunctionWriter(Expressions):
    """Writes one function. Make a new writer for each."""

    def __init__(
        self, tables: dict[Listed, str], kernel_number: int | None, checks_indices: bool = False
    ) -> None:
        """`checks_indices` says that the module may report an index from the data as bad."""
        super().__init__(tables, kernel_number)
        self.has_status = checks_indices or kernel_number is not None
        self.buffer_names: set[str] = set()
        self.targets: dict[str, Load] = {}  # one store's target, for each buffer that is written
        self.thread_vars: set[Var] = set()  # the counters of all loops over threads or warps
        self.second_factors: set[str] = set()  # the buffers on the right of a summed product
        self.threads = 0  # in each block

    def function(self, name: str, kernel: Kernel, weights: set[Buffer], blocks: For) -> str:
        """Returns the function for `blocks`, which is one of the kernel's outermost loops.

        `weights` are the parameters that no kernel writes. Up to its first use of any other, the
        function may overlap the one before it: this is CUDA's programmatic dependent launch.
        """
        self._survey(kernel, blocks)
        body = self._bind(blocks, "blockIdx.x")
        changing = {buffer.name for buffer in kernel.parameters if buffer not in weights}
        wait_at = next((n for n, s in enumerate(body) if self._must_wait(s, changing)), 0)
        self._body(body[:wait_at])
        self._line("griddepcontrol_wait();")
        self._body(body[wait_at:-1])
        self._line("griddepcontrol_launch_dependents();")
        self._body(body[-1:])

        lines = [
            f'extern "C" __global__ void __launch_bounds__({self._launch_bounds(blocks)}) {name}(',
            f"{INDENT * 2}{', '.join(self._parameters(kernel))}) {{",
            *(INDENT + line for line in self.scopes[0].lines),
        ]
        return "\n".join([*map(_wrapped, lines), "}"])

    def _survey(self, kernel: Kernel, blocks: For) -> None:
        """Collects what must be known of the whole function before any of it is written."""
        self.symbols = {symbol: f"size{n}" for n, symbol in enumerate(kernel.sizes)}
        self.threads = block_threads(blocks)
        self.buffer_names = {buffer.name for buffer in kernel.parameters}
        for statement in walk((blocks,)):
            match statement:
                case Allocate(buffer):
                    self.buffer_names.add(buffer.name)
                case For(var, _, kind):
                    self.program_names.add(counter_name(var))
                    if kind in ("warp", "thread"):
                        self.thread_vars.add(var)
                case Store(target, value, combine):
                    self.targets[target.buffer.name] = target
                    if combine:
                        self.second_factors.update(load.buffer.name for load in loads(value)[1:])
        self.program_names |= self.buffer_names

    def _launch_bounds(self, blocks: For) -> str:
        """Returns the threads of a block, and for a matrix product asks for only one block an SM.

        Left alone, the assembler would spill a product's registers to fit one more block.
        """
        is_product = any(access.buffer.swizzled for access in accesses(blocks.body))
        return f"{self.threads}, 1" if is_product else str(self.threads)

    def _parameters(self, kernel: Kernel) -> Iterator[str]:
        """Declares the buffers, any status word, and the dynamic sizes."""
        # No pointer is `__restrict__`. One on a result tells the compiler that the operands are
        # constant and that the wait cannot touch the result, so either might move before the wait.
        for buffer in kernel.parameters:
            pointer = f"{element_type(buffer)} *{buffer.name}"
            yield pointer if buffer.name in self.targets else f"const {pointer}"
        if self.has_status:
            yield "int *status"
        for size in self.symbols.values():
            yield f"int {size}"

    def _must_wait(self, statement: Statement, changing: set[str]) -> bool:
        """Tells whether a statement may touch memory that an earlier kernel reads or writes."""
        if self.kernel_number is not None:  # Any access may write the status word.
            return True
        gathered = [gather for store in stores((statement,)) for gather in gathers(store.value)]
        touched = [*accesses((statement,)), *(gather.origin for gather in gathered)]
        reads = (step for step in walk((statement,)) if isinstance(step, Read))
        reports = any(read.checked for read in reads) or any(x.checked for x in gathered)
        return reports or any(access.buffer.name in changing for access in touched)

    def _line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    @contextmanager
    def _braces(
        self, head: str, pragma: str = "", variables: dict[Var, str] | None = None
    ) -> Iterator[None]:
        """Puts what is written inside into `head { ... }`, where `head` declares `variables`.

        The block joins its parent only at its end, so after any integers that it has hoisted.
        """
        self.scopes.append(BracedBlock(variables or {}))
        yield
        inner = [INDENT + line for line in self.scopes.pop().lines]
        if pragma:
            self._line(f"#pragma {pragma}")
        self.scopes[-1].lines += [f"{head} {{".lstrip(), *inner, "}"]

    def _body(self, body: Body) -> None:
        for statement in body:
            match statement:
                case For(kind="thread" | "warp"):
                    self._thread_nest(statement)
                case For(step, (Store() as store,), "async"):
                    self._line(async_copy(self, step, store))
                case For(kind="matrix"):
                    loops, _ = nest_of_one_kind(statement)
                    (store,) = stores((statement,))
                    self.scopes[-1].lines += matrix_nest(self, loops, store, self.second_factors)
                case For():
                    self._loop(statement)
                case If(guard, then, otherwise):
                    with self._braces(f"if ({self.guard(guard)})"):
                        self._body(then)
                    if otherwise:
                        with self._braces("else"):
                            self._body(otherwise)
                case When(condition, inner):
                    with self._braces(f"if ({self.value(condition)})"):
                        self._body(inner)
                case While(condition, inner):
                    with self._braces(f"while ({self.value(condition)})"):
                        self._body(inner)
                case Let(symbol, definition):
                    self._set_size(symbol, self.index(definition))
                case Read():
                    self._read_size(statement)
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

    def _set_size(self, symbol: Symbol, value: str) -> None:
        name = self.own_symbols[symbol] = self.new_name("s")
        self._line(f"const long long {name} = {value};")

    def _read_size(self, read: Read) -> None:
        """Sets a size from a value. Where that is tested, one out of range ends the thread."""
        symbol = read.symbol
        self._set_size(symbol, self.value(read.value))
        code = BAD_INDEX if read.checked else self.kernel_number
        if code is not None:
            name, most = self.own_symbols[symbol], self.size(smaller(*symbol.limits))
            with self._braces(f"if ({name} < {symbol.least} || {name} > {most})"):
                self._line(f"*status = {code};")
                self._line("return;")

    def _thread_nest(self, loop: For) -> None:
        """Writes a nest of thread or warp loops. Any threads beyond its steps skip it."""
        self.enclosing_threads, _ = nest_of_one_kind(loop)
        active = thread_count(loop)
        with self._braces(f"if (threadIdx.x < {active})" if active < self.threads else ""):
            if loop.kind == "warp":
                name = self.scopes[-1].variables[LANE] = self._free_name(LANE)
                self._line(f"const int {name} = threadIdx.x % {WARP};")
            self._body(self._bind(loop, "threadIdx.x", WARP if loop.kind == "warp" else 1))

    def _free_name(self, var: Var) -> str:
        """Names a counter so that it hides no buffer and no counter of an enclosing loop."""
        name = counter_name(var)
        while name in self.buffer_names or any(name in s.variables.values() for s in self.scopes):
            name += "_"
        return name

    def _bind(self, loop: For, position: str, unit: int = 1) -> Body:
        """Declares a nest's counters as the digits of `position / unit`, and returns its body."""
        variables, body = nest_of_one_kind(loop)
        variables = [var for var in variables if var.extent != 1]
        definitions = []
        for depth, var in enumerate(variables):
            stride = math.prod(inner.extent for inner in variables[depth + 1 :]) * unit
            name = self.scopes[-1].variables[var] = self._free_name(var)
            digit = f"{position} / {self.size(stride)}" if stride != 1 else position
            if depth:  # The outermost digit is in range as it is.
                digit += f" % {self.size(var.extent)}"
            definitions.append(f"{name} = {digit}")
        if definitions:
            self._line(f"const int {', '.join(definitions)};")
        return body

    def _loop(self, loop: For) -> None:
        """Writes a loop of which each thread runs every step."""
        name = self._free_name(loop.var)
        type_ = "long long" if self.needs_64_bits(loop.var.extent) else "int"
        head = f"for ({type_} {name} = 0; {name} < {self.size(loop.var.extent)}; ++{name})"
        pragma = ""
        if loop.kind == "unrolled":
            pragma = "unroll"
            self.unrolled.add(loop.var)
        elif any(isinstance(statement, Barrier) for statement in loop.body):
            pragma = "unroll 1"  # Its body is large already.
        with self._braces(head, pragma, {loop.var: name}):
            self._body(loop.body)

    def _store(self, store: Store) -> None:
        """Writes a store that has no guard, after a temporary for each value that it repeats."""
        if not store.target.is_aligned:
            raise CompilerError(f"a vector store to {store.target.buffer.name} is not aligned")
        for part in _repeated(store.value):
            text = self.value(part)
            name = self.named_values[part] = self.new_name("v")
            self._line(f"const auto {name} = {text};")
        target = self.access(store.target)
        value = self.value(store.value)
        if store.target.buffer.storage:
            self._line(f"put({target}, {value});")
        elif store.combine == "max":
            self._line(f"{target} = maximum({target}, {value});")
        elif store.combine == "mul":
            self._line(f"{target} = {self.value(store.target * store.value)};")
        elif store.combine == "add":
            self._line(f"{target} += {value};")
        else:
            self._line(f"{target} = {value};")
        self.named_values.clear()

    def _allocate(self, allocation: Allocate) -> None:
        """Declares a local array, or a view of shared memory, and gives it its first values."""
        buffer, fill = allocation.buffer, allocation.fill
        if buffer.scope == "scratch" or (buffer.scope == "shared" and fill is not None):
            raise CompilerError(f"a GPU has no place for {buffer.name} as it is declared")
        type_ = element_type(buffer)
        if buffer.scope == "fragment":
            type_ = f"operand<{type_}>" if buffer.storage else "sums"
        axes = self.axes[buffer.name] = self._axes_in_c(buffer)
        shape = [buffer.shape[axis] for axis in axes]
        bounds = "".join(f"[{size}]" for size in shape)
        if buffer.scope == "shared":
            address = f"shared_memory() + {allocation.offset}"
            self._line(f"auto &{buffer.name} = *({type_} (*){bounds})({address});")
        else:
            initializer = " = {}" if fill == 0 else ""
            self._line(f"__align__(16) {type_} {buffer.name}{bounds}{initializer};")
        if fill is None and self.kernel_number is not None:
            fill = math.nan  # In checked code, reading what was never written spoils the result.
        if fill is not None and fill != 0 and buffer.scope != "fragment":
            self._fill(buffer, math.prod(shape), fill)

    def _axes_in_c(self, buffer: Buffer) -> list[int]:
        """Returns the axes of a buffer that its C array has.

        Those of size 1 go. So do those that count threads, where each thread declares its own
        array, and a fragment's last two, which lie inside one `operand` or `sums`.
        """
        shape = buffer.shape[:-2] if buffer.scope == "fragment" else buffer.shape
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        if buffer.scope in ("private", "fragment") and buffer.name in self.targets:
            indices = self.targets[buffer.name].indices
            return [axis for axis in axes if indices[axis].variable not in self.thread_vars]
        return axes

    def _fill(self, buffer: Buffer, count: int, fill: float) -> None:
        """Sets the `count` elements of an array. In shared memory, each thread sets some."""
        element = f"(({element_type(buffer)} *)&{buffer.name})[i]"
        value = literal(fill, buffer.dtype)
        assignment = f"put({element}, {value});" if buffer.storage else f"{element} = {value};"
        if buffer.scope == "shared":
            self._line("__syncthreads();")  # Another buffer may have had its place.
            with self._braces(f"for (int i = threadIdx.x; i < {count}; i += {self.threads})"):
                self._line(assignment)
            self._line("__syncthreads();")
        else:
            with self._braces(f"for (int i = 0; i < {count}; ++i)", "unroll"):
                self._line(assignment)


def _repeated(value: Expr) -> list[Expr]:
    """Lists the parts that a value computes more than once, inner ones first.

    It does not look inside a `Select`, whose sides may be safe only under its guard.
    """
    seen: Counter[Expr] = Counter()

    def visit(expr: Expr) -> None:
        if expr not in seen and not isinstance(expr, Select):
            for child in expr.children:
                visit(child)
        seen[expr] += 1

    visit(value)
    return [expr for expr, times in seen.items() if times > 1 and isinstance(expr, Apply | Select)]


def _wrapped(line: str) -> str:
    """Breaks a line that is too long, and indents its later parts."""
    if len(line) <= WIDTH:
        return line
    first, *pieces = _BREAK.split(line)
    indent = line[: len(line) - len(line.lstrip())] + 2 * INDENT
    lines = [first]
    for piece in pieces:
        if len(lines[-1] + piece) > WIDTH or piece.startswith(" ? "):
            lines.append(indent + piece.lstrip())
        else:
            lines[-1] += piece
    return "\n".join(map(str.rstrip, lines))
