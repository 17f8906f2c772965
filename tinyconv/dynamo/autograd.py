"""Makes a compiled segment one node of torch's autograd, with a program for each direction.

`halves` derives the two networks. All that the backward program reads goes through
`save_for_backward`.

A backward pass need not reach every result. The *seeded* ones are those that get a cotangent, and
each such set has a backward program of its own. With `create_graph=True` the backward graph is
itself such a node, so any order works. Its gradients flow back through the further results, which
the caller never sees.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch

from tinyconv import torch_internals
from tinyconv.compiler.options import Options
from tinyconv.dynamo.fallback import is_plain
from tinyconv.dynamo.formulas import Allocator
from tinyconv.dynamo.halves import Halves
from tinyconv.dynamo.running import Runner, on_device
from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir.binding import bind, sizes_in
from tinyconv.ir.graph import Network, Node, Output
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.types import Shape
from tinyconv.passes.gradients.saving import heavy_last
from tinyconv.program.autograd import Positions

# The memory of saved values is kept for the next step if it is this many times that of the
# gradients which are computed last. Otherwise it is freed, so that those gradients can take it.
RECYCLING_RATIO = 4


class Differentiable:
    """Runs a graph on tensors, such that torch's autograd can differentiate the call.

    `wrt` has the positions of the inputs that need gradients. `savable` has those of the inputs
    that torch would save; the caller may overwrite any other. It is called like a `LoadedRunner`,
    and pickles with the code of the forward pass and of the usual backward one.
    """

    def __init__(
        self,
        graph: Graph,
        device: torch.device,
        wrt: Collection[int],
        savable: Collection[int],
        options: Options,
    ) -> None:
        self.graph, self.device, self.options = graph, device, options
        self.wrt, self.savable = tuple(wrt), tuple(savable)
        self.input_count, self.result_count = len(graph.inputs), len(graph.outputs)
        self._backward: dict[tuple[Positions, Positions], _BackwardPrograms] = {}
        self._higher_orders: dict[tuple[Positions, ...], Differentiable] = {}

        halves = self.halves
        self.saved_inputs, self.active_results = halves.saved_inputs, halves.active_results
        self.active_outputs, self.inactive_outputs = halves.active_outputs, halves.inactive_outputs
        self.usual_backward = self.backward(self.active_results, self.wrt)
        saved_bytes = _bytes_in(halves.saved[len(self.saved_inputs) :])
        recycles = saved_bytes > RECYCLING_RATIO * self.usual_backward.late_bytes
        self.forward = Runner(graph.with_network(halves.forward), device, options, (), recycles)
        del self.halves  # It is large, and only an unusual backward pass needs it again.

    @cached_property
    def halves(self) -> Halves:
        with on_device(self.device):
            target = Options(self.device.type).resolve().target
        return Halves(self.graph.network, bool(self.graph.typical), self.wrt, self.savable, target)

    def load(self, weights: Sequence[torch.Tensor]) -> Differentiable:
        """Compiles both directions now, so that a refusal comes before any call."""
        backward = self.usual_backward.runners
        # The first backward program takes about as long to compile as all the others together.
        with backward[0].compiling() if backward else nullcontext():
            for runner in self.forward, *backward[1:]:
                runner.load(weights)
        if backward:
            backward[0].load(weights)
        return self

    def admit(self, carrier_shape: Shape, results: Sequence[tuple[Shape, Shape]]) -> None:
        """Raises InputError unless both directions take these sizes."""
        self.forward.loaded.admit(carrier_shape, results)
        for runner in self.usual_backward.runners:
            runner.loaded.admit(carrier_shape)

    def __call__(
        self, inputs: Sequence[torch.Tensor], allocators: Sequence[Allocator] = ()
    ) -> Sequence[torch.Tensor]:
        with torch.enable_grad():
            outputs: Sequence[torch.Tensor] = _Node.apply((self, allocators), *inputs)
        return outputs[: self.result_count]

    def backward(self, seeded: Positions, wrt: Positions) -> _BackwardPrograms:
        """Returns the programs for the gradients of those inputs in `wrt` that the seeds reach."""
        if (seeded, wrt) not in self._backward:
            network, reached = self.halves.backward(seeded, wrt)
            self._backward[seeded, wrt] = _BackwardPrograms(network, reached, self)
        return self._backward[seeded, wrt]

    def differentiable_backward(
        self, seeded: Positions, wrt: Positions, needing_gradients: Positions
    ) -> Differentiable:
        """Returns a backward network as a node of autograd in its turn.

        `needing_gradients` has positions among that network's own inputs.
        """
        if (key := (seeded, wrt, needing_gradients)) not in self._higher_orders:
            graph = self.graph.with_network(self.halves.backward(seeded, wrt).network)
            savable = range(len(self.halves.saved))
            self._higher_orders[key] = Differentiable(
                graph, self.device, needing_gradients, savable, self.options
            )
        return self._higher_orders[key]


def _bytes_in(nodes: Sequence[Node]) -> int:
    return sum(size_hint(node.type.bytes) for node in nodes)


class _BackwardPrograms:
    """Runs a backward network as a chain of programs, to lower the peak of memory.

    Large weight gradients come last, when the saved values that they do not read have been freed.
    `late_bytes` is their size. `reached` has the position of the forward input for each gradient.
    """

    def __init__(self, network: Network, reached: list[int], owner: Differentiable) -> None:
        self.reached = reached
        parts = heavy_last(network, owner.halves.target) if network.outputs else []
        self.late_bytes = _bytes_in([part[name] for part in parts[1:] for name in part.results])
        self.runners = [
            Runner(owner.graph.with_network(part), owner.device, owner.options) for part in parts
        ]
        # This says, for each saved value, whether the gradients need it.
        self.reads = [bool(network.readers(x)) for x in network.inputs[: len(owner.halves.saved)]]
        self._part_inputs = [[node.name for node in part.inputs] for part in parts]
        self._part_outputs = [part.outputs for part in parts]
        self._inputs = [node.name for node in network.inputs]
        self._outputs = network.outputs

    def __call__(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Returns the gradients. It empties `inputs`, so that the list keeps no tensor alive."""
        values = dict(zip(self._inputs, inputs, strict=True))
        inputs.clear()
        results: dict[Output, torch.Tensor] = {}
        parts = zip(self.runners, self._part_inputs, self._part_outputs, strict=True)
        for runner, names, outputs in parts:
            values = {name: values[name] for name in names}  # This frees all the others.
            tensors = runner.loaded(list(values.values()))
            values.update((output.value, x) for output, x in zip(outputs, tensors, strict=True))
            results.update(zip(outputs, tensors, strict=True))
        return [results[output] for output in self._outputs]


