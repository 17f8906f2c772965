"""Makes a compiled segment one node of torch's autograd, with a program for each direction.

    forward:   inputs               ->  results, and further results that are only saved
    backward:  saved, cotangents    ->  gradients of the inputs

All that the backward program reads goes through `save_for_backward`. That is an input only where
torch would save it too, and otherwise a further result of the forward program.

A backward pass need not reach every result. The *seeded* ones are those that get a cotangent, and
each such set has a backward program of its own. With `create_graph=True` the backward graph is
itself such a node, so any order works. Its gradients flow back through the further results, which
the caller never sees.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch

from tinyconv import torch_internals
from tinyconv.compiler.options import Options
from tinyconv.dynamo.fallback import is_plain
from tinyconv.dynamo.running import Allocator, Runner, on_device, recycling_allocator
from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir.graph import Network, Output
from tinyconv.ir.names import Namer
from tinyconv.ir.types import TensorType
from tinyconv.passes.gradients import differentiate, prepared
from tinyconv.passes.gradients.flow import upstream, varying
from tinyconv.passes.gradients.saving import (
    as_input,
    backward_half,
    choose_saved,
    heavy_last,
    unsaved_inputs,
    with_zero_cotangents,
)
from tinyconv.passes.graph.halves import widen_halves
from tinyconv.passes.graph.lookahead import estimate_layouts
from tinyconv.passes.graph.rewriter import eliminate_dead_code
from tinyconv.program.autograd import Positions

# The memory of saved values is kept for the next step if it is this many times that of the
# gradients which are computed last. Otherwise it is freed, so that those gradients can take it.
RECYCLING_RATIO = 4


class _BackwardNetwork(NamedTuple):
    """Holds a network from the saved values and the seeded cotangents to some inputs' gradients."""

    network: Network
    reached: list[int]  # for each of its outputs, the position of the forward input


