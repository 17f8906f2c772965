"""Compiles a graph once for weights that change, and packs each new set of them.

    %w = input()           ->    %w = constant()     a variable of a tape (see ir/tapes.py)
    %y = conv(%x, %w)            %y = conv(%x, %w)

The passes treat the weights as they treat any constants, so the code is as fast. What they compute
from them, and each decision that rests on their values, goes onto the tape. To load other weights
is to replay the tape and to run the native prepacker. Only if a decision comes out differently is
the graph compiled again, to a further *variant*.

A load imports the compiler only to compile, so that an unpickled program starts at once.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from tinyconv.compiler.options import Options
from tinyconv.errors import GraphError, InputError, UnsupportedError
from tinyconv.forks import IMPORTING
from tinyconv.ir.frozen import cached_property
from tinyconv.ir.tapes import Tape, TapeStep, Values, replay
from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu.artefact import Artefact
from tinyconv.runtime.cpu.backend import CpuBackend
from tinyconv.runtime.cpu.executable import Executable, link_program
from tinyconv.runtime.cpu.host import is_runnable

if TYPE_CHECKING:
    from tinyconv.compiler.entries import GeneratedCode
    from tinyconv.frontends.builder.graph import Graph
    from tinyconv.ir.evaluate import Array
    from tinyconv.ir.graph import Node
    from tinyconv.ir.lazy_arrays import Data
    from tinyconv.runtime.backend import Backend
    from tinyconv.runtime.cpu.jit import Library

# Quantised weights decide much of their code, so each set of them may need a variant.
MOST_VARIANTS = 4


class _Weight(NamedTuple):
    """Describes an input that becomes a constant."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...]  # of its axes in memory, as the input's layout has them

    @staticmethod
    def of(graph_inputs: dict[str, Node], name: str) -> _Weight:
        if name not in graph_inputs:
            raise GraphError(f"the weight {name!r} is no input of the graph")
        type_ = graph_inputs[name].type
        if type_.is_dynamic:
            raise UnsupportedError(f"the weight {name!r} has the dynamic shape {type_.shape}")
        return _Weight(name, type_.shape, type_.dtype, type_.layout.order)

    def stored(self, array: Array) -> Array:
        """Returns a value with its axes in that order. It copies only one that lies otherwise."""
        if array.shape != self.shape or array.dtype != self.dtype:
            raise InputError(
                f"the weight {self.name!r} is {array.dtype} of shape {array.shape}, "
                f"and must be {self.dtype} of shape {self.shape}"
            )
        array = array.transpose(self.order)
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


@dataclass(frozen=True)
class _Variant:
    """The code for all the weights on which the passes decide alike."""

    steps: tuple[TapeStep, ...]
    artefact: Artefact  # Some of its sources are variables.

    @cached_property
    def library(self) -> Library:
        return link_program(self.artefact.code)

    def load(self, values: Values, checked: bool) -> CpuBackend:
        code, weights = self.artefact
        threads = code.cpu.threads

        def prepack() -> Array:
            sources = list(map(values.array, weights.prepacking.sources))
            prepacking = weights.prepacking._replace(sources=sources)
            return Artefact(code, weights._replace(prepacking=prepacking)).prepacked(threads)

        return CpuBackend(code.cpu, checked, Executable(code, prepack, threads, self.library))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Variant, (self.steps, self.artefact)


class Repackable:
    """A graph in which the inputs named in `weights` become constants, anew with each `load`.

    It holds none of their values. A pickle has its machine code, which only the same release on the
    same kind of machine may read. Several threads may load at once.
    """

    def __init__(self, graph: Graph, weights: Sequence[str], options: Options) -> None:
        network = graph.network
        inputs = {node.name: node for node in network.inputs}
        self.options = options
        self.compilations = 0  # how many it has taken in this process
        self._weights = [_Weight.of(inputs, name) for name in weights]
        self._graph: Graph | bytes | None = graph.with_network(network)  # A pickle has it as bytes.
        self._is_built_in = all(node.op.is_built_in for node in network.all_nodes())
        self._variants: tuple[_Variant, ...] = ()  # the latest first

    def load(self, arrays: Sequence[Array]) -> Backend:
        """Returns a back end that has these values of the weights, and takes the other inputs.

        The arrays have the weights' logical shapes. They are neither kept nor written.
        """
        if len(arrays) != len(self._weights):
            raise InputError(f"got {len(arrays)} arrays for {len(self._weights)} weights")
        stored = list(map(_Weight.stored, self._weights, arrays))
        for variant in self._variants:
            if values := replay(variant.steps, stored):
                return variant.load(values, self.options.checked)
        return self._compile(stored)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Compiles a graph with no weights by the end of the block, and during it if that pays."""
        if self._weights or self._variants or self.options.target != "cpu":
            yield
            return
        with IMPORTING:
            from tinyconv.compiler.compiling import generating_code

        with generating_code(self._with_constants(()), self.options) as generated:
            yield
            self._compile((), generated)

    def _compile(
        self, stored: Sequence[Array], generated: Callable[[], GeneratedCode] | None = None
    ) -> Backend:
        with IMPORTING:
            from tinyconv.compiler.compiling import compile_graph, generate_code
            from tinyconv.runtime.cpu.weights import stored_weights

        self.compilations += 1
        target = self.options.resolve().target
        if not (isinstance(target, Cpu) and is_runnable(target)):
            copies = [array.copy() for array in stored]
            return compile_graph(self._with_constants(copies), self.options).backend

        tape = Tape(stored)
        values = tape.values
        try:
            graph = self._with_constants(tape.weights)
            outline, code = generated() if generated else generate_code(graph, self.options)
            weights = stored_weights(outline, target)
        finally:
            steps = tape.close()
        variant = _Variant(steps, Artefact(code, weights))
        self._variants = (variant, *self._variants)[:MOST_VARIANTS]
        return variant.load(values, self.options.checked)

    def _with_constants(self, stored: Sequence[Data]) -> Graph:
        """Returns the graph with constants in the place of the weights."""
        with IMPORTING:
            from tinyconv.ir import ops
            from tinyconv.ir.ops.base import constant_of
            from tinyconv.passes.graph.constants import folded

        graph = self._graph
        graph = cast("Graph", pickle.loads(graph) if isinstance(graph, bytes) else graph)
        network = graph.network
        nodes = dict(network.by_name)
        for (name, _, _, order), data in zip(self._weights, stored, strict=True):
            if list(order) != sorted(order):
                data = folded(ops.Permute(tuple(map(int, np.argsort(order)))), data)
            op = constant_of(data)
            nodes[name] = replace(nodes[name], op=op, type=op.infer())
        return graph.with_network(replace(network, nodes=tuple(nodes.values())))

    def __getstate__(self) -> dict[str, Any]:
        """Stores the graph as bytes, which only a compilation reads, unless none can follow."""
        # Nothing could tell when the formula of a user's op has changed.
        variants = self._variants if self._is_built_in else ()
        graph = self._graph
        if variants and not self._weights:
            graph = None
        elif not isinstance(graph, bytes):
            graph = pickle.dumps(graph)
        return vars(self) | {"compilations": 0, "_graph": graph, "_variants": variants}
