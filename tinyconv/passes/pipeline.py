"""Lists the passes in order, from the user's graph to loops that a code generator can spell.

A pass is a pair: the name of the stage that it makes, and a pure function from IR to IR. Those up
to `lower_to_loops` work on the graph, and those after it on loops. `running.py` runs them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

from tinyconv.ir import ops
from tinyconv.ir.graph import Network
from tinyconv.ir.module import STATIC, ShapeConstraints
from tinyconv.ir.regions import in_every_region
from tinyconv.ir.schedules import NO_SCHEDULES, Schedules, written_layers
from tinyconv.ir.target import Cpu, Gpu, Target
from tinyconv.passes.algorithms.borders import trim_borders
from tinyconv.passes.algorithms.convolution import lower_conv
from tinyconv.passes.algorithms.transposed import lower_transposed
from tinyconv.passes.choice import Setting, choose_algorithms
from tinyconv.passes.cpu.alignment import align_channels
from tinyconv.passes.cpu.depth_first import fuse_bands
from tinyconv.passes.cpu.dots import form_dots
from tinyconv.passes.cpu.masked_terms import skip_masked_terms
from tinyconv.passes.cpu.operands import pack_weights, stage_inputs
from tinyconv.passes.cpu.parallelize import parallelize
from tinyconv.passes.cpu.peel import peel
from tinyconv.passes.cpu.prefetch import prefetch
from tinyconv.passes.cpu.reduction_fusion import fuse_cpu_rows
from tinyconv.passes.cpu.schedule import tile
from tinyconv.passes.cpu.tiles import plan_tiles
from tinyconv.passes.cpu.unroll import unroll
from tinyconv.passes.gpu.barriers import insert_barriers
from tinyconv.passes.gpu.depthwise import inline_depthwise
from tinyconv.passes.gpu.guard_hoisting import hoist_guards
from tinyconv.passes.gpu.narrowing import narrow_values
from tinyconv.passes.gpu.plan import plan_gpu_tiles
from tinyconv.passes.gpu.reduction_fusion import fuse_gpu_rows
from tinyconv.passes.gpu.reductions import lower_reductions
from tinyconv.passes.gpu.routines import add_workspaces
from tinyconv.passes.gpu.schedule import tile_for_gpu
from tinyconv.passes.gpu.wide_accesses import vectorize_accesses
from tinyconv.passes.graph.averages import average_early
from tinyconv.passes.graph.batch_norm import fold_batch_norm
from tinyconv.passes.graph.concats import fuse_concats, group_concats
from tinyconv.passes.graph.constants import fold_constants, fold_weights
from tinyconv.passes.graph.dead_results import drop_all_that_is_dead
from tinyconv.passes.graph.epilogues import fuse_epilogues
from tinyconv.passes.graph.filters import find_designed_filters
from tinyconv.passes.graph.halves import widen_halves
from tinyconv.passes.graph.indirect_sums import lay_out_indirect_sums
from tinyconv.passes.graph.inlining import fuse_gathers
from tinyconv.passes.graph.layout import assign_layout
from tinyconv.passes.graph.padding import canonicalize_padding
from tinyconv.passes.graph.schedules import Requests, attach_schedules
from tinyconv.passes.graph.subexpressions import eliminate_common_subexpressions
from tinyconv.passes.loop.memory import plan_memory
from tinyconv.passes.loop.vectorize import vectorize
from tinyconv.passes.lowering.module import lower_to_loops
from tinyconv.passes.quantization import fold_quantization
from tinyconv.passes.running import EachKernel, Pass


class _WholeGraph(partial[Network]):
    """Marks a pass that enters regions itself, as one must that looks for a layer by its name."""


def _everywhere(passes: list[Pass]) -> list[Pass]:
    """Makes passes on graphs apply to each region too, so that none need know of regions."""
    return [
        (name, run if isinstance(run, _WholeGraph) else partial(in_every_region, transform=run))
        for name, run in passes
    ]


def _planning(plan: Callable[..., Network], target: Target, schedules: Schedules) -> _WholeGraph:
    """Returns the pass `plan_tiles`, which first marks the sums that `fuse_rows` has made."""

    def run(network: Network) -> Network:
        marked = attach_schedules(network, schedules, target, is_last=True)
        return in_every_region(marked, lambda each: plan(each, target, schedules))

    return _WholeGraph(run)


def with_weights(target: Target | None = None, kept: Collection[str] = ()) -> list[Pass]:
    """Returns the first passes, which alone may read the values of weights.

    What follows them depends only on the graph's structure, and so is cached across weights.
    The layers in `kept` stay even if they repeat another, since a user has named them.
    """
    eliminate_repeats = partial(eliminate_common_subexpressions, scheduled=kept)
    passes: list[Pass] = [
        ("eliminate_dead_code", drop_all_that_is_dead),
        ("widen_halves", widen_halves),
        ("fold_quantization", partial(fold_quantization, target=target)),
        ("fold_constants", fold_constants),
        ("group_concats", group_concats),
        ("canonicalize_padding", canonicalize_padding),
        ("eliminate_common_subexpressions", eliminate_repeats),
        ("find_designed_filters", find_designed_filters),
        ("fold_batch_norm", fold_batch_norm),
    ]
    return _everywhere(passes)


def _to_contractions(setting: Setting, schedules: Schedules) -> list[Pass]:
    """Returns the passes that choose each convolution's algorithm, and lower it to plain sums."""
    choose = partial(choose_algorithms, setting=setting, requests=Requests(schedules))
    passes: list[Pass] = [
        ("average_early", partial(average_early, may_reorder=setting.winograd)),
        ("trim_borders", trim_borders),
        ("plan_transposed", partial(choose, kind=ops.ConvTranspose)),
        ("lower_transposed", lower_transposed),
        ("plan_conv", partial(choose, kind=ops.Conv | ops.WeightGradient)),
        ("lower_conv", lower_conv),
        ("form_dots", partial(form_dots, target=setting.target)),
        ("fold_weights", fold_weights),
    ]
    if written_layers(schedules):
        attach = _WholeGraph(attach_schedules, schedules=schedules, target=setting.target)
        passes.append(("attach_schedules", attach))
    return _everywhere(passes)


