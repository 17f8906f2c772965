"""Fuzz the CUDA kernels: random graphs with random tilings, in each precision.

python -m tests.fuzzing.cuda [--cases 300] [--seed 0] [--precision tf32] [--gpu]
"""

import argparse
import random
import sys
import traceback
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

import tinyconv as tc
from tests.fuzzing.networks import draw_graph
from tests.fuzzing.run import report, tally_cases
from tests.fuzzing.tally import FAILED, Demand, Outcome, observe
from tinyconv.compiler.entries import CacheEntry
from tinyconv.frontends.arguments import PRECISIONS
from tinyconv.passes import pipeline
from tinyconv.passes.gpu import plan
from tinyconv.runtime.quotas import usable_cores
from tinyconv.tools.analysis.precision import rounded_products

ROUNDED, UNROUNDED = "rounded", "not rounded"
# Every case must run, and a narrow precision that seldom rounds has not been tested.
DEMANDS = dict.fromkeys(PRECISIONS, Demand(1, ROUNDED, 0.5)) | {"float32": Demand()}


@contextmanager
def planning_with(choose):
    """The cache of programs knows nothing of a mock, so it is left out."""
    with (
        mock.patch.object(plan, "best_gpu_tiling", choose),
        mock.patch.multiple(CacheEntry, recall=lambda _: None, keep=lambda *_: None),
    ):
        yield


def random_tilings(seed, on_tensor_cores=lambda formula: True):
    """Any of the cheaper half of one kind. The function decides, where there is a choice."""
    rng = random.Random(seed)

    def choose(*problem):
        kinds = {}
        for option in sorted(plan.priced_tilings(*problem), key=lambda option: option[0]):
            kind = type(option[1]), getattr(option[1], "precision", None)
            kinds.setdefault(kind, []).append(option)
        is_narrow = on_tensor_cores(problem[0])
        options = kinds[rng.choice([k for k in kinds if bool(k[1]) == is_narrow] or list(kinds))]
        return rng.choice(options[: len(options) // 2 + 2])

    return planning_with(choose)


def check(seed, precision, on_gpu=False):
    """Raises unless the case matches torch; says whether it rounded any operand."""
    rng, graph = random.Random(f"{seed} {precision}"), draw_graph(seed)
    options = {
        "layout": rng.choice(["auto", "auto", "NCHW", "NHWC"]),
        "checked": rng.random() < 0.3,
        "precision": precision,
    }
    inlining = partial(pipeline.inline_depthwise, choice=rng.choice([True, True, False]))
    with (
        random_tilings(rng.random(), lambda _: rng.random() < 0.8),
        mock.patch.object(pipeline, "inline_depthwise", inlining),
    ):
        program = tc.compile(graph, target="cuda", emulate=not on_gpu, **options)
    result = tc.compare(program)
    assert result.ok, f"{options}\n{result}\n{program.dump('plan_tiles')}"
    return ROUNDED if rounded_products(program) else UNROUNDED


def attempt(on_gpu, precision, seed):
    try:
        return observe(check, seed, precision, on_gpu)
    except Exception:
        again = f"--cases 1 --seed {seed} --precision {precision}"
        print(f"{FAILED} with {again}\n{traceback.format_exc(-4)}", flush=True)
        return Outcome(FAILED, False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=300, help="graphs, each in every precision")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--precision", choices=PRECISIONS, action="append", help="default: all")
    parser.add_argument("--gpu", action="store_true", help="on a device, not under emulation")
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    if options.gpu and not torch.cuda.is_available():
        parser.error("--gpu was given, but torch sees no GPU")
    if options.cases < 1:
        parser.error("--cases must be at least 1")
    seeds = range(options.seed, options.seed + options.cases)
    cases = [(precision, seed) for seed in seeds for precision in options.precision or PRECISIONS]
    tally = tally_cases(partial(attempt, options.gpu), cases, options.jobs, together=1)
    return report(tally, DEMANDS)


if __name__ == "__main__":
    sys.exit(main())
