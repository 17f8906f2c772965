"""Maps between a torch module's nested arguments and results, and a graph's flat lists.

A module may take and return tuples, lists and dicts of tensors, which torch calls pytrees. With a
`Structure`, the compiled program is called in the same way as the module. That needs torch only for
a container which is not Python's own, such as a registered dataclass.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from tinyconv.archive import Archive, ArrayTable
from tinyconv.errors import GraphError, InputError, UnsupportedError
from tinyconv.ir.encoding import class_path, decode, encode, find_class, imported_class, reading
from tinyconv.ir.frozen import cached_property

_DICTS = dict, OrderedDict
_STANDARD = {kind.__name__: kind for kind in (tuple, list, *_DICTS)}
_MOST_STORED_NODES = 1 << 18


class _Tree(NamedTuple):
    """Describes a container, as torch's `TreeSpec` does. None stands for a leaf."""

    kind: Any
    context: Any  # a dict's keys, a namedtuple's fields, or what torch keeps beside the children
    children: Sequence[Any]


def _is_namedtuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and hasattr(kind, "_make")


def _opened(value: Any) -> _Tree | None:
    """Takes one container apart, and leaves its children whole. It gives None for a leaf."""
    kind = type(value)
    if kind is int:
        return None
    if kind in (tuple, list):
        return _Tree(kind, None, value)
    if kind in _DICTS:
        return _Tree(kind, tuple(value), list(value.values()))
    if _is_namedtuple(kind):
        return _Tree(kind, value._fields, value)
    from tinyconv.torch_internals import is_container, open_container  # That takes seconds.

    return _Tree(kind, *open_container(value)) if is_container(kind) else None


def _closed(kind: Any, context: Any, children: list[Any]) -> Any:
    """Undoes `_opened`."""
    if kind in (tuple, list):
        return kind(children)
    if kind in _DICTS:
        return kind(zip(context, children, strict=True))
    if _is_namedtuple(kind):
        return kind(*children)
    from tinyconv.torch_internals import close_container

    return close_container(kind, context, children)


def _tree(skeleton: Any) -> _Tree | None:
    tree = _opened(skeleton)
    return tree and tree._replace(children=tuple(map(_tree, tree.children)))


def _count_leaves(tree: _Tree | None) -> int:
    return 1 if tree is None else sum(map(_count_leaves, tree.children))


def _filled(tree: _Tree | None, leaves: Iterator[Any]) -> Any:
    """Builds the containers of a tree around the next few of `leaves`."""
    if tree is None:
        return next(leaves)
    return _closed(tree.kind, tree.context, [_filled(child, leaves) for child in tree.children])


def _children_like(tree: _Tree, value: Any) -> Sequence[Any] | None:
    """Returns a value's children in the tree's order, or None if it is another container."""
    kind = type(value)
    if tree.kind in (*_DICTS, defaultdict) and kind in (*_DICTS, defaultdict):
        keys = tree.context[1] if tree.kind is defaultdict else tree.context
        return [value[key] for key in keys] if value.keys() == set(keys) else None
    # A loaded namedtuple may only be equivalent to the caller's.
    if kind is not tree.kind and not (_is_namedtuple(kind) and _is_namedtuple(tree.kind)):
        return None
    opened = _opened(value)
    if opened and (opened.context, len(opened.children)) == (tree.context, len(tree.children)):
        return opened.children
    return None


def _collect_leaves(tree: _Tree | None, value: Any, leaves: list[Any]) -> bool:
    """Appends what a value has at the tree's leaves, and tells whether it is nested alike."""
    if tree is None:
        leaves.append(value)
        return True
    children = _children_like(tree, value)
    return children is not None and all(
        _collect_leaves(subtree, child, leaves)
        for subtree, child in zip(tree.children, children, strict=True)
    )


