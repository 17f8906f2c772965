"""Records a call as a trace, and then undoes the call.

`planning` turns the trace into a *plan*, a list of compiled segments and torch ops, which then
makes the real call. `traces.py` describes a trace and the keys of each node's `meta`. It also
defines a node's *root*: the node that allocated the memory which it uses, perhaps through views.

The results of a recorded call cannot be returned: they have no history for autograd, and other bits
than the plan's. So the dry run puts back every tensor that it wrote, and torch's random state.

Batch norm would end a compiled program, since it writes. So it is recorded as a pure op, and an
effect that can move out of the program's way:

    y = batch_norm(x, mean, var)    ->    y, m, v = functional_batch_norm(x, mean, var)
                                          mean.copy_(m); var.copy_(v)       moves late

Its `num_batches_tracked += 1` is recorded as it is, and moves early.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tinyconv.dynamo.autocast import autocasting, current_autocast
from tinyconv.dynamo.traces import (
    Trace,
    current_mode,
    ran_with_gradients,
    read_roots,
    root,
    written_roots,
)
from tinyconv.dynamo.tracing import Recorder, record
from tinyconv.errors import UnsupportedError
from tinyconv.frontends.pytorch.effects import arguments_by_name, written_by
from tinyconv.torch_internals import dispatching_to, functional_batch_norm, is_composite, is_fake

aten = torch.ops.aten
# Where a function has no derivative, as relu has none at 0, an op and its decomposition may choose
# different gradients. A composite op cannot, since torch differentiates its decomposition. These
# ops are not composite, but they have no such point, so they are safe to decompose as well.
SMOOTH = {"_weight_norm_interface", "addcmul", "addcdiv", "lerp", "mse_loss", "im2col"}


def trace_dry_run(
    function: Callable[[], Any],
    tensors: Sequence[torch.Tensor],
    constant_inputs: Collection[int],
    trains: bool,
) -> Trace | str:
    """Returns the function's trace, or why there is none, and leaves no other sign of the call."""
    recorder = _DryRunRecorder(tensors, constant_inputs, trains)
    had_gradients = torch.is_grad_enabled()
    gpus = {x.device for x in tensors if x.is_cuda}
    with torch.random.fork_rng(gpus), autocasting(current_autocast()):
        try:
            _, trace = record(function, recorder)
        except Exception as error:  # If the mistake is the caller's, torch will now raise it.
            trace = str(error).partition("\n")[0]
        finally:
            torch.set_grad_enabled(had_gradients)
            for saved in reversed(recorder.undo_log):
                saved.restore()
    if isinstance(trace, str) or not trains:
        return trace
    if any(node.meta["mode"].inference for node in trace.graph.nodes if "mode" in node.meta):
        return "it needs gradients, and also uses inference mode"
    _propagate_needs_grad(trace)
    return replace(trace, trains=True)


def update_statistic(statistic: torch.Tensor, value: torch.Tensor) -> None:
    """Overwrites a running statistic unseen by autograd, as torch's own batch norm does."""
    statistic.data.copy_(value)


class _SavedTensor:
    """Remembers a tensor's values, and where they lie, since `x.data = y` changes that too."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.place = tensor, tensor.data
        # `fill_` may write to an expanded tensor, but `copy_` may not.
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        sizes = [size if stride else min(size, 1) for size, stride in axes]
        self.elements = self.place.as_strided(sizes, tensor.stride())
        self.values = self.elements.clone()

    def restore(self) -> None:
        with torch.inference_mode(self.tensor.is_inference()):
            self.elements.data.copy_(self.values)
            if not self.tensor.is_set_to(self.place):
                self.tensor.data = self.place


def _increments_counter(op: Any, args: Sequence[Any]) -> bool:
    """Tells whether the op adds a number to an integer scalar, like `num_batches_tracked += 1`."""
    if op is not aten.add_.Tensor:
        return False
    counter, step = args[:2]
    return counter.ndim == 0 and not counter.is_floating_point() and type(step) is int


class _DryRunRecorder(Recorder):  # type: ignore[no-untyped-call]
    """Records as its base class does, but keeps what is needed to undo writes to the inputs."""

    def __init__(
        self, inputs: Sequence[torch.Tensor], constant_inputs: Collection[int], trains: bool
    ) -> None:
        super().__init__(inputs, constant_inputs)
        self.trains = trains
        self.undo_log: list[_SavedTensor] = []
        for node, x in zip(self.inputs, inputs, strict=True):
            node.meta["needs_grad"] = trains and x.requires_grad

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if self.refusal:  # Further writes could not be traced to the inputs, and so not undone.
            raise UnsupportedError(self.refusal)
        kwargs = kwargs or {}
        arguments = arguments_by_name(op, args, kwargs)
        written = written_by(op, args, kwargs)
        # In training, a batch norm writes to two operands: its running mean and variance.
        updates_statistics = op is aten.batch_norm.default and len(written) == 2
        if updates_statistics:
            return self._batch_norm(arguments)

        written_inputs = [x for x in written if root(self.node_of(x)).op == "placeholder"]
        self.undo_log += [_SavedTensor(x) for x in written_inputs if not is_fake(x)]
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if written_inputs and _increments_counter(op, args):
            newest = next(iter(reversed(self.graph.nodes)))  # torch 2.11 gives no iterator.
            newest.meta["placement"] = "early"
        return result

    def _batch_norm(self, arguments: Mapping[str, Any]) -> Any:
        """Records a batch norm that updates its running statistics, and returns its result."""
        args = [value for name, value in arguments.items() if name != "cudnn_enabled"]
        with dispatching_to(self):
            y, _, _, new_mean, new_variance = functional_batch_norm(*args)
        for name, value in (("running_mean", new_mean), ("running_var", new_variance)):
            old, new = self.node_of(arguments[name]), self.node_of(value)
            update = self.graph.call_function(update_statistic, (old, new))
            update.meta.update(writes=[old], effect=True, mode=current_mode(), placement="late")
            self.varying.add(root(old))
            self.drawn.discard(root(old))
        return y

    def decompose(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace | None:
        """Returns a decomposition only if its gradient is sure to be the op's own."""
        decomposition = super().decompose(op, args, kwargs)
        if not (decomposition and self.trains):
            return decomposition
        is_safe = all(map(_keeps_gradient, _decomposed_ops(op, decomposition)))
        return decomposition if is_safe else None


def _keeps_gradient(op: Any) -> bool:
    """Tells whether an op is sure to have the same gradient as its decomposition."""
    return op.is_view or is_composite(op) or op.overloadpacket.__name__ in SMOOTH


def _decomposed_ops(op: Any, decomposition: Trace) -> Iterator[Any]:
    """Yields the op, and every op at any depth of its decomposition that is decomposed in turn."""
    yield op
    for node in decomposition.graph.nodes:
        if inner := node.meta.get("decomposition"):
            yield from _decomposed_ops(node.target, inner)


def _propagate_needs_grad(trace: Trace) -> None:
    """Marks the values that depend on an input which needs a gradient.

    A write marks the root of its target, and so all that shares that memory, before it and after.
    """
    for node in trace.graph.nodes:
        stops_gradient = node.target is aten.detach.default or "placement" in node.meta
        if stops_gradient or not ran_with_gradients(node):
            continue
        sources = [*node.all_input_nodes, *read_roots(node)]
        if any(source.meta.get("needs_grad") for source in sources):
            for reached in (node, *written_roots(node)):
                reached.meta["needs_grad"] = True
