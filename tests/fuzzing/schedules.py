"""Schedules on random sums: each is refused, or gives the right result.

One route takes random simple steps. The other starts from the planner's own schedule, which must
give the planner's code, and then damages it.
"""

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


def draw_network(rng, seed, on_gpu):
    """Returns a few convolutions around "layer", of the kinds that have the richest schedules."""
    normal = partial(np.random.default_rng(seed).normal, 0, 0.3)
    kind = rng.choice(["winograd", "dynamic", "int8", "chain", "transposed", "pointwise"])
    channels, side = rng.choice([8, 16, 19, 32]), rng.randrange(5, 14)
    if kind == "chain":
        channels, side = 8, rng.choice([48, 57])
    is_dynamic = kind == "dynamic" or (kind != "int8" and rng.random() < 0.2)
    graph = tc.Graph()
    x = graph.input("x", (1, channels, *(("h", "w") if is_dynamic else (side, side + 1))))
    width, taps, options = rng.choice([8, 16, 24]), 3, {"padding": 1}
    if kind == "chain":
        x = tc.relu(tc.conv(x, normal((48, channels, 1, 1))))
        width, options = 48, {"padding": 1, "groups": 48}
    elif kind == "pointwise":
        taps, options = 1, {}
    elif kind == "winograd" and not on_gpu:
        options["algorithm"] = "winograd"
    if kind == "transposed":
        algorithm = rng.choice(["auto", "subpixel", "gemm_col2im", "direct", "zero_insert"])
        weight = normal((channels, width, *[rng.choice([3, 4])] * 2))
        y = tc.conv_transpose(x, weight, stride=2, padding=1, algorithm=algorithm, name="layer")
    else:
        weight = normal((width, x.shape[1] // options.get("groups", 1), taps, taps))
        y = tc.conv(x, weight, normal(width), name="layer", **options)
    y = tc.relu(y)
    graph.output(tc.conv(y, normal((8, width, 1, 1))) if kind == "chain" else y)
    if kind == "int8":
        graph = tc.quantize(graph, [normal((1, channels, side, side + 1))])
    return graph, {"typical": {"h": side, "w": side + 1}} if is_dynamic else {}


def changed_argument(rng, value, words):
    match value:
        case bool():
            return not value
        case int():
            return rng.choice([value + 1, max(value - 1, 0), 2 * value, value // 2, 1, 3])
        case (*items,) if items:
            return tuple(rng.sample(items, len(items))) if rng.random() < 0.5 else items[1:]
        case "register" | "scratch" | "shared" | "private" | "fragment":
            return rng.choice(["register", "scratch", "shared", "private", "fragment"])
        case "block" | "warp" | "thread":
            return rng.choice(["block", "warp", "thread"])
    return rng.choice(words)


def damaged(rng, steps):
    """Drops a step, moves one, changes an argument, or adds a step on some of the names."""
    steps, place = list(steps), rng.randrange(len(steps))
    name, *arguments = steps[place]
    words = [word for step in steps for word in step[1:] if isinstance(word, str)] or ["sum"]
    loops = [word for word in words if "." in word] or words
    loop, stage = rng.choice(loops), rng.choice(loops).partition(".")[0]
    match rng.randrange(6):
        case 0:
            del steps[place]
        case 1:
            steps.insert(rng.randrange(len(steps)), steps.pop(place))
        case 2:
            steps[place] = (name, *rng.sample(arguments, len(arguments)))
        case 3 if arguments:
            number = rng.randrange(len(arguments))
            arguments[number] = changed_argument(rng, arguments[number], words)
            steps[place] = (name, *arguments)
        case _:
            scope = rng.choice(["register", "scratch", "shared", "private"])
            extra = rng.choice([
                ("split", loop, rng.choice([2, 3, 4])), ("unroll", loop), ("vectorize", loop),
                ("parallelize", loop), ("bind", "thread", loop), ("rfactor", loop),
                ("reorder", loop, rng.choice(loops)), ("fuse", loop, rng.choice(loops)),
                ("compute_at", stage, loop, scope), ("compute_in_step", stage, loop, scope),
                ("cache_write", loop, "extra", scope), ("widen_sum", stage),
                ("cache_read", rng.choice([stage, "x", "weight"]), loop, "extra", scope),
                ("pad_stride", stage, rng.randrange(3)), ("swizzle", stage), ("pipeline", loop),
            ])  # fmt: skip
            steps.insert(place, extra)
    return steps


def damage_that_is_taken(rng, textbook, steps):
    """Leaves out the later steps that the damage makes fail, as its author would have to."""
    for _ in range(rng.choice([1, 1, 2, 3])):
        steps = damaged(rng, steps) if steps else steps
    schedule = textbook
    for step in steps:
        with contextlib.suppress(tc.ScheduleError, TypeError):
            schedule = schedule.take(step)
    return schedule


def through_the_planners_schedule(case, **target):
    rng, made = random.Random(case.seed), []
    if rng.random() < 0.3:
        graph, options = draw_graph(rng, case.seed), {}
    else:
        graph, options = draw_network(rng, case.seed, bool(target))
    options |= target or {"threads": 2}
    if target:
        options |= {"precision": rng.choice(["float32", "float16", "tf32"])}
    stage = "cuda" if target else "llvm"
    try:
        planned = tc.compile(graph, **options)
        steps = planned.schedule("layer").steps
    except tc.ScheduleError as error:
        assert "this layer has 0" in str(error), error
        return "refused"
    again = tc.compile(graph, schedules={"layer": tc.Schedule(steps)}, **options)
    assert again.dump(stage) == planned.dump(stage), f"{graph}\n{planned.schedule('layer')}"

    def schedule(textbook):
        made.append(damage_that_is_taken(rng, textbook, steps))
        return made[-1]

    for _ in range(4):  # Most damage to a GPU's schedule is refused.
        with contextlib.suppress(tc.ScheduleError):
            program = tc.compile(graph, schedules={"layer": schedule}, checked=True, **options)
            break
    else:
        return "refused"
    sizes = [{"h": rng.randrange(1, 20), "w": rng.randrange(1, 40)}] if "typical" in options else []
    for inputs in [(), *(program.sample_inputs(sizes=own) for own in sizes)]:
        result = tc.compare(program, *inputs, blame=False)
        assert result.ok, f"{graph}\n{made[-1]}\n{result}"
    return "compiled"


ON_GPU = {"target": "cuda", "emulate": True}
SCHEDULE_ROUTES = {
    "schedule": through_a_schedule,
    "schedule cuda": partial(through_a_schedule, **ON_GPU),
    "planned schedule": through_the_planners_schedule,
    "planned schedule cuda": partial(through_the_planners_schedule, **ON_GPU),
}
