import numpy as np
import pytest

import tinyconv as tc
from benchmarks.networks import NETWORKS, ZOO, build
from tests.fuzzing import texts
from tests.helpers import assert_close, graph_of, relu_conv
from tinyconv.codegen.llvm.module import emit_module
from tinyconv.passes.loop.memory import plan_for_cpu
from tinyconv.runtime.cpu.host import resolve_cpu

RNG = np.random.default_rng(0)
ON_GPU = {"target": "cuda", "arch": "sm_80"}


def upsampler(x):
    y = relu_conv(RNG, x, 16, 3)
    return tc.softmax(
        tc.max_pool(tc.conv_transpose(y, RNG.normal(size=(16, 8, 4, 4)), stride=2), 2), 1
    )


def with_control_flow():
    """Has every kind of step, a nested region, and one weight that two branches pack apart."""
    weight, matrix = RNG.normal(size=(8, 8, 3)), RNG.normal(size=(8, 8))

    def step(state, row):
        total = tc.cond(row[0] > 0, lambda: tc.linear(state + row, matrix), lambda: state)
        return tc.tanh(total), total

    def model(x):
        kept = x[:, :, : tc.measure(tc.sum(x[0, 0] > -1), hint=9)]
        y = tc.cond(
            kept.shape[2] >= 3,
            lambda x: tc.relu(tc.conv(x, weight)),
            lambda x: tc.conv_transpose(x, weight),
            kept,
        )
        last, rows = tc.scan(step, x[0, :, 0], y[0], dim=1, reverse=True)
        doubled = lambda n, path: (n + 1, tc.concat([path, path * 2]))  # noqa: E731
        return rows, tc.while_loop(lambda state: state[0] < 2, doubled, (0, last))[1]

    return graph_of(model, (1, 8, 12))


def quantized():
    graph = graph_of(lambda x: relu_conv(RNG, relu_conv(RNG, x, 16, 3), 8), (1, 16, 8, 8))
    return tc.quantize(graph, [RNG.normal(size=(1, 16, 8, 8))])


GRAPHS = {
    "fixed": lambda: graph_of(upsampler, (1, 16, 12, 12)),
    "dynamic": lambda: graph_of(
        lambda x: tc.interpolate(relu_conv(RNG, x, 8, 3), scale_factor=2), ("n", 3, "h", "w")
    ),
    "int8": quantized,
    "gradient": lambda: tc.grad(
        graph_of(lambda x, w: tc.max_pool(tc.conv(x, w), 2), (2, 3, 9), (4, 3, 3))
    ),
    "control": with_control_flow,
    "recurrent": lambda: graph_of(lambda x: tc.topk(tc.cumsum(x, 1), 2), (3, 7)),
}


def code_of(module):
    return emit_module(plan_for_cpu(module, False), resolve_cpu(None, 2), False)


def check_every_stage(program, runs):
    """`runs` picks the stages whose parsed IR is run. Loops must also give the same LLVM IR."""
    inputs, seen = program.sample_inputs(), set()
    wanted = tc.compile(program.graph).run_flat(*inputs)
    for stage in program.stages:
        text = program.dump(stage)
        assert max(map(len, text.splitlines())) <= 120, stage
        if stage in program.backend.stages or text in seen:
            continue
        seen.add(text)
        parsed = tc.parse(text, constants=program)
        assert str(parsed) == text, stage
        if isinstance(parsed, tc.Module):
            assert code_of(parsed) == code_of(program.ir(stage)), stage
        if runs(stage):
            results = tc.compile(parsed)(*inputs)
            for got, want in zip(results if len(wanted) > 1 else [results], wanted, strict=True):
                assert_close(got, want, 1e-4)


@pytest.mark.parametrize("target", [{}, ON_GPU], ids=["cpu", "cuda"])
@pytest.mark.parametrize("name", GRAPHS)
def test_every_stage_reads_back_and_some_run(name, target):
    typical = {"h": 9, "w": 20} if name == "dynamic" else None
    program = tc.compile(GRAPHS[name](), typical=typical, **target)
    is_exact = not (name == "int8" and target)  # a GPU rounds a quantised graph's ties otherwise
    stages = ("graph", "assign_layout", "plan_memory") if is_exact else ()
    check_every_stage(program, stages.__contains__)


