"""Lowers a recurrence, such as an LSTM or a cumulative sum, to one kernel, whatever its length.

    %y = recurrence(%x, %start, %weight, %bias)
        ->    for n:                                  # each row of the batch on its own
                  hidden[j] = start[0, n, j]
                  for t:                              # one step after another
                      gates[g] += hidden[k] * weight[k, g]
                      hidden[j] = tanh(x[n, t, j] + gates[j] + bias[j])
                      y[0, n, t, j] = hidden[j]

Each assignment is a nest over its other indices. The op gives the formulas of one step, and this
part of `lower_to_loops` adds the loops, the first states and the writes of the result.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.expr import Buffer, Load, map_loads
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Allocate, Body, For, Kernel, LoopId, Plan, Store
from tinyconv.ir.ops.recurrence import STATES
from tinyconv.passes.loop.nests import textbook_nest


def lower_recurrence(network: Network, node: Node, name: str) -> Kernel:
    """Returns the kernel of a `Recurrence` node."""
    op = node.op
    assert isinstance(op, ops.Recurrence)
    # Formulas name the operands by their roles. A value in two roles is one parameter.
    by_role = dict(zip(op.roles, network.operands(node), strict=False)) | {"y": node}
    parameters: dict[str, Buffer] = {}
    for role, value in by_role.items():
        parameters.setdefault(value.name, value.type.physical(role))

    def in_memory(load: Load) -> Load:
        """Applies a parameter's layout to an access. Any other buffer is scratch."""
        value = by_role.get(load.buffer.name)
        if value is None:
            return replace(load, buffer=replace(load.buffer, scope="scratch"))
        return parameters[value.name][value.type.layout.indices(load.indices)]

    stages: list[str] = []

    def new_stage(stage: str, target: Load, formula: Formula) -> Body:
        stages.append(stage)
        store = Store(in_memory(target), map_loads(formula.value, in_memory), formula.combine)
        return textbook_nest(stage, formula.axes, formula.over, store)

    x, start, *weights, y = (value.type.logical(role) for role, value in by_role.items())
    state_count, batch, length, width = node.type.shape
    rows, steps = For.named(LoopId("rows", "n"), batch), For.named(LoopId("steps", "t"), length)
    n, t, j = rows.var, steps.var, Var("j", width)
    states = [Buffer(state, (width,), y.dtype, "scratch") for state in STATES[:state_count]]

    setup: Body = tuple(map(Allocate, states))
    for number, state in enumerate(states):
        setup += new_stage(f"first_{state.name}", state[j], Formula((j,), start[number, n, j]))
    step: Body = ()
    for buffer, formula in op.step(n, t, x, start, *weights):
        if buffer.name not in STATES:
            step += (Allocate(replace(buffer, scope="scratch"), 0.0 if formula.combine else None),)
        step += new_stage(buffer.name, buffer[formula.axes], formula)
    for number, state in enumerate(states):
        step += new_stage(f"y_{state.name}", y[number, n, t, j], Formula((j,), state[j]))
    body = (rows.around((*setup, steps.around(step))),)
    plan = Plan("rows", tuple(stages), is_recurrent=True)
    return Kernel(name, tuple(parameters.values()), body, (plan,))
