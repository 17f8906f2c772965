"""`tinyconv opt`: parses IR from text, runs the passes that the user names, and prints the result.

Like `mlir-opt`, it serves to see or test one pass on a small example.
"""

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
from tinyconv.ir.module import STATIC, Module
from tinyconv.ir.ops.base import Absent
from tinyconv.ir.regions import map_nodes
from tinyconv.ir.text.printing import format_ir
from tinyconv.passes.pipeline import built_in_passes
from tinyconv.passes.running import Pass, Stage, pass_names, run_passes, split_after
from tinyconv.tools.transforms.parsing import parse


def transform_text(
    text: str, passes: Sequence[str | Callable[[Any], Any]], options: Options
) -> str:
    """Returns the text after some passes, each the name of a built-in one or a user's function."""
    parsed = parse(text)
    if not passes:
        return str(parsed)
    ir = _with_random_weights(parsed.network) if isinstance(parsed, Graph) else parsed
    constraints = STATIC
    if isinstance(parsed, Graph) and parsed.network.is_dynamic:
        shape_function = ShapeFunction(parsed, options.typical)
        ir = bind(ir, shape_function.symbols)
        constraints = shape_function.shape_constraints
    built_in = built_in_passes(options.resolve(), constraints)
    # The passes run one at a time, so that each is known to get valid IR of the kind it takes.
    for item in passes:
        if callable(item):
            ir = _run_one(ir, (name_of(item), checked_late(item)))
        else:
            ir = _run_built_in(ir, item, built_in)
    return format_ir(ir)


def _run_one(ir: Network | Module, named: Pass) -> Network | Module:
    return run_passes(Stage("text", ir), [named])[-1].ir


def _run_built_in(ir: Network | Module, name: str, built_in: Sequence[Pass]) -> Network | Module:
    """Runs a built-in pass out of its usual order, and explains the crash that this may cause."""
    name = arguments.choice("a pass", name, pass_names(built_in))
    _, on_loops = split_after(built_in, "lower_to_loops")
    takes_loops = name in pass_names(on_loops)
    if takes_loops != isinstance(ir, Module):
        raise GraphError(f"the pass {name} is for {'loops' if takes_loops else 'a graph'}")
    try:
        return _run_one(ir, (name, dict(built_in)[name]))
    except (AssertionError, LookupError, ValueError, TypeError, AttributeError) as error:
        if isinstance(error, Error):
            raise
        message = f"{name} cannot take this IR ({error!r}); it may need the passes before it"
        raise CompilerError(message) from error


def _with_random_weights(network: Network) -> Network:
    """Gives an array to each constant that the text only names. No output shows its values."""
    rng = np.random.default_rng(0)

    def filled(node: Node) -> Node:
        if not isinstance(node.op, Absent):
            return node
        # Values from 1 to 2 are safe as a variance or a divisor.
        array = (1 + rng.random(node.type.shape, "float32")).astype(node.type.dtype)
        return replace(node, op=ops.Constant(array, node.op.is_parameter))

    return map_nodes(network, filled)
