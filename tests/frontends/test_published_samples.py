"""ONNX's node tests and torch's own samples for its convolutions."""

import warnings
from itertools import chain

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, version_converter
from onnx.backend.test.runner import Runner

import tinyconv as tc
from tests.fuzzing.sizes import as_tuple
from tests.helpers import assert_close
from tinyconv.frontends.onnx.importer import CONVERTERS

CONVOLUTIONS = ["Conv", "ConvTranspose"]
STANDARD = sorted(op_type for op_type in CONVERTERS if "." not in op_type)
# Random ops have the tests' distributions but not their numbers, so only their types are compared.
RANDOM = "test_bernoulli", "test_training_dropout", "test_random", "test_multinomial"
# Releases of ONNX expect different results of these, and ONNX Runtime agrees with tinyconv.
DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}


@pytest.fixture(scope="module")
def node_tests():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return [case for case in cases if all(map(is_tensor, chain(*case.data_sets[0])))]


def is_tensor(x):
    return isinstance(x, np.ndarray | np.generic | onnx.TensorProto)


def as_array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def passes(case, one_input):
    """Whether the case runs. With `one_input`, all but its first input become constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    if model.opset_import[0].version < 6:
        model = version_converter.convert_version(model, 6)
    (inputs, wanted), given = (list(map(as_array, arrays)) for arrays in case.data_sets[0]), []
    for value, array in zip(model.graph.input, inputs, strict=True):
        if one_input and given:
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
        else:
            given.append(array)
    try:
        program = tc.compile(tc.from_onnx(model), checked=True)
    except tc.UnsupportedError:
        return False
    for got, want in zip(as_tuple(program(*given)), wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), case.name
        if case.name.startswith(RANDOM) and "zero_ratio" not in case.name:
            continue
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want, err_msg=case.name)
        else:
            Runner.assert_similar_outputs([want], [got], case.rtol, max(case.atol, 1e-6))
    return True


@pytest.mark.slow
@pytest.mark.parametrize("op_type", STANDARD)
def test_onnx_node_tests(op_type, node_tests):
    cases = [case for case in node_tests if [n.op_type for n in case.model.graph.node] == [op_type]]
    cases = [case for case in cases if case.name not in DISPUTED]
    if not cases:
        pytest.skip("ONNX has no test of this op alone on tensors")
    outcomes = [passes(case, one_input) for case in cases for one_input in (False, True)]
    print(f"\n{op_type}: {sum(outcomes[1::2])} of {len(cases)} pass; the others are refused")
    assert all(outcomes) if op_type in CONVOLUTIONS else any(outcomes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)]
)
def test_opinfo_samples_and_errors(name, rng):
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(op for op in op_db if op.name == f"nn.functional.{name}")

    class Layer(torch.nn.Module):
        def forward(self, x, *weights):
            return info.op(x, *weights, **sample.kwargs)

    for sample in info.sample_inputs("cpu", torch.float32):
        tensors = [sample.input, *(x for x in sample.args if x is not None)]
        got = tc.compile(tc.from_torch(Layer(), *tensors))(*tensors)
        assert_close(got, Layer()(*(x.double() for x in tensors)))

    for bad in info.error_inputs("cpu") if info.error_inputs_func else []:
        sample = bad.sample_input
        with pytest.raises(tc.Error):
            tc.from_torch(Layer(), sample.input, *(x for x in sample.args if x is not None))
