"""The passes in order."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from tinyconv.ir import ops
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.loops import STATIC, ShapeConstraints
from tinyconv.ir.target import Cpu, Gpu, Target
from tinyconv.ir.tiling import Steps
from tinyconv.passes.algorithms.borders import trim_borders
from tinyconv.passes.algorithms.convolution import lower_conv
from tinyconv.passes.algorithms.transposed import lower_transposed
from tinyconv.passes.choice import Setting, choose_algorithms
from tinyconv.passes.cpu import rows as cpu_rows
from tinyconv.passes.cpu.bands import fuse_bands
from tinyconv.passes.cpu.dots import form_dots
from tinyconv.passes.cpu.operands import align_channels, pack_weights, stage_inputs
from tinyconv.passes.cpu.parallelize import parallelize
from tinyconv.passes.cpu.peel import peel
from tinyconv.passes.cpu.prefetch import prefetch
from tinyconv.passes.cpu.schedule import tile
from tinyconv.passes.cpu.tiles import plan_tiles
from tinyconv.passes.cpu.unroll import unroll
from tinyconv.passes.gpu import rows as gpu_rows
from tinyconv.passes.gpu.barriers import insert_barriers
from tinyconv.passes.gpu.depthwise import inline_depthwise
from tinyconv.passes.gpu.narrowing import narrow_values
from tinyconv.passes.gpu.plan import plan_gpu_tiles
from tinyconv.passes.gpu.predicate import hoist_guards
from tinyconv.passes.gpu.reductions import lower_reductions
from tinyconv.passes.gpu.schedule import tile_for_gpu
from tinyconv.passes.gpu.wide_accesses import vectorize_accesses
from tinyconv.passes.graph.averages import average_early
from tinyconv.passes.graph.batch_norm import fold_batch_norm
from tinyconv.passes.graph.concats import fuse_concats, group_concats
from tinyconv.passes.graph.constants import fold_constants, fold_weights
from tinyconv.passes.graph.filters import find_designed_filters
from tinyconv.passes.graph.fusion import fuse_epilogues, fuse_gathers
from tinyconv.passes.graph.halves import widen_halves
from tinyconv.passes.graph.layout import assign_layout
from tinyconv.passes.graph.padding import canonicalize_padding
from tinyconv.passes.graph.rewriter import drop_needless
from tinyconv.passes.graph.rows import fuse_rows, join_nested
from tinyconv.passes.graph.schedules import attach_schedules
from tinyconv.passes.graph.subexpressions import eliminate_common_subexpressions
from tinyconv.passes.loop.memory import plan_memory
from tinyconv.passes.loop.rows import find_rows
from tinyconv.passes.loop.vectorize import vectorize
from tinyconv.passes.lowering import lower_kernel, lower_to_loops
from tinyconv.passes.quantization import fold_quantization
from tinyconv.passes.running import EachKernel, Pass
from tinyconv.passes.steering import Decision, decided


def with_weights(target: Target | None = None, scheduled: Collection[str] = ()) -> list[Pass]:
    """Only these may read the values of weights. What follows depends on structure alone.

    `scheduled` names the layers for which the user gave a schedule.
    """
    eliminate_repeats = partial(eliminate_common_subexpressions, scheduled=scheduled)
    return [
        ("eliminate_dead_code", drop_needless),
        ("widen_halves", widen_halves),
        ("fold_quantization", partial(fold_quantization, target=target)),
        ("fold_constants", fold_constants),
        ("group_concats", group_concats),
        ("canonicalize_padding", canonicalize_padding),
        ("eliminate_common_subexpressions", eliminate_repeats),
        ("find_designed_filters", find_designed_filters),
        ("fold_batch_norm", fold_batch_norm),
    ]


def _to_contractions(setting: Setting, decisions: tuple[Decision, ...]) -> list[Pass]:
    choose = partial(choose_algorithms, setting=setting, wanted=decided(decisions, "algorithm"))
    schedules = {layer: Steps(own) for layer, own in decided(decisions, "steps").items()}
    attach = partial(attach_schedules, schedules=schedules, on_gpu=isinstance(setting.target, Gpu))
    return [
        ("average_early", partial(average_early, may_reorder=setting.winograd)),
        ("trim_borders", trim_borders),
        ("plan_transposed", partial(choose, kind=ops.ConvTranspose)),
        ("lower_transposed", lower_transposed),
        ("plan_conv", partial(choose, kind=ops.Conv | ops.WeightGradient)),
        ("lower_conv", lower_conv),
        ("form_dots", partial(form_dots, target=setting.target)),
        ("fold_weights", fold_weights),
        *[("attach_schedules", attach)] * bool(schedules),
    ]


def _fuse_rows(network: Network, target: Target, layout: str) -> Network:
    def foresee(network: Network) -> Network:
        return assign_layout(fuse_epilogues(network), target, layout)

    def fits(network: Network, members: Sequence[Node]) -> bool:
        return find_rows(lower_kernel(network, members, "trial")) is not None

    if isinstance(target, Cpu):
        tiling_of = partial(cpu_rows.row_tiling, cpu=target)
        return cpu_rows.reduce_in_parts(
            fuse_rows(network, foresee, tiling_of, fits, math.inf), foresee
        )
    tiling_of = partial(gpu_rows.row_tiling, gpu=target)
    return fuse_rows(join_nested(network), foresee, tiling_of, fits, gpu_rows.SHORTEST_LONE_ROW)


def _for_cpu(
    cpu: Cpu, layout: str, shape_constraints: ShapeConstraints, tilings: Mapping[str, str]
) -> list[Pass]:
    return [
        ("fuse_rows", partial(_fuse_rows, target=cpu, layout=layout)),
        ("fuse_epilogues", fuse_epilogues),
        ("fuse_concats", fuse_concats),
        ("assign_layout", partial(assign_layout, target=cpu, option=layout)),
        ("fuse_row_inputs", partial(fuse_gathers, into_copies=False)),
        ("plan_tiles", partial(plan_tiles, cpu=cpu, wanted=tilings)),
        ("fuse_bands", partial(fuse_bands, cpu=cpu, decided=tilings)),
        ("stage_inputs", stage_inputs),
        ("pack_weights", pack_weights),
        ("fuse_gathers", partial(fuse_gathers, into_rows=False)),
        ("align_channels", align_channels),
        ("lower_to_loops", partial(lower_to_loops, shape_constraints=shape_constraints)),
        ("tile", EachKernel(tile, cpu=cpu)),
        ("unroll", EachKernel(unroll, cpu=cpu)),
        ("prefetch", EachKernel(prefetch, cpu=cpu)),
        ("peel", EachKernel(peel)),
        ("vectorize", EachKernel(vectorize, masks=cpu.has_masks)),
        ("parallelize", EachKernel(parallelize, threads=cpu.threads)),
        ("plan_memory", plan_memory),
    ]


def _for_gpu(
    gpu: Gpu, layout: str, shape_constraints: ShapeConstraints, tilings: Mapping[str, str]
) -> list[Pass]:
    return [
        ("fuse_rows", partial(_fuse_rows, target=gpu, layout=layout)),
        ("inline_depthwise", partial(inline_depthwise, gpu=gpu)),
        ("plan_tiles", partial(plan_gpu_tiles, gpu=gpu, wanted=tilings)),
        ("lower_reductions", partial(lower_reductions, gpu=gpu)),
        ("fuse_epilogues", fuse_epilogues),
        ("assign_layout", partial(assign_layout, target=gpu, option=layout)),
        ("fuse_gathers", fuse_gathers),
        ("narrow_values", partial(narrow_values, gpu=gpu)),
        ("lower_to_loops", partial(lower_to_loops, shape_constraints=shape_constraints)),
        ("tile", EachKernel(tile_for_gpu, gpu=gpu)),
        ("vectorize", EachKernel(vectorize_accesses)),
        ("hoist_guards", EachKernel(hoist_guards)),
        ("insert_barriers", EachKernel(insert_barriers)),
        ("plan_memory", plan_memory),
    ]


def built_in_passes(
    setting: Setting,
    shape_constraints: ShapeConstraints = STATIC,
    decisions: tuple[Decision, ...] = (),
) -> list[Pass]:
    target, own = setting.target, (setting.layout, shape_constraints, decided(decisions, "tiling"))
    rest = _for_cpu(target, *own) if isinstance(target, Cpu) else _for_gpu(target, *own)
    early = with_weights(target, scheduled=decided(decisions, "steps"))
    return early + _to_contractions(setting, decisions) + rest
