"""Emits the allocations, addresses, loads and stores of one LLVM function.

Two things keep the text short, since LLVM's time grows with it. A load is not repeated while its
buffer is unchanged. A store to a register buffer is put off until the end of the basic block, and
until then loads get its value directly, which halves the text of a sum.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.masks import Mask
from tinyconv.codegen.llvm.spelling import literal, type_name
from tinyconv.codegen.llvm.unit import Unit
from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import TAIL_PADDING, Buffer, Expr, Load
from tinyconv.ir.index import Guard, Index
from tinyconv.ir.loops import Allocate, Body, Kernel, stores
from tinyconv.ir.sizes import is_dynamic


class RegisterSpan(NamedTuple):
    """Locates a vector in a register buffer."""

    offset: int
    width: int


class DeferredStore(NamedTuple):
    """Holds the operands of a store instruction that has not been emitted yet."""

    type: str
    value: str
    place: str


class MemoryEmitter:
    """Knows where each buffer is, and what has been read from it and written to it."""

    def __init__(
        self,
        unit: Unit,
        function: FunctionBuilder,
        kernel: Kernel,
        number: int,
        pointers: dict[str, str],
    ) -> None:
        """`number` is the kernel's, and `pointers` has the function's buffers by name."""
        self.unit, self.function, self.kernel, self.number = unit, function, kernel, number
        self.pointers = pointers
        self.mask: Mask | None = None  # the lanes that vector accesses may touch just now
        # A buffer gets a new epoch at each write. A load repeats an earlier one only in its epoch.
        self._epochs: dict[str, int] = {}
        self._clock = count(1)
        self._deferred: dict[str, dict[RegisterSpan, DeferredStore]] = {}

    def _written(self, buffer: str) -> None:
        self._epochs[buffer] = next(self._clock)

    def forget(self, body: Body) -> None:
        """Makes later loads read again from every buffer that `body` writes."""
        for store in stores(body):
            self._written(store.target.buffer.name)

    def flush(self, *buffers: str) -> None:
        """Emits the deferred stores to some buffers, or all of them, as control flow requires."""
        for name in buffers or list(self._deferred):
            for store in self._deferred.pop(name, {}).values():
                self.function.do(f"store {store.type} {store.value}, {store.place}")
                self._written(name)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Ends the life of the buffers that are allocated inside, and drops the stores to them."""
        outer = dict(self.pointers)
        yield
        for name, _ in self.pointers.items() - outer.items():
            self._deferred.pop(name, None)
        self.pointers = outer

    def narrowed_mask(self, guard: Guard, vector: Expr) -> Mask:
        """Returns the lanes of the current mask in which `guard` holds too."""
        return (self.mask or Mask(self.function, self.unit.declarations, vector.lanes)).where(guard)

    @contextmanager
    def masked(self, mask: Mask) -> Iterator[None]:
        """Limits the vector accesses that are emitted inside to some lanes."""
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    def _mask_for(self, access: Load) -> Mask | None:
        """Returns the mask that an access obeys. Scalars and register buffers obey none."""
        return self.mask if access.width > 1 and access.buffer.scope != "register" else None

    def allocate(self, allocation: Allocate) -> None:
        """Places a buffer on the stack or in scratch, and gives it its first values."""
        buffer, function = allocation.buffer, self.function
        self.flush(buffer.name)
        if buffer.scope == "register":
            pointer = function.alloca(f"[{buffer.size} x {type_name(buffer.dtype)}]", buffer.name)
        else:
            offset = function.size(allocation.offset or 0)
            pointer = function.value(f"getelementptr inbounds i8, ptr %scratch, i64 {offset}")
        self.pointers[buffer.name] = pointer
        self._written(buffer.name)
        if allocation.fill is None:
            self.unit.fill_with_nan_if_checked(function, pointer, buffer)
        else:
            self._fill(buffer, pointer, allocation.fill)

    def _fill(self, buffer: Buffer, pointer: str, value: float) -> None:
        """Sets every element of a buffer to `value`."""
        function, scalar = self.function, type_name(buffer.dtype)

        def element(offset: int | str) -> str:
            return function.value(f"getelementptr inbounds {scalar}, ptr {pointer}, i64 {offset}")

        if buffer.scope == "register":
            # It is filled row by row, as it will be used, so that LLVM keeps each in one register.
            width = buffer.shape[-1] if buffer.shape else 1
            row = f"{type_name(buffer.dtype, width)} {literal(value, buffer.dtype, width)}"
            for start in range(0, buffer.size, width):
                function.do(f"store {row}, ptr {element(start)}, align {ITEM_SIZE[buffer.dtype]}")
        elif value == 0:
            self.unit.set_bytes(function, pointer, 0, buffer.bytes)
        else:
            with function.counted("fill", buffer.size) as step:
                function.do(f"store {scalar} {literal(value, buffer.dtype)}, ptr {element(step)}")

    def element(self, buffer: Buffer, offset: Index) -> str:
        """Returns a pointer to an element, with no check. Each term of `offset` is one step."""
        function, scalar = self.function, type_name(buffer.dtype)
        # The accesses of an unrolled loop mostly differ in their last step alone.
        rest, steps = function.without_steps(offset)
        key = self.pointers[buffer.name], scalar, rest
        if key not in function.known:
            pointer = self.pointers[buffer.name]
            products, constant = function.terms(offset)
            if self.kernel.sizes:
                products = function.merge_invariants(products)
            # A partial sum may lie outside the buffer, so these steps cannot claim `inbounds`.
            for product in products:
                pointer = function.value(f"getelementptr {scalar}, ptr {pointer}, i64 {product}")
            function.remember(key, (pointer, constant - steps))
        pointer, constant = function.known[key]
        if constant + steps == 0:
            return str(pointer)
        return function.value(f"getelementptr {scalar}, ptr {pointer}, i64 {constant + steps}")

    def address(self, access: Load, is_read: bool = False) -> str:
        """Returns the pointer for an access. Checked code tests it, unless it is plainly inside."""
        buffer, function = access.buffer, self.function
        pointer = self.element(buffer, access.offset)
        if not self.unit.checked:
            return pointer
        offset = function.integer(access.offset)
        last = buffer.size - access.width
        has_padding = buffer.tail_padded or buffer.scope == "scratch"
        if is_read and self.kernel.sizes and has_padding:
            last += TAIL_PADDING // buffer.item_size
        if mask := self._mask_for(access):
            # Only the lanes in use count. `@check` gets the offset 1 if one of them is outside.
            is_outside = mask.leaves(access, last + access.width - 1)
            offset, last = function.value(f"zext i1 {is_outside} to i64"), 0
        if isinstance(offset, str) or is_dynamic(last) or not 0 <= offset <= last:
            limits = f"i64 {offset}, i64 {function.size(last)}"
            report = f"ptr %status, i64 {self.number}"
            return function.value(f"call ptr @check(ptr {pointer}, {limits}, {report})")
        return pointer

    def shared_address(self, read: Load) -> tuple[str, int]:
        """Returns a pointer that the steps of unrolled loops share, and the way on to a read."""
        if self.unit.checked:
            return self.address(read, is_read=True), 0
        _, steps = self.function.without_steps(read.offset)
        return self.element(read.buffer, read.offset - steps), steps

    def _register_span(self, access: Load) -> RegisterSpan | None:
        """Locates an access to a register buffer, if it can meet deferred stores only whole.

        For any other access to such a buffer, those stores are emitted first.
        """
        if access.buffer.scope != "register":
            return None
        offset = self.function.integer(access.offset)
        deferred = self._deferred.get(access.buffer.name)
        has_same_width = not deferred or next(iter(deferred)).width == access.width
        if isinstance(offset, int) and offset % access.width == 0 and has_same_width:
            return RegisterSpan(offset, access.width)
        self.flush(access.buffer.name)
        return None

    def load(self, load: Load) -> str:
        """Emits a load, unless its value is at hand."""
        buffer, span = load.buffer, self._register_span(load)
        if span is not None and span in self._deferred.get(buffer.name, {}):
            return self._deferred[buffer.name][span].value
        pointer = self.address(load, is_read=True)
        epoch = self._epochs.get(buffer.name)
        if mask := self._mask_for(load):
            return mask.load(load, pointer, epoch)
        place = f"ptr {pointer}, align {buffer.item_size}"
        return self.function.value(f"load {type_name(*load.type)}, {place}", epoch)

    def store(self, target: Load, value: str) -> None:
        """Emits a store, or defers one to a register buffer."""
        pointer, type_ = self.address(target), type_name(*target.type)
        place = f"ptr {pointer}, align {ITEM_SIZE[target.dtype]}"
        if span := self._register_span(target):
            deferred = self._deferred.setdefault(target.buffer.name, {})
            deferred[span] = DeferredStore(type_, value, place)
            return
        if mask := self._mask_for(target):
            mask.store(target, pointer, value)
        else:
            self.function.do(f"store {type_} {value}, {place}")
        self._written(target.buffer.name)
