"""Each ONNX op in each dtype that it allows, with any of its operands constant."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tinyconv as tc
from tinyconv.frontends.onnx.importer import CONVERTERS
from tinyconv.frontends.onnx.model import ON_CONTAINERS, RANDOM_PREFIXES, WITH_SUBGRAPHS
from tinyconv.ir.dtypes import DTYPES, UNSIGNED, teach_numpy
from tinyconv.ir.interpreter import values_with_numpy

OPSET = 24
BOUNDS = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-12}
IMAGE = (1, 2, 4, 5)


@dataclass
class Random:
    """An operand that may be an input or a constant. By default it has the dtype under test."""

    shape: tuple = (2, 3)
    low: float = -9
    high: float = 9
    dtype: str | None = None

    def draw(self, rng, dtype):
        dtype = self.dtype or dtype
        if dtype == "bool":
            return np.asarray(rng.random(self.shape) < 0.5)
        if "float" in dtype:
            return np.asarray(rng.uniform(self.low, self.high, self.shape)).astype(dtype)
        low = max(self.low, np.iinfo(dtype).min)
        return np.asarray(rng.integers(low, self.high, self.shape)).astype(dtype)


@dataclass
class Setting(Random):
    """An operand that must be a constant."""


@dataclass
class Case:
    op: str
    operands: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    varied: int = 0  # the operand whose allowed dtypes are tried


ANY, POSITIVE, ONE, CUBE = Random(), Random(low=1), Random(()), Random(IMAGE)
SMALL, CHANNELS = Random(low=-2, high=3), Random((2,))
SCALE, BYTE = Random((), 0.5, 2), Random((), 1, 5, "uint8")
FLOAT_SCALE, BYTES = Random((), 0.5, 2, "float32"), Random((2, 2), 0, 9, "uint8")
UNARY = """Abs BitwiseNot Ceil Celu Cos Dropout Elu Erf Exp Flatten Floor Gelu HardSigmoid HardSwish
    Identity IsNaN LeakyRelu LogSoftmax LpNormalization Mish Neg Not Relu Round Selu Sigmoid Sign
    Sin Softmax Softplus Swish Tanh Transpose ArgMax ArgMin Asinh Atan Cosh Sinh Hardmax IsInf
    EyeLike Trilu"""
BINARY = """Add Sub Mul And Or Xor BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less
    LessOrEqual Max Min Mean Sum PRelu"""
REDUCTIONS = "L1 L2 Max Min Mean Prod Sum SumSquare"

GRAMS = {"mode": "TFIDF", "min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
GRAMS |= {"pool_int64s": [0, 2, 1, 1, 2, 0], "ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2, 3]}
GRAMS |= {"weights": [0.5, 2.0, 3.0, 0.25]}


def ints(*numbers):
    return np.array(numbers, "int64")


def places(*shape, dtype="int64"):
    return Random(shape, -2, 2, dtype)


def recurrent(op, gates):
    shapes = (3, 2, 2), (1, gates * 2, 2), (1, gates * 2, 2)
    return Case(op, [Random(shape, -1, 1) for shape in shapes], {"hidden_size": 2}, 2)


CASES = [
    *(Case(op, [ANY]) for op in UNARY.split()),
    *(Case(op, [POSITIVE]) for op in ("Log", "Sqrt", "Reciprocal", "Acosh")),
    *(Case(op, [Random(low=-0.9, high=0.9)]) for op in ("Atanh", "Asin", "Acos", "Tan")),
    *(Case(f"Reduce{kind}", [POSITIVE, ints(1)]) for kind in ("LogSum", "LogSumExp")),
    Case("Einsum", [SMALL, Random((3, 2), -2, 3)], {"equation": "ij,jk->ki"}),
    Case("Det", [Random((2, 3, 3))]),
    Case("Trilu", [CUBE, places()], {"upper": 0}),
    Case("OneHot", [Random((2, 3), -4, 4, "int64"), np.array(3), Random((2,))], varied=2),
    Case("ReverseSequence", [ANY, Random((3,), 1, 3, "int64")]),
    Case("TensorScatter", [CUBE, Random((1, 2, 2, 5)), Random((1,), 0, 3, "int64")]),
    Case("TfIdfVectorizer", [Random((2, 9), 0, 3)], GRAMS),
    Case("GatherND", [CUBE, places(1, 2, 3, 1)], {"batch_dims": 2}),
    Case("GlobalLpPool", [CUBE], {"p": 3}),
    *(Case(op, [ANY, other]) for op in BINARY.split() for other in (ANY, ONE)),
    *(Case(op, [ONE, ANY]) for op in ("Sub", "Max", "Less")),
    *(Case(f"Reduce{kind}", [ANY, ints(1)]) for kind in REDUCTIONS.split()),
    *(Case("Div", pair) for pair in ([ANY, POSITIVE], [ANY, Random((), 1)], [ONE, POSITIVE])),
    *(Case("BitShift", [ANY, Random(low=0, high=8)], {"direction": d}) for d in ("LEFT", "RIGHT")),
    Case("Mod", [ANY, POSITIVE], {"fmod": 1}),
    *(
        Case("Pow", [Random(base, 1), Random(exponent, 0, 4, dtype)])
        for base, exponent in [((2, 3), (3,)), ((2, 3), ()), ((), (2, 3))]
        for dtype in (None, "int64", "uint8", "float32", "float64")
    ),
    *(Case("Where", [Random(dtype="bool"), x, x], varied=1) for x in (ANY, ONE)),
    *(Case("Cast", [POSITIVE], {"to": to}) for to in (TensorProto.INT32, TensorProto.DOUBLE)),
    Case("CastLike", [Random(low=1, dtype="float64"), ANY], varied=1),
    Case("CastLike", [POSITIVE, Random(dtype="float32")]),
    Case("Clip", [ANY, Random((), -5, 2), Random((), 3, 7)]),
    Case("MatMul", [SMALL, Random((3, 2))]),
    Case("Gemm", [ANY, ANY, CHANNELS], {"transB": 1}),
    Case("Gemm", [ANY, ANY, Random((3,))], {"transA": 1, "alpha": 2.0, "beta": 0.5}),
    Case("Conv", [CUBE, Random((2, 2, 2, 2)), CHANNELS]),
    Case("ConvTranspose", [CUBE, Random((2, 2, 2, 2)), CHANNELS]),
    *(
        Case(op, [CUBE], {"kernel_shape": [2, 3], "strides": [2, 2], "pads": pads})
        for op in ("MaxPool", "AveragePool", "LpPool")
        for pads in ([1, 1, 1, 1], [1, 0, 0, 2])
    ),
    Case("AveragePool", [CUBE], {"kernel_shape": [2, 2], "dilations": [2, 3], "pads": [1] * 4}),
    *(Case(op, [CUBE]) for op in ("GlobalAveragePool", "GlobalMaxPool")),
    Case("LRN", [CUBE], {"size": 3}),
    Case("BatchNormalization", [CUBE, CHANNELS, CHANNELS, CHANNELS, Random((2,), 1)]),
    Case("BatchNormalization", [CUBE, CHANNELS, CHANNELS, *[Random((2,), 1, 9, "float32")] * 2]),
    Case("InstanceNormalization", [CUBE, CHANNELS, CHANNELS]),
    Case("GroupNormalization", [CUBE, CHANNELS, CHANNELS], {"num_groups": 1, "stash_type": 11}),
    Case("LayerNormalization", [ANY, Random((3,)), Random((3,))], outputs=3),
    Case("Attention", [Random((1, 2, 3, 4), -1, 1)] * 3),
    *(recurrent(*pair) for pair in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]),
    *(
        Case("Resize", [Random(IMAGE, -128, 127), None, None, ints(1, 2, 8, 10)], {"mode": mode})
        for mode in ("nearest", "linear", "cubic")
    ),
    Case("GridSample", [CUBE, Random((1, 2, 3, 2), -1, 1, "float32")], {"mode": "nearest"}),
    Case("RoiAlign", [CUBE, Random((2, 4), 0, 3), ints(0, 0)], {"sampling_ratio": 2}),
    Case("MaxRoiPool", [CUBE, Random((2, 5), 0, 0.9)], {"pooled_shape": [1, 2]}),
    Case("DeformConv", [CUBE, Random((2, 2, 2, 2)), Random((1, 8, 3, 4), -1, 1), CHANNELS]),
    Case(
        "MaxUnpool", [Random((1, 2, 2)), ints(1, 2, 4, 7).reshape(1, 2, 2)], {"kernel_shape": [3]}
    ),
    Case("Col2Im", [Random((1, 8, 4)), ints(3, 3), ints(2, 2)]),
    Case("CumSum", [ANY, np.array(1)], {"exclusive": 1, "reverse": 1}),
    *(Case("TopK", [Random((2, 300)), ints(2)], {"largest": n}, 2) for n in (0, 1)),
    Case("Concat", [ANY, ANY], {"axis": 0}),
    *(Case(op, [ANY, ints(1, 2, 3)]) for op in ("Reshape", "Expand")),
    *(Case(op, [CUBE, ints(0)]) for op in ("Squeeze", "Unsqueeze")),
    Case("Tile", [ANY, ints(2, 2)]),
    Case("Slice", [ANY, ints(1), ints(2**63 - 1)]),
    Case("Split", [ANY, ints(1, 1)], outputs=2),
    Case("Pad", [ANY, ints(1, 0, 0, 2), Setting(())]),
    Case("Pad", [ANY, ints(1, 0, 0, 2)], {"mode": "edge"}),
    Case("DepthToSpace", [Random((1, 4, 2, 3))], {"blocksize": 2}),
    Case("SpaceToDepth", [Random((1, 1, 2, 4))], {"blocksize": 2}),
    *(Case("Gather", [ANY, index]) for index in (places(), places(3, dtype="int32"))),
    Case("GatherElements", [ANY, places(2, 3)]),
    Case("GatherND", [ANY, places(3, 2)]),
    Case("ScatterElements", [ANY, Setting((1, 3), -2, 2, "int64"), Random((1, 3))]),
    Case("ScatterND", [ANY, places(1, 1), Random((1, 3))]),
    *(
        Case(op, [SMALL, index, Random((3, 3), -2, 3)], {"reduction": reduction})
        for op, index in [("ScatterElements", places(3, 3)), ("ScatterND", places(3, 1))]
        for reduction in ("add", "max")
    ),
    Case("NonZero", [SMALL]),
    Case("Compress", [ANY, Random((2,), dtype="bool")], {"axis": 1}),
    Case("Unique", [Random((9, 2), 0, 2)], {"axis": 0}, 4),
    Case("Unique", [SMALL], {"sorted": 0}, 4),
    Case(
        "NonMaxSuppression", [Random((2, 9, 4)), Random((2, 3, 9)), ints(4), Random((1,), 0, 0.2)]
    ),
    Case("QuantizeLinear", [Random(low=-2), Random((), 1, 2), BYTE]),
    Case("DequantizeLinear", [BYTES, SCALE, BYTE], varied=1),
    Case("DequantizeLinear", [ANY, FLOAT_SCALE]),
    Case("DynamicQuantizeLinear", [ANY], outputs=3),
    Case("MatMulInteger", [ANY, Random((3, 2)), ONE, ONE]),
    Case("ConvInteger", [CUBE, Random((2, 2, 2, 2)), ONE, ONE]),
    Case("QLinearMatMul", [*[BYTES, SCALE, BYTE] * 2, Random((), 3, 4), BYTE], varied=1),
    Case(
        "QLinearConv",
        [CUBE, FLOAT_SCALE, ONE, Random((2, 2, 2, 2)), FLOAT_SCALE, ONE, np.float32(9), ONE],
    ),
]
# Both libraries keep a constant of these in float32.
ROUGH = "Erf Gelu HardSigmoid HardSwish LeakyRelu Selu LRN BatchNormalization"
OPS = sorted({case.op for case in CASES})


def allowed_dtypes(case):
    schema = onnx.defs.get_schema(case.op, OPSET)
    formal = schema.inputs[case.varied].type_str
    lists = (c.allowed_type_strs for c in schema.type_constraints if c.type_param_str == formal)
    allowed, spelled = next(lists, [formal]), {"float32": "float", "float64": "double"}
    tried = [dtype for dtype in DTYPES if (case.op, dtype) != ("Resize", "bool")]  # no judge has it
    if case.op == "MaxRoiPool":  # Only ONNX Runtime has it, and only in this dtype.
        tried = ["float32"]
    if case.op in ("ReduceLogSum", "ReduceLogSumExp"):  # No judge has these unsigned.
        tried = [dtype for dtype in tried if dtype not in UNSIGNED]
    if case.op == "Col2Im":  # It refuses integers that a float64 cannot add up.
        tried = [dtype for dtype in tried if not dtype.endswith("int64")]
    return [dtype for dtype in tried if f"tensor({spelled.get(dtype, dtype)})" in allowed]


def typed_model(nodes, inputs, constants, outputs, opset=OPSET):
    described = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    results = list(map(helper.make_empty_tensor_value_info, outputs))
    graph = helper.make_graph(nodes, "test", described, results, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def node_of(case, inputs, prefix):
    outputs = [f"{prefix}y{n}" for n in range(case.outputs)]
    return helper.make_node(case.op, inputs, outputs, **case.attributes)


def judgements(case, arrays):
    """The dtypes that ONNX infers, and the results of each library that can run the node."""
    names = [f"x{n}" * (x is not None) for n, x in enumerate(arrays)]
    feed = {name: np.asarray(x) for name, x in zip(names, arrays, strict=True) if name}
    node = node_of(case, names, "")
    model = onnx.shape_inference.infer_shapes(typed_model([node], feed, {}, node.output))
    kinds = (output.type.tensor_type.elem_type for output in model.graph.output)
    options, found = onnxruntime.SessionOptions(), []
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        found.append(ReferenceEvaluator(model).run(None, feed))
    if case.op == "MaxRoiPool":  # ONNX Runtime lacks its form of opset 22, which only adds a dtype.
        model.opset_import[0].version = 21
    with suppress(Exception):
        found.append(
            onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
        )
    return list(map(helper.tensor_dtype_to_np_dtype, kinds)), found


def agrees(got, want, bound):
    if got.shape != np.shape(want):
        return False
    if "float" not in got.dtype.name:
        return np.array_equal(got, want)
    bound = max(bound, BOUNDS[got.dtype.name])
    got, want = got.astype("float64"), np.asarray(want, "float64")
    return np.abs(got - want).max(initial=0) <= bound * np.abs(want).max(initial=0)


def check(case, dtype, rng, run):
    """One model holds a copy of the node for each choice of the operands that are inputs."""
    teach_numpy(dtype)
    arrays = [x.draw(rng, dtype) if isinstance(x, Random) else x for x in case.operands]
    free = [n for n, x in enumerate(case.operands) if type(x) is Random]
    counts = sorted({0, 1, len(free) - 1, len(free)})
    choices = [chosen for count in counts for chosen in combinations(free, count)]
    nodes = []
    for number, chosen in enumerate(choices):
        names = [
            f"{'x' if n in chosen else 'k'}{n}" * (x is not None) for n, x in enumerate(arrays)
        ]
        nodes.append(node_of(case, names, f"n{number}"))
    feed = {f"x{n}": arrays[n] for n in free}
    constants = {f"k{n}": x for n, x in enumerate(arrays) if x is not None}
    outputs = [name for node in nodes for name in node.output]
    results = iter(run(tc.from_onnx(typed_model(nodes, feed, constants, outputs)), feed))
    dtypes, verdicts = judgements(case, arrays)
    assert verdicts, f"no library runs {case} in {dtype}"
    bound = max(BOUNDS.get(dtype, 0), BOUNDS["float32"] if case.op in ROUGH.split() else 0)
    for chosen in choices:
        for position in range(case.outputs):
            got, wanted = np.asarray(next(results)), [found[position] for found in verdicts]
            label = f"{case} in {dtype}, output {position}, with the inputs {chosen}"
            assert got.dtype == dtypes[position], f"{label}: {got.dtype}"
            assert any(agrees(got, want, bound) for want in wanted), f"{label}: {got}, not {wanted}"


def by_formulas(graph, feed):
    values = values_with_numpy(graph.network, feed)
    return [values[output.value] for output in graph.network.outputs]


def compiled(graph, feed):
    return tc.compile(graph, threads=1)(**feed)


def test_every_op_has_a_case():
    # The last three are newer than `OPSET`, and have tests elsewhere.
    drawn = {op for op in CONVERTERS if op.startswith(RANDOM_PREFIXES)}  # No judge draws alike.
    # test_onnx_control_flow.py has these.
    others = {*WITH_SUBGRAPHS, *ON_CONTAINERS, "ConstantOfShape", "Range"}
    assert {*OPS, *drawn, *others, "Upsample", "Scatter", "CumProd", "Expm1", "Log1p"} == {
        op for op in CONVERTERS if "." not in op
    }


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "float64"])
def test_every_op_by_its_formulas(dtype, rng):
    for case in CASES:
        if dtype in allowed_dtypes(case):
            check(case, dtype, rng, by_formulas)


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_every_op_and_dtype_compiled(op, rng):
    for case in (case for case in CASES if case.op == op):
        for dtype in allowed_dtypes(case):
            check(case, dtype, rng, compiled)
