"""`Program.schedule`: the schedule that a layer was compiled with.

For a layer that the planner scheduled, this asks each of the planner's passes for its steps again,
and runs the same template on the same kernel. So compiling with the result gives the same code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import cast

from tinyconv.compiler.core import Compiled
from tinyconv.compiler.schedules import LayerLowering
from tinyconv.errors import ScheduleError
from tinyconv.ir import ops
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.module import Module
from tinyconv.ir.schedules import THE_LAYER, Step, Steps, WrittenSchedule
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import RowTiling
from tinyconv.passes.choice import title_of
from tinyconv.passes.cpu.operands import packing_steps, staging_steps
from tinyconv.passes.cpu.schedule import follow_plans
from tinyconv.passes.cpu.tiles import sum_layout_steps
from tinyconv.passes.gpu.reductions import operand_steps
from tinyconv.passes.gpu.schedule import follow_plan
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.passes.graph.schedules import sums_of
from tinyconv.passes.loop.completion import written_plans
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.tools.lookup import refuse_name


def _nested(program: Compiled, stage: str) -> Network:
    return cast(Network, program.ir(stage))


def _graph(program: Compiled, stage: str) -> Network:
    """Returns all the nodes of a stage, those in regions too."""
    return _nested(program, stage).flattened


def _before(program: Compiled, stage: str) -> Network:
    return _graph(program, program.stage_before(stage))


def _planned(program: Compiled) -> Network:
    """Returns the graph once every sum has its final tiling, and is still as it was named."""
    return _graph(program, "fuse_bands" if isinstance(program.target, Cpu) else "plan_tiles")


def _can_be_written(program: Compiled, total: Node) -> bool:
    """Says whether steps can describe a sum. A fused reduction is a template with no steps."""
    early = _graph(program, "fold_weights").by_name.get(total.name)
    is_rewritten = early is not None and early.op != total.op  # by `fuse_rows`, as a second step
    has_loops = total.type.shape and total.type.size != 0
    return bool(has_loops) and not is_rewritten and not isinstance(total.tiling, RowTiling)


def _chain_of(program: Compiled, total: Node) -> list[Node]:
    """Lists the first sum of each layer in the chain of fused tiles that has `total`, if any."""
    network = _planned(program)
    if not total.kernel:
        return []
    earlier = [node.name for node in network.kernels[total.kernel] if node.is_fused_tile]
    if not earlier:
        return []
    unfused = _graph(program, "plan_tiles").kernels
    firsts = (next(filter(is_reduction, unfused[result])) for result in (*earlier, total.kernel))
    return [network[node.name] for node in firsts]


def _algorithms(program: Compiled, layers: set[str]) -> Iterator[tuple[str, str]]:
    """Yields the name and the chosen title of each convolution in these layers."""
    for stage, kind in (
        ("plan_transposed", ops.ConvTranspose),
        ("plan_conv", ops.Conv | ops.WeightGradient),
    ):
        network = _graph(program, stage)
        for node in network.nodes:
            if isinstance(node.op, kind) and node.layer in layers:
                yield node.name, title_of(network, node)


def _operand_steps(program: Compiled, total: Node) -> Steps:
    """Asks each pass that prepares a sum's buffers for the step that it took."""
    if not isinstance(program.target, Cpu):
        return operand_steps(total)
    stages = (
        program.stage_before("stage_inputs"),
        program.stage_before("pack_weights"),
        "plan_tiles",
    )
    staging, packing, laid_out = (_nested(program, stage).scope_of(total.name) for stage in stages)
    steps = sum_layout_steps(laid_out, laid_out[total.name]) + staging_steps(
        staging, staging[total.name]
    )
    return steps + packing_steps(packing, packing[total.name])


def _needs_no_select(program: Compiled, sums: Sequence[Node]) -> bool:
    """Says whether the name of each of its layers finds the one sum, in `attach_schedules`."""
    early, (total, *others) = _graph(program, "fold_weights"), sums
    found = {tuple(node.name for node in sums_of(early, layer)) for layer in total.layers}
    return not others and found == {(total.name,)}