class _Node(torch.autograd.Function):
    """Joins one call of a `Differentiable` to autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Differentiable, Sequence[Allocator]], *inputs: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        graph, allocators = call
        outputs = graph.forward.loaded(inputs, allocators)
        further_results = outputs[graph.result_count :]
        ctx.save_for_backward(*(inputs[n] for n in graph.saved_inputs), *further_results)
        ctx.mark_non_differentiable(*(outputs[n] for n in graph.inactive_outputs))
        ctx.set_materialize_grads(False)
        ctx.graph, ctx.first_shape = graph, inputs[0].shape
        ctx.leftovers = None  # See `_take_saved`.
        return tuple(outputs)

    # If a compiled function calls `loss.backward()`, Dynamo would trace this method too.
    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *cotangents: Any) -> tuple[torch.Tensor | None, ...]:
        graph: Differentiable = ctx.graph
        gradients: list[torch.Tensor | None] = [None] * graph.input_count
        seeded = tuple(n for n in graph.active_outputs if cotangents[n] is not None)
        if not seeded:  # A later program lists a result among its inputs, but gave it no gradient.
            return None, *gradients
        if not all(is_plain(cotangents[position]) for position in seeded):
            raise UnsupportedError("tinyconv's backward pass takes only plain, dense gradients")

        backward = graph.backward(seeded, wrt := graph.wrt)
        try:
            inputs = _take_saved(ctx, backward, is_last=set(graph.active_results) <= set(seeded))
        except RuntimeError:
            # The saved tensors are gone, as when a buffer leads back into an earlier step. torch
            # has a node for each op, and fails only if a gradient that was asked for needs one.
            wrt = tuple(n for n in wrt if torch_internals.is_gradient_requested(ctx, n))
            backward = graph.backward(seeded, wrt)
            if any(backward.reads):
                raise
            inputs = _blanks(graph, ctx.first_shape)
        inputs += [cotangents[position] for position in seeded]

        if torch.is_grad_enabled() and backward.reached and any(x.requires_grad for x in inputs):
            needing_gradients = tuple(n for n, x in enumerate(inputs) if x.requires_grad)
            results = graph.differentiable_backward(seeded, wrt, needing_gradients)(inputs)
        else:
            results = backward(inputs)
        for position, gradient in zip(backward.reached, results, strict=True):
            gradients[position] = gradient
        return None, *gradients


def _blanks(graph: Differentiable, first_shape: Shape) -> list[torch.Tensor]:
    """Returns tensors to pass for the saved values, to a program that reads none of them."""
    sizes = sizes_in([graph.forward.inputs[0].sizes], [first_shape])
    return [
        torch.empty(
            bind(type_.shape, sizes), dtype=getattr(torch, type_.dtype), device=graph.device
        )
        for type_ in (node.type for node in graph.halves.saved)
    ]


def _take_saved(ctx: Any, backward: _BackwardPrograms, is_last: bool) -> list[torch.Tensor]:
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


def _checked_leftovers(ctx: Any, backward: _BackwardPrograms) -> list[torch.Tensor]:
    """Returns the tensors that an earlier pass has left, after the check that autograd makes."""
    if torch.is_grad_enabled():  # They are detached, so no gradient could flow through them.
        raise UnsupportedError(
            "create_graph=True comes after a backward pass from another result of the same "
            "compiled graph; give that one retain_graph=True"
        )
    for is_read, (x, version) in zip(backward.reads, ctx.leftovers, strict=True):
        if is_read and torch_internals.version_of(x) != version:
            raise RuntimeError(
                f"a tensor of shape {tuple(x.shape)}, which tinyconv's backward pass needs, "
                "has been modified by an inplace operation"
            )
    return [x for x, _ in ctx.leftovers]
