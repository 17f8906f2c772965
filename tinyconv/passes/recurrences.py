"""Lowers a recurrence to one kernel, whatever its length.

for n:                                  each row on its own
    hidden[j] = start[0, n, j]
    for t:                              one step after another
        gates[g] += hidden[k] * weight[k, g]
        hidden[j] = tanh(x[n, t, j] + gates[j] + bias[j])
        y[0, n, t, j] = hidden[j]
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.expr import Buffer, Load, map_loads
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Allocate, Body, For, Kernel, LoopId, Plan, Store
from tinyconv.ir.ops.recurrence import STATES
from tinyconv.ir.types import TensorType
from tinyconv.passes.loop.nests import textbook_nest


def _nest(
    owner: str, target: Load, formula: Formula, stored: Mapping[str, tuple[str, TensorType]]
) -> Body:
    def place(load: Load) -> Load:
        if load.buffer.name not in stored:
            return replace(load, buffer=replace(load.buffer, scope="scratch"))
        name, type_ = stored[load.buffer.name]
        return type_.physical(name)[type_.layout.indices(load.indices)]

    store = Store(place(target), map_loads(formula.value, place), formula.combine)
    return textbook_nest(owner, formula.axes, formula.over, store)


def lower_recurrence(network: Network, node: Node, name: str) -> Kernel:
    op, operands = node.op, network.operands(node)
    assert isinstance(op, ops.Recurrence)
    first_role = {x.name: role for x, role in reversed(list(zip(operands, op.roles, strict=False)))}
    stored = {
        role: (first_role[x.name], x.type) for x, role in zip(operands, op.roles, strict=False)
    }
    stored["y"] = "y", node.type
    *given, y = (type_.logical(role) for role, (_, type_) in stored.items())
    _, batch, length, width = node.type.shape
    rows, steps = For.named(LoopId("rows", "n"), batch), For.named(LoopId("steps", "t"), length)
    n, t, j = rows.var, steps.var, Var("j", width)
    states = [Buffer(state, (j.extent,), y.dtype, "scratch") for state in STATES[: y.shape[0]]]
    owners: list[str] = []

    def nest(hint: str, target: Load, formula: Formula) -> Body:
        owners.append(hint)
        return _nest(hint, target, formula, stored)

    first: Body = tuple(map(Allocate, states))
    for number, state in enumerate(states):
        first += nest(f"first_{state.name}", state[j], Formula((j,), given[1][number, n, j]))
    step: Body = ()
    for buffer, formula in op.step(n, t, *given):
        if buffer.name not in STATES:
            step += (Allocate(replace(buffer, scope="scratch"), 0.0 if formula.combine else None),)
        step += nest(buffer.name, buffer[formula.axes], formula)
    for number, state in enumerate(states):
        step += nest(f"y_{state.name}", y[number, n, t, j], Formula((j,), state[j]))
    parameters = tuple(type_.physical(own) for own, type_ in dict.fromkeys(stored.values()))
    plan = Plan("rows", tuple(owners), is_recurrent=True)
    return Kernel(name, parameters, (rows.around((*first, steps.around(step))),), (plan,))
