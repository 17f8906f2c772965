"""Races "auto" against every named algorithm on the published layers.

python benchmarks/choices.py [NAME ...]
"""

import contextlib
import sys
from functools import partial

from networks import build
from race import LAYERS, time_calls

import tinyconv as tc
from tinyconv.ir import ops
from tinyconv.ir.ops.convolution import CONV_ALGORITHMS, TRANSPOSED_ALGORITHMS

CLOSE = 1.1


def contenders(graph):
    """A program for "auto", and for each algorithm that applies."""
    (node,) = (n for n in graph.network.nodes if isinstance(n.op, ops.Conv | ops.ConvTranspose))
    named = CONV_ALGORITHMS if isinstance(node.op, ops.Conv) else TRANSPOSED_ALGORITHMS
    for algorithm in ("auto", *named):
        with contextlib.suppress(tc.UnsupportedError):
            yield algorithm, tc.compile(graph, threads=2, algorithms={node.layer: algorithm})


def main(names):
    ratios = []
    for name in names:
        network, x = build(*LAYERS[name])
        programs, array = dict(contenders(tc.from_torch(network, x))), x.numpy()
        code = {algorithm: program.dump() for algorithm, program in programs.items()}
        # Where "auto" gives a named algorithm's very code, a second timing would only be noise.
        calls = {code[k]: partial(program, array) for k, program in programs.items()}
        times = time_calls(calls, rounds=8, rest=0.01)
        ms = {algorithm: times[text] for algorithm, text in code.items()}
        ratios.append(ms["auto"] / min(t for algorithm, t in ms.items() if algorithm != "auto"))
        columns = "  ".join(f"{algorithm} {t:.3g}" for algorithm, t in ms.items())
        print(f"{name:20} {ratios[-1]:5.2f}  ms: {columns}", flush=True)
    close = sum(ratio <= CLOSE for ratio in ratios)
    print(f"auto is within {CLOSE - 1:.0%} of the best named algorithm on {close} of {len(ratios)}")


if __name__ == "__main__":
    main(sys.argv[1:] or LAYERS)
