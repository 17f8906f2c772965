"""The ops that are loop programs: sorts, running sums, scatters, masks and NMS."""

import pickle
import threading
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from onnx import helper

import tinyconv as tc
from tests.frontends.onnx.test_onnx_dtypes import typed_model
from tests.helpers import assert_close, graph_of, slow_except
from tests.program.test_lookups import assert_like_torch
from tests.runtime.cpu.test_export import run_exported
from tests.runtime.cpu.test_interrupts import press_ctrl_c  # noqa: F401 (a fixture)
from tinyconv.frontends.builder.suppression import survivors
from tinyconv.ir.arrays import to_tensor

CUDA = {"target": "cuda", "emulate": True}
TARGETS = {"cpu": {"threads": 2}, "checked": {"checked": True}, "cuda": CUDA | {"checked": True}}
on_each_target = pytest.mark.parametrize("target", slow_except(TARGETS, "checked"))


def graph_for(function, arrays, shapes=None):
    graph = tc.Graph()
    shapes = shapes or [x.shape for x in arrays]
    pairs = enumerate(zip(shapes, arrays, strict=True))
    for result in function(*(graph.input(f"x{n}", shape, x.dtype) for n, (shape, x) in pairs)):
        graph.output(result)
    return graph


def check(function, reference, *calls, shapes=None, target="checked"):
    """Holds a function to torch's exactly, compiled and as NumPy evaluates it, on several calls."""
    program = tc.compile(graph_for(function, calls[0], shapes), **TARGETS[target])
    for arrays in calls:
        wanted = reference(*map(to_tensor, arrays))
        results = [program.run_flat(*arrays)]
        if target == "checked":
            evaluated = program.run_stage(program.stages[0], *arrays)
            results.append(evaluated if len(wanted) > 1 else [evaluated])
        for got in results:
            for number, (result, want) in enumerate(zip(got, wanted, strict=True)):
                np.testing.assert_array_equal(result, want, f"result {number}", strict=True)
    return program


def awkward(rng, *shape, dtype="float32"):
    """Numbers with ties, both zeros, both infinities and NaNs of both signs."""
    x = np.round(rng.normal(size=shape) * 20) / 4
    specials = rng.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0], shape)
    return np.where(rng.random(shape) < 0.05, specials, x).astype(dtype)


def first(x, k, dim=-1, descending=True):
    return [part.narrow(dim, 0, k) for part in x.sort(dim=dim, descending=descending, stable=True)]


