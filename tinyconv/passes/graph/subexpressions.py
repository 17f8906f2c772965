"""Common-subexpression elimination: computes once what the graph computes twice.

    %a = conv(%x, %v)                %a = conv(%x, %v)
    %b = conv(%x, %w)        ->      %p = relu(%a)
    %p = relu(%a)                    %y = add(%p, %p)
    %q = relu(%b)
    %y = add(%p, %q)                 where %v and %w hold the same bytes

The pass numbers the values, so that equal ones share a number, and then chooses which repeats to
drop. It does not drop them all. A value with two readers has to be stored, whereas a pad or an
activation with one reader is fused into that reader. `grad` repeats cheap nodes for that reason.

The pass reads constants, so it runs before the cache of programs takes its key. Weights that can
change without a new compilation are inputs or placeholders, and no two of those are equal.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.lazy_arrays import Data, LazyArray, Placeholder
from tinyconv.passes.graph.constants import has_elements
from tinyconv.passes.graph.queries import is_staged, pointwise_operands
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

# So many elements of a constant go into its hash. The rest are read only if two hashes agree.
SAMPLED_ELEMENTS = 16


def eliminate_common_subexpressions(network: Network, scheduled: Collection[str] = ()) -> Network:
    """Replaces repeated values by their first occurrence, where that saves work.

    The layers in `scheduled` are never dropped, since the user has said how each is to run. A
    dropped node's layer is added to the node that stands in for it, so reports still name it.
    """
    if any(map(_is_lowered, network.nodes)):
        return network
    first_of = _number_values(network, scheduled)
    if all(name == first for name, first in first_of.items()):
        return network
    merged = _repeated_row_layers(network, first_of)

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        repeat, first = network[node.name], network[first_of[node.name]]
        if repeat is first or not _is_worth_merging(network, repeat, first, merged):
            return None
        merged.add(repeat.name)
        return rewriter.nodes[first.name]

    return _credit_dropped_layers(network, rewrite(network, rule), first_of)


def _is_lowered(node: Node) -> bool:
    """Tells whether a node belongs to an algorithm or a kernel, whose parts must not be shared.

    Only a graph that was parsed from the dump of a later stage has such nodes here.
    """
    is_planned = node.kernel is not None or node.tiling is not None
    return is_planned or is_staged(node) or isinstance(node.op, ops.InsertSlices)


def _reduces_rows(network: Network, node: Node) -> bool:
    """Tells whether a node is the kind of reduction that a softmax or a norm is made of."""
    if not node.op.has_formula:
        return False
    formula = network.formula(node)
    return formula.combine is not None and Contraction(formula).is_over_rows


def _repeated_row_layers(network: Network, first_of: Mapping[str, str]) -> set[str]:
    """Names the nodes of each layer that reduces rows and repeats an earlier layer as a whole.

    Such a layer is one fused reduction. Sharing only some of its statistics would break that up,
    and cost more passes over memory than it saves.
    """
    last_of = {node.layer: node.name for node in network.nodes}
    results = set(last_of.values())
    repeats = {layer: last for layer, last in last_of.items() if first_of[last] != last}
    twins = {layer for layer, last in repeats.items() if first_of[last] in results}
    layers = {n.layer for n in network.nodes if n.layer in twins and _reduces_rows(network, n)}
    return {node.name for node in network.nodes if node.layer in layers}


def _is_worth_merging(network: Network, repeat: Node, first: Node, merged: set[str]) -> bool:
    """Tells whether reading `first` is cheaper than computing `repeat` as well."""
    if repeat.name in merged or repeat.op.is_routine:
        return True
    if network.formula(repeat).combine:
        return not _reduces_rows(network, repeat)
    # The epilogue of a merged reduction is merged with it, so that it stays in the same kernel.
    if not merged.isdisjoint(pointwise_operands(network, repeat)):
        return True
    # Any other node is cheap, and is merged only if that gives `first` no new reader.
    if repeat.name in network.results and first.name not in network.results:
        return False
    return set(network.uses[repeat.name]) <= set(network.uses[first.name])


def _number_values(network: Network, scheduled: Collection[str]) -> dict[str, str]:
    """Maps the name of each node to that of the first node which computes the same value.

    Equal constants keep their own names. They are compared only as the operands of equal ops.
    """
    first_of: dict[str, str] = {}
    candidates: dict[object, list[Node]] = {}
    for node in network.nodes:
        first_of[node.name] = node.name
        if node.op.is_source or node.op.is_control or not node.type.size:
            continue
        operands = tuple(
            (x.type, x.binding, _sample(x.op.data)) if has_elements(x.op) else first_of[x.name]
            for x in network.operands(node)
        )
        alike = candidates.setdefault((_definition(network, node), node.type, operands), [])
        first = next((other for other in alike if _read_equal_arrays(network, other, node)), None)
        if first is None:
            alike.append(node)
        elif not any(layer in scheduled for layer in node.layers):
            first_of[node.name] = first.name
    return first_of


def _definition(network: Network, node: Node) -> object:
    """Returns a key that two nodes share only if they compute the same function.

    Python's `==` will not do: it takes -0.0 for 0.0 and 1.0 for 1, and no NaN for another. A user's
    op may define it in any way and need not pickle, so such an op is known by its formula.
    """
    if node.op.is_built_in:
        return _exact_bytes(node.op)
    if not node.op.has_formula:
        return node.name
    roles = tuple(node.op.operand_names(len(node.inputs)))
    return type(node.op), roles, _exact_bytes(network.formula(node))


def _exact_bytes(thing: object) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True  # Otherwise it would record which equal parts are also the same object.
    pickler.dump(thing)
    return file.getvalue()


def _sample(data: Data) -> Hashable:
    """Returns a key that equal arrays share, and most others do not. It computes no lazy one."""
    if isinstance(data, LazyArray):
        return data.formula, *map(_sample, data.operands.values())
    if isinstance(data, Placeholder):
        return data
    step = data.size // SAMPLED_ELEMENTS + 1
    return data.shape, data.dtype, data.flat[::step].tobytes()


def _are_equal(left: Data, right: Data) -> bool:
    """Compares two arrays bit by bit, given that their samples agree."""
    if left is right:
        return True
    if isinstance(left, LazyArray) or isinstance(right, LazyArray):
        assert isinstance(left, LazyArray) and isinstance(right, LazyArray)
        has_same_formula = _exact_bytes(left.formula) == _exact_bytes(right.formula)
        operands = left.operands.values(), right.operands.values()
        return has_same_formula and all(map(_are_equal, *operands))
    if isinstance(left, Placeholder) or isinstance(right, Placeholder):
        return False
    return left.tobytes() == right.tobytes()


def _read_equal_arrays(network: Network, one: Node, other: Node) -> bool:
    """Compares the constant operands of two nodes, given that their samples agree."""
    return all(
        _are_equal(left.op.data, right.op.data)
        for left, right in zip(network.operands(one), network.operands(other), strict=True)
        if has_elements(left.op) and has_elements(right.op)
    )


def _credit_dropped_layers(old: Network, new: Network, first_of: Mapping[str, str]) -> Network:
    """Adds the layers of each dropped node to a remaining node with the same value."""
    remaining: dict[str, Node] = {}
    for node in new.nodes:
        remaining.setdefault(first_of[node.name], node)
    nodes = dict(new.by_name)
    for dropped in old.nodes:
        if dropped.name not in nodes and first_of[dropped.name] in remaining:
            heir = nodes[remaining[first_of[dropped.name]].name]
            layers = tuple(dict.fromkeys(heir.layers + dropped.layers))
            nodes[heir.name] = replace(heir, folded=layers[1:])
    return replace(new, nodes=tuple(nodes.values()))
