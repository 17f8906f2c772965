"""Any sequence of transforms that is not refused leaves a kernel's result as it was."""

import contextlib
import random
from collections import Counter

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import graph_of, slow_except, small_integers
from tests.passes.nests import buffers, finish, run_module
from tinyconv.ir.loops import stores
from tinyconv.ir.text.printing import format_kernel
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.tree import perfect_nest

SCHEDULES = 25
MOST_UNROLLED = 40

LAYERS = {
    "conv": (
        (2, 3, 7, 9),
        lambda x, w: tc.relu(
            tc.conv(x, w(5, 3, 3, 2), w(5), stride=(2, 1), padding=1, algorithm="direct")
        ),
    ),
    "im2col": (
        (1, 4, 11),
        lambda x, w: tc.conv(x, w(6, 2, 3), padding=2, groups=2, algorithm="im2col"),
    ),
    "conv_transpose": (
        (1, 3, 4, 5),
        lambda x, w: tc.conv_transpose(x, w(3, 2, 3, 3), stride=2, padding=1, algorithm="direct"),
    ),
    "max_pool": ((2, 5, 8, 7), lambda x, w: tc.max_pool(x, 3, 2, 1)),
    "avg_pool": ((1, 9, 6, 10), lambda x, w: tc.avg_pool(x, 2, 1, 1, count_include_pad=False)),
    "linear": ((7, 19), lambda x, w: tc.linear(x, w(11, 19), w(11))),
}


def random_step(kernel, choose, name):
    """One step with random arguments."""
    loops = kernel.loops
    target = choose.choice([own for own, loop in loops.items() if loop.extent > 1] or [*loops])
    chain = [loop.id for loop in perfect_nest((loops[target],))[0]]
    buffer = choose.choice(list(buffers(kernel)))
    return choose.choice([
        ("split", target, choose.randint(1, 8), None, name),
        ("fuse_as", name, *chain[:2]),
        ("reorder", *choose.sample(chain, len(chain))),
        ("compute_at", buffer, target),
        ("compute_at", buffer, target),
        ("compute_in_step", buffer, chain[-2] if len(chain) > 1 else target),
        ("cache_write", target, name),
        ("parallelize", target),
    ])  # fmt: skip


def random_schedule(kernel, choose, applied):
    schedule = Schedule.of(kernel)
    for number in range(choose.randint(4, 16)):
        step = random_step(schedule.kernel, choose, f"new{number}")
        with contextlib.suppress(tc.ScheduleError):
            schedule = schedule.take(step)
            applied[step[0]] += 1
    copies = 1
    for loop in reversed(schedule.kernel.loops.values()):
        if loop.kind != "serial":
            continue
        if loop.body == tuple(stores(loop.body)) and loop.extent <= 16 and choose.random() < 0.7:
            schedule = schedule.vectorize(loop.id)
        elif copies * loop.extent <= MOST_UNROLLED and choose.random() < 0.4:
            schedule, copies = schedule.unroll(loop.id), copies * loop.extent
    return schedule.kernel


@pytest.mark.parametrize("name", slow_except(LAYERS, *(LAYERS.keys() - {"conv_transpose"})))
def test_random_schedules_preserve_results(name, rng):
    shape, build = LAYERS[name]
    graph = graph_of(lambda x: build(x, lambda *size: small_integers(rng, size)), shape)
    program, x = tc.compile(graph), small_integers(rng, shape)
    assert tc.compare(program, x).error == 0
    module, applied = program.ir("lower_to_loops"), Counter()
    for seed in range(SCHEDULES):
        choose = random.Random(seed)
        scheduled = module.map_kernels(lambda k, choose=choose: random_schedule(k, choose, applied))
        got = run_module(scheduled.map_kernels(finish), x)
        np.testing.assert_array_equal(got, program(x), format_kernel(scheduled.kernels[0]))
    assert len(applied) == 7, f"some transform was always refused: {applied}"