@pytest.mark.slow
@pytest.mark.parametrize("target", [{}, ON_GPU], ids=["cpu", "cuda"])
@pytest.mark.parametrize("name", [*NETWORKS, *ZOO])
def test_every_stage_of_the_benchmark_networks_reads_back_and_runs(name, target):
    program = tc.compile(tc.from_torch(*build(*(NETWORKS | ZOO)[name])), **target)
    graphs = [stage for stage in program.stages if isinstance(program.ir(stage), tc.Network)]
    check_every_stage(program, [*graphs, *["plan_memory"] * (not target)].__contains__)


def test_a_size_that_an_edit_makes_negative_stays_in_its_range():
    text = """
n = size()
def fill(x: f32[n], y: f32[n]):
    count = size(least=1, limits=(n,))
    with sizes=(n,)
    count = n - 100
    for i in range(count):
        y[i] = x[i]
def main():
    given n
    %x: f32[n] = argument[0]
    %y: f32[n] = argument[1]
    %y = fill(%x)
"""
    y = tc.compile(tc.parse(text))(np.arange(1.0, 4.0))
    assert y[0] == 1 and np.isnan(y[1:]).all()


STEPS = """
rows = size()
step = size()
def main():
    %n: i64[] = argument[0]
    %x: f32[4] = argument[1]
    %y: f32[rows] = argument[2] in heap[0]
    rows = read(%n), 'it is ', 'negative'
    step = 0
    while rows > step:
        copy 4 bytes from %x[4*step] to %y[4*step]
        step = step + 1
"""


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"target": "cuda", "emulate": True}, marks=pytest.mark.slow)]
)
def test_handwritten_steps_run_and_stay_in_their_slots(options):
    program, x = tc.compile(tc.parse(STEPS), **options), np.float32([1, 2, 3, 4])
    assert program(3, x).tolist() == [1, 2, 3] and program(0, x).shape == (0,)
    with pytest.raises(tc.InputError, match="it is negative"):
        program(-1, x)
    with pytest.raises(tc.CompilerError, match="a copy reached outside"):
        program(5, x)
    # The output is larger than anything that was written to it, or its size is negative.
    program = tc.compile(tc.parse(STEPS + "    rows = 100000*(rows - 1)"), **options)
    assert program(3, x)[:3].tolist() == [1, 2, 3]
    with pytest.raises(tc.InputError, match="is negative"):
        program(0, x)


@pytest.mark.parametrize(
    ("old", "new", "line", "problem"),
    [
        ("    step = 0\n", "", 9, "step may be used before it is set"),
        ("step = 0", "if rows > 0:\n        step = 0", 11, "step may be used before"),
        ("read(%n)", "read(%x)", 8, "no bool"),
        ("read(%n)", "read(%z)", 8, "no value 'z'"),
        ("step = 0", "step, step = 0, 1", 9, "one value"),
        ("step = size()", "step = size(least=3)", 9, "only its hint"),
        (" in heap[0]", "", 4, "needs a heap"),
        ("heap[0]", "heap[rows]", 7, "a block of the heap"),
        ("step = 0", "else:", 9, "expected a call"),
    ],
)
def test_a_mistake_in_the_steps_has_its_line(old, new, line, problem):
    with pytest.raises(tc.ParseError, match=problem) as caught:
        tc.parse(STEPS.replace(old, new))
    assert caught.value.line == line


def test_ctrl_c_is_let_into_any_loop_without_a_known_count():
    counted = STEPS.replace("while rows > step", "while 4 > step")
    assert tc.parse(STEPS).may_never_end and not tc.parse(counted).may_never_end
    assert tc.parse(counted.replace("step + 1", "step")).may_never_end


REGIONS = """
rows = size()
count = size()
%n: i64[] = input()
%flag: bool[] = input()
%c: bool[] = cond(%flag, %n, shapes=((count,), (count,)), sizes=(count,))
    then:
        %n: i64[] = input()
        %m: bool[] = measure(%n, size=rows)
        %a: i64[rows] = expand(%n, to=(rows,))
        %b: i64[rows] = neg(%a)
        yield %a, %b
    otherwise:
        %n: i64[] = input()
        %d: i64[2] = expand(%n, to=(2,))
        %e: i64[3] = expand(%n, to=(3,))
        yield %d, %d
%y: i64[count] = result(%c, number=1)
output y = %y
"""


