"""Translates a segment, which is a run of pure ops of a trace on one device, into one program.

`partitioning` chooses the ops, and `planning` asks for the results that later steps read.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Node
from torch.fx.node import map_arg

from tinyconv.compiler.options import Options
from tinyconv.dynamo.autograd import Differentiable
from tinyconv.dynamo.formulas import Code, SizeFormula, TensorForm
from tinyconv.dynamo.payoff import bytes_of, is_layer_name
from tinyconv.dynamo.plans import ProgramStep
from tinyconv.dynamo.running import Runner
from tinyconv.dynamo.traces import (
    Trace,
    layout_of,
    may_need_gradient,
    mode_change,
    ran_with_gradients,
    read_roots,
    root,
    run_in_torch,
)
from tinyconv.errors import UnsupportedError
from tinyconv.frontends.arguments import Precision, precision
from tinyconv.frontends.builder.functions import detach
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.pytorch.exported import example_of, is_number, op_name
from tinyconv.frontends.pytorch.scalars import number_in
from tinyconv.frontends.pytorch.symbols import Symbols
from tinyconv.frontends.pytorch.translation import Translation
from tinyconv.ir.sizes import Symbol
from tinyconv.torch_internals import expr_of, hint_of, python_text, storage_id, tensors_in


def dynamic_sizes(trace: Trace) -> dict[Any, int]:
    """Returns the sizes that a trace's programs get from each call, by their expressions in sympy.

    They are its symbols, and any size that depends on how floats round, like `int(h * 2.1)`.
    """
    reader = Symbols(Graph(), {})

    def add(expr: Any, hint: int) -> None:
        reader.known[expr] = Symbol(f"s{len(reader.known)}", hint).size

    for symbol, hint in trace.sizes.items():
        add(symbol, hint)
    for node in trace.graph.nodes:
        example = node.meta.get("val")
        for size in example.shape if isinstance(example, torch.Tensor) else [example]:
            if isinstance(size, torch.SymInt):
                try:
                    reader.size(expr_of(size))
                except UnsupportedError:
                    add(expr_of(size), hint_of(size))
    return reader.known


class KnownValues(NamedTuple):
    """Holds what a program need not take as a plain input."""

    constants: dict[Node, Any]
    weights: set[Node]
    views: set[Node]  # Each program that reads one computes it again from its base.
    sizes: Mapping[Any, int]  # from `dynamic_sizes`

    def is_fixed(self, node: Node) -> bool:
        """Tells whether a value stays the same from call to call, unless the weights change."""
        return node in self.constants or node in self.weights


class TraceTranslation(Translation):
    """Translates some of a trace's ops, and makes an input of each operand that it lacks."""

    def __init__(self, known: KnownValues) -> None:
        super().__init__({})
        self.known = known
        self.inputs: list[Node] = []
        self.weights: dict[Node, str] = {}  # with the names of their inputs
        if known.sizes:
            self.symbols.known.update(known.sizes)
            symbols = [size.symbol for size in known.sizes.values()]  # type: ignore[attr-defined]
            self.graph.typical.update((symbol.name, symbol.typical) for symbol in symbols)
            self.graph.input(self._new_name("sizes"), (*known.sizes.values(), 0), "uint8")

    def add(self, node: Node) -> None:
        """Translates one op, after any operands that are not there yet."""
        known = self.known
        for operand in node.all_input_nodes:
            if operand in known.constants:
                self.results[operand] = known.constants[operand]
            elif is_number(operand):
                self._add_number(operand)
            elif operand in known.weights:
                if operand not in self.weights:
                    self.weights[operand] = self._add_input(operand).name
            elif operand in known.views and operand not in self.results:
                self.add(operand)
            elif not isinstance(self.results.get(operand), Value | tuple | list):
                # It is new here, or was a constant until torch overwrote it.
                self._add_input(operand)
                self.inputs.append(operand)
        self.call(node)
        if isinstance(self.results[node], Value) and _stops_gradient(node):
            self.results[node] = detach(self.results[node])

    def _add_input(self, node: Node) -> Value:
        layout, example = layout_of(node), node.meta["val"]
        shape = layout.shape(tuple(self.symbols.shape(example)))
        value = self.graph.input(self._new_name(node.name), shape, example.dtype, layout)
        self.results[node] = value
        return value

    def _add_number(self, node: Node) -> None:
        """Makes a size of a symbolic integer. A float comes with each call, as an input."""
        if node in self.results:
            return
        if isinstance(node.meta["val"], torch.SymInt):
            self.results[node] = self.symbols.size(expr_of(node.meta["val"]))
        else:
            value = self.graph.input(self._new_name(node.name), (), "float64")
            self.results[node] = number_in(value)
            self.inputs.append(node)

    def convert(self, node: Node) -> Any:
        """Translates the op by its converter, or else by the ops of its decomposition."""
        decomposition: Trace | None = node.meta.get("decomposition")
        if decomposition is None:
            return super().convert(node)
        operands: list[Node] = []  # in order and with repeats, unlike `all_input_nodes`
        map_arg((node.args, node.kwargs), operands.append)
        tensors = [operand for operand in operands if not is_number(operand)]
        for placeholder, operand in zip(decomposition.inputs, tensors, strict=True):
            self.results[placeholder] = self.results[operand]

        varying = {x for x in decomposition.inputs if isinstance(self.results[x], Value)}
        for part in decomposition.graph.nodes:
            if is_number(part):
                if not isinstance(part.meta["val"], torch.SymInt):
                    raise UnsupportedError("its decomposition takes a float that varies")
                self._add_number(part)
                varying.add(part)
            elif part.op != "call_function":
                continue
            elif varying.isdisjoint(part.all_input_nodes):
                self.results[part] = run_in_torch(part, self.results)
            else:
                self.call(part)
                varying.add(part)
        results = map_arg(decomposition.results, self.results.__getitem__)
        return decomposition.structure.unflatten(results)


