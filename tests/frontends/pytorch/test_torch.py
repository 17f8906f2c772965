import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tinyconv as tc
from benchmarks import networks
from tests.helpers import Lambda, assert_close, slow_except


def assert_imports(module, *inputs):
    program = tc.compile(tc.from_torch(module, *inputs))
    for reference in (None, module):
        result = tc.compare(program, reference=reference)
        assert result.ok, result
    return program


SMALL = {"dcgan": (2, 100, 1, 1), "fsrcnn": (1, 1, 12, 20), "hifigan_v3": (1, 80, 3)}


@pytest.mark.parametrize("name", slow_except(networks.NETWORKS, "fsrcnn"))
def test_benchmark_network(name):
    network, x = networks.build(networks.NETWORKS[name][0], SMALL.get(name, (2, 3, 64, 64)))
    result = tc.compare(tc.compile(tc.from_torch(network, x)), x)
    assert result.ok, result


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*(weight_norm|during export)")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=2, groups=2), (4, 11)),
        (lambda: nn.Conv2d(4, 6, 3, padding=(1, 2), padding_mode="circular"), (2, 4, 6, 7)),
        (lambda: nn.ConvTranspose3d(4, 6, 3, 2, 1, 1, 2, dilation=2).double(), (1, 4, 3, 4, 5)),
        (lambda: nn.Sequential(nn.ZeroPad2d((1, 0, 2, 1)), nn.ReflectionPad2d(2)), (1, 2, 5, 5)),
        (lambda: nn.Sequential(nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(2, ceil_mode=True)), (3, 13)),
        (lambda: nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d((2, 3))), (3, 8, 12)),
        (lambda: nn.Sequential(nn.ReLU6(True), nn.Dropout(), nn.Hardtanh()).eval(), (3, 8)),
        (lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(8, affine=False)).eval(), (3, 2, 4)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 3)), (1, 3, 9)),
        (lambda: Lambda(lambda x: torch.where(x > 0.2, x, -3 * x).masked_fill(x < -1, 7)), (40,)),
        (lambda: Lambda(lambda x: x + torch.tensor([1 / 3], dtype=torch.float64)), (4,)),
        (lambda: nn.utils.spectral_norm(nn.Conv1d(3, 4, 3)).eval(), (1, 3, 9)),
        (lambda: nn.utils.weight_norm(nn.ConvTranspose1d(3, 4, 3)), (1, 3, 9)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), (2, 5, 8)),
        (lambda: Lambda(lambda x: (1 - x).add_(x, alpha=3).mean((2,)).unsqueeze(0) / 2), (2, 3, 4)),
        (lambda: Lambda(lambda x: torch.cat([x.flip(1), -x.clamp(min=0.5)], 1).view(-1)), (2, 3)),
    ],
)
def test_layer(make, shape, rng):
    module = make()
    dtype = next((p.dtype for p in module.parameters()), torch.float32)
    assert_imports(module, torch.randn(shape, dtype=dtype))


def test_results_keep_the_modules_structure(rng):
    module = Lambda(lambda x, w: {"y": functional.conv1d(x, w), "more": [x + 1, (x.relu(),)]})
    x, w = torch.randn(1, 2, 7), torch.randn(3, 2, 3)
    got = assert_imports(module, x, w)(x, w)
    assert list(got) == ["y", "more"] and isinstance(got["more"][1], tuple)
    assert_close(got["y"], module(x, w)["y"])


def test_nodes_keep_their_names_and_weights_their_values(rng):
    module = nn.Sequential(nn.Sequential(nn.Conv2d(2, 3, 3)), nn.ReLU())
    x = torch.randn(1, 2, 5, 5)
    graph, before = tc.from_torch(torch.export.export(module, (x,))), module(x).detach()
    nn.init.normal_(module[0][0].weight)
    program = tc.compile(graph, algorithms={"0.0": "im2col"})
    assert_close(program(x), before)
    assert tc.compare(program).ok and not tc.compare(program, reference=module).ok


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.BatchNorm1d(3), r"\.eval\(\)"),
        (Lambda(lambda x: x.logcumsumexp(0).median(0)[0]), "logcumsumexp.*median"),
    ],
)
def test_unsupported_modules(module, message):
    with pytest.raises(tc.UnsupportedError, match=message):
        tc.from_torch(module, torch.randn(2, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.ReLU(),), "example"),
        ((np.tanh, torch.randn(2)), "nn.Module"),
        ((nn.Linear(3, 4), torch.randn(2, 5)), "cannot export Linear"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tc.GraphError, match=message):
        tc.from_torch(*arguments)