def test_a_handwritten_region_runs():
    program = tc.compile(tc.parse(REGIONS))
    assert program(3, True).tolist() == [-3] * 3 and program(3, False).tolist() == [3] * 2


@pytest.mark.parametrize(
    ("old", "new", "line", "problem"),
    [
        ("yield %d, %d", "yield %d, %e", 6, "gives the size count two values"),
        ("yield %d, %d", "yield %d", 6, "its results are"),
        ("yield %d, %d", "yield %d, %flag", 17, "no value that a line above"),
        ("        yield %d, %d\n", "", 16, "expected 'yield'"),
        ("otherwise:", "else:", 6, "else"),
        ("sizes=(count,)", "sizes=(count, rows)", 6, "none of its results has"),
        ("i64[3] = expand(%n, to=(3,))", "i64[rows] = expand(%n, to=(rows,))", 16, "not defined"),
        ("output y", "%m: bool[] = measure(%n, size=count)\noutput y", 19, "a second time"),
        ("number=1", "number=2", 18, "lacks"),
        ("output y", "%z: bool[] = reshape(%c, to=())\noutput y", 19, "token"),
    ],
)
def test_a_mistake_in_a_region_has_its_line(old, new, line, problem):
    with pytest.raises(tc.ParseError, match=problem) as caught:
        tc.parse(REGIONS.replace(old, new))
    assert caught.value.line == line


def test_a_lowered_graph_compares_but_has_no_gradient():
    program = tc.compile(GRAPHS["fixed"]())
    graph = tc.parse(program.dump("lower_conv"), program)
    assert tc.compare(tc.compile(graph)).ok
    with pytest.raises(tc.UnsupportedError, match="as built"):
        tc.grad(graph)


def test_a_gpus_last_stage_runs_as_cuda():
    options = {"target": "cuda", "emulate": True}
    program = tc.compile(graph_of(lambda x: relu_conv(RNG, x, 8, 3), (1, 4, 6, 6)), **options)
    (x,) = program.sample_inputs()
    assert (tc.compile(tc.parse(program.dump(), program), **options)(x) == program(x)).all()
    with pytest.raises(tc.TargetError, match="last stage"):
        tc.compile(tc.parse(program.dump("tile"), program), **options)


@pytest.mark.parametrize(
    ("text", "line", "column"),
    [
        ("", 1, 1),
        ("%x: f32[2] = input()\n%y: f32[2] = relu(%z)", 2, 19),
        ("%x: f31[2] = input()", 1, 5),
        ("%x: f32[2] = input()\n%y: f32[3] = relu(%x)", 2, 14),
        ("%x: f32[2] = __import__(os='sys')", 1, 14),
        ("def f(y: f32[2]):\n    for i in range(2):\n        y[j] = 1.0", 3, 11),
    ],
)
def test_a_mistake_has_its_line_and_column(text, line, column):
    with pytest.raises(tc.ParseError) as caught:
        tc.parse(text)
    assert (caught.value.line, caught.value.column) == (line, column)


def test_text_as_editors_save_it_and_names_as_users_give_them():
    graph = tc.Graph()
    graph.output(tc.relu(graph.input('a "b"\n# c', ("my size", 3)), name="é%"), "out put")
    assert str(tc.parse("\ufeff" + str(graph).replace("\n", "\r\n"))) == str(graph)


def test_missing_weights_and_stray_accesses_are_errors():
    program = tc.compile(graph_of(lambda x: x + RNG.normal(size=5), (5,)))
    for stage in ("graph", "loops"):
        with pytest.raises(tc.GraphError, match="only names"):
            tc.compile(tc.parse(program.dump(stage)))
    text = program.dump("lower_to_loops").replace("range(5)", "range(5000)")
    with pytest.raises(tc.CompilerError):
        tc.compile(tc.parse(text, program))(np.ones(5))


def test_a_dump_names_the_layer_and_the_algorithm():
    graph = graph_of(
        lambda x: relu_conv(RNG, x, 8, 3, algorithm="winograd", name="stem"), (1, 8, 8, 8)
    )
    text = tc.compile(graph).dump(legend=True)
    assert "def stem_winograd_0(" in text and text.startswith("# def conv1_direct_0")
    assert text.endswith(str(tc.parse(text)))


def test_mutated_texts_parse_or_say_where():
    assert {texts.check(seed)[0] for seed in range(150)} >= {
        "a line and a column",
        "parsed and ran",
    }
