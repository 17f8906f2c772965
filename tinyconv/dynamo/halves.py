"""Derives the forward and backward networks of a segment that trains.

    forward:   inputs               ->  results, and further results that are only saved
    backward:  saved, cotangents    ->  gradients of the inputs

A saved value is an input only where torch would save that too, and otherwise a further result.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from tinyconv.errors import UnsupportedError
from tinyconv.ir.graph import Network, Output
from tinyconv.ir.names import Namer
from tinyconv.ir.target import Target
from tinyconv.passes.gradients import differentiate, prepared
from tinyconv.passes.gradients.flow import upstream, varying
from tinyconv.passes.gradients.saving import (
    as_input,
    backward_half,
    choose_saved,
    unsaved_inputs,
    with_zero_cotangents,
)
from tinyconv.passes.graph.halves import widen_halves
from tinyconv.passes.graph.lookahead import estimate_layouts
from tinyconv.passes.graph.rewriter import eliminate_dead_code
from tinyconv.program.autograd import Positions


class BackwardHalf(NamedTuple):
    """Holds a network from the saved values and the seeded cotangents to some inputs' gradients."""

    network: Network
    reached: list[int]  # for each of its outputs, the position of the forward input


class Halves:
    """Chooses what to save, and builds the `forward` network and any backward one.

    If the network `has_carrier`, its first input carries the dynamic sizes, and is always saved.
    `wrt` and `savable` are as for `Differentiable`.
    """

    def __init__(
        self,
        network: Network,
        has_carrier: bool,
        wrt: Positions,
        savable: Collection[int],
        target: Target,
    ) -> None:
        # Saved 16-bit floats would give the backward program other values than the forward one saw.
        self._network = network = prepared(widen_halves(network))
        self._wrt, self._wrt_names = wrt, [network.inputs[position].name for position in wrt]
        self.target = target

        self.active_results = self._active_outputs(network)
        self._joint, self._cotangents = self._joint_network(network, self.active_results)
        saved = choose_saved(self._joint, self._cotangents)
        if has_carrier:
            saved.insert(0, network.inputs[0].name)
        self._build_forward(saved, savable)
        # Gradients of the second order may read inputs that those of the first do not.
        with suppress(UnsupportedError):  # A second backward pass that meets it will raise it.
            joint, cotangents = self._joint_network(self.forward, self.active_outputs)
            if also_needed := unsaved_inputs(joint, cotangents, saved):
                self._build_forward([*saved, *also_needed], savable)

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
        network, joint = self._network, self._joint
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
        self.forward = eliminate_dead_code(forward)
        # Unlike `active_results`, these two count the further results as well.
        self.active_outputs = self._active_outputs(self.forward)
        self.inactive_outputs = set(range(len(forward.outputs))).difference(self.active_outputs)

    def backward(self, seeded: Positions, wrt: Positions) -> BackwardHalf:
        """Builds the network for the gradients of those inputs in `wrt` that the seeds reach."""
        forward = self.forward
        if set(seeded) <= set(self.active_results):
            joint, cotangents = self._joint, self._cotangents
            seeds = [cotangents[self.active_results.index(position)] for position in seeded]
        else:  # A further result is seeded, so this is a pass of a higher order.
            joint, cotangents = self._joint_network(forward, seeded)
            seeds = cotangents

        reached = upstream(forward, [forward.outputs[position].value for position in seeded])
        gradients = {}
        for position, name, gradient in zip(self._wrt, self._wrt_names, joint.outputs, strict=True):
            if position in wrt and name in reached:
                gradients[position] = gradient
        unseeded = [name for name in cotangents if name not in seeds]
        joint = with_zero_cotangents(
            Network(joint.nodes, tuple(gradients.values())), cotangents, unseeded
        )
        if unsaved_inputs(joint, seeds, [node.name for node in self.saved]):
            raise UnsupportedError("this graph has no gradients of the second order in tinyconv")
        return BackwardHalf(backward_half(joint, seeds, self.saved), list(gradients))
