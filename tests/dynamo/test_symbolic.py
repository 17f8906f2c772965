"""Sizes that Dynamo leaves symbolic."""

import random
import warnings

import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.dynamo.test_training import alike
from tests.helpers import Lambda, assert_close
from tinyconv.dynamo import calling, payoff

SHAPES = [(2, 3, 20, 24), (3, 3, 17, 31), (5, 3, 40, 9), (2, 3, 20, 24), (4, 3, 8, 11)]


def network():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(nn.Conv2d(16, 16, 3, padding=1), Lambda(lambda x: x.view(x.size(0), 16, -1).softmax(-1))),
    ).eval()


@torch.no_grad()
@pytest.mark.parametrize(("dynamic", "count"), [(True, 1), (None, 2)])
@pytest.mark.parametrize("options", [{}, {"freezing": True}])
def test_one_program_serves_every_size(programs, dynamic, count, options):
    module = network()
    fast = torch.compile(module, backend="tinyconv", dynamic=dynamic, options=options)
    for shape in SHAPES:
        got, want = fast(x := torch.randn(shape)), module(x)
        assert_close(got, want)
        assert got.stride() == want.stride()
    assert len(programs) == count


@torch.no_grad()
def test_each_memory_format_keeps_its_strides(programs):
    module = network()[:4]
    fast = torch.compile(module, backend="tinyconv", dynamic=True)
    for shape in SHAPES:
        for form in (torch.contiguous_format, torch.channels_last):
            x = torch.randn(shape).contiguous(memory_format=form)
            assert_close(fast(x), module(x))
            assert fast(x).stride() == module(x).stride()
    assert len(programs) == 2


@torch.no_grad()
def test_new_weights_are_noticed(programs):
    fast = torch.compile(module := network(), backend="tinyconv", dynamic=True)
    for shape in SHAPES[:3]:
        module[0].weight.data[0, 0] += 1
        assert_close(fast(x := torch.randn(shape)), module(x))


@torch.no_grad()
def test_sizes_that_torch_refuses_raise_its_error(programs):
    fast = torch.compile(nn.Conv1d(3, 4, 5), backend="tinyconv", dynamic=True)
    fast(torch.randn(2, 3, 9))
    with pytest.raises(RuntimeError, match="ernel size"):
        fast(torch.randn(2, 3, 4))


@torch.no_grad()
def test_a_graph_with_writes_views_and_ops_in_torch_is_compiled_once(programs):
    def function(x):
        y = conv(x.add_(1)).sort()[0]
        return y[..., 1 : x.shape[2] // 2].tanh(), y.view(len(x), -1), x.shape[2] - 1

    fast, conv = torch.compile(function, backend="tinyconv", dynamic=True), nn.Conv1d(3, 4, 2)
    with pytest.warns(UserWarning, match="sort"):
        for shape in [(2, 3, 9), (5, 3, 14), (4, 3, 11)]:
            twin = (x := torch.randn(shape)).clone()
            got, want = fast(x), function(twin)
            torch.testing.assert_close((x, *got), (twin, *want), check_stride=True)
    assert plans_made() == 1


@torch.no_grad()
@pytest.mark.filterwarnings("error:tinyconv")
def test_a_filter_of_dynamic_size_is_compiled_for_each():
    fast = torch.compile(lambda x, w: torch.conv1d(x, w).relu(), backend="tinyconv")
    for taps in (2, 3, 5):
        x, weight = torch.randn(1, 3, 9), torch.randn(4, 3, taps)
        assert_close(fast(x, weight), torch.conv1d(x, weight).relu())
    assert all(graph.programs and not graph.ops_in_torch for graph in tc.explain().graphs)
    assert "a new size needs a new plan: conv1d" in str(tc.explain())


@torch.no_grad()
def test_a_head_that_picks_one_map_for_each_box_generalises():
    def function(x, labels):
        maps = conv(x).sigmoid()[torch.arange(len(x)), labels]
        return maps[:, None].split([len(labels)])

    fast, conv = torch.compile(function, backend="tinyconv"), nn.Conv1d(3, 4, 2)
    for boxes in (10, 9, 8, 7):
        x, labels = torch.randn(boxes, 3, 5), torch.randint(4, (boxes,))
        torch.testing.assert_close(fast(x, labels), function(x, labels))
    assert plans_made() <= 2


@torch.no_grad()
def test_a_result_of_one_channel_has_the_strides_of_torchs_kernel():
    """At symbolic strides, torch predicts channels-last here, and its kernels do not give that."""

    def function(x):
        pooled = nn.functional.avg_pool2d(x.to(memory_format=torch.channels_last), 3, 2, 1)
        return nn.functional.celu(pooled.tanh(), -0.5)

    fast = torch.compile(function, backend="tinyconv")
    for x in torch.randn(1, 1, 7, 9), torch.randn(1, 1, 7, 11)[..., :9]:
        assert fast(x).stride() == function(x).stride()


@torch.no_grad()
def test_a_mask_in_the_channels_last_format_generalises():
    module = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Sigmoid())
    fast = torch.compile(module, backend="tinyconv", dynamic=True)
    for shape in (2, 3, 9, 8), (4, 3, 5, 7):
        x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
        assert_close(fast(x), module(x))
        assert fast(x).stride() == module(x).stride()
    assert plans_made() == 1


