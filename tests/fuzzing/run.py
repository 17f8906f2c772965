"""Fuzz whole modules through each way in, and with open sizes, as streams and in training.

python -m tests.fuzzing.run [--cases 200] [--seed 0] [--route onnx]
"""

import argparse
import gc
import logging
import multiprocessing
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from tests.fuzzing.dtypes import DTYPE_ROUTES, Mixed
from tests.fuzzing.gradients import GRADIENT_ROUTES
from tests.fuzzing.modules import draw
from tests.fuzzing.quantized import QUANTIZED_ROUTES
from tests.fuzzing.recurrent import RECURRENT_ROUTES
from tests.fuzzing.routes import ROUTES
from tests.fuzzing.schedules import SCHEDULE_ROUTES
from tests.fuzzing.signals import draw_signal
from tests.fuzzing.sizes import CUDA_ROUTES, SIZE_ROUTES
from tinyconv.runtime.quotas import usable_cores

FAILED = "FAILED"
ALL = ROUTES | SIZE_ROUTES | CUDA_ROUTES | DTYPE_ROUTES | QUANTIZED_ROUTES | RECURRENT_ROUTES
ALL |= GRADIENT_ROUTES | SCHEDULE_ROUTES
USUAL = [route for route in ALL if "cuda" not in route]


def prepare():
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    gc.freeze()


def check(routes, seed):
    case, outcomes = draw(seed), []
    for route in routes:
        try:
            outcomes.append((route, ALL[route](case)))
        except Exception:
            shown = (
                case if route in (*ROUTES, *GRADIENT_ROUTES, "open module") else draw_signal(seed)
            )
            shown = f"seed {seed}: {Mixed(seed)}" if route in DTYPE_ROUTES else shown
            shown = f"seed {seed}" if route in QUANTIZED_ROUTES | RECURRENT_ROUTES else shown
            shown = f"seed {seed}" if "grad layer" in route or "schedule" in route else shown
            print(f"{FAILED} through {route}, {shown}\n{traceback.format_exc(-4)}", flush=True)
            outcomes.append((route, FAILED))
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--route", choices=ALL, action="append", help="default: the CPU's")
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    seeds, counts = range(options.seed, options.seed + options.cases), Counter()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), prepare) as pool:
        work = pool.map(partial(check, options.route or USUAL), seeds)
        for done, outcomes in enumerate(work, 1):
            counts.update(outcomes)
            if done % 100 == 0:
                print(f"{done} of {options.cases}", flush=True)
    for (route, outcome), count in sorted(counts.items()):
        print(f"{route:16} {outcome:17} {count}")
    return any(outcome == FAILED for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main())
