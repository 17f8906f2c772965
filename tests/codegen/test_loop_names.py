"""A schedule may call its loops anything, whatever that means in C, LLVM IR or the text format."""

import re
import subprocess
from importlib.resources import files

import numpy as np
import pytest
import torch

import tinyconv as tc
from tinyconv.codegen.cuda.spelling import counter_name
from tinyconv.ir.index import Var
from tinyconv.runtime.cuda import host_build

TARGETS = {"cpu": {"threads": 2}, "cuda": {"target": "cuda", "emulate": True}}
# Each row names six loops of one layer.
NAMES = [
    ("int", "threadIdx", "size0", "status", "v1", "put"),
    ("max", "lane", "blockIdx", "maximum", "checked", "tanh"),
    ("i0", "i1", "i2", "i3", "v0", "i4"),
    ("x", "y", "sum", "x_", "loop_do", "do"),
    ("linux", "INF", "NULL", "table0", "at", "float"),
    ("inf", "nan", "if", "else", "and", "let"),
    ("step", "scratch", "entry", "long" * 300, "body", "arg"),
]


def naming(names):
    def schedule(s):
        s = s.split("o", 2, names[0]).split("h", 2, names[1]).split("w", 3, names[2])
        s = s.split("c", 2, names[3]).split("kh", 2, names[4])
        s = s.fuse_as(names[5], "kh", "kw")
        return s.parallelize("h").threads(names[0], names[1])

    return schedule


@pytest.mark.parametrize("height", [7, "height"])
@pytest.mark.parametrize("target", TARGETS)
def test_any_name_compiles_and_reads_back(target, height, rng):
    x = rng.normal(size=(1, 4, 7, 8)).astype("float32")
    g = tc.Graph()
    source = g.input("x", (1, 4, height, 8))
    expected = []
    for number in range(len(NAMES)):
        weight = rng.normal(size=(4, 4, 3, 3)).astype("float32") / 6
        g.output(tc.tanh(tc.relu(tc.conv(source, weight, padding=1, name=f"layer{number}"))))
        convolved = torch.conv2d(torch.tensor(x), torch.tensor(weight), padding=1)
        expected.append(convolved.relu().tanh().numpy())
    schedules = {f"layer{number}": naming(names) for number, names in enumerate(NAMES)}
    program = tc.compile(g, schedules=schedules, checked=True, **TARGETS[target])
    np.testing.assert_allclose(program(x), expected, atol=1e-5)
    for stage in ("tile", "plan_memory"):
        text = str(program.dump(stage))
        assert str(tc.parse(text)) == text


# Printing this names the repeated quotient `i0`, and shortens the loops' names.
HANDWRITTEN = """
def pick(x: f32[2, 8], y: f32[2, 4, 2], z: f32[2, 4, 3]):
    for x in range(2):
        for s.row in parallel(4):
            for s.inf in range(2):
                y[x, s.row, s.inf] = float32(s.inf)
            z[x, s.row, 0] = x[x, (5*s.row + x) // 3] + x[0, (5*s.row + x) // 3 + 1]
            for s.i0 in range(2):
                z[x, s.row, s.i0 + 1] = x[s.i0, (5*s.row + x) // 3]

def main():
    %x: f32[2, 8] = argument[0]
    %y: f32[2, 4, 2] = argument[1]
    %z: f32[2, 4, 3] = argument[2]
    %y, %z = pick(%x)
"""


def test_a_loop_may_be_named_like_a_let_a_number_or_a_buffer(rng):
    printed = str(tc.parse(HANDWRITTEN))
    assert "let i0" in printed
    x = rng.normal(size=(2, 8)).astype("float32")
    y, z = tc.compile(tc.parse(printed), threads=2)(x)
    np.testing.assert_array_equal(y, np.broadcast_to([0, 1], y.shape))
    for outer, row in np.ndindex(2, 4):
        at = (5 * row + outer) // 3
        np.testing.assert_array_equal(z[outer, row], [x[outer, at] + x[0, at + 1], *x[:, at]])


def is_renamed(name):
    return counter_name(Var(f"sum.{name}", 2)) != name


def test_no_loop_is_named_after_a_macro_of_the_emulator():
    text = host_build.headers("builtins.h", "instructions.h", "emulator.h")
    text += "".join(
        (files("tinyconv.codegen.cuda") / name).read_text(encoding="utf-8")
        for name in ("prelude.cuh", "narrow.cuh", "integers.cuh")
    )
    command = ["c++", *host_build.FLAGS, "-dM", "-E", "-x", "c++", "-"]
    macros = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    # A macro that takes arguments does no harm, since no parenthesis follows a counter.
    names = re.findall(r"^#define (\w+)(?: |$)", macros, re.MULTILINE)
    assert "INF" in names and [name for name in names if not is_renamed(name)] == []


def test_no_loop_is_named_after_anything_that_a_kernel_calls(rng):
    g = tc.Graph()
    x = g.input("x", (1, 32, 8, 8))
    g.output(tc.gelu(tc.conv(x, rng.normal(size=(32, 32, 3, 3)), padding=1)))
    g.output(tc.softmax(x, -1))
    g.output(tc.cast(tc.cast(x, "int32") * 3, "float16"))
    text = str(tc.compile(g, precision="float16", **TARGETS["cuda"]).dump("cuda"))
    bodies = "".join(re.findall(r"^  .*", text[text.index('extern "C"') :], re.MULTILINE))
    called = set(re.findall(r"(\w+)[(<]", bodies))
    assert "multiply" in called and [name for name in called if not is_renamed(name)] == []


def test_the_planners_names_stay():
    names = "n o h w c k kh kw_part o_tile m_warp lane block thread row round step slab tap i0"
    assert not any(map(is_renamed, names.split()))
