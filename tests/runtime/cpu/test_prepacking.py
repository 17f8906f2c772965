"""The native function computes any chain of lazy arrays as NumPy does, on every processor."""

import re

import numpy as np
import pytest

from tests.helpers import ARCHES
from tinyconv.codegen.llvm.prepack import emit_prepack
from tinyconv.codegen.llvm.prepack_plan import FUNCTIONS
from tinyconv.ir import ops
from tinyconv.ir.dtypes import DTYPES, FLOATS, teach_numpy
from tinyconv.ir.expr import Buffer
from tinyconv.ir.formula import Formula
from tinyconv.ir.index import Var
from tinyconv.ir.lazy_arrays import LazyArray, as_stored, computed, type_of_data
from tinyconv.ir.module import Module, Slot
from tinyconv.ir.precision import encoded
from tinyconv.ir.types import Layout, TensorType
from tinyconv.runtime.cpu import jit
from tinyconv.runtime.cpu.host import host_cpu, is_runnable, resolve_cpu
from tinyconv.runtime.cpu.native import load_runtime
from tinyconv.runtime.cpu.prepacking import PREPACK
from tinyconv.runtime.cpu.runtime_code import runtime_code, runtime_source
from tinyconv.runtime.cpu.weights import plan_prepacking, stored_weights
from tinyconv.runtime.memory import aligned_bytes, view_of

NATIVE_DTYPES = [dtype for dtype in DTYPES if dtype not in ("int64", "uint64")]
teach_numpy("bfloat16")


def lazy(op, *operands):
    formula = op.formula_for(*map(type_of_data, operands))
    return LazyArray(formula, dict(zip(op.operand_names(len(operands)), operands, strict=True)))


def module_of(arrays, **options):
    """A module with no kernels, whose weights are these arrays."""
    slots, end = {}, 0
    for number, data in enumerate(arrays):
        type_ = type_of_data(data)
        buffer = Buffer("value", type_.shape, type_.dtype, **options)
        slots[f"w{number}"] = Slot(buffer, "weights", end, data)
        end += -buffer.bytes % 64 + buffer.bytes
    return Module((), (), slots, end)


def prepacked(module, cpu=None):
    memory, pool = (
        aligned_bytes(module.weight_bytes),
        load_runtime(runtime_code(host_cpu())).pool(2),
    )
    stored_weights(module, cpu or host_cpu()).prepack(memory, pool)
    return [view_of(memory, slot.position, slot.buffer) for slot in module.slots.values()]


def assert_as_numpy_computes(arrays, cpu=None, **options):
    for got, data in zip(prepacked(module_of(arrays, **options), cpu), arrays, strict=True):
        want = computed(data)
        if want.dtype.name in FLOATS:  # Only the bits of a NaN may differ.
            is_nan = np.isnan(want)
            assert (np.isnan(got) == is_nan).all()
            got, want = got[~is_nan], want[~is_nan]
        assert got.tobytes() == want.tobytes()


def awkward_numbers(rng, dtype):
    """Numbers of all sizes, with ties, subnormal ones and those that overflow a narrower dtype."""
    values = rng.normal(size=300) * 10.0 ** rng.integers(-9, 11, 300)
    values[:8] = 0.0, -0.0, 0.5, -2.5, 1 + 2.0**-8, 1 + 2.0**-11, 65520, 1e-42
    if dtype in FLOATS:
        values[8:11] = np.nan, np.inf, -np.inf
    with np.errstate(all="ignore"):
        return (values if dtype in FLOATS else values.astype("int64")).astype(dtype)


def random_step(rng, x):
    """Returns one more formula over `x`, which has three axes."""
    type_ = type_of_data(x)
    shape, axis = type_.shape, int(rng.integers(3))
    other = (rng.normal(size=shape) * 50).astype("int32" if type_.dtype == "int8" else "float32")
    other = other.astype(type_.dtype)
    match rng.integers(9):
        case 0:
            return lazy(ops.Permute(tuple(map(int, rng.permutation(3)))), x)
        case 1:
            return lazy(ops.Reshape(tuple(map(int, rng.permutation(shape)))), x)
        case 2:
            return lazy(ops.Flip((axis,)), x)
        case 3:
            pads = tuple((1, 2) if n == axis else (0, 0) for n in range(3))
            mode = rng.choice(["constant", "reflect", "replicate", "circular"])
            return lazy(ops.Pad(pads, str(mode), 3 if mode == "constant" else 0), x)
        case 4:
            return lazy(ops.Concat(axis), other, x)
        case 5:
            return lazy(ops.Cast(str(rng.choice(["float32", "float64", "int8"]))), x)
        case 6:
            picks = rng.integers(shape[axis], size=5)
            at = [np.arange(size) if n != axis else picks for n, size in enumerate(shape)]
            return lazy(ops.Take(tuple(map(len, at)), np.ix_(*at)), x)
    function = rng.choice(["add", "sub", "mul", "maximum", "minimum"])
    return lazy(ops.Elementwise(str(function)), x, other[: 1 if axis else None])


