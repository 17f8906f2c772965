"""Checks what tinyconv assumes of torch's private parts, and that only one package uses them.

On a new release of torch, a failure here points to the part of tinyconv/torch_internals to mend.
"""

import ast
import inspect
import operator
import pkgutil
import re
import subprocess
import sys
import tomllib
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import pytest
import sympy
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tinyconv
from tinyconv import torch_internals as internals
from tinyconv.torch_internals import NEWEST_TORCH, OLDEST_TORCH, PatchPoint

PACKAGE = Path(tinyconv.__file__).parent
aten = torch.ops.aten


def test_this_release_of_torch_is_a_known_one():
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    assert OLDEST_TORCH <= release <= NEWEST_TORCH, (
        f"tinyconv uses private parts of torch, and knows them only from {OLDEST_TORCH} to "
        f"{NEWEST_TORCH}, but this is torch {torch.__version__}. Make the rest of this file, "
        "tests/frontends/pytorch and tests/dynamo pass. Then widen that range, in "
        "tinyconv/torch_internals and in pyproject.toml."
    )


def test_pyproject_allows_just_the_known_releases():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    bound = "torch>={}.{},<{}.{}".format(*OLDEST_TORCH, NEWEST_TORCH[0], NEWEST_TORCH[1] + 1)
    assert bound in project["dependencies"]


def test_importing_tinyconv_does_not_import_torch():
    code = "import sys, tinyconv; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, check=True)


# No other package touches a private part.


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@cache
def private_attributes_of_torch():
    """Returns the private names that torch's objects have, of the kinds that tinyconv handles."""
    tensor, op = torch.ones(1), aten.add.Tensor
    objects = [torch, torch.cuda, forward_ad, tensor, tensor.untyped_storage(), nn.Module(), op]
    objects += [torch.export.ExportedProgram, torch.autograd.Function]
    names = {name for thing in objects for name in dir(thing) if is_private(name)}
    return names | {"_guards_code", "_expr", "_forward_cls"}


def private_uses(source):
    """Returns what the source uses of torch's private parts, and of the means to patch torch."""
    tree, attributes = ast.parse(source), private_attributes_of_torch()
    paths, from_torch, uses = [], {"torch"}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                paths.append(prefix + alias.name)
                if paths[-1].partition(".")[0] == "torch":
                    from_torch.add(alias.asname or alias.name)
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name):
                first, *rest = ast.unparse(node).split(".")
                if first in from_torch and all(map(str.isidentifier, rest)):
                    paths.append(".".join(["torch", *rest]))
                elif name in attributes and ast.unparse(owner) not in ("self", "cls"):
                    uses.add(name)
            case ast.Call(ast.Name("getattr" | "setattr" | "hasattr"), [_, ast.Constant(name), *_]):
                uses |= {name} & attributes
    for path in paths:
        package, *parts = path.split(".")
        if package == "torch":
            uses.update(part for part in parts if is_private(part) or part == "experimental")
        elif package == "unittest":
            uses.add("mock")
    return uses


@pytest.mark.parametrize(
    ("source", "uses"),
    [
        ("from torch.utils import _pytree as trees", {"_pytree"}),
        ("import torch.fx.experimental.sym_node", {"experimental"}),
        ("import torch as t; t.cuda._anything(1)", {"_anything"}),
        ("x.grad._version + getattr(op, '_schema')", {"_version", "_schema"}),
        ("from unittest.mock import patch", {"mock"}),
        ("import torch; torch.__version__, self._version, pair._replace(a=1)", set()),
    ],
)
def test_the_search_for_private_parts(source, uses):
    assert private_uses(source) == uses


def test_no_other_module_touches_a_private_part():
    offenders = {}
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("torch_internals/*.py")):
        if path.parent.name != "torch_internals" and (
            uses := private_uses(path.read_text("utf-8"))
        ):
            offenders[path.relative_to(PACKAGE).as_posix()] = uses
    assert not offenders, "put each of these behind a function in tinyconv/torch_internals"


# Each private part is there, and behaves as assumed.


