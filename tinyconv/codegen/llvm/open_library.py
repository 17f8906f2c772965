"""The functions for C of a program with open sizes, and of a stream.

Their context ends in a record: the workers; the arena and its bytes; and for a stream, the steps so
far, the sizes of the latest push, and the queues.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tinyconv.codegen.llvm.function import Function
from tinyconv.codegen.llvm.plan import MISFIT, PLAN, TOO_LARGE
from tinyconv.codegen.llvm.queues import QUEUE_BYTES, RELEASE, RESERVE
from tinyconv.ir.expr import CACHE_LINE
from tinyconv.ir.index import ceil_div
from tinyconv.ir.loops import BAD_INDEX, Module
from tinyconv.ir.sizes import Symbol

Steps = Symbol | Literal[1] | None
"""For a stream, how far a push moves it."""

WORKERS, ARENA, ARENA_BYTES, PAST, LATEST = range(5)  # the words of the record

GROW = """\
define internal i1 @grow(ptr %arena.cell, ptr %size.cell, i64 %needed) {{
entry:
  %size = load i64, ptr %size.cell
  %fits = icmp sle i64 %needed, %size
  br i1 %fits, label %done, label %allocate
allocate:
  %old = load ptr, ptr %arena.cell
  call void @free(ptr %old)
  %more = add i64 %needed, {line}
  %wanted = and i64 %more, -{line}
  %new = call ptr @aligned_alloc(i64 {line}, i64 %wanted)
  %made = icmp ne ptr %new, null
  %kept = select i1 %made, i64 %wanted, i64 0
  store ptr %new, ptr %arena.cell
  store i64 %kept, ptr %size.cell
  ret i1 %made
done:
  ret i1 true
}}
"""

HEADER = """\
/* What the next two functions give, unless it is 0. They have then changed nothing. */
#define {macro}_MISFIT ({misfit}) /* the network does not take these sizes */
#define {macro}_TOO_LARGE ({too_large}) /* memory has run out */

/* Writes the shape that each output has for these sizes: RANK numbers. */
int {name}_shapes(const {name}_context *context{sizes}{shapes});

/* An output must not overlap any other array. The context's memory grows as it must. */
int {name}_{run}({name}_context *context{sizes}{parameters});
"""

STREAM_HEADER = """\
/* A context is one stream. A push takes a chunk, and gives all the output that later input can no
 * longer change. With `last`, the chunk ends the signal, and may be empty; the push gives the rest,
 * and the next starts a new signal. Sizes other than the chunk's length must stay as they began. */

/* Drops the signal so far. */
void {name}_reset({name}_context *context);

