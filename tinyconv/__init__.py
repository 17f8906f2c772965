"""tinyconv: a small, fast compiler for convolutional networks."""

from typing import Any

from tinyconv.errors import (
    CompilerError,
    Error,
    GraphError,
    InputError,
    LimitError,
    ScheduleError,
    TargetError,
    UnsupportedError,
)
from tinyconv.frontends.builder import Graph, Value
from tinyconv.frontends.functions import (
    add,
    cast,
    clip,
    concat,
    div,
    flatten,
    flip,
    leaky_relu,
    mean,
    mul,
    pad,
    prelu,
    relu,
    reshape,
    sigmoid,
    sub,
    tanh,
)
from tinyconv.frontends.layers import (
    avg_pool,
    batch_norm,
    conv,
    conv_transpose,
    global_avg_pool,
    global_max_pool,
    linear,
    max_pool,
)
from tinyconv.program import Program, compile
from tinyconv.tools.comparison import Comparison, compare

cat, clamp = concat, clip  # torch's names


def from_torch(module: Any, *example_inputs: Any) -> Graph:
    """The graph of an `nn.Module` at its example inputs' shapes, or of an `ExportedProgram`."""
    from tinyconv.frontends import torch  # importing torch takes seconds

    return torch.from_torch(module, *example_inputs)


__all__ = [
    "Comparison", "CompilerError", "Error", "Graph", "GraphError", "InputError", "LimitError",
    "Program", "ScheduleError", "TargetError", "UnsupportedError", "Value", "add", "avg_pool",
    "batch_norm", "cast", "cat", "clamp", "clip", "compare", "compile", "concat", "conv",
    "conv_transpose", "div", "flatten", "flip", "from_torch", "global_avg_pool", "global_max_pool",
    "leaky_relu", "linear", "max_pool", "mean", "mul", "pad", "prelu", "relu", "reshape", "sigmoid",
    "sub", "tanh",
]  # fmt: skip