def test_pytrees():
    x = torch.ones(1)
    tree = [1, {"x": x}]
    leaves, structure = internals.tree_flatten(tree)
    assert leaves == internals.tree_leaves(tree) == [1, x]
    assert isinstance(structure, internals.TreeSpec)
    assert internals.is_container(type(tree)) and not internals.is_container(torch.Tensor)
    assert internals.close_container(type(tree), *internals.open_container(tree)) == tree
    assert structure.unflatten("ab") == ["a", {"x": "b"}]
    assert structure.flatten_up_to([(1, 2), {"x": 3}]) == [(1, 2), 3]
    assert internals.tensors_in(tree) == [x]
    assert internals.map_tensors(len, tree) == internals.tree_map(int, tree) == [1, {"x": 1}]
    assert list(internals.leaves_by_path(tree)) == ["[0]", "[1]['x']"]


def test_tensors():
    x, y = torch.zeros(4), torch.zeros(4)
    before = internals.version_of(x)
    internals.copy_all([x[:2]], [torch.ones(2)])
    assert x.tolist() == [1, 1, 0, 0] and internals.version_of(x) > before
    with torch.inference_mode():
        assert internals.version_of(torch.zeros(1)) == 0
    assert internals.view_base(x[1:]) is x and internals.view_base(x) is None
    assert internals.storage_id(x[1:]) == internals.storage_id(x) != internals.storage_id(y)
    assert internals.has_storage(x)
    assert not torch.vmap(lambda row: torch.tensor(internals.has_storage(row)))(x).any()


def test_watching_metadata():
    zeros = torch._efficientzerotensor(3)
    assert internals.is_zero_tensor(zeros) and not internals.is_zero_tensor(torch.zeros(3))
    assert not internals.watch_metadata([torch.zeros(3)])(zeros)
    x, y = torch.randn(2, 3), torch.randn(4)
    looks_the_same = internals.watch_metadata([x, y])
    assert looks_the_same(x.clone(), y)
    others = [x[:1], torch.randn(3, 2).t(), x.double(), x.to("meta"), torch._neg_view(x)]
    others += [nn.Parameter(x, requires_grad=False), x.clone().requires_grad_()]
    assert not any(looks_the_same(other, y) for other in others)


def test_modules_and_hooks():
    norm = nn.BatchNorm1d(2)
    assert all(type(vars(norm)[name]) is dict for name in internals.MODULE_REGISTRIES)
    internals.buffer_registry(norm)["running_mean"] = None
    assert norm.running_mean is None

    everywhere = nn.modules.module
    for is_hooked, register in [
        (lambda: internals.has_backward_hook(norm), norm.register_full_backward_hook),
        (lambda: internals.has_backward_hook(norm), norm.register_full_backward_pre_hook),
        (lambda: internals.has_gradient_hook(norm.weight), norm.weight.register_hook),
        (internals.has_global_backward_hook, everywhere.register_module_full_backward_pre_hook),
    ]:
        assert not is_hooked()
        with register(print):
            assert is_hooked()


def test_autograds_modes():
    assert not internals.is_forward_ad_active() and not internals.has_saved_tensors_hooks()
    with forward_ad.dual_level(), torch.autograd.graph.saved_tensors_hooks(id, id):
        assert internals.is_forward_ad_active() and internals.has_saved_tensors_hooks()
    decorated = torch.no_grad()(lambda: sys._getframe(1))
    assert internals.is_in_grad_mode_switch(decorated())
    assert not internals.is_in_grad_mode_switch(sys._getframe())
    are_unchanged = internals.watch_global_settings()
    with torch.set_grad_enabled(not torch.is_grad_enabled()):
        assert not are_unchanged()
    assert are_unchanged()


@torch.enable_grad()
def test_what_a_backward_pass_can_learn():
    seen = []

    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, no_tensor, *terms):
            ctx.save_for_backward(*terms)
            return sum(terms)

        @staticmethod
        def backward(ctx, dy):
            requested = [internals.is_gradient_requested(ctx, n) for n in range(3)]
            seen.append((internals.backward_retains_graph(), requested))
            if not internals.backward_retains_graph():
                internals.release_saved_tensors(ctx)
                with pytest.raises(RuntimeError, match="a second time"):
                    _ = ctx.saved_tensors
            return None, dy, dy, None

    a, b = (torch.ones((), requires_grad=True) for _ in range(2))
    y = Sum.apply(None, a, b * 2, torch.ones(()))
    assert internals.function_of_node(y.grad_fn) is Sum
    torch.autograd.grad(y, a, retain_graph=True)
    torch.autograd.grad(y, b, retain_graph=True)
    y.backward()
    assert seen == [
        (True, [True, False, False]),
        (True, [False, True, False]),
        (False, [True, True, False]),
    ]


