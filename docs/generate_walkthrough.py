"""Writes docs/walkthrough.md by compiling one small layer. Run it with `make docs`."""

import textwrap
from pathlib import Path

PAGE = Path(__file__).with_name("walkthrough.md")
SOURCE = """\
import numpy as np
import tinyconv as tc

rng, graph = np.random.default_rng(0), tc.Graph()
x = graph.input("x", (1, 383, 32), layout="NHWC")
weight, bias = rng.normal(size=(32, 8, 4)), rng.normal(size=8)
y = tc.conv_transpose(x, weight, bias, stride=2, padding="same", name="up")
graph.output(tc.relu(y), layout="NHWC")
program = tc.compile(graph, arch="x86-64-v3", threads=2)
"""
INTRODUCTION = f"""\
# One layer through every pass

`make docs` generates this page from the code. It follows a 1-D transposed convolution, from 32
channels to 8 and from 383 elements to 766, on its way to AVX2.

```python
{SOURCE}```

Each listing is `program.dump(stage)`, or the changed lines of `program.diff(stage)`.
"""
# These stages are shown in full, and the others as differences.
WHOLE = {"graph", "lower_to_loops", "tile", "vectorize"}
NOTES = {
    "graph": "The graph as built. Inside it every shape is channels-first, whatever the layout.",
    "canonicalize_padding": "The rule `'same'` becomes a crop of one element at each end.",
    "plan_transposed": """The cost model prices each algorithm by lowering it, and picks
        `subpixel`. With stride 2, the even outputs meet two of the four taps and the odd outputs
        the other two, so no zero is ever multiplied.""",
    "lower_transposed": """The two phases become the 16 output channels of one ordinary
        convolution with two taps. `regroup` sorts the weights by phase, and `insert_slices`
        interleaves the phases and crops them.""",
    "plan_conv": "The new convolution gets an algorithm of its own.",
    "lower_conv": "It is spelled out as a formula. Padding is only a condition on its term.",
    "fold_weights": "The regrouping reads nothing but constants, so it becomes one.",
    "fuse_epilogues": "All four nodes join the kernel that computes `%relu`.",
    "assign_layout": "The kernel writes the caller's layout itself, so nothing is converted later.",
    "plan_tiles": """The cost model chooses what one task computes, and which sums stay in
        registers together.""",
    "pack_weights": "The weights are stored in the order in which that tile reads them.",
    "lower_to_loops": """The kernel becomes the nests of the textbook: one for the sum, and one
        that interleaves, adds the bias and applies the ReLU. Indices now follow the layouts.""",
    "tile": """The plan is applied. Each task sums its own stretch into a small scratch buffer, a
        register tile at a time. The conditions are still in the innermost loops.""",
    "unroll": "The innermost steps of the sum are marked to be written out.",
    "prefetch": "Hints for the next task's data are spread between the multiply-adds.",
    "peel": """The conditions move out of the loops. Each border gets straight-line code of its
        own, which leaves out the terms that fall on padding.""",
    "vectorize": """Each `vector` loop becomes one operation: `:+8` is eight elements side by side,
        and `splat8` repeats one.""",
    "parallelize": "The parallel loops become one loop over tasks, which the thread pool shares.",
    "plan_memory": "Weights and scratch get their offsets. This is the stage `loops`.",
}
CODE_NOTE = """The back end only spells those loops, as LLVM IR, and LLVM allocates the registers.
    The innermost step broadcasts each input element and multiplies it by two vectors of weights."""


BACKWARD_SOURCE = """\
graph = tc.Graph()
x, weight = graph.input("x", (4, 16, 9, 9)), graph.input("weight", (32, 16, 3, 3))
graph.output(tc.relu(tc.conv(x, weight, stride=2)), "y")
print(tc.grad(graph))
"""
BACKWARD_NOTE = """The ReLU's gradient comes from its formula, and needs the layer's result. The
    input's is a transposed convolution, and the weight's a sum over the batch and the pixels. This
    graph then goes through the same passes."""


def paragraph(text):
    return textwrap.fill(" ".join(text.split()), 100)


def listing(program, stage):
    if stage in WHOLE:
        return f"```text\n{program.dump(stage)}\n```"
    lines = program.diff(stage).splitlines()
    changed = [line for line in lines if line[0] in "+-" and not line.startswith(("---", "+++"))]
    return "\n".join(["```diff", *changed, "```"])


def page():
    """Returns the text of the page: a section for each pass that changes the layer."""
    scope = {}
    exec(SOURCE, scope)
    program = scope["program"]
    parts = [INTRODUCTION.rstrip()]
    idle = []
    assert "subpixel" in program.dump("plan_transposed"), "the notes no longer fit the plan"
    for stage in ("graph", *program.passes):
        if stage == "graph" or program.diff(stage):
            parts += [f"## `{stage}`", paragraph(NOTES[stage]), listing(program, stage)]
        else:
            idle.append(f"`{stage}`")
    # The assembly changes with LLVM's version, so the page shows what is handed to LLVM.
    lines = program.dump("llvm").splitlines()
    first = next(n for n, line in enumerate(lines) if "call" in line and "fmuladd" in line)
    start = max(n for n in range(first) if "load float" in lines[n])
    end = next(n for n in range(first + 1, len(lines)) if "fmuladd" in lines[n]) + 1
    parts += ["## `llvm`", paragraph(CODE_NOTE), "\n".join(["```llvm", *lines[start:end], "```"])]
    rest = f"These passes find nothing to change here: {', '.join(idle)}."
    rest += " [Architecture](architecture.md#passes) says what they do."
    parts += ["## The other passes", paragraph(rest), "## The backward graph"]
    printed = []
    exec(BACKWARD_SOURCE, scope | {"print": printed.append})
    parts += [f"```python\n{BACKWARD_SOURCE}```", f"```text\n{printed[0]}\n```"]
    return "\n\n".join([*parts, paragraph(BACKWARD_NOTE)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
