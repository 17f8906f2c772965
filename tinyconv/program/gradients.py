"""Compiles a program's backward pass, for a call whose inputs need gradients.

It is the program of `tc.grad`, compiled when it is first needed. That is a `Program` too, so any
order works. What has no backward pass is refused only if one reaches it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tinyconv.compiler.core import Compiled
from tinyconv.compiler.inputs import real_input
from tinyconv.compiler.options import Options
from tinyconv.errors import Error, UnsupportedError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.frontends.signature import Port
from tinyconv.ir.arrays import exactly, is_tensor, to_tensor
from tinyconv.ir.dtypes import FLOATS
from tinyconv.passes.gradients.flow import upstream, varying
from tinyconv.program.autograd import Positions, attach
from tinyconv.tools.transforms.gradients import grad


def _tensor_to_save(x: Any, port: Port) -> Any:
    """Returns an input as a tensor to save. It is a copy if autograd could not notice a write."""
    if not is_tensor(x):
        return to_tensor(exactly(real_input(x, port), port.dtype))
    return x.clone() if x.is_inference() else x


class _BackwardProgram(NamedTuple):
    """Holds the program of `tc.grad` for some of the outputs."""

    program: Any
    reached: set[str]  # the names of the values on which those outputs depend


class Gradients:
    """Holds a program's backward programs, for the inputs at the positions `wrt`.

    There is one for each set of outputs that a backward pass has *seeded* with cotangents.
    `compile` makes a `Program`, a class that this module lies below.
    """

    def __init__(
        self, program: Compiled, wrt: Positions, compile: Callable[[Graph, Options], Any]
    ) -> None:
        self._graph = program.graph_after_user_passes
        self._ports = program.inputs
        self._has_late_passes = bool(program.late_passes)
        self._options = replace(program.options, schedules=())
        self._compile = compile
        self._programs: dict[Positions, _BackwardProgram] = {}
        network = self._graph.network
        self._wrt = wrt
        self._wrt_names = [network.inputs[position].name for position in wrt]

        # `self.active` will list the outputs that get a history.
        floats = tuple(n for n, port in enumerate(program.outputs) if port.dtype in FLOATS)
        varies = varying(network, self._wrt_names)
        active = tuple(n for n in floats if network.outputs[n].value in varies)
        try:
            backward = self._backward_program(active or floats).program.graph.network
        except Error:
            # Nothing is known, so assume the most. A backward pass will raise the error again.
            self.active = floats
            self._saved_inputs = list(range(len(self._ports)))
        else:
            self.active = active
            forward_inputs = backward.inputs[: len(self._ports)]
            self._saved_inputs = [n for n, x in enumerate(forward_inputs) if backward.readers(x)]

    def _backward_program(self, seeded: Positions) -> _BackwardProgram:
        """Returns the program that takes these outputs' cotangents. It is compiled once."""
        if self._has_late_passes:
            raise UnsupportedError("a program with passes after a built-in stage has no backward")
        if seeded not in self._programs:
            network = self._graph.network
            outputs = tuple(network.outputs[position] for position in seeded)
            forward = self._graph.with_network(replace(network, outputs=outputs))
            forward.writes = {}  # The new value of a written input has a cotangent too.
            program = self._compile(grad(forward, self._wrt_names), self._options)
            reached = upstream(network, [output.value for output in outputs])
            self._programs[seeded] = _BackwardProgram(program, reached)
        return self._programs[seeded]

    def attach(self, results: list[Any], inputs: Sequence[Any], key: int) -> list[Any]:
        """Returns the results of the call with `key` as tensors that lead back to its inputs."""
        if not self.active:
            return results
        sources = [inputs[position] for position in self._wrt]
        # The closure holds only these facts about the inputs, and none of the tensors.
        shapes = [tuple(np.shape(x)) for x in inputs]
        devices = [x.device for x in sources]

        def backward(saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            seeded = tuple(n for n in self.active if cotangents[n] is not None)
            seeds = [cotangents[position] for position in seeded]
            program, reached = self._backward_program(seeded)
            arguments = [*self._forward_inputs(saved, shapes, seeds[0]), *seeds]
            gradients = program.call_with_key(arguments, key)
            return [
                gradient.to(device) if name in reached else None
                for gradient, device, name in zip(gradients, devices, self._wrt_names, strict=True)
            ]

        saved = [_tensor_to_save(inputs[n], self._ports[n]) for n in self._saved_inputs]
        return attach(results, self.active, sources, saved, backward)

    def _forward_inputs(
        self, saved: Sequence[Any], shapes: Sequence[tuple[int, ...]], seed: Any
    ) -> list[Any]:
        """Returns all of a call's inputs, with zeros for those of which only the shape matters."""
        inputs = dict(zip(self._saved_inputs, saved, strict=True))
        for position, port in enumerate(self._ports):
            if position not in inputs:
                dtype = getattr(sys.modules["torch"], port.dtype)
                inputs[position] = seed.new_zeros(shapes[position], dtype=dtype)
        return [inputs[position] for position in sorted(inputs)]