def test_operators_and_their_schemas():
    assert internals.is_op_overload(aten.add.Tensor) and not internals.is_op_overload(aten.add)
    assert internals.is_op(aten.add) and not internals.is_op(torch.add)
    assert internals.is_higher_order_op(torch.ops.higher_order.cond)
    assert not internals.is_scalar_assertion(aten.add.Tensor)
    defaults = internals.argument_defaults(aten.add.Tensor)
    assert list(defaults.items()) == [("self", None), ("other", None), ("alpha", 1)]
    assert internals.mutated_arguments(aten.add_.Tensor, {}) == {"self"}
    for training, mutated in (True, {"running_mean", "running_var"}), (False, set()):
        flags = {"training": training}
        assert internals.mutated_arguments(aten.batch_norm.default, flags) == mutated
    assert internals.returns_alias(aten.t.default) and not internals.returns_alias(aten.neg.default)
    operands = [torch.ones(1, dtype=torch.int32), 2]
    assert internals.elementwise_result_dtype(operands, False) == torch.int32
    assert internals.elementwise_result_dtype(operands, True) == torch.float32


def test_decompositions():
    x = torch.randn(3, 2)
    assert internals.is_composite(aten.linear.default)
    assert not internals.is_composite(aten.addcmul.default)
    torch.testing.assert_close(internals.decomposition_of(aten.linear.default)(x, x), x @ x.T)
    torch.testing.assert_close(internals.decomposition_of(aten.addcmul.default)(x, x, x), x + x * x)
    assert internals.decomposition_of(aten.mm.default) is None

    mean, variance = torch.zeros(2), torch.ones(2)
    *_, new_mean, new_variance = internals.functional_batch_norm(
        x, None, None, mean, variance, True, 1.0, 1e-5
    )
    torch.testing.assert_close((new_mean, new_variance), (x.mean(0), x.var(0)))
    assert not mean.any()


def test_a_mode_below_autograd_sees_whole_ops_and_can_run_them():
    seen = []

    class Listing(internals.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return internals.redispatch(op, args, kwargs or {})

    x = torch.randn(3, 2)
    with internals.below_autograd(), internals.dispatching_to(Listing()):
        y, flat = nn.functional.linear(x, x), x.flatten()
    torch.testing.assert_close(y, x @ x.T)
    assert seen == [aten.linear.default, aten.flatten.using_ints]
    assert internals.view_base(flat) is x


def test_a_mode_can_see_autocast_and_the_parts_of_an_op():
    seen = []

    class Listing(internals.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            with internals.callers_dispatch_state():
                seen.append((op, internals.is_any_autocast_enabled()))
            return op(*args, **kwargs or {})

    x = torch.randn(3, 2)
    with torch.autocast("cpu"), internals.below_autograd(), internals.dispatching_to(Listing()):
        internals.call_composite(aten.dropout.default, (x, 0.5, True), {})
    assert (aten.bernoulli_.float, True) in seen and not internals.is_any_autocast_enabled()
    assert not internals.has_autocast_rule(aten.layer_norm.default, "cpu")
    assert internals.has_autocast_rule(aten.layer_norm.default, "cuda")


# These are the parameters that a replacement passes on or spells out.
PARAMETERS = {
    PatchPoint.CHECK: "error_type cond message",
    PatchPoint.POOLED_SIZE: "inputSize kernelSize pad_l pad_r stride dilation ceil_mode",
    PatchPoint.ALLOWED_OP_TYPES: "self",
    PatchPoint.OVERRIDE_FUNCTION: "self func args kwargs",
    PatchPoint.FILTER_FRAMES: "self user_stack_summary",
}


@pytest.mark.parametrize("point", PatchPoint)
def test_an_attribute_can_be_replaced_and_restored(point):
    original, replacement = point.current(), object()
    had_its_own = point.attribute in vars(pkgutil.resolve_name(point.owner))
    if point in PARAMETERS:
        assert list(inspect.signature(original).parameters) == PARAMETERS[point].split()
    with internals.compile_lock(), internals.patched({point: replacement}):
        assert point.current() is replacement
    assert point.current() == original
    assert had_its_own == (point.attribute in vars(pkgutil.resolve_name(point.owner)))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_torch_still_goes_through_the_attributes_that_are_replaced():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.LSTM(2, 2), nn.GRU(2, 2), nn.RNN(2, 2)])
            self.layers.append(nn.RNN(2, 2, nonlinearity="relu"))

        def forward(self, x, sequence):
            torch._check(x.shape[2] > 2)
            if x.shape[2] % 2 and x.shape[2] > 4:
                x = nn.functional.max_pool2d(x, 2) * int(x.shape[3])
            return x, [layer(sequence[:1])[0] for layer in self.layers]

    reached = set()

    def counting(point):
        original = point.current()
        return lambda *args, **kwargs: reached.add(point) or original(*args, **kwargs)

    names = "SYMBOOL_TO_BOOL SYMINT_TO_BOOL GUARD_INT CHECK POOLED_SIZE ALLOWED_OP_TYPES"
    points = {PatchPoint[name] for name in f"{names} LSTM GRU RNN_TANH RNN_RELU".split()}
    auto = torch.export.Dim.AUTO
    internals.fill_dynamo_tables()
    with internals.patched({point: counting(point) for point in points}):
        examples = torch.ones(1, 1, 7, 6), torch.ones(1, 1, 2)
        torch.export.export(Model(), examples, dynamic_shapes=[{2: auto, 3: auto}, None])
    assert reached == points


