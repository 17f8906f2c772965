"""The public names that need the compiler. `__init__.py` loads this when one is first used."""

# Each builder module lists its public functions in its `__all__`, and they all become `tc.NAME`.
# Other names are imported as `X as X`, which tells a type checker that they are exported.
# ruff: noqa: F403

from collections.abc import Mapping, Sequence
from os import PathLike as _PathLike
from pathlib import Path as _Path
from typing import TYPE_CHECKING, Any

from tinyconv.compiler.choices import Choices as Choices
from tinyconv.compiler.user_passes import rewrite as rewrite
from tinyconv.frontends import onnx_importer as _onnx_importer
from tinyconv.frontends.builder import formula as formula
from tinyconv.frontends.builder.assigning import *
from tinyconv.frontends.builder.contracting import *
from tinyconv.frontends.builder.control import *
from tinyconv.frontends.builder.functions import *
from tinyconv.frontends.builder.graph import Graph as Graph
from tinyconv.frontends.builder.graph import Value as Value
from tinyconv.frontends.builder.graph import load_graph as load_graph
from tinyconv.frontends.builder.indexing import *
from tinyconv.frontends.builder.inlining import *
from tinyconv.frontends.builder.layers import *
from tinyconv.frontends.builder.logic import *
from tinyconv.frontends.builder.matrices import *
from tinyconv.frontends.builder.normalization import *
from tinyconv.frontends.builder.patches import *
from tinyconv.frontends.builder.pooling import *
from tinyconv.frontends.builder.quantizing import *
from tinyconv.frontends.builder.randomness import *
from tinyconv.frontends.builder.recurrent import *
from tinyconv.frontends.builder.reducing import *
from tinyconv.frontends.builder.resize import *
from tinyconv.frontends.builder.roi import *
from tinyconv.frontends.builder.running import *
from tinyconv.frontends.builder.sampling import *
from tinyconv.frontends.builder.scattering import *
from tinyconv.frontends.builder.selecting import *
from tinyconv.frontends.builder.shapes import *
from tinyconv.frontends.builder.sizes import *
from tinyconv.frontends.builder.sorting import *
from tinyconv.frontends.builder.suppression import *
from tinyconv.frontends.builder.trigonometry import *
from tinyconv.frontends.builder.user_converters import converting as _converting
from tinyconv.frontends.builder.user_ops import *
from tinyconv.ir import all_ops as _all_ops
from tinyconv.ir.formula import Formula as Formula
from tinyconv.ir.graph import Network as Network
from tinyconv.ir.graph import Node as Node
from tinyconv.ir.index import Var as _Var
from tinyconv.ir.module import Module as Module
from tinyconv.ir.ops import Op as Op
from tinyconv.passes.graph.rewriter import Rewriter as Rewriter
from tinyconv.passes.loop.schedule import Schedule as Schedule
from tinyconv.program.compiling import compile as compile
from tinyconv.program.tuning import tune as tune
from tinyconv.tools.analysis.costs import Summary as Summary
from tinyconv.tools.analysis.costs import summary as summary
from tinyconv.tools.analysis.profiling import Profile as Profile
from tinyconv.tools.checking.comparison import Comparison as Comparison
from tinyconv.tools.checking.comparison import compare as compare
from tinyconv.tools.transforms.calibration import quantize as quantize
from tinyconv.tools.transforms.gradients import grad as grad
from tinyconv.tools.transforms.parsing import parse as parse

if TYPE_CHECKING:
    from tinyconv.dynamo.explaining import Explanation as _Explanation

ops = _all_ops
Axis = _Var  # the type of the index variables that an op's `formula` gets


def from_torch(
    module: Any,
    *example_inputs: Any,
    shapes: Sequence[Sequence[int | str] | None] | None = None,
    parameters: str = "constants",
    converters: Mapping[Any, Any] | None = None,
) -> Graph:
    """Imports an `nn.Module`, an `ExportedProgram` or a .pt2 file, and returns its graph.

    A module is traced on `example_inputs`, and takes their shapes.

    - `shapes` has None or a shape for each input tensor. A string in a shape names a dynamic size.
    - `parameters="inputs"` makes the module's parameters further inputs, after its own. By default
      they are constants.
    - `converters` maps an op's name to a function that builds it from its operands.
    """
    from tinyconv.frontends.pytorch import importer  # importing torch takes seconds

    with _converting(converters):
        graph = importer.from_torch(module, *example_inputs, shapes=shapes, parameters=parameters)
    graph.name = _name_of(module) or type(module).__name__
    return graph


def _name_of(model: Any) -> str:
    """Returns the stem of a model's path, or "" for a model that is no file."""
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
    """Imports an ONNX file, its bytes or a `ModelProto`, and returns its graph.

    - `shapes` maps an input's name to its shape, to fix or rename the file's dynamic sizes.
    - `inputs` and `outputs` name the tensors at which to cut out a subgraph.
    - `values` maps an input's name to an array, which makes that input a constant.
    - `converters` maps an op type to a function that builds a node from its inputs and attributes.
    """
    with _converting(converters):
        graph: Graph = _onnx_importer().from_onnx(model, shapes or {}, inputs, outputs, values)
    graph.name = _name_of(model)
    return graph


def explain() -> "_Explanation":
    """Says what `torch.compile` has compiled, what it left to torch and why, and what that cost.

    It covers every graph that has reached this backend since the last `torch.compiler.reset()`.
    """
    from tinyconv.dynamo import explaining  # importing torch takes seconds

    return explaining.explain()
