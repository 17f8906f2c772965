"""Turns the nodes of a torch graph into nodes of a `Graph`, one op at a time.

    aten.conv2d(x, p_stem_weight)    ->    CONVERTERS["conv2d"](x, weight), named "stem"

A converter gets a `Value` for each operand that varies, and a tensor or a number for each constant.
This module does what all ops have in common: names, dtypes, and a check of each shape against
torch's. Both `from_torch` and the `torch.compile` backend use it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, shapes, sizes
from tinyconv.frontends.builder.broadcasting import taking_as_equal
from tinyconv.frontends.builder.effects import Carried
from tinyconv.frontends.builder.graph import BuildStep, Graph, Value
from tinyconv.frontends.builder.user_converters import find_user_converter
from tinyconv.frontends.pytorch import quantized, scalars, sequences  # noqa: F401 (they add to CONVERTERS)
from tinyconv.frontends.pytorch.aten import CONVERTERS, FILLS
from tinyconv.frontends.pytorch.aten.randomness import DRAWS, Draw
from tinyconv.frontends.pytorch.effects import size_operands
from tinyconv.frontends.pytorch.exported import example_of, is_number, op_name
from tinyconv.frontends.pytorch.obstacles import NO_CONVERTER
from tinyconv.frontends.pytorch.promotion import promote_operands
from tinyconv.frontends.pytorch.regions import REGION_CONVERTERS
from tinyconv.frontends.pytorch.scalars import Number
from tinyconv.frontends.pytorch.symbols import Symbols
from tinyconv.ir.binding import bind
from tinyconv.ir.dtypes import FLOATS, real
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.movement import LARGEST_BROADCAST
from tinyconv.ir.ops.requirements import equal
from tinyconv.ir.sizes import Size
from tinyconv.ir.types import span
from tinyconv.torch_internals import (
    depends_on_data,
    expr_of,
    is_known_non_negative,
    is_scalar_assertion,
    python_type_of,
    tree_leaves,
)

# These ops turn a tensor of one element into a Python number.
ITEMS = "item", "_local_scalar_dense", "is_nonzero"


def has_converter(node: Node) -> bool:
    """Tells whether `Translation.call` knows the node's op."""
    name = op_name(node)
    if name in REGION_CONVERTERS or is_scalar_assertion(node.target):  # `programs` has these.
        return True
    return (
        name in CONVERTERS
        or name in FILLS
        or name in DRAWS
        or is_number(node)
        or bool(find_user_converter(name))
    )


def _is_large_and_uniform(tensor: torch.Tensor) -> bool:
    """Tells whether it is large, and holds one number all through, as `zeros_like(x)` does."""
    is_large = tensor.numel() > LARGEST_BROADCAST and tensor.is_floating_point()
    return is_large and bool(tensor.min() == tensor.max())


def _layer_path(node: Node) -> str | None:
    """Returns the path of the layer, such as "layer1.0.conv1", whose main op the node is."""
    module_stack = node.meta.get("nn_module_stack")
    if not module_stack:
        return None
    path, class_name = next(reversed(module_stack.values()))
    name = op_name(node)
    is_custom_norm = "Norm" in class_name and "norm" in name
    if not (class_name.startswith("torch.nn.") or is_custom_norm):
        return None
    # A convolution with a padding mode is a `pad` and then the op that should have its name.
    is_auxiliary = name == "getitem" or (name == "pad" and "Pad" not in class_name)
    return None if is_auxiliary or class_name.endswith("Sequential") else str(path)


