"""ONNX's node tests and torch's own samples for its convolutions."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import tinyconv as tc
from tests.helpers import assert_close
from tinyconv.frontends.onnx.importer import CONVERTERS

CONVOLUTIONS = ["Conv", "ConvTranspose"]
NEVER_FLOAT32_TO_FLOAT32 = {"Cast", "CastLike", "Greater", "Less"}


@pytest.fixture(scope="module")
def node_tests():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return [case for case in cases if is_float32(case.data_sets[0])]


def is_float32(data):
    inputs, outputs = ([getattr(x, "dtype", None) for x in arrays] for arrays in data)
    return np.float32 in inputs and outputs[0] == np.float32 and None not in inputs + outputs


def passes(case, one_input):
    """Whether the case runs. With `one_input`, all but its first float input become constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (inputs, wanted), given = case.data_sets[0], []
    for value, array in zip(model.graph.input, inputs, strict=True):
        if one_input and (given or array.dtype != np.float32):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
        else:
            given.append(array)
    try:
        program = tc.compile(tc.from_onnx(model), checked=True)
    except tc.UnsupportedError:
        return False
    for got, want in zip(program.run_flat(*given), wanted, strict=True):
        assert got.shape == want.shape, case.name
        np.testing.assert_allclose(got, want, case.rtol, max(case.atol, 1e-6), err_msg=case.name)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("op_type", sorted(CONVERTERS.keys() - NEVER_FLOAT32_TO_FLOAT32))
def test_onnx_node_tests(op_type, node_tests):
    cases = [case for case in node_tests if [n.op_type for n in case.model.graph.node] == [op_type]]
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
