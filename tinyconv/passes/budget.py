"""Limits how much the algorithms that "auto" chooses may add to a network's weights.

Winograd's transformed weights are up to several times the plain ones, which its safeguard needs
too. That is nothing to most networks, but one with a gigabyte of weights would need five.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tinyconv.ir.graph import BindingTime, Network
from tinyconv.passes.candidates import Convolution

FREE_UP_TO = 1 << 30  # bytes; a network's weights may always grow to this size
LEAST_SHARE = 1 / 16  # Any network's weights may grow by this much of themselves.


class Offer(NamedTuple):
    """Holds one candidate of a layer, with its price in time and in memory."""

    op: Convolution
    cycles: float
    growth: int  # the bytes that it adds to the weights


def growth_budget(network: Network) -> int:
    """Returns the bytes that algorithms may add to the weights that a network's calls read."""
    bindings = network.bindings
    weights = {
        operand.name: operand.type.bytes
        for node in network.nodes
        if bindings[node.name] == BindingTime.INPUT
        for operand in network.operands(node)
        if bindings[operand.name] < BindingTime.INPUT and not operand.type.is_dynamic
    }
    total = sum(weights.values())
    return max(FREE_UP_TO - total, int(total * LEAST_SHARE))


def spend(budget: int, offers: Mapping[str, Sequence[Offer]]) -> dict[str, Convolution]:
    """Picks one offer for each layer, so that their growth together is within the budget.

    Each layer starts with its fastest offer that does not grow. The others are then taken in the
    order of the cycles that they save for each byte, as far as they fit.
    """
    taken = {
        layer: min(own, key=lambda offer: (offer.growth, offer.cycles))
        for layer, own in offers.items()
    }
    upgrades = [
        ((taken[layer].cycles - offer.cycles) / offer.growth, layer, offer)
        for layer, own in offers.items()
        for offer in own
        if offer.growth
    ]
    for _, layer, offer in sorted(upgrades, key=lambda upgrade: -upgrade[0]):
        extra = offer.growth - taken[layer].growth
        if offer.cycles < taken[layer].cycles and extra <= budget:
            budget -= extra
            taken[layer] = offer
    return {layer: offer.op for layer, offer in taken.items()}