def test_symbolic_sizes_in_an_export():
    class Model(nn.Module):
        def forward(self, x):
            assert x.shape[0] % 4 == 1
            return x.nonzero()

    with internals.keeping_small_sizes_symbolic(), internals.allowing_long_products():
        shapes = [{0: torch.export.Dim.AUTO}]
        exported = torch.export.export(Model(), (torch.ones(1),), dynamic_shapes=shapes)
    (placeholder,) = exported.graph.find_nodes(op="placeholder")
    (size,) = placeholder.meta["val"].shape
    symbol = internals.expr_of(size)
    assert isinstance(size, internals.SYMBOLIC_TYPES) and symbol.is_Symbol
    assert internals.original_expr_of(size) == internals.expr_of(size.node) == symbol
    assert internals.hint_of(size) == internals.hint_of(1) == 1
    assert symbol in internals.size_ranges(exported)
    assert any(re.search(r"size\(\)\[0\] % 4", text) for text in internals.guard_texts(exported))

    assert internals.expr_of(size // 2) == internals.sympy_function("FloorDiv")(symbol, 2)
    rewritten = internals.rewrite_integer_node(((size + 1) * size).node, sympy.expand)
    assert (internals.expr_of(rewritten), rewritten.hint) == (symbol**2 + symbol, 2)

    (count, _) = exported.graph.output_node().args[0][0].meta["val"].shape
    assert internals.depends_on_data(count) and not internals.depends_on_data(size)
    assert internals.hint_of(count) is None
    assert any(internals.is_scalar_assertion(node.target) for node in exported.graph.nodes)
    assert internals.is_known_non_negative(count) and internals.is_about_sizes(count - 2 > 0)
    assert not internals.is_known_non_negative(count - 1)
    assert [internals.python_type_of(x) for x in (count, count > 1, 0.5)] == [int, bool, float]
    assert internals.integer_arguments(aten.topk.default) == ["k", "dim"]


def test_exports_hook_on_buffers_can_be_switched_off():
    hooks, counts = nn.modules.module._global_buffer_registration_hooks, []

    class Model(nn.Module):
        def forward(self, x):
            with internals.ignoring_buffer_assignments():
                counts.append(len(hooks))
            counts.append(len(hooks))
            return x + 1

    torch.export.export(Model(), (torch.ones(1),))
    assert counts[0] == 0 < counts[1]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(2, 2, bias=False), nn.Parameter(torch.ones(2))
        self.register_buffer("shift", torch.ones(2))

    def forward(self, x):
        return self.layer(x) * self.gain + self.shift


def compiled_with(inspect_graph, function):
    """Returns the function compiled by a backend that only shows each graph to `inspect_graph`."""
    torch.compiler.reset()
    return torch.compile(function, backend=lambda graph, _: inspect_graph(graph) or graph)


def test_what_dynamo_says_of_a_graphs_inputs():
    facts = {}

    def inspect_graph(module):
        for node in module.graph.find_nodes(op="placeholder"):
            assert isinstance(internals.example_value(node), torch.Tensor)
            source = internals.source_of_input(node)
            facts[re.search("weight|gain|shift|x", node.name)[0]] = (
                internals.is_buffer_input(node),
                internals.is_static_input(node),
                internals.is_in_torch_nn_layer(source),
                internals.is_in_parameters_or_submodules(source),
                internals.is_local_variable(internals.outermost_module(source)),
            )

    compiled_with(inspect_graph, Block())(torch.ones(2))
    assert facts == {
        "weight": (False, True, True, True, True),
        "gain": (False, True, False, True, True),
        "shift": (True, True, False, False, True),
        "x": (False, False, False, False, False),
    }


def test_checkpoints_transforms_and_sizes_from_the_data():
    contexts = partial(create_selective_checkpoint_contexts, [])
    graphs = []

    def function(x):
        y = checkpoint(torch.sin, x, use_reentrant=False, context_fn=contexts)
        return torch.vmap(torch.cos)(y).nonzero()

    torch.compiler.reset()
    inspect = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    inspect(function)(torch.randn(3, requires_grad=True))
    nodes = list(graphs[0].graph.nodes)
    (call,) = (node for node in nodes if internals.is_checkpoint(node.target))
    assert internals.checkpoint_context(getattr(graphs[0], call.args[0].target))
    assert {user.target for user in call.users} == {operator.getitem}
    assert sum(internals.enters_transform(node.target) for node in nodes) == 1
    assert len(internals.data_symbols([internals.example_value(node) for node in nodes])) == 1


def test_a_backend_can_change_dynamos_guards():
    counts = []

    def inspect_graph(_):
        counts.append(internals.recompile_count())
        guards = internals.current_guards()
        assert any(map(internals.is_guard_on_module_class, guards))
        for guard in guards:
            if model := internals.outermost_module(internals.source_of_guard(guard)):
                internals.remove_guard(guard)
                internals.guard_identity(model)
                internals.guard_attribute(model, "training")

    run, block, x = compiled_with(inspect_graph, Block.forward), Block(), torch.ones(2)
    run(block, x)
    block.gain.requires_grad_(False)
    run(block, x)
    assert counts == [0]
    run(block.eval(), x)
    run(Block(), x)
    assert counts == [0, 1, 2] and internals.recompile_count() == 0 < internals.recompile_limit()


def test_a_backend_can_have_a_frame_run_untraced():
    """tests/dynamo/test_screening.py checks how that fits with the rest of Dynamo."""
    graphs = []

    def screen(code, namespace, variables):
        assert namespace is globals()
        return None if variables["trace"] else lambda later: not later["trace"]

    def callee(x, trace):
        y = x + 2
        torch._dynamo.graph_break()
        return y

    def inspect_graph(module):
        graphs.append(module)
        internals.screen_frames(
            lambda code, *rest: code is callee.__code__ and screen(code, *rest), nullcontext
        )

    run = compiled_with(inspect_graph, lambda x, trace: callee(x + 1, trace))
    for trace in False, False, True:
        assert run(torch.ones(()), trace) == 4 and (len(graphs) > 1) == trace


@torch.enable_grad()
def test_a_dicts_version():
    first, second = {"a": 1}, {"a": 1}
    version = internals.dict_version(first)
    assert version == internals.dict_version(first) != internals.dict_version(second)
    first["a"] = 2
    assert internals.dict_version(first) != version


def test_a_backend_can_stand_in_for_guards_and_fetching():
    model, x, checked = nn.Sequential(nn.PReLU()), -torch.rand(3), []

    def check(value, full_check):
        checked.append(full_check(value))
        return True

    def backend(module, example_inputs):
        assert internals.is_tracing_a_frame()
        internals.guard_absent_hooks(backward_too=False)
        guards = [g for g in internals.current_guards() if internals.is_shallow_guard(g)]
        guards = [guard for guard in guards if "._modules['0']." in guard.name]
        (weight,) = [internals.source_of_guard(g) for g in guards if g.name.endswith("['weight']")]
        kind, registry, key = internals.last_step(weight)
        assert (kind, key, internals.last_step(registry)[0]) == ("item", "weight", "attribute")
        root = internals.outermost_module(weight)
        assert internals.value_at(root) is model
        for guard in guards:
            internals.remove_guard(guard)
        internals.delegate_guards(root, guards, check)
        internals.delegate_inputs(root, lambda value: [None, 2 * value[0].weight], {weight: 1})
        return module.forward

    torch.compiler.reset()
    fast = torch.compile(lambda x: model(x), backend=backend)
    assert torch.equal(fast(x), 2 * model(x)) and checked[-1]
    model[0].register_forward_hook(lambda *_: None)
    assert torch.equal(fast(x), 2 * model(x)) and not checked[-1]
    assert not internals.is_tracing_a_frame()


def test_the_python_dispatcher_stays_on_until_the_frame_is_traced():
    def is_on():
        return torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PythonDispatcher)

    seen = []

    def inspect_graph(module):
        for _ in range(2):
            internals.dispatch_through_python()
        seen.append(is_on())

    compiled_with(inspect_graph, lambda x: x + 1)(torch.ones(2))
    assert seen == [True] and not is_on()


