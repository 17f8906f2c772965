"""Puts a graph into a `.tinyconv` file, and checks one that comes out.

A file holds the same state as a pickle, in a blob of JSON. Where pickle would import a user's
class, a file only names it. And since a file may come from anywhere, its graph is checked as parsed
text is.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Protocol

from tinyconv.archive import Archive, ArrayTable, format_json, parse_json, write_archive
from tinyconv.errors import GraphError
from tinyconv.files import FilePath, replacing
from tinyconv.frontends.structure import load_structure, store_structure
from tinyconv.ir import ops
from tinyconv.ir.bounds import TooManyPoints, check_node
from tinyconv.ir.encoding import (
    Split,
    class_path,
    decode,
    encode,
    find_class,
    fold,
    reading,
    refuse,
)
from tinyconv.ir.graph import Network
from tinyconv.ir.ops.field_checks import check_fields, has_type
from tinyconv.ir.ops.requirements import require
from tinyconv.ir.sizes import Size
from tinyconv.ir.storage import Stored, is_tagged, load_value, migrated, store_value
from tinyconv.ir.verify import verify_network

_Names = tuple[str, ...]
# The type of each item of the lists in a graph's state, and of each pair of its dicts.
_LISTS = {
    "nodes": tuple[str, Any, dict, _Names, _Names],  # type: ignore[type-arg]
    "outputs": tuple[str, str, tuple[int, ...]],
    "state": tuple[str, str],
}
_DICTS = {
    "algorithms": tuple[str, str],
    "kinds": tuple[str, str],
    "typical": tuple[str, int],
    "writes": tuple[str, str],
}

_DEEPEST = 200  # how deeply plain containers may nest
_DEEPEST_REGION = 32
_MOST_POINTS = 1 << 18  # at how many points a read is tried, if nothing proves it to be in bounds


class Storable(Protocol):
    """What is needed here of `Graph`, whose module imports this one."""

    @property
    def network(self) -> Network: ...
    def __getstate__(self) -> Stored: ...
    def __setstate__(self, state: Stored) -> None: ...


def _stand_in(value: Any) -> Any:
    """Returns what a file holds for a user's op or its class, and refuses any other object."""
    if isinstance(value, type) and issubclass(value, ops.Op):
        return class_path(value)
    if isinstance(value, ops.Op):
        state = {name: x for name, x in vars(value).items() if name != "_hash"}
        return {"tinyconv.instance": (type(value), store_value(state))}
    return refuse(value)


def encode_graph(graph: Storable, arrays: ArrayTable) -> int:
    """Adds a graph and its constants to `arrays`. It returns what the content's "graph" must be."""
    state = graph.__getstate__()
    if state["structure"]:
        state["structure"] = store_structure(*state["structure"])
    data = encode(state, arrays, modules=(), stand_in=_stand_in, is_read_only=True)
    return arrays.add_bytes(format_json(data))


def save_graph(graph: Storable, path: FilePath) -> None:
    """Writes a file that holds only a graph."""
    arrays = ArrayTable()
    content = {"graph": encode_graph(graph, arrays)}
    with replacing(path) as (file,):
        write_archive(file, content, arrays)


def _revive(stand_in: Any) -> Any:
    """Undoes `_stand_in`, but leaves an op as a tagged dict, which is loaded with the others."""
    match stand_in:
        case (str(module), str(name)):
            kind = find_class(module, name)
            is_users_op = issubclass(kind, ops.Op) and not kind.__module__.startswith("tinyconv.")
            require(is_users_op, f"{module}.{name} is no user's subclass of tc.Op")
            return kind
        case {"tinyconv.instance": _}:
            return stand_in
    raise GraphError("it holds an object that is no op")


def decode_into(graph: Storable, archive: Archive) -> None:
    """Gives a new graph the state that a file holds, or raises a `tc.Error`."""
    with reading(archive):
        text = archive.bytes(archive.content["graph"])
        state = decode(parse_json(text), archive, modules=(), revive=_revive)
        _check_expansion(state, max(1 << 20, 64 * len(text)))
        _check_regions(state, len(text))
        require(type(state["format"]) is int and state["format"] > 0, "its format is no number")
        state = migrated(state)
        _check_types(state)
        if state["structure"] is not None:
            state["structure"] = load_structure(state["structure"])
        graph.__setstate__(state)
        _check_network(graph.network, state["writes"])