class Differentiable:
    """Runs a network on tensors, such that torch's autograd can differentiate the call.

    `wrt` has the positions of the inputs that need gradients. `savable` has those of the inputs
    that torch would save; the caller may overwrite any other. `allocators` and `options` are as for
    `Runner`.
    """

    def __init__(
        self,
        network: Network,
        device: torch.device,
        wrt: Collection[int],
        savable: Collection[int],
        allocators: Sequence[Allocator] = (),
        **options: Any,
    ) -> None:
        # Saved halves would give the backward program other values than the forward one has seen.
        self.network = network = prepared(widen_halves(network))
        self.device, self.options = device, options
        self.wrt = tuple(wrt)
        self._wrt_names = [network.inputs[position].name for position in wrt]
        with on_device(device):
            self.target = Options(device.type).resolve().target
        self.backward_network = cache(self._backward_network)
        self.backward = cache(self._compile_backward)
        self.differentiable_backward = cache(self._compile_differentiable_backward)

        self.active_results = self._active_outputs(network)
        self._joint, self._cotangents = self._joint_network(network, self.active_results)
        saved = choose_saved(self._joint, self._cotangents)
        self._build_forward(saved, savable)
        # Gradients of the second order may read inputs that those of the first do not.
        with suppress(UnsupportedError):  # A second backward pass that meets it will raise it.
            joint, cotangents = self._joint_network(self._forward_network, self.active_outputs)
            if also_needed := unsaved_inputs(joint, cotangents, saved):
                self._build_forward([*saved, *also_needed], savable)

        further_results = self.saved[len(self.saved_inputs) :]
        saved_bytes = sum(node.type.bytes for node in further_results)
        # This compiles the usual backward program now, so that a refusal comes before any call.
        late_bytes = self.backward(self.active_results, self.wrt).late_bytes
        if allocators and device.type == "cpu" and saved_bytes > RECYCLING_RATIO * late_bytes:
            allocators = [*allocators, *(recycling_allocator(x.type) for x in further_results)]
        forward_graph = Graph().with_network(self._forward_network)
        self.forward = Runner(forward_graph, device, allocators, **options)

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        with torch.enable_grad():
            outputs: Sequence[torch.Tensor] = _Node.apply(self, *inputs)
        return outputs[: len(self.network.outputs)]

    def _active_outputs(self, network: Network) -> Positions:
        """Returns the positions of the outputs that depend on an input which needs a gradient."""
        active = varying(network, self._wrt_names)
        return tuple(n for n, output in enumerate(network.outputs) if output.value in active)

    def _joint_network(self, network: Network, seeded: Positions) -> tuple[Network, list[str]]:
        """Returns one network for both directions, and the names of its cotangent inputs."""
        outputs = [network.outputs[position] for position in seeded]
        joint = differentiate(network, outputs, self._wrt_names)
        cotangents = [node.name for node in joint.inputs[len(network.inputs) :]]
        return eliminate_dead_code(joint), cotangents

    def _build_forward(self, names: Sequence[str], savable: Collection[int]) -> None:
        """Builds the forward network that saves the values with these names.

        A savable input is saved as it is, and any other value becomes a further result. That goes
        for a value that is a result already, too, since the caller may write to that one.
        """
        network, joint = self.network, self._joint
        self.saved_inputs = [
            position
            for position, node in enumerate(network.inputs)
            if node.name in names and position in savable
        ]
        inputs = [network.inputs[position] for position in self.saved_inputs]
        layouts = estimate_layouts(joint, self.target)
        further = [as_input(joint[n], layouts[n]) for n in names if joint[n] not in inputs]
        self.saved = inputs + further  # the backward network's first inputs

        nodes = dict(network.by_name)
        nodes.update((node.name, node) for node in joint.nodes if node.name not in self._cotangents)
        new_name = Namer({output.name for output in network.outputs})
        outputs = [Output(new_name("saved"), node.name, node.type.layout) for node in further]
        forward = Network(tuple(nodes.values()), (*network.outputs, *outputs))
        self._forward_network = eliminate_dead_code(forward)
        # Unlike `active_results`, these two count the further results as well.
        self.active_outputs = self._active_outputs(self._forward_network)
        self.inactive_outputs = set(range(len(forward.outputs))).difference(self.active_outputs)

    def _backward_network(self, seeded: Positions, wrt: Positions) -> _BackwardNetwork:
        """Builds the network for the gradients of those inputs in `wrt` that the seeds reach."""
        forward = self._forward_network
        if set(seeded) <= set(self.active_results):
            joint, cotangents = self._joint, self._cotangents
            seeds = [cotangents[self.active_results.index(position)] for position in seeded]
        else:  # A further result is seeded, so this is a pass of a higher order.
            joint, cotangents = self._joint_network(forward, seeded)
            seeds = cotangents

        reached = upstream(forward, [forward.outputs[position].value for position in seeded])
        gradients = {}
        for position, name, gradient in zip(self.wrt, self._wrt_names, joint.outputs, strict=True):
            if position in wrt and name in reached:
                gradients[position] = gradient
        unseeded = [name for name in cotangents if name not in seeds]
        joint = with_zero_cotangents(
            Network(joint.nodes, tuple(gradients.values())), cotangents, unseeded
        )
        if unsaved_inputs(joint, seeds, [node.name for node in self.saved]):
            raise UnsupportedError("this graph has no gradients of the second order in tinyconv")
        return _BackwardNetwork(backward_half(joint, seeds, self.saved), list(gradients))

    def _compile_backward(self, seeded: Positions, wrt: Positions) -> _BackwardPrograms:
        return _BackwardPrograms(self.backward_network(seeded, wrt).network, self)

    def _compile_differentiable_backward(
        self, seeded: Positions, wrt: Positions, needing_gradients: Positions
    ) -> Differentiable:
        """Compiles a backward network as a node of autograd in its turn.

        `needing_gradients` has positions among that network's own inputs.
        """
        network = self.backward_network(seeded, wrt).network
        savable = range(len(self.saved))
        return Differentiable(network, self.device, needing_gradients, savable, **self.options)