def plans_made():
    return sum(graph.plans["compiled"] + graph.plans["cached"] for graph in tc.explain().graphs)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(4, 2))

    def forward(self, x):
        pooled = self.norm(self.conv(x)).relu_().mean((2, 3), keepdim=True)
        return self.head(pooled[:, :].view(x.size(0), -1))


def train_on(shapes):
    def use(module, run):
        losses = [run(torch.randn(shape)).square().mean() for shape in shapes]
        sum(losses).backward()
        with torch.profiler.profile() as profile:
            for shape in shapes:
                run(torch.randn(shape))
        assert any("conv" in event.name for event in profile.events()) == (run is module)
        return losses

    alike(Classifier(), use)


def test_any_batch_trains_with_the_programs_of_the_first(programs):
    train_on([(size, 3, 6, 6) for size in (4, 3, 1, *range(5, 13), 40)])
    assert len(programs) == 2  # forward and backward


def test_training_generalises_at_the_first_change_of_a_picture(programs):
    train_on([(2 + n % 3, 3, 5 + n, 19 - n) for n in range(11)])
    assert len(programs) == 4


@torch.no_grad()
def test_a_far_larger_batch_gets_a_plan_that_is_tuned_for_it():
    fast = torch.compile(module := network(), backend="tinyconv")
    for size in (2, 12, 3, 20):
        assert_close(fast(x := torch.randn(size, 3, 8, 8)), module(x))
    assert plans_made() == 2


@torch.no_grad()
def test_a_number_that_only_looks_like_the_batch():
    def function(x):
        return torch.conv1d(x, weight).view(4, -1) + torch.ones(4, 1).cumsum(0)

    fast, weight = torch.compile(function, backend="tinyconv"), torch.randn(4, 3, 2)
    for size in (4, 6, 4, 2):
        assert_close(fast(x := torch.randn(size, 3, 5)), function(x))


@torch.no_grad()
def test_a_size_that_depends_on_how_floats_round():
    conv = nn.Conv1d(3, 3, 3)
    module = nn.Sequential(nn.Upsample(scale_factor=2.1, mode="linear"), conv)
    fast = torch.compile(module, backend="tinyconv", dynamic=True)
    with warnings.catch_warnings(action="ignore"):
        for length in (9, 10, 30, 17):
            assert_close(fast(x := torch.randn(2, 3, length)), module(x))
    assert plans_made() == 1 and tc.explain().graphs[0].programs


