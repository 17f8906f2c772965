"""tinyconv: a small, fast compiler for convolutional networks."""

from collections.abc import Mapping, Sequence
from os import PathLike as _PathLike
from pathlib import Path as _Path
from typing import Any

from tinyconv import platforms  # noqa: F401 (first, since it refuses where the rest would fail)
from tinyconv.compiler.choices import Choices
from tinyconv.errors import (
    CompilerError,
    Error,
    GraphError,
    InputError,
    LimitError,
    ParseError,
    ScheduleError,
    TargetError,
    UnsupportedError,
)
from tinyconv.frontends import onnx_importer
from tinyconv.frontends.builder import formula
from tinyconv.frontends.builder.functions import (
    abs,
    add,
    cast,
    clip,
    cos,
    detach,
    div,
    elu,
    erf,
    exp,
    expm1,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    log,
    log1p,
    maximum,
    minimum,
    mish,
    mul,
    neg,
    pow,
    prelu,
    reciprocal,
    relu,
    rsqrt,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    sub,
    tanh,
    where,
)
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.builder.indexing import assign, gather, index, index_select, slice_scatter
from tinyconv.frontends.builder.layers import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    batch_norm,
    conv,
    conv_transpose,
    global_avg_pool,
    global_max_pool,
    linear,
    max_pool,
)
from tinyconv.frontends.builder.logic import (
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    ceil,
    eq,
    floor,
    floor_divide,
    fmod,
    ge,
    gt,
    le,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    lt,
    ne,
    remainder,
    round,
    sign,
    trunc,
)
from tinyconv.frontends.builder.lookups import topk
from tinyconv.frontends.builder.own import apply
from tinyconv.frontends.builder.own import converting as _converting
from tinyconv.frontends.builder.quantizing import dequantize_linear, quantize_linear
from tinyconv.frontends.builder.recurrent import cumsum, gru, lstm
from tinyconv.frontends.builder.reductions import (
    amax,
    amin,
    argmax,
    argmin,
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    log_softmax,
    matmul,
    mean,
    scaled_dot_product_attention,
    softmax,
    std,
    sum,
    var,
    vector_norm,
)
from tinyconv.frontends.builder.resize import interpolate
from tinyconv.frontends.builder.sampling import grid_sample
from tinyconv.frontends.builder.shapes import (
    chunk,
    concat,
    expand,
    flatten,
    flip,
    pad,
    permute,
    pixel_shuffle,
    pixel_unshuffle,
    reshape,
    select,
    slice,
    split,
    squeeze,
    stack,
    transpose,
    unsqueeze,
)
from tinyconv.ir import ops
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var as Axis
from tinyconv.ir.loops import Module
from tinyconv.ir.ops import Op
from tinyconv.ir.schedules import Schedule
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.program import Program, Stream, compile
from tinyconv.program.tuning import tune
from tinyconv.tools.analysis.costs import Summary, summary
from tinyconv.tools.analysis.profiling import Profile
from tinyconv.tools.checking.comparison import Comparison, compare
from tinyconv.tools.transforms.calibration import quantize
from tinyconv.tools.transforms.gradients import grad
from tinyconv.tools.transforms.parsing import parse

cat, clamp = concat, clip  # torch's names


def from_torch(
    module: Any,
    *example_inputs: Any,
    shapes: Sequence[Sequence[int | str] | None] | None = None,
    parameters: str = "constants",
    converters: Mapping[Any, Any] | None = None,
) -> Graph:
    """The graph of an `nn.Module` at its examples' shapes, an `ExportedProgram` or a .pt2 file.

    `shapes` has None or a shape for each tensor, in which a name leaves a size open. With
    `parameters="inputs"`, the module's parameters follow its own inputs. `converters` has
    functions that build ops from their operands, by the ops' names.
    """
    from tinyconv.frontends.pytorch import importer  # importing torch takes seconds

    with _converting(converters):
        graph = importer.from_torch(module, *example_inputs, shapes=shapes, parameters=parameters)
    graph.name = _name_of(module) or type(module).__name__
    return graph


def _name_of(model: Any) -> str:
    return _Path(model).stem if isinstance(model, str | _PathLike) else ""


def from_onnx(
    model: Any,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    values: Mapping[str, Any] | None = None,
    converters: Mapping[str, Any] | None = None,
) -> Graph:
    """The graph of an ONNX file, its bytes or a `ModelProto`.

    `shapes` fixes or renames the sizes that the file leaves open. `inputs` and `outputs` name the
    tensors at which to cut out a subgraph. `values` makes constants of some inputs. `converters`
    has functions that build nodes from their inputs and attributes, by op type.
    """
    with _converting(converters):
        graph: Graph = onnx_importer().from_onnx(model, shapes or {}, inputs, outputs, values)
    graph.name = _name_of(model)
    return graph


__all__ = [
    "Axis",
    "Choices",
    "Comparison",
    "CompilerError",
    "Error",
    "Formula",
    "Graph",
    "GraphError",
    "InputError",
    "LimitError",
    "Module",
    "Network",
    "Node",
    "Op",
    "ParseError",
    "Profile",
    "Program",
    "Rewriter",
    "Schedule",
    "ScheduleError",
    "Stream",
    "Summary",
    "TargetError",
    "UnsupportedError",
    "Value",
    "abs",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "add",
    "amax",
    "amin",
    "apply",
    "argmax",
    "argmin",
    "assign",
    "avg_pool",
    "batch_norm",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "cast",
    "cat",
    "ceil",
    "chunk",
    "clamp",
    "clip",
    "compare",
    "compile",
    "concat",
    "conv",
    "conv_transpose",
    "cos",
    "cumsum",
    "dequantize_linear",
    "detach",
    "div",
    "elu",
    "eq",
    "erf",
    "exp",
    "expand",
    "expm1",
    "flatten",
    "flip",
    "floor",
    "floor_divide",
    "fmod",
    "formula",
    "from_onnx",
    "from_torch",
    "gather",
    "ge",
    "gelu",
    "global_avg_pool",
    "global_max_pool",
    "glu",
    "grad",
    "grid_sample",
    "group_norm",
    "gru",
    "gt",
    "hardsigmoid",
    "hardswish",
    "index",
    "index_select",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "le",
    "leaky_relu",
    "linear",
    "local_response_norm",
    "log",
    "log1p",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lstm",
    "lt",
    "matmul",
    "max_pool",
    "maximum",
    "mean",
    "minimum",
    "mish",
    "mul",
    "ne",
    "neg",
    "ops",
    "pad",
    "parse",
    "permute",
    "pixel_shuffle",
    "pixel_unshuffle",
    "pow",
    "prelu",
    "quantize",
    "quantize_linear",
    "reciprocal",
    "relu",
    "remainder",
    "reshape",
    "rewrite",
    "round",
    "rsqrt",
    "scaled_dot_product_attention",
    "select",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "slice",
    "slice_scatter",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "squeeze",
    "stack",
    "std",
    "sub",
    "sum",
    "summary",
    "tanh",
    "topk",
    "transpose",
    "trunc",
    "tune",
    "unsqueeze",
    "var",
    "vector_norm",
    "where",
]  # fmt: skip