@dataclass(frozen=True)
class Structure:
    """Records how a module's arguments and results are nested.

    `arguments` and `results` are skeletons: the same containers, with numbers for leaves. Unlike a
    `TreeSpec`, those unpickle without torch. `arguments` is a pair (args, kwargs).
    """

    arguments: Any
    results: Any
    fixed: Mapping[int, Any]  # the arguments that are not tensors, by their leaf's number

    @cached_property
    def _argument_tree(self) -> _Tree | None:
        return _tree(self.arguments)

    @cached_property
    def _result_tree(self) -> _Tree | None:
        return _tree(self.results)

    @cached_property
    def _result_count(self) -> int:
        return _count_leaves(self._result_tree)

    def flatten(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Returns the tensors among a call's arguments, in the order of the graph's inputs.

        Arguments that are flat already, or are nested in another way, come back as they are.
        """
        if all(hasattr(argument, "shape") for argument in arguments):
            return arguments
        count = len(self.arguments[0])  # Any further arguments are the module's parameters.
        leaves: list[Any] = []
        if not _collect_leaves(self._argument_tree, (tuple(arguments[:count]), {}), leaves):
            return arguments
        for number, value in self.fixed.items():
            if leaves[number] != value:
                raise InputError(
                    f"got {leaves[number]!r} for an argument that was {value!r} on import; "
                    "import the module again"
                )
        tensors = [leaf for number, leaf in enumerate(leaves) if number not in self.fixed]
        return [*tensors, *arguments[count:]]

    def restructure(self, results: Sequence[Any]) -> Any:
        """Puts the graph's outputs into the containers that the module returns."""
        if isinstance(self.results, int):  # The module returns a bare tensor.
            return results[0]
        if len(results) != self._result_count:
            raise GraphError(
                f"the graph has {len(results)} outputs, but its module returns "
                f"{self._result_count}; set its `structure` to None, and get a tuple"
            )
        return _filled(self._result_tree, iter(results))


# The form in a file, which every later release must read.


def _store_tree(tree: _Tree | None) -> Any:
    if tree is None:
        return None
    kind, context, children = tree
    if kind in _STANDARD.values():
        label = kind.__name__
    elif _is_namedtuple(kind):  # Even a local one will do, since loading can make its like.
        label = "namedtuple", kind.__module__, kind.__qualname__
    elif kind.__module__ == "torch.return_types":  # Without torch, a namedtuple stands in.
        label = "struct sequence", *class_path(kind), kind.__match_args__
    else:
        label = "registered", *class_path(kind)
    return label, context, tuple(map(_store_tree, children))


@cache
def _equivalent_namedtuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """Makes a class for a namedtuple whose own is not imported. Python checks all the names."""
    return namedtuple(name.rpartition(".")[2], fields, rename=True, module=module)


def _load_kind(label: Any, context: Any, length: int) -> Any:
    """Returns the class of a stored container that has `length` children."""
    match label, context:
        case "tuple" | "list", None:
            return _STANDARD[label]
        case "dict" | "OrderedDict", tuple(keys) if len(keys) == length and _are_keys(keys):
            return _STANDARD[label]
        case ("namedtuple", str(module), str(name)), tuple(fields) if len(fields) == length:
            if all(isinstance(field, str) for field in fields):
                kind: Any = imported_class(module, name)
                if kind and _is_namedtuple(kind) and kind._fields == fields:
                    return kind
                return _equivalent_namedtuple(module, name, fields)
        case ("struct sequence", str(module), str(name), tuple(fields)), _:
            if imported_class(module, name):
                return _load_kind(("registered", module, name), context, length)
            return _load_kind(("namedtuple", module, name), fields, length)
        case ("registered", str(module), str(name)), _:
            kind = find_class(module, name)
            from tinyconv.torch_internals import is_container

            if not is_container(kind):
                raise UnsupportedError(
                    f"the file needs {module}.{name} as a container; register it with torch first"
                )
            return kind
    raise ValueError("a container of its arguments or results is described wrongly")


def _are_keys(keys: tuple[Any, ...]) -> bool:
    return len(set(keys)) == len(keys)


def _load_skeleton(stored: Any) -> tuple[Any, int]:
    """Undoes `_store_tree` and `_tree`. It returns the number of leaves too."""
    nodes = 0

    def load(stored: Any) -> _Tree | None:
        nonlocal nodes
        nodes += 1
        if nodes > _MOST_STORED_NODES:  # Shared parts could expand without limit.
            raise ValueError("its arguments or results have too many parts")
        if stored is None:
            return None
        label, context, children = stored
        return _Tree(_load_kind(label, context, len(children)), context, tuple(map(load, children)))

    tree = load(stored)
    count = _count_leaves(tree)
    return _filled(tree, iter(range(count))), count


def store_structure(arguments: Any, results: Any, fixed: Mapping[int, Any]) -> Any:
    """Returns the fields of a `Structure` as plain data, with names in the place of classes."""
    return _store_tree(_tree(arguments)), _store_tree(_tree(results)), dict(fixed)


def load_structure(stored: Any) -> tuple[Any, Any, Mapping[int, Any]]:
    """Undoes `store_structure`."""
    stored_arguments, stored_results, fixed = stored
    arguments, count = _load_skeleton(stored_arguments)
    match arguments, fixed:
        case (tuple(), dict()), dict() if all(type(n) is int and 0 <= n < count for n in fixed):
            return arguments, _load_skeleton(stored_results)[0], fixed
    raise ValueError("its arguments are described wrongly")


def encode_structure(structure: Structure | None, arrays: ArrayTable) -> Any:
    """Returns JSON data for a structure, or for the lack of one."""
    if structure is None:
        return None
    stored = store_structure(structure.arguments, structure.results, structure.fixed)
    return encode(stored, arrays, modules=())


def decode_structure(data: Any, archive: Archive) -> Structure | None:
    """Undoes `encode_structure`."""
    if data is None:
        return None
    with reading(archive):
        return Structure(*load_structure(decode(data, archive, modules=())))