def _check_expansion(state: Any, limit: int) -> None:
    """Refuses containers that are too deep, or too large once shared parts count each time.

    Hashing or printing such a value would crash or hang. The IR's objects cache their hashes.
    """

    def split(value: Any) -> Split:
        def measure(children: list[tuple[int, int]]) -> tuple[int, int]:
            size = 1 + sum(size for size, _ in children)
            depth = 1 + max((depth for _, depth in children), default=0)
            require(size <= limit and depth <= _DEEPEST, "a value is too large or too deep")
            return (1, 1) if is_tagged(value) else (size, depth)

        if type(value) is dict:
            return value.values(), measure
        return (value, measure) if type(value) in (tuple, list) else ((), lambda _: (1, 1))

    fold(state, split)


def _check_regions(state: Any, limit: int) -> None:
    """Refuses regions that are nested too deeply, or too many nodes once shared ones count again.

    Passes enter every region, and two may be one and the same in the file.
    """

    def split(value: Any) -> Split:
        def measure(children: list[tuple[int, int]]) -> tuple[int, int]:
            nodes = sum(nodes for nodes, _ in children)
            depth = max((depth for _, depth in children), default=0)
            if is_tagged(value) and "tinyconv.region" in value:
                nodes, depth = nodes + 1 + len(value["tinyconv.region"][0]), depth + 1
            require(nodes <= limit and depth <= _DEEPEST_REGION, "its regions are too many or deep")
            return nodes, depth

        if type(value) is dict:
            return value.values(), measure
        return (value if type(value) in (tuple, list) else ()), measure

    fold(state, split)


def _check_types(state: Stored) -> None:
    """Checks all of a graph's state but its ops and its structure, which check themselves."""
    fits = {key: isinstance(state[key], str) for key in ("name", "against_gradients")}
    for key, hint in _LISTS.items():
        fits[key] = type(state[key]) is list and all(has_type(x, hint) for x in state[key])
    for key, hint in _DICTS.items():
        fits[key] = type(state[key]) is dict and all(has_type(x, hint) for x in state[key].items())
    fits["assumptions"] = has_type(load_value(state["assumptions"]), tuple[tuple[int, str], ...])
    for key, is_right in fits.items():
        require(is_right, f"its graph's {key!r} has the wrong type")
    require(all(hint >= 0 for hint in state["typical"].values()), "a size's hint is negative")


def _is_size(size: int) -> bool:
    """Tells whether an axis can have this size, which generated code holds in 64 bits."""
    if isinstance(size, Size):
        return all(abs(coefficient) < 1 << 63 for _, coefficient in size.terms)
    return not isinstance(size, bool) and 0 <= size < 1 << 63


def _check_nodes(network: Network) -> None:
    for node in network.nodes:
        for region in node.regions:
            _check_nodes(region.network)
        check_fields(check_fields(node.type).layout)
        require(all(map(_is_size, node.type.shape)), f"{node.name!r} has an impossible size")
        roles = () if node.op.is_source else node.op.operand_names(len(node.inputs))
        require(len(roles) == len(node.inputs), f"{node.name!r} takes {len(roles)} operands")
        operands = [operand.type for operand in network.operands(node)]
        with suppress(TooManyPoints):  # The builder needs no proof, so a right file may have none.
            check_node(node.op, operands, node.type, _MOST_POINTS)


def _check_network(network: Network, writes: dict[str, str]) -> None:
    _check_nodes(network)
    verify_network(network)
    inputs = {node.name for node in network.inputs}
    names = {output.name for output in network.outputs}
    require(len(names) == len(network.outputs), "two outputs have one name")
    for output in network.outputs:
        axes = list(range(len(network[output.value].type.shape)))
        require(sorted(output.layout.order) == axes, f"{output.name!r} has a bad layout")
        if output.name in writes:
            require(writes[output.name] in inputs, f"{output.name!r} overwrites no input")
