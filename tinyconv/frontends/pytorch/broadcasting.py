"""Keeps a trace from tying together two dynamic sizes that broadcasting lets differ.

    x: (n, 4) + y: (m, 4)    ->    stretch(x, (j, 4)) + stretch(y, (j, 4))

torch would take n and m for one size from there on. So during an export each operand that the
builder would stretch first goes through the custom op `tinyconv::stretch`. Likewise `einsum`
becomes `tinyconv::einsum`, since torch's own tests each size for being 1.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from tinyconv import torch_internals
from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import broadcasting, contracting, shapes
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.pytorch.aten.registry import converts
from tinyconv.frontends.pytorch.symbols import Symbols
from tinyconv.ir.sizes import Symbol
from tinyconv.torch_internals import PatchPoint, expr_of

# These broadcast their operands, though ATen does not tag an op of that name as pointwise.
ALSO_BROADCAST = """
    and or xor lshift rshift truediv floordiv mod floor_divide broadcast_tensors isclose arctan2
    multiply divide subtract greater less greater_equal less_equal not_equal
"""
MATRIX_PRODUCTS = ("matmul", "rmatmul")
EXPANSIONS = ("expand", "broadcast_to", "expand_as")


def _stretch(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return x.expand(shape).clone(memory_format=torch.contiguous_format)


def _einsum(equation: str, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.einsum(equation, operands).clone(memory_format=torch.contiguous_format)


def _empty_einsum(equation: str, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    labels, result = contracting.read_equation(equation, [x.shape for x in operands])
    sizes: dict[contracting.Label, Any] = {}
    for x, own in zip(operands, labels, strict=True):
        for label, size in zip(own, x.shape, strict=True):
            if label not in sizes or _is_fixed_one(sizes[label]):
                sizes[label] = size
    return operands[0].new_empty([sizes[label] for label in result])


def _custom_op(name: str, schema: str, run: Callable[..., Any], empty: Callable[..., Any]) -> Any:
    op = torch.library.custom_op(f"tinyconv::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(empty)
    return op


_STRETCH = _custom_op(
    "stretch", "(Tensor x, SymInt[] shape) -> Tensor", _stretch, lambda x, shape: x.new_empty(shape)
)
_EINSUM = _custom_op("einsum", "(str equation, Tensor[] x) -> Tensor", _einsum, _empty_einsum)
# The same functions in plain torch, which autograd can go through.
IN_TORCH: dict[str, Callable[..., Any]] = {
    "tinyconv::stretch": _stretch,
    "tinyconv::einsum": _einsum,
}

converts("tinyconv::einsum")(lambda equation, operands: contracting.einsum(equation, *operands))


@converts("tinyconv::stretch")
def _convert_stretch(x: Value, shape: Sequence[int]) -> Value:
    with broadcasting.taking_as_equal(lambda *_: False):
        return shapes.expand(x, shape)


def _is_fixed_one(size: Any) -> bool:
    return bool((expr_of(size) if isinstance(size, torch.SymInt) else size) == 1)


@cache
def _is_pointwise(name: str) -> bool:
    """Tells whether torch's function of this name broadcasts all its tensors together."""
    if name in ALSO_BROADCAST.split():
        return True
    packet = getattr(torch.ops.aten, name, None)
    if name == "equal" or packet is None or not torch_internals.is_op(packet):
        return False
    return any(torch.Tag.pointwise in getattr(packet, kind).tags for kind in packet.overloads())


