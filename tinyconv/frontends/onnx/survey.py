"""Translates a model without stopping at what is refused, so that one error can name all of it.

Each output of a refused node is replaced by one of two things:

- A *stand-in*, which is an extra input of the graph, if its type can be had (stand_ins.py). Later
  nodes then go through their converters, which may refuse them too.
- `_Unimported`, otherwise. A node that reads one is only checked for having a converter or a body.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tinyconv.errors import Error, GraphError, UnsupportedError
from tinyconv.frontends.builder.channels import DynamicChannelsError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.frontends.onnx import containers
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.bodies import has_body
from tinyconv.frontends.onnx.branches import BRANCHES, fixed_condition
from tinyconv.frontends.onnx.call import CONVERTERS, OnnxCall
from tinyconv.frontends.onnx.loops import sample_inputs
from tinyconv.frontends.onnx.model import ModelPart
from tinyconv.frontends.onnx.obstacles import NO_CONVERTER, Obstacle, refusal
from tinyconv.frontends.onnx.protos import GraphProto, ModelProto, NodeProto
from tinyconv.frontends.onnx.stand_ins import StandIns
from tinyconv.frontends.onnx.translation import (
    MALFORMED,
    SHAPE_READERS,
    OnnxTranslator,
    user_converter_for,
)


@dataclass(frozen=True)
class _Unimported:
    """Stands for a tensor that could not be translated, and whose type is not known either."""

    varies: bool  # whether it depends on the elements of an input


class Survey(OnnxTranslator):
    """Builds a graph as its base class does, but notes each refusal and goes on."""

    def __init__(self, model: ModelProto, part: ModelPart, fixed_sizes: Mapping[str, int]) -> None:
        super().__init__(model, part.inputs, part.outputs)
        self._stand_ins = StandIns(self.graph, model, fixed_sizes)
        self._obstacles: dict[Obstacle, Error | None] = {}  # each with what was raised for it
        self._open_nodes: list[NodeProto] = []  # those whose subgraphs hold the node in hand
        self._is_trying = False

    def finish(self) -> Graph:
        """Returns the graph, or raises an error that names all the obstacles."""
        if not self._obstacles:
            return self.graph
        (first, error), *others = self._obstacles.items()
        if error and not others and not first.owners:
            raise error
        raise refusal(list(self._obstacles)) from error

    def add_input(self, name: str, shape: Sequence[int | str] | None, dtype: Any) -> None:
        try:
            super().add_input(name, shape, dtype)
        except (UnsupportedError, GraphError) as error:
            self._note("input", name, _reason(error, "input"), error)
            self.tensors[name] = _Unimported(varies=True)

    def add_output(self, name: str) -> None:
        try:
            if not isinstance(self.tensors[name], _Unimported):
                super().add_output(name)
        except UnsupportedError as error:
            self._note("output", name, _reason(error, "output"), error)

    def add_node(self, node: NodeProto) -> None:
        if self._is_trying:  # The node that holds this one handles its errors, or fails as a whole.
            return super().add_node(node)
        op_type = models.op_type(node)
        operands = [self.tensors[name] for name in models.reads(node)]
        is_random = op_type.startswith(models.RANDOM_PREFIXES)
        varies = is_random or (any(map(_varies, operands)) and op_type not in SHAPE_READERS)
        error = None
        if varies and (reason := _reason_by_op(node, self._opsets)):
            self._note(op_type, _name_of(node), reason)
        elif not any(isinstance(operand, _Unimported) for operand in operands):
            error = self._try_node(node)
            if error is None:
                return

        noted_before = len(self._obstacles)
        self._survey_subgraphs(node, varies)
        is_well_formed = not isinstance(error, GraphError)
        # A stand-in, or a body's made-up inputs, may be what makes a node invalid.
        is_at_fault = is_well_formed or not (self._obstacles or self._open_nodes)
        if error and is_at_fault and len(self._obstacles) == noted_before:
            self._note(op_type, _name_of(node), _reason(error, node.op_type), error)
        found = self._stand_ins.for_outputs(node, self.tensors) if varies and is_well_formed else {}
        for name in filter(None, node.output):
            self.tensors[name] = found.get(name, _Unimported(varies))

    def _try_node(self, node: NodeProto) -> Error | None:
        """Translates a node, and returns the error if that fails."""
        self._is_trying = True
        try:
            super().add_node(node)
        except (UnsupportedError, GraphError) as error:
            if isinstance(error, DynamicChannelsError) and error.fixed:
                raise  # The graph is built again, with numbers for those sizes.
            return error
        finally:
            self._is_trying = False
        return None

    def _survey_subgraphs(self, node: NodeProto, varies: bool) -> None:
        """Looks for obstacles in the branches or the body of a node that was not translated."""
        subgraphs: dict[str, GraphProto] = {a.name: a.g for a in node.attribute if a.HasField("g")}
        if not subgraphs:
            return
        call = OnnxCall(self.graph, node, list(map(self.tensors.get, node.input)), self._opset)
        if node.op_type == "If" and (is_true := fixed_condition(call)) is not None:
            subgraphs.pop(BRANCHES[not is_true], None)
        self._open_nodes.append(node)
        try:
            for subgraph in subgraphs.values():
                inputs: list[Any] = [_Unimported(varies)] * len(subgraph.input)
                with suppress(Error, *MALFORMED):  # The model is refused in any case.
                    inputs = sample_inputs(call, subgraph) if varies and inputs else inputs
                with suppress(Error, *MALFORMED):
                    self._subgraph(subgraph, inputs)
        finally:
            self._open_nodes.pop()

    def _note(self, op_type: str, name: str, reason: str, error: Error | None = None) -> None:
        owners = tuple((owner.op_type, _name_of(owner)) for owner in self._open_nodes)
        self._obstacles.setdefault(Obstacle(op_type, name, reason, owners), error)


def _varies(tensor: Any) -> bool:
    return tensor.varies if isinstance(tensor, _Unimported) else containers.varies(tensor)


def _name_of(node: NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def _reason_by_op(node: NodeProto, opsets: Mapping[str, int]) -> str | None:
    """Says why no node of this op can be imported if it varies from call to call, if that is so."""
    op_type = models.op_type(node)
    if op_type in CONVERTERS or user_converter_for(node):
        return None
    return None if has_body(node, opsets) else NO_CONVERTER


def _reason(error: Error, label: str) -> str:
    """Returns an error's message, without the label and the name that the builder puts first."""
    return re.sub(rf"^{re.escape(label)} (['\"]).*?\1: ", "", str(error))