def _graph_steps(program: Compiled, sums: Sequence[Node], chains: Steps) -> Steps:
    """Returns the steps that make these sums what the planner made them."""
    algorithms = list(_algorithms(program, {total.layer for total in sums}))
    selects = len(algorithms) > 1 or not _needs_no_select(program, sums)
    schedule = Schedule()
    for name, title in algorithms:
        schedule = (schedule.select(name) if selects else schedule).algorithm(title)
    for total in sums:
        if selects:
            schedule = schedule.select(total.name)
        for step in _operand_steps(program, total):
            schedule = schedule.take(step)
    return schedule.steps + chains


def _loop_steps(program: Compiled, draft: Module, selected: str) -> Iterator[Step]:
    """Runs the planner's templates again, on the plans that are written in `draft`.

    `selected` is the sum that the steps so far are for. Another kernel's steps need a `select`.
    """
    lowered = cast(Module, program.ir("lower_to_loops"))
    kernels = {call.results: k for k in lowered.kernels for call in lowered.calls_of(k)}
    for drafted in draft.kernels:
        written = written_plans(drafted)
        if not written:
            continue
        kernel = kernels[draft.calls_of(drafted)[0].results]
        pairs = zip(kernel.plans, drafted.plans, strict=True)
        is_chain = any(plan.is_fused_tile for plan in kernel.plans)
        plans = [plan for plan, twin in pairs if is_chain or twin in written]
        subjects = [subject for own in written.values() for subject in own.subjects]
        if selected not in subjects:
            selected = subjects[0]
            yield "select", selected
        schedule = Schedule.of(kernel)
        if isinstance(program.target, Cpu):
            schedule = follow_plans(schedule, plans, program.target)
        else:
            for plan in plans:
                schedule = follow_plan(schedule, plan, program.target)
        yield from schedule.steps


def _is_merged_away(program: Compiled, layer: str) -> bool:
    """Says whether a layer repeats another. With steps of its own, it would run a second time."""
    stage = "eliminate_common_subexpressions"
    kept = _graph(program, stage).by_name
    own = (node for node in _before(program, stage).nodes if node.layer == layer)
    return any(node.name not in kept and not node.op.is_source for node in own)


def _scheduled_together(program: Compiled, layer: str) -> tuple[list[Node], Steps]:
    """Returns the sums that a layer's schedule covers, and the steps that fuse their chains.

    Layers that share a sum or a chain get one and the same schedule, so it can be given for each.
    """
    network, layers = _planned(program), [layer]
    covered: set[str] = set()
    chains: set[Step] = set()
    for current in layers:  # The list grows.
        for total in sums_of(network, current):
            chain = _chain_of(program, total)
            tiled = [node for node in chain or [total] if not isinstance(node.tiling, RowTiling)]
            if not all(_can_be_written(program, node) for node in (total, *tiled)):
                continue
            covered.update(node.name for node in tiled)
            layers += {name for node in tiled for name in node.layers}.difference(layers)
            if chain:
                chains.add(("fuse_tiles", *(node.name for node in chain)))
    return [node for node in network.nodes if node.name in covered], tuple(sorted(chains))


def schedule_of(program: Compiled, layer: str) -> Schedule:
    """Returns a layer's schedule, which also covers any layers that are fused with it."""
    if layer not in program.graph.kinds:
        refuse_name("layer", layer, program.graph.kinds)
    lowering = LayerLowering(_nested(program, "eliminate_dead_code"), program.setting, layer)
    network = _planned(program)
    own = sums_of(network, layer)
    if not (own or sums_of(_graph(program, "fold_weights"), layer)):
        raise ScheduleError(f"{layer!r}: a schedule is for a sum, and this layer has 0")
    for total in own:
        if isinstance(total.tiling, WrittenSchedule):
            return lowering.bound(total.tiling.steps)

    sums, chains = _scheduled_together(program, layer)
    if not sums or _is_merged_away(program, layer):
        return lowering.bound(Schedule().auto().steps)

    steps = _graph_steps(program, sums, chains)
    selected = next((step[1] for step in reversed(steps) if step[0] == "select"), THE_LAYER)
    return lowering.bound((*steps, *_loop_steps(program, lowering.module(steps), selected)))
