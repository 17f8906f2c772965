"""Which of Dynamo's graphs are worth compiling."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.helpers import slow_except
from tinyconv.dynamo import payoff

pytestmark = pytest.mark.filterwarnings("error:tinyconv")


@pytest.fixture(autouse=True)
def low_threshold(programs, monkeypatch):
    monkeypatch.setattr(payoff, "WORTHWHILE_BYTES", 1 << 16)


def reasons(function, *inputs, **settings):
    """Returns the verdict on each graph of the function."""
    found = []

    def backend(module, _):
        found.append(payoff.why_not_worthwhile(module))
        return module.forward

    torch.compile(function, backend=backend, **settings)(*inputs)
    return found


@torch.compiler.allow_in_graph
def hidden_product(x):
    return x @ x


LAYERS = {
    "@": lambda x: x @ x,
    "dunder": lambda x: x.__matmul__(x),
    "method": lambda x: x.bmm(x),
    "in place": lambda x: x.clone().baddbmm_(x, x),
    "overload": lambda x: torch.ops.aten.bmm.default(x, x),
    "linalg": lambda x: torch.linalg.matmul(x, x),
    "einsum": lambda x: torch.einsum("bij,bjk->bik", x, x),
    "linear": lambda x: functional.linear(x, x[0]),
    "conv": lambda x: functional.conv1d(x, x),
    "transposed": lambda x: functional.conv_transpose1d(x, x),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x),
    "cell": lambda x: torch.rnn_tanh_cell(x[0], x[0], x[1], x[1]),
    "subgraph": lambda x: checkpoint(lambda y: y @ y, x, use_reentrant=False),
    "left whole": lambda x: hidden_product(x),
}


@pytest.mark.parametrize("name", slow_except(LAYERS, "@", "overload", "subgraph", "left whole"))
def test_a_layer_is_worthwhile_at_any_size(name):
    assert reasons(LAYERS[name], torch.randn(2, 2, 2)) == [None]


def test_names_that_only_resemble_a_layers():
    others = "convert_to_roi_format upsample_bilinear2d cummax sum gamma hamming_window"
    assert not any(map(payoff.is_layer_name, others.split()))


@pytest.mark.parametrize("dynamic", [False, True])
def test_other_ops_count_by_the_bytes_that_they_move(dynamic):
    large = torch.randn(128, 128)
    assert reasons(lambda x: x.sin(), large, dynamic=dynamic) == [None]
    (reason,) = reasons(lambda x: x.T[:2].sin() * x.size(0), large, dynamic=dynamic)
    assert reason.startswith("it has no convolution or matrix product, and moves only")


@pytest.mark.parametrize("everything", [False, True])
def test_a_small_graph_stays_in_torch_unless_everything_is_asked_for(programs, everything):
    x, options = torch.randn(5), {"everything": everything}
    fast = torch.compile(lambda x: x.tanh() + 1, backend="tinyconv", options=options)
    assert_close(fast(x), x.tanh() + 1)
    assert bool(programs) == everything