def _for_cpu(
    cpu: Cpu, layout: str, shape_constraints: ShapeConstraints, schedules: Schedules
) -> list[Pass]:
    """Returns the passes that form kernels, plan their tiles, and schedule their loops on a CPU."""
    schedule = EachKernel(tile, cpu=cpu)
    on_graphs: list[Pass] = [
        ("fuse_rows", partial(fuse_cpu_rows, cpu=cpu, layout=layout)),
        ("fuse_epilogues", fuse_epilogues),
        ("fuse_concats", fuse_concats),
        ("assign_layout", partial(assign_layout, target=cpu, option=layout)),
        ("lay_out_indirect_sums", lay_out_indirect_sums),
        ("fuse_row_inputs", partial(fuse_gathers, into_copies=False)),
        ("plan_tiles", _planning(plan_tiles, cpu, schedules)),
        ("fuse_bands", partial(fuse_bands, cpu=cpu, schedules=schedules)),
        ("stage_inputs", stage_inputs),
        ("pack_weights", pack_weights),
        ("fuse_gathers", partial(fuse_gathers, into_rows=False)),
        ("align_channels", align_channels),
    ]
    return [
        *_everywhere(on_graphs),
        ("lower_to_loops", partial(lower_to_loops, constraints=shape_constraints, tile=schedule)),
        ("tile", schedule),
        ("unroll", EachKernel(unroll, cpu=cpu)),
        ("prefetch", EachKernel(prefetch, cpu=cpu)),
        ("peel", EachKernel(peel)),
        ("vectorize", EachKernel(vectorize, masks=cpu.has_masks)),
        ("skip_masked_terms", EachKernel(skip_masked_terms)),
        ("parallelize", EachKernel(parallelize, threads=cpu.threads)),
        ("plan_memory", plan_memory),
    ]


def _for_gpu(
    gpu: Gpu, layout: str, shape_constraints: ShapeConstraints, schedules: Schedules
) -> list[Pass]:
    """Returns the same for a GPU. There tiles come before fusion, since they can split a sum."""
    schedule = EachKernel(tile_for_gpu, gpu=gpu)
    on_graphs: list[Pass] = [
        ("fuse_rows", partial(fuse_gpu_rows, gpu=gpu, layout=layout)),
        ("inline_depthwise", partial(inline_depthwise, gpu=gpu)),
        ("plan_tiles", _planning(plan_gpu_tiles, gpu, schedules)),
        ("lower_reductions", partial(lower_reductions, gpu=gpu)),
        ("fuse_epilogues", fuse_epilogues),
        ("assign_layout", partial(assign_layout, target=gpu, option=layout)),
        ("fuse_gathers", fuse_gathers),
        ("narrow_values", partial(narrow_values, gpu=gpu)),
    ]
    return [
        *_everywhere(on_graphs),
        ("lower_to_loops", partial(lower_to_loops, constraints=shape_constraints, tile=schedule)),
        ("tile", schedule),
        ("vectorize", EachKernel(vectorize_accesses)),
        ("hoist_guards", EachKernel(hoist_guards)),
        ("insert_barriers", EachKernel(insert_barriers)),
        ("add_workspaces", add_workspaces),
        ("plan_memory", plan_memory),
    ]


def built_in_passes(
    setting: Setting,
    shape_constraints: ShapeConstraints = STATIC,
    schedules: Schedules = NO_SCHEDULES,
) -> list[Pass]:
    """Returns every built-in pass for a target.

    `schedules` are what a user or the tuner has decided in the planner's place.
    """
    target = setting.target
    passes = with_weights(target, written_layers(schedules))
    passes += _to_contractions(setting, schedules)
    if isinstance(target, Cpu):
        return passes + _for_cpu(target, setting.layout, shape_constraints, schedules)
    return passes + _for_gpu(target, setting.layout, shape_constraints, schedules)