@pytest.mark.parametrize("count", [40, pytest.param(2000, marks=pytest.mark.slow)])
def test_random_chains(count, rng):
    chains = []
    for _ in range(count):
        x = rng.normal(size=rng.choice([3, 4, 6, 7, 16, 31], 3)).astype("float32")
        for _ in range(rng.integers(1, 6)):
            x = random_step(rng, x)
        layout = Layout(tuple(map(int, rng.permutation(3))), (int(rng.integers(3)), 8))
        type_ = type_of_data(x)
        chains.append(as_stored(x, TensorType(type_.shape, type_.dtype, layout)))
    assert_as_numpy_computes(chains)


@pytest.mark.parametrize("arch", [None, pytest.param("x86-64", marks=pytest.mark.slow)])
def test_casts_between_all_dtypes(arch, rng):
    if not is_runnable(cpu := resolve_cpu(arch, 1)):
        pytest.skip("this processor is of another family")
    sources = [awkward_numbers(rng, dtype) for dtype in DTYPES]
    sources += [x[:256] for x in sources]  # These are stored in whole vectors.
    casts = [lazy(ops.Cast(dtype), x) for x in sources for dtype in DTYPES]
    assert_as_numpy_computes(casts + [lazy(ops.Cast("float64"), x) for x in casts], cpu)


@pytest.mark.parametrize("storage", ["tf32", "float16", "bfloat16"])
def test_narrow_storage(storage, rng):
    values = awkward_numbers(rng, "float32")
    arrays = [values, values[:256]]  # The second is stored in whole vectors.
    for got, array in zip(prepacked(module_of(arrays, storage=storage)), arrays, strict=True):
        np.testing.assert_array_equal(got, encoded(array, storage))


def test_weights_are_quantised_and_dequantised_natively(rng):
    weight = np.resize(awkward_numbers(rng, "float32"), (20, 45))
    scale, zero = rng.uniform(0.1, 2, (20, 1)).astype("f4"), rng.integers(0, 255, (20, 1), "u1")
    scale[0] = 1  # This leaves the ties.
    codes = lazy(ops.Elementwise("quantize_linear"), weight, scale, zero)
    arrays = [codes, lazy(ops.Elementwise("dequantize_linear"), codes, scale, zero)]
    assert_as_numpy_computes(arrays)
    sources = plan_prepacking(module_of(arrays)).sources
    assert {*map(id, sources)} == {id(weight), id(scale), id(zero)}


def transformed(x, matrix):
    """Returns `matrix @ x`, as Winograd's transform is written."""
    (points, taps), columns = matrix.shape, type_of_data(x).shape[1]
    p, t, c = Var("p", points), Var("t", taps), Var("c", columns)
    term = type_of_data(x).logical("x")[t, c] * type_of_data(matrix).logical("matrix")[p, t]
    return LazyArray(Formula((p, c), term, (t,), "add"), {"x": x, "matrix": matrix})


def test_what_does_not_fit_in_one_job_passes_through_scratch(rng):
    x = rng.integers(-9, 9, (64, 700)).astype("float32")
    first, second = (rng.integers(-9, 9, shape).astype("f4") for shape in [(5, 64), (7, 5)])
    long = x
    for _ in range(70):
        long = lazy(ops.Elementwise("sub"), x, long)
    arrays = [transformed(transformed(x, first), second), lazy(ops.Flip((1,)), long)]
    assert_as_numpy_computes(arrays)
    prepacking = plan_prepacking(module_of(arrays))
    assert prepacking.scratch_bytes and [*map(id, prepacking.sources)] == [id(x)]


def test_numpy_computes_what_the_native_function_cannot(rng):
    x = rng.normal(size=(30, 40)).astype("float32")
    arrays = [lazy(ops.Permute((1, 0)), lazy(ops.Elementwise("tanh"), x)), x.T, x[:0]]
    assert_as_numpy_computes(arrays)


def test_large_arrays_take_several_tasks_and_a_small_plan(rng):
    x = rng.normal(size=(1021, 521)).astype("float32")
    arrays = [x, lazy(ops.Permute((1, 0)), x), lazy(ops.Flip((0,)), x.ravel())]
    assert_as_numpy_computes(arrays)
    assert_as_numpy_computes(arrays[:2], aligned=True)
    assert plan_prepacking(module_of(arrays)).plan.nbytes < 2000


def test_every_processor_gives_the_same_bits(rng):
    module = module_of([transformed(rng.normal(size=(9, 100)), rng.normal(size=(36, 9)))])
    results = {prepacked(module, resolve_cpu(arch, 1))[0].tobytes() for arch in ARCHES}
    assert len(results) == 1


@pytest.mark.parametrize(
    "arch", ["x86-64", *(pytest.param(a, marks=pytest.mark.slow) for a in ("x86-64-v4", "aarch64"))]
)
def test_it_calls_only_memcpy_and_can_be_appended_to_a_module(arch):
    cpu = resolve_cpu(arch, 1)
    kinds = "load", "store", "round", "cast"
    operations = *(f"{kind} {dtype}" for kind in kinds for dtype in NATIVE_DTYPES), *FUNCTIONS
    text = emit_prepack(operations)
    called = re.findall(r"^\s(?:callq?|bl)\s+_?([a-z_][\w.]*)", jit.assembly(text, cpu), re.M)
    assert {name for name in called if PREPACK not in name} == {"memcpy"}
    assert "declare" not in text and "#" not in text
    assert jit.object_code(runtime_source(cpu) + emit_prepack(), cpu)
