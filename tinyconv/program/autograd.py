"""Makes a call a node of torch's autograd, so that no input is silently detached.

A program's backward pass is the program of `tc.grad`, compiled when it is first needed. That is a
`Program` too, so any order works. What has no backward pass is refused only if one reaches it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn, cast

import numpy as np

from tinyconv.compiler.core import Compiled, real_input
from tinyconv.compiler.options import Options
from tinyconv.errors import Error, UnsupportedError
from tinyconv.frontends.arguments import is_tensor
from tinyconv.frontends.builder.graph import Graph, Port
from tinyconv.ir.arrays import exactly, to_tensor
from tinyconv.ir.dtypes import FLOATS
from tinyconv.passes.gradients import upstream, varying
from tinyconv.tools.transforms.gradients import grad

Places = tuple[int, ...]
Backward = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]
"""Takes the saved tensors and each result's cotangent or None, and gives each source's gradient."""


def has_tangent(x: Any) -> bool:
    forward_ad = sys.modules["torch"].autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


def tracked_inputs(given: Sequence[Any], ports: Sequence[Port]) -> Places:
    """Finds the inputs that need gradients. One with a forward-mode tangent is refused."""
    places = []
    for place, x in enumerate(given):
        if is_tensor(x) and ports[place].dtype in FLOATS:
            if has_tangent(x):
                raise UnsupportedError(
                    f"input {ports[place].name!r} has a forward-mode tangent, but a program "
                    "is only differentiated in reverse mode; detach it"
                )
            if x.requires_grad and sys.modules["torch"].is_grad_enabled():
                places.append(place)
    return tuple(places)


@cache
def _node_class() -> Any:
    import torch

    class Tinyconv(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, call: tuple[Any, ...], *sources: Any) -> tuple[Any, ...]:
            results, active, saved, ctx.gradients_for = call
            ctx.save_for_backward(*saved)
            ctx.mark_non_differentiable(*(y for n, y in enumerate(results) if n not in active))
            ctx.set_materialize_grads(False)
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
            if all(dy is None for dy in cotangents):
                return (None,) * len(ctx.needs_input_grad)
            return None, *ctx.gradients_for(ctx.saved_tensors, cotangents)

    return Tinyconv


def _attach(
    results: Sequence[Any],
    active: Collection[int],
    sources: Sequence[Any],
    saved: Sequence[Any],
    backward: Backward,
) -> list[Any]:
    """Gives the results as tensors, of which the `active` ones lead back to `sources`."""
    call = list(map(to_tensor, results)), active, saved, backward
    return list(_node_class().apply(call, *sources))


def without_backward(results: list[Any], sources: Sequence[Any], what: str) -> list[Any]:
    """Ties results to the tensors that need gradients, by a backward pass that raises."""
    if not (sources and sys.modules["torch"].is_grad_enabled()):
        return results

    def refuse(*_: object) -> NoReturn:
        raise UnsupportedError(
            f"{what} has no backward pass; call the program of the whole graph, or detach the input"
        )

    tensors = list(map(to_tensor, results))
    floats = [place for place, y in enumerate(tensors) if y.is_floating_point()]
    return _attach(tensors, floats, sources, (), refuse)


def _snapshot(x: Any, port: Port) -> Any:
    """Gives a tensor to save. Autograd would not notice a write to an array, so that is copied."""
    if not is_tensor(x):
        return to_tensor(exactly(real_input(x, port), port.dtype))
    return x.clone() if x.is_inference() else x


class Gradients:
    """Holds a program's backward programs for the inputs at the places `wanted`."""

    def __init__(
        self, program: Compiled, wanted: Places, compile: Callable[[Graph, Options], Any]
    ) -> None:
        self._graph, self._wanted, self._compile = program.graph_as_passed, wanted, compile
        self._options, self._ports = replace(program.options, decisions=()), program.inputs
        self._has_late_passes = bool(program.late_passes)
        self._programs: dict[Places, tuple[Any, set[str]]] = {}
        network = self._graph.network
        self._names = [network.inputs[place].name for place in wanted]
        self.active = tuple(n for n, port in enumerate(program.outputs) if port.dtype in FLOATS)
        self._read = list(range(len(self._ports)))
        varies = varying(network, self._names)
        active = tuple(n for n in self.active if network.outputs[n].value in varies)
        try:
            backward = self._backward(active or self.active)[0].graph.network
        except Error:  # A backward pass that meets the problem raises it again.
            return
        self.active = active
        self._read = [
            place
            for place, node in enumerate(backward.inputs[: len(self._ports)])
            if backward.readers(node)
        ]

    def _backward(self, seeded: Places) -> tuple[Any, set[str]]:
        """Gives the program for some outputs' cotangents, and the values that those reach."""
        if self._has_late_passes:
            raise UnsupportedError("a program with passes after a built-in stage has no backward")
        if seeded not in self._programs:
            graph, network = self._graph, self._graph.network
            outputs = tuple(network.outputs[place] for place in seeded)
            forward = graph.with_network(replace(network, outputs=outputs))
            forward.writes = {}  # The new value of a written input has a cotangent too.
            backward = grad(forward, self._names)
            reached = upstream(network, [output.value for output in outputs])
            self._programs[seeded] = self._compile(backward, self._options), reached
        return self._programs[seeded]

    def attach(self, results: list[Any], given: Sequence[Any]) -> list[Any]:
        """Gives the results of a call as tensors that lead back to its inputs."""
        if not self.active:
            return results
        shapes = [tuple(np.shape(x)) for x in given]
        sources = [given[place] for place in self._wanted]
        devices = [x.device for x in sources]

        def backward(saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            seeded = tuple(place for place in self.active if cotangents[place] is not None)
            program, reached = self._backward(seeded)
            seeds, inputs = (
                [cotangents[n] for n in seeded],
                dict(zip(self._read, saved, strict=True)),
            )
            for place, port in enumerate(self._ports):
                if place not in inputs:  # Only its shape matters.
                    dtype = getattr(sys.modules["torch"], port.dtype)
                    inputs[place] = seeds[0].new_zeros(shapes[place], dtype=dtype)
            found = program(*(inputs[place] for place in sorted(inputs)), *seeds)
            gradients = cast(Sequence[Any], found if isinstance(found, tuple) else [found])
            return [
                gradient.to(device) if name in reached else None
                for gradient, device, name in zip(gradients, devices, self._names, strict=True)
            ]

        saved = [_snapshot(given[place], self._ports[place]) for place in self._read]
        return _attach(results, self.active, sources, saved, backward)
