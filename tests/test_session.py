"""`tc.InferenceSession`, held to ONNX Runtime's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import tinyconv as tc
from tests.helpers import assert_close
from tests.program.test_saving import in_a_new_process
from tinyconv import session as session_module
from tinyconv.session import compiling
from tinyconv.session import model as model_module


def model_of(nodes, inputs, outputs, weights=()):
    def declared(shapes):
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()]

    stored = [numpy_helper.from_array(x.astype("f4"), name) for name, x in dict(weights).items()]
    graph = helper.make_graph(nodes, "test", declared(inputs), declared(outputs), stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"labels": "cat\ndog"})
    return model


def two_outputs(seed=0, shape=("n", 300, "w")):
    """Its weights are large enough to be mapped from the cache."""
    weight = np.random.default_rng(seed).normal(size=(shape[1], shape[1], 1))
    nodes = [
        helper.make_node("Conv", ["x", "weight"], ["y"]),
        helper.make_node("Mul", ["y", "gain"], ["z"]),
    ]
    inputs, outputs = {"x": shape, "gain": (1,)}, {"z": shape, "y": shape}
    return model_of(nodes, inputs, outputs, {"weight": weight})


@pytest.fixture
def feed(rng):
    return {"gain": np.float32([1.5]), "x": rng.normal(size=(2, 300, 11)).astype("f4")}


@pytest.fixture(autouse=True)
def own_entries(request, monkeypatch):
    """No test finds the session of another, though they share kernels."""
    real = model_module.key_of
    if "new_process" not in request.node.name:
        monkeypatch.setattr(model_module, "key_of", lambda *x: real(request.node.nodeid, *x))


@pytest.fixture
def imports(monkeypatch):
    """An item for each time that a model was imported."""
    found, real = [], model_module.onnx_importer
    monkeypatch.setattr(model_module, "onnx_importer", lambda: found.append(1) or real())
    return found


def assert_agrees(source, feed, names=None):
    ours = tc.InferenceSession(source)
    wanted = onnxruntime.InferenceSession(source).run(names, feed)
    results = ours.run(names, feed)
    assert type(results) is list
    for got, want in zip(results, wanted, strict=True):
        assert type(got) is np.ndarray and got.dtype == want.dtype
        assert_close(got, want)
    return ours


@pytest.mark.parametrize("shape", [("n", 300, "w"), (2, 300, 11)])
def test_it_answers_as_onnx_runtime_does_and_imports_once(shape, feed, imports, tmp_path):
    content = two_outputs(shape=shape).SerializeToString()
    (path := tmp_path / "model.onnx").write_bytes(content)
    theirs = onnxruntime.InferenceSession(content)
    for source, names in (path, None), (str(path), ["y"]), (content, ["y", "z", "y"]), (path, []):
        ours = assert_agrees(source, feed, names)
        for method in "get_inputs", "get_outputs":
            wanted = [(x.name, x.type, x.shape) for x in getattr(theirs, method)()]
            assert [(x.name, x.type, x.shape) for x in getattr(ours, method)()] == wanted
        for field, value in ours.get_modelmeta()._asdict().items():
            assert value == getattr(theirs.get_modelmeta(), field)
        assert ours.get_providers() == ["CPUExecutionProvider"]
    assert len(imports) == 1


def test_sizes_are_planned_for_the_first_call_and_any_others_run(feed, rng):
    content = two_outputs().SerializeToString()
    session = tc.InferenceSession(content)
    assert session.program is None
    session.run(None, feed)
    assert sorted(session.program.shape_function.typical.values()) == [2, 11]
    later = assert_agrees(content, feed | {"x": rng.normal(size=(1, 300, 40)).astype("f4")})
    assert tc.compare(later.program).ok


def test_a_new_process_imports_neither_onnx_nor_the_compiler(feed, tmp_path):
    onnx.save(two_outputs(seed=1), tmp_path / "model.onnx")
    np.savez(tmp_path / "feed.npz", **feed)
    want = assert_agrees(tmp_path / "model.onnx", feed).run(["z"], feed)
    (tmp_path / "model.onnx").rename(tmp_path / "renamed.onnx")
    script = """