@torch.no_grad()
def test_a_float_that_changes_becomes_an_input():
    def function(x, gain):
        return (torch.conv1d(x, weight) * gain).tanh()

    fast, weight = torch.compile(function, backend="tinyconv"), torch.randn(4, 3, 2)
    for gain in (0.5, 0.25, -0.75, 1.5, 0.0, 1e-3, float("inf")):
        assert_close(fast(x := torch.randn(1, 3, 5), gain), function(x, gain))
    assert plans_made() <= 4  # Two values are built in before one is seen to vary, as is infinity.


@pytest.mark.parametrize(
    "scaled",
    [
        lambda y, gains: y * torch.from_numpy(gains),
        lambda y, gains: y * gains.sum(),
        lambda y, gains: y * random.random(),
    ],
    ids=["array", "scalar", "draw"],
)
@pytest.mark.parametrize("count", [1, 4])
@torch.no_grad()
def test_what_dynamo_makes_a_tensor_of_is_no_constant(scaled, count, rng):
    def function(x, gains):
        return scaled(torch.conv1d(x, weight), gains)

    fast, weight = torch.compile(function, backend="tinyconv"), torch.randn(4, 3, 2)
    for seed in range(3):
        x, gains, results = torch.randn(1, 3, 5), rng.random(count), []
        for run in fast, function:
            random.seed(seed)
            results.append(run(x, gains))
        assert_close(*results)
    assert plans_made()


@torch.no_grad()
def test_a_dry_run_undoes_a_write_to_an_expanded_argument():
    def function(x, counts, level):
        counts += 1
        return torch.conv1d(x, weight) + level.fill_(2) * counts

    fast, weight = torch.compile(function, backend="tinyconv"), torch.randn(4, 3, 2)
    x, counts = torch.randn(1, 3, 5), torch.randn(4)
    with warnings.catch_warnings(action="ignore"):
        got, want = (run(x, counts.clone(), torch.randn(1).expand(4)) for run in (fast, function))
    assert_close(got, want)
    assert plans_made() == 1


@pytest.mark.filterwarnings("ignore:tinyconv")
def test_a_dry_run_undoes_an_assignment_to_data():
    def function(x, level):
        level.data = level.data / 2 + x.mean()
        return conv(x) + level

    fast, conv = torch.compile(function, backend="tinyconv"), nn.Conv1d(3, 4, 2)
    x, level = torch.randn(1, 3, 5), torch.randn(4)
    assert_close(*(run(x, level.clone()).detach() for run in (fast, function)))


@torch.no_grad()
def test_a_size_from_floats_is_pythons_own():
    def function(x):
        return torch.conv1d(x, weight)[..., : int(x.shape[2] * 0.7 * 10) // 10] * 2

    fast, weight = torch.compile(function, backend="tinyconv", dynamic=True), torch.randn(1, 1, 1)
    for length in (10, 30, 90, 20):  # 90 * 0.7 * 10 is less than 90 * 7.
        assert_close(fast(x := torch.randn(1, 1, length)), function(x))
    assert plans_made() == 2


@torch.no_grad()
def test_sizes_that_no_one_plan_serves_do_not_compile_for_ever(monkeypatch):
    monkeypatch.setattr(payoff, "WORTHWHILE_BYTES", 1)
    monkeypatch.setattr(calling, "MOST_FREE_PLANS", 1)
    monkeypatch.setattr(calling, "CALLS_TO_EARN_A_PLAN", 2)

    def function(x, shift):
        return torch.conv1d(x, weight).roll(shift, 2)  # Only a positive integer gets a symbol.

    fast, weight = torch.compile(function, backend="tinyconv", dynamic=True), torch.randn(1, 1, 2)
    with pytest.warns(UserWarning, match="no one plan"):
        for shift, plans in (-2, 1), (-3, 1), (-4, 1), (-3, 2), (-2, 2):
            assert_close(fast(x := torch.randn(1, 1, 9), shift), function(x, shift))
            assert plans_made() == plans
