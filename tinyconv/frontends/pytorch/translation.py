"""Turns the nodes of an exported torch graph into nodes of a `Graph`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.export.exported_program import _get_shape_env
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, shapes
from tinyconv.frontends.builder.effects import Carried
from tinyconv.frontends.builder.graph import Graph, Step, Value
from tinyconv.frontends.builder.own import own_converter
from tinyconv.frontends.pytorch import quantized, sequences  # noqa: F401 (they add to CONVERTERS)
from tinyconv.frontends.pytorch.aten import CONVERTERS, FILLS, SHAPE_READERS
from tinyconv.frontends.pytorch.effects import is_random
from tinyconv.frontends.pytorch.promotion import promote_operands
from tinyconv.frontends.pytorch.symbols import SYMBOLIC, Symbols, hint
from tinyconv.ir.binding import bind
from tinyconv.ir.dtypes import FLOATS, real
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.base import equal
from tinyconv.ir.ops.movement import LARGEST_BROADCAST

ITEMS = "item", "_local_scalar_dense"
KEPT_IN_BYTES = "quantized_decomposed::dequantize", "fake_quantize_per"  # even of a weight


def op_name(node: Node) -> str:
    """Such as "conv2d" for any overload of `aten.conv2d`, and "torchvision::nms" outside ATen."""
    target: Any = node.target
    if target is torch.ops.higher_order.with_effects:
        return f"{cast(Any, node.args[1]).overloadpacket.__name__}, which has effects"
    name = str(getattr(target, "overloadpacket", target).__name__)
    namespace = getattr(target, "namespace", "aten")
    return name if namespace == "aten" else f"{namespace}::{name}"


def _draws_random_numbers(node: Node) -> bool:
    """A call does, and so does the branch of a `cond` that holds one."""
    if node.op == "get_attr":
        inner = getattr(getattr(node.graph.owning_module, str(node.target)), "graph", None)
        return inner is not None and any(map(_draws_random_numbers, inner.nodes))
    return is_random(node.target, node.args, node.kwargs)


def _is_dynamic(example: Any) -> bool:
    """Whether it is a symbolic number, or a tensor with one among its sizes."""
    sizes = example.shape if isinstance(example, torch.Tensor) else [example]
    return any(isinstance(size, SYMBOLIC) and size.node.expr.free_symbols for size in sizes)


def is_size(node: Node) -> bool:
    return node.op == "call_function" and isinstance(node.meta.get("val"), SYMBOLIC)


def varying_calls(nodes: Iterable[Node], inputs: Collection[Node]) -> list[Node]:
    """The calls whose results can differ from run to run. All others are constants."""
    varying, calls = set(inputs), []
    for node in nodes:
        if node.op == "get_attr" and _draws_random_numbers(node):
            varying.add(node)
        elif node.op == "call_function" and node.users:
            reads = node.all_input_nodes[op_name(node) in SHAPE_READERS :]
            if (
                varying.intersection(reads)
                or op_name(node).startswith(KEPT_IN_BYTES)
                or _is_dynamic(node.meta.get("val"))
                or _draws_random_numbers(node)
            ):
                varying.add(node)
                calls.append(node)
    return calls


def has_converter(node: Node) -> bool:
    name = op_name(node)
    return name in CONVERTERS or name in FILLS or is_size(node) or bool(own_converter(name))


@contextmanager
def _ranges_of_symbols_only(exported: ExportedProgram) -> Iterator[None]:
    """torch loads a derived dimension with a range of its own, and then fails on that range."""
    shape_env = _get_shape_env(exported.graph_module)  # type: ignore[no-untyped-call]
    ranges = shape_env.var_to_range if shape_env else {}
    derived = {size: ranges.pop(size) for size in list(ranges) if not size.is_Symbol}
    try:
        yield
    finally:
        ranges.update(derived)


def functional_form(exported: ExportedProgram) -> ExportedProgram:
    """Without in-place ops, and with the ops that have no converter decomposed where torch can."""
    table = torch.export.default_decompositions()
    tried: dict[Any, Any] = {}
    while True:
        with _ranges_of_symbols_only(exported):
            exported = exported.run_decompositions(dict(tried))
        inputs = [*user_inputs(exported), *written_placeholders(exported)]
        calls = varying_calls(exported.graph.nodes, inputs)
        unknown = [node.target for node in calls if not has_converter(node)]
        if not (more := {op: table[op] for op in unknown if op not in tried and op in table}):
            return exported
        tried |= more


def user_inputs(exported: ExportedProgram) -> list[Node]:
    specs = exported.graph_signature.input_specs
    names = {spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT}
    return [
        node for node in exported.graph.nodes if node.op == "placeholder" and node.name in names
    ]


def written_placeholders(exported: ExportedProgram) -> dict[Node, Node]:
    """Gives the arguments, buffers and parameters that the module writes, with their new values."""
    signature, nodes = exported.graph_signature, exported.graph.find_nodes(op="placeholder")
    pairs = list(zip(signature.input_specs, nodes, strict=True))
    held = {spec.target: node for spec, node in pairs if spec.kind != InputKind.USER_INPUT}
    given = {node.name: node for node in nodes}
    results = zip(signature.output_specs, exported.graph.output_node().args[0], strict=True)
    return {
        (given if spec.kind == OutputKind.USER_INPUT_MUTATION else held)[spec.target]: after
        for spec, after in results
        if spec.kind.name.endswith("_MUTATION")
    }


def call_with_torch(node: Node, results: Mapping[Node, Any]) -> Any:
    def operand(source: Node) -> Any:
        if op_name(node) in SHAPE_READERS and source is node.args[0]:
            like = source.meta["val"]
            return torch.empty(tuple(map(hint, like.shape)), dtype=like.dtype, device=like.device)
        return results[source]

    target: Any = node.target
    return target(*map_arg(node.args, operand), **map_arg(node.kwargs, operand))


def constants(
    exported: ExportedProgram, known: Mapping[Node, Any], varying: Collection[Node]
) -> dict[Node, Any]:
    """Everything that torch can compute from the `known` placeholders and from shapes."""
    results = dict(known)
    for node in exported.graph.nodes:
        if node.op == "get_attr":
            results[node] = getattr(exported.graph_module, node.target)
        elif node.op == "call_function" and node.users and node not in varying:
            results[node] = call_with_torch(node, results)
    return results


def example_of(node: Node) -> torch.Tensor:
    """A tensor without data, with the example's sizes and strides."""
    like = node.meta["val"]
    shape, strides = (list(map(hint, sizes)) for sizes in (like.shape, like.stride()))
    return torch.empty_strided(shape, strides, dtype=like.dtype, device="meta")


