"""Mutated dumps: each parses or names a line and a column, and none ends the process when run.

python -m tests.fuzzing.texts [--cases 10000] [--seed 0]
"""

import argparse
import random
import re
import sys
import time
import warnings
from collections import Counter
from functools import cache

import numpy as np

import tinyconv as tc
from tests.helpers import graph_of, relu_conv

TOKENS = re.compile(r"%?[\w.]+|\s+|.", re.DOTALL)
LOOPING = re.compile(r"(?m)^ *(?:while |step\b).*")  # the lines that make a loop of steps end
NUMBERS = ["0", "1", "2", "3", "7", "16", "-1", "300", "99999999999", "1e400", "0.5"]
ODD = ["__import__('os')", "\0", "é", "\t", '"', "((((((((((" * 50, "\n", "\\", "#", "9" * 5000]


def graphs():
    rng = np.random.default_rng(0)

    def upsampler(x):
        y = tc.conv_transpose(relu_conv(rng, x, 8, 3), rng.normal(size=(8, 2, 2, 2)), stride=2)
        return tc.softmax(tc.max_pool(y, 2), 1)

    yield graph_of(upsampler, (1, 3, 6, 6))
    yield graph_of(lambda x: relu_conv(rng, x, 8, 3, algorithm="winograd"), (1, 8, 6, 6))
    yield graph_of(lambda x: tc.avg_pool(relu_conv(rng, x, 4, 3), 2), ("n", 2, 6, "w"))
    yield tc.grad(graph_of(lambda x, w: tc.tanh(tc.conv(x, w)), (1, 2, 7), (3, 2, 3)))

    def with_control_flow(x):
        kept = x[: tc.measure(tc.sum(x[:, 0] > 0))]
        step = lambda total, row: (tc.cond(row[0] > 0, lambda: total + row, lambda: row), total)  # noqa: E731
        return tc.scan(step, x[0], kept)

    yield graph_of(with_control_flow, (5, 3))


@cache
def corpus():
    found = {}
    for graph in graphs():
        targets = [{}, {"target": "cuda", "arch": "sm_80", "emulate": True}]
        for options in targets[: 1 if "winograd" in str(graph) else 2]:
            small = {name: 6 for name in ("n", "w") if graph.network.has_dynamic_inputs}
            program = tc.compile(graph, typical=small, **options)
            for stage in program.stages[: -len(program.backend.stages)]:
                found[str(program.dump(stage))] = program
    return list(found.items())


def mutated(rng, text):
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        parts = TOKENS.findall(text) if rng.random() < 0.8 else text.splitlines(keepends=True)
        numbers = [n for n, part in enumerate(parts) if part.isdecimal()]
        if numbers and rng.random() < 0.4:
            parts[rng.choice(numbers)] = rng.choice(NUMBERS)
        elif parts:
            at, other = rng.randrange(len(parts)), rng.choice(parts)
            parts[at] = rng.choice(["", other, other, parts[at] * 2, rng.choice(ODD)])
        text = "".join(parts)
    return text


def check(seed):
    """The outcome, and the seconds of parsing."""
    rng = random.Random(seed)
    original, source = rng.choice(corpus())
    text, start = mutated(rng, original), time.perf_counter()
    try:
        tc.parse(text)
    except tc.ParseError as error:
        assert 1 <= error.line <= text.count("\n") + 1 and error.column >= 1
        return "a line and a column", time.perf_counter() - start
    seconds = time.perf_counter() - start
    if "while" in text and re.findall(LOOPING, text) != re.findall(LOOPING, original):
        return "parsed, may never end", seconds
    # A loop or a sum of billions of steps is valid, but would not end.
    if re.search(r"(?m)(\bfor\b|^ *\w+ = |, \w+ < ).*\d{10}", text):
        return "parsed, too long to run", seconds
    try:
        tc.compile(tc.parse(text, source), checked=True)(*source.sample_inputs())
    except tc.Error:
        return "parsed, refused later", seconds
    return "parsed and ran", seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options, counts, slowest = parser.parse_args(), Counter(), 0.0
    warnings.simplefilter("ignore")
    for seed in range(options.seed, options.seed + options.cases):
        try:
            outcome, seconds = check(seed)
        except Exception as error:
            outcome, seconds = "FAILED", 0.0
            where = error.__traceback__
            while where.tb_next:
                where = where.tb_next
            print(f"FAILED, seed {seed}: {error!r:.200} in {where.tb_frame}", flush=True)
        if (seed + 1) % 1000 == 0:
            print(f"up to seed {seed}", flush=True)
        counts[outcome], slowest = counts[outcome] + 1, max(slowest, seconds)
    print(*counts.items(), f"the slowest parse took {slowest:.2f} s", sep="\n")
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
