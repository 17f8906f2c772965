"""Schedule one convolution by hand, from its textbook nest to the planner's speed."""

import time

import numpy as np

import tinyconv as tc


def steps(lanes):
    """Each has what it is for. A tile of 6 pixels by 2 vectors nearly fills 16 registers."""
    return [
        ("blocks of channels", lambda s: s.split("o", 2 * lanes)),
        ("a vector of them", lambda s: s.split("o.i", lanes, "lane")),
        ("runs of pixels", lambda s: s.split("w", 6)),
        (
            "a tile inside the sum",
            lambda s: s.reorder("n", "h", "o", "w", "kh", "kw", "c", "w.i", "o.i", "lane"),
        ),
        ("weights in that order", lambda s: s.pack_weights()),
        ("lanes", lambda s: s.vectorize("lane")),
        ("the tile in registers", lambda s: s.unroll("w.i", "o.i")),
        ("a padded copy for each row", lambda s: s.stage_input("h")),
        ("rows for the threads", lambda s: s.parallelize("h")),
    ]


def layer(channels=64, side=48):
    rng, graph = np.random.default_rng(0), tc.Graph()
    x = graph.input("x", (1, side, side, channels), layout="NHWC")
    weight = rng.normal(size=(channels, channels, 3, 3))
    graph.output(tc.relu(tc.conv(x, weight, padding=1, name="conv")), layout="NHWC")
    return graph, rng.normal(size=(1, side, side, channels)).astype("float32")


def race(programs, x, seconds):
    """Each one's median time. They take turns, so that noise falls on all alike."""
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < 3:
        for program in programs:
            start = time.perf_counter()
            program(x)
            times.append(time.perf_counter() - start)
    return np.median(np.reshape(times, (-1, len(programs))), axis=0)


def main(seconds=0.5):
    graph, x = layer()
    planned = tc.compile(graph, algorithms={"conv": "direct"})
    textbook = tc.compile(graph, schedules={"conv": lambda s: s})
    schedule, want = textbook.schedule("conv"), planned(x)
    print(f"{'step':32}{'ms':>8}  of the planner's speed")
    plan = [("the textbook nest", lambda s: s), *steps(planned.target.lanes("float32"))]
    for number, (purpose, step) in enumerate(plan):
        program = tc.compile(graph, schedules={"conv": (schedule := step(schedule))})
        np.testing.assert_allclose(program(x), want, atol=2e-5 * want.max())
        own, planners = race([program, planned], x, seconds)
        print(f"{number} {purpose:30}{own * 1e3:8.2f}  {planners / own:.0%}", flush=True)
    print(f"\nOurs:\n{schedule}\n\nThe planner's, in {planners * 1e3:.2f} ms:")
    print(planned.schedule("conv"))


if __name__ == "__main__":
    main()