def _is_filled(tensor: torch.Tensor) -> bool:
    """Whether it is large, and holds one number all through, as `zeros_like(x)` does."""
    is_large = tensor.numel() > LARGEST_BROADCAST and tensor.is_floating_point()
    return is_large and bool(tensor.min() == tensor.max())


class Translation:
    """A `Graph`, and the value or constant that stands for each torch node."""

    def __init__(self, known: Mapping[Node, Any], fixed: Mapping[str, int] | None = None) -> None:
        """`fixed` has numbers for some of the open sizes."""
        self.graph, self.results = Graph(), dict(known)
        self._new_name = Namer(self.graph.names)
        self.symbols = Symbols(self.graph, fixed or {})
        self._doubts: list[tuple[list[object], str]] = []

    def input(self, node: Node, pattern: Sequence[Any] | None = None, name: str = "") -> None:
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor):
            raise UnsupportedError(f"{node.name!r} is not a tensor")
        shape = self.symbols.declare(example.shape, pattern)
        self.results[node] = self.graph.input(
            self._new_name(name or node.name), shape, example.dtype
        )

    def state(self, node: Node, name: str) -> None:
        start = self.results[node].contiguous()
        self.results[node] = self.graph.constant(start, start.dtype, self._new_name(name))

    def _like(self, value: Value, example: torch.Tensor) -> Value:
        """`value` in the dtype that torch gives it. Its shape must be torch's already."""
        shape = self.symbols.shape(example, is_used=False)
        problem = f"torch gives the shape {tuple(shape)} here, not {value.shape}"
        if bind(value.shape, self.graph.typical) != bind(tuple(shape), self.graph.typical):
            raise UnsupportedError(problem)
        pairs = zip(value.shape, shape, strict=True)
        self._doubts.append(([c for pair in pairs for c in equal(*pair)], problem))
        return functions.like(value, arguments.dtype(example.dtype))

    def _name(self, node: Node) -> str:
        """A leaf module's path, such as layer1.0.conv1, or else the name in the exported graph."""
        path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
        is_own = kind.startswith("torch.nn.") or ("Norm" in kind and "norm" in op_name(node))
        is_layer = path and is_own and not kind.endswith("Sequential")
        is_main = op_name(node) != "getitem" and (op_name(node) != "pad" or "Pad" in kind)
        return self._new_name(path if is_layer and is_main else node.name)

    def call(self, node: Node) -> None:
        if op_name(node) in ITEMS:
            self.results[node] = shapes.reshape(self.results[node.all_input_nodes[0]], ())
            return
        if is_size(node):
            if free_unbacked_symbols(node.meta["val"]):
                return
            if isinstance(size := node.meta["val"], torch.SymInt):
                self.results[node] = self.symbols.size(size.node.expr)
            return
        label = re.sub(r"^_?native_|_legit.*", "", op_name(node))  # plain batch_norm
        with Step(self.graph, label, self._name(node)).atomically() as step:
            example: Any = node.meta.get("val")
            match result := self.convert(node):
                case Value():
                    result = step.finish(self._like(result, example))
                case (Value() as only,):
                    result = (step.finish(self._like(only, example[0])),)
            self.results[node] = result

    def convert(self, node: Node) -> Any:
        if not has_converter(node):
            raise UnsupportedError("tinyconv has no such op")
        args, kwargs = map_arg((node.args, node.kwargs), partial(self._operand, node))
        if own := own_converter(op_name(node), is_used=True):
            return own(*args, **kwargs)
        if op_name(node) in FILLS:
            return self._made(node, args)
        if (
            args
            and isinstance(args[0], torch.Tensor)
            and not any(isinstance(x, Value) for x in tree_leaves((args, kwargs)))
        ):
            first: Any = self.graph.constant(args[0], args[0].dtype)  # it meets an open size
            args = first, *args[1:]
        args = promote_operands(self.graph, node, op_name(node), args)
        if "upsample_nearest" in op_name(node):
            like = example_of(node.all_input_nodes[0])
            channels_last = like.ndim > 3 and like.movedim(1, -1).is_contiguous()
            kwargs = {**kwargs, "channels_last": channels_last}
        try:
            return CONVERTERS[op_name(node)](*args, **kwargs)
        except (TypeError, AttributeError) as error:
            raise UnsupportedError(f"{node.target} with these arguments: {error}") from error

    def _made(self, node: Node, args: Sequence[Any]) -> Value:
        """A tensor of open size, from nothing but numbers."""
        example = node.meta["val"]
        dtype = arguments.dtype(example.dtype)
        if op_name(node) == "arange":
            start, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
            start, end = arguments.sizes("a bound", [start, end])
            return shapes.arange(self.graph, start, end, arguments.integer("step", step), dtype)
        fill = args[-1] if FILLS[op_name(node)] is None else FILLS[op_name(node)]
        fill = fill if isinstance(fill, Value) else self.graph.constant(fill, dtype)
        return shapes.expand(fill, self.symbols.shape(example))

    def _operand(self, reader: Node, source: Node) -> Any:
        if is_size(source) and free_unbacked_symbols(source.meta["val"]):
            if (op_name(source) in ITEMS, op_name(reader)) != (True, "select"):
                raise UnsupportedError("it takes a Python number from a tensor; keep that a tensor")
        elif is_size(source) and isinstance(number := source.meta["val"], torch.SymFloat):
            dtype = real(arguments.dtype(reader.meta["val"].dtype))
            return functions.cast(self.symbols.value(number.node.expr), dtype)
        value = self.results[source]
        is_wide = getattr(reader.meta["val"], "dtype", None) == torch.float64
        if is_wide and isinstance(value, Value) and value.dtype in FLOATS:
            return functions.as_dtype(value, "float64")  # or a constant beside it would be rounded
        if isinstance(value, torch.Tensor) and source.op != "placeholder" and _is_filled(value):
            return value[(0,) * value.ndim].expand(value.shape)
        return value

    def value(self, node: Any) -> Value:
        """One that leaves the module."""
        result = self.results.get(node) if isinstance(node, Node) else node
        if isinstance(result, torch.Tensor):
            result = self.graph.constant(result, result.dtype)
        if not isinstance(result, Value):
            raise UnsupportedError(f"the module returns {result!r}; it must be a tensor")
        return result

    def finish(self) -> Graph:
        """torch may have worked out a shape only for sizes like the example's, as for `ceil_mode`.

        That matters if the module goes on to use one of the sizes that torch has derived.
        """
        for claims, problem in self._doubts if self.symbols.are_derived else ():
            self.graph.require(claims, problem)
        return self.graph

    def output(self, node: Any) -> None:
        self.graph.output(self.value(node))

    def carry(self, before: Node, after: Node) -> None:
        """Records a buffer's value after a call, which must have the buffer's shape."""
        old, new = self.value(before), self.value(after)
        new = new if new.shape == old.shape else shapes.expand(new, old.shape)
        self.graph.state.append(Carried(old.name, functions.as_dtype(new, old.dtype).name))

    def write(self, target: Node, after: Node) -> None:
        """Adds an output, which a call copies into the input that the module overwrites."""
        old, new = self.value(target), self.value(after)
        if bind(old.shape, self.graph.typical) != bind(new.shape, self.graph.typical):
            raise UnsupportedError(f"the module reshapes its input {old.name!r} in place")
        new = new if new.shape == old.shape else shapes.expand(new, old.shape)
        self.graph.output(functions.as_dtype(new, old.dtype), name := f"new_{old.name}")
        self.graph.writes[name] = old.name
