"""ONNX's If, Loop and Scan, its sequences, and shapes from the data, against ONNX Runtime."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import tinyconv as tc
from tests.helpers import assert_close
from tinyconv.ir.interpreter import values_with_numpy
from tinyconv.ir.regions import Cond, Measure, Scan, WhileLoop

rng = np.random.default_rng(0)
CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 three = {3}, int64 last = {-1},
    int64[1] first = {0}, int64[1] second = {1}, int64[1] any = {-1}, bool yes = {1},
    float nought = {0}, float half = {0.5}, float[0] nothing = {}"""
HUGE = np.iinfo("int64")


def normal(*shape):
    return rng.normal(size=shape).astype("float32")


def parsed(inputs, outputs, nodes, constants="", opset=21):
    """Makes a model, whose nodes may read `CONSTANTS` and are named after their first outputs."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    stored = f"{CONSTANTS}{', ' if constants else ''}{constants}>"
    return onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {stored} {{ {nodes} }}")


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def check(model, *calls, **options):
    """Compares each call's results with ONNX Runtime's, and returns the program."""
    program, session = tc.compile(tc.from_onnx(model, **options), checked=True), session_of(model)
    for arrays in calls:
        arrays = list(map(np.asarray, arrays))
        feed = {port.name: x for port, x in zip(program.inputs, arrays, strict=True)}
        got = program(*arrays)
        results = zip(got if type(got) is tuple else [got], session.run(None, feed), strict=True)
        for port, (result, want) in zip(program.outputs, results, strict=True):
            assert result.dtype == want.dtype, port.name
            # With no steps, ONNX Runtime cannot tell the shape of a row.
            if result.size or want.size:
                assert result.shape == want.shape, port.name
                assert_close(result, want)
    return program


def ops_of(model, kind):
    return [node.op for node in tc.from_onnx(model).network.all_nodes() if type(node.op) is kind]


def test_only_the_branch_that_is_taken_runs():
    model = parsed(
        "bool[1] c, float[n] x, int64[2] i",
        "y, k",
        """y, k = If(c) <
            then_branch = t () => (a, j) { a = Gather(x, i) j = Constant <value_int = 5> () },
            else_branch = e () => (b, j) { b = Neg(x) j = Size(x) }>""",
    )
    program = check(model, ([True], normal(4), [3, 0]), ([False], normal(3), [7, 7]))
    with pytest.raises(tc.InputError, match="'a'"):
        program(np.array([True]), normal(3), np.array([7, 7]))
    assert tc.from_onnx(model).kinds["b"] == "Neg"


def test_a_test_of_sizes_guards_a_branch_and_keeps_sizes_symbolic():
    model = parsed(
        "float[n, 3] x",
        "y, z",
        """size = Size(x)
        is_empty = Equal(size, zero)
        y, shape = If(is_empty) <
            then_branch = t () => (a, s) { a = Identity(nothing) s = Identity(second) },
            else_branch = e () => (b, s) {
                b = ReduceMax <keepdims = 0> (x, first)
                s = Shape <end = 1> (x)
            }>
        z = Expand(half, shape)""",
    )
    check(model, [normal(0, 3)], [normal(4, 3)])
    assert not ops_of(model, Measure)


def test_a_test_of_sizes_that_picks_a_rank_becomes_a_guard():
    model = parsed(
        "float[3, n] x",
        "y",
        """columns = Shape <start = 1> (x)
        is_one = Equal(columns, second)
        y = If(is_one) <then_branch = t () => (a) { a = Squeeze(x, second) },
                        else_branch = e () => (b) { b = Identity(x) }>""",
    )
    with pytest.raises(tc.InputError, match=r"If 'y': it gives another rank.*shapes="):
        check(model, [normal(3, 4)])(normal(3, 1))
    check(model, [normal(3, 1)], shapes={"x": (3, 1)})
    assert not ops_of(model, Cond)


@pytest.mark.parametrize("clue", ["a later node", "the declared output"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_guess_of_a_rank_yields_to_what_follows(clue, is_nested):
    nodes = f"""columns = Shape <start = 1> (x)
        is_one = Equal(columns, second)
        v = If(is_one) <then_branch = t () => (a) {{ a = Squeeze(x, second) }},
                        else_branch = e () => (b) {{ b = Identity(x) }}>
        w = {"Concat <axis = 0> (v, pair)" if clue == "a later node" else "Neg(v)"}"""
    if is_nested:
        nodes = f"""w = If(yes) <then_branch = t () => (z) {{ {nodes.replace("w =", "z =")} }},
                                 else_branch = e () => (z) {{ z = Identity(pair) }}>"""
    output = "w" if clue == "a later node" else "float[?] w"
    check(parsed("float[3, n] x", output, nodes, "float[2] pair = {1, 2}"), [normal(3, 1)])


def test_a_count_that_picks_a_rank_is_checked_even_if_nothing_else_uses_it():
    model = parsed(
        "float[3] x",
        "y",
        """found = NonZero(x) count = Size(found) is_one = Equal(count, one)
        y = If(is_one) <then_branch = t () => (a) { a = Identity(half) },
                        else_branch = e () => (b) { b = Neg(x) }>""",
    )
    with pytest.raises(tc.InputError, match="another rank"):
        check(model, [normal(3)])(np.float32([0, 2, 0]))


@pytest.mark.parametrize("invalid", ["then", "else"])
def test_a_branch_that_is_invalid_fails_only_when_it_is_taken(invalid):
    valid = "else" if invalid == "then" else "then"
    model = parsed(
        "bool c, float[n] x",
        "y",
        f"""y = If(c) <{invalid}_branch = t () => (a) {{ a = Add(x, pair) }},
                       {valid}_branch = e () => (b) {{ b = Neg(x) }}>""",
        "float[2] pair = {1, 2}",
    )
    program = check(model, (valid == "then", normal(3)), shapes={"x": (3,)})
    with pytest.raises(tc.InputError, match="If 'y': Add 'a'"):
        program(np.array(invalid == "then"), normal(3))


@pytest.mark.parametrize("count", ["m", '""'])
@pytest.mark.parametrize("condition", ["c", '""'])
def test_a_loop_ends_by_its_count_or_its_condition(count, condition):
    model = parsed(
        "int64 m, bool c, float[n] x",
        "y, numbers, sums",
        f"""y, numbers, sums = Loop({count}, {condition}, x) <
            body = b (int64 i, bool go, v) => (more, w, j, total) {{
                doubled = Add(v, v)
                w = Concat <axis = 0> (doubled, v)
                total = ReduceSum <keepdims = 0> (v)
                more = Less(i, three)
                j = Identity(i)
            }}>""",
    )
    check(model, *((m, c, normal(2)) for m in (-1, 0, 2, 9) for c in (False, True)))
    assert ops_of(model, WhileLoop)


def test_a_counted_loop_is_a_scan_and_what_only_grows_is_a_stack():
    model = parsed(
        "int64 m, bool c, float[n, 3] x, float[2, 1] start",
        "rows, columns, ragged, same, read",
        """rows, columns, ragged, same, read = Loop(m, c, no_rows, start, nothing, x, no_rows) <
            body = b (int64 i, bool go, a, b, r, s, t) => (more, a2, b2, r2, s2, t2) {
                more = Identity(go)
                row = Gather(s, i)
                wide = Unsqueeze(row, first)
                a2 = Concat <axis = 0> (a, wide)
                scaled = Mul(start, wide)
                b2 = Concat <axis = -1> (b, scaled)
                end = Unsqueeze(i, first)
                head = Slice(row, first, end)
                r2 = Concat <axis = 0> (r, head)
                s2 = Identity(s)
                total = ReduceSum <keepdims = 0> (t)
                shifted = Add(wide, total)
                t2 = Concat <axis = 0> (t, shifted)
            }>""",
        "float[0, 3] no_rows = {}",
    )
    x, start = normal(5, 3), normal(2, 1)
    check(
        model, (5, True, x, start), (1, True, x, start), (0, True, x, start), (5, False, x, start)
    )
    (scan,) = ops_of(model, Scan)
    assert (scan.states, len(scan.rows)) == (3, 2)  # The states are i, r and t.
    assert {"row", "head", "t2"} <= tc.from_onnx(model).kinds.keys()
    want = session_of(model).run(
        None, {"m": np.array(5), "c": np.array(True), "x": x, "start": start}
    )
    model.graph.node[0].input[2] = model.graph.node[0].input[6] = "nothing"  # It has another rank.
    got = tc.from_onnx(model).network.fitted([(), (), x.shape, start.shape])
    values = values_with_numpy(got, {"m": np.array(5), "c": np.array(True), "x": x, "start": start})
    for output, y in zip(got.outputs, want, strict=True):
        assert_close(values[output.value], y)


def test_sequences_serve_a_loop():
    model = parsed(
        "float[n, 3] x, int64 k",
        "stack, joined, count, item, ragged, piece, latest",
        """steps = Shape <end = 1> (x)
        m = Squeeze(steps)
        empty = SequenceEmpty()
        lone = Gather(x, zero)
        begun = SequenceConstruct(lone)
        rows = SplitToSequence <keepdims = 0> (x)
        even, uneven, chain = Loop(m, yes, empty, empty, begun) <
            body = b (int64 i, bool go, a, b, c) => (more, a2, b2, c2) {
                more = Identity(yes)
                row = SequenceAt(rows, i)
                a2 = SequenceInsert(a, row)
                end = Unsqueeze(i, first)
                head = Slice(row, first, end)
                b2 = SequenceInsert(b, head)
                before = SequenceAt(c, last)
                after = Add(before, row)
                c2 = SequenceInsert(c, after, zero)
            }>
        stack = ConcatFromSequence <axis = -1, new_axis = 1> (even)
        shorter = SequenceErase(even, k)
        negated = SequenceMap(shorter, lone) <body = f (float[3] u, float[3] v) => (float[3] w) {
            w = Sub(v, u)
        }>
        joined = ConcatFromSequence <axis = 0> (negated)
        count = SequenceLength(chain)
        item = SequenceAt(even, k)
        ragged = ConcatFromSequence <axis = 0> (uneven)
        piece = SequenceAt(uneven, k)
        latest = ConcatFromSequence <axis = 0> (chain)""",
    )
    program = check(model, (normal(5, 3), 2), (normal(3, 3), -1), (normal(2, 3), -2))
    for k in (2, -3):
        with pytest.raises(tc.InputError):
            program(normal(2, 3), np.array(k))


@pytest.mark.parametrize("item", ["row", pytest.param("head", marks=pytest.mark.slow)])
def test_a_list_grows_in_a_branch_and_in_an_inner_loop(item):
    model = parsed(
        "float[n, 3] x",
        "picked, repeated, count",
        f"""steps = Shape <end = 1> (x)
        m = Squeeze(steps)
        empty = SequenceEmpty()
        begun = SequenceConstruct(pair)
        some, many = Loop(m, yes, empty, {"empty" if item == "row" else "begun"}) <
            body = b (int64 i, bool go, a, b) => (more, a2, b2) {{
                more = Identity(go)
                row = Gather(x, i)
                end = Unsqueeze(i, first)
                head = Slice(row, first, end)
                lead = Gather(row, zero)
                is_kept = Greater(lead, nought)
                a2 = If(is_kept) <else_branch = e () => (same) {{ same = Identity(a) }},
                    then_branch = t () => (longer) {{ longer = SequenceInsert(a, {item}) }}>
                b2 = Loop(i, yes, b) <body = c (int64 j, bool on, c) => (still, c2) {{
                    still = Identity(on)
                    c2 = SequenceInsert(c, {item})
                }}>
            }}>
        picked = ConcatFromSequence <axis = 0> (some)
        repeated = ConcatFromSequence <axis = 0> (many)
        count = SequenceLength(some)""",
        "float[2] pair = {1, 2}",
    )
    signs = np.float32([[1], [-1], [1], [1], [-1]])
    check(model, [np.abs(normal(5, 3)) * signs], [np.abs(normal(2, 3))])


@pytest.mark.slow
def test_imported_control_flow_works_with_the_tools():
    model = parsed(
        "int64 m, float[1, 2, 6] x",
        "y, rows",
        """y, rows = Loop(m, yes, x) <body = b (int64 i, bool go, v) => (more, w, top)
            <float[2, 2, 1] weight = {0.5, -0.25, 1, 0.75}> {
            u = Conv(v, weight)
            top = ReduceMax <keepdims = 0> (u)
            more = Greater(top, nought)
            is_large = Greater(top, half)
            w = If(is_large) <then_branch = t () => (a) { a = Slice(u, second, end, any) },
                              else_branch = e () => (b) { b = Identity(u) }>
        }>""",
        "int64[1] end = {99}",
    )
    arrays = np.array(4), normal(1, 2, 6)
    program = check(model, arrays)
    assert tc.compare(program, *arrays).ok
    assert "u" in {layer for kernel in program.profile(*arrays).kernels for layer in kernel.layers}
    assert repr(tc.parse(repr(program.graph))) == repr(program.graph)


def test_a_list_of_fixed_length_may_hold_any_shapes():
    model = parsed(
        "float[7] x",
        "y, total, has, column, stored",
        """wide = Unsqueeze(x, first)
        columns = SplitToSequence <axis = 1, keepdims = 0> (wide, one)
        column = SequenceAt(columns, three)
        constants = SplitToSequence <keepdims = 0> (second, one)
        stored = SequenceAt(constants, last)
        parts = SplitToSequence(x, three)
        more = SequenceInsert(parts, x, one)
        fewer = SequenceErase(more, zero)
        maybe = Optional(fewer)
        has = OptionalHasElement(maybe)
        items = OptionalGetElement(maybe)
        y = ConcatFromSequence <axis = 0> (items)
        m = SequenceLength(items)
        total = Loop(m, yes, nought) <body = b (int64 i, bool go, sum) => (goes, next) {
            goes = Identity(go)
            item = SequenceAt(items, i)
            top = ReduceMax <keepdims = 0> (item)
            next = Add(sum, top)
        }>""",
    )
    check(model, [normal(7)])


BODY = """body = b (float[2] s, float[2] a, float[2] b) => (float[2] t, float[2] u, float[2] v) {
    h = Mul(s, half) t = Add(h, a) u = Mul(t, b) v = Neg(t)
}"""


@pytest.mark.parametrize("directions", ["0, 1", "1, 1"])
def test_a_scan_takes_axes_and_directions(directions):
    model = parsed(
        "float[2] s0, float[t, 2] x, float[2, t] z",
        "s1, y, w",
        f"""s1, y, w = Scan(s0, x, z) <num_scan_inputs = 2, scan_input_axes = [0, -1],
            scan_input_directions = [{directions}], scan_output_axes = [1, 0],
            scan_output_directions = [0, 1], {BODY}>""",
    )
    check(model, *((normal(2), normal(t, 2), normal(2, t)) for t in (1, 5)))


def test_the_first_scan_has_a_batch_and_lengths():
    model = parsed(
        "int64[n] lengths, float[n, 2] s0, float[n, 4, 2] x, float[n, 4, 2] z",
        "s1, y, w",
        f"s1, y, w = Scan(lengths, s0, x, z) <num_scan_inputs = 2, directions = [1, 0], {BODY}>",
        opset=8,
    )
    arrays = normal(3, 2), normal(3, 4, 2), normal(3, 4, 2)
    with pytest.raises(tc.InputError, match="length is over 4"):
        check(model, ([4, 1, 3], *arrays))(np.array([1, 5, 1]), *arrays)


def test_a_slice_takes_its_bounds_and_its_step_from_the_data():
    model = parsed(
        "float[n] x, int64[1] a, int64[1] b, int64[1] step",
        "y, backward",
        "y = Slice(x, a, b, first, step) backward = Slice(x, a, b, first, any)",
    )
    bounds = [HUGE.min, -9, -2, 0, 3, 6, 99]
    calls = [
        (normal(n), [a], [b], [step])
        for n in (0, 6)
        for a in [*bounds, HUGE.max]
        for b in bounds
        for step in (-2, 1, 4)
    ]
    with pytest.raises(tc.InputError):
        check(model, *calls)(normal(3), np.array([0]), np.array([2]), np.array([0]))


def test_every_shape_may_come_from_the_data():
    model = parsed(
        "float[2, 6] x, int64[3] shape, int64[2] k, int64[4] pads, float[3] real",
        "reshaped, expanded, filled, tiled, padded, mirrored, right, counted, hot",
        """reshaped = Reshape(x, shape)
        column = Reshape(x, tall)
        expanded = Expand(column, k)
        filled = ConstantOfShape <value = int32[1] {7}> (k)
        tiled = Tile(x, k)
        start, end, step = Split <num_outputs = 3> (real)
        padded = Pad(x, pads, step)
        mirrored = Pad <mode = "edge"> (x, pads)
        depth = Gather(k, second)
        rest = Sub(six, depth)
        sections = Concat <axis = 0> (depth, rest)
        left, right = Split <axis = 1> (x, sections)
        a = Squeeze(start) b = Squeeze(end) c = Squeeze(step)
        counted = Range(a, b, c)
        hot = OneHot(pads, depth, pair)""",
        "int64[2] tall = {12, 1}, int64[1] six = {6}, float[2] pair = {2, 5}",
    )
    check(
        model,
        (normal(2, 6), [0, -1, 2], [12, 3], [0, 1, 2, -1], np.float32([1, 2.2, 0.5])),
        (normal(2, 6), [4, 3, 1], [1, 6], [1, -2, 0, 3], np.float32([1, 0, 0.5])),
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_takes_its_sizes_or_scales_from_the_data(mode):
    model = parsed(
        "float[1, 1, 5, 7] x, int64[2] k, float[4] scales",
        "sized, convolved, kept",
        f"""leading = Shape <end = 2> (x)
        sizes = Concat <axis = 0> (leading, k)
        sized = Resize <mode = "{mode}"> (x, "", "", sizes)
        scaled = Resize <mode = "{mode}"> (x, "", scales)
        convolved = Conv(scaled, weight)
        kept = Resize <mode = "{mode}", axes = [2, 3], keep_aspect_ratio_policy = "not_larger"> (
            x, "", "", k)""",
        "float[2, 1, 1, 1] weight = {2, -3}",
    )
    x = normal(1, 1, 5, 7)
    calls = (x, [8, 3], np.float32([1, 1, 1.7, 0.6])), (x, [10, 20], np.float32([1, 1, 2, 3]))
    assert check(model, *calls).outputs[0].shape[:2] == (1, 1)


def test_an_empty_part_still_counts_along_the_axis_of_a_concat():
    model = parsed("float[n, 3] x", "y", "y = Concat <axis = 1> (x, none)", "float[0, 2] none = {}")
    assert tc.from_onnx(model).outputs[0].shape == (0, 5)


def test_a_size_in_floats_rounds_as_the_model_does():
    model = parsed(
        "float[n] x",
        "y",
        """shape = Shape(x) n = Cast <to = 1> (shape)
        scale = Div(target, n) product = Mul(n, scale) whole = Floor(product)
        size = Cast <to = 7> (whole) y = Expand(half, size)""",
        "float target = {800}",
    )
    sizes = np.arange(1, 100, dtype="float32")
    assert (sizes * (800 / sizes) < 800).any()
    check(model, *([normal(int(n))] for n in sizes))


def test_what_no_region_can_hold_is_refused_by_name():
    model = parsed(
        "bool c, int64 m, float[3] x",
        "picked, carried, item, y",
        """picked = If(c) <then_branch = t () => (a) { a = Unsqueeze(x, first) },
                           else_branch = e () => (b) { b = Neg(x) }>
        carried = Loop(m, c, x) <body = b (int64 i, bool go, v) => (more, w) {
            more = Identity(go) w = Unsqueeze(v, first)
        }>
        items = SequenceConstruct(x, nothing)
        item = SequenceAt(items, m)
        axes = Unsqueeze(m, first)
        y = Unsqueeze(x, axes)""",
    )
    with pytest.raises(tc.UnsupportedError) as caught:
        tc.from_onnx(model)
    for reason in [
        "If (node 'picked'): its branches give float32 of rank 2 and float32 of rank 1",
        "Loop (node 'carried'): a step changes 'w' from (3,) to (1, 3)",
        "SequenceAt (node 'item'): a sequence's items have the shapes (3,), (0,)",
        "Unsqueeze (node 'y'): axes is computed at run time",
    ]:
        assert reason in str(caught.value)
