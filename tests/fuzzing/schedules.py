"""Random steps on random sums: each sequence is refused, or gives the right result."""

import contextlib
import random
from functools import partial

import numpy as np

import tinyconv as tc
from tests.fuzzing.gradients import draw_layer


def draw_graph(rng, seed):
    """With a layer called "layer", and often others around it for fusion to find."""
    normal = partial(np.random.default_rng(seed).normal, 0, 1)
    while True:
        kind, options, shapes, _ = draw_layer(rng)
        if "n" in shapes[0] or kind in ("pad", "interpolate"):
            continue
        options.pop("algorithm", None)
        if rng.random() < 0.15:
            width = shapes[0][-1]
            kind, options, shapes = rng.choice(
                [
                    ("linear", {}, [shapes[0], (rng.randrange(1, 40), width)]),
                    ("mean", {"dim": rng.choice([1, -1])}, shapes[:1]),
                    ("amax", {"dim": (1, 2)}, shapes[:1]),
                ]
            )
        graph = tc.Graph()
        dtype = "float64" if seed % 9 == 0 else "float32"
        x = graph.input("x", shapes[0], dtype)
        is_passed = rng.random() < 0.2
        weights = [
            graph.input(f"w{n}", shape, dtype) if is_passed else normal(shape)
            for n, shape in enumerate(shapes[1:])
        ]
        if rng.random() < 0.25:
            x = tc.relu(tc.conv(x, normal((x.shape[1], x.shape[1], *[1] * (x.ndim - 2)))))
        try:
            y = getattr(tc, kind)(x, *weights, **options, name="layer")
        except (tc.GraphError, tc.UnsupportedError):
            continue
        y = rng.choice([lambda y: y, tc.relu, lambda y: tc.concat([y, -y], min(1, y.ndim - 1))])(y)
        graph.output(y, layout=rng.choice(["NCHW", "NHWC"]) if y.ndim > 2 else "NCHW")
        if tc.summary(graph).multiply_adds < 2e6 and tc.summary(graph).activation_bytes < 4e5:
            return graph


def random_steps(rng, schedule, unfit=()):
    """Most steps that are refused are left out, so that sequences get long."""
    for _ in range(rng.randrange(1, 14)):
        names = [loop.name for loop in schedule.loops]
        some, one = rng.sample(names, min(len(names), rng.choice([1, 1, 2]))), rng.choice(names)
        step, *arguments = rng.choice(
            [
                *[("split", one, rng.choice([0, 1, 2, 3, 4, 4, 5, 8, 8, 16, 100]))] * 4,
                *[("reorder", *rng.sample(names, rng.randint(1, len(names))))] * 3,
                ("fuse", one, *some),
                *[("vectorize", rng.choice([one, names[-1], "missing"]))] * 2,
                ("unroll", *some),
                ("parallelize", *some),
                ("threads", *some),
                ("stage_input", rng.choice([None, one, names[0]])),
                ("pack_weights",),
            ]
        )
        if step in unfit and rng.random() < 0.95:
            continue
        with contextlib.suppress(*[tc.ScheduleError] * (rng.random() < 0.95)):
            schedule = getattr(schedule, step)(*arguments)
    return schedule


def through_a_schedule(case, **target):
    rng, made = random.Random(case.seed), []
    graph = draw_graph(rng, case.seed)

    def schedule(textbook):
        has_weights = graph.kinds["layer"] in ("conv", "conv_transpose", "linear")
        unfit = ["stage_input"] * bool(target) + ["pack_weights"] * (not has_weights)
        made.append(random_steps(rng, textbook, unfit))
        return made[0]

    try:
        program = tc.compile(graph, schedules={"layer": schedule}, checked=True, **target)
    except tc.ScheduleError:
        return "refused"
    result = tc.compare(program, blame=False)
    assert result.ok, f"{graph}\n{made[0]}\n{result}"
    return "compiled"


SCHEDULE_ROUTES = {
    "schedule": through_a_schedule,
    "schedule cuda": partial(through_a_schedule, target="cuda", emulate=True),
}
