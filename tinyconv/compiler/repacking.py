"""Compiles a graph once for weights that change, and packs each new set of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tinyconv.compiler.compiling import compile_graph
from tinyconv.compiler.options import Options
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.runtime.backend import Backend


class Repackable:
    """A graph in which the inputs named in `weights` become constants, anew with each `load`."""

    def __init__(self, graph: Graph, weights: Sequence[str], options: Options) -> None:
        self._graph, self._weights, self._options = graph, tuple(weights), options

    def load(self, arrays: Sequence[Array]) -> Backend:
        """Returns a back end that has these values of the weights, and takes the other inputs."""
        network = self._graph.network
        nodes = dict(network.by_name)
        for name, array in zip(self._weights, arrays, strict=True):
            op = ops.Constant(np.array(array, order="C"))
            nodes[name] = replace(nodes[name], op=op, type=op.infer())
        graph = self._graph.with_network(replace(network, nodes=tuple(nodes.values())))
        return compile_graph(graph, self._options).backend