import sys, numpy as np, tinyconv as tc
np.save("z.npy", tc.InferenceSession("renamed.onnx").run(["z"], dict(np.load("feed.npz"))))
print(*sys.modules)
"""
    imported = in_a_new_process(script, tmp_path).split()
    assert np.array_equal(np.load(tmp_path / "z.npy"), want)
    unwanted = ("onnx", "google.protobuf", "torch", "tinyconv.passes", "tinyconv.frontends.onnx")
    assert not [name for name in imported if name.startswith(unwanted)]


@pytest.mark.parametrize("is_external", [False, True])
def test_other_weights_under_the_same_name_are_noticed(is_external, feed, tmp_path):
    for seed in 0, 1, 0:
        (tmp_path / "data").unlink(missing_ok=True)
        path = tmp_path / "model.onnx"
        onnx.save(two_outputs(seed), path, save_as_external_data=is_external, location="data")
        assert_agrees(path, feed)
    if is_external:
        with pytest.raises(tc.GraphError, match="give the model's path"):
            tc.InferenceSession(path.read_bytes())


def test_a_model_that_was_never_run_is_not_imported_again_until_it_is(feed, imports, tmp_path):
    onnx.save(model := two_outputs(), path := tmp_path / "model.onnx")
    tc.InferenceSession(path)
    session = tc.InferenceSession(path)
    assert len(imports) == 1
    path.unlink()
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(["z"], feed)
    assert_close(session.run(["z"], feed)[0], want)


def test_a_damaged_cache_or_none_only_costs_time(feed, tmp_path, monkeypatch):
    content = two_outputs(shape=(2, 300, 11)).SerializeToString()
    monkeypatch.setenv("TINYCONV_CACHE_DIR", str(tmp_path))
    assert_agrees(content, feed)
    for damage in (lambda data: data[:-9], lambda data: data[:-999] + bytes(999)):
        for entry in (tmp_path / "large").iterdir():
            entry.write_bytes(damage(entry.read_bytes()))
        assert_agrees(content, feed)
    monkeypatch.setenv("TINYCONV_CACHE_MB", "0")
    assert_agrees(content, feed)


def test_threads_that_make_the_first_call_together_compile_once(feed, monkeypatch):
    session = tc.InferenceSession(two_outputs().SerializeToString())
    compiled, real, start = [], compiling.compile_for_call, threading.Barrier(3)
    monkeypatch.setattr(compiling, "compile_for_call", lambda *x: compiled.append(1) or real(*x))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: (start.wait(), session.run(None, feed))[1], range(3)))
    assert len(compiled) == 1 and all(np.array_equal(y, results[0]) for y in results)


def test_it_takes_onnx_runtimes_options_and_providers(feed, monkeypatch):
    content = two_outputs(shape=(2, 300, 11)).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CoreMLExecutionProvider"]
    monkeypatch.setattr(session_module, "_has_gpu", lambda: False)
    session = tc.InferenceSession(content, sess_options=options, providers=providers)
    assert session.program.target.threads == 3
    assert session.get_providers() == ["CPUExecutionProvider"]
    monkeypatch.setattr(session_module, "_has_gpu", lambda: True)
    for _ in range(2):
        session = tc.InferenceSession(content, None, ["CUDAExecutionProvider"], [{}])
        assert session.get_providers() == ["CUDAExecutionProvider", "CPUExecutionProvider"]
        assert "cuda" in session.program.stages
    with pytest.raises(tc.UnsupportedError, match="device_id"):
        tc.InferenceSession(content, None, ["CUDAExecutionProvider"], [{"device_id": "1"}])


def test_a_model_that_cannot_run_is_refused_at_once_with_every_obstacle(fewer_onnx_ops):
    nodes = [
        helper.make_node("Det", ["x"], ["det"], "first"),
        helper.make_node("Sinh", ["x"], ["places"], "second"),
        helper.make_node("Cast", ["places"], ["y"], to=TensorProto.FLOAT),
    ]
    model = model_of(nodes, {"x": ("n", 2, 2)}, {"det": ("n",), "y": ("n", 2, 2)})
    for _ in range(2):
        with pytest.raises(tc.UnsupportedError) as refusal:
            tc.InferenceSession(model.SerializeToString())
        assert all(word in str(refusal.value) for word in ("Det", "first", "Sinh", "second"))


def test_mistakes_are_named(feed, tmp_path):
    session = tc.InferenceSession(two_outputs().SerializeToString())
    mistakes = {
        "got 'w', but the outputs are 'z', 'y'": (["w"], feed),
        "input 'gain' is missing": (None, {"x": feed["x"]}),
        "got 'extra', but the inputs are 'x', 'gain'": (None, feed | {"extra": 1}),
        "give a dict": (None, [feed["x"]]),
        r"input 'x' has shape \(300, 11\)": (None, feed | {"x": feed["x"][0]}),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(tc.InputError, match=message):
            session.run(*arguments)
    as_people_have_it = {"x": torch.tensor(feed["x"]).double(), "gain": [1.5]}
    assert np.array_equal(session.run(None, as_people_have_it), session.run(None, feed))
    for source in tmp_path / "missing.onnx", tmp_path, b"not a model", 3:
        with pytest.raises(tc.GraphError):
            tc.InferenceSession(source)


def test_a_weight_that_is_widened_or_tied_is_saved_once_at_its_own_size(tmp_path, rng):
    nodes = [
        helper.make_node("Cast", ["half"], ["weight"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["weight"], ["tied"]),
        helper.make_node("MatMul", ["x", "weight"], ["code"]),
        helper.make_node("MatMul", ["code", "tied"], ["y"]),
    ]
    model, half = model_of(nodes, {"x": (3, 500)}, {"y": (3, 500)}), rng.normal(size=(500, 400))
    model.graph.initializer.append(numpy_helper.from_array(half.astype("f2"), "half"))
    session = assert_agrees(model.SerializeToString(), {"x": np.float32(rng.normal(size=(3, 500)))})
    session.program.save(path := tmp_path / "model.tinyconv")
    assert path.stat().st_size < 2 * half.size + 100_000


def test_a_refused_first_call_decides_no_plan(rng):
    nodes = [helper.make_node("Conv", ["x", "w"], ["y"])]
    model = model_of(
        nodes, {"x": (1, 2, "t")}, {"y": (1, 4, None)}, {"w": rng.normal(size=(4, 2, 5))}
    )
    session = tc.InferenceSession(model.SerializeToString())
    with pytest.raises(tc.InputError, match="t=5"):
        session.run(None, {"x": np.zeros((1, 2, 3))})
    session.run(None, {"x": np.zeros((1, 2, 300))})
    assert session.program.shape_function.typical == {"t": 300}


def test_it_takes_what_onnx_runtime_does_beside_the_declared(monkeypatch):
    model = model_of([helper.make_node("Neg", ["x"], ["y"])], {"x": ()}, {"y": ()})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = -1
    session = tc.InferenceSession(model.SerializeToString(), options)
    assert session.run(None, {"x": np.float32([2.5])}) == [-2.5]


def test_the_program_stays_in_a_cache_with_no_room_for_its_prepacked_weights(
    imports, tmp_path, monkeypatch, rng
):
    monkeypatch.setenv("TINYCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TINYCONV_CACHE_MB", "8")  # Half of it is for the 2.6 MB of weights.
    feed = {"gain": np.float32([1.5]), "x": np.float32(rng.normal(size=(1, 800, 3)))}
    for _ in range(3):
        assert_agrees(two_outputs(shape=(1, 800, 3)).SerializeToString(), feed)
    assert len(imports) == 1


def test_damage_that_only_a_tool_meets_is_mended_for_later_sessions(feed, tmp_path, monkeypatch):
    monkeypatch.setenv("TINYCONV_CACHE_DIR", str(tmp_path))
    content = two_outputs(shape=(2, 300, 11)).SerializeToString()
    tc.InferenceSession(content)
    (entry,) = (p for p in (tmp_path / "large").iterdir() if p.read_bytes().startswith(b"TINY"))
    stored = bytearray(entry.read_bytes())
    stored[len(stored) // 2] ^= 1
    entry.write_bytes(stored)
    with pytest.raises(tc.FormatError):
        assert_agrees(content, feed).program.dump()
    assert tc.compare(assert_agrees(content, feed).program).ok


def test_it_starts_where_no_thread_can(feed, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    for _ in range(2):
        assert_agrees(two_outputs().SerializeToString(), feed)


def test_a_child_forked_while_a_new_process_imports_the_compiler_can_compile(tmp_path):
    onnx.save(two_outputs(seed=2, shape=(1, 300, 2)), tmp_path / "model.onnx")
    script = """
import os, signal, sys, threading, time, warnings, tinyconv as tc
warnings.simplefilter("ignore")
signal.alarm(300)
threading.Thread(target=tc.InferenceSession, args=["model.onnx"]).start()
for module in "tinyconv.frontends.builder", "tinyconv.passes":
    while module not in sys.modules:
        time.sleep(0.001)
    if not os.fork():
        signal.alarm(120)
        os._exit(not tc.InferenceSession("model.onnx").program)
print(os.wait()[1], os.wait()[1])
"""
    assert in_a_new_process(script, tmp_path, TINYCONV_CACHE_MB="0").split() == ["0", "0"]
