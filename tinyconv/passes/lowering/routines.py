"""Lowers a routine, such as a sort, to the loops that it writes itself.

    %y = cumsum(%x, dim=1)    ->    for row in parallel(4):
                                        totals[] = 0
                                        for step in range(9):
                                            totals[] = totals[] + x[row, step]
                                            y[row, step] = totals[]

The routine says which loops are tasks and which are vectors. It leaves only its *copies*, the
nests that move whole blocks, for the target to schedule.
"""

from __future__ import annotations

from tinyconv.ir.binding import symbols_in
from tinyconv.ir.expr import Buffer
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.loop_builder import LoopBuilder, Tensor
from tinyconv.ir.loops import Kernel, Plan, Read, walk
from tinyconv.ir.ops.routine import Routine


def lower_routine(network: Network, node: Node, name: str) -> Kernel:
    """Returns the kernel of a node whose op is a `Routine`."""
    op = node.op
    assert isinstance(op, Routine)
    values = [*network.operands(node), node]
    parameters: dict[str, Buffer] = {}  # A value in two roles is one parameter.
    for role, value in zip([*op.operand_names(len(node.inputs)), "y"], values, strict=True):
        parameters.setdefault(value.name, value.type.physical(role))
    buffers = tuple(parameters.values())
    *operands, y = (Tensor(parameters[value.name], value.type) for value in values)

    code = LoopBuilder([x.name for x in buffers] + [x.name for x in symbols_in((op, buffers))])
    op.write(code, y, *operands)
    checks = any(isinstance(step, Read) and step.checked for step in walk(code.body))
    plan = Plan(y.buffer.name, tuple(code.copies), is_routine=True)
    return Kernel(name, buffers, code.body, (plan,), checks_indices=checks)
