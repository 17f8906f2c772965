"""Random graphs in which steps are written twice, for common-subexpression elimination."""

import numpy as np

import tinyconv as tc
from tests.fuzzing.networks import Builder
from tests.helpers import assert_matches_torch


def twice(builder, steps, x):
    """Runs one random step twice. The second's weights are mostly equal copies, or else others."""
    choices, weights = builder.random.getstate(), builder.rng.bit_generator.state
    first = builder.step(steps, x)
    if builder.chance(0.75):
        builder.rng.bit_generator.state = weights
    builder.random.setstate(choices)
    return first, builder.step(steps, x)


def draw_repeats(seed):
    b = Builder(seed)
    sizes = [b.random.randint(2, 10) for _ in range(b.pick([1, 2, 2]))]
    x = b.input((b.pick([1, 2]), b.channels(), *sizes))
    steps = [b.conv, b.conv, b.conv_transpose, b.tokens, b.separable, b.residual, b.pool, b.excite]
    for _ in range(b.pick([1, 2])):
        first, second = twice(b, steps, x)
        match b.pick(["sum", "concat", "outputs", "diverge"]):
            case "sum":
                x = first + second * 0.5
            case "concat":
                x = tc.concat([first, second], 1)
            case "outputs":
                b.graph.output(first)
                x = second
            case "diverge":
                x = b.finish(first) - b.finish(second) * 0.5
    b.graph.output(x)
    return b.graph


def repeats(case, **options):
    threads = int(np.random.default_rng(case.seed).integers(1, 4))
    options = options or {"threads": threads}
    program = assert_matches_torch(draw_repeats(case.seed), checked=True, **options)
    return "merged" if program.diff("eliminate_common_subexpressions") else "compiled"


REPEAT_ROUTES = {
    "repeats": repeats,
    "repeats cuda": lambda case: repeats(case, target="cuda", emulate=True),
}
