"""Runs a function in torch, and records its ops as a `Trace` (see `traces`).

Whether `reshape` copies depends on strides, and the strides that torch predicts for a result are
not always those that its kernels give. So nothing is predicted: the ops run on the real tensors.

An op in place is recorded as its out-of-place variant and then a `copy_`. Where nothing could see
the write, that becomes a pure `copy`, which can be compiled:

    y = conv(x)                y = conv(x)
    y.relu_()            ->    r = relu(y)
    return y                   return copy(empty_like_y, r)
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.weak import WeakIdKeyDictionary

from tinyconv import torch_internals
from tinyconv.dynamo import draws
from tinyconv.dynamo.autocast import autocast_inside, autocasting, casting_afresh
from tinyconv.dynamo.fallback import is_plain
from tinyconv.dynamo.traces import (
    Trace,
    TraceGraph,
    current_mode,
    is_dense,
    is_pure,
    is_view,
    root,
)
from tinyconv.errors import UnsupportedError
from tinyconv.frontends.pytorch.aten import CONVERTERS, SHAPE_READERS
from tinyconv.frontends.pytorch.effects import is_random, may_overlap_itself, written_by
from tinyconv.torch_internals import dispatching_to, map_tensors, storage_id, tensors_in

aten = torch.ops.aten
DEEPEST_DECOMPOSITION = 6  # levels of decompositions within decompositions


def record(function: Callable[[], Any], recorder: Recorder) -> tuple[Any, Trace | str]:
    """Calls the function. Returns its result, and its trace or the reason why there is none."""
    settings_are_unchanged = torch_internals.watch_global_settings()
    # Autograd would break up `linear` and its like before the recorder saw them.
    with casting_afresh(), torch_internals.below_autograd(), dispatching_to(recorder):
        result = function()
    if not settings_are_unchanged():
        return result, "it changes one of torch's settings"
    for tensor in tensors_in(result):
        # Even without gradients, a view of a parameter says that it requires them.
        is_leaf = tensor.requires_grad and torch_internals.view_base(tensor) is None
        if is_leaf and recorder.nodes.get(tensor) not in recorder.inputs:
            return result, "it makes a tensor that needs gradients"
    try:
        return result, recorder.finish(result)
    except UnsupportedError as error:
        return result, str(error)


def _run(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an op for real, from inside the recorder."""
    with autocasting(autocast_inside(op)):
        if not torch_internals.is_faking():
            return torch_internals.redispatch(op, args, kwargs)
        if draws.is_dropout(op):  # While it is off, torch 2.11 would copy a fake tensor.
            return torch_internals.call_composite(op, args, kwargs)
        return op(*args, **kwargs)


@contextmanager
def _recording_parts(op: Any, recorder: Recorder) -> Iterator[None]:
    """Gives a recorder the ops of a block, which run as the parts of `op` would in torch."""
    autocast = autocast_inside(op)
    with torch_internals.callers_dispatch_state(), autocasting(autocast), dispatching_to(recorder):
        yield


def _is_recordable(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) or torch_internals.is_fake(tensor)


def _placement(tensor: torch.Tensor) -> tuple[object, ...]:
    """Returns all that says where a tensor's elements lie."""
    return tensor.shape, tensor.stride(), tensor.storage_offset(), storage_id(tensor)