def test_what_blocks_and_floats_become_in_dynamos_graphs():
    targets, wrapped = [], []

    def inspect_graph(module):
        targets.extend(node.target for node in module.graph.nodes)
        wrapped.extend(filter(internals.is_wrapped_number, module.graph.nodes))

    def function(x, factor):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y = x * factor
        with torch.inference_mode():
            return torch.vmap(torch.neg)(y)

    run = compiled_with(inspect_graph, function)
    for factor in (2.5, 3.5):
        run(torch.ones(2), factor)
    for name in ("ENTER_INFERENCE_MODE", "EXIT_INFERENCE_MODE", "ENTER_AUTOCAST", "EXIT_AUTOCAST"):
        assert getattr(internals, name) in targets, name
    assert internals.SET_GRAD_ENABLED in targets
    assert sum(map(internals.is_bookkeeping, set(targets))) >= 3
    assert len(wrapped) == 1


@pytest.mark.skipif(torch.version.cuda is None, reason="torch was built without CUDA")
def test_nvrtc_and_the_ways_to_the_driver():
    """What needs a device is only looked for here. tests/cuda runs it on one."""
    cubin = internals.nvrtc_compile('extern "C" __global__ void empty() {}', "empty", 90, [])
    assert cubin.startswith(b"\x7fELF")
    with pytest.raises(RuntimeError, match="undeclared"):
        internals.nvrtc_compile("undeclared x;", "empty", 90, [])
    internals.check_cuda(0)
    utils = torch.cuda._utils
    assert list(inspect.signature(utils._cuda_load_module).parameters)[1] == "kernel_names"
    assert internals.kernel_handle(utils._CudaKernel("handle", None)) == "handle"
    assert callable(utils._get_gpu_runtime_library) and callable(torch.cuda._sleep)