"""


class Parts(NamedTuple):
    """What differs from one kind of library to another."""

    run: str
    start: str  # instructions of `create`
    stop: str  # and of `destroy`
    context_bytes: int
    worker_bytes: int = 0


def _given(module: Module, steps: Steps) -> tuple[Symbol, ...]:
    return module.shape_constraints.sizes[:-2] if steps else module.shape_constraints.sizes


class _Entry(Function):
    """A function of a context and sizes, which starts by working out the table."""

    def __init__(self, symbol: str, rest: str, module: Module, record: int, steps: Steps) -> None:
        self.given = [f"%size{n}" for n in range(len(_given(module, steps)))]
        sizes = "".join(f", i64 {size}" for size in self.given) + ", i32 %last" * bool(steps)
        super().__init__(symbol, f"ptr %context{sizes}{rest}", "", "i32")
        self.record, self.table = record, module.measures
        self.allocas.append(f"  %table = alloca [{len(module.measures)} x i64]")
        first = list(self.given)
        if steps:
            self.past, self.ends = self.word(PAST), self.value("icmp ne i32 %last, 0")
            first += [self.past, self.value(f"zext i1 {self.ends} to i64")]
        for place, size in enumerate(first):
            self.do(
                f"store i64 {size}, ptr {self.value(f'getelementptr i64, ptr %table, i64 {place}')}"
            )
        self.needed = self.value(f"call i64 @{PLAN}(ptr %table, i64 {self.word(WORKERS)})")
        code = self.value(f"trunc i64 {self.needed} to i32")
        self.return_unless(self.value(f"icmp sge i64 {self.needed}, 0"), code)
        for place, own in enumerate(_given(module, steps) if isinstance(steps, Symbol) else ()):
            if own != steps:
                same = self.value(f"icmp eq i64 {self.given[place]}, {self.word(LATEST + place)}")
                begins = self.value(f"icmp eq i64 {self.past}, 0")
                self.return_unless(self.value(f"or i1 {same}, {begins}"), MISFIT)

    def cell(self, word: int) -> str:
        return self.value(f"getelementptr i8, ptr %context, i64 {self.record + 8 * word}")

    def word(self, word: int) -> str:
        return self.value(f"load i64, ptr {self.cell(word)}")

    def return_unless(self, holds: str, code: int | str) -> None:
        label = self.name("check")
        self.do(f"br i1 {holds}, label %{label}.on, label %{label}.failed")
        self.start_block(f"{label}.failed")
        self.do(f"ret i32 {code}")
        self.start_block(f"{label}.on")

    def finish(self) -> str:
        self.do("ret i32 0")
        return self.text()


def _shapes(module: Module, name: str, outputs: int, record: int, steps: Steps) -> str:
    rest = "".join(f", ptr %shape{n}" for n in range(outputs))
    entry = _Entry(f"{name}_shapes", rest, module, record, steps)
    for number, slot in enumerate(module.arguments[len(module.arguments) - outputs :]):
        for axis, size in enumerate(slot.buffer.shape):
            cell = entry.value(f"getelementptr i64, ptr %shape{number}, i64 {axis}")
            entry.do(f"store i64 {entry.size(size)}, ptr {cell}")
    return entry.finish()


def emit_parts(module: Module, outputs: int, steps: Steps, shared: Mapping[str, Any]) -> Parts:
    name, record, given = shared["name"], shared["pool_bytes"], _given(module, steps)
    queues = LATEST + len(given)
    run = _Entry(
        f"{name}_{'push' if steps else 'run'}", shared["parameters"], module, record, steps
    )
    run.allocas.append(f"  %arguments = alloca [{shared['count']} x ptr]")
    run.lines.append(shared["stores"])
    extras = [run.cell(queues)] * bool(module.queues) + ["%table"]
    for place, pointer in enumerate(extras, len(module.arguments)):
        cell = run.value(f"getelementptr ptr, ptr %arguments, i64 {place}")
        run.do(f"store ptr {pointer}, ptr {cell}")
    cells = f"ptr {run.cell(ARENA)}, ptr {run.cell(ARENA_BYTES)}"
    run.return_unless(run.value(f"call i1 @grow({cells}, i64 {run.needed})"), TOO_LARGE)
    if module.queues:
        reserved = run.value(f"call i64 @{RESERVE}(ptr {run.cell(queues)}, ptr %table)")
        run.return_unless(run.value(f"icmp ne i64 {reserved}, 0"), TOO_LARGE)
    arena = run.value(f"load ptr, ptr {run.cell(ARENA)}")
    pointers = f"ptr %arguments, ptr @weights, ptr {arena}, ptr %context, ptr {shared['status']}"
    run.lines.append(shared["start"])
    run.do(f"call void @{shared['entry']}({pointers})")
    if module.checks_indices:
        run.return_unless(
            run.value(f"icmp eq i64 {run.value('load i64, ptr %status')}, 0"), BAD_INDEX
        )
    texts = [GROW.format(line=CACHE_LINE), _shapes(module, name, outputs, record, steps)]
    if steps:
        step = run.given[given.index(steps)] if isinstance(steps, Symbol) else steps
        past = run.value(
            f"select i1 {run.ends}, i64 0, i64 {run.value(f'add i64 {run.past}, {step}')}"
        )
        for word, value in enumerate([past, *run.given], PAST):
            run.do(f"store i64 {value}, ptr {run.cell(word)}")
        reset = Function(f"{name}_reset", "ptr %context", "")
        cell = reset.value(f"getelementptr i8, ptr %context, i64 {record + 8 * PAST}")
        reset.lines += [f"  store i64 0, ptr {cell}", "  ret void"]
        texts.append(reset.text())

    def at(label: str, word: int) -> str:
        return f"  %{label} = getelementptr i8, ptr %context, i64 {record + 8 * word}\n"

    start = at("workers.cell", WORKERS) + "  store i64 %workers, ptr %workers.cell\n"
    stop = (
        at("arena.cell", ARENA)
        + "  %arena = load ptr, ptr %arena.cell\n  call void @free(ptr %arena)\n"
    )
    stop += (at("queues", queues) + f"  call void @{RELEASE}(ptr %queues)\n") * bool(module.queues)
    size = ceil_div(8 * queues + QUEUE_BYTES * len(module.queues), CACHE_LINE) * CACHE_LINE
    return Parts("\n".join([*texts, run.finish()]), start, stop, size)


def emit_header(module: Module, name: str, outputs: int, parameters: str, steps: Steps) -> str:
    def declared(place: int, symbol: Symbol) -> str:
        is_plain = symbol.name.isascii() and symbol.name.isidentifier()
        return f", int64_t size_{symbol.name if is_plain else place}"

    sizes = "".join(declared(*pair) for pair in enumerate(_given(module, steps)))
    return (STREAM_HEADER * bool(steps) + HEADER).format(
        name=name,
        macro=name.upper(),
        misfit=MISFIT,
        too_large=TOO_LARGE,
        run="push" if steps else "run",
        sizes=sizes + ", int last" * bool(steps),
        shapes="".join(f", int64_t *output{n}_shape" for n in range(outputs)),
        parameters=parameters,
    )
