"""Modules with branches, loops, and sizes or numbers from the data, against eager torch."""

import pytest
import torch
import torchvision
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as torch_map
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import tinyconv as tc
from tests.helpers import assert_close, slow_except


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.linear, self.conv = function, nn.Linear(4, 4), nn.Conv1d(1, 2, 3)
        self.register_buffer("chosen", torch.tensor([True, False, True, True]))
        self.requires_grad_(False)

    def forward(self, x):
        return self.function(self, x)


def samples(rows=6):
    """Inputs of which some, none, all and one row start with a positive element."""
    some, none, every, one = torch.randn(4, rows, 4, generator=torch.Generator().manual_seed(rows))
    one = -one.abs()
    one[:1] *= -1
    return some, -none.abs(), every.abs(), one


def assert_agrees(program, module, inputs):
    for x in inputs:
        for got, want in zip(tree_leaves(program(x)), tree_leaves(module(x)), strict=True):
            want = torch.as_tensor(want)
            assert tuple(got.shape) == want.shape
            assert_close(got, want)


def masks(self, x):
    mask = x[:, 0] > 0
    kept, count = self.linear(x[mask]), mask.sum().item()
    best = kept.topk(min(2, kept.shape[0]), 0)[0]
    weights = self.linear.weight[self.chosen]
    filled = torch.ones_like(kept) + torch.zeros(kept.shape[0], 1) + x[mask, :1] / kept.numel()
    return best, x.nonzero()[:count], x @ weights.T, filled, self.conv(kept[:, None])


def selections(self, x):
    levels = (x * 2).long()
    values, inverse, counts = levels.unique(return_inverse=True, return_counts=True)
    y = x.clone()
    y[x > 0] = x.masked_select(x > 0).cumsum(0)
    return values, inverse, counts, x.repeat_interleave(levels[:, 0].relu(), 0), y


def numbers(self, x):
    n, top, is_positive = (x[:, 0] > 0).sum().item(), x.max().item(), (x.min() > 0).item()
    first, second = (x[0, :2] * 2).long().tolist()
    k = torch.sym_min(n, 3)
    as_sizes = torch.full((n,), top), x[first:second], x.flatten()[1 : n - 2], x.topk(k)[0]
    as_numbers = x * top + n // 2 - first % 3, x.double() < top / 3, x + torch.sym_int(top * 3)
    ranges = torch.arange(n) * (top + 1), torch.arange(first, second + 4)
    y = x.clone()
    y[n // 2 - 1] = x[0]
    return as_sizes, as_numbers, ranges, y, x[n // 2 - 2], torch.full((2,), is_positive), n


def branches(self, x):
    kept = x[x[:, 0] > 0]

    def inner(y):
        return torch.cond(y.sum() > 9, lambda: self.linear(y).addcmul(y, y), lambda: y[:2] * 2)

    by_size = torch.cond(kept.shape[0] > 1, inner, lambda y: y[y[:, 1] < 0] - 1, (kept,))
    known = torch.cond(self.chosen.sum() > 1, lambda: x + 1, lambda: x - 1)
    return by_size + torch.ones_like(by_size), known


def loops(self, x):
    def halve(count, y):
        return count + 1, self.linear(y).tanh() * 0.1 + y / 2

    def step(state, row):
        state = torch.cond(row[0] > 0, lambda: self.linear(state) + row, lambda: state * 0.5)
        return state, state.softmax(0)

    count, y = torch.while_loop(lambda _, y: y.abs().max() > 0.4, halve, (torch.tensor(0), x))
    return count, y, scan(step, torch.zeros(4), x, reverse=True)


def more_loops(self, x):
    last, y = torch.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y + x[i] * i), (0, x * 2))
    sums = torch_map(lambda row, scale: (self.linear(row) * scale)[row > 0].sum(), x, x.mean())
    return y * last, sums, associative_scan(lambda a, b: a + b, x, 0, combine_mode="pointwise")


def python_branches(self, x):
    y = self.linear(x) * 0.01 + x
    kept = y[x[:, 0] > 0]
    if not len(kept):
        return torch.zeros(0, 4), y.sum()
    if kept.shape[0] > 4:
        kept = kept[kept[:, 1].argsort()[:4]]
    return kept - kept.max(), y.mean()


