"""What a name stands for in a branch, a function or a cut, and tensors that hold dynamic sizes."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import tinyconv as tc
from tests.helpers import assert_close

HEADER = '<ir_version: 10, opset_import: ["" : 21, "own" : 1]>\n'
FUNCTION = '<domain: "own", opset_import: ["" : 21, "own" : 1]>\n'


def parsed(graph, *functions):
    return onnx.parser.parse_model(HEADER + graph + "".join(FUNCTION + f for f in functions))


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("holds", [False, True])
def test_a_branch_hides_names_only_inside_itself(holds, is_fixed, rng):
    model = parsed("""
        g (bool c, float[2] x) => (float[2] y) <float[2] k = {3, 5}> {
            a = If(c) <
                then_branch = t () => (float[2] r) <float[2] k = {7, 11}, float[2] x = {2, 4}> {
                    r = Add(x, k)
                },
                else_branch = e () => (float[2] r) { r = Mul(x, k) }>
            b = Sub(a, k)
            y = Mul(b, x)
        }""")
    x, k, c = rng.normal(size=2).astype("f4"), np.array([3, 5]), np.array(holds)
    program = tc.compile(tc.from_onnx(model, values={"c": c} if is_fixed else None))
    assert_close(program(x) if is_fixed else program(c, x), (([9, 15] if holds else x * k) - k) * x)


def test_a_function_has_its_own_names_and_default_attributes(rng):
    model = parsed(
        """g (bool c, float[2] k) => (float[2] y) {
            t = own.Leaky(k)
            u = own.Twice <slope = 0.25> (t)
            v = own.Twice(u)
            w = own.Shift(c, k)
            y = Sum(t, u, v, w)
        }""",
        """Leaky <slope: float = 0.5> (x) => (y) {
            t = LeakyRelu <alpha: float = @slope> (x)
            y = Add(t, x)
        }""",
        "Twice <slope> (x) => (y) { k = own.Leaky <slope: float = @slope> (x) y = Add(k, k) }",
        """Shift (c, x) => (y) {
            y = If(c) <
                then_branch = t () => (float[2] r) <float[2] k = {7, 11}> { r = Add(x, k) },
                else_branch = e () => (float[2] r) { r = Neg(x) }>
        }""",
    )
    k = -rng.uniform(1, 2, 2).astype("f4")
    t = 1.5 * k
    u = 2 * 1.25 * t
    got = tc.compile(tc.from_onnx(model))(np.array(True), k)
    assert_close(got, t + u + 2 * 1.5 * u + k + [7, 11])


def test_a_cut_replaces_one_output_of_a_node_that_still_runs(rng):
    model = parsed(
        "g (float[4] x) => (float[2] y) { a, b = Split <num_outputs = 2> (x) y = Sub(a, b) }"
    )
    x, b = rng.normal(size=4).astype("f4"), rng.normal(size=2).astype("f4")
    program = tc.compile(tc.from_onnx(model, inputs=["x", "b"]))
    assert_close(program(x, b), x[:2] - b)
    assert tc.compare(program).ok


def test_dynamic_sizes_keep_their_dtypes(rng):
    model = parsed("""
        g (float[n, 3] x) => (int32[2] narrow, int32 last, double[2] third, bool[2] same,
                              float[2] picked, int32[?] counted, float16[2] small, int64[2] wrapped)
            <int64 one = {1}, int32 start = {0}, int32 step = {1}, int64 three = {3},
             double by = {3}, float low = {0.5}>
        {
            shape = Shape(x)
            narrow = Cast <to = 6> (shape)
            last = Gather(narrow, one)
            wide = Cast <to = 11> (shape)
            third = Div(wide, by)
            same = Equal(shape, three)
            top = ReduceMax <keepdims = 0> (x)
            picked = Where(same, top, low)
            rows = Gather(narrow, start)
            counted = Range(start, rows, step)
            small = Cast <to = 10> (shape)
            bytes = Cast <to = 3> (shape)
            wrapped = Cast <to = 7> (bytes)
        }""")
    program = tc.compile(tc.from_onnx(model))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for x in (rng.normal(size=(rows, 3)).astype("f4") for rows in (3, 200)):
        for got, want in zip(program(x), session.run(None, {"x": x}), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-15, strict=True)


def test_a_computed_size_is_not_assumed_to_differ_from_minus_one():
    model = parsed("""g (float[n] x) => (y) <int64 two = {2}, int64 wildcard = {-1}> {
        shape = Shape(x) left = Sub(two, shape) y = Equal(left, wildcard)
    }""")
    program = tc.compile(tc.from_onnx(model))
    assert program(np.zeros(1)).tolist() == [False]
    with pytest.raises(tc.InputError, match="must not be negative"):
        program(np.zeros(3))


def test_squeeze_never_keeps_an_axis_that_onnx_drops(rng):
    program = tc.compile(tc.from_onnx(parsed("g (float[n, 4, 1] x) => (y) { y = Squeeze(x) }")))
    assert_close(program(x := rng.normal(size=(2, 4, 1))), x[..., 0])
    with pytest.raises(tc.InputError, match="squeeze would drop axis 0"):
        program(x[:1])
    with pytest.raises(tc.GraphError, match="must be 1 long"):
        tc.from_onnx(parsed("g (float[2] x) => (y) <int64[1] a = {0}> { y = Squeeze(x, a) }"))
