"""Makes `nn.LSTM`, `nn.GRU` and `nn.RNN` export as one op, whose sequence length can be dynamic.

To find the shapes of such a layer's results, torch would run each step, and so fix its length.
During an export the layers therefore call the custom op `tinyconv::recurrent`, which has a shape
rule. Its converter is in `sequences`.
"""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from tinyconv.torch_internals import PatchPoint, patched

# The keys are the names of torch's functions, such as `torch.lstm`.
LAYERS = {
    "lstm": PatchPoint.LSTM,
    "gru": PatchPoint.GRU,
    "rnn_tanh": PatchPoint.RNN_TANH,
    "rnn_relu": PatchPoint.RNN_RELU,
}
# After the name come that function's arguments, but with the initial states always in a list.
SCHEMA = (
    "(str name, Tensor x, Tensor[] starts, Tensor[] weights, bool has_biases, int layers, "
    "float dropout, bool train, bool bidirectional, bool batch_first) -> Tensor[]"
)


def _run(name: str, x: Any, starts: Any, *rest: Any) -> list[Any]:
    """Computes the op in torch. The results are the output and then the final states."""
    start = starts if name == "lstm" else starts[0]
    return list(getattr(torch, name)(x, start, *rest))


def _empty_results(name: str, x: Any, starts: Any, *rest: Any) -> list[Any]:
    """Returns tensors of the shapes that `_run` would give."""
    *_, bidirectional, _batch_first = rest
    directions = 2 if bidirectional else 1
    output = x.new_empty(*x.shape[:2], starts[0].shape[-1] * directions)
    return [output, *(start.new_empty(start.shape) for start in starts)]


_RECURRENT = torch.library.custom_op("tinyconv::recurrent", _run, mutates_args=(), schema=SCHEMA)
_RECURRENT.register_fake(_empty_results)


def keeping_recurrent_layers_whole() -> AbstractContextManager[None]:
    """Returns a context in which this thread's recurrent layers call the custom op."""
    thread = threading.get_ident()

    def call(name: str, x: Any, start: Any, *rest: Any) -> Any:
        # The overload for packed sequences has one more argument, so `has_biases` comes later.
        is_packed = not isinstance(rest[1], bool)
        if threading.get_ident() != thread or is_packed:
            return getattr(torch, name)(x, start, *rest)
        starts = list(start) if name == "lstm" else [start]
        return _RECURRENT(name, x, starts, *rest)

    return patched({point: partial(call, name) for name, point in LAYERS.items()})
