"""A graph as one node of torch's autograd, with a compiled program for each direction.

With `create_graph=True` the backward graph is itself such a node, so any order works.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import torch

from tinyconv.compiler.options import Options
from tinyconv.dynamo.running import Maker, Runner, on_device, recycling
from tinyconv.dynamo.screening import is_plain
from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.graph import Network, Node, Output
from tinyconv.ir.names import Namer
from tinyconv.passes.gradients import differentiate, upstream, varying
from tinyconv.passes.gradients.saving import (
    as_input,
    backward_half,
    choose_saved,
    heavy_last,
    natural_layouts,
    without,
)
from tinyconv.passes.graph.padding import canonicalize_padding
from tinyconv.passes.graph.rewriter import eliminate_dead_code

Places = tuple[int, ...]
Tensors = Sequence[torch.Tensor]


def _torch_keeps(network: Network, node: Node) -> bool:
    """Whether torch saves an input too, so that a program cannot count on overwriting it."""
    return any(
        isinstance(reader.op, ops.Conv | ops.ConvTranspose | ops.Linear | ops.Matmul)
        or reader.op == ops.Elementwise("mul")
        or (isinstance(reader.op, ops.BatchNorm) and node.name not in reader.inputs[1:3])
        for reader in network.readers(node)
    )


class Differentiable:
    """Inputs go by place: those `wanted` need gradients, and `parameters` hold still until then."""

    def __init__(
        self,
        network: Network,
        device: torch.device,
        wanted: Collection[int],
        parameters: Collection[int] = (),
        makers: Sequence[Maker] = (),
        **options: Any,
    ) -> None:
        self.network = network = canonicalize_padding(network)
        self.device, self.options, self.wanted = device, options, wanted
        self.backward, self.again = cache(self._backward), cache(self._again)
        active = varying(network, [network.inputs[place].name for place in wanted])
        self.active = tuple(n for n, o in enumerate(network.outputs) if o.value in active)

        seeds = [network.outputs[place] for place in self.active]
        joint = differentiate(network, seeds, [network.inputs[place].name for place in wanted])
        self.joint = joint = eliminate_dead_code(joint)
        self.cotangents = [node.name for node in joint.inputs[len(network.inputs) :]]
        with on_device(device):
            self.target = Options(device.type).resolve().target
        layouts, saved = natural_layouts(joint, self.target), choose_saved(joint, self.cotangents)

        # A result is never kept itself, since the caller may write to it.
        self.held = [
            place
            for place, node in enumerate(network.inputs)
            if node.name in saved and (place in parameters or _torch_keeps(network, node))
        ]
        held = [network.inputs[place] for place in self.held]
        made = [as_input(joint[name], layouts[name]) for name in saved if joint[name] not in held]
        self.saved, size = held + made, sum(node.type.bytes for node in made)
        # Unless the last gradients could take that memory, it is kept for the next step.
        if 4 * self.backward(self.active)[0].late_bytes < size and makers and device.type == "cpu":
            makers = [*makers, *(recycling(node.type) for node in made)]
        self.forward = Runner(self._saving(made), device, makers, **options)

    def _saving(self, made: Sequence[Node]) -> Graph:
        network, new_name = self.network, Namer({output.name for output in self.network.outputs})
        nodes = network.by_name | {
            n.name: n for n in self.joint.nodes if n.name not in self.cotangents
        }
        outputs = (Output(new_name("saved"), node.name, node.type.layout) for node in made)
        both = Network(tuple(nodes.values()), (*network.outputs, *outputs))
        return Graph().with_network(eliminate_dead_code(both))

    def _seeded(self, seeded: Places) -> tuple[Network, list[int]]:
        """The gradients if only some outputs have cotangents, and the inputs that those reach."""
        reached = upstream(self.network, [self.network.outputs[place].value for place in seeded])
        pairs = zip(self.wanted, self.joint.outputs, strict=True)
        outputs = {place: o for place, o in pairs if self.network.inputs[place].name in reached}
        absent = [
            name
            for place, name in zip(self.active, self.cotangents, strict=True)
            if place not in seeded
        ]
        joint = Network(self.joint.nodes, tuple(outputs.values()))
        return without(joint, self.cotangents, absent), list(outputs)

    def _backward(self, seeded: Places) -> tuple[_Relay, list[int]]:
        joint, places = self._seeded(seeded)
        given = [node.name for node in joint.inputs[len(self.network.inputs) :]]
        return _Relay(backward_half(joint, given, self.saved), self), places

    def _again(self, seeded: Places, wanted: Places) -> tuple[Differentiable, list[int]]:
        joint, places = self._seeded(seeded)
        return Differentiable(joint, self.device, wanted, **self.options), places

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        with torch.enable_grad():
            return _Node.apply(self, *inputs)  # type: ignore[no-any-return]


class _Relay:
    """A backward network as programs that run in turn, with only what they need kept between."""

    def __init__(self, network: Network, owner: Differentiable) -> None:
        pieces = heavy_last(network, owner.target) if network.outputs else []
        self.runners = [
            Runner(Graph().with_network(p), owner.device, **owner.options) for p in pieces
        ]
        self.late_bytes = sum(p[name].type.bytes for p in pieces[1:] for name in p.results)
        self.reads = [[node.name for node in piece.inputs] for piece in pieces]
        self.writes = [piece.outputs for piece in pieces]
        self.inputs, self.outputs = [node.name for node in network.inputs], network.outputs

    def __call__(self, given: list[torch.Tensor]) -> Tensors:
        """It empties `given`."""
        values, results = dict(zip(self.inputs, given, strict=True)), dict[Output, torch.Tensor]()
        given.clear()
        for run, reads, writes in zip(self.runners, self.reads, self.writes, strict=True):
            values = {name: values[name] for name in reads}
            made = run(*values.values())
            values.update((output.value, x) for output, x in zip(writes, made, strict=True))
            results.update(zip(writes, made, strict=True))
        return [results[output] for output in self.outputs]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Differentiable, *inputs: torch.Tensor) -> Tensors:
        made, count = graph.forward(*inputs), len(graph.network.outputs)
        ctx.save_for_backward(*(inputs[place] for place in graph.held), *made[count:])
        ctx.mark_non_differentiable(*(made[n] for n in range(count) if n not in graph.active))
        ctx.set_materialize_grads(False)
        ctx.graph, ctx.inputs, ctx.kept = graph, inputs, ()
        ctx.versions = [x.is_inference() or x._version for x in inputs]
        return tuple(made[:count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[torch.Tensor | None, ...]:
        if all(dy is None for dy in cotangents):  # a later program only lists it among its inputs
            return (None,) * (1 + len(ctx.versions))
        graph, saved, inputs = ctx.graph, list(ctx.kept or ctx.saved_tensors), ctx.inputs
        seeded = tuple(place for place in graph.active if cotangents[place] is not None)
        given = [cotangents[place] for place in seeded]
        if not all(map(is_plain, given)):
            raise UnsupportedError("tinyconv's backward pass takes only plain, dense gradients")
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            # In torch, a result that had no part in this pass could still have one of its own.
            ctx.inputs, ctx.kept = (None, ()) if seeded == graph.active else (inputs, [*saved])
            ctx.maybe_clear_saved_tensors()
        if torch.is_grad_enabled() and graph.backward(seeded)[1]:
            wanted = tuple(n for n, x in enumerate([*inputs, *given]) if x.requires_grad)
            again, places = graph.again(seeded, wanted)
            _check_unchanged(again.network, inputs, ctx.versions)
            gradients = again(*inputs, *given)
        else:
            relay, places = graph.backward(seeded)
            saved += given
            gradients = relay(saved)
        return None, *map(dict(zip(places, gradients, strict=True)).get, range(len(ctx.versions)))


def _check_unchanged(network: Network, inputs: Tensors, versions: Sequence[int]) -> None:
    for node, x, version in zip(network.inputs, inputs, versions, strict=False):
        if network.readers(node) and (x.is_inference() or x._version) != version:
            raise RuntimeError(
                "with create_graph=True, tinyconv computes the forward pass again, but one of its "
                f"inputs, of shape {tuple(x.shape)}, has been modified by an inplace operation"
            )