FUNCTIONS = masks, selections, numbers, branches, loops, more_loops, python_branches
CASES = {function.__name__: function for function in FUNCTIONS}
IS_OLD_TORCH = torch.__version__ < "2.14"
if IS_OLD_TORCH:  # Its exporter takes no size from the data into a region, and no `item` in one.
    del CASES["branches"], CASES["more_loops"]


@pytest.mark.parametrize("name", slow_except(CASES, "masks", "python_branches"))
def test_a_module_agrees_with_torch(name):
    module, inputs = Net(CASES[name]), samples()
    program = tc.compile(tc.from_torch(module, inputs[0]), checked=True)
    assert_agrees(program, module, inputs)
    result = tc.compare(program, inputs[0])
    assert result.ok, result


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_with_dynamic_sizes(name):
    module = Net(CASES[name])
    program = tc.compile(tc.from_torch(module, samples()[0], shapes=[("n", 4)]), checked=True)
    assert_agrees(program, module, [*samples(), *samples(3), *samples(11)])


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in CASES if x not in ("more_loops", "python_branches")])
def test_a_saved_program(name, tmp_path):
    """torch cannot save a loop that carries a number, nor export a Python `if`."""
    module, inputs = Net(CASES[name]), samples()
    torch.export.save(torch.export.export(module, inputs[:1]), path := tmp_path / "model.pt2")
    assert_agrees(tc.compile(tc.from_torch(path), checked=True), module, inputs)


@pytest.mark.slow
def test_weights_inside_regions_may_be_inputs():
    for function in (loops, python_branches):
        module = Net(function)
        program = tc.compile(tc.from_torch(module, samples()[0], parameters="inputs"))
        module.linear.weight.normal_()
        weights = list(module.parameters())
        assert_agrees(lambda x, p=program, w=weights: p(x, *w), module, samples())


@pytest.mark.slow
def test_the_sides_of_an_if_share_what_comes_before_it():
    def forward(self, x):
        y = self.linear(x)
        kept = y[y > 0]
        return y + kept.max() if kept.numel() else -y

    graph = tc.from_torch(Net(forward), samples()[0])
    assert list(graph.kinds.values()).count("linear") == 1


@pytest.mark.slow
def test_gradients_flow_through_branches_and_masks():
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda: self.linear(x).tanh(), lambda: x * x)
        kept = y[x > 0] * torch.tensor(2.0)
        return y * kept.sum() if len(kept) else -y

    module = Net(forward)
    program = tc.compile(tc.grad(tc.from_torch(module, samples()[0])))
    for x in samples():
        cotangent = torch.randn(6, 4)
        (want,) = torch.autograd.grad(module(x.requires_grad_()), x, cotangent)
        assert_close(program(x.detach(), cotangent), want)


def test_assertions_are_checked_by_each_call():
    def forward(self, x):
        kept, others = x[x[:, 0] > 0], (x[:, 1] > 0).sum().item()
        torch._check(kept.shape[0] == 2)
        torch._check(others <= 4)
        rest = x[x[:, 2] > 0]
        assert rest.shape[0] < 5, "too many"
        return functional.linear(kept.T, torch.eye(2)), rest

    def with_counts(*counts):
        signs = torch.arange(6)[:, None] < torch.tensor([*counts, 0])
        return torch.rand(6, 4) * torch.where(signs, 1, -1)

    module = Net(forward)
    program = tc.compile(tc.from_torch(module, with_counts(2, 1, 1)))
    assert_agrees(program, module, [with_counts(2, 4, 4), with_counts(2, 0, 0)])
    for counts, problem in [
        ((3, 1, 1), r"count|\(2, 4\)"),
        ((2, 5, 1), "asserts that .* <= 4"),
        ((2, 1, 5), r"test_data_dependence.py, line \d+ is False.*too many"),
    ]:
        with pytest.raises(tc.InputError, match=problem):
            program(with_counts(*counts))
    with pytest.raises(tc.GraphError, match="too many"):
        tc.from_torch(module, with_counts(2, 1, 6))


