"""Runs an exported program in torch at a higher precision, as the reference for `tc.compare`.

The graph is interpreted node by node, since its dtypes and devices are written into its arguments,
and since any node's value may be asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from tinyconv.frontends.pytorch.branching import Fork
from tinyconv.frontends.pytorch.broadcasting import IN_TORCH
from tinyconv.frontends.pytorch.exported import example_of, op_name, subgraph_of, user_outputs
from tinyconv.frontends.pytorch.exporting import with_strides
from tinyconv.frontends.pytorch.lowering import Lowered
from tinyconv.ir import ops
from tinyconv.ir.dtypes import DType
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network
from tinyconv.torch_internals import tree_map

SAMPLE_LENGTH = 16  # The first elements of an array tell it from nearly all others.


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _sample(array: Array) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.flat[:SAMPLE_LENGTH].tobytes()


def _snapshot(value: Any, constants: Mapping[Any, Array]) -> Any:
    """Returns a value as it is now, so that later training changes nothing.

    A weight that is among the graph's `constants`, by its sample, needs no second copy.
    """
    if not isinstance(value, torch.Tensor):
        return value
    value = value.cpu()
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided
    if is_plain and value.dtype == torch.float32 and value.is_contiguous():
        array = value.numpy(force=True)
        twin = constants.get(_sample(array))
        if twin is not None and np.array_equal(twin.view("int32"), array.view("int32")):
            return twin
    return value.clone()


class ExportEvaluator:
    """Interprets an exported program on the CPU.

    `network` is what the program was imported as.
    """

    def __init__(self, program: Lowered, network: Network) -> None:
        # The program itself would keep the module's own weights alive.
        self._module = program.exported.graph_module
        self._inputs = [*program.inputs, *program.parameters]
        self._outputs = [*user_outputs(program.exported), *program.written_inputs.values()]
        arrays = (node.op.array for node in network.nodes if isinstance(node.op, ops.Constant))
        constants = {_sample(array): array for array in arrays}
        self._known = {node: _snapshot(value, constants) for node, value in program.known.items()}
        self._fork: Fork[ExportEvaluator] | None = None
        if program.fork:
            self._fork = program.fork.map(lambda side: ExportEvaluator(side, network))

    def outputs(self, tensors: Sequence[Any], dtype: DType) -> list[Any]:
        """Returns the module's results as tensors, and then the new values of written inputs."""
        results = self.evaluate(self._outputs, tensors, dtype)
        if self._fork:
            return self._fork.taken(results[0]).outputs(tensors, dtype)
        return [torch.as_tensor(np.asarray(x)) if np.isscalar(x) else x for x in results]

    def evaluate(self, results: list[Any], tensors: Sequence[Any], dtype: DType) -> list[Any]:
        """Returns the values of the nodes `results`, with every float in `dtype` or a wider one."""

        def widen(value: Any) -> Any:
            value = _on_host(value)
            if isinstance(value, torch.dtype) and value.is_floating_point:
                return torch.promote_types(value, getattr(torch, dtype))
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                return value.to(widen(value.dtype))
            return value

        values = dict(zip(self._inputs, tensors, strict=True))
        for node, value in self._known.items():
            values[node] = torch.tensor(value) if isinstance(value, np.ndarray) else value
        _interpret(self._module, values, widen)
        return [widen(value) for value in map_arg(results, values.__getitem__)]


def _interpret(module: GraphModule, values: dict[Node, Any], widen: Callable[[Any], Any]) -> None:
    """Adds the value of each node to `values`, which has those of the placeholders."""

    def call(inner: GraphModule, *operands: Any) -> Any:
        ports = inner.graph.find_nodes(op="placeholder")
        inner_values = dict(zip(ports, tree_map(widen, operands), strict=True))
        _interpret(inner, inner_values, widen)
        return tree_map(widen, map_arg(inner.graph.output_node().args[0], inner_values.__getitem__))

    for node in module.graph.nodes:
        if node.op == "get_attr":
            inner = subgraph_of(node)
            values[node] = partial(call, inner) if inner else getattr(module, node.target)
        elif node.op == "call_function" and node.users:
            args, kwargs = tree_map(widen, map_arg((node.args, node.kwargs), values.__getitem__))
            values[node] = _run(node, args, kwargs)


def _run(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs one op, whose operands may have other strides and dtypes than in the trace."""
    if op_name(node) in ("view", "_unsafe_view") and isinstance(args[1], list):
        return args[0].reshape(args[1])  # A view may be impossible at these strides.
    if "upsample_nearest" in op_name(node):
        return _upsample_nearest(node, args, kwargs)
    target: Any = IN_TORCH.get(op_name(node), node.target)
    return target(*args, **kwargs)


def _upsample_nearest(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Takes the pixels that the traced op would, which depend on its strides and its dtype."""
    upsample: Any = node.target
    x = _with_axis_order(args[0], example_of(node.all_input_nodes[0]))
    if node.meta["val"].dtype == x.dtype:
        return upsample(x, *args[1:], **kwargs)
    # The widened x goes through as the sum of two float32 tensors.
    high = x.float()
    low = (x - high).nan_to_num().float()
    return sum(upsample(half, *args[1:], **kwargs).double() for half in (high, low))


def _with_axis_order(tensor: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    """Returns the tensor with its axes in the example's order in memory, whatever their sizes."""
    if tensor.shape == example.shape:
        return with_strides(tensor, example)
    if example.movedim(1, -1).is_contiguous():  # Its channels are last.
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor.contiguous()
