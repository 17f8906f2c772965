"""`tinyconv opt`: text in, some passes, and text out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tinyconv.compiler.options import Options
from tinyconv.compiler.shape_function import ShapeFunction
from tinyconv.compiler.user_passes import checked_late, name_of
from tinyconv.errors import CompilerError, Error, GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.binding import bind
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.loops import STATIC, Module
from tinyconv.ir.ops.base import Absent
from tinyconv.ir.text.printing import format_ir
from tinyconv.passes.pipeline import built_in_passes
from tinyconv.passes.running import Stage, run_passes
from tinyconv.tools.transforms.parsing import parse


def _with_stand_ins(network: Network) -> Network:
    """Text shows no weights, so any will do."""
    rng = np.random.default_rng(0)

    def filled(node: Node) -> Node:
        if not isinstance(node.op, Absent):
            return node
        cells = (1 + rng.random(node.type.shape, "float32")).astype(node.type.dtype)
        return replace(node, op=ops.Constant(cells, node.op.is_parameter))

    return replace(network, nodes=tuple(map(filled, network.nodes)))


def run_on_text(text: str, passes: Sequence[str | Callable[[Any], Any]], options: Options) -> str:
    """`passes` are names of built-in ones, or functions."""
    parsed, shape_constraints = parse(text), STATIC
    if not passes:
        return str(parsed)
    ir = _with_stand_ins(parsed.network) if isinstance(parsed, Graph) else parsed
    if isinstance(parsed, Graph) and parsed.network.is_dynamic:
        shape_function = ShapeFunction(parsed, options.typical)
        ir, shape_constraints = bind(ir, shape_function.symbols), shape_function.shape_constraints
    known = dict(built_in_passes(options.resolve(), shape_constraints))
    on_loops = list(known)[list(known).index("lower_to_loops") + 1 :]
    for given in passes:
        name = name_of(given) if callable(given) else arguments.choice("a pass", given, [*known])
        if not callable(given) and (name in on_loops) != isinstance(ir, Module):
            raise GraphError(f"the pass {name} is for {'loops' if name in on_loops else 'a graph'}")
        try:
            step = checked_late(given) if callable(given) else known[name]
            ir = run_passes(Stage("text", ir), [(name, step)])[-1].ir
        except (AssertionError, LookupError, ValueError, TypeError, AttributeError) as error:
            if callable(given) or isinstance(error, Error):
                raise
            message = f"{name} cannot take this IR ({error!r}); it may need the passes before it"
            raise CompilerError(message) from error
    return format_ir(ir)
