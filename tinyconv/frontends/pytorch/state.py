"""Finds a module's state: the buffers and parameters by which one call reaches the next.

    y = conv(cat(self.tail, x)); self.tail.copy_(x[..., -2:])    `tail` is state
    self.weight.mul_(self.mask); y = conv(x, self.weight)        `weight` is not, for a 0/1 mask

A stream carries state from call to call. The `refuse_...` functions raise UnsupportedError for
state that it could not, or should not, carry.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.pytorch.attributes import have_same_value
from tinyconv.frontends.pytorch.effects import aliases_of, operands_written_by
from tinyconv.frontends.pytorch.exported import attribute_names, written_placeholders
from tinyconv.frontends.pytorch.folding import fold_constants, varying_calls
from tinyconv.torch_internals import storage_id

STATISTICS = "running_mean", "running_var", "num_batches_tracked"


def _ancestors(results: Iterable[Any], stop_at: Collection[Node] = ()) -> set[Node]:
    """Returns the results and all that they are computed from, short of the nodes `stop_at`."""
    ancestors: set[Node] = set()
    stack = [node for node in results if isinstance(node, Node)]
    while stack:
        node = stack.pop()
        if node not in ancestors and node not in stop_at:
            ancestors.add(node)
            stack += node.all_input_nodes
    return ancestors


def state_of(
    exported: ExportedProgram, known: Mapping[Node, Any], results: Sequence[Any]
) -> dict[Node, Node]:
    """Returns each of the `known` placeholders that is state, with the node of its new value.

    A write that every call repeats to the same effect, as in masking a weight, makes no state.
    """
    written = written_placeholders(exported)
    state = {old: new for old, new in written.items() if old in known}
    inputs = [node for node in exported.graph.find_nodes(op="placeholder") if node not in known]
    varying = {*inputs, *varying_calls(exported.graph.nodes, inputs)}
    # These are read other than on the way to a new value of the state.
    read_directly = _ancestors([*results, *written.values()], stop_at=state.values())
    # The new values of these depend on no input and no other state, so they can be computed now.
    self_contained = {
        old: new
        for old, new in state.items()
        if new not in varying and (_ancestors([new]) & state.keys()) <= {old}
    }
    if not self_contained:
        return state

    first_call = fold_constants(exported.graph_module, known, varying)
    updates = {old: first_call[new] for old, new in self_contained.items()}
    second_call = fold_constants(exported.graph_module, {**known, **updates}, varying)
    for old, new in self_contained.items():
        reads_the_same = old not in read_directly or have_same_value(known[old], first_call[new])
        if reads_the_same and have_same_value(first_call[new], second_call[new]):
            del state[old]
    return state


def refuse_statistics(exported: ExportedProgram, state: Collection[Node]) -> None:
    """Refuses a norm's running statistics as state, since that means a forgotten `.eval()`."""
    for node, name in attribute_names(exported).items():
        if node in state and name.rpartition(".")[2] in STATISTICS:
            raise UnsupportedError(
                f"the module changes {name} as it runs, as batch norm does in training "
                "mode; call .eval() on it first"
            )


def _written_roots(exported: ExportedProgram) -> list[Node]:
    """Returns the nodes whose memory an op writes to, directly or through views."""
    roots = []
    for node in exported.graph.nodes:
        for target in operands_written_by(node):
            *_, root = aliases_of(target)
            roots.append(root)
    return list(dict.fromkeys(roots))


def refuse_untracked_writes(exported: ExportedProgram) -> None:
    """Refuses a write to a plain attribute, and one that another of the module's tensors sees.

    The program must still have its in-place ops.
    """
    names = attribute_names(exported)
    tensors = {**exported.state_dict, **exported.constants}
    storages = {}
    for node, name in names.items():
        is_plain = type(tensors[name]) in (torch.Tensor, torch.nn.Parameter)
        if node.users and is_plain and tensors[name].layout == torch.strided:
            storages[node] = storage_id(tensors[name])

    plain_attributes = exported.graph_signature.inputs_to_lifted_tensor_constants
    for root in _written_roots(exported):
        if root not in storages:
            continue
        sharers = [n for n in storages if n is not root and storages[n] == storages[root]]
        if root.name in plain_attributes:
            advice = "make it a buffer (register_buffer)"
        elif sharers:
            advice = f"give it memory that {names[sharers[0]]} does not share"
        else:
            continue
        raise UnsupportedError(
            f"the module changes {names[root]} as it runs; {advice}, so that program.stream() can "
            'carry it; or use torch.compile(module, backend="tinyconv")'
        )