def test_a_fresh_layer_imports_in_training_mode(rng):
    assert_imports(
        nn.Sequential(nn.Conv2d(2, 3, 3), nn.InstanceNorm2d(3), nn.Dropout(0)),
        torch.randn(1, 2, 6, 6),
    )


def test_a_saved_program(tmp_path, rng):
    module, x = nn.Sequential(nn.Conv1d(2, 3, 3), nn.SiLU()), torch.randn(1, 2, 9)
    torch.export.save(torch.export.export(module, (x,)), path := tmp_path / "model.pt2")
    assert_close(tc.compile(tc.from_torch(path))(x), module(x).detach())
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(tc.GraphError, match="cannot read"):
        tc.from_torch(str(path))


def test_arguments_in_the_modules_own_form(rng):
    module = Lambda(lambda pair, gain: (pair["a"] + pair["b"]) * gain)
    pair = {"a": torch.randn(3), "b": torch.randn(3)}
    program = tc.compile(tc.from_torch(module, pair, 2))
    assert_close(program({"b": pair["b"], "a": pair["a"]}, 2), module(pair, 2))
    assert tc.compare(program).ok
    with pytest.raises(tc.InputError, match="was 2 on import"):
        program(pair, 3)


class Standardised(nn.Conv2d):
    """Its weights, its padding and its grid come from ops that tinyconv does not have."""

    def forward(self, x):
        weight = (self.weight - self.weight.median()) / self.weight.flatten(1).cumsum(1).std()
        pad = int(np.ceil(x.shape[-1] / 4))
        y = functional.conv2d(x, weight, padding=pad)
        rows, columns = torch.meshgrid(*map(torch.arange, y.shape[2:]), indexing="ij")
        return y + torch.atan2(rows, columns + 1) * torch.ones_like(y).tril()


def test_constants_are_evaluated_whatever_ops_they_use(rng):
    assert_imports(Standardised(2, 3, 3), torch.randn(1, 2, 6, 6))


@pytest.mark.parametrize(
    "draw",
    [
        lambda w: functional.scaled_dot_product_attention(w, w, w, dropout_p=0.5),
        lambda w: functional.rrelu(w, training=True),
    ],
)
def test_random_ops_with_no_converter_are_not_folded(draw):
    module = Lambda(lambda x: x * draw(module.weight))
    module.weight = nn.Parameter(torch.randn(1, 3, 3), requires_grad=False)
    with pytest.raises(tc.UnsupportedError):
        tc.from_torch(module, torch.randn(3))


def test_celu_and_elu_with_negative_parameters():
    module = Lambda(lambda x: (functional.celu(x, -0.5), torch.ops.aten.elu(x, 0.7, 1.5, -2)))
    x = torch.tensor([-1.0, 1.0])
    assert_close(assert_imports(module, x)(x)[0], [-3.194528, 1])


def test_a_fill_takes_the_dtype_of_what_it_fills():
    module, x = Lambda(lambda x: x.masked_fill(x < 0, 2.5)), torch.tensor([2**40 + 1, -1])
    assert tc.compile(tc.from_torch(module, x))(x).tolist() == [2**40 + 1, 2]


def test_a_module_means_what_it_does_at_its_examples_strides(rng):
    def forward(x):
        y = module.conv(x)
        y.contiguous().relu_()  # a copy, so y stays as it is
        return y.permute(0, 2, 3, 1).view(2, -1), functional.interpolate(x, scale_factor=(30, 2.1))

    module = Lambda(forward)
    module.conv, x = nn.Conv2d(4, 4, 1), torch.randn(2, 5, 6, 4).permute(0, 3, 1, 2)
    program = tc.compile(tc.from_torch(module, x))
    for got, want in zip(program(x), module(x), strict=True):
        assert_close(got, want.detach())
    assert tc.compare(program).ok


def test_a_write_to_a_broadcast_is_refused():
    with pytest.raises(tc.UnsupportedError, match="share memory"):
        tc.from_torch(Lambda(lambda x: (x * 2).expand(3, 4).fill_(1.5) + x), torch.randn(4))


def test_later_training_changes_neither_the_graph_nor_its_origin():
    module = nn.Sequential(nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)).eval()
    with torch.no_grad():  # The two weights differ only in their last rows.
        module[1].weight[:2] = module[0].weight[:2]
    x = torch.randn(1, 3, 8, 8)
    want = module(x).detach()
    graph = tc.from_torch(module, x)
    for tensor in module.state_dict().values():
        tensor.add_(1)
    assert_close(tc.compile(graph)(x), want)
    assert_close(graph.origin.run([x], "float32")[0], want)
