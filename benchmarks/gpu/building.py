"""Compiles the benchmark networks in other processes, which never touch the device."""

import os
import random
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from multiprocessing import forkserver, get_context
from typing import NamedTuple
from unittest import mock

import torch

import tinyconv as tc
from benchmarks import networks
from tinyconv.ir.graph import Network
from tinyconv.ir.target import Gpu
from tinyconv.passes.choice import Setting
from tinyconv.passes.gpu import plan
from tinyconv.passes.gpu.depthwise import inline_depthwise
from tinyconv.passes.gpu.problem import GpuProblem
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.passes.pipeline import built_in_passes
from tinyconv.passes.running import Stage, run_passes
from tinyconv.runtime.cuda.backend import CudaBackend
from tinyconv.runtime.garbage import without_collections
from tinyconv.runtime.quotas import usable_cores

ALL_NETWORKS = networks.NETWORKS | networks.OTHER_NETWORKS
SLOWEST_CANDIDATE = 1.6  # predicted, over the best


class Job(NamedTuple):
    network: str
    batch: int
    precision: str
    variant: int = 0  # 0 is the planner's own choice


@dataclass
class Built:
    job: Job
    module: object
    source: object
    cubin: bytes
    layers: list  # for each planned reduction: its sizes, its tiling and its calls


@cache
def model(name):
    return networks.build(*ALL_NETWORKS[name])[0]


def sample(job):
    shape = (job.batch, *ALL_NETWORKS[job.network][1][1:])
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def _candidate(options, rng):
    """One of the leading shapes, however many near twins each has; then one of its best twins."""
    best, by_shape = min(cycles for cycles, _ in options), defaultdict(list)
    for cycles, tiling in sorted(options, key=lambda option: option[0]):
        if cycles <= SLOWEST_CANDIDATE * best:
            by_shape[str(tiling).partition(" slabs")[0][:-3], tiling.parts == 1].append(tiling)

    def near_the_front(items):
        return items[int(len(items) * rng.random() ** 3)]

    return near_the_front(near_the_front(list(by_shape.values())))


def _planned(network, gpu, variant, chosen):
    def planned(node):
        if not is_reduction(node) or node.tiling:
            return node
        formula = network.formula(node)
        feed = plan.feed_of(network, node)
        sizes = GpuProblem(formula, feed).sizes
        if (sizes, formula) not in tilings:
            rng = random.Random(f"{sizes} {variant}")
            tilings[sizes, formula] = (
                _candidate(plan.priced_tilings(formula, gpu, feed), rng)
                if variant
                else plan.best_gpu_tiling(formula, gpu, feed)[1]
            )
        chosen[node.name] = sizes, tilings[sizes, formula]
        return replace(node, tiling=tilings[sizes, formula])

    tilings = {}
    return replace(network, nodes=tuple(map(planned, network.nodes)))


def _layers(network: Network, module, chosen):
    """Lowering names a reduction's parts after it. Those that share a kernel cannot be timed."""
    owners = defaultdict(set)
    for node in filter(is_reduction, network.nodes):
        names = (name for name in chosen if f"{node.name}.".startswith(f"{name}."))
        owners[node.kernel].add(max(names, key=len, default=None))
    calls = defaultdict(list)
    for number, call in enumerate(module.calls):
        for name in owners[call.arguments[-1]] - {None}:
            calls[name].append(number if len(owners[call.arguments[-1]]) == 1 else None)
    return [(*chosen[name], numbers) for name, numbers in calls.items() if None not in numbers]


def build(job: Job, gpu: Gpu) -> Built:
    gpu = replace(gpu, precision=None if job.precision == "float32" else job.precision)
    passes, chosen = dict(built_in_passes(Setting(gpu, "auto", False))), {}
    passes["plan_tiles"] = partial(_planned, gpu=gpu, variant=job.variant, chosen=chosen)
    if job.variant:
        passes["inline_depthwise"] = partial(inline_depthwise, gpu=gpu, choice=job.variant % 2 == 0)
    graph = tc.from_torch(model(job.network), sample(job))
    with without_collections():
        stages = [stage.ir for stage in run_passes(Stage("graph", graph.network), passes.items())]
    last_graph, module = [ir for ir in stages if isinstance(ir, Network)][-1], stages[-1]
    backend = CudaBackend(module, gpu, checked=False, emulate=False)
    return Built(job, module, backend.source, backend.cubin, _layers(last_graph, module, chosen))


def workers():
    """Gives a pool of processes that see no GPU.

    Imports ask CUDA for its devices, and a fork of a process that has found one cannot use CUDA,
    as `torch.export` then would. So the device is hidden before the fork server imports anything.
    """
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "torch.utils.cpp_extension"])
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        forkserver.ensure_running()
    return ProcessPoolExecutor(max(1, usable_cores() - 1), context, torch.set_num_threads, (1,))
