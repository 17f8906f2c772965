"""A kernel's statements and expressions as LLVM IR. Each parallel loop becomes a task function."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from tinyconv.codegen.llvm.arithmetic import Arithmetic
from tinyconv.codegen.llvm.dots import emit_dot
from tinyconv.codegen.llvm.elementary import Elementary
from tinyconv.codegen.llvm.function import Function, literal, type_name
from tinyconv.codegen.llvm.integers import arithmetic_for, convert
from tinyconv.codegen.llvm.masks import Mask, tests_lanes
from tinyconv.codegen.llvm.tasks import is_cancellable, return_if_cancelled, run_tasks
from tinyconv.codegen.llvm.transposes import transpose
from tinyconv.ir.dtypes import FLOATS, ITEM_SIZE
from tinyconv.ir.expr import (
    TAIL_PADDING,
    Apply,
    Buffer,
    Const,
    Convert,
    Dot,
    Expr,
    IndirectLoad,
    Load,
    ReduceLanes,
    Select,
    Shuffle,
    loads,
)
from tinyconv.ir.index import Guard, Index
from tinyconv.ir.loops import (
    BAD_INDEX,
    Allocate,
    Body,
    For,
    If,
    Kernel,
    Let,
    Prefetch,
    Store,
    When,
    stores,
)
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS
from tinyconv.ir.sizes import is_dynamic

# Every kernel takes these after its buffers. `status` is where checked code reports.
CONTEXT = ("ptr %scratch", "ptr %pool", "ptr %status")
# With this on a branch, LLVM keeps its registers for the other side.
SELDOM = ', !prof !{!"branch_weights", i32 1, i32 2000}'


@dataclass
class Unit:
    """The functions and declarations of a whole LLVM module."""

    checked: bool
    functions: list[str] = field(default_factory=list)
    declarations: set[str] = field(default_factory=set)

    def set_bytes(self, function: Function, pointer: str, byte: int, size: int) -> None:
        self.declarations.add("declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
        count = function.size(size)
        function.do(
            f"call void @llvm.memset.p0.i64(ptr {pointer}, i8 {byte}, i64 {count}, i1 false)"
        )

    def poison(self, function: Function, pointer: str, buffer: Buffer) -> None:
        """In checked code, fill a buffer with NaN, which is all ones in every float."""
        if self.checked:
            self.set_bytes(function, pointer, -1, buffer.bytes)


def emit_kernel(unit: Unit, kernel: Kernel, number: int, linkage: str = "internal") -> None:
    """`number` is what checked code writes to the status word when it leaves a buffer."""
    pointers = {buffer.name: f"%{buffer.name}.arg" for buffer in kernel.parameters}
    sizes = {symbol.size: f"%size{place}" for place, symbol in enumerate(kernel.sizes)}
    emitter = _Emitter(unit, kernel, number, kernel.name, pointers, sizes.values())
    emitter.function.sizes.update(sizes)
    emitter.function.linkage = linkage
    emitter.finish(kernel.body)


class _Emitter:
    def __init__(
        self,
        unit: Unit,
        kernel: Kernel,
        number: int,
        name: str,
        pointers: dict[str, str],
        integers: Iterable[str] = (),
        in_worker: bool = False,
    ) -> None:
        self.unit, self.kernel, self.number, self.name = unit, kernel, number, name
        self.pointers, self.in_worker = pointers, in_worker
        parameters = [
            *(f"ptr noalias {pointer}" for pointer in pointers.values()),
            *(f"i64 {integer}" for integer in integers),
            *CONTEXT,
        ]
        self.function = Function(name, ", ".join(parameters))
        # A load repeats an earlier one only if its buffer has not been written since.
        self.epochs: dict[str, int] = {}
        self.clock = count(1)
        # Stores to registers wait for the end of the block, which halves the text of a sum.
        self.waiting: dict[str, dict[tuple[int, int], tuple[str, str, str]]] = {}
        self.mask: Mask | None = None

    def finish(self, body: Body) -> None:
        self.body(body)
        self.function.do("ret void")
        self.unit.functions.append(self.function.text())

    def flush(self, *buffers: str) -> None:
        """Emit the stores that wait: all, before control flow, or those to some buffers."""
        for name in buffers or list(self.waiting):
            for type_, value, place in self.waiting.pop(name, {}).values():
                self.function.do(f"store {type_} {value}, {place}")
                self.epochs[name] = next(self.clock)

    def register_cell(self, access: Load) -> tuple[int, int] | None:
        """Its offset and width, if those are known and no store that waits overlaps it in part."""
        if access.buffer.scope != "register":
            return None
        offset, waiting = self.function.integer(access.offset), self.waiting.get(access.buffer.name)
        is_alike = not waiting or next(iter(waiting))[1] == access.width
        if isinstance(offset, int) and offset % access.width == 0 and is_alike:
            return offset, access.width
        self.flush(access.buffer.name)
        return None

    def forget(self, body: Body) -> None:
        for store in stores(body):
            self.epochs[store.target.buffer.name] = next(self.clock)

    def body(self, body: Body) -> None:
        outer, sizes = dict(self.pointers), dict(self.function.sizes)
        for statement in body:
            match statement:
                case For():
                    self.loop(statement)
                case If(guard, then, otherwise):
                    self.branch(self.function.test(guard), then, otherwise)
                case When(flag, inner):
                    is_set = self.arithmetic(flag).holds("une", self.expr(flag), 0)
                    self.branch(is_set, inner, (), SELDOM)
                case Store(target, Apply("mul", factors), "add", ()) if target.dtype in FLOATS:
                    # As two instructions, LLVM can move them to different blocks, where none fuse.
                    operands = [self.expr(operand) for operand in (*factors, target)]
                    self.store(target, self.arithmetic(target).intrinsic("fmuladd", *operands))
                case Store(target, Shuffle((Load() as matrix,)) as turned, None, ()) if (
                    target.buffer.scope == "register" and turned.transposed_rows
                ):
                    self.transpose(target, matrix, turned.transposed_rows)
                case Store(target, Dot() as dot, "add", ()):
                    self.store(target, self.dot(dot, self.expr(target)))
                case Store(target, value, combine, ()):
                    result = self.expr(value)
                    if combine:
                        result = self.arithmetic(value).apply(combine, (self.expr(target), result))
                    self.store(target, result)
                case Store(target, value, combine, guard) if tests_lanes(guard, target):
                    with self.masked(mask := self.narrowed(guard, target)):
                        self.branch(mask.any(), (Store(target, value, combine),), ())
                case Store(target, value, combine, guard):
                    self.branch(self.function.test(guard), (Store(target, value, combine),), ())
                case Allocate():
                    self.allocate(statement)
                case Let(symbol, definition):
                    self.function.sizes[symbol.size] = self.function.integer(definition)
                case Prefetch(buffer, offset, to_write):
                    self.unit.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
                    # Of data, and for a read only as far as the second cache.
                    hint = f"ptr {self.element(buffer, offset)}, i32 {to_write:d}, i32 2, i32 1"
                    self.function.do(f"call void @llvm.prefetch.p0({hint})")
        for name, _ in self.pointers.items() - outer.items():
            self.waiting.pop(name, None)
        self.pointers, self.function.sizes = outer, sizes

    def transpose(self, target: Load, matrix: Load, height: int) -> None:
        def part(whole: Load, number: int, width: int) -> Load:
            return Load(
                whole.buffer, (*whole.indices[:-1], whole.indices[-1] + number * width), width
            )

        width, shuffle = matrix.width // height, self.arithmetic(matrix).shuffle
        rows = [self.expr(part(matrix, number, width)) for number in range(height)]
        for number, column in enumerate(transpose(rows, width, matrix.buffer.item_size, shuffle)):
            self.store(part(target, number, height), column)

    def loop(self, loop: For) -> None:
        counters = self.function.counters
        if loop.kind != "unrolled":
            self.flush()
        if loop.kind == "parallel" and not self.in_worker:
            self.parallel(loop)
            self.forget(loop.body)
            return
        if loop.kind == "unrolled":
            for step in range(loop.var.extent):
                counters[loop.var] = step
                self.body(loop.body)
        else:
            self.forget(loop.body)
            with self.function.counted(loop.var.name, loop.var.extent) as counters[loop.var]:
                if is_cancellable(loop):
                    return_if_cancelled(self.function, "%status")
                self.body(loop.body)
                self.flush()
        del counters[loop.var]

    def narrowed(self, guard: Guard, vector: Expr) -> Mask:
        return (self.mask or Mask(self.function, self.unit.declarations, vector.lanes)).where(guard)

    @contextmanager
    def masked(self, mask: Mask) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    def mask_for(self, access: Load) -> Mask | None:
        return self.mask if access.width > 1 and access.buffer.scope != "register" else None

    def branch(self, holds: bool | str, then: Body, otherwise: Body, odds: str = "") -> None:
        if isinstance(holds, bool):
            self.body(then if holds else otherwise)
            return
        self.flush()
        label = self.function.name("if")
        self.function.do(f"br i1 {holds}, label %{label}.then, label %{label}.else{odds}")
        for side, body in (("then", then), ("else", otherwise)):
            with self.function.branch(f"{label}.{side}", f"{label}.end"):
                self.body(body)
                self.flush()
        self.function.start_block(f"{label}.end")

    def parallel(self, loop: For) -> None:
        outer = self.function
        name = f"{self.name}.{outer.name('task')}"
        counters = {var: f"%{var.name}.arg" for var in outer.counters} | {loop.var: "%step"}
        pointers = {buffer: f"%{buffer}.arg" for buffer in self.pointers}
        sizes = {size: f"%size{place}" for place, size in enumerate(outer.sizes)}
        integers = [*sizes.values(), *counters.values()]
        inner = _Emitter(
            self.unit, self.kernel, self.number, f"{name}.body", pointers, integers, True
        )
        inner.function.sizes.update(sizes)
        inner.function.counters.update(counters)
        inner.finish(loop.body)
        task = run_tasks(outer, self.kernel, name, self.pointers.values(), loop.var.extent)
        self.unit.functions.append(task.text())

    def allocate(self, allocation: Allocate) -> None:
        buffer, function = allocation.buffer, self.function
        self.flush(buffer.name)
        if buffer.scope == "register":
            pointer = function.alloca(f"[{buffer.size} x {type_name(buffer.dtype)}]", buffer.name)
        else:
            offset = function.size(allocation.offset or 0)
            pointer = function.value(f"getelementptr inbounds i8, ptr %scratch, i64 {offset}")
        self.pointers[buffer.name] = pointer
        self.epochs[buffer.name] = next(self.clock)
        if allocation.fill is None:
            self.unit.poison(function, pointer, buffer)
        elif buffer.scope == "register":
            # Row by row, as they will be used, so that LLVM keeps each in one register.
            width = buffer.shape[-1] if buffer.shape else 1
            row = (
                f"{type_name(buffer.dtype, width)} {literal(allocation.fill, buffer.dtype, width)}"
            )
            for start in range(0, buffer.size, width):
                cell = function.value(
                    f"getelementptr inbounds {type_name(buffer.dtype)}, ptr {pointer}, i64 {start}"
                )
                function.do(f"store {row}, ptr {cell}, align {ITEM_SIZE[buffer.dtype]}")
        elif allocation.fill == 0:
            self.unit.set_bytes(function, pointer, 0, buffer.bytes)
        else:
            scalar = type_name(buffer.dtype)
            with function.counted("fill", buffer.size) as step:
                cell = function.value(f"getelementptr inbounds {scalar}, ptr {pointer}, i64 {step}")
                function.do(f"store {scalar} {literal(allocation.fill, buffer.dtype)}, ptr {cell}")

    def element(self, buffer: Buffer, offset: Index) -> str:
        pointer, function = self.pointers[buffer.name], self.function
        products, constant = function.terms(offset)
        if self.kernel.sizes:
            products = function.gathered(products)
        # A partial sum may lie outside the buffer, so these steps cannot claim `inbounds`.
        scalar = type_name(buffer.dtype)
        for step in [*products, constant] if constant else products:
            pointer = function.value(f"getelementptr {scalar}, ptr {pointer}, i64 {step}")
        return pointer

    def address(self, access: Load, is_read: bool = False) -> str:
        pointer, function = self.element(access.buffer, access.offset), self.function
        if not self.unit.checked:
            return pointer
        offset, last = function.integer(access.offset), access.buffer.size - access.width
        if (
            is_read
            and self.kernel.sizes
            and (access.buffer.tail_padded or access.buffer.scope == "scratch")
        ):
            last += TAIL_PADDING // access.buffer.item_size
        if mask := self.mask_for(access):
            outside = mask.leaves(access, last + access.width - 1)
            offset, last = function.value(f"zext i1 {outside} to i64"), 0
        if isinstance(offset, str) or is_dynamic(last) or not 0 <= offset <= last:
            limits = f"i64 {offset}, i64 {function.size(last)}"
            report = f"ptr %status, i64 {self.number}"
            return function.value(f"call ptr @check(ptr {pointer}, {limits}, {report})")
        return pointer

    def store(self, target: Load, value: str) -> None:
        pointer = self.address(target)
        place = f"ptr {pointer}, align {ITEM_SIZE[target.dtype]}"
        if cell := self.register_cell(target):
            waiting = self.waiting.setdefault(target.buffer.name, {})
            waiting[cell] = type_name(*target.type), value, place
            return
        if mask := self.mask_for(target):
            mask.store(target, pointer, value)
        else:
            self.function.do(f"store {type_name(*target.type)} {value}, {place}")
        self.epochs[target.buffer.name] = next(self.clock)

    def arithmetic(self, expr: Expr) -> Arithmetic:
        return arithmetic_for(self.function, *expr.type, self.unit.declarations)

    def elementary(self, expr: Expr) -> Elementary:
        return Elementary(self.function, *expr.type, self.unit.declarations)

    def operand(self, expr: Expr) -> str | float:
        """A value, or a number if every lane is that constant."""
        match expr:
            case Const(value) | Shuffle((Const(value),)):
                return value
        return self.expr(expr)

    def expr(self, expr: Expr) -> str:
        function, type_ = self.function, type_name(*expr.type)
        match expr:
            case Load(buffer):
                if (cell := self.register_cell(expr)) in (
                    waiting := self.waiting.get(buffer.name, {})
                ):
                    return waiting[cell][1]
                pointer, epoch = self.address(expr, is_read=True), self.epochs.get(buffer.name)
                if mask := self.mask_for(expr):
                    return mask.load(expr, pointer, epoch)
                place = f"ptr {pointer}, align {buffer.item_size}"
                return function.value(f"load {type_}, {place}", epoch)
            case Apply(
                "add", (Apply("exp" | "erf" as name, (x,)), Const(1) | Shuffle((Const(1),)))
            ) if expr.dtype == "float32":
                return self.elementary(expr).one_plus(name, self.expr(x))
            case Apply("expm1", (Apply("min", (x, Const(0) | Shuffle((Const(0),)))),)):
                return self.elementary(expr).expm1_up_to_zero(self.expr(x))
            case Apply("add", (addend, Apply("mul", (x, Shuffle((Const(),)) as factor)))) if (
                expr.dtype in FLOATS
            ):
                # LLVM would keep apart a product that has two uses, as in Winograd's maps.
                operands = map(self.operand, (x, factor, addend))
                return self.arithmetic(expr).intrinsic("fmuladd", *operands)
            case Apply(name, arguments) if SCALAR_FUNCTIONS[name].expansion:
                return self.expanded(name, list(map(self.operand, arguments)), expr)
            case Apply(name, arguments):
                return self.arithmetic(arguments[-1]).apply(
                    name, list(map(self.operand, arguments))
                )
            case Const(value) | Shuffle((Const(value),)):
                return literal(value, *expr.type)
            case Shuffle(sources, picks):
                return self.arithmetic(expr).shuffle(
                    [(self.expr(s), s.lanes) for s in sources], picks
                )
            case Select(guard) if tests_lanes(guard, expr):
                return self.blend(expr)
            case Select():
                return self.select(expr)
            case Convert(Index() as source, dtype):
                whole = self.arithmetic(Const(0, "int64"))
                return convert(whole, str(function.integer(source)), dtype)
            case Convert(Expr() as source, dtype):
                return convert(self.arithmetic(source), self.expr(source), dtype)
            case IndirectLoad():
                self.flush()
                return self.gather(expr)
            case Dot():
                return self.dot(expr, literal(0, *expr.type))
            case ReduceLanes(combine, source):
                return self.arithmetic(expr).reduce_lanes(combine, self.expr(source), source.lanes)
        raise TypeError(expr)

    def expanded(self, name: str, operands: list[str | float], call: Expr) -> str:
        """Emits a function through the expansion in its row, with the type and lanes of `call`."""
        expansion = SCALAR_FUNCTIONS[name].expansion
        assert expansion
        # The expansion is built on scalars that stand for the operands.
        parameters = [Buffer(f"operand{n}", (), call.dtype)[()] for n in range(len(operands))]
        emitted: dict[Expr, str | float] = dict(zip(parameters, operands, strict=True))

        def emit(part: Expr) -> str | float:
            if isinstance(part, Const):
                return part.value
            if part not in emitted:
                assert isinstance(part, Apply), "an expansion holds only calls and constants"
                values = list(map(emit, part.arguments))
                if SCALAR_FUNCTIONS[part.function].expansion:
                    emitted[part] = self.expanded(part.function, values, call)
                else:
                    type_ = part.arguments[-1].dtype, call.lanes
                    arithmetic = arithmetic_for(self.function, *type_, self.unit.declarations)
                    emitted[part] = arithmetic.apply(part.function, values)
            return emitted[part]

        return self.arithmetic(call).spell(emit(expansion(*parameters)))

    def gather(self, gather: IndirectLoad) -> str:
        function, whole = self.function, self.arithmetic(Const(0, "int64"))
        pointer, scalar = (
            self.address(replace(gather.origin, width=gather.width), True),
            type_name(gather.dtype),
        )
        for position, size, stride in gather.steps:
            at = self.expr(position)
            is_inside = function.value(f"icmp ult i64 {at}, {function.size(size)}")
            if gather.checked:
                with function.only_if(function.value(f"xor i1 {is_inside}, true")):
                    function.do(f"store atomic i64 {BAD_INDEX}, ptr %status monotonic, align 8")
            step = whole.binary("mul", whole.select(is_inside, at, 0), str(function.size(stride)))
            pointer = function.value(f"getelementptr {scalar}, ptr {pointer}, i64 {step}")
        place = f"ptr {pointer}, align {gather.buffer.item_size}"
        return function.value(f"load {type_name(*gather.type)}, {place}")

    def dot(self, dot: Dot, sums: str) -> str:
        return emit_dot(self.arithmetic(dot), dot, sums, self.expr)

    def blend(self, select: Select) -> str:
        """A side that reads single cells must not run unless a lane takes it."""
        self.flush()
        chosen, type_, sides = self.narrowed(select.guard, select), type_name(*select.type), []
        others = self.narrowed((), select).without(chosen)
        for mask, side in zip((chosen, others), select.children, strict=True):
            with self.masked(mask):
                emit, is_safe = partial(self.expr, side), all(x.width > 1 for x in loads(side))
                sides.append(emit() if is_safe else mask.if_any(type_, emit))
        return chosen.blend(type_, *sides)

    def select(self, select: Select) -> str:
        function = self.function
        holds = function.test(select.guard)
        if isinstance(holds, bool):
            return self.expr(select.then if holds else select.otherwise)
        self.flush()
        then, otherwise = (partial(self.expr, side) for side in select.children)
        return function.choose(holds, type_name(*select.type), then, otherwise)