def test_fake_tensors_with_symbolic_sizes():
    world = internals.SymbolicWorld()
    with internals.compile_lock(), world.faking():
        size, gain = world.new_number(6), world.new_number(0.5)
        y = (torch.empty(size, 3) * gain)[::2]
        assert internals.is_faking() and internals.is_fake(y) and size < 9
        with internals.outside_all_modes():
            assert not internals.is_fake(torch.empty(2))
    assert not internals.is_faking() and isinstance(gain, torch.SymFloat)

    def at(value, text):
        return eval(text, dict(internals.NAMES_IN_TEXT), {str(size): value})

    assert at(7, internals.python_text(internals.expr_of(y.shape[0]))) == 4
    assert at(30, internals.python_text(internals.expr_of(torch.sym_int(size * (1 / 3))))) == 10
    holds = [all(at(n, text) for text in world.conditions()) for n in (1, 6, 8, 9)]
    assert holds == [False, True, True, False]


def test_what_dynamo_says_of_its_own_work():
    seen = []

    def function(x):
        return x + 1

    def backend(module, _):
        seen.append((internals.traced_function(), internals.may_generalize_sizes()))
        return module

    for dynamic in None, True, False:
        torch.compiler.reset()
        before = internals.seconds_in_dynamo()
        torch.compile(function, backend=backend, dynamic=dynamic)(torch.ones(2))
        assert internals.seconds_in_dynamo() > before
    assert seen == [(function.__code__, general) for general in (True, True, False)]
    assert internals.traced_function() is None