def _without_data(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _add_blank_like(graph: Graph, node: Node) -> Node:
    """Adds an uninitialised tensor, to stand in for an operand whose values do not matter."""
    example, device = node.meta["val"], node.meta["device"]
    args = example.shape, example.stride()
    kwargs = {"dtype": example.dtype, "device": device}
    blank = graph.call_function(aten.empty_strided.default, args, kwargs)
    blank.meta.update(val=example, device=device, mode=root(node).meta["mode"])
    return blank


def _out_of_place_variant(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Returns `relu` for `relu_`, or `unsqueeze` for `unsqueeze_`, or None if none can stand in."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_") or name == "copy_":
        return None
    variant = getattr(aten, name.removesuffix("_"), None)
    if variant is None or is_random(op, args, kwargs):
        return None
    written = written_by(op, args, kwargs)
    if len(written) != 1 or written[0] is not args[0]:
        return None
    if torch.Tag.inplace_view in op.tags:  # It changes the shape or strides, and no element.
        has_view = any(getattr(variant, overload).is_view for overload in variant.overloads())
        return variant if has_view else None
    if not args[0].is_floating_point() or may_overlap_itself(args[0]):
        return None
    return variant


class Recorder(torch_internals.DispatchMode):
    """Builds a trace from the ops that torch dispatches to it, and lets each of them run.

    It never disturbs the run: once it cannot go on recording, it only notes why, in `refusal`.
    `inputs` are all the tensors that the run reads, and those numbered `constant_inputs` hold the
    same values in every call. `depth` counts the decompositions that this recording is inside.
    """

    def __init__(
        self, inputs: Sequence[torch.Tensor], constant_inputs: Collection[int], depth: int = 0
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = TraceGraph()
        self.depth = depth
        self.mode = current_mode()
        self.refusal: str | None = None
        self.nodes: Any = WeakIdKeyDictionary()  # for each live tensor, the node that gave it
        self.inputs = [self.bind(self.graph.placeholder("input"), x) for x in inputs]
        # These are the roots whose values can differ from call to call.
        self.varying = {node for n, node in enumerate(self.inputs) if n not in constant_inputs}
        self.drawn: set[Node] = set()  # those of them that follow from random numbers alone
        self.early: list[Node] = []  # the ops that have made or read those, and nothing else

    def bind(self, node: Node, tensor: torch.Tensor) -> Node:
        """Notes that the node gave this tensor, and returns the node."""
        if not _is_recordable(tensor):
            raise UnsupportedError(f"{node.target} gives a tensor that is not plain and dense")
        node.meta.update(val=_without_data(tensor), device=tensor.device, mode=current_mode())
        self.nodes.setdefault(tensor, node)
        return node

    def node_of(self, tensor: torch.Tensor) -> Node:
        if tensor not in self.nodes:
            raise UnsupportedError("it uses a tensor that no op made, and that is no argument")
        return self.nodes[tensor]  # type: ignore[no-any-return]

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Runs one op and records it. torch calls this in the place of every op."""
        kwargs = kwargs or {}
        if op.namespace == "prim":  # A fake tensor is asked so for its device.
            return op(*args, **kwargs)
        operands = tensors_in((args, kwargs))
        if not self.refusal and not all(map(_is_recordable, operands)):
            self.refusal = f"{op} takes a tensor that is not plain and dense"
        if self.refusal:
            return _run(op, args, kwargs)

        varying = self._varying_roots(self.nodes[x] for x in operands if x in self.nodes)
        if varying - self.drawn and (parts := draws.as_parts(op, args, kwargs)):
            with _recording_parts(op, self):
                return parts()
        is_on_draws = varying and varying <= self.drawn and torch.Tag.inplace_view not in op.tags

        # This comes first, since the op itself will overwrite the operand.
        out_of_place = None if is_on_draws else self._record_out_of_place(op, args, kwargs)
        placements = list(map(_placement, operands))
        result = _run(op, args, kwargs)
        try:
            if list(map(_placement, operands)) != placements:
                if out_of_place is None or self.node_of(args[0]).op == "placeholder":
                    raise UnsupportedError(f"{op} reshapes a tensor in place")
                self.nodes[args[0]] = self.node_of(out_of_place)  # The tensor is that view now.
            elif op is aten.lift_fresh.default:  # This is `torch.tensor(...)` of a literal.
                with torch_internals.outside_all_modes():
                    literal = args[0].clone()
                self.bind(self.graph.call_function(torch.Tensor.clone, (literal,)), result)
            elif out_of_place is None:
                self._add_op(op, args, kwargs, result)
            elif storage_id(out_of_place) != storage_id(args[0]):
                self._add_op(aten.copy_.default, (args[0], out_of_place), {}, result)
        except UnsupportedError as error:
            self.refusal = self.refusal or str(error)
        return result

    def _varying_roots(self, nodes: Iterable[Node]) -> set[Node]:
        return self.varying.intersection(map(root, nodes))

    def _record_out_of_place(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs and records the out-of-place variant of an op. Returns its result, or None."""
        variant = _out_of_place_variant(op, args, kwargs)
        if variant is not None:
            # If these arguments are wrong, it is for the op itself to say so.
            with suppress(RuntimeError, IndexError), dispatching_to(self):
                return variant(*args, **kwargs)
        return None

    def _add_op(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """Adds the node for an op that has just run."""
        name = op.overloadpacket.__name__
        operands, results = tensors_in((args, kwargs)), tensors_in(result)
        writes = written_by(op, args, kwargs)
        has_effect = op.namespace != "aten" or is_random(op, args, kwargs) or result is None
        pure = not (writes or has_effect)
        if pure and any(result is operand for operand in operands):
            return  # It did nothing, like `to` with nothing to convert.

        node_args, node_kwargs = map_tensors(self.node_of, (args, kwargs))
        if (pure and name in SHAPE_READERS) or draws.draws_like_operand(op):
            node_args = (_add_blank_like(self.graph, node_args[0]), *node_args[1:])
        node = self.graph.call_function(op, tuple(node_args), dict(node_kwargs))
        written_nodes = [self.node_of(tensor) for tensor in writes]
        node.meta.update(writes=written_nodes, effect=has_effect, mode=current_mode())
        node.meta["autocast"] = autocast_inside(op)

        varying = self._varying_roots(node.all_input_nodes)
        varies = has_effect or bool(varying)
        leaves = [leaf for leaf in torch_internals.tree_leaves(result) if leaf is not None]
        if varies and len(results) < len(leaves):
            raise UnsupportedError(f"{op} gives a number that depends on the data")

        by_storage = {storage_id(operand): self.node_of(operand) for operand in operands}
        if isinstance(result, torch.Tensor):
            self.bind(node, result)
            node.meta["base"] = by_storage.get(storage_id(result))
        elif results:
            self._add_items(node, result, by_storage)
        made = set(map(root, [node, *node.users, *written_nodes]))
        if varies:
            self.varying |= made
        is_drawn = varies and varying <= self.drawn and op.namespace == "aten" and results
        if not is_drawn:
            self.drawn -= made
        elif not is_view(node):
            self.drawn |= made
            self.early.append(node)
            return
        if pure and results and name not in CONVERTERS and name not in SHAPE_READERS:
            node.meta["decomposition"] = self.decompose(op, args, kwargs)

    def _add_items(self, node: Node, results: Sequence[Any], by_storage: dict[int, Node]) -> None:
        """Adds a `getitem` for each tensor among an op's several results."""
        node.meta["val"] = map_tensors(_without_data, results)
        for position, tensor in enumerate(results):
            if not isinstance(tensor, torch.Tensor):
                continue
            item = self.bind(self.graph.call_function(operator.getitem, (node, position)), tensor)
            item.meta["base"] = by_storage.get(storage_id(tensor))
            by_storage.setdefault(storage_id(tensor), item)
            # The op as a whole takes after its first result.
            node.meta.setdefault("device", tensor.device)
            node.meta.setdefault("base", item.meta["base"])

    def decompose(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace | None:
        """Returns a trace of torch's decomposition of the op, if there is one and it is pure."""
        if self.depth == DEEPEST_DECOMPOSITION:
            return None
        decomposition = torch_internals.decomposition_of(op)
        if decomposition is None:
            return None
        inner = Recorder(tensors_in((args, kwargs)), (), self.depth + 1)
        try:
            with _recording_parts(op, inner):
                result = decomposition(*args, **kwargs)
            trace = inner.finish(result)
        except Exception:  # Decompositions assert what they do not cover. The op then stays whole.
            return None
        is_usable = result is not NotImplemented and all(map(is_pure, trace.graph.nodes))
        return trace if is_usable else None

    def finish(self, result: Any) -> Trace:
        """Returns the trace of a run that gave this result, or raises UnsupportedError."""
        if self.refusal:
            raise UnsupportedError(self.refusal)
        leaves, structure = torch_internals.tree_flatten(result)
        output = self.graph.output(map_tensors(self.node_of, leaves))
        _make_copies_pure(self.graph)
        draws.place_early(self.early)
        self._eliminate_dead_code()
        results: Any = output.args[0]
        return Trace(self.graph, self.inputs, list(results), structure, self.mode)

    def _eliminate_dead_code(self) -> None:
        """Erases unread pure ops. An unknown one stays: `cholesky` may be there just to raise."""
        for node in reversed(self.graph.nodes):
            if node.op != "call_function" or node.users or not is_pure(node):
                continue
            is_unknown = "decomposition" in node.meta and node.meta["decomposition"] is None
            if is_unknown and root(node) in self.varying and self.depth == 0:
                node.meta["effect"] = True
            else:
                self.graph.erase_node(node)


def _make_copies_pure(graph: Graph) -> None:
    """Turns `copy_` into `copy` where it overwrites all of a value that no alias reads again."""
    time = {node: number for number, node in enumerate(graph.nodes)}
    aliases: dict[Node, list[Node]] = {}  # for each root, the nodes so far that use its memory

    def later_users(value: Node, write: Node) -> list[Node]:
        return [user for user in value.users if time[user] > time[write]]

    for node in list(graph.nodes):
        if node.target is not aten.copy_.default:
            aliases.setdefault(root(node), []).append(node)
            continue
        target, source = node.all_input_nodes[0], node.all_input_nodes[-1]
        memory = root(target)
        if memory.op == "placeholder" or not _covers_its_memory(target):
            continue
        if any(later_users(alias, node) for alias in aliases[memory] if alias is not target):
            continue
        if _is_hidden_from_autograd(node, target):
            continue
        with graph.inserting_before(node):
            blank = _add_blank_like(graph, target)
            pure_copy = graph.call_function(aten.copy.default, (blank, source))
        pure_copy.meta.update(blank.meta)
        time[pure_copy] = time[node]
        aliases[pure_copy] = [pure_copy]
        for user in later_users(target, node):
            _replace_operand(user, target, pure_copy)
        graph.erase_node(node)


def _covers_its_memory(node: Node) -> bool:
    example, whole = node.meta["val"], root(node).meta["val"]
    return (
        is_dense(example)
        and example.numel() * example.element_size() == whole.untyped_storage().nbytes()
    )


def _is_hidden_from_autograd(write: Node, target: Node) -> bool:
    """Tells whether a write leaves a value its old gradient, as under `no_grad` or by `detach`."""
    if target.target is aten.detach.default or write.meta["mode"] != target.meta["mode"]:
        return True
    base = target.meta.get("base")
    return base is not None and _is_hidden_from_autograd(write, base)


def _replace_operand(user: Node, old: Node, new: Node) -> None:
    """Makes an op read `new` in the place of `old`, and updates what `meta` says of aliasing."""
    user.replace_input_with(old, new)
    for node in (user, *user.users):  # The base of a `getitem` is an operand of the op before it.
        if node.meta.get("base") is old:
            node.meta["base"] = new
    user.meta["writes"] = [new if node is old else node for node in user.meta.get("writes", ())]