class _Stretcher:
    """Rewrites the operands of the functions that a traced module calls."""

    def __init__(self, axis_names: Sequence[Sequence[str | None] | None]) -> None:
        self._axis_names = axis_names
        self._symbols = Symbols(Graph(), {})

    def learn_names(self, _: torch.nn.Module, arguments: Any) -> None:
        """Notes the user's name for each of torch's symbols. One name may have several."""
        for x, names in zip(torch_internals.tensors_in(arguments), self._axis_names, strict=False):
            for size, name in zip(x.shape, names or (), strict=False):
                if name and isinstance(size, torch.SymInt) and expr_of(size).is_Symbol:
                    self._symbols.known.setdefault(expr_of(size), Symbol(name).size)

    def _size(self, size: Any) -> int:
        return self._symbols.size(expr_of(size)) if isinstance(size, torch.SymInt) else size

    def _joint(self, first: Any, second: Any, only_second: bool) -> Any:
        """Returns what `joint_size` does, for two of torch's sizes."""
        try:
            ours = self._size(first), self._size(second)
        except UnsupportedError:  # Such a size is left to torch.
            return None
        if only_second:
            return first if broadcasting.stretches(ours[1], ours[0]) else None
        joint = broadcasting.joint_size(*ours)
        if joint is None or joint in ours:
            return None if joint is None else (first, second)[ours.index(joint)]
        return torch.sym_max(first, second)  # torch takes no size for 0, so 0 beside 1 is refused.

    def _stretched(
        self,
        tensors: Sequence[torch.Tensor],
        labels: Sequence[Sequence[Any]],
        target: Sequence[Any] = (),
    ) -> list[torch.Tensor]:
        """Gives one size to the axes with one label. An axis labelled None takes no part.

        With a `target`, the labels count from the end of that shape, whose sizes stay as they are.
        """
        sizes = dict(enumerate(target, -len(target)))
        joint = {}
        for x, own in zip(tensors, labels, strict=True):
            for label, size in zip(own, x.shape, strict=True):
                if label is None or _is_fixed_one(size):
                    continue
                if label not in sizes:
                    sizes[label] = size
                elif (found := self._joint(sizes[label], size, bool(target))) is not None:
                    sizes[label] = joint[label] = found
        results = []
        for x, own in zip(tensors, labels, strict=True):
            pairs = list(zip(own, x.shape, strict=True))
            shape = [n if _is_fixed_one(n) else joint.get(label, n) for label, n in pairs]
            results.append(
                x if list(map(str, shape)) == list(map(str, x.shape)) else _STRETCH(x, shape)
            )
        return results

    def _broadcast(self, arguments: Any, core: int = 0, target: Sequence[Any] = ()) -> Any:
        """Stretches the tensors among some arguments. Their last `core` axes take no part."""
        tensors = torch_internals.tensors_in(arguments)
        labels = [[axis if axis < -core else None for axis in range(-x.ndim, 0)] for x in tensors]
        results = self._stretched(tensors, labels, target)
        if all(new is old for new, old in zip(results, tensors, strict=True)):
            return arguments
        remaining = iter(results)
        return torch_internals.map_tensors(lambda _: next(remaining), arguments)

    def rewrite(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Returns the function to call in the place of `function`, and its arguments."""
        name = getattr(function, "__name__", "")
        stem = name.strip("_")
        is_in_place = name.endswith("_") and not name.endswith("__")
        if name.startswith("__i") and _is_pointwise(stem[1:]):
            stem, is_in_place = stem[1:], True
        if "out" in kwargs or not args:
            return function, args, kwargs
        if name == "einsum" and isinstance(args[0], str):
            tensors = torch_internals.tensors_in(args)
            labels, _ = contracting.read_equation(args[0], [x.shape for x in tensors])
            return _EINSUM, (args[0], self._stretched(tensors, labels)), {}
        if name in EXPANSIONS:
            sizes = torch_internals.tree_leaves((args[1:], kwargs))
            target = tuple(sizes[0].shape) if name == "expand_as" else _without_wildcards(sizes)
            args = self._broadcast(args[0], target=target), *args[1:]
        elif stem in MATRIX_PRODUCTS:
            args = self._broadcast(args, core=2)
        elif stem == "copy" or _is_pointwise(stem):
            if not is_in_place:
                args, kwargs = self._broadcast((args, kwargs))
            elif args[0].ndim:
                others, kwargs = self._broadcast((args[1:], kwargs), target=tuple(args[0].shape))
                args = args[0], *others
        return function, args, kwargs


def _without_wildcards(sizes: Sequence[Any]) -> tuple[Any, ...]:
    """Replaces each -1 in the shape of an `expand` by 1, to which nothing is stretched."""
    sizes = [size for item in sizes for size in (item if isinstance(item, torch.Size) else [item])]
    return tuple(1 if isinstance(size, int) and size == -1 else size for size in sizes)


@contextmanager
def keeping_sizes_apart(
    module: torch.nn.Module, axis_names: Sequence[Sequence[str | None] | None]
) -> Iterator[None]:
    """Makes those changes to this thread's export of `module`, if any size is dynamic."""
    if not any(axis_names):
        yield
        return
    stretcher, thread = _Stretcher(axis_names), threading.get_ident()
    original = PatchPoint.OVERRIDE_FUNCTION.current()

    def override(handler: Any, *call: Any) -> Any:
        call = original(handler, *call)
        return stretcher.rewrite(*call) if threading.get_ident() == thread else call

    with (
        module.register_forward_pre_hook(stretcher.learn_names, prepend=True),
        torch_internals.patched({PatchPoint.OVERRIDE_FUNCTION: override}),
    ):
        yield