@pytest.mark.slow
def test_a_test_on_a_dynamic_size_inside_a_branch_is_kept():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda: x + 1 if x.shape[0] > 4 else x * 3, lambda: -x)

    module = Net(forward)
    program = tc.compile(tc.from_torch(module, samples()[0], shapes=[("n", 4)]))
    assert_agrees(program, module, samples(9))
    with pytest.raises(tc.InputError):
        program(samples(3)[2])


@pytest.mark.slow
@pytest.mark.skipif(IS_OLD_TORCH, reason="torch cannot export it")
def test_random_ops_take_sizes_from_the_data():
    def forward(self, x):
        kept = x[x[:, 0] > 0]
        noise = torch.cond(x.sum() > 0, torch.rand_like, torch.zeros_like, (kept,))
        return kept + noise + torch.rand(kept.shape[0], 1)

    program = tc.compile(tc.from_torch(Net(forward), samples()[0], shapes=[("n", 4)]))
    for x in samples(5):
        noise = program(x) - x[x[:, 0] > 0]
        assert ((noise > 0) & (noise < 2)).all()


@pytest.mark.slow
def test_nms_may_keep_no_box_unless_the_user_has_exported_it():
    def forward(self, x):
        x = x[x[:, 0] > 0]
        return x[torchvision.ops.nms(x.cumsum(1), x[:, 0], 0.5)]

    module, (some, none, _, one) = Net(forward), samples()
    assert_agrees(tc.compile(tc.from_torch(module, some)), module, [some, none, one])
    with pytest.raises(tc.InputError, match="import the module itself"):
        tc.compile(tc.from_torch(torch.export.export(module, (some,))))(one)


# These stand in for the ends of YOLO, SuperPoint and SAM's image encoder.


def yolo(self, x):
    predictions = torch.cat([x * 4, (self.linear(x) + 3 * x[:, :1]).sigmoid()], 1)
    predictions = predictions[predictions[:, 4:].amax(1) > 0.6]
    if not predictions.shape[0]:
        return [torch.zeros(0, 6)]
    centres, sizes, scores = predictions.split((2, 2, 4), 1)
    boxes = torch.cat([centres - sizes.abs() - 4, centres + sizes.abs() + 4], 1)
    best, label = scores.max(1, keepdim=True)
    found = torch.cat([boxes, best, label.float()], 1)[best.view(-1) > 0.7]
    kept = torchvision.ops.nms(found[:, :4] + found[:, 5:] * 100, found[:, 4], 0.3)
    return [found[kept[:10]]]


def superpoint(self, x):
    scores = x.reshape(1, 1, -1, 8)
    peaks = torch.where(functional.max_pool2d(scores, 3, 1, 1) == scores, scores, 0)[0, 0]
    points = torch.nonzero(peaks > 0.1)
    strengths = peaks[tuple(points.t())]
    if len(points) > 5:
        strengths, order = strengths.topk(5)
        points = points[order]
    grid = (points.flip(1).float() / 8 - 0.5).view(1, 1, -1, 2)
    features = self.linear(x).reshape(1, 4, -1, 2)
    described = functional.grid_sample(features, grid, align_corners=True).reshape(4, -1)
    return points, strengths, functional.normalize(described, dim=0)


def sam(self, x):
    queries = self.linear(x).reshape(-1, 4, 4, 4)
    offsets = torch.arange(4)[:, None] - torch.arange(4) + 3
    table = torch.cat([self.linear.weight, -self.linear.weight])[offsets.long()]
    rows = torch.einsum("bhwc,hkc->bhwk", queries, table)
    columns = torch.einsum("bhwc,wkc->bhwk", queries, table)
    tokens = queries.flatten(1, 2)
    logits = (tokens @ tokens.mT).view(-1, 4, 4, 4, 4) + rows[..., None] + columns[..., None, :]
    attended = logits.view(-1, 16, 16).softmax(-1) @ tokens
    return torch.repeat_interleave(attended, 2, dim=0)


@pytest.mark.slow
@pytest.mark.parametrize("function", [yolo, superpoint, sam])
def test_the_ends_of_real_models(function):
    module, inputs = Net(function), samples(32)
    assert_agrees(tc.compile(tc.from_torch(module, inputs[0]), checked=True), module, inputs)
