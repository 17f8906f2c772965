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
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.bodies import has_body
from tinyconv.frontends.onnx.call import CONVERTERS
from tinyconv.frontends.onnx.model import ModelPart
from tinyconv.frontends.onnx.obstacles import NO_CONVERTER, Obstacle, refusal
from tinyconv.frontends.onnx.protos import GraphProto, ModelProto, NodeProto
from tinyconv.frontends.onnx.stand_ins import StandIns
from tinyconv.frontends.onnx.translation import SHAPE_READERS, OnnxTranslator, user_converter_for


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
        self._open_nodes: list[NodeProto] = []  # the node in hand, after those that contain it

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
        op_type = models.op_type(node)
        varying = [name for name in models.reads(node) if _varies(self.tensors[name])]
        is_random = op_type.startswith(models.RANDOM_PREFIXES)
        varies = is_random or (bool(varying) and op_type not in SHAPE_READERS)
        # An If may read what is unknown in its branches, since their nodes come here in turn.
        needed = filter(None, node.input) if op_type == "If" else models.reads(node)
        is_well_formed = True
        if varies and (reason := _reason_by_op(node, self._opsets)):
            self._note(op_type, _name_of(node), reason)
        elif not any(isinstance(self.tensors[name], _Unimported) for name in needed):
            noted_before = len(self._obstacles)
            error = self._try_node(node)
            if error is None:
                return
            is_well_formed = isinstance(error, UnsupportedError)
            # A stand-in may be what makes a node invalid, or an If's branches disagree.
            if len(self._obstacles) == (noted_before if is_well_formed else 0):
                self._note(op_type, _name_of(node), _reason(error, node.op_type), error)

        found = {}
        if is_well_formed:
            self._survey_subgraphs(node, varies)
            found = self._stand_ins.for_outputs(node, self.tensors) if varies else {}
        for name in filter(None, node.output):
            self.tensors[name] = found.get(name, _Unimported(varies))

    def _try_node(self, node: NodeProto) -> Error | None:
        """Translates a node, and returns the error if that fails."""
        self._open_nodes.append(node)
        try:
            super().add_node(node)
        except (UnsupportedError, GraphError) as error:
            if isinstance(error, DynamicChannelsError) and error.fixed:
                raise  # The graph is built again, with numbers for those sizes.
            return error
        finally:
            self._open_nodes.pop()
        return None

    def _survey_subgraphs(self, node: NodeProto, varies: bool) -> None:
        """Looks for obstacles in the branches or the body of a node that was not translated."""
        conditions = map(self.tensors.get, node.input)
        if node.op_type == "If" and any(isinstance(x, Value) for x in conditions):
            return  # The attempt to translate it has been through both branches.
        subgraphs: list[GraphProto] = [a.g for a in node.attribute if a.HasField("g")]
        self._open_nodes.append(node)
        try:
            for subgraph in subgraphs:
                with suppress(Error, KeyError):  # The model is refused in any case.
                    self._subgraph(subgraph, [_Unimported(varies)] * len(subgraph.input))
        finally:
            self._open_nodes.pop()

    def _note(self, op_type: str, name: str, reason: str, error: Error | None = None) -> None:
        owners = tuple((owner.op_type, _name_of(owner)) for owner in self._open_nodes)
        self._obstacles.setdefault(Obstacle(op_type, name, reason, owners), error)


def _varies(tensor: Any) -> bool:
    return tensor.varies if isinstance(tensor, _Unimported) else isinstance(tensor, Value)


def _name_of(node: NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def _reason_by_op(node: NodeProto, opsets: Mapping[str, int]) -> str | None:
    """Says why no node of this op can be imported if it varies from call to call, if that is so."""
    op_type = models.op_type(node)
    if op_type in CONVERTERS or op_type == "If" or user_converter_for(node):
        return None
    return None if has_body(node, opsets) else NO_CONVERTER


def _reason(error: Error, label: str) -> str:
    """Returns an error's message, without the label and the name that the builder puts first."""
    return re.sub(rf"^{re.escape(label)} (['\"]).*?\1: ", "", str(error))
