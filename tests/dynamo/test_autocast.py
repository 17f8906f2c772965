"""Autocast through torch.compile gives eager torch's dtypes, and its values within rounding."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import tinyconv as tc
from tests.dynamo.loops import Around, assert_like_eager, batch, layers_in_torch, steps
from tests.dynamo.test_backend import options_of
from tests.helpers import labels, slow_except
from tinyconv.dynamo.autocast import current_autocast

BOUNDS = {torch.bfloat16: 3e-2, torch.float16: 4e-3}


def network():
    body = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(True), nn.Dropout2d(0.25)
    return nn.Sequential(*body, nn.Conv2d(8, 4, 1), nn.AdaptiveAvgPool2d(2), nn.Linear(2, 5))


def under_autocast(dtype=torch.bfloat16, **options):
    """Gives steps whose backward passes are outside the block."""
    return lambda module, run: steps(module, torch.autocast("cpu", dtype, **options)(run))


@pytest.mark.parametrize("dtype", slow_except(BOUNDS, torch.bfloat16), ids=str)
def test_training(dtype, programs):
    fast = assert_like_eager(network(), use := under_autocast(dtype), BOUNDS[dtype])
    assert [options.precision for options in options_of(programs)] == [str(dtype)[6:]] * 2
    assert not layers_in_torch(lambda: use(None, fast))


@pytest.mark.slow
@torch.no_grad()
def test_inference_in_each_state_in_turn(programs):
    def use(module, run):
        states = [(dtype, True) for dtype in BOUNDS] + [(torch.bfloat16, False)]
        return [torch.autocast("cpu", *state)(run)(batch()) for state in states * 2]

    assert_like_eager(network().eval(), use, BOUNDS[torch.bfloat16])
    assert len(programs) == 3


def in_blocks(module, x):
    with torch.autocast("cpu", torch.float16, cache_enabled=True):
        y = module.inner(x)
        with torch.autocast("cpu", enabled=False):
            z = module.inner(y.float())
        assert (y.dtype, z.dtype) == (torch.float16, torch.float32)
        return module.inner(z).tanh_() + x.float()


@pytest.mark.slow
@pytest.mark.parametrize("is_enabled", [False, True])
def test_blocks_inside_the_graph(is_enabled, programs):
    model = Around(in_blocks, inner=nn.Conv2d(4, 4, 1))
    assert_like_eager(model, under_autocast(enabled=is_enabled), BOUNDS[torch.bfloat16])
    assert [options.precision for options in options_of(programs)] == ["float32"] * 2
    assert not current_autocast()


@pytest.mark.slow
@pytest.mark.parametrize("eager_comes_first", [False, True])
def test_the_cache_of_cast_weights_is_shared_with_eager_calls(eager_comes_first):
    def use(module, run):
        with torch.autocast("cpu"):  # The backward pass is inside too.
            first, second = (module, run) if eager_comes_first else (run, module)
            return steps(module, lambda x: first(x) + second(x.sin()))

    assert_like_eager(Around(in_blocks, inner=nn.Conv2d(4, 4, 1)), use, BOUNDS[torch.bfloat16])


@pytest.mark.slow
@torch.no_grad()
def test_a_block_takes_its_dtype_from_a_disabled_one_around_the_call():
    conv = nn.Conv2d(3, 2, 1)

    @torch.compile(backend="tinyconv")
    def fast(x):
        with torch.autocast("cpu"):
            return conv(x)

    for dtype in BOUNDS:
        with torch.autocast("cpu", dtype, enabled=False):
            assert fast(batch()).dtype == dtype


def test_a_norm_is_still_folded_into_its_convolution():
    model = network()[:2].eval()
    model[0].half()
    program = tc.compile(tc.from_torch(model, x := batch().half()))
    assert set(labels(program, "fold_batch_norm")) <= {"cast", "conv", "copy"}
    torch.testing.assert_close(program(x), model(x).detach(), atol=2e-3, rtol=2e-3)


def composite(module, x):
    """Autocast has rules for the parts of the first three, and for the whole of the last."""
    y = torch.einsum("nchw,dc->ndhw", x.float(), module.matrix)
    padded = functional.pad(y, (1, 1, 1, 1), "reflect")
    cubed = torch.linalg.matrix_power(module.matrix, 3)
    inverse = torch.linalg.inv(cubed + 3 * torch.eye(4))
    return padded * inverse[0, :, None, None] + cubed.mean()


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
def test_ops_that_autocast_enters(trains):
    model = Around(composite, matrix=nn.Parameter(torch.randn(4, 4) / 3))
    with torch.set_grad_enabled(trains):
        assert_like_eager(model, under_autocast(), BOUNDS[torch.bfloat16], warns=True)


@pytest.mark.filterwarnings("ignore:tinyconv")
@torch.no_grad()
def test_an_op_in_torch_is_replayed_in_its_own_state():
    def function(x):
        with torch.autocast("cpu"):
            inside = torch.linalg.matrix_exp(x), torch.inner(x, x.sort()[0]).logcumsumexp(0)
        return *inside, torch.linalg.matrix_exp(x), functional.conv1d(x[None], x[..., None])

    fast, x = torch.compile(function, backend="tinyconv"), torch.randn(4, 4) / 2
    for _ in range(2):
        got, want = fast(x), function(x)
        torch.testing.assert_close(got, want, atol=3e-2, rtol=2e-2)
        assert torch.equal(got[0], want[0]) and torch.equal(got[2], want[2])


NORMS = {
    "batch": lambda: nn.BatchNorm2d(4),
    "frozen": lambda: nn.BatchNorm2d(4).eval(),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "layer": lambda: nn.LayerNorm(4),
    "prelu": lambda: nn.PReLU(4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_takes_a_half_beside_its_float32_parameters(name, programs):
    model = Around(lambda module, x: module.norm(x), norm=NORMS[name]())
    model.first.bias = None  # Its gradient would be only the rounding errors.
    assert_like_eager(model, under_autocast(torch.float16), BOUNDS[torch.float16])
    assert len(programs) == 2


@pytest.mark.slow
def test_statistics_beyond_the_range_of_float16():
    def use(module, run):
        return under_autocast(torch.float16)(module, lambda x: run(x * 1000))

    assert_like_eager(network(), use, BOUNDS[torch.float16])


@pytest.mark.slow
def test_a_gradient_scaler_skips_the_steps_that_overflow():
    def use(module, run):
        optimiser = torch.optim.SGD(module.parameters(), 0.05)
        scaler, scales = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-16), []
        for _ in range(4):
            optimiser.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = functional.mse_loss(run(batch()), torch.randn(4, 4, 2, 5))
            scaler.scale(loss).backward()
            scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(module.parameters(), 0.1)
            scaler.step(optimiser)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [2.0**24, 2.0**8, 2.0**8, 2.0**8]
        return [loss]

    assert_like_eager(network(), use, BOUNDS[torch.float16])