class Translation:
    """Builds a `Graph`, and keeps in `results` the value or constant for each torch node.

    `constants` has the nodes that are known already, and `fixed_sizes` has numbers for some of the
    sizes that torch has as dynamic.
    """

    def __init__(
        self, constants: Mapping[Node, Any], fixed_sizes: Mapping[str, int] | None = None
    ) -> None:
        self.graph = Graph()
        self.results = dict(constants)
        self.symbols = Symbols(self.graph, fixed_sizes or {})
        self._new_name = Namer(self.graph.names)
        # For each op, these say that its shape is torch's at every size. See `finish`.
        self._shape_agreements: list[tuple[list[object], str]] = []

    def add_input(
        self, node: Node, axis_names: Sequence[Any] | None = None, name: str = ""
    ) -> None:
        """Makes a placeholder an input of the graph, by default under torch's name for it."""
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor):
            raise UnsupportedError(f"{node.name!r} is not a tensor")
        shape = self.symbols.declare(example.shape, axis_names)
        name = self._new_name(name or node.name)
        self.results[node] = self.graph.input(name, shape, example.dtype)

    def add_state(self, node: Node, name: str) -> None:
        """Makes a known placeholder a value of the graph, which `update_state` will carry over."""
        initial = self.results[node].contiguous()
        self.results[node] = self.graph.constant(initial, initial.dtype, self._new_name(name))

    def call(self, node: Node) -> None:
        """Translates one op, whose operands are in `results` already."""
        example: Any = node.meta.get("val")
        if is_number(node):  # `number` deals with the other kinds, where they are read.
            if self._is_from_data(node):
                self.results[node] = self._number_from_data(node)
            elif isinstance(example, torch.SymInt):
                self.results[node] = self.symbols.size(expr_of(example))
            return
        # Messages say "batch_norm" for "_native_batch_norm_legit_no_training".
        label = re.sub(r"^_?native_|_legit.*", "", op_name(node))
        name = self._new_name(_layer_path(node) or node.name)
        with BuildStep(self.graph, label, name).atomically() as step:
            result = self.convert(node)
            match result:
                case Value():
                    result = step.finish(self._conform(step, result, example))
                case (Value() as first, *later) if all(isinstance(x, partial) for x in later):
                    result = (step.finish(self._conform(step, first, example[0])), *later)
            self.results[node] = result

    def convert(self, node: Node) -> Any:
        """Calls the op's converter, and returns what that gives: a value, or several."""
        if not has_converter(node):
            raise UnsupportedError(NO_CONVERTER)
        name = op_name(node)
        args, kwargs = map_arg((node.args, node.kwargs), partial(self._operand, node))
        if users_converter := find_user_converter(name, is_used=True):
            return users_converter(*args, **kwargs)
        if name in FILLS:
            return self._generated_tensor(node, args)
        if name in DRAWS:
            if kwargs.get("generator") is not None:
                raise UnsupportedError("it has a generator of its own; give tc.compile a seed")
            example = node.meta["val"]
            draw = Draw(
                self.graph, self._generated_shape(example, args), arguments.dtype(example.dtype)
            )
            return DRAWS[name](draw, *args)

        has_value = any(isinstance(x, Value) for x in tree_leaves((args, kwargs)))
        if args and isinstance(args[0], torch.Tensor) and not has_value:
            # A constant meets a dynamic size. The converter needs a value, to find the graph by.
            first: Any = self.graph.constant(args[0], args[0].dtype)
            args = first, *args[1:]
        args = promote_operands(self.graph, node, name, args)
        if "upsample_nearest" in name:  # Which pixels torch takes depends on the memory format.
            example = example_of(node.all_input_nodes[0])
            channels_last = example.ndim > 3 and example.movedim(1, -1).is_contiguous()
            kwargs = {**kwargs, "channels_last": channels_last}
        try:
            # The trace took two sizes that met for one, unless it stretched them itself.
            with taking_as_equal(lambda *_: True):
                return CONVERTERS[name](*args, **kwargs)
        except (TypeError, AttributeError) as error:
            raise UnsupportedError(f"{node.target} with these arguments: {error}") from error

    def _is_from_data(self, node: Node) -> bool:
        """Tells whether a number depends on the data, even if an assertion has fixed its value."""
        if op_name(node) in (*ITEMS, "getitem") or depends_on_data(node.meta["val"]):
            return True
        return any(isinstance(self.results.get(x), Number) for x in node.all_input_nodes)

    def _number_from_data(self, node: Node) -> Any:
        name, example = op_name(node).lstrip("_"), node.meta["val"]
        args: Any = map_arg(node.args, self.operand)
        signed = not is_known_non_negative(example)
        if op_name(node) in ITEMS:
            x = functions.as_dtype(args[0], "bool") if name == "is_nonzero" else args[0]
            return scalars.number_in(x, signed)
        if name == "getitem":  # A branch or a loop gives its numbers as values.
            result = args[0][args[1]]
            return scalars.number_in(result, signed) if isinstance(result, Value) else result
        if name in ("sym_size", "sym_numel"):
            size = args[0].shape[args[1]] if name == "sym_size" else math.prod(args[0].shape)
            return Number(int, "pos", (size,), signed=False)
        operands = tree_leaves(args) if all(map(is_number, node.all_input_nodes)) else []
        return Number(python_type_of(example), name, tuple(operands), signed)

    def operand(self, node: Node) -> Any:
        """Returns a node's result. A float or a boolean that follows from sizes is made now."""
        if node in self.results:
            return self.results[node]
        example = node.meta["val"]
        if isinstance(example, torch.SymFloat):
            return scalars.number_in(self.symbols.value(expr_of(example)))
        if isinstance(example, torch.SymBool):
            return Number(bool, "ge", (self.symbols.slack(expr_of(example)), 0))
        return example

    def _size_or_value(self, reader: Node, operand: Node, number: Number) -> int | Value:
        """Returns a number as a size if the op needs one, or if that takes no new late size."""
        name = op_name(reader)
        takes_value = name == "select" or (name in ("slice", "arange") and number.signed)
        needs_size = name == "arange" or operand in size_operands(reader)
        is_cheap = not scalars.needs_values(number)
        if number.kind is int and (is_cheap or (needs_size and not takes_value)):
            return scalars.as_size(self.graph, number)
        value = scalars.as_value(self.graph, number)
        dtype = getattr(reader.meta["val"], "dtype", torch.bool)
        if number.kind is float and dtype.is_floating_point and name != "arange":
            return functions.cast(value, real(arguments.dtype(dtype)))
        return value

    def _operand(self, reader: Node, operand: Node) -> Any:
        """Returns an operand in the form in which the converter of `reader` should get it."""
        value = self.operand(operand)
        if isinstance(value, Number):
            return self._size_or_value(reader, operand, value)
        gives_float64 = getattr(reader.meta["val"], "dtype", None) == torch.float64
        if gives_float64 and isinstance(value, Value) and value.dtype in FLOATS:
            return functions.as_dtype(value, "float64")  # Or a constant beside it would be rounded.
        is_folded = isinstance(value, torch.Tensor) and operand.op != "placeholder"
        if is_folded and _is_large_and_uniform(value):  # One element is all that need be stored.
            return value[(0,) * value.ndim].expand(value.shape)
        return value

    def _generated_tensor(self, node: Node, args: Sequence[Any]) -> Value:
        """Translates `arange`, `zeros` or one of their kin, whose size is dynamic."""
        example = node.meta["val"]
        dtype = arguments.dtype(example.dtype)
        if op_name(node) == "arange":
            start, end, *step = (0, *args) if len(args) == 1 else args
            return sizes.arange(start, end, step[0] if step else 1, dtype, graph=self.graph)
        fill: Any = FILLS[op_name(node)]
        if fill is None:
            fill = args[-1]
        if not isinstance(fill, Value):
            fill = self.graph.constant(fill, dtype)
        return shapes.expand(fill, self._generated_shape(example, args))

    def _generated_shape(self, example: torch.Tensor, args: Sequence[Any]) -> Sequence[int]:
        """Returns the shape of the result of an op that takes a list of sizes, or a like tensor."""
        if not depends_on_data(example.shape):
            return self.symbols.shape(example)
        listed = [x for x in args if isinstance(x, list | tuple)]
        tensors = [x.shape for x in args if isinstance(x, Value | torch.Tensor)]
        return listed[0] if listed else max(tensors, key=len)

    def _conform(self, step: BuildStep, value: Value, example: torch.Tensor) -> Value:
        """Returns a converter's result in torch's dtype, and checks that it has torch's shape."""
        graph = self.graph
        if value.ndim != example.ndim:
            raise UnsupportedError(f"torch gives {example.ndim} axes here, not {value.shape}")
        shape = tuple(map(self.symbols.expected, example.shape, value.shape))
        problem = f"torch gives the shape {shape} here, not {value.shape}"
        constraints: list[object] = []
        for axis, (ours, torchs) in enumerate(zip(value.shape, shape, strict=True)):
            if ours == torchs:
                continue
            if sizes.is_late(graph, ours) or sizes.is_late(graph, torchs):
                graph.require(equal(ours, torchs), problem)
                # An assertion may have fixed the size, or found it equal to an earlier one.
                if not sizes.is_late(graph, torchs) or cast(Size, torchs).symbol:
                    value = step.add(
                        shapes.slice_op(value, axis, span(0, 1, torchs)), value, part="fitted"
                    )
            elif bind(ours, graph.typical) != bind(torchs, graph.typical):
                raise UnsupportedError(problem)
            else:
                constraints += equal(ours, torchs)
        self._shape_agreements.append((constraints, problem))
        return functions.soft_cast(value, arguments.dtype(example.dtype))

    def _as_value(self, node: Any) -> Value:
        """Returns something that leaves the module as a value, even if it is a constant."""
        result = self.operand(node) if isinstance(node, Node) else node
        if isinstance(result, Number) and self._is_from_data(node):
            result = scalars.as_value(self.graph, result)
        if isinstance(result, torch.Tensor):
            result = self.graph.constant(result, result.dtype)
        if not isinstance(result, Value):
            raise UnsupportedError(f"the module returns {result!r}; it must be a tensor")
        return result

    def update_state(self, placeholder: Node, new_value: Node) -> None:
        """Records what a buffer holds after a call."""
        old = self._as_value(placeholder)
        new = _assignable_to(old, self._as_value(new_value))
        self.graph.state.append(Carried(old.name, new.name))

    def write_input(self, placeholder: Node, new_value: Node) -> None:
        """Adds an output, which a call copies into the input that the module overwrites."""
        old, new = self._as_value(placeholder), self._as_value(new_value)
        if bind(old.shape, self.graph.typical) != bind(new.shape, self.graph.typical):
            raise UnsupportedError(f"the module reshapes its input {old.name!r} in place")
        output_name = f"new_{old.name}"
        self.graph.output(_assignable_to(old, new), output_name)
        self.graph.writes[output_name] = old.name

    def finish(self) -> Graph:
        """Returns the graph, with the constraints under which torch's sizes can be trusted.

        torch may have worked out a shape only for sizes like the example's, as for `ceil_mode`.
        That matters only if the module goes on to use one of the sizes that torch has derived.
        """
        if self.symbols.uses_derived_size:
            for constraints, problem in self._shape_agreements:
                self.graph.require(constraints, problem)
        return self.graph


def _assignable_to(target: Value, value: Value) -> Value:
    """Returns the value broadcast to the target's shape, and in its dtype."""
    if value.shape != target.shape:
        value = shapes.expand(value, target.shape)
    return functions.as_dtype(value, target.dtype)