class _BackwardPrograms:
    """Runs a backward network as a chain of programs, to lower the peak of memory.

    Large weight gradients come last, when the saved values that they do not read have been freed.
    `late_bytes` is their size.
    """

    def __init__(self, network: Network, owner: Differentiable) -> None:
        parts = heavy_last(network, owner.target) if network.outputs else []
        self.late_bytes = sum(part[name].type.bytes for part in parts[1:] for name in part.results)
        self._runners = [
            Runner(Graph().with_network(part), owner.device, **owner.options) for part in parts
        ]
        self._part_inputs = [[node.name for node in part.inputs] for part in parts]
        self._part_outputs = [part.outputs for part in parts]
        self._inputs = [node.name for node in network.inputs]
        self._outputs = network.outputs

    def __call__(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Returns the gradients. It empties `inputs`, so that the list keeps no tensor alive."""
        values = dict(zip(self._inputs, inputs, strict=True))
        inputs.clear()
        results: dict[Output, torch.Tensor] = {}
        parts = zip(self._runners, self._part_inputs, self._part_outputs, strict=True)
        for run, names, outputs in parts:
            values = {name: values[name] for name in names}  # This frees all the others.
            tensors = run(*values.values())
            values.update((output.value, x) for output, x in zip(outputs, tensors, strict=True))
            results.update(zip(outputs, tensors, strict=True))
        return [results[output] for output in self._outputs]


class _Node(torch.autograd.Function):
    """Joins one call of a `Differentiable` to autograd's graph."""

    @staticmethod
    def forward(ctx: Any, graph: Differentiable, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        outputs = graph.forward(*inputs)
        further_results = outputs[len(graph.network.outputs) :]
        ctx.save_for_backward(*(inputs[n] for n in graph.saved_inputs), *further_results)
        ctx.mark_non_differentiable(*(outputs[n] for n in graph.inactive_outputs))
        ctx.set_materialize_grads(False)
        ctx.graph = graph
        ctx.leftovers = None  # See `_take_saved`.
        return tuple(outputs)

    # If a compiled function calls `loss.backward()`, Dynamo would trace this method too.
    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *cotangents: Any) -> tuple[torch.Tensor | None, ...]:
        graph: Differentiable = ctx.graph
        gradients: list[torch.Tensor | None] = [None] * len(graph.network.inputs)
        seeded = tuple(n for n in graph.active_outputs if cotangents[n] is not None)
        if not seeded:  # A later program lists a result among its inputs, but gave it no gradient.
            return None, *gradients
        if not all(is_plain(cotangents[position]) for position in seeded):
            raise UnsupportedError("tinyconv's backward pass takes only plain, dense gradients")

        wrt = graph.wrt
        network, reached = graph.backward_network(seeded, wrt)
        try:
            inputs = _take_saved(ctx, network, is_last=set(graph.active_results) <= set(seeded))
        except RuntimeError:
            # The saved tensors are gone, as when a buffer leads back into an earlier step. torch
            # has a node for each op, and fails only if a gradient that was asked for needs one.
            wrt = tuple(n for n in wrt if torch_internals.is_gradient_requested(ctx, n))
            network, reached = graph.backward_network(seeded, wrt)
            if any(network.readers(node) for node in network.inputs[: len(graph.saved)]):
                raise
            inputs = [_blank(node.type, graph.device) for node in graph.saved]
        inputs += [cotangents[position] for position in seeded]

        if torch.is_grad_enabled() and reached and any(x.requires_grad for x in inputs):
            needing_gradients = tuple(n for n, x in enumerate(inputs) if x.requires_grad)
            results = graph.differentiable_backward(seeded, wrt, needing_gradients)(*inputs)
        else:
            results = graph.backward(seeded, wrt)(inputs)
        for position, gradient in zip(reached, results, strict=True):
            gradients[position] = gradient
        return None, *gradients


def _blank(type_: TensorType, device: torch.device) -> torch.Tensor:
    """Returns a tensor to pass for an input that a program does not read."""
    return torch.empty(type_.shape, dtype=getattr(torch, type_.dtype), device=device)


def _take_saved(ctx: Any, backward: Network, is_last: bool) -> list[torch.Tensor]:
    """Returns the saved tensors, and lets go of them unless another backward pass may come.

    In torch, a result that had no part in this pass could still have a pass of its own. Autograd
    frees a node's saved tensors regardless. So unless this pass `is_last`, having seeded every
    result, they stay on in `ctx.leftovers`, each with its version.
    """
    saved = list(ctx.saved_tensors) if ctx.leftovers is None else _checked_leftovers(ctx, backward)
    if not torch_internals.backward_retains_graph():
        if is_last:
            ctx.leftovers = None
        elif ctx.leftovers is None:  # Unless detached, they would hold this node in a cycle.
            ctx.leftovers = [(x.detach(), torch_internals.version_of(x)) for x in saved]
        torch_internals.release_saved_tensors(ctx)
    return saved


def _checked_leftovers(ctx: Any, backward: Network) -> list[torch.Tensor]:
    """Returns the tensors that an earlier pass has left, after the check that autograd makes."""
    if torch.is_grad_enabled():  # They are detached, so no gradient could flow through them.
        raise UnsupportedError(
            "create_graph=True comes after a backward pass from another result of the same "
            "compiled graph; give that one retain_graph=True"
        )
    for node, (x, version) in zip(backward.inputs, ctx.leftovers, strict=False):
        if backward.readers(node) and torch_internals.version_of(x) != version:
            raise RuntimeError(
                f"a tensor of shape {tuple(x.shape)}, which tinyconv's backward pass needs, "
                "has been modified by an inplace operation"
            )
    return [x for x, _ in ctx.leftovers]