def _stops_gradient(node: Node) -> bool:
    """Tells whether the op ran under `no_grad`, on an operand that may need a gradient."""
    return not ran_with_gradients(node) and any(
        may_need_gradient(root(operand)) or operand.meta.get("needs_grad")
        for operand in node.all_input_nodes
    )


def _operands_saved_by_torch(node: Node) -> list[Node]:
    """Finds the operands that autograd saves for an op, by running it on tensors without data."""
    saved: set[int] = set()

    def pack(x: torch.Tensor) -> None:
        saved.add(storage_id(x))

    numbers = {x: hint_of(x.meta["val"]) for x in node.all_input_nodes if is_number(x)}
    tensors = [x for x in node.all_input_nodes if x not in numbers]
    examples = {x: example_of(x).requires_grad_(may_need_gradient(x)) for x in tensors}
    # If the op cannot run like that, its operands are copied, which is always safe.
    with suppress(Exception), torch.enable_grad(), saved_tensors_hooks(pack, lambda x: x):
        run_in_torch(node, examples | numbers)
    return [operand for operand, x in examples.items() if storage_id(x) in saved]


class Segment:
    """Collects ops with `add`, and then becomes a step of a plan."""

    def __init__(self, translation: TraceTranslation, device: torch.device) -> None:
        self.translation, self.device = translation, device
        self.nodes: list[Node] = []
        # These two grow as ops are added.
        self.inputs, self.weights = translation.inputs, translation.weights

    def add(self, node: Node) -> None:
        self.translation.add(node)
        self.nodes.append(node)

    def is_worthwhile(self, least_bytes: int) -> bool:
        """Tells whether it has a convolution or a product, or else moves so many bytes."""
        if any(node.op.is_product for node in self.translation.graph.network.all_nodes()):
            return True
        examples = [x.meta["val"] for node in self.nodes for x in (node, *node.all_input_nodes)]
        return sum(map(bytes_of, filter(torch.is_tensor, examples))) >= least_bytes

    def as_step(self, outputs: Sequence[Node], trace: Trace, options: Options) -> ProgramStep:
        """Returns the step that gives these of its nodes."""
        graph, sizes = self.translation.graph, self.translation.known.sizes
        for node in outputs:
            graph.output(self.translation.results[node], layout=layout_of(node))
        carrier = None
        if sizes:
            shape = [*(Code(python_text(expr)) for expr in sizes), 0]
            carrier = TensorForm(
                SizeFormula.of((shape, [1] * len(shape))), torch.uint8, self.device
            )

        if options.precision == "float32":
            options = replace(options, precision=self._autocast_precision())
        code: Runner | Differentiable
        first = 1 if carrier else 0  # the position in the graph of the first of `inputs`
        wrt = [position for position, x in enumerate(self.inputs, first) if may_need_gradient(x)]
        if wrt:
            savable = [*range(first), *(first + n for n in self._inputs_saved_by_torch())]
            code = Differentiable(graph, self.device, wrt, savable, options)
        else:
            code = Runner(graph, self.device, options, list(self.weights.values()))
        return ProgramStep(
            code,
            weights=[node.name for node in self.weights],
            inputs=[node.name for node in self.inputs],
            floats=[node.name for node in self.inputs if is_number(node)],
            outputs=[node.name for node in outputs],
            forms=[(TensorForm.of(y), None if wrt else mode_change(y, trace)) for y in outputs],
            carrier=carrier,
        )

    def _autocast_precision(self) -> Precision:
        """Returns the dtype in which autocast has put all of its layers, or else float32.

        torch rounds their operands to that, so the program may too, for a GPU's tensor cores.
        """
        layers = [node.meta["val"] for node in self.nodes if is_layer_name(op_name(node))]
        dtypes = {x.dtype for x in tensors_in(layers)}
        is_narrow = dtypes in ({torch.float16}, {torch.bfloat16})
        if is_narrow and any(node.meta.get("autocast") for node in self.nodes):
            return precision(dtypes.pop())
        return "float32"

    def _inputs_saved_by_torch(self) -> list[int]:
        """Finds the inputs that torch would save, and that the caller may thus not overwrite."""
        input_roots = set(map(root, self.inputs))
        saved: set[Node] = set()
        for node in self.nodes:
            reads_input = not input_roots.isdisjoint(read_roots(node))
            if reads_input and node.meta.get("needs_grad") and node.target is not operator.getitem:
                saved.update(map(root, _operands_saved_by_torch(node)))
        return [position for position, node in enumerate(self.inputs) if root(node) in saved]
