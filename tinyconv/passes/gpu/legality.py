"""Checks that a written schedule's kernel means on a GPU what it means when run serially.

The planner's templates keep these rules by construction:

- Each store runs in one nest of threads or warps, inside one nest of blocks.
- Registers are declared inside that nest. Shared and private buffers are declared outside it,
  where `insert_barriers` can order their uses.
- A thread or a warp touches only its own part of a private or fragment buffer.
- An asynchronous copy and a tensor core's nest have the very shape of their instructions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import takewhile

from tinyconv.errors import ScheduleError
from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import Apply, Buffer, Load, rounds
from tinyconv.ir.index import Var, index
from tinyconv.ir.loops import Allocate, Body, For, If, Kernel, Let, Store, When, accesses, stores
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.target import (
    ACCESS_BYTES,
    BANKS_BYTES,
    MATRIX_ROW_BYTES,
    MATRIX_ROWS,
    MOST_BLOCK_THREADS,
    WARP,
    Gpu,
)
from tinyconv.passes.gpu.barriers import shared_places
from tinyconv.passes.gpu.cost import RESERVED_BYTES
from tinyconv.passes.gpu.products import leaves
from tinyconv.passes.gpu.wide_accesses import is_one_access
from tinyconv.passes.loop.tree import drop_single_steps, is_tested, perfect_nest

MOST_ELEMENTS_OF_A_THREAD = 1024  # in one buffer; more would live in slow local memory
SHORTEST_COPY_BYTES = 4


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ScheduleError(problem)


def can_be_vector(loop: For) -> bool:
    """Says whether a GPU has vectors for a loop. Any other is unrolled."""
    written = [s.target for s in stores(loop.body) if s.target.buffer.scope == "argument"]
    limited = [*written, *(x for x in accesses(loop.body) if x.buffer.scope == "shared")]
    fits = all(loop.extent * access.buffer.item_size <= ACCESS_BYTES for access in limited)
    return loop.extent in (1, 2, 4, 8) and fits and not loop.reduction


def _same_kind(loop: For) -> list[For]:
    """Returns the directly nested loops of one kind that start at `loop`."""
    return list(takewhile(lambda inner: inner.kind == loop.kind, perfect_nest((loop,))[0]))


def _check_declaration(allocation: Allocate, in_threads: bool) -> None:
    buffer = allocation.buffer
    name, scope = buffer.name, buffer.scope
    _require(scope != "scratch", f"{name} needs a place in registers or in shared memory")
    _require(not is_dynamic(*buffer.shape), f"{name} needs a fixed size")
    if scope == "register":
        _require(in_threads, f"the registers of {name} must be declared inside the threads' loops")
        _require(
            buffer.size <= MOST_ELEMENTS_OF_A_THREAD,
            f"a thread would hold {buffer.size:,} elements of {name}, and the most is "
            f"{MOST_ELEMENTS_OF_A_THREAD:,}; move some of their loops further out",
        )
    elif scope != "fragment":
        _require(not in_threads, f"{name} is {scope}, so it must be declared outside the threads")
    if scope == "shared":
        _require(allocation.fill is None, f"sum {name} in registers first, with cache_write")
        _require(buffer.shape, f"{name} has no axes, so it belongs in a register")
    _require(scope in ("shared", "fragment") or not buffer.storage, f"{name} cannot be narrow")
    if buffer.swizzled:
        row = buffer.shape[-1] * buffer.item_size
        fits = row.bit_count() == 1 or row % BANKS_BYTES == 0
        _require(
            len(buffer.shape) > 1 and buffer.shape[-1] > 1 and fits, f"{name} cannot be swizzled"
        )


def _check_async_copy(loop: For) -> None:
    (store,) = stores(loop.body)
    target, sources = store.target, list(leaves(store.value))
    size = loop.extent * target.buffer.item_size
    is_plain = sources and all(
        isinstance(source, Load)
        and source.buffer.item_size == target.buffer.item_size
        and target.buffer.storage in (None, source.buffer.storage)
        and is_one_access(source, loop.var)
        for source in sources
    )
    _require(
        is_plain
        and is_one_access(target, loop.var)
        and not is_tested(store, loop.var)
        and size in (SHORTEST_COPY_BYTES, 2 * SHORTEST_COPY_BYTES, ACCESS_BYTES),
        f"the copy to {target.buffer.name} cannot be asynchronous: each vector must be 4, 8 or 16 "
        "aligned bytes that are copied as they are",
    )


def _is_fragment(access: Load, row: Var, column: Var) -> bool:
    """Says whether two loops, and only they, run over the matrix of a fragment."""
    *leading, _, _ = (index(0), index(0), *access.indices)
    return (
        access.buffer.scope == "fragment"
        and access.indices[-2:] == (index(row), index(column))
        and access.buffer.shape[-2:] == (row.extent, column.extent)
        and not any(position.variables & {row, column} for position in leading)
    )


def _has_aligned_rows(access: Load, column: Var, width: int) -> bool:
    """Says whether a warp can take a matrix in shared memory in pieces of `width` columns."""
    lane, piece = Var("lane", width), Var("piece", column.extent // width)
    is_last = all(column not in position.variables for position in access.indices[:-1])
    pieces = access.at({column: piece * width + lane})
    return access.buffer.scope == "shared" and is_last and is_one_access(pieces, lane)


def _is_matrix_instruction(loops: Sequence[Var], store: Store, gpu: Gpu) -> bool:
    """Says whether a nest multiplies two fragments, loads one, or stores one."""
    if not gpu.precision or store.guard:
        return False
    size, target = ITEM_SIZE[gpu.precision], store.target
    shape, terms = tuple(loop.extent for loop in loops), MATRIX_ROW_BYTES // size
    match store.value, loops:
        case Apply("mul", (Load() as first, Load() as second)), (row, column, term):
            return (
                (store.combine, shape) == ("add", (MATRIX_ROWS, MATRIX_ROWS, terms))
                and _is_fragment(target, row, column)
                and _is_fragment(first, row, term)
                and _is_fragment(second, column, term)
                and first.buffer.storage == second.buffer.storage == gpu.precision
                and (target.dtype, target.buffer.storage) == ("float32", None)
            )
        case Apply(_, (Load() as source,)), (row, term) if rounds(store.value):
            return (
                (store.combine, shape) == (None, (MATRIX_ROWS, terms))
                and _is_fragment(target, row, term)
                and (target.buffer.storage, source.buffer.item_size) == (gpu.precision, size)
                and _has_aligned_rows(source, term, terms // 2)
            )
        case Load() as sums, (row, column):
            return (
                (store.combine, shape) == (None, (MATRIX_ROWS, MATRIX_ROWS))
                and _is_fragment(sums, row, column)
                and (sums.buffer.storage, target.buffer.storage) == (None, None)
                and _has_aligned_rows(target, column, 2)
            )
    return False


class _LaunchChecker:
    """Walks the body of one loop over blocks."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.owners: dict[Buffer, tuple[int, ...]] = {}  # the extents of the threads that use each
        self.local: set[Buffer] = set()  # the buffers that each thread or warp declares itself

    def check(self, body: Body, threads: Sequence[For] = ()) -> None:
        for statement in body:
            match statement:
                case For(kind="block"):
                    raise ScheduleError(f"{statement.id} must be directly inside the other blocks")
                case For(kind="thread" | "warp"):
                    _require(not threads, f"{statement.id} is inside other threads or warps")
                    self._check_threads(_same_kind(statement))
                case For(kind="matrix"):
                    self._check_matrix(_same_kind(statement), threads)
                case For():
                    if statement.kind == "async":
                        _check_async_copy(statement)
                    self.check(statement.body, threads)
                case If():
                    self.check(statement.then + statement.otherwise, threads)
                case Allocate():
                    _check_declaration(statement, bool(threads))
                    if threads:
                        self.local.add(statement.buffer)
                case Store(target):
                    is_in_thread = threads and threads[0].kind == "thread"
                    _require(is_in_thread, f"{target.buffer.name} must be written by threads")
                    for access in accesses((statement,)):
                        name = access.buffer.name
                        _require(access.buffer.scope != "fragment", f"only 'mma' can use {name}")
                        self._check_owner(access, threads)
                case Let() | When():
                    raise ScheduleError("split_evenly and speculate are for the CPU")

    def _check_threads(self, loops: list[For]) -> None:
        count = math.prod(loop.extent for loop in loops) * (WARP if loops[0].kind == "warp" else 1)
        _require(count <= MOST_BLOCK_THREADS, f"a block would have {count:,} threads")
        own = stores(loops[-1].body)
        written = {store.target.buffer for store in own if store.target.buffer.scope == "shared"}
        for buffer in written.intersection(load.buffer for store in own for load in store.reads):
            raise ScheduleError(f"one nest of threads cannot both write and read {buffer.name}")
        self.check(loops[-1].body, loops)

    def _check_matrix(self, loops: list[For], threads: Sequence[For]) -> None:
        _require(threads and threads[0].kind == "warp", f"{loops[0].id} must be inside a warp")
        store, *others = loops[-1].body
        counters = [loop.var for loop in loops]
        if others or not (
            isinstance(store, Store) and _is_matrix_instruction(counters, store, self.gpu)
        ):
            raise ScheduleError(
                f"{loops[0].id} is no instruction of this target's tensor cores. Those load a "
                "fragment from shared memory, multiply two fragments, or store one to shared memory"
            )
        for access in accesses((store,)):
            _require(access.buffer.scope != "private", f"a warp cannot use {access.buffer.name}")
            self._check_owner(access, threads)

    def _check_owner(self, access: Load, threads: Sequence[For]) -> None:
        """Checks that the first axes of a private or fragment buffer count its owners."""
        buffer = access.buffer
        if buffer.scope not in ("private", "fragment"):
            return
        if buffer in self.local:
            threads = ()
        counters, extents = [loop.var for loop in threads], tuple(loop.extent for loop in threads)
        first, rest = access.indices[: len(threads)], access.indices[len(threads) :]
        _require(
            first == tuple(map(index, counters))
            and buffer.shape[: len(threads)] == extents == self.owners.setdefault(buffer, extents)
            and all(position.variables.isdisjoint(counters) for position in rest),
            f"the first axes of {buffer.name} must be the loops over the threads that use it",
        )
        own = math.prod(buffer.shape[len(threads) :]) // (WARP if buffer.scope == "fragment" else 1)
        _require(own <= MOST_ELEMENTS_OF_A_THREAD, f"a thread would hold {own:,} of {buffer.name}")


def check_for_gpu(kernel: Kernel, gpu: Gpu) -> None:
    """Raises ScheduleError unless each outermost statement is a launch that keeps the rules."""
    for launch in kernel.body:
        if isinstance(launch, Allocate):
            raise ScheduleError(f"{launch.buffer.name} must be computed inside a loop over blocks")
        if not isinstance(launch, For) or launch.kind != "block":
            raise ScheduleError("the outermost loop of each nest must be over blocks")
        _LaunchChecker(gpu).check(_same_kind(launch)[-1].body)
        (simplified,) = drop_single_steps((launch,))  # as `insert_barriers` will see it
        needed = max((place.stop for place in shared_places(simplified).values()), default=0)
        available = gpu.shared_bytes - RESERVED_BYTES
        _require(needed <= available, f"a block needs {needed:,} shared bytes, of {available:,}")
