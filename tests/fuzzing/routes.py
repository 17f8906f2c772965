"""Holds each way into tinyconv against eager torch, on a module from `modules`.

A check gives what became of the module, and raises if anything is wrong.
"""

import faulthandler
import multiprocessing
import os
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import cache
from multiprocessing.util import Finalize

import onnxruntime
import torch

import tinyconv as tc
from tests.fuzzing.modules import draw
from tests.helpers import compile_everything, export_onnx, saved_and_loaded

BOUNDS = {torch.float32: 1e-4, torch.float64: 1e-6}  # a float64 module may hold float32 constants


def assert_values(got, want, what):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{what}: {got.shape}, {got.dtype}"
    if not want.numel():
        return
    error = (got - want).abs().max() / want.abs().max().clamp(min=1)
    assert error <= BOUNDS.get(want.dtype, 0), f"{what}: error {error:.1e}"


def placement(tensors):
    """For each tensor: the first that is it, the first in its memory, and where it lies there."""
    ids, memories = list(map(id, tensors)), [x.untyped_storage().data_ptr() for x in tensors]
    return [
        (ids.index(id(x)), memories.index(memory), x.stride(), x.storage_offset())
        for x, memory in zip(tensors, memories, strict=True)
    ]


def everything_seen(function, module, inputs, seed):
    """After a call: the arguments, the module's state, the results and the next random number."""
    torch.manual_seed(seed)
    results = function(*inputs)
    return [*inputs, *module.parameters(), *module.buffers(), *results, torch.rand(1)]


def through_torch_compile(case):
    """A fault is Dynamo's if it also shows with a backend that just runs the graph in torch."""
    try:
        return through_dynamo(case, "tinyconv")
    except Exception as ours:
        try:
            through_dynamo(case, "eager")
        except type(ours):
            return "fails in torch"
        raise


def through_dynamo(case, backend):
    """Up to four calls: one that is recorded, a replay, changed weights, and other strides."""
    torch.compiler.reset()
    ours, theirs = case.module(), case.module()
    dynamic = case.seed % 8 == 0 or None
    compiled = compile_everything(ours, backend, dynamic=dynamic)
    calls = [None, None, None, ("channels_last", "overlapping" if case.seed % 2 else "contiguous")]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for number, formats in enumerate(calls if case.seed % 3 == 0 else calls[:3]):
            for module in (ours, theirs) if number == 2 else ():
                for weight in module.parameters():
                    weight.data[(-1,) * weight.ndim] += 0.5
            try:
                want = everything_seen(theirs, theirs, case.inputs(number, formats), number)
            except RuntimeError:
                assert formats, "it ran when it was drawn"
                break  # a `view` that these strides do not allow
            got = everything_seen(compiled, ours, case.inputs(number, formats), number)
            for position, pair in enumerate(zip(got, want, strict=True)):
                assert_values(*pair, f"call {number}, tensor {position}")
            assert placement(got) == placement(want), f"call {number}: strides or aliasing"
    return how_much_compiled(case, caught)


def how_much_compiled(case, caught):
    """By the warnings of torch.compile's backend."""
    messages = [str(w.message) for w in caught if str(w.message).startswith("tinyconv")]
    assert not any("compiling failed" in message for message in messages), messages
    if any("this call runs in torch" in message for message in messages):
        assert "strided" in case.traits or "foreign" in case.traits, messages
        return "handed back"
    return "partly compiled" if messages else "compiled"


def wanted_results(case):
    """A program treats its arguments as separate values, and starts from the imported weights.

    This gives their formats, the module's results, and the arguments as it leaves them.
    """
    formats = case.formats if case.formats[1] not in ("same", "overlapping") else None
    formats = formats or (case.formats[0], "contiguous")
    inputs = case.inputs(1, formats)
    return formats, case.module()(*inputs), inputs


def run_program(graph, case, inputs, written=None):
    """Its results are new and dense. Its arguments end as `written`, or else as they were."""
    before = [x.clone() for x in inputs]
    program = tc.compile(graph, threads=1 + case.seed % 2, checked=case.seed % 4 == 0)
    if case.seed % 3 == 1:
        program = saved_and_loaded(program)
    results = program(*inputs)
    results = list(map(torch.as_tensor, results if isinstance(results, tuple) else [results]))
    for x, old, want in zip(inputs, before, written or before, strict=True):
        assert_values(x, want, "an argument")
        assert graph.writes or torch.equal(x, old), "an argument has changed"
    assert all(y.is_contiguous() for y in results), "strides"
    memories = {x.untyped_storage().data_ptr() for x in (*inputs, *results)}
    assert len(memories) == len(inputs) + len(results), "aliasing"
    return results


def through_from_torch(case):
    try:
        formats, wanted, written = wanted_results(case)
    except RuntimeError:
        return "refused by torch"
    try:
        graph = tc.from_torch(case.module(), *case.inputs(0, formats))
    except tc.Error as error:
        if str(error).startswith("torch cannot"):
            return "refused by torch"
        assert case.traits or "as it runs" in str(error), error
        return "refused"
    results = run_program(graph, case, case.inputs(1, formats), written)
    for position, pair in enumerate(zip(results, wanted, strict=True)):
        assert_values(*pair, f"result {position}")
    return "compiled"


def export_and_run(seed):
    """A model, the inputs that it uses and its results, or None if either tool refuses."""
    case, options = draw(seed), onnxruntime.SessionOptions()
    inputs = dict(zip(["x0", "x1"], case.inputs(1, ["contiguous"] * 2), strict=True))
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        model = export_onnx(
            case.module().float(),
            tuple(x.float().clone() for x in inputs.values()),
            dynamo=seed % 20 == 19,
            input_names=list(inputs),
            opset_version=[11, 13, 17, 20][seed % 4],
            do_constant_folding=seed % 3 == 0,
        )
        session = onnxruntime.InferenceSession(model, options)
        used = {port.name: inputs[port.name].float().numpy() for port in session.get_inputs()}
        return model, list(used.values()), session.run(None, used)
    except Exception:
        return None


@cache
def exporter():
    """A process of its own, since torch's older exporter crashes on some modules."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), silence)
    Finalize(pool, pool.shutdown, exitpriority=100)  # a worker process waits for its children
    return pool


def silence():
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    faulthandler.disable()


def through_onnx(case):
    """Exporters get writes through views wrong, so the file's meaning is ONNX Runtime's."""
    try:
        exported = exporter().submit(export_and_run, case.seed).result()
    except BrokenProcessPool:
        exported = exporter.cache_clear()
    if not exported:
        return "refused by torch"
    model, inputs, wanted = exported
    try:
        graph = tc.from_onnx(model)
    except tc.UnsupportedError as error:
        assert case.traits or "Sequence" in str(error), error
        return "refused"
    results = run_program(graph, case, list(map(torch.from_numpy, inputs)))
    for position, (got, want) in enumerate(zip(results, wanted, strict=True)):
        assert_values(got, torch.from_numpy(want), f"result {position}")
    if case.seed % 3 == 2:
        for origin in "compiled", "cached":
            session = tc.InferenceSession(model)
            feed = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
            for got, want in zip(session.run(None, feed), wanted, strict=True):
                assert_values(torch.from_numpy(got), torch.from_numpy(want), f"a {origin} session")
    return "compiled"


def unless_random(check):
    """An imported module draws other numbers than torch does, so its results cannot be judged."""
    return lambda case: "skipped" if "random" in case.traits else check(case)


ROUTES = {
    "torch.compile": through_torch_compile,
    "from_torch": unless_random(through_from_torch),
    "onnx": unless_random(through_onnx),
}