@on_each_target
def test_sorts_are_stable_at_every_length(target, rng):
    rows = [awkward(rng, 3, size) for size in (0, 1, 2, 16, 47, 49, 128, 129, 700, 5000)]
    rows += [np.sort(rows[-1]), np.sort(rows[-1])[:, ::-1].copy(), np.zeros((2, 900), "float32")]
    rows += [np.full((1, 333), -np.inf, "float32"), np.full((1, 333), np.nan, "float32")]
    counts = [[0, min(3, x.shape[1]), x.shape[1] // 7, x.shape[1]] for x in rows]
    check(
        lambda x, k: (*tc.topk(x, k), *tc.sort(x)),
        lambda x, k: (*first(x, int(k)), *x.sort(stable=True)),
        *([x, np.array(k)] for x, some in zip(rows, counts, strict=True) for k in set(some)),
        shapes=[("n", "t"), ()],
        target=target,
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float64", "float16", "int64", "int32", "int8", "uint8", "bool"])
def test_sorts_take_any_dtype_and_axis(dtype, target, rng):
    shape = (5, 130, 3)
    if "float" in dtype:
        x = awkward(rng, *shape, dtype=dtype)
    else:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        x = rng.integers(low, high, shape, endpoint=True).astype(dtype)
        x.flat[::7], x.flat[::11] = low, high
    check(
        lambda x: (*tc.sort(x, 1), *tc.topk(x, 9, 1, False), *tc.topk(x, 2, 0), tc.argsort(x, 2)),
        lambda x: (
            *first(x, 130, 1, False),
            *first(x, 9, 1, False),
            *first(x, 2, 0),
            x.argsort(stable=True),
        ),
        [x],
        target=target,
    )


@on_each_target
def test_running_sums_and_searches(target, rng):
    def ours(x, values):
        before = tc.cumsum(x, 0, exclusive=True, reverse=True)
        ordered = tc.sort(x)[0]
        places = tc.searchsorted(ordered, values), tc.bucketize(x, [-1, 0, 0, 2.5], right=True)
        return tc.cumsum(x, 1), tc.cumsum(x > 0, 0), before, *places

    def theirs(x, values):
        places = torch.searchsorted(x.sort()[0], values)
        buckets = torch.bucketize(x, torch.tensor([-1, 0, 0, 2.5]), right=True)
        return x.cumsum(1), (x > 0).cumsum(0), x.flip(0).cumsum(0).flip(0) - x, places, buckets

    sizes = [(3, 21), (1, 1), (0, 4), (2, 0)]
    calls = [[rng.integers(-9, 9, s).astype("f") for s in ((n, t), (n, 4))] for n, t in sizes]
    check(ours, theirs, *calls, shapes=[("n", "t"), ("n", 4)], target=target)


def scatters(m, x, index, src):
    """Calls each scatter of `m`, which is `tc` or torch."""
    yield m.scatter(x, 1, index, src)
    yield m.scatter_add(x, 0, index % 3, src)
    for reduce, include_self in ("prod", True), ("amax", False), ("amin", True), ("mean", False):
        yield m.scatter_reduce(x, 1, index, src, reduce, include_self=include_self)
    yield m.index_add(x, 1, index[0, :, 0], m.cat([src, src], 0)[:3, :6])


@on_each_target
@pytest.mark.parametrize("dtype", slow_except(["float32", "int32"], "float32"))
def test_scatters(dtype, target, rng):
    x, src = (rng.integers(-3, 4, shape).astype(dtype) for shape in [(3, 4, 11), (2, 7, 11)])
    index = rng.integers(0, 4, (2, 6, 9))

    def narrow(m):  # An axis that is not scattered along must fit in x.
        return lambda x, index, src: [*scatters(m, m.cat([x, x], 1), index, src)]

    program = check(narrow(tc), narrow(torch), [x, index, src], target=target)
    index[1, 2, 3] = 8
    with pytest.raises(tc.InputError, match="an index is out of range"):
        program(x, index, src)


@pytest.mark.slow
def test_the_gradients_of_scatters(rng):
    x, src = (rng.integers(-2, 3, shape).astype("d") for shape in [(3, 8, 11), (2, 6, 11)])
    x += 0.5 * (x != 0)  # With a tie, torch counts even an element that takes no part.
    x[x == 0] = 7
    index = rng.integers(0, 4, src.shape)

    def results(m, x, src, index):
        return *scatters(m, x, index, src), m.cumsum(m.gather(x, 1, index), 1)

    tensors = [torch.tensor(array, requires_grad=True) for array in (x, src)]
    wanted = results(torch, *tensors, torch.tensor(index))
    cotangents = [rng.normal(size=y.shape) for y in wanted]
    gradients = torch.autograd.grad(wanted, tensors, list(map(torch.tensor, cotangents)))
    graph = tc.grad(graph_for(lambda *all: results(tc, *all), [x, src, index]))
    for options in TARGETS.values():
        got = tc.compile(graph, **options).run_flat(x, src, index, *cotangents)
        for result, gradient in zip(got, gradients, strict=True):
            assert_close(result, gradient)


def test_the_gradient_of_a_large_lookup_is_a_scatter():
    graph = tc.Graph()
    table, index = graph.input("table", (10**6, 64)), graph.input("index", (10**5,), "int64")
    graph.output(table[index])
    assert "scatter(" in str(tc.grad(graph))


@on_each_target
def test_a_broadcast_index_moves_whole_rows(target, rng):
    def ours(x, index, src):
        rows = tc.expand(tc.reshape(index, (index.shape[0], 1, 1, 1)), src.shape)
        return [tc.scatter(x, 0, rows, tc.relu(src))]

    def theirs(x, index, src):
        return [x.scatter(0, index.reshape(-1, 1, 1, 1).expand(src.shape), src.relu())]

    calls = [
        [awkward(rng, n, 19, 3, 3), rng.integers(0, n or 1, m), rng.random((m, 19, 3, 3), "f")]
        for n, m in [(5, 7), (2, 0), (0, 0)]
    ]
    shapes = [("n", 19, 3, 3), ("m",), ("m", 19, 3, 3)]
    program = check(ours, theirs, *calls, shapes=shapes, target=target)
    assert "i64[m, 19" not in str(program.ir("lower_to_loops"))
    with pytest.raises(tc.InputError, match="an index is out of range"):
        program(calls[2][0], *calls[0][1:])


def test_indices_of_dynamic_sizes_must_broadcast(rng):
    def both(x, i, j):
        return x[i, j], (tc.assign if isinstance(x, tc.Value) else assigned)(x, (i, j), 9.0)

    x, i = rng.normal(size=(4, 5)).astype("f"), rng.integers(-4, 4, 6)
    calls = [[x, i, i[::-1].copy()], [x, i, i[:1]], [x, i[:1], i[:0]]]
    program = check(both, both, *calls, shapes=[(4, 5), ("n",), ("m",)])
    with pytest.raises(tc.InputError, match="broadcast"):
        program(x, i, i[:2])


def assigned(x, key, src):
    x = x.clone()
    x[key] = src
    return x


@on_each_target
def test_masks(target, rng):
    def results(x, y, assign, nonzero, masked_select):
        mask = x > 1
        rows = x[mask] + y[mask]  # Both have the same size.
        changed = assign(x, mask, rows), assign(y, (slice(1, None), mask[0]), 2.0)
        return rows, nonzero(mask), y[:, mask[0]], masked_select(y[0], mask), *changed

    calls = [[rng.normal(size=(3, t)).astype("f") for _ in "xy"] for t in (70, 1, 0, 33)]
    calls += [[calls[0][0] + shift, calls[0][1]] for shift in (-9, 9)]
    check(
        lambda x, y: results(x, y, tc.assign, tc.nonzero, tc.masked_select),
        lambda x, y: results(x, y, assigned, torch.nonzero, torch.masked_select),
        *calls,
        shapes=[(3, "t")] * 2,
        target=target,
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_distinct_elements_and_counts(target, rng):
    def results(m, x):
        flat, options = m.flatten(x), {"return_inverse": True, "return_counts": True}
        yield from (*m.unique(x, **options), *m.unique(x // 3, dim=0, **options))
        yield from (m.bincount(flat), m.bincount(flat, flat * 0.5, 9))
        yield from (m.repeat_interleave(x * 0.5, x[:, 0], 0), m.repeat_interleave(x, 2))

    calls = [[rng.integers(0, 6, (n, 3))] for n in (40, 1)]
    ours, theirs = (lambda x, m=m: list(results(m, x)) for m in (tc, torch))
    program = check(ours, theirs, *calls, shapes=[("n", 3)], target=target)
    empty = program(np.zeros((0, 3), "int64"))
    assert [x.size for x in empty] == [0] * 7 + [9, 0, 0]
    with pytest.raises(tc.InputError):
        program(calls[0][0] - 1)


def random_boxes(rng, count, dtype="float32"):
    """Boxes on a grid, so that overlaps tie with the threshold. Some are empty, flipped or NaN."""
    corners = rng.integers(0, 12, (count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-1, 7, (count, 2))], 1) * 0.7
    boxes[rng.random((count, 4)) < 0.005] = np.nan
    return boxes.astype(dtype)


@on_each_target
@pytest.mark.parametrize("dtype", slow_except(["float32", "float64"], "float32"))
def test_nms_is_torchvisions(dtype, target, rng):
    def ours(boxes, scores, classes):
        some = (tc.nms(boxes, scores, 1 / 3), tc.nms(boxes, scores, 0.5, limit=40))
        return *some, tc.batched_nms(boxes, scores, classes, 0.2)

    def theirs(boxes, scores, classes):
        nms, order = torchvision.ops.nms, scores.argsort(descending=True, stable=True)
        groups = (order[classes[order] == number] for number in range(3))
        kept = torch.cat([group[nms(boxes[group], scores[group], 0.2)] for group in groups])
        return (
            nms(boxes, scores, 1 / 3),
            nms(boxes, scores, 0.5)[:40],
            order[torch.isin(order, kept)],
        )

    calls = [
        [random_boxes(rng, n, dtype), awkward(rng, n, dtype=dtype), rng.integers(0, 3, n)]
        for n in (400, 0, 1, 33)
    ]
    check(ours, theirs, *calls, shapes=[("n", 4), ("n",), ("n",)], target=target)


@pytest.mark.parametrize("target", slow_except(["cpu", "cuda"], "cpu"))
def test_routines_print_parse_pickle_and_compare(target, rng, tmp_path):
    def function(boxes, scores):
        best = tc.topk(scores, 60)[1]
        sums = tc.cumsum(tc.scatter_add(scores, 0, best // 2, scores), 0)
        kept = survivors(boxes[None], best[None, None], 50, 0.3, 20)
        return sums, kept, tc.bucketize(scores, [0.1, 0.5])

    graph = graph_of(function, (200, 4), (200,))
    assert str(tc.parse(str(graph), constants=graph)) == str(graph)
    assert str(pickle.loads(pickle.dumps(graph))) == str(graph)
    program = tc.compile(graph, **TARGETS[target])
    assert tc.compare(program, random_boxes(rng, 200), rng.random(200, "f")).ok
    if target == "cuda":  # There its calls have workspaces among their results.
        program.report(tmp_path / "report.html")
    for stage in ("lower_to_loops", program.stages[-1]):
        text = str(program.ir(stage))
        assert str(tc.parse(text, constants=program)) == text


def test_what_is_refused():
    index = np.array([[0, 5]])
    for function, message in [
        (lambda x: tc.scatter(x, 1, index, 1.0), "out of bounds"),
        (lambda x: tc.scatter(x, 1, x, 1.0), "must be integers"),
        (lambda x: tc.scatter(x, 1, index % 2, x[:, :1]), "too small for the indices"),
        (lambda x: tc.scatter_reduce(x, 1, index % 2, x, "max"), "reduce"),
        (lambda x: x[x[0] > 0], r"a mask has the shape \(3,\), but its axes have \(2,\)"),
        (lambda x: tc.nms(x, x[:, 0], 0.5), r"it must be \(1, 2, 4\)"),
        (lambda x: tc.nms(x, x[0], 0.5), "each box needs one score"),
    ]:
        with pytest.raises(tc.GraphError, match=message):
            graph_of(function, (2, 3))


def test_stored_sorts_and_running_sums_are_rebuilt():
    """The sample holds the ops `Rank`, `Unrank` and `Recurrence("sum")`, and torch's results."""
    stored = (Path(__file__).parent.parent / "cases" / "sorts8.pickle").read_bytes()
    for graph, arrays, wanted in pickle.loads(stored):
        for got, want in zip(tc.compile(graph).run_flat(*arrays), wanted, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def from_aten(x, i, boxes):
    """Calls the ATen ops whose results have a size that their operands' sizes decide."""
    rows, wide = i[:, 0], x.flip(0)[:4]
    return (
        *(x.argsort(dim=0, stable=True), *x[0, 0].sort(), x.cumsum(1, dtype=torch.float64)),
        *(x.scatter(0, i, 2.5), x.scatter(0, i, wide), x.scatter_add(0, i, x)),
        *(x.scatter_reduce(0, i, x, "mean"), torch.zeros(5, 6).scatter_add(0, i, x)),
        *(x.index_copy(0, torch.tensor([3, 0, 1, 4]), wide), x.index_add(0, rows, wide, alpha=2)),
        *(x.index_fill(1, -rows - 1, 7), x.index_reduce(0, rows, wide, "amax", include_self=False)),
        x.index_put((rows, i[:, 1]), wide[:, 0], accumulate=True),
        x.index_put((torch.tensor([1, 1]),), x[:2], accumulate=True),
        assigned(x, (slice(1, 4), rows), 0.5),
        *(x.masked_scatter(x > 0, x.flip(1)), torch.nonzero_static(x > 1, size=9)),
        *(torch.bucketize(x, torch.tensor([-1.0, 0.0, 1.0])), x.repeat_interleave(2, 1)),
        torch.searchsorted(x, x.flip(0), side="right", sorter=x.argsort(), out_int32=True),
    )


def sized_by_data(x, i, boxes):
    flat = i.flatten()
    return (
        *(x[x > 0], x[:, x[0] > 0], x.masked_select(x[0] > 0), (x > 0).nonzero()),
        *(*torch.where(x > 0), flat.bincount(), flat.bincount(x[:4].flatten(), 9)),
        *i.unique(return_inverse=True, return_counts=True),
        *(i // 3).unique(dim=1, return_counts=True),
        *flat.unique_consecutive(return_inverse=True, return_counts=True),
        *(x[:4].repeat_interleave(i[:, 0], 0), torchvision.ops.nms(boxes, x.flatten(), 0.2)),
    )


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("function", slow_except([from_aten, sized_by_data]))
def test_from_torch(function, rng):
    def draw():
        boxes = torch.tensor(random_boxes(rng, 30))
        return torch.randn(5, 6), torch.randint(5, (4, 6)), boxes

    assert_like_torch(function, *draw(), others=[draw()])


@pytest.mark.parametrize("form", slow_except(["values", "constants", "centers", "bare"], "values"))
def test_onnxs_nms_is_onnx_runtimes(form, rng):
    def settings(limit, overlap, score):
        given = {"limit": np.array([limit]), "iou": np.array([overlap], "f")}
        return given if form == "bare" else given | {"score": np.array([score], "f")}

    def draw(batch, count, *how):
        boxes = np.nan_to_num(random_boxes(rng, batch * count)).reshape(batch, count, 4)
        scores = rng.integers(0, 30, (batch, 3, count)).astype("f") / 32
        return {"boxes": boxes, "scores": scores} | ({} if form == "constants" else settings(*how))

    feeds = [draw(2, 300, 99, 0.5, 0.25), draw(1, 40, 3, 0, 0), draw(1, 9, 0, 0.5, 0)]
    feeds += [draw(3, 70, 2**62, 0.3, 2), draw(1, 0, 5, 0.5, 0), draw(1, 50, -1, 0.5, 0)]
    names = ["boxes", "scores", *settings(0, 0, 0)]
    node = helper.make_node(
        "NonMaxSuppression", names, ["y"], center_point_box=int(form == "centers")
    )
    model = typed_model(
        [node], feeds[0], settings(20, 0.25, 0.5) if form == "constants" else {}, ["y"]
    )
    for port, sizes in zip(model.graph.input, ["bn", "bcn"], strict=False):
        for dim, name in zip(port.type.tensor_type.shape.dim, sizes, strict=False):
            dim.dim_param = name
    program = tc.compile(tc.from_onnx(model), checked=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for feed in feeds:
        np.testing.assert_array_equal(program(**feed), session.run(None, feed)[0], strict=True)


@pytest.mark.slow
def test_the_c_export(tmp_path, rng):
    def function(x):
        best, where = tc.topk(x, 30)
        return tc.cumsum(tc.scatter_add(x, 1, where // 2, best), 1)

    x = rng.normal(size=(4, 500)).astype("f")
    program = tc.compile(graph_of(function, x.shape))
    np.testing.assert_array_equal(run_exported(program, tmp_path, [x])[0], program(x))


WALK = """
def walk(links: i64[5], y: i64[]):
    at = size(limits=(4,))
    y[] = i64(0)
    while lt(y[], i64(4)):
        at = {}(y[])
        y[] = links[at]

def main():
    %links: i64[5] = argument[0]
    %y: i64[] = argument[1]
    %y = walk(%links)
"""


def test_a_written_while_loop_is_checked_and_stops_on_ctrl_c(press_ctrl_c, monkeypatch):  # noqa: F811
    monkeypatch.undo()  # No call is to count as long but for its loop.
    program = tc.compile(tc.parse(WALK.format("checked_read")))
    assert program(np.array([2, 9, 1, 0, 0])) == 9
    with pytest.raises(tc.InputError, match="out of range"):
        program(np.array([-1, 0, 0, 0, 0]))
    with pytest.raises(tc.CompilerError, match="outside a buffer"):
        tc.compile(tc.parse(WALK.format("read")))(np.array([-1, 0, 0, 0, 0]))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, press_ctrl_c).start()
        program(np.array([1, 0, 0, 0, 0]))
    assert program(np.full(5, 4)) == 4
